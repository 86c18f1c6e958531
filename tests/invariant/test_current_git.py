"""Refs in a reftable and files in LFS, which need a current git and git-lfs."""

import time

import pytest

from tests.invariant.checker import git
from tests.invariant.stage import Stage, commit, write
from tests.invariant.test_kills import require_whole
from tests.invariant.test_property import play
from tests.support import until

pytestmark = pytest.mark.current_git


@pytest.fixture
def reftable(monkeypatch):
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")


@pytest.mark.parametrize("seed", range(3))
def test_the_property_holds_with_a_reftable(seed, reftable, tmp_path, monkeypatch):
    play(seed, tmp_path, monkeypatch)
    assert git(tmp_path / "app", "rev-parse", "--show-ref-format") == "reftable"


def test_a_reftable_checkout_works_where_new_repositories_have_none(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "reftable")
    with Stage(tmp_path, monkeypatch) as stage:
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", "files")
        stage.create("a")
        stage.run()
        require_whole(stage, "a")


def test_a_job_is_whole_after_a_kill_that_leaves_its_reftable_locked(
    reftable, tmp_path, monkeypatch
):
    with Stage(tmp_path, monkeypatch) as stage:
        stage.set_trap(
            1, True, " commit -q", path=stage.folders / "a/.git/reftable/tables.list.lock"
        )
        stage.create("a")
        stage.run()
        assert stage.deaths == 1
        require_whole(stage, "a")


def test_a_job_waits_while_another_git_has_the_users_reftable(
    reftable, pool, tmp_path, monkeypatch
):
    with Stage(tmp_path, monkeypatch) as stage:
        (lock := stage.app / ".git/reftable/tables.list.lock").touch()
        stage.create("a")
        night = pool.submit(stage.run, 1)
        until(lambda: any(" branch --force" in c.read_text() for c in tmp_path.glob("calls.*")))
        time.sleep(0.5)  # git by itself waits for 0.1 s
        lock.unlink()
        night.result()
        require_whole(stage, "a")


def test_a_lock_that_stays_on_the_users_reftable_is_named_and_left(reftable, tmp_path, monkeypatch):
    """The lock is for all of the user's refs, so nothing shows that a killed job's git left it."""
    with Stage(tmp_path, monkeypatch) as stage:
        (lock := stage.app / ".git/reftable/tables.list.lock").touch()
        stage.create("a")
        stage.run(1)
        assert "cannot lock references" in stage.reg.get("a").detail
        lock.unlink()
        retry = stage.reg.retry("a").id
        stage.run(1)
        require_whole(stage, retry)


@pytest.mark.parametrize("scope", [[], ["--local"]], ids=["global", "local"])
def test_files_in_lfs_reach_the_checks_a_retry_and_a_fresh_clone(scope, tmp_path, monkeypatch):
    with Stage(tmp_path, monkeypatch) as stage:
        app = stage.app
        git(app, "lfs", "install", *scope)
        write(app / ".gitattributes", "work/* filter=lfs diff=lfs merge=lfs -text\n")
        write(app / "work/large", "large\n")
        with (app / "check").open("a") as check:
            check.write("! grep -r git-lfs work\n")
        git(app, "add", "--renormalize", "work")
        commit(app, "Keep the work in LFS")
        git(app, "rm", "--cached", "prepared", "staged")
        git(app, "commit", "-qm", "Keep only the project's files", "--no-verify")
        stage.create("a", worker=["fails"])
        stage.create("b")
        stage.work_until_idle()
        stage.write_by_hand(stage.folders / "a", "work/by-hand")
        stage.create("c", [retry := stage.reg.retry("a").id, "b"])
        stage.work_until_idle()
        git(app, "lfs", "install")  # for the fresh clones
        stage.checker.accept_checkout()
        stage.check()
        for id in ("b", retry, "c"):
            stage.require_completed(id)
        stage.prune()
        git(tmp_path, "clone", "-b", "mam/c", app.as_uri(), "clone")
        assert "git-lfs" in git(app, "show", "mam/c:work/a-1")
        for name in ("work/a-1", "work/b-1", "work/c-1", "work/by-hand"):
            assert (tmp_path / "clone" / name).read_text() == f"made as {name}\n"
