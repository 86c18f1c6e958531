"""An owner's lock file serves one job after another, and never keeps a job alive that was left."""

import gc
import os
import shutil

import pytest

from mam_fsm import Registry, RegistryError, WaitTimeout
from tests.support import python


@pytest.fixture
def location(tmp_path):
    return tmp_path / "registry"


def files(location):
    return set(location.glob("owners/*"))


def run_a_job(reg):
    with reg.job() as job:
        job.send("cancel")


def state_seen_elsewhere(location, id):
    code = "import sys, mam_fsm; print(mam_fsm.Registry(sys.argv[1]).get(sys.argv[2]).state)"
    with python(code, location, id) as process:
        return process.stdout.read().strip()


def test_one_file_is_kept_however_many_jobs_were_owned(reg, location):
    with reg.job() as one, reg.job() as other:
        assert len(files(location)) == 2
        one.send("cancel"), other.send("cancel")
    kept = files(location)
    run_a_job(reg)
    assert len(kept) == 1
    assert files(location) == kept


def test_a_claim_that_finds_nothing_keeps_the_file_too(reg, location):
    run_a_job(reg)
    kept = files(location)
    with pytest.raises(WaitTimeout):
        reg.claim(timeout=0).__enter__()
    assert files(location) == kept


def test_the_kept_file_goes_with_its_registry_or_its_process(location):
    reg = Registry(location)
    run_a_job(reg)
    del reg
    gc.collect()
    assert files(location) == set()

    code = """
        import sys, mam_fsm
        with (reg := mam_fsm.Registry(sys.argv[1])).job() as job:
            job.send("cancel")
    """
    with python(code, location) as process:
        assert process.wait(60) == 0
    assert files(location) == set()


def test_a_job_that_could_not_be_ended_is_not_kept_alive_by_the_next(reg, monkeypatch):
    def broken(work):
        raise RegistryError("disk full")

    with monkeypatch.context() as patch, pytest.raises(RegistryError), reg.job(id="left"):
        patch.setattr(reg.core.store, "write", broken)
    with reg.job() as job:
        assert reg.get("left").reason == "owner_lost"
        job.send("cancel")


def remove_the_file(location):
    files(location).pop().unlink()


def restore_a_copy(location):
    (location / "owners").rename(location / "old")
    shutil.copytree(location / "old", location / "owners")


@pytest.mark.parametrize("mishap", [remove_the_file, restore_a_copy])
def test_a_kept_file_that_others_would_not_find_locked_is_not_used(reg, location, mishap):
    run_a_job(reg)
    mishap(location)
    with reg.job() as job:
        assert state_seen_elsewhere(location, job.id) == "pending"
        job.send("cancel")


def test_a_forked_child_does_not_live_on_its_parents_file(reg):
    run_a_job(reg)
    if (child := os.fork()) == 0:
        try:
            with reg.job(id="childs"):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with reg.job() as job:
        assert reg.get("childs").reason == "owner_lost"
        job.send("cancel")
