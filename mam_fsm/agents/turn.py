"""What passes between a job and an agent: a turn goes in, a report comes back."""

import math
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import attrs

from mam_fsm import inside
from mam_fsm.usage import Usage

Role = Literal["worker", "reviewer"]
Verdict = Literal["done", "failed", "approve", "revise"]
#: Why a turn was left unfinished: its owner died, the agent met a usage limit, or a dialog came.
Resumption = Literal["takeover", "pause", "dialog"]
#: A figure of a turn's usage that a limit can count.
UsageFigure = Literal["tokens", "usd"]

#: The verdicts that each role may give: first its yes, then its no.
VERDICTS: Mapping[str, tuple[Verdict, Verdict]] = {
    "worker": ("done", "failed"),
    "reviewer": ("approve", "revise"),
}


class JobLink:
    """What an agent may tell its job during a turn. This default, for no job, keeps nothing."""

    def save(self, facts: Mapping[str, Any]) -> None:
        """Store `facts`, such as a session's id, as JSON. This agent's later turns get
        them as `saved`, merged into what was saved before. They are on disk when this returns.

        The key "report" is the path of the turn's report file, which `show` reads. It is kept only
        until the next turn that is a new one.
        """

    def note(self, text: str) -> None:
        """Keep `text` in the job's history, such as a tool call that was denied."""

    def record(self, text: str) -> None:
        """Add `text` to what the agent has printed in this turn, which `mam-fsm logs` shows.

        It returns at once, and a failure to store the text does not fail the turn.
        """

    def seconds_left(self) -> float:
        """Return the time until just before the job's next deadline, which would end the turn."""
        return math.inf

    def beat(self) -> None:
        """Show that work goes on. It is cheap enough to call for every sign of life."""

    def is_handed_on(self) -> bool:
        """Say whether `stop` is set because the job is being left for its next owner.

        An agent that has an `address` should then be left at work, for that owner to pick up.
        """
        return False

    def spend(self, usage: Usage) -> None:
        """Count the `usage` of a turn that gives no `Report`, because it fails or is stopped."""


@attrs.frozen(eq=False)
class Turn:
    """One request to one agent.

    `prompt` is the request, and `role` is `worker` or `reviewer`. `round` counts from 1, and
    `job_id` names the job. `stop` is set when the answer is no longer wanted. The other arguments
    are for transports, which tell the job about the turn through `job`.
    """

    prompt: str
    role: Role = "worker"
    round: int = 1
    job_id: str = ""
    stop: threading.Event = attrs.field(factory=threading.Event, repr=False)
    #: Where the job's work is, if that is known. An agent with no folder of its own runs there.
    folder: Path | None = attrs.field(default=None, kw_only=True)
    #: If `folder` is a job's own: the folder of the user's checkout that it is a copy of.
    checkout: Path | None = attrs.field(default=None, kw_only=True)
    #: What to add to the environment of a program that is run for this turn. None unsets.
    env: Mapping[str, str | None] = attrs.field(factory=dict, kw_only=True, repr=False)
    #: What this agent has stored with `job.save`, in this job's earlier turns.
    saved: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)
    #: The conversation that the handler has named for this turn, if any.
    session: str | None = attrs.field(default=None, kw_only=True)
    #: The JSON Schema that the answer must fit, if the handler gave `returns`.
    schema: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, repr=False)
    #: With `schema`: returns the value in JSON text, or raises `ValueError` if it does not fit.
    parse: Callable[[str], object] | None = attrs.field(default=None, kw_only=True, repr=False)
    #: Set if this turn was begun before, to why it was left. `prompt` is still the whole request.
    resumes: Resumption | None = attrs.field(default=None, kw_only=True)
    #: Whether the job can wait for a person. If so, a dialog is reported at once, as the fault
    #: `agent_blocked`, and the agent is left as it is, so that the turn can be resumed.
    can_block: bool = attrs.field(default=False, kw_only=True, repr=False)
    job: JobLink = attrs.field(factory=JobLink, kw_only=True, repr=False)

    def variables(self) -> dict[str, str | None]:
        """The changes to the environment that put a program inside this turn. None unsets."""
        own = {inside.JOB_ID: self.job_id, inside.ROLE: self.role, inside.ROUND: str(self.round)}
        return {**self.env, **own}


