"""Settling, moving and owning a stored job, inside a transaction. Written once, for every store."""

import logging
from typing import Any

from mam_fsm.errors import JobOwned
from mam_fsm.registry import clocks, families, inputs, queries, rules, steps, stored_specs
from mam_fsm.registry.rows import DamagedJob, Row, read_data, read_memo
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx

log = logging.getLogger("mam_fsm")


def needs_settling(tx: Tx, row: Row) -> bool:
    return (
        steps.is_overdue(tx, row)
        or bool(row.outcome and row.has_dependents)
        or (families.is_dependent(row) and bool(families.overdue_sources(tx)))
    )


def settle(tx: Tx, row: Row) -> Row:
    """Record all that has befallen a job: its clocks, its owner's loss and its family's ends.

    Its row must be locked.
    """
    # We hold a younger job's row, so waiting for an older one's could deadlock. Without waiting,
    # the store starts the transaction again.
    if families.is_dependent(row) and families.settle_sources(tx, tx.no_wait):
        row = queries.load(tx, row.id)
    return _passed_on(tx, steps.catch_up(tx, row))


def settled(tx: Tx, id: str) -> Row:
    """Lock a job's row, and bring it up to date. Every change to a job starts here."""
    return settle(tx, queries.load(tx, id, tx.for_update))


def settle_all(tx: Tx) -> None:
    """Settle every job that needs it, passing over those that someone else is changing."""
    for job in queries.watch_all(tx):
        if job.due_in <= 0:
            for row in queries.rows(tx, f"id = ?{tx.skip_locked}", job.id):
                try:
                    settle(tx, row)
                except DamagedJob as error:
                    log.warning("%s", error)


def send(tx: Tx, row: Row, message: Message) -> Row:
    """Take a step now."""
    return _passed_on(tx, steps.take(tx, row, message, tx.now))


def send_if_unowned(tx: Tx, row: Row, message: Message) -> Row:
    return row if row.owner else send(tx, row, message)


def _passed_on(tx: Tx, row: Row) -> Row:
    if row.outcome is None or not row.has_dependents:
        return row
    # A dependent may be past another job's deadline already, and that came first.
    families.settle_sources(tx, tx.no_wait)
    return row._replace(has_dependents=0)


def beat(tx: Tx, row: Row, owner: str | None = None, version: int | None = None) -> Row:
    """Restart the heartbeat, if the job still has this owner and version, where those are given."""
    rules.check_held(row, "beat", owner, version)
    running = clocks.after_beat(clocks.of(row), stored_specs.load(tx, row), tx.now)
    deadline_at, all_clocks = clocks.as_columns(running)
    return steps.update(tx, row, row._replace(deadline_at=deadline_at, clocks=all_clocks))


def set_owner(tx: Tx, row: Row, owner: str | None) -> Row:
    new = row._replace(owner=owner, lease_until=tx.lease_until() if owner else None, reserved=0)
    return steps.update(tx, row, new)


def own(tx: Tx, row: Row, owner: str) -> Row:
    rules.check_live(row, "own it")
    check_unowned(row)
    return set_owner(tx, row, owner)


def own_if_unmoved(tx: Tx, owner: str, seen: Row) -> Row | None:
    """Own a job, unless it has taken a step since it was read."""
    row = settled(tx, seen.id)
    return own(tx, row, owner) if row.version == seen.version else None


def check_unowned(row: Row) -> None:
    if row.owner is not None:
        raise JobOwned(f"job {row.id} has a living owner; wait for it, or cancel it")


def add_memo(tx: Tx, row: Row, owner: str, version: int, memo: dict[str, Any]) -> Row:
    """Merge into a job's memo, if the job still has this owner and version."""
    rules.check_held(row, "add to its memo", owner, version)
    return steps.update(tx, row, row._replace(memo=inputs.merge_data(read_memo(row), memo)))


def add_data(tx: Tx, row: Row, owner: str, version: int, data: dict[str, Any]) -> Row:
    """Merge into a job's data with no step, if the job still has this owner and version."""
    rules.check_held(row, "add to its data", owner, version)
    return steps.update(tx, row, row._replace(data=inputs.merge_data(read_data(row), data)))
