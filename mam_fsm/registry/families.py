"""How one job's end reaches others: its children are cancelled, and what needs it starts or fails.

A job is always younger than those that it depends on. Rows are locked from older to younger, so
that PostgreSQL's transactions queue and do not deadlock.
"""

import heapq
import logging
import math
from collections.abc import Collection

from mam_fsm.registry import queries, steps
from mam_fsm.registry.rows import DamagedJob, Row
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx

log = logging.getLogger("mam_fsm")


def is_dependent(row: Row) -> bool:
    """Whether another job's end could end this one."""
    return row.outcome is None and bool(row.parent or row.unmet)


def tell_dependents(tx: Tx, row: Row) -> list[Row]:
    """If this job has ended, pass that on to any depth. Return the jobs that this ended."""
    ended = [row]
    for source in ended:
        if source.outcome is None or not source.has_dependents:
            continue
        steps.update(tx, source, source._replace(has_dependents=0))
        for kind in ("parent", "needs"):
            where, *params = queries.linked_to(source.seq, kind)
            where += f" AND outcome IS NULL ORDER BY seq{tx.for_update}"
            for dependent in queries.rows(tx, where, *params):
                try:
                    if (told := _tell(tx, dependent, kind, source)).outcome is not None:
                        ended.append(told)
                except DamagedJob as error:
                    log.warning("%s", error)
    return ended[1:]


def _tell(tx: Tx, row: Row, kind: str, source: Row) -> Row:
    row = steps.catch_up(tx, row, until=source.entered_at)
    if row.outcome is not None:
        return row
    if kind == "parent":
        message = Message(
            "cancel", "parent_ended", f"its parent {_end_of(source)}", own_reason=True
        )
    elif source.outcome != "success":
        message = dependency_failed(source)
    else:
        return steps.update(tx, row, row._replace(unmet=row.unmet - 1))
    return steps.take(tx, row, message, max(source.entered_at, row.entered_at))


def dependency_failed(source: Row) -> Message:
    return Message(
        "fail", "dependency_failed", f"its dependency {_end_of(source)}", own_reason=True
    )


def _end_of(row: Row) -> str:
    return f"{row.id} ended as {row.state}" + (f" ({row.reason})" if row.reason else "")


def overdue_sources(tx: Tx) -> list[str]:
    """The jobs that need settling, and on which others depend."""
    return [job.id for job in queries.watch_depended_on(tx) if job.due_in <= 0]


def settle_sources(tx: Tx, lock: str) -> list[Row]:
    """Settle those jobs, and tell their dependents. Return every job that this moved.

    Their steps are taken in order of time, so the history is as if someone had watched throughout.
    """
    moved: dict[str, Row] = {}
    due = [(-math.inf, id) for id in sorted(overdue_sources(tx))]
    while due:
        at, id = heapq.heappop(due)
        try:
            for row in queries.rows(tx, f"id = ?{lock}", id):
                # The first time round, each job only finds its place in the order.
                if at > -math.inf and (step := steps.next_overdue(tx, row)):
                    row = moved[id] = steps.take(tx, row, *step)
                if later := steps.next_overdue(tx, row):
                    heapq.heappush(due, (later[1], id))
                elif row.outcome and row.entered_at > at:
                    heapq.heappush(due, (row.entered_at, id))
                else:
                    moved |= {job.id: job for job in tell_dependents(tx, row)}
        except DamagedJob as error:
            log.warning("%s", error)
    return list(moved.values())


def descendants(tx: Tx, row: Row, lock: str = "") -> list[Row]:
    """Return every job that was made from this one, at any depth, nearest first."""
    found = [row]
    for source in found:
        # A job's row is locked by whoever makes one from it, so with `lock` none can be missed.
        where, *params = queries.linked_to(source.seq, "origin")
        found += queries.rows(tx, f"{where} ORDER BY seq{lock}", *params)
    return found[1:]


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
    where = "seq IN (SELECT source FROM links WHERE job = ? AND kind = 'needs') AND outcome IS NULL"
    return queries.rows(tx, f"{where} ORDER BY seq", row.seq)


def close_tree(tx: Tx, row: Row, message: Message) -> None:
    """Cancel a job and all that was made from it, and let nothing more be made from any of them."""
    below = Message("cancel", message.reason, f"the tree of job {row.id} was cancelled")
    for member in (row, *descendants(tx, row, tx.for_update)):
        # An earlier member's end may have ended this one, so it is read again.
        [now] = queries.rows(tx, "seq = ?", member.seq)
        now = steps.update(tx, now, now._replace(closed=1))
        try:
            if (now := steps.catch_up(tx, now)).outcome is None:
                now = steps.take(tx, now, message if member is row else below, tx.now)
            tell_dependents(tx, now)
        except DamagedJob as error:
            log.warning("%s", error)
