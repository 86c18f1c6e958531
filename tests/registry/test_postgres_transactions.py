"""Locks, time, the order of the history, waking, and what it all costs the server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from mam_fsm import JobFailed, JobFinished, Registry, RegistryBusy, RegistryError, job_lifecycle
from mam_fsm.registry import changes, watcher
from mam_fsm.registry.postgres import pool
from mam_fsm.registry.postgres.connection import Connection
from tests.support import python, until


@pytest.fixture
def location(cluster):
    url = cluster.new_registry()
    return f"{url}&application_name={url.rpartition('=')[2]}"


@pytest.fixture
def db(cluster, location, reg):
    with cluster.connect(location) as connection:
        yield connection


@pytest.fixture
def backends(cluster, location):
    """The pids of the registry's connections that meet a condition."""

    def find(condition="true"):
        sql = f"SELECT pid FROM pg_stat_activity WHERE application_name = %s AND {condition}"
        return [pid for (pid,) in cluster.sql(sql, (location.rpartition("=")[2],))]

    return find


def test_claim_passes_over_a_job_that_is_locked(reg, db):
    first, second = reg.create(), reg.create()
    with db.transaction():
        db.execute("SELECT 1 FROM jobs WHERE id = %s FOR UPDATE", (first.id,))
        with reg.claim(timeout=0) as job:
            job.release()
    assert job.id == second.id


def test_a_deadline_that_passes_while_a_send_waits_for_the_row_comes_first(
    timed, clock, db, backends
):
    job = timed.create(job_lifecycle(pending=10))
    with ThreadPoolExecutor() as threads, db.transaction():
        db.execute("SELECT 1 FROM jobs FOR UPDATE")
        sent = threads.submit(timed.send, job.id, "inject")
        until(lambda: backends("wait_event_type = 'Lock'"))
        clock.advance(11)
    assert isinstance(sent.exception(), JobFinished)


def test_a_deadline_that_passes_while_an_owner_waits_for_its_row_comes_first(
    timed, clock, db, backends
):
    with pytest.raises(JobFailed, match="timeout"), timed.job(job_lifecycle(pending=10)) as job:
        with ThreadPoolExecutor() as threads, db.transaction():
            db.execute("SELECT 1 FROM jobs FOR UPDATE")
            sent = threads.submit(job.send, "inject")
            until(lambda: backends("wait_event_type = 'Lock'"))
            clock.advance(11)
        assert isinstance(sent.exception(), JobFinished)


def test_each_of_an_owners_steps_is_a_read_and_a_write(reg, monkeypatch):
    trips, run = [], Connection.run

    def counted(connection, statements):
        trips.append(threading.current_thread())
        return run(connection, statements)

    with reg.job() as job:
        monkeypatch.setattr(Connection, "run", counted)
        for event in ("inject", "delivered", "complete"):
            job.send(event)
    assert trips.count(threading.current_thread()) == 2 * 3


@pytest.mark.parametrize("lock", [lambda tx: tx.lock("x"), lambda tx: changes.settled(tx, "a")])
def test_time_is_read_again_once_a_lock_is_won(reg, backends, lock):
    reg.create(id="a")

    def follower(tx):
        early = tx.now
        lock(tx)
        return early, tx.now

    def leader(tx):
        lock(tx)
        tx.query("SELECT 1")
        following = threads.submit(reg.core.write, follower)
        until(lambda: backends("wait_event_type = 'Lock'"))
        return following, tx.query("SELECT date_part('epoch', clock_timestamp())")[0][0]

    with ThreadPoolExecutor() as threads:
        following, released = reg.core.write(leader)
    assert following.result()[1] > released


def test_a_deadlock_is_tried_again(location):
    reg = Registry(f"{location}&options=-cdeadlock_timeout%3D20")
    reg.create(id="a"), reg.create(id="b")
    both_hold_one, tries = threading.Barrier(2), []

    def lock_both(order):
        def work(tx):
            tries.append(order)
            changes.settled(tx, order[0])
            if tries.count(order) == 1:
                both_hold_one.wait()
            return changes.settled(tx, order[1]).id

        return reg.core.write(work)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lock_both, ["ab", "ba"])) == ["b", "a"]
    assert len(tries) > 2


def test_a_row_that_a_stranger_holds_is_reported_as_busy(location, db, monkeypatch):
    monkeypatch.setattr(pool, "BUSY_TIMEOUT", 0.2)
    reg = Registry(location, lease=3)
    job = reg.create()
    with db.transaction():
        db.execute("SELECT 1 FROM jobs FOR UPDATE")
        with pytest.raises(RegistryBusy, match="pg_stat_activity"):
            reg.cancel(job.id)
    assert reg.get(job.id) == job


