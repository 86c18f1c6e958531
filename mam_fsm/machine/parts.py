"""The values that a spec is made of. `Spec` checks them, so that its errors can say where."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast, get_args

import attrs

from mam_fsm.errors import SpecError
from mam_fsm.text import quoted

T = TypeVar("T")

#: As an edge's source: every live state without its own edge for that event.
ANY = "*"
Outcome = Literal["success", "failure", "cancelled"]
OUTCOMES = get_args(Outcome)

#: The events that the library sends for a fault, each by its exact name.
FAULTS = (
    *("timeout", "owner_lost", "fault", "exception", "abandoned", "bad_report", "injection_failed"),
    *("agent_failed", "agent_exited", "agent_idle", "agent_blocked", "provider_error"),
    *("needs_login", "usage_limit", "daily_limit", "over_budget", "setup_failed", "no_change"),
    *("worktree_failed", "merge_conflict", "commit_failed", "check_failed"),
)

#: What a count is kept under: `(state, event)`, or `("*", budget)` for one that edges share.
CounterKey = tuple[str, str]
#: How often each limited edge has been used: sorted triples of a `CounterKey` and its count.
Used = tuple[tuple[str, str, int], ...]


def plain(value: Any) -> Any:
    """Turn a string enum, or any other kind of `str`, into the text that it equals."""
    return str.__str__(value) if isinstance(value, str) else value


def plain_number(value: Any) -> Any:
    """Turn 60.0 into 60: they are equal, so they must be stored as the same JSON."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return value


def listed(items: Iterable[T], what: str) -> tuple[T, ...]:
    """Return the items as a tuple, refusing what only happens to be iterable."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise SpecError(f"{what} must be a list, not {quoted(items)}")
    return tuple(items)


def _outcome(value: str | None) -> Outcome | None:
    return cast(Outcome | None, plain(value))  # `Spec` checks it


def _names(value: Iterable[str]) -> tuple[str, ...]:
    names: Any = value
    # What is not a list stays as it is, for `Spec` to refuse with the group's name.
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        names = tuple(map(plain, value))
    return cast(tuple[str, ...], names)


def _pair(seconds: Sequence[float] | None) -> Any:
    return tuple(map(plain_number, seconds)) if isinstance(seconds, list | tuple) else seconds


@attrs.frozen
class State:
    """A place, called `name`, where a run can be. `doc` says what it means.

    A live state gets `timeout` after `deadline` seconds, or `heartbeat` seconds without a beat.
    An `outcome` ("success", "failure" or "cancelled") makes it terminal, with no clock.
    With `backoff=(first, most)`, the first stay times out after `first` seconds, and each later
    one after twice the last, up to `most`.

    Agents get `turns` turns in one visit, and as many again after each takeover. If any state of
    a spec has `turns`, the spec is *counted*, and its other states have none.

    Its handler may run up to `most` children of the spec `each` in one visit. An event in `defer`
    that is sent here is kept for a later state.
    """

    name: str = attrs.field(converter=plain)
    deadline: float | None = attrs.field(default=None, converter=plain_number)
    outcome: Outcome | None = attrs.field(default=None, converter=_outcome)
    doc: str = attrs.field(default="", converter=plain)
    heartbeat: float | None = attrs.field(default=None, converter=plain_number)
    backoff: tuple[float, float] | None = attrs.field(default=None, converter=_pair)
    turns: int | None = attrs.field(default=None, converter=plain_number)
    #: A `Spec`, or None. That class is made of this one, so it cannot be named here.
    each: Any = None
    most: int | None = attrs.field(default=None, converter=plain_number)
    defer: tuple[str, ...] = attrs.field(default=(), converter=_names)


@attrs.frozen
class Group:
    """Live `states`, or other groups, under one `name` that an edge can use as its source.

    With a `deadline`, it sends `event` that many seconds after a run enters it from outside.
    `doc` says what the group means.
    """

    name: str = attrs.field(converter=plain)
    states: tuple[str, ...] = attrs.field(converter=_names)
    deadline: float | None = attrs.field(default=None, converter=plain_number)
    event: str = attrs.field(default="fail", converter=plain)
    doc: str = attrs.field(default="", converter=plain)


@attrs.frozen
class Edge:
    """In `src`, `event` leads to `dst`: always, or `limit` times and then to `otherwise`.

    `src` is a state, a group, or "*" for every live state. Edges that name one `budget` share
    their count. Leaving the group `per` clears the count.
    """

    src: str = attrs.field(converter=plain)
    event: str = attrs.field(converter=plain)
    dst: str = attrs.field(converter=plain)
    limit: int | None = attrs.field(default=None, converter=plain_number)
    otherwise: str | None = attrs.field(default=None, converter=plain)
    budget: str | None = attrs.field(default=None, converter=plain)
    per: str | None = attrs.field(default=None, converter=plain)


@attrs.frozen
class Require:
    """A check that no run can skip: each one that succeeds has taken `event`.

    With `since`, a state or a group, it has taken the event after it last entered `since`.
    """

    event: str = attrs.field(converter=plain)
    since: str | None = attrs.field(default=None, converter=plain)


@attrs.frozen(weakref_slot=False)
class Position:
    """Where one run stands. Get one from a spec's `start`, `step` or `position`.

    `outcome` is None while `state` is live. `used` counts the uses of the limited edges.
    """

    state: str
    outcome: Outcome | None
    used: Used


def targets(edge: Edge) -> tuple[str, ...]:
    """Return every state that the edge names as a destination."""
    return (edge.dst,) if edge.otherwise is None else (edge.dst, edge.otherwise)


def last_target(edge: Edge) -> str:
    """Return the state that the edge leads to in the long run, when any limit is used up."""
    return targets(edge)[-1]


def counter_of(state: str, edge: Edge) -> CounterKey:
    """Return the key of the count that a limited edge adds to when it is taken from a state."""
    return (state, edge.event) if edge.budget is None else (ANY, edge.budget)


def as_counts(used: Used) -> dict[CounterKey, int]:
    """Return the counts by their keys."""
    return {(state, event): count for state, event, count in used}


def as_used(counts: Mapping[CounterKey, int]) -> Used:
    """Return counts in their one order, so that equal positions compare equal."""
    return tuple(sorted((state, event, count) for (state, event), count in counts.items()))
