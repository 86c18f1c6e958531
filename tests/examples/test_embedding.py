"""The examples of embedding the library, run as their docstrings say."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    def run(name, typed=""):
        argv, env = [sys.executable, EXAMPLES / name], {"PATH": os.environ["PATH"]}
        done = subprocess.run(
            argv, input=typed, capture_output=True, text=True, cwd=tmp_path, env=env, timeout=120
        )
        assert list(tmp_path.iterdir()) == []
        return done

    return run


def test_plan_is_redone_until_a_person_approves(run):
    done = run("plan_and_approve.py", "use a default\nyes\n")
    assert "Draft 2" in done.stdout
    assert done.stdout.endswith("completed: Migrated 1,204 rows.\n")


def test_plan_that_is_never_approved_ends_at_the_limit(run):
    done = run("plan_and_approve.py", "no\n" * 3)
    assert done.returncode == 1
    assert "ended as error (out of tries)" in done.stderr


def test_a_loop_of_ones_own_goes_round_until_it_is_approved(run):
    assert run("own_loop.py").stdout == "completed in round 2: Wait for the cookie. Tested.\n"


def test_fan_out_runs_each_result_once(run):
    lines = run("fan_out.py").stdout.splitlines()
    assert sorted(line for line in lines if "ALLOW" not in line) == [
        "api: BLOCK DEDUP_HIT",
        *(f"{task}: completed" for task in ("api", "auth", "cli", "search")),
    ]


def test_positions_kept_elsewhere_still_meet_limits_and_deadlines(run):
    first, second = run("own_storage.py").stdout.splitlines()
    assert first == "[('forgotten', 'error'), ('picky', 'error')]"
    assert second.startswith('cannot "approve"')


def test_langgraph_routes_round_a_hung_agent(run):
    assert run("in_langgraph.py").stdout.splitlines() == [
        "Fixed a race in the session cookie.",
        "[('error', 'timeout'), ('completed', None)]",
    ]
