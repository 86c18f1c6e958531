"""Naming, starting and closing panes, and the guard on everything that is sent."""

import json
import os
import shutil
import signal
import subprocess
import sys

import libtmux
import pytest

from mam_fsm import BadInput, Profile, TmuxAgent, delegate, inside
from mam_fsm.agents.tmux.pane import Pane, Server
from tests.agents.panes import failure_of
from tests.support import cli, until


@pytest.fixture
def layout(tmux):
    tmux("new-session", "-d", "-s", "keep", "-n", "v1.2", "cat")
    tmux("split-window", "-d", "-t", "keep", "cat")
    for _ in range(2):
        tmux("new-window", "-d", "-t", "keep:", "-n", "twin", "cat")
    return Server.at(tmux.socket)


def test_targets_name_what_they_name_in_tmux(layout):
    targets = {
        "%0": ["keep", "=keep", "keep:", "keep:0", "keep:0.0", "keep:v1.2", "$0", "@0", "%0"],
        "%1": ["keep:0.1", "=keep:=v1.2.1", "keep:.1", "@0.1"],
        "%3": ["keep:2"],
    }
    for pane, names in targets.items():
        assert [Pane.find(layout, name).id for name in names] == [pane] * len(names)


def test_targets_never_match_by_prefix_or_pattern(layout):
    for target in ["kee", "k*", "keep:v1", "keep:0.7", "%9", "", "keep; kill-server"]:
        with pytest.raises(BadInput, match="no tmux pane"):
            Pane.find(layout, target)
    with pytest.raises(BadInput, match="several tmux panes; give one of %2, %3"):
        Pane.find(layout, "keep:twin")


def test_an_unknown_pane_or_server_or_no_tmux_leaves_no_job(tmux, layout, reg, monkeypatch):
    with pytest.raises(BadInput, match=r'did you mean "keep:0\.1"'):
        delegate(reg, "Fix it.", worker=TmuxAgent("kep:0.1", socket=tmux.socket))
    with pytest.raises(BadInput, match="error connecting to"):
        delegate(reg, "Fix it.", worker=TmuxAgent("keep", socket=f"{tmux.socket}-none"))
    with monkeypatch.context() as patch, pytest.raises(BadInput, match="tmux is not on PATH"):
        patch.setenv("PATH", str(tmux.folder))
        delegate(reg, "Fix it.", worker=TmuxAgent("keep", socket=tmux.socket))
    assert not reg.jobs()


def test_a_socket_can_be_a_name(tmux, layout, monkeypatch):
    home = tmux.folder / f"tmux-{os.getuid()}"
    home.mkdir(mode=0o700)
    (home / "n").symlink_to(tmux.socket)
    monkeypatch.setenv("TMUX_TMPDIR", str(tmux.folder))
    assert TmuxAgent("keep:0.1", socket="n").pane.pane_id == "%1"


def test_a_libtmux_pane_goes_in_and_comes_out(tmux, layout):
    pane = libtmux.Server(socket_path=tmux.socket).panes[1]
    assert TmuxAgent(pane).pane.pane_id == pane.pane_id == "%1"


def test_a_pane_of_a_restarted_server_is_a_stranger(tmux):
    agent = tmux.scripted()
    tmux("kill-server")
    until(
        lambda: subprocess.run(
            ["tmux", "-S", tmux.socket, "ls"], capture_output=True
        ).stderr.startswith(b"no server")
    )
    tmux.boot()
    stranger = tmux.misbehaving()
    assert "restarted" in failure_of(agent).detail
    with pytest.raises(BadInput, match="restarted"):
        agent.check()
    agent.close()
    assert tmux("list-panes", "-a", "-F", "#{pane_id} #{pane_dead}") == "%0 0"
    assert tmux.logged(stranger, "key") == []


def test_tmux_itself_refuses_to_send_to_a_pane_that_has_died_since_the_last_look(tmux):
    agent = tmux.start(["head", "-n", "1"])
    pane = Pane.find(Server.at(tmux.socket), agent.target)
    until(lambda: pane.frame().command == "head")
    seen = pane.frame()
    tmux("send-keys", "-t", agent.target, "C-d")
    until(lambda: pane.frame().dead)
    assert not pane.paste(seen, "text")
    assert not pane.press(seen, "Enter")
    assert tmux("list-buffers") == ""


def test_tmux_itself_refuses_an_enter_if_a_dialog_has_opened_since_the_last_look(tmux):
    agent = tmux.misbehaving("dialog-after-paste")
    pane = Pane.find(Server.at(tmux.socket), agent.target)
    seen = until(lambda: (frame := pane.frame()).cursor_visible and frame)
    assert pane.paste(seen, "text")
    tmux.wait_for(agent, "Yes, proceed")
    assert not pane.press(seen, "Enter")


