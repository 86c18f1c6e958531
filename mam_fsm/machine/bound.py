"""The most time and the most turns that a run of a safe spec can take.

Each is exact, or an upper bound if the spec has too many positions to look at. Any event may come
at any time, so a run can take every path, and spend in each state whatever its clocks and its
`turns` allow. The searches work backwards from the ends. The time that a run has ahead of it
depends on how much is left on each clock that it is under, so that time is kept as a `Future`.
"""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from operator import ge
from typing import NamedTuple

from mam_fsm.machine import graph
from mam_fsm.machine.parts import ANY, CounterKey, Edge, Group, State, counter_of, last_target
from mam_fsm.machine.table import Table

MAX_POSITIONS = 100_000

#: The names of the clocks over a state, outermost first. The job's own is `ANY`.
Clocks = tuple[str, ...]
#: For each of those clocks, the time that comes after a run leaves it; and last, the total.
Future = tuple[int, ...]


class Positions(NamedTuple):
    """Every position that a run can reach, numbered from the start's 0."""

    #: Each position's state.
    states: list[str]
    #: The position after each event, in the order of the state's edges.
    moves: dict[int, list[int]]
    #: The sets of positions that reach each other, each after all that it leads to.
    backwards: list[list[int]]


class _Move(NamedTuple):
    """What an edge does to packed counts: it adds `unit` to the bits in `field`, up to `limit`."""

    field: int
    limit: int
    unit: int
    #: Each branch's state, and the bits that a run keeps there.
    dst: str
    kept: int
    last: str
    kept_at_last: int


class _PackedCounts:
    """A position's counts as fields of one integer: a tuple of them can be 10,000 long."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._shift: dict[CounterKey, int] = {}
        self._fields_of: dict[str | None, int] = {}
        bits = 0
        # Counts near the start get the low bits, so that the integers stay small.
        for state in graph.reachable(table):
            for edge in table.edges[state].values():
                if edge.limit and (key := counter_of(state, edge)) not in self._shift:
                    self._shift[key], bits = bits, bits + edge.limit.bit_length()
                    field = (1 << bits) - (1 << self._shift[key])
                    self._fields_of[edge.per] = self._fields_of.get(edge.per, 0) | field

    def move(self, state: str, edge: Edge) -> _Move:
        shift, limit = self._shift.get(counter_of(state, edge), 0), edge.limit or 0
        field = ((1 << limit.bit_length()) - 1) << shift
        dst, last = edge.dst, last_target(edge)
        kept, kept_at_last = self._kept(state, dst), self._kept(state, last)
        return _Move(field, limit << shift, 1 << shift, dst, kept, last, kept_at_last)

    def _kept(self, src: str, dst: str) -> int:
        """Return a mask that clears the counts of the groups that this step leaves."""
        table = self._table
        left = (g.name for g in table.enclosing[src] if dst not in table.members[g.name])
        return ~sum(self._fields_of.get(name, 0) for name in left)


def explore(table: Table) -> Positions | None:
    """Find every position, or return None if there are more than `MAX_POSITIONS`."""
    layout = _PackedCounts(table)
    positions = [(table.initial, 0)]
    numbers = {positions[0]: 0}
    moves: dict[int, list[int]] = {}
    moves_from: dict[str, list[_Move]] = {}
    for number, (state, counts) in enumerate(positions):
        if state not in moves_from:
            moves_from[state] = [layout.move(state, edge) for edge in table.edges[state].values()]
        onward = moves[number] = []
        for field, limit, unit, dst, kept, last, kept_at_last in moves_from[state]:
            has_room = (counts & field) < limit
            after = (dst, (counts + unit) & kept) if has_room else (last, counts & kept_at_last)
            onward.append(numbers.setdefault(after, len(positions)))
            if onward[-1] == len(positions):
                positions.append(after)
        if len(positions) > MAX_POSITIONS:
            return None
    return Positions([state for state, _ in positions], moves, graph.components(moves)[::-1])


class _Times:
    """A spec's clocks in whole units of one size, so that sums and comparisons are exact."""

    def __init__(self, table: Table) -> None:
        parts: list[State | Group] = [*table.states.values(), *table.groups.values()]
        seconds = {ANY: table.deadline} | {part.name: part.deadline for part in parts}
        exact = {name: Fraction(value) for name, value in seconds.items() if value is not None}
        # Every float's denominator is a power of two, so the largest holds all the others.
        self.per_second = max((value.denominator for value in exact.values()), default=1)
        self.limit = {name: int(value * self.per_second) for name, value in exact.items()}
        job = () if table.deadline is None else (ANY,)
        self.clocks: dict[str, Clocks] = dict.fromkeys(table.states, ())
        #: The longest stay in each state.
        self.stay = dict.fromkeys(table.states, 0)
        for state in table.live:
            self.clocks[state] = (*job, *(group.name for group in table.timed_groups(state)))
            names = (state, *self.clocks[state])
            self.stay[state] = min(self.limit[name] for name in names if name in self.limit)

    def shared_clocks(self, states: Iterable[str]) -> Clocks:
        """The clocks that run through all of these states."""
        each = {self.clocks[state] for state in states}
        first, last = min(each), max(each)
        return first[: _shared(first, last)]

    def in_cycle(self, states: Sequence[str], clocks: Clocks) -> int:
        """The longest stay among states that a run can go round until a clock stops it."""
        return self.limit[clocks[-1]] if any(self.stay[state] for state in states) else 0

    def before(self, future: Future, next_clocks: Clocks, clocks: Clocks, stay: int) -> Future:
        """The future of a run that first stays for some time under `clocks`, and then steps."""
        kept = len(clocks) if clocks == next_clocks else _shared(clocks, next_clocks)
        afters = future[:kept] + future[-1:] * (len(clocks) - kept)
        total = future[-1] + stay
        for after, clock in zip(afters, clocks, strict=True):
            total = min(total, after + self.limit[clock])
        return (*afters, total)

    def seconds(self, units: int) -> float:
        return float(Fraction(units, self.per_second))


