"""A prompt arrives once, or the job says why it did not."""

import os
import re
import shlex
import signal
import sys
import time

import attrs
import pytest

from mam_fsm import AgentError, Profile, Report, TmuxAgent, Turn, ask, delegate, verify
from mam_fsm.specs import INJECTION
from tests.agents.panes import SCRIPTED, failure_of, take_turn, turn_in_background
from tests.support import until

PLAIN = Profile("^> ")
PIECEWISE = attrs.evolve(Profile.named("codex"), inline_chars=100, inline_lines=3)


def retries(caplog):
    return sum("retrying once" in message for message in caplog.messages)


@pytest.fixture(autouse=True)
def progress(caplog):
    caplog.set_level("INFO", "mam_fsm")


def test_the_injection_machine_is_safe():
    assert verify(INJECTION).ok


def test_awkward_prompts_arrive_once_and_as_text(tmux):
    agent = tmux.misbehaving()
    small = "/status\n!ls\n-n #{pane_id} $HOME;\n작업 🚀\tsee @README.md C:\\dir\\"
    for prompt in (small, "lorem ipsum\n" * 2000, "a\x1b[201~\r/quit\x03\0\udc80"):
        assert take_turn(agent, prompt).verdict == "done"
    first, large, escaped = tmux.logged(agent, "typed")
    assert first.startswith(f"Task:\n{small}\n")
    assert large.count("lorem ipsum\n") == 2000
    assert "a\\x1b[201~\n/quit\\x03\\x00\\udc80" in escaped
    assert tmux.logged(agent, "key")[1::2] == ["\r"] * 3
    assert tmux("list-buffers") == ""


@pytest.mark.parametrize("prompt", ["x" * 500_000, "a\n" * 7], ids=["long", "tall"])
def test_a_prompt_too_large_to_paste_goes_in_a_file(tmux, prompt):
    agent = tmux.scripted(size=(80, 24))
    take_turn(agent, prompt)
    assert re.fullmatch(r".* Prompt file: /\S+", *tmux.logged(agent, "typed"))
    assert prompt in tmux.prompts(agent)[0]
    assert [path.name for path in (tmux.folder / ".mam-fsm-reports").iterdir()] == [".gitignore"]


def test_a_program_that_quotes_large_pastes_gets_small_ones_one_by_one(tmux):
    agent = tmux.misbehaving("keeps-last-paste", profile=PIECEWISE)
    prompt = "one\ntwo\nthree\nfour " + "word " * 40
    take_turn(agent, prompt)
    pastes = [key[6:-6] for key in tmux.logged(agent, "key")[:-1]]
    assert all(len(paste) <= 100 and paste.count("\n") < 3 for paste in pastes)
    assert prompt in tmux.prompts(agent)[0]


def test_a_prompt_that_has_lost_a_piece_is_not_submitted(tmux):
    agent = tmux.misbehaving("paste-replaces", profile=PIECEWISE, settle=2)
    assert "No Enter was sent" in failure_of(agent).detail
    assert tmux.prompts(agent) == []


def test_a_plain_input_loop_gets_one_line(tmux):
    agent = tmux.scripted("--style", "simple", profile=PLAIN)
    take_turn(agent, "one\ntwo")
    take_turn(agent, "three")
    assert [prompt.split("\n\n")[0] for prompt in tmux.prompts(agent)] == [
        "Task:\none\ntwo",
        "Task:\nthree",
    ]


def test_the_variables_of_shell_loops_describe_a_program(tmux, monkeypatch):
    monkeypatch.setenv("MAM_INPUT_PROMPT", ">")
    assert take_turn(tmux.scripted("--style", "simple", size=(50, 20))).verdict == "done"


def test_a_script_in_a_shell_is_not_a_shell(tmux):
    script = tmux.folder / "agent.sh"
    script.write_text(
        'while read -r -p "> " line; do\n'
        '  echo done > "$(sed -n "s/^Report file: //p" "${line##*Prompt file: }")"\n'
        "done\n"
    )
    assert take_turn(tmux.start(["bash", script], profile=PLAIN)) == Report("done")


