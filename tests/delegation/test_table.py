"""`delegate` follows its table, whoever moves the job."""

import sys
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    CommandAgent,
    Edge,
    Limits,
    Report,
    State,
    Step,
    ask,
    delegate,
    job_lifecycle,
    unattended_lifecycle,
)
from mam_fsm.testing import ScriptedAgent
from mam_fsm.testing.fakes import pass_deadline
from tests.agents.panes import private_tmux
from tests.running.test_run import events, reaches
from tests.support import until

MAM = f"{sys.executable} -m mam_fsm"


def changed(*edges, states=(), without=()):
    base = job_lifecycle()
    kept = [edge for edge in base.edges if edge.event not in without]
    return attrs.evolve(base, states=[*base.states, *states], edges=[*kept, *edges])


def test_an_outside_revise_begins_the_next_round(reg):
    def reviewer(turn):
        if turn.round == 1:
            reg.send("j", "revise", detail="A person objects.")
            turn.stop.wait(30)
        return Report("approve")

    worker = ScriptedAgent()
    assert delegate(reg, "Go", worker=worker, reviewers=[reviewer], id="j").state == "completed"
    assert "A person objects." in worker.turns[1].prompt


def test_a_state_that_it_does_not_know_is_a_wait(reg):
    spec = changed(
        Edge("reviewing", "revise", "injecting", limit=0, otherwise="escalated"),
        Edge("escalated", "approve", "completed"),
        Edge("escalated", "complete", "completed"),
        states=[State("escalated", deadline=600)],
        without=["revise"],
    )
    worker = ScriptedAgent()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            delegate, reg, "Go", worker=worker, reviewers=[ScriptedAgent("no")], spec=spec, id="j"
        )
        assert not reaches(reg, "escalated").owned
        reg.send("j", "approve")
        assert (running.result(30).state, len(worker.turns)) == ("completed", 1)


def test_a_timeout_edge_back_is_another_try_in_the_same_round(timed, clock):
    def worker(turn):
        rounds.append(turn.round)
        if len(rounds) == 1:
            pass_deadline(clock, timed.get("j"))
            turn.stop.wait(30)
        return Report("done")

    rounds, spec = [], changed(Edge("running", "timeout", "injecting", limit=1, otherwise="error"))
    delegate(timed, "Go", worker=worker, spec=spec, id="j")
    assert (events(timed), rounds) == ("inject delivered timeout delivered complete", [1, 1])


@pytest.mark.parametrize("by", ["id", "scope"])
def test_a_job_that_is_handed_on_goes_on_from_its_round(reg, by):
    with reg.job(id="j") as job:
        ask(job, ScriptedAgent(), "Go")
        job.send("review"), job.send("revise", detail="Add a test.")
        job.send("delivered"), job.send("review", data={"result": "Added it."})
        job.release()
    worker, reviewer = ScriptedAgent(), ScriptedAgent("no", "yes")
    if by == "id":
        delegate(reg, "Go", worker=worker, reviewers=[reviewer], id="j")
    else:
        with reg.own("j") as job:
            delegate(job, "Go", worker=worker, reviewers=[reviewer])
    assert [turn.round for turn in (*reviewer.turns, *worker.turns)] == [2, 3, 3]
    assert "Added it." in reviewer.turns[0].prompt


def test_handlers_add_a_stage_or_replace_one(reg):
    spec = attrs.evolve(
        changed(Edge("planning", "planned", "pending"), states=[State("planning", 60)]),
        initial="planning",
    )
    own = {
        "planning": lambda visit: "planned",
        "reviewing": lambda visit: (
            Step("revise", detail="Shorter.") if visit.number == 1 else "approve"
        ),
    }
    worker = ScriptedAgent()
    delegate(reg, "Go", worker=worker, spec=spec, handlers=own, id="j")
    assert events(reg) == "planned inject delivered review revise delivered review approve"
    assert "Shorter." in worker.turns[1].prompt


def test_with_no_reviewer_a_job_in_review_is_never_approved(reg):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            delegate, reg, "Go", worker=ScriptedAgent(), handlers={"reviewing": WAIT}, id="j"
        )
        reaches(reg, "reviewing")
        reg.cancel("j")
        assert running.result(30).state == "cancelled"


def test_two_jobs_whose_panes_review_each_other_both_complete(reg, tmp_path):
    with private_tmux(tmp_path) as tmux, ThreadPoolExecutor() as pool:
        one, other = (tmux.scripted("--work", 1) for _ in range(2))
        pairs = [(one, other), (other, one)]
        jobs = [pool.submit(delegate, reg, "Go", worker=w, reviewers=[r]) for w, r in pairs]
        assert [job.result(90).state for job in jobs] == ["completed"] * 2


@pytest.mark.parametrize(
    "words",
    [
        "send complete",
        "status --set completed",
        "send review; {mam} send approve",
        "delegate Go --id $MAM_JOB_ID --worker-cmd 'echo done'",
    ],
)
def test_nothing_that_a_worker_sends_skips_the_validator(reg, tmp_path, words):
    script = f"cd /; {MAM} {words.format(mam=MAM)}; echo done"
    job = delegate(
        reg,
        "Go",
        worker=CommandAgent(["sh", "-c", script], tmp_path),
        validate=["false"],
        max_rounds=1,
    )
    assert job.reason == "limit"


