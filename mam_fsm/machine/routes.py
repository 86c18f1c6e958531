"""The fewest events from a position to a state.

Limits make far too many positions to search, and few limits matter to any one route. So the search
counts the uses of only some limited edges, at first none, and lets each other edge take either
branch. No real route is shorter than the one that it finds, so if that one replays, it is the
answer. If not, the search is repeated, and also counts the edges at which the replay went wrong.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from mam_fsm.machine import graph
from mam_fsm.machine.parts import (
    CounterKey,
    Edge,
    Position,
    Require,
    as_counts,
    counter_of,
    targets,
)
from mam_fsm.machine.table import Table

#: Past this many positions, a search goes on only to states that it has not reached yet.
MAX_SEARCHED = 200_000

_Counts = frozenset[tuple[CounterKey, int]]


class _Arrival(NamedTuple):
    """A position that the search has reached, and the event that led there from `before`."""

    before: "_Arrival | None"
    event: str
    state: str
    counts: _Counts
    #: Whether the route so far meets the requirement that it is to skip.
    is_met: bool = False


class Routes:
    """The routes from one position that use none of the events in `avoid`."""

    def __init__(self, table: Table, at: Position, avoid: Collection[str]) -> None:
        self._origin = at.state
        # Among routes of one length, the one with the earliest edges in the spec wins.
        rank = {edge: index for index, edge in enumerate(table.written_edges)}
        self._edges = {
            state: sorted((e for e in edges.values() if e.event not in avoid), key=rank.__getitem__)
            for state, edges in table.edges.items()
        }
        self._table = table
        self._used = as_counts(at.used)
        arcs = {s: [t for e in edges for t in targets(e)] for s, edges in self._edges.items()}
        self._component = {s: n for n, part in enumerate(graph.components(arcs)) for s in part}

    def to(self, goal: str, skipping: Require | None = None) -> tuple[str, ...] | None:
        """Return the events that lead to a state, or None. They do not meet `skipping`."""
        counted: set[CounterKey] = set()
        while (route := self._search(goal, skipping, counted)) is not None:
            if not (wrong := self._wrong_branches(route)):
                return tuple(arrival.event for arrival in route)
            counted |= wrong
        return None

    def _search(
        self, goal: str, skipping: Require | None, counted: Collection[CounterKey]
    ) -> list[_Arrival] | None:
        """Look at each position once, nearest first, until the goal (Dijkstra's algorithm)."""
        order = itertools.count()
        start = frozenset((key, count) for key, count in self._used.items() if key in counted)
        heap = [(0, next(order), _Arrival(None, "", self._origin, start))]
        positions: set[tuple[tuple[str, bool], _Counts]] = set()
        places: set[tuple[str, bool]] = set()
        while heap:
            distance, _, at = heapq.heappop(heap)
            if (place := (at.state, at.is_met)) == (goal, False):
                return _route_to(at)
            if place in places and (
                (place, at.counts) in positions or len(positions) >= MAX_SEARCHED
            ):
                continue
            positions.add((place, at.counts))
            places.add(place)
            for edge in self._edges[at.state]:
                for earliest, dst, counts in self._branches(at, edge, counted):
                    is_met = skipping is not None and self._table.is_met_after(
                        skipping, at.is_met, at.state, edge.event, dst
                    )
                    after = _Arrival(at, edge.event, dst, self._kept(counts, at.state, dst), is_met)
                    heapq.heappush(heap, (max(distance, earliest) + 1, next(order), after))
        return None

    def _kept(self, counts: _Counts, src: str, dst: str) -> _Counts:
        """Return the counts that are not cleared by a step, and can still matter after it."""
        is_one_way = self._component[dst] != self._component[src]
        if not is_one_way and self._table.enclosing[dst] == self._table.enclosing[src]:
            return counts
        kept = self._table.kept(dict(counts), dst)
        if is_one_way:
            # No run returns to the states that it has now left, so their own counts can go.
            left = self._component[src]
            kept = {key: n for key, n in kept.items() if self._component.get(key[0]) != left}
        return frozenset(kept.items())

    def _branches(
        self, at: _Arrival, edge: Edge, counted: Collection[CounterKey]
    ) -> Iterator[tuple[int, str, _Counts]]:
        """Yield each branch's fewest events before it can be taken, its state and its counts."""
        key = counter_of(at.state, edge)
        if edge.limit is None or edge.otherwise is None:
            yield 0, edge.dst, at.counts
        elif key not in counted:
            left = edge.limit - self._used.get(key, 0)
            if left or edge.per is not None:
                yield 0, edge.dst, at.counts
            # To use a limit up, a run must return to the edge, or take others with its budget.
            returns = self._component[edge.dst] == self._component[at.state]
            if not left or returns or edge.budget is not None:
                yield left, edge.otherwise, at.counts
        elif (counts := dict(at.counts)).get(key, 0) < edge.limit:
            counts[key] = counts.get(key, 0) + 1
            yield 0, edge.dst, frozenset(counts.items())
        else:
            yield 0, edge.otherwise, at.counts

    def _wrong_branches(self, route: list[_Arrival]) -> set[CounterKey]:
        """Return the limited edges at which a real run would not go the way that the route does."""
        wrong: set[CounterKey] = set()
        used = dict(self._used)
        state = self._origin
        for arrival in route:
            edge = self._table.edges[state][arrival.event]
            if edge.limit is not None:
                key = counter_of(state, edge)
                used[key] = used.get(key, 0) + 1
                if arrival.state != (edge.dst if used[key] <= edge.limit else edge.otherwise):
                    wrong.add(key)
            if self._table.enclosing[arrival.state] != self._table.enclosing[state]:
                used = self._table.kept(used, arrival.state)
            state = arrival.state
        return wrong


def _route_to(last: _Arrival) -> list[_Arrival]:
    route = []
    while last.before is not None:
        route.append(last)
        last = last.before
    return route[::-1]
