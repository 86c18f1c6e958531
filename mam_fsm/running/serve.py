"""`serve`: running the jobs that wait for an owner, as they come."""

import logging
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Protocol

from mam_fsm.errors import BadInput, JobNotFound, RegistryError, RegistryReplaced
from mam_fsm.machine import Spec
from mam_fsm.numbers import check_count
from mam_fsm.registry import Registry, claiming, rules, stored_specs, ties
from mam_fsm.registry.core import Core
from mam_fsm.registry.ownership import Ownership, stops_a_service
from mam_fsm.registry.rows import DamagedJob, Row, read_data
from mam_fsm.running.handlers import Handlers, Program, as_actions, misfit
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Flag, Runtime, Task, Threads, drive
from mam_fsm.running.waiting import RUNNER_GRACE
from mam_fsm.text import describe

log = logging.getLogger("mam_fsm")

#: The seconds between looks at the caller's `stop`, which has no way to call back.
STOP_POLL = 0.1
#: A job that its clocks would move this often is taken to go round its waits until it fails.
_MOST_STEPS = 1000


class Stoppable(Protocol):
    """A `threading.Event`, an `asyncio.Event`, or the like."""

    def is_set(self) -> bool: ...


def check_stop(stop: object) -> None:
    if stop is not None and not callable(getattr(stop, "is_set", None)):
        raise BadInput(f"stop must be an Event, not {stop!r:.80}")


def serve(
    reg: Registry,
    spec: Spec,
    handlers: Handlers,
    *,
    concurrency: int = 3,
    until_idle: bool = False,
    stop: Stoppable | None = None,
) -> None:
    """Run unowned jobs, by priority and then oldest first, and wait for more.

    Ctrl-C or `SystemExit` stops the handlers at once, and leaves their jobs for the next owner. A
    job that cannot be taken over is cancelled.

    Args:
        reg: Where the jobs are stored.
        spec: Only jobs whose spec has this one's name are taken.
        handlers: For each live state, a function of a `Visit` that returns an event, or `WAIT`.
        concurrency: The most jobs to run at once. A job in a `WAIT` does not count.
        until_idle: Return once only a person could give it more to do.
        stop: An event. Once it is set, take no more jobs, and return when the running ones have
            ended or are in a `WAIT`.
    """
    if not isinstance(reg, Registry):
        raise BadInput(f"serve needs a Registry, not {reg!r:.80}")
    queue = Queue.of_spec(reg, spec, handlers)
    drive(serve_from(queue, Threads(), concurrency, until_idle, stop))


class Source(Protocol):
    """Where `serve_from` gets its jobs."""

    core: Core

    def take_next(self, ownership: Ownership) -> Program | None:
        """Give the ownership a job that can be run now, and return what runs that job."""

    def on_done(self, ownership: Ownership) -> None:
        """Called once the ownership's job has ended, or has been let go."""

    def is_idle(self) -> bool:
        """Say whether only a person could bring it another job."""


class Queue:
    """The unowned jobs that some programs can run.

    `program_for` returns None for a spec whose jobs are to be left alone. `would_take` says whether
    a job in a state with a handler will be taken, now or in time.
    """

    def __init__(
        self,
        core: Core,
        program_for: Callable[[Spec], Program | None],
        would_take: Callable[[Row], bool] = lambda row: True,
    ) -> None:
        self.core, self._would_take = core, would_take
        self.program_for = lru_cache(maxsize=256)(program_for)
        #: The job that last kept it from being idle. Trying that first saves reading a long queue.
        self._awaited: str | None = None

    @classmethod
    def of_spec(
        cls, reg: Registry, spec: Spec, handlers: object, aio_reg: object = None
    ) -> "Queue":
        spec = stored_specs.admit(spec)
        actions = as_actions(handlers, spec, reg, aio_reg)
        Program.with_every_state(spec, actions)
        warn_once = cache(partial(log.warning, "leaving jobs alone, since %s"))

        def program_for(its: Spec) -> Program | None:
            if its.name != spec.name:
                return None
            if problem := misfit(spec, its):
                warn_once(problem)
                return None
            return Program(its, actions)

        return cls(reg.core, program_for)

    def has_handler(self, spec: Spec, state: str) -> bool:
        program = self.program_for(spec)
        return program is not None and state in program.actions

    def rows(
        self, wanted: claiming.Wanted, skipped: Container[tuple[int, int]] = ()
    ) -> Iterator[Row]:
        """Yield the jobs that `claiming.waiting` does, with no transaction open meanwhile."""
        after = None
        while page := self.core.read(claiming.page, wanted, after, skipped):
            yield from page
            after = page[-1]

    def take_next(self, ownership: Ownership) -> Program | None:
        # Reading first spares an idle server the write lock.
        if self.core.read(claiming.has_any, self.has_handler) and ownership.take(
            partial(claiming.claim, wanted=self.has_handler)
        ):
            return self.program_for(self.core.spec(ownership.row))
        return None

    def on_done(self, ownership: Ownership) -> None:
        """Nothing is kept for a job."""

    def is_idle(self) -> bool:
        self.core.settle_all()
        for row in self._unowned():
            with suppress(DamagedJob):
                if not (row.owner or row.outcome or row.reserved) and self._will_be_runnable(row):
                    self._awaited = row.id
                    return False
        return True

    def _unowned(self) -> Iterator[Row]:
        with suppress(JobNotFound, DamagedJob):
            yield from [self.core.current(self._awaited)] if self._awaited else []
        of_our_specs = self.rows(lambda spec, _state: self.program_for(spec) is not None)
        yield from chain(of_our_specs, self.core.read(claiming.held_by_needs))

    def _will_be_runnable(self, row: Row) -> bool:
        """Say whether a job can reach a handler by clocks or live dependencies alone."""
        core = self.core
        if (program := self.program_for(core.spec(row))) is None:
            return False
        read_data(row)  # raises for a damaged job, which would never be taken
        for needed in core.read(ties.unmet_needs, row) if row.unmet else ():
            if needed.owner is None and self.program_for(core.spec(needed)):
                return False  # skip this job: its unowned dependency is checked separately
        if row.state in program.actions:
            return self._would_take(row)
        for _ in range(_MOST_STEPS):
            _, row = rules.receive(row, program.spec, *rules.overdue_step(row, program.spec, None))
            if row.state not in program.waits:
                break
        return row.state in program.actions


