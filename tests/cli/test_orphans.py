"""A pane that works on after its owner's death is shown, and `cancel` interrupts it."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE, run
from types import SimpleNamespace

import pytest

from mam_fsm import AgentError, Turn, delegate
from tests.agents.panes import SCRIPTED
from tests.cli.shell import reaches, started
from tests.support import until

AT_WORK = ["pane %0 is still at work"]


@pytest.fixture
def agent(tmux):
    return tmux.misbehaving(flags=["--work", 600])


@pytest.fixture
def orphan(tmux, agent, jobs):
    """Give the pane job "j", kill its owner, and wait until that death is on record."""

    def orphan(*options):
        pane = ("--worker", "%0", "--socket", tmux.socket)
        with started("delegate", "Fix it.", "--id", "j", *pane, *options):
            reaches(jobs, "j", "running")
        until(lambda: not jobs.get("j").owned, 60)

    return orphan


def shown(mam):
    return json.loads(mam("show", "j", "--json").out)["panes_at_work"]


def escapes(tmux, agent):
    return tmux.logged(agent, "key").count("\x1b")


def press_escape(tmux, agent):
    tmux("send-keys", "-t", "%0", "Escape")
    until(lambda: tmux.logged(agent, "event"))


def type_a_prompt(tmux):
    tmux("send-keys", "-t", "%0", "mine", "Enter")
    until(lambda: "› mine" in (screen := tmux("capture-pane", "-p")) and "Working" in screen)


@pytest.mark.parametrize(
    ("options", "outcome"), [([], "failure"), (["--spec", "unattended"], None)], ids=str
)
def test_the_pane_is_shown_and_cancel_interrupts_it_once(
    mam, jobs, tmux, agent, orphan, options, outcome
):
    orphan(*options)
    assert jobs.get("j").outcome == outcome
    assert shown(mam) == AT_WORK
    assert "is still at work. To stop it:\n  mam-fsm cancel j" in mam("show", "j").out
    needs_you = mam("report").out.partition("Needs you")[2]
    assert "j has no owner, and pane %0 is still at work\n    mam-fsm cancel j" in needs_you
    [line] = json.loads(mam("report", "--json").out)["jobs"]
    assert (line["panes_at_work"], line["needs_a_person"]) == (AT_WORK, True)

    cancelled = mam("cancel", "j")
    assert (cancelled.status, cancelled.err) == (0, "interrupted pane %0\n")
    assert tmux.logged(agent, "event") == ["interrupted"]
    type_a_prompt(tmux)
    assert shown(mam) == []
    assert mam("cancel", "j").status != 0
    assert escapes(tmux, agent) == 1


def test_only_a_cancel_of_the_tree_reaches_a_childs_pane(mam, jobs, tmux, agent, orphan):
    jobs.create(id="root")
    jobs.create(id="j", parent="root", data={"task": "Fix it."})
    orphan()
    assert (mam("cancel", "root").status, escapes(tmux, agent)) == (0, 0)
    assert (mam("cancel", "root", "--tree").status, escapes(tmux, agent)) == (0, 1)


def test_the_turns_own_profile_says_which_key_interrupts(mam, here, tmux, agent, orphan):
    (here / "mine.toml").write_text('extends = "codex"\ninterrupt = ["x"]\n')
    orphan("--profile", "./mine.toml")
    cancelled = mam("cancel", "j")
    assert (cancelled.status, escapes(tmux, agent)) == (1, 0)
    assert "could not be interrupted" in cancelled.err
    assert "x" in tmux.logged(agent, "key")


def test_a_prompt_that_follows_the_report_is_left_alone(mam, jobs, tmux, agent, orphan):
    orphan()
    press_escape(tmux, agent)
    [report] = {entry.facts["report"] for entry in jobs.log("j") if entry.kind == "delivery"}
    Path(report).write_text("done")
    type_a_prompt(tmux)
    mam("cancel", "j", "--tree")
    assert (shown(mam), escapes(tmux, agent)) == ([], 1)


def test_another_jobs_turn_is_left_alone(mam, tmux, agent, orphan):
    orphan()
    press_escape(tmux, agent)
    agent.deliver(turn := Turn("Other work.", job_id="other"))
    mam("cancel", "j", "--tree")
    assert (shown(mam), escapes(tmux, agent)) == ([], 1)
    turn.stop.set()
    with pytest.raises(AgentError):
        agent.collect(turn)


def test_a_new_agent_in_the_pane_is_left_alone(mam, tmux, agent, orphan):
    orphan()
    tmux("respawn-pane", "-k", "-t", "%0", sys.executable, SCRIPTED, "--never-stop")
    until(lambda: "Task:" not in (screen := tmux.screen(agent)) and "Working" in screen)
    assert shown(mam) == []
    assert "interrupted" not in mam("cancel", "j", "--tree").err


def test_another_servers_pane_with_the_same_id_is_left_alone(mam, tmux, orphan):
    orphan()
    tmux("kill-server")
    until(lambda: b"no server" in run(["tmux", "-S", tmux.socket, "ls"], stderr=PIPE).stderr)
    tmux.boot()
    stranger = tmux.misbehaving(flags=["--work", 600])
    type_a_prompt(tmux)
    mam("cancel", "j", "--tree")
    assert (shown(mam), escapes(tmux, stranger)) == ([], 0)


def test_a_job_that_waits_for_the_pane_gets_it_after_the_cancel(mam, jobs, tmux, agent, orphan):
    orphan()
    with started("delegate", "Next.", "--id", "next", "--worker", "%0", "--socket", tmux.socket):
        reaches(jobs, "next", "injecting")
        assert mam("cancel", "j").status == 0
        reaches(jobs, "next", "running")
        assert escapes(tmux, agent) == 1


def test_a_living_owner_is_left_to_interrupt_its_own_turn(mam, jobs, tmux, agent):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(delegate, jobs, "Fix it.", worker=agent, id="j")
        reaches(jobs, "j", "running")
        assert mam("cancel", "j") == (0, "cancelled\n", "")
        running.result(60)
    assert escapes(tmux, agent) == 1


def test_with_no_tmux_only_a_pane_on_another_host_is_in_doubt(mam, here, orphan, monkeypatch):
    orphan()
    host = os.uname().nodename
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(here))
        assert (shown(mam), mam("report").status) == ([], 0)
        patch.setattr(os, "uname", lambda: SimpleNamespace(nodename="elsewhere"))
        assert shown(mam) == [f"pane %0 on host {host} may still be at work"]
        assert mam("cancel", "j").status == 1
