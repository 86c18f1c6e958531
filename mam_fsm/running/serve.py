"""`serve`: running the jobs that wait for an owner, as they come."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Protocol

from mam_fsm.errors import BadInput, MamError, RegistryError, RegistryReplaced
from mam_fsm.machine import Spec
from mam_fsm.numbers import check_count
from mam_fsm.registry import Registry, claiming, stored_specs
from mam_fsm.registry.core import Core
from mam_fsm.registry.ownership import Ownership, Take, interrupted_by, is_interruption
from mam_fsm.registry.rows import Row
from mam_fsm.registry.store import Tx
from mam_fsm.running import handlers as handling
from mam_fsm.running.handlers import Program
from mam_fsm.running.prospects import Prospects
from mam_fsm.running.run import Handlers
from mam_fsm.running.runner import GRACE, Runner
from mam_fsm.running.runtime import Flag, Runtime, Task, Threads, drive
from mam_fsm.text import describe

log = logging.getLogger("mam_fsm")

#: The seconds between looks at `stop`, which cannot call us.
_STOP_POLL = 0.1


class Stoppable(Protocol):
    def is_set(self) -> bool: ...


def serve(
    reg: Registry,
    spec: Spec,
    handlers: Handlers,
    *,
    concurrency: int = 3,
    until_idle: bool = False,
    stop: Stoppable | None = None,
) -> None:
    """Run the unowned jobs whose spec has this one's name, oldest first, and wait for more.

    Once the event `stop` is set it takes no more, and returns when those that it has are done or
    in a `WAIT`. With `until_idle`, it returns once only a person could give it more to do.
    Ctrl-C cancels the jobs that it is running.
    """
    if not isinstance(reg, Registry):
        raise BadInput(f"serve needs a Registry, not {reg!r:.80}")
    server = plan_serve(reg, spec, handlers, allow_async=False)
    drive(server.serve(Threads(), concurrency, until_idle, stop))


def plan_serve(reg: Registry, spec: Spec, handlers: object, *, allow_async: bool) -> "Server":
    spec = stored_specs.admit(spec)
    actions = handling.checked(handlers, spec, allow_async=allow_async)
    handling.program(spec, actions, whole=True)

    def program_for(stored: Spec) -> Program | None:
        return handling.program(stored, actions, whole=False) if stored.name == spec.name else None

    return Server(reg.core, program_for)


class Server:
    """`program_for` returns None for a spec whose jobs are to be left alone."""

    def __init__(self, core: Core, program_for: Callable[[Spec], Program | None]) -> None:
        self.core = core
        self.program_for = lru_cache(maxsize=256)(program_for)
        self.running: dict[Runner, Task[None]] = {}
        #: Set when there may be something to do.
        self.woken = Flag()
        #: Called with the number of jobs that are still running when it is stopped.
        self.on_stop: Callable[[int], object] = lambda count: None
        self._prospects = Prospects(self.program_for, self.would_take)
        self._taking: Ownership | None = None

    def has_handler(self, spec: Spec, state: str) -> bool:
        return state in getattr(self.program_for(spec), "actions", ())

    def would_take(self, tx: Tx, row: Row) -> bool:
        """Say whether a job in a state with a handler is ours to take, now or in time."""
        return True

    def take_next(self) -> Runner | None:
        """Own the oldest job that can be run now."""
        if not self.core.read(lambda tx: any(claiming.waiting(tx, self.has_handler))):
            return None
        if not (
            ownership := self.own(lambda tx, owner: claiming.claim(tx, self.has_handler, owner))
        ):
            return None
        program = self.program_for(self.core.spec(ownership.row))
        assert program is not None
        return Runner(ownership, program)

    def own(self, take: Take) -> Ownership | None:
        ownership = self._taking = Ownership(self.core)
        return ownership if ownership.take(take) else None

    def on_done(self, runner: Runner) -> None:
        """Called once a job has ended, or has been let go."""

    def is_idle(self) -> bool:
        self.core.settle_all()
        return not self.core.read(self._prospects.any)

    async def serve(
        self, runtime: Runtime, concurrency: int, until_idle: bool, stop: Stoppable | None
    ) -> None:
        check_count("concurrency", concurrency, least=1)
        if stop is not None and not callable(getattr(stop, "is_set", None)):
            raise BadInput(f"stop must be an Event, not {stop!r:.80}")
        is_stopped = stop.is_set if stop is not None else lambda: False
        try:
            await runtime.call(self.core.settle_all)
            with self.core.watcher.watch(None, self.woken.set):
                while not is_stopped():
                    if await self._take_all(runtime, concurrency, until_idle, is_stopped):
                        return
                    while not (await runtime.wait([self.woken], _STOP_POLL) or is_stopped()):
                        pass
            if self.running:
                self.on_stop(len(self.running))
            await self._finish(runtime, None)
        except BaseException as error:
            cause = error
            if is_interruption(error):
                await runtime.call(lambda: self._cancel_all(cause))
            # Cancelled jobs, and those of a registry that has gone, stop their agents soon.
            is_brief = is_interruption(error) or isinstance(error, RegistryReplaced)
            try:
                with suppress(Exception):
                    await self._finish(runtime, 2 * GRACE if is_brief else None)
            except KeyboardInterrupt:
                await runtime.call(
                    lambda: self._cancel_all(cause if is_brief else KeyboardInterrupt())
                )
                raise
            raise

    async def _take_all(
        self, runtime: Runtime, most: int, until_idle: bool, is_stopped: Callable[[], bool]
    ) -> bool:
        """Start every job that there is room for. Return True if it is time to return."""
        self.woken.clear()
        try:
            self._reap()
            while len(self.running) < most and not is_stopped():
                if (runner := await runtime.call(self.take_next)) is None:
                    break
                task = self.running[runner] = runtime.start(runner.run_and_leave, blocks=False)
                task.finished.call_when_set(self.woken.set)
                self._taking = None
            return until_idle and not self.running and await runtime.call(self.is_idle)
        except RegistryReplaced:
            raise
        except RegistryError as error:
            log.warning("%s", error)  # the watcher wakes us again within a second
            await runtime.wait([Flag()], _STOP_POLL)
            return False

    def _reap(self) -> None:
        for runner, task in list(self.running.items()):
            if task.finished.is_set():
                del self.running[runner]
                if isinstance(task.error, KeyboardInterrupt | RegistryReplaced):
                    raise task.error
                if task.error is not None:
                    log.warning("job %s: %s", runner.ownership.row.id, describe(task.error))
                self.on_done(runner)

    async def _finish(self, runtime: Runtime, timeout: float | None) -> None:
        end = None if timeout is None else time.monotonic() + timeout
        while self.running:
            finished = [task.finished for task in self.running.values()]
            if not await runtime.wait(finished, end and max(end - time.monotonic(), 0)):
                return
            self._reap()

    def _cancel_all(self, error: BaseException) -> None:
        if self._taking is not None:
            self._taking.leave(error)
        for runner in self.running:
            with suppress(MamError):
                runner.ownership.send(interrupted_by(error))
