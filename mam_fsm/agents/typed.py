"""Typed answers: the JSON Schema that an agent is given, and the reading of the JSON it returns."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson

from mam_fsm.agents import verdicts
from mam_fsm.agents.turn import Report, Turn
from mam_fsm.errors import BadInput
from mam_fsm.text import abridged, describe, one_line

_FENCE = re.compile(r"^ *```.*", re.MULTILINE)
_OPENING_DONE = re.compile(r"\Adone\s*\n", re.IGNORECASE)


class AnswerType:
    """The type that a handler has given as `returns`. Raises `BadInput` if it cannot be used."""

    def __init__(self, returns: Any) -> None:
        try:
            import pydantic
        except ImportError as error:
            raise BadInput("returns= needs pydantic: pip install 'mam-fsm[typed]'") from error
        try:
            self._adapter = pydantic.TypeAdapter[Any](returns)
            self.schema: Mapping[str, Any] = self._adapter.json_schema()
            schema = orjson.dumps(self.schema).decode()
        except Exception as error:
            problem = f"returns={returns!r:.80} is not a type that pydantic can read from JSON"
            raise BadInput(f"{problem}: {one_line(describe(error), 400)}") from error
        #: What is added to the prompt.
        self.request = f"\n\nYour answer must be JSON that fits this JSON Schema:\n{schema}"

    def parse(self, json_text: str) -> Any:
        """Return the value, or raise `ValueError` in words that an agent can act on."""
        import pydantic

        try:
            return self._adapter.validate_json(json_text)
        except pydantic.ValidationError as error:
            problems = [
                one_line(f"{'.'.join(map(str, problem['loc'])) or 'the answer'}: {problem['msg']}")
                for problem in error.errors()
            ]
            raise ValueError(abridged(problems, "; ")) from None


def read(text: str, turn: Turn, source: str, *, is_file: bool = False, prompt: str = "") -> Report:
    """As `verdicts.read`. If the turn has a schema, the text of a `done` is JSON that fits it."""
    if turn.parse is None:
        return verdicts.read(text, turn.role, source, is_file=is_file, prompt=prompt)
    answer = verdicts.whole(text.replace(prompt.strip(), ""), source).removeprefix("\ufeff").strip()
    parts = _FENCE.split(answer)
    json_text = parts[1].strip() if len(parts) == 3 else _OPENING_DONE.sub("", answer)
    try:
        turn.parse(json_text)
    except ValueError as error:
        if failure := _failure(answer, source, is_file):
            return failure
        raise verdicts.Unclear(f"{source} does not fit the JSON Schema: {error}", answer) from None
    # JSON that fits is data, whatever words it holds. The words around it can still take it back.
    # So can a verdict among its keys, which pydantic would drop if the type has no such field.
    value, words = json.loads(json_text), [answer.replace(json_text, "")]
    if isinstance(value, dict) and '"verdict":' not in orjson.dumps(turn.schema).decode():
        words.append(str(value.get("verdict", "")))
    if any(_failure(text, source, is_file) for text in words):
        return Report("failed", answer)
    if any(_says_revise(text) for text in words):
        raise verdicts.Unclear(f'{source} says "revise" outside what the JSON Schema holds', answer)
    return Report("done", json_text)


def _says_revise(words: str) -> bool:
    with suppress(verdicts.Unclear):
        return verdicts.read(words, "reviewer", "").verdict == "revise"
    return False


def _failure(words: str, source: str, is_file: bool) -> Report | None:
    """Return the report of words that say `failed`, and raise `Unclear` if they may mean it."""
    try:
        report = verdicts.read(words, "worker", source, is_file=is_file)
    except verdicts.Unclear as doubt:
        if doubt.says_no or doubt.hedges:
            raise
        return None
    return report if report.verdict == "failed" else None
