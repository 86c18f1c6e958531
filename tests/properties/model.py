"""What a registry should do, in memory. It imports nothing from the library, and must stay so."""

import math
from collections import Counter
from typing import NamedTuple


class Refused(Exception):
    """Its argument is the name of the error that the registry should raise."""


class Step(NamedTuple):
    event: str
    src: str
    dst: str
    reason: str | None
    at: float


class ModelJob:
    """One job, under a spec given as plain data."""

    def __init__(self, spec, now, data=None):
        self.states = {state["name"]: state for state in spec["states"]}
        self.edges = spec["edges"]
        self.initial = self.state = spec["initial"]
        self.created_at = self.entered_at = now
        self.data = dict(data or {})
        self.steps = []
        self.uses = Counter()
        self.owner = None  # "alive" or "dead" while it has one
        self.takeovers_left = spec.get("takeovers", 0)
        self.job_due = now + spec.get("deadline", math.inf)
        self.stays = Counter([self.state])
        self.state_due = now + self.length_of_stay()
        self.kept = {}  # for each event, oldest first: its reason, data and `within`
        self.keys = set()

    @property
    def outcome(self):
        return self.states[self.state].get("outcome")

    @property
    def reason(self):
        return self.steps[-1].reason if self.steps else None

    @property
    def deadline_at(self):
        return None if self.outcome else min(self.job_due, self.state_due)

    @property
    def waiting(self):
        return self.state == self.initial and self.owner is None

    def exits(self):
        shared = {edge["event"]: edge for edge in self.edges if edge["src"] == "*"}
        own = {edge["event"]: edge for edge in self.edges if edge["src"] == self.state}
        return {} if self.outcome else shared | own

    def defers(self):
        return self.states[self.state].get("defer", ())

    def length_of_stay(self, within=None):
        state = self.states[self.state]
        if "backoff" in state:
            first, most = state["backoff"]
            within = max(min(first * 2 ** (self.stays[self.state] - 1), most), within or 0)
        return min(state.get("deadline", math.inf), within or math.inf)

    def can_be_taken_over(self):
        return self.takeovers_left > 0 and not self.outcome and "owner_lost" not in self.exits()

    def take_over(self, at):
        """A backoff is a wait, so it runs on. Any other clock of the state stops."""
        self.takeovers_left -= 1
        self.owner, self.entered_at = None, at
        if "backoff" not in self.states[self.state]:
            self.state_due = math.inf
        self.steps.append(Step("owner_lost", self.state, self.state, "owner_lost", at))

    def get_owner(self, now):
        self.owner = "alive"
        if self.state_due == math.inf:
            self.state_due = now + self.length_of_stay()

    def take(self, event, at, reason=None, by_library=False, within=None, data=None):
        asked = event
        if event == "cancel" and event not in self.exits():
            event = "fail"
        if event not in self.exits():
            raise Refused("InvalidTransition")
        edge, src = self.exits()[event], self.state
        self.uses[src, event] += 1
        spent = "limit" in edge and self.uses[src, event] > edge["limit"]
        self.state, self.entered_at = edge["otherwise" if spent else "dst"], at
        self.stays[self.state] += 1
        self.state_due = at + self.length_of_stay(within)
        if spent and not by_library:
            reason = "limit"
        if reason is None and self.outcome in ("failure", "cancelled"):
            reason = "cancelled" if asked == "cancel" else event
        if self.outcome:
            self.owner = None
        self.steps.append(Step(event, src, self.state, reason, at))
        self.data |= data or {}
        self.take_a_kept_event(at)

    def take_a_kept_event(self, at):
        """The newest that has an edge here is taken. Only those that are deferred here stay."""
        kept, takeable = self.kept, [event for event in self.kept if event in self.exits()]
        self.kept = {event: kept[event] for event in kept if event in self.defers()}
        if takeable:
            reason, data, within = kept[takeable[-1]]
            self.take(takeable[-1], at, reason, within=within, data=data)

    def settle(self, now):
        """Catch up with the time, and return whether that moved the job."""
        before = len(self.steps)
        if self.owner == "dead" and self.can_be_taken_over():
            self.take_over(min(now, self.deadline_at))
        while not self.outcome and self.deadline_at <= now:
            event = "fail" if self.job_due <= self.state_due else "timeout"
            self.take(event, self.deadline_at, "timeout", by_library=True)
        if self.owner == "dead":
            self.take("fail", now, "owner_lost", by_library=True)
        return len(self.steps) > before


class Model:
    def __init__(self, clock):
        self.clock = clock
        self.jobs = {}

    def get(self, id):
        if id not in self.jobs:
            raise Refused("JobNotFound")
        self.jobs[id].settle(self.clock())
        return self.jobs[id]

    def live(self, id):
        if self.get(id).outcome:
            raise Refused("JobFinished")
        return self.jobs[id]

    def sweep(self):
        return {id for id, job in self.jobs.items() if job.settle(self.clock())}

    def create(self, id, spec, data, owner=None, priority=0):
        if id in self.jobs:
            raise Refused("JobExists")
        self.jobs[id] = ModelJob(spec, self.clock(), data)
        self.jobs[id].owner, self.jobs[id].priority = owner, priority
        return id

    def adopt(self, id, spec, data, priority):
        if id not in self.jobs:
            return self.create(id, spec, data, "alive", priority)
        if self.get(id).owner is None and not self.jobs[id].waiting:
            raise Refused("JobExists")
        return self.own(id)

    def own(self, id):
        if self.live(id).owner:
            raise Refused("JobOwned")
        self.jobs[id].get_owner(self.clock())
        return id

    def claim(self):
        for id, job in sorted(self.jobs.items(), key=lambda item: -item[1].priority):
            if job.waiting and self.get(id).waiting:
                return self.own(id)
        raise Refused("WaitTimeout")

    def send(self, id, event, reason, data, version, within=None, key=None):
        if key in self.get(id).keys:
            return self.jobs[id]
        job = self.live(id)
        if version not in (None, len(job.steps)):
            raise Refused("StaleVersion")
        if event in job.defers():
            job.kept.pop(event, None)
            job.kept[event] = (reason, data, within)
        else:
            job.take(event, self.clock(), reason, within=within, data=data)
        if key:
            job.keys.add(key)
        return job

    def release(self, id):
        self.live(id).owner = None
        return self.jobs[id]

    def leave(self, id, how, ended_it):
        """Leave a scope. `how` is the reason that a live job gets."""
        job = self.get(id)
        if job.outcome is None:
            event = "cancel" if how == "interrupted" else "fail"
            job.take(event, self.clock(), how, by_library=True)
            if how == "abandoned":
                raise Refused("JobAbandoned")
        elif how == "abandoned" and job.outcome != "success" and not ended_it:
            raise Refused("JobFailed")

    def prune(self, older_than):
        self.sweep()
        before = self.clock() - older_than
        old = [id for id, job in self.jobs.items() if job.outcome and job.entered_at <= before]
        for id in old:
            del self.jobs[id]
        return len(old)
