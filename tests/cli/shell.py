"""Running the command: in this process where that will do, and else as a process."""

import logging
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mam_fsm import JobNotFound
from mam_fsm.cli.root import run
from tests.support import until

MAM = [sys.executable, "-m", "mam_fsm"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def in_process(capture, monkeypatch, *args):
    log = logging.getLogger("mam_fsm")
    level = log.level
    capture.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", ["mam-fsm", *map(str, args)])
        patch.setattr(log, "handlers", [])
        try:
            run()
        except SystemExit as leaving:
            return Result(leaving.code or 0, *capture.readouterr())
        finally:
            log.setLevel(level)
    raise AssertionError("run() returned")


@contextmanager
def started(*args, **options):
    """Start the command with no terminal. It is killed when the block ends."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    argv = [*MAM, *map(str, args)]
    with subprocess.Popen(argv, text=True, start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def reaches(reg, id, state):
    def there():
        try:
            return reg.get(id).state == state
        except JobNotFound:
            return False

    until(there, 60)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def path_with_command():
    return f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


class Terminal:
    """An interactive shell in a tmux pane."""

    def __init__(self, tmux, size=(80, 24)):
        env = {key: os.environ[key] for key in ("PATH", "MAM_REGISTRY_DIR")}
        env |= {"PS1": "$ ", "HISTFILE": os.devnull, "LC_ALL": "C.UTF-8"}
        self.tmux = tmux
        self.pane = tmux.start(["bash", "--norc", "--noprofile"], env=env, size=size)
        self.shows("$")

    def type(self, line):
        self.press("-l", line)
        self.press("Enter")

    def press(self, *keys):
        self.tmux("send-keys", "-t", self.pane.target, *keys)

    def screen(self):
        return self.tmux.screen(self.pane)

    def shows(self, text):
        try:
            return until(lambda: text in (screen := self.screen()) and screen, 60)
        except AssertionError:
            raise AssertionError(f"{text!r} is not on the screen:\n{self.screen()}") from None
