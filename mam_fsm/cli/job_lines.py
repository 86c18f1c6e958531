"""Jobs and their steps as lines and tables."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from rich.text import Text

from mam_fsm.cli import layout
from mam_fsm.cli.layout import between, cell, roughly, state_cell
from mam_fsm.cli.waiting import waiting_of
from mam_fsm.registry import Job, Registry, Transition
from mam_fsm.registry.job import reason_in_words
from mam_fsm.usage import Usage

#: Seconds before a deadline from which the time left is red.
_SOON = 30
_SIZES = (("G", 1e9), ("M", 1e6), ("k", 1e3))


def headline(job: Job, now: datetime, start: datetime | None = None) -> Text:
    """One line on how a job stands, such as `job 7f3a completed in 5m`, counted from `start`."""
    line = Text.assemble("job ", (job.id, "bold"), " ", state_cell(job.state, job.outcome))
    if job.deadline_at is not None:
        return line.append(f" {how_long(job, now)}")
    if job.reason:
        line.append(f" ({cell(reason_in_words(job)).plain})")
    word = "in" if job.outcome == "success" else "after"
    return line.append(f" {word} {between(start or job.created_at, job.entered_at)}")


def how_long(job: Job, now: datetime) -> str:
    since = roughly(job.entered_at, now)
    if job.owned:
        return f"for {since}"
    # A takeover is a step, so `entered_at` is then when the owner was lost.
    if job.reason == "owner_lost":
        return f"with no owner for {since}"
    return f"for {since}, with no owner"


def step_detail(row: Transition) -> str | None:
    """A step's detail. A takeover's also says that the job has not failed."""
    if row.event == "owner_lost" and row.src == row.dst:
        return f"{row.detail or 'its owner went away'}; the next owner goes on from there"
    return row.detail


def step_line(row: Transition, *, with_id: bool = False) -> Text:
    """One transition: when, the new state, and why."""
    is_plain = row.reason in (None, row.event)
    cause = row.event if is_plain else f"{row.event} ({reason_in_words(row)})"
    # After one job's progress, the command prints the detail of a failure in full.
    detail = step_detail(row) if with_id or row.outcome in (None, "success") else None
    parts = [
        layout.clock(row.at),
        *([cell(row.job_id)] if with_id else []),
        layout.padded(state_cell(row.dst, row.outcome), 9),
        cell(f"{cause}: {detail}" if detail else cause, "dim"),
    ]
    return Text("  ").join(parts)


def job_table(
    jobs: Iterable[Job],
    now: datetime,
    width: int | None,
    notes: Mapping[str, str] | None = None,
    indents: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """Yield a table's lines as the jobs come. By id, `notes` precede tasks, and `indents` ids."""
    notes, indents = notes or {}, indents or {}

    def cells(job: Job) -> tuple[layout.Cell, ...]:
        is_due = job.deadline_at and (job.deadline_at - now).total_seconds() < _SOON
        task = task_of(job) or ""
        return (
            (indents.get(job.id, "") + job.id, ""),
            (job.state, layout.COLOURS.get(job.outcome, "")),
            (reason_in_words(job), ""),
            (roughly(job.created_at, now), "dim"),
            (between(job.created_at, job.entered_at) if job.outcome else "", "dim"),
            (roughly(now, job.deadline_at) if job.deadline_at else "", "red" if is_due else ""),
            (usage_words(job.usage), "dim"),
            (f"[{notes[job.id]}] {task}" if job.id in notes else task, ""),
        )

    names = ("JOB", "STATE", "REASON", "AGE", "TOOK", "LEFT", "USED", "TASK")
    return layout.table(names, map(cells, jobs), width, ["TOOK", "AGE", "USED", "REASON", "TASK"])


def usage_words(usage: Usage) -> str:
    """Write what was used, as in `12.3k tokens, $0.42`. An unknown cost is left out."""
    parts = []
    if tokens := usage.input_tokens + usage.output_tokens:
        short = (f"{tokens / size:.3g}{unit}" for unit, size in _SIZES if tokens >= size * 0.9995)
        parts.append(f"{next(short, tokens)} tokens")
    if usage.usd is not None:
        parts.append(f"${usage.usd:,.2f}")
    words = ", ".join(parts)
    return f"at least {words}" if words and usage.is_lower_bound else words


def waiting_notes(reg: Registry, jobs: Iterable[Job]) -> dict[str, str]:
    """Say what each job waits for, and until when."""
    return {
        job.id: f"waits for {waiting.words}, until {job.deadline_at.astimezone():%H:%M:%S}"
        for job in jobs
        if job.deadline_at and (waiting := waiting_of(reg.core, job.id))
    }


def task_of(job: Job) -> str | None:
    """What people know a job by: its task, or the task id that a governor gave it."""
    task = job.data.get("task") or job.data.get("task_id")
    return task if isinstance(task, str) else None
