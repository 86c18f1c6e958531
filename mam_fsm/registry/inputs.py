"""What callers hand to a registry, checked and encoded before any lock is taken."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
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
    text = _as_json(dict(data))
    for depth, value in _values(data):
        if depth > DEPTH_LIMIT:
            raise BadInput(f"data is nested too deeply: the limit is {DEPTH_LIMIT} levels")
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInput("data is not JSON: it holds NaN or an infinity")
    return text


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


def _values(data: object) -> Iterator[tuple[int, object]]:
    """Yield everything inside a JSON value, each with the number of containers around it."""
    depth, level = 0, [data]
    while level:
        yield from ((depth, value) for value in level)
        containers = (v.values() if isinstance(v, Mapping) else v for v in level)
        level = [item for c in containers if isinstance(c, list | tuple | ValuesView) for item in c]
        depth += 1


def as_text(value: object, limit: int) -> str | None:
    """Return a reason or a detail that any store accepts, whatever was given."""
    if value is None:
        return None
    try:
        return fit(describe(value) if isinstance(value, BaseException) else str(value), limit)
    except Exception:
        return f"(an unreadable {type(value).__name__})"
