import json
import os
from datetime import UTC, datetime, timedelta, timezone

import pytest

from mam_fsm import BadInput, evaluate_spawn
from mam_fsm.governor import on_files
from mam_fsm.governor.decisions import read_log
from mam_fsm.locks import lock
from tests.governor.homes import only, result


def assert_fault(record, path):
    assert (record["decision"], record["reason"]) == ("BLOCK", "GOVERNOR_ERROR")
    assert path.name in record["detail"]


def test_only_the_counters_path_is_needed(tmp_path):
    counters = tmp_path / "new" / "counters.json"
    record = evaluate_spawn(result(), counters_path=str(counters))
    assert record["decision"] == "ALLOW"
    assert json.loads(counters.with_name("spawn_decisions.jsonl").read_text()) == record
    assert abs(datetime.fromisoformat(record["ts"]) - datetime.now(UTC)) < timedelta(minutes=5)


def test_now_is_a_datetime_in_any_zone_or_epoch_seconds(files):
    seoul = datetime(2026, 6, 24, 10, 16, 59, 900_000, timezone(timedelta(hours=9)))
    for now in (seoul, seoul.timestamp(), int(seoul.timestamp())):
        assert files.evaluate(result(), now=now)["ts"] == "2026-06-24T01:16:59Z"


@pytest.mark.parametrize("now", ["today", float("nan"), 1.8e15, True])
def test_a_senseless_now_blocks(files, now):
    record = files.evaluate(result(), now=now)
    assert (record["reason"], record["detail"][:11]) == ("GOVERNOR_ERROR", "now must be")


@pytest.mark.parametrize("path", [None, "", "a\0b/counters.json"])
def test_a_senseless_path_blocks(path):
    record = evaluate_spawn(result(), counters_path=path)
    assert (record["reason"], record["task_id"]) == ("GOVERNOR_ERROR", "task-7")


def test_refusals_leave_the_counters_alone(files):
    files.evaluate(result(state="running"))
    assert not files.counters.exists()
    files.evaluate(result())
    before = files.counters.read_bytes()
    for candidate in (result(), result(sha="beef"), {}):
        files.evaluate(candidate)
    files.evaluate(result("other"), live_lock_present=True)
    assert files.counters.read_bytes() == before


def test_the_callers_lock_stops_whatever_max_live_is(files):
    files.policy = only()
    assert files.evaluate(result(), live_lock_present=True)["reason"] == "SINGLEFLIGHT_LIVE"


def test_damaged_counters_block_and_are_kept(files, clock):
    files.evaluate(result())
    clock.advance(86400)
    good = files.counters.read_bytes()
    damage = [good[:cut] for cut in range(0, len(good) - 1, 7)]
    damage += [b"{}", b"[]", b"null", b'{"version": 1}', b"\0" * 64, b"\xff"]
    damage += [good.replace(b";task-7=1", b";task-7=0"), good.replace(b"cafe", b"caff")]
    for content in damage:
        files.counters.write_bytes(content)
        assert_fault(files.evaluate(result("other")), files.counters)
        assert files.counters.read_bytes() == content
    assert len(files.records()) == 1 + len(damage)


def test_counters_that_an_editor_only_reformatted_still_count(files):
    awkward = result('a "b" \\ ;c=1; 작업')
    assert files.evaluate(awkward)["decision"] == "ALLOW"
    text = json.dumps(json.loads(files.counters.read_text()), indent=2, sort_keys=True)
    files.counters.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert files.evaluate(awkward)["reason"] == "DEDUP_HIT"


def test_counters_with_an_added_key_block(files):
    files.evaluate(result())
    files.counters.write_text(files.counters.read_text().replace('{"times"', '{"mine":1,"times"'))
    assert_fault(files.evaluate(result("other")), files.counters)


def test_newer_formats_are_refused_by_name(files):
    files.evaluate(result())
    for path in (files.counters, files.log):
        path.write_text(path.read_text().replace('"version":1', '"version":2'))
    assert "format version 2" in files.evaluate(result())["detail"]
    with pytest.raises(BadInput, match="format version 2"):
        list(read_log(files.log))


def test_counters_that_are_a_folder_block(files):
    files.counters.mkdir()
    assert_fault(files.evaluate(result()), files.counters)


def test_a_link_to_the_counters_shares_their_budget(files, tmp_path, clock):
    (tmp_path / "link.json").symlink_to(files.counters)
    files.evaluate(result())
    clock.advance(60)
    linked = evaluate_spawn(result("b"), counters_path=tmp_path / "link.json", now=clock())
    assert (linked["reason"], files.evaluate(result("c"))["reason"]) == ("OK", "RATE_EXCEEDED")


def test_a_lock_that_is_never_released_blocks(files, tmp_path, monkeypatch):
    monkeypatch.setattr(on_files, "LOCK_TIMEOUT", 0.05)
    with lock(tmp_path / ".counters.json.lock"):
        assert_fault(files.evaluate(result()), files.counters)


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_log_that_cannot_be_written_gives_no_spawn_and_spends_nothing(files, tmp_path, earlier):
    files.policy = only(loop_per_task=earlier + 1)
    if earlier:
        files.evaluate(result(sha="beef"))
    (tmp_path / "taken").mkdir()
    assert_fault(files.evaluate(result(), decisions_path=tmp_path / "taken"), tmp_path / "taken")
    assert files.evaluate(result())["reason"] == "OK"
    assert files.evaluate(result(sha="f00d"))["reason"] == "LOOP_EXCEEDED"


