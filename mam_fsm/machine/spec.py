"""A spec: the definition of a machine, what one event does in it, and its form as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from mam_fsm.errors import InvalidTransition, SpecError
from mam_fsm.machine.parts import (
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
    listed,
    plain,
    plain_number,
)
from mam_fsm.machine.table import Table
from mam_fsm.text import abridged, bare, parse_duration, quoted, suggest

if TYPE_CHECKING:
    from transitions import Machine

    from mam_fsm.machine.verifier import Proof

_Part = State | Group | Edge | Require

_CACHED_STEPS = 4096
_REQUIRED_KEYS = ("name", "initial", "states", "edges")
_KEYS = (*_REQUIRED_KEYS, "deadline", "groups", "takeovers", "requires")
_PART_LISTS: Mapping[str, type[_Part]] = {
    "states": State,
    "edges": Edge,
    "groups": Group,
    "requires": Require,
}
_DURATION_KEYS = ("deadline", "heartbeat", "backoff")


def _state_list(states: Iterable[State]) -> tuple[State, ...]:
    return listed(states, "a spec's states")


def _edge_list(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    return listed(edges, "a spec's edges")


def _group_list(groups: Iterable[Group]) -> tuple[Group, ...]:
    return listed(groups, "a spec's groups")


def _require_list(requires: Iterable[Require]) -> tuple[Require, ...]:
    return listed(requires, "a spec's requires")


@attrs.frozen(cache_hash=True)
class Spec:
    """A machine called `name`: its `states`, the `edges` between them, and the `initial` state.

    With a `deadline`, a job is sent `fail` that many seconds after its creation. `groups` name
    sets of states, which can share edges and a clock. A job survives `takeovers` deaths of its
    owner, in states that have no `owner_lost` edge. `requires` are the events that every
    successful run must have taken. Raises `SpecError` if it is malformed.
    """

    name: str = attrs.field(converter=plain)
    initial: str = attrs.field(converter=plain)
    states: tuple[State, ...] = attrs.field(converter=_state_list)
    edges: tuple[Edge, ...] = attrs.field(converter=_edge_list)
    deadline: float | None = attrs.field(default=None, converter=plain_number)
    groups: tuple[Group, ...] = attrs.field(default=(), converter=_group_list)
    takeovers: int = attrs.field(default=0, converter=plain_number)
    requires: tuple[Require, ...] = attrs.field(default=(), converter=_require_list)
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
        return tuple(getattr(self, field.name) for field in attrs.fields(Spec) if field.init)

    def state(self, name: str) -> State:
        """Return the state called `name`, or raise `SpecError`."""
        return self.table.state(name)

    def groups_of(self, state: str) -> tuple[Group, ...]:
        """Return the groups that hold the named `state`, outermost first."""
        return self.table.enclosing[self.state(state).name]

    def events(self, state: str) -> tuple[str, ...]:
        """Return the events allowed in `state`: its own, its groups' outwards, and the `*` ones."""
        return tuple(self.table.edges[self.state(state).name])

    def start(self) -> Position:
        """Return the position where every run begins."""
        return self.table.start

    def position(self, state: str, used: Iterable[Iterable[Any]] = ()) -> Position:
        """Rebuild a position from its stored `state` and `used`, or raise `SpecError`."""
        found = self.state(state)
        counts: dict[CounterKey, int] = {}
        for entry in listed(used, "used"):
            match entry:
                case [str(src), str(event), count] if (
                    type(count) is int
                    and 0 < count <= self.table.most_uses((src, event), found.name)
                    and (src, event) not in counts
                ):
                    counts[plain(src), plain(event)] = count
                case _:
                    raise SpecError(
                        f"spec {quoted(self.name)}: {quoted(entry)} does not fit: used holds one "
                        "(state, event, count) for a limited edge, with a count from 1 to its limit"
                    )
        return Position(found.name, found.outcome, as_used(counts))

    def step(self, at: Position, event: str) -> Position:
        """Return where `event` leads from `at`. Raises `InvalidTransition` if it has no edge."""
        try:
            return self._steps[at.state, at.used, event]
        except (KeyError, TypeError, AttributeError):
            pass
        edge, spent = self._edge(at, event), self.exhausted(at, event)
        dst = self.table.destination(at.state, edge.event, spent=spent)
        used = self.table.used_after(at.used, at.state, edge, dst.name, spent=spent)
        after = Position(dst.name, dst.outcome, used)
        # Each of these is one atomic operation, so threads need no lock, and a fork inherits none.
        if len(self._steps) >= _CACHED_STEPS:
            self._steps.clear()
        self._steps[at.state, at.used, edge.event] = after
        return after

    def exhausted(self, at: Position, event: str) -> bool:
        """Say whether `event`, sent at the position `at`, would take its edge's `otherwise`."""
        edge = self._edge(at, event)
        if edge.limit is None:
            return False
        return as_counts(at.used).get(counter_of(at.state, edge), 0) >= edge.limit

    def route(
        self, at: Position, state: str, avoid: Iterable[str] = ("timeout",)
    ) -> tuple[str, ...] | None:
        """Return the fewest events, none of them in `avoid`, from `at` to `state`, or None."""
        from mam_fsm.machine.routes import Routes

        self._check_position(at)
        avoided = (avoid,) if isinstance(avoid, str) else tuple(avoid)
        return Routes(self.table, at, avoided).to(self.state(state).name)

    def _check_position(self, at: Position) -> None:
        if not isinstance(at, Position):
            raise SpecError(f"expected a Position, as from spec.start(), not {quoted(at)}")
        self.state(at.state)

    def _edge(self, at: Position, event: str) -> Edge:
        self._check_position(at)
        edges = self.table.edges[at.state]
        if isinstance(event, str) and event in edges:
            return edges[event]
        allowed = abridged([bare(name) for name in edges]) or "nothing"
        raise InvalidTransition(
            f"cannot {quoted(event)} while {bare(at.state)}; allowed here: {allowed}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, keyed as the arguments are. Defaults are left out."""
        fields = {
            "name": self.name,
            "initial": self.initial,
            "deadline": self.deadline,
            "takeovers": self.takeovers or None,
            "states": [_part_to_dict(state) for state in self.states],
            "groups": [_part_to_dict(group) for group in self.groups] or None,
            "edges": [_part_to_dict(edge) for edge in self.edges],
            "requires": [_part_to_dict(require) for require in self.requires] or None,
        }
        return {key: value for key, value in fields.items() if value is not None}

    @classmethod
    def from_dict(cls, value: Mapping[str, Any]) -> "Spec":
        """Read `value`, as from `to_dict`. A time may be text, as "15m". Unknown keys raise."""
        fields = _read_fields(value, "a spec", _KEYS, _REQUIRED_KEYS)
        for key, kind in _PART_LISTS.items():
            fields[key] = _read_parts(kind, fields.get(key, ()), key)
        return cls(**fields)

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
        """Read a transitions `machine`. `outcomes` names its terminal states and how each ends.

        `deadlines` gives the seconds of each state or parent, and `deadline` the whole job's.
        `events` renames triggers, as in `{"error": "fail"}`.
        """
        from mam_fsm.machine.conversion import from_transitions

        return cls(**from_transitions(machine, outcomes, deadlines, events), deadline=deadline)

    def to_transitions(self, model: Any = None, **options: Any) -> "Machine":
        """Return a new `transitions.Machine` that enforces the limits. It keeps no time.

        `model` gets the state and the triggers; without one, the machine does.
        `options` go to `Machine`.
        """
        from mam_fsm.machine.conversion import to_transitions

        return to_transitions(self.table, model, options)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        from mam_fsm.machine.diagrams import for_notebook

        return for_notebook(self.table)


def verify(spec: Spec) -> "Proof":
    """Prove how long a run of `spec` can take, its turns and its checks, or say what to change."""
    from mam_fsm.machine.verifier import prove

    if not isinstance(spec, Spec):
        raise SpecError(
            f"verify needs a Spec, not {quoted(spec)}; see Spec.from_dict and Spec.from_transitions"
        )
    return prove(spec.table)


def diagram(spec: Spec, format: str = "mermaid", *, path: Iterable[str] = ()) -> str:
    """Draw `spec` in a `format`: "mermaid", "dot", "markdown", or "svg", which needs Graphviz.

    `path` is the events of a run from the start, which the drawing marks.
    """
    from mam_fsm.machine.diagrams import draw

    if not isinstance(spec, Spec):
        raise SpecError(f"diagram needs a Spec, not {quoted(spec)}")
    at, run = spec.start(), []
    for event in listed(path, "path"):
        after = spec.step(at, event)
        run.append((at.state, event, spec.exhausted(at, event), after.state))
        at = after
    return draw(spec.table, format, run)


def _part_to_dict(part: _Part) -> dict[str, Any]:
    """Return a part's fields, without those that have their default."""
    fields = attrs.asdict(
        part, recurse=False, filter=lambda field, value: bool(value != field.default)
    )
    if "each" in fields:
        fields["each"] = fields["each"].to_dict()
    return {key: [*value] if isinstance(value, tuple) else value for key, value in fields.items()}


def _read_parts(kind: type[_Part], items: Any, what: str) -> list[_Part]:
    fields = attrs.fields_dict(kind)
    required = [key for key, field in fields.items() if field.default is attrs.NOTHING]
    return [
        kind(**_read_fields(item, f"{what}[{index}]", list(fields), required))
        for index, item in enumerate(listed(items, what))
    ]


def _read_fields(
    value: object, what: str, keys: Sequence[str], required: Sequence[str]
) -> dict[str, Any]:
    """Check an object's keys, and turn its times from text into seconds."""
    if not isinstance(value, Mapping):
        raise SpecError(f"{what} must be an object with {', '.join(required)}, not {quoted(value)}")
    for key in value:
        if key not in keys:
            raise SpecError(f"{what} has an unknown key {quoted(key)}; {suggest(key, keys)}")
    for key in required:
        if key not in value:
            raise SpecError(f"{what} lacks the key {quoted(key)}")
    fields = dict(value)
    if fields.get("each") is not None:
        try:
            fields["each"] = Spec.from_dict(fields["each"])
        except SpecError as error:
            raise SpecError(f"the children of {what}: {error}") from None
    for key in fields.keys() & _DURATION_KEYS:
        try:
            fields[key] = _in_seconds(fields[key])
        except ValueError as error:
            raise SpecError(f"the {key} of {what}: {error}") from None
    return fields


def _in_seconds(value: object) -> object:
    if isinstance(value, list | tuple):
        return [parse_duration(item) if isinstance(item, str) else item for item in value]
    return parse_duration(value) if isinstance(value, str) else value
