"""Clocks, families and usage at the command line."""

import json

import pytest

from mam_fsm import Edge, Spec, State, Usage, run
from tests.machine.samples import PIPELINE
from tests.running.test_children import fan_out, whole


def test_beat_within_and_the_clocks_in_show(mam, jobs):
    jobs.create(PIPELINE, "j")
    mam("send", "-j", "j", "planned")
    assert "waits    for someone to send approve, until" in mam("show", "j").out
    assert "[waits for someone to send approve, until" in mam("watch", "--once").out
    assert "    mam-fsm send -j j approve" in mam("report").out
    mam("send", "-j", "j", "approve", "--within", "2m")
    assert mam("beat", "j").out == "coding\n"
    clocks = [
        line[9:].partition(" in ")[0]
        for line in mam("show", "j").out.splitlines()
        if line.startswith("clock")
    ]
    assert clocks == [
        "the job: fail",
        "attempt: too_slow",
        "coding: timeout",
        "its heartbeat: timeout",
    ]
    job = jobs.get("j")
    assert (job.deadline_at - job.entered_at).total_seconds() == pytest.approx(120)
    assert (mam("cancel", "j").status, mam("beat", "j").status) == (0, 3)


def test_deadline_sets_the_clock_of_the_job_or_of_a_group(mam, jobs):
    mam(
        "create",
        "--id",
        "j",
        "--spec",
        "tests.machine.samples:PIPELINE",
        "--deadline",
        "job=1h",
        "--deadline",
        "attempt=5m",
    )
    assert (jobs.spec("j").deadline, jobs.spec("j").groups[0].deadline) == (3600, 300)


def test_a_tree_is_listed_and_cancelled(mam, jobs, monkeypatch):
    mam("create", "--id", "top"), mam("create", "--id", "other")
    monkeypatch.setenv("MAM_JOB_ID", "top")
    mam("create", "--id", "made"), mam("create", "--id", "child", "--parent", "made")
    names = [
        line.partition("pending")[0].rstrip() for line in mam("list", "--tree").out.splitlines()[1:]
    ]
    assert names == ["top", "└ made", "  └ child", "other"]
    assert [job["id"] for job in json.loads(mam("list", "--parent", "made", "--json").out)] == [
        "child"
    ]
    assert "2 descendants live on" in mam("cancel").err
    assert mam("cancel", "--tree") == (0, "cancelled\n", "")
    assert [job.id for job in jobs.jobs(live=True)] == ["other"]


def test_usage_is_in_show_and_list(mam, jobs):
    jobs.spend(jobs.create(id="j").id, Usage(12_000, 5, 345, 0.42))
    assert "12.3k tokens, $0.42" in mam("list").out
    assert "(12,000 in, 5 cached, 345 out)" in mam("show", "j").out
    assert json.loads(mam("list", "--json").out)[0]["usage"]["usd"] == 0.42


@pytest.fixture
def tree(jobs):
    """Each job has spent a power of two, so a sum tells which jobs are in it."""
    parents = {"top": None, "child": "top", "grandchild": "child", "sibling": "top", "other": None}
    for power, (id, parent) in enumerate(parents.items()):
        jobs.spend(jobs.create(id=id, parent=parent).id, Usage(2**power, usd=2**power))


def test_show_and_report_add_up_a_trees_usage_and_count_each_job_once(mam, jobs, tree):
    jobs.send("child", "fail")
    assert "in all   15 tokens, $15.00" in mam("show", "top").out
    assert "in all" not in mam("show", "sibling").out
    assert json.loads(mam("show", "child", "--json").out)["tree_usage"]["usd"] == 6
    report = json.loads(mam("report", "--json").out)
    assert [job["tree_usage"]["usd"] for job in report["jobs"]] == [15, 6, 4, 8, 16]
    assert report["totals"]["usage"]["usd"] == 31
    text = mam("report").out
    assert ("$15.00 in all" in text, "$6.00 in all" in text, text.count("in all")) == (
        True,
        True,
        2,
    )


def test_a_damaged_job_makes_its_trees_usage_a_lower_bound(mam, jobs, tree):
    jobs.core.write(lambda tx: tx.execute("UPDATE jobs SET usage = '{' WHERE id = 'child'"))
    for command in (["show", "top"], ["report"]):
        assert "at least 13 tokens" in mam(*command).out


EARLY = Spec(
    "early",
    "testing",
    [
        State("testing", 600, defer=["approve", "comment"]),
        State("open", 600),
        State("merged", outcome="success"),
        State("failed", outcome="failure"),
    ],
    [
        Edge("testing", "passed", "open"),
        Edge("open", "comment", "open", limit=3, otherwise="failed"),
        Edge("open", "approve", "merged"),
        Edge("*", "timeout", "failed"),
        Edge("*", "fail", "failed"),
    ],
)


