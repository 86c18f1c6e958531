"""An owner's steps are stored and refused just as anyone else's are."""

import gc
import itertools
import os
import weakref
from contextlib import suppress

import pytest

from mam_fsm import (
    BadInput,
    Edge,
    InvalidTransition,
    JobFailed,
    JobFinished,
    JobNotFound,
    Registry,
    Spec,
    StaleVersion,
    State,
)
from mam_fsm.registry import receipts, rows
from tests.properties.owners import die
from tests.registry.support import is_queued
from tests.support import interrupted

LOOPING = Spec(
    "looping",
    initial="a",
    states=[
        State("a", deadline=60),
        State("b", deadline=0.1 + 0.2 + 7),
        State("good", outcome="success"),
        State("bad", outcome="failure"),
    ],
    edges=[
        Edge("a", "go", "b"),
        Edge("b", "back", "a", limit=1, otherwise="bad"),
        Edge("b", "done", "good"),
        Edge("*", "timeout", "bad"),
        Edge("*", "fail", "bad"),
    ],
)
START = [("go", "why", "naïve ' ? $1", {"n": 1}), ("back",), ("go", None, "", {"m": [None]})]


def stored(reg, id):
    """Every column of a job, its history and its receipt, but for what names the job."""

    def read(tx):
        seq = rows.load(tx, id).seq
        [job] = tx.query("SELECT * FROM jobs WHERE seq = ?", (seq,))
        history = tx.query("SELECT * FROM history WHERE job = ? ORDER BY seq", (seq,))
        [receipt] = tx.query("SELECT * FROM receipts WHERE job_id = ?", (id,))
        owner_and_lease = [value is not None for value in job[10:12]]
        return job[2:10], owner_and_lease, job[12:], [row[2:] for row in history], receipt[1:]

    return reg.core.read(read)


@pytest.mark.parametrize("last", [("done",), ("back", "mine"), ("cancel",), ("fail", "r", "d")])
def test_an_owners_steps_store_what_anothers_would(timed, location, clock, last):
    other = Registry(location, clock=clock)
    with suppress(JobFailed), timed.job(LOOPING, "ours") as ours, timed.job(LOOPING, "theirs"):
        timed.core.write(lambda tx: [receipts.request(tx, id) for id in ("ours", "theirs")])
        for message in (*START, last):
            clock.advance(1.1)
            other.send("theirs", *message)
            assert ours.send(*message) == other.get("ours")
            assert stored(other, "ours") == stored(other, "theirs")
    assert other.get("ours").version == 4


def test_a_new_owned_job_is_stored_as_a_waiting_one_that_is_then_owned(reg):
    def timeless(id):
        row = reg.core.read(lambda tx: rows.load(tx, id))
        assert row.created_at == row.entered_at == row.deadline_at - 60
        assert row.lease_until is None or 15 <= row.lease_until - row.entered_at < 60
        assert rows.read_clocks(row) == [("state", row.state, row.deadline_at)]
        return row[2:7], row._replace(clocks=None)[12:]

    before = reg.now()
    reg.create(LOOPING, "usual", {"n": 1})
    with reg.job(LOOPING, "quick", {"n": 1}) as job, reg.own("usual") as usual:
        assert job.get() == reg.get("quick")
        assert before - 1e-6 <= job.created_at.timestamp() <= reg.now() + 1e-6
        assert timeless("quick") == timeless("usual")
        assert not is_queued(reg)
        job.send("fail"), usual.send("fail")


def test_an_owner_goes_on_from_where_another_has_moved_its_job(timed, location, clock):
    other = Registry(location, clock=clock)
    with timed.job(LOOPING) as job, timed.job(LOOPING) as second:
        other.send(job.id, "go", data={"theirs": 1})
        assert job.send("done", data={"ours": 2}).data == {"theirs": 1, "ours": 2}

        # It is in the same state again, with less of its limit left.
        other.send(second.id, "go"), other.send(second.id, "back")
        assert second.send("go").version == 3
        assert second.send("back", "limit").state == "bad"


@pytest.mark.parametrize(
    ("meanwhile", "refusal", "says"),
    [
        (lambda job, other, clock: other.send(job.id, "go"), StaleVersion, "b at version 1"),
        (lambda job, other, clock: other.cancel(job.id), JobFinished, "cancelled"),
        (lambda job, other, clock: clock.advance(60), JobFinished, "timeout"),
        (lambda job, other, clock: die(job), JobFinished, "owner_lost"),
        (lambda job, other, clock: other.cancel(job.id) and other.prune(0), JobNotFound, "no job"),
    ],
    ids=["moved", "ended", "overdue", "lost", "pruned"],
)
def test_an_owner_is_refused_for_what_befell_its_job(
    timed, location, clock, meanwhile, refusal, says
):
    with pytest.raises((JobFailed, JobNotFound)), timed.job(LOOPING) as job:
        meanwhile(job, Registry(location, clock=clock), clock)
        with pytest.raises(refusal, match=says):
            job.send("go", detail="too late", version=0)
    assert (
        timed.core.read(lambda tx: tx.query("SELECT * FROM history WHERE detail = 'too late'"))
        == []
    )


def test_an_owner_goes_on_after_a_refusal_and_after_anothers_step(reg, location):
    with reg.job(LOOPING) as job:
        with pytest.raises(InvalidTransition, match="allowed here: go"):
            job.send("done")
        job.send("go")
        Registry(location).send(job.id, "back")
        job.send("go")
        assert job.send("done").version == 4


def test_a_registry_keeps_nothing_of_a_scope_that_is_dropped(reg):
    scope = weakref.ref(reg.job().__enter__())
    gc.collect()
    assert scope() is None


@pytest.mark.parametrize("wrong", [1.8e12, -1e18, float("nan")])
def test_a_time_that_no_job_can_have_is_refused_and_never_stored(timed, clock, wrong):
    with timed.job(LOOPING) as job:
        right, clock.now = clock.now, wrong
        for call in (lambda: job.send("go"), timed.job().__enter__, timed.create):
            with pytest.raises(BadInput, match="clock must give epoch seconds, and gave"):
                call()
        clock.now = right
        assert [found.version for found in timed.jobs()] == [0]
        job.send("fail")


def test_a_forked_child_sees_that_its_parent_has_released_the_job(reg):
    released, releasing = os.pipe()
    with reg.job(LOOPING) as job:
        job.send("go")
        if (child := os.fork()) == 0:
            try:
                os.read(released, 1)
                os._exit(reg.send(job.id, "back").owned)
            finally:
                os._exit(2)
        job.release()
    os.write(releasing, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert is_queued(reg)
    os.close(released), os.close(releasing)


def test_ctrl_c_anywhere_in_an_owners_step_leaves_it_taken_once_or_not_at_all(reg):
    for point in itertools.count():
        with reg.job(LOOPING) as job:
            error = interrupted(lambda job=job: job.send("go"), point)
            job.send("fail")
        assert [step.event for step in reg.history(job.id)] in (["fail"], ["go", "fail"])
        if error is None:
            break
    assert point > 40
