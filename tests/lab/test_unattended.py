"""A night's surprises, with real agents in panes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from mam_fsm import Registry, unattended_lifecycle
from tests.agents.panes import private_tmux
from tests.lab.lab import KEY, Lab
from tests.support import until

pytestmark = [pytest.mark.agents, pytest.mark.timeout(500)]

TOKEN = {"ANTHROPIC_API_KEY": None, "CLAUDE_CODE_OAUTH_TOKEN": KEY}


@pytest.fixture
def night(tmp_path):
    with (
        Registry(tmp_path / "registry") as reg,
        Lab(tmp_path) as lab,
        private_tmux(lab.work) as tmux,
    ):
        yield reg, lab, tmux


@contextmanager
def work(reg, tmux, pane):
    argv = [sys.executable, "-m", "mam_fsm", "--registry-dir", reg.location, "work"]
    argv += ["--worker", pane.target, "--socket", tmux.socket, "--settle", "60"]
    with subprocess.Popen(argv) as process:
        try:
            yield process
        finally:
            process.kill()


def queue(reg, id, task):
    reg.create(unattended_lifecycle(), id, {"task": task})


def reach(reg, id, state, timeout=120):
    until(lambda: (job := reg.get(id)).state == state or job.outcome, timeout)
    job = reg.get(id)
    assert job.state == state, f"{job.reason}: {job.detail}"
    return job


@pytest.mark.parametrize("name", ["codex", "claude"])
def test_work_is_killed_in_mid_turn_and_the_model_sees_the_prompt_once(night, name):
    reg, lab, tmux = night
    pane = tmux.start(lab.tui(name))
    queue(reg, "j", "Fix it [[think 6]] [[and report]]")
    with work(reg, tmux, pane) as first:
        reach(reg, "j", "running")
        os.kill(first.pid, signal.SIGKILL)
    until(lambda: not reg.get("j").owned)
    assert (reg.get("j").state, reg.history("j")[-1].event) == ("running", "owner_lost")
    with work(reg, tmux, pane):
        reach(reg, "j", "completed")
    assert len(lab.prompts()) == 1


@pytest.mark.parametrize(
    ("name", "is_told"), [("codex", True), ("claude", False), ("gemini", True), ("opencode", False)]
)
def test_a_usage_limit_pauses_the_job_and_fails_none_that_are_queued(night, name, is_told):
    reg, lab, tmux = night
    pane = tmux.start(lab.tui(name))
    queue(reg, "j", f"Fix it [[write {lab.work}/a.txt]] [[limit 7200]] [[and report]]")
    queue(reg, "next", "And this")
    with work(reg, tmux, pane):
        paused = reach(reg, "j", "paused", 200)
        if is_told:
            assert 0 <= paused.deadline_at.timestamp() - lab.mock.limit[1] < 65
        else:
            assert (paused.deadline_at - paused.entered_at).total_seconds() == pytest.approx(5)
        assert reg.get("next").version == 0
        lab.mock.limit = ("", 0)
        if is_told:
            reg.send("j", "timeout")  # as its clock would
        reach(reg, "j", "completed")
        reach(reg, "next", "completed")
        assert "gpt-6" not in tmux.screen(pane)
    assert "revise" not in [step.event for step in reg.history("j")]


def test_claude_code_that_goes_on_by_itself_is_not_prompted_again(night):
    reg, lab, tmux = night
    pane = tmux.start(lab.tui("claude", env=TOKEN))
    queue(reg, "j", f"Fix it [[write {lab.work}/a.txt]] [[limit 5]] [[and report]]")
    with work(reg, tmux, pane):
        reach(reg, "j", "paused")
        reach(reg, "j", "completed", 300)
    ours = [prompt for prompt in lab.prompts() if "Report file" in prompt["text"]]
    assert len(ours) == 1


@pytest.mark.parametrize(
    ("name", "args", "key"),
    [
        ("codex", ["--sandbox", "workspace-write", "--ask-for-approval", "on-request"], "y"),
        ("claude", ["--permission-mode", "acceptEdits"], "Enter"),
    ],
    ids=["codex", "claude"],
)
def test_a_dialog_blocks_the_job_until_a_person_answers(night, name, args, key):
    reg, lab, tmux = night
    pane = tmux.start(lab.argv(name, *args))
    queue(reg, "j", "Fix it [[ask python3 -c 'print(1)']] [[and report]]")
    with work(reg, tmux, pane):
        blocked = reach(reg, "j", "blocked")
        assert "print(1)" in blocked.detail
        assert blocked.entered_at.timestamp() - lab.prompts()[0]["time"] < 10
        tmux("send-keys", "-t", pane.target, key)
        reach(reg, "j", "completed")
    assert len(lab.prompts()) == 1
