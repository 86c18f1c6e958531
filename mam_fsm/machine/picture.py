"""What a diagram shows, apart from any format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import attrs

from mam_fsm.machine.parts import ANY, Edge, Group, State
from mam_fsm.machine.table import Table
from mam_fsm.text import duration

ANY_LIVE = "any live state"


@attrs.frozen
class Arrow:
    """The events that lead from one state, a group or `ANY`, to another."""

    src: str
    dst: str
    labels: tuple[str, ...]
    happy: bool
    taken: bool


@attrs.frozen
class Picture:
    """States and arrows, the happy path's first. `visited` is the states of a marked run."""

    states: tuple[State, ...]
    arrows: tuple[Arrow, ...]
    visited: tuple[str, ...]
    #: What stands for all the states of a group, or of `ANY`, as the source of arrows.
    shared: Mapping[str, str]


def picture(table: Table, path: Iterable[str]) -> Picture:
    """Lay out a spec, marking the run that these events make."""
    at, visited = table.start, [table.initial]
    taken: Counter[tuple[str, str, bool]] = Counter()
    for event in path:
        taken[at.state, event, table.exhausted(at, event)] += 1
        at = table.step(at, event)
        visited.append(at.state)

    labels: dict[tuple[str, str, bool], list[str]] = {}
    for edge, drawn_once in _edges(table):
        for spent, dst, label in _branches(edge):
            times = taken[edge.src, edge.event, spent]
            if times:
                label = f"▶ {label}" if times == 1 else f"▶ {label} ×{times}"
            # A run that leaves by a shared exit gets an arrow from the state that it really left.
            if times or not drawn_once:
                labels.setdefault((edge.src, dst, times > 0), []).append(label)

    happy = _happy_path(table)
    arrows = [
        Arrow(src, dst, tuple(texts), happy=happy.get(src) == dst, taken=marked)
        for (src, dst, marked), texts in labels.items()
    ]
    first = dict.fromkeys([table.initial, *happy.values(), *table.edges])
    return Picture(
        states=tuple(map(table.state, first)),
        arrows=tuple(sorted(arrows, key=lambda arrow: not arrow.happy)),
        visited=tuple(visited) if taken else (),
        shared={
            arrow.src: ANY_LIVE if arrow.src == ANY else f"any state in {arrow.src}"
            for arrow in arrows
            if arrow.src not in table.states
        },
    )


def caption(table: Table, state: State) -> str:
    """Return what is written under a state's name: its outcome, or its clocks."""
    if state.outcome is not None:
        return state.outcome
    if state.deadline is not None:
        own = f"within {_span(state.deadline)}" if state.deadline else "at once"
    elif timed := table.timed_groups(state.name):
        own = f"on the clock of {timed[-1].name}"
    else:
        own = "no deadline" if table.deadline is None else "on the clock of the job"
    return own if state.heartbeat is None else f"{own}, a beat every {_span(state.heartbeat)}"


def group_title(group: Group) -> str:
    if group.deadline is None:
        return group.name
    return f"{group.name} (within {_span(group.deadline)}, then {group.event})"


def job_title(table: Table) -> str | None:
    if table.deadline is None:
        return None
    return f"the whole job (within {_span(table.deadline)}, then fail)"


def _span(seconds: float) -> str:
    return f"{seconds:g}s" if seconds < 60 else duration(seconds)


def _edges(table: Table) -> Iterator[tuple[Edge, bool]]:
    """Yield each state's edges and whether a shared exit stands for them, and then those exits."""
    live = {name: table.edges[name] for name in table.live}
    sharers = Counter(_shared(table, edge) for edges in live.values() for edge in edges.values())
    written = set(table.written_edges)
    shared = {
        edge: count == len(live if edge.src == ANY else table.members[edge.src])
        for edge, count in sharers.items()
        # An imported machine has a copy of each `*` edge in every state.
        if edge in written or count == len(live) > (2 if edge.dst in live else 1)
    }
    for state, edges in live.items():
        for edge in edges.values():
            yield _from(state, edge), _shared(table, edge) in shared
    for edge, by_all in shared.items():
        yield edge if by_all else attrs.evolve(edge, event=f"{edge.event} (by default)"), False


def _shared(table: Table, edge: Edge) -> Edge:
    """The edge as it would be written for many states at once."""
    return edge if edge.src in table.groups else _from(ANY, edge)


def _from(src: str, edge: Edge) -> Edge:
    return attrs.evolve(edge, src=src)


def _branches(edge: Edge) -> Iterator[tuple[bool, str, str]]:
    """Yield whether the limit is used up, the destination and the label."""
    if edge.otherwise is None:
        yield False, edge.dst, edge.event
    else:
        budget = "" if edge.budget is None else f" {edge.budget}"
        per = "" if edge.per is None else f" per {edge.per}"
        yield False, edge.dst, f"{edge.event} (limit {edge.limit}{budget}{per})"
        yield True, edge.otherwise, f"{edge.event} (past limit)"


def _happy_path(table: Table) -> Mapping[str, str]:
    """Map each state to the next on the way to success that keeps to the earliest edges."""
    trail, seen = [table.initial], {table.initial}
    while trail and table.state(trail[-1]).outcome != "success":
        onward = (edge.dst for edge in table.edges[trail[-1]].values() if edge.event != "timeout")
        if after := next((dst for dst in onward if dst not in seen), None):
            seen.add(after)
            trail.append(after)
        else:
            trail.pop()
    return dict(pairwise(trail))
