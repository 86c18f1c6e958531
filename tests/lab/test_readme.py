"""The README's commands for real agents, as printed. Only the model's address is changed."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mam_fsm import CommandAgent, Registry, Report, delegate
from tests.lab.lab import AGENTS, Lab

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400)]

README = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
VERDICTS = ["done\nFixed it.", "revise\nAdd a test.", "done\nAdded one.", "approve\nGood."]
PASSING_TESTS = "test:\n\t@true\n"


def lines(text):
    """Without their times, and sorted, since the steps are printed by a thread of their own."""
    return sorted(re.sub(r"\d\d:\d\d:\d\d|completed in .*", "", text).splitlines())


@pytest.mark.parametrize("mark", ["mam-fsm delegate .*--worker-agent", "tmux new"])
def test_the_reviewer_asks_for_one_revision_and_the_job_completes(tmp_path, mark):
    [script] = [b for b in re.findall(r"```sh\n(.*?)```", README, re.DOTALL) if re.search(mark, b)]
    with (
        Lab(tmp_path, VERDICTS) as lab,
        tempfile.TemporaryDirectory(prefix="mam-", dir="/tmp") as sockets,
    ):
        env = {"PATH": lab.on_path("codex", "claude"), "HOME": os.fspath(tmp_path)}
        (lab.work / "Makefile").write_text(PASSING_TESTS)
        env |= {"TMUX_TMPDIR": sockets, "LANG": "C.UTF-8", "SHELL": "/bin/sh"}
        try:
            ran = subprocess.run(
                ["sh", "-ec", script], cwd=lab.work, env=env, capture_output=True, text=True
            )
        finally:
            subprocess.run(["tmux", "kill-server"], env=env, capture_output=True)
        assert ran.returncode == 0, ran.stderr
        assert len(lab.prompts()) == 4
    if "--validate" in script:
        shown = re.findall(r"```text\n(.*?)```", README, re.DOTALL)[-1]
        assert lines(ran.stderr + ran.stdout) == lines(shown)
    with Registry(lab.work / ".git/mam-fsm") as reg:
        [job] = reg.jobs()
        events = " ".join(step.event for step in reg.history(job.id))
    assert events == "inject delivered review revise delivered review approve"
    assert job.data["result"] == "Added one."


def shell(lab, script, cwd):
    env = {"PATH": lab.on_path("codex", "claude"), "HOME": os.fspath(lab.folder)}
    return subprocess.run(["sh", "-ec", script], cwd=cwd, env=env, capture_output=True, text=True)


def test_from_a_subfolder_a_worker_that_runs_git_clean_loses_no_job_and_no_limit(tmp_path):
    [command] = re.findall(r"^mam-fsm delegate .*--worker-agent codex.*", README, re.MULTILINE)
    clean = "[[run git clean -xfd :/]] [[and report]]"
    with Lab(tmp_path, VERDICTS[2:]) as lab:
        (src := lab.work / "src").mkdir()
        (src / "Makefile").write_text(PASSING_TESTS)
        lab.commit()
        (src / "litter").touch()
        before = "mam-fsm limits --turns-per-day 2; mam-fsm create --id queued --task Later"
        assert shell(lab, before, lab.work).returncode == 0

        ran = shell(lab, command.replace('test"', f'test {clean}"', 1), src)
        assert ran.returncode == 0, ran.stderr
        assert not (src / "litter").exists()
        assert len(lab.prompts()) == 2

        over_the_limit = shell(lab, command.replace("--id login", ""), src)
        assert "turns_per_day=2" in over_the_limit.stdout + over_the_limit.stderr
        assert len(lab.prompts()) == 2
    assert list(lab.work.rglob("registry.db")) == [lab.work / ".git/mam-fsm/registry.db"]
    with Registry(lab.work / ".git/mam-fsm") as reg:
        ends = {(job.state, job.reason == "daily_limit") for job in reg.jobs()}
    assert ends == {("pending", False), ("completed", False), ("error", True)}


def test_codex_can_write_to_the_registry_once_it_is_given_what_the_error_says(tmp_path):
    create = f"[[run {Path(sys.executable).parent}/mam-fsm create --id nested 2>said]]"
    with Lab(tmp_path) as lab, Registry(lab.work / ".git/mam-fsm") as reg:
        codex = "codex exec --sandbox workspace-write {} '" + create + "' </dev/null"
        shell(lab, codex.format(""), lab.work)
        said = (lab.work / "said").read_text()
        assert (reg.jobs(), f"`codex --add-dir {reg.location}`" in said) == ([], True), said
        shell(lab, codex.format(f"--add-dir {reg.location}"), lab.work)
        assert [job.id for job in reg.jobs()] == ["nested"], (lab.work / "said").read_text()


@pytest.mark.parametrize("name", AGENTS)
def test_with_its_default_permissions_each_cli_gives_a_verdict_as_a_command(tmp_path, name):
    args = {"codex": ["exec", "-"], "claude": ["-p"], "opencode": ["run"], "gemini": []}[name]
    with Lab(tmp_path, ["revise\nAdd a test."]) as lab, Registry(tmp_path / "registry") as reg:
        reviewer = CommandAgent([name, *args], cwd=lab.work, env={"PATH": lab.on_path(name)})
        job = delegate(reg, "Fix it", worker=lambda turn: Report("done"), reviewers=[reviewer])
        assert job.state == "completed", job.detail
        assert len(lab.prompts()) == 2
        assert "Add a test." in reg.history(job.id)[3].detail


def test_claude_code_that_is_denied_its_edit_completes_no_job(tmp_path):
    with Lab(tmp_path) as lab, Registry(tmp_path / "registry") as reg:
        argv = ["claude", "-p", "--permission-mode", "manual"]
        worker = CommandAgent(argv, cwd=lab.work, env={"PATH": lab.on_path("claude")})
        job = delegate(reg, f"Fix it [[write {lab.work}/a.txt]] [[and report]]", worker=worker)
    assert job.reason == "bad_report"
    assert not (lab.work / "a.txt").exists()
