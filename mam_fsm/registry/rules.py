"""The rules of a job, as pure functions of its stored row. Every store obeys these."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

import orjson

from mam_fsm.errors import BadInput, InvalidTransition, JobFinished, SpecError, StaleVersion
from mam_fsm.machine import Spec, clocks, graph
from mam_fsm.machine.parts import Outcome, targets
from mam_fsm.numbers import MAX_DEADLINE, check_count, check_seconds
from mam_fsm.registry import inputs, reuse
from mam_fsm.registry.job import reason_in_words
from mam_fsm.registry.rows import (
    Row,
    clock_columns,
    damaged,
    read_clocks,
    read_data,
    read_map,
    read_memo,
)
from mam_fsm.specs import APPROVALS, PROVIDER_FAULTS
from mam_fsm.text import duration, is_storable

#: A cycle that only a clock ends could otherwise fill the disk before that clock runs out.
MAX_STEPS = 100_000


class Message(NamedTuple):
    """An event for a job, with its reason, detail and data already checked and cut to size."""

    event: str
    reason: str | None = None
    detail: str | None = None
    data: dict[str, object] | None = None
    #: The step is refused unless the job is still at this version, and still has this owner.
    version: int | None = None
    owner: str | None = None
    within: float | None = None
    #: The library's own reasons stand even where the edge's limit is used up.
    own_reason: bool = False
    #: If the step enters one of these states, the job loses its owner.
    unowned_in: Collection[str] = ()
    #: Set when the sender is inside one of this job's turns, and so may not judge its own work.
    from_its_agent: bool = False
    #: Set for a death that the spec's `takeovers` covers. It takes no edge.
    is_takeover: bool = False
    #: A handler's own answer is never deferred, since nothing else would move its job.
    may_be_deferred: bool = False
    #: A second message with this key does nothing.
    key: str | None = None

    @classmethod
    def of(
        cls,
        event: object,
        reason: object = None,
        detail: object = None,
        data: object = None,
        version: object = None,
        within: object = None,
        key: object = None,
    ) -> "Message":
        if not isinstance(event, str):
            raise BadInput(f"an event must be a string, not {event!r:.80}")
        if within is not None:
            within = min(check_seconds("within", within, above_zero=True), MAX_DEADLINE)
        if key is not None and not (
            isinstance(key, str) and is_storable(key) and 0 < len(key) <= 256
        ):
            raise BadInput(f"key must be text of 1 to 256 characters, not {key!r:.80}")
        message = cls(
            str.__str__(event),
            inputs.as_text(reason, inputs.REASON_LIMIT),
            inputs.as_text(detail, inputs.DETAIL_LIMIT),
            version=None if version is None else check_count("version", version),
            within=within,
            may_be_deferred=True,
            key=key,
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


def check_live(row: Row, action: str) -> None:
    if row.outcome is not None:
        why = f" ({reason_in_words(row)})" if row.reason else ""
        raise JobFinished(f"job {row.id}: cannot {action}; it has ended as {row.state}{why}")


def check_held(row: Row, action: str, owner: str | None, version: int | None) -> None:
    """Refuse unless the job is live, and has this owner and version, where those are given."""
    check_live(row, action)
    if owner is not None and owner != row.owner:
        raise StaleVersion(f"job {row.id}: cannot {action}; it is no longer this owner's")
    if version is not None and version != row.version:
        raise StaleVersion(
            f"job {row.id} is {row.state} at version {row.version}, not {version}; read it again"
        )


def receive(row: Row, spec: Spec, message: Message, now: float) -> tuple[str, Row]:
    """Return the event that a message comes to, and the row after it."""
    check_held(row, f'"{message.event}"', message.owner, message.version)
    if message.is_takeover:
        return message.event, _taken_over(row, spec, message, now)
    data = row.data
    if message.data:
        try:
            data = inputs.merge_data(read_data(row), message.data)
        except BadInput as error:
            message = message.without_data(error)

    move = _checked_move(row, spec, message)
    if not move.outcome and row.version + 1 >= MAX_STEPS and graph.has_timed_cycle(spec.table):
        message = Message("fail", "limit", f"it has taken {MAX_STEPS:,} steps", own_reason=True)
        move = _checked_move(row, spec, message)

    if move.outcome == "success" and row.condition:
        _check_condition(row._replace(data=data), message.event)

    reason, detail = message.reason, message.detail
    if move.exhausted and not message.own_reason:
        said = ": ".join(filter(None, (reason, detail)))
        reason = "limit"
        detail = f'"{move.event}" has used up its limit in {row.state}\n{said}'.strip()
    elif not reason and move.outcome not in (None, "success"):
        reason = "cancelled" if message.event == "cancel" else move.event

    visits = read_map(row, row.visits)
    visits[move.state] = visits.get(move.state, 0) + 1
    number = visits[move.state] + (move.state == spec.initial)
    running = clocks.on_entering(spec, move.state, now, read_clocks(row), message.within, number)
    stays_owned = move.outcome is None and move.state not in message.unowned_in
    resumable = reuse.resumable_after(row, message.reason, message.own_reason)
    # A job that is back from a pause may find every runner busy, as one whose owner has died may.
    if spec.takeovers and not row.owner and move.state in read_map(row, resumable):
        running = _while_unowned(running, row, spec, move.state)
    return move.event, row._replace(
        state=move.state,
        edges_used=move.used,
        outcome=move.outcome,
        version=row.version + 1,
        entered_at=now,
        owner=row.owner if stays_owned else None,
        lease_until=row.lease_until if stays_owned else None,
        reason=reason,
        detail=detail,
        data=data,
        visits=orjson.dumps(visits).decode(),
        visit_version=row.version + 1,
        visit_turns=0,
        visit_children=0,
        resumable=resumable,
        **clock_columns(running),
    )


def _while_unowned(
    running: list[clocks.Running], row: Row, spec: Spec, state: str
) -> list[clocks.Running]:
    """Return the clocks that run while a job waits for the owner that will resume its handler."""
    # No owner would come to start the clocks of a wait again, and a backoff is always a wait.
    if state in read_memo(row).get("waits", ()):
        return running
    kept = ("job", "state") if spec.state(state).backoff else ("job",)
    return [clock for clock in running if clock.kind in kept]


def _check_condition(row: Row, event: str) -> None:
    cannot, condition = f'job {row.id}: cannot "{event}"', orjson.loads(row.condition or "")
    if isinstance(condition, str):
        raise InvalidTransition(f"{cannot}; {condition}")
    for key, value in condition.items():
        if read_data(row).get(key) != value:
            raise InvalidTransition(f'{cannot}; only {value} has passed as its data\'s "{key}"')


def _taken_over(row: Row, spec: Spec, message: Message, now: float) -> Row:
    """Leave a job in its state, with no owner. Only its own clock runs until it has the next."""
    return row._replace(
        version=row.version + 1,
        entered_at=now,
        owner=None,
        lease_until=None,
        reason=message.reason,
        detail=message.detail,
        visit_turns=0,
        takeovers=row.takeovers + 1,
        resumable=reuse.resumable_after(row, message.reason, message.own_reason),
        **clock_columns(_while_unowned(read_clocks(row), row, spec, row.state)),
    )


def restart_clocks(row: Row, spec: Spec, now: float) -> Row:
    """Start the clocks that were stopped, for a job that has just got an owner."""
    # A clock that is running stays, even one that only a step's `within` gave the state.
    by_name = {c[:2]: c for c in (*clocks.on_entering(spec, row.state, now), *read_clocks(row))}
    outermost_first = sorted(by_name.values(), key=lambda clock: clock.kind == "heartbeat")
    return row._replace(**clock_columns(outermost_first))


class _Move(NamedTuple):
    """What an event does to every job at one position."""

    event: str
    exhausted: bool
    state: str
    used: str
    outcome: Outcome | None


@lru_cache(maxsize=256)
def _move(spec: Spec, state: str, used: str, event: str) -> _Move:
    if event == "cancel" and event not in spec.events(state):
        event = "fail"
    before = spec.position(state, orjson.loads(used))
    after = spec.step(before, event)
    used = orjson.dumps(after.used).decode()
    return _Move(event, spec.exhausted(before, event), after.state, used, after.outcome)


def _checked_move(row: Row, spec: Spec, message: Message) -> _Move:
    try:
        move = _move(spec, row.state, row.edges_used, message.event)
    except InvalidTransition as error:
        raise InvalidTransition(f"job {row.id}: {error}") from None
    except (SpecError, ValueError, TypeError) as error:
        raise damaged(row.id, error) from error
    cannot = f'job {row.id}: cannot "{message.event}"'
    is_check = move.event in APPROVALS or move.event in spec.table.required_events
    if message.from_its_agent and (move.outcome == "success" or is_check):
        raise InvalidTransition(
            f'{cannot} from inside its own agent\'s turn; report "done" and let the turn end'
        )
    if row.unmet and not message.own_reason and move.outcome in (None, "success"):
        raise InvalidTransition(f"{cannot} until the jobs that it needs have succeeded")
    return move


def fault_event(spec: Spec, state: str, reason: str) -> str:
    """A fault takes the edge of its own name, else `fault`, else `fail`.

    A provider's fault tries `agent_failed` before `fault`. No fault takes an edge that leads to a
    success, or that the spec requires.
    """
    events = [reason]
    if reason in PROVIDER_FAULTS:
        events.append("agent_failed")
    if reason not in ("timeout", "owner_lost"):
        events.append("fault")
    for event in events:
        edge = None if event in spec.table.required_events else spec.table.edges[state].get(event)
        if edge and all(spec.state(dst).outcome != "success" for dst in targets(edge)):
            return event
    return "fail"


def owner_lost(row: Row, spec: Spec) -> Message:
    """Return the step for a dead owner. Its event is `fail` if the table cannot survive that."""
    is_takeover = spec.table.allows_takeover(row.state) and row.takeovers < spec.takeovers
    return Message(
        "owner_lost" if is_takeover else fault_event(spec, row.state, "owner_lost"),
        "owner_lost",
        f"its owner went away while it was {row.state}",
        own_reason=True,
        unowned_in=spec.table.states,
        is_takeover=is_takeover,
    )


def is_overdue(row: Row, now: float, lost_at: float | None) -> bool:
    """Say whether a clock has fallen due, or the owner has gone, and that is not recorded yet."""
    if row.outcome is not None:
        return False
    return lost_at is not None or not isinstance(row.deadline_at, float) or row.deadline_at <= now


def overdue_step(row: Row, spec: Spec, lost_at: float | None) -> tuple[Message, float]:
    """Return the next step of a job that is overdue, and the instant that it belongs to."""
    clock = clocks.first_due(read_clocks(row))
    if row.state not in spec.table.edges:
        raise damaged(row.id, f"its spec has no state {row.state!r:.80}")
    if lost_at is not None:
        lost = owner_lost(row, spec)
        # A kernel lock does not say when its owner died, so the order must be chosen. Where the
        # table can survive a death, the death comes first. Elsewhere a passed deadline does.
        if lost.event == "owner_lost" or lost_at < clock.due:
            return lost, max(row.entered_at, min(lost_at, clock.due))
    detail = _what_ran_out(row, spec, clock)
    if lost_at is not None:
        detail += ", and its owner is gone"
    return Message(clocks.event_of(clock, spec), "timeout", detail, own_reason=True), clock.due


def _what_ran_out(row: Row, spec: Spec, clock: clocks.Running) -> str:
    if clock.kind == "state":
        # For a resumed handler, the state's clock started again with the new owner.
        is_resumed = row.state in read_map(row, row.resumable)
        deadline = spec.state(row.state).deadline if is_resumed else None
        return f"still {row.state} after {duration(deadline or clock.due - row.entered_at)}"
    if clock.kind == "heartbeat":
        return f"no beat for {duration(spec.state(row.state).heartbeat or 0)} while {row.state}"
    if clock.kind == "group":
        seconds = spec.table.groups[clock.name].deadline
        return f"still {row.state} after {duration(seconds or 0)} in {clock.name}"
    return f"still {row.state} when the job's {duration(spec.deadline or 0)} ran out"
