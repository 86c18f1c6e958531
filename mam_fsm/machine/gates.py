"""Tables of gates, and the budgets that they guard. Pure: the caller brings the time and counts.

In such a table each live state is a question, whose answer is the event `pass` or `stop`.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

import attrs

from mam_fsm.machine.spec import Spec


@attrs.frozen
class Stop:
    """Why a gate said no and, if waiting can help, when to ask again."""

    detail: str
    retry_at: datetime | None = None

    def retry_in(self, now: float) -> float | None:
        """The seconds from `now` to `retry_at`."""
        return None if self.retry_at is None else max(self.retry_at.timestamp() - now, 0)


def walk(gates: Spec, ask: Callable[[str], Stop | None]) -> tuple[tuple[str, ...], Stop | None]:
    """Ask each gate by name. Return the states passed through, the end included, and any stop."""
    at, stop = gates.start(), None
    path = [at.state]
    while at.outcome is None:
        stop = ask(at.state)
        at = gates.step(at, "stop" if stop else "pass")
        path.append(at.state)
    return tuple(path), stop


@attrs.frozen
class Use:
    """How much of something is in use and, if it is full, when it next has room."""

    amount: float = 0
    frees_at: float | None = None


def sliding_window(
    now: float,
    span: float,
    limit: float,
    *,
    total: float,
    total_at: Callable[[float], float],
    time_past: Callable[[float], float],
) -> Use:
    """Measure the last `span` seconds of a running total, in two look-ups however long it is.

    An entry made at t counts while now < t + span. `total_at(t)` is the sum of the entries made
    up to and including t, and `time_past(x)` the time of the entry that took the sum above x.
    """
    amount = total - total_at(now - span)
    return Use(amount, time_past(total - limit) + span if amount >= limit else None)


@attrs.frozen
class Budget:
    """One limit of a policy, and how much of it is used."""

    #: The policy's field.
    name: str
    used: float
    limit: float
    #: The use, in words.
    what: str
    #: Whether the limit stops a candidate now.
    spent: bool = attrs.field()
    #: When a spent budget next has room, if that is known.
    frees_at: datetime | None = None

    @spent.default
    def _is_full(self) -> bool:
        return self.used >= self.limit


def stop_if_spent(budgets: Iterable[Budget], advice: str = "") -> Stop | None:
    """Name each spent budget with its limit. The retry comes when all of them have room."""
    spent = [budget for budget in budgets if budget.spent]
    if not spent:
        return None
    detail = " and ".join(f"{budget.what} ({budget.name}={budget.limit})" for budget in spent)
    retry_at = max((budget.frees_at for budget in spent if budget.frees_at), default=None)
    return Stop(detail + advice, retry_at)


def not_before(seconds: float | None) -> datetime | None:
    """Convert epoch seconds, rounding up so that a retry at that time is not early."""
    if seconds is None:
        return None
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment if moment.timestamp() >= seconds else moment + timedelta(microseconds=1)
