"""How a stored job changes, inside a transaction: steps, settling, and owners.

To *settle* a job is to record what has become due: its passed clocks, a lost owner, and the end of
its parent or of a job that it needs. Every change locks the job's row and settles it first.

A job is always younger than the jobs that it depends on. Rows are locked from older to younger, so
that PostgreSQL's transactions queue and do not deadlock.
"""

import heapq
import math
from collections.abc import Callable, Mapping
from typing import Any

import orjson

from mam_fsm.errors import BadInput, InvalidTransition, JobOwned
from mam_fsm.machine import Spec, clocks
from mam_fsm.registry import (
    early_events,
    inputs,
    log,
    passwords,
    receipts,
    rows,
    rules,
    stored_specs,
)
from mam_fsm.registry.job import Entry, reason_in_words
from mam_fsm.registry.rows import Row, clock_columns, read_clocks, read_data, read_memo
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx

#: The reason of a child that was cancelled because its parent left the state that made it.
PARENT_MOVED = "parent_moved"


def take_step(tx: Tx, row: Row, message: Message, at: float) -> Row:
    """Apply the rules to one message, store the job and the step, and take any kept event."""
    spec = stored_specs.load(tx, row)
    event, new = rules.receive(row, spec, message, at)
    rows.update(tx, row, new)
    log.add_step(tx, event, row.state, new)
    if new.outcome is not None:
        receipts.fill_in(tx, new)
    elif row.visit_children and not message.is_takeover:
        _cancel_the_visits_children(tx, row, at)
    if new.deferred:
        new, kept = early_events.on_entering(tx, new, spec)
        if kept:
            try:
                return take_step(tx, new, kept, at)
            except (InvalidTransition, BadInput) as refusal:
                early_events.note_dropped(tx, new, kept.event, str(refusal))
    return new


def _cancel_the_visits_children(tx: Tx, row: Row, at: float) -> None:
    detail = f"its parent {row.id} left {row.state}"
    for child in rows.linked_to(tx, row.seq, "each", tx.for_update, rows.LIVE):
        if (child := catch_up(tx, child, until=at)).outcome is None:
            message = Message("cancel", PARENT_MOVED, detail, own_reason=True)
            child = take_step(tx, child, message, max(at, child.entered_at))
        tell_dependents(tx, child)
    tx.execute("DELETE FROM links WHERE source = ? AND kind = 'each'", (row.seq,))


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
        row = take_step(tx, row, *due)
    return row


def needs_settling(tx: Tx, row: Row) -> bool:
    return (
        is_overdue(tx, row)
        or bool(row.outcome and row.has_dependents)
        or (is_dependent(row) and bool(overdue_sources(tx)))
    )


def settle(tx: Tx, row: Row) -> Row:
    """Record all that has become due for a job: its clocks, its owner's loss and its ties' ends.

    Its row must be locked.
    """
    # This transaction has locked a younger job's row, so waiting for an older job's could deadlock.
    # With `no_wait`, the store starts the transaction again instead.
    if is_dependent(row) and settle_sources(tx, tx.no_wait):
        row = rows.load(tx, row.id)
    return _pass_on_end(tx, catch_up(tx, row))


def settled(tx: Tx, id: str) -> Row:
    """Lock a job's row, and bring it up to date. Every change to a job starts here."""
    return settle(tx, rows.load(tx, id, tx.for_update))


def settle_all(tx: Tx) -> None:
    """Settle every job that needs it, passing over those that someone else is changing."""
    for job in rows.watch_all(tx):
        if job.due_in <= 0:
            for row in rows.select(tx, f"id = ?{tx.skip_locked}", job.id):
                with rows.skipping_damage():
                    settle(tx, row)


def send(tx: Tx, row: Row, message: Message) -> Row:
    """Take a step now, or keep the event if the job's state defers it."""
    if message.key and early_events.has_key(tx, row, message.key):
        return row
    if message.detail:
        message = message._replace(detail=passwords.hidden(message.detail))
    state = stored_specs.load(tx, row).table.states.get(row.state)
    if message.may_be_deferred and state and message.event in state.defer:
        new = early_events.keep(tx, row, message)
    else:
        new = take_step(tx, row, message, tx.now)
    if message.key:
        early_events.add_key(tx, row, message.key)
    return _pass_on_end(tx, new)


def send_if_unowned(tx: Tx, row: Row, message: Message) -> Row:
    return row if row.owner else send(tx, row, message)


def lose_owner(tx: Tx, row: Row, owner: str) -> Row:
    """Record this owner's death now, if the job is still this owner's."""
    if row.owner != owner:
        return row
    return send(tx, row, rules.owner_lost(row, stored_specs.load(tx, row)))


def _pass_on_end(tx: Tx, row: Row) -> Row:
    """If the job has ended, tell the jobs that depend on it."""
    if row.outcome is None or not row.has_dependents:
        return row
    # A dependent may be past another job's deadline already, and that came first.
    settle_sources(tx, tx.no_wait)
    return row._replace(has_dependents=0)


def is_dependent(row: Row) -> bool:
    """Whether another job's end could end this one."""
    return row.outcome is None and bool(row.parent or row.unmet)


