"""Fitting the standard handlers to a job: which states each has, and what is stored beside them."""

import logging
from collections.abc import Collection, Mapping
from functools import partial

import attrs

from mam_fsm import specs
from mam_fsm.delegation import briefs, terms
from mam_fsm.delegation.standard import StandardHandlers
from mam_fsm.delegation.team import Team, lengthened
from mam_fsm.errors import AgentError, BadInput, SpecError
from mam_fsm.machine import Spec
from mam_fsm.machine.spec import verify
from mam_fsm.machine.verifier import proofs_in_words
from mam_fsm.registry import changes, creating, log, stored_specs, turns
from mam_fsm.registry.core import Core
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row, read_data, read_memo
from mam_fsm.running.handlers import Action, Program
from mam_fsm.running.runtime import Runtime
from mam_fsm.running.visit import AsyncVisit, Visit
from mam_fsm.running.visit_state import Step, VisitState, as_message, name_of
from mam_fsm.text import counted, fit, one_line
from mam_fsm.worktrees import Worktrees
from mam_fsm.worktrees.job import has_passed

logger = logging.getLogger("mam_fsm")

#: How long a job is paused at a usage limit that tells no time, if its table has no backoff.
_UNTOLD_RESET = 900
#: How many bytes of an earlier try's objections a retry is given.
_OBJECTIONS_KEPT = 64 * 1024


