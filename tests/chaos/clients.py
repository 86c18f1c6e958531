"""A client: it uses the public API at random, as fast as it can, and keeps a diary."""

import itertools
import random
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import attrs

from mam_fsm import (
    Edge,
    Governor,
    InvalidTransition,
    JobFailed,
    JobOwned,
    Limits,
    Policy,
    Registry,
    RegistryError,
    Report,
    Spec,
    State,
    WaitTimeout,
    delegate,
    evaluate_spawn,
    job_lifecycle,
)

#: Never times out during a round, so a job under it shows whether its owner's loss is seen.
PATIENT = job_lifecycle(pending=3600, injecting=3600, running=3600, reviewing=3600)
#: Its deadlines race the clients.
HASTY = job_lifecycle(pending=0.05, injecting=0.02, running=0.05, reviewing=0.02)
#: One late look has several timeouts to record.
RETRYING = Spec(
    "retrying",
    initial="trying",
    states=[
        State("trying", deadline=0.03),
        State("done", outcome="success"),
        State("failed", outcome="failure"),
    ],
    edges=[
        Edge("trying", "timeout", "trying", limit=3, otherwise="failed"),
        Edge("trying", "complete", "done"),
        Edge("*", "fail", "failed"),
    ],
)
SPECS = (PATIENT, PATIENT, PATIENT, HASTY, RETRYING)

#: Kept here because a scenario replaces `time.time`, to give a host a wrong clock.
_true_time = time.time

_NEXT = {
    "pending": ["inject"],
    "injecting": ["delivered"],
    "running": ["complete", "review"],
    "reviewing": ["approve", "revise"],
    "trying": ["complete"],
}


@attrs.frozen(kw_only=True)
class Setup:
    """What the clients of one round have in common."""

    location: str
    policy: Policy
    limits: Limits = attrs.Factory(Limits)
    #: Where the governor's plain files go, if they are in play.
    files: Path | None = None
    mirror: bool = False
    #: None where owners hold kernel locks.
    lease: float | None = None
    #: A `JumpingClock`, in place of the real one.
    clock: Callable[[], float] | None = None

    def open(self):
        return Registry(self.location, clock=self.clock, mirror=self.mirror, lease=self.lease or 15)


class Planned(Exception):
    """The bug in a user's loop."""


