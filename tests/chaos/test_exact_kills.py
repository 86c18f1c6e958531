"""Kills and limits at exact points, which the campaign meets only by chance."""

import signal

import pytest

from tests.chaos import endurance
from tests.support import python, until

OWNER = """
    import contextlib, os, sys, mam_fsm
    reg = mam_fsm.Registry(sys.argv[1], lease=2)
    with contextlib.ExitStack() as stack:
        for _ in range(int(sys.argv[3])):
            if sys.argv[2] == "claim":
                reg.create()
            stack.enter_context(getattr(reg, sys.argv[2])())
        os.kill(os.getpid(), 9)
"""


def die_owning(location, way, count):
    with python(OWNER, location, way, count) as owner:
        assert owner.wait(120) == -signal.SIGKILL


@pytest.mark.parametrize("way", ["job", "claim"])
def test_owner_killed_right_after_taking_a_job_loses_it(reg, location, way):
    die_owning(location, way, 1)
    job = reg.wait(reg.jobs()[0].id, timeout=60)
    assert (job.state, job.reason, job.version) == ("error", "owner_lost", 1)


def test_reader_killed_halfway_through_50_orphans_leaves_the_rest_to_the_next(reg, location):
    reader = """
        import itertools, os, sys, mam_fsm
        from mam_fsm.registry import changes

        def die_in_the_26th_step(tx, *step, send=changes.take_step, count=itertools.count(1)):
            row = send(tx, *step)
            if next(count) == 26:
                tx.query("SELECT 1")
                os.kill(os.getpid(), 9)
            return row

        changes.take_step = die_in_the_26th_step
        mam_fsm.Registry(sys.argv[1]).jobs()
    """
    die_owning(location, "job", 50)
    sql = "SELECT owner, lease_until FROM jobs"
    until(lambda: reg.core.read(lambda tx: all(tx.lost_at(*row) for row in tx.query(sql))))
    with python(reader, location) as process:
        assert process.wait(120) == -signal.SIGKILL
    assert len(reg.sweep()) == 25
    assert {(job.reason, len(reg.history(job.id))) for job in reg.jobs()} == {("owner_lost", 1)}


def test_past_the_file_limit_the_error_says_so_and_every_job_ends(tmp_path):
    error, jobs = endurance.own_too_many(tmp_path, room=30)
    assert "limit of open files" in str(error)
    assert len(jobs) >= 25
    assert {job.state for job in jobs} == {"error"}
