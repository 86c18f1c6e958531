"""The clocks that run for a live job. Pure: the caller brings the time."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from mam_fsm.machine import Spec
from mam_fsm.registry.job import ClockKind
from mam_fsm.registry.rows import Row, damaged


class Running(NamedTuple):
    kind: ClockKind
    #: The spec's, group's or state's.
    name: str
    due: float


def of(row: Row) -> list[Running]:
    """Return a live job's clocks, outermost first."""
    if not isinstance(row.deadline_at, float) or not isinstance(row.entered_at, float):
        raise damaged(row.id, "it is live and has no deadline")
    try:
        stored = orjson.loads(row.clocks or "")
        return [Running(kind, name, float(due)) for kind, name, due in stored]
    except (TypeError, ValueError) as error:
        raise damaged(row.id, f"its clocks cannot be read ({error})") from error


def on_entering(
    spec: Spec, name: str, now: float, before: Sequence[Running] = (), within: float | None = None
) -> list[Running]:
    """Return the clocks after a step. Those of the job, and of groups that it stays in, run on."""
    table = spec.table
    state = table.states[name]
    if state.outcome is not None:
        return []
    spans: list[tuple[ClockKind, str, float | None]] = [("job", spec.name, spec.deadline)]
    spans += [("group", group.name, group.deadline) for group in table.enclosing[name]]
    stay = state.deadline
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
    if clock.kind == "group":
        return spec.table.groups[clock.name].event
    return "fail" if clock.kind == "job" else "timeout"


def as_columns(clocks: Sequence[Running]) -> tuple[float | None, str | None]:
    """Return a row's `deadline_at` and `clocks`."""
    if not clocks:
        return None, None
    return first_due(clocks).due, orjson.dumps([tuple(clock) for clock in clocks]).decode()
