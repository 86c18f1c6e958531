"""A spec: the definition of a machine, shared by every run of it."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import attrs

from mam_fsm.machine import data
from mam_fsm.machine.parts import Edge, Group, Position, State, Used, plain, plain_number
from mam_fsm.machine.table import Table

if TYPE_CHECKING:
    from transitions import Machine

_CACHED_STEPS = 4096


def _state_list(states: Iterable[State]) -> tuple[State, ...]:
    return data.listed(states, "a spec's states")


def _edge_list(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return data.listed(edges, "a spec's edges")


def _group_list(groups: Iterable[Group]) -> tuple[Group, ...]:
    return data.listed(groups, "a spec's groups")


@attrs.frozen(cache_hash=True)
class Spec:
    """States, the edges between them, and where a run starts. Raises `SpecError` if malformed.

    With a `deadline`, a job is sent `fail` that many seconds after its creation.
    """

    name: str = attrs.field(converter=plain)
    initial: str = attrs.field(converter=plain)
    states: tuple[State, ...] = attrs.field(converter=_state_list)
    edges: tuple[Edge, ...] = attrs.field(converter=_edge_list)
    deadline: float | None = attrs.field(default=None, converter=plain_number)
    groups: tuple[Group, ...] = attrs.field(default=(), converter=_group_list)
    #: The same parts, checked and indexed. For the library's own use.
    table: Table = attrs.field(init=False, eq=False, repr=False)
    _steps: dict[tuple[str, Used, str], Position] = attrs.field(
        init=False, eq=False, repr=False, factory=dict
    )

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "table", Table(*self._arguments()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, self._arguments()

    def _arguments(self) -> tuple[Any, ...]:
        return self.name, self.initial, self.states, self.edges, self.deadline, self.groups

    def state(self, name: str) -> State:
        """Return the state of this name."""
        return self.table.state(name)

    def groups_of(self, state: str) -> tuple[Group, ...]:
        """Return the groups that hold a state, outermost first."""
        return self.table.enclosing[self.state(state).name]

    def events(self, state: str) -> tuple[str, ...]:
        """Return the events allowed in a state: its own, its groups' outwards, and the `*` ones."""
        return tuple(self.table.edges[self.state(state).name])

    def start(self) -> Position:
        """Return the position where every run begins."""
        return self.table.start

    def position(self, state: str, used: Iterable[Iterable[Any]] = ()) -> Position:
        """Rebuild a position from its stored `state` and `used`."""
        return self.table.position(state, used)

    def step(self, at: Position, event: str) -> Position:
        """Return the position after an event. Raises `InvalidTransition` if it has no edge."""
        try:
            return self._steps[at.state, at.used, event]
        except (KeyError, TypeError, AttributeError):
            pass
        after = self.table.step(at, event)
        # Each of these is one atomic operation, so threads need no lock, and a fork inherits none.
        if len(self._steps) >= _CACHED_STEPS:
            self._steps.clear()
        self._steps[at.state, at.used, plain(event)] = after
        return after

    def exhausted(self, at: Position, event: str) -> bool:
        """Say whether this step would take its edge's `otherwise`."""
        return self.table.exhausted(at, event)

    def route(
        self, at: Position, state: str, avoid: Iterable[str] = ("timeout",)
    ) -> tuple[str, ...] | None:
        """Return the fewest events, none of them in `avoid`, that lead from `at` to a state."""
        from mam_fsm.machine.routes import Routes

        avoided = (avoid,) if isinstance(avoid, str) else tuple(avoid)
        return Routes(self.table, self.table.checked(at), avoided).to(self.state(state).name)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, keyed as the arguments are. Defaults are left out."""
        fields = {
            "name": self.name,
            "initial": self.initial,
            "deadline": self.deadline,
            "states": [data.to_plain(state) for state in self.states],
            "groups": [data.to_plain(group) for group in self.groups] or None,
            "edges": [data.to_plain(edge) for edge in self.edges],
        }
        return {key: value for key, value in fields.items() if value is not None}

    @classmethod
    def from_dict(cls, value: Mapping[str, Any]) -> "Spec":
        """Read what `to_dict` returns. A time may be text, as "15m". Unknown keys are errors."""
        return cls(**data.spec_arguments(value))

    @classmethod
    def from_transitions(
        cls,
        machine: "Machine",
        outcomes: Mapping[Any, str],
        deadlines: Mapping[Any, float] | None = None,
        *,
        deadline: float | None = None,
        events: Mapping[str, str] | None = None,
    ) -> "Spec":
        """Read a `transitions.Machine`. `outcomes` names its terminal states and how each ends.

        `deadline` is the whole job's. `events` renames triggers, as in `{"error": "fail"}`.
        """
        from mam_fsm.machine.importing import from_transitions

        return cls(**from_transitions(machine, outcomes, deadlines, events), deadline=deadline)

    def to_transitions(self, model: Any = None, **options: Any) -> "Machine":
        """Return a new `transitions.Machine` that enforces the limits. It keeps no time.

        Without a `model` the machine is its own. `options` go to `Machine`.
        """
        from mam_fsm.machine.exporting import to_transitions

        return to_transitions(self.table, model, options)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        from mam_fsm.machine.drawing import for_notebook

        return for_notebook(self.table)
