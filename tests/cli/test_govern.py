import json
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from mam_fsm import Governor, Registry
from tests.cli.shell import started
from tests.governor.homes import LOOSE, finish, only, result
from tests.support import cli, python, until

MAM = f"{shlex.quote(sys.executable)} -m mam_fsm"
NOTE = ["sh", "-c", 'echo "$MAM_TASK_ID $MAM_HEAD_SHA $MAM_TERMINAL_STATE" >> launches']


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("result.json").write_text(json.dumps(result()))


@pytest.fixture
def here():
    """The registry that a command finds by default."""
    with Registry() as registry:
        yield registry


def policy(**limits):
    Path("policy.json").write_text(json.dumps(LOOSE | limits))
    return "--policy", "policy.json"


def launches():
    return Path("launches").read_text().splitlines() if Path("launches").exists() else []


def submit(reg, *tasks):
    for task in tasks:
        Governor(reg).submit(result(task))


def test_a_refusal_names_the_gate_the_count_the_limit_and_when(here):
    allowed = cli("govern", "evaluate", "-", "--json", input=json.dumps(result()))
    job_id = json.loads(allowed.stdout)["job_id"]
    assert (allowed.returncode, here.get(job_id).state) == (0, "pending")
    refused = cli("govern", "check", "result.json", "--task-id", "\x1b[2Jb")
    assert refused.returncode == 3
    assert refused.stdout.startswith(
        r"QUEUE \x1b[2Jb: SINGLEFLIGHT_LIVE at the single_flight gate: 1 spawn still live "
        "(max_live=1); there is room as soon as one ends; come back at 20"
    )
    assert len(Governor(here).decisions()) == 1


def test_a_candidate_comes_through_a_socket_as_through_a_pipe():
    # Node.js gives its children sockets, which cannot be opened as /dev/stdin.
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(f"\ufeff{json.dumps(result())}\r\n".encode())
        ours.shutdown(socket.SHUT_WR)
        ran = cli("govern", "evaluate", "-", stdin=theirs)
    assert (ran.returncode, ran.stderr) == (0, "")


def test_looking_creates_no_registry():
    shown = cli("govern", "status")
    assert "at most 5 an hour and 120 a day" in shown.stdout
    assert "circuit_max_spawn=10 can never fire" in shown.stdout
    assert not Path(".mam-fsm").exists()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["govern", "evaluate", "--task-id", "a"], "--head-sha"),
        (["govern", "evaluate", "half.json"], "half.json is not valid JSON"),
        (["govern", "submit", "result.json", "--policy", "result.json"], 'unknown key "task_id"'),
        (["pickup", "result.json", "--", "no-such-program"], "not on the PATH"),
        (["pickup", "result.json", "--ledger", "l", "--", "true"], "goes with --counters"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(args, cause):
    Path("half.json").write_text('{"task_id": ')
    ran = cli(*args)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)
    assert cause in ran.stderr
    assert not Path(".mam-fsm").exists()


def test_submit_takes_an_ended_job_and_refuses_a_full_queue(here):
    finish(here, here.create(id="j1").id)
    assert cli("govern", "submit", "--job", "j1").stdout == "queued j1\n"
    full = cli("govern", "submit", "result.json", *policy(max_queued=1))
    assert (full.returncode, "max_queued=1" in full.stderr) == (3, True)


def test_status_log_replay_and_reset_tell_of_a_trip(here):
    gov = Governor(here, only(circuit_max_spawn=1))
    made = [gov.evaluate(result(task)) for task in "ab"]
    status = json.loads(cli("govern", "status", "--json").stdout)
    assert (status["policy"]["circuit_max_spawn"], bool(status["tripped_at"])) == (1, True)
    assert json.loads(cli("govern", "log", "-n", 1, "--json").stdout) == [made[1].to_dict()]
    replayed = cli("govern", "replay", *policy()).stdout
    assert "b cafe|completed: TRIP CIRCUIT_TRIP -> ALLOW OK\n1 of 2 decisions" in replayed
    assert cli("govern", "reset").stdout == "The circuit is closed again.\n"
    assert gov.check(result("b")).decision == "ALLOW"


@pytest.mark.slow
def test_run_stops_a_command_that_respawns_itself(reg, location):
    submit(reg, "root")
    again = f'{NOTE[2]}; {MAM} govern submit --task-id "x$$" --head-sha $$ --state completed'
    limits = policy(loop_per_family=2, max_live=1)
    ran = cli("--registry-dir", location, "govern", "run", *limits, "--", "sh", "-c", again)
    assert ran.returncode == 0, ran.stderr
    assert "at the loop gate: 2 spawns for family root" in ran.stdout
    assert (len(launches()), launches()[0]) == (2, "root cafe completed")
    assert [job.state for job in reg.jobs()] == ["completed"] * 2


