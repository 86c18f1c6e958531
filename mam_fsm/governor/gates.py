"""The six gates: pure functions of a policy, a candidate and a snapshot of usage."""

from collections.abc import Callable

import attrs

from mam_fsm.governor.candidates import TERMINAL_STATES, Candidate
from mam_fsm.governor.decisions import Decision, Verdict, stamp
from mam_fsm.governor.policy import Policy, circuit_window
from mam_fsm.machine.gates import Budget, Stop, Use, not_before, stop_if_spent, walk
from mam_fsm.specs import GATES
from mam_fsm.text import duration

CLOSED_TREE = "the tree of its parent job was cancelled; waiting will not help"


@attrs.frozen(kw_only=True)
class Counts:
    """All that the gates know about earlier spawns, for one task at one instant."""

    now: float
    task_id: str
    family: str
    #: Where this result has been seen, as the end of a sentence.
    seen: str | None
    live: Use
    last_minute: Use
    last_hour: Use
    task_spawns: int
    family_spawns: int
    tripped_at: float | None
    #: These four count only spawns since the last trip or reset.
    circuit_spawns: int
    samples: int
    failures: int
    streak: int
    #: From a cool-down until a spawn has succeeded, the live spawns made since. Otherwise None.
    probes: Use | None = None
    #: Whether the candidate's parent is in a tree of jobs that was cancelled.
    is_closed: bool = False


def live_budgets(policy: Policy, usage: Counts) -> list[Budget]:
    budgets = [_sliding("max_live", usage.live, policy.max_live, "still live")]
    if usage.probes is not None:
        budgets.append(_sliding("circuit_probe", usage.probes, 1, "on trial after a cool-down"))
    return budgets


def rate_budgets(policy: Policy, usage: Counts) -> list[Budget]:
    return [
        _sliding("rate_per_min", usage.last_minute, policy.rate_per_min, "in the last minute"),
        _sliding("rate_per_hour", usage.last_hour, policy.rate_per_hour, "in the last hour"),
    ]


def loop_budgets(policy: Policy, usage: Counts) -> list[Budget]:
    task, family = f"for task {usage.task_id}", f"for family {usage.family}"
    return [
        _counted("loop_per_task", usage.task_spawns, policy.loop_per_task, task),
        _counted("loop_per_family", usage.family_spawns, policy.loop_per_family, family),
    ]


def circuit_budgets(policy: Policy, usage: Counts) -> list[Budget]:
    window = f"in the last {duration(circuit_window(policy))}"
    rate = usage.failures / usage.samples if usage.samples else 0
    return [
        _counted("circuit_max_spawn", usage.circuit_spawns, policy.circuit_max_spawn, window),
        Budget(
            "circuit_fail_rate",
            rate,
            policy.circuit_fail_rate,
            f"{usage.failures} of {_spawns(usage.samples)} failed {window}",
            spent=usage.samples >= policy.circuit_min_samples and rate >= policy.circuit_fail_rate,
        ),
        _counted("circuit_max_streak", usage.streak, policy.circuit_max_streak, "failed in a row"),
    ]


def _counted(name: str, count: int, limit: int, where: str) -> Budget:
    return Budget(name, count, limit, f"{_spawns(count)} {where}")


def _sliding(name: str, use: Use, limit: int, where: str) -> Budget:
    return attrs.evolve(
        _counted(name, int(use.amount), limit, where), frees_at=not_before(use.frees_at)
    )


def _spawns(count: int) -> str:
    return "1 spawn" if count == 1 else f"{count} spawns"


def terminal(policy: Policy, candidate: Candidate, usage: Counts) -> Stop | None:
    if candidate.terminal_state in TERMINAL_STATES:
        return None
    return Stop(
        f'"{candidate.terminal_state}" is not one of {", ".join(TERMINAL_STATES)}; '
        "come back when the task has ended"
    )


def dedup(policy: Policy, candidate: Candidate, usage: Counts) -> Stop | None:
    if usage.seen is None:
        return None
    return Stop(f"{candidate.key} {usage.seen}, and a result gets 1 spawn; waiting will not help")


def single_flight(policy: Policy, candidate: Candidate, usage: Counts) -> Stop | None:
    return stop_if_spent(live_budgets(policy, usage), "; there is room as soon as one ends")


def rate(policy: Policy, candidate: Candidate, usage: Counts) -> Stop | None:
    return stop_if_spent(rate_budgets(policy, usage))


def loop(policy: Policy, candidate: Candidate, usage: Counts) -> Stop | None:
    if usage.is_closed:
        return Stop(CLOSED_TREE)
    return stop_if_spent(loop_budgets(policy, usage), "; waiting will not help")


def circuit(policy: Policy, candidate: Candidate, usage: Counts) -> Stop | None:
    advice = "" if policy.circuit_cooldown else "; nothing spawns until a reset"
    if usage.tripped_at is not None:
        detail = f"tripped since {stamp(usage.tripped_at)}"
        return Stop(detail + advice, not_before(cooled_at(policy, usage.tripped_at)))
    stop = stop_if_spent(circuit_budgets(policy, usage), advice)
    return stop and Stop(stop.detail, not_before(cooled_at(policy, usage.now)))


def cooled_at(policy: Policy, tripped_at: float | None) -> float | None:
    """When a trip ends by itself, if it does."""
    if tripped_at is None or policy.circuit_cooldown is None:
        return None
    return tripped_at + policy.circuit_cooldown


def has_cooled(policy: Policy, tripped_at: float | None, now: float) -> bool:
    end = cooled_at(policy, tripped_at)
    return end is not None and now >= end


#: What each live state of `GATES` asks. Their order is the machine's business.
CHECKS: dict[str, Callable[[Policy, Candidate, Counts], Stop | None]] = {
    check.__name__: check for check in (terminal, dedup, single_flight, rate, loop, circuit)
}

DECISIONS: dict[str, Verdict] = {
    "ok": "ALLOW",
    "non_terminal": "BLOCK",
    "dedup_hit": "BLOCK",
    "singleflight_live": "QUEUE",
    "rate_exceeded": "QUEUE",
    "loop_exceeded": "BLOCK",
    "circuit_trip": "TRIP",
}


def decide(policy: Policy, candidate: Candidate, usage: Counts) -> Decision:
    """Walk the gates' machine to its end."""
    path, stop = walk(GATES, lambda gate: CHECKS[gate](policy, candidate, usage))
    return Decision(
        decision=DECISIONS[path[-1]],
        reason=path[-1].upper(),
        task_id=candidate.task_id,
        key=candidate.key,
        ts=stamp(usage.now),
        retry_at=stop.retry_at if stop else None,
        path=path,
        candidate=candidate.fields,
        family=usage.family,
        detail=stop.detail if stop else "",
    )
