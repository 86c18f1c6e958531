"""`prune` and jobs' folders, and the ids that their branches keep in use."""

from pathlib import Path

import pytest

from tests.cli.test_settings import WRITES, git, repo  # noqa: F401
from tests.worktrees.project import add_submodule, sh

pytestmark = pytest.mark.usefixtures("repo")
PRUNE = ("prune", "--older-than", "0")


@pytest.fixture
def run(mam, jobs):
    def run(id, script="echo done", *more):
        worker = f"sh -c 'echo $MAM_JOB_ID >>work.txt; {script}'"
        mam("delegate", "Go", "--id", id, "--worktree", "--worker-cmd", worker, *more)
        return Path(jobs.get(id).data["worktree"])

    return run


def ids(jobs):
    return [job.id for job in jobs.jobs()]


def test_a_job_stays_with_the_last_copy_of_anything_until_force(jobs, mam, run):
    Path(".git/info/exclude").write_text("*.log\n__pycache__\n")
    clean = run("clean", "mkdir __pycache__; touch __pycache__/x; echo done", "--setup", "touch s")
    kept = {"notes.log": run("ignored", "touch notes.log; echo done")}
    kept["src/base.txt"], kept["a stash"] = run("edited"), run("stashed")
    kept["commits that are on none of your branches"] = run("unshared")
    for folder in (kept["src/base.txt"], kept["a stash"]):
        (folder / "src/base.txt").write_text("a person's\n")
    git("stash", cwd=kept["a stash"]), git("branch", "-D", "mam/unshared")

    status, out, err = mam(*PRUNE)
    assert (status, out, clean.exists()) == (0, "pruned 1 job\n", False)
    assert ids(jobs) == ["ignored", "edited", "stashed", "unshared"]
    for lost, folder in kept.items():
        assert f"{folder}, which holds the last copy of {lost}; --force" in err
    assert mam(*PRUNE, "--force").out == "pruned 4 jobs\n"
    assert (clean.parent.exists(), git("show", "mam/clean:work.txt")) == (False, "clean")


def test_a_folder_that_git_cannot_read_is_kept(jobs, mam, run):
    (run("a") / ".git/HEAD").unlink()
    assert ("git cannot read" in mam(*PRUNE).err, ids(jobs)) == (True, ["a"])


def test_force_leaves_the_folder_that_a_live_retry_starts_from(jobs, mam, run):
    (run("a", "echo failed") / "by-hand.txt").write_text("mine")
    jobs.retry("a")
    assert mam(*PRUNE, "--force").out == "pruned 0 jobs\n"
    run("a-r1")
    assert git("show", "mam/a-r1:by-hand.txt") == "mine"


def test_a_job_whose_data_names_anothers_folder_does_not_remove_it(jobs, mam, run):
    folder = run("a")
    jobs.create(id="waits", needs=["a"])
    jobs.cancel(jobs.create(id="copy", data=jobs.get("a").data).id)
    mam(*PRUNE, "--force")
    assert (ids(jobs), folder.exists()) == (["a", "waits"], True)


@pytest.mark.parametrize("first_is_pruned", [False, True])
def test_a_linked_worktree_goes_with_the_last_try_that_ran_in_it(jobs, mam, first_is_pruned):
    folder = Path.cwd().with_name("my project.mam-worktrees") / "a"
    git("worktree", "add", "-qb", "mam/a", str(folder))
    data = {"worktree": str(folder), "branch": "mam/a", "base": git("rev-parse", "HEAD")}
    jobs.cancel(jobs.create(id="a-r1" if first_is_pruned else "a", data=data).id)
    if not first_is_pruned:
        jobs.cancel(jobs.retry("a").id)
    (folder / "draft.txt").touch()
    assert "last copy of draft.txt" in mam(*PRUNE).err
    (folder / "draft.txt").unlink()
    mam(*PRUNE), mam(*PRUNE)
    assert (ids(jobs), folder.exists()) == ([], False)
    assert len(git("worktree", "list").splitlines()) == 1


def test_the_library_keeps_a_job_that_has_a_folder_and_says_so(jobs, run, caplog):
    folder = run("a")
    assert (jobs.prune(0), folder.exists()) == (0, True)
    assert f"kept job a for its folder {folder}" in caplog.text
    folder.rename(folder.with_name("elsewhere"))
    assert jobs.prune(0) == 1
    assert f"{folder} is not here" in caplog.text


def test_a_retry_skips_the_ids_of_old_branches_and_folders(here, jobs, run, monkeypatch):
    (run("a", "echo failed").parent / "a-r2").mkdir()
    git("branch", "mam/a-r1"), git("branch", "mam/b-r1")
    jobs.cancel(jobs.create(id="b", data={"task": "Go"}).id)
    assert jobs.retry("b").id == "b-r2"
    monkeypatch.chdir(here)
    assert jobs.retry("a").id == "a-r3"


ON_A_SIDE_BRANCH = (
    "git checkout -qb side; "
    "git -c user.name=W -c user.email=w@example.invalid commit -q --allow-empty -m Mine; "
    "git checkout -q -"
)


@pytest.mark.parametrize(
    ("script", "lost"),
    [
        ("git init -q app; touch app/a", "app/"),
        (ON_A_SIDE_BRANCH, "commits that are on none of your branches"),
        (f"cd lib; {ON_A_SIDE_BRANCH}", "commits in lib"),
        ("cd lib; touch notes.log", "lib"),
        ("cd lib; mkdir .git/info; echo '*.log' >.git/info/exclude; touch a.log", "lib/a.log"),
    ],
)
@pytest.mark.slow
def test_work_beside_the_commit_keeps_its_folder(here, jobs, mam, run, script, lost):
    add_submodule(here / "lib")
    clean, kept = run("clean"), run("kept")
    sh(script, kept)
    assert f"{kept}, which holds the last copy of {lost}; --force" in mam(*PRUNE).err
    assert (ids(jobs), clean.exists()) == (["kept"], False)


@pytest.mark.parametrize(
    "words",
    [["create", "--task", "Go"], ["delegate", "Go", "--worktree", "--worker-cmd", WRITES]],
)
def test_a_pruned_jobs_id_is_refused_while_its_branch_is_there(jobs, mam, run, words):
    run("a"), mam(*PRUNE)
    status, _, err = mam(*words, "--id", "a")
    assert (status, "the branch mam/a exists already" in err, ids(jobs)) == (2, True, [])
    git("branch", "-m", "mam/a", "old")
    assert mam(*words, "--id", "a").status == 0


def test_a_stored_jobs_own_branch_is_no_reason_to_refuse_its_id(mam, run):
    run("a")
    assert mam("delegate", "Go", "--id", "a", "--worktree", "--worker-cmd", "false").status == 0
    assert "job a exists already" in mam("create", "--task", "Go", "--id", "a").err


def test_a_retry_is_refused_once_a_job_that_it_needs_has_been_pruned(jobs, mam, run):
    run("a")
    (run("b", "echo failed", "--needs", "a") / "by-hand.txt").touch()
    mam(*PRUNE)
    status, _, err = mam("retry", "b")
    assert (status, "it needs a, which was pruned" in err, ids(jobs)) == (3, True, ["b"])
