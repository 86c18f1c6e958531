"""Reading what an agent CLI prints in its JSON mode, by the rules in its profile.

No CLI is described here: the meaning of each event is in `profiles/*.toml`.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import attrs
import orjson

from mam_fsm.agents.profile_fields import RELEASE, Amounts, EventRule, HeadlessProfile
from mam_fsm.agents.verdicts import TEXT_LIMIT
from mam_fsm.text import MIB, fit, one_line

Event = dict[str, Any]

USAGE_FIELDS = tuple(attrs.fields_dict(Amounts))
#: A longer line is passed over, so that no output can fill the memory.
EVENT_LIMIT = 4 * MIB
_MOST_DENIALS = 20
_SESSION = re.compile(r"\w[\w.:-]{0,200}")


def events_in(output: str) -> list[Event]:
    """Return the JSON objects that a whole output is, or that stand on lines of their own in it."""
    with suppress(orjson.JSONDecodeError):
        whole = orjson.loads(output)
        return [e for e in (whole if isinstance(whole, list) else [whole]) if isinstance(e, dict)]
    lines = (line.encode() for line in output.split("\n") if line.startswith("{"))
    return [event for event in map(event_of, lines) if event is not None]


def as_text(event: Event) -> str:
    return fit(orjson.dumps(event).decode(), 4096)


def amounts_in(event: Event, paths: Amounts) -> dict[str, Any]:
    """Return the fields of `Usage` that an event has at these paths."""
    sums = {field: _sum(event, getattr(paths, field)) for field in USAGE_FIELDS}
    return {field: amount for field, amount in sums.items() if amount is not None}


class EventStream:
    """Splits output into events as it comes, one to a line, and adds each to a `RunSummary`."""

    def __init__(self, summary: "RunSummary", after_event: Callable[[], object]) -> None:
        self._summary, self._after_event = summary, after_event
        self._line = bytearray()

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._line += end
            self.end_line()
        self._line += rest
        del self._line[EVENT_LIMIT + 1 :]  # one more byte shows that the line is too long

    def end_line(self) -> None:
        line, self._line = self._line, bytearray()
        if len(line) > EVENT_LIMIT:
            # The line may have been the last message, and an earlier message must not stand in.
            self._summary.text = ""
        elif (event := event_of(line)) is not None:
            self._summary.add(event)
            self._after_event()


class RunSummary:
    """What one run's events have said so far. An event that matches no rule says nothing."""

    def __init__(self, profile: HeadlessProfile, events: Iterable[Event] = ()) -> None:
        self.profile = profile
        self.session: str | None = None
        #: The agent's latest message.
        self.text = ""
        self.release = ""
        self.has_ended = self.has_background_tasks = False
        self.error: str | None = None
        #: The HTTP status of the latest error, and the CLI's name for its kind.
        self.status = self.error_kind = ""
        #: Whether the turn went on to its end after errors that the CLI recovers from.
        self.has_recovered = False
        self._error_kinds: set[str] = set()
        self.has_called_a_tool = False
        self.resets_at: float | None = None
        #: The names of the first tools that the agent was not allowed to use.
        self.denied: list[str] = []
        self.used: Counter[str] = Counter()
        self.omits_usage = False
        for event in events:
            self.add(event)

    @property
    def is_over(self) -> bool:
        """Whether the turn has ended, with nothing in the background that could reopen it."""
        return self.has_ended and not self.has_background_tasks

    @property
    def is_too_old(self) -> bool:
        """Whether the CLI has named a release that its profile would misread."""
        found = re.match(RELEASE, self.release)
        return bool(found and _numbers(found[0]) < _numbers(self.profile.oldest_release))

    def add(self, event: Event) -> None:
        for rule in _rules_for(event, self.profile):
            self._apply(rule, event)

    def _apply(self, rule: EventRule, event: Event) -> None:
        # An id goes back on a command line, so one that could be an option is not taken.
        if (session := text_at(event, rule.session)) and _SESSION.fullmatch(session):
            self.session = session
        if rule.clears_text:
            self.text = ""
        if rule.text:
            self.text = text_at(event, rule.text)
        self.text += text_at(event, rule.more_text)
        if len(self.text) > 4 * TEXT_LIMIT:
            self.text = fit(self.text, 2 * TEXT_LIMIT)  # still too long to pass for a whole answer
        self.release = text_at(event, rule.release) or self.release
        self.has_ended = (self.has_ended or rule.ends) and not rule.reopens
        if rule.background:
            self.has_background_tasks = bool(text_at(event, rule.background))
        self.has_called_a_tool |= bool(text_at(event, rule.runs))
        self._note_error(rule, event)
        self.denied += (one_line(str(name)) for name in _values(event, rule.denied))
        del self.denied[_MOST_DENIALS:]
        self._note_usage(rule, event)

    def _note_usage(self, rule: EventRule, event: Event) -> None:
        self.omits_usage |= rule.omits_usage
        for field, amount in amounts_in(event, rule).items():
            if field in self.profile.running_totals:
                # The greatest is the latest, except that a CLI that crashes may print zeros.
                self.used[field] = max(self.used[field], amount)
            else:
                self.used[field] += amount

    def _note_error(self, rule: EventRule, event: Event) -> None:
        if rule.status:
            self.status = text_at(event, rule.status)
        if rule.error_kind:
            self.error_kind = text_at(event, rule.error_kind)
        if rule.error:
            self.error = fit(text_at(event, rule.error), 4096) or as_text(event)
            self._error_kinds.add(self.error_kind)
        if self._error_kinds == {rule.recovers_from}:
            self.error, self.has_recovered = None, True
        self.resets_at = _sum(event, rule.resets_at) or self.resets_at


