from datetime import UTC, datetime

import attrs
import pytest

from mam_fsm import (
    BadInput,
    Governor,
    Policy,
    RegistryError,
    SpecError,
    candidate_from,
    job_lifecycle,
)
from mam_fsm.specs import GATES
from tests.governor.homes import finish, only, result
from tests.support import python, until


def sql(reg, statement):
    reg.core.write(lambda tx: tx.execute(statement))


def test_an_allow_creates_a_pending_job_that_holds_the_candidate(timed, clock):
    candidate = result(task="task-7+1", prompt="Go on")
    decision = Governor(timed, Policy(), spec=job_lifecycle(pending=7)).evaluate(candidate)
    assert (decision.decision, decision.reason, decision.gate) == ("ALLOW", "OK", None)
    assert (decision.task_id, decision.key) == ("task-7+1", "cafe|completed")
    assert (decision.ts, decision.retry_at) == ("2027-01-15T08:00:00Z", None)
    [job] = timed.jobs()
    assert (job.id, job.state, job.owned) == (decision.job_id, "pending", False)
    assert job.data == decision.candidate == candidate
    assert job.deadline_at.timestamp() == clock() + 7


def test_wrong_arguments_are_refused_at_once(reg):
    with pytest.raises(SpecError):
        Governor(reg, spec=GATES)
    with pytest.raises(BadInput, match="must be a Policy"):
        Governor(reg, {"max_live": 2})
    with pytest.raises(BadInput, match="needs a Registry"):
        Governor("some/dir")


def test_decisions_read_back_as_they_were_returned(timed):
    gov = Governor(timed)
    made = [gov.evaluate(c) for c in (result(), result(), result("b"), "nonsense")]
    assert Governor(timed).decisions() == made
    assert (gov.decisions(limit=2), gov.decisions(limit=0)) == (made[2:], [])


def test_a_check_records_spends_and_trips_nothing(timed):
    gov = Governor(timed, only(circuit_max_spawn=1))
    assert [gov.check(c).reason for c in (result(), result(), {})] == ["OK", "OK", "BAD_CANDIDATE"]
    assert (gov.decisions(), timed.jobs()) == ([], [])
    gov.evaluate(result())
    assert gov.check(result("b")).decision == "TRIP"
    assert gov.status().tripped_at is None


def test_a_check_under_another_policy_does_not_end_a_trip(timed, clock):
    gov = Governor(timed, only(circuit_max_spawn=1))
    gov.evaluate(result("a"))
    gov.evaluate(result("b"))
    clock.advance(10)
    assert Governor(timed, only(circuit_cooldown=1)).check(result("b")).decision == "ALLOW"
    assert gov.evaluate(result("b")).decision == "TRIP"
    assert [gov.reset(), gov.reset()] == [True, False]


def test_a_cancelled_or_timed_out_spawn_makes_room(timed, clock):
    gov = Governor(timed, only(max_live=1))
    first = gov.evaluate(result("a"))
    assert gov.evaluate(result("b")).reason == "SINGLEFLIGHT_LIVE"
    timed.cancel(first.job_id)
    assert gov.evaluate(result("b")).reason == "OK"
    refusal = gov.evaluate(result("c"))
    assert str(refusal) == (
        "QUEUE c: SINGLEFLIGHT_LIVE at the single_flight gate: 1 spawn still live (max_live=1); "
        "there is room as soon as one ends; come back at 2027-01-15T08:05:00Z"
    )
    clock.now = refusal.retry_at.timestamp()
    assert gov.evaluate(result("c")).reason == "OK"


def test_a_killed_spawn_makes_room_and_is_a_crash(reg, location):
    gov = Governor(reg, only(max_live=1))
    job_id = gov.evaluate(result("a")).job_id
    code = """
        import sys, mam_fsm
        with mam_fsm.Registry(sys.argv[1], lease=2).own(sys.argv[2]):
            print("owned")
            sys.stdin.read()
    """
    with python(code, location, job_id) as owner:
        assert owner.stdout.readline() == "owned\n"
        assert gov.evaluate(result("b")).reason == "SINGLEFLIGHT_LIVE"
    until(lambda: gov.evaluate(result("b")).reason == "OK")
    assert candidate_from(reg.get(job_id)) == result("a", state="crash", parent=job_id)


