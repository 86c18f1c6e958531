"""`check_handlers`: a table's handlers, with faults at their visits and at their agents' turns."""

import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import attrs
import orjson

from mam_fsm.agents.turn import VERDICTS, Report, Role, Turn
from mam_fsm.errors import AgentError, BadInput, InvalidTransition
from mam_fsm.machine import Spec, parts
from mam_fsm.numbers import check_count
from mam_fsm.registry import Job, JobFailed, changes
from mam_fsm.registry.ownership import Ownership
from mam_fsm.running.adapters import as_agent
from mam_fsm.running.handlers import Action, Actions, Program, as_actions, stand_in
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Runtime, Threads, drive, is_coroutine_function
from mam_fsm.running.visit_state import VisitState, name_of
from mam_fsm.testing.fakes import FAULTS, ScriptedAgent, pass_deadline
from mam_fsm.testing.harness import Faults, Harness, LoopFailed, Point, Trial
from mam_fsm.text import abridged, describe, one_line, quoted, suggest

Answers = Mapping[Any, object] | Callable[[Turn], object]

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
#: How many pairs of faults are tried, at most, to reach a handler that no single fault reaches.
_MOST_COMBINATIONS = 300
_ID = "job"


def check_handlers(
    spec: Spec,
    handlers: Mapping[Any, Any] | Callable[[], Mapping[Any, Any]],
    *,
    data: Mapping[str, object] | None = None,
    answers: Answers | None = None,
    without: Collection[str] = (),
    timeout: float = 30,
) -> int:
    """Run a job on `spec` for each fault at each point. Raise `LoopFailed` if one is mishandled.

    Each run has a new registry on a fake clock. A scripted agent stands in for whichever one a
    handler asks, and a `WAIT` is left by each of its events. The run with no fault must succeed,
    and some run must call each handler. Returns the number of runs.

    Args:
        spec: The job's table.
        handlers: As for `run`, or a function that makes them for each new owner.
        data: The job's data.
        answers: What an agent that says yes answers, by state or as a function of its `Turn`:
            text, a `Report`, or a value for `returns=`.
        without: The faults to leave out.
        timeout: The real seconds that one run may take.
    """
    __tracebackhide__ = True  # for pytest: the story is the report
    specs = list(_with_descendants(spec))
    if answers is not None and not callable(answers):
        answers = _by_state(answers, [state for each in specs for state in each.table.live])
    make = handlers if callable(handlers) else lambda: handlers
    called: dict[str, bool] = {}
    events = {e.event: f'"{e.event}" is sent' for each in specs for e in each.edges}
    subject = partial(_HandlersRun, specs, make, data, answers or {}, called)
    harness = Harness(subject, {"wait": events, **_FAULTS}, without, timeout)
    harness.search(_MOST_COMBINATIONS, is_enough=lambda: all(called.values()))
    if unreached := [name for name, was_called in called.items() if not was_called]:
        raise LoopFailed(
            f"None of {len(harness.trials)} runs calls the handler of {abridged(unreached)}. "
            "Give answers= or data= that lead there, or check it apart and give WAIT for it here.",
            "never_called",
            (),
            (),
        )
    return len(harness.trials)


def _with_descendants(spec: Spec) -> Iterator[Spec]:
    yield spec
    for state in spec.states:
        if state.each:
            yield from _with_descendants(state.each)


def _by_state(answers: object, states: list[str]) -> dict[str, object]:
    if not isinstance(answers, Mapping):
        raise BadInput(f"answers must be a dict by state, or a function, not {answers!r:.80}")
    for state in map(name_of, answers):
        if state not in states:
            raise BadInput(f"answers names no state with {quoted(state)}; {suggest(state, states)}")
    return {name_of(state): answer for state, answer in answers.items()}


def _say_yes(answer: Any, turn: Turn) -> Report:
    answer = answer(turn) if callable(answer) else answer
    if isinstance(answer, Report):
        return answer
    if not isinstance(answer, str):
        answer = orjson.dumps(answer, lambda model: model.model_dump(mode="json")).decode()
    return Report(VERDICTS[turn.role][0], answer)


class _Planted(RuntimeError):
    """The fault `exception`, which is not the handler's mistake."""


#: A handler that lets one of these out has passed on a fault, and has made no mistake.
_PASSED_ON = (AgentError, InvalidTransition, JobFailed, _Planted)


