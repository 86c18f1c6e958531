"""Telling a provider's faults apart, on what the real CLIs printed when a mock model refused."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from mam_fsm import (
    BadInput,
    CommandAgent,
    HeadlessAgent,
    Profile,
    delegate,
    unattended_lifecycle,
)
from mam_fsm.agents.profile_fields import HeadlessProfile
from mam_fsm.agents.tmux.collecting import _provider_fault
from mam_fsm.agents.tmux.watching import Watch
from tests.agents import captures
from tests.agents.panes import failure_of, take_turn
from tests.agents.test_headless import capture
from tests.running.test_run import reaches

FOLDER = Path(__file__).with_name("provider_faults")
REASONS = {
    "429": "usage_limit",
    **dict.fromkeys(["500", "overload", "lost-stream"], "provider_error"),
    **dict.fromkeys(["401", "no-key", "bad-key", "no-credit"], "needs_login"),
}
RUNS = {
    f"{path.stem}-{run['case']}": run
    for path in sorted(FOLDER.glob("*.jsonl"))
    for run in map(json.loads, path.read_text("utf-8").splitlines())
}
QUOTED = "It says API Error: 529 Overloaded, and You've hit your usage limit (429)."


@pytest.fixture
def program(tmp_path):
    """A program that prints the same at each run, and logs its arguments in `calls`."""

    def make(stdout="", stderr="", status=1, **_):
        (tmp_path / "out").write_text(stdout, "utf-8")
        (tmp_path / "err").write_text(stderr, "utf-8")
        script = f'cd "{tmp_path}"; echo "$@" >>calls; cat >in; cat out; cat err >&2; exit {status}'
        return ["sh", "-c", script, "cli"]

    return make


def lines(*events):
    return "".join(f"{json.dumps(event)}\n" for event in events)


def claude_error(words, status=None):
    return {"type": "result", "is_error": True, "result": words, "api_error_status": status}


@pytest.mark.parametrize("name", RUNS)
def test_a_real_refusal_is_read_headless_and_behind_a_command(program, tmp_path, name):
    run = RUNS[name]
    agents = [CommandAgent(program(**run), tmp_path)]
    if not name.endswith("-plain"):
        agents.append(HeadlessAgent(name.partition("-")[0], program=program(**run)))
    for agent in agents:
        assert failure_of(agent).reason == REASONS[run["case"].removesuffix("-plain")]


def test_a_command_that_hides_its_exit_status_still_has_the_fault(program, tmp_path):
    agent = CommandAgent(program(RUNS["claude-401"]["stdout"], status=0), tmp_path)
    assert failure_of(agent).reason == "needs_login"


@pytest.mark.parametrize(
    ("name", "words", "status", "reason"),
    [
        ("claude", "Words that no release has used", 429, "usage_limit"),
        ("claude", "Credit balance is too low", 503, "provider_error"),
        (
            "claude",
            "You have reached your specified workspace API usage limits.",
            400,
            "usage_limit",
        ),
        ("claude", "You're out of extra usage", None, "usage_limit"),
        ("claude", "API Error: 404 no such model", 404, "agent_failed"),
        ("codex", "You hit your spend cap set in your workspace.", None, "usage_limit"),
        ("codex", "Your workspace is out of credits.", None, "needs_login"),
        ("codex", "Your access token could not be refreshed.", None, "needs_login"),
        ("codex", "Invalid prompt: it holds unexpected status 503 Busy", None, "agent_failed"),
    ],
)
def test_a_status_comes_before_words_and_the_words_are_kept(program, name, words, status, reason):
    failed = {"type": "turn.failed", "error": {"message": words}}
    event = claude_error(words, status) if name == "claude" else failed
    error = failure_of(HeadlessAgent(name, program=program(lines(event))))
    assert (error.reason, words in error.detail) == (reason, True)


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode"])
def test_an_answer_that_quotes_errors_is_no_providers_fault(program, tmp_path, name):
    output = capture(name, "tool").replace("done", QUOTED)
    assert QUOTED in output
    for agent in (
        HeadlessAgent(name, program=program(output)),
        CommandAgent(program(output), tmp_path),
    ):
        assert failure_of(agent, QUOTED).reason == "agent_failed"


@pytest.mark.parametrize(
    "output",
    [QUOTED, "E   API Error: 529", "ERROR: HTTP 503 Service Unavailable", "Error: invalid API key"],
)
def test_an_ordinary_programs_error_is_no_providers_fault(program, tmp_path, output):
    assert failure_of(CommandAgent(program(output), tmp_path)).reason == "agent_failed"


def on_screen(name, text):
    watch = Watch(None, Profile.named(name), None)
    watch.sight = SimpleNamespace(text=text.rstrip())
    return (_provider_fault(watch) or [None])[0]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.screen")), ids=lambda path: path.stem)
def test_a_pane_shows_its_last_error(path):
    name, _, case = path.stem.partition("-")
    # opencode shows the provider's words alone.
    words = "Incorrect API key provided" if name == "opencode" else "mock refusal"
    assert on_screen(name, path.read_text("utf-8").replace("mock refusal", words)) == REASONS[case]


@pytest.mark.parametrize(
    ("name", "box", "later"),
    [("claude", "──", "❯ Go on\n\n● Fixed.\n"), ("codex", "› Ask", "› Go on\n\n• Fixed.\n")],
)
def test_an_error_that_a_reply_has_followed_is_over(name, box, later):
    before, mark, after = (FOLDER / f"{name}-401.screen").read_text("utf-8").partition(f"\n{box}")
    assert on_screen(name, f"{before}\n{later}{mark}{after}") is None


def test_no_other_real_screen_shows_a_providers_fault():
    for path in captures.FOLDER.glob("*.txt"):
        for shown in captures.read(path):
            if "limit" not in shown.label:
                assert on_screen(path.name.partition("-")[0], shown.screen) is None, shown.label


def test_a_reset_that_has_just_passed_means_soon(program):
    info = {"status": "rejected", "resetsAt": int(time.time()) - 150}
    events = {"type": "rate_limit_event", "rate_limit_info": info}, claude_error("Limit", 429)
    assert failure_of(HeadlessAgent("claude", program=program(lines(*events)))).retry_in == 60


@pytest.mark.parametrize(("wait", "told", "pause"), [("0.05s", 0.05, 5), ("3 days", 259200, 43200)])
def test_a_pause_is_within_backoff_and_deadline_and_the_true_reset_is_kept(
    timed, clock, pool, program, wait, told, pause
):
    worker = HeadlessAgent(
        "claude", program=program(lines(claude_error(f"Try again in {wait}", 429)))
    )
    running = pool.submit(delegate, timed, "Go", worker=worker, spec=unattended_lifecycle(), id="j")
    assert reaches(timed, "paused").deadline_at.timestamp() - clock.now == pause
    assert [e.facts["retry_in"] for e in timed.log("j") if e.kind == "fault"] == [told]
    timed.cancel("j")
    assert running.result(30).state == "cancelled"


TOOL_CALL = {"type": "assistant", "message": {"content": [{"type": "tool_use", "name": "Bash"}]}}


@pytest.mark.parametrize(
    ("events", "reason", "resumed"),
    [
        ([claude_error("Prompt is too long")], "agent_failed", [True, False]),
        (
            [claude_error("API Error: 400 a tool call has no result", 400)],
            "agent_failed",
            [True, False],
        ),
        ([], "agent_failed", [True, False]),
        ([TOOL_CALL, claude_error("Prompt is too long")], "agent_failed", [True, False]),
        ([TOOL_CALL, claude_error("Reached its most turns")], "agent_failed", [True]),
        ([claude_error("Overloaded", 529)], "provider_error", [True]),
    ],
)
def test_a_refused_resume_starts_afresh_once(program, tmp_path, events, reason, resumed):
    agent = HeadlessAgent("claude", program=program(lines(*events)))
    assert failure_of(agent, saved={"agent": "claude", "session": "s1"}).reason == reason
    assert ["--resume" in call for call in (tmp_path / "calls").read_text().splitlines()] == resumed


def test_opencode_completes_after_an_overflow_only_if_it_recovers(program):
    whole = capture("opencode", "overflow")
    assert take_turn(HeadlessAgent("opencode", program=program(whole))).verdict == "done"
    for output, status in (
        (whole[: whole.index("\n", whole.index("ContextOverflowError"))], 1),
        (whole.replace("ContextOverflowError", "UnknownError"), 1),
        (whole, 2),
    ):
        agent = HeadlessAgent("opencode", program=program(output, status=status))
        assert failure_of(agent).reason == "agent_failed"


def test_a_profile_names_only_a_providers_faults():
    with pytest.raises(BadInput, match=r"error_kinds.*usage_limit, provider_error, needs_login"):
        HeadlessProfile(error_kinds={"busy": "complete"}, events=[{"ends": True}])
