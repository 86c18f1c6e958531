"""Running the library's blocking code from an event loop: threads, awaited twins, and a `Runtime`.

Blocking work runs off the loop, and a cancellation never leaves it half done.
"""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from mam_fsm.running.runtime import Flag, Procedure, Task, Threads, in_thread, start_thread

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


async def finish(future: "asyncio.Future[T]") -> T:
    """Await work to its end, however often we are cancelled, and only then pass that on."""
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        future.exception()  # seen, so that asyncio does not log it
        raise cancelled
    return future.result()


def in_own_thread(work: Callable[[], T]) -> "Future[T]":
    """Start work that is too long for a pool."""
    return _submitted(work, start_thread)


def _submitted(work: Callable[[], T], start: Callable[[Callable[[], None]], None]) -> "Future[T]":
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(work))
        except StopIteration as error:  # asyncio cannot pass this one on, and would wait for ever
            future.set_exception(RuntimeError(f"the call raised {error!r}"))
        except BaseException as error:
            future.set_exception(error)

    start(run)
    return future


class Pool:
    """Our own threads, so that a program's slow work in the loop's pool cannot hold up a job.

    The standard library's pool refuses work once the main thread has ended, though a loop in
    another thread goes on.
    """

    _THREADS = 4
    _pid: int | None = None

    def _enqueue(self, work: Callable[[], None]) -> None:
        # A forked child inherits the count without the threads, and would wait for ever.
        if self._pid != os.getpid():
            self._lock, self._threads = threading.Lock(), 0
            self._waiting: deque[Callable[[], None]] = deque()
            self._pid = os.getpid()
        with self._lock:
            if self._threads < self._THREADS:
                start_thread(self._work_through)
                self._threads += 1
            self._waiting.append(work)

    def _work_through(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                work = self._waiting.popleft()
            work()

    async def call(self, work: Callable[[], T]) -> T:
        return await finish(asyncio.wrap_future(_submitted(work, self._enqueue)))


class Twin(Generic[S]):
    """Stands for a sync object, which is made at first use: making it may block."""

    def __init__(self, make: Callable[[], S], pool: Pool) -> None:
        self._make = make
        self._made: S | None = None
        self._making = threading.Lock()
        #: For the library's own layers.
        self.pool = pool

    @property
    def sync(self) -> S:
        """The sync object, for use in threads."""
        with self._making:
            if self._made is None:
                self._made = self._make()
            return self._made

    async def call(self, work: Callable[[S], T]) -> T:
        """Do something with the sync object, off the loop."""
        return await self.pool.call(lambda: work(self.sync))


def awaited(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[Twin[S], P], Coroutine[Any, Any, T]]:
    """A sync method as a twin's, with the same arguments and documentation."""

    async def call(self: Twin[S], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.call(lambda sync: method(sync, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def iterated(
    method: Callable[Concatenate[S, P], Iterator[T]],
) -> Callable[Concatenate[Twin[S], P], AsyncIterator[T]]:
    """The same for a method that yields, which is then used in an `async for`."""

    async def call(self: Twin[S], /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items = await self.call(lambda sync: method(sync, *args, **kwargs))
        while page := await self.call(lambda _: list(islice(items, 16))):
            for item in page:
                yield item

    functools.update_wrapper(call, method)
    return call


#: The loop keeps only weak references to its tasks.
_tasks: set["asyncio.Task[None]"] = set()


class Tasks:
    """The runtime of a task."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._caller = asyncio.current_task()
        self._earlier_cancels = self._caller.cancelling() if self._caller else 0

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
        with ExitStack() as listening:
            for flag in flags:
                listening.enter_context(flag.calling(wake))
            # `asyncio.timeout` works by cancelling the task, which `is_cancelled` would see.
            if timeout is not None:
                listening.callback(self._loop.call_later(timeout, woken.set).cancel)
            await woken.wait()
        return any(flag.is_set() for flag in flags)

    async def shield(self, work: Coroutine[Any, Any, T]) -> T:
        return await finish(self._loop.create_task(work))

    def is_cancelled(self) -> bool:
        return self._caller is not None and self._caller.cancelling() > self._earlier_cancels

    def start(self, work: Procedure[T], *, blocks: bool) -> Task[T]:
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

    def start(self, work: Procedure[T], *, blocks: bool) -> Task[T]:
        its_own = _BesideLoop(self._loop)
        task = in_thread(work, its_own)
        task.cancel = its_own.cancel
        return task


async def _resolved(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
