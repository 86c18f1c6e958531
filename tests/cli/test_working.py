import json
import shutil
import signal
import subprocess
import time

import pytest

from mam_fsm import Governor, Policy, Registry, unattended_lifecycle
from tests.cli.shell import MAM, reaches, started
from tests.machine.samples import DEPLOY
from tests.support import until

#: Works until a file named for its job appears.
GATED = "sh -c 'until [ -e $MAM_JOB_ID.go ]; do sleep 0.05; done; echo done'"


def queue(reg, *ids):
    for id in ids:
        reg.create(id=id, data={"task": f"Task {id}"})


def test_each_job_gets_its_own_task_and_one_with_none_is_left_alone(mam, reg, location):
    queue(reg, "a", "b")
    reg.create(id="c")
    words = ["work", "--until-idle", "--json", "--worker-cmd", "grep Task", "--trust-exit-status"]
    status, out, err = mam("--registry-dir", location, *words, "--reviewer-cmd", "echo approve")
    ended = [json.loads(line) for line in out.splitlines()]
    assert status == 0
    assert [job["data"].get("result") for job in ended] == ["Task a", "Task b"]
    assert (reg.get("c").version, err.count('with no "task"')) == (0, 1)
    assert "Claimed by process" in reg.notes("a")[0].text


def test_work_keeps_to_its_limit_and_the_first_signal_lets_running_jobs_finish(jobs, here):
    queue(jobs, "a", "b", "c", "d")
    with started("work", "--worker-cmd", GATED, "-c", "2", "--shared-folder") as process:
        reaches(jobs, "a", "running")
        reaches(jobs, "b", "running")
        (here / "a.go").touch()
        reaches(jobs, "c", "running")
        assert jobs.history("c")[0].at >= jobs.get("a").entered_at
        process.terminate()
        next(line for line in process.stderr if "signal again" in line)
        (here / "b.go").touch()
        (here / "c.go").touch()
        assert process.wait(60) == 0
    assert [job.state for job in jobs.jobs()] == ["completed"] * 3 + ["pending"]
    assert not jobs.get("d").owned


def test_the_second_signal_leaves_a_pane_at_work_for_the_next_owner(jobs, tmux, mam):
    pane = tmux.misbehaving("works-until-go")
    words = ["work", "--worker", pane.target, "--socket", tmux.socket]
    jobs.create(unattended_lifecycle(), "a", {"task": "Go"})
    with started(*words) as process:
        reaches(jobs, "a", "running")
        process.terminate()
        next(line for line in process.stderr if "signal again" in line)
        process.terminate()
        assert process.wait(60) == 1
    assert (jobs.get("a").state, jobs.get("a").reason) == ("running", "owner_lost")
    tmux.go()
    assert mam(*words, "--until-idle").status == 0
    assert jobs.get("a").state == "completed"
    assert (len(tmux.prompts(pane)), tmux.logged(pane, "event")) == (1, [])


def test_the_second_signal_cancels_a_job_that_cannot_be_taken_over(jobs):
    with started("work", "--worker-cmd", GATED) as process:
        queue(jobs, "a")
        reaches(jobs, "a", "running")
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if "signal again" in line)
        process.terminate()
        assert process.wait(60) == 1
    assert (jobs.get("a").state, jobs.get("a").reason) == ("cancelled", "interrupted")


def test_a_host_that_has_lost_its_pane_hands_the_job_back_and_stops(jobs, tmux):
    pane = tmux.start(["cat"], name="gone")
    with started("work", "--worker", "gone", "--socket", tmux.socket) as process:
        assert "taking jobs" in process.stderr.readline()
        pane.close()
        queue(jobs, "a", "b")
        assert process.wait(60) == 2
        assert "gone" in process.stderr.read()
    until(lambda: [(job.state, job.owned) for job in jobs.jobs()] == [("pending", False)] * 2)


def test_more_jobs_at_once_than_panes_is_refused(mam, tmux):
    tmux.start(["cat"], name="one")
    status, _, err = mam("work", "--worker", "one", "--socket", tmux.socket, "-c", "2")
    assert status == 2
    assert "needs 2 panes" in err


def test_a_pane_that_cannot_take_a_job_claims_none(jobs, tmux, mam):
    bad = [tmux.scripted("--never-stop"), tmux.misbehaving("dialog-at-start"), tmux.start(["sh"])]
    bad.append(tmux.start(["true"]))
    (gone := tmux.folder / "gone").mkdir()
    bad.append(tmux.misbehaving(cwd=gone))
    gone.rmdir()
    words = ["work", "--until-idle", "--socket", tmux.socket, "--settle", "0.6"]
    words += [word for pane in bad for word in ("--worker", pane.target)]
    queue(jobs, "a", "b", "c")
    status, _, err = mam(*words)
    assert (status, [job.version for job in jobs.jobs()]) == (2, [0] * 3)
    assert all(
        why in err for why in ("in progress", "dialog", "a shell", "exited", "is gone", "untouched")
    )
    assert mam(*words, "--worker-cmd", "echo done").status == 0
    assert [job.state for job in jobs.jobs()] == ["completed"] * 3


