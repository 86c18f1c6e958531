"""Every position that a run of a spec can reach, numbered from the start's 0."""

from typing import NamedTuple

from mam_fsm.machine import graph
from mam_fsm.machine.parts import CounterKey, Edge, counter_of, last_target
from mam_fsm.machine.table import Table

MAX_POSITIONS = 100_000


class Positions(NamedTuple):
    #: Each position's state.
    states: list[str]
    #: The position after each event, in the order of the state's edges.
    moves: dict[int, list[int]]


class _Counts:
    """A position's counts as fields of one integer: a tuple of them can be 10,000 long."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._shift: dict[CounterKey, int] = {}
        self._fields_of: dict[str | None, int] = {}
        bits = 0
        # Counts near the start get the low bits, so that the integers stay small.
        for state in (table.initial, *graph.reached(table.successors, table.initial)):
            for edge in table.edges[state].values():
                if edge.limit and (key := counter_of(state, edge)) not in self._shift:
                    self._shift[key], bits = bits, bits + edge.limit.bit_length()
                    field = (1 << bits) - (1 << self._shift[key])
                    self._fields_of[edge.per] = self._fields_of.get(edge.per, 0) | field

    def move(self, state: str, edge: Edge) -> tuple[int, int, int, str, int, str, int]:
        """Return a count's field, limit and unit, and each branch's state and mask of counts."""
        shift, limit = self._shift.get(counter_of(state, edge), 0), edge.limit or 0
        field = ((1 << limit.bit_length()) - 1) << shift
        dst, last = edge.dst, last_target(edge)
        return (
            field,
            limit << shift,
            1 << shift,
            dst,
            self._kept(state, dst),
            last,
            self._kept(state, last),
        )

    def _kept(self, src: str, dst: str) -> int:
        left = (
            g.name for g in self._table.enclosing[src] if dst not in self._table.members[g.name]
        )
        return ~sum(self._fields_of.get(name, 0) for name in left)


def explore(table: Table) -> Positions | None:
    """Return None past `MAX_POSITIONS`."""
    layout = _Counts(table)
    positions = [(table.initial, 0)]
    numbers = {positions[0]: 0}
    moves: dict[int, list[int]] = {}
    moves_from: dict[str, list[tuple[int, int, int, str, int, str, int]]] = {}
    for number, (state, counts) in enumerate(positions):
        if state not in moves_from:
            moves_from[state] = [layout.move(state, edge) for edge in table.edges[state].values()]
        onward = moves[number] = []
        for field, limit, unit, dst, kept, last, kept_at_last in moves_from[state]:
            has_room = counts & field < limit
            after = (dst, counts + unit & kept) if has_room else (last, counts & kept_at_last)
            onward.append(numbers.setdefault(after, len(positions)))
            if onward[-1] == len(positions):
                positions.append(after)
        if len(positions) > MAX_POSITIONS:
            return None
    return Positions([state for state, _ in positions], moves)
