"""`--worktree`, `retry`, `report` and `prune`, in a real repository."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.cli.shell import is_running, started
from tests.support import until

#: Adds a line with its job's id to the file that the task names.
WORKER = "sh -c 'file=$(grep -om1 \"[a-z]*[.]txt\") && echo $MAM_JOB_ID >>$file; echo done'"
WORK = ["work", "--until-idle", "--worktree", "--worker-cmd", WORKER]


def git(*args, cwd="."):
    return subprocess.check_output(["git", *args], cwd=cwd, text=True).strip()


@pytest.fixture
def repo(here, monkeypatch):
    (folder := here / "my project").mkdir()
    monkeypatch.chdir(folder)
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"):
        monkeypatch.setenv(name, "/dev/null")
    git("init", "-q", "-b", "main")
    git("config", "user.name", "Test"), git("config", "user.email", "test@example.invalid")
    (folder / "base.txt").write_text("base\n")
    git("add", "."), git("commit", "-qm", "Start")
    return folder


@pytest.fixture
def create(mam):
    return lambda id, task, *more: mam(
        "create", "--spec", "unattended", "--id", id, "--task", task, *more
    )


def hook(repo, name, text):
    path = repo / ".git/hooks" / name
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_work_lands_on_branches_that_build_on_what_they_need(repo, jobs, mam, create):
    (repo / "base.txt").write_text("dirty\n")
    git("checkout", "-q", "--detach")
    before = git("status", "--porcelain", "--branch"), git("rev-parse", "HEAD", "main")
    create("a", "Write a.txt\n# $(touch owned) \x1b[2J"), create("b", "Write b.txt")
    create("both", "Write c.txt", "--needs", "a,b"), create("idle", "Think")
    reviewer = """sh -c 'git diff $(grep -oEm1 "[0-9a-f]{40}") >&2 && echo approve'"""
    checks = ["--validate", "grep -q base base.txt", "--reviewer-cmd", reviewer]
    assert mam(*WORK, "-c", "3", "--allow-no-change", *checks).status == 0
    assert [job.state for job in jobs.jobs()] == ["completed"] * 4
    assert git("ls-tree", "--name-only", "mam/both").split() == [
        "a.txt",
        "b.txt",
        "base.txt",
        "c.txt",
    ]
    assert git("diff", "--name-only", jobs.get("both").data["base"], "mam/both") == "c.txt"
    assert git("log", "-1", "--format=%B", "mam/a").endswith("# $(touch owned) \\x1b[2J\n\nJob: a")
    assert (git("status", "--porcelain", "--branch"), git("rev-parse", "HEAD", "main")) == before
    report = mam("report").out
    assert "4 completed" in report
    assert "changed nothing" in next(line for line in report.splitlines() if "mam/idle" in line)


def test_a_broken_hook_fails_the_job_and_a_retry_finds_the_work(repo, jobs, mam, create):
    refusing = hook(repo, "pre-commit", "echo No such linter; exit 127")
    create("a", "Write a.txt"), create("b", "Write b.txt", "--needs", "a")
    mam(*WORK)
    assert (jobs.get("a").reason, "No such linter" in jobs.get("a").detail) == (
        "commit_failed",
        True,
    )
    report = mam("report").out.splitlines()
    assert (report[2], report[3].partition(" (")[0]) == (
        "Needs you",
        "✗ a failed: could not commit",
    )
    assert report[-3:] == [
        "    mam-fsm show a; mam-fsm retry a",
        "✗ b never started. Retry a first, and then:",
        "    mam-fsm retry b",
    ]
    refusing.unlink()
    assert mam("retry", "--failed").out.split() == ["a-r1", "b-r1"]
    assert (mam("retry", "--failed").out, mam("retry", "a").status) == ("", 3)
    mam(*WORK)
    assert git("show", "mam/b-r1:a.txt").split() == ["a", "a-r1"]
    assert jobs.get("a-r1").data["branch"] == "mam/a-r1"
    assert not any(job["needs_a_person"] for job in json.loads(mam("report", "--json").out)["jobs"])


@pytest.mark.parametrize("name", ["pre-commit", "reference-transaction", "post-commit"])
@pytest.mark.slow
def test_a_takeover_goes_on_after_a_kill_inside_git(repo, here, jobs, mam, create, name):
    hook(repo, name, f'[ -e "{here}/inside" ] || {{ touch "{here}/inside"; sleep 600; }}')
    create("j", "Write a.txt")
    with started(*WORK, "--validate", "true"):
        until((here / "inside").exists, 60)
        Path(jobs.get("j").data["worktree"], ".git/index.lock").touch()  # as a power cut leaves it
    until(lambda: not jobs.get("j").owned)
    mam(*WORK, "--validate", "true")
    assert jobs.get("j").state == "completed", jobs.get("j").detail
    assert git("show", "mam/j:a.txt") == "j"


def test_a_takeover_ends_the_dead_owners_checkout_and_loses_no_file(repo, here, jobs, mam, create):
    for name in ("m.slow", "z.txt"):
        (repo / name).write_text("kept\n")
    (repo / ".gitattributes").write_text("*.slow filter=slow\n")
    git("add", "."), git("commit", "-qm", "More")
    pid = here / "pid"
    once = f'[ -e "{pid}" ] || {{ echo $$ >"{pid}.new"; mv "{pid}.new" "{pid}"; sleep 600; }}; cat'
    git("config", "filter.slow.smudge", once)
    create("j", "Write a.txt")
    with started(*WORK):
        until(pid.exists, 60)
    until(lambda: not jobs.get("j").owned)
    mam(*WORK)
    assert jobs.get("j").state == "completed", jobs.get("j").detail
    assert git("diff", "--name-status", "main", "mam/j").split() == ["A", "a.txt"]
    assert not is_running(int(pid.read_text()))


def test_an_existing_branch_and_an_id_that_names_none_get_clear_errors(repo, jobs, mam, create):
    create("taken", "Write a.txt"), create("x..lock", "Write a.txt")
    git("branch", "mam/taken")
    mam(*WORK)
    assert "the branch mam/taken exists already" in jobs.get("taken").detail
    assert "give the job another id" in jobs.get("x..lock").detail
    assert git("rev-parse", "mam/taken") == git("rev-parse", "main")


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        ("rm -rf .git", "need a git repository"),
        ("git checkout -q --orphan empty", "no commit yet"),
        ("git config --unset user.email; git config user.useConfigOnly true", "no identity"),
        ("git branch mam", 'beside a branch named "mam"'),
        ('touch "$PWD.mam-worktrees"', "cannot be written"),
    ],
)
def test_work_says_what_is_missing_before_it_claims_anything(repo, jobs, mam, create, spoil, says):
    subprocess.run(spoil, shell=True, check=True)
    create("j", "Write a.txt")
    status, _, err = mam(*WORK)
    assert (status, says in err, jobs.notes("j")) == (2, True, [])


def test_a_pane_cannot_have_a_worktree(repo, mam, tmux):
    status, _, err = mam(
        "delegate", "Go", "--worktree", "--worker", tmux.scripted().target, "--socket", tmux.socket
    )
    assert (status, "a pane cannot move" in err) == (2, True)


def test_prune_removes_clean_worktrees_and_keeps_branches_and_uncommitted_work(repo, jobs, mam):
    for id in ("clean", "edited"):
        mam("delegate", "Write a.txt", "--id", id, "--worktree", "--worker-cmd", WORKER)
    clean, edited = (Path(job.data["worktree"]) for job in jobs.jobs())
    (edited / "by-hand.txt").touch()
    assert str(edited) in mam("prune", "--older-than", "0").err
    assert (clean.exists(), (edited / "by-hand.txt").exists()) == (False, True)
    assert git("show", "mam/clean:a.txt") == "clean"


@pytest.mark.parametrize("keys", [["worktree", "branch"], ["base"], ["worktree", "branch", "base"]])
def test_a_users_own_data_is_never_taken_for_a_worktree(repo, jobs, mam, create, keys):
    git("worktree", "add", "-q", "-b", "mine", "../mine")
    theirs = {"worktree": str(repo.with_name("mine")), "branch": "mine", "base": "main"}
    data = json.dumps({key: theirs[key] for key in keys})
    create("j", "Write a.txt", "--data", data)
    assert "rename it" in mam(*WORK).err
    assert jobs.get("j").version == 0
    mam("work", "--until-idle", "--worker-cmd", "echo done")
    assert jobs.get("j").state == "completed"
    mam("prune", "--older-than", "0")
    assert (repo.with_name("mine") / "base.txt").exists()


def test_the_report_names_a_daily_limit_that_outlasts_the_waiting_jobs(repo, jobs, mam, create):
    create("a", "Write a.txt"), create("b", "Write b.txt")
    create("patient", "Write c.txt", "--deadline", "job=2d")
    mam("limits", "--turns-per-day", "1")
    mam("delegate", "Write a.txt", "--id", "a", "--worktree", "--worker-cmd", WORKER)
    report = mam("report").out.splitlines()
    assert (
        report[3][2:] == "b: waiting for room under turns_per_day=1, which comes after its deadline"
    )
    assert report[4] == "    mam-fsm limits --turns-per-day N"
    assert report[7].endswith("pending, waits for room under turns_per_day=1")
    assert report[-2] == "To take a job's work: git merge BRANCH"


def test_a_key_that_a_worktree_needs_spends_neither_a_stored_job_nor_a_retry(
    repo, jobs, mam, create
):
    create("j", "Write a.txt", "--data", '{"commit": "mine"}')
    refused = mam("delegate", "Write a.txt", "--id", "j", "--worktree", "--worker-cmd", WORKER)
    assert (refused.status, jobs.get("j").version) == (2, 0)
    jobs.retry(jobs.cancel("j").id)
    assert ("rename it" in mam(*WORK).err, jobs.get("j-r1").version) == (True, 0)


def test_a_hook_is_not_given_the_registrys_password(repo, mam, cluster, monkeypatch):
    url = cluster.new_registry() + "&password=made-up-password"
    monkeypatch.setenv("MAM_REGISTRY_DIR", url)
    hook(repo, "pre-commit", f"env >'{repo}/seen'")
    mam("delegate", "Write a.txt", "--worktree", "--worker-cmd", WORKER)
    seen = (repo / "seen").read_text()
    assert ("MAM_REGISTRY_DIR" in seen, "made-up-password" in seen) == (True, False)


@pytest.mark.parametrize("teller", ["hook", "--setup", "--validate"])
def test_the_password_is_masked_where_a_projects_program_prints_it(repo, mam, cluster, teller):
    url = cluster.new_registry() + "&password=made-up-password"
    name = "pre-commit" if teller == "hook" else "other"
    program = hook(repo, name, "echo cannot log in with made-up-password; exit 1")
    options = [] if teller == "hook" else [teller, f"'{program}'"]
    options += ["--id", "j", "--max-rounds", "1", "--worktree", "--worker-cmd", WORKER]
    ran = mam("--registry-dir", url, "delegate", "Write a.txt", *options)
    told = ran.out + ran.err + mam("--registry-dir", url, "show", "j", "--json").out
    assert ("log in with ***" in told, "made-up-password" in told) == (True, False)


def test_a_job_with_a_worktree_never_goes_on_in_the_users_checkout(repo, jobs, mam):
    words = ["delegate", "Write a.txt", "--worker-cmd", WORKER]
    mam(*words, "--id", "j", "--worktree", "--validate", "false")
    refused = mam(*words, "--id", jobs.retry("j").id, "--validate", "true")
    assert (refused.status, "add --worktree" in refused.err) == (2, True)
    assert (git("status", "--porcelain"), jobs.get("j-r1").version) == ("", 0)
