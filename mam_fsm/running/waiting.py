"""Waiting for a job that someone else may move or own, and owning it once it is free."""

from contextlib import nullcontext, suppress
from functools import partial

from mam_fsm.errors import JobOwned
from mam_fsm.registry import changes, process_locks
from mam_fsm.registry.core import Core
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Progress, Row
from mam_fsm.running.handlers import Program
from mam_fsm.running.runtime import Flag, Runtime

#: How long a handler has to return after its visit, before the next one is started without it.
GRACE = 5.0
#: How long a runner is waited for once it has been told to stop.
RUNNER_GRACE = 2 * GRACE
#: The seconds between looks at another owner's lease.
_LEASE_POLL = 0.1


async def until_moved(
    runtime: Runtime, core: Core, row: Row, ownership: Ownership | None = None, *others: Flag
) -> None:
    """Wait until the job differs from this row, the owner's lease is lost, or a flag is set."""
    woken, lost, since = Flag(), Flag(), Progress.of(row)
    refresh = ownership.refresh if ownership else lambda: core.current(row.id)
    with (
        ownership.on_lost(lost.set) if ownership else nullcontext(),
        core.watcher.watch([row.id], woken.set, since),
    ):
        while True:
            await runtime.wait([woken, lost, *others])
            woken.clear()
            if any(flag.is_set() for flag in (lost, *others)):
                return
            if Progress.of(await runtime.call(refresh)) != since:
                return


async def until_lease_is_renewed_or_lost(runtime: Runtime, core: Core, id: str) -> None:
    """A killed owner's lease looks alive until it runs out. Only a renewal shows life."""
    row = first = await runtime.call(partial(core.current, id))
    while row.owner and row.lease_until is not None and row.lease_until == first.lease_until:
        if await runtime.call(partial(process_locks.has_died, row.owner)):
            await runtime.call(partial(core.change, id, changes.lose_owner, row.owner))
        else:
            await runtime.wait([Flag()], _LEASE_POLL)
        row = await runtime.call(partial(core.current, id))


def own_if_free(ownership: Ownership, id: str, program: Program) -> Row:
    row = ownership.core.current(id)
    is_free = not (row.outcome or row.owner or row.unmet or row.state in program.waits)
    if is_free and not program.obstacle(ownership.core, row):
        with suppress(JobOwned):
            ownership.take(partial(changes.own_if_unmoved, seen=row))
    return row
