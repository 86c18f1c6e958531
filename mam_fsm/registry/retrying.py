"""Retrying: a new job in an ended job's place.

A retry inherits the old job's memo, in which three keys are this module's concern:

    messages  what people said with each retry so far, oldest first, as `{"text": …}`
    checks    what the job's first runner asks of later ones, which a retry can forget
    counted   whether its table's turns were set for its first team, and not by the job's maker
"""

import re
from collections.abc import Set

import orjson

from mam_fsm import specs
from mam_fsm.errors import BadInput, InvalidTransition, JobExists
from mam_fsm.registry import changes, log, rows, stored_specs
from mam_fsm.registry.creating import NewJob, create, latest_try, parents_visit
from mam_fsm.registry.rows import Row, read_data, read_memo, sources
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx

_MESSAGE_LIMIT = 64 * 1024


def check_message(message: object) -> None:
    if not isinstance(message, str) or not message.strip():
        raise BadInput(f"the message must be text that is not blank, not {message!r:.80}")
    if (size := len(message.encode(errors="replace"))) > _MESSAGE_LIMIT:
        raise BadInput(f"the message is too large: {size:,} bytes, and the limit is 64 KiB")


def retry(tx: Tx, row: Row, message: str | None, forget_checks: bool, taken: Set[str]) -> Row:
    """Create the retry of a job whose row is locked. Its id is none of those `taken`."""
    made = _replace(tx, row, taken, message, forget_checks)
    if row.outcome == "success":
        # A job can need only older jobs, so one that is to wait for the retry is replaced too.
        waiting = _unbegun_dependents(tx, row)
        why = Message("cancel", "sent_back", f"it needs job {row.id}, which was sent back")
        for job in reversed(waiting):
            if (job := changes.settled(tx, job.id)).outcome is None:
                changes.send(tx, job, why)
        for job in waiting:
            _replace(tx, rows.load(tx, job.id), taken)
    return made


def _replace(
    tx: Tx, row: Row, taken: Set[str], message: str | None = None, forget_checks: bool = False
) -> Row:
    cannot = f"job {row.id}: cannot retry it"
    if row.outcome is None:
        raise InvalidTransition(f"{cannot}; it is still live")
    if parents_visit(row) is not None:
        raise InvalidTransition(f"{cannot}; its parent's handler runs it, so retry {row.parent}")
    if row.retried_as:
        raise JobExists(f"{cannot} twice; its retry is {row.retried_as}")
    if row.outcome == "success" and message is None:
        raise InvalidTransition(f"{cannot}; it succeeded, so say what to change, with -m TEXT")
    needed = sources(tx, row, "needs")
    pruned = set(orjson.loads(row.needs or "[]")) - {job.id for job in needed}
    needed = [latest_try(tx, job) for job in needed]
    pruned |= {job.retried_as for job in needed if job.retried_as}
    if pruned:
        raise InvalidTransition(
            f"{cannot}; it needs {min(pruned)}, which was pruned, so create both again"
        )
    if failed := [job.id for job in needed if job.outcome not in (None, "success")]:
        raise InvalidTransition(f"{cannot} yet; it needs {failed[0]}, so retry that first")
    parents = [latest_try(tx, job) for job in sources(tx, row, "parent")]

    read_data(row)  # raises for a damaged job, whose retry could not be read either
    spec, memo = stored_specs.load(tx, row), read_memo(row)
    if message:
        memo["messages"] = [*memo.get("messages", []), {"text": message}]
    if memo.pop("counted", False):
        spec = stored_specs.admit(specs.uncounted(spec))
    if forget_checks:
        memo.pop("checks", None)
        spec = stored_specs.admit(specs.unchecked(spec))
    new = NewJob(
        spec,
        _unused_id(tx, row.id, taken),
        row.data,
        parent=next((job.id for job in parents if job.outcome is None), None),
        needs=tuple(dict.fromkeys(job.id for job in needed)),
        origin=next((job.id for job in sources(tx, row, "origin")), None),
        replaces=row,
        memo=memo,
    )
    made = create(tx, new)
    rows.update(tx, row, row._replace(retried_as=made.id))
    if message:
        log.add(tx, made, "note", message)
    return made


def _unbegun_dependents(tx: Tx, row: Row) -> list[Row]:
    """Lock the jobs that need this one, directly or not, and that nobody has begun."""
    found, queue = {}, [row]
    for source in queue:
        unowned = f"{rows.LIVE} AND owner IS NULL"
        for job in rows.linked_to(tx, source.seq, "needs", tx.for_update, unowned):
            if changes.is_unbegun(job) and job.seq not in found:
                found[job.seq] = job
                queue.append(job)
    return [found[seq] for seq in sorted(found)]


def _unused_id(tx: Tx, id: str, taken: Set[str]) -> str:
    """Return `parser-r1` for `parser`, and then `parser-r2`: the names that a governor knows."""
    stem, number = re.sub(r"-r\d+\Z", "", id)[:120], 1
    while (id := f"{stem}-r{number}") in taken or tx.query("SELECT 1 FROM jobs WHERE id = ?", [id]):
        number += 1
    return id
