"""Parents, dependencies and origins."""

import random
import threading
from contextlib import suppress

import pytest

from mam_fsm import (
    BadInput,
    Governor,
    InvalidTransition,
    JobExists,
    JobFinished,
    JobNotFound,
    Policy,
    Registry,
    WaitTimeout,
    delegate,
    job_lifecycle,
    unattended_lifecycle,
)
from mam_fsm.registry import changes, claiming, creating, rows
from mam_fsm.registry.rules import Message
from mam_fsm.testing import ScriptedAgent
from tests.properties.families import assert_family_rules
from tests.registry.support import SPENT, said, stored
from tests.registry.test_settling import RETRYING
from tests.support import python, until


def complete(reg, id):
    for event in ("inject", "delivered", "complete"):
        reg.send(id, event)


def ends(reg):
    return {job.id: job.reason or job.state for job in reg.jobs()}


def test_children_are_cancelled_when_their_parent_ends_however_well(timed):
    timed.create(id="p")
    timed.create(id="c", parent="p")
    timed.create(id="g", parent="c")
    assert [(job.id, job.parent, job.origin) for job in timed.jobs(parent="p")] == [("c", "p", "p")]
    complete(timed, "p")
    assert ends(timed) == {"p": "completed", "c": "parent_ended", "g": "parent_ended"}
    with pytest.raises(JobFinished, match="cannot take a child"):
        timed.create(parent="p")


def test_looking_at_a_grandchild_applies_its_grandparents_deadline_at_its_instant(timed, clock):
    top = timed.create(job_lifecycle(pending=10), "p")
    timed.create(id="c", parent="p")
    timed.create(job_lifecycle(pending=5), "early", parent="c")
    timed.create(job_lifecycle(pending=20), "late", parent="c")
    clock.advance(1000)
    assert (timed.get("late").reason, timed.get("late").entered_at) == (
        "parent_ended",
        top.deadline_at,
    )
    assert timed.get("early").reason == "timeout"


def test_a_job_waits_for_all_that_it_needs(timed):
    for id in "ab":
        timed.create(id=id)
        timed.send(id, "inject")
    assert timed.create(id="n", needs=["a", "b", "a"]).needs == ("a", "b")
    for id in "ab":
        with pytest.raises(WaitTimeout):
            timed.claim(0).__enter__()
        with pytest.raises(InvalidTransition, match="until the jobs that it needs"):
            timed.send("n", "inject")
        timed.send(id, "delivered"), timed.send(id, "complete")
    with timed.claim(0) as job:
        assert job.id == "n"
        job.send("cancel")


def test_a_failure_reaches_all_that_need_it_now_or_later(timed):
    timed.create(id="a")
    timed.create(id="b", needs=["a"])
    timed.create(id="c", needs=["b"])
    timed.cancel("a")
    timed.create(id="d", needs=["a"])
    assert ends(timed) == {"a": "cancelled", **dict.fromkeys("bcd", "dependency_failed")}
    assert timed.get("c").detail == "its dependency b ended as error (dependency_failed)"


@pytest.mark.parametrize(
    ("asked", "error", "says"),
    [
        ({"parent": "nobody"}, JobNotFound, "nobody, to be its parent"),
        ({"needs": ["p", "nobody"]}, JobNotFound, "nobody, to be needed"),
        ({"needs": "p"}, BadInput, "a list of job ids"),
        ({"parent": "c", "needs": ["c"]}, BadInput, "its own parent"),
        ({"parent": "c", "needs": ["p"]}, BadInput, "its own parent"),
        ({"parent": "c", "needs": ["after-p"]}, BadInput, "its own parent"),
        ({"parent": "c", "id": "p"}, JobExists, "exists already"),
    ],
)
def test_a_bad_relative_is_refused_and_nothing_is_stored(timed, asked, error, says):
    timed.create(id="p"), timed.create(id="c", parent="p"), timed.create(id="after-p", needs=["p"])
    before = timed.jobs()
    with pytest.raises(error, match=says):
        timed.create(**asked)
    assert timed.jobs() == before


def test_a_killed_parent_takes_its_children_along_and_wakes_their_waiters(reg, location):
    code = """
        import sys, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1], lease=1)
        with reg.job(id="p"):
            print(reg.create(id="c", parent="p").id)
            input()
    """
    with python(code, location) as owner:
        owner.stdout.readline()
        threading.Timer(0.2, owner.kill).start()
        assert reg.wait("c", 30).reason == "parent_ended"


def test_a_job_made_inside_another_has_it_as_origin_and_outlives_it(timed, monkeypatch, tmp_path):
    timed.create(id="top")
    monkeypatch.setenv("MAM_JOB_ID", "top")
    assert (timed.create(id="made").origin, timed.get("made").parent) == ("top", None)
    monkeypatch.setenv("MAM_REGISTRY_DIR", str(tmp_path / "another"))
    assert timed.create(id="stranger").origin is None
    timed.cancel("top")
    assert timed.get("made").outcome is None


