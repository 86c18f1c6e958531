"""A running job's progress, on standard error."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

from rich.spinner import Spinner
from rich.text import Text

from mam_fsm.cli import layout
from mam_fsm.cli.job_lines import how_long, step_line
from mam_fsm.cli.layout import roughly, state_cell
from mam_fsm.cli.output import discard, print_error_line, status_line
from mam_fsm.errors import MamError
from mam_fsm.registry import Registry

_REFRESH = 0.1


def show_library_progress() -> None:
    """Print what the library logs at INFO too, such as retries and waits for a pane."""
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
    is_live = console.is_terminal and not console.is_dumb_terminal
    spinner = Spinner("dots", style="cyan")

    def fitted(line: Text) -> str:
        return layout.rendered(layout.cut(line, console.width - 1 if is_live else None), console)

    try:
        # The thread that runs the job meets the same fault in the registry, and reports it.
        with suppress(MamError):
            job = reg.get(id)
            print_error_line(
                fitted(Text.assemble(layout.clock(job.created_at), "  job ", (id, "bold")))
            )
            printed, is_last = 0, False
            while not is_last:
                is_last = done.is_set()
                job = reg.get(id)
                for row in reg.history(id)[printed:] if job.version > printed else []:
                    print_error_line(fitted(step_line(row)))
                    printed += 1
                if is_live and job.deadline_at:
                    now = layout.now(reg)
                    line = Text.assemble(
                        cast(Text, spinner.render(time.monotonic())),
                        " ",
                        state_cell(job.state, job.outcome),
                        f" {how_long(job, now)}",
                        (f", times out in {roughly(now, job.deadline_at)}", "dim"),
                    )
                    status_line(fitted(line))
                done.wait(_REFRESH if is_live else 2 * _REFRESH)
    except OSError:  # the terminal has hung up
        discard(sys.stderr)
    finally:
        status_line("")
