"""What the tests of the registry share."""

import pytest

from mam_fsm import Edge, Spec, State
from mam_fsm.registry import claiming, rows

#: Its `timeout` and `fail` have used up their limits from the start, and it has no `cancel`.
SPENT = Spec(
    "spent",
    "a",
    [State("a", deadline=10), State("ok", outcome="success"), State("bad", outcome="failure")],
    [
        Edge("a", "finish", "ok"),
        Edge("a", "again", "a", limit=1, otherwise="bad"),
        Edge("a", "timeout", "bad", limit=0, otherwise="bad"),
        Edge("a", "fail", "bad", limit=0, otherwise="bad"),
    ],
)


def said(kind, call):
    """The message of the error, of that kind, that the call raises."""
    with pytest.raises(kind) as raised:
        call()
    return str(raised.value)


def damage(reg, change):
    reg.core.write(lambda tx: tx.execute(f"UPDATE jobs SET {change} WHERE id = 'j'"))


def is_queued(reg):
    return reg.core.read(lambda tx: any(claiming.waiting(tx, claiming.at_its_start(None))))


def stored(reg, id):
    """The row as it is, unsettled."""
    return reg.core.read(lambda tx: rows.load(tx, id))
