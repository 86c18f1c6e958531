"""The cycles that no limit ends. Either a clock ends such a cycle, or a run can last forever."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from mam_fsm.machine import graph
from mam_fsm.machine.parts import Edge, Group, last_target
from mam_fsm.machine.table import Table


class Branch(NamedTuple):
    """One way that an edge can go. It is `counted` if it uses up some of the edge's limit."""

    edge: Edge
    dst: str
    counted: bool


class Cycle(NamedTuple):
    """States that a run can go round without using a limit up, and one lap among them.

    It is `timed` if one clock runs all the while: that of `group`, or else the job's.
    """

    states: list[str]
    lap: list[Branch]
    timed: bool
    group: Group | None


def unlimited_cycles(table: Table) -> Iterator[Cycle]:
    """Yield one cycle for each set of states that reach each other without using a limit up."""
    # Cycles of plain edges come first, because those replay lap after lap from a trace.
    reported: dict[bool, set[str]] = {True: set(), False: set()}
    for usable in (lambda edge: edge.limit is None, lambda edge: True):
        for cycle in _cycles(table, usable):
            if reported[cycle.timed].isdisjoint(cycle.states):
                reported[cycle.timed].update(cycle.states)
                yield cycle


@lru_cache(maxsize=128)
def has_timed_cycle(table: Table) -> bool:
    return not table.is_simple and any(cycle.timed for cycle in unlimited_cycles(table))


def _branches(edge: Edge) -> Iterator[Branch]:
    yield Branch(edge, last_target(edge), counted=False)
    # A count that is never cleared runs out, so only one with `per` can be part of such a cycle.
    if edge.limit and edge.per is not None:
        yield Branch(edge, edge.dst, counted=True)


def _cycles(table: Table, usable: Callable[[Edge], bool]) -> Iterator[Cycle]:
    whole = {
        state: [b for edge in edges.values() if usable(edge) for b in _branches(edge)]
        for state, edges in table.edges.items()
    }
    to_search = [whole]
    for branches in to_search:
        for states in graph.components(_arcs(branches)):
            members = set(states)
            inside = {s: [b for b in branches[s] if b.dst in members] for s in states}
            if not inside[states[0]]:
                continue
            # Without the branches whose counts run out, the set may split.
            if (lasting := without_spent_counts(table, inside)) != inside:
                to_search.append(lasting)
                continue
            around = table.groups_around(states)
            clock = next((group for group in reversed(around) if group.deadline), None)
            timed = clock is not None or table.deadline is not None
            yield Cycle(states, _lap(table, inside, depth=len(around)), timed, clock)


def without_spent_counts(
    table: Table, branches: Mapping[str, list[Branch]]
) -> dict[str, list[Branch]]:
    """Return the branches that a run can take again and again while it stays in these states."""
    # Such a run never leaves the groups around the states, so it cannot clear their counts.
    never_cleared = {None, *(group.name for group in table.groups_around(branches))}
    return {
        state: [b for b in branches[state] if not (b.counted and b.edge.per in never_cleared)]
        for state in branches
    }


def _arcs(branches: Mapping[str, list[Branch]]) -> dict[str, list[str]]:
    return {s: list(dict.fromkeys(b.dst for b in reversed(branches[s]))) for s in branches}


def _lap(table: Table, branches: Mapping[str, list[Branch]], depth: int) -> list[Branch]:
    """Return a shortest lap that leaves every group but the `depth` that hold all these states."""
    arcs = _arcs(branches)
    start = next(iter(arcs))
    states = graph.path(arcs, start, start)
    if len(table.groups_around(states)) > depth:
        # That lap stays in a smaller group, whose clock or counts could end it. Go out and back.
        smaller = table.members[table.enclosing[start][depth].name]
        outside = next(state for state in graph.reached(arcs, start) if state not in smaller)
        states = graph.path(arcs, outside, outside)
        if smaller.isdisjoint(states):
            states = graph.path(arcs, start, outside) + graph.path(arcs, outside, start)[1:]
    return [next(b for b in branches[src] if b.dst == dst) for src, dst in pairwise(states)]
