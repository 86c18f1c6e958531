"""The arguments and variables that a headless CLI gets, seen by a script in the CLI's place."""

import json
import tomllib
from pathlib import Path

import pytest

from mam_fsm import (
    AgentError,
    BadInput,
    HeadlessAgent,
    Profile,
    Registry,
    Worktrees,
    delegate,
    job_lifecycle,
    run,
)
from tests.agents.panes import take_turn
from tests.worktrees.project import new_repository

#: It logs each run. As Gemini CLI does, it answers the probe with 0 even if it has no trust.
SCRIPT = r"""
case "$1" in --list-extensions) pwd >>"$HOME/probes"; eval "$PROBE"; exit; esac
printf '%s\n' "$*" >>"$HOME/args"
printf %s "$OPENCODE_CONFIG_CONTENT" >"$HOME/config"
[ "$MAM_ROLE" = worker ] && word=done && echo $$ >new.txt || word=approve
cat <<END
{"type": "message", "role": "assistant", "content": "$word"}
{"type": "item.completed", "item": {"type": "agent_message", "text": "$word"}}
{"type": "text", "part": {"text": "$word"}}
{"type": "result", "result": "$word"}
{"type": "turn.completed"}
{"type": "step_finish", "part": {"reason": "stop"}}
END
"""
READ_ONLY, WRITE = 'sandbox_mode = "read-only"', 'sandbox_mode = "workspace-write"'
KEPT, GIVEN = '--config=sandbox_mode="read-only"', "--sandbox workspace-write"
REVIEWING = "--sandbox read-only --ignore-rules"


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CODEX_HOME", "OPENCODE_CONFIG_CONTENT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(folder := new_repository(tmp_path / "shop", "mkdir web; touch web/a"))
    return folder.resolve()


@pytest.fixture
def reg(tmp_path):
    with Registry(tmp_path / "registry") as registry:
        yield registry


def cli(name, *args, **options):
    return HeadlessAgent(name, args, program=["sh", "-c", SCRIPT, name], **options)


def logged(name):
    return (Path.home() / name).read_text().splitlines()


def args_of(agent, role="worker"):
    take_turn(agent, role=role)
    return logged("args")[-1]


def write(files):
    for name, text in files.items():
        (path := Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    "args",
    [
        ["-s", "read-only"],
        [KEPT],
        ["--config", READ_ONLY],
        ["-csandbox_mode=read-only"],
        ["-c", 'default_permissions=":read-only"'],
        ["-p", "no-such-file"],
    ],
    ids=" ".join,
)
def test_a_mode_in_codexs_arguments_is_left_to_codex(args):
    assert args_of(cli("codex", *args)).endswith(f"--skip-git-repo-check {' '.join(args)} -")


@pytest.mark.parametrize(
    ("args", "files", "mode"),
    [
        ("", {}, GIVEN),
        ("-p a", {".codex/a.config.toml": 'model = "m"'}, GIVEN),
        ("-p a", {".codex/a.config.toml": READ_ONLY, ".codex/config.toml": WRITE}, KEPT),
        ("-pa", {".codex/a.config.toml": READ_ONLY}, KEPT),
        ("--profile=a", {".codex/a.config.toml": "", ".codex/config.toml": READ_ONLY}, KEPT),
        ("--profile a", {".codex/a.config.toml": WRITE, ".codex/config.toml": READ_ONLY}, GIVEN),
        ("", {".codex/config.toml": 'sandbox_mode = "danger-full-access"'}, GIVEN),
        (
            "",
            {".codex/config.toml": 'default_permissions = "mine"'},
            '--config=default_permissions="mine"',
        ),
        ("", {"shop/.codex/config.toml": READ_ONLY}, REVIEWING),
        ("", {"shop/.codex/config.toml": 'default_permissions = "wide"'}, REVIEWING),
        ("", {"shop/.codex/config.toml": WRITE, ".codex/config.toml": READ_ONLY}, KEPT),
    ],
)
def test_a_stricter_mode_in_codexs_files_is_kept(args, files, mode):
    write(files)
    agent = cli("codex", *args.split())
    assert args_of(agent).split()[3:-1] == f"{mode} {args}".split()
    assert REVIEWING in args_of(agent, "reviewer")