def test_run_imports_nothing_from_the_working_folder(here):
    submit(here, "a")
    Path("click.py").write_text("raise SystemExit('the project has its own click')")
    installed = Path(sys.executable).with_name("mam-fsm")
    subprocess.run([installed, "govern", "run", "--", *NOTE], check=True)
    assert launches() == ["a cafe completed"]


def test_run_fills_every_slot_and_records_a_wait_once(here):
    submit(here, "a", "b", "c")
    meet = 'touch "$MAM_TASK_ID"; until [ -e a ] && [ -e b ]; do sleep 0.05; done; echo noise'
    ran = cli("govern", "run", "--json", *policy(max_live=2), "--", "sh", "-c", meet)
    reasons = [json.loads(line)["reason"] for line in ran.stdout.splitlines()]
    assert (ran.returncode, reasons) == (0, ["OK", "OK", "SINGLEFLIGHT_LIVE", "OK"])


def test_run_leaves_the_queue_to_a_trip(here):
    submit(here, "a", "b")
    ran = cli("govern", "run", *policy(max_live=1, circuit_max_streak=1), "--", "false")
    assert (ran.returncode, "TRIP b" in ran.stdout) == (3, True)
    assert "false exited" in ran.stderr
    assert Governor(here).status().queued == 1


def test_run_waits_out_a_cool_down(here):
    submit(here, "a", "b")
    limits = policy(max_live=1, circuit_max_streak=1, circuit_cooldown=0.3)
    ran = cli("govern", "run", *limits, "--", "false")
    assert (ran.returncode, "TRIP b" in ran.stdout, "ALLOW b" in ran.stdout) == (1, True, True)


def test_a_signal_to_run_cancels_its_jobs(here):
    code = "from mam_fsm.cli import main; main()"
    with python(code, "govern", "run", "--follow", "--", "sh", "-c", "touch up; sleep 99") as run:
        submit(here, "a")
        until(Path("up").exists, timeout=90)
        run.send_signal(signal.SIGTERM)
        assert run.wait(60) == 1
    assert [(job.state, job.reason) for job in here.jobs()] == [("cancelled", "interrupted")]


def test_pickup_runs_the_command_once_as_a_job(here):
    first, second = (cli("pickup", "result.json", "--", *NOTE) for _ in range(2))
    assert (first.returncode, first.stdout) == (0, "CLOSEOUT_DONE\n")
    assert (second.returncode, second.stdout) == (3, "SPAWN_GOVERNOR_BLOCKED\n")
    assert "at the dedup gate" in second.stderr
    assert launches() == ["task-7 cafe completed"]
    assert [job.state for job in here.jobs()] == ["completed"]


@pytest.mark.parametrize(
    ("args", "status", "verdict", "jobs"),
    [
        (["missing.json", "--", *NOTE], 2, "BAD_RESULT", []),
        (
            ["result.json", "--owner-gate", "exit 1", "--", *NOTE],
            3,
            "OWNER_PROOF_FAILED",
            [("error", "owner_proof_failed")],
        ),
        (["result.json", "--", "false"], 1, "LAUNCH_FAILED", [("error", "exception")]),
        (
            ["result.json", "--", "sh", "-c", f"{MAM} send inject >&2"],
            1,
            "LAUNCH_FAILED",
            [("error", "abandoned")],
        ),
        (["result.json", "--detach", "--", "true"], 0, "CLOSEOUT_DONE", [("pending", None)]),
    ],
)
def test_pickups_verdict_sets_its_status_and_its_jobs_end(here, args, status, verdict, jobs):
    ran = cli("pickup", "--json", *args)
    assert (ran.returncode, json.loads(ran.stdout)["verdict"]) == (status, verdict)
    assert [(job.state, job.reason) for job in here.jobs()] == jobs
    assert launches() == []


def test_pickup_on_plain_files_needs_no_registry():
    Path("ledger.jsonl").write_text(json.dumps(result()))
    args = ["pickup", "result.json", "--counters", "counters.json"]
    assert cli(*args, "--ledger", "ledger.jsonl", "--", *NOTE).returncode == 3
    assert cli(*args, "--", *NOTE).returncode == 0
    assert (len(launches()), Path(".mam-fsm").exists()) == (1, False)
    lines = cli("govern", "log", "--decisions", "spawn_decisions.jsonl").stdout.splitlines()
    assert [line.split()[1] for line in lines] == ["BLOCK", "ALLOW"]


def test_a_second_signal_stops_a_spawn_that_ignores_the_first(mam, jobs, tmp_path):
    mam("govern", "submit", "--task-id", "t", "--head-sha", "1", "--state", "completed")
    with started(
        "govern",
        "run",
        "--",
        "sh",
        "-c",
        "trap 'touch told' TERM; touch up; while :; do sleep 0.1; done",
    ) as process:
        until((tmp_path / "up").exists, 60)
        process.terminate()
        until((tmp_path / "told").exists)
        process.terminate()
        process.wait(60)
    assert [job.reason for job in jobs.jobs()] == ["interrupted"]