class Narrator:
    """Retells one turn's output for a person. What is no event of these CLIs stays as it is."""

    def __init__(self, clis: Sequence[HeadlessProfile]) -> None:
        self._clis = clis
        #: The first of them to know one of the turn's events. Its other events are passed over.
        self._cli: HeadlessProfile | None = None
        self._unfinished_line = self._last_told = ""

    def tell(self, text: str, *, is_last: bool) -> str:
        """Take the next part of the output, and return what it adds to the story."""
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        if is_last and self._unfinished_line:
            lines.append(self._unfinished_line)
        return "".join(map(self._retold, lines)) + (self._on_new_line("") if is_last else "")

    def _retold(self, line: str) -> str:
        event = event_of(line.encode())
        if event is not None and self._cli is None:
            knowing = (c for c in self._clis if any(rule.when for rule in _rules_for(event, c)))
            self._cli = next(knowing, None)
        if event is None or self._cli is None:
            return self._on_new_line(f"{line}\n")
        told = ""
        for rule in _rules_for(event, self._cli):
            if piece := text_at(event, rule.more_text):
                told, self._last_told = told + piece, piece
            for mark, paths in (
                ("", rule.says or rule.text),
                ("$ ", rule.runs),
                ("  ", rule.output),
                ("error: ", rule.error),
            ):
                lines = text_at(event, paths).splitlines()
                words = "".join(f"{mark}{line}\n" for line in lines)
                # A CLI's last event repeats its last message.
                if words and not (rule.ends and words == self._last_told):
                    told += self._on_new_line(words)
        return told

    def _on_new_line(self, words: str) -> str:
        is_in_a_line, self._last_told = self._last_told[-1:] not in ("", "\n"), words
        return f"\n{words}" if is_in_a_line else words


def _numbers(release: str) -> list[int]:
    return [int(number) for number in release.split(".")]


def _rules_for(event: Event, cli: HeadlessProfile) -> Iterator[EventRule]:
    for rule in cli.events:
        if all(_has(event, path, wanted) for path, wanted in rule.when.items()):
            yield rule


def event_of(line: bytes | bytearray) -> Event | None:
    try:
        event = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return None
    return event if isinstance(event, dict) else None


def _values(event: object, path: str | None) -> Iterator[Any]:
    found = [event] if path else []
    for key in (path or "").split("."):
        if key == "*":
            lists = (list(value.values()) if isinstance(value, dict) else value for value in found)
            found = [item for value in lists if isinstance(value, list) for item in value]
        else:
            found = [value[key] for value in found if isinstance(value, dict) and key in value]
    return (value for value in found if value is not None)


def _has(event: object, path: str, wanted: str | int) -> bool:
    if isinstance(wanted, str):
        return any(re.fullmatch(wanted, str(value), re.DOTALL) for value in _values(event, path))
    return wanted in _values(event, path)


def text_at(event: object, paths: str | None) -> str:
    """Several paths give their texts one after another."""
    parts = (value for path in (paths or "").split(" + ") for value in _values(event, path))
    return " ".join(str(part) for part in parts if isinstance(part, str | int))


def _sum(event: object, paths: str | None) -> Any:
    """Return the number that paths add up to, or None if none of them is there."""
    words, total = f"+ {paths or ''}".split(), None
    for sign, path in zip(words[::2], words[1::2], strict=False):
        for value in _values(event, path):
            if type(value) in (int, float) and math.isfinite(value):
                total = (total or 0) + (value if sign == "+" else -value)
    return total and min(max(total, 0), 10**12)
