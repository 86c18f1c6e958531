"""One agent's turn, from reserving the agent to storing its answer.

Each turn runs in a task of its own, so that no agent can hold up the handler that asked.
"""

import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import attrs

from mam_fsm import inside
from mam_fsm.agents import reports, typed, verdicts
from mam_fsm.agents.turn import VERDICTS, Agent, JobLink, Report, Resumption, Role, Turn
from mam_fsm.errors import AgentError, BadInput, InvalidTransition, MamError
from mam_fsm.numbers import MAX_DEADLINE
from mam_fsm.registry import limits, log, passwords, printed, turns
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.turns import Earlier, TurnRef
from mam_fsm.running.adapters import as_base_agent, blocks, is_async
from mam_fsm.running.runtime import Flag, Runtime, exiting_if_forked
from mam_fsm.specs import PAUSES
from mam_fsm.text import MIB, fit, one_line, traced
from mam_fsm.usage import Usage

logger = logging.getLogger("mam_fsm")

PROMPT_LIMIT = MIB
#: How long a cancelled coroutine may take over its `finally`, before it is left behind.
_TIDY_UP = 1.0
_INTERRUPTED = (
    "An earlier try at this request was interrupted, and may have left part of the work done. "
    "Look at what is there, and finish it.\n\n"
)


def check_request(prompt: object, role: object = "worker", what: str = "the prompt") -> None:
    verdicts.check_role(role)
    if not isinstance(prompt, str) or not prompt.strip():
        raise BadInput(f"{what} must be text that is not blank, not {prompt!r:.80}")
    if (size := len(prompt.encode(errors="replace"))) > PROMPT_LIMIT:
        raise BadInput(f"{what} is too large: {size:,} bytes, and the limit is 1 MiB")


@attrs.frozen
class Request:
    """What an agent is to be asked. `Visit.ask` says what most of these mean."""

    agent: Agent
    prompt: str
    role: Role
    round: int
    #: What messages call the agent.
    name: str
    session: str | None
    folder: Path | None
    answer_type: typed.AnswerType | None
    #: These three are as in `TurnRef`.
    seat: str
    key: str
    answer_key: str | None
    #: An open turn of this request is picked up only if it began at this version or later.
    picks_up_since: int
    #: Called once the agent is free, and once it has the prompt.
    on_free: Callable[[], object]
    on_delivered: Callable[[], object]


class Asker(Protocol):
    """The visit that wants a turn, as it is now: the turn's own steps move it."""

    ownership: Ownership
    folder: Path | None
    checkout: Path | None
    env: Mapping[str, str | None]

    def seconds_left(self) -> float: ...

    @property
    def version(self) -> int | None: ...

    @property
    def events(self) -> Mapping[str, object]: ...

    @property
    def can_block(self) -> bool: ...


