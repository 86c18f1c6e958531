"""`run`, `serve`, `ask`, `delegate` and `work`, awaited. Handlers and agents may be coroutines."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, Unpack

from mam_fsm.agents.turn import AnyAgent, Report, Role
from mam_fsm.agents.validator import Commands
from mam_fsm.aio.registry import Registry, Scope
from mam_fsm.aio.runtime import Tasks, finish, in_own_thread
from mam_fsm.delegation import briefs
from mam_fsm.delegation.asking import take_turn
from mam_fsm.delegation.briefs import Brief
from mam_fsm.delegation.delegating import prepare_delegation
from mam_fsm.delegation.team import Team
from mam_fsm.delegation.working import Crew
from mam_fsm.errors import BadInput, MamError
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Job
from mam_fsm.registry import Registry as SyncRegistry
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.rules import Message
from mam_fsm.running.adapters import as_agent
from mam_fsm.running.handlers import AsyncHandler, Handler
from mam_fsm.running.run import prepare_run
from mam_fsm.running.runtime import Procedure
from mam_fsm.running.serve import Queue, Stoppable, serve_from
from mam_fsm.running.visit import Waiting
from mam_fsm.worktrees import WorktreeOptions

T = TypeVar("T")
Handlers = Mapping[Any, AsyncHandler | Handler | Waiting]


async def run(
    reg: Registry,
    spec: Spec,
    handlers: Handlers,
    *,
    id: str | None = None,
    data: Mapping[str, object] | None = None,
    parent: str | None = None,
    needs: Iterable[str] = (),
    priority: int = 0,
) -> Job:
    """`mam_fsm.run`, awaited. Cancelling it cancels the job.

    An `async def` handler runs on the loop, and is cancelled soon after its visit. Any other runs
    in a thread.
    """
    if not isinstance(reg, Registry):
        raise BadInput(f"aio.run needs an aio.Registry, not {reg!r:.80}")

    def prepare(sync: SyncRegistry) -> Procedure[Job]:
        new = NewJob.of(spec, id, data, parent, needs, priority)
        return prepare_run(sync, new, handlers, reg)

    return await (await reg.call(prepare))(Tasks(reg.pool))


async def serve(
    reg: Registry,
    spec: Spec,
    handlers: Handlers,
    *,
    concurrency: int = 3,
    until_idle: bool = False,
    stop: Stoppable | None = None,
) -> None:
    """`mam_fsm.serve`, awaited. Cancelling it leaves its jobs for the next owner."""
    if not isinstance(reg, Registry):
        raise BadInput(f"aio.serve needs an aio.Registry, not {reg!r:.80}")
    queue = await reg.call(lambda sync: Queue.of_spec(sync, spec, handlers, reg))
    await serve_from(queue, Tasks(reg.pool), concurrency, until_idle, stop)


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
    worker_prompt: Callable[[Brief], str] = briefs.for_worker,
    reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer,
    handlers: Handlers | None = None,
    parent: str | None = None,
    needs: Iterable[str] = (),
    priority: int = 0,
    worktree: bool = False,
    on_start: Callable[[Job], object] | None = None,
    **options: Unpack[WorktreeOptions],
) -> Job:
    """`mam_fsm.delegate`, awaited. Cancelling it cancels the job and stops its agents."""
    if not isinstance(reg, Registry | Scope):
        raise BadInput(f"aio.delegate needs an aio.Registry, not {reg!r:.80}")
    checks = (reviewers, validate, worker_prompt, reviewer_prompt, worktree, validate_cwd)
    job = (spec, id, data, parent, needs, priority, on_start, max_rounds, handlers)

    def prepare() -> Procedure[Job]:
        [team] = Team.for_each([worker], *checks, allow_async=True, **options)
        aio_reg = reg.registry if isinstance(reg, Scope) else reg
        return prepare_delegation(reg.sync, task, team, *job, aio_reg)

    running = (await _prepared(prepare))(Tasks(reg.pool))
    return await (_cancelling(reg, running) if isinstance(reg, Scope) else running)


async def work(
    reg: Registry,
    *,
    workers: Iterable[AnyAgent],
    reviewers: Iterable[AnyAgent] = (),
    validate: Commands | None = None,
    specs: Iterable[Spec | str] = (),
    concurrency: int | None = None,
    worktree: bool = False,
    shared_folder: bool = False,
    worker_prompt: Callable[[Brief], str] = briefs.for_worker,
    reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer,
    until_idle: bool = False,
    stop: Stoppable | None = None,
    on_end: Callable[[Job], object] | None = None,
    **options: Unpack[WorktreeOptions],
) -> None:
    """`mam_fsm.work`, awaited. Cancelling it leaves its jobs for the next owner."""
    if not isinstance(reg, Registry):
        raise BadInput(f"aio.work needs an aio.Registry, not {reg!r:.80}")

    def prepare() -> Crew:
        checks = (reviewers, validate, worker_prompt, reviewer_prompt, worktree)
        teams = Team.for_each(workers, *checks, allow_async=True, **options)
        return Crew(reg.sync, teams, specs, concurrency, shared_folder, on_end)

    await (await _prepared(prepare)).serve(Tasks(reg.pool), until_idle, stop)


async def _prepared(prepare: Callable[[], T]) -> T:
    """Checking an agent can take seconds, which is too long for the registry's few threads."""
    return await finish(asyncio.wrap_future(in_own_thread(prepare)))


async def _cancelling(job: Scope, running: Awaitable[T]) -> T:
    """Cancel the job with the task, even if the caller's block catches that and goes on."""
    try:
        return await running
    except asyncio.CancelledError:
        message = Message("cancel", "interrupted", "its task was cancelled", own_reason=True)
        with suppress(MamError):  # it has ended, or the scope's own exit will try again
            await job.call(lambda scope: scope.ownership.send(message))
        raise
