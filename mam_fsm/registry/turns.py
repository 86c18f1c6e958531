"""Agents' turns as a registry keeps them, so that another owner can go on where one stopped.

A *seat* is one conversation in a job, and holds what its agent has saved. A turn is *open* from
its start until it has an end that no later owner could add to. An *address* names an agent that
works on after its job's owner has died, as a pane does.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import orjson

from mam_fsm.registry import changes, inputs, limits, log, reuse, rows, rules
from mam_fsm.registry.rows import Row
from mam_fsm.registry.schema import WAITING
from mam_fsm.registry.store import Tx

_THE_TURN = "job = ? AND seat = ? AND request = ?"
_IN_PANES = "open_turns JOIN jobs ON jobs.seq = open_turns.job WHERE address IS NOT NULL"


class TurnRef(NamedTuple):
    """Which turn is meant, and for whom it runs."""

    #: The token of the job's owner.
    owner: str
    seat: str
    #: What was asked, as a short key. A later turn with this seat and request picks this one up.
    request: str
    #: The key under which the turn's end is kept for a resumed handler, if it is kept.
    answer_key: str | None
    #: What all of the turn's entries in the log share.
    facts: Mapping[str, Any]


class Earlier(NamedTuple):
    """What a new turn learns from the turns before it."""

    saved: dict[str, Any]
    #: If this request has an open turn: why that was left, and the job's version at its start.
    left_by: str | None = None
    version: int = 0
    is_delivered: bool = False


def earlier(tx: Tx, row: Row, seat: str, request: str | None) -> Earlier:
    """Look for an open turn of this request, and else for what the seat has saved."""
    for saved, left_by, version, is_delivered in tx.query(
        "SELECT saved, left_by, version, is_delivered FROM open_turns "
        "WHERE job = ? AND seat IN (?, ?) AND request = ?",
        (row.seq, *_names_of(seat), request or ""),
    ):
        return Earlier(orjson.loads(saved), left_by, version, bool(is_delivered))
    saved = _saved_in_seat(tx, row, seat)
    saved.pop("report", None)  # each turn has a report file of its own
    return Earlier(saved)


def _saved_in_seat(tx: Tx, row: Row, seat: str) -> dict[str, Any]:
    sql = "SELECT saved FROM seats WHERE job = ? AND seat IN (?, ?) ORDER BY length(seat) DESC"
    found = tx.query(sql, (row.seq, *_names_of(seat)))
    return dict(orjson.loads(found[0][0])) if found else {}


def _names_of(seat: str) -> tuple[str, str]:
    """A seat's last word tells agents with one label apart. A stored `*` there fits any of them."""
    return seat, f"{seat.rpartition(' ')[0]} *"


def begin(
    tx: Tx,
    id: str,
    version: int | None,
    ref: TurnRef,
    prompt: str,
    facts: Mapping[str, Any],
    before: Earlier,
    counted: tuple[str, Collection[str]] | None,
) -> None:
    """Store a turn before its prompt is sent, if the job is still at this version.

    `counted` is the agent's label and the figures that it can report, if the limits count the turn.
    """
    limits.lock(tx)
    row = changes.settled(tx, id)
    rules.check_held(row, "ask", ref.owner, version)
    # This turn may change the work that another state's stored answers are about.
    row = rows.update(tx, row, reuse.resumable_here_alone(row))
    if counted:
        limits.admit(tx, row, *counted)
    log.add(tx, row, "turn", prompt, {**ref.facts, **facts})
    # The seat's turns from before another's step will never be asked for again.
    tx.execute(
        "DELETE FROM open_turns WHERE job = ? AND seat IN (?, ?) AND (request = ? OR version < ?)",
        (row.seq, *_names_of(ref.seat), ref.request, rows.reusable_since(row)),
    )
    # Unless the turn says otherwise at its end, it was left by its owner's death.
    tx.execute(
        "INSERT INTO open_turns (job, seat, request, role, address, version, is_delivered, saved, "
        "left_by) VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'takeover')",
        (
            *(row.seq, ref.seat, ref.request, facts["role"], facts["address"], row.version),
            *(int(before.is_delivered), inputs.encode_data(before.saved)),
        ),
    )


