"""Which jobs wait for an owner, and taking one."""

import attrs
import pytest

from mam_fsm import Spec, State
from mam_fsm.registry import creating, stored_specs
from tests.registry.support import SPENT, is_queued


def test_job_whose_spec_starts_at_its_end_is_never_owned_or_claimed(timed):
    spec = Spec("nothing", "ok", [State("ok", outcome="success")], [])
    with timed.job(spec) as job:
        assert (job.outcome, job.deadline_at, job.get().owned) == ("success", None, False)
    assert not is_queued(timed)


def test_queue_holds_just_the_unowned_jobs_in_their_first_state(timed):
    def queued():
        return is_queued(timed)

    with timed.job(id="j") as job:
        assert not queued()
        job.release()
        assert queued()
    with timed.own("j") as job:
        assert not queued()
        job.release()
    timed.send("j", "inject")
    assert not queued()


def test_adopting_makes_an_owned_job_if_there_is_none(timed):
    with timed.job(id="j", adopt=True) as job:
        assert timed.get("j").owned
        job.send("cancel")


def test_waiting_claim_takes_the_write_lock_only_when_there_is_a_job(timed, monkeypatch):
    scope, writes, write = timed.claim(), [], timed.core.write
    monkeypatch.setattr(timed.core, "write", lambda work: writes.append(work) or write(work))
    attempt = scope.entry.attempt
    assert [attempt() for _ in range(3)] == [None] * 3
    assert len(writes) == 1
    timed.create(id="j")
    assert attempt()
    assert scope.send("cancel").id == "j"
    scope.__exit__(None, None, None)


@pytest.mark.parametrize(
    "take",
    [lambda reg: reg.own("j"), lambda reg: reg.claim(0), lambda reg: reg.job(id="j", adopt=True)],
    ids=["own", "claim", "adopt"],
)
def test_process_that_has_never_seen_a_jobs_spec_can_take_the_job(timed, take):
    timed.create(SPENT, "j")
    stored_specs._known.clear()
    with take(timed) as job:
        job.send("finish")
    assert job.state == "ok"


def test_a_reserved_job_is_anyones_once_its_first_owner_has_let_it_go(timed):
    new = attrs.evolve(creating.NewJob.of(None, "j", None), reserved=True)
    timed.core.write(lambda tx: creating.create(tx, new))
    assert not is_queued(timed)
    with timed.own("j") as job:
        job.release()
    assert is_queued(timed)
