"""What a job starts from: the base, the jobs that it needs, and an earlier try."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mam_fsm import BadInput
from tests.worktrees.project import Shell, add_submodule, changed, commit, new_repository, sh


def test_a_job_starts_from_the_committed_base_in_a_folder_of_its_own(repo, go):
    sh("echo dirty >base.txt; touch untracked")
    job = go(worker := Shell("pwd; ls; cat base.txt; echo a >a.txt"))
    folder = f"{repo}.mam-worktrees/j"
    assert worker.printed[0].splitlines() == [folder, "base.txt", "check", "base"]
    assert (changed(job), job.data["worktree"]) == (["a.txt"], folder)
    assert (job.data["base"], job.data["branch"]) == (sh("git rev-parse main"), "mam/j")


@pytest.mark.parametrize("base", ["v1", "old", "main~1"])
def test_the_base_is_any_ref(go, base):
    sh("git tag -am One v1; git branch old"), commit("touch later")
    assert go(base=base).data["base"] == sh("git rev-parse main~1")


def test_a_job_works_in_the_subfolder_that_it_was_started_from(go, monkeypatch):
    commit("mkdir app; touch app/main.py")
    monkeypatch.chdir("app")
    job = go(setup=["test", "-e", "main.py"], validate=["test", "-e", "a.txt"])
    assert changed(job) == ["app/a.txt"]


def test_a_shallow_clone_will_do(repo, go, tmp_path, monkeypatch):
    commit("touch second")
    sh(f"git clone -q --depth 1 '{repo.as_uri()}' shallow", tmp_path)
    monkeypatch.chdir(tmp_path / "shallow")
    sh("git config user.name Test; git config user.email test@example.invalid")
    go(id="a"), go("echo b >b.txt", "b")
    job = go("cat a.txt b.txt >c.txt", needs=["a", "b"], validate=["./check"])
    assert changed(job) == ["c.txt"]


def test_a_sparse_checkout_hides_no_work(go):
    commit("mkdir in out; touch in/a out/b")
    sh("git sparse-checkout set in")
    assert changed(go("echo b >out/b; touch out/c")) == ["out/b", "out/c"]


def test_a_users_linked_worktree_will_do(go, monkeypatch):
    sh("git worktree add -q -b side ../side")
    monkeypatch.chdir("../side")
    commit("touch side.txt")
    assert changed(go("cp side.txt a.txt")) == ["a.txt"]


def test_a_worktree_of_a_bare_repository_will_do(repo, go, monkeypatch):
    sh("git clone -q --bare . ../bare.git; git -C ../bare.git worktree add -q ../side main")
    monkeypatch.chdir("../side")
    sh("git config user.name Test; git config user.email test@example.invalid")
    assert changed(go(validate=["./check"])) == ["a.txt"]


def test_jobs_in_a_submodule_leave_nothing_in_the_outer_checkout(repo, go, tmp_path, monkeypatch):
    add_submodule(tmp_path / "lib")
    monkeypatch.chdir("lib")
    sh("git config user.name Test; git config user.email test@example.invalid")
    assert (changed(go()), sh("git status -s", repo)) == (["a.txt"], "")


def test_needs_are_merged_whatever_the_users_settings_and_hashes(go, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    monkeypatch.chdir(new_repository(tmp_path / "shöp [1]", "touch base.txt"))
    monkeypatch.delenv("GIT_DEFAULT_HASH")
    sh("git config color.ui always; git config merge.ff only")
    go(id="a"), go("echo b >b.txt", "b")
    assert changed(go("cat a.txt b.txt >c.txt", needs=["a", "b"])) == ["c.txt"]


def test_a_need_is_merged_through_a_job_that_has_no_commit(go, jobs):
    first = go(id="a")
    jobs.create(id="gate", needs=["a"])
    for event in ("inject", "delivered", "complete"):
        jobs.send("gate", event)
    assert changed(go("cp a.txt b.txt", needs=["gate"])) == ["b.txt"]
    sh(f"git merge-base --is-ancestor {first.data['commit']} mam/j")


@pytest.mark.parametrize("merge", ["--no-ff", "--squash"])
def test_a_need_whose_branch_was_merged_and_deleted_is_still_met(go, merge):
    first = go(id="a")
    commit(f"git merge -q --no-commit {merge} mam/a; git branch -qD mam/a")
    assert changed(go("cp a.txt b.txt", needs=["a"])) == ["b.txt"]
    sh(f"git merge-base --is-ancestor {first.data['commit']} mam/j")


def test_a_job_does_not_start_without_a_needed_commit(go):
    go(id="a")
    sh("git branch -qD mam/a; git gc -q --prune=now")
    job = go(worker := Shell("touch b.txt"), needs=["a"])
    assert (job.reason, worker.prompts) == ("worktree_failed", [])
    assert "needs the commit of job a" in job.detail


@pytest.mark.parametrize("finish", ["git commit -qam Merged", "git add a.txt", ":"])
@pytest.mark.slow
def test_a_retry_uses_a_merge_that_a_person_made_after_a_conflict(go, jobs, finish):
    go(id="a"), go("echo b >a.txt", "b")
    failed = go(worker := Shell("cp a.txt c.txt"), needs=["a", "b"])
    assert (failed.reason, worker.prompts) == ("merge_conflict", [])
    assert "in a.txt. Run `git merge mam/b`" in failed.detail
    sh(f"! git merge -q mam/b; echo both >a.txt; {finish}", failed.data["worktree"])
    assert "c.txt" in changed(go(worker, jobs.retry("j").id))
    assert sh("git show mam/j-r1:c.txt") == "both"
    sh("for id in a b; do git merge-base --is-ancestor mam/$id mam/j-r1; done")


def test_a_retry_has_all_of_the_old_work_and_todays_base(go, jobs):
    failed = go(Shell("echo a >a.txt", verdicts=["failed"]))
    old, tip = failed.data["worktree"], sh("git rev-parse mam/j")
    sh("touch by-hand; echo more >>base.txt", old), commit("touch today")
    before = sh("git status -s", old)
    job = go("cp today b.txt", jobs.retry("j").id)
    assert changed(job) == ["a.txt", "b.txt", "base.txt", "by-hand"]
    assert job.data["base"] == sh("git rev-parse main")
    assert (sh("git rev-parse mam/j"), sh("git status -s", old)) == (tip, before)


@pytest.mark.parametrize("has_folder", [True, False])
def test_a_retry_has_what_a_person_committed_to_the_old_branch(go, jobs, has_folder):
    failed = go(Shell("echo a >a.txt", verdicts=["failed"]))
    sh("git checkout -q mam/j"), commit("touch by-hand"), sh("git checkout -q main")
    if not has_folder:
        shutil.rmtree(failed.data["worktree"])
    assert changed(go("touch b.txt", jobs.retry("j").id)) == ["a.txt", "b.txt", "by-hand"]


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_retry_that_conflicts_with_todays_base_can_be_merged_by_hand(go, jobs, is_committed):
    failed = go(Shell("echo ours >base.txt" if is_committed else ":", verdicts=["failed"]))
    sh("echo ours >base.txt", failed.data["worktree"]), commit("echo theirs >base.txt")
    job = go(id=jobs.retry("j").id)
    if not is_committed:
        assert "Commit them in" in job.detail
        sh("git commit -qam Ours", job.data["worktree"])
        job = go(id=jobs.retry(job.id).id)
    assert (job.reason, "`git merge main`" in job.detail) == ("merge_conflict", True)
    sh("grep -q ours base.txt; ! git merge -q main; echo both >base.txt", job.data["worktree"])
    job = go(id=jobs.retry(job.id).id)
    assert changed(job) == ["a.txt", "base.txt"]
    assert sh(f"git show {job.data['branch']}:base.txt") == "both"


def test_a_completed_job_that_is_sent_back_must_change_again_on_a_new_branch(go, jobs):
    first, worker = go(), Shell(":", "echo b >>a.txt")
    job = go(worker, jobs.retry("j", "Add a line.").id)
    assert (changed(job), sh("git show mam/j-r1:a.txt")) == (["a.txt"], "a\nb")
    assert all("Do it" in text and "Add a line." in text for text in worker.prompts)
    assert "Nothing has changed" in worker.prompts[1]
    assert sh("git rev-parse mam/j") == first.data["commit"]


def test_a_retry_is_still_judged_for_what_the_old_try_changed(go, jobs):
    options = {"validate": ["./check"], "max_rounds": 1}
    go("echo '#!/bin/sh' >check", **options)
    job = go(id=jobs.retry("j").id, **options)
    assert (job.state, "protected" in job.detail) == ("error", True)


@pytest.mark.parametrize("spoil", ["rm -rf .git", "rm -rf .git; mkdir .git"])
def test_a_retry_does_not_pass_over_work_in_a_folder_that_has_lost_its_git(go, jobs, spoil):
    old = go(f"echo a >a.txt; {spoil}")
    job = go("touch b.txt", jobs.retry("j").id)
    assert (job.reason, "has lost its .git" in job.detail) == ("worktree_failed", True)
    sh(f"rm '{old.data['worktree']}/a.txt'; rm -r '{old.data['worktree']}'")
    assert changed(go("touch b.txt", jobs.retry(job.id).id)) == ["b.txt"]


def test_a_retry_commits_nothing_that_the_old_set_up_made(go, jobs):
    go(Shell("echo a >a.txt", verdicts=["failed"]), setup=["touch", ".env"])
    assert changed(go("touch b.txt", jobs.retry("j").id)) == ["a.txt", "b.txt"]


@pytest.mark.parametrize(
    ("spoil", "options", "says"),
    [
        ("rm -rf .git", {}, "need a git repository"),
        ("git checkout -q --orphan empty", {}, "no commit yet"),
        (":", {"base": "--all"}, 'no commit named "--all"'),
        ("git config --unset user.email; git config user.useConfigOnly true", {}, "no identity"),
        ("git branch mam", {}, 'beside a branch named "mam"'),
        ('touch "$PWD.mam-worktrees"', {}, "cannot be written"),
        ('ln -s nowhere/at-all "$PWD.mam-worktrees"', {}, "cannot be written"),
        (":", {"validate": ["no-such-tool"]}, "no-such-tool"),
        ("git branch mam/j", {}, "the branch mam/j exists already"),
        ('mkdir -p "$PWD.mam-worktrees/j"', {}, "mam-worktrees/j exists already"),
        (":", {"id": "a.lock"}, "give the job another id"),
        (":", {"protect": "tests"}, "list of globs"),
        (":", {"protect": ["../tests"]}, "list of globs"),
        (":", {"protect": ["/tests"]}, "list of globs"),
        (":", {"commit_message": "{title}"}, "not {title}"),
    ],
)
def test_what_no_job_could_work_with_is_refused_by_its_cause(go, jobs, spoil, options, says):
    sh(spoil)
    with pytest.raises(BadInput, match=says):
        go(**options)
    assert jobs.jobs() == []


def test_a_parent_that_cannot_be_written_is_refused(repo):
    code = "import mam_fsm; mam_fsm.Worktrees()"
    # Root may write anywhere, unless it gives that up.
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    repo.parent.chmod(0o555)
    ran = subprocess.run([*as_a_user, sys.executable, "-c", code], capture_output=True, text=True)
    repo.parent.chmod(0o755)
    assert f"{repo}.mam-worktrees, which cannot be written" in ran.stderr


def test_a_subfolder_that_is_not_committed_is_refused(go, monkeypatch):
    Path("new").mkdir(), monkeypatch.chdir("new")
    with pytest.raises(BadInput, match="new/ is not committed"):
        go()


def test_dubious_ownership_is_refused_in_gits_words(go, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(BadInput, match=r"(?s)dubious ownership.*safe\.directory"):
        go()


def test_a_link_can_lead_the_folders_elsewhere(repo, go, tmp_path):
    sh(f"mkdir ../elsewhere; ln -s elsewhere '{repo}.mam-worktrees'")
    assert changed(go(validate=["./check"])) == ["a.txt"]
    assert (tmp_path / "elsewhere/j/a.txt").exists()
