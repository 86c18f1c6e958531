"""The plain files that copy a registry."""

import json
import random
import time

import pytest

from mam_fsm import BadInput, Registry, job_lifecycle, locks
from mam_fsm.registry.sqlite import mirror
from tests.support import python


def read(folder, id):
    return json.loads((folder / f"{id}.json").read_text())


def logged(folder):
    lines = map(json.loads, (folder / "events.log").read_text().splitlines())
    return [(line["job_id"], line["status"]) for line in lines]


def test_files_follow_the_job_and_every_process_remembers_to_keep_them(tmp_path, clock):
    opened_before = Registry(tmp_path, clock=clock)
    opened_before.send(opened_before.create(id="j", data={"a": 1}).id, "inject")
    assert not (tmp_path / "j.json").exists()
    Registry(tmp_path, mirror=True, clock=clock)
    clock.advance(1)
    opened_before.cancel("j")
    Registry(tmp_path).create(id="new")
    assert read(tmp_path, "j") == {
        "format": 1,
        "job_id": "j",
        "status": "cancelled",
        "outcome": "cancelled",
        "reason": "cancelled",
        "version": 2,
        "created_at": read(tmp_path, "j")["created_at"],
        "updated_at": opened_before.get("j").entered_at.isoformat().replace("+00:00", "Z"),
        "data": {"a": 1},
    }
    assert read(tmp_path, "new")["status"] == "pending"
    assert logged(tmp_path) == [("j", "injecting"), ("j", "cancelled")]


def test_reading_a_file_settles_nothing_and_a_sweep_does(tmp_path, clock):
    reg = Registry(tmp_path, mirror=True, clock=clock)
    reg.create(id="j")
    clock.advance(300)
    assert read(tmp_path, "j")["status"] == "pending"
    reg.sweep()
    assert read(tmp_path, "j")["reason"] == "timeout"
    reg.prune(0)
    assert not (tmp_path / "j.json").exists()


def test_files_are_written_outside_the_write_lock_and_cannot_fail_a_commit(tmp_path, monkeypatch):
    reg, locked = Registry(tmp_path, mirror=True), []

    def full_disk(*_, **__):
        locked.append(locks.is_locked(tmp_path / "write.lock"))
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(mirror, "replace_file", full_disk)
        reg.cancel(reg.create(id="j").id)
    assert set(locked) == {False}
    Registry(tmp_path)
    assert read(tmp_path, "j")["status"] == "cancelled"


def test_log_torn_at_any_byte_is_made_whole(tmp_path):
    reg = Registry(tmp_path, mirror=True)
    reg.send(reg.create(id="j").id, "inject")
    log, mark = tmp_path / "events.log", tmp_path / ".mirror"
    start, old_mark = len(log.read_bytes()), mark.read_bytes()
    reg.cancel("j")
    whole = log.read_bytes()
    for cut in range(start, len(whole) + 1):
        log.write_bytes(whole[:cut])
        mark.write_bytes(old_mark)
        reg.get("j")
        assert log.read_bytes() == whole


def test_removed_file_and_damaged_mark_are_repaired(tmp_path, monkeypatch):
    monkeypatch.setattr("mam_fsm.registry.rows.BATCH", 2)
    reg = Registry(tmp_path, mirror=True)
    ids = [reg.cancel(reg.create().id).id for _ in range(5)]
    for id in ids:
        (tmp_path / f"{id}.json").unlink()
    reg.get(ids[0])
    assert read(tmp_path, ids[0])["status"] == "cancelled"
    (tmp_path / ".mirror").write_text("{")
    reg.jobs()
    assert [read(tmp_path, id)["status"] for id in ids] == ["cancelled"] * 5
    assert logged(tmp_path) == [(id, "cancelled") for id in ids]


def test_file_never_goes_back_under_racing_writers_that_are_killed(tmp_path):
    code = """
        import sys, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1])
        while True:
            for event in ("delivered", "review", "revise"):
                try:
                    print(reg.send("j", event).version)
                except mam_fsm.InvalidTransition:
                    pass
    """
    reg, chance, seen = Registry(tmp_path, mirror=True), random.Random(1), []
    reg.send(reg.create(job_lifecycle(10_000), "j").id, "inject")
    for _ in range(3):
        with python(code, tmp_path) as one, python(code, tmp_path) as other:
            assert one.stdout.readline() and other.stdout.readline()
            end = time.monotonic() + chance.uniform(0.05, 0.2)
            while time.monotonic() < end:
                seen.append(read(tmp_path, "j")["version"])
    assert seen == sorted(seen)
    history = reg.history("j")
    assert logged(tmp_path) == [("j", step.dst) for step in history]
    assert read(tmp_path, "j")["version"] == len(history)


def test_mirror_needs_a_folder():
    with pytest.raises(BadInput, match="folder"):
        Registry("postgresql:///unused", mirror=True)


def test_stopped_copier_is_waited_for_once_and_the_files_catch_up_later(tmp_path, monkeypatch):
    reg, waits = Registry(tmp_path, mirror=True), []
    with locks.lock(tmp_path / ".mirror.lock"), monkeypatch.context() as patch:
        patch.setattr(locks, "_queue", lambda file, timeout: waits.append(timeout))
        assert reg.wait(reg.cancel(reg.create(id="j").id).id).state == "cancelled"
    assert len(waits) == 1
    reg.get("j")
    assert read(tmp_path, "j")["status"] == "cancelled"
