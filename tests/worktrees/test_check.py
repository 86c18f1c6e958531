"""Checks run at the commit, and only that commit can succeed, whoever moves the job."""

import asyncio
from pathlib import Path

import pytest

import mam_fsm.aio
from mam_fsm import (
    WAIT,
    Edge,
    InvalidTransition,
    Spec,
    State,
    Step,
    Worktrees,
    delegate,
    job_lifecycle,
    run,
)
from tests.support import cli, until
from tests.worktrees.project import Shell, changed, commit, sh


def test_what_validators_and_reviewers_change_is_thrown_away(go):
    validate = ["sh", "-ec", 'test ! -e .env; touch .env; ln -s "$PWD" .venv']
    reviewer = Shell(
        "rm a.txt; touch bad; git commit -qam Mine; git clean -qfdx", verdicts=["revise"]
    )
    job = go(Shell("echo a >a.txt", "cp a.txt b.txt"), validate=validate, reviewers=[reviewer])
    assert changed(job) == ["a.txt", "b.txt"]
    assert sh("git status -s", job.data["worktree"]) == ""


def test_work_that_git_ignores_does_not_pass_for_the_commit(go):
    commit("echo lib/ >.gitignore")
    job = go("mkdir lib; touch a.txt lib/a", validate=["test", "-e", "lib/a"], max_rounds=1)
    assert (job.state, "not in the commit: lib/" in job.detail) == ("error", True)


def test_reviewers_get_the_diff_the_deleted_files_and_their_own_objection(go):
    strict, easy = Shell("echo Name it better", verdicts=["revise"]), Shell("git rev-parse @")
    job = go(Shell("echo fresh >a.txt; rm base.txt", "touch b.txt"), reviewers=[strict, easy])
    assert all(
        "+fresh" in text and "deletes these files: base.txt" in text for text in easy.prompts
    )
    prompts = (*strict.prompts, *easy.prompts)
    assert ["Name it better" in text for text in prompts] == [False, True, False, False]
    assert easy.printed[-1] == job.data["commit"]


@pytest.mark.parametrize("worktree", [True, False])
def test_a_validator_that_hangs_is_stopped_and_its_output_is_the_objection(repo, jobs, worktree):
    worker, spec = Shell("touch bad a.txt", "rm bad"), job_lifecycle(reviewing=5)
    validate = ["sh", "-c", "[ ! -e bad ] || { echo In test_login; sleep 600; }"]
    job = delegate(jobs, "Do it", worker=worker, validate=validate, spec=spec, worktree=worktree)
    assert job.state == "completed", job.detail
    assert "and was stopped.\nIn test_login" in worker.prompts[1]


@pytest.mark.parametrize(
    ("review", "runs", "state"),
    [
        (":", 1, "completed"),
        ("echo edit >>a.txt", 2, "completed"),
        ("touch bad", 2, "error"),
        ("touch bad; git add -A; git commit -qm Mine", 2, "error"),
    ],
)
def test_with_no_worktree_a_reviewers_edit_is_validated(repo, jobs, review, runs, state):
    team = {"worker": Shell("echo a >a.txt"), "reviewers": [Shell(review)]}
    validate = ["sh", "-c", "echo ran >>../ran; ./check"]
    job = delegate(jobs, "Do it", **team, validate=validate, max_rounds=1)
    assert (job.state, Path("../ran").read_text().count("ran")) == (state, runs)


def test_a_persons_approval_stands_in_for_the_reviewers_alone(repo, reg, pool, tmp_path):
    gate = f"touch {tmp_path}/in; until [ -e {tmp_path}/out ]; do sleep 0.02; done"

    def reviewer(turn):
        (tmp_path / "asked").touch(), turn.stop.wait(60)

    team = {"worker": Shell("touch a.txt"), "reviewers": [reviewer], "validate": ["sh", "-c", gate]}
    job = pool.submit(delegate, reg, "Do it", id="j", worktree=True, **team)
    try:
        until((tmp_path / "in").exists)
        with pytest.raises(InvalidTransition, match="yet to be committed and to pass"):
            reg.send("j", "approve")
        forced = cli("--registry-dir", reg.location, "status", "-j", "j", "--set", "completed")
        assert (forced.returncode, reg.get("j").state) == (3, "reviewing")
    finally:
        (tmp_path / "out").touch()
    until((tmp_path / "asked").exists)
    for forged in ({"commit": sh("git rev-parse main")}, {"branch": "main"}, {"worktree": "."}):
        with pytest.raises(InvalidTransition, match="has passed as its data's"):
            reg.send("j", "approve", data=forged)
    reg.send("j", "approve")
    assert changed(job.result()) == ["a.txt"]


