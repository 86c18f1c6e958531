"""The guides' own programs survive a real kill."""

import re
import signal
import subprocess
import sys

import pytest

import mam_fsm
from tests.test_docs import ROOT, snippets

KILLED_IN_A_REVISION = """
import os, pathlib

def agent(turn):
    with open("prompts", "a+") as file:
        print(repr(turn.prompt), file=file, flush=True)
    prompts = pathlib.Path("prompts").read_text()
    if turn.role == "reviewer":
        return Report("approve") if "Add a test" in prompts else Report("revise", "Add a test")
    if prompts.count("Add a test") == 1:
        os.kill(os.getpid(), 9)
    return Report("done")

coder = critic = agent
"""


@pytest.mark.parametrize(("page", "id"), [("README.md", "login"), ("docs/pipeline.md", "email")])
def test_a_guide_keeps_the_objection_through_a_kill_and_resumes_at_once(page, id, tmp_path):
    before, call = re.split(r"(?m)^(?=job = run\()", "\n".join(snippets(ROOT / page)), maxsplit=1)
    argv = [sys.executable, "-c", before + KILLED_IN_A_REVISION + call.splitlines()[0]]
    statuses = [subprocess.run(argv, cwd=tmp_path, timeout=120).returncode for _ in range(2)]
    assert statuses == [-signal.SIGKILL, 0]
    *_, killed, resumed, review = (tmp_path / "prompts").read_text().splitlines()
    assert "Add a test" in killed and "Add a test" in resumed and "Review" in review
    with mam_fsm.Registry(tmp_path / ".mam-fsm") as reg:
        assert reg.get(id).outcome == "success"
        assert [step.event for step in reg.history(id)][-4:-1] == ["revise", "owner_lost", "coded"]
