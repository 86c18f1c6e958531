"""`check_handlers`: a table's handlers, with faults at their visits and at their agents' turns."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import attrs

from mam_fsm.agents.turn import Report, Role
from mam_fsm.errors import AgentError, InvalidTransition
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, changes
from mam_fsm.registry.ownership import Ownership
from mam_fsm.running import handlers as handling
from mam_fsm.running.handlers import Action
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Runtime, Threads, drive, is_coroutine_function
from mam_fsm.running.visit_state import VisitState
from mam_fsm.testing.fakes import FAULTS, ScriptedAgent, pass_deadline
from mam_fsm.testing.harness import Faults, Harness, Point, Trial
from mam_fsm.text import describe, one_line

Handlers = Mapping[Any, Any]

_FAULTS: Faults = {
    "visit": {
        "exception": "the handler raises before it has done anything",
        "owner_lost": "the owner dies just as the handler returns",
        "timeout": "a clock falls due as the handler starts",
        "cancel": "someone cancels the job as the handler starts",
    },
    "turn": {
        **{kind: FAULTS[kind] for kind in ("no", "injection_failed", "agent_exited", "bad_report")},
        "usage_limit": "the agent is at a usage limit",
        "hang": "the agent works until a clock falls due",
    },
}
#: After this many steps, a `WAIT` is left only by a clock.
_MOST_STEPS = 500
_ID = "job"


def check_handlers(
    spec: Spec,
    handlers: Handlers | Callable[[], Handlers],
    *,
    data: Mapping[str, object] | None = None,
    without: Collection[str] = (),
    timeout: float = 30,
) -> int:
    """Run a job on `spec` for each fault at each point. Raise `LoopFailed` if one is mishandled.

    Each run has a new registry on a fake clock. A scripted agent stands in for whichever one a
    handler asks, and a `WAIT` is left by the shortest way to a success. If `handlers` is a
    function, it is called for each new owner, as in a new process. Returns the number of runs.

    `data` is the job's. `without` names faults to leave out. `timeout` bounds one run, in real
    seconds.
    """
    __tracebackhide__ = True  # for pytest: the story is the report
    make = handlers if callable(handlers) else lambda: handlers
    harness = Harness(partial(_HandlersRun, spec, make, data), _FAULTS, without, timeout)
    harness.search(combinations=0)
    return len(harness.trials)


class _Planted(RuntimeError):
    """The fault `exception`, which is not the handler's mistake."""


