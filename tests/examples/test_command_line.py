"""The demo, the shell loop and the fleet."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cli.shell import path_with_command
from tests.support import until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run():
    """Run an example, and check that it leaves no file or process behind."""

    def run(*argv, **variables):
        # A socket's path is limited to about 100 bytes, which pytest's folders can pass.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            env = os.environ | {"PATH": path_with_command(), "TMPDIR": folder} | variables
            done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            assert list(Path(folder).iterdir()) == []
            # With "e", ps prints each process's environment, which all of ours inherit.
            until(
                lambda: f"TMPDIR={folder}".encode() not in subprocess.check_output(["ps", "axeww"])
            )
        return done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_the_demo_shows_its_scenes(run):
    out = run(sys.executable, EXAMPLES / "demo.py")
    assert "job login completed" in out
    assert "round 2" in out
    assert "job changelog error (injection_failed)" in out
    assert "error (owner_lost)" in out
    assert "LOOP_EXCEEDED" in out
    assert "mam/use-parser" in out
    assert "mam-fsm retry" in out


def test_the_loop_alone_leaves_its_job_pending(run):
    out = run(EXAMPLES / "shell/before.sh")
    assert "the loop exited with status 0, and the job is pending" in out
    assert "wait exited with status 124" in out


def test_the_same_loop_under_exec_ends_its_job_and_says_why(run):
    out = run(EXAMPLES / "shell/after.sh")
    assert "the loop exited with status 1, and the job is error" in out
    assert "(abandoned)" in out
    assert "wait exited with status 1\n" in out


def test_the_loop_under_exec_completes_when_its_agent_is_ready(run):
    out = run(EXAMPLES / "shell/after.sh", AGENT="ready")
    assert "the loop exited with status 0, and the job is completed" in out


@pytest.mark.slow
def test_the_fleet_does_every_task_though_a_host_is_killed(run, reg, location):
    run(sys.executable, EXAMPLES / "fleet.py", MAM_REGISTRY_DIR=location)
    assert [job.state for job in reg.jobs()] == ["completed"] * 5
    assert "owner_lost" in [step.event for step in reg.history(reg.jobs()[0].id)]
