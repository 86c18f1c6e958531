"""Live jobs in the middle of their work, with their repository, and the program that runs them.

`make.py` stores them in a fixture's `live` folder. Stored answers are found by their prompts and
their agents' labels, so those must stay as they are here.

- `resumed` has a `once`, a finished turn and a session. Two owners died in its second turn.
- `parent` has an ended child and a live one, whose owner died. The third has not been created.
- `pull` keeps an event that came early, and has that send's key.
- `paused` is in its second backoff, and its agent is held.
- `parser` has a worktree and its terms. Its owner died in the review of a validated commit.
- `docs` needs `parser`.
- `routine`, `question-r1` and `urgent` wait, in that order. Only the last has a priority.
"""

import multiprocessing
import os
import subprocess
import tempfile
import threading
from contextlib import chdir
from pathlib import Path

import orjson

from mam_fsm import (
    AgentError,
    BaseAgent,
    Edge,
    Registry,
    Report,
    Require,
    Spec,
    State,
    Usage,
    delegate,
    run,
    unattended_lifecycle,
    work,
)
from mam_fsm.testing import FakeClock
from mam_fsm.testing.fakes import pass_deadline
from tests.formats import night
from tests.formats.snapshot import NOW, dump_postgres, snapshot
from tests.postgres import Cluster

ENDS = [State("done", outcome="success"), State("failed", outcome="failure")]
FAIL = Edge("*", "fail", "failed")
WORKED = Edge("working", "worked", "done")
BUILD = Spec(
    "build",
    "working",
    [State("working", turns=2), State("checking"), *ENDS],
    [Edge("working", "worked", "checking"), Edge("checking", "pass", "done"), FAIL],
    deadline=3600,
    takeovers=2,
    requires=[Require("pass")],
)
PART = Spec("part", "working", [State("working", turns=2), *ENDS], [WORKED, FAIL], 600, takeovers=1)
WHOLE = Spec(
    "whole",
    "working",
    [State("working", each=PART, most=3), *ENDS],
    [WORKED, FAIL],
    deadline=3600,
    takeovers=1,
)
PULL = Spec(
    "pull",
    "testing",
    [State("testing", defer=["approved"]), State("review"), *ENDS],
    [Edge("testing", "green", "review"), Edge("review", "approved", "done"), FAIL],
    deadline=3600,
)
VALIDATOR = ["sh", "-c", "echo Checked; test -s parser.txt"]


class Agent(BaseAgent):
    """It says yes, and writes a file if it has a job's folder. Its owner dies at `dies_at`."""

    def __init__(self, dies_at=None):
        self._dies_at, self.turns = dies_at, []

    def deliver(self, turn):
        self.turns.append(turn)
        turn.job.save({"session": turn.saved.get("session", f"begun by {turn.prompt:.4}")})

    def collect(self, turn):
        if self._dies_at and self._dies_at(turn):
            os._exit(0)
        turn.job.record("Thinking… ✓\n")
        if turn.role == "reviewer":
            return Report("approve")
        if turn.checkout:
            (turn.folder / f"{turn.job_id}.txt").write_text("Written.\n")
        usage = Usage(100, 0, 10, 0.25, is_lower_bound=turn.prompt == "Plan")
        return Report("done", f"Turn {len(self.turns)}.", usage)


def build(reg, agent, ticket, prompts=("Plan", "Build")):
    def working(visit):
        said.append(visit.once("ticket", lambda: ticket))
        said.extend(visit.ask(agent, prompt, session="talk").text for prompt in prompts)
        return "worked"

    said = []
    return run(reg, BUILD, {"working": working, "checking": lambda _: "pass"}, id="resumed"), said


def change_parts(reg, agent, parts=("schema", "api", "cli")):
    def change_part(visit):
        visit.ask(agent, visit.job.data["part"])
        return "worked"

    def change_all(visit):
        items = [{"part": part} for part in parts]
        for child in visit.each(items, {"working": change_part}, concurrency=1):
            child.check()
        return "worked"

    return run(reg, WHOLE, {"working": change_all}, id="parent")


def write_parser(reg, worker, reviewer, validate=VALIDATOR):
    team = {"worker": worker, "reviewers": [reviewer], "validate": validate, "worktree": True}
    return delegate(reg, "Write the parser", id="parser", spec=unattended_lifecycle(), **team)


def meet_usage_limit(reg):
    """Run the next waiting task as far as its pause."""

    def limited(turn):
        stop.set()
        raise AgentError("usage_limit", "Try again later.")

    stop = threading.Event()
    work(reg, workers=[limited], reviewers=[Agent()], stop=stop)


def until_death(location, program, *args):
    def owner():
        ended = program(Registry(location, clock=FakeClock(NOW)), *args)
        raise AssertionError(f"the owner did not die: {ended}")

    process = multiprocessing.get_context("fork").Process(target=owner)
    process.start()
    process.join()
    assert process.exitcode == 0


def leave_jobs(location, end_leases):
    clock = FakeClock(NOW - 6)
    with Registry(location, clock=clock) as reg:
        reg.create(unattended_lifecycle(), "paused", {"task": "Wait"})
        meet_usage_limit(reg)
        pass_deadline(clock, reg.get("paused"))
        clock.now = NOW
        meet_usage_limit(reg)
        reg.create(PULL, "pull")
        reg.send("pull", "approved", detail="Early.", data={"by": "a webhook"}, key="delivery-1")

    for ticket in ("first", "second"):
        until_death(location, build, Agent(lambda turn: turn.prompt.endswith("Build")), ticket)
        end_leases()
    until_death(location, change_parts, Agent(lambda turn: turn.prompt == "api"))
    until_death(location, write_parser, Agent(), Agent(lambda turn: True))

    with Registry(location, clock=clock) as reg:
        reg.create(unattended_lifecycle(), "docs", {"task": "Describe it"}, needs=["parser"])
        reg.create(unattended_lifecycle(), "routine", {"task": "Tidy"})
        reg.create(unattended_lifecycle(), "question", {"task": "Choose a port"})
        reg.send("question", "fail")
        reg.retry("question", "Use 8080.")
        reg.create(unattended_lifecycle(), "urgent", {"task": "Hurry"}, priority=5)
    end_leases()


def write(archives, cluster):
    def end_leases():
        """A lease is on the database's clock, and must be over on any machine."""
        if cluster:
            cluster.sql("UPDATE jobs SET lease_until = %s WHERE owner IS NOT NULL", [NOW])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        (project := folder / "project").mkdir()
        location = cluster.url if cluster else project / ".mam-fsm"
        with chdir(project):
            for argv in night.NEW_REPOSITORY:
                subprocess.run(argv, check=True)
            leave_jobs(location, end_leases)
        dump = dump_postgres(cluster) if cluster else night.dump_sqlite(location)
        (folder / "registry.sql").write_text(dump, "utf-8")
        with Registry(location, clock=FakeClock(NOW)) as reg:
            expected = snapshot(reg)
        # Whoever opens the registry records the owners' deaths, in no fixed order.
        for job in expected["jobs"]:
            for step in job["history"]:
                del step["cursor"]
        (folder / "expected.json").write_bytes(orjson.dumps(expected))
        (project / ".mam-fsm" / "registry.db").unlink(missing_ok=True)
        night.pack(archives, folder, cluster)


def make(archives):
    archives.mkdir()
    write(archives, None)
    with Cluster() as cluster:
        write(archives, cluster)
