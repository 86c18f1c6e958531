"""What callers hand to a registry, checked and encoded before any lock is taken."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import orjson

from mam_fsm.errors import BadInput
from mam_fsm.text import MIB, describe, fit, one_line

DATA_LIMIT = MIB
DETAIL_LIMIT = MIB // 2
REASON_LIMIT = 200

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


def check_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise BadInput(f"{name} must be a number of seconds, 0 or more, not {value!r}")
    return value


def check_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**63:
        raise BadInput(f"{name} must be a whole number, 0 or more, not {value!r}")
    return value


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
    try:
        raw = orjson.dumps(dict(data), option=_ONLY_JSON)
    except TypeError as error:
        raise BadInput(f"data is not JSON: {error}") from error
    if len(raw) > DATA_LIMIT:
        raise BadInput(f"data is too large: {len(raw):,} bytes of JSON, and the limit is 1 MiB")
    if b"null" in raw and not _finite(data):
        raise BadInput("data is not JSON: it holds NaN or an infinity")
    return raw.decode()


def _finite(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_finite, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def as_text(value: object, limit: int) -> str | None:
    """Return a reason or a detail that any store accepts, whatever was given."""
    if value is None:
        return None
    try:
        return fit(describe(value) if isinstance(value, BaseException) else str(value), limit)
    except Exception:
        return f"(an unreadable {type(value).__name__})"
