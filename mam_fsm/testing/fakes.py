"""What a test uses in place of time and of agents: a fake clock and a scripted agent."""

import math
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn, cast

from mam_fsm.agents.turn import VERDICTS, BaseAgent, Report, Turn, Verdict
from mam_fsm.errors import AgentError, BadInput, JobFinished
from mam_fsm.registry import Job, Registry
from mam_fsm.specs import PROVIDER_FAULTS

ScriptStep = str | Report | BaseException

#: What can go wrong in a turn, the plainest first, and how a story tells it.
FAULTS = {
    "injection_failed": "the prompt is never delivered",
    "no": "the agent says no",
    "agent_exited": "the agent exits without a report",
    "agent_idle": "the agent goes idle without a report",
    "agent_blocked": "the agent is stuck at a dialog",
    "bad_report": "the report has no verdict",
    "crash": "the agent's code raises RuntimeError",
    "hang": "the agent works until the job's deadline, and never reports",
    "freeze": "delivery hangs until the job's deadline",
    "late": "the agent says yes just after the job has timed out",
    "cancel": "someone else cancels the job, and then the agent says yes",
    "ctrl_c": "Ctrl-C is pressed",
}
#: The steps that act on the job, and so need its registry.
_NEED_REGISTRY = ("late", "cancel")

_WORDS = (
    "yes",
    "usage_limit",
    *PROVIDER_FAULTS,
    *VERDICTS["worker"],
    *VERDICTS["reviewer"],
    *FAULTS,
)


def faults_except(faults: Collection[str], without: Collection[str]) -> list[str]:
    """Return the faults that are not left out, and refuse a name that is none of them."""
    left_out = [without] if isinstance(without, str) else list(without)
    for name in left_out:
        if name not in faults:
            raise BadInput(f"{name!r} is not a fault; the faults are: {', '.join(faults)}")
    return [name for name in faults if name not in left_out]


class FakeClock:
    """Give it to `Registry(..., clock=)`. `now` is epoch seconds; set it to make the clock jump."""

    def __init__(self, now: float = 1_800_000_000.0) -> None:
        self.now = _finite("now", now)
        self._lock = threading.Lock()

    def __call__(self) -> float:
        return self.now

    def advance(self, seconds: float) -> None:
        """Let `seconds` pass, at once. It can stand in for `time.sleep`."""
        seconds = _finite("seconds", seconds)
        with self._lock:
            self.now += seconds

    def __repr__(self) -> str:
        return f"FakeClock({self.now!r})"


def _finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise BadInput(f"{name} must be a finite number of seconds, not {value!r}")
    return float(value)


def pass_deadline(clock: FakeClock, job: Job) -> None:
    """Move the clock to just after a live job's next deadline."""
    assert job.deadline_at is not None
    # A datetime is rounded to the microsecond, perhaps to just before the deadline.
    clock.now = max(clock.now, job.deadline_at.timestamp()) + 0.001


class ScriptedAgent(BaseAgent):
    """A worker or reviewer for tests. Each turn takes the next step of `script`; the last repeats.

    A step is a verdict, `"yes"` or `"no"` for whichever role it is asked in, a `Report`, an
    exception to raise, or a fault by name, such as `"injection_failed"` or `"hang"`. Given the
    job's `registry` and its fake `clock`, a hang takes no real time.
    """

    def __init__(
        self, *script: ScriptStep, registry: Registry | None = None, clock: FakeClock | None = None
    ) -> None:
        for step in script:
            if not isinstance(step, Report | BaseException) and step not in _WORDS:
                raise BadInput(
                    f"{step!r} is not a step; give a Report, an exception or one of: "
                    + ", ".join(_WORDS)
                )
            if step in _NEED_REGISTRY and registry is None:
                raise BadInput(f'the step "{step}" acts on the job, so give registry= too')
        if clock is not None and not _is_clock_of(clock, registry):
            raise BadInput(
                "the agent moves the clock to a job's deadline, so give a FakeClock, and as "
                "registry= the one that was made with it"
            )
        #: Every turn that it has been offered, delivered or not.
        self.turns: list[Turn] = []
        self.clock = clock
        self._registry = registry
        self._script = script or ("yes",)
        self._delivered: dict[Turn, ScriptStep] = {}
        self._lock = threading.Lock()

    def deliver(self, turn: Turn) -> None:
        """Take the next step for `turn`, and raise if it is a fault of delivery."""
        with self._lock:
            self.turns.append(turn)
            self._delivered.pop(turn, None)
            step = self._step_for(turn)
        if step == "freeze":
            self._wait_until_unwanted(turn)
        if step in ("injection_failed", "freeze"):
            raise AgentError("injection_failed", FAULTS[step])
        self._delivered[turn] = step

    def collect(self, turn: Turn) -> Report:
        """Return the report that the step of `turn` makes, or raise its fault."""
        yes, no = VERDICTS[turn.role]
        match step := self._delivered.get(turn):
            case None:
                self._never_asked(turn)
            case Report():
                return step
            case BaseException():
                raise step
            case "agent_exited" | "agent_idle" | "agent_blocked" | "bad_report":
                raise AgentError(step, FAULTS[step])
            case "usage_limit":
                raise AgentError(step, "the agent is at a usage limit", retry_in=60)
            case "provider_error":
                raise AgentError(step, "the agent's provider is overloaded")
            case "needs_login":
                raise AgentError(step, "the agent's key was rejected")
            case "crash":
                raise RuntimeError("a scripted crash")
            case "ctrl_c":
                raise KeyboardInterrupt("a scripted Ctrl-C")
            case "hang":
                self._wait_until_unwanted(turn)
                raise AgentError("agent_failed", "the agent was stopped while it worked")
            case "late":
                self._wait_until_unwanted(turn)
            case "cancel":
                self._cancel(turn)
        verdicts = {"yes": yes, "no": no, "late": yes, "cancel": yes}
        return Report(verdicts.get(step, cast(Verdict, step)))

    def __call__(self, turn: Turn) -> Report:
        """Take the whole `turn`, as a function agent does."""
        self.deliver(turn)
        return self.collect(turn)

    def _step_for(self, turn: Turn) -> ScriptStep:
        return self._script[min(len(self.turns), len(self._script)) - 1]

    def _never_asked(self, turn: Turn) -> NoReturn:
        raise AgentError("agent_idle", "the agent has no report, because it never got the prompt")

    def _live_job(self, turn: Turn) -> Job | None:
        """Return the turn's job if it is live. By default, that is the job with most steps."""
        assert self._registry is not None
        if turn.job_id:
            job = self._registry.get(turn.job_id)
            return None if job.outcome else job
        return max(self._registry.jobs(live=True), key=lambda job: job.version, default=None)

    def _wait_until_unwanted(self, turn: Turn) -> None:
        if self._registry is None or self.clock is None:
            turn.stop.wait()
            return
        job = self._live_job(turn)
        while job is not None and job.outcome is None:
            pass_deadline(self.clock, job)
            job = self._registry.get(job.id)

    def _cancel(self, turn: Turn) -> None:
        assert self._registry is not None
        if job := self._live_job(turn):
            with suppress(JobFinished):
                self._registry.cancel(job.id, detail="cancelled by the agent's script")


def _is_clock_of(clock: object, registry: Registry | None) -> bool:
    if registry is None or not isinstance(clock, FakeClock):
        return False
    # Not `==`: another thread may move the clock between the readings.
    return clock.now <= registry.now() <= clock.now
