"""What the command does, and what a person is told, when a provider refuses an agent."""

import json
import time

import pytest

from mam_fsm import AgentError, unattended_lifecycle, work
from mam_fsm.testing import ScriptedAgent
from tests.cli.shell import started
from tests.cli.test_report import needs_you
from tests.support import until


@pytest.fixture(autouse=True)
def queue(jobs):
    for id in ("j", "next"):
        jobs.create(unattended_lifecycle(), id, {"task": id})


@pytest.fixture
def logged_out(here, monkeypatch):
    """A `claude` whose login has expired, until there is a file named `key`."""
    result = {"type": "result", "subtype": "success", "is_error": False, "result": "done"}
    refusal = result | {"is_error": True, "api_error_status": 401, "result": "Token expired"}
    (program := here / "claude").write_text(
        "#!/bin/sh\n[ $1 = --version ] && exec echo '2.1.328 (Claude Code)'\ncat >/dev/null\n"
        f"[ -e key ] && echo '{json.dumps(result)}' || echo '{json.dumps(refusal)}'\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(here), prepend=":")


@pytest.mark.parametrize("flags", [["--worker-cmd", "echo done", "--worker-agent", "claude"], []])
def test_workers_of_different_kinds_are_tried_in_the_order_given(mam, here, logged_out, flags):
    keys = ['worker-cmd = "echo done"', 'worker-agent = "claude"']
    (here / "mam-fsm.toml").write_text("\n".join(["[work]", *(keys[::-1] if flags else keys)]))
    mam("work", "--until-idle", *flags)
    report = json.loads(mam("report", "--json").out)
    assert [job["agents"] for job in report["jobs"]] == [["echo done"]] * 2


def test_a_person_is_told_of_a_login_though_another_worker_did_the_work(mam, here, logged_out):
    words = ["work", "--until-idle", "--worker-agent", "claude", "--worker-cmd", "echo done"]
    assert mam(*words, "--notify", "sh -c 'cat >>told'").status == 0
    told = json.loads((here / "told").read_text().splitlines()[0])
    assert (told["reason"], told["detail"]) == ("needs_login", "claude: Token expired")
    first, second = needs_you(mam)
    assert first.endswith("claude needs a login, a key or credit") and "Token expired" in second
    [held] = json.loads(mam("report", "--json").out)["held_agents"]
    assert (held["agent"], held["reason"], held["resets_at"]) == ("claude", "needs_login", None)

    (here / "key").touch()
    assert mam("delegate", "More", "--worker-agent", "claude").status == 0
    assert needs_you(mam) == []


def test_a_job_that_waits_for_a_login_needs_a_person_and_its_queue_does_not(mam, logged_out):
    with started("work", "--worker-agent", "claude"):
        lines = until(lambda: "log its agent in" in (text := "\n".join(needs_you(mam))) and text)
    assert "send -j j timeout" in lines and "no owner" not in lines


def test_a_limit_that_outlasts_its_job_is_told_with_its_true_reset(mam, jobs, caplog):
    caplog.set_level("INFO", "mam_fsm")
    worker = ScriptedAgent(AgentError("usage_limit", "Weekly limit", retry_in=3 * 86_400))
    work(jobs, workers=[worker], until_idle=True)
    assert "job j is paused (usage_limit) until its deadline" in caplog.text
    [fault] = [entry for entry in jobs.log("j") if entry.kind == "fault"]
    reset = time.strftime("%a %d %b at %H:%M", time.localtime(fault.at.timestamp() + 3 * 86_400))
    wait = f"the usage limit to reset on {reset}, which comes after its deadline"
    lines = needs_you(mam)
    assert lines[0].endswith(f"ScriptedAgent is at its usage limit until {reset}")
    assert lines[2].endswith(f"j waits for {wait}")
    assert wait in mam("show", "j").out


def test_report_says_that_a_paused_job_needs_work_to_be_running(mam, jobs):
    assert "is running" not in mam("report").out
    spent = ScriptedAgent(AgentError("usage_limit", "Weekly limit", retry_in=3 * 86_400))
    work(jobs, workers=[spent], until_idle=True)
    assert "work` is running" in mam("report").out


def test_a_workers_question_is_not_told_as_a_crash(mam):
    asks = "printf 'failed\\nWhich database?'"
    assert (
        "j error (its agent asks or gave up)"
        in mam("work", "--until-idle", "--worker-cmd", asks).out
    )
