"""The commit of a turn's work, the user's hooks, and the objections to a commit."""

from pathlib import Path

import pytest

from mam_fsm import BadInput, CommandAgent, Worktrees, job_lifecycle
from mam_fsm.agents.validator import Validator
from tests.support import until
from tests.worktrees.project import Shell, add_submodule, changed, commit, hook, sh


def test_failed_work_is_on_its_branch(go):
    job = go(Shell("echo a >a.txt", verdicts=["failed"]))
    assert (job.reason, sh("git show mam/j:a.txt")) == ("agent_failed", "a")


def test_a_worker_is_told_to_ask_and_its_question_is_the_result(go):
    asks = """grep -q '"failed" if .* need a decision' && echo failed && echo Which one?"""
    job = go(CommandAgent(["sh", "-c", asks]))
    assert (job.reason, job.data["result"]) == ("agent_failed", "Which one?")


def test_a_workers_own_commits_and_branch_are_the_work(go):
    job = go("git checkout -qb mine; touch a; git add a; git commit -qm Mine; touch b")
    assert (changed(job), sh("git log -1 --format=%s mam/j^")) == (["a", "b"], "Mine")


def test_odd_file_names_are_committed_and_shown_as_text(go):
    names = ["-rf", ":(top)x", "a\nb", "a b", "esc\x1b[2J", "é*"]

    def worker(turn):
        for name in (*names, "\udcff"):
            (turn.folder / name).write_text("x\n")
        return Shell(":")(turn)

    job = go(worker, reviewers=[reviewer := Shell(":")])
    assert (job.state, job.data["changed"][:7]) == ("completed", "7 files"), job.detail
    assert "\x1b" not in reviewer.prompts[0]
    sh("git merge -q mam/j")
    assert all(Path(name).exists() for name in (*names, "\udcff"))


def test_the_branch_of_a_job_that_ends_during_its_commit_does_not_move(go, jobs, pool, tmp_path):
    hook("post-commit", f"touch {tmp_path}/in; until [ -e {tmp_path}/out ]; do sleep 0.02; done")
    job = pool.submit(go)
    until((tmp_path / "in").exists)
    jobs.cancel("j"), (tmp_path / "out").touch()
    assert (job.result().state, sh("git rev-parse mam/j")) == ("cancelled", sh("git rev-parse @"))
    assert changed(go("touch b.txt", jobs.retry("j").id)) == ["a.txt", "b.txt"]


def test_a_persons_commit_to_a_live_jobs_branch_is_not_overwritten(go):
    def worker(turn):
        sh("git checkout -q mam/j"), commit("touch by-hand"), sh("git checkout -q main")
        return Shell("touch a.txt")(turn)

    job = go(worker)
    assert (job.reason, "someone else has moved" in job.detail) == ("commit_failed", True)
    sh("git cat-file -e mam/j:by-hand")


@pytest.mark.parametrize("has_own_rule", [True, False])
def test_huskys_hooks_run_from_their_ignored_folder(go, has_own_rule):
    hook("pre-commit", "touch hooked; git add hooked", ".husky")
    commit(":" if has_own_rule else "echo .husky/_ >.gitignore")
    hook("pre-commit", '. "$(dirname "$0")/h"', ".husky/_")
    sh("echo 'sh -e .husky/$(basename $0)' >.husky/_/h; git config core.hooksPath .husky/_")
    sh("echo '*' >.husky/_/.gitignore" if has_own_rule else ":")
    assert changed(go()) == ["a.txt", "hooked"]


def test_a_hook_that_is_a_link_finds_the_files_beside_its_target(go):
    hook("pre-commit", '. "$(dirname "$(readlink -f "$0")")/shared"', "tools")
    commit("echo 'touch hooked; git add hooked' >tools/shared")
    sh("ln -s ../../tools/pre-commit .git/hooks")
    assert changed(go()) == ["a.txt", "hooked"]


