"""Events from outside that come too early, or twice: those that a state defers, and send's keys."""

from typing import Any

from mam_fsm.errors import InvalidTransition
from mam_fsm.machine import Spec
from mam_fsm.registry import inputs, log, rows, rules
from mam_fsm.registry.rows import Row, read_map
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx
from mam_fsm.text import quoted

#: A job remembers this many of its newest keys.
MAX_KEYS = 10_000


def keep(tx: Tx, row: Row, message: Message) -> Row:
    """Keep an event that the job's state defers, in place of any older one of its name."""
    event = quoted(message.event)
    rules.check_held(row, event, message.owner, message.version)
    if message.from_its_agent:
        raise InvalidTransition(f"job {row.id}: cannot {event} from inside its own agent's turn")
    kept = read_map(row, row.deferred)
    if kept.pop(message.event, None) is None:
        log.add(tx, row, "note", f"Kept {event}, which came while the job was {row.state}")
    kept[message.event] = [message.reason, message.detail, message.data, message.within]
    return _store(tx, row, kept)


def on_entering(tx: Tx, row: Row, spec: Spec) -> tuple[Row, Message | None]:
    """Drop the kept events that the job's new state does not defer, and return the one to take."""
    kept, state = read_map(row, row.deferred), spec.state(row.state)
    taken = next((event for event in reversed(kept) if event in spec.events(row.state)), None)
    for event in kept:
        if event != taken and event not in state.defer:
            note_dropped(tx, row, event, f"the job went on to {row.state}")
    row = _store(tx, row, {event: kept[event] for event in kept if event in state.defer})
    if taken is None:
        return row, None
    reason, detail, data, within = kept[taken]
    return row, Message(taken, reason, detail, data, within=within)


def note_dropped(tx: Tx, row: Row, event: str, why: str) -> None:
    log.add(tx, row, "note", f"Dropped the kept event {quoted(event)}: {why}")


def _store(tx: Tx, row: Row, kept: dict[str, Any]) -> Row:
    """The events are in the order that they came, and share the size limit of a job's data."""
    return rows.update(tx, row, row._replace(deferred=inputs.encode_data(kept) if kept else None))


def has_key(tx: Tx, row: Row, key: str) -> bool:
    return bool(tx.query("SELECT 1 FROM send_keys WHERE job = ? AND key = ?", (row.seq, key)))


def add_key(tx: Tx, row: Row, key: str) -> None:
    sql = "SELECT number FROM send_keys WHERE job = ? ORDER BY number DESC LIMIT 1"
    [(last,)] = tx.query(sql, (row.seq,)) or [(0,)]
    tx.execute(
        "INSERT INTO send_keys (job, key, number) VALUES (?, ?, ?)", (row.seq, key, last + 1)
    )
    tx.execute(
        "DELETE FROM send_keys WHERE job = ? AND number <= ?", (row.seq, last + 1 - MAX_KEYS)
    )
