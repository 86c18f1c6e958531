"""One agent's turn. It runs in a task of its own, so that no agent can hold its caller."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path

import attrs

from mam_fsm import inside
from mam_fsm.agents import verdicts
from mam_fsm.agents.turn import VERDICTS, Agent, Report, Resumption, Role, Turn
from mam_fsm.errors import AgentError, BadInput, MamError
from mam_fsm.registry import Entry, turns
from mam_fsm.registry.ownership import Ownership
from mam_fsm.running.adapters import as_base_agent, blocks, is_async
from mam_fsm.running.runtime import Flag, Runtime, exiting_if_forked
from mam_fsm.running.turn_records import Past, TurnRecord
from mam_fsm.text import MIB, fit, one_line, traced
from mam_fsm.usage import Usage

log = logging.getLogger("mam_fsm")

PROMPT_LIMIT = MIB
#: How long a cancelled coroutine may take over its `finally`, before it is left behind.
_TIDY_UP = 1.0
_INTERRUPTED = (
    "An earlier try at this request was interrupted, and may have left part of the work done. "
    "Look at what is there, and finish it.\n\n"
)


def check_request(prompt: object, role: object = "worker", what: str = "the prompt") -> None:
    if not isinstance(role, str) or role not in VERDICTS:
        raise BadInput(f'role must be "worker" or "reviewer", not {role!r}')
    if not isinstance(prompt, str) or not prompt.strip():
        raise BadInput(f"{what} must be text that is not blank, not {prompt!r:.80}")
    if (size := len(prompt.encode(errors="replace"))) > PROMPT_LIMIT:
        raise BadInput(f"{what} is too large: {size:,} bytes, and the limit is 1 MiB")


@attrs.frozen
class Request:
    """What an agent is to be asked."""

    agent: Agent
    prompt: str
    role: Role
    round: int
    #: The agent's place in the job. Turns in one seat share what the agent has saved.
    seat: str
    #: What messages call the agent.
    name: str
    #: If the seat's last turn had this key and was left unfinished, this one picks it up.
    key: str
    folder: Path | None = None
    can_block: bool = False
    #: False for a validator, which the limits do not count.
    is_agent: bool = True


class Stage(IntEnum):
    """How far a turn has come. It goes no further than its caller has allowed."""

    RESERVED = 0
    DELIVERED = 1
    REPORTED = 2


class AgentTurn:
    """A turn that has been started. `past` is its job's log so far."""

    def __init__(
        self, runtime: Runtime, ownership: Ownership, request: Request, past: Sequence[Entry]
    ) -> None:
        check_request(request.prompt, request.role)
        self.request, self._ownership = request, ownership
        self.stop = Flag()
        self._allowed = {stage: Flag() for stage in (Stage.DELIVERED, Stage.REPORTED)}
        self._reached = {stage: Flag() for stage in (Stage.RESERVED, Stage.DELIVERED)}
        self._version: int | None = None
        self._record: TurnRecord | None = None
        self._past = Past.of(past, request.seat)
        self.task = runtime.start(self._take, blocks=blocks(request.agent))

    def allow(self, stage: Stage, version: int | None) -> None:
        """Let it go as far as a stage, on behalf of the visit with this version."""
        self._version = version
        if self._record:
            self._record.version = version
        for step, flag in self._allowed.items():
            if step <= stage:
                flag.set()

    async def advance(
        self, runtime: Runtime, stage: Stage, version: int | None, stop: Flag
    ) -> bool:
        """Allow a stage and wait for it. Return False if `stop` came first, and raise its fault."""
        self.allow(stage, version)
        reached = self._reached.get(stage, self.task.finished)
        await runtime.wait([reached, self.task.finished, stop])
        if self.task.error is not None and not stop.is_set():
            raise self.task.error
        return not stop.is_set()

    @property
    def report(self) -> Report:
        assert self.task.value is not None
        return self.task.value

    async def _take(self, runtime: Runtime) -> Report:
        turn, record = self._prepare()
        with ExitStack() as reservations, inside.entered(turn.variables()):
            await self._reserve(runtime, turn, reservations)
            await self._wait_after(runtime, Stage.RESERVED)
            if self.stop.is_set():
                raise AgentError("injection_failed", "stopped while waiting for the agent")
            # A pane that is picked up in mid-turn is sent nothing, so that is no new turn.
            goes_on = (
                turn.resumes in ("takeover", "dialog")
                and as_base_agent(self.request.agent).address()
            )
            record.version = self._version
            is_counted = self.request.is_agent and not goes_on
            await runtime.call(lambda: record.begin(as_base_agent(self.request.agent), is_counted))
            try:
                report = await self._ask(runtime, turn, record)
            except AgentError as error:
                fault, left_by = error, self._left_by(error)
                with suppress(MamError):  # the job's own step will meet the same trouble
                    await runtime.call(lambda: record.failed(fault, left_by))
                raise
            await runtime.call(lambda: record.reported(report, not self.stop.is_set()))
        return report

    def _prepare(self) -> tuple[Turn, TurnRecord]:
        request, row = self.request, self._ownership.row
        with _blame("injection_failed", request.name):
            address = as_base_agent(request.agent).address()
        resumes = self._past.left_by(request.key, address)
        facts = {
            "turn": os.urandom(4).hex(),
            **{name: getattr(request, name) for name in ("seat", "role", "round", "key")},
            "address": address,
            "folder": request.folder and fit(str(request.folder), 8192),
            "resumes": resumes,
        }
        record = self._record = TurnRecord(self._ownership, request.name, facts)
        is_asked_again = resumes == "takeover" and address is None
        turn = Turn(
            _INTERRUPTED + request.prompt if is_asked_again else request.prompt,
            request.role,
            request.round,
            row.id,
            self.stop,
            folder=request.folder,
            env={
                **self._ownership.core.child_variables(),
                inside.CHECKED_JOB: " ".join([*inside.jobs_in_turn(), row.id]),
                inside.OWNER: None,
            },
            saved=self._past.saved,
            resumes=resumes,
            can_block=request.can_block,
            job=record,
        )
        return turn, record

    async def _reserve(self, runtime: Runtime, turn: Turn, until_it_ends: ExitStack) -> None:
        """Wait until no other job has the agent, and keep others away."""
        agent, core = as_base_agent(self.request.agent), self._ownership.core
        while True:
            with ExitStack() as for_job, ExitStack() as for_turn:
                with _blame("injection_failed", self.request.name):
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

    async def _ask(self, runtime: Runtime, turn: Turn, record: TurnRecord) -> Report:
        agent, name = self.request.agent, self.request.name
        with _blame("injection_failed", name):
            path = await runtime.resolve(agent.deliver(turn))
        try:
            if path:
                await runtime.call(lambda: record.delivered(fit(str(path), 8192)))
            await self._wait_after(runtime, Stage.DELIVERED)
        except BaseException:
            # The agent has a prompt that nobody wants an answer to. Collecting interrupts it.
            self.stop.set()
            with suppress(Exception):
                await runtime.resolve(agent.collect(turn))
            raise
        with _blame("agent_failed", name):
            answer = await runtime.resolve(agent.collect(turn))
        try:
            return _checked(answer, turn.role, name)
        except AgentError:
            if isinstance(usage := getattr(answer, "usage", None), Usage):
                await runtime.call(lambda: record.spend(usage))
            raise

    async def _wait_after(self, runtime: Runtime, stage: Stage) -> None:
        self._reached[stage].set()
        await runtime.wait([self._allowed[Stage(stage + 1)], self.stop])

    def _left_by(self, error: AgentError) -> Resumption | None:
        if self.stop.is_set():
            return None
        if error.reason == "agent_blocked" and self.request.can_block:
            return "dialog"
        return "pause" if error.reason == "usage_limit" else None