@pytest.mark.parametrize("end", ["exit 1", "git add a.txt"])
def test_a_hook_that_fixes_files_costs_no_round_and_its_fix_is_checked(go, end):
    hook("pre-commit", f"grep -q fixed a.txt || {{ echo fixed >a.txt; {end}; }}")
    assert changed(go(validate=["grep", "fixed", "a.txt"], max_rounds=1)) == ["a.txt"]


def test_a_hooks_edit_cannot_slip_past_the_validators(go):
    hook("pre-commit", "touch bad; git add bad")
    assert go(validate=["./check"], max_rounds=1).state == "error"


def test_a_hooks_refusal_is_the_objection(go):
    hook("pre-commit", "if [ -e bad ]; then echo Remove bad; exit 1; fi")
    worker = Shell("touch bad a.txt", "rm bad")
    assert changed(go(worker)) == ["a.txt"]
    assert "the pre-commit hook refused it:\nRemove bad" in worker.prompts[1]


def test_a_template_satisfies_a_hook_that_wants_conventional_commits(go, jobs):
    hook("commit-msg", "grep -q '^feat: ' $1 || { echo Not conventional; exit 1; }")
    failed = go(max_rounds=1)
    assert "the commit-msg hook refused it:\nNot conventional" in failed.detail
    assert 'The message was "Do it". Commit the work yourself' in failed.detail
    job = go(":", jobs.retry("j").id, commit_message="feat: {task} ({id})")
    assert (changed(job), sh("git log -1 --format=%B mam/j-r1")) == (
        ["a.txt"],
        "feat: Do it (j-r1)",
    )


@pytest.mark.parametrize("script", ["no-such-tool", "#!/no/such/python\n", "./base.txt"])
def test_a_broken_hook_is_named_and_spends_no_more_rounds(go, script):
    hook("pre-commit", script)
    job = go(worker := Shell("touch a.txt"))
    assert (job.reason, len(worker.prompts)) == ("commit_failed", 1)
    assert "pre-commit" in job.detail
    assert Path(job.data["worktree"], "a.txt").exists()


def test_a_signer_that_fails_is_named(go, tmp_path):
    signer = hook("signer", "echo No key >&2; exit 2", tmp_path)
    sh(f"git config commit.gpgSign true; git config gpg.program {signer}")
    job = go()
    assert (job.reason, str(signer) in job.detail) == ("commit_failed", True)


@pytest.mark.parametrize("name", ["pre-commit", "signer"])
def test_a_hook_or_a_signer_that_hangs_is_named(go, name):
    path = hook(name, "exec sleep 600")
    if name == "signer":
        sh(f'git config commit.gpgSign true; git config gpg.program "{path}"')
    job = go(spec=job_lifecycle(running=5))
    assert (job.reason, name in job.detail) == ("commit_failed", True)
    assert "was still running" in job.detail


def test_a_hook_that_hangs_holds_up_only_its_job(go, jobs, pool, tmp_path):
    hook("pre-commit", f"[ ! -e slow ] || {{ touch {tmp_path}/in; exec sleep 600; }}")
    slow = pool.submit(go, "touch slow", "slow")
    try:
        until((tmp_path / "in").exists)
        assert changed(go()) == ["a.txt"]
    finally:
        jobs.cancel("slow")
    assert slow.result().state == "cancelled"


CONFLICT = (
    "git checkout -qb side; echo 1 >base.txt; git commit -qam 1; git checkout -q -; "
    "echo 2 >base.txt; git commit -qam 2; ! git {} side >/dev/null 2>&1"
)
RESOLVE = "echo 3 >base.txt; git add base.txt"
NESTED = "git init -q app; touch app/a"
COMMIT = "git -c user.name=W -c user.email=w@example.invalid commit -qm Mine"


