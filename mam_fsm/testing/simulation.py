"""One run of a user's loop, on a throwaway registry, with faults at planned points."""

import contextvars
import inspect
import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mam_fsm.agents.turn import Turn
from mam_fsm.errors import BadInput, RegistryError, WaitTimeout
from mam_fsm.registry import Registry
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import Row
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx
from mam_fsm.registry.watcher import Wait, Watcher
from mam_fsm.testing.agent import ScriptedAgent, pass_deadline
from mam_fsm.testing.clock import FakeClock
from mam_fsm.testing.faults import STORE_FAULT, Plan, Point, Reached, Run
from mam_fsm.text import duration

T = TypeVar("T")
Loop = Callable[[Any, ScriptedAgent], object]


class _Stop(BaseException):
    """Ends a loop from inside, past its `except Exception`."""


def simulate(loop: Loop, plan: Plan, max_calls: int, timeout: float) -> Run:
    """Run a loop until it returns, makes `max_calls` turns and writes, or takes `timeout`."""
    with tempfile.TemporaryDirectory(prefix="mam-fsm-", ignore_cleanup_errors=True) as folder:
        world = _World(folder, plan, max_calls)
        try:
            return world.play(loop, timeout)
        finally:
            world.over = True
            world.registry.close()
            world.observer.close()


class _World:
    def __init__(self, folder: str, plan: Plan, max_calls: int) -> None:
        self.run = Run(plan)
        self.clock = FakeClock()
        self.over = False
        #: The same jobs without the faults, as another process would see them.
        self.observer = Registry(folder, clock=self.clock)
        self.registry = Registry(folder, clock=self.clock)
        self.registry.core = _FaultyCore(folder, self)
        self._max_calls = max_calls
        self._calls = 0
        self._reached: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._bystanders = set(threading.enumerate())

    def play(self, loop: Loop, timeout: float) -> Run:
        # In a thread, so that a loop that blocks for ever still gets its verdict.
        enter = contextvars.copy_context().run
        thread = threading.Thread(target=enter, args=(self._call, loop), daemon=True)
        thread.start()
        thread.join(timeout)
        run = self.run
        if thread.is_alive():
            run.stopped = f"it had not returned after {duration(timeout)} of real time"
        run.jobs = self.observer.jobs()
        run.transitions = list(self.observer.follow(timeout=0))
        return run

    def _call(self, loop: Loop) -> None:
        agent = _PlannedAgent(self)
        try:
            if inspect.iscoroutinefunction(loop):
                import asyncio

                from mam_fsm.aio.registry import Registry as AsyncRegistry

                asyncio.run(loop(AsyncRegistry(self.registry), agent))
            elif inspect.iscoroutine(result := loop(self.registry, agent)):
                result.close()
                raise BadInput("the loop returned a coroutine; define it with `async def`")
        except _Stop:
            pass
        except BaseException as error:
            self.run.error = error

    def count_call(self) -> None:
        self._calls += 1
        if self._calls > self._max_calls:
            self.run.stopped = "it keeps trying, with no limit"
        if self.over or self.run.stopped:
            raise _Stop

    def reach(self, where: str, job_id: str) -> str:
        """Record that the loop is at its next point, and return what it meets there."""
        self.count_call()
        with self._lock:
            self._reached[where] += 1
            point = Point(where, self._reached[where])
            kind = next((fault.kind for fault in self.run.plan if fault.strikes(point)), "yes")
            self.run.reached.append(Reached(point, kind, job_id, self.observer.cursor()))
        return kind

    def loop_is_alone(self) -> bool:
        """Whether no other thread of the loop's could be moving a job."""
        others = set(threading.enumerate()) - self._bystanders - {threading.current_thread()}
        return all(thread.name == "mam-fsm watcher" for thread in others)


class _PlannedAgent(ScriptedAgent):
    def __init__(self, world: _World) -> None:
        super().__init__(registry=world.observer, clock=world.clock)
        self._world = world

    def _step_for(self, turn: Turn) -> str:
        job = None if turn.job_id else self._live_job(turn)
        return self._world.reach(turn.role, job.id if job else turn.job_id)

    def _never_asked(self, turn: Turn) -> NoReturn:
        self._world.run.collected_undelivered = True
        super()._never_asked(turn)


class _FaultyCore(Core):
    def __init__(self, folder: str, world: _World) -> None:
        super().__init__(Path(folder).resolve(), world.clock, lease=15, mirror=False)
        self._world = world
        self.watcher = _InstantWatcher(self, world)

    def step(self, id: str, message: Message) -> Row:
        if self._world.reach("send", id) == STORE_FAULT:
            raise RegistryError("cannot use the registry: a scripted failure")
        return super().step(id, message)

    def change(self, id: str, change: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        def noting_release(tx: Tx, row: Row) -> T:
            new = change(tx, row, *args, **kwargs)
            if isinstance(new, Row) and row.owner and not new.owner and not new.outcome:
                self._world.run.released.add(id)
            return new

        return super().change(id, noting_release)

    def write(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        self._world.count_call()
        return super().write(work, *args, **kwargs)


class _InstantWatcher(Watcher):
    """A wait that only time can end moves the fake clock, in place of waiting."""

    def __init__(self, core: Core, world: _World) -> None:
        super().__init__(core.store, core.current)
        self._world = world

    def wait(self, wait: Wait[T]) -> T:
        world, real_end = self._world, wait.end()
        end = math.inf if wait.timeout is None else world.clock.now + wait.timeout
        while True:
            alone = world.loop_is_alone()  # first, or a thread's last step could go unseen
            if (result := wait.attempt()) is not None:
                return result
            if alone or world.over:
                world.count_call()
                self._pass_time(wait, end)
            else:
                time.sleep(min(wait.time_left(real_end), 0.002))

    def _pass_time(self, wait: Wait[T], end: float) -> None:
        world = self._world
        live = [job for job in world.observer.jobs(live=True) if job.id in (wait.jobs or ())]
        due = {job.deadline_at.timestamp(): job for job in live if job.deadline_at}
        if due and min(due) <= end:
            world.run.awaited = world.run.awaited or due[min(due)]
            pass_deadline(world.clock, due[min(due)])
        elif end < math.inf:
            world.clock.now = max(world.clock.now, end)
            raise WaitTimeout(f"{wait.still} after {duration(wait.timeout or 0)}")
        else:
            raise _Stop  # a server with nothing left to claim has done its work
