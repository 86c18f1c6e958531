"""Trying a table's handlers against each fault, at each visit and at each agent's turn."""

import tempfile
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any

import attrs

from mam_fsm.agents.turn import Report, Role
from mam_fsm.errors import AgentError, InvalidTransition
from mam_fsm.machine import Spec
from mam_fsm.numbers import check_seconds
from mam_fsm.registry import Job, Registry, changes
from mam_fsm.registry.ownership import Ownership
from mam_fsm.running import handlers as handling
from mam_fsm.running.handlers import Action
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Runtime, Threads, drive, is_coroutine_function
from mam_fsm.running.visit import VisitState
from mam_fsm.testing.agent import FAULTS, ScriptedAgent, pass_deadline
from mam_fsm.testing.clock import FakeClock
from mam_fsm.testing.faults import allowed
from mam_fsm.testing.verdict import LoopFailed
from mam_fsm.text import duration, one_line

_AT_A_VISIT = {
    "exception": "the handler raises before it has done anything",
    "owner_lost": "the owner dies just as the handler returns",
    "timeout": "a clock falls due as the handler starts",
    "cancel": "someone cancels the job as the handler starts",
}
_AT_A_TURN = {
    **{kind: FAULTS[kind] for kind in ("no", "injection_failed", "agent_exited", "bad_report")},
    "usage_limit": "the agent is at a usage limit",
    "hang": "the agent works until a clock falls due",
}
#: A run with this many visits and turns is taken never to stop.
_MOST_POINTS = 500
_ID = "job"


def check_handlers(
    spec: Spec,
    handlers: Mapping[Any, Any] | Callable[[], Mapping[Any, Any]],
    *,
    data: Mapping[str, object] | None = None,
    without: Collection[str] = (),
    timeout: float = 30,
) -> int:
    """Run a job once for each fault at each point, and raise `LoopFailed` at the first mishandled.

    Each run has a new registry on a fake clock. A scripted agent stands in for whichever one a
    handler asks, and a `WAIT` is left by the shortest way to a success. If `handlers` is a
    function, it is called for each new owner, as in a new process. Returns the number of runs.

    `without` names faults to leave out. `timeout` bounds one run, in real seconds.
    """
    __tracebackhide__ = True  # for pytest: the story is the report
    check_seconds("timeout", timeout, above_zero=True, most=86400)
    kinds = allowed({**_AT_A_VISIT, **_AT_A_TURN}, without)
    make = handlers if callable(handlers) else lambda: handlers
    handling.Program.whole(spec, handling.as_actions(make(), spec, allow_async=True))
    healthy = _Trial(spec, make, data).play(timeout)
    plans = [
        (number, kind, is_lasting)
        for number, (_, is_turn) in enumerate(healthy.points)
        for kind in (_AT_A_TURN if is_turn else _AT_A_VISIT)
        if kind in kinds
        for is_lasting in (False, True)[: 1 + is_turn]
    ]
    for plan in plans:
        _Trial(spec, make, data, *plan).play(timeout)
    return 1 + len(plans)


class _Stop(BaseException):
    """Ends a handler from inside, past its `except Exception`."""


class _Planted(RuntimeError):
    """A fault of our own making."""


