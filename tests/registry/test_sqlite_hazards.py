"""What the program around a SQLite registry can do to it without meaning to."""

import itertools
import os
import resource
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mam_fsm import Registry, RegistryError, RegistryReplaced, locks
from mam_fsm.registry.sqlite import database, store
from tests.support import interrupted, python


@pytest.fixture
def location(tmp_path):
    return tmp_path / "project" / ".mam-fsm"


def states_seen_elsewhere(location):
    code = """
        import sys, mam_fsm
        with mam_fsm.Registry(sys.argv[1]) as reg:
            print(*(job.state for job in reg.jobs()))
    """
    with python(code, location) as process:
        return process.stdout.read().split()


@pytest.mark.skipif(sys.platform != "linux", reason="needs open-file locks")
def test_commits_survive_a_copy_of_the_project_by_the_same_process(reg, location, tmp_path):
    job = reg.create()
    Registry(location).close()
    shutil.copytree(location.parent, tmp_path / "sandbox")
    assert states_seen_elsewhere(location) == ["pending"]
    reg.send(job.id, "inject")
    assert states_seen_elsewhere(location) == ["injecting"]


def test_nothing_is_written_to_a_database_that_was_deleted_under_us(reg, location):
    reg.create()
    shutil.rmtree(location)  # as `git clean -xfd` does
    with pytest.raises(RegistryReplaced, match="was deleted or replaced"):
        reg.jobs()

    with Registry(location) as anew:
        anew.create()
        shutil.rmtree(location)
        assert states_seen_elsewhere(location) == []
        for stale in (anew, reg):
            with pytest.raises(RegistryReplaced):
                stale.create()
        assert states_seen_elsewhere(location) == []


def test_a_registry_that_was_replaced_while_we_had_no_connection_is_not_adopted(reg, location):
    reg.create()
    reg.close()
    shutil.rmtree(location)
    assert states_seen_elsewhere(location) == []
    with pytest.raises(RegistryReplaced):
        reg.create()
    assert states_seen_elsewhere(location) == []


def test_last_connection_folds_the_log_in_and_leaves_no_file_open(location):
    Registry(location).close()
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with Registry(location) as one, Registry(location) as other:
        other.cancel(one.create().id)
    assert [path.name for path in location.glob("registry.db*")] == ["registry.db"]
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_log_that_grew_behind_a_stopped_reader_shrinks_again(reg, location):
    log = location / "registry.db-wal"
    with closing(sqlite3.connect(location / "registry.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM jobs").fetchall()
        while log.stat().st_size <= database.LOG_LIMIT:
            reg.create(data={"filler": "x" * 1_000_000})
    for _ in range(3):
        reg.create()
    assert log.stat().st_size <= database.LOG_LIMIT


def test_connection_that_was_opened_read_only_is_replaced(reg):
    reg.core.read(lambda tx: tx.execute("PRAGMA query_only = ON"))
    assert reg.get(reg.create().id).state == "pending"


def test_opening_at_the_file_limit_says_so(reg, location):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(RegistryError, match="limit of open files"):
            Registry(location)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_old_sqlite_is_refused_by_name_before_anything_is_created(location, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(RegistryError, match=r"needs SQLite 3\.35 or newer"):
        Registry(location)
    assert not location.exists()


def test_ctrl_c_anywhere_in_a_write_leaves_no_lock_held(reg, location, monkeypatch):
    monkeypatch.setattr(store, "BUSY_TIMEOUT", 5)

    def write():
        reg.core.store.write(lambda tx: tx.query("SELECT 1"))

    with ThreadPoolExecutor(1) as other_thread:
        for point in itertools.count():
            # A REPL keeps the last exception, and with it every frame's variables.
            if not (_kept := interrupted(write, point)):
                break
            assert not locks.is_locked(location / "write.lock"), point
            other_thread.submit(write).result()
    assert point > 20
