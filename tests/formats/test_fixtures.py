"""What any earlier release stored still opens whole, and can be carried on."""

import shutil

import orjson
import pytest

from mam_fsm import Governor, Limits, Registry, Report, delegate, evaluate_spawn
from mam_fsm.governor.decisions import read_log
from mam_fsm.testing import FakeClock
from tests.formats.snapshot import FIXTURES, NOW, POLICY, as_known_to, candidate, restore, snapshot


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.param


@pytest.fixture
def old(request, stored, store):
    """The registry in a fixture, at the time at which it was left."""
    cluster = request.getfixturevalue("cluster") if store == "postgres" else None
    location = restore(stored, stored.parent, cluster)
    with Registry(location, clock=FakeClock(NOW)) as reg:
        yield reg


def test_registry_reads_as_it_did_in_the_release_that_wrote_it(old, stored, store):
    expected = orjson.loads((stored / f"{store}.json").read_bytes())
    assert as_known_to(expected, snapshot(old)) == expected
    reasons = {"limit", "agent_failed", "exception", "interrupted", "abandoned", "cancelled"}
    assert {job["reason"] for job in expected["jobs"]} >= reasons | {"timeout", "owner_lost"}


def test_live_jobs_carry_on_with_what_their_limits_have_left(old):
    with old.claim(timeout=0) as job:
        assert job.id == "waiting"
        job.send("cancel")
    cursor = old.cursor()
    assert old.send("released", "retry").state == "rolling"
    assert old.send("released", "retry").reason == "limit"
    assert [step.dst for step in old.follow(cursor, job="released")] == ["rolling", "failed"]
    assert old.get(old.create().id).state == "pending"


@pytest.mark.parametrize("stored", FIXTURES[2:], indirect=True, ids=lambda folder: folder.name)
def test_families_and_spending_carry_on(old):
    old.cancel("failed-once-r1")
    assert old.get("dependent").reason == "dependency_failed"
    old.set_limits(Limits(usd_per_day=0.25))
    assert delegate(old, "Go", worker=lambda turn: Report("done")).reason == "daily_limit"


def test_governor_remembers_its_spawns_its_trip_and_its_queue(old):
    governor = Governor(old, POLICY)
    assert all(then.reason == now.reason for then, now in governor.replay())
    assert governor.evaluate(candidate("task-1")).reason == "DEDUP_HIT"
    assert [decision.decision for decision in governor.drain()] == ["TRIP"]
    assert governor.reset()
    assert [(d.task_id, d.decision) for d in governor.drain()] == [("queued", "ALLOW")]
    assert governor.evaluate(candidate("task-5")).reason == "SINGLEFLIGHT_LIVE"


def test_mirror_goes_on_where_it_stopped(stored):
    folder = stored / "sqlite"
    before = (folder / "events.log").read_bytes()
    with Registry(folder, clock=FakeClock(NOW)) as reg:
        reg.cancel("waiting")
    after = (folder / "events.log").read_bytes()
    assert after.startswith(before)
    assert orjson.loads(after.removeprefix(before))["job_id"] == "waiting"
    assert orjson.loads((folder / "waiting.json").read_bytes())["status"] == "cancelled"


def test_governors_plain_files_keep_their_counts_their_trip_and_their_log(stored):
    folder = stored / "governor"
    paths = {"counters_path": folder / "counters.json", "ledger_path": folder / "ledger.jsonl"}

    def reason(task, now=NOW):
        return evaluate_spawn(candidate(task), now=now, policy=POLICY, **paths)["reason"]

    logged = [record["decision"] for record in read_log(folder / "spawn_decisions.jsonl")]
    assert logged == ["ALLOW", "ALLOW", "ALLOW", "BLOCK", "BLOCK", "QUEUE", "TRIP"]
    assert [*map(reason, ("task-1", "known", "new"))] == ["DEDUP_HIT", "DEDUP_HIT", "CIRCUIT_TRIP"]
    (folder / "counters.json.tripped").unlink()
    assert [*map(reason, ("fourth", "fifth", "sixth"))] == ["OK", "OK", "RATE_EXCEEDED"]
