"""Children that leave their process group, and ignore the polite signals."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from mam_fsm import CommandAgent, HeadlessAgent, Registry, Report, delegate
from mam_fsm.agents import process
from tests.agents.panes import take_turn, turn_in_background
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


RESULT = '{"type": "result", "result": "done"}'


def leaving_a_child(then):
    start = '"$0" -c "$1" orphan >/dev/null 2>&1 & until [ -e pid ]; do sleep 0.02; done'
    return ["sh", "-c", f"{start}; {then}", sys.executable, CHILD]


def fine(turn):
    return Report("done")


@pytest.mark.parametrize(
    ("team", "state"),
    [
        ({"worker": CommandAgent(leaving_a_child("echo done"))}, "completed"),
        ({"worker": CommandAgent(leaving_a_child("exit 1"))}, "error"),
        (
            {"worker": HeadlessAgent("claude", program=leaving_a_child(f"echo '{RESULT}'"))},
            "completed",
        ),
        (
            {"worker": fine, "reviewers": [CommandAgent(leaving_a_child("echo approve"))]},
            "completed",
        ),
        ({"worker": fine, "validate": leaving_a_child("true")}, "completed"),
    ],
    ids=["worker", "failure", "headless", "reviewer", "validator"],
)
def test_every_end_of_a_turn_ends_it_and_the_job_says_so(tmp_path, monkeypatch, team, state):
    monkeypatch.chdir(tmp_path)
    with Registry(tmp_path / "jobs") as reg:
        job = delegate(reg, "Go", **team)
        child = child_in(tmp_path)
        assert (job.state, is_running(child)) == (state, False)
        assert f"were ended with its turn: {child}" in str(reg.log(job.id))


def test_the_end_of_a_turn_ends_the_turns_that_run_inside_it(tmp_path):
    inner = f"""if True:
        import mam_fsm, os, time
        from mam_fsm.agents import process
        started = process.Process({leaving_a_child("kill -s KILL 0")!r}, turn=mam_fsm.Turn("Go"))
        while not os.path.exists("pid"):
            time.sleep(0.02)
        started._child.wait()  # the inner turn's guard has gone, and its owner now leaves too
        print("done")"""
    assert take_turn(CommandAgent([sys.executable, "-c", inner], cwd=tmp_path)).verdict == "done"
    assert not is_running(child_in(tmp_path))


def test_a_command_that_is_no_turn_may_leave_a_daemon(tmp_path):
    process.run_for(60, leaving_a_child("true"), cwd=tmp_path, stop=threading.Event())
    child = child_in(tmp_path)
    assert is_running(child)
    os.kill(child, signal.SIGKILL)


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
