"""What callers hand to a registry, checked and encoded before any lock is taken."""

import math
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from typing import Any

import orjson

from mam_fsm.errors import BadInput
from mam_fsm.text import MIB, describe, fit, one_line

DATA_LIMIT = MIB
DETAIL_LIMIT = MIB // 2
REASON_LIMIT = 200
#: JSON is written to a depth of 254, and a list of jobs wraps their data a few times more.
DEPTH_LIMIT = 200

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,127}")
# Left to itself, orjson stores these as something that does not read back as they were.
_ONLY_JSON = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME


def new_id() -> str:
    return os.urandom(6).hex()


def check_id(id: object) -> str:
    if not isinstance(id, str) or not _ID.fullmatch(id):
        raise BadInput(
            f"bad job id {one_line(repr(id), 60)}: use 1 to 128 letters, digits and . _ + -, "
            "starting with a letter or a digit"
        )
    return id


def check_ids(ids: Iterable[str]) -> list[str]:
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise BadInput(f"give a list of job ids, not {ids!r:.80}")
    return [check_id(id) for id in ids]


def check_clock(clock: Callable[[], float]) -> Callable[[], float]:
    """Return a clock that raises, sooner than give a time that no job can have."""
    if not callable(clock):
        raise BadInput(f"clock must be a function that gives epoch seconds, not {clock!r}")

    def checked() -> float:
        now = float(clock())
        if not -6e10 < now < 2.5e11:  # a `datetime` holds this, with any deadline added
            raise BadInput(f"clock must give epoch seconds, and gave {now!r}")
        return now

    return checked


def encode_data(data: object) -> str:
    """Return a job's data as JSON, or refuse what would not read back the same."""
    if not isinstance(data, Mapping):
        raise BadInput(f"data must be a JSON object (a dict), not {type(data).__name__}")
    for value in check_size(data, "data"):
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInput("data is not JSON: it holds NaN or an infinity")
    return _as_json(dict(data))


def merge_data(stored: dict[str, Any], new: dict[str, Any]) -> str:
    return _as_json(stored | new)


def _as_json(data: dict[Any, Any]) -> str:
    try:
        raw = orjson.dumps(data, option=_ONLY_JSON)
    except TypeError as error:
        raise BadInput(f"data is not JSON: {error}") from error
    if len(raw) > DATA_LIMIT:
        raise BadInput(f"data is too large: {len(raw):,} bytes of JSON, and the limit is 1 MiB")
    return raw.decode()


def check_size(data: object, name: str, depth_limit: int = DEPTH_LIMIT) -> list[object]:
    """Refuse what is sure to be too large or too deep as JSON. Return every value inside it.

    orjson crashes when memory runs out, and shared references can multiply a small value without
    end. So the size is counted first, by a walk that stops at the limit.
    """
    values, level, room = [], [data], DATA_LIMIT
    for _ in range(depth_limit + 1):
        values += level
        below: list[object] = []
        for value in level:
            contents = _contents(value)
            room -= len(contents)  # each character or item is a byte at least
            if room < 0:
                raise BadInput(f"{name} is too large: the limit is 1 MiB of JSON")
            if isinstance(contents, Mapping):
                below += [*contents, *contents.values()]
            elif not isinstance(contents, str):
                below += contents
        if not below:
            return values
        level = below
    raise BadInput(
        f"{name} is nested too deeply or holds itself: the limit is {depth_limit} levels"
    )


def _contents(value: object) -> Collection[object]:
    """Return the characters or items that orjson would write for a value."""
    if isinstance(value, (str, list, tuple, Mapping)):
        return value
    if isinstance(value, Enum):
        return [value.value]
    return [getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ())]


def as_text(value: object, limit: int) -> str | None:
    """Return a reason or a detail that any store accepts, whatever was given."""
    if value is None:
        return None
    try:
        if isinstance(value, BaseException):
            return fit(describe(value), limit)
        return fit(str(value) if isinstance(value, str) else _shown(value), limit)
    except Exception:
        return f"(an unreadable {type(value).__name__})"


def _shown(value: object) -> str:
    try:
        check_size(value, "the text")
    except BadInput:
        return reprlib.repr(value)
    return str(value)
