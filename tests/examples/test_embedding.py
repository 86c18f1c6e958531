"""The examples of embedding the library, run as their docstrings say."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    def run(name):
        argv, env = [sys.executable, EXAMPLES / name], {"PATH": os.environ["PATH"]}
        done = subprocess.run(
            argv, capture_output=True, text=True, cwd=tmp_path, env=env, timeout=120
        )
        assert list(tmp_path.iterdir()) == []
        return done

    return run


def test_a_loop_of_ones_own_goes_round_until_it_is_approved(run):
    assert run("own_loop.py").stdout == "completed in round 2: Wait for the cookie. Tested.\n"


def test_positions_kept_elsewhere_still_meet_limits_and_deadlines(run):
    first, second = run("own_storage.py").stdout.splitlines()
    assert first == "[('forgotten', 'error'), ('picky', 'error')]"
    assert second.startswith('cannot "approve"')


def test_langgraph_routes_round_a_hung_agent(run):
    assert run("in_langgraph.py").stdout.splitlines() == [
        "Fixed a race in the session cookie.",
        "[('error', 'timeout'), ('completed', None)]",
    ]
