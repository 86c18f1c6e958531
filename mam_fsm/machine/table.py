"""A spec's parts, checked and indexed, and what one event does to a position.

`Spec` is the public face of this. The searches, drawings and conversions read it directly.
"""

from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mam_fsm.errors import InvalidTransition, SpecError
from mam_fsm.machine import checks
from mam_fsm.machine.data import listed
from mam_fsm.machine.parts import (
    CounterKey,
    Edge,
    Group,
    Position,
    State,
    Used,
    as_used,
    counter_of,
    plain,
    targets,
    uses,
)
from mam_fsm.machine.wording import abridged, bare, quoted

if TYPE_CHECKING:
    from mam_fsm.machine.engine import Engine


class Table:
    """Every run of a spec shares its table, so nothing may change one."""

    def __init__(
        self,
        name: str,
        initial: str,
        states: tuple[State, ...],
        edges: tuple[Edge, ...],
        deadline: float | None,
        groups: tuple[Group, ...],
    ) -> None:
        checks.check_name(name, "a spec's name")
        self.name, self.initial, self.deadline = name, initial, deadline
        self.written_edges = edges
        with checks.naming("spec", name):
            checks.check_clock("deadline", deadline)
            self.states = checks.index_states(states)
            self.groups = checks.index_groups(groups, self.states)
            checks.check_target(initial, self.states, self.groups, "initial")
            #: The groups around each state and each group, outermost first.
            self.enclosing = checks.index_nesting(self.groups, self.states)
            #: Each state's edges by event, with those that it has from a group or from `*`.
            self.edges = checks.index_edges(edges, self.states, self.groups, self.enclosing)
        self.start = Position(initial, self.states[initial].outcome, ())

    @cached_property
    def live(self) -> list[str]:
        """The states that have no outcome."""
        return [name for name, state in self.states.items() if state.outcome is None]

    @cached_property
    def members(self) -> Mapping[str, frozenset[str]]:
        """The states in each group, at any depth."""
        members: dict[str, set[str]] = {name: set() for name in self.groups}
        for state in self.live:
            for group in self.enclosing[state]:
                members[group.name].add(state)
        return {name: frozenset(states) for name, states in members.items()}

    @cached_property
    def counters(self) -> Mapping[CounterKey, Edge]:
        """For each count that a position can hold, an edge that gives its `limit` and `per`."""
        return {
            counter_of(state, edge): edge
            for state, edges in self.edges.items()
            for edge in edges.values()
            if edge.limit is not None
        }

    @cached_property
    def successors(self) -> Mapping[str, list[str]]:
        """The states that each state's edges name, whether or not a run can take the branch."""
        return {
            state: list(dict.fromkeys(dst for edge in edges.values() for dst in targets(edge)))
            for state, edges in self.edges.items()
        }

    @cached_property
    def is_simple(self) -> bool:
        """Whether it has only what release 0.2 knew: no group, budget, heartbeat or job's clock."""
        return (
            self.deadline is None
            and not self.groups
            and all(state.heartbeat is None for state in self.states.values())
            and all(edge.budget is None for edge in self.written_edges)
        )

    def timed_groups(self, state: str) -> tuple[Group, ...]:
        """Return the groups with a clock that hold a state, outermost first."""
        return tuple(group for group in self.enclosing[state] if group.deadline is not None)

    def groups_around(self, states: Iterable[str]) -> list[Group]:
        """Return the groups that hold every one of some states, outermost first."""
        inside = set(states)
        candidates = self.enclosing[next(iter(inside))]
        return [group for group in candidates if inside <= self.members[group.name]]

    def state(self, name: str) -> State:
        try:
            return self.states[name]
        except (KeyError, TypeError):
            # transitions calls an enum's state by the member's name, whatever its value.
            if isinstance(name, Enum) and name.name in self.states:
                return self.states[name.name]
            raise checks.unknown(name, self.states, f"spec {quoted(self.name)}:") from None

    def position(self, state: str, used: Iterable[Iterable[Any]]) -> Position:
        found = self.state(state)
        counts: dict[CounterKey, int] = {}
        for entry in listed(used, "used"):
            match entry:
                case [str(src), str(event), count] if (
                    type(count) is int
                    and 0 < count <= self._most_uses((src, event), found.name)
                    and (src, event) not in counts
                ):
                    counts[plain(src), plain(event)] = count
                case _:
                    raise SpecError(
                        f"spec {quoted(self.name)}: {quoted(entry)} does not fit: used holds one "
                        "(state, event, count) for a limited edge, with a count from 1 to its limit"
                    )
        return Position(found.name, found.outcome, as_used(counts))

    def checked(self, at: Position) -> Position:
        """Refuse what is not a position in one of these states."""
        if not isinstance(at, Position):
            raise SpecError(f"expected a Position, as from spec.start(), not {quoted(at)}")
        self.state(at.state)
        return at

    def step(self, at: Position, event: str) -> Position:
        edge, spent = self._edge(at, event), self.exhausted(at, event)
        dst = self.states[self._engine.decide(at.state, edge.event, spent)]
        used = self.used_after(at.used, at.state, edge, dst.name, spent=spent)
        return Position(dst.name, dst.outcome, used)

    def exhausted(self, at: Position, event: str) -> bool:
        edge = self._edge(at, event)
        if edge.limit is None:
            return False
        return uses(at.used).get(counter_of(at.state, edge), 0) >= edge.limit

    def used_after(self, used: Used, src: str, edge: Edge, dst: str, *, spent: bool) -> Used:
        """Return the counts after a step. It is `spent` if it took the edge's `otherwise`."""
        counts = uses(used)
        if edge.limit is not None and not spent:
            key = counter_of(src, edge)
            counts[key] = counts.get(key, 0) + 1
        return as_used(self.kept(counts, dst))

    def kept(self, counts: Mapping[CounterKey, int], state: str) -> dict[CounterKey, int]:
        """Return the counts that a run still has in a state: it clears those of other groups."""
        return {key: count for key, count in counts.items() if not self._is_cleared(key, state)}

    def _is_cleared(self, key: CounterKey, state: str) -> bool:
        edge = self.counters.get(key)
        return edge is not None and edge.per is not None and state not in self.members[edge.per]

    def _most_uses(self, key: CounterKey, state: str) -> int:
        if key not in self.counters or self._is_cleared(key, state):
            return 0
        return self.counters[key].limit or 0

    def _edge(self, at: Position, event: str) -> Edge:
        edges = self.edges[self.checked(at).state]
        if isinstance(event, str) and event in edges:
            return edges[event]
        allowed = abridged([bare(name) for name in edges]) or "nothing"
        raise InvalidTransition(
            f"cannot {quoted(event)} while {bare(at.state)}; allowed here: {allowed}"
        )

    @cached_property
    def _engine(self) -> "Engine":
        # transitions is slow to import, and a program that only reads jobs never takes a step.
        from mam_fsm.machine.engine import Engine

        return Engine(self.initial, self.edges)
