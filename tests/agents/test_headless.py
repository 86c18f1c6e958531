"""Reading headless CLIs: captures of the real ones, bad output, and a fifth CLI as data."""

import json
import sys
import tracemalloc
from pathlib import Path

import pytest

from mam_fsm import (
    AgentError,
    BadInput,
    BaseAgent,
    CommandAgent,
    HeadlessAgent,
    Profile,
    Report,
    Usage,
    delegate,
)
from mam_fsm.agents.turn import JobLink
from tests.agents.panes import take_turn

CAPTURES = Path(__file__).with_name("outputs")


def printing(name, tmp_path, text, status=0):
    (tmp_path / "out").write_text(text, "utf-8")
    program = ["sh", "-c", f"cat >>prompts; cat out; exit {status}"]
    return HeadlessAgent(name, program=program, cwd=tmp_path)


def capture(name, case):
    return (
        (CAPTURES / f"{name}-{case}.jsonl")
        .read_text("utf-8")
        .replace("Mock reply finished.", "done")
    )


def fault_of(agent):
    with pytest.raises(AgentError) as raised:
        take_turn(agent)
    return raised.value


@pytest.mark.parametrize(
    ("name", "cached", "usd"),
    [
        ("codex", 400, None),
        ("claude", 460, 0.01038),
        ("opencode", 400, None),
        ("gemini", 400, None),
    ],
)
def test_a_turn_gives_its_verdict_and_its_usage_through_banners_and_unknown_events(
    tmp_path, name, cached, usd
):
    lines = capture(name, "tool").splitlines()
    noise = [
        "A new version is out!",
        '{"type": "from.the.future", "usage": 3}',
        "[1]",
        '{"type": "res',
    ]
    text = "\ufeff" + "\r\n".join([lines[0], *noise, "", *lines[1:]])
    assert take_turn(printing(name, tmp_path, text)) == Report(
        "done", "", Usage(2000, cached, 100, usd)
    )


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("name", ["codex", "claude", "opencode", "gemini"])
def test_an_error_is_a_fault_whatever_the_exit_status(tmp_path, name, status):
    error = fault_of(printing(name, tmp_path, capture(name, "error"), status))
    assert (error.reason, "mock failure" in error.detail) == ("agent_failed", True)


@pytest.mark.parametrize(
    "path", sorted([*CAPTURES.glob("*limit*"), *CAPTURES.glob("*quota*")]), ids=lambda p: p.stem
)
def test_a_limit_is_told_from_other_errors(tmp_path, path):
    agent = printing(path.name.partition("-")[0], tmp_path, path.read_text("utf-8"), 1)
    assert fault_of(agent).reason == "usage_limit"


@pytest.mark.parametrize("name", ["codex", "claude", "opencode", "gemini"])
def test_a_retry_is_no_fault_and_output_that_stops_short_is(tmp_path, name):
    assert take_turn(printing(name, tmp_path, capture(name, "throttle"))).verdict == "done"
    torn = capture(name, "tool").rstrip()[:-20]
    assert "before the end of its turn" in fault_of(printing(name, tmp_path, torn)).detail


def test_no_final_message_earns_one_more_question(tmp_path):
    assert (
        fault_of(printing("codex", tmp_path, '{"type": "turn.completed"}')).reason == "bad_report"
    )
    assert (tmp_path / "prompts").read_text().count("I could not tell your verdict") == 1


@pytest.mark.parametrize("is_command", [False, True])
def test_a_denied_edit_is_a_note_and_the_checks_judge_the_work(reg, tmp_path, is_command):
    denials = [{"tool_name": name} for name in ("Write", "Read", "Write")]
    result = {"type": "result", "result": "done", "permission_denials": denials}
    worker = printing("claude", tmp_path, json.dumps(result))
    worker = CommandAgent(worker.argv, tmp_path) if is_command else worker
    job = delegate(reg, "Go", worker=worker, validate=["true"]).check()
    assert reg.notes(job.id)[-1].text == "The worker was denied: Write, Read"
    assert delegate(reg, "Go", worker=worker, validate=["false"], max_rounds=1).reason == "limit"


