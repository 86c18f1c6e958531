"""How long a run of a safe spec can last.

Any event may come at any time, so a run can take every path, and spend in each state whatever its
clocks allow. Both searches work backwards from the ends. What a run still has ahead of it depends
on how much is left on each clock that it is under, so that is kept as a *future*: for each of those
clocks, outermost first, the time that comes after leaving it, and last of all the total.
"""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from operator import ge
from typing import NamedTuple

from mam_fsm.machine import cycles, graph
from mam_fsm.machine.parts import ANY, CounterKey, Group, State, counter_of, last_target
from mam_fsm.machine.positions import Positions, explore
from mam_fsm.machine.table import Table

Future = tuple[int, ...]
#: The names of the clocks over a state, outermost first. The job's own is `ANY`.
Chain = tuple[str, ...]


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
        self.chain: dict[str, Chain] = dict.fromkeys(table.states, ())
        #: The longest stay in each state.
        self.stay = dict.fromkeys(table.states, 0)
        for state in table.live:
            self.chain[state] = (*job, *(group.name for group in table.timed_groups(state)))
            clocks = (state, *self.chain[state])
            self.stay[state] = min(self.limit[name] for name in clocks if name in self.limit)

    def shared_chain(self, states: Iterable[str]) -> Chain:
        """The clocks that run through all of these states."""
        chains = {self.chain[state] for state in states}
        first, last = min(chains), max(chains)
        return first[: _shared(first, last)]

    def in_cycle(self, states: Sequence[str], chain: Chain) -> int:
        """The longest stay among states that a run can go round until a clock stops it."""
        return self.limit[chain[-1]] if any(self.stay[state] for state in states) else 0

    def before(self, future: Future, its_chain: Chain, chain: Chain, stay: int) -> Future:
        """The future of a run that first stays for some time under `chain`, and then steps."""
        kept = len(chain) if chain == its_chain else _shared(chain, its_chain)
        afters = future[:kept] + future[-1:] * (len(chain) - kept)
        total = future[-1] + stay
        for after, clock in zip(afters, chain, strict=True):
            total = min(total, after + self.limit[clock])
        return (*afters, total)

    def seconds(self, units: int) -> float:
        return float(Fraction(units, self.per_second))


def _shared(one: Chain, other: Chain) -> int:
    return sum(a == b for a, b in zip(one, other, strict=False))


class _Way(NamedTuple):
    """One future of some positions, and the step out of them with which it begins."""

    future: Future
    src: int
    event: str
    dst: int
    then: "_Way | None"


_ENDED = (_Way((0,), 0, "", 0, None),)


def longest_run(table: Table) -> tuple[float, tuple[str, ...]] | None:
    """Return a longest run's seconds and events, or None if there are too many positions."""
    if (positions := explore(table)) is None:
        return None
    times, (states, moves) = _Times(table), positions
    # Among equals, `timeout` is the event that really comes at the deadline, so it is tried first.
    events = {
        state: sorted(enumerate(edges), key=lambda pair: pair[1] != "timeout")
        for state, edges in table.edges.items()
    }
    found: list[tuple[Chain, Sequence[_Way]] | None] = [None] * len(states)
    for members in reversed(graph.components(moves)):
        state = states[members[0]]
        chain, stay = times.chain[state], times.stay[state]
        if len(members) > 1 or members[0] in moves[members[0]]:
            names = [states[member] for member in members]
            chain = times.shared_chain(names)
            stay = times.in_cycle(names, chain)
        ways: dict[Future, _Way] = {}
        for src in members:
            for index, event in events[states[src]]:
                dst = moves[src][index]
                if ahead := found[dst]:  # the members themselves have nothing yet
                    for way in ahead[1]:
                        future = times.before(way.future, ahead[0], chain, stay)
                        if future not in ways:
                            ways[future] = _Way(future, src, event, dst, way)
        best = chain, _unbeaten(ways) or _ENDED
        for member in members:
            found[member] = best

    assert found[0]
    longest = max(found[0][1], key=lambda way: way.future[-1])
    return times.seconds(longest.future[-1]), _events(table, positions, longest)


def _unbeaten(ways: Mapping[Future, _Way]) -> list[_Way]:
    """Leave out each way that another equals or beats whatever is left on the clocks."""
    kept: list[Future] = []
    highest: Future = ()
    for future in sorted(ways, reverse=True):
        # Only one that is nowhere higher than all before it needs comparing with each.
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


def upper_bound(table: Table) -> float:
    """Return a time that no run exceeds, without looking at positions."""
    branches = {
        state: [
            branch
            for edge in edges.values()
            for branch in (
                cycles.Branch(edge, last_target(edge), counted=False),
                *([cycles.Branch(edge, edge.dst, counted=True)] if edge.limit else []),
            )
        ]
        for state, edges in table.edges.items()
    }
    times = _Times(table)
    return times.seconds(_bounds(table, times, branches)[table.initial])


def _bounds(
    table: Table, times: _Times, branches: Mapping[str, list[cycles.Branch]]
) -> dict[str, int]:
    """Bound the time from each state, for a run that takes only these branches.

    A run passes through sets of states that reach each other, and returns to none.
    """
    found: dict[str, tuple[Chain, Future]] = {}
    for states in reversed(graph.components({s: [b.dst for b in branches[s]] for s in branches})):
        chain, members = times.shared_chain(states), set(states)
        inside = {s: [b for b in branches[s] if b.dst in members] for s in states}
        onward = {found[b.dst] for s in states for b in branches[s] if b.dst not in members}
        futures = [times.before(f, its_chain, chain, 0) for its_chain, f in onward | {((), (0,))}]
        later = tuple(map(max, zip(*futures, strict=True)))
        for state, stay in _stays(table, times, inside, chain).items():
            found[state] = chain, times.before(later, chain, chain, stay)
    return {state: future[-1] for state, (_, future) in found.items()}


def _stays(
    table: Table, times: _Times, inside: Mapping[str, list[cycles.Branch]], chain: Chain
) -> dict[str, int]:
    """Bound the time spent among states that reach each other, by the one entered first.

    It is a series of stretches: the first, and one more after each use of a count that cannot be
    cleared here. No stretch uses such a count, so stretches are bounded in the same way.
    """
    if not any(inside.values()):
        return {state: times.stay[state] for state in inside}
    lasting = cycles.without_spent_counts(table, inside)
    if lasting == inside:
        return dict.fromkeys(inside, times.in_cycle(list(inside), chain))
    stretch = _bounds(table, times, lasting)
    repeats: dict[CounterKey, int] = {}
    for state, all_branches in inside.items():
        for edge, dst, _ in set(all_branches).difference(lasting[state]):
            key = counter_of(state, edge)
            repeats[key] = max(repeats.get(key, 0), (edge.limit or 0) * stretch[dst])
    again = sum(repeats.values())
    return {state: stretch[state] + again for state in inside}
