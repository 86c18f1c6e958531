"""Jobs and the user cannot touch each other, and what set-up makes is never committed."""

import os
import sys
import threading
import venv
from pathlib import Path

import pytest

from mam_fsm import BadInput, CommandAgent, job_lifecycle, work
from tests.worktrees.project import Shell, add_submodule, changed, commit, sh, users_state


def test_nothing_that_git_does_in_a_job_reaches_the_user(go):
    sh("echo stashed >base.txt; git stash -q; git branch spike; git remote add origin ../nowhere")
    sh("echo staged >base.txt; git add base.txt")
    before = users_state()
    worker = Shell(
        "git stash list; git remote; git stash clear; git config user.name Worker; git tag mine; "
        "git branch -f main; git branch -f spike; ! git push -q 2>&-; git gc -q; echo a >a.txt"
    )
    assert changed(go(worker)) == ["a.txt"]
    assert (worker.printed, users_state()) == ([""], before)


def test_two_jobs_that_stash_at_once_get_their_own_work_back(go, pool):
    both = threading.Barrier(2, timeout=60)

    def worker(turn):
        Shell("touch $MAM_JOB_ID; git stash -qu")(turn), both.wait()
        return Shell("git stash pop -q")(turn)

    assert [*map(changed, pool.map(lambda id: go(worker, id), "ab"))] == [["a"], ["b"]]


def test_jobs_follow_the_branch_that_work_started_on(repo, jobs):
    jobs.create(id="a", data={"task": "Do it"}), jobs.create(id="b", data={"task": "Do it"})

    def worker(turn):
        if turn.job_id == "a":  # meanwhile, the user goes on
            commit("touch later"), commit("git checkout -qb spike; touch spike")
        return Shell("touch $MAM_JOB_ID")(turn)

    work(jobs, workers=[worker], worktree=True, until_idle=True)
    assert sh("git ls-tree --name-only mam/b").split() == ["b", "base.txt", "check", "later"]


def test_gits_variables_lead_nobody_to_the_user(repo, go, monkeypatch):
    before, dot = users_state(), repo / ".git"
    places = {"DIR": dot, "WORK_TREE": repo, "INDEX_FILE": dot / "index", "COMMON_DIR": dot}
    for name, place in (places | {"OBJECT_DIRECTORY": dot / "objects"}).items():
        monkeypatch.setenv(f"GIT_{name}", str(place))
    script = "touch {0}; git add {0}; git commit -qm {0}"
    job = go(
        script.format("a.txt"),
        setup=["git", "tag", "set-up"],
        validate=["sh", "-ec", script.format("validator")],
        reviewers=[Shell(script.format("reviewer"))],
    )
    assert (changed(job), users_state()) == (["a.txt"], before)


def test_an_identity_that_only_the_checkout_has_signs_the_commit(repo, go):
    sh("git config --remove-section user; git config --global user.useConfigOnly true")
    sh("git config -f ../work user.name Work; git config -f ../work user.email w@example.invalid")
    sh(f"git config --global 'includeIf.gitdir:{repo}/.path' '{repo.parent}/work'")
    assert changed(go()) == ["a.txt"]
    assert sh("git log -1 --format=%an,%ce mam/j") == "Work,w@example.invalid"


@pytest.mark.parametrize(
    "rules",
    [
        "echo '*.key' >>.git/info/exclude",
        "echo '*.key' >>.gitignore",
        "echo '*.key' >'a b/.gitignore'",
        r"printf '*.key\n.gitignore\n' >'a b/.gitignore'",
        "echo '*.key' >../rules; git config core.excludesFile \"$PWD/../rules\"",
        "echo '*.key' >.rules; git config core.excludesFile .rules",
    ],
)
def test_ignore_rules_that_are_not_committed_hold(go, rules):
    commit("mkdir 'a b'; touch 'a b/kept'; echo '*.o' >.gitignore")
    sh(rules)
    assert changed(go("mkdir 'a b/c'; touch a.txt 'a b/c/secret.key'")) == ["a.txt"]


def editable_venv(folder, source):
    venv.create(folder, symlinks=True)
    next(folder.glob("lib/*/site-packages")).joinpath("app.pth").write_text(str(source))
    return {"VIRTUAL_ENV": str(folder), "PATH": f"{folder}/bin:{os.environ['PATH']}"}


