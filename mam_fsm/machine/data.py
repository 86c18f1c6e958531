"""Specs as plain data, the shape that JSON and TOML hold."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from mam_fsm.errors import SpecError
from mam_fsm.machine.parts import Edge, Group, State
from mam_fsm.machine.wording import quoted, suggestion
from mam_fsm.text import parse_duration

T = TypeVar("T")

Part = State | Group | Edge

_REQUIRED = ("name", "initial", "states", "edges")
_OPTIONAL = ("deadline", "groups")
_DURATIONS = ("deadline", "heartbeat")


def listed(items: Iterable[T], what: str) -> tuple[T, ...]:
    """Return the items as a tuple, refusing what only happens to be iterable."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise SpecError(f"{what} must be a list, not {quoted(items)}")
    return tuple(items)


def to_plain(part: Part) -> dict[str, Any]:
    """Return a part's fields, without those that have their default."""
    fields = attrs.asdict(part, filter=lambda field, value: bool(value != field.default))
    return fields | {"states": list(part.states)} if isinstance(part, Group) else fields


def spec_arguments(value: object) -> dict[str, Any]:
    """Turn plain data into the arguments of `Spec`."""
    arguments = _keyed(value, "a spec", _REQUIRED + _OPTIONAL, _REQUIRED)
    arguments["states"] = _parts(State, arguments["states"], "states")
    arguments["edges"] = _parts(Edge, arguments["edges"], "edges")
    arguments["groups"] = _parts(Group, arguments.get("groups", ()), "groups")
    return arguments


def _parts(kind: type[Part], items: Any, what: str) -> list[Part]:
    fields = attrs.fields_dict(kind)
    required = [key for key, field in fields.items() if field.default is attrs.NOTHING]
    return [
        kind(**_keyed(item, f"{what}[{index}]", list(fields), required))
        for index, item in enumerate(listed(items, what))
    ]


def _keyed(
    value: object, what: str, keys: Sequence[str], required: Sequence[str]
) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise SpecError(f"{what} must be an object with {', '.join(required)}, not {quoted(value)}")
    for key in value:
        if key not in keys:
            raise SpecError(f"{what} has an unknown key {quoted(key)}; {suggestion(key, keys)}")
    for key in required:
        if key not in value:
            raise SpecError(f"{what} lacks the key {quoted(key)}")
    fields = dict(value)
    for key in _DURATIONS:
        if isinstance(fields.get(key), str):
            try:
                fields[key] = parse_duration(fields[key])
            except ValueError as error:
                raise SpecError(f"the {key} of {what}: {error}") from None
    return fields
