"""Printing results and errors. Users' text stays text, and passwords are masked."""

import io
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

import click
import orjson

from mam_fsm.text import describe, one_line, printable

if TYPE_CHECKING:
    from mam_fsm.registry import Job

#: The exit status when a transition or a spawn is refused.
REFUSED = 3

_PASSWORD = re.compile(r"(\w:/+[^\s:/@]*:)\S+(?=@)|(password=)[^\s&]+", re.IGNORECASE)
_ERASE = "\r\x1b[K"
_status_shown = threading.Event()
#: Two threads print. Without this, one could draw the status line after the other had looked.
_drawing = threading.RLock()


def say(text: str, *, err: bool = False) -> None:
    """Print a result, or with `err` a line of progress. Escape codes in it are spelled out."""
    if err:
        print_error_line(printable(text))
    else:
        click.echo(printable(text))


def say_result(text: str, value: object, as_json: bool) -> None:
    """Print a command's result: `text` for people, or `value` with `--json`."""
    if as_json:
        say_json(value)
    else:
        say(text)


def print_error_line(line: str) -> None:
    """Print a line as it is on standard error, in place of the status line if there is one."""
    with _drawing:
        _write_error(f"{_ERASE if _status_shown.is_set() else ''}{line}\n")


def status_line(line: str) -> None:
    """Draw a terminal's last line, in place of the one drawn before. An empty line removes it."""
    with _drawing:
        if line:
            _status_shown.set()
        if _status_shown.is_set():
            _write_error(f"{_ERASE}{line}")
        if not line:
            _status_shown.clear()


def _write_error(text: str) -> None:
    # A closed standard error must not fail the job whose progress goes there.
    if sys.stderr is not None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            discard(sys.stderr)


def complain(message: str) -> None:
    """Print an error or a warning, on one line."""
    print_error_line(f"mam-fsm: {one_line(without_passwords(message), 2000)}")


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1\2***", text)


def discard(stream: TextIO) -> None:
    """Send a broken stream nowhere, or Python complains when it flushes it on exit."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say_json(value: object) -> None:
    """Print one JSON value on one line. An attrs instance in it is written as its `record`."""
    click.echo(as_json(value))


def say_json_list(values: Iterable[object]) -> None:
    """Print one JSON list on one line, as its items come."""
    # With PYTHONUNBUFFERED set, as in many containers, each item would be a system call.
    out, before = io.BufferedWriter(cast(io.RawIOBase, sys.stdout.buffer)), b"["
    try:
        for value in values:
            out.write(before + as_json(value))
            before = b","
    finally:
        out.detach()
    click.echo(b"]" if before == b"," else b"[]")


def as_json(value: object) -> bytes:
    return orjson.dumps(value, default=record, option=orjson.OPT_UTC_Z)


def record(value: Any) -> dict[str, Any]:
    """Return the fields of a job, a transition or a note, as `--json` gives them."""
    import attrs

    fields = attrs.asdict(value, recurse=False)
    if "data" in fields:
        # Stored data can nest as deeply as orjson writes, which leaves no level for the job.
        fields["data"] = orjson.Fragment(orjson.dumps(fields["data"]))
    return fields


def say_state(job: "Job", as_json: bool) -> None:
    say_result(job.state, job, as_json)


def complain_of(job: "Job") -> None:
    """Print why an ended job did not succeed."""
    from mam_fsm.registry import JobFailed

    complain(str(JobFailed(job)))


def exit_unless_success(job: "Job") -> None:
    """If an ended job did not succeed, print why, and exit with status 1."""
    if job.outcome != "success":
        complain_of(job)
        sys.exit(1)


class LogPrinter(logging.Handler):
    """Prints the library's log, a line each. A warning that repeats is printed once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "mam_fsm.jobs":
            return  # the commands tell of steps and faults in their own words
        message = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            message += f": {describe(record.exc_info[1])}"
        if record.levelno < logging.WARNING:
            print_error_line(f"{time.strftime('%H:%M:%S')}  {one_line(message, 500)}")
        elif message not in self._warned:
            if len(self._warned) >= 1000:
                self._warned.clear()
            self._warned.add(message)
            complain(f"warning: {message}")