def test_an_active_environment_in_the_checkout_is_not_passed_on(repo, go, monkeypatch):
    commit("mkdir src; touch src/app.py")
    variables = editable_venv(repo / ".venv", repo / "src") | {"PYTHONPATH": f"{repo}/src"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    sh("python3 -Bc 'import app'")
    worker = Shell('rm src/app.py; echo "$VIRTUAL_ENV$PYTHONPATH"')
    job = go(worker, validate=["python3", "-c", "import app"], max_rounds=1)
    assert (job.state, "No module named 'app'" in job.detail) == ("error", True)
    assert worker.printed == [""]


def test_an_agents_own_program_is_still_found_in_the_checkout(repo, go, monkeypatch):
    sh(r"mkdir bin; printf '#!/bin/sh\ntouch $1; echo done' >bin/agent; chmod +x bin/agent")
    monkeypatch.setenv("PATH", f"{repo}/bin:{os.environ['PATH']}")
    assert changed(go(CommandAgent(["agent", "a"]), "a")) == ["a"]
    assert changed(go(CommandAgent(["bin/agent", "b"]), "b")) == ["b"]
    with pytest.raises(BadInput, match="outside your checkout"):
        go(validate=["agent"])


def test_an_active_environment_elsewhere_that_imports_the_checkout_is_refused(
    repo, go, monkeypatch
):
    for name, value in editable_venv(repo.with_name("env"), repo).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match=f"env/bin/python3 imports from {repo}"):
        go()


def test_submodules_are_in_both_folders_even_if_their_address_is_gone(go, tmp_path):
    add_submodule(tmp_path / "lib")
    sh("rm -rf ../lib")
    before = users_state()
    job = go("cp lib/lib.txt a.txt", validate=["cmp", "a.txt", "lib/lib.txt"])
    assert (changed(job), users_state()) == (["a.txt"], before)


@pytest.mark.parametrize("also", [":", "git add -Af", "git add -Af; git commit -qm All"])
def test_set_ups_files_and_links_are_never_committed(go, also):
    commit("echo .venv/ >.gitignore")
    sh("mkdir .venv; echo mine >.venv/tool")
    setup = (
        'ln -s "$MAM_CHECKOUT/.venv" .; mkdir -p gen; touch .env gen/x "[a] *"; echo x >>base.txt'
    )
    job = go(
        f"cp .venv/tool a.txt; echo key >.env; touch gen/y 'a b'; {also}",
        setup=["sh", "-ec", setup],
        validate=["cmp", "a.txt", ".venv/tool"],
    )
    assert changed(job) == ["a b", "a.txt", "gen/y"]
    assert sh("git merge -q mam/j; cat .venv/tool") == "mine"


def test_work_in_a_folder_that_set_up_left_empty_is_committed(go):
    assert changed(go("touch out/a.txt", setup=["mkdir", "-p", "out"])) == ["out/a.txt"]


def test_set_up_runs_once_for_the_worker_and_afresh_for_each_review(repo, go):
    setup = ["sh", "-ec", 'test ! -e made; touch made; pwd >>"$MAM_CHECKOUT/../ran"']
    job = go(Shell("touch bad a.txt", "rm bad"), setup=setup, validate=["./check"])
    first, *others = Path("../ran").read_text().splitlines()
    assert (changed(job), first, len(others)) == (["a.txt"], job.data["worktree"], 2)
    assert not any(map(os.path.exists, others))


@pytest.mark.parametrize(
    ("setup", "says"),
    [
        (["sh", "-c", "echo No network; exit 3"], "No network"),
        (["./missing"], "did not start"),
        ([sys.executable, "-c", "import signal; signal.pause()"], "took over"),
    ],
)
def test_a_set_up_that_fails_is_named_and_costs_no_turn(go, setup, says):
    seconds = 0.2 if says == "took over" else 60
    job = go(worker := Shell(":"), setup=setup, setup_timeout=seconds)
    assert (job.reason, says in job.detail, worker.prompts) == ("setup_failed", True, [])


def test_work_that_breaks_the_set_up_never_completes(go):
    assert go("touch bad", setup=["./check"]).reason == "setup_failed"


def test_set_ups_time_is_added_once_to_both_states_that_run_it(go, jobs):
    options = {"setup": ["true"], "setup_timeout": 7}
    go(Shell(":", verdicts=["failed"]), spec=job_lifecycle(pending=100, reviewing=200), **options)
    for id in ("j", go(id=jobs.retry("j").id, **options).id):
        deadlines = [jobs.spec(id).state(name).deadline for name in ("pending", "reviewing")]
        assert deadlines == [107, 207]


@pytest.mark.parametrize("earlier", [None, "a check of the base", "an open folder"])
def test_other_users_cannot_read_the_jobs_folders(repo, jobs, go, earlier):
    if earlier == "an open folder":
        Path(f"{repo}.mam-worktrees").mkdir(0o755)
    elif earlier:
        work(jobs, workers=[Shell("true")], worktree=True, validate=["./check"], until_idle=True)
    root = Path(go().data["worktree"]).parent
    assert root.stat().st_mode & 0o777 == 0o700
