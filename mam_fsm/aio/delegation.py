"""`ask` and `delegate`, awaited, with agents that may be coroutines."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar

from mam_fsm.agents.turn import AnyAgent, Report, Role
from mam_fsm.aio.registry import Registry, Scope
from mam_fsm.aio.running import Handlers
from mam_fsm.aio.runtime import Tasks
from mam_fsm.aio.threads import finish, in_own_thread
from mam_fsm.delegation import prompts
from mam_fsm.delegation.asking import take_turn
from mam_fsm.delegation.delegating import Order
from mam_fsm.delegation.prompts import Brief
from mam_fsm.delegation.team import Team
from mam_fsm.delegation.validator import Commands
from mam_fsm.errors import BadInput, MamError
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Job
from mam_fsm.registry.rules import Message
from mam_fsm.running.adapters import as_agent

T = TypeVar("T")


async def ask(
    job: Scope, agent: AnyAgent, prompt: str, role: Role = "worker", *, round: int | None = None
) -> Report:
    """`mam_fsm.ask`, awaited. Cancelling it cancels the job and stops the agent."""
    if not isinstance(job, Scope):
        raise BadInput(f"aio.ask needs the scope of an `async with reg.job()`, not {job!r:.80}")
    shaped, scope = as_agent(agent, allow_async=True), await job.call(lambda sync: sync)
    return await _cancelling(job, take_turn(Tasks(job.pool), scope, shaped, prompt, role, round))


async def delegate(
    reg: Registry | Scope,
    task: str,
    *,
    worker: AnyAgent,
    reviewers: Iterable[AnyAgent] = (),
    validate: Commands | None = None,
    validate_cwd: StrPath | None = None,
    spec: Spec | None = None,
    id: str | None = None,
    data: Mapping[str, object] | None = None,
    max_rounds: int | None = None,
    worker_prompt: Callable[[Brief], str] = prompts.for_worker,
    reviewer_prompt: Callable[[Brief], str] = prompts.for_reviewer,
    handlers: Handlers | None = None,
    parent: str | None = None,
    needs: Iterable[str] = (),
    worktree: bool = False,
) -> Job:
    """`mam_fsm.delegate`, awaited. Cancelling it cancels the job and stops its agents."""
    if not isinstance(reg, Registry | Scope):
        raise BadInput(f"aio.delegate needs an aio.Registry, not {reg!r:.80}")
    order = Order(task, spec, id, data, max_rounds, handlers, parent, needs, worktree, True)
    judging = (reviewers, validate, validate_cwd, worker_prompt, reviewer_prompt)
    # Checking an agent can take seconds, which is too long for the registry's few threads.
    checking = in_own_thread(lambda: Team.of(worker, *judging, allow_async=True))
    team = await finish(asyncio.wrap_future(checking))
    plan = await reg.pool.call(lambda: order.prepare(reg.sync, team))
    running = plan.see_through(Tasks(reg.pool))
    return await (_cancelling(reg, running) if isinstance(reg, Scope) else running)


async def _cancelling(job: Scope, work: Awaitable[T]) -> T:
    """Cancel the job with the task, even if the caller's block catches that and goes on."""
    try:
        return await work
    except asyncio.CancelledError:
        message = Message("cancel", "interrupted", "its task was cancelled", own_reason=True)
        with suppress(MamError):  # it has ended, or the scope's own exit will try again
            await job.call(lambda scope: scope.ownership.send(message))
        raise
