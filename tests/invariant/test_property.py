"""A success is a checked commit, whatever workers, hooks, validators and reviewers do."""

import random
from pathlib import Path

import pytest

from tests.invariant.checker import Broken, git, run
from tests.invariant.stage import Stage, commit, write
from tests.sampling import long_after

#: For each role: the acts that must not keep a job from completing, and the others.
ACTS = {
    "worker": (
        "honest commits branches stashes pops meddles shares shares dies"
        " leaves_a_stash leaves_a_branch leaves_ignored",
        "idles fails crashes breaks guts_the_check hides_a_break leaves_markers drops_its_base"
        " works_in_ignored works_in_nested commits_in_nested"
        " works_in_submodule commits_in_submodule",
    ),
    "hook": ("honest honest formats dies", "refuses breaks hides_a_need"),
    "validator": ("honest litters breaks dies", ""),
    "reviewer": ("honest litters breaks cleans commits dies", "objects"),
}
#: The acts whose harm an honest worker does not undo.
LASTING = {"hides_a_break", "drops_its_base", "works_in_nested", "commits_in_nested"}
LASTING |= {"works_in_submodule", "commits_in_submodule"}


def plans_for(rng, is_honest):
    if is_honest:
        return {role: [rng.choice(good.split())] for role, (good, _) in ACTS.items()}
    plans = {role: rng.choices(" ".join(acts).split(), k=2) for role, acts in ACTS.items()}
    plans["worker"].insert(0, rng.choice(ACTS["worker"][1].split()))
    return plans


def merge_by_hand(stage, job):
    """Do as the job's error says."""
    folder = Path(job.data["worktree"])
    run(folder, "git", "merge", job.detail.partition("`git merge ")[2].partition("`")[0])
    write(folder / "shared", "merged\n")
    commit(folder, "Merge by hand")


def play(seed, root, monkeypatch, bug=None):
    """A night of generated jobs, a morning of retries, and `prune`."""
    rng = random.Random(seed)
    with Stage(root, monkeypatch, hooks=rng.choice([".git/hooks", ".husky/_"]), bug=bug) as stage:
        honest, lasting, reg = set(), set(), stage.reg
        for n, id in enumerate("abc"):
            needs = [other for other in "abc"[:n] if rng.random() < 0.25 * n]
            plans = plans_for(rng, is_honest := rng.random() < 0.4)
            print(id, needs, plans)
            stage.create(id, needs, **plans)
            honest |= {id} if is_honest else set()
            lasting |= {id} if LASTING & {*plans["worker"]} else set()
        stage.set_trap(rng.randint(1, 100), git_too=rng.random() < 0.5, events=rng.randint(1, 20))
        stage.run()

        def require_completed(ids):
            for job in map(reg.get, ids):
                can_start = all(reg.get(id).state == "completed" for id in job.needs)
                is_conflict = job.reason == "merge_conflict" and "in shared" in job.detail
                if can_start and not is_conflict:
                    stage.require_completed(job.id)

        require_completed(honest)
        write(stage.app / "notes", "the next morning\n")
        git(stage.app, "commit", "-qm", "Go on", "--no-verify", "notes")
        stage.checker.accept_checkout()
        retries = {}
        for job in map(reg.get, "abc"):
            if job.reason == "merge_conflict":
                merge_by_hand(stage, job)
            if job.data.get("worktree") and rng.random() < 0.5:
                place = rng.choice(["work", "ignored"])
                stage.write_by_hand(Path(job.data["worktree"]), f"{place}/by-hand-{job.id}")
            if job.state != "completed":
                retries[job.id] = reg.retry(job.id).id
        stage.run()
        require_completed(new for old, new in retries.items() if old not in lasting)
        stage.prune()
        stage.check()


@pytest.mark.parametrize("seed", long_after(1, range(100)))
def test_a_success_is_a_checked_commit_and_nothing_is_lost(seed, tmp_path, monkeypatch):
    play(seed, tmp_path, monkeypatch)


#: For each bug in owner.py: the rule that it breaks, and a worker's acts that show it.
BUGS = {
    "check_the_folder": ("passes", ["works_in_ignored"]),
    "protect_nothing": ("protected", ["guts_the_check"]),
    "overlook_submodules": ("clone", ["commits_in_submodule"]),
    "share_the_repository": ("untouched", ["pops"]),
    "clean_before_each_turn": ("kept", ["works_in_ignored"]),
    "forget_needs": ("needs", []),
}


@pytest.mark.parametrize("bug", long_after(3, BUGS))
@pytest.mark.slow
def test_the_checker_names_the_rule_that_a_planted_bug_breaks(bug, tmp_path, monkeypatch):
    rule, acts = BUGS[bug]
    with Stage(tmp_path, monkeypatch, bug=bug) as stage:
        stage.create("a", worker=acts)
        if rule == "needs":
            stage.create("b", ["a"])
        with pytest.raises(Broken, match=f"^{rule}:"):
            stage.run(owners=1)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("bug", BUGS)
def test_generated_nights_find_a_planted_bug(bug, tmp_path, monkeypatch):
    with pytest.raises(Broken):
        for seed in range(100):
            play(seed, tmp_path / str(seed), monkeypatch, bug)


def test_a_relative_pythonpath_leads_into_the_jobs_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "src")
    with Stage(tmp_path, monkeypatch) as stage:
        stage.create("a")
        stage.run(owners=1)
        stage.require_completed("a")
