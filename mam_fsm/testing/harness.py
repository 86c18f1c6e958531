"""The fault harness under `check_loop` and `check_handlers`.

A `Trial` is one run of the user's code, on a new registry and a fake clock. The code reaches
`Point`s, such as an agent's turn, and the trial's `Plan` puts faults at some of them. `Harness`
tries plans, the smallest first, and tells the story of the first one that the code mishandles.
Each check brings a `Subject`, which runs the code, carries faults out and judges the result.
"""

import contextvars
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import attrs

from mam_fsm.agents.turn import VERDICTS
from mam_fsm.errors import MamError
from mam_fsm.numbers import check_seconds
from mam_fsm.registry import Job, Registry, Transition
from mam_fsm.testing.fakes import FakeClock, faults_except
from mam_fsm.text import duration, one_line

#: Code that makes this many calls with no fault is taken never to stop.
_MOST_HEALTHY_CALLS = 2000
_STORY_LINES = 24

Place = Literal["turn", "send", "visit", "wait"]
#: The faults that can strike at each place, the plainest first, and how a story tells them.
Faults = Mapping[Place, Mapping[str, str]]


class LoopFailed(MamError, AssertionError):
    """A loop or a handler mishandled a fault. The message is the `story` of how.

    `rule` names what it did wrong, `faults` holds the kinds of the faults that it took, and
    `script` is what the agent did, for `ScriptedAgent(*script)`.
    """

    def __init__(
        self, story: str, rule: str, faults: tuple[str, ...], script: tuple[str, ...]
    ) -> None:
        super().__init__(story, rule, faults, script)
        self.rule = rule
        self.faults = faults
        self.script = script

    def __str__(self) -> str:
        return str(self.args[0])


class StopTrial(BaseException):
    """Ends the user's code from inside, past its `except Exception`."""


class Point(NamedTuple):
    """Where a fault can strike: the nth turn, send, visit or wait with this role and state."""

    place: Place
    role: str = ""
    state: str = ""
    nth: int = 0
    #: At a wait, the events that can be sent there.
    events: tuple[str, ...] = ()

    @property
    def series(self) -> "Point":
        """What this point has in common with its repeats."""
        return self._replace(nth=0)

    def __str__(self) -> str:
        name = f"{self.role} {self.place} {self.nth}".lstrip()
        return f"{name} in {self.state}" if self.state else name


@attrs.frozen
class Fault:
    point: Point
    kind: str
    #: Whether it strikes again at every later point of the series.
    lasting: bool = False

    def strikes(self, point: Point) -> bool:
        if self.lasting and point.series == self.point.series:
            return point.nth >= self.point.nth
        return point == self.point


Plan = tuple[Fault, ...]


@attrs.frozen
class Reached:
    """A point that a trial reached, and what it met there: a fault's kind, or "yes"."""

    point: Point
    kind: str
    job_id: str
    #: The registry's cursor just before, which places it among the transitions.
    cursor: int


@cache
def _empty_database() -> bytes:
    """Return a new registry's file. Copying that is far quicker than creating its tables again."""
    with tempfile.TemporaryDirectory(prefix="mam-fsm-") as folder:
        Registry(folder).close()
        return Path(folder, "registry.db").read_bytes()


