"""Real headless agents whose provider refuses them, with a queue behind."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from mam_fsm import Registry
from tests.lab.lab import Lab
from tests.support import until

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400)]


@pytest.fixture
def reg(tmp_path):
    with Registry(tmp_path / "registry") as reg:
        yield reg


@contextmanager
def work(reg, lab, path, *agents):
    """Queue two jobs, and run `work` on them until the block ends and it is idle."""
    argv = [sys.executable, "-m", "mam_fsm", "--registry-dir", reg.location]
    for id in ("j", "next"):
        subprocess.run([*argv, "create", "--id", id, "--task", "Fix it"], cwd=lab.work, check=True)
    argv += ["work", "--until-idle", *(f"--worker-agent={agent}" for agent in agents)]
    with subprocess.Popen(argv, cwd=lab.work, env=os.environ | {"PATH": path}) as process:
        try:
            yield
            assert process.wait(240) == 0
        finally:
            process.kill()


def test_a_529_and_then_a_401_pause_the_job_and_leave_the_queue_untouched(reg, tmp_path):
    with Lab(tmp_path) as lab:
        statuses, answer = {"provider_error": "529", "needs_login": "401"}, lab.mock.script
        lab.mock.script = lambda turn: (
            {"fail": next(iter(statuses.values()))} if statuses else answer(turn)
        )
        # Claude Code would retry for minutes by itself.
        with work(reg, lab, lab.on_path("claude", env={"CLAUDE_CODE_MAX_RETRIES": "0"}), "claude"):
            for reason in list(statuses):
                until(lambda: reg.get("j").reason == reason, 120)  # noqa: B023
                assert (reg.get("j").state, reg.log("next")) == ("paused", [])
                del statuses[reason]
    assert [job.state for job in reg.jobs()] == ["completed"] * 2
    assert reg.log("next")[0].at >= reg.get("j").entered_at


def test_with_codex_at_its_limit_the_queue_goes_to_claude_code(reg, tmp_path):
    with Lab(tmp_path) as lab, Lab(tmp_path / "spent") as spent:
        spent.mock.limit = ("limit", int(time.time()) + 7200)
        with work(reg, lab, f"{spent.on_path('codex')}:{lab.on_path('claude')}", "codex", "claude"):
            pass
    assert [job.state for job in reg.jobs()] == ["completed"] * 2
    turns = [e.facts["agent"] for id in ("j", "next") for e in reg.log(id) if e.kind == "turn"]
    assert turns == ["codex", "claude", "claude"]
    assert "usage_limit" in [step.event for step in reg.history("j")]