def tell_dependents(tx: Tx, row: Row) -> list[Row]:
    """If this job has ended, pass that on to any depth. Return the jobs that this ended."""
    ended = [row]
    for source in ended:
        if source.outcome is None or not source.has_dependents:
            continue
        rows.update(tx, source, source._replace(has_dependents=0))
        for kind in ("parent", "needs"):
            for dependent in rows.linked_to(tx, source.seq, kind, tx.for_update, rows.LIVE):
                with rows.skipping_damage():
                    if (told := _tell(tx, dependent, kind, source)).outcome is not None:
                        ended.append(told)
    return ended[1:]


def _tell(tx: Tx, row: Row, kind: str, source: Row) -> Row:
    row = catch_up(tx, row, until=source.entered_at)
    if row.outcome is not None:
        return row
    if kind == "parent":
        message = Message(
            "cancel", "parent_ended", f"its parent {_end_of(source)}", own_reason=True
        )
    elif source.outcome != "success":
        message = dependency_failed(source)
    else:
        return rows.update(tx, row, row._replace(unmet=row.unmet - 1))
    return take_step(tx, row, message, max(source.entered_at, row.entered_at))


def dependency_failed(source: Row) -> Message:
    return Message(
        "fail", "dependency_failed", f"its dependency {_end_of(source)}", own_reason=True
    )


def _end_of(row: Row) -> str:
    return f"{row.id} ended as {row.state}" + (f" ({reason_in_words(row)})" if row.reason else "")


def overdue_sources(tx: Tx) -> list[str]:
    """The jobs that need settling, and on which others depend."""
    return [job.id for job in rows.watch_depended_on(tx) if job.due_in <= 0]


def settle_sources(tx: Tx, lock: str) -> list[Row]:
    """Settle those jobs, and tell their dependents. Return every job that this moved.

    Their steps are taken in order of time, so the history is as if someone had watched throughout.
    """
    moved: dict[str, Row] = {}
    due = [(-math.inf, id) for id in sorted(overdue_sources(tx))]
    while due:
        at, id = heapq.heappop(due)
        with rows.skipping_damage():
            for row in rows.select(tx, f"id = ?{lock}", id):
                # The first time round, each job only finds its place in the order.
                if at > -math.inf and (step := next_overdue(tx, row)):
                    row = moved[id] = take_step(tx, row, *step)
                if later := next_overdue(tx, row):
                    heapq.heappush(due, (later[1], id))
                elif row.outcome and row.entered_at > at:
                    heapq.heappush(due, (row.entered_at, id))
                else:
                    moved |= {job.id: job for job in tell_dependents(tx, row)}
    return list(moved.values())


def beat(tx: Tx, row: Row, owner: str | None = None, version: int | None = None) -> Row:
    """Restart the heartbeat, if the job still has this owner and version, where those are given."""
    rules.check_held(row, "beat", owner, version)
    running = clocks.after_beat(read_clocks(row), stored_specs.load(tx, row), tx.now)
    return rows.update(tx, row, row._replace(**clock_columns(running)))


def set_owner(tx: Tx, row: Row, owner: str | None) -> Row:
    new = row._replace(owner=owner, lease_until=tx.lease_until() if owner else None, reserved=0)
    if owner and row.resumable:
        new = rules.restart_clocks(new, stored_specs.load(tx, row), tx.now)
    return rows.update(tx, row, new)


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


def add_result(
    tx: Tx, row: Row, owner: str, version: int, name: str, facts: dict[str, Any], key: str
) -> Entry:
    """Log what a handler's `once` gave, if the job still has this owner and version."""
    rules.check_held(row, "store a result", owner, version)
    log.add(tx, row, "once", name, facts, key)
    return Entry("once", rows.moment(tx.now), row.version, name, facts)


def is_unbegun(row: Row) -> bool:
    """Say whether a live job has neither left its first state nor had a turn."""
    return not (row.outcome or row.visit_version or row.visit_turns)


def set_waits(tx: Tx, row: Row, owner: str, waits: list[str]) -> None:
    """Store the states in which the job needs no owner, so that a death there stops no clock."""
    if row.owner == owner:
        amend(tx, row, owner, row.version, {}, {"waits": waits})


def replace_spec(tx: Tx, row: Row, owner: str, spec: Spec, memo: Mapping[str, object]) -> None:
    """Give an unbegun job another spec, with the same first state and the same job's deadline."""
    if row.owner == owner and is_unbegun(row):
        row = amend(tx, row, owner, row.version, {}, memo)
        running = clocks.on_entering(spec, row.state, row.entered_at, read_clocks(row))
        digest = stored_specs.save(tx, spec)
        rows.update(tx, row, row._replace(spec=digest, **clock_columns(running)))


def amend(
    tx: Tx,
    row: Row,
    owner: str,
    version: int,
    data: Mapping[str, object],
    memo: Mapping[str, object],
    condition: str | Mapping[str, object] | None = None,
    first: Callable[[], object] = lambda: None,
) -> Row:
    """Change a job with no step, if it still has this owner and version.

    `data` and `memo` are merged in, and None removes a key. `condition` is as in `Row`. `first` is
    called while nothing else can move the job, so it must be quick, and safe to call twice.
    """
    rules.check_held(row, "amend it", owner, version)

    def merged(stored: dict[str, Any], new: Mapping[str, object]) -> str:
        kept = {key: value for key, value in stored.items() if key not in new}
        return inputs.merge_data(kept, {k: v for k, v in new.items() if v is not None})

    new = row._replace(
        data=merged(read_data(row), data) if data else row.data,
        memo=merged(read_memo(row), memo) if memo else row.memo,
        condition=row.condition if condition is None else orjson.dumps(condition).decode(),
    )
    first()
    return rows.update(tx, row, new)