class Client:
    def __init__(self, setup, diary, seed):
        self.setup, self.diary, self.dice = setup, diary, random.Random(seed)
        self.reg = None
        self._marks = (f"<{diary.who}.{number}>" for number in itertools.count())
        self._known = []

    def actions(self):
        """What it does, and how often."""
        return {
            self.run_a_new_job: 4,
            self.claim_a_job: 3,
            self.own_a_job: 3,
            self.create_a_job: 1,
            self.meddle: 3,
            self.look_around: 2,
            self.wait_for_a_job: 1,
            self.delegate_a_job: 1,
            self.spawn: 4,
            self.spawn_by_queue: 1,
            self.spawn_on_files: 2 if self.setup.files else 0,
        }

    def run(self):
        """Go on until killed. An error that the contract does not name ends the process."""
        weights = self.actions()
        while True:
            [action] = self.dice.choices(list(weights), list(weights.values()))
            try:
                if self.reg is None:
                    self.diary.write("calls", call="open")
                    self.reg = self.setup.open()
                    self._governor = Governor(self.reg, self.setup.policy, PATIENT)
                action()
            except RegistryError as error:
                self.diary.write("fault", error=str(error))
                time.sleep(0.01)

    def ask(self, name, call, **facts):
        """Make a call that answers with jobs, and write down both the question and the answer."""
        clock = self.setup.clock
        jumps = clock and clock.jumps
        now = clock() if clock else _true_time()
        asked = {"call": name, "asked": time.monotonic(), "now": now}
        self.diary.write("calls", call=name)
        answer = call()
        if clock and clock.jumps != jumps:
            asked["now"] = None
        for job in answer if isinstance(answer, list) else [answer]:
            self.diary.write("told", **_facts(job), **asked, **facts)
        return answer

    def get(self, id):
        return self.ask("read", lambda: self.reg.get(id))

    def note_turn(self, turn, work, version=0):
        """Write down that an agent was asked for this `work`, and return a text for its report."""
        answer = next(self._marks).strip("<>")
        self.diary.write("turn", id=turn.job_id, version=version, work=work, answer=answer)
        return answer

    def send(self, send, event, **options):
        """Each message has a mark of its own, by which it is found in the history."""
        mark = next(self._marks)
        try:
            return self.ask(
                "send", lambda: send(event, detail=mark, **options), mark=mark, event=event
            )
        except InvalidTransition:
            self.diary.write("refused", mark=mark)
            raise

    def run_a_new_job(self):
        self._own(self.reg.job(self.dice.choice(SPECS), data={"filler": self._filler()}))

    def claim_a_job(self):
        self._own(self.reg.claim(timeout=self.dice.choice([0, 0.005])))

    def own_a_job(self):
        self._own(self.reg.own(self._some_job()))

    def _own(self, scope):
        self.diary.write("calls", call="own")
        with suppress(Planned, JobFailed, JobOwned, InvalidTransition, WaitTimeout), scope as job:
            self.diary.write("owns", id=job.id)
            try:
                self._drive(job)
            finally:
                self.diary.write("leaves", id=job.id)

    def _drive(self, job):
        seen = self.get(job.id)
        while seen.outcome is None:
            match self.dice.randrange(16):
                case 0:
                    return
                case 1:
                    raise Planned
                case 2 | 3:
                    self.diary.write("releases", id=job.id)
                    self.ask("release", job.release)
                    return
                case 4 | 5:
                    time.sleep(self.dice.uniform(0, 0.01))
                    seen = self.get(job.id)
                case _:
                    seen = self.send(job.send, self.dice.choice(_NEXT[seen.state]))

    def create_a_job(self):
        self.ask("create", lambda: self.reg.create(self.dice.choice(SPECS)))

    def meddle(self):
        """Race a job's owner, its deadline and other meddlers. It may have ended long ago."""
        seen = self.get(self._some_job())
        event = self.dice.choice(["cancel", "fail", *_NEXT.get(seen.state, ["complete"])])
        version = self.dice.choice([None, seen.version])
        with suppress(InvalidTransition):
            self.send(lambda *a, **k: self.reg.send(seen.id, *a, **k), event, version=version)

    def look_around(self):
        latest = self.ask("list", lambda: self.reg.jobs(live=True, limit=8, newest_first=True))
        self._known = [job.id for job in latest] or self._known

    def wait_for_a_job(self):
        id = self._some_job()
        with suppress(WaitTimeout):
            self.ask("wait", lambda: self.reg.wait(id, timeout=0.02))

    def delegate_a_job(self):
        verdict = self.dice.choice(["approve", "revise"])
        team = {"worker": lambda turn: Report("done"), "reviewers": [lambda turn: Report(verdict)]}
        # A meddler can move the job to where the loop's next event has no edge.
        with suppress(InvalidTransition):
            self.ask("delegate", lambda: delegate(self.reg, "task", spec=PATIENT, **team))

    def spawn(self):
        self.diary.write("calls", call="govern")
        self._note_decision(self._governor.evaluate(self._candidate()))

    def spawn_by_queue(self):
        self.diary.write("calls", call="govern")
        self._governor.submit(self._candidate())
        for decision in self._governor.drain(limit=2):
            self._note_decision(decision)

    def _note_decision(self, decision):
        if decision.decision == "ALLOW":
            self.diary.write("allowed", id=decision.job_id, candidate=decision.candidate)
            self._known.append(decision.job_id)
        elif decision.reason == "GOVERNOR_ERROR":
            self.diary.write("fault", error=decision.detail)

    def spawn_on_files(self):
        self.diary.write("calls", call="govern on files")
        candidate, counters = self._candidate(), self.setup.files / "counters.json"
        record = evaluate_spawn(candidate, counters_path=counters, policy=self.setup.policy)
        if record["decision"] == "ALLOW":
            self.diary.write("allowed on files", at=record["at"], candidate=candidate)
        elif record["reason"] == "GOVERNOR_ERROR":
            self.diary.write("fault", error=record["detail"])

    def _candidate(self):
        """There are few enough of them that every budget is fought over."""
        task = f"task-{self.dice.randrange(8)}+{self.dice.randrange(2)}"
        sha = f"{self.dice.randrange(5):04x}"
        return {"task_id": task, "head_sha": sha, "terminal_state": "completed"}

    def _filler(self):
        """Now and then a commit of many pages, which takes longer and can be cut in the middle."""
        return "x" * self.dice.choice([0] * 19 + [100_000])

    def _some_job(self):
        if not self._known or self.dice.random() < 0.3:
            self.look_around()
        if not self._known:
            self._known = [self.ask("create", lambda: self.reg.create(PATIENT)).id]
        return self.dice.choice(self._known)


def _facts(job):
    deadline = job.deadline_at and job.deadline_at.timestamp()
    names = ("id", "version", "state", "outcome", "reason")
    return {name: getattr(job, name) for name in names} | {"deadline": deadline}
