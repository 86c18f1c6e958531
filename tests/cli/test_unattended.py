"""Each row of the unattended lifecycle, with real processes and real tmux."""

import re
import signal

import pytest

from mam_fsm import unattended_lifecycle
from tests.cli.shell import reaches, started
from tests.cli.test_working import GATED
from tests.running.test_run import events
from tests.support import until


def queue(reg, *ids, **options):
    for id in ids:
        reg.create(unattended_lifecycle(**options), id, {"task": f"Task {id}"})


def loses_its_owner(reg, id):
    """Wait until a death is on record, and return the state that it left the job in."""
    until(lambda: not reg.get(id).owned, 60)
    return reg.get(id).state


def is_taken(reg, id):
    until(lambda: reg.get(id).owned, 60)


def on(tmux, *panes, role="--worker"):
    return [word for pane in panes for word in (role, pane.target)] + ["--socket", tmux.socket]


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name
)
def test_a_panes_turn_is_picked_up_and_its_prompt_is_not_sent_again(jobs, tmux, mam, number):
    pane, another = tmux.misbehaving("works-until-go"), tmux.scripted()
    words = ["delegate", "Go", "--spec", "unattended", "--id", "j"]
    with started(*words, *on(tmux, pane)) as first:
        reaches(jobs, "j", "running")
        first.send_signal(number)
        assert first.wait(60) == -number
    assert loses_its_owner(jobs, "j") == "running"
    refused = mam(*words, *on(tmux, another))
    assert (refused.status, "in the middle of a turn" in refused.err) == (3, True)
    assert re.search(
        r"waits    for an owner that has pane %.* to take it over", mam("show", "j").out
    )
    tmux.go()
    assert mam(*words, *on(tmux, pane)).status == 0
    assert events(jobs) == "inject delivered owner_lost complete"
    assert (len(tmux.prompts(pane)), tmux.logged(pane, "event")) == (1, [])


def test_a_pane_with_an_uncollected_turn_takes_no_other_job(jobs, tmux):
    busy, free = tmux.misbehaving("works-until-go"), tmux.scripted()
    queue(jobs, "j")
    with started("work", *on(tmux, busy)):
        reaches(jobs, "j", "running")
    assert loses_its_owner(jobs, "j") == "running"
    queue(jobs, "next")
    with started("work", "--until-idle", *on(tmux, free)) as elsewhere:
        assert elsewhere.wait(60) == 0
    assert (events(jobs), jobs.get("next").state) == ("inject delivered owner_lost", "completed")
    with started("work", *on(tmux, free, busy)):
        is_taken(jobs, "j")
        tmux.go()
        reaches(jobs, "j", "completed")
    assert [len(tmux.prompts(pane)) for pane in (busy, free)] == [1, 1]


def test_a_reviewers_turn_is_picked_up_too(jobs, tmux):
    reviewer = tmux.misbehaving("works-until-go")
    queue(jobs, "j")
    words = ["work", "--worker-cmd", "echo done", *on(tmux, reviewer, role="--reviewer")]
    with started(*words):
        until(lambda: [e for e in jobs.log("j") if e.kind == "delivery" and e.version == 3], 60)
    with started(*words):
        tmux.go()
        reaches(jobs, "j", "completed")
    assert events(jobs) == "inject delivered review owner_lost approve"
    assert len(tmux.prompts(reviewer)) == 1


def test_a_command_is_asked_again_and_told_that_it_was_interrupted(jobs, here):
    queue(jobs, "j")
    with started("work", "--worker-cmd", GATED):
        reaches(jobs, "j", "running")
    with started("work", "--worker-cmd", "grep -c interrupted", "--trust-exit-status"):
        reaches(jobs, "j", "completed")
    assert jobs.get("j").data["result"] == "1"


def test_a_prompt_that_may_have_reached_a_pane_is_not_sent_by_the_next_owner(jobs, tmux, mam):
    queue(jobs, "j")
    words = ["delegate", "Task j", "--id", "j", *on(tmux, tmux.scripted("--freeze"))]
    with started(*words):
        until(lambda: [e for e in jobs.log("j") if e.facts.get("saved", {}).get("report")], 60)
    assert loses_its_owner(jobs, "j") == "injecting"
    assert mam(*words).status == 1
    job = jobs.get("j")
    assert (job.state, job.reason, events(jobs)) == (
        "error",
        "owner_lost",
        "inject owner_lost fail",
    )
    assert "so it is not sent again" in job.detail
    assert [entry.kind for entry in jobs.log("j")].count("turn") == 1


