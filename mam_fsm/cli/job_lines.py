"""Jobs and their steps as lines and tables, for the commands that share them."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from rich.text import Text

from mam_fsm.cli import drawing
from mam_fsm.cli.drawing import between, cell, roughly, state_cell
from mam_fsm.registry import Job, Registry, Transition, summary
from mam_fsm.usage import Usage

_SOON = 30
_SIZES = (("G", 1e9), ("M", 1e6), ("k", 1e3))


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
        cell(f"{cause}: {row.detail}" if told else cause, "dim"),
    ]
    return Text("  ").join(parts)


def job_table(
    jobs: Iterable[Job],
    now: datetime,
    width: int | None,
    notes: Mapping[str, str] | None = None,
    indents: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Yield a table's lines as the jobs come. `notes` go before the tasks, by id."""
    notes, indents = notes or {}, indents or {}

    def cells(job: Job) -> tuple[drawing.Cell, ...]:
        left = job.deadline_at and (job.deadline_at - now).total_seconds()
        task = task_of(job) or ""
        return (
            (indents.get(job.id, "") + job.id, ""),
            (job.state, drawing.COLOURS.get(job.outcome, "")),
            (job.reason or "", ""),
            (roughly(job.created_at, now), "dim"),
            (between(job.created_at, job.entered_at) if job.outcome else "", "dim"),
            (
                roughly(now, job.deadline_at) if job.deadline_at else "",
                "red" * ((left or 0) < _SOON),
            ),
            (usage_words(job.usage), "dim"),
            (f"[{notes[job.id]}] {task}" if job.id in notes else task, ""),
        )

    names = ("JOB", "STATE", "REASON", "AGE", "TOOK", "LEFT", "USED", "TASK")
    return drawing.table(names, map(cells, jobs), width, ["TOOK", "AGE", "USED", "REASON", "TASK"])


def usage_words(usage: Usage) -> str:
    """Write what was used, as in `12.3k tokens, $0.42`. An unknown cost is left out."""
    tokens = usage.input_tokens + usage.output_tokens
    if not tokens and usage.usd is None:
        return ""
    count = next(
        (f"{tokens / size:.3g}{unit}" for unit, size in _SIZES if tokens >= size * 0.9995), tokens
    )
    parts = [f"{count} tokens"] * bool(tokens) + [f"${usage.usd or 0:,.2f}"] * (
        usage.usd is not None
    )
    return ", ".join(parts)


def waiting_notes(reg: Registry, jobs: Iterable[Job]) -> dict[str, str]:
    """Say what each job waits for, and until when."""
    return {
        job.id: f"waits for {waiting.words}, until {job.deadline_at.astimezone():%H:%M:%S}"
        for job in jobs
        if job.deadline_at and (waiting := summary.waiting_of(reg.core, job.id))
    }


def task_of(job: Job) -> str | None:
    """What people know a job by: its task, or the task id that a governor gave it."""
    task = job.data.get("task") or job.data.get("task_id")
    return task if isinstance(task, str) else None
