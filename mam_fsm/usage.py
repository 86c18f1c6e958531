"""What agents' turns use: tokens and money."""

import attrs

from mam_fsm.numbers import check_count, check_number

# Far beyond any real bill. A bound keeps infinity out of the sums.
MOST_USD = 10**12


@attrs.frozen
class Usage:
    """`input_tokens` excludes cached tokens, and `output_tokens` includes reasoning.

    `usd` is None if the cost is unknown. A sum has the part of the cost that is known.
    `is_lower_bound` says that a total lacks the tokens or the cost of some turns.
    """

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None
    is_lower_bound: bool = attrs.field(default=False, eq=False)

    def __attrs_post_init__(self) -> None:
        for name in ("input_tokens", "cached_tokens", "output_tokens"):
            check_count(name, getattr(self, name))
        if self.usd is not None:
            check_number("usd", self.usd, most=MOST_USD)

    def __add__(self, other: "Usage") -> "Usage":
        costs = [usd for usd in (self.usd, other.usd) if usd is not None]
        has_unpriced_part = any(part.usd is None and part != Usage() for part in (self, other))
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            sum(costs) if costs else None,
            self.is_lower_bound or other.is_lower_bound or (len(costs) == 1 and has_unpriced_part),
        )
