"""A spec to and from a `transitions.Machine` of the user's own. A machine is read, never run."""

from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Any, TypeVar

import attrs
from transitions import EventData, Machine
from transitions.core import Condition, Transition

from mam_fsm.errors import SpecError
from mam_fsm.machine.parts import Edge, Group, State, Used, as_counts, counter_of
from mam_fsm.machine.table import Table, not_a_state
from mam_fsm.text import quoted, suggest

T = TypeVar("T")


def to_transitions(table: Table, model: Any, options: dict[str, Any]) -> Machine:
    """Build the machine, and start each model at the initial state with no limit used."""
    try:
        machine = Machine(
            model=None,
            states=[
                {"name": s.name, "final": s.outcome is not None} for s in table.states.values()
            ],
            initial=table.initial,
            auto_transitions=False,
            **{"name": table.name, **options},
        )
        for state, edges in table.edges.items():
            for edge in edges.values():
                _add_edge(machine, table, state, edge)
    except (TypeError, ValueError) as error:
        raise SpecError(f"spec {quoted(table.name)}: transitions refuses it: {error}") from error
    machine.add_model(machine if model is None else model)
    for each in machine.models:
        setattr(each, _counts_attribute(machine), ())
    return machine


def _add_edge(machine: Machine, table: Table, state: str, edge: Edge) -> None:
    # With no source, `add_transition` only makes the event. It would misread a state named "=".
    machine.add_transition(edge.event, [], None)
    add = machine.events[edge.event].add_transition
    add(_SpecTransition(table, state, edge, edge.dst, spent=False))
    if edge.otherwise is not None:
        add(_SpecTransition(table, state, edge, edge.otherwise, spent=True))


class _SpecTransition(Transition):
    """An edge from one state, or one of a limited edge's two branches. It keeps the counts."""

    def __init__(self, table: Table, state: str, edge: Edge, dst: str, *, spent: bool) -> None:
        super().__init__(state, dst)
        self.table = table
        self.edge = edge
        self._state, self._dst, self._spent = state, dst, spent
        if edge.limit is not None:
            self.conditions.append(_LimitCondition(self, target=spent))

    def exhausted(self, event: EventData) -> bool:
        """Say whether the event's model has used up the limit."""
        return as_counts(_used(event)).get(counter_of(self._state, self.edge), 0) == self.edge.limit

    # Conditions have passed by now, and the callbacks that could send the next event have not run.
    def _change_state(self, event_data: EventData) -> None:
        used = self.table.used_after(
            _used(event_data), self._state, self.edge, self._dst, spent=self._spent
        )
        setattr(event_data.model, _counts_attribute(event_data.machine), used)
        super()._change_state(event_data)


class _LimitCondition(Condition):
    # A plain condition is not told which model it is asked about.
    def __init__(self, branch: _SpecTransition, target: bool) -> None:
        super().__init__("exhausted", target)
        self._branch = branch

    def check(self, event_data: EventData) -> bool:
        return self._branch.exhausted(event_data) == self.target


def _counts_attribute(machine: Machine) -> str:
    return f"{machine.model_attribute}_used"


def _used(event: EventData) -> Used:
    return getattr(event.model, _counts_attribute(event.machine), ())


def from_transitions(
    machine: Machine,
    outcomes: Mapping[Any, str],
    deadlines: Mapping[Any, float] | None,
    events: Mapping[str, str] | None,
) -> dict[str, Any]:
    """Return the arguments of the machine's `Spec`, or say which part of it no spec can hold."""
    if not isinstance(machine, Machine):
        raise SpecError(f"expected a transitions.Machine, not {quoted(machine)}")
    if machine.initial is None:
        raise SpecError("the machine has no initial state; give it one")
    flat = _FlatMachine(machine, {} if events is None else events)
    outcome = flat.by_state(outcomes, "outcomes", flat.states)
    exported = flat.exported_groups()
    may_be_timed = [*flat.states, *flat.parents, *exported]
    deadline = flat.by_state({} if deadlines is None else deadlines, "deadlines", may_be_timed)
    states, edges = [], []
    for name in flat.states:
        if name in outcome:
            flat.check_terminal(name)
            states.append(State(name, deadline.get(name), outcome[name]))
        else:
            own = None if name in flat.parents else flat.timeout(name)
            states.append(State(name, deadline.get(name, own)))
            edges.extend(flat.edges(name))
    groups, exits = flat.timed_parents(deadline, ended=outcome)
    groups += [attrs.evolve(group, deadline=deadline.get(name)) for name, group in exported.items()]
    name = machine.name.removesuffix(": ") or "machine"
    parts = {"states": states, "edges": edges + exits, "groups": groups}
    return {"name": name, "initial": flat.initial, **parts}


@attrs.frozen
class _Branch:
    """A transition as it applies to one flat state. `dst` is None for an internal one."""

    transition: Any
    dst: str | None
    event: Any
    scope: Any
    inherited: bool


