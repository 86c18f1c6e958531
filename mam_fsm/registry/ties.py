"""The ties among jobs: walking a tree, and cancelling a whole tree."""

from collections.abc import Collection, Sequence

from mam_fsm.registry import changes, rows
from mam_fsm.registry.rows import DamagedJob, Row
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx
from mam_fsm.usage import Usage


def descendants(tx: Tx, row: Row, lock: str = "") -> list[Row]:
    """Return every job that was made from this one, at any depth, nearest first."""
    found = [row]
    for source in found:
        # A job's row is locked by whoever makes one from it, so with `lock` none can be missed.
        found += rows.linked_to(tx, source.seq, "origin", lock)
    return found[1:]


def tree_usage(tx: Tx, tops: Sequence[Row]) -> dict[int, Usage]:
    """Return, by `seq`, what each of these jobs has used with all that were made from it."""
    totals = {row.seq: _usage(row) for row in tops}
    origins, to_visit = {}, list(totals)
    for seq in to_visit:
        for row in rows.linked_to(tx, seq, "origin"):
            origins[row.seq] = seq
            if row.seq not in totals:
                totals[row.seq] = _usage(row)
                to_visit.append(row.seq)
    # A job is younger than its origin, so its total is whole before it is added to its origin's.
    for seq in sorted(origins, reverse=True):
        totals[origins[seq]] += totals[seq]
    return totals


def _usage(row: Row) -> Usage:
    """One damaged job must not hide its whole tree's total."""
    try:
        return rows.as_job(row).usage
    except DamagedJob:
        return Usage(is_lower_bound=True)


def ancestors(tx: Tx, parent: int) -> set[int]:
    """Return the `seq` of a parent, and of each parent above it."""
    return _reached(tx, [parent], "SELECT source FROM links WHERE job = ? AND kind = 'parent'")


def waiting_for(tx: Tx, seqs: Collection[int]) -> set[int]:
    """Return these jobs, and all that need one of them, at any remove."""
    return _reached(tx, seqs, "SELECT job FROM links WHERE source = ? AND kind = 'needs'")


def _reached(tx: Tx, start: Collection[int], next_from: str) -> set[int]:
    seen, to_visit = set(start), list(start)
    for seq in to_visit:
        new = {found for (found,) in tx.query(next_from, (seq,))} - seen
        seen |= new
        to_visit += new
    return seen


def unmet_needs(tx: Tx, row: Row) -> list[Row]:
    """Return the live jobs that this one waits for."""
    return rows.sources(tx, row, "needs", rows.LIVE)


def close_tree(tx: Tx, row: Row, message: Message) -> None:
    """Cancel a job and all that was made from it, and let nothing more be made from any of them."""
    below = Message("cancel", message.reason, f"the tree of job {row.id} was cancelled")
    for member in (row, *descendants(tx, row, tx.for_update)):
        # An earlier member's end may have ended this one, so it is read again.
        [job] = rows.select(tx, "seq = ?", member.seq)
        job = rows.update(tx, job, job._replace(closed=1))
        with rows.skipping_damage():
            if (job := changes.catch_up(tx, job)).outcome is None:
                job = changes.take_step(tx, job, message if member is row else below, tx.now)
            changes.tell_dependents(tx, job)