class AgentTurn(JobLink):
    """A turn that has been started. It is also what the agent knows as `turn.job`."""

    def __init__(self, runtime: Runtime, visit: Asker, request: Request) -> None:
        self.request, self._visit, self._agent = request, visit, as_base_agent(request.agent)
        self._ownership, self._core = visit.ownership, visit.ownership.core
        self._id = visit.ownership.row.id
        facts = {"seat": request.seat, "turn": os.urandom(4).hex(), "name": request.name}
        self._ref = TurnRef(
            visit.ownership.token, request.seat, request.key, request.answer_key, facts
        )
        self._recorder = printed.Recorder(self._core, self._id, facts["turn"])
        self._saved: dict[str, Any] = {}
        self._next_beat = 0.0
        self._is_counted = self._has_usage = self._has_cost = False
        self.stop = Flag()
        self.task = runtime.start(self._take, blocks=blocks(request.agent))

    async def _take(self, runtime: Runtime) -> Report:
        before = await runtime.call(self._look_back)
        turn = self._turn(before)
        with ExitStack() as reservations:
            with inside.entered(turn.variables()):
                await self._reserve(runtime, turn, reservations)
            if self.stop.is_set():
                raise AgentError("injection_failed", "stopped while waiting for the agent")
            await runtime.call(lambda: self._begin(turn, before))
            try:
                report = await self._ask_on_record(runtime, turn)
            except AgentError as error:
                fault = error
                if isinstance(fault.detail, str):  # a user's agent can raise anything
                    fault.detail = passwords.hidden(fault.detail)
                with suppress(MamError):  # the job's own step will meet the same trouble
                    await runtime.call(lambda: self._store_fault(fault))
                raise
            # The handler gets what is stored, so that a resumed handler writes the same prompts.
            if turn.schema is None or report.verdict == "failed":
                report = attrs.evolve(report, text=passwords.hidden(report.text))
            await runtime.call(lambda: self._store_report(report))
        return report

    def _look_back(self) -> Earlier:
        request, row = self.request, self._ownership.row
        before = self._core.read(turns.earlier, row, request.seat, request.key)
        if before.left_by not in (None, "dialog") and before.version < request.picks_up_since:
            before = self._core.read(turns.earlier, row, request.seat, None)
        may_have_prompt = self._agent.address() and before.saved.get("report")
        if before.left_by == "takeover" and may_have_prompt and not before.is_delivered:
            raise AgentError(
                "owner_lost",
                f"its owner went away while a prompt was on its way to {self._agent.address()}; "
                "the prompt may have arrived, so it is not sent again",
            )
        self._saved = dict(before.saved)
        return before

    def _turn(self, before: Earlier) -> Turn:
        request = self.request
        is_asked_again = before.left_by == "takeover" and self._agent.address() is None
        return Turn(
            _INTERRUPTED + request.prompt if is_asked_again else request.prompt,
            request.role,
            request.round,
            self._id,
            self.stop,
            folder=request.folder,
            checkout=self._visit.checkout if request.folder == self._visit.folder else None,
            env={
                **self._core.child_variables(),
                **self._visit.env,
                inside.CHECKED_JOB: " ".join([*inside.jobs_in_turn(), self._id]),
                inside.OWNER: None,
            },
            saved=before.saved,
            session=request.session,
            schema=request.answer_type.schema if request.answer_type else None,
            parse=request.answer_type.parse if request.answer_type else None,
            resumes=cast(Resumption | None, before.left_by),
            can_block=request.role == "worker" and self._visit.can_block,
            job=self,
        )

    async def _reserve(self, runtime: Runtime, turn: Turn, until_it_ends: ExitStack) -> None:
        """Wait until no other job has the agent, and keep others away."""
        agent, core = self._agent, self._core
        while True:
            with ExitStack() as for_job, ExitStack() as for_turn:
                with blame("injection_failed", self.request.name):
                    for_job.enter_context(_left_quietly(agent.reserve(turn), turn))
                    for_turn.enter_context(_left_quietly(agent.reserve_turn(turn), turn))
                # A dead owner holds no lock, but its pane is still at work for its job.
                busy_with = []
                if address := agent.address():
                    busy_with = await runtime.call(lambda: core.read(turns.jobs_at, address))
                if not (others := set(busy_with) - {turn.job_id}) or self.stop.is_set():
                    if turn.role == "worker":
                        self._ownership.hold(for_job.pop_all())
                    until_it_ends.push(for_job.pop_all())
                    until_it_ends.push(for_turn.pop_all())
                    return
            for other in others:
                with suppress(MamError):
                    await runtime.call(lambda: core.current(other))  # noqa: B023
            await runtime.wait([self.stop], 0.25)

    def _begin(self, turn: Turn, before: Earlier) -> None:
        """Pass the limits, and store the turn before its prompt is sent."""
        request, agent = self.request, self._agent
        request.on_free()
        # A pane that is picked up in mid-turn is sent nothing, so that is no new turn.
        goes_on = turn.resumes in ("takeover", "dialog") and agent.address()
        is_counted = agent.is_paid and not goes_on
        facts = {
            "role": request.role,
            "round": request.round,
            "agent": agent.label(),
            "address": agent.address(),
            "folder": request.folder and fit(str(request.folder), 8192),
            "resumes": turn.resumes,
        }
        counted = (agent.label(), agent.reported_usage()) if is_counted else None
        place = (self._id, self._visit.version, self._ref)
        self._core.attempt(turns.begin, *place, turn.prompt, facts, before, counted)
        self._is_counted = is_counted

    async def _ask_on_record(self, runtime: Runtime, turn: Turn) -> Report:
        try:
            return await self._ask(runtime, turn)
        finally:
            if self._recorder.writer:
                await runtime.call(self._recorder.close)

    async def _ask(self, runtime: Runtime, turn: Turn) -> Report:
        """Return the agent's report. A typed answer that does not fit gets one follow-up.

        The built-in agents ask their own follow-up and then raise, so they never get a second.
        """
        first = await self._exchange(runtime, turn)
        try:
            return self._fitting(first, turn)
        except verdicts.Unclear as doubt:
            if self.stop.is_set():
                raise
            await runtime.call(partial(self.note, f"Asked once more, because {doubt.detail}"))
            question = reports.second_question(turn, doubt, remembers=False)
        again = attrs.evolve(turn, prompt=question, resumes=None, saved=dict(self._saved))
        second = await self._exchange(runtime, again, is_follow_up=True)
        usage = first.usage + second.usage if first.usage and second.usage else None
        return self._fitting(attrs.evolve(second, usage=usage or first.usage or second.usage), turn)

    def _fitting(self, report: Report, turn: Turn) -> Report:
        if turn.schema is None or report.verdict == "failed":
            return report
        if report.verdict == "revise":
            words = f'the {self.request.name} says "revise" outside what the JSON Schema holds'
            raise verdicts.Unclear(words, report.text)
        with blame("agent_failed", self.request.name):
            read = typed.read(report.text, turn, f"the {self.request.name}'s answer")
        return attrs.evolve(read, usage=report.usage)

    async def _exchange(self, runtime: Runtime, turn: Turn, is_follow_up: bool = False) -> Report:
        agent, name = self.request.agent, self.request.name

        async def call(method: Callable[[Turn], Any], reason: str) -> Any:
            with inside.entered(turn.variables()), blame(reason, name):
                answer: Awaitable[object] = method(turn)
                return await runtime.resolve(answer)

        path = await call(agent.deliver, "injection_failed")
        try:
            if not is_follow_up:
                await runtime.call(lambda: self._store_delivery(path))
        except BaseException:
            # The agent has a prompt that nobody wants an answer to. Collecting interrupts it.
            self.stop.set()
            with suppress(Exception):
                await call(agent.collect, "agent_failed")
            raise
        answer = await call(agent.collect, "agent_failed")
        if isinstance(usage := getattr(answer, "usage", None), Usage):
            await runtime.call(lambda: self.spend(usage))
        return _checked(answer, turn, name)

    def _store_delivery(self, path: object) -> None:
        if path:
            self._core.change(self._id, turns.add_delivery, self._ref, fit(str(path), 8192))
        try:
            self.request.on_delivered()
        except InvalidTransition:
            self.stop.set()  # the visit is over, so `collect` is to interrupt the agent

    def _store_report(self, report: Report) -> None:
        if self.stop.is_set() and self.is_handed_on():
            return  # the agent may have given up, so the turn stays open
        facts = {"verdict": report.verdict, "usage": report.usage and attrs.asdict(report.usage)}
        ending = (self._visit.version, self._ref, report.text, facts)
        self._core.change(self._id, turns.add_report, *ending, is_wanted=not self.stop.is_set())
        if self._is_counted and not self._has_cost and self._core.read(limits.limits_money):
            words = (
                f"the {self.request.name} reported no cost, so the limit on money cannot count it"
            )
            self.note(words.capitalize())
            logger.warning("%s", words)

    def _store_fault(self, error: AgentError) -> None:
        if self.is_handed_on():
            return  # the turn stays open, as a death leaves it
        facts = {
            "reason": str(error.reason)[:200],
            "retry_in": error.retry_in and min(error.retry_in, MAX_DEADLINE),
            "left_by": self._left_by(error),
        }
        ending = (self._visit.version, self._ref, error.detail, facts)
        self._core.change(self._id, turns.add_fault, *ending, is_wanted=not self.stop.is_set())

    def _left_by(self, error: AgentError) -> Resumption | None:
        """Say why the turn is left unfinished, if a later one is to pick it up."""
        if self.stop.is_set():
            return None
        if error.reason == "agent_blocked" and self._visit.can_block:
            return "dialog"
        return "pause" if error.reason in PAUSES else None

    def save(self, facts: Mapping[str, Any]) -> None:
        whole = {**self._saved, **facts}
        self._core.change(self._id, turns.save, self._ref, facts, whole)
        self._saved = whole

    def note(self, text: str) -> None:
        self._core.change(self._id, log.add, "note", text)

    def record(self, text: str) -> None:
        self._recorder.add(text)

    def seconds_left(self) -> float:
        return self._visit.seconds_left()

    def beat(self) -> None:
        row = self._ownership.row
        heartbeat = self._core.spec(row).state(row.state).heartbeat
        if heartbeat is not None and time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + min(heartbeat / 20, 1)
            self._ownership.beat(self._visit.version)

    def is_handed_on(self) -> bool:
        return self._ownership.is_handing_on

    def spend(self, usage: Usage) -> None:
        self._core.spend(self._id, usage, int(self._is_counted and not self._has_usage))
        self._has_usage = True
        self._has_cost |= usage.usd is not None


