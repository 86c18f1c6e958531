"""Making a new job from one that did not succeed."""

import re

import orjson

from mam_fsm.errors import InvalidTransition, JobExists
from mam_fsm.registry import creating, queries, steps, stored_specs
from mam_fsm.registry.rows import Row, read_data
from mam_fsm.registry.store import Tx


def retry(tx: Tx, row: Row) -> Row:
    """Create the retry of a job whose row is locked."""
    cannot = f"job {row.id}: cannot retry it"
    if row.outcome in (None, "success"):
        raise InvalidTransition(f"{cannot}; it {'succeeded' if row.outcome else 'is still live'}")
    if row.retried_as:
        raise JobExists(f"{cannot} twice; its retry is {row.retried_as}")
    needed = _sources(tx, row, "needs")
    if pruned := set(orjson.loads(row.needs or "[]")) - {job.id for job in needed}:
        raise InvalidTransition(
            f"{cannot}; it needs {min(pruned)}, which was pruned, so create both again"
        )
    needed = [_latest_try(tx, job) for job in needed]
    if failed := [job.id for job in needed if job.outcome not in (None, "success")]:
        raise InvalidTransition(f"{cannot} yet; it needs {failed[0]}, so retry that first")
    parents = [_latest_try(tx, job) for job in _sources(tx, row, "parent")]

    read_data(row)  # raises for a damaged job, whose retry could not be read either
    new = creating.NewJob(
        stored_specs.load(tx, row),
        _unused_id(tx, row.id),
        row.data,
        parent=next((job.id for job in parents if job.outcome is None), None),
        needs=tuple(job.id for job in needed),
        origin=next((job.id for job in _sources(tx, row, "origin")), None),
        replaces=row,
    )
    made = creating.create(tx, new)
    steps.update(tx, row, row._replace(retried_as=made.id))
    return made


def earlier_tries(tx: Tx, row: Row) -> list[Row]:
    """Return the job that this one retries, the job that that one retries, and so on."""
    found = [row]
    for later in found:
        found += _sources(tx, later, "retry")
    return found[1:]


def _sources(tx: Tx, row: Row, kind: str) -> list[Row]:
    where = "seq IN (SELECT source FROM links WHERE job = ? AND kind = ?) ORDER BY seq"
    return queries.rows(tx, where, row.seq, kind)


def _latest_try(tx: Tx, row: Row) -> Row:
    while later := queries.rows(tx, *queries.linked_to(row.seq, "retry")):
        row = later[0]
    return row


def _unused_id(tx: Tx, id: str) -> str:
    """Return `parser-r1` for `parser`, and then `parser-r2`: the names that a governor knows."""
    stem, number = re.sub(r"-r\d+\Z", "", id)[:120], 1
    while tx.query("SELECT 1 FROM jobs WHERE id = ?", (f"{stem}-r{number}",)):
        number += 1
    return f"{stem}-r{number}"