def test_a_write_that_the_server_refuses_is_an_error_and_stores_nothing(reg, db):
    job = reg.create()
    db.execute("ALTER TABLE history ADD CONSTRAINT no_room CHECK (false)")
    with pytest.raises(RegistryError, match=r'"no_room"$'):
        reg.cancel(job.id)
    assert reg.get(job.id) == job


def test_using_the_registry_inside_its_own_transaction_is_refused(reg):
    with pytest.raises(RegistryBusy, match="middle of its own transaction"):
        reg.core.write(lambda tx: reg.jobs())
    assert reg.jobs() == []


@pytest.mark.parametrize("start", [1, 2**31 - 2, 2**40])
@pytest.mark.parametrize("commits", [True, False])
def test_follow_waits_for_a_transition_that_commits_late(reg, db, start, commits):
    db.execute(f"ALTER TABLE history ALTER seq RESTART {start}")
    slow, quick = reg.create(id="slow"), reg.create(id="quick")
    db.execute("BEGIN")
    db.execute(
        "INSERT INTO history (job, version, event, src, dst, at) VALUES (1, 1, 'e', 'a', 'b', 0)"
    )
    reg.send(quick.id, "inject"), reg.send(quick.id, "delivered")
    assert list(reg.follow(timeout=0)) == []
    cursor = reg.cursor()
    db.execute("COMMIT" if commits else "ROLLBACK")
    seen = [step.job_id for step in reg.follow(cursor, timeout=0)]
    assert seen == [slow.id] * commits + [quick.id] * 2


def test_a_waiter_is_woken_by_the_commit_even_after_losing_its_connection(
    reg, db, backends, monkeypatch
):
    monkeypatch.setattr(watcher, "POLL", 3600)
    job = reg.create(job_lifecycle(pending=3600))
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(reg.wait, job.id, 60)
        first = until(lambda: backends("query ^@ 'LISTEN' AND state = 'idle'"))
        db.execute("SELECT pg_terminate_backend(%s)", first)
        until(lambda: backends("query ^@ 'LISTEN' AND state = 'idle'") not in ([], first))
        reg.cancel(job.id)
        assert waiter.result(30).state == "cancelled"


def test_a_write_that_changes_nothing_wakes_nobody(reg, db, location):
    db.execute(f"LISTEN {location.rpartition('=')[2]}")
    heard = []
    db.add_notify_handler(heard.append)
    job = reg.create()
    reg.core.write(lambda tx: changes.settled(tx, job.id))
    db.execute("SELECT 1")
    assert len(heard) == 1


def test_a_thousand_waits_share_a_few_connections_and_leave_none(reg, backends):
    job = reg.create()
    with ExitStack() as stack, ThreadPoolExecutor(50) as threads:
        woken = [threading.Event() for _ in range(950)]
        for event in woken:
            stack.enter_context(reg.core.watcher.watch([job.id], event.set))
        waiters = [threads.submit(reg.wait, job.id, 60) for _ in range(50)]
        until(lambda: len(reg.core.watcher._subscribers) == 1000)
        with reg.own(job.id) as owned:
            assert len(backends()) <= pool.SIZE + 2
            owned.send("cancel")
        assert all(event.wait(30) for event in woken)
        assert {waiter.result().state for waiter in waiters} == {"cancelled"}
    until(lambda: reg.close() or not backends())


def test_sessions_that_are_long_gone_are_forgotten(reg, db):
    reg.create()
    db.execute("INSERT INTO sessions VALUES ('old', 1, NULL, now() - interval '8 days')")
    reg.sweep()
    assert db.execute("SELECT id = 'old' FROM sessions").fetchall() == [(False,)]


def test_ctrl_c_anywhere_leaves_the_registry_usable_and_no_lock_held(location, reg, backends):
    code = """
        import random, signal, sys, mam_fsm
        reg, chance = mam_fsm.Registry(sys.argv[1], lease=600), random.Random(1)
        reg.cancel(reg.create().id)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupted = 0
        for _ in range(100):
            job = reg.create()
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.002))
                reg.send(job.id, "inject"), reg.get(job.id), reg.cursor()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert reg.cancel(job.id).version == len(reg.history(job.id))
        print(interrupted)
        sys.stdin.read()
    """
    with python(code, location) as process:
        assert int(process.stdout.readline()) > 0
        until(lambda: not backends("state <> 'idle'"))
