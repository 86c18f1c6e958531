"""Agents' turns as a registry keeps them: entries in the job's log, and the panes that are in use.

A *seat* is an agent's place in a job, such as "reviewer 2". An *address* names an agent that works
on after its job's owner has died, as a pane does. Such a turn is *open* until it is collected.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from mam_fsm.registry import changes, limits, log, rows, rules
from mam_fsm.registry.rows import Row
from mam_fsm.registry.schema import WAITING
from mam_fsm.registry.store import Tx


class TurnRef(NamedTuple):
    """Which turn is meant, and for whom it runs."""

    job_id: str
    #: The token of the job's owner.
    owner: str
    #: The job's version in the visit that wants the turn. None is any, while the owner has the job.
    version: int | None
    seat: str
    turn: str

    @property
    def facts(self) -> dict[str, Any]:
        """What all of the turn's entries in the log share."""
        return {"seat": self.seat, "turn": self.turn}


def begin(
    tx: Tx, ref: TurnRef, facts: Mapping[str, Any], counted: tuple[str, Collection[str]] | None
) -> None:
    """Store a turn before its prompt is sent.

    `counted` is the agent's label and the figures that it can report, if the limits count the turn.
    """
    limits.lock(tx)
    row = changes.settled(tx, ref.job_id)
    rules.check_held(row, "ask", ref.owner, ref.version)
    if counted:
        limits.admit(tx, row, *counted)
    log.add(tx, row, "turn", facts=facts)
    if address := facts["address"]:
        _close(tx, row, ref.seat)
        sql = "INSERT INTO open_turns (job, seat, address) VALUES (?, ?, ?)"
        tx.execute(sql, (row.seq, ref.seat, address))


def save(tx: Tx, row: Row, ref: TurnRef, saved: Mapping[str, Any]) -> None:
    """Keep facts for the seat's later turns."""
    rules.check_held(row, "save", ref.owner, None)
    log.add(tx, row, "saved", facts={"seat": ref.seat, "saved": dict(saved)})


def add_report(
    tx: Tx, row: Row, ref: TurnRef, verdict: str, text: str, *, is_wanted: bool, as_note: str
) -> None:
    """End a turn with its report. A report that nobody wants any more is kept only `as_note`."""
    is_ours = row.owner == ref.owner
    if is_wanted and is_ours and ref.version in (None, row.version):
        log.add(tx, row, "report", text, ref.facts | {"verdict": verdict})
    else:
        when = "as the job ended" if row.outcome else "after the job had moved on"
        log.add(tx, row, "note", f"Reported {when}:\n{as_note}")
        log.add(tx, row, "fault", "its report came late", ref.facts | {"reason": "stopped"})
    if is_ours:
        _close(tx, row, ref.seat)


def add_fault(
    tx: Tx, row: Row, ref: TurnRef, reason: str, detail: str, left_by: str | None
) -> None:
    """End a turn with a fault. With `left_by`, the turn stays open, to be picked up again."""
    if row.outcome or row.owner == ref.owner:
        log.add(tx, row, "fault", detail, ref.facts | {"reason": reason, "left_by": left_by})
        if left_by is None:
            _close(tx, row, ref.seat)


def _close(tx: Tx, row: Row, seat: str) -> None:
    tx.execute("DELETE FROM open_turns WHERE job = ? AND seat = ?", (row.seq, seat))


def open_addresses(tx: Tx, row: Row) -> dict[str, str]:
    """Return the address of each of a job's open turns, by seat."""
    return dict(tx.query("SELECT seat, address FROM open_turns WHERE job = ?", (row.seq,)))


def jobs_at(tx: Tx, address: str) -> list[str]:
    """Return the ids of the live jobs that have an open turn at this address."""
    sql = f"SELECT id FROM {_WITH_JOBS} WHERE address = ? AND outcome IS NULL"
    return [id for (id,) in tx.query(sql, (address,))]


def waiting_with_open_turn(tx: Tx) -> list[Row]:
    """Return the jobs that wait for an owner in the middle of a turn, oldest first."""
    return rows.select(tx, f"seq IN (SELECT job FROM open_turns) AND {WAITING} ORDER BY seq")


def unowned_seats(tx: Tx) -> list[tuple[str, str]]:
    """Return the job's id and the seat of each open turn that no owner is collecting."""
    return tx.query(f"SELECT id, seat FROM {_WITH_JOBS} WHERE owner IS NULL ORDER BY seq, seat")


_WITH_JOBS = "open_turns JOIN jobs ON jobs.seq = open_turns.job"
