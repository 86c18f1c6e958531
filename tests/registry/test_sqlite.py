"""What is particular to a registry in a folder."""

import os
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from mam_fsm import BadInput, Registry, RegistryBusy, RegistryError, job_lifecycle, locks
from mam_fsm.registry import claiming, watcher
from mam_fsm.registry.sqlite import database, store
from tests.support import python, until

OWNER = """
    import sys, mam_fsm
    with mam_fsm.Registry(sys.argv[1], lease=0.1).job(id="j") as job:
        print("owning")
        input()
        for event in ("inject", "delivered", "complete"):
            job.send(event)
"""


@pytest.fixture
def location(tmp_path):
    return tmp_path / "odd ?name#%20"


def pragma(location, statement):
    with closing(sqlite3.connect(location / "registry.db")) as db:
        return db.execute(f"PRAGMA {statement}").fetchone()


def test_default_folder_is_private_and_ignored_by_git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "-q"], check=True)
    Registry().create()
    assert (tmp_path / ".git/mam-fsm").stat().st_mode & 0o777 == 0o700
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""
    monkeypatch.setenv("MAM_REGISTRY_DIR", "elsewhere")
    assert Registry().location == str(tmp_path.resolve() / "elsewhere")


def test_commits_are_fsynced(reg):
    assert reg.core.read(lambda tx: tx.query("PRAGMA synchronous"))[0][0] >= 2


def test_newer_format_is_refused_by_name(location):
    Registry(location).close()
    pragma(location, "user_version = 5")
    with pytest.raises(RegistryError, match=r"format version 5, .* up to 4; upgrade"):
        Registry(location)


@pytest.mark.parametrize("content", [b"", b"not a database" * 99])
def test_damaged_file_is_named_and_kept(location, content):
    Registry(location).close()
    (location / "registry.db").write_bytes(content)
    with pytest.raises(RegistryError, match=r"registry\.db is damaged"):
        Registry(location)
    assert (location / "registry.db").read_bytes() == content


