"""`delegate` and `work` narrow a built-in lifecycle to their team, and its bound holds."""

import logging

import attrs
import pytest

from mam_fsm import (
    BadInput,
    Edge,
    InvalidTransition,
    Report,
    Require,
    SpecError,
    delegate,
    job_lifecycle,
    run,
    unattended_lifecycle,
    verify,
    work,
)
from mam_fsm.testing import ScriptedAgent
from tests.running.test_run import reaches

TASK = {"task": "T"}


def turns_started(reg, id):
    return sum(entry.kind == "turn" and entry.facts["name"] != "validate" for entry in reg.log(id))


def team(reviewers):
    return [ScriptedAgent() for _ in range(reviewers)]


@pytest.mark.parametrize("lifecycle", [job_lifecycle, unattended_lifecycle])
@pytest.mark.parametrize(
    ("reviewers", "validate", "checked"), [(0, None, False), (0, ["true"], True), (2, None, True)]
)
def test_a_new_job_and_a_stored_one_get_the_same_table(
    reg, lifecycle, reviewers, validate, checked
):
    checks = {"reviewers": team(reviewers), "validate": validate}
    reg.create(lifecycle(), "by-work", TASK)
    work(reg, workers=[ScriptedAgent()], until_idle=True, **checks)
    reg.create(lifecycle(), "by-id", TASK)
    delegate(reg, "T", worker=ScriptedAgent(), id="by-id", **checks)
    delegate(reg, "T", worker=ScriptedAgent(), id="new", spec=lifecycle(), **checks)
    with reg.job(lifecycle(), id="in-scope") as scope:
        delegate(scope, "T", worker=ScriptedAgent(), **checks)
    for job in reg.jobs():
        assert job.state == "completed"
        assert reg.spec(job.id) == lifecycle(reviewers=reviewers, checked=checked)


def test_a_job_that_is_always_sent_back_starts_just_its_bound(reg):
    def objects(turn):
        return Report("revise", "no")

    job = delegate(
        reg, "T", worker=ScriptedAgent(), reviewers=[objects, objects], validate=["true"]
    )
    assert job.reason == "limit"
    assert turns_started(reg, job.id) == verify(reg.spec(job.id)).worst_turns == 9


def test_nobody_can_complete_a_checked_job_in_mid_turn(reg, pool):
    def worker(turn):
        with pytest.raises(InvalidTransition, match='cannot "complete"'):
            pool.submit(reg.send, "j", "complete").result()
        return Report("done")

    job = delegate(reg, "T", id="j", worker=worker, validate=["false"], max_rounds=1)
    assert job.reason == "limit"


def test_with_handlers_the_table_is_checked_and_not_counted(reg):
    def review(visit):
        return [visit.ask(ScriptedAgent(), "Look", "reviewer").verdict for _ in range(3)][-1]

    options = {"worker": ScriptedAgent(), "handlers": {"reviewing": review}, "id": "j"}
    assert delegate(reg, "T", spec=job_lifecycle(), **options).state == "completed"
    assert reg.spec("j") == job_lifecycle(checked=True)
    reg.create(job_lifecycle(checked=True), "k", TASK)
    assert delegate(reg, "T", spec=job_lifecycle(), **options | {"id": "k"}).state == "completed"


def test_a_table_of_the_users_own_is_left_as_it_is(reg):
    def lenient(edge):
        return attrs.evolve(edge, otherwise="completed") if edge.event == "revise" else edge

    base = job_lifecycle()
    for own in (
        attrs.evolve(base, name="mine"),
        attrs.evolve(base, edges=[*base.edges, Edge("running", "skip", "completed")]),
        attrs.evolve(base, edges=[*base.edges, Edge("reviewing", "complete", "completed")]),
        attrs.evolve(base, edges=[lenient(edge) for edge in base.edges]),
        attrs.evolve(base, requires=[Require("delivered")]),
    ):
        job = delegate(reg, "T", worker=ScriptedAgent(), reviewers=team(1), spec=own)
        assert (job.state, reg.spec(job.id)) == ("completed", own)


def test_a_bound_that_the_user_gave_is_never_widened(reg, caplog):
    spec, worker = job_lifecycle(reviewers=1), ScriptedAgent()
    with pytest.raises(SpecError, match="1 turn in reviewing, which is too few for 2 reviewers"):
        delegate(reg, "T", worker=worker, reviewers=team(2), spec=spec)
    reg.create(spec, "j", TASK)
    with pytest.raises(BadInput, match="too few"):
        delegate(reg, "T", worker=worker, reviewers=team(2), id="j")
    work(reg, workers=[worker], reviewers=team(2), until_idle=True)
    assert "leaving job j alone: its table has 1 turn" in caplog.text
    assert (worker.turns, reg.get("j").version) == ([], 0)


