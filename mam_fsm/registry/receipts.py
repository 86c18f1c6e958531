"""How jobs ended, kept for a layer above that must learn it even if they are pruned first."""

from mam_fsm.registry.rows import Row
from mam_fsm.registry.store import Tx


def request(tx: Tx, id: str) -> None:
    """Ask for a receipt, in the transaction that creates the job."""
    tx.execute("INSERT INTO receipts (job_id) VALUES (?) ON CONFLICT DO NOTHING", (id,))


def fill_in(tx: Tx, row: Row) -> None:
    sql = "UPDATE receipts SET outcome = ?, ended_at = ? WHERE job_id = ? AND outcome IS NULL"
    tx.execute(sql, (row.outcome, row.entered_at, row.id))


def any_to_collect(tx: Tx) -> bool:
    return bool(tx.query("SELECT 1 FROM receipts WHERE ended_at IS NOT NULL LIMIT 1"))


def collect(tx: Tx) -> list[tuple[str, str, float]]:
    """Take the receipts of the jobs that have ended: each one's id, outcome and time."""
    return tx.query(
        "DELETE FROM receipts WHERE ended_at IS NOT NULL RETURNING job_id, outcome, ended_at"
    )


def deadlines(tx: Tx) -> dict[str, float]:
    """Return the next deadline of each job that has a receipt. It is now if the job has ended."""
    sql = "SELECT job_id, (SELECT deadline_at FROM jobs WHERE id = job_id) FROM receipts"
    return {id: tx.now if deadline is None else deadline for id, deadline in tx.query(sql)}


def is_in_cancelled_tree(tx: Tx, id: str) -> bool:
    """Say whether a job's tree was cancelled, so that the job may start no other."""
    return bool(tx.query("SELECT 1 FROM jobs WHERE id = ? AND closed = 1", (id,)))
