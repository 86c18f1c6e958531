"""A spec's parts, checked for form and indexed. Whether they are safe is for `verify` to say."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING

import attrs

from mam_fsm.errors import SpecError
from mam_fsm.machine.parts import (
    ANY,
    FAULTS,
    OUTCOMES,
    CounterKey,
    Edge,
    Group,
    Position,
    Require,
    State,
    Used,
    as_counts,
    as_used,
    counter_of,
    targets,
)
from mam_fsm.numbers import MAX_DEADLINE, check_count, check_seconds
from mam_fsm.text import abridged, is_storable, quoted, suggest

if TYPE_CHECKING:
    from transitions import Machine

MAX_STATES = 10_000
MAX_NESTING = 32
MAX_LIMIT = 10_000
MAX_REQUIRES = 100
MAX_GENERATIONS = 8

#: The groups around each state and each group, outermost first.
Enclosing = Mapping[str, tuple[Group, ...]]

# transitions gives a meaning to some names, such as the state "=" and the event "state".
_PREFIX = ":"


@attrs.define
class _StepModel:
    """transitions' model for a single step. The machine holds no model, so threads can share it."""

    state: str
    spent: bool


class Table:
    """What the library looks up in a spec. Every run shares the table, so nothing may change it."""

    def __init__(
        self,
        name: str,
        initial: str,
        states: tuple[State, ...],
        edges: tuple[Edge, ...],
        deadline: float | None,
        groups: tuple[Group, ...],
        takeovers: int,
        requires: tuple[Require, ...],
    ) -> None:
        _check_name(name, "a spec's name")
        self.name, self.initial, self.deadline = name, initial, deadline
        self.written_edges, self.requires = edges, requires
        with _naming("spec", name):
            _check_clock("deadline", deadline)
            self.takeovers = check_count("takeovers", takeovers, most=MAX_LIMIT, error=SpecError)
            if takeovers and deadline is None:
                raise SpecError(
                    "takeovers needs the job's deadline, the only clock that runs while a job "
                    "waits for its next owner"
                )
            self.states = _index_states(states)
            self.groups = _index_groups(groups, self.states)
            _check_target(initial, self.states, self.groups, "initial")
            self.enclosing = _index_nesting(self.groups, self.states)
            #: Each state's edges by event, with those that it has from a group or from `*`.
            self.edges = _index_edges(edges, self.states, self.groups, self.enclosing)
            _check_requires(requires, edges, self.states, self.groups)
            self.required_events = frozenset(require.event for require in requires)
            self._apply_defer()
            #: How many generations of children its jobs can have.
            self.depth: int = max((s.each.table.depth + 1 for s in states if s.each), default=0)
            if self.depth > MAX_GENERATIONS:
                raise SpecError(f"children can nest {MAX_GENERATIONS} deep at most")
        self.is_counted = any(state.turns is not None for state in states)
        self.start = Position(initial, self.states[initial].outcome, ())

    def _apply_defer(self) -> None:
        """Check what each state defers, and take away any edge that it inherits for that."""
        events = list(dict.fromkeys(edge.event for edge in self.written_edges))
        own_edges = {(edge.src, edge.event) for edge in self.written_edges}
        of_clocks = (group.event for group in self.groups.values() if group.deadline)
        library = {"fail", "cancel", *FAULTS, *of_clocks}
        for state in self.states.values():
            for event in state.defer:
                if not isinstance(event, str) or event not in (*events, *library):
                    why = f"no edge has that event; {suggest(event, events)}"
                elif event in library:
                    why = "the library sends that event itself, and it cannot wait"
                elif event in self.required_events:
                    why = "it is required, and one that came early would vouch for later work"
                elif (state.name, event) in own_edges:
                    why = "the state has an edge for it; remove one of the two"
                else:
                    self.edges[state.name].pop(event, None)
                    continue
                raise SpecError(f"state {quoted(state.name)} cannot defer {quoted(event)}: {why}")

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

    def allows_takeover(self, state: str) -> bool:
        """Say whether a dead owner can leave a job in this live state, for the next owner."""
        return bool(self.takeovers) and "owner_lost" not in self.edges[state]

    def is_met_after(self, require: Require, was_met: bool, src: str, event: str, dst: str) -> bool:
        """Say whether a run meets a requirement after a step. Entering `since` clears it."""
        inside = self.members.get(require.since or "", ())
        if dst == require.since or (dst in inside and src not in inside):
            return False
        return was_met or event == require.event

    def timed_groups(self, state: str) -> tuple[Group, ...]:
        """Return the groups with a clock that hold a state, outermost first."""
        return tuple(group for group in self.enclosing[state] if group.deadline is not None)

    def groups_around(self, states: Iterable[str]) -> list[Group]:
        """Return the groups that hold every one of some states, outermost first."""
        inside = set(states)
        candidates = self.enclosing[next(iter(inside))]
        return [group for group in candidates if inside <= self.members[group.name]]

    def state(self, name: str) -> State:
        """Return the state of this name, or raise `SpecError`."""
        try:
            return self.states[name]
        except (KeyError, TypeError):
            # transitions calls an enum's state by the member's name, whatever its value.
            if isinstance(name, Enum) and name.name in self.states:
                return self.states[name.name]
            raise not_a_state(name, self.states, f"spec {quoted(self.name)}:") from None

    def destination(self, state: str, event: str, *, spent: bool) -> State:
        """Have transitions take an allowed event. `spent` says that its edge's limit is used up."""
        model = _StepModel(_PREFIX + state, spent)
        self._machine.events[_PREFIX + event].trigger(model)
        return self.states[model.state.removeprefix(_PREFIX)]

    def used_after(self, used: Used, src: str, edge: Edge, dst: str, *, spent: bool) -> Used:
        """Return the counts after a step. It is `spent` if it took the edge's `otherwise`."""
        counts = as_counts(used)
        if edge.limit is not None and not spent:
            key = counter_of(src, edge)
            counts[key] = counts.get(key, 0) + 1
        return as_used(self.kept(counts, dst))

    def kept(self, counts: Mapping[CounterKey, int], state: str) -> dict[CounterKey, int]:
        """Return the counts that a run keeps in a state: leaving a `per` group clears its own."""
        return {key: count for key, count in counts.items() if not self._is_cleared(key, state)}

    def _is_cleared(self, key: CounterKey, state: str) -> bool:
        edge = self.counters.get(key)
        return edge is not None and edge.per is not None and state not in self.members[edge.per]

    def most_uses(self, key: CounterKey, state: str) -> int:
        """Return the highest count that a run in this state can have under a key."""
        if key not in self.counters or self._is_cleared(key, state):
            return 0
        return self.counters[key].limit or 0

    @cached_property
    def _machine(self) -> "Machine":
        # transitions is slow to import, and a program that only reads jobs never takes a step.
        from transitions import Machine

        from mam_fsm.machine.quiet_state import QuietState

        states = [QuietState(_PREFIX + state) for state in self.states]
        machine = Machine(None, states, _PREFIX + self.initial, auto_transitions=False)
        for state, edges in self.edges.items():
            for event, edge in edges.items():
                trigger, src = _PREFIX + event, _PREFIX + state
                if edge.otherwise is not None:
                    machine.add_transition(
                        trigger, src, _PREFIX + edge.otherwise, conditions="spent"
                    )
                machine.add_transition(trigger, src, _PREFIX + edge.dst)
        return machine