@pytest.mark.parametrize("line_size", [10**4, 10**8])
@pytest.mark.slow
def test_200_mb_of_events_take_little_memory(tmp_path, line_size):
    code = f"""if True:
        line = '{{"type": "message", "role": "user", "content": "' + 'x' * {line_size} + '"}}'
        for _ in range({2 * 10**8 // line_size}):
            print(line)
        print({capture("gemini", "tool")!r})"""
    agent = HeadlessAgent("gemini", program=[sys.executable, "-c", code], cwd=tmp_path)
    tracemalloc.start()
    try:
        assert take_turn(agent).verdict == "done"
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


FIFTH = """
[headless]
args = ["--json", "{role}", "{args}", "{resume}"]
worker = ["--write"]
resume = ["--chat", "{session}"]
lost_session = "no such chat"
running_totals = ["usd"]
events = [
    { when = { kind = "start" }, session = "chat" },
    { when = { kind = "end" }, ends = true, text = "answer", usd = "bill" },
]
"""
FIFTH_CLI = """
echo "$@" >>calls
[ "$(wc -l <calls)" != 3 ] || { echo "no such chat" >&2; exit 1; }
echo '{"kind": "start", "chat": "c1"}'
echo '{"kind": "end", "answer": "done", "bill": '"$(wc -l <calls)"'}'
"""


def test_a_fifth_cli_is_data_and_starts_afresh_if_its_conversation_is_lost(reg, tmp_path):
    (tmp_path / "fifth.toml").write_text(FIFTH)
    program = ["sh", "-c", FIFTH_CLI, "fifth"]
    worker = HeadlessAgent(tmp_path / "fifth.toml", ["-v"], program=program, cwd=tmp_path)
    job = delegate(
        reg,
        "Go",
        worker=worker,
        reviewers=[lambda t: Report("revise" if t.round < 3 else "approve")],
    )
    fresh = "--json --write -v"
    assert (tmp_path / "calls").read_text().splitlines() == [
        fresh,
        *[f"{fresh} --chat c1"] * 2,
        fresh,
    ]
    assert [e.facts["usd"] for e in reg.log(job.id) if e.kind == "usage"] == [1, 1, 4]
    assert "could not be resumed" in reg.notes(job.check().id)[0].text


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("ends = true, ", "", "ends = true"),
        ("session =", "sesion =", "sesion"),
        ('"bill"', '"a b"', "usd"),
        ('"start"', '"("', "regex"),
    ],
)
def test_a_bad_headless_profile_is_refused_by_name(tmp_path, old, new, says):
    (tmp_path / "fifth.toml").write_text(FIFTH.replace(old, new))
    with pytest.raises(BadInput, match=says):
        Profile.load(tmp_path / "fifth.toml")


def test_a_missing_program_is_named_before_there_is_a_job(reg):
    with pytest.raises(BadInput, match='cannot run "no-such-codex"'):
        delegate(reg, "Go", worker=HeadlessAgent("codex", program=["no-such-codex"]))
    assert reg.jobs() == []


def test_each_event_is_a_beat(tmp_path):
    class Counting(JobLink):
        beats = 0

        def beat(self):
            self.beats += 1

    take_turn(
        printing("codex", tmp_path, text := capture("codex", "tool")), job=(link := Counting())
    )
    assert link.beats == len(text.splitlines())


def test_each_agent_says_which_figures_it_can_report():
    for name in ("codex", "gemini"):
        assert set(HeadlessAgent(name).reported_usage()) == {"tokens"}
    for agent in (HeadlessAgent("claude"), HeadlessAgent("opencode"), BaseAgent()):
        assert set(agent.reported_usage()) == {"tokens", "usd"}
    assert not CommandAgent(["codex", "exec"]).reported_usage()
