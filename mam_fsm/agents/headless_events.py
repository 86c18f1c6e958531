"""Reading a headless CLI's events, one JSON object a line, by the rules in its profile."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from mam_fsm.agents.headless_profile import EventRule, HeadlessProfile
from mam_fsm.agents.verdicts import TEXT_LIMIT
from mam_fsm.text import MIB, fit, one_line

USAGE_FIELDS = ("input_tokens", "cached_tokens", "output_tokens", "usd")
#: A longer line is passed over, so that no output can fill the memory.
LINE_LIMIT = 4 * MIB
_MOST_DENIALS = 20
_SESSION = re.compile(r"\w[\w.:-]{0,200}")


class Events:
    """What one run has said so far. Lines that are no events, and unknown events, say nothing."""

    def __init__(self, profile: HeadlessProfile, on_event: Callable[["Events"], object]) -> None:
        self._rules, self._on_event = profile.events, on_event
        self._editing_tools = profile.editing_tools
        self._line = bytearray()
        self._is_too_long = False
        self.session: str | None = None
        self.text = ""
        self.has_ended = False
        self.error: str | None = None
        self.resets_at: float | None = None
        self.denied: list[str] = []
        self.denied_edit: str | None = None
        self.used: Counter[str] = Counter()

    def feed(self, chunk: bytes) -> None:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            self._add(end)
            self.end_line()
        self._add(rest)

    def _add(self, piece: bytes) -> None:
        self._is_too_long |= len(self._line) + len(piece) > LINE_LIMIT
        if self._is_too_long:
            self._line.clear()
        else:
            self._line += piece

    def end_line(self) -> None:
        line, self._line, was_too_long = self._line, bytearray(), self._is_too_long
        self._is_too_long = False
        if was_too_long:
            self.text = (
                ""  # it may have been the last message, and an earlier one must not stand in
            )
        try:
            event = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError:
            return
        if isinstance(event, dict):
            for rule in self._rules:
                if all(_has(event, path, wanted) for path, wanted in rule.when.items()):
                    self._apply(rule, event)
            self._on_event(self)

    def _apply(self, rule: EventRule, event: dict[str, Any]) -> None:
        # An id goes back on a command line, so one that could be an option is not taken.
        if (session := _text(event, rule.session)) and _SESSION.fullmatch(session):
            self.session = session
        if rule.clears_text:
            self.text = ""
        if rule.text:
            self.text = fit(_text(event, rule.text), TEXT_LIMIT)
        self.text += _text(event, rule.more_text)
        if len(self.text) > 2 * TEXT_LIMIT:
            self.text = fit(self.text, TEXT_LIMIT)
        self.has_ended |= rule.ends
        if rule.error:
            self.error = fit(_text(event, rule.error) or orjson.dumps(event).decode(), 4096)
        self.resets_at = _sum(event, rule.resets_at) or self.resets_at
        for name in _values(event, rule.denied):
            if self._editing_tools and re.fullmatch(self._editing_tools, one_line(str(name))):
                self.denied_edit = one_line(str(name))
            if len(self.denied) < _MOST_DENIALS:
                self.denied.append(one_line(str(name)))
        for field in USAGE_FIELDS:
            if (amount := _sum(event, getattr(rule, field))) is not None:
                self.used[field] += amount


def _values(event: object, path: str | None) -> Iterator[Any]:
    found = [event] if path else []
    for key in (path or "").split("."):
        if key == "*":
            found = [item for value in found if isinstance(value, list) for item in value]
        else:
            found = [value[key] for value in found if isinstance(value, dict) and key in value]
    return (value for value in found if value is not None)


def _has(event: object, path: str, wanted: str | int) -> bool:
    if isinstance(wanted, str):
        return any(re.fullmatch(wanted, str(value), re.DOTALL) for value in _values(event, path))
    return wanted in _values(event, path)


def _text(event: object, paths: str | None) -> str:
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