@pytest.mark.parametrize("style", ["codex", "simple"])
@pytest.mark.slow
def test_an_agent_that_draws_for_12_seconds_gets_each_prompt_once_it_is_ready(tmux, reg, style):
    profile = PLAIN if style == "simple" else None
    flags = ("--style", style, "--draw", 12, "--draw-after", 12, "--work", 0)
    agent = tmux.scripted(*flags, profile=profile)
    with reg.job() as job:
        ask(job, agent, "first")
        turn = Turn("second")
        agent.deliver(turn)
        turn.stop.set()
        with pytest.raises(AgentError):
            agent.collect(turn)
        job.send("complete")
    assert [prompt.split("\n")[1] for prompt in tmux.prompts(agent)] == ["first", "second"]
    first, second = tmux.logged(agent, "time")
    assert 12 <= second - first < 20


@pytest.mark.parametrize("style", ["codex", "simple"])
@pytest.mark.parametrize("fault", ["--freeze", "--never-stop"])
def test_an_agent_that_never_takes_a_prompt_fails_after_one_retry(tmux, reg, caplog, style, fault):
    profile = PLAIN if style == "simple" else None
    agent = tmux.scripted("--style", style, fault, profile=profile, settle=2)
    until(lambda: tmux.screen(agent))
    job = delegate(reg, "Fix the test.", worker=agent)
    assert (job.state, job.reason, retries(caplog)) == ("error", "injection_failed", 1)
    line, screen = job.detail.split("\n", 1)
    assert "after 2 attempts of up to 2s waiting for" in line
    assert re.search("Ask Codex|^working|^>", screen, re.MULTILINE)


@pytest.mark.slow
def test_with_default_settings_a_frozen_agent_fails_within_a_minute(tmux, reg):
    job = delegate(reg, "Fix the test.", worker=tmux.scripted("--freeze"))
    assert job.reason == "injection_failed"
    assert 40 <= (job.entered_at - job.created_at).total_seconds() < 60


def test_a_frozen_agent_gets_one_paste_and_no_enter_and_its_leftover_is_cleared(tmux):
    agent = tmux.misbehaving("frozen-at-start", settle=2)
    detail = failure_of(agent, "first").detail
    assert "waiting for the paste to be echoed" in detail
    assert "No Enter was sent" in detail
    assert "not reading its input" in failure_of(agent, "second").detail

    tmux.go()
    take_turn(TmuxAgent(agent.target, socket=tmux.socket), "third")
    assert [key[:17] for key in tmux.logged(agent, "key")] == [
        "\x1b[200~Task:\nfirst",
        "\x03",
        "\x1b[200~Task:\nthird",
        "\r",
    ]


def test_a_leftover_that_someone_has_added_to_is_not_cleared(tmux):
    agent = tmux.misbehaving("frozen-at-start", settle=2)
    failure_of(agent)
    tmux("send-keys", "-t", agent.target, "-l", "é")
    tmux.go()
    tmux.wait_for(agent, "é")
    assert "the input box holds text" in failure_of(agent).detail
    assert tmux.logged(agent, "key")[1:] == ["é"]


def test_the_echo_of_the_terminal_itself_is_not_acceptance(tmux):
    agent = tmux.scripted("--style", "simple", "--freeze", profile=PLAIN, settle=4)
    tmux.wait_for(agent, ">")
    assert "An Enter was sent and may still land" in failure_of(agent).detail
    assert tmux.screen(agent).count("Prompt file") == 1


def test_an_echo_that_comes_in_the_second_attempt_is_not_pasted_again(tmux, caplog):
    agent = tmux.misbehaving("slow-echo", settle=4)
    with turn_in_background(agent) as (future, _):
        until(lambda: retries(caplog))
        tmux.go()
        assert future.result(60).verdict == "done"
    assert len(tmux.logged(agent, "key")) == 2


def test_a_dropped_paste_is_not_repeated(tmux):
    agent = tmux.misbehaving("drop-paste", settle=2)
    assert failure_of(agent).reason == "injection_failed"
    assert len(tmux.logged(agent, "key")) == 1


@pytest.mark.parametrize("fault", ["drop-enter", "slow-paste-guard"])
@pytest.mark.parametrize(
    "profile", [None, Profile("^› ", placeholder="Ask Codex", busy="esc to interrupt", paste=True)]
)
def test_an_enter_that_does_not_submit_is_pressed_again(tmux, fault, profile):
    agent = tmux.misbehaving(fault, profile=profile)
    assert take_turn(agent).verdict == "done"
    assert len(tmux.prompts(agent)) == 1


def test_a_visible_draft_never_counts_as_delivered(tmux):
    agent = tmux.misbehaving(*["drop-enter"] * 9, settle=6)
    assert "An Enter was sent" in failure_of(agent).detail
    assert tmux.logged(agent, "key").count("\r") <= 3


