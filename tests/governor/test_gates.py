"""What each gate does, in a registry and on files."""

from datetime import datetime

import pytest

from mam_fsm import Policy, verify
from mam_fsm.governor.candidates import family_of
from mam_fsm.governor.counting import CHECKS, DECISIONS
from mam_fsm.specs import GATES
from tests.governor.homes import only, result

ORDER = ["terminal", "dedup", "single_flight", "rate", "loop", "circuit"]


def reasons(home, *candidates):
    return [home.evaluate(candidate)["reason"] for candidate in candidates]


def test_the_machine_is_safe_and_every_state_has_its_meaning():
    assert verify(GATES).ok
    assert set(CHECKS) == {state.name for state in GATES.states if not state.outcome}
    ends = {state.name for state in GATES.states if state.outcome}
    assert set(DECISIONS) == ends - {"governor_error"}


def test_a_decision_has_its_path_through_the_machine(home):
    assert home.evaluate(result())["path"] == [*ORDER, "ok"]
    assert home.evaluate(result())["path"] == ["terminal", "dedup", "dedup_hit"]
    assert home.evaluate(result(sha="beef"))["path"] == [*ORDER[:4], "rate_exceeded"]
    assert home.evaluate({})["path"] == ["terminal", "governor_error"]


@pytest.mark.parametrize(
    ("task", "family"),
    [
        *[(task, "task-7") for task in ("task-7", "task-7+1", "task-7-r2", "task-7+1-r2+30")],
        *[(task, task) for task in ("task-70", "task-7-review", "a+1b", "+1", "-r2", "c++")],
    ],
)
def test_families(task, family):
    assert family_of(task) == family


def test_a_family_shares_one_budget(home):
    home.policy = only(loop_per_family=4)
    tasks = ["task-7", "task-7+1", "task-7-r2", "task-7+1-r2", "task-7+2", "task-70"]
    assert reasons(home, *map(result, tasks)) == ["OK"] * 4 + ["LOOP_EXCEEDED", "OK"]


def test_letter_case_and_spaces_do_not_make_a_result_new(home):
    home.policy = only()
    first = home.evaluate(result(state=" Completed\r\n"))
    assert (first["reason"], first["key"]) == ("OK", "cafe|completed")
    assert reasons(home, result(), result(" task-7 ", "CAFE\n")) == ["DEDUP_HIT"] * 2


def test_results_that_only_look_alike_are_distinct(home):
    home.policy = only()
    alike = [
        result("a|b", "c"),
        result("a", "b|c"),
        result("a", "b|c", "blocked"),
        result("A|b", "c"),
    ]
    assert reasons(home, *alike) == ["OK"] * 4


def test_windows_slide_and_retry_at_is_the_first_moment_with_room(home, clock):
    home.policy = only(rate_per_min=2, rate_per_hour=3)
    start = clock.now = 1_800_000_000.123456789
    for offset, due in [(0, None), (20, None), (59.999, 60), (60, None), (61, 3600), (3599, 3600)]:
        clock.now = start + offset
        record = home.evaluate(result(sha=f"{offset}"))
        assert record["reason"] == ("RATE_EXCEEDED" if due else "OK")
        if due:
            retry_at = datetime.fromisoformat(record["retry_at"]).timestamp()
            assert 0 <= retry_at - (start + due) < 1e-5
    clock.now = retry_at
    assert reasons(home, result()) == ["OK"]


def test_a_refusal_names_the_count_and_the_limit(home):
    home.evaluate(result())
    detail = home.evaluate(result(sha="beef"))["detail"]
    assert detail == "1 spawn in the last minute (rate_per_min=1)"


def test_a_burst_trips_the_circuit_until_a_reset(home, clock):
    home.policy = only(circuit_max_spawn=3)
    assert reasons(home, *map(result, "abcd")) == ["OK"] * 3 + ["CIRCUIT_TRIP"]
    home.reset()
    assert reasons(home, *map(result, "adefg")) == ["DEDUP_HIT", "OK", "OK", "OK", "CIRCUIT_TRIP"]
    clock.advance(10**7)
    assert reasons(home, result("g")) == ["CIRCUIT_TRIP"]


def test_failures_far_apart_trip_the_circuit_only_as_a_streak(home, clock):
    seen = []
    for n, state in enumerate(["failed"] * 4 + ["blocked"] + ["crash", "failed"] * 3):
        seen += reasons(home, result(f"t{n}", state=state))
        clock.advance(86400)
    assert seen == ["OK"] * 10 + ["CIRCUIT_TRIP"]


def test_refusals_are_not_samples_and_do_not_prolong_a_cool_down(home, clock):
    home.policy = only(circuit_min_samples=2, circuit_cooldown=101)
    reasons(home, result("a", state="failed"), result("b"))
    retries = set()
    for n in range(101):
        record = home.evaluate(result(f"t{n}", state="failed"))
        assert record["decision"] == "TRIP"
        retries.add(datetime.fromisoformat(record["retry_at"]).timestamp())
        clock.advance(1)
    assert retries == {clock.now}
    assert reasons(home, result("c")) == ["OK"]
    clock.advance(101)
    assert reasons(home, *map(result, "de")) == ["OK"] * 2


def test_a_spawn_from_a_clock_that_ran_ahead_holds_others_for_one_window(home, clock):
    clock.advance(5 * 3600)
    assert reasons(home, result("a")) == ["OK"]
    clock.advance(-5 * 3600)
    assert reasons(home, result("b")) == ["RATE_EXCEEDED"]
    clock.advance(60)
    assert reasons(home, result("b")) == ["OK"]
    clock.advance(5 * 3600 - 60)
    assert reasons(home, result("c")) == ["OK"]


def test_a_trip_from_a_clock_that_ran_ahead_holds_for_one_cool_down(home, clock):
    home.policy = only(circuit_max_spawn=1, circuit_cooldown=30)
    clock.advance(5 * 3600)
    assert reasons(home, result("a"), result("b")) == ["OK", "CIRCUIT_TRIP"]
    clock.advance(-5 * 3600)
    assert reasons(home, result("b")) == ["CIRCUIT_TRIP"]
    clock.advance(30)
    assert reasons(home, result("b")) == ["OK"]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_a_bad_candidate_is_blocked_and_recorded_and_spends_nothing(home):
    cases = [
        (None, "got NoneType"),
        ([result()], "got list"),
        ({"task_id": "a", "terminal_state": "completed"}, 'no "head_sha"'),
        (result(task=" "), '"task_id" is empty'),
        (result(sha=1234), '"head_sha" must be text'),
        (result(state=None), '"terminal_state" must be text'),
        (result(parent=7.0), '"parent" must be text'),
        (result(task="x" * 257), "limit of 256"),
        (result(task="a\0b"), "NUL"),
        (result(sha="\udcff"), "surrogate"),
        (result(extra=object()), "not JSON"),
        (result(extra=nested(252)), "not JSON"),
        (result(extra="x" * 2**20), "1 MiB"),
    ]
    for candidate, cause in cases:
        record = home.evaluate(candidate)
        assert (record["decision"], record["reason"]) == ("BLOCK", "BAD_CANDIDATE")
        assert cause in record["detail"]
        assert home.records()[-1] == record
    assert len(home.records()) == len(cases)
    assert home.policy == Policy()
    assert reasons(home, result()) == ["OK"]


def test_odd_text_stays_text(home):
    task = "'; DROP TABLE jobs; -- ? %s \x1b[2J\n../é🙂"
    assert reasons(home, result(task), result(task)) == ["OK", "DEDUP_HIT"]
    assert [record["task_id"] for record in home.records()] == [task, task]