def test_a_run_of_faults_slows_it_down(jobs, mam):
    queue(jobs, *"abcde")
    status, _, err = mam("work", "--until-idle", "--worker-cmd", "false")
    assert (status, "3 faults in a row" in err) == (1, True)
    ends = [job.entered_at for job in jobs.jobs()]
    starts = [jobs.history(id)[0].at for id in "abcde"]
    assert (starts[3] - ends[2]).total_seconds() >= 1
    assert (starts[4] - ends[3]).total_seconds() >= 2


def test_its_own_lack_of_descriptors_fails_no_job(jobs):
    queue(jobs, *"abcdefghijkl")
    argv = ["sh", "-c", 'ulimit -n 64; exec "$@"', "sh", *MAM, "work", "--until-idle", "-c", "12"]
    argv += ["--shared-folder", "--trust-exit-status", "--worker-cmd", "sleep 0.2"]
    ran = subprocess.run(argv, capture_output=True, text=True)
    assert "ulimit -n" in ran.stderr
    assert [job.state for job in jobs.jobs()] == ["completed"] * 12


def test_it_leaves_alone_what_is_not_its_work(jobs, mam):
    jobs.create(DEPLOY, "deploy", {"task": "Deploy"})
    result = {"task_id": "t", "head_sha": "1", "terminal_state": "completed"}
    policy = Policy(max_live=5, rate_per_min=5)
    Governor(jobs, policy).evaluate(result)
    Governor(jobs, policy, reserve=True).evaluate(result | {"head_sha": "2", "task": "Theirs"})
    ours = Governor(jobs, policy).evaluate(result | {"head_sha": "3", "task": "Ours"})
    assert mam("work", "--until-idle", "--worker-cmd", "echo done").status == 0
    assert [job.id for job in jobs.jobs() if job.version] == [ours.job_id]


def test_it_claims_nothing_while_a_daily_limit_is_spent(jobs, mam):
    queue(jobs, "a", "b")
    assert mam("limits", "--turns-per-day", "1").status == 0
    status, _, err = mam("work", "--until-idle", "--worker-cmd", "echo done")
    assert (status, "claiming nothing: 1 turn in the last 24 hours" in err) == (0, True)
    assert [job.state for job in jobs.jobs()] == ["completed", "pending"]
    assert "spent until" in mam("limits").out
    assert "spent until" not in mam("limits", "--turns-per-day", "0").out


def test_notify_gets_each_end_as_text_and_its_failure_affects_no_job(jobs, mam, here):
    jobs.create(id="a", data={"task": "$(touch owned) \x1b[2J"})
    jobs.create(id="b", data={"task": "x"}, needs=["a"])
    status, _, err = mam(
        "work", "--until-idle", "--worker-cmd", "false", "--notify", "sh -c 'cat >>told; exit 9'"
    )
    told = [json.loads(line) for line in (here / "told").read_text().splitlines()]
    assert [(job["id"], job["reason"]) for job in told] == [
        ("a", "agent_failed"),
        ("b", "dependency_failed"),
    ]
    assert told[0]["data"]["task"] == jobs.get("a").data["task"]
    assert (status, "status 9" in err, (here / "owned").exists()) == (1, True, False)


@pytest.mark.parametrize(
    "words",
    [["work", "--worker-cmd", "echo done"], ["govern", "run", "--follow", "--", "true"]],
    ids=["work", "govern"],
)
def test_a_running_process_stops_when_its_registry_is_replaced(jobs, here, words):
    jobs.close()
    with started(*words) as process:
        until(lambda: (here / "jobs" / "registry.db-shm").exists(), 60)
        time.sleep(0.5)  # for it to finish opening what it has found
        shutil.rmtree(here / "jobs")
        queue(anew := Registry(), "a")
        assert process.wait(60) == 2
        assert "was deleted or replaced" in process.stderr.read()
    assert anew.get("a").version == 0


def test_a_spawn_can_be_delegated_by_the_command_that_was_started_for_it(jobs, mam):
    assert (
        mam("govern", "submit", "--task-id", "t", "--head-sha", "1", "--state", "completed").status
        == 0
    )
    script = 'mam-fsm delegate Go --worker-cmd "echo done" --validate true --id "$MAM_JOB_ID"'
    with started("govern", "run", "--", "sh", "-c", script) as process:
        assert process.wait(60) == 0, process.stderr.read()
    [job] = jobs.jobs()
    assert [step.event for step in jobs.history(job.id)] == [
        "inject",
        "delivered",
        "review",
        "approve",
    ]
