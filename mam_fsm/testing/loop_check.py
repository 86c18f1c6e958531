"""`check_loop`: a loop of the user's own, with faults at its agent's turns and at its sends."""

import copy
import inspect
import math
import random
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import attrs
import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from mam_fsm.agents.turn import Turn
from mam_fsm.errors import BadInput, InvalidTransition, JobFinished, RegistryError, WaitTimeout
from mam_fsm.numbers import check_count
from mam_fsm.registry import Job
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import Progress, Row
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx
from mam_fsm.registry.watcher import Wait, Watcher
from mam_fsm.testing.fakes import FAULTS, ScriptedAgent, pass_deadline
from mam_fsm.testing.harness import Faults, Harness, Plan, Point, Reached, StopTrial, Trial
from mam_fsm.text import describe, duration, one_line

T = TypeVar("T")
Loop = Callable[[Any, ScriptedAgent], object]

LOOP_FAULTS: Faults = {"turn": FAULTS, "send": {"store_failed": "the registry cannot be written"}}
#: No loop raises these on purpose. It may raise anything else to say that its job failed.
_MISTAKES = (AssertionError, AttributeError, LookupError, NameError, TypeError, BadInput)
_ADVICE = 'Send "fail" with a reason on every way out, or use ask() in a scope, which does.'


def check_loop(
    loop: Loop, *, without: Collection[str] = (), runs: int = 200, timeout: float = 30
) -> int:
    """Run `loop(reg, agent)` under faults, and raise `LoopFailed` with the smallest it mishandles.

    Each run has a new registry on a fake clock, and one agent for every role. Each single fault
    is tried at each turn and `send`; then up to `runs` combinations, the smallest first; then,
    if any are left, `runs` more from Hypothesis. Returns how many runs there were.

    `without` names faults to leave out. `timeout` bounds one run, in real seconds.
    """
    __tracebackhide__ = True  # for pytest: the story is the report
    if not callable(loop):
        raise BadInput(f"check_loop needs a function of a registry and an agent, not {loop!r:.80}")
    check_count("runs", runs)
    harness = Harness(partial(_LoopRun, loop), LOOP_FAULTS, without, timeout)
    healthy = harness.check(())
    if not healthy.jobs or not healthy.reached_at("turn"):
        raise BadInput(
            "nothing was checked: the loop must create a job in the registry that it is given, "
            "and give a turn to the agent that it is given"
        )
    if not harness.search(combinations=runs) and runs:
        harness.check(_generated_failure(harness, runs))
    return len(harness.trials)


def _generated_failure(harness: Harness, runs: int) -> Plan:
    """Have Hypothesis find a plan that fails, and shrink it. Return the empty plan if none does."""
    points = {met.point for trial in harness.trials.values() for met in trial.reached}
    once = harness.faults_at(sorted(points))
    faults = st.sampled_from(once + [attrs.evolve(fault, lasting=True) for fault in once])
    plans = st.lists(faults, min_size=1, max_size=8, unique_by=lambda fault: fault.point)
    settings = hypothesis.settings(
        max_examples=runs,
        database=None,
        deadline=None,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )

    def fails(plan: Plan) -> bool:
        return harness.play(plan).failure is not None

    try:
        return hypothesis.find(plans.map(tuple), fails, settings=settings, random=random.Random(0))
    except NoSuchExample:
        return ()


class _LoopRun:
    """A loop in one trial: the registry and the agent that it is given, and its rules."""

    def __init__(self, loop: Loop, trial: Trial) -> None:
        self._loop, self.trial = loop, trial
        # The loop's registry is the trial's, but with a core of its own that faults can strike.
        self._registry = trial.resources.enter_context(copy.copy(trial.registry))
        self._registry.core = _FaultyCore(self)
        self._earlier_threads = set(threading.enumerate())
        #: The jobs that were handed on by `release`.
        self.released: set[str] = set()
        #: A job that the loop waited for while nothing could move it.
        self.awaited: Job | None = None
        #: Whether the loop asked for the report of a turn that was never delivered.
        self.collected_undelivered = False

    def run(self) -> None:
        agent = _PlannedAgent(self)
        if inspect.iscoroutinefunction(self._loop):
            import asyncio

            from mam_fsm.aio.registry import Registry as AsyncRegistry

            asyncio.run(self._loop(AsyncRegistry(self._registry), agent))
        elif inspect.iscoroutine(result := self._loop(self._registry, agent)):
            result.close()
            raise BadInput("the loop returned a coroutine; define it with `async def`")

    def is_alone(self) -> bool:
        """Say whether no other thread of the loop's could be moving a job."""
        others = set(threading.enumerate()) - self._earlier_threads - {threading.current_thread()}
        return all(thread.name == "mam-fsm watcher" for thread in others)

    def problems(self) -> Iterator[tuple[str, str]]:
        trial = self.trial
        if trial.stopped:
            yield "never_returns", f"The loop does not end: {trial.stopped}."
        if trial.error is not None and _is_crash(trial):
            yield "crashed", f"The loop crashes with {type(trial.error).__name__}."
        if self.awaited:
            yield "left_live", _left_live(trial, self.awaited, "The loop waits for")
        for job in trial.jobs:
            name = trial.job_name(job.id)
            if job.outcome is None and not self._may_stay_live(job):
                yield "left_live", _left_live(trial, job, "The loop leaves")
            if job.reason == "abandoned":
                problem = f"The loop leaves its `with` block while {name} is still live."
                yield "abandoned", f"{problem}\n{_ADVICE}"
            if job.outcome == "success" and (lack := _missing_yes(trial.reached_at("turn", job))):
                yield "false_success", f"The loop lets {name} succeed, but {lack}."
        if self.collected_undelivered:
            problem = "The loop waits for the answer to a prompt that never arrived."
            yield "ignored_injection", problem

    def ending(self) -> list[str]:
        if self.trial.error is not None:
            return [f"  the loop raises {one_line(describe(self.trial.error))}"]
        return [] if self.trial.stopped else ["  the loop returns, and raises nothing"]

    def _may_stay_live(self, job: Job) -> bool:
        if job.id in self.released:
            return True
        if self.trial.error is None:
            return False
        # A loop that raises may leave a job that is still queued, or one that it could not write.
        sends = self.trial.reached_at("send", job)
        return sends[-1].kind != "yes" if sends else not self.trial.reached_at("turn", job)


