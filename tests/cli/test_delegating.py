import json
import shlex
import signal
import subprocess

import pytest

from tests.cli.shell import Terminal, is_running, reaches, started
from tests.support import until

PICKY = (
    """sh -c 'if [ $MAM_ROUND = 1 ]; then printf "revise\\nAdd a test."; else echo approve; fi'"""
)
BOUNDS = (
    "ends within 4h 38m; starts at most 6 turns; "
    "succeeds only with approve since it last entered running"
)
HUNG = "sh -c 'echo $$ >pid; exec sleep 600'"


def test_progress_goes_to_stderr_in_plain_lines_and_the_result_to_stdout(mam, jobs):
    team = ["--worker-cmd", "echo Fixed.", "--trust-exit-status"]
    team += ["--reviewer-cmd", PICKY, "--validate", "test '&&'"]
    status, out, err = mam("delegate", "Fix it", "--id", "a", *team)
    assert status == 0
    assert out.startswith("job a completed in ")
    assert out.endswith("\nFixed.\n")
    a_round = ["injecting", "running", "reviewing"]
    lines = err.splitlines()
    [bounds] = [line for line in lines if "ends within" in line]
    lines.remove(bounds)
    assert bounds.endswith(f"job a {BOUNDS}")
    assert [line.split()[1] for line in lines] == ["job", *a_round * 2, "completed"]
    assert "Add a test." in err
    assert not set(err) & {"\x1b", "\r"}


def test_work_prints_a_jobs_bounds_and_show_gives_them_once_it_is_counted(mam, jobs):
    jobs.create(id="a", data={"task": "Fix it"})
    assert "bounds" not in mam("show", "a").out
    team = ["--worker-cmd", "echo done", "--reviewer-cmd", "echo approve"]
    assert mam("work", "--until-idle", *team).err.count(f"job a {BOUNDS}\n") == 1
    assert f"\nbounds   {BOUNDS}\n" in mam("show", "a").out


def test_a_job_that_fails_has_status_1_and_says_why(mam, jobs):
    team = ["--worker-cmd", "echo done", "--reviewer-cmd", PICKY, "--max-rounds", "1"]
    status, out, err = mam("delegate", "Fix it", "--json", "--data", '{"pr": 1}', *team)
    job = json.loads(out)
    assert (status, job["reason"], job["data"]["pr"]) == (1, "limit", 1)
    assert "Add a test." in err


def test_the_command_that_a_failure_suggests_finds_the_job(mam):
    err = mam("--registry-dir", "other jobs", "delegate", "x", "--worker-cmd", "false").err
    status, out, _ = mam(*shlex.split(err.partition("The whole story: mam-fsm")[2]))
    assert (status, "agent_failed" in out) == (0, True)


def test_a_deadline_from_the_command_line_ends_a_hung_worker(mam, jobs):
    status, out, _ = mam("delegate", "x", "--worker-cmd", HUNG, "--deadline", "running=0.2")
    assert status == 1
    assert "error (timeout)" in out


def test_a_frozen_pane_shows_its_retry_and_its_screen(mam, jobs, tmux):
    pane = tmux.scripted("--freeze")
    until(lambda: "›" in tmux.screen(pane))
    where = ["--worker", pane.target, "--socket", tmux.socket, "--profile", "codex"]
    status, out, err = mam("delegate", "x", *where, "--settle", "1")
    assert status == 1
    assert "injection_failed" in out
    assert err.count("retrying once") == 1
    assert "›" in err


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 1), (signal.SIGHUP, 1)]
)
def test_a_signal_cancels_the_job_and_stops_its_agent(jobs, here, number, status):
    with started("delegate", "x", "--id", "a", "--worker-cmd", HUNG) as process:
        pid = until(lambda: (here / "pid").exists() and (here / "pid").read_text().strip(), 60)
        process.send_signal(number)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, jobs.get("a").reason) == (status, "interrupted")
    assert "cancelled (interrupted)" in out
    assert "Traceback" not in err
    until(lambda: not is_running(pid))


def test_a_job_goes_on_when_nobody_reads_its_progress(jobs):
    with started(
        "delegate", "x", "--worker-cmd", "echo done", stdout=subprocess.DEVNULL
    ) as process:
        process.stderr.close()
        assert process.wait(60) == 0


def test_a_terminal_gets_a_running_clock_and_closing_it_cancels_the_job(jobs, tmux):
    terminal = Terminal(tmux)
    terminal.type("mam-fsm delegate x --id a --worker-cmd 'sleep 600'")
    reaches(jobs, "a", "running")
    screen = terminal.shows("running for")
    assert screen.count("times out in") == 1
    tmux("kill-pane", "-t", terminal.pane.target)
    assert jobs.wait("a", 60).reason == "interrupted"
