"""`Governor`: the gates in a registry, where a decision and its job are one transaction."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import attrs
import orjson

from mam_fsm.errors import BadInput, RegistryBusy, RegistryError
from mam_fsm.governor import tables
from mam_fsm.governor.candidates import (
    DECIDING_FIELDS,
    Candidate,
    ambient_parent,
    checked_name,
    parse,
)
from mam_fsm.governor.counting import Question, Tally, restart_circuit
from mam_fsm.governor.decisions import Decision, fault, to_record
from mam_fsm.governor.policy import Policy
from mam_fsm.governor.replay import replay
from mam_fsm.governor.tables import Scratch, Tables
from mam_fsm.machine import Spec
from mam_fsm.machine.gates import Budget, not_before
from mam_fsm.numbers import check_count, check_seconds
from mam_fsm.registry import Registry, changes, creating, limits, receipts, rows, stored_specs
from mam_fsm.registry.store import Tx, install, is_installed

T = TypeVar("T")

log = logging.getLogger("mam_fsm")


@attrs.frozen(kw_only=True)
class Status:
    """What `Governor.status` returns."""

    policy: Policy
    #: How many spawns have ever been allowed.
    spawns: int
    queued: int
    tripped_at: datetime | None
    #: The end of the cool-down. None if there is no trip, or only a reset ends it.
    tripped_until: datetime | None
    budgets: tuple[Budget, ...]
    #: What the head of the queue would be told now.
    next: Decision | None

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, keyed as the fields."""
        return dict(orjson.loads(orjson.dumps(attrs.asdict(self), option=orjson.OPT_UTC_Z)))