def _is_crash(trial: Trial) -> bool:
    if isinstance(trial.error, SystemExit) and not trial.error.code:
        return False
    if not trial.plan:
        return True
    if isinstance(trial.error, InvalidTransition):
        return not isinstance(trial.error, JobFinished)
    return isinstance(trial.error, _MISTAKES)


def _left_live(trial: Trial, job: Job, what: str) -> str:
    assert job.deadline_at is not None
    wait = duration((job.deadline_at - job.entered_at).total_seconds())
    return (
        f"{what} {trial.job_name(job.id)} while it is {one_line(job.state)}. "
        f"Nobody is working on it, so it will take {wait} to time out.\n{_ADVICE}"
    )


def _missing_yes(turns: list[Reached]) -> str | None:
    """Say what a success lacks. Loops differ in how many must agree, so one yes is enough."""
    work = [turn.kind for turn in turns if turn.point.role == "worker"]
    if work and "yes" not in work:
        return 'no worker said "done"'
    reviews: list[str] = []
    for turn in turns:
        reviews = [*reviews, turn.kind] if turn.point.role == "reviewer" else []
    if reviews and "yes" not in reviews:
        return "no reviewer approved the last work"
    return None


class _PlannedAgent(ScriptedAgent):
    """An agent whose script is the trial's plan."""

    def __init__(self, loop: _LoopRun) -> None:
        super().__init__(registry=loop.trial.registry, clock=loop.trial.clock)
        self._loop = loop

    def _step_for(self, turn: Turn) -> str:
        job = None if turn.job_id else self._live_job(turn)
        return self._loop.trial.reach(Point("turn", turn.role), job.id if job else turn.job_id)

    def wait_until_unblocked(self, turn: Turn) -> None:
        """A person answers each dialog at once."""

    def _never_asked(self, turn: Turn) -> NoReturn:
        self._loop.collected_undelivered = True
        super()._never_asked(turn)


class _FaultyCore(Core):
    """The inside of a registry, in which a send fails where the trial's plan says so."""

    def __init__(self, loop: _LoopRun) -> None:
        super().__init__(
            Path(loop.trial.folder).resolve(), loop.trial.clock, lease=15, mirror=False
        )
        self._loop = loop
        self.watcher = _InstantWatcher(self, loop)

    def step(self, id: str, message: Message) -> Row:
        if self._loop.trial.reach(Point("send"), id) == "store_failed":
            raise RegistryError("cannot use the registry: a scripted failure")
        return super().step(id, message)

    def change(self, id: str, change: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        def noting_release(tx: Tx, row: Row) -> T:
            new = change(tx, row, *args, **kwargs)
            if isinstance(new, Row) and row.owner and not new.owner and not new.outcome:
                self._loop.released.add(id)
            return new

        return super().change(id, noting_release)

    def write(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        self._loop.trial.count_call()
        return super().write(work, *args, **kwargs)


class _InstantWatcher(Watcher):
    """A wait that only time can end moves the fake clock, in place of waiting."""

    def __init__(self, core: Core, loop: _LoopRun) -> None:
        super().__init__(core.store, core.current)
        self._loop = loop

    def wait(self, wait: Wait[T]) -> T:
        trial, real_end = self._loop.trial, wait.end()
        end = math.inf if wait.timeout is None else trial.clock.now + wait.timeout
        while True:
            alone = self._loop.is_alone()  # first, or a thread's last step could go unseen
            if (result := wait.attempt()) is not None:
                return result
            if alone or trial.is_over:
                trial.count_call()
                self._pass_time(wait, end)
            else:
                time.sleep(min(wait.time_left(real_end), 0.002))

    @contextmanager
    def watch(
        self,
        jobs: Collection[str] | None,
        wake: Callable[[], object],
        since: Progress | None = None,
    ) -> Iterator[None]:
        """With `since`, a runner waits for its job's next step. A backoff then passes at once."""
        trial = self._loop.trial
        for job in map(trial.registry.get, jobs if jobs and since else ()):
            if not job.owned and trial.registry.spec(job.id).state(job.state).backoff:
                pass_deadline(trial.clock, job)
        with super().watch(jobs, wake, since):
            yield

    def _pass_time(self, wait: Wait[T], end: float) -> None:
        trial = self._loop.trial
        live = [job for job in trial.registry.jobs(live=True) if job.id in (wait.jobs or ())]
        due = {job.deadline_at.timestamp(): job for job in live if job.deadline_at}
        if due and min(due) <= end:
            self._loop.awaited = self._loop.awaited or due[min(due)]
            pass_deadline(trial.clock, due[min(due)])
        elif end < math.inf:
            trial.clock.now = max(trial.clock.now, end)
            raise WaitTimeout(f"{wait.still} after {duration(wait.timeout or 0)}")
        else:
            raise StopTrial  # a server with nothing left to claim has done its work
