"""Turns under a job's deadline. Each agent runs in a thread, so none can hold its caller."""

import contextvars
import logging
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

import orjson

from mam_fsm.agents import verdicts
from mam_fsm.agents.turn import VERDICTS, Agent, AgentLike, Report, Turn
from mam_fsm.delegation.adapters import as_agent, extras
from mam_fsm.delegation.prompts import PROMPT_LIMIT
from mam_fsm.errors import AgentError, BadInput, InvalidTransition, JobFinished
from mam_fsm.registry import JobFailed, Scope
from mam_fsm.registry.inputs import DATA_LIMIT
from mam_fsm.text import fit, one_line, traced

log = logging.getLogger("mam_fsm")

#: Starts the note that says where a turn's report is expected.
REPORT_NOTE = "Report file: "


def ask(
    job: Scope, agent: AgentLike, prompt: str, role: str = "worker", *, round: int | None = None
) -> Report:
    """Give an agent one turn, and return its report.

    For a worker it sends `inject` and `delivered`, where the job's state has them. On any fault,
    a worker's `failed` included, the job has ended and `JobFailed` is raised. `round` is by
    default the number of workers' turns in this scope.
    """
    if not isinstance(job, Scope):
        raise BadInput(f"ask needs a scope, as in `with reg.job() as job`, not {job!r:.80}")
    return ask_all(job, {role: as_agent(agent)}, prompt, role, round)[role]


def ask_all(
    job: Scope, agents: Mapping[str, Agent], prompt: str, role: str, round: int | None = None
) -> dict[str, Report]:
    """Give agents, by name, the same turn in parallel. The first fault stops them all."""
    if role not in VERDICTS:
        raise BadInput(f'role must be "worker" or "reviewer", not {role!r}')
    check_prompt(prompt, "the prompt")
    if job._released:
        raise InvalidTransition(f"job {job.id}: cannot ask; it was released, so own it again")
    _check_live(job)
    job._rounds += role == "worker"
    round = max(job._rounds, 1) if round is None else round

    finished: queue.SimpleQueue[_Run | None] = queue.SimpleQueue()
    runs = [
        _Run(job, name, agent, Turn(prompt, role, round, job.id), finished)
        for name, agent in agents.items()
    ]
    got: dict[str, Report] = {}
    try:
        with job.on_end(lambda: finished.put(None)):
            for run in runs:
                run.start()
            for _ in runs:
                done = finished.get()
                if done is None:
                    break
                if done.report is None or done.report.verdict == "failed":
                    _fail(job, done, got)
                got[done.name] = done.report
    finally:
        _stop(runs)
    if job.outcome and (late := {run.name: run.report for run in runs if run.report}):
        job.registry.note(job.id, f"Reported as the job ended:\n{transcript(late)}")
    _check_live(job)
    if len(got) < len(runs):
        _end(job, "exception", "its turn was stopped because the registry could not be reached")
    return {name: got[name] for name in agents}


def check_prompt(prompt: object, what: str) -> None:
    if not isinstance(prompt, str) or not prompt.strip():
        raise BadInput(f"{what} must be text that is not blank, not {prompt!r:.80}")
    if (size := len(prompt.encode(errors="replace"))) > PROMPT_LIMIT:
        raise BadInput(f"{what} is too large: {size:,} bytes, and the limit is 1 MiB")


def transcript(got: Mapping[str, Report]) -> str:
    """Reports as the history keeps them."""
    return "\n\n".join(f"{name}: {r.verdict}\n{r.text}".rstrip() for name, r in got.items())


