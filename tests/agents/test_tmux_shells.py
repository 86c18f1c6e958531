"""A shell behind an agent gets what the agent leaves unread, so it must find nothing to run."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from mam_fsm import Report, TmuxAgent
from mam_fsm.agents.tmux import terminal
from mam_fsm.agents.tmux.terminal import foreground_pid
from tests.agents.panes import SCRIPTED, failure_of, take_turn

HOSTILE = "a;touch ran;$(touch ran)`touch ran`'\"&!b"
#: Runs a command in the foreground, as xonsh does.
JOB_CONTROL = """
import os, shlex, signal, subprocess, sys
signal.signal(signal.SIGTTOU, signal.SIG_IGN)
argv = shlex.split(sys.argv[1])
subprocess.run(argv, process_group=0, preexec_fn=lambda: os.tcsetpgrp(0, os.getpid()))
"""


def scripted(tmux, *flags):
    return shlex.join([sys.executable, str(SCRIPTED), "--log", str(tmux.folder / "log"), *flags])


def typed(tmux):
    return [json.loads(line)["typed"] for line in (tmux.folder / "log").read_text().splitlines()]


def from_shell(tmux, command, **options):
    agent = tmux.start(["sh", "-i"], **options)
    tmux("send-keys", "-t", agent.target, command, "Enter")
    tmux.wait_for(agent, "› Ask Codex")
    return agent


@pytest.mark.parametrize("name", ["plain", HOSTILE])
def test_the_shell_behind_a_frozen_agent_runs_nothing_once_that_is_killed(tmux, name):
    (folder := tmux.folder / name).mkdir()
    agent = from_shell(tmux, scripted(tmux, "--freeze"), cwd=folder, settle=1)
    assert "No Enter was sent" in failure_of(agent, "Fix it.\ntouch ran\nThanks").detail
    shell = int(tmux("display", "-p", "-t", agent.target, "#{pane_pid}"))
    os.kill(foreground_pid(shell), signal.SIGKILL)
    tmux.wait_for(agent, "Killed")
    tmux("send-keys", "-t", agent.target, "C-j", "echo al''ive", "C-j")
    tmux.wait_for(agent, "alive")
    assert not (folder / "ran").exists()


def test_a_reminder_and_a_second_question_are_one_line_too(tmux):
    command = scripted(tmux, "--verdicts", "none,Hmm:touch ran,approve:Sure.")
    agent = from_shell(tmux, command, idle_timeout=4)
    assert take_turn(agent, role="reviewer") == Report("approve", "Sure.")
    assert [line.partition(": /")[0][-11:] for line in typed(tmux)] == ["Prompt file"] * 3
    assert "\n" not in "".join(typed(tmux))
    assert not list(tmux.folder.glob(".mam-fsm-reports/*.re*"))


@pytest.mark.parametrize(
    "wrapper",
    [
        ["sh", "-c", "{}; exec bash"],
        [sys.executable, "-c", "import os, sys; os.system(sys.argv[1])", "{}; exec bash"],
        ["find", ".", "-maxdepth", "0", "-exec", "sh", "-c", "exec {}", ";"],
        [sys.executable, "-c", JOB_CONTROL, "{}"],
    ],
    ids=["shell", "shell-below", "unknown-program", "shell-in-python"],
)
def test_an_agent_in_a_wrapper_gets_one_line(tmux, wrapper):
    agent = tmux.start([word.format(scripted(tmux)) for word in wrapper])
    assert take_turn(agent).verdict == "done"
    assert typed(tmux)[0].startswith("Read my request")


def test_an_agent_that_replaced_its_shell_gets_the_prompt_itself(tmux):
    assert take_turn(from_shell(tmux, f"exec {scripted(tmux)}")).verdict == "done"
    assert typed(tmux)[0].startswith("Task:")


@pytest.mark.parametrize("is_its_folder", [True, False])
def test_the_one_line_is_harmless_and_still_names_the_file(tmux, is_its_folder):
    (folder := tmux.folder / HOSTILE).mkdir()
    agent = from_shell(tmux, scripted(tmux), cwd=folder if is_its_folder else tmux.folder)
    assert take_turn(TmuxAgent(agent.target, socket=tmux.socket, cwd=folder)).verdict == "done"
    [line] = typed(tmux)
    subprocess.run(["bash", "-c", line], cwd=folder, capture_output=True, text=True)
    assert not set(line) & set(";$`'\"&!()")
    assert not (folder / "ran").exists()


def test_a_shell_that_an_agent_runs_for_a_moment_is_not_behind_it(tmux, monkeypatch):
    helper = "import os, time; os.system('echo helping; read line'); time.sleep(60)"
    agent = tmux.start([sys.executable, "-c", helper])
    tmux.wait_for(agent, "helping")
    pid = int(tmux("display", "-p", "-t", agent.target, "#{pane_pid}"))
    assert terminal.may_have_shell(pid, ())
    look = terminal._programs_from

    def look_and_end_the_helper(pid):
        names = look(pid)
        tmux("send-keys", "-t", agent.target, "Enter")
        return names

    monkeypatch.setattr(terminal, "_programs_from", look_and_end_the_helper)
    monkeypatch.setattr(terminal, "_HELPER_SECONDS", 30)
    assert not terminal.may_have_shell(pid, ())
