"""An owner's hold on its job: leases, releasing, and what is let go with it."""

import threading
from contextlib import ExitStack, suppress

import pytest

from mam_fsm import BadInput, InvalidTransition, JobFailed, RegistryError, StaleVersion
from mam_fsm.registry import changes, creating, stored_specs
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rules import Message
from tests.machine.samples import FIX, PIPELINE
from tests.properties.owners import die
from tests.registry.support import said
from tests.support import until


def test_what_a_scope_holds_is_let_go_with_the_job(timed):
    freed = []

    def resource(name):
        stack = ExitStack()
        stack.callback(freed.append, name)
        return stack

    with timed.job() as job:
        job.ownership.hold(resource("pane"))
        assert freed == []
        job.release()
        assert freed == ["pane"]
        job.ownership.hold(resource("late"))
        assert freed == ["pane", "late"]


def test_lost_lease_calls_back_those_who_listen_now_or_later(timed, monkeypatch):
    alarms, new_owner = [], timed.core.store.new_owner
    monkeypatch.setattr(timed.core.store, "new_owner", lambda f: alarms.append(f) or new_owner(f))
    now, later = threading.Event(), threading.Event()
    with timed.job() as job:
        with job.on_end(now.set):
            assert not now.is_set()
            alarms[0]()
            assert now.is_set()
        with job.on_end(later.set):
            assert later.is_set()
        job.send("cancel")


def test_only_the_process_that_entered_a_scope_may_release_or_end_it(timed, monkeypatch):
    scope = timed.job()
    with scope, monkeypatch.context() as patch:
        patch.setattr(scope.ownership, "_pid", 0)
        said(InvalidTransition, scope.release)
        scope.__exit__(None, None, None)
        assert scope.get().owned
        scope.send("cancel")


def test_row_has_a_lease_just_while_it_has_an_owner(timed):
    def leases(tx):
        tx.lease_until = lambda: 99.0
        rows = [creating.create(tx, creating.NewJob.of(), owner) for owner in (None, "me")]
        rows += [changes.set_owner(tx, rows[0], "me"), changes.set_owner(tx, rows[1], None)]
        rows += [changes.send(tx, rows[2], Message("inject"))]
        rows += [changes.send(tx, rows[-1], Message("fail"))]
        return [row.lease_until for row in rows]

    assert timed.core.write(leases) == [None, 99, 99, None, 99, None]


def test_owner_whose_lease_is_lost_while_it_enters_takes_no_job(timed, monkeypatch):
    new_owner = timed.core.store.new_owner
    monkeypatch.setattr(timed.core.store, "new_owner", lambda lose: lose() or new_owner(lose))
    scope = timed.job()
    assert said(RegistryError, scope.__enter__).endswith("was away for a lease")
    assert "until it is entered" in said(BadInput, lambda: scope.id)
    assert timed.jobs() == []


def test_a_job_is_released_only_by_its_owner_and_at_the_version_given(timed):
    timed.create(PIPELINE, "j")
    with suppress(JobFailed), timed.own("j") as job:
        job.send("planned"), job.send("approve")
        stale = said(StaleVersion, lambda: job.ownership.release(1))
        die(job)
        until(lambda: not timed.get("j").owned)
        lost = said(StaleVersion, job.release)
    assert stale.endswith("at version 2, not 1; read it again")
    assert lost.endswith("it is no longer this owner's")


def test_a_script_shares_the_token_of_the_owner_that_runs_it(timed):
    with timed.job(id="j") as job:
        script = Ownership(timed.core)
        script.share(job.ownership.row)
        assert (script.token, script.is_shared) == (job.ownership.token, True)
        script.walk_away()
        job.send("cancel")


def test_a_beat_counts_only_from_the_owner_and_in_its_visit(timed, clock):
    timed.create(PIPELINE, "j")
    with timed.own("j") as job:
        job.send("planned"), job.send("approve")
        due = job.deadline_at.timestamp()
        clock.advance(10)
        job.ownership.beat(1)
        assert job.deadline_at.timestamp() == due
        job.ownership.beat(2)
        assert job.deadline_at.timestamp() == due + 10
        job.release()
        clock.advance(10)
        job.ownership.beat(2)
        assert job.deadline_at.timestamp() == due + 10


def service_of(reg, spec):
    service = Ownership(reg.core, is_stopping=lambda: True)
    service.take(lambda tx, token: creating.create(tx, creating.NewJob.of(spec, "j"), token))
    return service


@pytest.mark.parametrize(
    ("spec", "reason", "detail"),
    [
        (FIX, "owner_lost", "its owner went away while it was coding"),
        (PIPELINE, "interrupted", "SystemExit: 3"),
    ],
    ids=["survives", "ends"],
)
def test_a_stopped_service_records_its_last_step_itself(timed, monkeypatch, spec, reason, detail):
    service = service_of(timed, spec)
    monkeypatch.setattr(stored_specs, "_known", {})
    assert service.leave(SystemExit(3))
    assert (service.row.reason, service.row.detail, service.row.owner) == (reason, detail, None)


def test_a_service_that_cannot_store_its_last_step_says_why(timed, monkeypatch, caplog):
    def broken(work):
        raise RegistryError("disk full")

    service = service_of(timed, FIX)
    monkeypatch.setattr(timed.core, "write", broken)
    service.stop(SystemExit())
    service.walk_away()
    assert caplog.messages == ["job j is left for the next reader to settle: disk full"]
