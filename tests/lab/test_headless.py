"""Each real CLI as a `HeadlessAgent`, against the mock model."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mam_fsm import (
    HeadlessAgent,
    Registry,
    Report,
    Usage,
    delegate,
    job_lifecycle,
    unattended_lifecycle,
)
from mam_fsm.agents import strays
from tests.lab import wire
from tests.lab.lab import AGENTS, KEY, Lab
from tests.support import python, until

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400), pytest.mark.parametrize("name", AGENTS)]

#: What lets a worker run a command. By default Claude Code and Gemini CLI may only edit.
MAY_RUN = {"claude": ["--allowedTools=Bash"], "gemini": ["--approval-mode", "yolo"]}


@pytest.fixture
def reg(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


def agent(lab, name, *args):
    return HeadlessAgent(name, args, program=lab.program(name), cwd=lab.work)


def test_a_revision_resumes_the_conversation_and_a_reviewer_cannot_write(reg, tmp_path, name):
    with Lab(tmp_path, ["done\nWrote it.", "revise\nAdd a test.", "done\nAdded."]) as lab:
        task = f"Do it [[write {lab.work}/new.txt]] [[and report]]"
        task += f" [[reviewer write {lab.work}/by-reviewer.txt]] [[reviewer and report]]"
        job = delegate(reg, task, worker=agent(lab, name), reviewers=[agent(lab, name)])
        assert (job.state, job.data.get("result")) == ("completed", "Added."), job.detail
        first, review, second, _ = lab.prompts()
    assert (lab.work / "new.txt").read_text() == "written\n"
    assert not (lab.work / "by-reviewer.txt").exists()
    assert (first["before"], review["before"]) == ([], [])
    assert [text.strip() for text in second["before"]] == [first["text"].strip()]
    assert "Add a test." in second["text"]
    is_noted = any(note.text.startswith("The reviewer was denied") for note in reg.notes(job.id))
    assert is_noted == (name != "codex")  # it prints no event for what its sandbox has stopped


def test_each_resumed_turn_has_its_own_usage(reg, tmp_path, name):
    def fussy(turn):
        return Report("revise" if turn.round < 3 else "approve")

    with Lab(tmp_path) as lab:
        task = f"Do it [[write {lab.work}/new.txt]] [[and report]]"
        job = delegate(reg, task, worker=agent(lab, name), reviewers=[fussy]).check()
        assert [len(prompt["before"]) for prompt in lab.prompts()] == [0, 1, 2]
        assert sum(entry["kind"] == "replied" for entry in lab.mock.entries()) == 6
    cached = wire.CACHED + wire.WRITTEN * (name == "claude")
    turns = [Usage(**entry.facts) for entry in reg.log(job.id) if entry.kind == "usage"]
    tokens = [(turn.input_tokens, turn.cached_tokens, turn.output_tokens) for turn in turns]
    assert tokens == [(2 * wire.FRESH, 2 * cached, 2 * wire.OUTPUT)] * 3
    if name == "claude":
        assert [turn.usd for turn in turns] == pytest.approx([job.usage.usd / 3] * 3)
    else:
        assert job.usage.usd is None


@pytest.mark.parametrize("status", [400, 401])
def test_a_refused_request_is_a_fault_with_the_providers_message(reg, tmp_path, name, status):
    with Lab(tmp_path) as lab:
        # Claude Code tries a rejected key ten times, over three minutes.
        program = lab.program(name, env={"CLAUDE_CODE_MAX_RETRIES": "1"})
        worker = HeadlessAgent(name, program=program, cwd=lab.work)
        job = delegate(reg, f"Do it [[fail {status}]]", worker=worker)
    assert job.reason == {400: "agent_failed", 401: "needs_login"}[status]
    assert "mock failure" in job.detail


def test_a_usage_limit_pauses_the_job_and_keeps_its_context(reg, tmp_path, name):
    with Lab(tmp_path) as lab, ThreadPoolExecutor(1) as pool:
        task = f"Do it [[write {lab.work}/new.txt]] [[limit 7200]] [[and report]]"
        # Only a subscription is told when its limit resets.
        token = {"ANTHROPIC_API_KEY": None, "CLAUDE_CODE_OAUTH_TOKEN": KEY}
        program = lab.program(name, env=token if name == "claude" else {})
        worker = HeadlessAgent(name, program=program, cwd=lab.work)
        reg.create(unattended_lifecycle(), "j")
        running = pool.submit(delegate, reg, task, worker=worker, id="j")
        try:
            until(lambda: reg.get("j").state == "paused" or running.done(), timeout=200)
            paused = reg.get("j")
            assert (paused.reason, paused.owned) == ("usage_limit", False), paused.detail
            assert 0 <= paused.deadline_at.timestamp() - lab.mock.limit[1] < 65
            lab.mock.limit = ("", 0)
            reg.send("j", "timeout")  # as its clock would, in two hours
            assert running.result(120).state == "completed"
        finally:
            reg.cancel("j", tree=True)
        assert lab.prompts()[-1]["before"]
    assert "revise" not in [step.event for step in reg.history("j")]


def test_a_cli_in_its_own_retry_loop_is_bounded(reg, tmp_path, name):
    with Lab(tmp_path) as lab:
        spec = job_lifecycle(running=12)
        job = delegate(reg, "Do it [[throttle 45]]", worker=agent(lab, name), spec=spec)
    assert job.reason == "timeout"
    assert not left_running(reg, job.id)


def left_running(reg, id):
    saved = (entry.facts["saved"] for entry in reg.log(id) if entry.kind == "saved")
    return [p for facts in saved if "process" in facts for p in strays.family(0, facts["process"])]


def sleepers(seconds):
    listing = subprocess.check_output(["ps", "-eo", "stat=,args="], text=True)
    return [line for line in listing.splitlines() if line.split()[1:] == ["sleep", seconds]]


def test_a_cancel_during_a_tool_call_leaves_nothing_at_work(reg, tmp_path, name):
    seconds = f"25.{os.getpid()}"
    with Lab(tmp_path) as lab:
        worker = agent(lab, name, *MAY_RUN.get(name, ()))
        cancel = threading.Thread(
            target=lambda: until(lambda: sleepers(seconds), 60) and reg.cancel("j")
        )
        cancel.start()
        job = delegate(reg, f"Do it [[run touch a; sleep {seconds}]]", worker=worker, id="j")
        cancel.join()
    assert job.state == "cancelled"
    assert (sleepers(seconds), left_running(reg, "j")) == ([], [])


OWNER = """
    import sys
    from mam_fsm import HeadlessAgent, Registry, delegate, unattended_lifecycle

    location, task, name, script, cwd, *args = sys.argv[1:]
    worker = HeadlessAgent(name, args, program=["sh", script], cwd=cwd)
    delegate(Registry(location), task, worker=worker, spec=unattended_lifecycle(), id="j")