@attrs.frozen
class Report:
    """An agent's answer to a turn.

    `verdict` is `done` or `failed` from a worker, and `approve` or `revise` from a reviewer. `text`
    is the details, and `usage` is what the turn used, if the agent knows.
    """

    verdict: Verdict
    text: str = ""
    usage: Usage | None = None


@runtime_checkable
class Agent(Protocol):
    """A way to reach an agent. Both methods may block, and should give up once `turn.stop` is set.

    One thread calls `deliver` and then, unless it raised, always `collect`, even after a stop.
    Raise `AgentError` to choose the job's reason. An agent may serve several turns at once, so
    keep what a turn needs under the turn itself, which is hashable.
    """

    def deliver(self, turn: Turn) -> Path | None:
        """Return once the agent has the prompt of `turn`, with its report file, if any."""

    def collect(self, turn: Turn) -> Report:
        """Wait for the agent's report on `turn`. On a stop, interrupt the agent and raise."""


class AsyncAgent(Protocol):
    """An `Agent` whose methods are coroutines, for `mam_fsm.aio`. It is cancelled at a stop."""

    async def deliver(self, turn: Turn) -> Path | None:
        """As `Agent.deliver`."""

    async def collect(self, turn: Turn) -> Report:
        """As `Agent.collect`."""


AgentLike = Agent | Callable[[Turn], Report]
AnyAgent = AgentLike | AsyncAgent | Callable[[Turn], Awaitable[Report]]


class BaseAgent:
    """What an `Agent` may also offer, with the defaults of one that does not."""

    #: The longest that `deliver` takes. The default spec's deadlines stretch to fit it.
    delivery_limit: float = 0
    #: How long the agent is given to tidy up after a stop, before it is left behind.
    stop_limit: float = 0.25
    #: False for a check such as a test suite. No limit counts its turns, and none is reused.
    is_paid: bool = True

    def check(self) -> None:
        """Raise `BadInput` if the agent cannot be reached. Runs before a job is created."""

    def obstacle(self) -> str | None:
        """Say why a new job's turn could not start now, such as a dialog; None if it could.

        `work` asks this before it claims a job. It sends nothing, and returns within seconds.
        Raise `BadInput` if the agent has gone for good.
        """
        return None

    def address(self) -> str | None:
        """A name for an agent that goes on working after its job's owner has died, as a pane does.

        It is the same in every process that reaches this agent, and never means another agent.
        """
        return None

    def label(self) -> str:
        """What tells this agent from others that one handler asks, the same in every process."""
        return self.address() or type(self).__name__

    def reported_usage(self) -> Collection[UsageFigure]:
        """The figures that the agent can report. A limit on any other cannot count its turns."""
        return ("tokens", "usd")

    def wait_until_unblocked(self, turn: Turn) -> None:
        """Return once a person has answered the agent's dialog, or `turn.stop` is set."""
        turn.stop.wait(5)  # an agent that cannot tell is simply asked again

    def folder(self) -> Path | None:
        """Where the agent works, if that is known. A worker's work is validated there."""
        return None

    def reserve(self, turn: Turn) -> AbstractContextManager[object]:
        """Keep other jobs away from the agent; wait for them, until `turn.stop` is set.

        A worker is reserved at each of its turns and until its scope ends, a reviewer for one
        turn, so one job's reservations overlap. Another thread may leave the block.
        """
        return nullcontext()

    def reserve_turn(self, turn: Turn) -> AbstractContextManager[object]:
        """The same, for `turn` alone, in either role. It is entered after `reserve`."""
        return nullcontext()
