"""The checks on a profile's values, as attrs validators and converters."""

import re
from typing import Any

import attrs

from mam_fsm.errors import BadInput
from mam_fsm.numbers import check_count, check_seconds


def refuse(field: "attrs.Attribute[Any]", wanted: str, value: object) -> BadInput:
    return BadInput(f'a profile\'s "{field.name}" must be {wanted}, not {value!r:.80}')


def regex(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is None and field.default is None:
        return
    if not isinstance(value, str) or not value:
        raise refuse(field, "a regex", value)
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f'a profile\'s "{field.name}" is not a valid regex: {error}') from error


def flag(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, bool):
        raise refuse(field, "true or false", value)


def text(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, str):
        raise refuse(field, "text", value)


def count(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None:
        check_count(f'a profile\'s "{field.name}"', value, least=1)


def seconds(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    check_seconds(f'a profile\'s "{field.name}"', value, most=10)


def keys(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, tuple) or not all(
        isinstance(key, str) and re.fullmatch(r"\w[\w-]*", key, re.ASCII) for key in value
    ):
        raise refuse(field, 'a list of tmux key names, such as ["Escape", "C-c"]', value)


def as_keys(value: str | list[str] | tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


def as_regex(value: str | re.Pattern[str] | None) -> str | None:
    """Empty text, which would match everything, means that there is no such signal."""
    if isinstance(value, re.Pattern):
        return f"(?i){value.pattern}" if value.flags & re.IGNORECASE else value.pattern
    return None if value == "" else value


def optional_regex() -> Any:
    return attrs.field(default=None, converter=as_regex, validator=regex)