"""


def test_after_its_owner_is_killed_the_conversation_is_resumed_by_one_process(reg, tmp_path, name):
    seconds, args = f"25.{os.getpid()}", MAY_RUN.get(name, ())
    with Lab(tmp_path) as lab:
        task = f"Do it [[run test -e a || {{ touch a; sleep {seconds}; }}]] [[and report]]"
        program = lab.program(name)
        with python(OWNER, reg.location, task, name, program[1], lab.work, *args) as owner:
            until(lambda: sleepers(seconds), 60)
            owner.send_signal(signal.SIGKILL)
        until(lambda: not sleepers(seconds) and not left_running(reg, "j"), 5)
        worker = HeadlessAgent(name, args, program=program, cwd=lab.work)
        job = delegate(reg, task, worker=worker, id="j")
        assert job.state == "completed", job.detail
        first, second = lab.prompts()
    assert "interrupted" in second["text"]
    assert first["text"].strip() in [text.strip() for text in second["before"]]


@pytest.mark.parametrize("task", ["-rf", "/help", "@nothing", "!ls", "word " * 200_000], ids=len)
def test_a_task_arrives_as_text(reg, tmp_path, name, task):
    with Lab(tmp_path) as lab:
        job = delegate(reg, task, worker=agent(lab, name))
        assert job.state == "completed", job.detail
        assert task in lab.prompts()[0]["text"]