def test_start_passes_arguments_folder_and_variables_as_they_are(tmux):
    folder = tmux.folder / "a #{b} $HOME 'c';"
    folder.mkdir()
    words = ["-x", "a b;", ";", "a\\;", "#{pid}", "$HOME", ""]
    code = "import json, os, sys; json.dump([os.environ['X'], *sys.argv[1:]], open('o', 'w'))"
    argv = [sys.executable, "-c", f"{code}; input()", *words]
    agent = tmux.start(argv, cwd=folder, env={"X": "#{pid} $y;"})
    said = until(lambda: (folder / "o").exists() and (folder / "o").read_text())
    assert json.loads(said) == ["#{pid} $y;", *words]
    assert agent.folder() == folder.resolve()


def test_close_ends_a_program_that_ignores_the_hangup_and_nothing_else(tmux):
    other = tmux.start(["cat"], name="other")
    with tmux.start(["sh", "-c", "trap '' HUP; echo pid $$; exec sleep 600"]) as agent:
        tmux.wait_for(agent, "pid")
        pid = tmux.screen(agent).split()[1]
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
    assert state.stdout[:1] in ("", "Z")
    TmuxAgent(other.target, socket=tmux.socket).close()
    assert tmux("list-sessions", "-F", "#{session_name}") == "other"


@pytest.mark.parametrize(
    ("argv", "options", "cause"),
    [
        ("codex --yolo", {}, "a list of words"),
        ([], {}, "a list of words"),
        (["sleep", 5], {}, "must be text"),
        (["cat"], {"env": {"A": 1}}, "variable A must be text"),
        (["no-such-agent"], {}, "not on the PATH"),
        (["cat"], {"cwd": "/no/such/folder"}, "there is no folder"),
        (["cat"], {"name": "a.b"}, "a session's name"),
        (["cat"], {"name": "keep"}, "duplicate session"),
        (["cat"], {"settle": 0}, "settle must be"),
        (["cat"], {"idle_timeout": float("nan")}, "idle_timeout must be"),
        (["cat"], {"profile": "codx"}, 'did you mean "codex"'),
        (["cat"], {"profile": 3}, "profile must be"),
    ],
)
def test_bad_input_to_start_names_the_cause_and_starts_nothing(tmux, layout, argv, options, cause):
    with pytest.raises(BadInput, match=cause):
        tmux.start(argv, **options)
    assert tmux("list-sessions", "-F", "#{session_name}") == "keep"


@pytest.mark.parametrize(
    ("variables", "settle"),
    [
        ({}, 20),
        ({"SKS_QUIESCENT_TRIES": "10", "MAM_SKS_INJECT_TRIES": ""}, 5),
        ({"SKS_QUIESCENT_TRIES": "10", "MAM_SKS_INJECT_TRIES": "60"}, 30),
        ({"SKS_QUIESCENT_INTERVAL": " 0.25"}, 10),
        ({"SKS_QUIESCENT_TRIES": "99999"}, 600),
    ],
)
def test_settle_comes_from_the_variables_unless_it_is_passed(monkeypatch, variables, settle):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (TmuxAgent("work").settle, TmuxAgent("work", settle=7).settle) == (settle, 7)


@pytest.mark.parametrize("value", ["many", "0", "-1", "nan", "0,5"])
def test_a_bad_variable_is_named(monkeypatch, value):
    monkeypatch.setenv("SKS_QUIESCENT_INTERVAL", value)
    with pytest.raises(BadInput, match="SKS_QUIESCENT_INTERVAL"):
        TmuxAgent("work")


def test_a_profile_can_be_a_file(tmp_path):
    (tmp_path / "mine.toml").write_text("prompt = '^> '")
    assert TmuxAgent("work", tmp_path / "mine.toml").profile == Profile("^> ", name="mine")


def test_a_working_folder_that_is_no_path_is_refused():
    with pytest.raises(BadInput, match="cwd must be the path of a folder"):
        TmuxAgent("work", cwd=5)


def test_doctor_shows_the_profile_the_verdict_and_the_deciding_lines(tmux):
    agent = tmux.misbehaving("dialog-at-start")
    tmux.wait_for(agent, "Yes, proceed")
    said = cli("doctor", agent.target, "--socket", tmux.socket).stdout
    assert "profile  codex (detected)\nverdict  dialog" in said
    assert "| › 1. Yes, proceed" in said
    assert tmux.logged(agent, "dialog_key") == []

    tmux.go()
    tmux.wait_for(agent, "Ask Codex")
    found = json.loads(cli("doctor", agent.target, "--socket", tmux.socket, "--json").stdout)
    assert (found["verdict"], found["would_send"]) == ("ready", True)


