"""What `report` says of the agents that a provider has stopped."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from mam_fsm.cli import layout
from mam_fsm.cli.summary import day_and_time
from mam_fsm.registry.held import HeldTurn
from mam_fsm.registry.rows import moment
from mam_fsm.specs import HOLDS
from mam_fsm.text import one_line

_QUOTED = 400


def records(held: Sequence[HeldTurn]) -> list[dict[str, Any]]:
    return [
        {
            "agent": turn.agent,
            "reason": turn.reason,
            "detail": turn.detail,
            "resets_at": moment(turn.resets_at) if turn.resets_at else None,
        }
        for turn in held
    ]


def texts(held: Sequence[HeldTurn], width: int | None) -> Iterator[Text]:
    for turn in held:
        until = f" until {day_and_time(turn.resets_at)}" if turn.resets_at else ""
        what = layout.cell(f"{turn.agent} {HOLDS[turn.reason]}{until}")
        yield Text(" ").join([layout.mark(None), what])
        yield from layout.quoted(one_line(turn.detail, _QUOTED), "  │ ", width)
