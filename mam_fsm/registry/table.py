"""Applying the rules to stored jobs, inside a transaction. Written once, for every store."""

import logging
from collections.abc import Mapping

import attrs

from mam_fsm.errors import JobExists, JobOwned
from mam_fsm.machine import Spec
from mam_fsm.registry import inputs, queries, receipts, rules, stored_specs
from mam_fsm.registry.queries import SELECT
from mam_fsm.registry.rules import DamagedJob, Message, Row
from mam_fsm.registry.store import Statement, Tx

log = logging.getLogger("mam_fsm")

_INSERT = (
    f"INSERT INTO jobs ({', '.join(Row._fields[1:])}, claimable) "
    f"VALUES ({', '.join('?' * len(Row._fields))}) ON CONFLICT (id) DO NOTHING"
)
# Naming a column rewrites its indexes, changed or not, so only the last step names the owner.
_UPDATE = """
    UPDATE jobs SET state = ?, used = ?, version = ?, entered_at = ?, deadline_at = ?, reason = ?,
    detail = ?, data = coalesce(?, data), {}
    WHERE seq = ? AND version = ? AND coalesce(owner, '') = ?"""
_STEP = _UPDATE.format("claimable = ?")
_END = _UPDATE.format("outcome = ?, owner = NULL, lease_until = NULL, claimable = 0")
_HISTORY = """
    INSERT INTO history (job, version, event, src, dst, outcome, at, reason, detail)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"""


@attrs.frozen
class NewJob:
    """A job that is ready to be stored. Make it before the transaction: proving a spec is slow."""

    spec: Spec
    id: str
    data: str

    @classmethod
    def of(
        cls,
        spec: Spec | None = None,
        id: str | None = None,
        data: Mapping[str, object] | None = None,
    ) -> "NewJob":
        return cls(
            stored_specs.admit(spec),
            inputs.new_id() if id is None else inputs.check_id(id),
            "{}" if data is None else inputs.encode_data(data),
        )

    def row(self, now: float, owner: str | None) -> Row:
        """The job as it starts, with no `seq` and no lease yet."""
        start = self.spec.start()
        return Row(
            seq=0,
            id=self.id,
            spec=stored_specs.digest(self.spec),
            state=start.state,
            used="[]",
            outcome=start.outcome,
            version=0,
            created_at=now,
            entered_at=now,
            deadline_at=rules.deadline(self.spec, start.state, now),
            owner=None if start.outcome else owner,
            lease_until=None,
            reason=None,
            detail=None,
            data=self.data,
        )


def create(tx: Tx, new: NewJob, owner: str | None = None) -> Row:
    stored_specs.save(tx, new.spec)
    row = new.row(tx.now, owner)
    if row.owner and (lease_until := tx.lease_until()):
        row = row._replace(lease_until=lease_until)
    if seq := tx.insert(_INSERT, (*row[1:], _claimable(row, new.spec))):
        return Row(seq, *row[1:])
    raise JobExists(f"job {new.id} exists already; choose another id, or own that job")


def _claimable(row: Row, spec: Spec) -> int:
    return int(row.owner is None and row.outcome is None and row.state == spec.initial)


def overdue(tx: Tx, row: Row) -> tuple[Message, float] | None:
    lost_at = tx.lost_at(row.owner, row.lease_until) if row.owner else None
    return rules.overdue(row, tx.now, lost_at)


def settle(tx: Tx, row: Row) -> Row:
    """Record passed deadlines and a lost owner, each at its own time. The row must be locked."""
    while found := overdue(tx, row):
        row = send(tx, row, *found)
    return row


def settled(tx: Tx, id: str) -> Row:
    """Lock a job's row, and bring it up to date. All but the shortcuts start here."""
    return settle(tx, queries.load(tx, id, tx.for_update))


