"""`ask`: one turn for a job that the caller's own loop runs."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

import orjson

from mam_fsm.agents.turn import Agent, AgentLike, Report, Role
from mam_fsm.errors import AgentError, BadInput, JobFinished, StaleVersion
from mam_fsm.registry import JobFailed, Scope, log
from mam_fsm.registry.inputs import DATA_LIMIT
from mam_fsm.registry.ownership import Ownership, Phase
from mam_fsm.registry.rows import Row, as_job, read_data
from mam_fsm.registry.rules import Message
from mam_fsm.running.adapters import as_agent, as_base_agent
from mam_fsm.running.runner import until_moved
from mam_fsm.running.runtime import Flag, Runtime, Threads, drive
from mam_fsm.running.turns import (
    AgentTurn,
    Request,
    Stage,
    check_request,
    reported_failure,
    stop_all,
)
from mam_fsm.text import fit


def ask(
    job: Scope, agent: AgentLike, prompt: str, role: Role = "worker", *, round: int | None = None
) -> Report:
    """Give `agent` one turn with `prompt`, for the scope `job`, and return its report.

    The `role` is "worker", who says done or failed, or "reviewer", who says approve or revise.
    For a worker it sends `inject` and `delivered`, where the job's state has them. On any fault,
    a worker's `failed` included, the job has ended and `JobFailed` is raised. `round` is by
    default the number of workers' turns in this scope.
    """
    if not isinstance(job, Scope):
        raise BadInput(f"ask needs a scope, as in `with reg.job() as job`, not {job!r:.80}")
    return drive(take_turn(Threads(), job, as_agent(agent, allow_async=False), prompt, role, round))


async def take_turn(
    runtime: Runtime, job: Scope, agent: Agent, prompt: str, role: Role, round: int | None
) -> Report:
    check_request(prompt, role)
    ownership, core = job.ownership, job.ownership.core
    ownership.check_not_released("ask")
    while (row := await _live(runtime, ownership)).unmet and ownership.phase is Phase.OWNING:
        await until_moved(runtime, core, row, ownership)
    ownership.worker_turns += role == "worker"
    round = max(ownership.worker_turns, 1) if round is None else round
    past = await runtime.call(lambda: core.read(log.entries, row))
    seat = f"{role} {await runtime.call(as_base_agent(agent).label)}"
    # A loop of the caller's own starts each turn afresh, so no two have one key.
    request = Request(agent, prompt, role, round, seat, name=role, key=f"entry {len(past)}")

    ended = Flag()
    turn = AgentTurn(runtime, ownership, request, past)
    try:
        with job.on_end(ended.set):
            for stage, event in zip(Stage, ("inject", "delivered", None), strict=True):
                if not await turn.advance(runtime, stage, None, ended):
                    break
                if event and role == "worker":
                    await runtime.call(lambda: _send_if_allowed(job, event))  # noqa: B023
    except AgentError as error:
        await _fail(runtime, ownership, error)
    except (JobFinished, StaleVersion):
        await _live(runtime, ownership)
        raise
    finally:
        await stop_all(runtime, [turn])
    row = await _live(runtime, ownership)
    if ended.is_set():
        detail = "its turn was stopped because the registry could not be reached"
        await _fail(runtime, ownership, AgentError("exception", detail))
    if turn.report.verdict == "failed":
        failure = reported_failure(role, turn.report)
        await _fail(runtime, ownership, failure, result_data(row, turn.report.text))
    return turn.report


def result_data(row: Row, text: str) -> dict[str, object]:
    """A worker's report as the job's `result`, cut to the room that its data has left."""
    room = DATA_LIMIT - len(orjson.dumps(read_data(row) | {"result": ""}))
    while text and (size := len(orjson.dumps(text)) - len('""')) > room:
        text = fit(text, len(text.encode()) * room // size - 1)
    return {"result": text} if room >= 0 else {}


def _send_if_allowed(job: Scope, event: str) -> None:
    row = job.ownership.refresh()
    if row.outcome or event in job.spec.events(row.state):
        job.ownership.send(Message(event))


async def _fail(
    runtime: Runtime,
    ownership: Ownership,
    error: AgentError,
    data: Mapping[str, object] | None = None,
) -> NoReturn:
    # Not the scope's own send, so a loop that swallows this error still fails when it leaves.
    with suppress(JobFinished):
        message = Message.of("fail", error.reason, error.detail, data)
        raise JobFailed(as_job(await runtime.call(lambda: ownership.send(message)))) from error
    await _live(runtime, ownership)
    raise AssertionError("a job that had ended is live")


async def _live(runtime: Runtime, ownership: Ownership) -> Row:
    row = await runtime.call(ownership.refresh)
    if row.outcome is not None:
        as_job(row).check()
        raise JobFinished(f"job {row.id}: cannot ask; it has ended as {row.state}")
    return row
