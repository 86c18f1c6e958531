"""`run` and `serve`, awaited, with handlers that may be coroutines."""

from collections.abc import Iterable, Mapping
from typing import Any

from mam_fsm.aio.registry import Registry
from mam_fsm.aio.runtime import Tasks
from mam_fsm.errors import BadInput
from mam_fsm.machine import Spec
from mam_fsm.registry import Job
from mam_fsm.running.handlers import AsyncHandler, Handler
from mam_fsm.running.run import plan_run
from mam_fsm.running.serve import Stoppable, plan_serve
from mam_fsm.running.visit import Waiting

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
) -> Job:
    """`mam_fsm.run`, awaited. Cancelling it cancels the job.

    An `async def` handler runs on the loop, and is cancelled soon after its visit. Any other runs
    in a thread.
    """
    if not isinstance(reg, Registry):
        raise BadInput(f"aio.run needs an aio.Registry, not {reg!r:.80}")
    plan = await reg.call(
        lambda sync: plan_run(sync, spec, handlers, id, data, parent, needs, allow_async=True)
    )
    return await plan.see_through(Tasks(reg.pool))


async def serve(
    reg: Registry,
    spec: Spec,
    handlers: Handlers,
    *,
    concurrency: int = 3,
    until_idle: bool = False,
    stop: Stoppable | None = None,
) -> None:
    """`mam_fsm.serve`, awaited. Cancelling it cancels the jobs that it is running."""
    if not isinstance(reg, Registry):
        raise BadInput(f"aio.serve needs an aio.Registry, not {reg!r:.80}")
    server = await reg.call(lambda sync: plan_serve(sync, spec, handlers, allow_async=True))
    await server.serve(Tasks(reg.pool), concurrency, until_idle, stop)
