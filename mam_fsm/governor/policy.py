"""The limits that the gates enforce, and what follows from them."""

import math
from collections.abc import Mapping
from typing import Any, Self

import attrs

from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath, check_keys, read_document
from mam_fsm.numbers import check_count, check_number
from mam_fsm.text import MIB, duration, parse_duration

MINUTE, HOUR, DAY = 60, 3600, 86400
TEN_YEARS = 3650 * DAY
#: The limits that are times, each with the unit of its number.
_UNITS = {"circuit_window_min": "m", "circuit_cooldown": "s"}
#: The limits that are not counts, each with what it is and its highest value.
_NUMBERS = {
    "circuit_window_min": ("a number of minutes", TEN_YEARS // MINUTE),
    "circuit_fail_rate": ("a fraction", 1),
    "circuit_cooldown": ("a number of seconds", TEN_YEARS),
}


def _as_number(name: str, value: Any) -> Any:
    if name not in _UNITS or not isinstance(value, str):
        return value
    try:
        return parse_duration(value, _UNITS[name]) / parse_duration("1", _UNITS[name])
    except ValueError as error:
        raise BadInput(f"{name}: {error}") from None


@attrs.frozen(kw_only=True)
class Policy:
    """How much may spawn. No limit can be switched off, only raised.

    At most `max_live` spawned jobs are live, and `rate_per_min` and `rate_per_hour` spawn in any
    minute and hour. A task gets `loop_per_task` spawns in all, and its family `loop_per_family`.

    The circuit trips when the last `circuit_window_min` minutes hold `circuit_max_spawn` spawns,
    or hold at least `circuit_min_samples` of which the fraction `circuit_fail_rate` failed, or
    when `circuit_max_streak` spawns fail in a row. A trip holds until a reset, or for
    `circuit_cooldown` seconds. The queue holds `max_queued` candidates.
    """

    max_live: int = 1
    rate_per_min: int = 1
    rate_per_hour: int = 5
    loop_per_task: int = 3
    loop_per_family: int = 5
    circuit_window_min: float = 10
    circuit_max_spawn: int = 10
    circuit_min_samples: int = 2
    circuit_fail_rate: float = 0.5
    circuit_max_streak: int = 5
    circuit_cooldown: float | None = None
    max_queued: int = 1000

    def __attrs_post_init__(self) -> None:
        for name, value in self.to_dict().items():
            if name not in _NUMBERS:
                check_count(name, value, least=1)
            elif value is not None or name != "circuit_cooldown":
                kind, most = _NUMBERS[name]
                check_number(name, value, kind, above_zero=True, most=most)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read the `.toml` or JSON file at `path`, which sets any of the limits."""
        return cls.from_dict(read_document(path, MIB), where=str(path))

    @classmethod
    def from_dict(cls, limits: Mapping[str, Any], where: str = "policy") -> Self:
        """Read `limits` by name. A time may be text, such as "15m". Errors begin with `where`."""
        check_keys(limits, attrs.fields_dict(cls), where)
        try:
            return cls(**{name: _as_number(name, value) for name, value in limits.items()})
        except BadInput as error:
            raise BadInput(f"{where}: {error}") from None

    def to_dict(self) -> dict[str, Any]:
        """Return the limits by name, as plain data."""
        return attrs.asdict(self)

    @property
    def most_per_hour(self) -> int:
        """The most spawns that any hour can hold, unless someone resets the circuit."""
        return self._most(HOUR)

    @property
    def most_per_day(self) -> int:
        """The most spawns that any day can hold, unless someone resets the circuit."""
        return self._most(DAY)

    def warnings(self) -> list[str]:
        """Name each limit that can never fire, because another is always reached first."""
        window = circuit_window(self)
        # The circuit is asked only after the rate gate has found room for one more.
        seen = self._most_by_rate(window) - 1
        hidden = (
            f"the rates (rate_per_min={self.rate_per_min}, rate_per_hour={self.rate_per_hour}) "
            f"allow only {seen + 1} in {duration(window)}"
        )
        causes = {}
        if self.rate_per_min > self.rate_per_hour:
            causes["rate_per_min"] = f"rate_per_hour={self.rate_per_hour} comes first"
        if self.rate_per_hour > 60 * self.rate_per_min:
            causes["rate_per_hour"] = (
                f"rate_per_min={self.rate_per_min} allows only {60 * self.rate_per_min} in an hour"
            )
        if self.loop_per_task > self.loop_per_family:
            causes["loop_per_task"] = f"loop_per_family={self.loop_per_family} comes first"
        if self.circuit_max_spawn > seen:
            causes["circuit_max_spawn"] = hidden
        # Jobs that were live when the window began can add a sample each.
        if self.circuit_min_samples > seen + self.max_live:
            causes["circuit_min_samples"] = hidden
        return [
            f"{name}={getattr(self, name)} can never fire: {cause}"
            for name, cause in causes.items()
        ]

    def _most(self, span: float) -> int:
        # Spawns are bounded by the cheapest way to cover the span with limited windows.
        # A cool-down clears the circuit's samples, so a short one stands in for its window.
        window = min(circuit_window(self), self.circuit_cooldown or math.inf)
        return min(
            self._most_by_rate(minutes * MINUTE)
            + math.ceil((span - minutes * MINUTE) / max(window, 1e-9)) * self.circuit_max_spawn
            for minutes in range(int(span // MINUTE) + 1)
        )

    def _most_by_rate(self, span: float) -> int:
        hours, minutes = divmod(math.ceil(span / MINUTE), 60)
        per_hour = min(self.rate_per_hour, 60 * self.rate_per_min)
        return hours * per_hour + min(per_hour, minutes * self.rate_per_min)


def circuit_window(policy: Policy) -> float:
    """The circuit's window, in seconds."""
    return policy.circuit_window_min * MINUTE
