"""Write a fixture of every stored format: python -m tests.formats.make NAME

Run it when a format's version is raised, with a new name such as v2. A fixture that has been
released is never written again.
"""

import os
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import orjson

from mam_fsm import (
    Edge,
    Governor,
    JobFailed,
    Limits,
    Registry,
    Report,
    Spec,
    State,
    Usage,
    delegate,
    evaluate_spawn,
    job_lifecycle,
    unattended_lifecycle,
)
from mam_fsm.testing import FakeClock
from tests.formats import live
from tests.formats.snapshot import NOW, POLICY, candidate, dump_postgres, snapshot
from tests.postgres import Cluster

DEPLOY = Spec(
    "deploy",
    initial="queued",
    states=[
        State("queued", deadline=60),
        State("rolling", deadline=600.5),
        State("live ✓", outcome="success"),
        State("failed", outcome="failure"),
    ],
    edges=[
        Edge("queued", "start", "rolling"),
        Edge("rolling", "retry", "rolling", limit=2, otherwise="failed"),
        Edge("rolling", "healthy", "live ✓"),
        Edge("*", "timeout", "failed"),
        Edge("*", "fail", "failed"),
    ],
)
DATA = {
    "text": "naïve 日本語 'q' \"q\" \\ \n\t",
    "nested": [1, 2.5, None, True, {"big": 2**63 - 1}],
}

# Compiled under a name of its own, so that the stored traceback holds no real path.
LOOP = compile("with reg.job(id=id):\n    raise error", "loop.py", "exec")


def add_jobs(reg, clock):
    def review(turn):
        return Report("approve" if turn.round == 2 else "revise", f"Round {turn.round}.")

    def work(turn):
        return Report("done", "Fixed it.")

    delegate(reg, "Fix it", worker=work, reviewers=[review], id="reviewed", data=DATA)
    delegate(reg, "Fix it", worker=work, reviewers=[review], id="limit", max_rounds=1)
    delegate(reg, "Fix it", worker=lambda turn: Report("failed", "No."), id="agent-failed")
    for id, error in (("exception", KeyError("pr")), ("interrupted", KeyboardInterrupt())):
        with suppress(type(error)):
            exec(LOOP, {"reg": reg, "id": id, "error": error})
    with suppress(JobFailed), reg.job(id="abandoned"):
        pass
    reg.cancel(reg.create(id="cancelled").id, detail="Not needed.")
    reg.note("reviewed", "A note, with ünïcode.")

    reg.create(job_lifecycle(pending=1), id="timed-out")
    clock.advance(5)
    reg.sweep()
    reg.create(id="waiting")
    with reg.job(DEPLOY, id="released") as job:
        job.send("start")
        job.send("retry")
        job.release()


def add_families(reg):
    """A finished tree with usage, a retry and its dependent, and live jobs under several clocks."""
    reg.set_limits(Limits(turns_per_day=50, usd_per_job=2.5))

    def helper(turn):
        return Report("done", usage=Usage(900, 400, 100, 0.25))

    def work(turn):
        delegate(reg, "Help", worker=helper, id="spawned")
        reg.create(id="child", parent=turn.job_id)
        return Report("done", usage=Usage(10, 0, 5))

    delegate(reg, "Fix it", worker=work, id="root", spec=unattended_lifecycle())
    reg.create(unattended_lifecycle(), "failed-once", {"task": "Fix it"})
    reg.send("failed-once", "fail")
    reg.create(unattended_lifecycle(), "dependent", needs=[reg.retry("failed-once").id])
    reg.send("failed-once-r1", "inject")
    reg.send("failed-once-r1", "usage_limit", within=3600)


def add_spawns(reg):
    """Three spawns, of which one is live; every refusal; a tripped circuit; a queue of one."""
    governor = Governor(reg, POLICY)
    for task, event in (("task-1", "fail"), ("task-1+1", "cancel")):
        reg.send(governor.evaluate(candidate(task)).job_id, event)
    for asked in ("task-2", "task-2", "task-3"):
        governor.evaluate(candidate(asked))
    governor.evaluate(candidate("task-4", "running"))
    governor.evaluate({})
    governor.submit(candidate("queued"))


def fill(location, **options):
    clock = FakeClock(NOW - 200)
    with Registry(location, clock=clock, **options) as reg:
        reg.cancel(reg.create(id="pruned").id)
        reg.prune(older_than=0)
        add_jobs(reg, clock)
        add_families(reg)
        add_spawns(reg)
        clock.advance(100)
        assert Governor(reg, POLICY).evaluate(candidate("task-3")).decision == "TRIP"

        # These two are left for whoever opens the fixture to settle.
        reg.create(job_lifecycle(pending=1), id="overdue")
        if not (pid := os.fork()):
            with reg.job(id="orphan"):
                os._exit(0)
        os.waitpid(pid, 0)


def write_expected(location, path):
    with Registry(location, clock=FakeClock(NOW)) as reg:
        path.write_bytes(orjson.dumps(snapshot(reg), option=orjson.OPT_APPEND_NEWLINE))


def make_sqlite(folder):
    with tempfile.TemporaryDirectory() as scratch:
        location = Path(scratch, "registry")
        fill(location, mirror=True)
        Registry(location).close()  # the last to leave folds the log in
        passing = shutil.ignore_patterns(".gitignore", "*.lock", "owners", "waiters")
        shutil.copytree(location, folder / "sqlite", ignore=passing)
        write_expected(location, folder / "sqlite.json")


def make_postgres(folder):
    with Cluster() as cluster:
        fill(cluster.url)
        # The lease is on the database's clock, and must be over on any machine.
        cluster.sql("UPDATE jobs SET lease_until = %s WHERE owner IS NOT NULL", [NOW])
        (folder / "postgres.sql").write_text(dump_postgres(cluster))
        write_expected(cluster.url, folder / "postgres.json")


def make_files(folder):
    folder.mkdir()
    ledger = folder / "ledger.jsonl"
    ledger.write_bytes(orjson.dumps(candidate("known"), option=orjson.OPT_APPEND_NEWLINE))
    paths = {"counters_path": folder / "counters.json", "ledger_path": ledger}
    for task in ("task-1", "task-1+1", "task-2", "task-2", "known", "task-3"):
        evaluate_spawn(candidate(task), now=NOW - 200, policy=POLICY, **paths)
    last = evaluate_spawn(candidate("task-3"), now=NOW - 100, policy=POLICY, **paths)
    assert last["decision"] == "TRIP"
    (folder / ".counters.json.lock").unlink()


def main(name):
    folder = Path(__file__).resolve().with_name(name)
    folder.mkdir()
    # A job stores the host and the folder that it was made in, and git reads the user's settings.
    socket.gethostname = lambda: "host"
    os.chdir("/")
    os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_SYSTEM=os.devnull)
    make_sqlite(folder)
    make_postgres(folder)
    make_files(folder / "governor")
    live.make(folder / "live")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