class _FlatMachine:
    """A machine's states under their full names. A plain machine is a tree one level deep."""

    def __init__(self, machine: Machine, renamed: Mapping[str, str]) -> None:
        self._machine, self._renamed = machine, renamed
        self._separator: str = getattr(machine.state_cls, "separator", "")
        self._paths: dict[str, tuple[str, ...]] = {}
        self._nodes: dict[tuple[str, ...], Any] = {(): machine}
        self._collect(())
        self.initial = self._entered(machine.initial)
        self._branches = {name: self._branches_from(path) for name, path in self._paths.items()}
        entered = {self.initial}
        for triggers in self._branches.values():
            entered.update(b.dst for branches in triggers.values() for b in branches if b.dst)
        #: The states that a model can be in: a parent only if it is entered and names no child.
        self.states = [n for n in self._paths if n in entered or not _children(self._node(n))]
        self.parents = [name for name in self._paths if _children(self._node(name))]
        self._check_renamed()

    def _check_renamed(self) -> None:
        if not isinstance(self._renamed, Mapping):
            raise SpecError(f"events must be a dict keyed by trigger, not {quoted(self._renamed)}")
        triggers = {trigger: None for found in self._branches.values() for trigger in found}
        for trigger in self._renamed:
            if trigger not in triggers:
                hint = suggest(trigger, triggers)
                raise SpecError(f"events: {quoted(trigger)} is not a trigger; {hint}")

    def by_state(self, values: Mapping[Any, T], what: str, known: list[str]) -> dict[str, T]:
        """Key an argument by flat state names."""
        if not isinstance(values, Mapping):
            raise SpecError(f"{what} must be a dict keyed by state, not {quoted(values)}")
        # By identity, since members of two enums are equal if they are numbers or text.
        names = {id(self._node(name).value): name for name in self._paths}
        found = {}
        for key, value in values.items():
            name = names.get(id(key), key) if isinstance(key, Enum) else key
            if name not in known:
                raise not_a_state(name, known, f"{what}:")
            found[name] = value
        return found

    def exported_groups(self) -> dict[str, Group]:
        """Return the groups of the spec that this machine was made from, if it was."""
        for triggers in self._branches.values():
            for branches in triggers.values():
                if isinstance(branches[0].transition, _SpecTransition):
                    return dict(branches[0].transition.table.groups)
        return {}

    def timed_parents(
        self, deadlines: Mapping[str, float], ended: Collection[str]
    ) -> tuple[list[Group], list[Edge]]:
        """Return a group for each parent with a timeout, and edges for the `to_…` they call."""
        groups, exits = [], []
        ungrouped = {name: self._paths[name] for name in self.states if name not in ended}
        for parent in reversed(self.parents):  # children first
            path = self._paths[parent]
            given = None if parent in self.states else deadlines.get(parent)
            seconds = self.timeout(parent) if given is None else given
            members = [
                name for name, its_path in ungrouped.items() if its_path[: len(path)] == path
            ]
            if seconds is None or not members:
                continue
            # A parent with no initial child is a state too, and a group cannot share its name.
            name = f"{parent} (all)" if parent in self.states else parent
            event = "timeout" if self.timeout(parent) else "fail"
            for trigger in getattr(self._node(parent), "on_timeout", ()):
                if dst := self._auto_target(trigger):
                    event = f"{parent} timeout"
                    exits.append(Edge(name, event, self._entered(dst)))
                elif any(trigger in triggers for triggers in self._branches.values()):
                    event = self._renamed.get(trigger, trigger)
            groups.append(Group(name, members, seconds, event))
            ungrouped = {n: its_path for n, its_path in ungrouped.items() if n not in members}
            ungrouped[name] = path
        return groups[::-1], exits

    def timeout(self, name: str) -> float | None:
        """Return a `Timeout` state's seconds."""
        return getattr(self._node(name), "timeout", None) or None

    def check_terminal(self, name: str) -> None:
        """Refuse a way out of a terminal state, unless it is only there by `*` or a parent."""
        for trigger, branches in self._branches[name].items():
            if not all(b.dst is None or b.inherited or _is_wildcard(b) for b in branches):
                raise SpecError(
                    f"{quoted(trigger)} leaves {quoted(name)}, but a state with an outcome is "
                    "never left; remove the transition, or the state from outcomes"
                )

    def edges(self, name: str) -> list[Edge]:
        """Return a live state's edges."""
        if self._node(name).final and len(self._paths[name]) == 1:
            raise SpecError(f"{quoted(name)} is final, so outcomes must say how it ends a run")
        edges: dict[str, Edge] = {}
        for trigger, branches in self._branches[name].items():
            for edge in _edges_of(name, self._renamed.get(trigger, trigger), branches):
                event, copies = edge.event, 1
                while event in edges:
                    copies += 1
                    event = f"{edge.event} #{copies}"
                edges[event] = attrs.evolve(edge, event=event)
        for edge in self._on_timeout(name, edges):
            if edges.setdefault("timeout", edge) != edge:
                raise SpecError(
                    f"{quoted(name)} has two ways to time out, to {quoted(edge.dst)} and to "
                    f"{quoted(edges['timeout'].dst)}; keep one"
                )
        return list(edges.values())

    def _on_timeout(self, name: str, edges: Mapping[str, Edge]) -> Iterator[Edge]:
        """Yield a `timeout` edge for each trigger that the state's timer calls by name."""
        if not self.timeout(name) or name in self.parents:
            return
        for trigger in self._node(name).on_timeout:
            if (event := self._renamed.get(trigger, trigger)) in edges:
                yield attrs.evolve(edges[event], event="timeout")
            elif dst := self._auto_target(trigger):
                yield Edge(name, "timeout", self._entered(dst))

    def _node(self, name: str) -> Any:
        return self._nodes[self._paths[name]]

    def _collect(self, parent: tuple[str, ...]) -> None:
        for child, node in _children(self._nodes[parent]).items():
            path = (*parent, child)
            name = self._separator.join(path)
            self._paths[name], self._nodes[path] = path, node
            if getattr(node, "retries", 0):
                raise SpecError(
                    f"{quoted(name)} is a Retry state, whose count starts again at each visit; "
                    "a spec counts per run, so write it as an Edge with a limit"
                )
            self._collect(path)

    def _entered(self, name: Any) -> str:
        """Return the state that a model is in after entering this one."""
        name = _only(name, "the machine")
        while name in self._paths and (child := getattr(self._node(name), "initial", None)):
            name += self._separator + _only(child, quoted(name))
        return str(name)

    def _auto_target(self, trigger: object) -> str | None:
        """Return the state that a trigger names, if it is one of the automatic `to_…` ones."""
        if not self._machine.auto_transitions or not isinstance(trigger, str):
            return None
        for prefix in ("to_", f"to_{self._machine.model_attribute}_"):
            if trigger.startswith(prefix) and trigger.removeprefix(prefix) in self._paths:
                return trigger.removeprefix(prefix)
        return None

    def _branches_from(self, path: tuple[str, ...]) -> dict[str, list[_Branch]]:
        """Return each trigger's transitions, in the order that they are tried: innermost first."""
        found: dict[str, list[_Branch]] = {}
        for depth in reversed(range(len(path))):
            scope = self._nodes[path[:depth]]
            for trigger, event in scope.events.items():
                if self._auto_target(trigger):
                    continue
                for end in range(len(path), depth, -1):
                    source = self._separator.join(path[depth:end])
                    for each in event.transitions.get(source, ()):
                        dst = each.dest
                        if dst is not None:
                            dst = self._entered(self._separator.join((*path[:depth], dst)))
                        branch = _Branch(each, dst, event, scope, inherited=end < len(path))
                        found.setdefault(trigger, []).append(branch)
        return found