def test_show_lists_the_kept_events_until_they_are_taken_or_dropped(mam, jobs):
    jobs.create(EARLY, "j")
    for event in ("comment", "approve"):
        assert mam("send", "-j", "j", event)[:2] == (0, "testing\n")
    assert "kept     comment, approve" in mam("show", "j").out
    assert json.loads(mam("show", "j", "--json").out)["kept_events"] == ["comment", "approve"]
    assert mam("send", "-j", "j", "passed").out == "merged\n"
    assert json.loads(mam("show", "j", "--json").out)["kept_events"] == []


def test_a_second_send_with_a_key_does_nothing_even_after_the_end(mam, jobs):
    jobs.create(EARLY, "j")
    for event, state in (("passed", "open"), ("comment", "open"), ("approve", "merged")):
        for _ in range(2):
            assert mam("send", "-j", "j", event, "--key", event) == (0, f"{state}\n", "")
    assert jobs.get("j").version == 3
    assert "key must be text" in mam("send", "-j", "j", "approve", "--key", "").err


def test_each_command_that_creates_a_job_takes_a_priority(mam, jobs):
    agent = ["--worker-cmd", "true", "--trust-exit-status"]
    mam("exec", "--priority", "3", "--", "true")
    mam("delegate", "Go", "--priority", "4", *agent)
    for id, priority in (("low", -1), ("usual", 0), ("high", 2)):
        mam("create", "--id", id, "--task", "Go", "--priority", priority)
    assert [job.priority for job in jobs.jobs()] == [3, 4, -1, 0, 2]
    assert "priority 2" in mam("show", "high").out
    mam("work", "--until-idle", *agent)
    assert sorted(["low", "usual", "high"], key=lambda id: jobs.get(id).entered_at) == [
        "high",
        "usual",
        "low",
    ]


@pytest.mark.parametrize("value", ["-1", "nan", "many", "inf"])
def test_a_bad_limit_stores_nothing(mam, here, value):
    for option in ("--turns-per-day", "--usd-per-job"):
        assert mam("limits", option, value).status == 2
    assert not (here / "jobs").exists()


def test_a_failed_child_is_left_to_its_parent_by_report_and_retry(mam, jobs):
    run(jobs, whole(), fan_out(lambda visit: "fail"), id="copes")
    handlers = fan_out(lambda visit: "fail")
    run(jobs, whole(), handlers | {"fan": lambda visit: handlers["fan"](visit) and "fail"}, id="p")
    lines = json.loads(mam("report", "--json").out)["jobs"]
    assert [line["id"] for line in lines if line["needs_a_person"]] == ["p"]
    assert mam("retry", "--failed")[:2] == (0, "p-r1\n")


def test_limits_that_are_left_out_stay(mam):
    mam("limits", "--turns-per-day", "5", "--usd-per-day", "1.5", "--tree-turns", "7")
    stored = json.loads(mam("limits", "--spawned-turns", "none", "--json").out)
    assert {name: value for name, value in stored.items() if value} == {
        "tree_turns": 7,
        "turns_per_day": 5,
        "usd_per_day": 1.5,
    }


def test_exec_waits_for_what_its_job_needs(mam, jobs, here):
    jobs.cancel(jobs.create(id="first").id)
    assert mam("exec", "--needs", "first", "--", "touch", "ran").status == 1
    assert not (here / "ran").exists()


def test_deep_data_is_refused_and_what_is_stored_already_still_lists(mam, jobs):
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    assert mam("create", "--id", "j", "--data", nested(200)).status == 0
    assert "the limit is 200 levels" in mam("create", "--data", nested(201)).err
    jobs.core.write(lambda tx: tx.execute("UPDATE jobs SET data = ?", (nested(254),)))
    for words in (
        ["list"],
        ["show", "j"],
        ["report"],
        ["send", "-j", "j", "inject", "--data", '{"b": 1}'],
    ):
        assert mam(*words, "--json").out.count('"a":') == 254


def test_a_misspelt_state_gets_a_hint_even_with_json(mam, jobs):
    assert mam("list", "--state", "runing", "--json")[1:] == (
        "[]\n",
        mam("list", "--state", "runing").err,
    )
    assert 'did you mean "running"' in mam("list", "--state", "runing").err


def test_doctor_says_which_programs_it_found(mam, here, monkeypatch):
    (here / "codex").write_text("#!/bin/sh\necho codex-cli 9.9\n")
    (here / "codex").chmod(0o755)
    monkeypatch.setenv("PATH", str(here))
    lines = mam("doctor").out.splitlines()
    assert lines[:2] == ["claude    not found", f"codex     codex-cli 9.9  ({here}/codex)"]
