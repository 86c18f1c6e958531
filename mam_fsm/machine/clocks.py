"""The clocks that run during a spec's live states. The caller brings the time."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mam_fsm.machine.spec import Spec

ClockKind = Literal["job", "group", "state", "heartbeat"]


class Running(NamedTuple):
    """A clock that has been started."""

    kind: ClockKind
    #: The name of the spec, group or state that the clock belongs to.
    name: str
    due: float


def doubled(first: float, times: int, most: float) -> float:
    """Return `first` after doubling it so many `times`, but no more than `most`."""
    return min(first * 2.0 ** min(times, 1000), most)  # a higher power overflows a float


def on_entering(
    spec: Spec,
    name: str,
    now: float,
    before: Sequence[Running] = (),
    within: float | None = None,
    number: int = 1,
) -> list[Running]:
    """Return the clocks after a step. Those of the job, and of groups that it stays in, run on.

    `number` says which of the job's stays in this state begins, from 1. `within` is a wait that the
    step asked for: it can shorten the state's deadline, and lengthen its backoff.
    """
    table = spec.table
    state = table.states[name]
    if state.outcome is not None:
        return []
    spans: list[tuple[ClockKind, str, float | None]] = [("job", spec.name, spec.deadline)]
    spans += [("group", group.name, group.deadline) for group in table.enclosing[name]]
    stay = state.deadline
    if state.backoff is not None:
        first, most = state.backoff
        within = max(doubled(first, number - 1, most), within or 0)
    if within is not None and "timeout" in table.edges[name]:
        stay = within if stay is None else min(stay, within)
    spans += [("state", name, stay), ("heartbeat", name, state.heartbeat)]
    run_on = {clock[:2]: clock for clock in before if clock.kind in ("job", "group")}
    return [
        run_on.get((kind, whose)) or Running(kind, whose, now + seconds)
        for kind, whose, seconds in spans
        if seconds is not None
    ]


def after_beat(clocks: Sequence[Running], spec: Spec, now: float) -> list[Running]:
    """Return the clocks after a heartbeat, which restarts only the heartbeat's clock."""
    return [
        clock._replace(due=max(clock.due, now + (spec.state(clock.name).heartbeat or 0)))
        if clock.kind == "heartbeat"
        else clock
        for clock in clocks
    ]


def first_due(clocks: Sequence[Running]) -> Running:
    """Return the clock that fires first: the earliest, and on a tie the outermost."""
    return min(clocks, key=lambda clock: clock.due)


def event_of(clock: Running, spec: Spec) -> str:
    """Return the event that a clock sends when it falls due."""
    if clock.kind == "group":
        return spec.table.groups[clock.name].event
    return "fail" if clock.kind == "job" else "timeout"
