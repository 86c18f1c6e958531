"""Deciding a recorded history again, under another policy."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs

from mam_fsm.governor.candidates import parse
from mam_fsm.governor.decisions import Decision
from mam_fsm.governor.gates import CLOSED_TREE, decide, has_cooled
from mam_fsm.governor.policy import Policy, circuit_window
from mam_fsm.governor.tally import Tally
from mam_fsm.governor.temporary_map import TemporaryMap
from mam_fsm.machine.gates import Use


def replay(
    records: Iterable[Mapping[str, Any]], policy: Policy
) -> Iterator[tuple[Decision, Decision]]:
    """Pair each recorded decision with the one that `policy` would have made.

    A record is a decision or, in a registry, an `event`: a job has `ended`, or a `reset`.
    """
    world = _World(policy)
    for record in records:
        if record.get("event") == "ended":
            outcome = record.get("outcome") or ("failure" if record["failed"] else "success")
            world.end(record["job_id"], record["at"], outcome)
        elif record.get("event") == "reset":
            world.reset()
        else:
            if record.get("reset"):
                world.reset()
            was = Decision.from_dict(record)
            yield was, world.decide(was, record["at"])


@attrs.define
class _World:
    """What would have been spawned so far."""

    policy: Policy
    tally: Tally = attrs.Factory(
        lambda: Tally(results=TemporaryMap(), tasks=TemporaryMap(), families=TemporaryMap())
    )
    #: The results that were really allowed, as keys, and those of them with a job, by its id.
    allowed: TemporaryMap[int] = attrs.Factory(TemporaryMap)
    jobs: TemporaryMap[str] = attrs.Factory(TemporaryMap)
    #: A job is live here only if both policies started it: no other's length is known.
    live: set[str] = attrs.Factory(set)
    #: The number and the end of each spawn that outlasted the circuit's window.
    late: list[tuple[int, float]] = attrs.Factory(list)
    #: From a cool-down until a spawn has succeeded, the live jobs made since. Otherwise None.
    probes: set[str] | None = None

    def reset(self) -> None:
        self.tally.clear_samples(None)
        self.probes = None

    def end(self, job_id: str, at: float, outcome: str) -> None:
        self.live.discard(job_id)
        if self.probes and job_id in self.probes:
            self.probes = None if outcome == "success" else self.probes - {job_id}
        number = self.tally.results.get(self.jobs.get(job_id, ""), -1)
        if number < 0:
            return
        if outcome == "failure":
            self.tally.fail(number)
        if at >= self.tally.times[number] + circuit_window(self.policy):
            self.late.append((number, at))

    def decide(self, was: Decision, now: float) -> Decision:
        if was.family is None:
            return was  # a fault, which no policy would have prevented
        policy, tally, candidate = self.policy, self.tally, parse(was.candidate)
        if has_cooled(policy, tally.tripped_at, now):
            self.probes = set()
        tally.catch_up(policy, now)
        self.late = [
            (number, at)
            for number, at in self.late
            if at > now - circuit_window(policy) and number >= tally.first_sample
        ]
        usage = tally.usage(policy, candidate, was.family, now)
        usage = attrs.evolve(
            usage,
            live=Use(len(self.live)),
            is_closed=was.detail == CLOSED_TREE,
            probes=None if self.probes is None else Use(len(self.probes)),
            samples=usage.samples + len(self.late),
            failures=usage.failures + sum(tally.has_failed(number) for number, _ in self.late),
        )
        # What the record does not explain came from outside: a ledger, or the caller's lock.
        if was.reason == "DEDUP_HIT" and candidate.identity not in self.allowed:
            usage = attrs.evolve(usage, seen="was in the ledger")
        if was.reason == "SINGLEFLIGHT_LIVE" and not self.jobs:
            usage = attrs.evolve(usage, live=Use(policy.max_live))

        would = decide(policy, candidate, usage)
        if was.decision == "ALLOW":
            self.allowed[candidate.identity] = 1
        if was.job_id:
            self.jobs[was.job_id] = candidate.identity
        if would.decision == "ALLOW":
            tally.spend(candidate, was.family, now)
            if was.job_id:
                self.live.add(was.job_id)
                if self.probes is not None:
                    self.probes.add(was.job_id)
        if would.decision == "TRIP" and tally.tripped_at is None:
            tally.clear_samples(now)
            self.probes = None
        return would
