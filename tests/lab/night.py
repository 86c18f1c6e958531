"""A whole night, with real headless CLIs against the mock model: `make night`.

On the way `work` is killed twice, a usage limit comes, a validator fails once, and one task can
never pass.
"""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager

from mam_fsm import Registry
from tests.lab import wire
from tests.lab.lab import Lab
from tests.support import until

#: Refuses the job "hopeless" always, and the job "flaky" in its first round.
VALIDATE = """sh -c 'test $MAM_JOB_ID != hopeless && test $MAM_JOB_ID-$MAM_ROUND != flaky-1'"""


def backlog(count):
    """Return each job's id, what it needs, and what the model does besides writing its file."""
    jobs = [("killed-1", [], "[[think 5]]"), ("flaky", [], ""), ("hopeless", [], "")]
    jobs += [("doomed", ["hopeless"], ""), ("limited", ["flaky"], "[[limit 5]]")]
    jobs += [("killed-2", ["killed-1", "limited"], "[[think 5]]")]
    for n in range(count - len(jobs)):
        jobs.append((f"job-{n}", [f"job-{n - 4}", f"job-{n - 3}"] if n >= 4 else [], ""))
    return jobs


def run(folder, count):
    with Lab(folder) as lab:
        lab.commit()
        env = os.environ | {"PATH": lab.on_path("codex", "claude")}

        def sh(*argv):
            return subprocess.check_output(argv, cwd=lab.work, env=env, text=True)

        @contextmanager
        def work(concurrency):
            argv = ["mam-fsm", "work", "--until-idle", "-c", str(concurrency), "--worktree"]
            argv += [
                "--worker-agent",
                "codex",
                "--reviewer-agent",
                "claude",
                "--validate",
                VALIDATE,
            ]
            argv += ["--notify", f"sh -c 'cat >>{lab.folder}/told'"]
            with subprocess.Popen(argv, cwd=lab.work, env=env) as process:
                try:
                    yield process
                finally:
                    process.kill()

        (lab.work / "README.md").write_text("The user's own, uncommitted edit.\n")
        checkout = sh("git", "status", "--porcelain", "--branch"), sh("git", "diff", "main")
        jobs = backlog(count)
        for id, needs, extra in jobs:
            task = f"Add {id} [[write {id}.txt]] {extra} [[and report]]"
            ties = [word for needed in needs for word in ("--needs", needed)]
            sh("mam-fsm", "create", "--id", id, "--task", task, *ties)
        sh("mam-fsm", "limits", "--turns-per-day", "200")

        # A killed CLI never tells what it had used. So that the totals can be exact, each kill
        # comes while the only turn in flight is waiting for the model's first answer.
        for victim in ("killed-1", "killed-2"):
            with work(1):
                until(lambda v=victim: any(f"Add {v}" in p["text"] for p in lab.prompts()), 400)
        with work(3) as last:
            assert last.wait(1500) == 0  # "hopeless" failed under an earlier one

        print(sh("mam-fsm", "report"))
        report = json.loads(sh("mam-fsm", "report", "--json"))
        failed = {job["id"]: job["reason"] for job in report["jobs"] if job["outcome"] != "success"}
        assert failed == {"hopeless": "limit", "doomed": "dependency_failed"}, failed
        for id, needs, _ in jobs:
            if id not in failed:
                files = sh("git", "ls-tree", "--name-only", f"mam/{id}").split()
                assert {f"{name}.txt" for name in (id, *needs)} <= set(files), id
        assert (
            sh("git", "status", "--porcelain", "--branch"),
            sh("git", "diff", "main"),
        ) == checkout
        with Registry(lab.work / ".git/mam-fsm") as reg:
            events = [step.event for step in reg.follow(timeout=0)]
        assert (events.count("owner_lost"), events.count("revise")) == (2, 4)
        assert "usage_limit" in events
        assert '"usage_limit"' in (lab.folder / "told").read_text()
        assert str(lab.folder).encode() not in b" ".join(_other_processes())

        replies = [entry["api"] for entry in lab.mock.entries() if entry["kind"] == "replied"]
        used = report["totals"]["usage"]
        assert (used["input_tokens"], used["cached_tokens"], used["output_tokens"]) == (
            wire.FRESH * len(replies),
            wire.CACHED * len(replies) + wire.WRITTEN * replies.count("anthropic_events"),
            wire.OUTPUT * len(replies),
        ), (used, len(replies))


def _other_processes():
    # With "e", ps prints each process's environment, which names the folder for all of ours.
    lines = subprocess.check_output(["ps", "axeww", "-o", "pid=,args="]).splitlines()
    return [line for line in lines if int(line.split()[0]) != os.getpid()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=30)
    with tempfile.TemporaryDirectory(prefix="mam-night-") as scratch:
        run(scratch, parser.parse_args().jobs)
    print("The night went as it should.")
