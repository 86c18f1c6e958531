"""Running blocking work off the loop, so that a cancellation never leaves it half done."""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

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
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="mam-fsm task", daemon=True).start()
    return future


class Pool:
    """Our own threads, so that a program's slow work in the loop's pool cannot hold up a job."""

    _pid: int | None = None

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        # A forked child inherits the executor without its threads, and would wait for ever.
        if self._pid != os.getpid():
            self._executor = ThreadPoolExecutor(4, "mam-fsm")
            self._pid = os.getpid()
        return self._executor.submit(contextvars.copy_context().run, work)

    async def call(self, work: Callable[[], T]) -> T:
        return await finish(asyncio.wrap_future(self.submit(work)))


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
