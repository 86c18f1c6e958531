"""Reading from the log which agents a limit, an outage or a rejected login has stopped."""

from contextlib import suppress
from typing import NamedTuple

import orjson

from mam_fsm.registry.rows import DamagedJob, Row, damaged, select
from mam_fsm.registry.store import Tx
from mam_fsm.specs import HOLDS


class HeldTurn(NamedTuple):
    """A turn that ended in one of the faults of `HOLDS`."""

    #: The agent's label.
    agent: str
    role: str
    reason: str
    detail: str
    resets_at: float | None
    #: The fault's place among all jobs' entries.
    seq: int


def turns(tx: Tx, row: Row) -> list[HeldTurn]:
    """Return each such turn of a job, oldest first."""
    sql = (
        "SELECT seq, kind, at, CASE kind WHEN 'fault' THEN text END, facts FROM entries "
        "WHERE job = ? AND kind IN ('turn', 'fault') ORDER BY seq"
    )
    begun, found = {}, []
    try:
        for seq, kind, at, text, stored in tx.query(sql, (row.seq,)):
            facts = orjson.loads(stored)
            if kind == "turn":
                begun[facts["turn"]] = (facts["agent"], facts["role"])
            elif facts["reason"] in HOLDS and facts["turn"] in begun:
                agent, role = begun[facts["turn"]]
                resets_at = at + facts["retry_in"] if facts.get("retry_in") else None
                found.append(HeldTurn(agent, role, facts["reason"], text, resets_at, seq))
    except (TypeError, ValueError, KeyError) as error:
        raise damaged(row.id, f"a turn in its log cannot be read ({error})") from error
    return found


def cause(tx: Tx, row: Row) -> HeldTurn | None:
    """Return the turn that gave a job its present reason, if that is one of `HOLDS`."""
    found = turns(tx, row) if row.reason in HOLDS else []
    return next((turn for turn in reversed(found) if turn.reason == row.reason), None)


def stopped_agents(tx: Tx, since: float) -> list[HeldTurn]:
    """Return the last turn of each agent that, for all that the log tells, is still stopped.

    It reads the live jobs, and those that ended in the last so many seconds.
    """
    where = (
        "(outcome IS NULL OR entered_at > ?) "
        "AND seq IN (SELECT job FROM entries WHERE kind = 'fault')"
    )
    found: list[HeldTurn] = []
    for row in select(tx, where, tx.now - since):
        with suppress(DamagedJob):  # `show` names the damage
            found += (turn for turn in turns(tx, row) if _lasts(turn, row, tx.now))
    latest = {turn.agent: turn for turn in sorted(found, key=lambda turn: turn.seq)}
    return [turn for turn in latest.values() if not _was_asked_since(tx, turn)]


def _lasts(turn: HeldTurn, row: Row, now: float) -> bool:
    """A login is never mended by time. A fault that names no reset lasts as long as its pause."""
    is_paused = row.outcome is None and row.reason == turn.reason
    return turn.reason == "needs_login" or (turn.resets_at > now if turn.resets_at else is_paused)


def _was_asked_since(tx: Tx, turn: HeldTurn) -> bool:
    """Say whether any job has given the agent a later turn."""
    sql = "SELECT facts FROM entries WHERE seq > ? AND kind = 'turn'"
    # The facts are searched as text, so that another job's damaged entry cannot raise.
    label = f'"agent":{orjson.dumps(turn.agent).decode()}'
    return any(label in (facts or "") for (facts,) in tx.query(sql, (turn.seq,)))
