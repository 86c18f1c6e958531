"""`ask`: one turn for a job that the caller's own loop runs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from mam_fsm.agents.turn import Agent, AgentLike, Report, Role
from mam_fsm.delegation.briefs import result_data
from mam_fsm.errors import AgentError, BadInput, JobFinished, StaleVersion
from mam_fsm.registry import JobFailed, Scope
from mam_fsm.registry.ownership import Ownership, Phase
from mam_fsm.registry.rows import Row, as_job, read_data
from mam_fsm.registry.rules import Message
from mam_fsm.running.adapters import as_agent, as_base_agent
from mam_fsm.running.runtime import Runtime, Threads, drive
from mam_fsm.running.turns import check_request
from mam_fsm.running.visit_state import AgentFailed, AskOptions, VisitState
from mam_fsm.running.waiting import until_moved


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
    base = as_base_agent(agent)
    options: AskOptions = {
        "round": max(ownership.worker_turns, 1) if round is None else round,
        # A loop of the caller's own starts each turn afresh, so no two have one key.
        "key": os.urandom(8).hex(),
    }
    if role == "worker":
        # A worker keeps its conversation in its folder, whatever state the job is in.
        session = await runtime.call(lambda: f"worker {base.label()} in {base.folder()}")
        options |= {"session": session, "on_free": "inject", "on_delivered": "delivered"}
    visit = VisitState(ownership, job.spec, row, job.spec.table.live, is_pinned=False)
    try:
        with job.on_end(visit.stop.set):
            reports: dict[str, Report] = await visit.ask(
                runtime, {role: agent}, prompt, role, True, **options
            )
    except AgentFailed as error:
        await _fail(runtime, ownership, error, result_data(read_data(row), error.report.text))
    except AgentError as error:
        await _fail(runtime, ownership, error)
    except (JobFinished, StaleVersion):
        await _live(runtime, ownership)
        if not visit.stop.is_set():
            raise
        detail = "its turn was stopped because the registry could not be reached"
        await _fail(runtime, ownership, AgentError("exception", detail))
    await _live(runtime, ownership)
    return reports[role]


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
