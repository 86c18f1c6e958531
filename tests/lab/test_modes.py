"""The modes in docs/profiles.md, with the real agents as commands."""

import shlex
from pathlib import Path

import pytest

from mam_fsm import AgentError, CommandAgent, Report, Turn
from tests.lab.lab import AGENTS, HEADLESS, NO_COMMANDS, REPORT_ONLY, UNATTENDED, Lab
from tests.lab.mock_model import DENIED

pytestmark = pytest.mark.agents

PROMPT = '/status !echo "$HOME" 작업을 시작하세요 🚀\n' + "lorem ipsum dolor\n" * 1200 + "C:\\dir\\"


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


def review(lab, argv, prompt="Review it"):
    agent, turn = CommandAgent(argv, cwd=lab.work), Turn(prompt, role="reviewer")
    agent.deliver(turn)
    return agent.collect(turn)


def was_denied(lab):
    return any(DENIED.search(str(entry.get("results"))) for entry in lab.mock.entries())


@pytest.mark.parametrize("name", AGENTS)
def test_a_headless_agent_gets_the_prompt_once_and_writes_its_report(lab, name):
    assert review(lab, lab.headless(name), f"Task:\n{PROMPT}") == Report("approve")
    [prompt] = lab.prompts()
    assert PROMPT in prompt["text"]


def test_claude_can_be_allowed_its_report_and_no_other_file(lab):
    argv = lab.argv("claude", "-p", *REPORT_ONLY)
    assert review(lab, argv) == Report("approve")
    assert not was_denied(lab)
    review(lab, argv, f"[[reviewer write {lab.work}/other.md]] [[reviewer and report]]")
    assert was_denied(lab)
    assert not (lab.work / "other.md").exists()


def test_opencode_can_write_its_report_with_no_shell(lab):
    assert review(lab, lab.headless("opencode", env=NO_COMMANDS)) == Report("approve")
    assert {"bash", "webfetch", "write"} & set(lab.prompts()[0]["tools"]) == {"write"}


@pytest.mark.parametrize(
    "argv",
    [
        ["codex", "exec", "--sandbox", "read-only", "-"],
        ["claude", "-p", "--permission-mode", "dontAsk"],
        ["gemini", "--approval-mode", "default"],
    ],
    ids=lambda argv: argv[0],
)
def test_the_next_stricter_mode_cannot_write_a_report_and_so_prints_it(lab, argv):
    assert review(lab, lab.argv(*argv)) == Report("approve")
    assert was_denied(lab)
    assert len(lab.prompts()) == 1


def test_an_error_from_the_model_fails_the_turn_with_its_message(lab):
    with pytest.raises(AgentError, match=r"(?s)agent_failed: .*status 1.*mock failure"):
        review(lab, lab.headless("codex"), "[[reviewer fail 400]]")


def test_the_docs_give_the_modes_that_are_tested():
    page = (Path(__file__).parents[2] / "docs/profiles.md").read_text()
    for name in AGENTS:
        assert f"`{shlex.join([name, *UNATTENDED[name]])}`" in page
        assert f"`{shlex.join([name, *HEADLESS[name]])}`" in page
    assert shlex.join(REPORT_ONLY) in page
    assert NO_COMMANDS["OPENCODE_PERMISSION"] in page
