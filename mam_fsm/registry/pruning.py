"""Deleting ended jobs that no live job still has a use for."""

from collections.abc import Iterator
from functools import partial

from mam_fsm.numbers import check_seconds
from mam_fsm.registry import rows
from mam_fsm.registry.core import Core
from mam_fsm.registry.limits import DAY
from mam_fsm.registry.rows import Row
from mam_fsm.registry.schema import placeholders
from mam_fsm.registry.store import Tx

#: Rows are read whole, and each can hold 1 MiB of data.
_AT_ONCE = 100
_TABLES_BY_JOB = ("history", "entries", "printed", "send_keys", "open_turns", "seats", "links")

# A tree is kept whole while any of it is live. A job is also kept for a job that needs it, if that
# one is live, or is too recent to prune and can still be retried. And it is kept for a retry that
# has had no turn, which has yet to learn from this job's log.
_IS_UNUSED = """has_dependents = 0
    AND NOT EXISTS (SELECT 1 FROM jobs AS top WHERE top.seq = jobs.root AND top.outcome IS NULL)
    AND NOT EXISTS (
        SELECT 1 FROM jobs AS kin
        WHERE kin.root = coalesce(jobs.root, jobs.seq) AND kin.outcome IS NULL
    )
    AND NOT EXISTS (
        SELECT 1 FROM links JOIN jobs AS later ON later.seq = links.job
        WHERE links.source = jobs.seq AND links.kind = 'needs' AND (
            later.outcome IS NULL
            OR (later.entered_at > ? AND later.outcome <> 'success' AND later.retried_as IS NULL)
        )
    )
    AND NOT EXISTS (
        SELECT 1 FROM links JOIN jobs AS later ON later.seq = links.job
        WHERE links.source = jobs.seq AND links.kind = 'retry' AND later.usage IS NULL
        AND (later.entered_at > ? OR later.retried_as IS NOT NULL)
    )"""

# A tree's budgets outlive its root, since any job that is left of the tree can be retried.
_FORGET_TREE = """DELETE FROM trees WHERE root = ?
    AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.seq = trees.root)
    AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.root = trees.root)"""


def prune(core: Core, older_than: float) -> Iterator[Row]:
    """Delete the jobs that ended at least this many seconds ago, and yield each."""
    check_seconds("older_than", older_than)
    core.settle_all()
    core.store.tidy()
    before, after = core.read(lambda tx: tx.now) - older_than, 0
    while pruned := core.write(partial(_delete_some, before, after)):
        after = pruned[-1].seq
        if core.mirror:
            core.mirror.forget([row.id for row in pruned])
        yield from pruned
    core.write(_forget_old_spending)
    core.store.shrink()


def _delete_some(before: float, after: int, tx: Tx) -> list[Row]:
    where = f"seq > ? AND outcome IS NOT NULL AND entered_at <= ? AND {_IS_UNUSED} ORDER BY seq"
    found = rows.select(tx, f"{where} LIMIT ?{tx.skip_locked}", after, *[before] * 3, _AT_ONCE)
    if seqs := [row.seq for row in found]:
        for table, column in (
            *((table, "job") for table in _TABLES_BY_JOB),
            ("links", "source"),
            ("jobs", "seq"),
        ):
            tx.execute(f"DELETE FROM {table} WHERE {column} IN {placeholders(seqs)}", seqs)
    for root in {row.root or row.seq for row in found}:
        tx.execute(_FORGET_TREE, (root,))
    return found


def _forget_old_spending(tx: Tx) -> None:
    """Keep the last day's totals, and the one before it, which a day's use is measured from."""
    tx.execute(
        "DELETE FROM spending WHERE seq < "
        "(SELECT seq FROM spending WHERE at <= ? ORDER BY at DESC, seq DESC LIMIT 1)",
        (tx.now - DAY,),
    )
