"""An owner's commits in one round trip each, with no read before them.

The rules are applied first, at the time 0, to the row as the owner last wrote it. One statement
then stores the result at the registry's time, if the job is as it was and has nothing to settle.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mam_fsm.errors import MamError
from mam_fsm.registry import rules, stored_specs
from mam_fsm.registry.postgres.transaction import COUNT_COMMIT, PostgresTx
from mam_fsm.registry.rules import Message, Row
from mam_fsm.registry.table import NewJob

if TYPE_CHECKING:
    from mam_fsm.registry.postgres.store import PostgresStore

# Each statement's first parameter is the time from `clock=`, or NULL. Leases never go by that.
_WITH_TIME = """
    WITH time AS (
        SELECT clock, date_part('epoch', clock) AS epoch,
        coalesce(?, date_part('epoch', clock)) AS now FROM clock_timestamp() AS clock
    )"""
_COUNT_IF_DONE = COUNT_COMMIT.format("SELECT ?, ?, clock FROM done, time")

_CREATE = f"""{_WITH_TIME}, done AS (
        INSERT INTO jobs (
            id, spec, state, used, version, created_at, entered_at, deadline_at, owner, lease_until,
            claimable, data
        ) SELECT ?, ?, ?, ?, 0, now, now, now + ?, ?, epoch + ?, 0, ? FROM time
        ON CONFLICT (id) DO NOTHING RETURNING seq
    ) {_COUNT_IF_DONE}"""

# A row that someone has locked is passed over, since a deadline could pass while we waited for it.
_SEND = f"""{_WITH_TIME}, done AS (
        UPDATE jobs SET state = ?, used = ?, outcome = ?, version = version + 1, entered_at = now,
        deadline_at = now + ?, reason = ?, detail = ?, data = coalesce(?, data) {{disown}}
        FROM time WHERE deadline_at > now AND lease_until > epoch AND seq = (
            SELECT seq FROM jobs WHERE id = ? AND owner = ? AND version = ? FOR UPDATE SKIP LOCKED
        ) RETURNING seq, id, version, state, outcome, now, reason, detail
    ), logged AS (
        INSERT INTO history (job, version, event, src, dst, outcome, at, reason, detail)
        SELECT seq, version, ?, ?, state, outcome, now, reason, detail FROM done
    ) {{receipt}} {_COUNT_IF_DONE}"""
_STEP = _SEND.format(disown="", receipt="")
_END = _SEND.format(
    disown=", owner = NULL, lease_until = NULL",
    receipt=""", receipt AS (
        UPDATE receipts SET outcome = done.outcome, ended_at = now FROM done
        WHERE job_id = id AND receipts.outcome IS NULL
    )""",
)


def create(
    store: "PostgresStore", new: NewJob, owner: str, before: Callable[[], None]
) -> Row | None:
    row = new.row(0, owner)
    if row.owner is None:
        return None

    def prepare(tx: PostgresTx) -> None:
        before()
        stored_specs.save(tx, new.spec)

    params = (row.id, row.spec, row.state, row.used, row.deadline_at, owner, store.lease, row.data)
    now = _commit(store, _CREATE, params, prepare)
    return None if now is None else _at(row._replace(created_at=now), now)


def send(store: "PostgresStore", old: Row, message: Message) -> Row | None:
    if (spec := stored_specs.known(old)) is None:
        return None
    try:
        event, new = rules.receive(old, spec, message, 0)
    except MamError:
        return None
    data = None if new.data is old.data else new.data
    change = (new.state, new.used, new.outcome, new.deadline_at, new.reason, new.detail, data)
    params = (*change, old.id, old.owner, old.version, event, old.state)
    now = _commit(store, _END if new.outcome else _STEP, params)
    return None if now is None else _at(new, now)


def _commit(
    store: "PostgresStore",
    sql: str,
    params: Sequence[object],
    prepare: Callable[[PostgresTx], None] | None = None,
) -> float | None:
    """Return the registry's time, if the statement stored its row."""

    def work(tx: PostgresTx) -> float | None:
        given = store.clock() if store.clock else None
        if prepare:
            prepare(tx)
        tx.last_statement = (sql, (given, *params))
        return given

    tx, given = store.transact(work)
    return tx.counted_at if given is None or tx.counted_at is None else given


def _at(row: Row, now: float) -> Row:
    deadline_at = None if row.deadline_at is None else now + row.deadline_at
    return row._replace(entered_at=now, deadline_at=deadline_at)
