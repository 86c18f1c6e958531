"""The one place where numbers that users give are checked. NaN, text and booleans are refused."""

import math
from functools import partial

from mam_fsm.errors import BadInput

#: The largest whole number that both databases store.
LARGEST = 2**63 - 1
#: Ten years of 365.25 days. Any clock's time plus this is still a `datetime`.
MAX_DEADLINE = 315_576_000


def check_number(
    name: str,
    value: object,
    kind: str = "a number",
    *,
    above_zero: bool = False,
    most: float = math.inf,
    error: type[BadInput] = BadInput,
) -> float:
    """Return a number from 0, or from above 0, up to `most`. `kind` describes it in the error."""
    if (
        isinstance(value, int | float)
        and not isinstance(value, bool)
        and (value > 0 if above_zero else value >= 0)
        and value <= most
    ):
        return value
    least = " above 0" if above_zero else ", 0 or more"
    limit = "" if most == math.inf else f" and at most {most:,}"
    raise error(f"{name} must be {kind}{least}{limit}, not {value!r:.80}")


check_seconds = partial(check_number, kind="a number of seconds")


def check_count(
    name: str,
    value: object,
    *,
    least: int = 0,
    most: int = LARGEST,
    error: type[BadInput] = BadInput,
) -> int:
    """Return a whole number from `least` to `most`."""
    if isinstance(value, int) and not isinstance(value, bool) and least <= value <= most:
        return value
    bounds = f", {least} or more" if most == LARGEST else f" from {least:,} to {most:,}"
    raise error(f"{name} must be a whole number{bounds}, not {value!r:.80}")