def test_cancelling_a_tree_ends_descendants_of_ended_jobs_and_refuses_new_ones(timed, monkeypatch):
    timed.create(id="top")
    result = {"task_id": "t", "head_sha": "1", "terminal_state": "completed", "parent": "top"}
    spawn = Governor(timed).evaluate(result).job_id
    timed.create(id="below", parent=spawn)
    complete(timed, "top")
    assert timed.cancel("top", tree=True).state == "completed"
    assert [job.state for job in timed.jobs()] == ["completed", "cancelled", "cancelled"]
    monkeypatch.setenv("MAM_JOB_ID", "below")
    with pytest.raises(JobFinished, match="its tree was cancelled"):
        timed.create()
    refusal = Governor(timed, Policy(rate_per_min=9)).evaluate(result | {"head_sha": "2"})
    assert (refusal.decision, refusal.gate) == ("BLOCK", "loop")


def test_prune_keeps_what_a_live_job_is_tied_to(timed, monkeypatch):
    for id in ("root", "needed", "alone"):
        timed.create(id=id)
    monkeypatch.setenv("MAM_JOB_ID", "root")
    timed.create(id="ended-kin"), timed.create(id="live", needs=["needed"])
    for id in ("root", "needed", "alone", "ended-kin"):
        complete(timed, id)
    assert timed.prune(0) == 1
    timed.cancel("root", tree=True)
    assert timed.prune(0) == 4
    assert timed.core.read(lambda tx: tx.query("SELECT * FROM links")) == []


@pytest.mark.parametrize("shape", ["chain", "fan", "chain of needs"])
def test_a_family_deeper_than_the_stack_settles(tmp_path, clock, shape):
    def fill(tx):
        for n in range(1, 1500):
            above = "0" if shape == "fan" else str(n - 1)
            tie = {"needs": [above]} if "needs" in shape else {"parent": above}
            creating.create(tx, creating.NewJob.of(id=str(n), **tie))

    with Registry(tmp_path, clock=clock) as reg:
        reg.create(job_lifecycle(pending=1), "0")
        reg.core.write(fill)
        clock.advance(2)
        assert reg.get("1499").outcome is not None
        assert reg.core.read(lambda tx: tx.query("SELECT 1 FROM jobs WHERE outcome IS NULL")) == []


def a_random_day(reg, clock, seed, watch):
    rng, ids = random.Random(seed), []
    for n in range(25):
        with suppress(InvalidTransition, BadInput):
            if not ids or rng.random() < 0.55:
                ties = {
                    "parent": rng.choice([None, *ids]),
                    "needs": rng.sample(ids, min(len(ids), rng.randint(0, 2))),
                }
                ids.append(
                    reg.create(
                        job_lifecycle(pending=10 + rng.random() * 90), f"{seed}-{watch}-{n}", **ties
                    ).id
                )
            elif rng.random() < 0.8:
                complete(reg, rng.choice(ids))
            else:
                reg.cancel(rng.choice(ids), tree=rng.random() < 0.5)
    for _ in range(100):
        clock.advance(1)
        if watch:
            reg.sweep()
    rng.shuffle(ids)
    return [(job.reason, job.entered_at - job.created_at) for job in map(reg.get, ids)]


@pytest.mark.parametrize("seed", range(6))
def test_families_keep_their_rules_and_end_alike_watched_or_not(timed, clock, seed):
    assert a_random_day(timed, clock, seed, watch=True) == a_random_day(
        timed, clock, seed, watch=False
    )
    assert_family_rules(timed)


def test_children_that_are_made_while_their_parent_ends_do_not_survive_it(reg):
    def breed():
        with suppress(JobFinished):
            while True:
                reg.create(parent=reg.create(parent="p").id)

    reg.create(id="p")
    threads = [threading.Thread(target=breed) for _ in range(3)]
    for thread in threads:
        thread.start()
    until(lambda: len(reg.jobs(parent="p")) > 10)
    reg.cancel("p")
    for thread in threads:
        thread.join()
    assert reg.jobs(live=True) == []


def test_a_retry_has_the_task_and_objections_and_needs_the_retries(timed, clock):
    timed.create(job_lifecycle(max_rounds=1), "a", {"task": "Do it"})
    timed.create(id="b", needs=["a"])
    with pytest.raises(InvalidTransition, match="still live"):
        timed.retry("a")
    for event in ("inject", "delivered", "review"):
        timed.send("a", event, data={"result": "old"})
    timed.send("a", "revise", detail="Add a test.")
    with pytest.raises(InvalidTransition, match="retry that first"):
        timed.retry("b")
    again = timed.retry("a")
    assert (again.id, timed.spec(again.id)) == ("a-r1", timed.spec("a"))
    assert (again.data, again.retry_of) == ({"task": "Do it", "result": "old"}, "a")
    assert timed.retry("b").needs == ("a-r1",)
    with pytest.raises(JobExists, match="its retry is a-r1"):
        timed.retry("a")
    assert timed.retry(timed.cancel("a-r1").id).id == "a-r2"
    worker = ScriptedAgent("no")
    delegate(timed, "Do it", worker=worker, id="a-r2")
    timed.retry("a-r2"), timed.cancel("a-r3"), clock.advance(100)
    timed.retry("a-r3"), timed.cancel("a-r4"), timed.prune(50)
    delegate(timed, "Do it", worker=worker, id=timed.retry("a-r4").id)
    assert ["Add a test." in turn.prompt for turn in worker.turns] == [True, True]


