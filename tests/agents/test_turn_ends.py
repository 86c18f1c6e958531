"""When a headless turn ends, and what it used, on what the real CLIs printed and recorded.

`runs/` holds their events and session files, with long fields left out. Each request to the mock
model had 1,000 fresh input tokens and 50 of output.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from mam_fsm import BadInput, HeadlessAgent, Profile, Report, Usage, delegate, work
from mam_fsm.agents import subprocess_agents
from mam_fsm.agents.cli_events import RunSummary, events_in
from mam_fsm.agents.turn import JobLink
from tests.agents.panes import failure_of, take_turn

RUNS = Path(__file__).with_name("runs")
HOMES = {"claude": "CLAUDE_CONFIG_DIR", "codex": "CODEX_HOME", "gemini": "GEMINI_CLI_HOME"}


def recorded(run):
    return (RUNS / f"{run}.jsonl").read_text("utf-8")


def replaying(tmp_path, name, *outputs, script="cat out$n", has_records=True):
    """An agent whose nth run prints the nth output. It logs its arguments in `calls`."""
    for n, output in enumerate(outputs, 1):
        (tmp_path / f"out{n}").write_text(output, "utf-8")
    home = tmp_path / "a [home]"
    if has_records and name in HOMES:
        shutil.copytree(RUNS / name, home, copy_function=shutil.copy)
    query = f'cat "{RUNS}/opencode-records.json"; exit {int(not has_records)}'
    start = f'[ "$1" != db ] || {{ {query}; }}; echo "$@" >>calls; n=$(($(wc -l <calls)))'
    env = {HOMES[name]: str(home)} if name in HOMES else {}
    program = ["sh", "-c", f"{start}; {script}", name]
    return HeadlessAgent(name, program=program, cwd=tmp_path, env=env)


def requests(name, count, usd=None):
    return Usage(1000 * count, (230 if name == "claude" else 200) * count, 50 * count, usd)


def turns_of(reg, job):
    return [Usage(**entry.facts) for entry in reg.log(job.id) if entry.kind == "usage"]


def two_rounds(turn):
    return Report("approve" if turn.round == 2 else "revise", usage=Usage())


@pytest.mark.parametrize(
    ("run", "pause_after"),
    [
        ("claude-background", '"type":"result"'),
        ("claude-resumed", '"num_turns":0'),
        ("opencode-compaction", "compaction_continue"),
    ],
)
def test_a_silence_after_an_early_end_is_waited_out(tmp_path, monkeypatch, run, pause_after):
    monkeypatch.setattr(subprocess_agents, "LINGER_LIMIT", 0)
    output = recorded(run)
    cut = output.index("\n", output.index(pause_after)) + 1
    script = "cat out1; sleep 1; touch finished; cat out2"
    agent = replaying(tmp_path, run.partition("-")[0], output[:cut], output[cut:], script=script)
    assert take_turn(agent).verdict == "done"
    assert (tmp_path / "finished").exists()
    assert len((tmp_path / "calls").read_text().splitlines()) == 1


def test_a_cli_that_hangs_after_its_last_background_task_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess_agents, "LINGER_LIMIT", 0)
    agent = replaying(
        tmp_path, "claude", recorded("claude-background"), script="cat out1; sleep 99"
    )
    assert take_turn(agent).verdict == "done"


@pytest.mark.parametrize("run", ["claude-background", "claude-resumed", "opencode-compaction"])
def test_a_run_that_breaks_off_after_it_was_reopened_has_not_ended(run):
    profile = Profile.named(run.partition("-")[0]).headless
    events = events_in(recorded(run))
    assert not RunSummary(profile, events[:-1]).has_ended
    assert RunSummary(profile, events).is_over


def test_claude_codes_sub_agents_are_counted_once_over_resumed_rounds(reg, tmp_path):
    outputs = recorded("claude-sub-agents-1"), recorded("claude-sub-agents-2")
    job = delegate(
        reg, "Go", worker=replaying(tmp_path, "claude", *outputs), reviewers=[two_rounds]
    )
    first, _, second, _ = turns_of(reg, job.check())
    assert (first, second) == (requests("claude", 7, 0.03633), requests("claude", 1, 0.00519))
    assert not job.usage.is_lower_bound


@pytest.mark.parametrize(
    ("name", "has_records", "count", "usd"),
    [
        ("codex", True, 9, None),
        ("codex", False, 4, None),
        ("opencode", True, 6, 6),
        ("opencode", False, 2, 2),
    ],
)
def test_sub_agents_are_counted_from_the_records_or_else_the_usage_is_a_lower_bound(
    tmp_path, name, has_records, count, usd
):
    agent = replaying(tmp_path, name, recorded(f"{name}-sub-agents-1"), has_records=has_records)
    usage = take_turn(agent).usage
    assert (usage, usage.is_lower_bound) == (requests(name, count, usd), not has_records)


def test_what_the_records_gave_is_not_counted_again_in_the_next_round(reg, tmp_path):
    outputs = recorded("codex-sub-agents-1"), recorded("codex-sub-agents-2")
    job = delegate(reg, "Go", worker=replaying(tmp_path, "codex", *outputs), reviewers=[two_rounds])
    assert (job.check().usage, job.usage.is_lower_bound) == (requests("codex", 9), False)


@pytest.mark.parametrize(("has_records", "count"), [(True, 2), (False, 0)])
def test_a_failed_codex_turn_is_counted_from_its_own_file(reg, tmp_path, has_records, count):
    agent = replaying(tmp_path, "codex", recorded("codex-failed"), has_records=has_records)
    job = delegate(reg, "Go", worker=agent)
    assert (job.reason, job.usage) == ("agent_failed", requests("codex", count))
    assert job.usage.is_lower_bound != has_records


@pytest.mark.parametrize(("name", "usd"), [("claude", 0.01557), ("gemini", None)])
def test_a_stopped_turn_counts_what_was_recorded_as_a_lower_bound(tmp_path, name, usd):
    spent = []
    link = JobLink()
    link.spend = spent.append
    failure_of(replaying(tmp_path, name, recorded(f"{name}-stopped")), job=link)
    assert [(usage, usage.is_lower_bound) for usage in spent] == [(requests(name, 3, usd), True)]


def test_damaged_records_cost_no_turn(tmp_path):
    agent = replaying(tmp_path, "codex", recorded("codex-sub-agents-1"))
    files = sorted(tmp_path.glob("*/sessions/*/*/*/*"))
    for file in files:
        torn = b'\n\xff{"pay\n[1]\n{"payload": {"usage": {"output_tokens": "x"}}}'
        file.write_bytes(file.read_bytes() + torn)
    os.mkfifo(files[0].with_name("pipe.jsonl"))
    assert take_turn(agent).usage == requests("codex", 9)


def naming(release):
    return recorded("claude-sub-agents-2").replace("2.1.328", release)


def test_a_release_that_would_be_misread_is_stopped_by_name_and_takes_no_other_job(reg, tmp_path):
    init = naming("2.1.240").splitlines(keepends=True)[0]
    agent = replaying(tmp_path, "claude", init, script="cat out1; sleep 99")
    for id in "ab":
        reg.create(id=id, data={"task": "Go"})
    with pytest.raises(BadInput, match=r"claude 2\.1\.240 is too old.*Install 2\.1\.277"):
        work(reg, workers=[agent], until_idle=True)
    assert "2.1.240 is too old" in reg.get("a").detail
    assert reg.get("b").state == "pending"


@pytest.mark.parametrize("release", ["2.1.277", "2.1.1000-beta", "10.0", "nightly"])
def test_other_releases_are_taken(tmp_path, release):
    assert take_turn(replaying(tmp_path, "claude", naming(release))).verdict == "done"


@pytest.mark.parametrize(
    ("table", "says"),
    [({"oldest_release": "new"}, "oldest_release"), ({"records": {"file": "x"}}, "file")],
)
def test_a_bad_release_or_table_of_records_is_refused(tmp_path, table, says):
    (tmp_path / "p.json").write_text(
        json.dumps({"headless": {"events": [{"ends": True}], **table}})
    )
    with pytest.raises(BadInput, match=says):
        Profile.load(tmp_path / "p.json")


@pytest.mark.parametrize("own", [[], ["--title", "Mine"], ["--title=Mine"]])
def test_opencode_gets_one_title_and_so_makes_no_uncounted_request_for_it(tmp_path, own):
    program = replaying(tmp_path, "opencode", recorded("opencode-compaction")).argv
    take_turn(HeadlessAgent("opencode", own, program=program, cwd=tmp_path))
    args = (tmp_path / "calls").read_text().split()
    assert [arg for arg in args if arg.startswith("--title")] == (own[:1] or ["--title="])
