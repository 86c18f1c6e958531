"""A script that is run again: just after a kill, and with a table that has changed."""

import os
import tempfile
from pathlib import Path

import attrs
import pytest

from mam_fsm import (
    WAIT,
    Edge,
    JobOwned,
    Registry,
    Report,
    SpecError,
    State,
    delegate,
    job_lifecycle,
    run,
    serve,
)
from tests.running.test_resuming import FIX, fix
from tests.running.test_run import events
from tests.running.test_stopping import table
from tests.support import python, until

OWNER = """
    import sys
    from mam_fsm import Registry
    from tests.running.test_resuming import fix

    fix(Registry(sys.argv[1], lease=float(sys.argv[2])), lambda visit: input("coding\\n"))
"""


def temporary_folder(path, monkeypatch, is_ours):
    """Return an owner's environment. One that does not share our folder is as on another host."""
    if is_ours:
        monkeypatch.setattr(tempfile, "tempdir", str(path))
    return os.environ | {"TMPDIR": str(path)}


@pytest.mark.parametrize(("is_same_host", "lease"), [(True, 3600), (False, 2)])
def test_a_killed_script_goes_on_when_run_again_at_once(
    cluster, tmp_path, monkeypatch, is_same_host, lease
):
    location, env = cluster.new_registry(), temporary_folder(tmp_path, monkeypatch, is_same_host)
    with python(OWNER, location, lease, env=env) as owner, Registry(location) as reg:
        owner.stdout.readline()
        owner.kill()
        assert fix(reg, lambda visit: "coded").state == "done"
        assert events(reg) == "owner_lost coded approve"


@pytest.mark.parametrize("has_its_file", [True, False])
def test_an_owner_that_renews_its_lease_keeps_its_job(cluster, tmp_path, monkeypatch, has_its_file):
    location, env = cluster.new_registry(), temporary_folder(tmp_path, monkeypatch, True)
    with python(OWNER, location, 5, env=env) as owner, Registry(location) as reg:
        owner.stdout.readline()
        [file] = Path(tmp_path).glob(f"mam-fsm-owner-{owner.pid}-*")
        if not has_its_file:
            file.unlink()
        with pytest.raises(JobOwned):
            fix(reg, lambda visit: "coded")
        owner.communicate("coded\n", 30)
        assert events(reg) == "coded approve"
        assert until(lambda: not file.exists())


WITH_A_STATE = attrs.evolve(
    FIX,
    states=[*FIX.states, State("linting", deadline=60)],
    edges=[*FIX.edges, Edge("coding", "lint", "linting"), Edge("linting", "linted", "checking")],
)
WITH_AN_EVENT = attrs.evolve(FIX, edges=[*FIX.edges, Edge("coding", "approve", "done")])


@pytest.mark.parametrize(
    ("stored", "ours", "says"),
    [
        (FIX, WITH_A_STATE, 'has no state "linting"'),
        (WITH_A_STATE, FIX, 'also has the state "linting"'),
        (FIX, WITH_AN_EVENT, 'has no "approve" in "coding"'),
    ],
)
def test_handlers_that_do_not_fit_a_stored_table_do_no_work(reg, caplog, stored, ours, says):
    visited = []
    handlers = table(lambda visit: visited.append(visit.job.id) or "coded")
    handlers |= {"linting": WAIT} if ours is WITH_A_STATE else {}
    reg.create(stored, "j")
    reg.create(attrs.evolve(stored, deadline=9999), "k")
    reg.create(ours, "new")
    with pytest.raises(SpecError, match=says):
        run(reg, ours, handlers, id="j")
    serve(reg, ours, handlers, until_idle=True)
    assert visited == ["new"]
    assert [job.version for job in reg.jobs(live=True)] == [0, 0]
    assert caplog.text.count(says) == 1
    reg.cancel("j")
    assert run(reg, ours, handlers, id="j").reason == "cancelled"


def test_other_clocks_and_an_event_that_is_no_longer_used_still_fit(reg):
    reg.create(attrs.evolve(WITH_AN_EVENT, deadline=9999, takeovers=0), "j")
    assert fix(reg, lambda visit: "coded").state == "done"


def test_delegate_holds_only_the_callers_own_handlers_to_their_table(reg):
    old = job_lifecycle()
    new = attrs.evolve(old, edges=[*old.edges, Edge("running", "skip", "completed")])
    options = {"id": "j", "spec": new, "worker": lambda turn: Report("done")}
    reg.create(old, "j")
    with pytest.raises(SpecError, match='has no "skip" in "running"'):
        delegate(reg, "Go", handlers={"running": lambda visit: "skip"}, **options)
    assert delegate(reg, "Go", **options).state == "completed"