@attrs.define
class _Trial:
    """One run. The fault strikes at one point or, if it is lasting, at each like it from there."""

    spec: Spec
    make: Callable[[], Mapping[Any, Any]]
    data: Mapping[str, object] | None
    strikes_at: int = -1
    kind: str = ""
    is_lasting: bool = False
    #: What each point was, and whether it was an agent's turn.
    points: list[tuple[str, bool]] = attrs.Factory(list)
    #: The last answer that each role gave in each state, if that was no yes.
    unanswered: dict[str, str] = attrs.Factory(dict)
    problem: tuple[str, str] | None = None
    clock: FakeClock = attrs.Factory(FakeClock)
    reg: Registry = attrs.field(init=False)

    def play(self, timeout: float) -> "_Trial":
        __tracebackhide__ = True
        with (
            tempfile.TemporaryDirectory(prefix="mam-fsm-", ignore_cleanup_errors=True) as folder,
            Registry(folder, clock=self.clock) as self.reg,
        ):
            self.reg.create(self.spec, _ID, self.data)
            thread = threading.Thread(target=self._run, daemon=True)
            thread.start()
            thread.join(timeout)
            if thread.is_alive():
                self._blame("never_stops", f"it had not returned after {duration(timeout)}")
                self.reg.cancel(_ID, tree=True)
            self._judge(self.reg.get(_ID))
        return self

    def _run(self) -> None:
        if not any(map(is_coroutine_function, self.make().values())):
            drive(self._see_through(Threads()))
            return
        import asyncio

        from mam_fsm.aio.runtime import Pool, Tasks

        async def on_a_loop() -> None:
            await self._see_through(Tasks(Pool()))

        asyncio.run(on_a_loop())

    async def _see_through(self, runtime: Runtime) -> None:
        actions = None
        while (job := self.reg.get(_ID)).outcome is None and self.problem is None:
            if actions is None or job.reason == "owner_lost":
                given = handling.as_actions(self.make(), self.spec, allow_async=True)
                actions = {state: a and self._with_faults(a) for state, a in given.items()}
            if actions[job.state] is None:
                self._leave_wait(job)
                continue
            ownership = Ownership(self.reg.core)
            ownership.take(lambda tx, owner: changes.own(tx, changes.settled(tx, _ID), owner))
            program = handling.Program.whole(self.spec, actions)
            await Runner(ownership, program).run_and_leave(runtime)

    def _leave_wait(self, job: Job) -> None:
        at = self.spec.position(job.state)
        ends = (state.name for state in self.spec.states if state.outcome == "success")
        route = min(
            filter(None, (self.spec.route(at, end, ()) for end in ends)), key=len, default=()
        )
        if route[:1] in ((), ("timeout",)) or job.version > _MOST_POINTS:
            pass_deadline(self.clock, job)
        else:
            self.unanswered.clear()  # a person has looked
            self.reg.send(_ID, route[0])

    def _with_faults(self, action: Action) -> Action:
        return attrs.evolve(action, call=partial(self._call_handler, action))

    def _reach(self, where: str, is_turn: bool) -> str | None:
        self.points.append((where, is_turn))
        if len(self.points) > _MOST_POINTS:
            self._blame("never_stops", "it keeps trying, with no limit")
        if self.problem:
            raise _Stop
        number = len(self.points) - 1
        is_like = 0 <= self.strikes_at <= number and self.points[self.strikes_at][0] == where
        return self.kind if number == self.strikes_at or (self.is_lasting and is_like) else None

    async def _call_handler(self, action: Action, runtime: Runtime, visit: VisitState) -> object:
        fault = self._reach(f"the handler of {visit.row.state}", is_turn=False)
        if fault == "exception":
            raise _Planted("a scripted failure")
        if fault == "timeout":
            pass_deadline(self.clock, visit.job)
        if fault == "cancel":
            self.reg.cancel(_ID)
        visit.ask = partial(self._ask, visit, visit.ask)  # type: ignore[method-assign]
        try:
            answer = await action.call(runtime, visit)
        except (AgentError, InvalidTransition):
            raise
        except Exception as error:
            self._blame("mistake", f"the handler of {visit.row.state} raised {error!r}")
            raise
        if fault == "owner_lost" and visit.ownership.sign_of_life:
            visit.ownership.sign_of_life.drop()
        return answer

    async def _ask(
        self,
        visit: VisitState,
        ask: Callable[..., Awaitable[Report]],
        runtime: Runtime,
        _agent: object,
        prompt: str,
        role: Role,
        *,
        allow_async: bool,
    ) -> Report:
        where = f"the {role}'s turn in {visit.row.state}"
        fault = self._reach(where, is_turn=True)
        self.unanswered.pop(where, None)
        if fault:
            self.unanswered[where] = _AT_A_TURN[fault]
        if fault == "hang":
            pass_deadline(self.clock, visit.job)
        step = AgentError(fault, _AT_A_TURN[fault], 60) if fault == "usage_limit" else fault
        agent = ScriptedAgent("yes" if fault == "hang" else step or "yes")
        return await ask(runtime, agent, prompt, role, allow_async=allow_async)

    def _blame(self, rule: str, words: str) -> None:
        self.problem = self.problem or (rule, words)

    def _judge(self, job: Job) -> None:
        __tracebackhide__ = True
        history = self.reg.history(_ID)
        for step in history:
            is_ours = "_Planted" in (step.detail or "")
            if step.reason in ("exception", "abandoned") and not is_ours:
                self._blame("mistake", f"in {step.src}: {one_line(step.detail or '')}")
        for where, what in self.unanswered.items() if job.outcome == "success" else ():
            self._blame("false_success", f"the job succeeded, though at {where} {what}")
        if self.problem is None:
            return
        rule, words = self.problem
        fault = "With no fault"
        if self.kind:
            when = "From" if self.is_lasting else "At"
            what = {**_AT_A_VISIT, **_AT_A_TURN}[self.kind]
            fault = f"{when} {self.points[self.strikes_at][0]}, {what}"
        steps = [f"  {step.src} -{step.event}-> {step.dst}" for step in history[:24]]
        story = "\n".join([f"{fault}. Then {words}.", *steps])
        raise LoopFailed(story, rule, (self.kind,) * bool(self.kind), ())