def overview(tmux, *options, **env):
    """Run `doctor` with no pane, where it finds tmux and no agent CLI."""
    programs = tmux.folder / "bin"
    if not programs.exists():
        programs.mkdir()
        (programs / "tmux").symlink_to(shutil.which("tmux"))
    env = os.environ | {"PATH": str(programs)} | env
    ran = cli("doctor", *options, env=env, cwd=tmux.folder)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_doctor_lists_the_panes_that_hold_an_agent_and_types_nothing(tmux, layout, locale):
    tmux("new-session", "-d", "-s", "shell", "sh")
    agent = tmux.misbehaving(name="work")
    said = overview(tmux, "--socket", tmux.socket, LC_ALL=locale).splitlines()
    assert [line for line in said if line.startswith("pane")] == [
        f"pane      work:0.0  codex, ready, in {tmux.folder.resolve()}"
    ]
    assert tmux.logged(agent, "key") == []
    found = json.loads(overview(tmux, "--socket", tmux.socket, "--profile", "codex", "--json"))
    assert [pane["pane"] for pane in found["panes"]] == ["work:0.0"]


@pytest.mark.parametrize("name", ["two\nlines", "a␞b"])
def test_doctor_lists_an_agent_beside_a_pane_in_an_oddly_named_folder(tmux, name):
    (tmux.folder / name).mkdir()
    tmux.start(["cat"], cwd=tmux.folder / name)
    tmux.misbehaving(name="work")
    assert "pane      work:0.0  codex" in overview(tmux, "--socket", tmux.socket)


def test_doctor_goes_on_when_tmux_has_no_server_or_a_stalled_one(tmux):
    assert "\npane" not in overview(tmux)
    assert "\npanes     not listed: " in overview(tmux, "--socket", f"{tmux.socket}-none")
    pid = int(tmux("display-message", "-p", "#{pid}"))
    os.kill(pid, signal.SIGSTOP)
    try:
        assert "not listed: tmux did not answer" in overview(tmux, "--socket", tmux.socket)
    finally:
        os.kill(pid, signal.SIGCONT)


def test_doctor_refuses_an_unknown_pane_in_one_line(tmux, layout):
    ran = cli("doctor", "nope", "--socket", tmux.socket)
    assert (ran.returncode, ran.stderr.count("\n")) == (2, 1)


def environment_of(tmux, **options):
    """Start a pane that writes down its environment and arguments, and return them."""
    script = 'env >seen.tmp; echo "ARG=$1" >>seen.tmp; mv seen.tmp seen; exec sleep 600'
    seen = tmux.folder / "seen"
    seen.unlink(missing_ok=True)
    tmux.start(["/bin/sh", "-c", script, "sh", options.pop("arg", "")], **options)
    until(seen.exists)
    return dict(line.partition("=")[::2] for line in seen.read_text().splitlines())


def test_no_jobs_variables_reach_the_server_that_it_starts(tmux, monkeypatch):
    tmux("kill-server")
    until(
        lambda: subprocess.run(
            ["tmux", "-S", tmux.socket, "ls"], capture_output=True
        ).stderr.startswith(b"no server")
    )
    monkeypatch.setenv("SHELL", "/bin/sh")
    monkeypatch.setenv("MAM_JOB_ID", "a")
    monkeypatch.setenv("MAM_REGISTRY_DIR", "/of/a")
    assert not {"MAM_JOB_ID", "MAM_REGISTRY_DIR"} & environment_of(tmux).keys()
    assert "MAM_JOB_ID" not in tmux("show-environment", "-g")


def test_a_new_pane_drops_the_job_that_someone_else_started_the_server_in(tmux):
    tmux("set-environment", "-g", "MAM_JOB_ID", "a", ";", "set-environment", "-g", "MAM_ROUND", "1")
    seen = environment_of(tmux, env={"MAM_REGISTRY_DIR": "/mine"})
    assert {name for name in seen if name in inside.ALL} == {"MAM_REGISTRY_DIR", "MAM_PROCESS_TAG"}


def test_start_keeps_a_path_a_long_argument_and_its_session_and_can_unset(tmux):
    tmux("set-option", "-g", "destroy-unattached", "on", ";", "set-environment", "-g", "A", "1")
    path = "/it's/mine:/usr/bin:/bin"
    seen = environment_of(tmux, env={"PATH": path, "A": None}, arg="x" * 20_000, name="kept")
    assert (seen["PATH"], seen["ARG"], "A" in seen) == (path, "x" * 20_000, False)
    assert tmux("list-sessions", "-F", "#S") == "kept"