class _Turns(_Times):
    """Turns, which add up along a run as time does. No clock limits them."""

    def __init__(self, table: Table, of_children: Mapping[str, int]) -> None:
        own = {name: state.turns or 0 for name, state in table.states.items()}
        self.clocks = dict.fromkeys(table.states, ())
        self.stay = {name: turns + of_children.get(name, 0) for name, turns in own.items()}
        #: What a run adds by having all of its takeovers in this state.
        self.again = {
            name: table.takeovers * turns if turns and table.allows_takeover(name) else 0
            for name, turns in own.items()
        }


def _shared(one: Clocks, other: Clocks) -> int:
    """Count the clocks that run through both. Groups nest, so those come first."""
    return sum(a == b for a, b in zip(one, other, strict=False))


class _Way(NamedTuple):
    """The rest of a run, from positions that reach each other: a step out of them, and `then`."""

    future: Future
    src: int
    event: str
    dst: int
    then: "_Way | None"


_ENDED = (_Way((0,), 0, "", 0, None),)


def longest_run(table: Table, positions: Positions) -> tuple[float, tuple[str, ...]]:
    """Return a longest run's seconds and events."""
    times, (states, moves, backwards) = _Times(table), positions
    # Among equals, `timeout` is the event that really comes at the deadline, so it is tried first.
    events = {
        state: sorted(enumerate(edges), key=lambda pair: pair[1] != "timeout")
        for state, edges in table.edges.items()
    }
    found: list[tuple[Clocks, Sequence[_Way]] | None] = [None] * len(states)
    for members in backwards:
        state = states[members[0]]
        clocks, stay = times.clocks[state], times.stay[state]
        if len(members) > 1 or members[0] in moves[members[0]]:
            names = [states[member] for member in members]
            clocks = times.shared_clocks(names)
            stay = times.in_cycle(names, clocks)
        ways: dict[Future, _Way] = {}
        for src in members:
            for index, event in events[states[src]]:
                dst = moves[src][index]
                if ahead := found[dst]:  # None if `dst` is one of the members
                    for way in ahead[1]:
                        future = times.before(way.future, ahead[0], clocks, stay)
                        if future not in ways:
                            ways[future] = _Way(future, src, event, dst, way)
        best = clocks, _unbeaten(ways) or _ENDED
        for member in members:
            found[member] = best

    assert found[0]
    longest = max(found[0][1], key=lambda way: way.future[-1])
    return times.seconds(longest.future[-1]), _events(table, positions, longest)