def test_a_retry_that_has_not_run_cannot_be_set_to_completed(go, jobs):
    go(Shell("touch a.txt", verdicts=["failed"]))
    forced = cli(
        "--registry-dir", jobs.location, "status", "-j", jobs.retry("j").id, "--set", "completed"
    )
    assert (forced.returncode, jobs.get("j-r1").outcome) == (3, None)


def test_a_persons_review_in_mid_turn_commits_and_checks_what_is_there(go, jobs):
    def worker(turn):
        Shell("touch bad")(turn), jobs.send("j", "review"), turn.stop.wait(60)

    job = go(worker, validate=["./check"], max_rounds=1)
    assert (job.state, "`./check` exited" in job.detail) == ("error", True)


def test_a_review_of_your_own_sees_only_commits_that_have_passed(go):
    seen = []

    def review(visit):
        seen.append(sh("git rev-parse @; touch bad", visit.folder))
        return "approve"

    job = go(
        Shell("touch bad a.txt", "rm bad"), validate=["./check"], handlers={"reviewing": review}
    )
    assert (changed(job), seen) == (["a.txt"], [job.data["commit"]])


def test_a_person_is_left_to_review_a_commit_that_has_passed(go, jobs, pool):
    worker = Shell("touch bad a.txt", "rm bad")
    job = pool.submit(go, worker, validate=["./check"], handlers={"reviewing": WAIT})
    until(lambda: job.done() or (len(worker.prompts) == 2 and not jobs.get("j").owned))
    assert not job.done(), job.result().detail
    jobs.send("j", "approve")
    assert changed(job.result()) == ["a.txt"]
    assert "`./check` exited" in worker.prompts[1]


def table(*states, edges):
    ends = [State("done", outcome="success"), State("failed", outcome="failure")]
    edges = [*(Edge(*edge) for edge in edges), Edge("*", "fail", "failed")]
    states = [*map(State, states), *ends]
    return Spec("own", initial=states[0].name, deadline=120, states=states, edges=edges)


def test_a_table_with_no_review_still_checks_the_commit(go):
    spec = table("running", edges=[("running", "complete", "done")])
    assert changed(go(spec=spec)) == ["a.txt"]
    job = go(":", "idle", spec=spec)
    assert (job.reason, "Nothing has changed" in job.detail) == ("check_failed", True)


@pytest.mark.parametrize("slip", [None, "no check", "ignored objection", "opened again"])
def test_a_table_of_your_own_cannot_succeed_unchecked(repo, reg, slip):
    trees = Worktrees(["./check"])

    def code(visit):
        trees.open(visit)
        visit.ask(Shell("touch bad" if slip == "ignored objection" else "touch a.txt"), "Do it")
        trees.commit(visit)
        if slip != "no check":
            trees.check(visit)
        if slip == "opened again":
            trees.open(visit)
        return "coded"

    job = run(reg, table("coding", edges=[("coding", "coded", "done")]), {"coding": code})
    assert (
        (job.state == "failed" and "yet to be" in job.detail) if slip else changed(job) == ["a.txt"]
    )


@pytest.mark.parametrize("key", ["commit", "base", "branch"])
def test_data_that_is_forged_before_the_check_is_not_believed(repo, jobs, key):
    trees = Worktrees(["./check"])
    sh("git checkout -qb other"), commit("touch other"), sh("git checkout -q main")

    def code(visit):
        trees.open(visit)
        visit.ask(Shell("echo >>check; git commit -qam Weaken; touch a.txt"), "Do it")
        trees.commit(visit)
        forged = sh("git rev-parse " + ("mam/j^" if key == "base" else "other"))
        return Step("coded", data={key: forged})

    def check(visit):
        return Step("fail", detail=objection) if (objection := trees.check(visit)) else "passed"

    edges = [("coding", "coded", "checking"), ("checking", "passed", "done")]
    handlers = {"coding": code, "checking": check}
    job = run(jobs, table("coding", "checking", edges=edges), handlers, id="j")
    assert (job.state, "protected" in (job.detail or "")) == ("failed", True)


def test_under_asyncio_the_commit_is_checked_too(repo, tmp_path):
    shell = Shell("touch bad a.txt", "rm bad")

    async def worker(turn):
        return await asyncio.to_thread(shell, turn)

    async def main():
        async with mam_fsm.aio.Registry(tmp_path / "registry") as reg:
            options = {"validate": ["./check"], "setup": ["touch", ".env"], "worktree": True}
            return await mam_fsm.aio.delegate(reg, "Do it", worker=worker, **options)

    assert (changed(asyncio.run(main())), len(shell.prompts)) == (["a.txt"], 2)
