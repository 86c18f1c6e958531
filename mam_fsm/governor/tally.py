"""Spawns counted in memory: what a counters file holds, and what a replay builds up."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import MutableMapping
from functools import partial

import attrs

from mam_fsm.governor.candidates import Candidate
from mam_fsm.governor.gates import Counts, has_cooled
from mam_fsm.governor.policy import HOUR, MINUTE, Policy, circuit_window
from mam_fsm.machine.gates import Use, sliding_window


@attrs.define
class Tally:
    """A spawn's number is its index in `times`."""

    #: When each spawn was allowed, in order.
    times: list[float] = attrs.Factory(list)
    #: The numbers of the spawns that failed, in order.
    failed: list[int] = attrs.Factory(list)
    #: The spawn's number, by the identity of each result that was allowed.
    results: MutableMapping[str, int] = attrs.Factory(dict)
    tasks: MutableMapping[str, int] = attrs.Factory(dict)
    families: MutableMapping[str, int] = attrs.Factory(dict)
    #: The number of the first spawn that the circuit may count.
    first_sample: int = 0
    tripped_at: float | None = None

    def catch_up(self, policy: Policy, now: float) -> bool:
        """End a cool-down, and bring back times from the future. Say if anything changed."""
        before = (self.times[-1:], self.tripped_at)
        ahead = bisect_right(self.times, now)
        self.times[ahead:] = [now] * (len(self.times) - ahead)
        if self.tripped_at is not None:
            self.tripped_at = min(self.tripped_at, now)
        if has_cooled(policy, self.tripped_at, now):
            self.tripped_at = None
        return before != (self.times[-1:], self.tripped_at)

    def usage(self, policy: Policy, candidate: Candidate, family: str, now: float) -> Counts:
        """Take a snapshot. The caller adds what it knows of live jobs and ledgers."""
        first = max(bisect_right(self.times, now - circuit_window(policy)), self.first_sample)
        return Counts(
            now=now,
            task_id=candidate.task_id,
            family=family,
            seen="was allowed before" if candidate.identity in self.results else None,
            live=Use(),
            last_minute=self._window(now, MINUTE, policy.rate_per_min),
            last_hour=self._window(now, HOUR, policy.rate_per_hour),
            task_spawns=self.tasks.get(candidate.task_id, 0),
            family_spawns=self.families.get(family, 0),
            tripped_at=self.tripped_at,
            circuit_spawns=len(self.times) - first,
            samples=len(self.times) - first,
            failures=len(self.failed) - bisect_left(self.failed, first),
            streak=self._streak(),
        )

    def spend(self, candidate: Candidate, family: str, now: float) -> int:
        """Count a spawn, and return its number."""
        number = len(self.times)
        self.times.append(now)
        self.results[candidate.identity] = number
        self.tasks[candidate.task_id] = self.tasks.get(candidate.task_id, 0) + 1
        self.families[family] = self.families.get(family, 0) + 1
        if candidate.failed:
            self.failed.append(number)
        return number

    def has_failed(self, number: int) -> bool:
        return bisect_left(self.failed, number) != bisect_right(self.failed, number)

    def fail(self, number: int) -> None:
        if not self.has_failed(number):
            insort(self.failed, number)

    def clear_samples(self, tripped_at: float | None) -> None:
        """Trip the circuit or, with None, reset it. Either way it starts again from no samples."""
        self.first_sample = len(self.times)
        self.tripped_at = tripped_at

    def _window(self, now: float, span: float, limit: int) -> Use:
        return sliding_window(
            now,
            span,
            limit,
            total=len(self.times),
            total_at=partial(bisect_right, self.times),
            time_past=lambda count: self.times[int(count)],
        )

    def _streak(self) -> int:
        # `failed[i] - i` never falls, and has this value from the last good spawn onwards.
        good = len(self.times) - len(self.failed)
        start = bisect_left(range(len(self.failed)), good, key=lambda i: self.failed[i] - i)
        return min(len(self.failed) - start, len(self.times) - self.first_sample)
