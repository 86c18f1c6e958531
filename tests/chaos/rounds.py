"""One round: a new registry, some clients, whatever a scenario does to them, and the audit."""

import itertools
import logging
import os
import re
import signal
import sqlite3
import time
import traceback
from collections import Counter
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import attrs
import orjson

from mam_fsm import WAIT, Governor, Policy, Registry, RegistryError, Report, delegate, serve
from tests.chaos import checker, diary
from tests.chaos.clients import SPECS, Client
from tests.chaos.pipelines import GREEDY, PIPELINE
from tests.chaos.runners import BRIEF, LASTING

CLIENTS = 4
#: Tells "slow" from "hung" on a loaded machine.
HANG = 120
YEAR = 365 * 86400
#: No kill excuses these reasons, since the next owner must mend what the last one left.
WORKTREE_FAULTS = ("worktree_failed", "commit_failed", "setup_failed", "merge_conflict")


def some_policy(dice):
    """Budgets that a round can use up. The circuit is left shut, or it would end the contest."""
    return Policy(
        max_live=dice.choice([1, 3, 100]),
        rate_per_min=dice.choice([5, 15, 100]),
        rate_per_hour=dice.choice([10, 100, 100]),
        loop_per_task=dice.choice([1, 3, 100]),
        loop_per_family=dice.choice([2, 5, 100]),
        circuit_max_spawn=10**6,
        circuit_min_samples=10**6,
        circuit_max_streak=10**6,
    )


def warm_up(location):
    """Load and compile everything once, so that a forked client is at work within a millisecond."""
    with Registry(location) as reg:
        serve(reg, LASTING, {"working": WAIT, "checking": WAIT, "backoff": WAIT}, until_idle=True)
        for spec in (*SPECS, LASTING, BRIEF, PIPELINE, *GREEDY):
            reg.create(spec)
        delegate(reg, "task", worker=lambda turn: Report("done"))
        Governor(reg).evaluate({"task_id": "a", "head_sha": "b", "terminal_state": "completed"})


@attrs.define
class Findings:
    """What rounds add up to."""

    counts: Counter = attrs.Factory(Counter)
    #: The name of a check, and its sentence.
    violations: list[tuple[str, str]] = attrs.Factory(list)
    notes: list[str] = attrs.Factory(list)


class Round:
    """`with Round(...) as round:` starts the clients; leaving kills them and audits.

    Each client is forked within `place(slot)`, calls `prepare(slot)`, and is made by
    `client(slot, setup, diary, seed)`. `faults` says whether the scenario gives the store a reason
    to fail. `repository` watches the user's repository, if the jobs have worktrees.
    """

    def __init__(
        self,
        setup,
        folder,
        dice,
        findings,
        *,
        faults=False,
        place=None,
        prepare=None,
        client=None,
        repository=None,
    ):
        self.setup, self.dice, self.findings = setup, dice, findings
        self._faults, self._repository = faults, repository
        self._place = place or (lambda slot: nullcontext())
        self._prepare = prepare or (lambda slot: None)
        self._client = client or (lambda slot, *args: Client(*args))
        self._diaries = folder / "diaries"
        self._diaries.mkdir()
        self._crashed = folder / "crashed"
        self.diary = diary.Diary(self._diaries, "campaign")
        self._coroner = Client(setup, self.diary, 0)
        self._names = (f"client-{number}" for number in itertools.count())
        #: The name and pid of the client in each slot.
        self.clients = {}

    def __enter__(self):
        for slot in range(CLIENTS):
            self.start(slot)
        return self

    def __exit__(self, kind, *_):
        try:
            for slot in list(self.clients):
                self._end(slot)
            if kind is None:
                self._audit()
        finally:
            self.diary.close()
            if self._coroner.reg:
                self._coroner.reg.close()

    def start(self, slot):
        name, seed = next(self._names), self.dice.getrandbits(64)
        with closing(diary.Diary(self._diaries, name)) as its_diary, self._place(slot):
            if not (pid := os.fork()):
                try:
                    logging.disable()
                    self._prepare(slot)
                    self._client(slot, self.setup, its_diary, seed).run()
                except BaseException:
                    its_diary.write("crash", error=traceback.format_exc())
                    self._crashed.touch()
                finally:
                    os._exit(1)
        self.clients[slot] = name, pid

    def let_work(self, slot, most=4000):
        """Return at a random point of a client's work. It is paced by its diary, not by time."""
        path, end = self._diaries / self.clients[slot][0], time.monotonic() + HANG
        size = path.stat().st_size + self.dice.randint(1, most)
        while path.stat().st_size < size and not self._crashed.exists():
            assert time.monotonic() < end, f"{path.name} hangs after {diary.read(path)[-1:]}"
            time.sleep(0.005)
        time.sleep(self.dice.uniform(0, 0.003))

    def wait_for(self, slot, what, since):
        """Return once a client has written this kind of entry after a monotonic time."""
        end = time.monotonic() + HANG
        while not any(e["what"] in (what, "crash") and e["t"] > since for e in self.entries(slot)):
            assert time.monotonic() < end, f"client {slot} has no {what!r} after {HANG} s"
            time.sleep(0.05)

    def wait_for_a_success_with_needs(self):
        reg, end = self._open_coroner().reg, time.monotonic() + HANG
        while not any(job.outcome == "success" and job.needs for job in reg.jobs()):
            if self._crashed.exists():
                return
            assert time.monotonic() < end, f"no job with needs has succeeded after {HANG} s"
            time.sleep(0.05)

    def entries(self, slot):
        return diary.read(self._diaries / self.clients[slot][0])

    def signal(self, slot, number):
        os.kill(self.clients[slot][1], number)

    def kill_one(self, most=2000):
        """Replace a client at a random point of its work."""
        slot = self.dice.randrange(CLIENTS)
        self.let_work(slot, most)
        if self.dice.random() < 0.5:
            slot = self._writer(otherwise=slot)
        self.replace(slot)

    def replace(self, slot):
        """Kill a client now, look at once at the job that it had, and start another."""
        entries = self._end(slot)
        self.findings.counts["SIGKILLs"] += 1
        owned = [entry for entry in entries if entry["what"] in ("owns", "leaves")][-1:]
        if owned and owned[0]["what"] == "owns":
            self.findings.counts["kills of an owner"] += 1
            with suppress(RegistryError) if self._faults else nullcontext():
                self._open_coroner().get(owned[0]["id"])
        self.start(slot)

    def _writer(self, otherwise):
        """The client that holds SQLite's write lock. Any other is most likely just waiting."""
        with suppress(OSError):
            inode = Path(self.setup.location, "write.lock").stat().st_ino
            table = Path("/proc/locks").read_text()
            holders = re.findall(rf"\d: FLOCK +ADVISORY +WRITE +(\d+) \w+:\w+:{inode} ", table)
            for slot, (_, pid) in self.clients.items():
                if str(pid) in holders:
                    return slot
        return otherwise

    def _open_coroner(self):
        self._coroner.reg = self._coroner.reg or self.setup.open()
        return self._coroner

    def _end(self, slot):
        name, pid = self.clients.pop(slot)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        self.diary.write("killed", victim=name)
        return diary.read(self._diaries / name)

    def _audit(self):
        setup = self.setup
        time.sleep(1.6 * (setup.lease or 0))  # nothing but time ends a dead owner's lease
        coroner = self._open_coroner()
        coroner.ask("list", coroner.reg.jobs)
        entries = diary.read_all(self._diaries)
        with Registry(setup.location, clock=lambda: time.time() + YEAR) as reg:
            reg.sweep()
            stored = {
                job.id: checker.Stored(job, reg.spec(job.id), reg.history(job.id))
                for job in reg.jobs()
            }
            asked = {entry["id"] for entry in entries if "work" in entry}
            reports = {e.text for id in asked for e in reg.log(id) if e.kind == "report"}
        evidence = checker.Evidence(
            entries=entries,
            reports=frozenset(reports),
            repository=self._repository,
            stored=stored,
            policy=setup.policy,
            limits=setup.limits,
            lease=setup.lease,
            steady_clock=setup.clock is None,
        )
        found = checker.violations(evidence)
        for entry in evidence.all("crash") + ([] if self._faults else evidence.all("fault")):
            found.append(("unexpected_error", entry["error"]))
        for job in (each.job for each in stored.values()):
            if job.reason in WORKTREE_FAULTS:
                found.append(("unexpected_error", f"job {job.id}: {job.reason}: {job.detail}"))
        if setup.lease is None:
            found += [("folder_damaged", what) for what in _inspect_folder(setup, stored)]
        self.findings.violations += found
        self.findings.counts += _counts(evidence)


