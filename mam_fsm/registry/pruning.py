"""Deleting ended jobs that no live job still has a use for."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from mam_fsm.numbers import check_seconds
from mam_fsm.registry import folders, rows
from mam_fsm.registry.core import Core
from mam_fsm.registry.limits import DAY
from mam_fsm.registry.rows import Row
from mam_fsm.registry.schema import placeholders
from mam_fsm.registry.store import Tx

logger = logging.getLogger("mam_fsm")

#: Rows are read whole, and each can hold 1 MiB of data.
_AT_ONCE = 100
_TABLES_BY_JOB = ("history", "entries", "printed", "send_keys", "open_turns", "seats", "links")
_COLUMNS_OF_A_JOB = [*((t, "job") for t in _TABLES_BY_JOB), ("links", "source"), ("jobs", "seq")]

# A job may still run if it is live, or is too recent to prune and can be retried.
_MAY_RUN = """(later.outcome IS NULL
    OR (later.entered_at > ? AND later.outcome <> 'success' AND later.retried_as IS NULL))"""

# A tree is kept whole while any of it is live. A job is also kept for a job that needs it and may
# still run. It is kept for a retry that is live or has had no turn, which starts from its work.
_IS_UNUSED = f"""outcome IS NOT NULL AND entered_at <= ? AND has_dependents = 0
    AND NOT EXISTS (SELECT 1 FROM jobs AS top WHERE top.seq = jobs.root AND top.outcome IS NULL)
    AND NOT EXISTS (
        SELECT 1 FROM jobs AS kin
        WHERE kin.root = coalesce(jobs.root, jobs.seq) AND kin.outcome IS NULL
    )
    AND NOT EXISTS (
        SELECT 1 FROM links JOIN jobs AS later ON later.seq = links.job
        WHERE links.source = jobs.seq AND links.kind = 'needs' AND {_MAY_RUN}
    )
    AND NOT EXISTS (
        SELECT 1 FROM links JOIN jobs AS later ON later.seq = links.job
        WHERE links.source = jobs.seq AND links.kind = 'retry' AND (
            later.outcome IS NULL
            OR (later.usage IS NULL AND (later.entered_at > ? OR later.retried_as IS NOT NULL))
        )
    )"""

# What `creating.all_needed` would find, for all the jobs that may still run.
_ALL_NEEDED = f"""WITH RECURSIVE needed (seq) AS (
    SELECT source FROM links JOIN jobs AS later ON later.seq = links.job
    WHERE links.kind = 'needs' AND {_MAY_RUN}
    UNION
    SELECT source FROM needed JOIN jobs ON jobs.seq = needed.seq JOIN links ON links.job = jobs.seq
    WHERE links.kind = 'needs' AND jobs.condition IS NULL
) SELECT seq FROM needed"""

# A tree's budgets outlive its root, since any job that is left of the tree can be retried.
_FORGET_TREE = """DELETE FROM trees WHERE root = ?
    AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.seq = trees.root)
    AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.root = trees.root)"""


def _keep_every_folder(folder: Path) -> str:
    return "which only the command `mam-fsm prune` removes"


def prune(
    core: Core,
    older_than: float,
    why_keep: Callable[[Path], str | None] = _keep_every_folder,
    remove: Callable[[Path], None] = lambda folder: None,
) -> int:
    """Delete the jobs that ended at least this many seconds ago, and return how many.

    A job stays with its folder if `why_keep` gives a reason. Otherwise `remove` gets the folder.
    """
    check_seconds("older_than", older_than)
    core.settle_all()
    core.store.tidy()
    before, after, count = core.now() - older_than, 0, 0
    needed = {seq for [seq] in core.read(lambda tx: tx.query(_ALL_NEEDED, (before,)))}

    def delete(some: Sequence[Row]) -> int:
        deleted = core.write(_delete_if_unused, some, before) if some else []
        if core.mirror:
            core.mirror.forget([row.id for row in deleted])
        return len(deleted)

    where = f"seq > ? AND {_IS_UNUSED} ORDER BY seq LIMIT {_AT_ONCE}"
    while found := core.read(rows.select, where, after, *[before] * 3):
        after, found = found[-1].seq, [row for row in found if row.seq not in needed]
        count += delete([row for row in found if not folders.named_by(row)])
        for row in filter(folders.named_by, found):
            folder = core.read(folders.left_to, row)
            if folder and folder.exists() and (why := why_keep(folder)):
                logger.warning("kept job %s for its folder %s, %s", row.id, folder, why)
            # The job goes first, so that no retry can start from a folder that is half removed.
            elif delete([row]):
                count += 1
                if folder and folder.exists():
                    remove(folder)
                elif folder:
                    logger.warning("pruned job %s, whose folder %s is not here", row.id, folder)
    core.write(_forget_old_spending)
    core.store.shrink()
    return count


def _delete_if_unused(tx: Tx, some: Sequence[Row], before: float) -> list[Row]:
    seqs = [row.seq for row in some]
    where = f"seq IN {placeholders(seqs)} AND {_IS_UNUSED} ORDER BY seq{tx.skip_locked}"
    found = rows.select(tx, where, *seqs, *[before] * 3)
    if seqs := [row.seq for row in found]:
        for table, column in _COLUMNS_OF_A_JOB:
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
