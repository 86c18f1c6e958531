"""The `[headless]` part of a profile: how to run a CLI in its JSON mode, and read its events."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from mam_fsm.agents import profile_checks as checks
from mam_fsm.errors import BadInput
from mam_fsm.files import check_keys

T = TypeVar("T")

_PATH = r"[\w*-]+(?:\.[\w*-]+)*"


def _paths(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None and not (
        isinstance(value, str) and re.fullmatch(rf"{_PATH}(?: [+-] {_PATH})*", value)
    ):
        raise checks.refuse(field, 'a path such as "usage.input", or a sum of paths', value)


def _words(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, tuple) or not all(isinstance(word, str) for word in value):
        raise checks.refuse(field, "a list of words", value)


def _table(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(v, str | int) for v in value.values()):
        raise checks.refuse(field, "a table of plain values", value)


def _path_field() -> Any:
    return attrs.field(default=None, validator=_paths)


def _words_field(*default: str) -> Any:
    return attrs.field(default=default, converter=checks.as_keys, validator=_words)


def _table_field() -> Any:
    return attrs.field(factory=dict, validator=_table)


@attrs.frozen(kw_only=True)
class EventRule:
    """What one kind of event tells. A path is keys joined by dots; `*` is each item of a list."""

    #: The event is of this kind if each path has this value. Text is a regex for the whole value.
    when: Mapping[str, str | int] = _table_field()
    session: str | None = _path_field()
    #: The agent's message so far; a piece to add to it; and that a later one is to replace it.
    text: str | None = _path_field()
    more_text: str | None = _path_field()
    clears_text: bool = attrs.field(default=False, validator=checks.flag)
    #: That the turn has come to its proper end.
    ends: bool = attrs.field(default=False, validator=checks.flag)
    #: That the turn has failed, and why.
    error: str | None = _path_field()
    #: When a usage limit ends, in epoch seconds.
    resets_at: str | None = _path_field()
    #: The name of a tool, or a command, that the agent was not allowed.
    denied: str | None = _path_field()
    #: These are added up over the turn's events.
    input_tokens: str | None = _path_field()
    cached_tokens: str | None = _path_field()
    output_tokens: str | None = _path_field()
    usd: str | None = _path_field()


def _made(kind: type[T], value: object, where: str) -> T:
    if isinstance(value, kind):
        return value
    if not isinstance(value, dict):
        raise BadInput(f"a profile's {where} must be a table, not {value!r:.80}")
    check_keys(value, attrs.fields_dict(kind), f"a profile's {where}")  # type: ignore[arg-type]
    return kind(**value)


def _rules(value: object) -> tuple[EventRule, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise BadInput('a profile\'s "headless.events" must be a list of tables')
    rules = tuple(_made(EventRule, rule, '"headless.events"') for rule in value)
    for rule in rules:
        for wanted in rule.when.values():
            checks.regex(None, attrs.fields(EventRule).when, str(wanted))
    if not any(rule.ends for rule in rules):
        raise BadInput('a profile\'s "headless.events" needs a rule with `ends = true`')
    return rules


@attrs.frozen(kw_only=True)
class HeadlessProfile:
    #: The arguments. "{role}", "{args}" and "{resume}" each stand for a list of them.
    args: tuple[str, ...] = _words_field("{role}", "{args}", "{resume}")
    #: What "{role}" is, and what is added to the environment, for each role.
    worker: tuple[str, ...] = _words_field()
    reviewer: tuple[str, ...] = _words_field()
    worker_env: Mapping[str, str] = _table_field()
    reviewer_env: Mapping[str, str] = _table_field()
    #: Matches an argument by which the user chooses the permissions. "{role}" is then left out.
    own_permissions: str | None = checks.optional_regex()
    #: What "{resume}" is when there is a conversation to go on with, with its id for "{session}".
    resume: tuple[str, ...] = _words_field()
    #: The fields of `Usage` that the program gives for the whole conversation, not for this turn.
    running_totals: tuple[str, ...] = _words_field()
    #: Searched for in an error: it is a usage limit; the conversation could not be resumed.
    limit: str | None = checks.optional_regex()
    lost_session: str | None = checks.optional_regex()
    #: The words for a limit that no ordinary program prints, as one may print "429". Those of the
    #: built-in profiles are searched for in the output of a `CommandAgent` that has failed.
    own_limit: str | None = checks.optional_regex()
    #: Searched for in the output after a limit. Its group `at`, `seconds` or `ms` tells the reset.
    reset: str | None = checks.optional_regex()
    #: Matches the tools that edit files. A worker that was denied one is not `done`.
    editing_tools: str | None = checks.optional_regex()
    events: tuple[EventRule, ...] = attrs.field(default=(), converter=_rules)


def as_headless(value: HeadlessProfile | dict[str, Any] | None) -> HeadlessProfile | None:
    return None if value is None else _made(HeadlessProfile, value, '"headless"')
