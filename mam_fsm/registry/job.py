"""What a registry gives back: frozen jobs and their histories."""

import re
from datetime import datetime
from typing import Any, Literal, Protocol, Self

import attrs

from mam_fsm.errors import MamError
from mam_fsm.machine.clocks import ClockKind
from mam_fsm.machine.parts import Outcome
from mam_fsm.specs import NEXT_ROUND
from mam_fsm.text import one_line
from mam_fsm.usage import Usage

EntryKind = Literal[
    "step", "note", "turn", "delivery", "saved", "report", "fault", "usage", "refusal", "once"
]


@attrs.frozen
class Job:
    """A job as it was stored when it was read. Times are aware, in UTC."""

    id: str
    state: str
    #: None while the job is live.
    outcome: Outcome | None
    #: Why the last transition happened, in a word.
    reason: str | None
    detail: str | None = attrs.field(repr=lambda text: repr(text and one_line(text, 80)))
    data: dict[str, Any] = attrs.field(hash=False)
    #: The number of transitions so far.
    version: int
    created_at: datetime
    entered_at: datetime
    #: When its earliest clock falls due; None once the job has ended.
    deadline_at: datetime | None
    owned: bool
    #: The job whose end cancels this one.
    parent: str | None = None
    #: The jobs that must succeed before this one starts.
    needs: tuple[str, ...] = ()
    #: The job that this one was made from.
    origin: str | None = None
    #: What its own turns have used.
    usage: Usage = attrs.Factory(Usage)
    #: The job that `retry` made from this one.
    retried_as: str | None = None
    #: The job that `retry` made this one from.
    retry_of: str | None = None
    #: Among jobs that wait for an owner, the higher is taken first.
    priority: int = 0

    def check(self) -> Self:
        """Return the job if it succeeded, and raise `JobFailed` otherwise."""
        if self.outcome != "success":
            raise JobFailed(self)
        return self


@attrs.frozen
class Transition:
    """One row of a job's history."""

    job_id: str
    #: The job's version after this transition.
    version: int
    event: str
    src: str
    dst: str
    outcome: Outcome | None
    reason: str | None
    detail: str | None
    at: datetime
    #: Give this to `Registry.follow` to go on from here.
    cursor: int


@attrs.frozen
class Note:
    """A remark kept beside a job's history, such as where a report is expected."""

    text: str
    at: datetime


@attrs.frozen
class Entry:
    """One thing in a job's log. docs/reference.md lists the `facts` of each kind."""

    kind: EntryKind
    at: datetime
    #: The job's version when it happened; for a step, the version after it.
    version: int
    text: str
    facts: dict[str, Any] = attrs.field(hash=False)


@attrs.frozen
class Clock:
    """One of the clocks that run for a live job."""

    kind: ClockKind
    #: The name of the spec, group or state that it belongs to.
    name: str
    #: What it sends when it falls due.
    event: str
    due_at: datetime


OUT_OF_ROUNDS = "out of rounds"
_PLAIN_WORDS = {
    "no_change": "changed nothing",
    "setup_failed": "set-up failed",
    "commit_failed": "could not commit",
    "merge_conflict": "merge conflict",
}


class _HasReason(Protocol):
    @property
    def reason(self) -> str | None: ...
    @property
    def detail(self) -> str | None: ...


def reason_in_words(of: _HasReason) -> str:
    """Return the reason of a job or a step, as people are told it."""
    event, is_used_up, _ = (of.detail or "").partition(" has used up its limit in ")
    if of.reason == "limit" and is_used_up:
        return OUT_OF_ROUNDS if event == f'"{NEXT_ROUND}"' else "out of tries"
    if of.reason == "agent_failed" and re.match(r"the .+? reported failure: ", of.detail or ""):
        return "its agent asks or gave up"
    return _PLAIN_WORDS.get(of.reason or "", of.reason or "")


class JobFailed(MamError):
    """The job did not succeed. `job` says why."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        job = self.job
        if job.outcome is None:
            return f"job {job.id} has not ended: it is {one_line(job.state)}"
        cause = (job.detail or "").strip().partition("\n")[0]
        story = f"job {job.id} ended as {job.state} ({reason_in_words(job)})"
        return one_line(f"{story}: {cause}" if cause else story, 500)


class JobAbandoned(JobFailed):
    """A scope was left while its job was still live."""
