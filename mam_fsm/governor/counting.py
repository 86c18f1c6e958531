"""How spawns are counted, and what the six gates make of the counts.

These rules serve a registry, plain files and a replay alike. A `History` only looks spawns up,
and the caller brings the time.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import attrs

from mam_fsm.governor.candidates import TERMINAL_STATES, Candidate
from mam_fsm.governor.decisions import Decision, DecisionKind, stamp
from mam_fsm.governor.policy import HOUR, MINUTE, Policy, circuit_window
from mam_fsm.machine.gates import Budget, Stop, not_before, sliding_window, stop_if_spent, walk
from mam_fsm.specs import GATES
from mam_fsm.text import counted, duration

CANCELLED_TREE = "the tree of its parent job was cancelled; waiting will not help"


class Spawn(NamedTuple):
    """One ALLOW. Spawns are numbered from 0 in order of time."""

    number: int
    at: float
    failed: bool
    has_job: bool = False
    is_live: bool = False
    #: When its job ended, if the job outlasted the circuit's window.
    late_at: float | None = None


class History(Protocol):
    """The spawns that have been allowed, and the state of the circuit."""

    #: The number of the first spawn that the circuit may count.
    first_sample: int
    #: It stays set after a cool-down, until one of the spawns made since, a probe, has succeeded.
    tripped_at: float | None

    @property
    def total(self) -> int:
        """How many spawns there have been."""

    @property
    def live(self) -> int:
        """How many spawns have a live job."""

    def spawn(self, number: int) -> Spawn: ...

    def has(self, result: str) -> bool:
        """Say whether the result with this identity was allowed."""

    def count(self, kind: str, name: str) -> int:
        """Count the spawns of a "task" or of a "family"."""

    def total_at(self, moment: float) -> int:
        """Count the spawns that were made up to and including a moment."""

    def failures_from(self, number: int) -> int:
        """Count the failures among this spawn and the later ones."""

    def last_good(self) -> int:
        """Return the number of the last spawn that has not failed, or -1."""

    def late_after(self, moment: float) -> list[Spawn]:
        """Return the spawns whose `late_at` is after a moment."""

    def next_deadline(self, first: int) -> float | None:
        """Return the earliest known deadline of the live spawns from number `first` on."""

    def add(self, candidate: Candidate, family: str, at: float, job_id: str | None) -> None: ...

    def cap_times(self, now: float) -> None:
        """Replace each spawn's times that are later than `now` with `now`."""


@attrs.frozen
class Question:
    """A candidate, with the facts about it that no history holds."""

    candidate: Candidate
    family: str
    #: Where else this result has been seen, as the end of a sentence.
    seen: str | None = None
    #: The caller's word that a spawn is live.
    is_locked: bool = False
    is_in_cancelled_tree: bool = False