class Trial:
    """One run of the user's code, and the record of what happened in it."""

    def __init__(self, plan: Plan, most_calls: int, resources: ExitStack) -> None:
        self.plan = plan
        #: What is closed once the trial has been judged.
        self.resources = resources
        folder = tempfile.TemporaryDirectory(prefix="mam-fsm-", ignore_cleanup_errors=True)
        self.folder = resources.enter_context(folder)
        Path(self.folder, "registry.db").write_bytes(_empty_database())
        self.clock = FakeClock()
        #: No fault strikes this registry.
        self.registry = resources.enter_context(Registry(self.folder, clock=self.clock))
        self.reached: list[Reached] = []
        #: The jobs and their steps, as they stood when the code returned.
        self.jobs: list[Job] = []
        self.transitions: list[Transition] = []
        self.error: BaseException | None = None
        #: Why the code had to be stopped, if it did.
        self.stopped: str | None = None
        self.is_over = False
        self.failure: LoopFailed | None = None
        self._calls_left = most_calls
        self._counts: Counter[Point] = Counter()
        self._lock = threading.Lock()

    def run(self, code: Callable[[], object], timeout: float) -> None:
        """Call the code in a thread, so that even code that blocks for ever is judged."""

        def call() -> None:
            try:
                code()
            except StopTrial:
                pass
            except BaseException as error:
                self.error = error

        thread = threading.Thread(target=contextvars.copy_context().run, args=(call,), daemon=True)
        thread.start()
        try:
            thread.join(timeout)
            if thread.is_alive():
                self.stopped = f"it had not returned after {duration(timeout)} of real time"
            self.jobs = self.registry.jobs()
            self.transitions = list(self.registry.follow(timeout=0))
        finally:
            self.is_over = True

    def count_call(self) -> None:
        """Stop the code if it has made too many calls, or if its trial is over."""
        self._calls_left -= 1
        if self._calls_left < 0:
            self.stopped = "it keeps trying, with no limit"
        if self.is_over or self.stopped:
            raise StopTrial

    def reach(self, series: Point, job_id: str) -> str:
        """Record that the code is at a series' next point. Return the fault there, or "yes"."""
        self.count_call()
        with self._lock:
            self._counts[series] += 1
            point = series._replace(nth=self._counts[series])
            kind = next((fault.kind for fault in self.plan if fault.strikes(point)), "yes")
            self.reached.append(Reached(point, kind, job_id, self.registry.cursor()))
        return kind

    def reached_at(self, place: Place, job: Job | None = None) -> list[Reached]:
        """Return the turns, sends or visits: of one job, or of all."""
        found = [met for met in self.reached if met.point.place == place]
        return [met for met in found if job is None or met.job_id == job.id]

    def job_name(self, id: str) -> str:
        """Name a job by its number: ids are random, and a story should read the same each time."""
        ids = [job.id for job in self.jobs]
        return f"job {ids.index(id) + 1}" if len(ids) > 1 and id in ids else "the job"


class Subject(Protocol):
    """The user's code, set up for one trial."""

    def run(self) -> None:
        """Run the code. Call the trial's `reach` at each point, and carry out the fault there."""

    def problems(self) -> Iterator[tuple[str, str]]:
        """Yield each rule that the code broke, with a sentence about it. The first is reported."""

    def ending(self) -> list[str]:
        """Return the lines that a story has after its last step."""