def result_data(job: Scope, text: str) -> dict[str, object]:
    """A worker's report as the job's `result`, cut to the room that its data has left."""
    room = DATA_LIMIT - len(orjson.dumps(job.data | {"result": ""}))
    while text and (size := len(orjson.dumps(text)) - len('""')) > room:
        text = fit(text, len(text.encode()) * room // size - 1)
    return {"result": text} if room >= 0 else {}


class _Run(threading.Thread):
    """One agent's turn. It ends with a `report` or an `error`."""

    def __init__(
        self,
        job: Scope,
        name: str,
        agent: Agent,
        turn: Turn,
        finished: "queue.SimpleQueue[_Run | None]",
    ) -> None:
        super().__init__(name=name, daemon=True)
        self.job, self.agent, self.turn = job, agent, turn
        self.report: Report | None = None
        self.error: BaseException | None = None
        self._finished = finished
        self._variables = contextvars.copy_context()

    def run(self) -> None:
        try:
            self.report = self._variables.run(self._take_turn)
        except BaseException as error:
            self.error = error
        self._finished.put(self)

    def _take_turn(self) -> Report:
        job, agent, turn = self.job, self.agent, self.turn
        with ExitStack() as held:
            with _blame("injection_failed", self.name):
                held.enter_context(_reserved(agent, turn))
            if turn.stop.is_set():
                raise AgentError("injection_failed", "stopped while waiting for the agent")
            self._announce("inject")
            with _blame("injection_failed", self.name):
                path = agent.deliver(turn)
            try:
                if path:
                    job.registry.note(job.id, f"{REPORT_NOTE}{path}")
                self._announce("delivered")
            except BaseException:
                # The agent has a prompt that nobody wants an answer to. Collecting interrupts it.
                turn.stop.set()
                with suppress(Exception):
                    agent.collect(turn)
                raise
            with _blame("agent_failed", self.name):
                answer = agent.collect(turn)
            if turn.role == "worker":
                job._hold(held.pop_all())
        return _checked(answer, turn.role, self.name)

    def _announce(self, event: str) -> None:
        """Send a worker's event if the state has it. A job that has ended stops any turn."""
        now = self.job.get()
        if now.outcome is not None:
            raise JobFinished(f"job {now.id} has ended as {now.state}")
        if self.turn.role == "worker" and event in self.job.spec.events(now.state):
            self.job.registry.send(self.job.id, event)


@contextmanager
def _reserved(agent: Agent, turn: Turn) -> Iterator[None]:
    """An agent's reservation. A fault in leaving it must not hide how the turn or the job ended."""
    reservation = extras(agent).reserve(turn)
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
        yield
    except (AgentError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise AgentError(reason, f"the {name} raised {traced(error)}") from error


def _checked(answer: object, role: str, name: str) -> Report:
    if isinstance(answer, Report) and isinstance(answer.text, str):
        verdict = isinstance(answer.verdict, str) and verdicts.verdict_of(answer.verdict, role)
        if verdict:
            return Report(verdict, fit(answer.text, verdicts.TEXT_LIMIT))
    yes, no = VERDICTS[role]
    raise AgentError(
        "bad_report",
        f'the {name} must return Report("{yes}") or Report("{no}"), not {one_line(repr(answer))}',
    )


def _stop(runs: Sequence[_Run]) -> None:
    """Stop the agents that are still at work, and leave behind those that will not stop."""
    running = [run for run in runs if run.report is None]
    for run in running:
        run.turn.stop.set()
    start = time.monotonic()
    for run in running:
        if run.is_alive():
            run.join(start + extras(run.agent).stop_limit - time.monotonic())


def _fail(job: Scope, run: _Run, got: Mapping[str, Report]) -> NoReturn:
    error = run.error
    if run.report is not None:
        detail = f"the {run.name} reported failure: {run.report.text or '(no details)'}"
        _end(job, "agent_failed", detail, result_data(job, run.report.text))
    if isinstance(error, AgentError):
        detail = f"{error.detail}\n\n{transcript(got)}" if got else error.detail
        _end(job, error.reason, detail, cause=error)
    if isinstance(error, JobFinished):
        _check_live(job)
    assert error is not None
    raise error  # Ctrl-C, or the registry's fault and not the agent's


def _end(
    job: Scope,
    reason: str,
    detail: str,
    data: Mapping[str, object] | None = None,
    cause: BaseException | None = None,
) -> NoReturn:
    # Not the scope's own send, so a loop that swallows this error still fails when it leaves.
    try:
        ended = job._last = job.registry.send(job.id, "fail", reason, detail, data)
    except JobFinished:
        _check_live(job)
        raise
    raise JobFailed(ended) from cause


def _check_live(job: Scope) -> None:
    now = job.get()
    if now.outcome is not None:
        now.check()
        raise JobFinished(f"job {job.id}: cannot ask; it has ended as {now.state}")