def test_jobs_that_the_governor_did_not_spawn_do_not_count(timed):
    timed.create()
    assert Governor(timed).evaluate(result()).reason == "OK"


def test_children_under_fresh_task_ids_draw_on_the_first_ones_family(timed, monkeypatch):
    gov = Governor(timed, only(loop_per_family=5))
    jobs = [gov.evaluate(result("root")).job_id]
    for job_id in jobs:
        monkeypatch.setenv("MAM_JOB_ID", job_id)
        asked = [gov.evaluate(result(f"{job_id}.{n}")) for n in range(5)]
        jobs += [decision.job_id for decision in asked if decision.job_id]
        assert len(jobs) == 5
    assert {decision.family for decision in gov.decisions()} == {"root"}
    assert gov.evaluate(result("other", parent=timed.create().id)).reason == "OK"


def test_a_job_that_outlasts_the_window_counts_when_it_ends(timed, clock):
    gov = Governor(timed, only(circuit_min_samples=2), spec=job_lifecycle(pending=3600))
    gov.evaluate(result("a"))
    gov.evaluate(result("b"))
    clock.advance(3599)
    assert gov.check(result("c")).reason == "OK"
    clock.advance(600)
    assert "2 of 2 spawns failed in the last 10m" in gov.check(result("c")).detail
    clock.advance(1)
    assert gov.check(result("c")).reason == "OK"


def test_pruning_refills_no_budget_and_hides_no_failure(timed):
    gov = Governor(timed, only(loop_per_task=1, circuit_max_streak=1))
    job_id = gov.evaluate(result("a")).job_id
    timed.send(job_id, "fail")
    assert timed.prune(older_than=0) == 1
    asked = [result("a"), result("a", "beef"), result("b")]
    assert [gov.evaluate(c).reason for c in asked] == ["DEDUP_HIT", "LOOP_EXCEEDED", "CIRCUIT_TRIP"]
    assert gov.check(result("b", parent=job_id)).family == "a"


def test_a_failed_write_leaves_no_job_and_spends_nothing(timed):
    gov = Governor(timed)
    gov.reset()
    sql(timed, "ALTER TABLE governor_log RENAME TO elsewhere")
    refusal = gov.evaluate(result())
    assert (refusal.decision, refusal.reason, refusal.job_id) == ("BLOCK", "GOVERNOR_ERROR", None)
    assert "governor_log" in refusal.detail
    assert timed.jobs() == []
    sql(timed, "ALTER TABLE elsewhere RENAME TO governor_log")
    assert gov.evaluate(result()).reason == "OK"


@pytest.mark.parametrize(
    "damage",
    ["DELETE FROM governor", "UPDATE governor SET policy = '{'", "DELETE FROM governor_spawns"],
)
def test_damage_blocks_and_is_recorded(timed, clock, damage):
    gov = Governor(timed)
    finish(timed, gov.evaluate(result()).job_id)
    gov.status()
    clock.advance(86400)
    sql(timed, damage)
    refusal = gov.evaluate(result())
    assert (refusal.reason, "damaged" in refusal.detail) == ("GOVERNOR_ERROR", True)
    assert gov.decisions()[-1] == refusal


def test_newer_tables_are_refused_by_name(timed):
    Governor(timed).reset()
    sql(timed, "UPDATE formats SET version = 2 WHERE part = 'governor'")
    assert "format version 2" in Governor(timed).evaluate(result()).detail
    with pytest.raises(RegistryError, match="format version 2"):
        Governor(timed).decisions()