@contextmanager
def _naming(kind: str, name: object, src: object = None) -> Iterator[None]:
    """Start any `SpecError` with the part that it is about. An edge has a `src`."""
    try:
        yield
    except SpecError as error:
        where = f" from {quoted(src)}" if kind == "edge" else ""
        raise SpecError(f"{kind} {quoted(name)}{where}: {error}") from None


def _check_name(name: object, what: str) -> None:
    """Refuse a name that is not text, or that some store cannot hold."""
    if not isinstance(name, str) or not name or not is_storable(name):
        raise SpecError(
            f"{what} must be non-empty text with no NUL or lone surrogate, not {quoted(name)}"
        )


def _check_target(
    name: object, states: Collection[str], groups: Collection[str], what: str
) -> None:
    """Refuse a place for a run to go that is not one of the spec's states."""
    if isinstance(name, str) and name in groups:
        raise SpecError(f"{what} {quoted(name)} is a group; name one of the states in it")
    if not isinstance(name, str) or name not in states:
        raise not_a_state(name, states, what)


def not_a_state(name: object, states: Collection[str], what: str) -> SpecError:
    """Return the error for a name that is not a state's."""
    return SpecError(f"{what} {quoted(name)} is not a state; {suggest(name, states)}")


def _check_clock(name: str, seconds: object, *, above_zero: bool = True) -> None:
    """Refuse a clock that is set to anything but a number of seconds."""
    if seconds is not None:
        check_seconds(name, seconds, above_zero=above_zero, most=MAX_DEADLINE, error=SpecError)