@pytest.mark.parametrize(
    ("wrong", "says", "mend", "files"),
    [
        (CONFLICT.format("merge"), "merge is unfinished, in base.txt", RESOLVE, ["base.txt"]),
        (CONFLICT.format("merge") + "; git add .", "markers are left", RESOLVE, ["base.txt"]),
        (CONFLICT.format("merge") + "; git commit -qam x", "markers are", RESOLVE, ["base.txt"]),
        (
            CONFLICT.format("rebase") + f"; {RESOLVE}",
            "rebase is unfinished",
            "GIT_EDITOR=: git rebase --continue",
            ["base.txt"],
        ),
        (NESTED, "app/ is a git repository of its own", "rm -rf app/.git", ["app/a"]),
        (
            f"{NESTED}; (cd app; git add a; {COMMIT}); git add app 2>&1",
            "git rm --cached app",
            "rm -rf app/.git; git rm -q --cached app",
            ["app/a"],
        ),
        (
            "git tag was; touch a; git add a; git commit -q --amend -m Mine",
            "no longer descends",
            "git merge -q --allow-unrelated-histories -m Merge was",
            ["a"],
        ),
        ("git tag was; git checkout -q --orphan new", "descends", "git reset was; touch a", ["a"]),
        (":", "Nothing has changed", "touch a", ["a"]),
        ("echo a >>.git/info/exclude; touch a", "not in the commit: a", "git add -f a", ["a"]),
    ],
)
def test_an_objection_says_what_to_mend(go, wrong, says, mend, files):
    worker, reviewer = Shell(wrong, mend), Shell(":")
    assert changed(go(worker, reviewers=[reviewer])) == files
    assert (says in worker.prompts[1], len(worker.prompts), len(reviewer.prompts)) == (True, 2, 1)


@pytest.mark.parametrize("work", ["touch new", "echo x >lib.txt", f"touch a; git add a; {COMMIT}"])
def test_work_in_a_submodule_is_an_objection(go, tmp_path, work):
    add_submodule(tmp_path / "lib")
    undo = "git -C lib reset -q --hard $(git -C ../../lib rev-parse @); git -C lib clean -qf"
    worker = Shell(f"touch a.txt; cd lib; {work}", undo)
    assert changed(go(worker)) == ["a.txt"]
    assert "The submodule lib has changes" in worker.prompts[1]


def test_lines_that_only_look_like_conflict_markers_pass(go):
    markers = r"printf '<<<<<<< a\n=======\n>>>>>>> b\n'"
    commit(f"{markers} >old.txt")
    script = f"echo more >>old.txt; echo ======= >a.rst; {markers} >b.txt"
    job = go(f"{script}; echo 'b.txt conflict-marker-size=32' >.gitattributes", max_rounds=1)
    assert changed(job) == [".gitattributes", "a.rst", "b.txt", "old.txt"]


@pytest.mark.parametrize(
    ("validate", "protect", "script", "named"),
    [
        (["./check"], None, "echo '#!/bin/sh' >check", "check"),
        (["sh", "check"], None, ": >check", "check"),
        (["sh", "-e", "check"], None, ": >check", "check"),
        (["bash", "-eo", "pipefail", "check"], None, ": >check", "check"),
        (["timeout", "-s", "KILL", "60", "./check"], None, ": >check", "check"),
        (["env", "CI=1", "./check"], None, ": >check", "check"),
        (["sh", "-ec", "true&&CI=1 ./check>/dev/null 2>&1"], None, ": >check", "check"),
        (["bash", "-lc", "true # first\nif true; then . ./check; fi"], None, ": >check", "check"),
        (["env", "sh", "-c", "cd tests; timeout 9 sh ../check"], None, ": >check", "check"),
        (["sh", "-c", "(cd tests && true) && test $# = 0 && ./check"], None, ": >check", "check"),
        (["nice", "env", "-u", "test", "./check"], None, ": >check", "check"),
        ([["true"], ["./link"]], None, "echo '#!/bin/sh' >check", "check"),
        (["./check"], None, "git mv check other", "check"),
        (["true"], ["tests"], "rm tests/unit/a.py", "tests/unit/a.py"),
        (["true"], ["tests/**"], "touch tests/conftest.py", "tests/conftest.py"),
        (["true"], ["*.py"], "echo x >tests/unit/a.py", "tests/unit/a.py"),
        (["true"], ["**/base.txt"], "echo x >base.txt", "base.txt"),
        (["true"], ["./tests/"], "rm tests/unit/a.py", "tests/unit/a.py"),
    ],
)
def test_a_change_to_a_protected_path_never_completes(go, validate, protect, script, named):
    commit("mkdir -p tests/unit; touch tests/unit/a.py; ln -s check link")
    job = go(script, validate=validate, protect=protect, max_rounds=1)
    assert (job.state, f"the work changes them: {named}." in job.detail) == ("error", True)


