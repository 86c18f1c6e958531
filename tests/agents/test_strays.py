"""Children that leave their process group, and ignore the polite signals."""

import subprocess
import sys

import pytest

from mam_fsm import CommandAgent
from mam_fsm.agents import process
from tests.agents.panes import turn_in_background
from tests.cli.shell import is_running
from tests.support import python, until

CHILD = """
import os, signal, sys, time
os.setsid()
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
if sys.argv[1] == "orphan" and os.fork():
    os._exit(0)
with open("pid.tmp", "w") as file:
    print(os.getpid(), file=file)
os.rename("pid.tmp", "pid")
time.sleep(60)
"""
each_kind = pytest.mark.parametrize("kind", ["orphan", "with no environment"])


def parent_of(kind):
    clean = "" if kind == "orphan" else "env -i"
    return [
        "sh",
        "-c",
        f'{clean} "$0" -c "$1" "$2" >/dev/null 2>&1 & sleep 60',
        sys.executable,
        CHILD,
        kind,
    ]


def child_in(folder):
    until((folder / "pid").exists)
    return int((folder / "pid").read_text())


@each_kind
def test_a_stop_ends_it_and_no_other_process(tmp_path, kind):
    with subprocess.Popen(["sleep", "60"], cwd=tmp_path) as bystander:
        with turn_in_background(CommandAgent(parent_of(kind), cwd=tmp_path)):
            child = child_in(tmp_path)
        assert (is_running(child), bystander.poll()) == (False, None)
        bystander.kill()


@each_kind
def test_the_death_of_the_owner_ends_it(tmp_path, kind):
    code = """
        import sys, mam_fsm
        mam_fsm.delegate(mam_fsm.Registry("jobs"), "Go", worker=mam_fsm.CommandAgent(sys.argv[1:]))
    """
    with python(code, *parent_of(kind), cwd=tmp_path):
        child = child_in(tmp_path)
    until(lambda: not is_running(child))


@each_kind
def test_closing_a_pane_ends_it(tmux, tmp_path, kind):
    with tmux.start(parent_of(kind)):
        child = child_in(tmux.folder)
    assert not is_running(child)


#: Told to end, it starts a process in a session of its own, and leaves.
LAST_WORDS = """
import os, signal, time
def leave(*_):
    if not (pid := os.fork()):
        os.setsid()
        time.sleep(60)
    with open("last", "w") as file:
        print(pid, file=file)
    os._exit(0)
for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, leave)
with open("pid.tmp", "w") as file:
    print(os.getpid(), file=file)
os.rename("pid.tmp", "pid")
time.sleep(60)
"""


def test_a_stop_ends_what_is_started_while_it_is_under_way(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_GRACE", 2)
    with turn_in_background(CommandAgent([sys.executable, "-c", LAST_WORDS], cwd=tmp_path)):
        child_in(tmp_path)
    assert not is_running(int((tmp_path / "last").read_text()))


def test_closing_a_pane_ends_what_is_started_while_it_closes(tmux):
    with tmux.start([sys.executable, "-c", LAST_WORDS]):
        child_in(tmux.folder)
    assert not is_running(int((tmux.folder / "last").read_text()))