class _Request(NamedTuple):
    """One call of `ask` or `ask_all`, or one child of `each`."""

    state: str
    visit: int
    #: "worker", "reviewer" or "child".
    role: str
    prompt: object
    #: What went wrong, in words, or nothing.
    fault: str
    #: Whether a yes here says that some work is good, as a review or a typed choice can.
    judges: bool = False


def _unsupported(requests: list[_Request]) -> Iterator[_Request]:
    """Yield the failed requests that a job's success has passed over.

    Only the last request of each role in each state counts, and a failed candidate beside a good
    one does not. Workers of one visit are candidates if they share a prompt, or are judged.
    """
    makers = [(r.state, r.visit) for r in requests if r.role != "reviewer"]
    has_candidates = len(set(makers)) < len(makers)
    is_judged = any(r.judges and not r.fault for r in requests)
    for last in {(r.state, r.role): r for r in requests}.values():
        good = [r.prompt for r in requests if r[:3] == last[:3] and not r.fault]
        if last.fault and not (has_candidates and good and (is_judged or last.prompt in good)):
            yield last


@attrs.define(slots=False)
class _HandlersRun:
    """A table's handlers in one trial: a runner for each new owner of the job, and their rules."""

    #: The job's spec, and then those of its children.
    specs: list[Spec]
    make: Callable[[], Mapping[Any, Any]]
    data: Mapping[str, object] | None
    answers: Answers
    #: For each handler, whether any trial has called it.
    called: dict[str, bool]
    trial: Trial
    #: What each job has asked for since a person last accepted its work.
    requests: dict[str, list[_Request]] = attrs.Factory(dict)
    crashes: list[str] = attrs.Factory(list)

    def __attrs_post_init__(self) -> None:
        self.reg = self.trial.registry
        if not self.trial.plan:  # handlers that do not fit the spec are bad input, with no story
            self._program()
        self.reg.create(self.specs[0], _ID, self.data)
        self.trial.resources.callback(self._stop_blocked_handler)

    def _program(self) -> Program:
        from mam_fsm.aio import Registry as AsyncRegistry

        actions = as_actions(self.make(), self.specs[0], self.reg, AsyncRegistry(self.reg))
        return Program.with_every_state(self.specs[0], actions)

    def _stop_blocked_handler(self) -> None:
        if self.reg.get(_ID).outcome is None:
            self.reg.cancel(_ID, tree=True)

    def run(self) -> None:
        stand_in.set(self._with_faults)  # a trial has a context of its own
        if not any(map(is_coroutine_function, self.make().values())):
            drive(self._run_to_end(Threads()))
            return
        import asyncio

        from mam_fsm.aio.runtime import Pool, Tasks

        async def on_a_loop() -> None:
            await self._run_to_end(Tasks(Pool()))

        asyncio.run(on_a_loop())

    async def _run_to_end(self, runtime: Runtime) -> None:
        while self.reg.get(_ID).outcome is None and not self.trial.stopped:
            program, ownership = self._program(), Ownership(self.reg.core)
            ownership.take(lambda tx, owner: changes.own(tx, changes.settled(tx, _ID), owner))
            await Runner(ownership, program).run_and_leave(runtime)

    def _name(self, spec: Spec, state: str) -> str:
        return state if spec == self.specs[0] else f"{spec.name}'s {state}"

    def _with_faults(self, spec: Spec, actions: Actions) -> Actions:
        wrapped = dict.fromkeys(spec.table.live, Action(self._leave_wait))
        for state, action in actions.items():
            if action is not None:
                name = self._name(spec, " or ".join(action.states))
                self.called.setdefault(name, spec not in self.specs)
                wrapped[state] = attrs.evolve(action, call=partial(self._call, name, action))
        return wrapped

    async def _leave_wait(self, runtime: Runtime, visit: VisitState) -> None:
        """Send the event that the trial's plan names, or else the one that is nearest a success."""
        spec, job = visit.spec, visit.job
        ends = (state.name for state in spec.states if state.outcome == "success")
        routes = (spec.route(spec.position(job.state), end, ()) for end in ends)
        usual = min(filter(None, routes), key=len, default=["timeout"])[0]
        event = usual
        if others := tuple(e for e in visit.events if e not in (usual, "fail", *parts.FAULTS)):
            point = Point("wait", state=self._name(spec, job.state), events=others)
            planned = self.trial.reach(point, job.id)
            event = usual if planned == "yes" else planned
        if event == "timeout" or job.version > _MOST_STEPS:
            pass_deadline(self.trial.clock, job)
        else:
            self.requests.pop(job.id, None)  # the event stands for a person who accepts the work
            self.reg.send(job.id, event)
        visit.stop.set()

    async def _call(self, name: str, action: Action, runtime: Runtime, visit: VisitState) -> object:
        self.called[name], state = True, self._name(visit.spec, visit.row.state)
        if visit.ownership.core.location != self.reg.location:
            self.crashes.append("A handler runs a job in a real registry; use visit.registry.")
            raise _Planted("check_handlers runs no job outside its own registry")
        fault = self.trial.reach(Point("visit", state=state), visit.row.id)
        if fault == "exception":
            raise _Planted("a scripted failure")
        if fault == "timeout":
            pass_deadline(self.trial.clock, visit.job)
        if fault == "cancel":
            self.reg.cancel(visit.row.id)
        visit.ask = partial(self._ask, visit, visit.ask)  # type: ignore[method-assign]
        visit.each = partial(self._each, visit, visit.each)
        try:
            answer = await action.call(runtime, visit)
        except _PASSED_ON:
            raise
        except Exception as error:
            self.crashes.append(f"The handler of {state} raises {error!r}.")
            raise
        if fault == "owner_lost" and visit.ownership.sign_of_life:
            visit.ownership.sign_of_life.drop()
        return answer

    def _record(self, visit: VisitState, *request: Any) -> None:
        requests = self.requests.setdefault(visit.row.id, [])
        requests.append(_Request(visit.row.state, visit.number, *request))

    async def _each(
        self, visit: VisitState, each: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        check_count("concurrency", options["concurrency"], least=1)
        # One child at a time, so that every run meets the points in the same order.
        children = await each(*arguments, **options | {"concurrency": 1})
        for child in children:
            fault = "" if child.outcome == "success" else "none succeeds"
            self._record(visit, "child", None, fault)
        return children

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
        for agent in agents.values():  # no real agent is asked, but a real run would refuse these
            as_agent(agent, allow_async=allow_async)
        point = Point("turn", role, self._name(visit.spec, visit.row.state))
        steps = {name: self.trial.reach(point, visit.row.id) for name in agents}
        fault = next((_FAULTS["turn"][step] for step in steps.values() if step != "yes"), "")
        self._record(visit, role, prompt, fault, role == "reviewer" or returns is not None)
        if "hang" in steps.values():
            # The script's own "hang" would go on until the job has ended, and not just this visit.
            pass_deadline(self.trial.clock, visit.job)
        answer = self.answers if callable(self.answers) else self.answers.get(visit.row.state, "")
        scripted = {
            name: partial(_say_yes, answer) if step in ("yes", "hang") else ScriptedAgent(step)
            for name, step in steps.items()
        }
        # Each scripted turn is a point for a fault, so no stored answer may stand in for one.
        key = options.get("key")
        if key is None or (key and isinstance(key, str)):  # `ask` refuses any other key
            options["key"] = os.urandom(8).hex()
        return await ask(runtime, scripted, prompt, role, allow_async, returns, **options)

    def problems(self) -> Iterator[tuple[str, str]]:
        trial = self.trial
        for crash in self.crashes:
            yield "mistake", crash
        if trial.stopped:
            yield "never_stops", f"The job's run does not end: {trial.stopped}."
        if trial.error is not None:
            yield "mistake", f"The job's run raises {one_line(describe(trial.error))}."
        for step in trial.transitions:
            detail = step.detail or ""
            is_passed_on = any(kind.__name__ in detail for kind in (JobFailed, _Planted))
            if step.reason in ("exception", "abandoned") and not is_passed_on:
                yield "mistake", f"The handler of {step.src} goes wrong: {one_line(detail)}."
        for job in trial.jobs:
            yield from self._wrong_end(job)

    def _wrong_end(self, job: Job) -> Iterator[tuple[str, str]]:
        name = self.trial.job_name(job.id)
        if job.outcome == "success":
            for last in _unsupported(self.requests.get(job.id, [])):
                where = (
                    "of its children" if last.role == "child" else f"at the {last.role}'s last turn"
                )
                words = f"{name} succeeds, though {where} in {last.state} {last.fault}."
                yield "false_success", words[0].upper() + words[1:]
        elif job.id == _ID and not self.trial.plan:
            why = one_line(": ".join(filter(None, (job.reason, job.detail))))
            advice = "If a handler needs real answers, give answers=."
            yield "never_succeeds", f"With no fault, {name} ends as {job.state} ({why}). {advice}"

    def ending(self) -> list[str]:
        return []
