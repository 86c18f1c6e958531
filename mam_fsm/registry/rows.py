"""A job as it is stored, and as callers see it."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from mam_fsm.errors import RegistryError
from mam_fsm.machine.parts import Outcome
from mam_fsm.registry.job import Job
from mam_fsm.usage import Usage


class Row(NamedTuple):
    """Times are epoch seconds. Text with a structure, such as `data` or `needs`, is JSON."""

    seq: int
    id: str
    #: The digest that its spec is stored under.
    spec: str
    state: str
    #: How often it has taken each edge that has a limit.
    edges_used: str
    outcome: Outcome | None
    version: int
    created_at: float
    entered_at: float
    #: When its earliest clock falls due.
    deadline_at: float | None
    owner: str | None
    lease_until: float | None
    reason: str | None
    detail: str | None
    data: str
    #: Every running clock. None once it has ended.
    clocks: str | None = None
    usage: str | None = None
    #: These three hold ids, for people. An id can be used again after `prune`, so the rules follow
    #: the table `links`.
    parent: str | None = None
    needs: str | None = None
    origin: str | None = None
    #: The `seq` at the top of its chain of origins, if it has an origin.
    root: int | None = None
    #: Its generation, from 1, if it or a job above it was made inside an agent's turn. Else 0.
    depth: int = 0
    #: How many of the jobs that it needs have yet to succeed.
    unmet: int = 0
    #: 1 from when it gets a child, or a job that needs it, until they have been told of its end.
    has_dependents: int = 0
    #: 1 once its tree has been cancelled. Nothing more can be made from it.
    closed: int = 0
    #: 1 while it is kept for an owner that its maker is starting.
    reserved: int = 0
    #: The id of the job that retries it.
    retried_as: str | None = None
    #: The id of the job that it retries.
    retry_of: str | None = None
    #: A JSON object that whatever runs the job keeps beside the user's data. A retry inherits it.
    memo: str | None = None
    #: Among waiting jobs, the higher goes first.
    priority: int = 0


class DamagedJob(RegistryError):
    """One job's row or spec cannot be read. The other jobs can."""


def damaged(id: object, cause: object) -> DamagedJob:
    return DamagedJob(f"job {id} is damaged in the registry: {cause}")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def read_data(row: Row) -> dict[str, Any]:
    try:
        data = orjson.loads(row.data)
    except ValueError as error:
        raise damaged(row.id, f"its data is not JSON ({error})") from error
    if not isinstance(data, dict):
        raise damaged(row.id, "its data is not a JSON object")
    return data


def read_memo(row: Row) -> dict[str, Any]:
    return read_data(row._replace(data=row.memo or "{}"))


def read_usage(row: Row) -> Usage:
    """Return a job's total. It is a lower bound while any of its turns has reported no usage."""
    if not row.usage:
        return _NO_USAGE
    fields = orjson.loads(row.usage)
    unreported = fields.pop("unreported_turns", 0)
    return Usage(**fields | {"is_lower_bound": True} if unreported else fields)


_NO_USAGE = Usage()


def as_job(row: Row) -> Job:
    try:
        created_at, entered_at = moment(row.created_at), moment(row.entered_at)
        deadline_at = None if row.deadline_at is None else moment(row.deadline_at)
    except (TypeError, ValueError, OverflowError, OSError) as error:
        raise damaged(row.id, f"one of its times is not a time ({error})") from error
    try:
        needs = tuple(orjson.loads(row.needs)) if row.needs else ()
        usage = read_usage(row)
    except (TypeError, ValueError) as error:
        raise damaged(row.id, error) from error
    return Job(
        row.id,
        row.state,
        row.outcome,
        row.reason,
        row.detail,
        read_data(row),
        row.version,
        created_at,
        entered_at,
        deadline_at,
        row.owner is not None,
        row.parent,
        needs,
        row.origin,
        usage,
        row.retried_as,
        row.retry_of,
    )