def _check_name_and_doc(part: State | Group) -> None:
    if part.name == ANY:
        raise SpecError("in an edge that name means every live state; choose another")
    if not isinstance(part.doc, str) or not is_storable(part.doc):
        raise SpecError(f"doc must be text with no NUL or lone surrogate, not {quoted(part.doc)}")


def _index_states(states: tuple[State, ...]) -> dict[str, State]:
    """Check the states, and return them by name."""
    if not 1 <= len(states) <= MAX_STATES:
        raise SpecError(f"it must have 1 to {MAX_STATES:,} states, not {len(states):,}")
    by_name: dict[str, State] = {}
    for state in states:
        if not isinstance(state, State):
            raise SpecError(f"each of its states must be a State(...), not {quoted(state)}")
        _check_name(state.name, "a state's name")
        if state.name in by_name:
            raise SpecError(f"two states are named {quoted(state.name)}; rename or remove one")
        with _naming("state", state.name):
            _check_state(state)
        by_name[state.name] = state
    return by_name


def _check_state(state: State) -> None:
    _check_name_and_doc(state)
    if state.outcome is not None and state.outcome not in OUTCOMES:
        hint = suggest(state.outcome, OUTCOMES)
        raise SpecError(f"{quoted(state.outcome)} is not an outcome; {hint}")
    # A machine that is only stepped, never stored, can have states that take no time.
    _check_clock("deadline", state.deadline, above_zero=False)
    _check_clock("heartbeat", state.heartbeat)
    if state.backoff is not None:
        _check_backoff(state.backoff)
    if state.turns is not None:
        check_count("turns", state.turns, most=MAX_LIMIT, error=SpecError)
    if state.each is not None or state.most is not None:
        if not isinstance(getattr(state.each, "table", None), Table):
            raise SpecError(f"each must be the children's Spec, not {quoted(state.each)}")
        if state.most is None:
            raise SpecError("each needs most: how many children one visit may run")
        check_count("most", state.most, least=1, most=MAX_LIMIT, error=SpecError)
    if not isinstance(state.defer, tuple):
        raise SpecError(f"defer must be a list of events, not {quoted(state.defer)}")
    for key in ("deadline", "heartbeat", "backoff", "turns", "each", "defer"):
        if state.outcome is not None and getattr(state, key) not in (None, ()):
            raise SpecError(f"a terminal state is never left; remove its {key} or its outcome")


def _check_backoff(backoff: object) -> None:
    if not isinstance(backoff, tuple) or len(backoff) != 2 or None in backoff:
        raise SpecError(f"backoff must be two times, (first, most), not {quoted(backoff)}")
    for seconds in backoff:
        _check_clock("each time of backoff", seconds)
    if backoff[0] > backoff[1]:
        raise SpecError(f"backoff is (first, most), so {quoted(backoff)} is the wrong way round")


