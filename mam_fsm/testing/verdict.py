"""Whether a loop mishandled a run, and the story of how."""

from collections.abc import Iterator

from mam_fsm.errors import BadInput, InvalidTransition, JobFinished, MamError
from mam_fsm.registry import Job
from mam_fsm.testing.faults import Reached, Run, tell
from mam_fsm.text import describe, duration, one_line

#: No loop raises these on purpose. It may raise anything else to say that its job failed.
_MISTAKES = (AssertionError, AttributeError, LookupError, NameError, TypeError, BadInput)
_ADVICE = 'Send "fail" with a reason on every way out, or use ask() in a scope, which does.'
_STORY_LINES = 24


class LoopFailed(MamError, AssertionError):
    """A loop mishandled a fault. The message tells the story.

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


def judge(run: Run) -> LoopFailed | None:
    """Return the first thing that the loop did wrong in a run."""
    for rule, problem in _problems(run):
        script = tuple(met.kind for met in _turns(run))
        return LoopFailed(_story(run, problem), rule, tuple(f.kind for f in run.plan), script)
    return None


def _problems(run: Run) -> Iterator[tuple[str, str]]:
    if run.stopped:
        yield "never_returns", f"The loop does not end: {run.stopped}."
    if run.error is not None and _is_mistake(run):
        yield "crashed", f"The loop crashes with {type(run.error).__name__}."
    if run.awaited:
        yield "left_live", _left_live(run, run.awaited, "The loop waits for")
    for job in run.jobs:
        if job.outcome is None and not _may_stay_live(run, job):
            yield "left_live", _left_live(run, job, "The loop leaves")
        if job.reason == "abandoned":
            problem = f"The loop leaves its `with` block while {_name(run, job.id)} is still live."
            yield "abandoned", f"{problem}\n{_ADVICE}"
        if job.outcome == "success" and (lack := _unearned(_turns(run, job))):
            yield "false_success", f"The loop lets {_name(run, job.id)} succeed, but {lack}."
    if run.collected_undelivered:
        yield "ignored_injection", "The loop waits for the answer to a prompt that never arrived."


def _is_mistake(run: Run) -> bool:
    if isinstance(run.error, SystemExit) and not run.error.code:
        return False
    if not run.plan:
        return True
    if isinstance(run.error, InvalidTransition):
        return not isinstance(run.error, JobFinished)
    return isinstance(run.error, _MISTAKES)


def _may_stay_live(run: Run, job: Job) -> bool:
    if job.id in run.released:
        return True
    if run.error is None:
        return False
    # A loop that says that it failed may leave a job still queued, or one that it could not write.
    sends = [v.kind for v in run.reached if v.point.where == "send" and v.job_id == job.id]
    return sends[-1] != "yes" if sends else not _turns(run, job)


def _left_live(run: Run, job: Job, what: str) -> str:
    assert job.deadline_at is not None
    wait = duration((job.deadline_at - job.entered_at).total_seconds())
    return (
        f"{what} {_name(run, job.id)} while it is {one_line(job.state)}. Nobody is working on it, "
        f"so it will take {wait} to time out.\n{_ADVICE}"
    )


def _unearned(turns: list[Reached]) -> str | None:
    """What a success lacks. Loops differ in how many must agree, so one yes is enough."""
    work = [turn.kind for turn in turns if turn.point.where == "worker"]
    if work and "yes" not in work:
        return 'no worker said "done"'
    reviews: list[str] = []
    for turn in turns:
        reviews = [*reviews, turn.kind] if turn.point.where == "reviewer" else []
    if reviews and "yes" not in reviews:
        return "no reviewer approved the last work"
    return None


def _turns(run: Run, job: Job | None = None) -> list[Reached]:
    turns = [met for met in run.reached if met.point.where != "send"]
    return [turn for turn in turns if job is None or turn.job_id == job.id]


def _name(run: Run, id: str) -> str:
    """Ids are random, and a story should read the same each time."""
    ids = [job.id for job in run.jobs]
    return f"job {ids.index(id) + 1}" if len(ids) > 1 and id in ids else "the job"


def _story(run: Run, problem: str) -> str:
    faults = "; and ".join(map(str, run.plan)) or "none at all"
    lines = _timeline(run)
    if len(lines) > _STORY_LINES:
        kept = _STORY_LINES // 2
        lines[kept:-kept] = [f"  … {len(lines) - 2 * kept} more steps …"]
    if run.error is not None:
        lines.append(f"  the loop raises {one_line(describe(run.error))}")
    elif not run.stopped:
        lines.append("  the loop returns, and raises nothing")
    return "\n".join([problem, "", f"Smallest fault: {faults}.", *lines])


def _timeline(run: Run) -> list[str]:
    entries = []
    for step in run.transitions:
        why = f" ({step.reason})" if step.reason else ""
        text = f"{_name(run, step.job_id)}: {step.src} -{step.event}-> {step.dst}{why}"
        entries.append((step.cursor, f"  {one_line(text)}"))
    for met in run.reached:
        if met.point.where != "send" or met.kind != "yes":
            mark = " " if met.kind == "yes" else "!"
            text = f"{mark} {met.point}: {tell(met.kind, met.point.where)}"
            entries.append((met.cursor, text))
    return [text for _, text in sorted(entries, key=lambda entry: entry[0])]