class Harness:
    """Trials of one subject, under the `faults` that `without` does not name."""

    def __init__(
        self,
        subject: Callable[[Trial], Subject],
        faults: Faults,
        without: Collection[str],
        timeout: float,
    ) -> None:
        self._subject, self._faults = subject, faults
        self._kinds = faults_except({kind: None for at in faults.values() for kind in at}, without)
        self._timeout = check_seconds("timeout", timeout, above_zero=True, most=86400)
        #: Each plan is tried once, so that it has one result even if the code's threads race.
        self.trials: dict[Plan, Trial] = {}

    def play(self, plan: Plan) -> Trial:
        """Return the trial of a plan, judged."""
        if plan not in self.trials:
            most_calls = 500 + 30 * len(self.play(()).reached) if plan else _MOST_HEALTHY_CALLS
            with ExitStack() as resources:
                trial = self.trials[plan] = Trial(plan, most_calls, resources)
                subject = self._subject(trial)
                trial.run(subject.run, self._timeout)
                trial.failure = self._judge(trial, subject)
        return self.trials[plan]

    def check(self, plan: Plan) -> Trial:
        """Return the trial of a plan, or raise `LoopFailed` if the code mishandled it."""
        __tracebackhide__ = True  # for pytest: the story is the report
        trial = self.play(plan)
        if trial.failure:
            raise trial.failure from trial.error
        return trial

    def search(self, combinations: int, is_enough: Callable[[], bool] = lambda: False) -> bool:
        """Check each single fault, and then some combinations. Say whether that was all of them.

        The search is breadth first, so that the first plan to fail has the fewest faults.
        """
        __tracebackhide__ = True
        waiting = deque(self._with_one_more_fault(self.check(())))
        while waiting:
            if len(waiting[0]) > 1:
                if not combinations or is_enough():
                    return False
                combinations -= 1
            trial = self.check(waiting.popleft())
            waiting.extendleft(_with_last_fault_lasting(trial))
            waiting.extend(self._with_one_more_fault(trial))
        return True

    def faults_at(self, points: Collection[Point]) -> list[Fault]:
        """Return each fault that can strike at one of these points, the plainest kinds first."""
        return [
            Fault(point, kind)
            for kind in self._kinds
            for point in points
            if kind in self._faults[point.place] and kind in (point.events or [kind])
        ]

    def _with_one_more_fault(self, trial: Trial) -> list[Plan]:
        free = [p for p in _later_points(trial) if not any(f.strikes(p) for f in trial.plan)]
        return [(*trial.plan, fault) for fault in self.faults_at(free)]

    def _judge(self, trial: Trial, subject: Subject) -> LoopFailed | None:
        for rule, problem in subject.problems():
            faults = "; and ".join(map(self._tell_fault, trial.plan)) or "none at all"
            lines = [problem, "", f"Smallest fault: {faults}.", *self._timeline(trial)]
            kinds = tuple(fault.kind for fault in trial.plan)
            script = tuple(turn.kind for turn in trial.reached_at("turn"))
            return LoopFailed("\n".join(lines + subject.ending()), rule, kinds, script)
        return None

    def _tell_fault(self, fault: Fault) -> str:
        when = f"from {fault.point} on" if fault.lasting else f"at {fault.point}"
        return f"{when}, {self._tell(fault.point, fault.kind)}"

    def _tell(self, point: Point, kind: str) -> str:
        if kind in ("yes", "no"):
            yes, no = VERDICTS[point.role]
            return f'the agent says "{yes if kind == "yes" else no}"'
        return self._faults[point.place][kind]

    def _timeline(self, trial: Trial) -> list[str]:
        entries = []
        for step in trial.transitions:
            why = f" ({step.reason})" if step.reason else ""
            text = f"{trial.job_name(step.job_id)}: {step.src} -{step.event}-> {step.dst}{why}"
            entries.append((step.cursor, f"  {one_line(text)}"))
        for met in trial.reached:
            if met.point.place == "turn" or met.kind != "yes":
                mark = " " if met.kind == "yes" else "!"
                entries.append(
                    (met.cursor, f"{mark} {met.point}: {self._tell(met.point, met.kind)}")
                )
        lines = [text for _, text in sorted(entries, key=lambda entry: entry[0])]
        if len(lines) > _STORY_LINES:
            kept = _STORY_LINES // 2
            lines[kept:-kept] = [f"  … {len(lines) - 2 * kept} more steps …"]
        return lines


def _later_points(trial: Trial) -> list[Point]:
    """Return the points that a trial reached after its last fault first struck."""
    points = [met.point for met in trial.reached]
    if not trial.plan:
        return points
    last = trial.plan[-1]
    return points[points.index(last.point) + 1 :] if last.point in points else []


def _with_last_fault_lasting(trial: Trial) -> Iterator[Plan]:
    """If the code tried again after its last fault, yield the plan in which that never helps."""
    *earlier, last = trial.plan
    tried_again = any(point.series == last.point.series for point in _later_points(trial))
    # A second visit is the spec's choice and not the code's, and `verify` has bounded those.
    if tried_again and not last.lasting and last.point.place in ("turn", "send"):
        yield (*earlier, attrs.evolve(last, lasting=True))
