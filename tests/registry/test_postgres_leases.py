"""Owners on PostgreSQL: leases, stopped clients, and fork."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from mam_fsm import JobFailed, JobFinished, Registry
from tests.registry.proxy import proxy_to
from tests.support import python, until

NOW = "date_part('epoch', clock_timestamp())"


@pytest.fixture
def location(cluster):
    return cluster.new_registry()


@pytest.fixture
def db(cluster, location, reg):
    with cluster.connect(location) as connection:
        yield connection


def lease_until(db, id):
    return db.execute("SELECT lease_until FROM jobs WHERE id = %s", (id,)).fetchone()[0]


def pass_time(db, moment):
    until(lambda: db.execute(f"SELECT {NOW} > %s", (moment,)).fetchone()[0])


def test_all_of_a_processes_leases_are_renewed_in_one_statement(location, db):
    reg = Registry(location, lease=5)
    with ExitStack() as stack:
        jobs = [stack.enter_context(reg.job()) for _ in range(50)]
        first = lease_until(db, jobs[-1].id)
        until(lambda: lease_until(db, jobs[-1].id) > first)
        writers = db.execute("SELECT DISTINCT xmin::text, cmin::text FROM jobs").fetchall()
        for job in jobs:
            job.send("fail")
    assert len(writers) == 1


def test_a_killed_owners_job_ends_when_its_lease_does(location, reg, db):
    code = """
        import sys, mam_fsm
        with mam_fsm.Registry(sys.argv[1], lease=2).job() as job:
            print(job.id)
            sys.stdin.read()
    """
    with python(code, location) as owner:
        id = owner.stdout.readline().strip()
    last = lease_until(db, id)
    job = reg.wait(id, timeout=30)
    assert job.reason == "owner_lost"
    assert last - 0.001 <= job.entered_at.timestamp() < last + 2


def test_a_lease_that_has_run_out_is_never_revived(location, db):
    lost = threading.Event()
    with pytest.raises(JobFailed, match="owner_lost"), Registry(location, lease=2).job() as job:
        job.ownership._on_lost.append(lost.set)  # on_end would also settle the job
        db.execute(f"UPDATE jobs SET lease_until = {NOW}")
        ended_at = lease_until(db, job.id)
        assert lost.wait(30)
        assert lease_until(db, job.id) == ended_at
        with pytest.raises(JobFinished):
            job.send("inject")


def test_leases_run_on_the_databases_clock_even_with_a_fake_one(location, db, clock):
    reg = Registry(location, clock=clock)
    with pytest.raises(JobFailed, match="owner_lost"), reg.job() as job:
        clock.advance(200)
        assert job.state == "pending"
        db.execute(f"UPDATE jobs SET lease_until = {NOW}")
    assert job.entered_at.timestamp() == clock.now


def test_one_locked_row_and_a_full_pool_do_not_starve_other_leases(location, db):
    reg = Registry(location, lease=3)
    stuck = reg.job().__enter__()
    with reg.job() as job, ThreadPoolExecutor(8) as threads:
        with db.transaction():
            db.execute("SELECT 1 FROM jobs WHERE id = %s FOR UPDATE", (stuck.id,))
            for _ in range(8):
                threads.submit(reg.note, stuck.id, "held up")
            pass_time(db, lease_until(db, job.id) + 0.5)
        job.send("fail", "by_choice")
    assert (job.reason, stuck.reason) == ("by_choice", "owner_lost")


def test_a_renewal_queues_for_a_row_that_is_never_found_unlocked(cluster, location, db):
    queued = "SELECT FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
    with Registry(location, lease=8).job() as job, cluster.connect() as onlooker:
        with db.transaction():
            [(before,)] = db.execute("SELECT lease_until FROM jobs FOR UPDATE")
            until(lambda: onlooker.execute(queued, (db.info.backend_pid,)).rowcount, timeout=10)
        until(lambda: lease_until(db, job.id) > before)
        job.send("fail", "by_choice")


def test_a_scope_that_was_thrown_away_stops_renewing(location, reg):
    id = Registry(location, lease=1).job().__enter__().id
    gc.collect()
    assert reg.wait(id, timeout=30).reason == "owner_lost"


def test_a_client_that_stops_in_a_transaction_loses_its_row(location, reg):
    job = reg.create()
    code = """
        import os, signal, sys, mam_fsm
        from mam_fsm.registry import changes
        reg, seen = mam_fsm.Registry(sys.argv[1], lease=3), []

        def work(tx):
            seen.append(changes.settled(tx, sys.argv[2]).state)
            if len(seen) == 1:
                print("locked")
                os.kill(os.getpid(), signal.SIGSTOP)

        reg.core.write(work)
        print(*seen)
    """
    with python(code, location, job.id) as client:
        assert client.stdout.readline() == "locked\n"
        assert reg.cancel(job.id).state == "cancelled"
        client.send_signal(signal.SIGCONT)
        assert client.stdout.readline() == "pending cancelled\n"


def test_a_client_that_stops_halfway_through_a_batch_loses_its_row(cluster, location, reg):
    job = reg.create()

    def stall(link, data):
        link.server.sendall(data[: data.rindex(b"halfway")])
        link.silent = True

    with proxy_to(cluster, location) as proxy, ThreadPoolExecutor() as threads:
        proxy.trap(b"halfway", stall)
        far = threads.submit(Registry(proxy.url, lease=600).send, job.id, "inject", "halfway")
        until(lambda: proxy.sprung)
        assert Registry(location, lease=3).cancel(job.id).version == 1
        proxy.links[0].cut()
        assert isinstance(far.exception(), JobFinished)


def test_a_forked_child_leaves_its_parents_connections_alone(location):
    code = """
        import gc, os, sys, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1])
        backend = lambda: reg.core.read(lambda tx: tx.query("SELECT pg_backend_pid()"))
        with reg.job() as job:
            before = backend()
            if os.fork() == 0:
                print(backend() != before, job.send("inject").state)
                reg.close()
                gc.collect()
                sys.exit()
            os.wait()
            print(backend() == before, job.send("delivered").state)
            job.send("complete")
    """
    with python(code, location) as parent:
        assert parent.stdout.read() == "True injecting\nTrue running\n"


def test_a_forked_child_keeps_neither_lease_nor_session_of_a_killed_parent(location, reg, db):
    code = """
        import os, sys, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1], lease=3)
        with reg.job(id="parent"):
            [(backend,)] = reg.core.read(lambda tx: tx.query("SELECT pg_backend_pid()"))
            if os.fork():
                sys.stdin.read()
            with reg.job(id="child") as job:
                print(backend)
                sys.stdin.read()
                job.send("fail", "by_choice")
            os._exit(0)
    """
    with python(code, location) as parent:
        backend = int(parent.stdout.readline())
        parent.kill()
        assert reg.wait("parent", timeout=30).reason == "owner_lost"
        assert not db.execute("SELECT FROM pg_stat_activity WHERE pid = %s", (backend,)).rowcount
    assert reg.wait("child", timeout=30).reason == "by_choice"