def settle_all(tx: Tx) -> None:
    """Settle every job that needs it, passing over those that someone else is changing."""
    for due in queries.glance_at_all(tx):
        if due.due_in <= 0:
            for row in tx.query(f"{SELECT} WHERE id = ?{tx.skip_locked}", (due.id,)):
                try:
                    settle(tx, Row._make(row))
                except DamagedJob as error:
                    log.warning("%s", error)


def send(tx: Tx, row: Row, message: Message, at: float | None = None) -> Row:
    """Take one step, and write it to the history in the same transaction."""
    spec = stored_specs.load(tx, row)
    event, new = rules.receive(row, spec, message, tx.now if at is None else at)
    for statement in writes(row, event, new, spec):
        tx.execute(*statement)
    return new


def writes(old: Row, event: str, new: Row, spec: Spec) -> tuple[Statement, ...]:
    """The statements that store a step. The first finds no row unless the job is still `old`."""
    seq, _, _, state, used, outcome, version, _, at, deadline_at, _, _, reason, detail, data = new
    change = (state, used, version, at, deadline_at, reason, detail)
    changed_data = None if data is old.data else data
    found = (seq, old.version, old.owner or "")
    history = _HISTORY, (seq, version, event, old.state, state, outcome, at, reason, detail)
    if outcome is None:
        return (_STEP, (*change, changed_data, _claimable(new, spec), *found)), history
    return (_END, (*change, changed_data, outcome, *found)), history, receipts.filling_in(new)


def set_owner(tx: Tx, row: Row, owner: str | None) -> Row:
    new = row._replace(owner=owner, lease_until=tx.lease_until() if owner else None)
    tx.execute(
        "UPDATE jobs SET owner = ?, lease_until = ?, claimable = ? WHERE seq = ?",
        (owner, new.lease_until, _claimable(new, stored_specs.load(tx, row)), row.seq),
    )
    return new


def own(tx: Tx, row: Row, owner: str) -> Row:
    rules.check_live(row, "own it")
    if row.owner is not None:
        raise JobOwned(f"job {row.id} has a living owner; wait for it, or cancel it")
    return set_owner(tx, row, owner)


def adopt(tx: Tx, new: NewJob, owner: str) -> Row:
    """Own the job with this id if it is waiting to start, and create it if there is none."""
    try:
        return create(tx, new, owner)
    except JobExists:
        row = settled(tx, new.id)
    if row.owner is None and not _claimable(row, stored_specs.load(tx, row)):
        raise JobExists(f"job {row.id} exists already, and is {row.state}; choose another id")
    return own(tx, row, owner)


def claim(tx: Tx, owner: str) -> Row | None:
    """Own the oldest unowned job that is still in its initial state."""
    sql = f"{SELECT} WHERE claimable = 1 AND seq > ? ORDER BY seq LIMIT 1{tx.skip_locked}"
    after = 0
    while found := tx.query(sql, (after,)):
        row = Row._make(found[0])
        after = row.seq
        try:
            row = settle(tx, row)
            rules.read_data(row)
            if _claimable(row, stored_specs.load(tx, row)):
                return set_owner(tx, row, owner)
        except DamagedJob as error:
            log.warning("%s", error)
    return None


def prune(tx: Tx, before: float, after: int, limit: int) -> list[tuple[int, str]]:
    """Delete some jobs that ended by `before`, and return their `seq` and id, in order."""
    found: list[tuple[int, str]] = tx.query(
        "SELECT seq, id FROM jobs WHERE seq > ? AND outcome IS NOT NULL AND entered_at <= ? "
        f"ORDER BY seq LIMIT ?{tx.skip_locked}",
        (after, before, limit),
    )
    if found:
        seqs, among = [seq for seq, _ in found], f"IN ({', '.join('?' * len(found))})"
        tx.execute(f"DELETE FROM history WHERE job {among}", seqs)
        tx.execute(f"DELETE FROM notes WHERE job {among}", seqs)
        tx.execute(f"DELETE FROM jobs WHERE seq {among}", seqs)
    return found
