"""What lets the runner be written once, for threads and for asyncio.

The runner is made of coroutines, and all that they await is a `Runtime`. The one here blocks where
asyncio's would suspend, so `drive` can run such a coroutine to its end with no event loop.
"""

import contextvars
import inspect
import os
import queue
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Generic, Protocol, TypeVar

from mam_fsm.errors import BadInput

T = TypeVar("T")


class Flag(threading.Event):
    """An event that can be waited for together with others, from a thread or from a task."""

    def __init__(self) -> None:
        super().__init__()
        self._listeners: list[Callable[[], object]] = []

    def set(self) -> None:
        super().set()
        for listener in list(self._listeners):
            listener()

    def call_when_set(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)
        if self.is_set():
            listener()

    @contextmanager
    def calling(self, listener: Callable[[], object]) -> Iterator[None]:
        """Within the block, call back if it is set, or when it is."""
        self.call_when_set(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


class Task(Generic[T]):
    """Work that runs beside its starter. Once it has `finished`, it has a `value` or an `error`."""

    def __init__(self) -> None:
        self.finished = Flag()
        self.value: T | None = None
        self.error: BaseException | None = None
        #: Cancels the coroutine that it is waiting for, if any. A thread cannot be cancelled.
        self.cancel: Callable[[], object] = lambda: None

    async def run(self, work: "Procedure[T]", runtime: "Runtime") -> None:
        try:
            self.value = await work(runtime)
        except BaseException as error:
            self.error = error
        self.finished.set()


class Runtime(Protocol):
    async def call(self, work: Callable[[], T]) -> T:
        """Do short blocking work, such as a commit. A cancellation waits until it is done."""

    async def resolve(self, value: T | Awaitable[T]) -> T:
        """Return what a user's function returned, after awaiting it if need be."""

    async def wait(self, flags: Sequence[Flag], timeout: float | None = None) -> bool:
        """Wait until one of the flags is set, and say whether one is."""

    async def shield(self, work: Coroutine[Any, Any, T]) -> T:
        """Await tidying up. Even a repeated cancellation waits until it is done."""

    def is_cancelled(self) -> bool:
        """Say whether the caller's task has been cancelled, even if it has not yet been woken."""

    def start(self, work: "Procedure[T]", *, blocks: bool) -> Task[T]:
        """Start work with a runtime of its own. If it `blocks`, that is always a thread's."""


#: Something to run, on whichever runtime it is given.
Procedure = Callable[[Runtime], Coroutine[Any, Any, T]]


class Threads:
    """The runtime of a thread."""

    async def call(self, work: Callable[[], T]) -> T:
        return work()

    async def resolve(self, value: T | Awaitable[T]) -> T:
        if inspect.isawaitable(value):
            raise not_awaited(value, "use it through mam_fsm.aio")
        return value

    async def wait(self, flags: Sequence[Flag], timeout: float | None = None) -> bool:
        if len(flags) == 1:
            return _wait(flags[0], timeout)
        woken = threading.Event()
        with ExitStack() as listening:
            for flag in flags:
                listening.enter_context(flag.calling(woken.set))
            return _wait(woken, timeout)

    async def shield(self, work: Coroutine[Any, Any, T]) -> T:
        return await work

    def is_cancelled(self) -> bool:
        return False

    def start(self, work: Procedure[T], *, blocks: bool) -> Task[T]:
        return in_thread(work, self)


def _wait(event: threading.Event, timeout: float | None) -> bool:
    # A signal that comes just as a wait begins, or goes to another thread, does not end the wait,
    # and Python runs its handler only when the main thread next wakes.
    while timeout is None and not event.wait(1):
        pass
    return event.wait(timeout)


def in_thread(work: Procedure[T], runtime: Runtime) -> Task[T]:
    task: Task[T] = Task()
    enter = contextvars.copy_context().run
    start_thread(lambda: enter(lambda: drive(task.run(work, runtime))))
    return task


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits nothing but a thread's runtime."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise RuntimeError("a coroutine was suspended outside an event loop")


@contextmanager
def exiting_if_forked() -> Iterator[None]:
    """End a child process that a user's code forks in the block, when the child leaves the block.

    The child would otherwise go on as the runner, and its answer would move its parent's job.
    """
    parent, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        if os.getpid() == parent:
            raise
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        else:
            sys.excepthook(type(error), error, error.__traceback__)
            status = 1
    if os.getpid() != parent:
        with suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


def not_awaited(value: object, advice: str) -> BadInput:
    if inspect.iscoroutine(value):
        value.close()
    return BadInput(f"it returned something to await; {advice}")


def check_callback(name: str, callback: object) -> None:
    if callback is not None and (not callable(callback) or is_coroutine_function(callback)):
        raise BadInput(f"{name} must be a plain function of a job, not {callback!r:.80}")


def is_coroutine_function(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


# Starting a thread costs as much as a commit, so each waits a moment for more work. They are daemon
# threads, which the standard library's pool lacks: a handler that hangs must not hold up the exit.
_LINGER = 0.1
_Inbox = queue.SimpleQueue[Callable[[], object]]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def start_thread(work: Callable[[], object]) -> None:
    """Run work at once, in a thread that has nothing else to do."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(
            target=_work_through, args=(inbox,), name="mam-fsm task", daemon=True
        ).start()
    inbox.put(work)


def _work_through(inbox: _Inbox) -> None:
    while True:
        try:
            work = inbox.get(timeout=_LINGER)
        except queue.Empty:
            with suppress(ValueError):  # someone has just taken the inbox, so work is on its way
                _idle.remove(inbox)
                return
        else:
            work()
            del work  # it holds the job's data
            _idle.append(inbox)