class Governor:
    """Decides which results may spawn a job. It never starts anything itself.

    Every governor on one `registry` draws on the same budgets, each under its own `policy`, by
    default `Policy()`. `spec` is for the jobs that it creates. With `reserve`, `claim`, `serve`
    and `work` skip those jobs, because the caller starts an owner for each. Safe across threads,
    processes and hosts.
    """

    def __init__(
        self,
        registry: Registry,
        policy: Policy | None = None,
        spec: Spec | None = None,
        *,
        reserve: bool = False,
    ) -> None:
        if not isinstance(registry, Registry):
            raise BadInput(f"a governor needs a Registry, not {type(registry).__name__}")
        if not isinstance(policy, Policy | None):
            raise BadInput(f"policy must be a Policy, not {type(policy).__name__}")
        self.registry = registry
        self.policy = policy or Policy()
        self._has_own_policy = policy is not None
        self._spec = stored_specs.admit(spec)
        self._reserve = reserve
        self._installed = False

    def evaluate(self, candidate: Mapping[str, Any]) -> Decision:
        """Decide and record. An ALLOW also spends the budget and creates a pending job.

        `candidate` has `task_id`, `head_sha`, `terminal_state` and, optionally, `parent`. It
        becomes the job's data. A fault is a BLOCK, never an exception.
        """
        return self._answer(candidate, self._admit, record=True)

    def check(self, candidate: Mapping[str, Any]) -> Decision:
        """Say what `evaluate` would decide about `candidate` now, and record nothing."""

        def decide(tx: Tx, history: Tables, asked: Candidate) -> Decision:
            return Tally(history, self.policy, tx.now).decide(_question(tx, history, asked))

        return self._answer(candidate, decide, record=False)

    def submit(self, candidate: Mapping[str, Any]) -> bool:
        """Add `candidate` to the durable queue. False means that it is there already."""
        asked = parse(candidate, ambient_parent())
        return self._transact(lambda tx, _: tables.enqueue(tx, asked, self.policy.max_queued))

    def drain(self, limit: int | None = None) -> list[Decision]:
        """Evaluate the queue, oldest first, for at most `limit` decisions.

        It stops at a QUEUE, a TRIP or a GOVERNOR_ERROR, whose candidate keeps its place.
        """
        if limit is not None:
            check_count("limit", limit)
        made: list[Decision] = []
        while len(made) != limit and (decision := self._take_next()) is not None:
            made.append(decision)
            if keeps_its_place(decision):
                break
        return made

    def decisions(self, limit: int | None = None) -> list[Decision]:
        """Return every recorded decision, or the last `limit`, oldest first."""
        return list(self.iter_decisions(limit))

    def iter_decisions(self, limit: int | None = None) -> Iterator[Decision]:
        """Yield what `decisions(limit)` would return, in constant memory."""
        after = 0
        if limit is not None:
            check_count("limit", limit)
            if self._is_installed():
                after = self.registry.core.read(tables.place_before_last, limit)
        made = (
            Decision.from_dict(record) for _, record in self._log(after) if "event" not in record
        )
        return islice(made, limit)

    def prune(self, older_than: float) -> int:
        """Drop all but what the gates read from old decisions' candidates, and return how many.

        `older_than` is in seconds. Budgets, de-duplication and `replay` are as before.
        """
        before, count = self.registry.now() - check_seconds("older_than", older_than), 0
        large = (
            (place, record)
            for place, record in self._log()
            if record["at"] <= before
            and (record.get("candidate") or {}).keys() - {*DECIDING_FIELDS}
        )
        while batch := list(islice(large, 32)):
            self._write(partial(tables.trim_candidates, entries=batch))
            count += len(batch)
        self.registry.core.store.shrink()
        return count

    def reset(self) -> bool:
        """Close the circuit, from no samples, and say if it was tripped. No budget is refilled."""

        def reset(tx: Tx, history: Tables) -> bool:
            limits.refuse_inside_turn(tx, "reset the governor")
            was_tripped = history.tripped_at is not None
            restart_circuit(history, None)
            tables.record(tx, {"event": "reset", "at": tx.now})
            return was_tripped

        return self._transact(reset)

    def status(self, task_id: str | None = None) -> Status:
        """Show each budget's use. The loop budgets are those of `task_id`, or of the latest spawn.

        A governor that was given no policy shows the one last used in this registry.
        """
        name = None if task_id is None else checked_name({"task_id": task_id}, "task_id")
        if not self._is_installed():
            empty = Tables.load(Scratch())
            return _status(empty, self.policy, self.registry.now(), name, None)

        def status(tx: Tx, history: Tables) -> Status:
            policy = self.policy if self._has_own_policy else history.policy
            return _status(history, policy, tx.now, name, _foresee_next(tx, history, policy))

        def status_without_lock(tx: Tx) -> Status | None:
            history = _load(tx)
            return status(tx, history) if _is_up_to_date(tx, history) else None

        return self.registry.core.read(status_without_lock) or self._transact(status)

    def replay(self, policy: Policy | None = None) -> list[tuple[Decision, Decision]]:
        """Pair each recorded decision with what `policy` (default: this governor's) would say."""
        return list(self.iter_replay(policy))

    def iter_replay(self, policy: Policy | None = None) -> Iterator[tuple[Decision, Decision]]:
        """Yield what `replay(policy)` would return, in constant memory."""
        return replay((record for _, record in self._log()), policy or self.policy)

    def _log(self, after: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
        read = self.registry.core.read
        while self._is_installed() and (page := read(tables.records, after)):
            yield from page
            after = page[-1][0]

    def _answer(
        self, raw: object, work: Callable[[Tx, Tables, Candidate], Decision], *, record: bool
    ) -> Decision:
        try:
            candidate = parse(raw, ambient_parent())
        except Exception as error:
            return self._refuse(partial(fault, "BAD_CANDIDATE", raw, error), record=record)
        try:
            return self._transact(lambda tx, history: work(tx, history, candidate))
        except Exception as error:
            record = record and not isinstance(error, RegistryBusy)
            return self._refuse(partial(fault, "GOVERNOR_ERROR", candidate, error), record=record)

    def _take_next(self) -> Decision | None:
        taken: list[Candidate] = []

        def take(tx: Tx, history: Tables) -> Decision | None:
            if (entry := tables.queue_head(tx)) is None:
                return None
            try:
                taken.append(entry.candidate())
            except BadInput as error:
                decision = _recorded(partial(fault, "BAD_CANDIDATE", None, error), tx)
            else:
                decision = self._admit(tx, history, taken[-1])
            if not keeps_its_place(decision):
                tables.dequeue(tx, entry)
            return decision

        try:
            return self._transact(take)
        except Exception as error:
            refusal = partial(fault, "GOVERNOR_ERROR", taken[-1] if taken else None, error)
            return self._refuse(refusal, record=not isinstance(error, RegistryBusy))

    def _admit(self, tx: Tx, history: Tables, candidate: Candidate) -> Decision:
        history.policy = self.policy
        tally, question = Tally(history, self.policy, tx.now), _question(tx, history, candidate)
        decision = tally.decide(question)
        if decision.decision == "ALLOW":
            decision = attrs.evolve(decision, job_id=self._create_job(tx, candidate))
        tally.apply(question, decision, decision.job_id)
        tables.record(tx, to_record(decision, tx.now))
        return decision

    def _create_job(self, tx: Tx, candidate: Candidate) -> str:
        job = creating.NewJob.of(self._spec, data=candidate.fields)
        job = attrs.evolve(job, origin=candidate.parent, reserved=self._reserve)
        row = creating.create(tx, job)
        receipts.request(tx, job.id)
        if row.outcome is not None:
            receipts.fill_in(tx, row)
        return job.id

    def _refuse(self, refusal_at: Callable[[float], Decision], *, record: bool) -> Decision:
        """Make a fault's decision, and record it if the registry still can."""
        try:
            if not record:
                return refusal_at(self.registry.now())
            return self._write(partial(_recorded, refusal_at))
        except Exception as error:
            refusal = refusal_at(time.time())
            log.error("%s; not recorded: %s", error, refusal)
            return refusal

    def _transact(self, work: Callable[[Tx, Tables], T]) -> T:
        """Run work under the governor's lock, on tables that are up to date."""

        def run(tx: Tx) -> T:
            tx.lock("governor")
            history = _load(tx)
            before = attrs.evolve(history)
            _catch_up(tx, history)
            result = work(tx, history)
            if history != before:
                history.save()
            return result

        return self._write(run)

    def _write(self, work: Callable[[Tx], T]) -> T:
        if not self._is_installed():
            self.registry.core.write(install, "governor", tables.VERSION, tables.SCHEMA)
        return self.registry.core.write(work)

    def _is_installed(self) -> bool:
        """Say whether the governor's tables are there. Only a write creates them."""
        if not self._installed:
            self._installed = self.registry.core.read(is_installed, "governor", tables.VERSION)
        return self._installed


def _load(tx: Tx) -> Tables:
    return attrs.evolve(Tables.load(tx), deadlines=partial(receipts.deadlines, tx))


def _catch_up(tx: Tx, history: Tables) -> None:
    """Bring the tables up to date with the clock, and with the jobs that have ended."""
    if not history.has_every_spawn():
        raise RegistryError("the registry's governor_spawns is damaged: spawns are missing")
    Tally(history, history.policy, tx.now).catch_up()
    if not history.live:
        return
    changes.settle_all(tx)
    for job_id, outcome, ended_at in receipts.collect(tx):
        at = min(ended_at, tx.now)
        [spawn] = history.find("job_id = ?", job_id)
        history.end(spawn, at, outcome)
        ending = {"job_id": job_id, "at": at, "failed": outcome == "failure", "outcome": outcome}
        tables.record(tx, {"event": "ended", **ending})


def _is_up_to_date(tx: Tx, history: Tables) -> bool:
    """Say whether `_catch_up` would change nothing, so that a reader needs no lock."""
    return (
        history.has_every_spawn()
        and not history.has_times_after(tx.now)
        and not (history.live and any(job.due_in <= 0 for job in rows.watch_all(tx)))
        and not receipts.any_to_collect(tx)
    )


def _question(tx: Tx, history: Tables, candidate: Candidate) -> Question:
    parent = candidate.parent
    is_cancelled = parent is not None and receipts.is_in_cancelled_tree(tx, parent)
    family = history.family(candidate.task_id, parent)
    return Question(candidate, family, is_in_cancelled_tree=is_cancelled)


def _foresee_next(tx: Tx, history: Tables, policy: Policy) -> Decision | None:
    """Say what the head of the queue would be told now."""
    if (entry := tables.queue_head(tx)) is None:
        return None
    try:
        return Tally(history, policy, tx.now).decide(_question(tx, history, entry.candidate()))
    except BadInput as error:
        return fault("BAD_CANDIDATE", None, error, tx.now)


def _status(
    history: Tables, policy: Policy, now: float, task_id: str | None, next: Decision | None
) -> Status:
    tally, queued = Tally(history, policy, now), tables.queue_length(history.tx)
    names = (task_id, history.family(task_id, None)) if task_id else history.last_spawned()
    return Status(
        policy=policy,
        spawns=history.total,
        queued=queued,
        tripped_at=not_before(tally.tripped_at()),
        tripped_until=not_before(tally.after_cooldown(tally.tripped_at())),
        budgets=(
            *tally.live_budgets(),
            *tally.rate_budgets(),
            *(tally.loop_budgets(*names) if names else ()),
            *tally.circuit_budgets(),
            Budget("max_queued", queued, policy.max_queued, f"{queued} in the queue"),
        ),
        next=next,
    )


def _recorded(refusal_at: Callable[[float], Decision], tx: Tx) -> Decision:
    tx.lock("governor")
    refusal = refusal_at(tx.now)
    tables.record(tx, to_record(refusal, tx.now))
    return refusal


def keeps_its_place(decision: Decision) -> bool:
    """Say whether a candidate that got this decision stays in the queue."""
    return decision.decision in ("QUEUE", "TRIP") or decision.reason == "GOVERNOR_ERROR"
