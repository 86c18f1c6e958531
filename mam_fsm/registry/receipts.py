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
