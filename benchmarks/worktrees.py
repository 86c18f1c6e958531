"""What a job's folders and its checked commit cost, beside one `git worktree add`."""

import os
import random
import resource
import subprocess
import time
from contextlib import chdir
from pathlib import Path
from statistics import median

from benchmarks.lab import figure, in_turns
from mam_fsm import Registry, Report, delegate

#: Bytes of a file that an old commit had, which stand for a long history.
HISTORY = 20_000_000
#: Git reads a file again and again while it is of the same second as the index. A real checkout is
#: older than that, and a real worker slower. So both wait, and the worker's wait is not counted.
PAUSE = 1


def git(*args):
    subprocess.run(["git", *args], check=True, stdout=subprocess.DEVNULL)


def make_repository(files):
    """Each file has 2 KB of words, and each folder 100 files."""
    rng = random.Random(0)
    words = [rng.randbytes(4).hex() for _ in range(1000)]
    git("init", "-q")
    for setting in ("user.name=User", "user.email=user@example.invalid", "gc.auto=0"):
        git("config", *setting.split("="))
    Path("old").write_bytes(rng.randbytes(HISTORY))
    git("add", "old")
    git("commit", "-qm", "Start")
    Path("old").unlink()
    for n in range(files):
        Path(str(n // 100)).mkdir(exist_ok=True)
        Path(f"{n // 100}/{n}").write_text(" ".join(rng.choices(words, k=228)))
    time.sleep(PAUSE)
    git("add", "--all")
    git("commit", "-qm", "Add the files")
    git("gc", "-q")


def clocks():
    """Return the time, and the CPU time of this process and its children."""
    both = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return time.perf_counter(), sum(used.ru_utime + used.ru_stime for used in both)


def measure(call, turn):
    os.sync()
    before = clocks()
    waited = call(turn) or 0
    wall, cpu = (after - start for start, after in zip(before, clocks(), strict=True))
    return wall - waited, cpu


def bytes_of_objects(folder):
    return sum(path.stat().st_size for path in folder.glob(".git/objects/**/*") if path.is_file())


def one_size(lab, files, rounds):
    """Return a job's seconds and CPU seconds, their ratios, and the bytes that its folders add."""
    (top := Path(lab.path(), "app")).mkdir(parents=True)
    stored = {}

    def worker(turn):
        time.sleep(PAUSE)
        (turn.folder / "0/0").write_text(turn.job_id)
        return Report("done")

    def reviewer(turn):
        own = top.with_name("app.mam-worktrees") / turn.job_id
        stored[turn.job_id] = bytes_of_objects(own) + bytes_of_objects(turn.folder)
        return Report("approve")

    def job(_):
        ended = delegate(reg, "Edit a file", worker=worker, reviewers=[reviewer], worktree=True)
        assert ended.state == "completed", ended.detail
        return PAUSE

    def linked(turn):
        git("worktree", "add", "-q", "-b", f"linked-{turn}", f"../linked-{turn}")

    with chdir(top), Registry(lab.path()) as reg:
        make_repository(files)
        samples = in_turns({"a one-round job": job, "git worktree add": linked}, rounds, measure)
    for name, found in samples.items():
        wall, cpu = (figure(median(column) * 1000) for column in zip(*found, strict=True))
        lab.show(f"{name}, {files:,} files", f"{wall:>7} ms {cpu:>7} ms of CPU")
    pairs = [*zip(*samples.values(), strict=True)]
    times = [median(ours[clock] for ours, _ in pairs) for clock in (0, 1)]
    ratios = [median(ours[clock] / floor[clock] for ours, floor in pairs) for clock in (0, 1)]
    return times, ratios, max(stored.values())


def run(lab):
    """a one-round job with `worktree=True`, without its agents' time"""
    files = lab.size(3000, 10)
    small, ratios, stored = one_size(lab, files, lab.size(9, 1))
    large, _, _ = one_size(lab, 10 * files, lab.size(3, 1))
    for n, clock in enumerate(("time", "CPU time")):
        lab.judge(f"{clock} against git worktree add", ratios[n], "under", 4)
        lab.judge(f"{clock} with ten times the files", large[n] / small[n], "at most", 10)
    lab.judge("the history that a job's folders hold", 100 * stored / HISTORY, "under", 1, "%")