@pytest.mark.parametrize(
    "validate",
    [
        ["timeout", "9", "grep", "-q", "new", "./check", "./base.txt"],
        ["sh", "-c", "grep -q new ./base.txt ./check > ./out.txt"],
        ["sh", "-c", "cp /bin/true built && ./built"],
    ],
)
def test_what_a_validator_only_reads_or_builds_may_change(go, validate):
    sh("cp /bin/true built")
    assert changed(go("echo new >base.txt; echo >>check", validate=validate)) == [
        "base.txt",
        "check",
    ]


@pytest.mark.parametrize(
    "command", ["uv run ./check", "uv run --group test ./check", "uv run a.py"]
)
def test_the_program_behind_uv_is_the_validators(repo, command):
    assert [*Validator(command.split()).programs()] == command.split()[-1:]


def test_a_protected_glob_that_matches_no_file_is_named(repo, caplog):
    Worktrees(protect=["check", "**/*.txt", "check, base.txt", "check "])
    named = [text.partition(" matches ")[2] for text in caplog.messages]
    assert named == ["'check, base.txt'", "'check '"]


def test_a_validator_may_be_changed_on_request_and_a_new_one_written(go):
    assert changed(go("echo >>check", "a", validate=["./check"], protect=[])) == ["check"]
    assert changed(go("cp check new", "b", validate=["./new"])) == ["new"]
    commit("mkdir app; touch app/__main__.py")
    job = go("echo >app/__main__.py", "c", validate=["python3", "-B", "-m", "app"])
    assert changed(job) == ["app/__main__.py"]


def test_a_worker_cannot_supply_a_validator_that_the_user_has_not_committed(repo, go):
    sh("cp check mine")
    with pytest.raises(BadInput, match="the validator mine is not committed"):
        go(validate=["./mine"])
    forged = go(
        "touch bad; echo '#!/bin/sh' >mine; chmod +x mine",
        validate=["./mine"],
        setup=["true"],
        max_rounds=1,
    )
    assert (forged.state, "the work changes them: mine." in forged.detail) == ("error", True)
    copied = go(id="a", validate=["./mine"], setup=["cp", repo / "mine", "."])
    assert changed(copied) == changed(go(id="b", validate=[repo / "mine"])) == ["a.txt"]


@pytest.mark.parametrize("target", ["{repo}/build", "../../my project/build", "$PWD/ignored"])
def test_a_link_into_the_checkout_or_the_jobs_folder_is_an_objection(repo, go, target):
    commit("echo build/ >.gitignore; mkdir build")
    portable = "mkdir -p in; ln -s ../base.txt in/base; ln -s /bin/sh shell"
    worker = Shell(f'{portable}; ln -s "{target.format(repo=repo)}" build', "rm build")
    assert changed(go(worker)) == ["in/base", "shell"]
    assert "only this machine has: build." in worker.prompts[1]


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree"])
def test_an_edit_that_is_hidden_from_git_is_committed_too(go, mark):
    job = go(f"git update-index {mark} base.txt; echo more >>base.txt; touch a.txt")
    assert changed(job) == ["a.txt", "base.txt"]


def test_a_job_that_twice_changes_nothing_fails_unless_that_is_allowed(go):
    worker = Shell("git commit -q --allow-empty -m Nothing")
    assert (go(worker).reason, len(worker.prompts)) == ("no_change", 2)
    job = go(":", "allowed", allow_no_change=True)
    assert (changed(job), job.data["changed"]) == ([], "nothing")


def test_pythons_cache_is_no_change_where_no_rule_ignores_it(go):
    job = go("mkdir -p __pycache__; touch __pycache__/m.pyc .DS_Store")
    assert (job.state, job.reason) == ("error", "no_change")