def test_the_log_may_be_thrown_away(files):
    assert files.evaluate(result(), decisions_path=os.devnull)["reason"] == "OK"


def test_after_a_torn_line_the_next_record_gets_its_own(files):
    files.evaluate(result("é", state="running"))
    whole = files.log.read_bytes()
    for cut in range(1, len(whole) - 1):
        files.log.write_bytes(whole[:cut])
        record = files.evaluate(result(state="running"))
        torn, line = files.log.read_bytes().splitlines()
        assert (torn, json.loads(line)) == (whole[:cut], record)
        assert list(read_log(files.log)) == [record]


def test_a_marker_made_by_hand_trips_the_circuit(files):
    files.marker.touch()
    assert files.evaluate(result())["decision"] == "TRIP"
    files.marker.unlink()
    assert files.evaluate(result())["decision"] == "ALLOW"


def test_the_marker_is_beside_the_counters_by_default(files, tmp_path):
    files.policy = only(circuit_max_spawn=1)
    seen = [files.evaluate(result(task), circuit_marker_path=None)["decision"] for task in "abc"]
    assert seen == ["ALLOW", "TRIP", "TRIP"]
    assert "circuit_max_spawn=1" in (tmp_path / "counters.json.tripped").read_text()


def test_a_cool_down_removes_the_marker(files, clock):
    files.policy = only(circuit_max_spawn=1, circuit_cooldown=5)
    files.evaluate(result("a"))
    files.evaluate(result("b"))
    assert files.marker.exists()
    clock.advance(5)
    assert files.evaluate(result("b"))["decision"] == "ALLOW"
    assert not files.marker.exists()


def cool_down(files, clock):
    files.policy = only(circuit_max_streak=2, circuit_cooldown=30)
    seen = [files.evaluate(result(task, state="failed"))["decision"] for task in "abc"]
    assert seen == ["ALLOW", "ALLOW", "TRIP"]
    clock.advance(30)


@pytest.mark.parametrize(("state", "then_allowed"), [("completed", 4), ("failed", 1)])
def test_after_a_cool_down_one_probe_goes_first(files, clock, state, then_allowed):
    cool_down(files, clock)
    assert files.evaluate(result("probe", state=state))["decision"] == "ALLOW"
    waiting = [result(f"t{n}") for n in range(4)]
    refusals = [files.evaluate(candidate) for candidate in waiting]
    assert {(r["decision"], r["retry_at"]) for r in refusals} == {("QUEUE", "2027-01-15T08:01:00Z")}
    clock.advance(30)
    assert [files.evaluate(c)["decision"] for c in waiting].count("ALLOW") == then_allowed


def test_a_marker_made_by_hand_trips_the_circuit_during_a_probe(files, clock):
    cool_down(files, clock)
    files.evaluate(result("probe"))
    files.marker.touch()
    assert files.evaluate(result())["decision"] == "TRIP"


def test_a_probe_that_cannot_be_logged_is_not_taken_for_a_reset(files, clock, tmp_path):
    cool_down(files, clock)
    assert_fault(files.evaluate(result("d"), decisions_path=tmp_path), tmp_path)
    assert [files.evaluate(result(task))["decision"] for task in "de"] == ["ALLOW", "QUEUE"]


def test_a_reset_is_logged_though_the_next_decision_is_a_fault(files, clock, tmp_path):
    cool_down(files, clock)
    files.reset()
    assert_fault(files.evaluate(result("d"), ledger_path=tmp_path), tmp_path)
    assert files.evaluate(result("d"))["reset"]


def test_a_marker_that_cannot_be_created_is_not_taken_for_a_reset(files, tmp_path):
    files.policy = only(circuit_max_spawn=1)
    files.evaluate(result("a"))
    (tmp_path / "gone").symlink_to(tmp_path / "nowhere")
    marker = tmp_path / "gone" / "marker"
    for _ in range(2):
        assert_fault(files.evaluate(result("b"), circuit_marker_path=marker), marker)
    assert files.evaluate(result("b"))["decision"] == "TRIP"


def test_a_flag_that_cannot_be_written_is_named_and_the_trip_holds(files, tmp_path):
    files.policy = only(circuit_max_spawn=1)
    files.evaluate(result("a"))
    (tmp_path / "flag").mkdir()
    assert_fault(files.evaluate(result("b"), p0b_flag_path=tmp_path / "flag"), tmp_path / "flag")
    assert files.marker.exists()


def test_a_line_that_is_damaged_in_the_middle_of_the_log_is_named(files, caplog):
    for task in "abc":
        evaluate_spawn(
            result(task), counters_path=files.log.with_name("c.json"), decisions_path=files.log
        )
    first, second, third = files.log.read_bytes().splitlines()
    files.log.write_bytes(b"\n".join([first, second.replace(b":", b";", 1), third, third[:9]]))
    assert len(list(read_log(files.log))) == 2
    assert [(m[:6], " is damaged" in m) for m in caplog.messages] == [
        ("line 2", True),
        ("line 4", False),
    ]