def test_one_death_too_many_ends_the_job(jobs):
    queue(jobs, "j", takeovers=1)
    states = []
    for _ in range(2):
        with started("work", "--worker-cmd", GATED):
            is_taken(jobs, "j")
            reaches(jobs, "j", "running")
        states.append(loses_its_owner(jobs, "j"))
    assert (states, jobs.get("j").reason) == (["running", "error"], "owner_lost")


def test_a_kill_between_two_reviewers_pays_for_no_finished_review_twice(jobs, here, mam):
    def noting(name, then):
        return f"sh -c 'echo {name} >> asked; {then}'"

    queue(jobs, "j")
    words = [
        *("work", "--until-idle", "--worker-cmd", noting("worker", "echo done")),
        *("--reviewer-cmd", noting("quick", "echo approve")),
        *("--reviewer-cmd", noting("slow", "test -e go || sleep 600; echo approve")),
    ]
    with started(*words):
        until(lambda: [entry.kind for entry in jobs.log("j")].count("report") == 2, 60)
        until(lambda: "slow" in (here / "asked").read_text(), 60)
    assert loses_its_owner(jobs, "j") == "reviewing"
    (here / "go").touch()
    assert mam(*words).status == 0
    assert events(jobs) == "inject delivered review owner_lost approve"
    assert sorted((here / "asked").read_text().split()) == ["quick", "slow", "slow", "worker"]
    assert jobs.get("j").detail == "reviewer 1: approve\n\nreviewer 2: approve"


def test_a_death_in_pending_starts_that_state_again(jobs, mam):
    jobs.create(id="first")
    words = ["delegate", "Go", "--spec", "unattended", "--id", "j", "--worker-cmd", "echo done"]
    with started(*words, "--needs", "first"):
        reaches(jobs, "j", "pending")
    assert loses_its_owner(jobs, "j") == "pending"
    assert mam("status", "first", "--set", "completed").status == mam(*words).status == 0
    assert events(jobs) == "owner_lost inject delivered complete"


@pytest.mark.parametrize("when", ["dialog-in-turn", "dialog-at-start"])
def test_a_dialog_blocks_the_job_even_through_a_restart_and_nothing_is_typed(jobs, tmux, mam, when):
    pane = tmux.misbehaving(when)
    words = ["delegate", "Go", "--spec", "unattended", "--id", "j", *on(tmux, pane)]
    with started(*words):
        reaches(jobs, "j", "blocked")
        assert "Yes, proceed" in jobs.get("j").detail
    assert loses_its_owner(jobs, "j") == "blocked"
    assert "j waits for a person to answer a dialog in pane %" in mam("report").out
    with started(*words) as second:
        is_taken(jobs, "j")
        tmux.go()
        assert second.wait(60) == 0
    assert (len(tmux.prompts(pane)), tmux.logged(pane, "dialog_key")) == (1, [])
    assert jobs.spec("j") == unattended_lifecycle(reviewers=0)
    assert "refusal" not in [entry.kind for entry in jobs.log("j")]


@pytest.mark.parametrize(
    ("faults", "prompts"), [([], 2), (["goes-on-by-itself"], 1)], ids=["told", "by itself"]
)
def test_a_pane_at_its_limit_pauses_its_job_and_fails_no_other(jobs, tmux, faults, prompts):
    pane = tmux.misbehaving("limit-in-turn", *faults)
    queue(jobs, "j", "next")
    with started("work", "--until-idle", *on(tmux, pane)) as work:
        reaches(jobs, "j", "paused")
        tmux.go()
        assert work.wait(90) == 0
    assert [job.state for job in jobs.jobs()] == ["completed"] * 2
    assert events(jobs) == "inject delivered usage_limit timeout inject delivered complete"
    assert ["Task next" in prompt for prompt in tmux.prompts(pane)] == [False] * prompts + [True]
