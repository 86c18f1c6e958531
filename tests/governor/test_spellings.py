"""Results and policies are read as their writers meant them."""

import json

import pytest

from mam_fsm import BadInput, Policy, evaluate_spawn, pickup_once
from tests.governor.homes import only, result


@pytest.mark.parametrize(
    ("word", "state"),
    [
        ("error", "failed"),
        ("FAILURE", "failed"),
        ("Timed out", "failed"),
        ("success", "completed"),
        ("cancelled", "blocked"),
        ("crashed", "crash"),
    ],
)
def test_another_word_for_an_ending_is_the_same_result(home, word, state):
    home.policy = only()
    first = home.evaluate(result(state=word))
    assert (first["reason"], first["key"]) == ("OK", f"cafe|{state}")
    assert home.evaluate(result(state=state))["reason"] == "DEDUP_HIT"


def test_errors_trip_the_circuit(home):
    home.policy = only(circuit_max_streak=2)
    reasons = [home.evaluate(result(task, state="error"))["reason"] for task in "abc"]
    assert reasons == ["OK", "OK", "CIRCUIT_TRIP"]


@pytest.mark.parametrize("word", ["finished", "not done", "no error", "paused"])
def test_an_unknown_ending_spawns_nothing(home, word):
    assert home.evaluate(result(state=word))["reason"] == "NON_TERMINAL"


def test_a_whole_number_is_the_same_name_as_its_digits(home):
    home.policy = only()
    assert home.evaluate(result(1234, 1234567))["task_id"] == "1234"
    assert home.evaluate(result("1234", "1234567"))["reason"] == "DEDUP_HIT"


@pytest.mark.parametrize(
    "fields",
    [{"task_id": True}, {"task_id": 12.0}, {"head_sha": 123456}, {"terminal_state": 0}],
    ids=str,
)
def test_a_number_that_is_in_doubt_is_refused(home, fields):
    assert "put it in quotes" in home.evaluate(result() | fields)["detail"]


def test_the_launcher_gets_text_and_the_usual_word(tmp_path):
    path, launched = tmp_path / "result.json", []
    path.write_text(json.dumps(result(1234, state="error", parent=7)))
    assert pickup_once(path, callback_launch_fn=launched.append)
    assert launched == [result("1234", state="failed", parent="7")]


def test_a_ledger_is_read_by_the_same_rules(tmp_path):
    ledger = tmp_path / "done.jsonl"
    ledger.write_text(json.dumps(result(1234, state="error")) + "\n")
    paths = {"counters_path": tmp_path / "counters.json", "ledger_path": ledger}
    assert evaluate_spawn(result("1234", state="failed"), **paths)["reason"] == "DEDUP_HIT"


@pytest.mark.parametrize(("text", "minutes", "seconds"), [("1h", 60, 3600), ("20", 20, 20)])
def test_the_times_of_a_policy_may_be_text(text, minutes, seconds):
    policy = Policy.from_dict({"circuit_window_min": text, "circuit_cooldown": text})
    assert policy == Policy(circuit_window_min=minutes, circuit_cooldown=seconds)


def test_a_bad_time_in_a_policy_is_named():
    with pytest.raises(BadInput, match='policy: circuit_cooldown: "soon" is not a time'):
        Policy.from_dict({"circuit_cooldown": "soon"})