def test_place_that_cannot_hold_a_registry_is_named(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(RegistryError, match=r"cannot use registry .*file.*Not a directory"):
            Registry(path)
    with pytest.raises(BadInput, match="clock"):
        Registry(tmp_path, clock=5)
    for wrong in ("", 7, "mysql://me:secret@host/db"):
        with pytest.raises(BadInput, match="a folder or a postgresql") as raised:
            Registry(wrong)
        assert "secret" not in str(raised.value)


def test_stopped_owner_is_alive_and_carries_on(reg, location):
    with python(OWNER, location) as owner:
        assert owner.stdout.readline() == "owning\n"
        owner.send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            reg.wait("j", 1)
        owner.send_signal(signal.SIGCONT)
        owner.communicate("\n", timeout=30)
    assert reg.get("j").state == "completed"


def test_owners_death_wakes_a_waiter_and_its_file_goes(reg, location, monkeypatch):
    if hasattr(os, "pidfd_open"):
        monkeypatch.setattr(watcher, "POLL", 600)
    with python(OWNER, location) as owner, ThreadPoolExecutor() as pool:
        assert owner.stdout.readline() == "owning\n"
        waiter = pool.submit(reg.wait, "j", 60)
        until(lambda: list(location.glob("waiters/*")))
        owner.kill()
        assert waiter.result(30).reason == "owner_lost"
    assert list((location / "owners").iterdir()) == []


def test_what_killed_processes_leave_is_tidied_away(reg, location):
    (location / "waiters").mkdir()
    os.mkfifo(location / "waiters" / "killed")
    with reg.job() as job:
        (location / "owners" / "1-killed").touch()
        reg.sweep()
        assert len(list((location / "owners").iterdir())) == 1
        job.send("cancel")
    reg.close()
    assert [*location.glob("owners/*"), *location.glob("waiters")] == []


def test_a_waiter_is_woken_after_the_waiters_folder_has_come_and_gone(reg, location, monkeypatch):
    monkeypatch.setattr(watcher, "POLL", 600)
    for _ in range(2):
        job = until(lambda: (new := reg.create()) and not (location / "waiters").exists() and new)
        with ThreadPoolExecutor() as pool:
            waiter = pool.submit(reg.wait, job.id, 60)
            until(lambda: list(location.glob("waiters/[!.]*")))
            reg.cancel(job.id)
            assert waiter.result(30).state == "cancelled"


def test_an_owners_step_writes_three_pages(reg, location):
    log, frame = location / "registry.db-wal", 24 + pragma(location, "page_size")[0]
    with reg.job() as job:
        before = log.stat().st_size
        job.send("inject")
        assert log.stat().st_size - before == 3 * frame  # the job, the history, and its index
        job.send("cancel")


def test_live_jobs_are_listed_without_reading_the_ended_ones(reg):
    def steps():
        counted = []
        reg.core.store._tx.db.set_progress_handler(lambda: counted.append(1), 1)
        assert len(reg.jobs(live=True)) == 2
        return len(counted)

    reg.create()
    with reg.job() as job:
        reg.cancel(reg.create().id)
        steps()  # prepares the statements
        few = steps()
        for _ in range(20):
            reg.cancel(reg.create().id)
        assert steps() == few
        job.send("cancel")


def test_reading_the_front_of_a_queue_costs_the_same_however_long_it_is(reg):
    def steps():
        counted = []
        reg.core.store._tx.db.set_progress_handler(lambda: counted.append(1), 1)
        front = reg.core.read(lambda tx: claiming.page(tx, claiming.at_its_start(None), None))
        assert [row.seq for row in front] == [1, 2, 3, 4]
        return len(counted)

    for _ in range(4):
        reg.create()
    reg.core.write(lambda tx: tx.execute("UPDATE jobs SET priority = 1 WHERE seq < 3"))
    steps()  # prepares the statements
    few = steps()
    for _ in range(20):
        reg.create()
    assert steps() == few


def test_writer_stopped_in_a_commit_makes_others_busy_not_wrong(
    timed, location, clock, monkeypatch
):
    monkeypatch.setattr(store, "BUSY_TIMEOUT", 0.2)
    steady, due = timed.create(), timed.create(job_lifecycle(pending=1))
    clock.advance(2)
    with locks.lock(location / "write.lock"):
        assert timed.get(steady.id) == steady
        for use in (timed.create, lambda: timed.get(due.id), lambda: timed.wait(due.id)):
            with pytest.raises(RegistryBusy, match="stopped in the middle of a commit"):
                use()
    monkeypatch.undo()
    assert timed.get(due.id).reason == "timeout"


def test_use_from_inside_a_transaction_is_refused_at_once(reg):
    for use in (reg.create, reg.jobs):
        with pytest.raises(RegistryBusy, match="signal handler"):
            reg.core.write(lambda tx, use=use: use())
    assert reg.jobs() == []


def test_child_keeps_its_commits_when_the_parent_closes_the_database(location):
    code = """
        import os, sys, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1])
        reg.create(id="parent")
        (opened, opening), (closed, closing) = os.pipe(), os.pipe()
        if os.fork() == 0:
            reg.create(id="before")
            os.write(opening, b".")
            os.read(closed, 1)
            reg.create(id="after")
            os._exit(0)
        os.read(opened, 1)
        reg.jobs()
        reg.close()
        os.write(closing, b".")
        os.wait()
    """
    with python(code, location) as process:
        assert process.wait(60) == 0
    assert [job.id for job in Registry(location).jobs()] == ["parent", "before", "after"]


@pytest.mark.parametrize(
    ("line", "mode"),
    [
        ("host:/x {} nfs4 rw 0 0", "delete"),
        ("share {} virtiofs rw 0 0", "delete"),
        ("//me@host/x on {} (smbfs, nodev)", "delete"),
        ("host:/x {}-beside nfs4 rw 0 0", "wal"),
        ("/dev/sdb {} ext4 rw 0 0", "wal"),
    ],
)
@pytest.mark.parametrize("moved_there", [False, True])
def test_shared_folder_uses_the_rollback_journal(tmp_path, monkeypatch, line, mode, moved_there):
    point = tmp_path.resolve() / "a b"
    if moved_there:
        Registry(point / "r").close()
    written = str(point) if " on " in line else str(point).replace(" ", r"\040")
    table = f"/dev/sda / ext4 rw 0 0\n{line.format(written)}\n"
    monkeypatch.setattr(database, "mount_table", lambda: table)
    with Registry(point / "r") as reg:
        assert reg.cancel(reg.create().id).state == "cancelled"
    assert pragma(point / "r", "journal_mode") == (mode,)


def test_dead_owner_does_not_look_alive_while_its_file_is_tidied_away(location, reg, monkeypatch):
    path, seen = location / "owners" / "1-killed", []
    path.touch()
    monkeypatch.setattr(type(path), "unlink", lambda _: seen.append(locks.is_locked(path)))
    reg.sweep()
    assert seen == [False]
