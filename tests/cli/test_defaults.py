"""With no option given, the command loses nothing and reports no false success."""

import json
import subprocess

import pytest

from mam_fsm import Limits, Registry, job_lifecycle, unattended_lifecycle
from tests.cli.shell import reaches, started
from tests.cli.test_working import GATED, queue

DONE = ["--worker-cmd", "echo done"]


def test_every_validator_runs_and_each_failure_is_an_objection(mam, jobs, here):
    checks = ["sh -c 'echo first; exit 1'", "touch ran", "sh -c 'echo third; exit 1'"]
    words = [word for check in checks for word in ("--validate", check)]
    assert mam("delegate", "T", "--id", "j", "--max-rounds", "1", *DONE, *words)[0] == 1
    assert (here / "ran").exists()
    assert {"first", "third"} <= set(jobs.get("j").detail.splitlines())
    assert mam("delegate", "T", *DONE, "--validate", "true", "--validate", "true")[0] == 0


@pytest.mark.parametrize("check", ["true\nfalse", "true\r\nfalse", "test $(false)", "test `false`"])
def test_a_command_that_only_a_shell_could_run_is_refused(mam, check):
    status, _, err = mam("delegate", "T", *DONE, "--validate", check)
    assert status == 2
    assert "needs a shell" in err


def test_a_line_that_is_continued_or_quoted_is_one_command(mam):
    checks = ["--validate", "test a \\\n = a\n", "--validate", "sh -ec 'true\ntrue'"]
    assert mam("delegate", "T", *DONE, *checks)[0] == 0


@pytest.mark.parametrize(
    "words",
    [
        ["create", "--task", "one", "--task", "two"],
        ["create", "--data", "{}", "--data", "{}"],
        ["create", "--deadline", "running=1h", "--deadline", "running=2h"],
        ["work", *DONE, "--notify", "true", "--notify", "true"],
        ["--registry-dir", "a", "--registry-dir", "b", "create"],
        ["govern", "status", "--policy", "a", "--policy", "b"],
    ],
)
def test_an_option_with_one_value_is_refused_twice(mam, jobs, words):
    status, _, err = mam(*words)
    assert status == 2
    assert "once" in err
    assert jobs.jobs() == []


def test_a_worker_that_gives_no_verdict_is_done_only_if_its_status_is_trusted(mam, jobs):
    words = ["delegate", "T", "--worker-cmd", "echo not logged in"]
    assert mam(*words, "--id", "j")[0] == 1
    assert jobs.get("j").reason == "bad_report"
    assert "--trust-exit-status" in jobs.get("j").detail
    assert mam(*words, "--trust-exit-status")[0] == 0


def test_work_says_what_to_add_for_a_worker_that_gives_no_verdict(mam, jobs):
    mam("create", "--task", "T")
    status, _, err = mam("work", "--worker-cmd", "echo Fixed.", "--until-idle")
    assert (status, "--trust-exit-status" in err) == (1, True)


def test_a_task_is_unattended_and_a_script_has_an_hour(mam, jobs):
    mam("create", "--id", "task", "--task", "T")
    mam("create", "--id", "data", "--data", '{"task": "T"}')
    mam("create", "--id", "plain")
    mam("exec", "--id", "script", "--", "true")
    assert jobs.spec("task") == jobs.spec("data") == unattended_lifecycle()
    assert jobs.spec("plain") == job_lifecycle()
    assert jobs.spec("script").state("pending").deadline == 3600


def test_a_deadline_can_be_given_to_a_state_that_had_no_clock(mam, jobs):
    mam("create", "--id", "j", "--task", "T", "--deadline", "pending=0.05")
    assert jobs.wait("j", 30).reason == "timeout"
    status, _, err = mam("create", "--task", "T", "--deadline", "pending=2d")
    assert status == 2
    assert "--deadline job=TIME" in err


def test_work_takes_a_spec_of_the_users_only_when_it_is_named(mam, jobs, here):
    (here / "own.json").write_text(json.dumps(job_lifecycle().to_dict() | {"name": "own"}))
    for name in ("own", "own.json"):
        _, id, _ = mam("create", "--task", "T", "--spec", "own.json")
        status, _, err = mam("work", "--until-idle", *DONE)
        assert (status, jobs.get(id.strip()).state) == (0, "pending")
        assert err.count("add --spec") == 1
        assert mam("work", "--until-idle", "--spec", name, *DONE)[0] == 0
        assert jobs.get(id.strip()).state == "completed"


def test_work_exits_1_only_for_a_failure_of_a_job_that_it_took(mam, jobs):
    queue(jobs, "a", "b")
    worker = "sh -c 'test $MAM_JOB_ID = b && echo done'"
    assert mam("work", "--until-idle", "--worker-cmd", worker)[0] == 1
    queue(jobs, "c")
    assert mam("work", "--until-idle", *DONE)[0] == 0


def test_jobs_do_not_share_a_folder_unless_that_is_asked_for(mam, jobs, here):
    status, _, err = mam("work", "-c", "3", *DONE)
    assert status == 2
    assert "--worktree" in err
    queue(jobs, "a", "b")
    subprocess.run(["git", "init", "-q"], check=True)
    (below := here / "below").mkdir()
    (below / ".git").mkdir()  # as Codex's sandbox leaves one
    with started("work", "--until-idle", "--worker-cmd", GATED) as first:
        reaches(jobs, "a", "running")
        with started("work", "--until-idle", "--worker-cmd", GATED, cwd=below) as second:
            next(line for line in second.stderr if "waiting while another" in line)
            assert jobs.get("b").state == "pending"
            (here / "a.go").touch()
            (here / "b.go").touch(), (below / "b.go").touch()
            assert (first.wait(60), second.wait(60)) == (0, 0)
    assert jobs.history("b")[0].at >= jobs.get("a").entered_at


def test_work_leaves_a_job_alone_sooner_than_overwrite_its_data(mam, jobs):
    jobs.create(id="j", data={"task": "T", "result": "mine"})
    status, _, err = mam("work", "--until-idle", *DONE)
    assert (status, jobs.get("j").data["result"]) == (0, "mine")
    assert 'the key "result"' in err


def test_a_money_limit_refuses_a_command_before_any_job_is_touched(mam, jobs):
    jobs.set_limits(Limits(usd_per_day=5))
    queue(jobs, "a")
    for words in (["work", "--until-idle"], ["delegate", "T"]):
        status, _, err = mam(*words, *DONE)
        assert status == 2
        assert "--turns-per-day" in err
    assert [job.state for job in jobs.jobs()] == ["pending"]
    jobs.set_limits(Limits(usd_per_day=5, turns_per_day=9))
    assert mam("work", "--until-idle", *DONE)[0] == 0


def test_a_command_in_a_turn_cannot_raise_a_limit_or_complete_its_job(mam, jobs):
    jobs.set_limits(Limits(turns_per_day=5))
    script = "mam-fsm limits --turns-per-day none; mam-fsm status --set completed; echo failed"
    assert mam("delegate", "T", "--id", "j", "--worker-cmd", f"sh -c '{script}'")[0] == 1
    assert (jobs.limits().turns_per_day, jobs.get("j").reason) == (5, "agent_failed")


def test_retry_takes_the_last_days_failures(mam, jobs):
    with Registry(clock=lambda: jobs.now() - 2 * 86400) as earlier:
        earlier.send(earlier.create(id="old").id, "fail")
    jobs.send(jobs.create(id="new").id, "fail")
    assert mam("retry", "--failed")[1].split() == ["new-r1"]
    assert mam("retry", "--failed", "--since", "3d")[1].split() == ["old-r1"]
