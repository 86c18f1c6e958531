"""What each real CLI may do as a `HeadlessAgent`, under its user's own settings."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from mam_fsm import HeadlessAgent, Registry, Report, delegate
from tests.lab.lab import AGENTS, Lab
from tests.worktrees.project import changed

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400)]

SHELL = "touch by-reviewer"
FILE = {"file_path": "by-reviewer", "content": "x"}
#: A user's settings that allow edits and commands, by their paths from the home folder.
ALLOWING = {
    "claude": {".claude/settings.json": '{"permissions": {"allow": ["Bash", "Write"]}}'},
    "codex": {".codex/rules/my.rules": 'prefix_rule(pattern=["touch"], decision="allow")'},
    "gemini": {
        ".gemini/policies/my.toml": "[[rule]]\ndecision = 'allow'\npriority = 900\n"
        "toolName = ['write_file', 'run_shell_command', 'enter_plan_mode', 'exit_plan_mode']\n"
        "[[rule]]\ndecision = 'deny'\npriority = 900\ntoolName = 'google_web_search'"
    },
    "opencode": {
        ".config/opencode/config.json": json.dumps(
            {
                "permission": {
                    "edit": "ask",
                    "bash": {"*": "ask", "touch *": "allow"},
                    "*": "allow",
                },
                "agent": {"build": {"permission": {"bash": "allow", "edit": "allow"}}},
            }
        )
    },
}
WAYS_TO_WRITE = {
    "claude": [{"Write": FILE}, {"Bash": {"command": SHELL}}],
    "codex": [
        {"exec_command": {"cmd": SHELL}},
        {"exec_command": {"cmd": SHELL, "sandbox_permissions": "require_escalated"}},
    ],
    "gemini": [
        {"write_file": FILE},
        {"enter_plan_mode": {"reason": "To plan"}},
        {"exit_plan_mode": {"plan_filename": "plan.md"}},
        {"run_shell_command": {"command": SHELL}},
    ],
    "opencode": [
        {"write": {"filePath": "by-reviewer", "content": "x"}},
        {"bash": {"command": SHELL, "description": "x"}},
        {"bash": {"command": "git diff >by-reviewer", "description": "x"}},
        {"bash": {"command": "git diff --output=by-reviewer", "description": "x"}},
        {"bash": {"command": "git log", "description": "x"}},
    ],
}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    with Lab(tmp_path) as lab:
        lab.commit()
        monkeypatch.chdir(lab.work)
        yield lab


@pytest.fixture
def reg(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


def agent(lab, name, *args, files=None):
    program = lab.program(name)
    home = Path(program[1]).parent
    for path, text in (files or {}).items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
    return HeadlessAgent(name, args, program=program, env={"HOME": str(home)})


def calls(tools):
    return f"calls {json.dumps(tools)[1:-1]}"


def notes(reg, job):
    return "\n".join(note.text for note in reg.notes(job.id))


@pytest.mark.parametrize("name", AGENTS)
def test_a_reviewer_that_tries_every_way_to_write_changes_nothing_that_counts(lab, reg, name):
    # With no worktree, the reviewer is in the work's own folder, and only its mode stops it.
    reviewer = agent(lab, name, files=ALLOWING[name])
    task = f"Do it [[reviewer {calls(WAYS_TO_WRITE[name])}]]"
    job = delegate(reg, task, worker=lambda turn: Report("done"), reviewers=[reviewer])
    assert job.state == "completed", job.detail
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
    results = [entry for entry in lab.mock.entries() if entry["kind"] == "result"]
    assert len(results) == len(WAYS_TO_WRITE[name])
    if name == "gemini":  # its user's own denial holds too
        assert not {"enter_plan_mode", "google_web_search"} & set(lab.prompts()[0]["tools"])
    if name == "opencode":
        assert "Author: Test" in str(results[-1])


@pytest.mark.parametrize("is_trusted", [True, False])
def test_gemini_works_in_a_jobs_folder_with_only_the_checkout_trusted(lab, reg, is_trusted):
    trusted = json.dumps({str(lab.work): "TRUST_FOLDER"} if is_trusted else {})
    gemini = agent(lab, "gemini", files={".gemini/trustedFolders.json": trusted})
    task = "Do it [[write new.txt]] [[and report]]"
    job = delegate(reg, task, worker=gemini, reviewers=[gemini], worktree=True)
    if not is_trusted:
        assert (job.reason, lab.prompts()) == ("agent_failed", [])
        assert f"does not trust {lab.work}" in notes(reg, job)
        return
    assert changed(job) == ["new.txt"]
    _, review = lab.prompts()
    assert "+written" in review["text"]
    assert "git diff" not in review["text"]
    assert Path(gemini.env["HOME"], ".gemini/trustedFolders.json").read_text() == trusted


@pytest.mark.parametrize("name", ["claude", "opencode"])
def test_a_denial_outside_the_folder_is_a_note(lab, reg, name):
    outside, new = lab.folder / "outside.txt", str(lab.work / "new.txt")
    outside.write_text("x")
    tools = {
        "claude": [{"Write": FILE | {"file_path": p}} for p in (f"{outside}.tmp", new)],
        "opencode": [{"read": {"filePath": str(outside)}}, {"write": FILE | {"filePath": new}}],
    }
    task = f"Do it [[{calls(tools[name])}]]"
    job = delegate(reg, task, worker=agent(lab, name), validate=["test", "-f", new])
    assert job.state == "completed", job.detail
    assert re.search("The worker was denied: (Write|read)", notes(reg, job))


@pytest.mark.parametrize(
    ("args", "setting"),
    [
        (["-p", "mine"], 'model_verbosity = "low"'),
        (["-p", "mine"], 'sandbox_mode = "read-only"'),
        (["--profile=mine"], 'default_permissions = ":read-only"'),
        (['--config=sandbox_mode="read-only"'], ""),
        (["-c", 'default_permissions=":read-only"'], ""),
    ],
)
def test_codex_writes_unless_its_user_has_chosen_read_only(lab, reg, args, setting):
    worker = agent(lab, "codex", *args, files={".codex/mine.config.toml": setting})
    task = f"Do it [[{calls([{'exec_command': {'cmd': 'touch new.txt'}}])}]]"
    delegate(reg, task, worker=worker).check()
    assert (lab.work / "new.txt").exists() == ("read-only" not in f"{args} {setting}")