def test_status_shows_each_budget_under_the_policy_last_used(timed, clock):
    gov = Governor(timed, Policy(max_live=2, rate_per_min=2, circuit_cooldown=30))
    assert Governor(timed).status().policy == Policy()
    gov.evaluate(result("task-7", state="failed"))
    gov.evaluate(result("task-7+1"))
    gov.submit(result("next"))
    status = Governor(timed).status()
    assert (status.policy, status.spawns, status.queued) == (gov.policy, 2, 1)
    assert [(b.name, b.used, b.limit, b.spent) for b in status.budgets] == [
        ("max_live", 2, 2, True),
        ("rate_per_min", 2, 2, True),
        ("rate_per_hour", 2, 5, False),
        ("loop_per_task", 1, 3, False),
        ("loop_per_family", 2, 5, False),
        ("circuit_max_spawn", 2, 10, False),
        ("circuit_fail_rate", 0.5, 0.5, True),
        ("circuit_max_streak", 0, 5, False),
        ("max_queued", 1, 1000, False),
    ]
    assert status.next.reason == "SINGLEFLIGHT_LIVE"
    assert status.to_dict()["budgets"][1]["frees_at"] == "2027-01-15T08:01:00Z"
    assert gov.status("task-7+2").budgets[3].what == "0 spawns for task task-7+2"
    clock.advance(300)
    gov.drain()
    assert gov.status().tripped_until == datetime.fromtimestamp(clock() + 30, UTC)


def test_replay_shows_what_another_policy_would_have_changed(timed, clock):
    gov = Governor(timed)
    for commit in "12345":
        if job_id := gov.evaluate(result(sha=commit)).job_id:
            finish(timed, job_id)
        clock.advance(60)
    gov.evaluate({})
    before = gov.decisions()

    def changes(**limits):
        pairs = gov.replay(attrs.evolve(gov.policy, **limits))
        return [(was.key[0], would.reason) for was, would in pairs if was.reason != would.reason]

    assert changes() == []
    assert changes(loop_per_task=4) == [("4", "OK")]
    assert changes(rate_per_hour=2) == [(commit, "RATE_EXCEEDED") for commit in "345"]
    assert gov.decisions() == before


@pytest.mark.parametrize(("event", "state"), [("fail", "failed"), ("cancel", "blocked")])
def test_an_ended_job_becomes_a_candidate(reg, event, state):
    job = reg.create(data={"task_id": "task-7", "head_sha": "cafe"})
    with pytest.raises(BadInput, match="still pending"):
        candidate_from(job)
    ended = reg.send(job.id, event, data={"head_sha": "beef"})
    assert candidate_from(ended) == result(sha="beef", state=state, parent=job.id)


def test_a_job_without_names_is_a_candidate_under_its_id(reg):
    finish(reg, reg.create(id="j1").id)
    assert candidate_from(reg.get("j1")) == result("j1", "j1", parent="j1")
    assert candidate_from(reg.get("j1"), task_id="task-7", head_sha="cafe") == result(parent="j1")


@pytest.mark.parametrize("probe_ends", ["well", "never"])
def test_after_a_cool_down_one_probe_goes_first(timed, clock, probe_ends):
    roomy = {"rate_per_min": 99, "rate_per_hour": 99, "circuit_max_spawn": 99}
    gov = Governor(timed, Policy(max_live=8, circuit_cooldown=60, **roomy))
    for task in "ab":
        timed.send(gov.evaluate(result(task)).job_id, "fail")
    assert gov.evaluate(result("c")).decision == "TRIP"
    clock.advance(60)

    probe, *rest = [gov.evaluate(result(f"t{n}")) for n in range(8)]
    assert [d.decision for d in (probe, *rest)] == ["ALLOW"] + ["QUEUE"] * 7
    assert rest[0].retry_at == timed.get(probe.job_id).deadline_at
    if probe_ends == "well":
        for event in ("inject", "delivered", "complete"):
            timed.send(probe.job_id, event)
    else:
        clock.advance(300)
    later = [gov.evaluate(result(f"t{n}")).decision for n in range(1, 8)]
    assert later.count("ALLOW") == (7 if probe_ends == "well" else 1)
    assert all(was.reason == would.reason for was, would in gov.replay())