def _children(node: Any) -> Mapping[str, Any]:
    return getattr(node, "states", {})


def _only(initial: Any, whose: str) -> str:
    """Return the name of an initial state, which transitions holds in any of several ways."""
    states = initial if isinstance(initial, list | tuple) else [initial]
    if len(states) != 1:
        raise SpecError(f"{whose} has parallel states, but a run is in one state at a time")
    return str(getattr(states[0], "name", states[0]))


def _is_wildcard(branch: _Branch) -> bool:
    """Say whether every state has this transition. transitions expands `*`, and then forgets it."""
    transition, by_source = branch.transition, branch.event.transitions

    def alike(other: Any) -> bool:
        both_stay = other.dest == other.source and transition.dest == transition.source
        return bool(both_stay or other.dest == transition.dest)

    return all(any(map(alike, by_source.get(state, ()))) for state in branch.scope.states)


def _edges_of(state: str, trigger: str, branches: list[_Branch]) -> Iterator[Edge]:
    """Yield an edge for each branch that a trigger can take."""
    first = branches[0].transition
    if (
        isinstance(first, _SpecTransition)
        and first.edge.limit is not None
        and all(len(b.transition.conditions) == 1 for b in branches)
    ):
        yield attrs.evolve(first.edge, src=state, event=trigger)
        return
    for branch in branches:
        conditions = " and ".join(map(_condition, branch.transition.conditions))
        # An internal transition is no step: the state stays, and so does its timer.
        if branch.dst is not None:
            yield Edge(state, f"{trigger} if {conditions}" if conditions else trigger, branch.dst)
        if not conditions:
            return


def _condition(condition: Any) -> str:
    func = condition.func
    name = func if isinstance(func, str) else getattr(func, "__name__", type(func).__name__)
    return str(name) if condition.target else f"not {name}"