def add_delivery(tx: Tx, row: Row, ref: TurnRef, report_file: str) -> None:
    """Record that the agent has the prompt, and where it will report."""
    log.add(tx, row, "delivery", f"Report file: {report_file}", {"report": report_file})
    if row.owner == ref.owner:
        sql = f"UPDATE open_turns SET is_delivered = 1 WHERE {_THE_TURN}"
        tx.execute(sql, (row.seq, ref.seat, ref.request))


def save(tx: Tx, row: Row, ref: TurnRef, new: Mapping[str, Any], whole: Mapping[str, Any]) -> None:
    """Keep facts for whoever picks this turn up, and for the seat's later turns."""
    rules.check_held(row, "save", ref.owner, None)
    log.add(tx, row, "saved", facts={**ref.facts, "saved": dict(new)})
    saved = inputs.encode_data(whole)
    sql = f"UPDATE open_turns SET saved = ? WHERE {_THE_TURN}"
    tx.execute(sql, (saved, row.seq, ref.seat, ref.request))
    tx.execute(
        "INSERT INTO seats (job, seat, saved) VALUES (?, ?, ?) "
        "ON CONFLICT (job, seat) DO UPDATE SET saved = excluded.saved",
        (row.seq, ref.seat, saved),
    )


def add_report(
    tx: Tx,
    row: Row,
    version: int | None,
    ref: TurnRef,
    text: str,
    facts: Mapping[str, Any],
    *,
    is_wanted: bool,
) -> None:
    """End a turn with its report. One that is not wanted, or comes too late, is only a note."""
    is_ours = row.owner == ref.owner
    if is_wanted and is_ours and version in (None, row.version):
        log.add(tx, row, "report", text, {**ref.facts, **facts}, ref.answer_key)
    else:
        when = "as the job ended" if row.outcome else "after the job had moved on"
        said = f"{ref.facts['name']}: {facts['verdict']}\n{text}".rstrip()
        log.add(tx, row, "note", f"Reported {when}:\n{said}")
        log.add(tx, row, "fault", "its report came late", {**ref.facts, "reason": "stopped"})
    if is_ours:
        _close(tx, row, ref)


def add_fault(
    tx: Tx,
    row: Row,
    version: int | None,
    ref: TurnRef,
    detail: str,
    facts: Mapping[str, Any],
    *,
    is_wanted: bool,
) -> None:
    """End a turn with a fault. With the fact `left_by`, it stays open, to be picked up again."""
    if not (row.outcome or row.owner == ref.owner):
        return
    is_final = is_wanted and not facts["left_by"] and version in (None, row.version)
    log.add(tx, row, "fault", detail, {**ref.facts, **facts}, ref.answer_key if is_final else None)
    if facts["left_by"]:
        sql = f"UPDATE open_turns SET left_by = ? WHERE {_THE_TURN}"
        tx.execute(sql, (facts["left_by"], row.seq, ref.seat, ref.request))
    else:
        _close(tx, row, ref)


def _close(tx: Tx, row: Row, ref: TurnRef) -> None:
    tx.execute(f"DELETE FROM open_turns WHERE {_THE_TURN}", (row.seq, ref.seat, ref.request))


def open_addresses(tx: Tx, row: Row) -> dict[str, str]:
    """Return each address at which the job has an open turn, with that turn's role."""
    sql = f"SELECT address, role FROM {_IN_PANES} AND job = ? ORDER BY address"
    return dict(tx.query(sql, (row.seq,)))


def jobs_at(tx: Tx, address: str) -> list[str]:
    """Return the ids of the live jobs that have an open turn at this address."""
    sql = f"SELECT id FROM {_IN_PANES} AND address = ? AND outcome IS NULL"
    return [id for (id,) in tx.query(sql, (address,))]


def waiting_with_open_turn(tx: Tx) -> list[Row]:
    """Return the jobs that wait for an owner in the middle of a pane's turn, oldest first."""
    in_panes = "SELECT job FROM open_turns WHERE address IS NOT NULL"
    return rows.select(tx, f"seq IN ({in_panes}) AND {WAITING} ORDER BY seq")


def unowned(tx: Tx) -> list[tuple[str, dict[str, Any]]]:
    """Return the job's id, and what was saved, for each pane's turn that no owner is collecting."""
    found = tx.query(f"SELECT id, saved FROM {_IN_PANES} AND owner IS NULL ORDER BY seq, seat")
    return [(id, orjson.loads(saved)) for id, saved in found]