def _index_groups(groups: tuple[Group, ...], states: Mapping[str, State]) -> dict[str, Group]:
    """Check each group by itself, and return them by name."""
    if len(groups) > MAX_STATES:
        raise SpecError(f"it can have {MAX_STATES:,} groups at most, not {len(groups):,}")
    by_name: dict[str, Group] = {}
    for group in groups:
        if not isinstance(group, Group):
            raise SpecError(f"each of its groups must be a Group(...), not {quoted(group)}")
        _check_name(group.name, "a group's name")
        if group.name in by_name:
            raise SpecError(f"two groups are named {quoted(group.name)}; rename or remove one")
        with _naming("group", group.name):
            if group.name in states:
                raise SpecError("a state has the same name; rename one of them")
            _check_name_and_doc(group)
            _check_clock("deadline", group.deadline)
            _check_name(group.event, "its event")
            if not isinstance(group.states, tuple):
                raise SpecError(f"states must be a list of names, not {quoted(group.states)}")
            if not group.states:
                raise SpecError("it holds nothing; give it states, or remove it")
        by_name[group.name] = group
    return by_name


def _index_nesting(groups: Mapping[str, Group], states: Mapping[str, State]) -> Enclosing:
    """Check that the groups nest or are disjoint, and return those around each state and group."""
    holder: dict[str, Group] = {}
    for group in groups.values():
        with _naming("group", group.name):
            for member in group.states:
                _check_member(member, groups, states)
                if holder.get(member) is group:
                    raise SpecError(f"it lists {quoted(member)} twice; remove one")
                if member in holder:
                    raise SpecError(
                        f"{quoted(member)} is also in {quoted(holder[member].name)}, and groups "
                        "cannot overlap; to nest them, list one group's name in the other"
                    )
                holder[member] = group
    enclosing: dict[str, tuple[Group, ...]] = {}
    for name in groups:
        names = [name]
        while names[-1] in holder and names[-1] not in names[:-1] and len(names) <= MAX_NESTING:
            names.append(holder[names[-1]].name)
        if names[-1] in names[:-1]:
            ring = abridged([quoted(each) for each in names[names.index(names[-1]) :]], " in ")
            raise SpecError(f"group {quoted(names[-1])}: it is inside itself ({ring}); take it out")
        if len(names) > MAX_NESTING:
            raise SpecError(f"group {quoted(name)}: groups can nest {MAX_NESTING} deep at most")
        enclosing[name] = tuple(groups[outer] for outer in reversed(names[1:]))
    for name in states:
        enclosing[name] = (*enclosing[holder[name].name], holder[name]) if name in holder else ()
    return enclosing


def _check_member(member: object, groups: Mapping[str, Group], states: Mapping[str, State]) -> None:
    if not isinstance(member, str) or not (member in states or member in groups):
        raise not_a_state(member, [*states, *groups], "its member")
    if member in states and states[member].outcome is not None:
        raise SpecError(f"{quoted(member)} is terminal, and a group holds live states; take it out")


def _index_edges(
    edges: tuple[Edge, ...],
    states: Mapping[str, State],
    groups: Mapping[str, Group],
    enclosing: Enclosing,
) -> dict[str, dict[str, Edge]]:
    """Check the edges. Return each state's by event: its own, its groups' outwards, then `*`."""
    written: dict[str, dict[str, Edge]] = {name: {} for name in (*states, *groups, ANY)}
    budgets: dict[str, Edge] = {}
    for edge in edges:
        if not isinstance(edge, Edge):
            raise SpecError(f"each of its edges must be an Edge(...), not {quoted(edge)}")
        with _naming("edge", edge.event, edge.src):
            _check_ends(edge, states, groups)
            _check_limit(edge, states, groups)
            _check_per(edge, groups, enclosing)
            _check_budget(edge, budgets)
            if edge.event in written[edge.src]:
                raise SpecError("there are two such edges; make each choice an event of its own")
        written[edge.src][edge.event] = edge
    for name, state in states.items():
        if state.outcome is None:
            for src in (*(group.name for group in reversed(enclosing[name])), ANY):
                for event, edge in written[src].items():
                    written[name].setdefault(event, edge)
    return {name: written[name] for name in states}