def test_claim_can_choose_a_spec(timed):
    timed.create(id="plain"), timed.create(unattended_lifecycle(), "night")
    with timed.claim(0, spec="unattended") as job:
        assert job.id == "night"
        job.send("cancel")


def test_a_retry_names_its_job_and_inherits_its_memo_and_priority(timed):
    timed.cancel(timed.create(id="a", priority=3).id)
    timed.core.write(lambda tx: tx.execute("""UPDATE jobs SET memo = '{"x":1}'"""))
    assert (timed.get("a").retry_of, timed.retry("a").retry_of) == (None, "a")
    row = timed.core.current("a-r1")
    assert (row.memo, row.priority) == ('{"x":1}', 3)


def test_claims_take_the_highest_priority_first_and_then_the_oldest(timed):
    priorities = {"a": 0, "b": -1, "c": 2, "d": 0, "e": 2, "f": 1}
    for id, priority in priorities.items():
        timed.create(unattended_lifecycle() if id in "de" else None, id, priority=priority)
    waiting = timed.core.read(lambda tx: list(claiming.waiting(tx, claiming.at_its_start(None))))
    assert "".join(row.id for row in waiting) == "cefadb"
    with timed.claim(0) as job:
        assert job.send("cancel").id == "c"


def test_a_job_cannot_succeed_before_what_it_needs(timed):
    timed.create(SPENT, "j", needs=[timed.create().id])
    assert said(InvalidTransition, lambda: timed.send("j", "finish")) == (
        'job j: cannot "finish" until the jobs that it needs have succeeded'
    )


def test_a_childs_own_deadline_wins_a_tie_with_its_parents(timed, clock):
    timed.create(id="j")
    timed.create(id="child", parent="j")
    clock.advance(300)
    assert (timed.get("j").reason, timed.get("child").reason) == ("timeout", "timeout")


def test_reading_a_family_writes_only_to_pass_on_an_end(timed, monkeypatch):
    timed.create(id="j")
    timed.create(id="child", parent="j")
    timed.cancel(timed.create(id="ended").id)
    writes, write = [], timed.core.write
    with monkeypatch.context() as patched:
        patched.setattr(timed.core, "write", lambda work: writes.append(work) or write(work))
        assert [timed.get(id).outcome for id in ("j", "child", "ended")][:2] == [None, None]
    assert writes == []

    # Release 0.2 stores an end without passing it on.
    timed.core.write(
        lambda tx: changes.take_step(tx, rows.load(tx, "j"), Message("cancel"), tx.now)
    )
    timed.get("j")
    assert stored(timed, "child").reason == "parent_ended"


def test_a_parents_step_returns_its_row_as_stored(timed):
    timed.create(id="j")
    timed.create(parent="j")
    for event in ("inject", "cancel"):
        assert timed.core.step("j", Message(event)) == stored(timed, "j")


@pytest.mark.parametrize(
    ("tie", "event", "reason", "detail"),
    [
        ({"parent": "j"}, "finish", "parent_ended", "its parent j ended as ok"),
        ({"needs": ["j"]}, "fail", "dependency_failed", "its dependency j ended as bad"),
    ],
    ids=["parent", "needs"],
)
def test_a_dependent_says_whose_end_ended_it_though_its_edge_is_used_up(
    timed, tie, event, reason, detail
):
    timed.create(SPENT, "j"), timed.create(SPENT, "dependent", **tie)
    timed.send("j", event)
    job = timed.get("dependent")
    assert (job.reason, job.detail.removesuffix(" (out of tries)")) == (reason, detail)


def test_a_child_outlasts_its_parents_timeouts_until_the_one_that_ends_it(timed, clock):
    timed.create(RETRYING, "j"), timed.create(id="child", parent="j")
    clock.advance(10)
    assert (timed.get("child").outcome, stored(timed, "j").version) == (None, 1)
    clock.advance(20)
    assert timed.get("child").reason == "parent_ended"


def test_a_sweep_returns_all_that_a_parents_timeout_ended_and_no_other(timed, clock):
    timed.create(job_lifecycle(pending=10), "j")
    for id, parent in [("gone", "j"), ("first", "j"), ("second", "j"), ("grandchild", "second")]:
        timed.create(id=id, parent=parent)
    timed.cancel("gone")
    clock.advance(10)
    assert {job.id for job in timed.sweep()} == {"j", "first", "second", "grandchild"}


def test_reading_a_job_with_no_ties_settles_no_other(timed, clock):
    timed.create(job_lifecycle(pending=10), "j"), timed.create(parent="j"), timed.create(id="alone")
    clock.advance(10)
    assert (timed.get("alone").version, stored(timed, "j").version) == (0, 0)