def test_an_agent_that_hangs_on_enter_gets_no_second_one(tmux, caplog):
    agent = tmux.misbehaving("hang-on-enter", "dialog-in-turn", settle=6)
    with turn_in_background(agent) as (future, _):
        until(lambda: retries(caplog))
        tmux.go()
        assert future.result(60).verdict == "done"
    assert tmux.logged(agent, "key").count("\r") == 1


@pytest.mark.parametrize("fault", ["dialog-at-start", "dialog-after-paste"])
def test_no_key_is_sent_to_a_dialog(tmux, fault):
    agent = tmux.misbehaving(fault, settle=2)
    error = failure_of(agent)
    assert "a dialog is open" in error.detail
    assert "Yes, proceed" in error.detail
    assert tmux.logged(agent, "dialog_key") == []


def test_delivery_goes_on_once_someone_has_answered_the_dialog(tmux):
    agent = tmux.misbehaving("dialog-after-paste")
    with turn_in_background(agent) as (future, _):
        tmux.wait_for(agent, "Yes, proceed")
        tmux.go()
        assert future.result(60).verdict == "done"
    assert len(tmux.prompts(agent)) == 1


def test_someones_draft_is_left_alone(tmux):
    agent = tmux.misbehaving(settle=1)
    tmux("send-keys", "-t", agent.target, "-l", "mine")
    tmux.wait_for(agent, "mine")
    assert "The prompt was not sent" in failure_of(agent).detail
    assert tmux.logged(agent, "key") == list("mine")


def test_a_paste_that_mixes_with_someones_typing_is_not_submitted(tmux):
    agent = tmux.misbehaving("someone-types-too", settle=2)
    assert "the input box holds other text" in failure_of(agent).detail
    assert len(tmux.logged(agent, "key")) == 1


def test_a_pane_in_copy_mode_gets_the_prompt_in_one_piece(tmux):
    agent = tmux.misbehaving()
    tmux("copy-mode", "-t", agent.target)
    take_turn(agent, "one\ntwo")
    assert len(tmux.logged(agent, "key")) == 2


@pytest.mark.parametrize("scope", ["-w", "-p"])
def test_synchronized_panes_get_none_of_our_keys(tmux, scope):
    agent = tmux.scripted()
    other = tmux("split-window", "-d", "-l", 5, "-P", "-t", agent.target, "sleep 600")
    for pane in (agent.target, other):
        tmux("set-option", scope, "-t", pane, "synchronize-panes", "on")
    take_turn(agent)
    assert tmux("display", "-p", "-t", other, "#{cursor_x},#{cursor_y}") == "0,0"
    assert tmux("list-panes", "-t", agent.target, "-F", "#{pane_synchronized}") == "1\n1"


def test_a_shell_left_by_a_dead_agent_gets_nothing_even_if_it_looks_the_same(tmux):
    shell = tmux.start(["bash", "--norc"], env={"PS1": "> "}, profile=PLAIN, settle=1)
    tmux.wait_for(shell, ">")
    assert "a shell (bash) has the keyboard" in failure_of(shell).detail
    assert tmux.screen(shell) == ">"


def test_an_agent_that_is_started_from_a_shell_is_waited_for_and_missed(tmux):
    shell = tmux.start(["bash", "--norc"])
    with turn_in_background(shell) as (future, _):
        command = shlex.join([sys.executable, str(SCRIPTED), "--verdicts", "none", "--work", "1"])
        tmux("send-keys", "-t", shell.target, command, "Enter")
        tmux.wait_for(shell, "Working")
        tmux("send-keys", "-t", shell.target, "C-c")
        assert future.exception(60).reason == "agent_exited"


def test_a_program_that_no_profile_fits_gets_nothing(tmux):
    agent = tmux.start(["cat"], settle=0.5)
    assert "no built-in profile fits" in failure_of(agent).detail
    assert tmux.screen(agent) == ""


def test_a_stopped_server_cannot_hold_a_delivery(tmux, monkeypatch):
    agent = tmux.misbehaving(settle=1)
    pid = int(tmux("display", "-p", "#{pid}"))
    os.kill(pid, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr("mam_fsm.agents.tmux.pane.CALL_LIMIT", 0.5)
            start = time.monotonic()
            assert "tmux did not answer" in failure_of(agent).detail
            assert time.monotonic() - start < 30
    finally:
        os.kill(pid, signal.SIGCONT)
    agent.settle = 20
    take_turn(agent)
    assert len(tmux.prompts(agent)) == 1