def test_a_retry_is_counted_for_its_own_team_and_stays_checked(reg, caplog):
    delegate(reg, "T", id="j", worker=ScriptedAgent("no"), reviewers=team(1))
    retry = reg.retry("j")
    work(reg, workers=[ScriptedAgent()], until_idle=True)
    assert reg.get(retry.id).version == 0
    assert caplog.text.count('leaving job j-r1 alone: spec "lifecycle" has no "complete"') == 1
    work(reg, workers=[ScriptedAgent()], reviewers=team(2), until_idle=True)
    assert reg.get(retry.id).state == "completed"
    assert reg.spec(retry.id) == job_lifecycle(reviewers=2, checked=True)
    assert reg.spec("j") == job_lifecycle(reviewers=1, checked=True)


@pytest.mark.parametrize("first_run_by", ["delegate", "work"])
def test_a_retry_with_handlers_has_no_turns_of_the_first_team(reg, first_run_by):
    def review(visit):
        return [visit.ask(ScriptedAgent(), "Look", "reviewer").verdict for _ in range(3)][-1]

    def do(visit):
        visit.ask(ScriptedAgent(), "Go")
        return {"pending": "inject", "injecting": "delivered", "running": "review"}[visit.state]

    for id in ("j", "k"):
        if first_run_by == "work":
            reg.create(job_lifecycle(), id, TASK)
            work(reg, workers=[ScriptedAgent("no")], until_idle=True)
        else:
            delegate(reg, "T", id=id, worker=ScriptedAgent("no"))
    handlers = {"reviewing": review}
    job = delegate(reg, "T", id=reg.retry("j").id, worker=ScriptedAgent(), handlers=handlers)
    assert job.state == "completed"
    handlers |= dict.fromkeys(["pending", "injecting", "running"], do)
    assert run(reg, job_lifecycle(), handlers, id=reg.retry("k").id).state == "completed"


def test_a_retry_keeps_the_bound_that_the_user_gave(reg):
    spec = job_lifecycle(reviewers=1)
    delegate(reg, "T", id="j", worker=ScriptedAgent("no"), reviewers=team(1), spec=spec)
    with pytest.raises(BadInput, match="use 1 reviewer, or create the job from a table with"):
        delegate(reg, "T", id=reg.retry("j").id, worker=ScriptedAgent(), reviewers=team(2))


def test_the_way_out_for_a_larger_team_works(reg, pool):
    options = {"worker": ScriptedAgent("usage_limit"), "spec": unattended_lifecycle()}
    first = pool.submit(delegate, reg, "T", id="j", reviewers=team(1), **options)
    reaches(reg, "paused")
    with pytest.raises(BadInput, match="2 reviewers; use 1 reviewer, or cancel and retry"):
        delegate(reg, "T", id="j", worker=ScriptedAgent(), reviewers=team(2))
    reg.retry(reg.cancel("j").id)
    first.result(30)
    job = delegate(reg, "T", id="j-r1", worker=ScriptedAgent(), reviewers=team(2))
    assert job.state == "completed"


def test_a_table_with_no_turn_for_the_worker_is_refused(reg):
    base = job_lifecycle()
    states = [attrs.evolve(s, turns=1) if s.name == "running" else s for s in base.states]
    with pytest.raises(SpecError, match=r"0 turns in injecting, .* the worker; create the job"):
        delegate(reg, "T", worker=ScriptedAgent(), spec=attrs.evolve(base, states=states))
    assert list(reg.jobs()) == []


def test_a_job_that_has_begun_keeps_its_table(reg):
    reg.create(job_lifecycle(), "j", TASK)
    reg.send("j", "inject")
    assert (
        delegate(reg, "T", id="j", worker=ScriptedAgent(), reviewers=team(1)).outcome == "success"
    )
    assert reg.spec("j") == job_lifecycle()


def test_a_narrowed_job_keeps_its_needs_and_its_deadline(reg):
    reg.create(unattended_lifecycle(), "first", TASK)
    made = reg.create(unattended_lifecycle(running=10**6), "second", TASK, needs=["first"])
    seen = []

    def worker(turn):
        seen.append((turn.job_id, reg.get(turn.job_id).deadline_at))
        return Report("done")

    work(reg, workers=[worker], validate=["true"], until_idle=True)
    assert [id for id, _ in seen] == ["first", "second"]
    assert seen[1][1] <= made.deadline_at
    reg.prune(0)
    assert list(reg.jobs()) == []


def test_the_bounds_are_told_once(reg, caplog):
    caplog.set_level(logging.INFO, "mam_fsm")
    delegate(reg, "T", id="j", worker=ScriptedAgent(), reviewers=[ScriptedAgent("no", "yes")])
    [told] = [message for message in caplog.messages if "ends within" in message]
    assert told.startswith("job j ends within 4h 38m; starts at most 6 turns; succeeds only with")
