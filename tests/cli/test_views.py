"""`list`, `show` and `watch`."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

from mam_fsm import Governor, Registry, unattended_lifecycle
from mam_fsm.cli.job_lines import step_line
from mam_fsm.registry import log
from mam_fsm.testing import FakeClock
from tests.cli.shell import Terminal, started
from tests.support import until

NASTY = "[bold]x[/] :smile: \x1b]0;title\x07\x1b[2J"
SPELLED = r"[bold]x[/] :smile: \x1b]0;title\x07\x1b[2J"


@pytest.fixture
def two_rounds(jobs):
    clock = FakeClock(time.time() - 3600)
    with Registry(clock=clock) as reg:
        reg.create(id="login", data={"task": "Fix the login test", "pr": 12})
        for seconds, event, detail in [
            (1, "inject", None),
            (2, "delivered", None),
            (300, "review", "Fixed."),
            (65, "revise", "Add a test."),
            (2, "delivered", None),
        ]:
            clock.advance(seconds)
            reg.send("login", event, detail=detail)
        clock.advance(30)
        reg.send("login", "fail", "agent_exited", "The screen:\n\n\n\n$")


def test_show_tells_each_state_its_time_its_report_and_the_cause(mam, two_rounds):
    head, timeline = mam("show", "--job", "login").out.split("\n\n")
    assert head.startswith("job login error (agent_exited) after 6m 40s\ntask     Fix the login")
    assert head.endswith('data     {"pr":12}')
    assert [line if line == "round 2" else line[10:] for line in timeline.splitlines()] == [
        "pending       1s  inject",
        "injecting     2s  delivered",
        "running       5m  review",
        "│ Fixed.",
        "reviewing  1m 5s  revise",
        "│ Add a test.",
        "round 2",
        "injecting     2s  delivered",
        "running      30s  fail",
        "error: agent_exited",
        "│ The screen:",
        "│",
        "│ $",
    ]


def test_a_takeover_is_told_plainly(mam, jobs):
    told = "its owner went away while it was running; the next owner goes on from there"
    with jobs.job(unattended_lifecycle(), "j") as job:
        job.send("inject"), job.send("delivered")
        job.ownership.walk_away()
    until(lambda: not jobs.get("j").owned)
    shown = mam("show", "j").out
    assert shown.startswith("job j running with no owner for ")
    assert "waits    for an owner to take it over, until" in shown
    assert f"owner_lost\n          │ {told}\n" in shown
    assert "running  no owner yet, times out in" in shown
    assert step_line(jobs.history("j")[-1]).plain.endswith(f"running    owner_lost: {told}")
    assert "j waits for an owner to take it over\n    mam-fsm show j" in mam("report").out

    with jobs.own("j") as job:
        assert "no owner" not in mam("show", "j").out
        job.send("complete")
    assert mam("report").out.startswith("Last 1d: 1 completed · 1 round · 1 takeover\n")
    assert json.loads(mam("report", "--json").out)["jobs"][0]["takeovers"] == 1


def test_a_review_whose_pause_is_over_waits_for_an_owner_and_not_for_a_person(mam, jobs):
    with Registry(clock=FakeClock(time.time() - 60)) as reg:
        reg.create(unattended_lifecycle(), "j")
        for event in ("inject", "delivered", "review", "usage_limit"):
            reg.send("j", event)
    [line] = json.loads(mam("report", "--json").out)["jobs"]
    assert line["state"] == "reviewing"
    assert (line["waits_for"], line["needs_a_person"]) == ("an owner", False)


def test_show_points_to_a_report_that_came_late(mam, jobs, here):
    jobs.create(id="a")
    for name in ("read.md", "late.md"):
        path = str(here / name)
        jobs.core.change("a", log.add, "delivery", f"Report file: {path}", {"report": path})
    jobs.send("a", "timeout")
    assert ".md" not in mam("show", "--job", "a").out
    (here / "late.md").write_text("done")
    assert mam("show", "--job", "a").out.endswith(f"(late, bad or cut):\n  {here}/late.md\n")
    shown = json.loads(mam("show", "--job", "a", "--json").out)
    assert shown["reports_left"] == [str(here / "late.md")]
    assert [row["event"] for row in shown["history"]] == ["timeout"]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ("", "login a b c"),
        ("--live", "a c"),
        ("--ended", "login b"),
        ("--state cancelled", "b"),
        ("--older-than 30m", "login"),
        ("--newer-than 30m -n 2", "b c"),
        ("-n 2 --before b", "login a"),
    ],
)
def test_list_selects_jobs(mam, jobs, two_rounds, options, ids):
    for id in "abc":
        jobs.create(id=id)
    jobs.cancel("b")
    table = mam("list", *options.split()).out.splitlines()
    assert [line.split()[0] for line in table] == ["JOB", *ids.split()]
    listed = json.loads(mam("list", "--json", *options.split()).out)
    assert [job["id"] for job in listed] == ids.split()


def test_a_damaged_job_is_one_warning_and_the_rest_are_listed(mam, jobs, here):
    for id in "ab":
        jobs.create(id=id)
    with closing(sqlite3.connect(here / "jobs/registry.db")) as db, db:
        db.execute("UPDATE jobs SET data = '{' WHERE id = 'a'")
    status, out, err = mam("list", "--json")
    assert (status, [job["id"] for job in json.loads(out)]) == (0, ["b"])
    assert err.startswith("mam-fsm: warning: job a is damaged")
    assert err.count("\n") == 1


@pytest.mark.parametrize("line", ["list", "show --job a", "watch --once", "wait --job a"])
@pytest.mark.parametrize("colour", [False, True])
def test_escape_codes_and_markup_stay_text(mam, jobs, monkeypatch, line, colour):
    if colour:
        monkeypatch.setenv("FORCE_COLOR", "1")
    jobs.create(id="a", data={"task": NASTY})
    jobs.note("a", NASTY)
    jobs.send("a", "inject", NASTY, NASTY)
    jobs.send("a", "fail", NASTY, NASTY)
    _, out, err = mam(*line.split())
    assert SPELLED in out + err
    assert not any(code in out + err for code in ("\x07", "\x1b]", "\x1b[2J"))


def test_watch_shows_time_left_and_the_governor_only_once_it_is_used(mam, jobs):
    jobs.create(id="a")
    out = mam("watch", "--once").out
    assert "1 live" in out
    assert "LEFT" in out
    assert "GOVERNOR" not in out
    Governor(jobs).evaluate({"task_id": "t-7", "head_sha": "cafe", "terminal_state": "completed"})
    out = mam("watch", "--once").out
    assert "t-7" in out
    assert "1/5  1 spawn in the last hour" in out


def test_watch_in_a_pipe_streams_transitions_and_resumes_from_a_cursor(jobs):
    jobs.send(jobs.create(id="a").id, "inject")
    with started("watch", "--json") as process:
        process.stderr.readline()
        jobs.send("a", "delivered")
        step = json.loads(process.stdout.readline())
    assert (step["job_id"], step["dst"]) == ("a", "running")
    jobs.cancel("a")
    with started("watch", "--after", step["cursor"]) as process:
        assert process.stdout.readline().split()[1:3] == ["a", "cancelled"]


def test_watch_waits_for_a_registry_fits_a_small_terminal_and_gives_it_back(here, tmux):
    terminal = Terminal(tmux, size=(40, 10))
    terminal.type("mam-fsm watch")
    terminal.shows("There is no registry")
    with Registry() as reg:
        for number in range(9):
            reg.create(id=f"job-{number}", data={"task": "修复 a task that is far too long " * 3})
        lines = terminal.shows("… and 3 more live").splitlines()
        assert [line.split()[0] for line in lines[2:9]] == ["JOB", *(f"job-{n}" for n in range(6))]
        reg.send("job-8", "inject")
        terminal.shows("job-8  injecting")
    terminal.press("C-c")
    assert "Traceback" not in terminal.shows("$ mam-fsm watch")
