"""The guide to agent SDKs, run as it stands with the real SDK."""

import subprocess
import sys

import pytest

from mam_fsm import Registry
from tests.lab.lab import Lab
from tests.test_docs import SDK_GUIDE, snippets

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400)]


def test_the_sdk_works_and_reviews_and_its_tokens_are_counted(tmp_path):
    with Lab(tmp_path, ["done", "revise", "done", "approve"]) as lab:
        argv = [sys.executable, "-c", *snippets(SDK_GUIDE)]
        env = lab.environment("claude") | {"MAM_REGISTRY_DIR": tmp_path / "registry"}
        printed = subprocess.check_output(argv, cwd=lab.work, env=env, text=True)
        prompts = lab.prompts()
    state, tokens = printed.split()
    assert (state, int(tokens) > 0) == ("completed", True)
    assert ["Write" in prompt["tools"] for prompt in prompts] == [True, False] * 2
    with Registry(tmp_path / "registry") as reg:
        assert "revise" in [step.event for step in reg.history(reg.jobs()[0].id)]
