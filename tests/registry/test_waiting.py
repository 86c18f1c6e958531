"""Waiting for jobs, and following their transitions."""

import threading

import pytest

from mam_fsm import BadInput, JobNotFound, WaitTimeout, job_lifecycle
from mam_fsm.registry import watcher
from tests.support import python, until


def waiting(reg):
    until(lambda: reg.core.watcher._subscribers)


def test_wait_that_runs_out_leaves_the_job_untouched(reg):
    job = reg.create(id="j")
    for timeout in (0, 0.05):
        with pytest.raises(WaitTimeout, match="job j is still live"):
            reg.wait("j", timeout)
    assert reg.get("j") == job


@pytest.mark.parametrize("timeout", [-1, float("nan"), "5", True])
def test_bad_timeout_is_refused(reg, timeout):
    with pytest.raises(BadInput, match="timeout"):
        reg.wait(reg.create().id, timeout)


def test_waiter_is_woken_by_a_commit_elsewhere_and_by_a_deadline_not_by_the_poll(
    reg, location, pool, monkeypatch
):
    monkeypatch.setattr(watcher, "POLL", 600)
    waiter = pool.submit(reg.wait, reg.create(id="j").id, 60)
    waiting(reg)
    with python("import sys, mam_fsm; mam_fsm.Registry(sys.argv[1]).cancel('j')", location):
        assert waiter.result(30).state == "cancelled"
    brief = reg.create(job_lifecycle(pending=0.3))
    assert pool.submit(reg.wait, brief.id, 60).result(30).reason == "timeout"


def test_waiter_notices_a_clock_that_jumps(timed, clock, pool):
    waiter = pool.submit(timed.wait, timed.create().id, 60)
    waiting(timed)
    clock.advance(300)
    assert waiter.result(30).reason == "timeout"


def test_wait_any_gives_the_first_to_end_and_wait_all_keeps_the_order(reg, pool):
    ids = [reg.create().id for _ in range(3)]
    first, every = pool.submit(reg.wait_any, ids, 60), pool.submit(reg.wait_all, ids, 60)
    waiting(reg)
    reg.cancel(ids[2])
    assert first.result(30).id == ids[2]
    reg.cancel(ids[0])
    with pytest.raises(WaitTimeout):
        reg.wait_all(ids, 0.05)
    assert reg.wait_any(ids).id == ids[2]
    reg.cancel(ids[1])
    assert [job.id for job in every.result(30)] == ids


def test_waiting_for_nothing_or_for_an_unknown_job_answers_at_once(reg):
    live = reg.create().id
    assert reg.wait_all([]) == []
    with pytest.raises(BadInput, match="no job"):
        reg.wait_any([])
    for not_a_list in (live, 5):
        with pytest.raises(BadInput, match="list"):
            reg.wait_all(not_a_list)
    for wait in (reg.wait_any, reg.wait_all):
        with pytest.raises(JobNotFound):
            wait([live, "nobody"])


def test_watcher_thread_ends_when_nobody_waits(reg):
    before = set(threading.enumerate())
    with pytest.raises(WaitTimeout):
        reg.wait(reg.create().id, 0.2)
    until(lambda: not any("watcher" in t.name for t in set(threading.enumerate()) - before))


def test_stream_goes_on_from_a_cursor_in_another_process(reg, location):
    reg.send(reg.create(id="a").id, "inject")
    reg.cancel(reg.create(id="b").id)
    first, second = reg.follow(timeout=0)
    assert (first, second) == (*reg.history("a"), *reg.history("b"))
    code = """
        import sys, mam_fsm
        for step in mam_fsm.Registry(sys.argv[1]).follow(int(sys.argv[2])):
            print(step.job_id, step.dst)
    """
    with python(code, location, first.cursor) as listener:
        assert listener.stdout.readline() == "b cancelled\n"
        reg.create(job_lifecycle(pending=0.2), "unseen")
        assert listener.stdout.readline() == "unseen error\n"


def test_cursor_is_not_used_again_after_pruning(reg):
    reg.cancel(reg.create().id)
    cursor = reg.cursor()
    reg.prune(0)
    job = reg.cancel(reg.create().id)
    assert [step.job_id for step in reg.follow(cursor, timeout=0)] == [job.id]


def test_stream_of_one_job_ends_with_it(reg, pool):
    id = reg.create().id
    story = pool.submit(lambda: [step.dst for step in reg.follow(job=id)])
    reg.cancel(reg.create().id)
    reg.send(id, "inject")
    reg.send(id, "fail")
    assert story.result(30) == ["injecting", "error"]
    assert list(reg.follow(reg.cursor(), job=id)) == []


def test_stream_reads_past_one_batch(reg, monkeypatch):
    monkeypatch.setattr("mam_fsm.registry.rows.BATCH", 2)
    ids = [reg.cancel(reg.create().id).id for _ in range(5)]
    assert [step.job_id for step in reg.follow(timeout=0)] == ids
    assert reg.prune(0) == 5


def test_listener_that_stalls_or_fails_cannot_affect_a_job(reg):
    with reg.job() as job, job.on_end(lambda: 1 / 0):
        job.send("inject")
        stalled = reg.follow()
        assert next(stalled).dst == "injecting"
        job.send("delivered")
        job.send("complete")
        with pytest.raises(ZeroDivisionError):
            stalled.throw(ZeroDivisionError)
    assert reg.wait(job.id).state == "completed"