def _unbeaten(ways: Mapping[Future, _Way]) -> list[_Way]:
    """Leave out each way that is never longer than some other, whatever is left on the clocks."""
    kept: list[Future] = []
    highest: Future = ()
    for future in sorted(ways, reverse=True):
        # A future that exceeds `highest` in any place is unbeaten, with no need to compare it.
        may_be_beaten = all(map(ge, highest, future))
        if not (may_be_beaten and any(all(map(ge, k, future)) for k in reversed(kept))):
            kept.append(future)
            highest = tuple(map(max, highest or future, future))
    return [ways[future] for future in kept]


def _events(table: Table, positions: Positions, way: _Way) -> tuple[str, ...]:
    """List a way's events. It crosses a cycle that only a clock ends by the shortest path."""
    events, at = [], 0
    while way.then is not None:
        if at != way.src:
            for src, dst in pairwise(graph.path(positions.moves, at, way.src)):
                allowed = list(table.edges[positions.states[src]])
                events.append(allowed[positions.moves[src].index(dst)])
        events.append(way.event)
        at, way = way.dst, way.then
    return tuple(events)


def most_turns(table: Table, positions: Positions | None, of_children: Mapping[str, int]) -> int:
    """Return the most turns that a run can start. Without positions, it is an upper bound.

    `of_children` has the most that one visit's children can start, for the states that have any.
    """
    turns = _Turns(table, of_children)
    if positions is None:
        bounds = _bounds(table, turns, graph.branches_of(table))
        return bounds[table.initial] + max(turns.again.values())
    # The turns from each position on: with no takeover, and with all of them in the best state.
    plain, taken_over = [0] * len(positions.states), [0] * len(positions.states)
    for members in positions.backwards:
        # A safe spec has no turns on a cycle of positions, so any member stands for the others.
        state = positions.states[members[0]]
        onward = [dst for src in members for dst in positions.moves[src]]
        without = turns.stay[state] + max((plain[dst] for dst in onward), default=0)
        later = turns.stay[state] + max((taken_over[dst] for dst in onward), default=0)
        for member in members:
            plain[member], taken_over[member] = without, max(without + turns.again[state], later)
    return taken_over[0]


def upper_bound(table: Table) -> float:
    """Return a time that no run exceeds, without looking at positions."""
    times = _Times(table)
    return times.seconds(_bounds(table, times, graph.branches_of(table))[table.initial])


def _bounds(
    table: Table, times: _Times, branches: Mapping[str, list[graph.Branch]]
) -> dict[str, int]:
    """Bound the time from each state, for a run that takes only these branches.

    A run passes through sets of states that reach each other, and returns to none.
    """
    found: dict[str, tuple[Clocks, Future]] = {}
    for states in reversed(graph.components(graph.arcs_of(branches))):
        clocks, members = times.shared_clocks(states), set(states)
        inside = {s: [b for b in branches[s] if b.dst in members] for s in states}
        onward = {found[b.dst] for s in states for b in branches[s] if b.dst not in members}
        futures = [
            times.before(f, next_clocks, clocks, 0) for next_clocks, f in onward | {((), (0,))}
        ]
        later = tuple(map(max, zip(*futures, strict=True)))
        for state, stay in _stays(table, times, inside, clocks).items():
            found[state] = clocks, times.before(later, clocks, clocks, stay)
    return {state: future[-1] for state, (_, future) in found.items()}


def _stays(
    table: Table, times: _Times, inside: Mapping[str, list[graph.Branch]], clocks: Clocks
) -> dict[str, int]:
    """Bound the time spent among states that reach each other, by the one entered first.

    It is a series of stretches: the first, and one more after each use of a count that cannot be
    cleared here. No stretch uses such a count, so stretches are bounded in the same way.
    """
    if not any(inside.values()):
        return {state: times.stay[state] for state in inside}
    lasting = graph.without_spent_counts(table, inside)
    if lasting == inside:
        return dict.fromkeys(inside, times.in_cycle(list(inside), clocks))
    stretch = _bounds(table, times, lasting)
    repeats: dict[CounterKey, int] = {}
    for state, all_branches in inside.items():
        for edge, dst, _ in set(all_branches).difference(lasting[state]):
            key = counter_of(state, edge)
            repeats[key] = max(repeats.get(key, 0), (edge.limit or 0) * stretch[dst])
    again = sum(repeats.values())
    return {state: stretch[state] + again for state in inside}
