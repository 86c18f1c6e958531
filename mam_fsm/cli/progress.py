"""A job's progress on standard error: a line for each step and, on a terminal, a running clock."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.text import Text

from mam_fsm.cli import drawing
from mam_fsm.cli.drawing import cell
from mam_fsm.cli.job_lines import step_line
from mam_fsm.cli.output import discard, status_line, tell
from mam_fsm.errors import MamError
from mam_fsm.registry import Registry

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
    console = drawing.console_on(sys.stderr)
    live = console.is_terminal and not console.is_dumb_terminal

    def fitted(line: Text) -> str:
        return drawing.rendered(drawing.cut(line, console.width - 1 if live else None), console)

    try:
        # Whoever runs the job meets the same fault in the registry, and tells of it.
        with suppress(MamError):
            job = reg.get(id)
            tell(fitted(Text.assemble(drawing.clock(job.created_at), "  job ", (id, "bold"))))
            told, last = 0, False
            while not last:
                last = done.is_set()
                job = reg.get(id)
                for row in reg.history(id)[told:] if job.version > told else []:
                    tell(fitted(step_line(row)))
                    told += 1
                if live and job.deadline_at:
                    now = drawing.now(reg)
                    frame = _SPINNER[int(time.monotonic() / _FRAME) % len(_SPINNER)]
                    spent = drawing.roughly(job.entered_at, now)
                    left = drawing.roughly(now, job.deadline_at)
                    line = Text.assemble(cell(f"{frame} {job.state}", "cyan"), f" for {spent}")
                    status_line(fitted(line.append(f", times out in {left}", "dim")))
                done.wait(_FRAME if live else 2 * _FRAME)
    except OSError:  # the terminal has hung up
        discard(sys.stderr)
    finally:
        status_line("")