async def stop_all(runtime: Runtime, started: Sequence[AgentTurn]) -> None:
    """Stop the agents that are still at work, and leave behind those that will not stop."""
    running = [turn for turn in started if not turn.task.finished.is_set()]
    for turn in running:
        turn.stop.set()
        turn.task.cancel()
    if running:
        await runtime.shield(_until_stopped(runtime, running))


async def _until_stopped(runtime: Runtime, running: Sequence[AgentTurn]) -> None:
    start = time.monotonic()
    for turn in running:
        agent = turn.request.agent
        limit = _TIDY_UP if is_async(agent) else as_base_agent(agent).stop_limit
        await runtime.wait([turn.task.finished], max(start + limit - time.monotonic(), 0))
        turn.task.cancel()


@contextmanager
def _left_quietly(reservation: AbstractContextManager[object], turn: Turn) -> Iterator[None]:
    """A fault in leaving a reservation must not hide how the turn or the job ended."""
    reservation.__enter__()
    try:
        yield
    finally:
        try:
            reservation.__exit__(None, None, None)
        except Exception:
            logger.warning("job %s: its %s was not released", turn.job_id, turn.role, exc_info=True)


@contextmanager
def blame(reason: str, name: str) -> Iterator[None]:
    """Turn whatever an agent's own code raises into an `AgentError`."""
    try:
        with exiting_if_forked():
            yield
    except (AgentError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise AgentError(reason, f"the {name} raised {traced(error)}") from error


def _checked(answer: object, turn: Turn, name: str) -> Report:
    # A typed answer comes with "done" or "failed" in either role, or with the role's own verdict.
    role = turn.role if turn.schema is None else "worker"
    if isinstance(answer, Report) and isinstance(answer.text, str):
        word = answer.verdict if isinstance(answer.verdict, str) else ""
        verdict = verdicts.verdict_of(word, role) or verdicts.verdict_of(word, turn.role)
        if verdict and isinstance(answer.usage, Usage | None):
            text = verdicts.whole(answer.text, f"the {name}'s answer")
            return Report(verdict, text, answer.usage)
    yes, no = VERDICTS[role]
    raise AgentError(
        "bad_report",
        f'the {name} must return Report("{yes}") or Report("{no}"), not {one_line(repr(answer))}',
    )