class _HandlersRun:
    """A table's handlers in one trial: a runner for each new owner of the job, and their rules."""

    def __init__(
        self,
        spec: Spec,
        make: Callable[[], Handlers],
        data: Mapping[str, object] | None,
        trial: Trial,
    ) -> None:
        self._spec, self._make, self._trial, self._reg = spec, make, trial, trial.registry
        #: The fault at the last turn of each role in each state, if there was one.
        self._last_faults: dict[Point, str] = {}
        self._crashes: list[str] = []
        if not trial.plan:  # handlers that do not fit the spec are bad input, and have no story
            handling.Program.with_every_state(spec, self._actions())
        self._reg.create(spec, _ID, data)
        trial.resources.callback(self._stop_blocked_handler)

    def _actions(self) -> dict[str, Action | None]:
        from mam_fsm.aio import Registry as AsyncRegistry

        return handling.as_actions(self._make(), self._spec, self._reg, AsyncRegistry(self._reg))

    def _stop_blocked_handler(self) -> None:
        if self._reg.get(_ID).outcome is None:
            self._reg.cancel(_ID, tree=True)

    def run(self) -> None:
        if not any(map(is_coroutine_function, self._make().values())):
            drive(self._run_to_end(Threads()))
            return
        import asyncio

        from mam_fsm.aio.runtime import Pool, Tasks

        async def on_a_loop() -> None:
            await self._run_to_end(Tasks(Pool()))

        asyncio.run(on_a_loop())

    async def _run_to_end(self, runtime: Runtime) -> None:
        actions = None
        while (job := self._reg.get(_ID)).outcome is None and not self._trial.stopped:
            if actions is None or job.reason == "owner_lost":
                given = self._actions()
                actions = {state: a and self._with_faults(a) for state, a in given.items()}
            if actions[job.state] is None:
                self._leave_wait(job)
                continue
            ownership = Ownership(self._reg.core)
            ownership.take(lambda tx, owner: changes.own(tx, changes.settled(tx, _ID), owner))
            program = handling.Program.with_every_state(self._spec, actions)
            await Runner(ownership, program).run_and_leave(runtime)

    def _leave_wait(self, job: Job) -> None:
        at = self._spec.position(job.state)
        ends = (state.name for state in self._spec.states if state.outcome == "success")
        route = min(
            filter(None, (self._spec.route(at, end, ()) for end in ends)), key=len, default=()
        )
        if route[:1] in ((), ("timeout",)) or job.version > _MOST_STEPS:
            pass_deadline(self._trial.clock, job)
        else:
            self._last_faults.clear()  # the event stands for a person who accepts the work
            self._reg.send(_ID, route[0])

    def _with_faults(self, action: Action) -> Action:
        return attrs.evolve(action, call=partial(self._call_handler, action))

    async def _call_handler(self, action: Action, runtime: Runtime, visit: VisitState) -> object:
        fault = self._trial.reach(Point("visit", state=visit.row.state), _ID)
        if fault == "exception":
            raise _Planted("a scripted failure")
        if fault == "timeout":
            pass_deadline(self._trial.clock, visit.job)
        if fault == "cancel":
            self._reg.cancel(_ID)
        visit.ask = partial(self._ask, visit, visit.ask)  # type: ignore[method-assign]
        try:
            answer = await action.call(runtime, visit)
        except (AgentError, InvalidTransition):
            raise
        except Exception as error:
            self._crashes.append(f"The handler of {visit.row.state} raises {error!r}.")
            raise
        if fault == "owner_lost" and visit.ownership.sign_of_life:
            visit.ownership.sign_of_life.drop()
        return answer

    async def _ask(
        self,
        visit: VisitState,
        ask: Callable[..., Awaitable[dict[str, Report]]],
        runtime: Runtime,
        agents: Mapping[str, object],
        prompt: str,
        role: Role,
        allow_async: bool,
        returns: object = None,
        **options: Any,
    ) -> dict[str, Report]:
        scripted = {name: ScriptedAgent(self._next_step(visit, role)) for name in agents}
        # Each scripted turn is a point for a fault, so no stored answer may stand in for one.
        options["key"] = os.urandom(8).hex()
        return await ask(runtime, scripted, prompt, role, allow_async, returns, **options)

    def _next_step(self, visit: VisitState, role: Role) -> str:
        series = Point("turn", role, visit.row.state)
        step = self._trial.reach(series, _ID)
        self._last_faults.pop(series, None)
        if step != "yes":
            self._last_faults[series] = step
        if step != "hang":
            return step
        # The script's own "hang" would go on until the job has ended, and not just this visit.
        pass_deadline(self._trial.clock, visit.job)
        return "yes"

    def problems(self) -> Iterator[tuple[str, str]]:
        trial = self._trial
        for crash in self._crashes:
            yield "mistake", crash
        if trial.stopped:
            yield "never_stops", f"The job's run does not end: {trial.stopped}."
        if trial.error is not None:
            yield "mistake", f"The job's run raises {one_line(describe(trial.error))}."
        for step in self._reg.history(_ID):
            detail = step.detail or ""
            if step.reason in ("exception", "abandoned") and _Planted.__name__ not in detail:
                yield "mistake", f"The handler of {step.src} goes wrong: {one_line(detail)}."
        if self._reg.get(_ID).outcome == "success":
            for series, kind in self._last_faults.items():
                where = f"at the {series.role}'s last turn in {series.state}"
                yield "false_success", f"The job succeeds, though {where} {_FAULTS['turn'][kind]}."

    def ending(self) -> list[str]:
        return []
