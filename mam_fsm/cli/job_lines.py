"""Jobs and their steps as lines and tables, for the commands that share them."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.text import Text

from mam_fsm.cli import drawing
from mam_fsm.cli.drawing import between, cell, roughly, state_cell
from mam_fsm.registry import Job, Transition

_SOON = 30


def headline(job: Job, now: datetime) -> Text:
    line = Text.assemble("job ", (job.id, "bold"), " ", state_cell(job.state, job.outcome))
    if job.deadline_at is not None:
        owner = "" if job.owned else ", with no owner"
        return line.append(f" for {drawing.roughly(job.entered_at, now)}{owner}")
    if job.reason:
        line.append(f" ({cell(job.reason).plain})")
    word = "in" if job.outcome == "success" else "after"
    return line.append(f" {word} {between(job.created_at, job.entered_at)}")


def step_line(row: Transition, *, with_id: bool = False) -> Text:
    """One transition: when, the new state, and why."""
    cause = row.event if row.reason in (None, row.event) else f"{row.event} ({row.reason})"
    # A job's own progress is followed by the whole cause of its failure.
    told = row.detail and (with_id or row.outcome in (None, "success"))
    parts = [
        drawing.clock(row.at),
        *([cell(row.job_id)] if with_id else []),
        drawing.padded(drawing.state_cell(row.dst, row.outcome), 9),
        cell(f"{cause}: {_gist(row)}" if told else cause, "dim"),
    ]
    return Text("  ").join(parts)


def _gist(row: Transition) -> str:
    """A line has no room for the approvals that come before an objection."""
    detail = row.detail or ""
    objection = re.search(r"^[\w ]+: revise$", detail, re.MULTILINE)
    return detail[objection.start() :] if objection and row.event == "revise" else detail


def job_table(jobs: Sequence[Job], now: datetime, width: int | None) -> Iterator[Text]:
    rows = [
        {
            "JOB": cell(job.id),
            "STATE": drawing.state_cell(job.state, job.outcome),
            "REASON": cell(job.reason),
            "AGE": cell(roughly(job.created_at, now), "dim"),
            "TOOK": cell(job.outcome and drawing.between(job.created_at, job.entered_at), "dim"),
            "LEFT": _time_left(job, now),
            "TASK": cell(task_of(job)),
        }
        for job in jobs
    ]
    return drawing.table(rows, width, spare=["TOOK", "AGE", "REASON", "TASK"])


def task_of(job: Job) -> str | None:
    """What people know a job by: its task, or the task id that a governor gave it."""
    task = job.data.get("task") or job.data.get("task_id")
    return task if isinstance(task, str) else None


def _time_left(job: Job, now: datetime) -> Text:
    if job.deadline_at is None:
        return Text()
    soon = (job.deadline_at - now).total_seconds() < _SOON
    return cell(roughly(now, job.deadline_at), "bold red" if soon else "")
