"""Which jobs wait for an owner, and taking one."""

import attrs
import pytest

from mam_fsm import BadInput, Spec, State, job_lifecycle
from mam_fsm.registry import claiming, creating, stored_specs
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


def claimed(reg, **options):
    with reg.claim(0, **options) as job:
        return job.send("cancel").id


@pytest.mark.parametrize("priority", [1.5, True, "1", None, 10**16, -(10**16)])
def test_a_priority_is_a_whole_number_within_bounds(timed, priority):
    with pytest.raises(BadInput, match="priority must be a whole number"):
        timed.create(priority=priority)
    assert timed.jobs() == []


def test_a_job_of_high_priority_waits_for_what_it_needs_and_then_goes_first(timed):
    timed.create(SPENT, "needed")
    timed.create(id="usual"), timed.create(id="later")
    timed.create(id="urgent", needs=["needed"], priority=1)
    assert claimed(timed, spec=job_lifecycle()) == "usual"
    timed.send("needed", "finish")
    assert [claimed(timed), claimed(timed)] == ["urgent", "later"]


def test_a_long_queue_of_many_specs_and_priorities_is_read_in_order(timed):
    jobs = [timed.create(job_lifecycle(pending=100 + n % 4), priority=n % 3) for n in range(40)]
    found = timed.core.read(lambda tx: list(claiming.waiting(tx, claiming.at_its_start(None))))
    assert [row.id for row in found] == [job.id for job in sorted(jobs, key=lambda j: -j.priority)]


def test_a_claim_reads_one_spec_however_many_differ_in_their_numbers(timed):
    ids = [timed.create(job_lifecycle(1 + n % 3, pending=100.5 + n)).id for n in range(10)]
    stored_specs._known.clear()
    assert claimed(timed) == ids[0]
    assert len(stored_specs._known) == 1


def test_a_claim_reads_no_spec_of_the_jobs_behind_its_own(timed):
    for number in range(20):
        timed.create(attrs.evolve(job_lifecycle(), name=f"team:{number}"), id=str(number))
    stored_specs._known.clear()
    assert claimed(timed) == "0"
    assert len(stored_specs._known) == 1


def test_specs_that_differ_by_a_number_in_their_names_are_claimed_apart(timed):
    for name in ("team:1", "team:2"):
        timed.create(attrs.evolve(job_lifecycle(), name=name), name[-1])
    assert claimed(timed, spec="team:2") == "2"


def test_a_job_with_a_damaged_spec_hides_no_other_of_its_queue(timed):
    timed.create(job_lifecycle(pending=101), "damaged")
    timed.core.write(lambda tx: tx.execute("UPDATE specs SET body = '{}'"))
    timed.create(job_lifecycle(pending=102), "sound")
    stored_specs._known.clear()
    assert claimed(timed) == "sound"


def test_one_spec_too_many_for_the_cache_drops_one_other(timed, monkeypatch):
    monkeypatch.setattr(stored_specs, "_known", dict.fromkeys(map(str, range(512))))
    timed.create(job_lifecycle(pending=103.25))
    assert len(stored_specs._known) == 512