async def first_to_finish(
    runtime: Runtime, turns: Sequence[AgentTurn], stop: Flag
) -> AgentTurn | None:
    await runtime.wait([stop, *(turn.task.finished for turn in turns)])
    return None if stop.is_set() else next(t for t in turns if t.task.finished.is_set())


async def stop_all(runtime: Runtime, turns: Sequence[AgentTurn]) -> None:
    """Stop the agents that are still at work, and leave behind those that will not stop."""
    running = [turn for turn in turns if not turn.task.finished.is_set()]
    for turn in running:
        turn.stop.set()
        turn.task.cancel()
    start = time.monotonic()
    for turn in running:
        agent = turn.request.agent
        limit = _TIDY_UP if is_async(agent) else as_base_agent(agent).stop_limit
        await runtime.wait([turn.task.finished], max(start + limit - time.monotonic(), 0))
        turn.task.cancel()


def reported_failure(name: str, report: Report) -> AgentError:
    return AgentError(
        "agent_failed", f"the {name} reported failure: {report.text or '(no details)'}"
    )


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
            log.warning("job %s: its %s was not released", turn.job_id, turn.role, exc_info=True)


@contextmanager
def _blame(reason: str, name: str) -> Iterator[None]:
    """Turn whatever an agent's own code raises into an `AgentError`."""
    try:
        with exiting_if_forked():
            yield
    except (AgentError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise AgentError(reason, f"the {name} raised {traced(error)}") from error


def _checked(answer: object, role: Role, name: str) -> Report:
    if isinstance(answer, Report) and isinstance(answer.text, str):
        verdict = isinstance(answer.verdict, str) and verdicts.verdict_of(answer.verdict, role)
        if verdict and isinstance(answer.usage, Usage | None):
            return Report(verdict, fit(answer.text, verdicts.TEXT_LIMIT), answer.usage)
    yes, no = VERDICTS[role]
    raise AgentError(
        "bad_report",
        f'the {name} must return Report("{yes}") or Report("{no}"), not {one_line(repr(answer))}',
    )