@attrs.frozen
class Tally:
    """A history, counted under one policy at one instant."""

    history: History
    policy: Policy
    now: float

    def catch_up(self) -> None:
        """Apply what the clock alone has changed. Call it before counting."""
        history = self.history
        # What was stamped by a clock that ran ahead counts from now, and so for one window.
        history.cap_times(self.now)
        if history.tripped_at is not None:
            history.tripped_at = min(history.tripped_at, self.now)
        probe = self.probe()
        if probe and not probe.has_job and not probe.failed and not self._is_out(probe):
            history.tripped_at = None

    def decide(self, question: Question) -> Decision:
        """Walk the gates' machine to its end. Nothing is changed."""
        path, stop = walk(GATES, lambda gate: CHECKS[gate](self, question))
        return Decision(
            decision=DECISIONS[path[-1]],
            reason=path[-1].upper(),
            task_id=question.candidate.task_id,
            key=question.candidate.key,
            ts=stamp(self.now),
            retry_at=stop.retry_at if stop else None,
            path=path,
            candidate=question.candidate.fields,
            family=question.family,
            detail=stop.detail if stop else "",
        )

    def apply(self, question: Question, decision: Decision, job_id: str | None = None) -> None:
        """Count an ALLOW, with its job if it has one, or begin a trip."""
        if decision.decision == "ALLOW":
            self.history.add(question.candidate, question.family, self.now, job_id)
        elif decision.decision == "TRIP" and self.tripped_at() is None:
            restart_circuit(self.history, self.now)

    def tripped_at(self) -> float | None:
        """When the trip that now holds began. None after its cool-down."""
        end = self.after_cooldown(self.history.tripped_at)
        return None if end is not None and self.now >= end else self.history.tripped_at

    def after_cooldown(self, start: float | None) -> float | None:
        if start is None or self.policy.circuit_cooldown is None:
            return None
        return start + self.policy.circuit_cooldown

    def probe(self) -> Spawn | None:
        """The latest spawn since a cool-down, while none of those has succeeded."""
        history = self.history
        if history.tripped_at is None or history.total == history.first_sample:
            return None
        return history.spawn(history.total - 1)

    def live_budgets(self, is_locked: bool = False) -> list[Budget]:
        history, most = self.history, self.policy.max_live
        if is_locked:
            # The caller says only that there is no room, so a minute is a guess.
            budgets = [self._budget("max_live", most, "still live", self.now + MINUTE)]
        else:
            frees_at = history.next_deadline(0) if history.live >= most else None
            budgets = [self._budget("max_live", history.live, "still live", frees_at)]
        if history.tripped_at is not None and self.tripped_at() is None:
            budgets.append(self._probe_budget())
        return budgets

    def rate_budgets(self) -> list[Budget]:
        return [
            self._rate_budget("rate_per_min", MINUTE, "in the last minute"),
            self._rate_budget("rate_per_hour", HOUR, "in the last hour"),
        ]

    def loop_budgets(self, task_id: str, family: str) -> list[Budget]:
        count = self.history.count
        return [
            self._budget("loop_per_task", count("task", task_id), f"for task {task_id}"),
            self._budget("loop_per_family", count("family", family), f"for family {family}"),
        ]

    def circuit_budgets(self) -> list[Budget]:
        """These count only the spawns since the last trip or reset."""
        history, policy, window = self.history, self.policy, circuit_window(self.policy)
        first = max(history.total_at(self.now - window), history.first_sample)
        # A job that outlasts the window is a sample again when it ends.
        late = [
            spawn
            for spawn in history.late_after(self.now - window)
            if spawn.number >= history.first_sample and (spawn.late_at or 0) >= spawn.at + window
        ]
        samples = history.total - first + len(late)
        failures = history.failures_from(first) + sum(spawn.failed for spawn in late)
        rate = failures / samples if samples else 0
        streak = history.total - max(history.last_good() + 1, history.first_sample)
        when = f"in the last {duration(window)}"
        return [
            self._budget("circuit_max_spawn", history.total - first, when),
            Budget(
                "circuit_fail_rate",
                rate,
                policy.circuit_fail_rate,
                f"{failures} of {counted(samples, 'spawn')} failed {when}",
                spent=samples >= policy.circuit_min_samples and rate >= policy.circuit_fail_rate,
            ),
            self._budget("circuit_max_streak", streak, "failed in a row"),
        ]

    def _is_out(self, probe: Spawn) -> bool:
        """Say whether a probe still holds its place."""
        if probe.has_job:
            return probe.is_live
        # With no job, nothing reports the probe's end, so the probe is given one cool-down.
        end = self.after_cooldown(probe.at)
        return end is not None and self.now < end

    def _probe_budget(self) -> Budget:
        probe, used, frees_at = self.probe(), 0, None
        if probe and self._is_out(probe):
            used = 1
            if probe.has_job:
                frees_at = self.history.next_deadline(probe.number)
            else:
                frees_at = self.after_cooldown(probe.at)
        what = f"{counted(used, 'spawn')} on trial after a cool-down"
        return Budget("circuit_probe", used, 1, what, frees_at=not_before(frees_at))

    def _rate_budget(self, name: str, span: float, when: str) -> Budget:
        use = sliding_window(
            self.now,
            span,
            getattr(self.policy, name),
            total=self.history.total,
            total_at=self.history.total_at,
            time_past=lambda count: self.history.spawn(int(count)).at,
        )
        return self._budget(name, int(use.amount), when, use.frees_at)

    def _budget(self, name: str, used: int, which: str, frees_at: float | None = None) -> Budget:
        limit, what = getattr(self.policy, name), f"{counted(used, 'spawn')} {which}"
        return Budget(name, used, limit, what, frees_at=not_before(frees_at))


def restart_circuit(history: History, tripped_at: float | None) -> None:
    """Trip the circuit or, with None, reset it. Either way it starts again from no samples."""
    history.first_sample = history.total
    history.tripped_at = tripped_at


def terminal(tally: Tally, question: Question) -> Stop | None:
    state = question.candidate.terminal_state
    if state in TERMINAL_STATES:
        return None
    return Stop(
        f'"{state}" is not one of {", ".join(TERMINAL_STATES)}; come back when the task has ended'
    )


def dedup(tally: Tally, question: Question) -> Stop | None:
    candidate = question.candidate
    seen = "was allowed before" if tally.history.has(candidate.identity) else question.seen
    if seen is None:
        return None
    return Stop(f"{candidate.key} {seen}, and a result gets 1 spawn; waiting will not help")


def single_flight(tally: Tally, question: Question) -> Stop | None:
    budgets = tally.live_budgets(question.is_locked)
    return stop_if_spent(budgets, "; there is room as soon as one ends")


def rate(tally: Tally, question: Question) -> Stop | None:
    return stop_if_spent(tally.rate_budgets())


def loop(tally: Tally, question: Question) -> Stop | None:
    if question.is_in_cancelled_tree:
        return Stop(CANCELLED_TREE)
    budgets = tally.loop_budgets(question.candidate.task_id, question.family)
    return stop_if_spent(budgets, "; waiting will not help")


def circuit(tally: Tally, question: Question) -> Stop | None:
    advice = "" if tally.policy.circuit_cooldown else "; nothing spawns until a reset"
    if (since := tally.tripped_at()) is not None:
        detail = f"tripped since {stamp(since)}{advice}"
        return Stop(detail, not_before(tally.after_cooldown(since)))
    stop = stop_if_spent(tally.circuit_budgets(), advice)
    return stop and Stop(stop.detail, not_before(tally.after_cooldown(tally.now)))


#: What each live state of `GATES` asks. `GATES` gives their order.
CHECKS: dict[str, Callable[[Tally, Question], Stop | None]] = {
    check.__name__: check for check in (terminal, dedup, single_flight, rate, loop, circuit)
}

#: The decision that each terminal state of `GATES` stands for.
DECISIONS: dict[str, DecisionKind] = {
    "ok": "ALLOW",
    "non_terminal": "BLOCK",
    "dedup_hit": "BLOCK",
    "singleflight_live": "QUEUE",
    "rate_exceeded": "QUEUE",
    "loop_exceeded": "BLOCK",
    "circuit_trip": "TRIP",
}
