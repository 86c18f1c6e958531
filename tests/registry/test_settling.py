"""Deadlines and lost owners, applied by whoever looks next."""

from datetime import timedelta

import pytest

from mam_fsm import Edge, JobFinished, Registry, RegistryError, Spec, State, job_lifecycle, verify
from mam_fsm.registry import changes, rows
from tests.properties.owners import die
from tests.registry.support import SPENT, stored
from tests.support import python, until

RETRYING = Spec(
    "retrying",
    initial="try",
    states=[State("try", 10), State("ok", outcome="success"), State("bad", outcome="failure")],
    edges=[
        Edge("try", "go", "ok"),
        Edge("try", "timeout", "try", limit=2, otherwise="bad"),
        Edge("*", "fail", "bad"),
    ],
)


def test_timeout_is_recorded_once_and_stamped_when_it_fell_due(location, clock):
    with Registry(location, clock=clock) as reg:
        new = reg.create(job_lifecycle(pending=10))
    for step, state in ((6, "pending"), (14, "error"), (50, "error")):
        clock.advance(step)
        with Registry(location, clock=clock) as reg:
            assert reg.get(new.id).state == state
            history = reg.history(new.id)
    assert [(h.event, h.reason, h.detail, h.at) for h in history] == [
        ("timeout", "timeout", "still pending after 10s", new.created_at + timedelta(seconds=10))
    ]


def test_chain_of_timeouts_ends_at_the_worst_case_however_late_anyone_looks(timed, clock):
    new = timed.create(RETRYING)
    clock.advance(1e6)
    job = timed.get(new.id)
    assert (job.state, job.reason) == ("bad", "timeout")
    assert (job.entered_at - job.created_at).total_seconds() == verify(RETRYING).worst_case
    assert [(h.at - new.created_at).seconds for h in timed.history(new.id)] == [10, 20, 30]


def test_success_reported_at_the_deadline_is_late_and_the_timeout_is_stored(timed, clock):
    id = timed.create(RETRYING).id
    clock.advance(30)
    with pytest.raises(JobFinished, match="timeout"):
        timed.send(id, "go")
    clock.advance(-30)
    assert timed.get(id).state == "bad"


def test_every_kind_of_read_settles(timed, clock):
    reads = [
        timed.get,
        timed.history,
        timed.notes,
        timed.wait,
        lambda id: timed.jobs(),
        lambda id: timed.sweep(),
        lambda id: list(timed.follow(timeout=0)),
    ]
    for read in reads:
        id = timed.create().id
        clock.advance(300)
        read(id)
        clock.advance(-300)
        assert timed.get(id).reason == "timeout"


def test_job_outlives_the_code_that_defined_its_spec(timed, location, clock):
    code = """
        import sys
        from mam_fsm import Edge, Registry, Spec, State
        spec = Spec("gone", initial="a",
            states=[State("a", 7), State("b", outcome="success"), State("c", outcome="failure")],
            edges=[Edge("a", "x", "b"), Edge("*", "timeout", "c"), Edge("*", "fail", "c")])
        reg = Registry(sys.argv[1], clock=lambda: float(sys.argv[2]))
        reg.create(spec, "one"), reg.create(spec, "two")
    """
    with python(code, location, clock()) as process:
        assert process.wait(60) == 0
    assert (timed.cancel("one").state, timed.spec("one").name) == ("c", "gone")
    clock.advance(7)
    assert timed.get("two").reason == "timeout"


ORPHANS = """
    import contextlib, os, sys, mam_fsm
    reg = mam_fsm.Registry(sys.argv[1], lease=2, clock=lambda: float(sys.argv[3]))
    with contextlib.ExitStack() as stack:
        for n in range(int(sys.argv[2])):
            reg.create(id=f"j{n}")
            stack.enter_context(reg.claim())
        os._exit(0)
"""


def orphan(reg, location, count, clock):
    """Leave jobs whose owner is gone, without settling them."""
    with python(ORPHANS, location, count, clock()) as process:
        assert process.wait(60) == 0
    sql = "SELECT owner, lease_until FROM jobs"
    until(lambda: reg.core.read(lambda tx: all(tx.lost_at(*row) for row in tx.query(sql))))


def test_next_reader_settles_the_orphans_that_a_failed_reader_left(
    timed, location, clock, monkeypatch
):
    orphan(timed, location, 50, clock)
    write, budget = timed.core.store.write, iter(range(25))

    def failing(work):
        if next(budget, None) is None:
            raise RegistryError("disk full")
        return write(work)

    with monkeypatch.context() as patch, pytest.raises(RegistryError):
        patch.setattr(timed.core.store, "write", failing)
        timed.jobs()
    assert len(timed.sweep()) == 25
    assert {(job.reason, job.version, job.owned) for job in timed.jobs()} == {
        ("owner_lost", 1, False)
    }


def test_lost_owner_found_after_the_deadline_does_not_stretch_the_jobs_life(timed, location, clock):
    orphan(timed, location, 1, clock)
    clock.advance(10_000)
    job = timed.get("j0")
    assert job.entered_at - job.created_at == timedelta(seconds=300)
    assert (job.reason, job.detail) == ("timeout", "still pending after 5m, and its owner is gone")


@pytest.mark.parametrize(
    ("asked", "states"), [({}, ["error"]), ({"live": True}, []), ({"state": "pending"}, [])]
)
def test_job_that_is_overdue_when_its_commit_lands_is_not_listed_live(
    timed, location, clock, monkeypatch, asked, states
):
    with Registry(location, clock=lambda: clock() - 301) as slow:
        monkeypatch.setattr(timed.core, "settle_all", slow.create)
        assert [job.state for job in timed.jobs(**asked)] == states


@pytest.mark.parametrize(
    ("lost", "seconds", "reason", "detail"),
    [
        (False, 10, "timeout", "still a after 10s"),
        (True, 10, "timeout", "still a after 10s, and its owner is gone"),
        (True, 9, "owner_lost", "its owner went away while it was a"),
    ],
)
def test_settling_records_why_and_when_the_job_ended(timed, clock, lost, seconds, reason, detail):
    scope = timed.job(SPENT).__enter__()
    if lost:
        die(scope)
    clock.advance(seconds)
    job = timed.get(scope.id)
    assert (job.reason, job.detail, job.entered_at.timestamp()) == (reason, detail, clock.now)
    assert (job.owned, stored(timed, job.id).lease_until) == (False, None)
    scope.__exit__(ValueError, ValueError(), None)


def test_lease_that_ran_out_before_the_deadline_comes_first_however_late_anyone_looks(timed, clock):
    start = timed.create(id="j").created_at.timestamp()
    clock.advance(1000)

    def settle(tx):
        tx.lost_at = lambda owner, lease_until: lease_until
        return changes.settle(tx, rows.load(tx, "j")._replace(owner="me", lease_until=start + 15))

    row = timed.core.write(settle)
    assert (row.reason, row.entered_at) == ("owner_lost", start + 15)


def test_timeout_that_leads_to_a_live_state_gives_its_reason_too(timed, clock):
    again = Edge("a", "timeout", "a", limit=1, otherwise="bad")
    others = [edge for edge in SPENT.edges if edge.event != "timeout"]
    timed.create(Spec("patient", "a", SPENT.states, [again, *others]), "j")
    clock.advance(10)
    assert (timed.get("j").state, timed.get("j").reason) == ("a", "timeout")
