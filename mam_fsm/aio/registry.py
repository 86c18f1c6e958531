"""A registry and its scopes, awaited."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Self, TypeVar

from mam_fsm import registry as sync
from mam_fsm.aio.runtime import Pool, Twin, awaited, in_own_thread, iterated
from mam_fsm.errors import BadInput, WaitTimeout
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, Transition, waits
from mam_fsm.registry.location import resolve
from mam_fsm.registry.rows import as_job
from mam_fsm.registry.scope import JobFields
from mam_fsm.registry.watcher import Wait

T = TypeVar("T")


class Registry(Twin[sync.Registry]):
    """`mam_fsm.Registry`, awaited. It opens at first use, or wraps a sync one that you give it."""

    def __init__(
        self,
        location: StrPath | sync.Registry | None = None,
        *,
        clock: Callable[[], float] | None = None,
        mirror: bool = False,
        lease: float = 15,
    ) -> None:
        if isinstance(location, sync.Registry):
            self.location = location.location
            super().__init__(lambda: location, Pool())
        else:
            where = resolve(location)
            self.location = str(where)
            super().__init__(
                lambda: sync.Registry(where, clock=clock, mirror=mirror, lease=lease), Pool()
            )

    create = awaited(sync.Registry.create)
    send = awaited(sync.Registry.send)
    cancel = awaited(sync.Registry.cancel)
    note = awaited(sync.Registry.note)
    retry = awaited(sync.Registry.retry)
    beat = awaited(sync.Registry.beat)
    spend = awaited(sync.Registry.spend)
    limits = awaited(sync.Registry.limits)
    set_limits = awaited(sync.Registry.set_limits)
    get = awaited(sync.Registry.get)
    clocks = awaited(sync.Registry.clocks)
    log = awaited(sync.Registry.log)
    spec = awaited(sync.Registry.spec)
    printed = awaited(sync.Registry.printed)
    history = awaited(sync.Registry.history)
    notes = awaited(sync.Registry.notes)
    jobs = awaited(sync.Registry.jobs)
    iter_jobs = iterated(sync.Registry.iter_jobs)
    cursor = awaited(sync.Registry.cursor)
    now = awaited(sync.Registry.now)
    sweep = awaited(sync.Registry.sweep)
    prune = awaited(sync.Registry.prune)
    close = awaited(sync.Registry.close)

    def job(
        self,
        spec: Spec | None = None,
        id: str | None = None,
        data: Mapping[str, object] | None = None,
        *,
        adopt: bool = False,
        parent: str | None = None,
        needs: Iterable[str] = (),
        priority: int = 0,
    ) -> "Scope":
        """Create a job and own it, in an `async with`."""
        return Scope(
            self,
            lambda reg: reg.job(
                spec, id, data, adopt=adopt, parent=parent, needs=needs, priority=priority
            ),
        )

    def own(self, id: str) -> "Scope":
        """Own a live job, in an `async with`."""
        return Scope(self, lambda reg: reg.own(id))

    def claim(self, timeout: float | None = None, *, spec: Spec | str | None = None) -> "Scope":
        """Own the next unowned job in its initial state, in an `async with`."""
        return Scope(self, lambda reg: reg.claim(timeout, spec=spec))

    async def wait(self, id: str, timeout: float | None = None) -> Job:
        """Return the job once it has ended. Cancelling the wait leaves the job untouched."""
        return await self.wait_any([id], timeout)

    async def wait_any(self, ids: Iterable[str], timeout: float | None = None) -> Job:
        return await self.run_wait(
            await self.call(lambda reg: waits.for_any(reg.core, ids, timeout))
        )

    async def wait_all(self, ids: Iterable[str], timeout: float | None = None) -> list[Job]:
        return await self.run_wait(
            await self.call(lambda reg: waits.for_all(reg.core, ids, timeout))
        )

    async def follow(
        self, after: int | None = None, *, job: str | None = None, timeout: float | None = None
    ) -> AsyncIterator[Transition]:
        """Yield every transition after a cursor, to an `async for`."""
        stream = await self.call(lambda reg: waits.Stream(reg.core, after, job, timeout))
        with suppress(WaitTimeout):
            while batch := await self.run_wait(stream.wait):
                for step in batch:
                    yield step

    async def __aenter__(self) -> Self:
        await self.call(lambda reg: None)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run_wait(self, wait: Wait[T]) -> T:
        """For the library's own layers."""
        end = wait.end()
        if (result := await self.call(lambda _: wait.attempt())) is not None:
            return result
        wait.time_left(end)
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        with self.sync.core.watcher.watch(wait.jobs, lambda: loop.call_soon_threadsafe(woken.set)):
            while True:
                timer = loop.call_later(wait.time_left(end), woken.set)
                try:
                    await woken.wait()
                finally:
                    timer.cancel()
                woken.clear()
                if (result := await self.call(lambda _: wait.attempt())) is not None:
                    return result


class Scope(Twin[sync.Scope], JobFields):
    """An owned job, in an `async with`.

    Reading a field cannot await, so the fields are as of the last call; `get` refreshes them.
    """

    def __init__(self, registry: Registry, make: Callable[[sync.Registry], sync.Scope]) -> None:
        super().__init__(lambda: make(registry.sync), registry.pool)
        self.registry = registry

    get = awaited(sync.Scope.get)
    send = awaited(sync.Scope.send)
    release = awaited(sync.Scope.release)

    def _job(self) -> Job:
        if self._made is None or self._made.ownership.last_seen is None:
            raise BadInput("a scope has no job until it is entered: use `async with`")
        return as_job(self._made.ownership.last_seen)

    async def __aenter__(self) -> Self:
        scope = await self.call(lambda scope: scope)
        is_new = scope.ownership.last_seen is None
        try:
            await self.registry.run_wait(scope.entry)
        except BaseException as error:
            if is_new:  # the job may have become ours meanwhile
                await self.__aexit__(None, error, None)
            raise
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, GeneratorExit):
            # A coroutine that is being closed may not await, so we give the commit a moment.
            concurrent.futures.wait(
                [in_own_thread(lambda: self.sync.__exit__(None, error, None))], 0.05
            )
        else:
            await self.call(lambda scope: scope.__exit__(None, error, None))
