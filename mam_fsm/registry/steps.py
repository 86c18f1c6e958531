"""The one way in which a step is stored. Each function needs the job's row to be locked."""

import math

from mam_fsm.registry import log, receipts, rules, stored_specs
from mam_fsm.registry.rows import Row
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx


def take(tx: Tx, row: Row, message: Message, at: float) -> Row:
    """Apply the rules to one message, and store the job and the step."""
    event, new = rules.receive(row, stored_specs.load(tx, row), message, at)
    update(tx, row, new)
    log.add_step(tx, event, row.state, new)
    if new.outcome is not None:
        receipts.fill_in(tx, new)
    return new


def update(tx: Tx, old: Row, new: Row) -> Row:
    """Store the columns that differ."""
    # Naming a column rewrites its indexes, whether or not its value has changed.
    changed = {name: b for name, a, b in zip(Row._fields, old, new, strict=True) if a != b}
    if changed:
        sql = f"UPDATE jobs SET {' = ?, '.join(changed)} = ? WHERE seq = ?"
        tx.execute(sql, (*changed.values(), old.seq))
    return new


def lost_at(tx: Tx, row: Row) -> float | None:
    return tx.lost_at(row.owner, row.lease_until) if row.owner else None


def is_overdue(tx: Tx, row: Row) -> bool:
    return rules.is_overdue(row, tx.now, lost_at(tx, row))


def next_overdue(tx: Tx, row: Row) -> tuple[Message, float] | None:
    """Return the step that a clock or a lost owner has made due, and its instant."""
    lost = lost_at(tx, row)
    if not rules.is_overdue(row, tx.now, lost):
        return None
    return rules.overdue_step(row, stored_specs.load(tx, row), lost)


def catch_up(tx: Tx, row: Row, until: float = math.inf) -> Row:
    """Record the job's own passed clocks and lost owner, each at its instant, up to `until`."""
    while (due := next_overdue(tx, row)) and due[1] <= until:
        row = take(tx, row, *due)
    return row