def test_a_worker_may_still_give_its_job_up(reg, tmp_path):
    worker = CommandAgent(["sh", "-c", f"{MAM} cancel --reason pointless; sleep 60"], tmp_path)
    assert delegate(reg, "Go", worker=worker, validate=["true"]).reason == "pointless"


def test_the_checks_run_in_the_workers_folder_and_name_it(reg, tmp_path, monkeypatch):
    (checkout := tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "review").write_text("#!/bin/sh\ncat >prompt; test -e work && echo approve\n")
    (tmp_path / "review").chmod(0o755)
    with private_tmux(checkout) as tmux:
        (checkout / "work").touch()
        checks = {"reviewers": [CommandAgent(["./review"])], "validate": ["test", "-e", "work"]}
        assert delegate(reg, "Go", worker=tmux.scripted(), **checks).state == "completed"
    assert f"in the folder {checkout}" in (checkout / "prompt").read_text()


@pytest.mark.parametrize(
    ("role", "story"),
    [
        ("worker", "inject delivered usage_limit timeout inject delivered review approve"),
        ("reviewer", "inject delivered review usage_limit timeout approve"),
    ],
)
@pytest.mark.parametrize("retry_in", [None, 7200])
def test_a_usage_limit_pauses_the_job_with_no_round_spent(timed, clock, role, story, retry_in):
    team = {"worker": ScriptedAgent(), "reviewer": ScriptedAgent()}
    team[role] = ScriptedAgent(AgentError("usage_limit", "Later.", retry_in), "yes")
    with ThreadPoolExecutor(1) as pool:
        options = {"reviewers": [team["reviewer"]], "spec": unattended_lifecycle(1), "id": "j"}
        running = pool.submit(delegate, timed, "Go", worker=team["worker"], **options)
        paused = reaches(timed, "paused" if role == "worker" else "review_paused")
        assert (paused.deadline_at.timestamp() - clock.now, paused.owned) == (
            retry_in or 5,
            False,
        )
        pass_deadline(clock, paused)
        assert running.result(30).state == "completed"
    assert events(timed) == story
    assert [(turn.round, turn.resumes) for turn in team[role].turns] == [(1, None), (1, "pause")]


@pytest.mark.parametrize("role", ["worker", "reviewer"])
@pytest.mark.parametrize(
    ("waits", "stays", "end"),
    [
        (None, [5, 10, 20, 40, 80, 160, 320, 640, 1280, 1800, 1800], ("completed", None)),
        (2, [5, 10], ("error", "usage_limit")),
    ],
    ids=["by default", "past their limit"],
)
def test_pauses_back_off_and_spend_no_round(timed, clock, pool, role, waits, stays, end):
    team = {"worker": ScriptedAgent(), "reviewer": ScriptedAgent()}
    team[role] = ScriptedAgent(*[AgentError("usage_limit", "Later.")] * 11, "yes")
    options = {"reviewers": [team["reviewer"]], "spec": unattended_lifecycle(1, waits=waits)}
    running = pool.submit(delegate, timed, "Go", worker=team["worker"], id="j", **options)
    for stay in stays:
        paused = reaches(timed, "paused" if role == "worker" else "review_paused")
        assert (paused.deadline_at - paused.entered_at).total_seconds() == pytest.approx(stay)
        pass_deadline(clock, paused)
        until(lambda paused=paused: timed.get("j").version > paused.version)
    job = running.result(30)
    assert (job.state, job.reason) == end
    assert [turn.round for turn in team[role].turns] == [1] * (len(stays) + 1)


@pytest.mark.parametrize(
    ("role", "timeouts", "state", "story"),
    [
        ("worker", 1, "completed", "inject delivered timeout inject delivered review approve"),
        ("worker", 2, "error", "inject delivered timeout inject delivered timeout"),
        ("reviewer", 1, "completed", "inject delivered review timeout approve"),
        ("reviewer", 2, "error", "inject delivered review timeout timeout"),
    ],
)
def test_an_unattended_timeout_gets_one_more_try(timed, clock, role, timeouts, state, story):
    def slow(turn):
        rounds.append(turn.round)
        if len(rounds) <= timeouts:
            pass_deadline(clock, timed.get("j"))
            turn.stop.wait(30)
        return ScriptedAgent()(turn)

    rounds, team = [], {"worker": ScriptedAgent(), "reviewer": ScriptedAgent(), role: slow}
    options = {"reviewers": [team["reviewer"]], "spec": unattended_lifecycle(1), "id": "j"}
    job = delegate(timed, "Go", worker=team["worker"], **options)
    assert (job.state, events(timed), rounds) == (state, story, [1, 1])
    assert job.reason == ("timeout" if state == "error" else None)


def test_a_daily_limit_pauses_the_job_until_the_day_has_room(timed, clock):
    timed.set_limits(Limits(turns_per_day=1))
    delegate(timed, "Yesterday", worker=ScriptedAgent())
    clock.advance(80_000)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            delegate, timed, "Go", worker=ScriptedAgent(), spec=unattended_lifecycle(), id="j"
        )
        paused = reaches(timed, "paused")
        assert (paused.reason, paused.deadline_at.timestamp() - clock.now) == ("daily_limit", 6400)
        pass_deadline(clock, paused)
        assert running.result(30).state == "completed"
