import pytest

from mam_fsm import BadInput, Governor, Policy, Registry
from tests.governor.homes import finish, only, result


def drained(gov, **options):
    return [(decision.task_id, decision.reason) for decision in gov.drain(**options)]


def test_a_candidate_is_queued_once_and_outlives_the_process(timed, location, clock):
    gov = Governor(timed)
    assert [gov.submit(result()), gov.submit(result(state="Completed"))] == [True, False]
    assert (gov.decisions(), timed.jobs()) == ([], [])
    with Registry(location, clock=clock) as again:
        assert drained(Governor(again)) == [("task-7", "OK")]
    assert gov.drain() == []


def test_a_drain_drops_blocks_and_stops_at_a_queue_which_keeps_its_place(timed, clock):
    gov = Governor(timed)
    for candidate in (result("a", state="running"), result("b"), result("c"), result("d")):
        gov.submit(candidate)
    assert drained(gov) == [("a", "NON_TERMINAL"), ("b", "OK"), ("c", "SINGLEFLIGHT_LIVE")]
    finish(timed, timed.jobs()[0].id)
    assert drained(gov) == [("c", "RATE_EXCEEDED")]
    clock.advance(60)
    assert drained(gov, limit=1) == [("c", "OK")]
    assert (gov.status().queued, len(gov.decisions())) == (1, 5)


def test_a_trip_keeps_its_place_until_a_reset(timed):
    gov = Governor(timed, only(circuit_max_spawn=1))
    for task in "abc":
        gov.submit(result(task))
    assert drained(gov) == [("a", "OK"), ("b", "CIRCUIT_TRIP")]
    gov.reset()
    assert drained(gov) == [("b", "OK"), ("c", "CIRCUIT_TRIP")]


def test_a_full_queue_and_a_bad_candidate_are_refused_by_name(timed):
    gov = Governor(timed, Policy(max_queued=1))
    gov.submit(result("a"))
    assert gov.submit(result("a")) is False
    with pytest.raises(BadInput, match="max_queued=1"):
        gov.submit(result("b"))
    with pytest.raises(BadInput, match="head_sha"):
        gov.submit({"task_id": "b"})
    assert gov.status().queued == 1


def test_the_parent_is_the_job_that_submitted_not_the_one_that_drains(timed, monkeypatch):
    gov = Governor(timed, only())
    submitter, drainer = (gov.evaluate(result(task)).job_id for task in ("submitter", "drainer"))
    gov.submit(result("orphan"))
    monkeypatch.setenv("MAM_JOB_ID", submitter)
    gov.submit(result("child"))
    monkeypatch.setenv("MAM_JOB_ID", drainer)
    assert [decision.family for decision in gov.drain()] == ["orphan", "submitter"]


def test_a_fault_loses_no_candidate(timed):
    gov = Governor(timed)
    gov.submit(result())
    timed.core.write(lambda tx: tx.execute("ALTER TABLE governor_counts RENAME TO elsewhere"))
    assert drained(gov) == [("task-7", "GOVERNOR_ERROR")]
    timed.core.write(lambda tx: tx.execute("ALTER TABLE elsewhere RENAME TO governor_counts"))
    assert drained(gov) == [("task-7", "OK")]


def test_a_damaged_entry_does_not_hold_up_the_rest(timed):
    gov = Governor(timed)
    gov.submit(result("a"))
    timed.core.write(lambda tx: tx.execute("UPDATE governor_queue SET candidate = '{'"))
    gov.submit(result("b"))
    assert "row 1 of" in gov.status().next.detail
    assert drained(gov) == [("", "BAD_CANDIDATE"), ("b", "OK")]