class Delegation(Program):
    """A team at work on one job. `own` are the caller's handlers, where None is a `WAIT`.

    The standard handlers follow a spec's events, whatever its states are called. `start` is where
    they begin, if that is not the spec's initial state.
    """

    def __init__(
        self,
        spec: Spec,
        team: Team,
        task: str,
        own: Mapping[str, Action | None],
        start: str | None = None,
    ) -> None:
        edges = spec.table.edges

        def after(*events: str) -> set[str]:
            return {edges[s][event].dst for s in edges for event in events if event in edges[s]}

        def having(*events: str) -> set[str]:
            return {state for state in edges if all(event in edges[state] for event in events)}

        reviews = having("approve", "revise") & after("review")
        has_checks = bool(team.validator or team.reviewers or (team.worktrees and reviews))
        finish = "review" if has_checks or after("review") & own.keys() else "complete"
        first = start or spec.initial
        # A state that only has `complete` or `approve` may be there for a person.
        after_own = {edge.dst for state in own for edge in edges.get(state, {}).values()}
        before_work = {first, *after("inject", "delivered", "revise"), *after_own}
        self._working = having("inject") | having("delivered") | (having(finish) & before_work)
        self._reviewing = reviews if has_checks else set()
        _check_runnable(spec, first, finish, has_checks, own, self._working)

        # A worker's turn is counted in the state that it has reached when its prompt is sent.
        asked_in = {first, *after("inject", "revise"), *after_own} - having("inject") - own.keys()
        self._turns_needed = {
            **dict.fromkeys(asked_in & self._working, 1),
            **dict.fromkeys(self._reviewing if team.reviewers else (), len(team.reviewers)),
        }
        self.handlers = StandardHandlers(team, task, finish)
        self._is_counted = not own
        states = frozenset(self._working | self._reviewing) - own.keys()
        standard = {
            **dict.fromkeys(having("continue") & after("owner_lost"), Action(_go_on)),
            **dict.fromkeys(having("continue") & after("agent_blocked"), Action(self._wait, True)),
            **dict.fromkeys(states, Action(self._work_or_review, raises=True, states=states)),
        }
        super().__init__(spec, {**standard, **own})
        if trees := team.worktrees:
            for state, action in self.actions.items():
                call = partial(self._in_worktree, trees, action, state in own)
                self.actions[state] = attrs.evolve(action, call=call)

    def narrowed(self, spec: Spec) -> Spec:
        """Fit a built-in lifecycle to the team. The turns that its maker gave it stay."""
        if not specs.is_lifecycle(spec):
            return spec
        reviewers = len(self.handlers.team.reviewers) if self._counts(spec) else None
        trees = self.handlers.team.worktrees
        # Set-up has a clock of its own in both states that run it. A table gets that time once.
        if trees and trees.recipe.setup and not spec.requires:
            more = dict.fromkeys((spec.initial, "reviewing"), trees.recipe.setup_timeout)
            spec = lengthened(spec, more)
        return specs.narrowed(spec, reviewers, self.handlers.finish == "review")

    def _counts(self, spec: Spec) -> bool:
        return self._is_counted and specs.is_lifecycle(spec) and not spec.table.is_counted

    def memo_of_narrowing(self) -> dict[str, object]:
        """Tell a retry that the turns are this team's, so that it is counted for its own."""
        return {"counted": True} if self._counts(self.spec) else {}

    def _spec_for(self, row: Row | None) -> Spec:
        return self.narrowed(self.spec) if row is None or changes.is_unbegun(row) else self.spec

    async def on_owned(self, runtime: Runtime, ownership: Ownership) -> None:
        await runtime.call(partial(terms.remember_checks, ownership, self.handlers.team))
        if changes.is_unbegun(ownership.row):
            await runtime.call(partial(self._narrow_stored_spec, ownership))

    def _narrow_stored_spec(self, ownership: Ownership) -> None:
        core, row = ownership.core, ownership.row
        if (spec := stored_specs.admit(self._spec_for(row))) != core.spec(row):
            memo = self.memo_of_narrowing()
            core.change(row.id, changes.replace_spec, ownership.token, spec, memo)
            row = ownership.refresh()
        self.spec = core.spec(row)
        if logger.isEnabledFor(logging.INFO):
            logger.info("job %s %s", row.id, "; ".join(proofs_in_words(verify(self.spec))))

    def why_too_few_turns(self, row: Row | None = None) -> str | None:
        """Say which state of a stored job, or of a new one, would refuse one of the team a turn."""
        spec = self._spec_for(row)
        for state, needed in sorted(self._turns_needed.items()) if spec.table.is_counted else ():
            if (turns := spec.state(state).turns or 0) >= needed:
                continue
            problem = f"its table has {counted(turns, 'turn')} in {state}, which is too few for"
            way_out = f"create the job from a table with turns={needed} there"
            if state not in self._reviewing:
                return f"{problem} the worker; {way_out}"
            if row and read_memo(row).get("counted"):
                way_out = "cancel and retry"
            fewer = counted(turns, "reviewer")
            return f"{problem} {counted(needed, 'reviewer')}; use {fewer}, or {way_out}"
        return None

    def why_not(self, row: Row) -> str | None:
        """Say why this team must not run a stored job."""
        team = self.handlers.team
        problem = briefs.why_not_to_start(row, team.worktrees is not None)
        if problem or row.outcome:
            return problem
        return self.why_too_few_turns(row) or terms.why_too_few_checks(row, team)

    def check_stored(self, row: Row) -> None:
        task = self.handlers.task
        # A live job with no task, such as a governor's spawn, gets this one when work begins.
        stored = read_data(row).get("task", None if row.outcome else task)
        if not isinstance(stored, str) or stored.strip() != task.strip():
            raise creating.is_another(row, f"its task is {one_line(repr(stored), 80)}")
        if problem := terms.why_elsewhere(row, self.handlers.team) or self.why_not(row):
            raise BadInput(f"job {row.id}: {problem}")

    def obstacle(self, core: Core, row: Row) -> str | None:
        panes = core.read(turns.open_addresses, row)
        if self.handlers.team.has_panes(panes):
            return None
        return f"is in the middle of a turn in {', '.join(panes)}; give that pane"

    async def _in_worktree(
        self, trees: Worktrees, action: Action, is_own: bool, runtime: Runtime, state: VisitState
    ) -> object:
        """Open and check the worktree where a table or a handler of the caller's would not."""
        visit = AsyncVisit(state, runtime, allow_async=True)
        if is_own and {"approve", "revise"} <= state.events.keys():
            if objection := await visit.call(lambda: trees.check(visit)):
                return Step("revise", detail=objection)
        elif is_own and (visit.state in self._working or not has_passed(state.row)):
            await visit.call(lambda: trees.open(visit))
        answer = await action.call(runtime, state)
        event = name_of(answer.event if isinstance(answer, Step) else answer)
        if isinstance(event, str) and event in state.events and not has_passed(state.row):
            # Whoever ends a waiting job will run no handler, so this is the last chance too.
            dst = state.state_after(event)
            is_last = dst in self.waits and event in ("review", "approve", "complete")
            is_last |= self.spec.state(dst).outcome == "success"
            if is_last and (objection := await visit.call(lambda: trees.check(visit))):
                if "revise" not in self.spec.table.edges.get(dst, {}):
                    raise AgentError("check_failed", objection)
                # The job keeps its owner through the person's review, to send the work back.
                state.states, state.unowned_in = [*state.states, dst], ()
                await visit.call(lambda: state.send(as_message(answer)))
                return Step("revise", detail=objection)
        return answer

    async def _wait(self, runtime: Runtime, visit: VisitState) -> object:
        return self.handlers.wait_for_person(Visit(visit, runtime, allow_async=False))

    async def _work_or_review(self, runtime: Runtime, visit: VisitState) -> object:
        if "task" not in visit.job.data or visit.row.retry_of:
            await runtime.call(partial(self._store_brief, visit))
        state, step = visit.row.state, visit.entered_by
        is_review = state in self._reviewing and (
            state not in self._working or (step is not None and step.event == "review")
        )
        handler = self.handlers.review if is_review else self.handlers.work
        try:
            return await handler(AsyncVisit(visit, runtime, allow_async=True))
        except AgentError as error:
            has_backoff = any(state.backoff for state in self.spec.states)
            if error.reason == "usage_limit" and error.retry_in is None and not has_backoff:
                error.retry_in = _UNTOLD_RESET
            raise

    def _store_brief(self, visit: VisitState) -> None:
        """Store what a later owner or a retry will need: the task, objections and messages."""
        core, data, memo = visit.ownership.core, visit.job.data, read_memo(visit.row)
        objections = memo.get("objections", [])
        for old in reversed(core.read(creating.earlier_tries, visit.row)):
            if old.outcome == "success":
                objections = []  # that try met them
            elif last := briefs.last_objections(core.read(log.entries, old)):
                objections = [fit(text, _OBJECTIONS_KEPT // len(last)) for text in last]
        messages = briefs.with_reports(memo.get("messages", []), data.get("result"))
        kept = {"objections": objections or None, "messages": messages or None}
        visit.change(changes.amend, {} if "task" in data else {"task": self.handlers.task}, kept)
        self.handlers.earlier_objections, self.handlers.messages = tuple(objections), messages


async def _go_on(runtime: Runtime, visit: VisitState) -> str:
    """The handler of a state where a job waits for its next owner."""
    return "continue"


def _check_runnable(
    spec: Spec, first: str, finish: str, has_checks: bool, own: Collection[str], working: set[str]
) -> None:
    """Follow a good run from its first state, and raise for an event that it would lack."""
    edges, state = spec.table.edges, first
    for event in ("inject", "delivered"):
        state = edges[state][event].dst if event in edges[state] else state
    if state in own or (state == first and state not in working and working):
        return
    needed = [(state, finish)]
    if has_checks and finish in edges[state] and (review := edges[state][finish].dst) not in own:
        needed += [(review, "approve"), (review, "revise")]
    for state, event in needed:
        if event == "complete" and event not in edges[state] and "review" in edges[state]:
            raise SpecError(
                f'spec "{spec.name}" has no "complete" in {state}, so it cannot succeed unchecked; '
                "give a validator or a reviewer, or see `retry --forget-checks`"
            )
        if event not in edges[state]:
            raise SpecError(
                f'spec "{spec.name}" has no "{event}" in {state}, so delegate cannot run it; '
                "give that state a handler, or use run"
            )