def test_a_kept_mode_is_noted_with_its_file(reg, tmp_path):
    write({"elsewhere/config.toml": READ_ONLY})
    job = delegate(reg, "Go", worker=cli("codex", env={"CODEX_HOME": f"{tmp_path}/elsewhere"}))
    [note] = reg.notes(job.id)
    assert note.text == f"The worker keeps {READ_ONLY}, from {tmp_path}/elsewhere/config.toml"


def test_settings_that_cannot_be_read_start_no_worker(tmp_path):
    write({".codex/config.toml": "sandbox_mode = "})
    with pytest.raises(AgentError, match=r"\.codex/config\.toml"):
        take_turn(cli("codex"))
    assert not (tmp_path / "args").exists()


@pytest.mark.parametrize(
    ("name", "limit", "own"),
    [
        ("claude", "--tools=Read,Grep,Glob", "--allowedTools=Bash(pytest *)"),
        ("gemini", "read-only.toml", "--allowed-tools=run_shell_command"),
        ("opencode", "--agent mam-fsm-reviewer", "--agent=mine"),
    ],
)
def test_only_an_argument_gives_a_reviewer_more_tools(name, limit, own):
    assert limit in args_of(cli(name), "reviewer")
    assert limit not in args_of(cli(name, own), "reviewer")
    assert limit not in args_of(cli(name))


@pytest.mark.parametrize("role", ["worker", "reviewer"])
@pytest.mark.parametrize("args", [[], ["--approval-mode", "plan"]])
def test_gemini_is_denied_its_plan_tools_in_every_mode(role, args):
    policy = args_of(cli("gemini", *args), role).split(" --policy=")[1]
    [rule] = tomllib.loads(Path(policy).read_text())["rule"]
    assert (rule["decision"], rule["toolName"]) == ("deny", ["enter_plan_mode", "exit_plan_mode"])


def test_opencode_keeps_the_settings_in_its_users_variable(monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"model": "m", "experimental": {"a": 1}}')
    take_turn(cli("opencode"))
    experimental = {"a": 1, "continue_loop_on_deny": True}
    assert json.loads(logged("config")[0]) == {"model": "m", "experimental": experimental}
    take_turn(cli("opencode", env={"OPENCODE_CONFIG_CONTENT": "{} // a comment"}))
    assert logged("config") == ["{} // a comment"]


def test_a_jobs_folders_have_the_trust_of_the_same_place_in_the_checkout(reg, shop, monkeypatch):
    monkeypatch.chdir("web")
    delegate(reg, "Go", worker=cli("gemini"), reviewers=[cli("gemini")], worktree=True).check()
    assert ["--skip-trust" in args for args in logged("args")] == [True, True]
    assert logged("probes") == [str(shop / "web")] * 2


@pytest.mark.parametrize("probe", ["echo 'the current folder is not trusted.' >&2", "false"])
def test_without_the_checkouts_trust_a_jobs_folder_gets_none(reg, shop, probe):
    job = delegate(reg, "Go", worker=cli("gemini", env={"PROBE": probe}), worktree=True)
    assert "--skip-trust" not in logged("args")[0]
    assert any(f"{shop}, so the job's folder gets no trust" in n.text for n in reg.notes(job.id))


def test_no_other_folder_gets_the_checkouts_trust(reg, tmp_path):
    trees = Worktrees()

    def work(visit):
        trees.open(visit)
        visit.ask(cli("gemini"), "Here")
        visit.ask(cli("gemini"), "Elsewhere", folder=tmp_path)
        visit.ask(cli("gemini", cwd=tmp_path), "In its own folder")
        return "cancel"

    delegate(reg, "Go", worker=cli("gemini")).check()
    run(reg, job_lifecycle(), dict.fromkeys(job_lifecycle().table.live, work))
    assert ["--skip-trust" in args for args in logged("args")] == [False, True, False, False]


def test_the_keys_of_an_old_profile_load_and_a_bad_table_is_named(tmp_path):
    old = "[headless]\nediting_tools = 'Edit'\nevents = [{ ends = true }]\n"
    write({"old.toml": old, "bad.toml": f"{old}trust.probe = ['-v']"})
    assert Profile.load(tmp_path / "old.toml").headless.trust is None
    with pytest.raises(BadInput, match='"refusal" must be a regex'):
        Profile.load(tmp_path / "bad.toml")
