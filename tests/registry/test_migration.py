"""A registry of an older format: read as it is, and migrated whole by the first write."""

import itertools
import shutil
import signal
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import orjson
import pytest

from mam_fsm import Governor, Limits, Registry, RegistryError, RegistryReplaced, WaitTimeout
from mam_fsm.registry import stored_specs
from mam_fsm.testing import FakeClock
from tests.formats.snapshot import NOW, as_known_to, snapshot
from tests.support import python

OLD = Path(__file__).parents[1] / "formats" / "v2"


@pytest.fixture(params=["sqlite", "postgres"])
def store(request):
    return request.param


@pytest.fixture
def new_old(request, store, tmp_path):
    """Makes a copy of what release 0.2 stored, and returns its location."""
    numbers = itertools.count()

    def copy():
        if store == "sqlite":
            return str(shutil.copytree(OLD / "sqlite", tmp_path / str(next(numbers))))
        cluster = request.getfixturevalue("cluster")
        url = cluster.new_registry()
        cluster.sql(
            (OLD / "postgres.sql").read_text("utf-8").replace("mam_fsm", url.rpartition("=")[2])
        )
        return url

    return copy


@pytest.fixture
def is_migrated(request, store):
    def look(location):
        if store == "postgres":
            sql = "SELECT version FROM formats WHERE part = 'registry'"
            return request.getfixturevalue("cluster").sql(sql, registry=location) == [(2,)]
        with closing(sqlite3.connect(f"{location}/registry.db")) as db:
            return db.execute("PRAGMA user_version").fetchall() == [(3,)]

    return look


def assert_whole(location, store):
    with Registry(location, clock=FakeClock(NOW)) as reg:
        expected = orjson.loads((OLD / f"{store}.json").read_bytes())
        found = snapshot(reg)
        found["jobs"] = found["jobs"][: len(expected["jobs"])]
        assert as_known_to(expected, found) == expected


def test_reading_migrates_nothing_and_sees_anothers_migration(new_old, is_migrated):
    location = new_old()
    with Registry(location, clock=FakeClock(NOW)) as reg:
        assert (reg.get("reviewed").state, reg.get("reviewed").needs) == ("completed", ())
        assert [entry.kind for entry in reg.log("reviewed")] == ["step"] * 7 + ["note"]
        assert (reg.limits(), len(reg.clocks("waiting"))) == (Limits(), 1)
        assert Governor(reg).decisions()
        assert list(reg.follow(job="reviewed")) == reg.history("reviewed")
        assert not is_migrated(location)
        Registry(location, clock=FakeClock(NOW)).create(id="child", parent="waiting")
        assert is_migrated(location)
        assert reg.get("child").parent == "waiting"


def test_a_write_that_fails_leaves_the_registry_usable(new_old, store):
    location = new_old()
    with Registry(location, clock=FakeClock(NOW)) as reg:
        with pytest.raises(LookupError):
            reg.cancel("nobody")
        assert reg.get("waiting").state == "pending"
        assert reg.create(parent="waiting").parent == "waiting"


KILLED = """
    import itertools, os, sys, mam_fsm
    from mam_fsm.registry.sqlite import database
    location, last, count = sys.argv[1], int(sys.argv[2]), itertools.count()
    reg = mam_fsm.Registry(location, clock=lambda: float(sys.argv[3]))

    def statement():
        if next(count) == last:
            os.kill(os.getpid(), 9)

    if "://" in location:
        from mam_fsm.registry.postgres.connection import Connection
        run = Connection.run
        # One at a time, so that the server has really run each before the kill.
        Connection.run = lambda self, many: [statement() or run(self, [one])[0] for one in many]
    else:
        reg.core.read(lambda tx: tx.db.set_trace_callback(lambda sql: statement()))
    reg.set_limits(mam_fsm.Limits(turns_per_day=1))
"""


@pytest.mark.timeout(400)
def test_a_kill_at_any_statement_leaves_it_old_or_new_and_whole(new_old, is_migrated, store):
    location, seen = new_old(), []
    for last in itertools.count():
        with python(KILLED, location, last, NOW) as process:
            status = process.wait(60)
        seen.append(is_migrated(location))
        if status == 0 or seen[-1]:
            break
        assert status == -signal.SIGKILL
    assert len(seen) > 25
    assert seen[-1]
    assert_whole(location, store)


def test_eight_processes_race_to_migrate(new_old, store):
    code = """
        import sys, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1], clock=lambda: float(sys.argv[2]))
        print("ready")
        input()
        reg.create(parent="waiting")
    """
    location = new_old()
    with ExitStack() as stack:
        racers = [stack.enter_context(python(code, location, NOW)) for _ in range(8)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            print(file=racer.stdin, flush=True)
        assert [racer.wait(120) for racer in racers] == [0] * 8
    assert len(Registry(location, clock=FakeClock(NOW)).jobs(parent="waiting")) == 8
    assert_whole(location, store)


def test_a_spec_that_cannot_be_read_is_that_jobs_problem_alone(timed, clock, caplog):
    timed.create(id="future"), timed.create(id="ordinary")
    body = orjson.dumps(timed.spec("future").to_dict() | {"colour": "red"}).decode()

    def from_a_newer_release(tx):
        tx.execute("INSERT INTO specs VALUES (?, ?)", (digest := stored_specs._hash(body), body))
        tx.execute("UPDATE jobs SET spec = ? WHERE id = 'future'", (digest,))

    timed.core.write(from_a_newer_release)
    with timed.claim(0) as job:
        assert job.release().id == "ordinary"
    clock.advance(1000)
    assert [job.id for job in timed.sweep()] == [job.id for job in timed.jobs()] == ["ordinary"]
    with pytest.raises(WaitTimeout):
        timed.claim(0).__enter__()
    with pytest.raises(RegistryError, match=r"job future has a spec .* cannot read.*colour"):
        timed.get("future")
    assert "job future" in caplog.text


def test_a_schema_that_was_made_again_is_not_adopted(cluster):
    url = cluster.new_registry()
    with Registry(url) as reg:
        reg.create()
        cluster.sql(f"DROP SCHEMA {url.rpartition('=')[2]} CASCADE")
        with Registry(url) as anew:
            with pytest.raises(RegistryReplaced):
                reg.create()
            assert anew.jobs() == []