def _counts(evidence):
    acknowledged = {told["mark"] for told in evidence.all("told") if "mark" in told}
    reasons = Counter(stored.job.reason for stored in evidence.stored.values())
    successes = [each for each in evidence.stored.values() if each.job.outcome == "success"]
    return Counter(
        {
            "jobs": len(evidence.stored),
            "answers": len(evidence.all("told")),
            "acknowledged": len(acknowledged),
            "stored, never acknowledged": len(evidence.marks.keys() - acknowledged),
            "spawns": len(evidence.all("allowed") + evidence.all("allowed on files")),
            "owners lost": reasons["owner_lost"],
            "takeovers": sum(step.event == "owner_lost" for step in evidence.steps),
            "waits": sum(step.src == "backoff" for step in evidence.steps),
            "ended by family": reasons["parent_ended"] + reasons["dependency_failed"],
            "turns": len(evidence.all("turn") + evidence.all("prompted")),
            "finished turns": sum(
                t.get("answer") in evidence.reports for t in evidence.all("turn")
            ),
            "jobs at worst_turns": sum(n == most for n, most in evidence.turns_and_bounds.values()),
            "successes with requirements": sum(bool(each.spec.requires) for each in successes),
            "commits cloned": len(successes) if evidence.repository else 0,
            "store errors": len(evidence.all("fault")),
        }
    )


def _inspect_folder(setup, stored):
    """Yield what is wrong with a SQLite registry's files, once everything has been swept."""
    folder = Path(setup.location)
    with closing(sqlite3.connect(folder / "registry.db")) as db:
        if (verdict := db.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
            yield f"SQLite finds the database damaged: {verdict}"
    for path in (folder / "owners").iterdir():
        yield f"a dead owner's lock file is left: {path.name}"
    if setup.mirror:
        for id, each in stored.items():
            path = folder / f"{id}.json"
            if not path.exists() or orjson.loads(path.read_bytes())["status"] != each.job.state:
                yield f"the mirror of job {id} is not {each.job.state}"
        log = folder / "events.log"  # it is made at the first step
        logged = map(orjson.loads, log.read_bytes().splitlines() if log.exists() else [])
        cursors = sorted(step.cursor for each in stored.values() for step in each.history)
        # The registry of an older release comes with the line of a job that it has pruned.
        if [line["cursor"] for line in logged if line["job_id"] != "pruned"] != cursors:
            yield "events.log does not have each transition once, in order"
