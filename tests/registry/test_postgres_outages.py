"""Lost connections, lost answers and restarts."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mam_fsm import InvalidTransition, JobExists, JobFailed, JobFinished, Registry, RegistryError
from mam_fsm.registry.ownership import Phase
from mam_fsm.registry.rows import as_job
from tests.postgres import Cluster
from tests.registry.proxy import proxy_to
from tests.support import until

#: Sent with a commit, and with nothing before it.
DETAIL = "the-last-word"


@pytest.fixture
def location(cluster):
    return cluster.new_registry()


@pytest.fixture
def proxy(cluster, location):
    with proxy_to(cluster, location) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def mortal():
    with Cluster() as cluster:
        yield cluster


def lose_the_request(link, data):
    link.cut()


def lose_the_answer(link, data):
    link.server.sendall(data)
    link.server.recv(1)
    link.cut()


def swallow_the_request(link, data):
    link.silent = True


def swallow_the_answer(link, data):
    link.server.sendall(data)
    link.silent = True


every_loss = pytest.mark.parametrize(
    "fault", [lose_the_request, lose_the_answer, swallow_the_request, swallow_the_answer]
)


@every_loss
def test_a_commit_happens_once_whatever_is_lost(reg, proxy, fault):
    job = reg.create()
    with Registry(proxy.url, lease=3) as far:
        proxy.trap(DETAIL.encode(), fault)
        sent = far.send(job.id, "inject", detail=DETAIL)
    assert proxy.sprung
    assert sent == reg.get(job.id)
    assert [step.event for step in reg.history(job.id)] == ["inject"]


@every_loss
def test_an_owners_commits_happen_once_whatever_is_lost(reg, proxy, fault):
    proxy.trap(DETAIL.encode(), fault)
    with Registry(proxy.url, lease=6) as far, far.job(data={"task": DETAIL}) as job:
        assert [as_job(job.ownership.row)] == reg.jobs()
        proxy.trap(DETAIL.encode(), fault)
        assert job.send("fail", detail=DETAIL) == reg.get(job.id)
    assert proxy.sprung
    assert [step.event for step in reg.history(job.id)] == ["fail"]


def test_anothers_step_is_not_taken_for_an_owners_whose_answer_was_lost(reg, proxy):
    with Registry(proxy.url) as far, far.job() as job:
        reg.send(job.id, "inject", detail=DETAIL)
        proxy.trap(job.id.encode(), lose_the_answer)
        with pytest.raises(InvalidTransition, match="while injecting"):
            job.send("inject", detail=DETAIL)
        assert proxy.sprung
        job.send("cancel")


def test_anothers_job_is_not_taken_for_ours_when_the_answer_was_lost(reg, proxy):
    theirs = reg.create(id=DETAIL)
    proxy.trap(DETAIL.encode(), lose_the_answer)
    with pytest.raises(JobExists), Registry(proxy.url).job(id=DETAIL):
        pass
    assert proxy.sprung
    assert reg.get(DETAIL) == theirs


def test_an_answer_can_be_lost_while_asking_about_a_lost_answer(reg, proxy):
    job = reg.create()
    proxy.trap(DETAIL.encode(), lose_the_answer)
    proxy.trap(b"fence", lose_the_answer)
    Registry(proxy.url).note(job.id, DETAIL)
    assert proxy.sprung
    assert len(reg.notes(job.id)) == 1


def test_a_commit_that_arrives_after_its_retry_is_refused(cluster, location, reg, proxy):
    cluster.sql("CREATE TABLE said (text TEXT)", registry=location)
    held = []

    def delay(link, data):
        held.append((link, data))
        link.silent = True
        link.client.shutdown(2)

    proxy.trap(DETAIL.encode(), delay)
    Registry(proxy.url).core.write(lambda tx: tx.execute("INSERT INTO said VALUES (?)", (DETAIL,)))
    [(link, data)] = held
    link.server.sendall(data)
    assert b"violates check constraint" in link.server.recv(1 << 16)
    assert cluster.sql("SELECT * FROM said", registry=location) == [(DETAIL,)]


def test_a_commit_lost_in_a_crash_is_not_mistaken_for_a_later_one(mortal):
    url = mortal.new_registry()
    near = Registry(url, lease=120)
    job = near.create()

    def crash(link, data):
        mortal.kill()
        mortal.start()
        for _ in range(5):  # one of these gets the lost transaction's id
            near.create()
        link.cut()

    with proxy_to(mortal, url) as proxy:
        proxy.trap(DETAIL.encode(), crash)
        Registry(proxy.url, lease=120).send(job.id, "inject", detail=DETAIL)
    assert [step.event for step in near.history(job.id)] == ["inject"]


def test_a_commit_whose_fate_stays_unknown_says_so(reg, proxy):
    def vanish(link, data):
        proxy.black_hole = True
        lose_the_answer(link, data)

    job = reg.create()
    proxy.trap(DETAIL.encode(), vanish)
    with pytest.raises(RegistryError, match=r"cannot reach .* may or may not be stored"):
        Registry(proxy.url, lease=1).send(job.id, "inject", detail=DETAIL)
    assert reg.get(job.id).state == "injecting"


def test_ctrl_c_in_a_commit_leaves_it_stored_or_never(reg, proxy):
    job, held = reg.create(), []

    def interrupt(link, data):
        held.append((link, data))
        link.silent = True
        os.kill(os.getpid(), signal.SIGINT)

    far = Registry(proxy.url)
    proxy.trap(DETAIL.encode(), interrupt)
    with pytest.raises(KeyboardInterrupt):
        far.send(job.id, "inject", detail=DETAIL)
    [(link, data)] = held
    link.server.sendall(data)
    link.server.recv(1)
    assert far.get(job.id).state == "pending"


@pytest.mark.parametrize("end", [Cluster.stop, Cluster.kill])
def test_a_job_and_its_waiter_live_through_a_restart(mortal, end):
    url = mortal.new_registry()
    with Registry(url, lease=120) as reg, ThreadPoolExecutor() as threads, reg.job() as job:
        waiter = threads.submit(Registry(url, lease=120).wait, job.id)
        job.send("inject")
        end(mortal)
        sent = threads.submit(job.send, "delivered")
        mortal.start()
        assert sent.result().state == "running"
        job.send("complete")
        assert waiter.result().state == "completed"
    assert [step.version for step in reg.history(job.id)] == [1, 2, 3]


def test_an_outage_longer_than_the_lease_is_an_error_and_then_passes(mortal):
    reg = Registry(mortal.new_registry(), lease=0.2)
    job = reg.create()
    mortal.stop()
    try:
        with ThreadPoolExecutor(20) as threads:
            errors = [threads.submit(reg.get, job.id) for _ in range(20)]
    finally:
        mortal.start()
    assert all(isinstance(error.exception(), RegistryError) for error in errors)
    assert "cannot reach registry" in str(errors[0].exception())
    assert reg.get(job.id) == job


def test_an_entry_that_met_an_outage_can_be_tried_again(reg, proxy):
    scope = Registry(proxy.url, lease=1).job()
    proxy.trap(b"INSERT INTO jobs", lambda link, data: setattr(proxy, "black_hole", True))
    with pytest.raises(RegistryError, match="cannot reach"):
        scope.__enter__()
    proxy.black_hole = False
    with scope as job:
        assert [job.send("cancel")] == reg.jobs()


def test_an_owner_that_is_cut_off_is_told_to_stop_and_cannot_write(reg, proxy):
    far, stop = Registry(proxy.url, lease=2), threading.Event()
    with pytest.raises(JobFailed, match="owner_lost"), far.job() as job, job.on_end(stop.set):
        proxy.black_hole = True
        assert stop.wait(30)
        assert job.ownership.phase is Phase.LOST  # by its own clock, and not because a read failed
        assert reg.wait(job.id, timeout=30).reason == "owner_lost"
        proxy.black_hole = False
        with pytest.raises(JobFinished):
            job.send("inject")


def test_a_lease_outlives_a_silent_connection(cluster, location, reg, proxy):
    def lease_until():
        return cluster.sql("SELECT lease_until FROM jobs", registry=location)[0][0]

    with Registry(proxy.url, lease=6).job() as job:
        proxy.trap(b"string_to_array", swallow_the_request)
        until(lambda: proxy.sprung)
        before = lease_until()
        until(lambda: lease_until() > before)
        job.send("fail", "by_choice")
    assert reg.get(job.id).reason == "by_choice"


@pytest.mark.parametrize("marker", [b"unmet = 0", b"INSERT INTO jobs"], ids=["claim", "job"])
def test_an_entry_that_outlasts_its_lease_takes_no_job(reg, proxy, marker):
    job, far = reg.create(), Registry(proxy.url, lease=1)
    scope = far.job() if b"INSERT" in marker else far.claim(timeout=0)

    def stall(link, data):
        proxy.black_hole = True
        until(lambda: scope.ownership.phase is Phase.LOST)
        proxy.black_hole = False
        link.cut()

    proxy.trap(marker, stall)
    with pytest.raises(RegistryError, match="away for a lease"):
        scope.__enter__()
    assert reg.jobs() == [job]
