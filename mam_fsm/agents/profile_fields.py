"""All that a profile can say about a program, and the check on each value.

docs/profiles.md explains the fields, with examples.
"""

# The calls in the class bodies make attrs fields, which ruff takes for shared defaults.
# ruff: noqa: RUF009

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

from mam_fsm.errors import BadInput
from mam_fsm.files import check_keys
from mam_fsm.numbers import check_count, check_seconds
from mam_fsm.specs import PROVIDER_FAULTS

T = TypeVar("T")
_Validator = Callable[[object, "attrs.Attribute[Any]", Any], None]

RELEASE = r"\d{1,9}(?:\.\d{1,9})*"
_PATH = r"[\w*-]+(?:\.[\w*-]+)*"


def _must_be(wanted: str, is_valid: Callable[[Any], object]) -> _Validator:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not is_valid(value):
            raise BadInput(f'a profile\'s "{field.name}" must be {wanted}, not {value!r:.80}')

    return check


def _is_text(value: object, pattern: str = "(?s).*") -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _check_regex(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if value is None and field.default is None:
        return
    _must_be("a regex", lambda text: isinstance(text, str) and text)(None, field, value)
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f'a profile\'s "{field.name}" is not a valid regex: {error}') from error


def _check_count(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    if value is not None:
        check_count(f'a profile\'s "{field.name}"', value, least=1)


def _check_seconds(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
    check_seconds(f'a profile\'s "{field.name}"', value, most=10)


def _as_tuple(value: str | list[str] | tuple[str, ...]) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


def _as_regex(value: str | re.Pattern[str] | None) -> str | None:
    """Empty text, which would match everything, means that there is no such signal."""
    if isinstance(value, re.Pattern):
        flags = "".join(letter for letter in "aimsx" if value.flags & re.RegexFlag[letter.upper()])
        return f"(?{flags}){value.pattern}" if flags else value.pattern
    return None if value == "" else value


def _regex() -> Any:
    return attrs.field(default=None, converter=_as_regex, validator=_check_regex)


def _flag() -> Any:
    check = _must_be("true or false", lambda value: isinstance(value, bool))
    return attrs.field(default=False, validator=check)


def _text() -> Any:
    return attrs.field(default="", validator=_must_be("text", _is_text))


def _paths() -> Any:
    check = _must_be(
        'a path such as "usage.input", or a sum of paths',
        lambda value: value is None or _is_text(value, rf"{_PATH}(?: [+-] {_PATH})*"),
    )
    return attrs.field(default=None, validator=check)


def _words(*default: str) -> Any:
    check = _must_be(
        "a list of words", lambda value: isinstance(value, tuple) and all(map(_is_text, value))
    )
    return attrs.field(default=default, converter=_as_tuple, validator=check)


def _keys() -> Any:
    check = _must_be(
        'a list of tmux key names, such as ["Escape", "C-c"]',
        lambda keys: isinstance(keys, tuple) and all(_is_text(k, r"(?a)\w[\w-]*") for k in keys),
    )
    return attrs.field(default=(), converter=_as_tuple, validator=check)


def _table() -> Any:
    def is_plain(table: object) -> bool:
        return isinstance(table, Mapping) and all(isinstance(v, str | int) for v in table.values())

    return attrs.field(factory=dict, validator=_must_be("a table of plain values", is_plain))


def _reasons() -> Any:
    reasons = ("usage_limit", *PROVIDER_FAULTS)
    check = _must_be(
        f"a table whose values are among {', '.join(reasons)}",
        lambda table: isinstance(table, Mapping) and all(v in reasons for v in table.values()),
    )
    return attrs.field(factory=dict, validator=check)


@attrs.frozen(kw_only=True)
class Amounts:
    """The paths to the fields of `Usage`."""

    input_tokens: str | None = _paths()
    cached_tokens: str | None = _paths()
    output_tokens: str | None = _paths()
    usd: str | None = _paths()


@attrs.frozen(kw_only=True)
class UsageRecords(Amounts):
    """The `[headless.records]` table: where a CLI keeps what a whole conversation has used."""

    #: Patterns for its session files. The first one whose `$VARIABLES` are all set is used.
    files: tuple[str, ...] = _words()
    #: Or the arguments that make it print the records. It is run only after `omits_usage`.
    query: tuple[str, ...] = _words()
    #: What a record is about, such as one request. A later record with this id replaces it.
    id: str | None = _paths()


@attrs.frozen(kw_only=True)
class EventRule(Amounts):
    """What one kind of event tells. A path is keys joined by dots; `*` is each item or value."""

    #: The event is of this kind if each path has this value. Text is a regex for the whole value.
    when: Mapping[str, str | int] = _table()
    session: str | None = _paths()
    #: The CLI's version.
    release: str | None = _paths()
    #: The agent's message so far; a piece to add to it; and that a later one is to replace it.
    text: str | None = _paths()
    more_text: str | None = _paths()
    clears_text: bool = _flag()
    #: Another message, a tool's call, and that call's output, as `mam-fsm logs` shows them.
    says: str | None = _paths()
    runs: str | None = _paths()
    output: str | None = _paths()
    #: That the turn has come to its proper end; and that it goes on after all.
    ends: bool = _flag()
    reopens: bool = _flag()
    #: All the tasks that now run in the background. The CLI is waited for while there are any.
    background: str | None = _paths()
    #: That the turn has failed, and why.
    error: str | None = _paths()
    #: The HTTP status of an error, and the CLI's name for its kind. The latest of each counts.
    status: str | None = _paths()
    error_kind: str | None = _paths()
    #: A kind of error that is no fault once this event has followed it.
    recovers_from: str | None = attrs.field(
        default=None, validator=_must_be("text", lambda value: value is None or _is_text(value))
    )
    #: When a usage limit ends, in epoch seconds.
    resets_at: str | None = _paths()
    #: The name of a tool, or a command, that the agent was not allowed.
    denied: str | None = _paths()
    #: That the events' amounts leave out some of the turn's work, such as a sub-agent's.
    omits_usage: bool = _flag()


def _from_table(kind: type[T], value: object, where: str) -> T:
    if isinstance(value, kind):
        return value
    if not isinstance(value, dict):
        raise BadInput(f"a profile's {where} must be a table, not {value!r:.80}")
    check_keys(value, attrs.fields_dict(kind), f"a profile's {where}")  # type: ignore[arg-type]
    return kind(**value)


def _as_rules(value: object) -> tuple[EventRule, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise BadInput('a profile\'s "headless.events" must be a list of tables')
    rules = tuple(_from_table(EventRule, rule, '"headless.events"') for rule in value)
    for rule in rules:
        for wanted in rule.when.values():
            _check_regex(None, attrs.fields(EventRule).when, str(wanted))
    if not any(rule.ends for rule in rules):
        raise BadInput('a profile\'s "headless.events" needs a rule with `ends = true`')
    return rules


def _subtable(kind: type[T], name: str, default: T | None = None) -> Any:
    def convert(value: object) -> T | None:
        return default if value is default else _from_table(kind, value, f'"headless.{name}"')

    return attrs.field(default=default, converter=convert)


@attrs.frozen(kw_only=True)
class Trust:
    """The `[headless.trust]` table, for a CLI that works only in folders that its user trusts."""

    #: Arguments with which it exits with 0 at once, and what it then prints in an untrusted folder.
    probe: tuple[str, ...] = _words()
    refusal: str = attrs.field(default="", validator=_check_regex)
    #: What "{trust}" is in a job's folder, if the user's checkout is trusted.
    args: tuple[str, ...] = _words()


@attrs.frozen(kw_only=True)
class ModeSettings:
    """The `[headless.mode_settings]` table: the files in which a user may choose a CLI's mode."""

    #: The folder of the user's files: this variable's value, or else `home` in the home folder.
    home_variable: str = _text()
    home: str = _text()
    #: The main file there. A project has one too, in a `home` in the work's folder or above it.
    file: str = _text()
    #: Searched for in the user's arguments, one to a line. Its group is "{profile}" in the name of
    #: a file that overrides the main one.
    profile_arg: str | None = _regex()
    profile_file: str = _text()
    #: The keys that choose a mode, and the modes that allow all that `worker` does.
    keys: tuple[str, ...] = _words()
    writable: tuple[str, ...] = _words()
    #: What "{role}" is for a worker whose user has any other mode, with its "{key}" and "{value}".
    args: tuple[str, ...] = _words()


@attrs.frozen(kw_only=True)
class HeadlessProfile:
    """The `[headless]` table: how to run a CLI in its JSON mode, and how to read its events."""

    #: The arguments. "{role}", "{trust}", "{args}" and "{resume}" each stand for a list of them.
    #: Here and in a role's arguments, "{profiles}" is the folder of the built-in profiles.
    args: tuple[str, ...] = _words("{role}", "{trust}", "{args}", "{resume}")
    #: What "{role}" is, and what is added to the environment, for each role.
    worker: tuple[str, ...] = _words()
    reviewer: tuple[str, ...] = _words()
    worker_env: Mapping[str, str] = _table()
    reviewer_env: Mapping[str, str] = _table()
    #: Matches an argument by which the user chooses the permissions. "{role}" is then left out.
    own_permissions: str | None = _regex()
    #: Added to `reviewer` to set the user's allow rules aside, unless an argument is `own_tools`.
    reviewer_tools: tuple[str, ...] = _words()
    own_tools: str | None = _regex()
    #: The variables of a role whose JSON is laid over the user's own value, and not in its place.
    merged_env: tuple[str, ...] = _words()
    mode_settings: ModeSettings | None = _subtable(ModeSettings, "mode_settings")
    trust: Trust | None = _subtable(Trust, "trust")
    #: What "{resume}" is when there is a conversation to go on with, with its id for "{session}".
    resume: tuple[str, ...] = _words()
    #: The fields of `Usage` that the program gives for the whole conversation, not for this turn.
    running_totals: tuple[str, ...] = _words()
    records: UsageRecords = _subtable(UsageRecords, "records", UsageRecords())
    #: A run whose `release` is before this one is refused, since its events would be misread.
    oldest_release: str = attrs.field(
        default="0",
        validator=_must_be('a version such as "2.1.0"', lambda v: _is_text(v, RELEASE)),
    )
    #: Searched for in an error whose event has no status. Its group is the HTTP status.
    status: str | None = _regex()
    #: The fault that each of the program's exit statuses, and each `error_kind`, stands for.
    exit_statuses: Mapping[str, str] = _reasons()
    error_kinds: Mapping[str, str] = _reasons()
    #: Searched for in an error: it is a `usage_limit`; `needs_login`; a `provider_error`.
    limit: str | None = _regex()
    login: str | None = _regex()
    outage: str | None = _regex()
    #: Searched for in an error: the conversation cannot go on, though the agent has worked in it.
    lost_session: str | None = _regex()
    #: A limit, and any other error, as this program prints it in plain text and no ordinary one
    #: does. Those of the built-in profiles are searched for in a failed `CommandAgent`'s output.
    own_limit: str | None = _regex()
    own_error: str | None = _regex()
    #: Searched for in the output after a limit. Its group `at`, `seconds` or `ms` tells the reset.
    reset: str | None = _regex()
    #: Has no effect. Profiles that were written for 0.3 have this key.
    editing_tools: str | None = _regex()
    events: tuple[EventRule, ...] = attrs.field(default=(), converter=_as_rules)


def _as_headless(value: HeadlessProfile | dict[str, Any] | None) -> HeadlessProfile | None:
    return None if value is None else _from_table(HeadlessProfile, value, '"headless"')


@attrs.frozen(kw_only=True)
class ProfileFields:
    """The data of a `Profile`. `screen.py` needs only this, and `Profile` adds the methods."""

    #: The mark that starts the input box. What follows it is the draft.
    prompt: str = attrs.field(kw_only=False, converter=_as_regex, validator=_check_regex)
    #: The start of the hint that an empty box shows.
    placeholder: str | None = _regex()
    #: A row that borders the box.
    rule: str | None = _regex()
    #: Shown next to the box during work.
    busy: str | None = _regex()
    #: Shown while a question waits for a key.
    dialog: str | None = _regex()
    #: Whether the program takes a bracketed paste, and so a prompt of several lines.
    paste: bool = _flag()
    name: str = attrs.field(default="custom", validator=_must_be("text", _is_text))

    #: Searched for in all the text above the box, and matched from the first row below it. With
    #: `below`, the box is known exactly, and `busy` and `dialog` are never looked for above it.
    above: str | None = _regex()
    below: str | None = _regex()
    #: The row above a box whose first row, with the prompt, has scrolled out of sight.
    scrolled: str | None = _regex()
    #: What is not text in the rows of the box, such as its borders.
    margin: str | None = _regex()
    #: Searched for in all the text above the box, where it shows work.
    spinner: str | None = _regex()
    #: Searched for in the whole screen, where nothing near the box shows the work.
    streaming: str | None = _regex()
    #: A screen on which only the title can tell whether work goes on.
    unfinished: str | None = _regex()
    #: A screen on which work may go on with no sign but new text.
    silent: str | None = _regex()
    #: A menu that is drawn over the transcript and leaves the box showing.
    overlay: str | None = _regex()
    busy_title: str | None = _regex()
    dialog_title: str | None = _regex()
    #: Whether the terminal's cursor is in the box whenever the box takes keys.
    cursor_in_box: bool = _flag()
    #: Whether dim text in the box is always a hint.
    dim_placeholder: bool = _flag()

    #: What the box shows in place of a long paste.
    chip: str | None = _regex()
    #: The largest paste that reaches the model as the user's own words, not as a quotation.
    inline_chars: int | None = attrs.field(default=None, validator=_check_count)
    inline_lines: int | None = attrs.field(default=None, validator=_check_count)
    #: Seconds from the echo to Enter. Some programs take a quicker Enter as part of the paste.
    enter_gap: float = attrs.field(default=0.15, validator=_check_seconds)
    #: The tmux keys that stop work, and those that empty a box that holds a draft.
    interrupt: tuple[str, ...] = _keys()
    clear: tuple[str, ...] = _keys()

    #: Searched for in the whole screen. It matches while a usage limit is the last thing to have
    #: happened, and from the match onwards the screen may tell when that ends.
    limit: str | None = _regex()
    #: The same for any other error. Its group is the error, which `headless` tells the fault of.
    error: str | None = _regex()
    #: Shown while the program waits for the reset, to go on by itself.
    limit_waiting: str | None = _regex()
    #: A menu that a limit opens, and the keys that leave it with no change of model or plan.
    limit_menu: str | None = _regex()
    limit_keys: tuple[str, ...] = _keys()

    #: How to run the program with no terminal, if it can be.
    headless: HeadlessProfile | None = attrs.field(default=None, converter=_as_headless, hash=False)

    @property
    def shows_busy(self) -> bool:
        """Whether there is any sign of work. Without one, only a still screen can be ready."""
        return bool(self.busy or self.spinner or self.busy_title)
