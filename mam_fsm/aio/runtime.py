"""The runner's runtime on an event loop. See `mam_fsm.running.runtime`."""

import asyncio
import concurrent.futures
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from mam_fsm.aio.threads import Pool
from mam_fsm.running.runtime import Flag, Task, Threads, Work, in_thread

T = TypeVar("T")

#: The loop keeps only weak references to its tasks.
_tasks: set["asyncio.Task[None]"] = set()


class Tasks:
    """The runtime of a task."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()

    async def call(self, work: Callable[[], T]) -> T:
        return await self._pool.call(work)

    async def resolve(self, value: T | Awaitable[T]) -> T:
        return await _resolved(value)

    async def wait(self, flags: Sequence[Flag], timeout: float | None = None) -> bool:
        woken = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(woken.set)

        if any(flag.is_set() for flag in flags):
            return True
        with ExitStack() as listening, suppress(TimeoutError):
            for flag in flags:
                listening.enter_context(flag.calling(wake))
            async with asyncio.timeout(timeout):
                await woken.wait()
        return woken.is_set()

    def start(self, work: Work[T], *, blocks: bool) -> Task[T]:
        if blocks:
            return _BesideLoop(self._loop).start(work, blocks=True)
        task: Task[T] = Task()
        running = self._loop.create_task(task.run(work, self))
        _tasks.add(running)
        running.add_done_callback(_tasks.discard)
        # One that is cancelled before it has begun never runs its own ending.
        running.add_done_callback(lambda _: task.finished.set())
        task.cancel = running.cancel
        return task


class _BesideLoop(Threads):
    """The runtime of a thread that works for a loop, and has that await what it meets."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._awaiting: concurrent.futures.Future[Any] | None = None
        self._is_cancelled = False

    async def resolve(self, value: T | Awaitable[T]) -> T:
        if not inspect.isawaitable(value):
            return value
        future = self._awaiting = asyncio.run_coroutine_threadsafe(_resolved(value), self._loop)
        if self._is_cancelled:
            future.cancel()
        result: T = future.result()
        return result

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._awaiting:
            self._awaiting.cancel()

    def start(self, work: Work[T], *, blocks: bool) -> Task[T]:
        its_own = _BesideLoop(self._loop)
        task = in_thread(work, its_own)
        task.cancel = its_own.cancel
        return task


async def _resolved(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