async def serve_from(
    source: Source, runtime: Runtime, concurrency: int, until_idle: bool, stop: Stoppable | None
) -> None:
    """Start a runner for each job that the source gives, until `stop` is set or it is idle."""
    check_count("concurrency", concurrency, least=1)
    check_stop(stop)
    is_stopped = stop.is_set if stop is not None else lambda: False
    core, woken = source.core, Flag()
    running: dict[Ownership, Task[None]] = {}
    is_interrupted = False
    # `asyncio.run` cancels every task at once, so a handler may learn of it before this task.
    new_ownership = partial(Ownership, core, lambda: is_interrupted or runtime.is_cancelled())
    # An interruption can come between taking a job and starting its runner.
    taking = new_ownership()

    async def start_all() -> None:
        nonlocal taking
        while len(running) < concurrency and not is_stopped():
            if (program := await runtime.call(partial(source.take_next, taking))) is None:
                return
            running[taking] = runtime.start(Runner(taking, program).run_and_leave, blocks=False)
            running[taking].finished.call_when_set(woken.set)
            taking = new_ownership()

    def reap() -> None:
        for ownership, task in list(running.items()):
            if task.finished.is_set():
                del running[ownership]
                if isinstance(task.error, KeyboardInterrupt | RegistryReplaced):
                    raise task.error
                if task.error is not None:
                    log.warning("job %s: %s", ownership.row.id, describe(task.error))
                source.on_done(ownership)

    async def finish_all(timeout: float | None) -> None:
        end = None if timeout is None else time.monotonic() + timeout
        while running and await runtime.wait(
            [task.finished for task in running.values()], end and max(end - time.monotonic(), 0)
        ):
            reap()

    def stop_jobs(error: BaseException) -> None:
        taking.leave(error)
        for ownership in running:
            ownership.stop(error)

    async def stop_at_once(error: BaseException) -> None:
        await runtime.call(partial(stop_jobs, error))
        with suppress(Exception):
            await finish_all(RUNNER_GRACE)

    try:
        await runtime.call(core.settle_all)
        with core.watcher.watch(None, woken.set):
            while not is_stopped():
                woken.clear()
                try:
                    reap()
                    await start_all()
                    if until_idle and not running and await runtime.call(source.is_idle):
                        return
                except RegistryReplaced:
                    raise
                except RegistryError as error:
                    log.warning("%s", error)  # the watcher sets `woken` again within a second
                    # A job that was taken just before the fault is left as a death would leave it.
                    if taking.has_job:
                        taking.walk_away()
                    taking = new_ownership()
                    await runtime.wait([Flag()], STOP_POLL)
                while not (await runtime.wait([woken], STOP_POLL) or is_stopped()):
                    pass
        await finish_all(None)
    except BaseException as error:
        if is_interrupted := stops_a_service(error):
            await runtime.shield(stop_at_once(error))
            raise
        try:
            with suppress(Exception):
                # The jobs of a registry that has gone stop their agents soon.
                await finish_all(RUNNER_GRACE if isinstance(error, RegistryReplaced) else None)
        except BaseException as interrupt:
            is_interrupted = True
            await runtime.shield(stop_at_once(interrupt))
            raise
        raise