def _check_ends(edge: Edge, states: Mapping[str, State], groups: Mapping[str, Group]) -> None:
    _check_name(edge.event, "its event")
    _check_target(edge.dst, states, groups, "dst")
    if not isinstance(edge.src, str) or not (edge.src in states or edge.src in groups):
        if edge.src != ANY:
            raise not_a_state(edge.src, [*states, *groups], "src")
    elif edge.src in states and states[edge.src].outcome is not None:
        raise SpecError("a terminal state is never left; remove the edge or the outcome")


def _check_limit(edge: Edge, states: Mapping[str, State], groups: Mapping[str, Group]) -> None:
    if edge.limit is None:
        for key in ("otherwise", "budget", "per"):
            if getattr(edge, key) is not None:
                raise SpecError(f"{key} needs limit: how many uses go to dst first")
        return
    check_count("limit", edge.limit, most=MAX_LIMIT, error=SpecError)
    if edge.otherwise is None:
        raise SpecError("limit needs otherwise: the state to go to once it is used up")
    _check_target(edge.otherwise, states, groups, "otherwise")


def _check_per(edge: Edge, groups: Mapping[str, Group], enclosing: Enclosing) -> None:
    if edge.per is None:
        return
    if not isinstance(edge.per, str) or edge.per not in groups:
        hint = suggest(edge.per, groups) if groups else "the spec has none"
        raise SpecError(f"per {quoted(edge.per)} is not a group; {hint}")
    for key, name in (("src", edge.src), ("dst", edge.dst)):
        if edge.per not in (name, *(group.name for group in enclosing.get(name, ()))):
            raise SpecError(
                f"per {quoted(edge.per)} does not hold its {key} {quoted(name)}; "
                "name a group that holds both src and dst"
            )


def _check_budget(edge: Edge, budgets: dict[str, Edge]) -> None:
    """Compare an edge with the first one that named its budget, which `budgets` collects."""
    if edge.budget is None:
        return
    _check_name(edge.budget, "its budget")
    first = budgets.setdefault(edge.budget, edge)
    for key in ("limit", "per"):
        if getattr(edge, key) != getattr(first, key):
            raise SpecError(
                f"budget {quoted(edge.budget)} has {key}={quoted(getattr(edge, key))} here, but "
                f"{key}={quoted(getattr(first, key))} on {quoted(first.event)} from "
                f"{quoted(first.src)}; make them agree"
            )


def _check_requires(
    requires: tuple[Require, ...],
    edges: tuple[Edge, ...],
    states: Mapping[str, State],
    groups: Collection[str],
) -> None:
    if len(requires) > MAX_REQUIRES:
        raise SpecError(f"it can have {MAX_REQUIRES} requirements at most, not {len(requires):,}")
    events = list(dict.fromkeys(edge.event for edge in edges))
    places = [*states, *groups]
    for require in requires:
        if not isinstance(require, Require):
            raise SpecError(f"each of its requires must be a Require(...), not {quoted(require)}")
        with _naming("the requirement", require.event):
            if require.event not in events:
                raise SpecError(f"no edge has that event; {suggest(require.event, events)}")
            if (since := require.since) is None:
                continue
            if since not in places:
                hint = suggest(since, places)
                raise SpecError(f"since {quoted(since)} is not a state or a group; {hint}")
            if since in states and states[since].outcome is not None:
                raise SpecError(f"since {quoted(since)} is terminal; name where the work is done")
