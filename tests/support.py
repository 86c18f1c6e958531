"""Waiting on conditions, and running other processes."""

import itertools
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager


def until(condition, timeout=30):
    """Return the first true value of `condition()`."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, f"still false after {timeout} s: {condition}"
        time.sleep(0.01)
    return value


@contextmanager
def python(code, *args, **options):
    """Run Python code in a process with text pipes. It is killed when the block ends."""
    argv = [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def cli(*args, **options):
    """Run `mam-fsm` to its end."""
    argv = [sys.executable, "-m", "mam_fsm", *map(str, args)]
    return subprocess.run(argv, **{"capture_output": True, "text": True, "timeout": 120} | options)


def interrupted(call, point):
    """Raise Ctrl-C at the nth place where Python would: as a call starts, or a C call returns."""
    places = itertools.count()

    def profile(frame, event, _):
        in_finalizer = frame.f_code.co_name in ("__del__", "_remove")
        if event in ("call", "c_return") and not in_finalizer and next(places) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None
