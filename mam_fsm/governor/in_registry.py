"""The gates' home in a registry."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import attrs

from mam_fsm.errors import BadInput, RegistryBusy
from mam_fsm.governor import journal, tables, waiting
from mam_fsm.governor.candidates import (
    DECIDING_FIELDS,
    Candidate,
    ambient_parent,
    checked_name,
    parse,
)
from mam_fsm.governor.decisions import Decision, bad_candidate, governor_error
from mam_fsm.governor.gates import decide, has_cooled
from mam_fsm.governor.policy import Policy
from mam_fsm.governor.replay import replay
from mam_fsm.governor.status import Status, status_of
from mam_fsm.governor.tables import GovernorState
from mam_fsm.governor.tally import Tally
from mam_fsm.machine import Spec
from mam_fsm.numbers import check_count, check_seconds
from mam_fsm.registry import Registry, limits, stored_specs
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.store import Tx, install, is_installed

T = TypeVar("T")

log = logging.getLogger("mam_fsm")


class Governor:
    """Decides which results may spawn a job. It never starts anything itself.

    Every governor on one registry draws on the same budgets. `spec` is for the jobs that it
    creates. With `reserve`, `claim`, `serve` and `work` pass those jobs over, because the caller
    starts an owner for each. Safe across threads, processes and hosts.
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

        A fault is a BLOCK, never an exception.
        """
        return self._answer(candidate, self._admit, record=True)

    def check(self, candidate: Mapping[str, Any]) -> Decision:
        """Say what `evaluate` would decide now, and record nothing."""
        return self._answer(candidate, partial(_consider, self.policy), record=False)

    def submit(self, candidate: Mapping[str, Any]) -> bool:
        """Add a candidate to the durable queue. False means that it is there already."""
        asked = parse(candidate, ambient_parent())
        return self._transact(lambda state: waiting.add(state.tx, asked, self.policy.max_queued))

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
        """Yield what `decisions` would return, in the same memory however many there are."""
        after = 0
        if limit is not None and self._is_installed():
            count = check_count("limit", limit)
            after = self.registry.core.read(lambda tx: tables.place_before_last(tx, count))
        made = (
            Decision.from_dict(record) for _, record in self._log(after) if "event" not in record
        )
        return islice(made, None if limit is None else check_count("limit", limit))

    def prune(self, older_than: float) -> int:
        """Drop all but what the gates read from old decisions' candidates, and return how many.

        Budgets, de-duplication and `replay` are as before.
        """
        before, count = self.registry.now() - check_seconds("older_than", older_than), 0
        large = (
            (place, record)
            for place, record in self._log()
            if record["at"] <= before
            and (record.get("candidate") or {}).keys() - {*DECIDING_FIELDS}
        )
        while batch := list(islice(large, 32)):
            self._write(partial(tables.trim_candidates, batch))
            count += len(batch)
        self.registry.core.store.shrink()
        return count

    def reset(self) -> bool:
        """Close the circuit, from no samples, and say if it was tripped. No budget is refilled."""

        def reset(state: GovernorState) -> bool:
            limits.refuse_inside_turn(state.tx, "reset the governor")
            was_tripped = state.tripped_at is not None
            state.clear_samples(None)
            tables.record(state.tx, {"event": "reset", "at": state.tx.now})
            return was_tripped

        return self._transact(reset)

    def status(self, task_id: str | None = None) -> Status:
        """Show each budget's use. The loop budgets are those of `task_id`, or of the latest spawn.

        A governor that was given no policy shows the one last used in this registry.
        """
        name = None if task_id is None else checked_name({"task_id": task_id}, "task_id")
        if not self._is_installed():
            nobody = Candidate(name or "", "", "", None, {})
            unused = Tally().usage(self.policy, nobody, nobody.family, self.registry.now())
            return status_of(self.policy, unused, 0, 0, None)

        def look(tx: Tx) -> Status | None:
            state = GovernorState.stored(tx)
            return self._status(name, state) if state.is_up_to_date() else None

        return self.registry.core.read(look) or self._transact(partial(self._status, name))

    def replay(self, policy: Policy | None = None) -> list[tuple[Decision, Decision]]:
        """Pair each recorded decision with the one that `policy`, by default ours, would make."""
        return list(self.iter_replay(policy))

    def iter_replay(self, policy: Policy | None = None) -> Iterator[tuple[Decision, Decision]]:
        """Yield what `replay` would return."""
        return replay((record for _, record in self._log()), policy or self.policy)

    def _log(self, after: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
        read = self.registry.core.read
        while self._is_installed() and (page := read(partial(tables.records, after=after))):
            yield from page
            after = page[-1][0]

    def _answer(
        self, raw: object, work: Callable[[GovernorState, Candidate], Decision], *, record: bool
    ) -> Decision:
        try:
            candidate = parse(raw, ambient_parent())
        except Exception as error:
            return self._refuse(partial(bad_candidate, raw, error), record=record)
        try:
            return self._transact(lambda state: work(state, candidate))
        except Exception as error:
            record = record and not isinstance(error, RegistryBusy)
            return self._refuse(partial(governor_error, candidate, error), record=record)

    def _take_next(self) -> Decision | None:
        taken: list[Candidate] = []

        def take(state: GovernorState) -> Decision | None:
            if (entry := waiting.head(state.tx)) is None:
                return None
            try:
                taken.append(entry.candidate())
            except BadInput as error:
                decision = _recorded(partial(bad_candidate, None, error), state.tx)
            else:
                decision = self._admit(state, taken[-1])
            if not keeps_its_place(decision):
                waiting.remove(state.tx, entry)
            return decision

        try:
            return self._transact(take)
        except Exception as error:
            refusal = partial(governor_error, taken[-1] if taken else None, error)
            return self._refuse(refusal, record=not isinstance(error, RegistryBusy))

    def _admit(self, state: GovernorState, candidate: Candidate) -> Decision:
        now, state.policy = state.tx.now, self.policy
        was_tripped = state.tripped_at is not None and not has_cooled(
            self.policy, state.tripped_at, now
        )
        decision = _consider(self.policy, state, candidate)
        if decision.decision == "ALLOW":
            job = NewJob.of(self._spec, data=candidate.fields)
            job = attrs.evolve(job, origin=candidate.parent, reserved=self._reserve)
            state.spend(candidate, str(decision.family), job)
            decision = attrs.evolve(decision, job_id=job.id)
        if decision.decision == "TRIP" and not was_tripped:
            state.clear_samples(now)
        tables.record(state.tx, journal.to_record(decision, now))
        return decision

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

    def _status(self, task_id: str | None, state: GovernorState) -> Status:
        policy = self.policy if self._has_own_policy else state.policy
        if task_id:
            usage = state.usage(policy, task_id, state.family(task_id, None))
        else:
            usage = state.usage(policy, *state.last_spawned() or ("", ""))
        try:
            entry = waiting.head(state.tx)
            next = _consider(policy, state, entry.candidate()) if entry else None
        except BadInput as error:
            next = bad_candidate(None, error, state.tx.now)
        return status_of(policy, usage, state.spawns, waiting.length(state.tx), next)

    def _transact(self, work: Callable[[GovernorState], T]) -> T:
        def run(tx: Tx) -> T:
            with GovernorState.open(tx) as state:
                return work(state)

        return self._write(run)

    def _write(self, work: Callable[[Tx], T]) -> T:
        if not self._is_installed():
            self.registry.core.write(
                lambda tx: install(tx, "governor", tables.VERSION, tables.SCHEMA)
            )
        return self.registry.core.write(work)

    def _is_installed(self) -> bool:
        """Say whether the governor's tables are there. Only a write creates them."""
        self._installed = self._installed or self.registry.core.read(
            lambda tx: is_installed(tx, "governor", tables.VERSION)
        )
        return self._installed


def _consider(policy: Policy, state: GovernorState, candidate: Candidate) -> Decision:
    family = state.family(candidate.task_id, candidate.parent)
    usage = state.usage(policy, candidate.task_id, family, candidate.identity)
    return decide(
        policy, candidate, attrs.evolve(usage, is_closed=state.is_closed(candidate.parent))
    )


def _recorded(refusal_at: Callable[[float], Decision], tx: Tx) -> Decision:
    tx.lock("governor")
    refusal = refusal_at(tx.now)
    tables.record(tx, journal.to_record(refusal, tx.now))
    return refusal


def keeps_its_place(decision: Decision) -> bool:
    return decision.decision in ("QUEUE", "TRIP") or decision.reason == "GOVERNOR_ERROR"
