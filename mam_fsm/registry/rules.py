"""The rules of a job, as pure functions of its stored row. Every store obeys these."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import orjson

from mam_fsm.errors import (
    BadInput,
    InvalidTransition,
    JobFinished,
    RegistryError,
    SpecError,
    StaleVersion,
)
from mam_fsm.machine import Spec
from mam_fsm.registry import inputs
from mam_fsm.registry.job import Job
from mam_fsm.text import duration


class Row(NamedTuple):
    """A job as it is stored. Times are epoch seconds; `used` and `data` are JSON."""

    seq: int
    id: str
    spec: str
    state: str
    used: str
    outcome: str | None
    version: int
    created_at: float
    entered_at: float
    deadline_at: float | None
    owner: str | None
    lease_until: float | None
    reason: str | None
    detail: str | None
    data: str


class DamagedJob(RegistryError):
    """One job's row cannot be read. The other jobs can."""


def damaged(id: object, cause: object) -> DamagedJob:
    return DamagedJob(f"job {id} is damaged in the registry: {cause}")


@lru_cache(maxsize=8)  # every step gives a job's creation again
def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def read_data(row: Row) -> dict[str, object]:
    if row.data == "{}":
        return {}
    try:
        data = orjson.loads(row.data)
    except ValueError as error:
        raise damaged(row.id, f"its data is not JSON ({error})") from error
    if not isinstance(data, dict):
        raise damaged(row.id, "its data is not a JSON object")
    return data


def as_job(row: Row) -> Job:
    try:
        created_at, entered_at = moment(row.created_at), moment(row.entered_at)
        deadline_at = None if row.deadline_at is None else moment(row.deadline_at)
    except (TypeError, ValueError, OverflowError, OSError) as error:
        raise damaged(row.id, f"one of its times is not a time ({error})") from error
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
    )


class Message(NamedTuple):
    """An event on its way to a job, with all that comes with it made fit to store."""

    event: str
    reason: str | None = None
    detail: str | None = None
    data: dict[str, object] | None = None
    version: int | None = None
    #: The library's own reasons stand even where the edge's limit is used up.
    own_reason: bool = False

    @classmethod
    def of(
        cls, event: object, reason: object, detail: object, data: object, version: object
    ) -> "Message":
        if not isinstance(event, str):
            raise BadInput(f"an event must be a string, not {event!r}")
        if reason is None and detail is None and data is None and version is None:
            return _bare(str.__str__(event))
        message = cls(
            str.__str__(event),
            inputs.as_text(reason, inputs.REASON_LIMIT),
            inputs.as_text(detail, inputs.DETAIL_LIMIT),
            version=None if version is None else inputs.check_count("version", version),
        )
        if data is None:
            return message
        try:
            return message._replace(data=orjson.loads(inputs.encode_data(data)))
        except BadInput as error:
            return message.without_data(error)

    def without_data(self, error: BadInput) -> "Message":
        """Recording a failure cannot fail on its content. Any other event is refused."""
        if self.event not in ("fail", "cancel"):
            raise error
        detail = f"{self.detail or ''}\n(Its data was not stored: {error})".lstrip()
        return self._replace(data=None, detail=detail)


_bare = lru_cache(maxsize=64)(Message)


def check_live(row: Row, action: str) -> None:
    if row.outcome is not None:
        why = f" ({row.reason})" if row.reason else ""
        raise JobFinished(f"job {row.id}: cannot {action}; it has ended as {row.state}{why}")


def receive(row: Row, spec: Spec, message: Message, now: float) -> tuple[str, Row]:
    """Return the event that a message comes to, and the row after it."""
    check_live(row, f'"{message.event}"')
    if message.version is not None and message.version != row.version:
        raise StaleVersion(
            f"job {row.id} is {row.state} at version {row.version}, not {message.version}; "
            "read it again"
        )
    data = row.data
    if message.data:
        try:
            data = inputs.encode_data(read_data(row) | message.data)
        except BadInput as error:
            message = message.without_data(error)

    try:
        event, exhausted, state, used, outcome, time_limit = _move(
            spec, row.state, row.used, message.event
        )
    except InvalidTransition as error:
        raise InvalidTransition(f"job {row.id}: {error}") from None
    except (SpecError, ValueError, TypeError) as error:
        raise damaged(row.id, error) from error

    reason, detail = message.reason, message.detail
    if exhausted and not message.own_reason:
        said = ": ".join(filter(None, (reason, detail)))
        reason, detail = "limit", f'"{event}" has used up its limit in {row.state}\n{said}'.strip()
    elif not reason and outcome not in (None, "success"):
        reason = "cancelled" if message.event == "cancel" else event

    live = outcome is None
    return event, Row(
        row.seq,
        row.id,
        row.spec,
        state,
        used,
        outcome,
        row.version + 1,
        row.created_at,
        now,
        None if time_limit is None else now + time_limit,
        row.owner if live else None,
        row.lease_until if live else None,
        reason,
        detail,
        data,
    )


class _Move(NamedTuple):
    """What an event does to every job at one position."""

    event: str
    exhausted: bool
    state: str
    used: str
    outcome: str | None
    time_limit: float | None


def _work_out(spec: Spec, state: str, used: str, event: str) -> _Move:
    if event == "cancel" and event not in spec.events(state):
        event = "fail"
    before = spec.position(state, orjson.loads(used))
    after = spec.step(before, event)
    return _Move(
        event,
        spec.exhausted(before, event),
        after.state,
        orjson.dumps(after.used).decode(),
        after.outcome,
        deadline(spec, after.state, 0),
    )


_move = lru_cache(maxsize=256)(_work_out)


def deadline(spec: Spec, name: str, entered_at: float) -> float | None:
    state = spec.state(name)
    return None if state.outcome or state.deadline is None else entered_at + state.deadline


def overdue(row: Row, now: float, lost_at: float | None) -> tuple[Message, float] | None:
    """Return what has befallen a job unrecorded, and when: a deadline, or its owner's loss."""
    if row.outcome is not None:
        return None
    if not isinstance(row.deadline_at, float) or not isinstance(row.entered_at, float):
        raise damaged(row.id, "it is live and has no deadline")
    # A kernel lock does not say when its owner died, so a passed deadline is taken as first.
    if row.deadline_at <= (now if lost_at is None else lost_at):
        detail = f"still {row.state} after {duration(row.deadline_at - row.entered_at)}"
        if lost_at is not None:
            detail += ", and its owner is gone"
        return Message("timeout", "timeout", detail, own_reason=True), row.deadline_at
    if lost_at is not None:
        detail = f"its owner went away while it was {row.state}"
        return Message("fail", "owner_lost", detail, own_reason=True), lost_at
    return None
