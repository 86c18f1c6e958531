"""A spec as a `transitions.Machine` of the caller's own, for callbacks and conditions."""

from typing import Any

from transitions import EventData, Machine
from transitions.core import Condition, Transition

from mam_fsm.errors import SpecError
from mam_fsm.machine.parts import Edge, Used, counter_of, uses
from mam_fsm.machine.table import Table
from mam_fsm.machine.wording import quoted


class SpecTransition(Transition):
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
        return uses(_used(event)).get(counter_of(self._state, self.edge), 0) == self.edge.limit

    # Conditions have passed by now, and the callbacks that could send the next event have not run.
    def _change_state(self, event_data: EventData) -> None:
        used = self.table.used_after(
            _used(event_data), self._state, self.edge, self._dst, spent=self._spent
        )
        setattr(event_data.model, _attribute(event_data.machine), used)
        super()._change_state(event_data)


class _LimitCondition(Condition):
    # A plain condition is not told which model it is asked about.
    def __init__(self, branch: SpecTransition, target: bool) -> None:
        super().__init__("exhausted", target)
        self._branch = branch

    def check(self, event_data: EventData) -> bool:
        return self._branch.exhausted(event_data) == self.target


def _attribute(machine: Machine) -> str:
    return f"{machine.model_attribute}_used"


def _used(event: EventData) -> Used:
    return getattr(event.model, _attribute(event.machine), ())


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
                _add(machine, table, state, edge)
    except (TypeError, ValueError) as error:
        raise SpecError(f"spec {quoted(table.name)}: transitions refuses it: {error}") from error
    machine.add_model(machine if model is None else model)
    for each in machine.models:
        setattr(each, _attribute(machine), ())
    return machine


def _add(machine: Machine, table: Table, state: str, edge: Edge) -> None:
    # With no source this only makes the event. Given a state named "=", it would misread that.
    machine.add_transition(edge.event, [], None)
    add = machine.events[edge.event].add_transition
    add(SpecTransition(table, state, edge, edge.dst, spent=False))
    if edge.otherwise is not None:
        add(SpecTransition(table, state, edge, edge.otherwise, spent=True))
