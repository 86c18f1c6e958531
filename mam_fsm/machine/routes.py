"""The fewest events from a position to a state.

Limits make far too many positions to search, and few limits matter to any one route. So the search
first lets each limited edge take whichever branch suits it. No real route is shorter than what that
finds, so if it replays, it is the answer. If not, the search runs again, counting the uses of the
edges that it got wrong.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from mam_fsm.machine import graph
from mam_fsm.machine.parts import CounterKey, Edge, Position, counter_of, targets, uses
from mam_fsm.machine.table import Table

#: Past this many positions, a search settles for a route that uses up no limit.
MAX_SEARCHED = 200_000

_Counts = frozenset[tuple[CounterKey, int]]


class _Step(NamedTuple):
    before: "_Step | None"
    event: str
    state: str
    counts: _Counts


class Routes:
    """Routes from one position, which share the work that they can."""

    def __init__(self, table: Table, at: Position, avoid: Collection[str]) -> None:
        self._origin = at.state
        rank = {edge: index for index, edge in enumerate(table.written_edges)}
        self._edges = {
            state: sorted((e for e in edges.values() if e.event not in avoid), key=rank.__getitem__)
            for state, edges in table.edges.items()
        }
        self._table = table
        self._used = uses(at.used)
        arcs = {s: [t for e in edges for t in targets(e)] for s, edges in self._edges.items()}
        self._component = {s: n for n, part in enumerate(graph.components(arcs)) for s in part}

    def to(self, goal: str) -> tuple[str, ...] | None:
        """Return the events that lead to a state, or None."""
        counted: set[CounterKey] = set()
        last = self._uncounted.get(goal)
        while last is not None:
            steps = _steps_to(last)
            wrong = self._misjudged(steps)
            if not wrong:
                return tuple(step.event for step in steps)
            counted |= wrong
            last = self._find(goal, counted)
        return None

    @cached_property
    def _uncounted(self) -> Mapping[str, _Step]:
        return {step.state: step for step in self._search(counted=())}

    def _find(self, goal: str, counted: Collection[CounterKey]) -> _Step | None:
        for searched, step in enumerate(self._search(counted)):
            if step.state == goal:
                return step
            if searched == MAX_SEARCHED:
                simple = self._search(counted=(), guess=False)
                found = next((step for step in simple if step.state == goal), None)
                return None if found is None or self._misjudged(_steps_to(found)) else found
        return None

    def _search(self, counted: Collection[CounterKey], guess: bool = True) -> Iterator[_Step]:
        """Yield each position once, nearest first (Dijkstra's algorithm)."""
        order = itertools.count()
        start = frozenset((key, count) for key, count in self._used.items() if key in counted)
        heap = [(0, next(order), _Step(None, "", self._origin, start))]
        seen: set[tuple[str, _Counts]] = set()
        while heap:
            distance, _, step = heapq.heappop(heap)
            if (step.state, step.counts) in seen:
                continue
            seen.add((step.state, step.counts))
            yield step
            for edge in self._edges[step.state]:
                for earliest, dst, counts in self._branches(step, edge, counted, guess):
                    after = _Step(step, edge.event, dst, self._kept(counts, step.state, dst))
                    heapq.heappush(heap, (max(distance, earliest) + 1, next(order), after))

    def _kept(self, counts: _Counts, src: str, dst: str) -> _Counts:
        """Return the counts that are not cleared by a step, and can still matter after it."""
        kept = self._table.kept(dict(counts), dst)
        if self._component[dst] != self._component[src]:
            # No run returns to the states that it has now left, so their own counts can go.
            left = self._component[src]
            kept = {key: n for key, n in kept.items() if self._component.get(key[0]) != left}
        return frozenset(kept.items())

    def _branches(
        self, step: _Step, edge: Edge, counted: Collection[CounterKey], guess: bool
    ) -> Iterator[tuple[int, str, _Counts]]:
        """Yield the events that must come first at the least, the destination, and the counts."""
        if edge.limit is None or edge.otherwise is None:
            yield 0, edge.dst, step.counts
            return
        key = counter_of(step.state, edge)
        if key in counted:
            counts = dict(step.counts)
            if counts.get(key, 0) < edge.limit:
                counts[key] = counts.get(key, 0) + 1
                yield 0, edge.dst, frozenset(counts.items())
            else:
                yield 0, edge.otherwise, step.counts
            return
        left = edge.limit - self._used.get(key, 0)
        if left or (guess and edge.limit and edge.per is not None):
            yield 0, edge.dst, step.counts
        # To use a limit up, a run must come back to the edge, or take others that share its count.
        repeats = (
            edge.budget is not None or self._component[edge.dst] == self._component[step.state]
        )
        if not left or (guess and repeats):
            yield left, edge.otherwise, step.counts

    def _misjudged(self, steps: list[_Step]) -> set[CounterKey]:
        """Return the limited edges at which a real run would not go the way that the steps do."""
        wrong: set[CounterKey] = set()
        used = dict(self._used)
        state = self._origin
        for step in steps:
            edge = self._table.edges[state][step.event]
            if edge.limit is not None:
                key = counter_of(state, edge)
                used[key] = used.get(key, 0) + 1
                if step.state != (edge.dst if used[key] <= edge.limit else edge.otherwise):
                    wrong.add(key)
            if self._table.enclosing[step.state] != self._table.enclosing[state]:
                used = self._table.kept(used, step.state)
            state = step.state
        return wrong


def _steps_to(last: _Step) -> list[_Step]:
    steps = []
    while last.before is not None:
        steps.append(last)
        last = last.before
    return steps[::-1]
