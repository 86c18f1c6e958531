"""Jobs and their steps as lines and tables, and a running job's progress on standard error."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime

from rich.text import Text

from mam_fsm.cli import layout
from mam_fsm.cli.layout import between, cell, roughly, state_cell
from mam_fsm.cli.output import discard, status_line, tell
from mam_fsm.errors import MamError
from mam_fsm.registry import Job, Registry, Transition, summary
from mam_fsm.usage import Usage

_SOON = 30
_SIZES = (("G", 1e9), ("M", 1e6), ("k", 1e3))


def headline(job: Job, now: datetime) -> Text:
    line = Text.assemble("job ", (job.id, "bold"), " ", state_cell(job.state, job.outcome))
    if job.deadline_at is not None:
        owner = "" if job.owned else ", with no owner"
        return line.append(f" for {layout.roughly(job.entered_at, now)}{owner}")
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
        layout.clock(row.at),
        *([cell(row.job_id)] if with_id else []),
        layout.padded(layout.state_cell(row.dst, row.outcome), 9),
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

    def cells(job: Job) -> tuple[layout.Cell, ...]:
        left = job.deadline_at and (job.deadline_at - now).total_seconds()
        task = task_of(job) or ""
        return (
            (indents.get(job.id, "") + job.id, ""),
            (job.state, layout.COLOURS.get(job.outcome, "")),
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
    return layout.table(names, map(cells, jobs), width, ["TOOK", "AGE", "USED", "REASON", "TASK"])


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


_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME = 0.1


def show_library_progress() -> None:
    """Retries and waits for a pane are logged at INFO."""
    logging.getLogger("mam_fsm").setLevel(logging.INFO)


@contextmanager
def progress(reg: Registry, id: str) -> Iterator[None]:
    """Report on a job from another thread, so that a stalled reader cannot hold the job up."""
    done = threading.Event()
    reporter = threading.Thread(target=_report, args=(reg, id, done), daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join(2)


def _report(reg: Registry, id: str, done: threading.Event) -> None:
    console = layout.console_on(sys.stderr)
    live = console.is_terminal and not console.is_dumb_terminal

    def fitted(line: Text) -> str:
        return layout.rendered(layout.cut(line, console.width - 1 if live else None), console)

    try:
        # Whoever runs the job meets the same fault in the registry, and tells of it.
        with suppress(MamError):
            job = reg.get(id)
            tell(fitted(Text.assemble(layout.clock(job.created_at), "  job ", (id, "bold"))))
            told, last = 0, False
            while not last:
                last = done.is_set()
                job = reg.get(id)
                for row in reg.history(id)[told:] if job.version > told else []:
                    tell(fitted(step_line(row)))
                    told += 1
                if live and job.deadline_at:
                    now = layout.now(reg)
                    frame = _SPINNER[int(time.monotonic() / _FRAME) % len(_SPINNER)]
                    spent = layout.roughly(job.entered_at, now)
                    left = layout.roughly(now, job.deadline_at)
                    line = Text.assemble(cell(f"{frame} {job.state}", "cyan"), f" for {spent}")
                    status_line(fitted(line.append(f", times out in {left}", "dim")))
                done.wait(_FRAME if live else 2 * _FRAME)
    except OSError:  # the terminal has hung up
        discard(sys.stderr)
    finally:
        status_line("")
