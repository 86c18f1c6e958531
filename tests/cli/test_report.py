"""`report` after a bad night: each line says what happened, and the command for the next step."""

import json
import re
import shlex
import subprocess
import time

import pytest

from mam_fsm import Edge, Registry, Spec, State
from mam_fsm.specs import unattended_lifecycle
from mam_fsm.testing import FakeClock
from tests.support import until

#: It runs the line of its prompt that starts with "$ ".
WORKER = """sh -c 'sed -n "s/^[$] //p" | head -1 | sh'"""
WRITES = "echo $MAM_JOB_ID $MAM_ROUND >a.txt; echo done"


@pytest.fixture(autouse=True)
def repo(here, monkeypatch):
    (folder := here / "project").mkdir()
    monkeypatch.chdir(folder)
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"):
        monkeypatch.setenv(name, "/dev/null")
    script = """
        git init -q -b main; git config user.name Test; git config user.email test@example.invalid
        echo '*.log' >.gitignore; git add .; git commit -qm Start
    """
    subprocess.run(["sh", "-ec", script], check=True)
    return folder


@pytest.fixture
def create(mam):
    return lambda id, does, *more: mam("create", "--id", id, "--task", f"Do it\n$ {does}", *more)


@pytest.fixture
def work(mam):
    return lambda *more: mam("work", "--until-idle", "--worktree", "--worker-cmd", WORKER, *more)


def needs_you(mam):
    return mam("report").out.partition("Needs you\n")[2].partition("\n\n")[0].splitlines()


def records(mam):
    return {job["id"]: job for job in json.loads(mam("report", "--json").out)["jobs"]}


def test_a_job_has_its_files_its_ignored_files_and_its_agent(mam, create, work):
    create("a", f"touch b.txt notes.log \"$(printf 'c\\033[2J')\"; {WRITES}")
    work("--reviewer-cmd", "echo approve")
    lines = mam("report").out.splitlines()
    assert re.match(r"✓ a +1 +\S+ +sh -c 'sed.* mam/a +3 files changed", lines[3])
    assert lines[4:6] == [
        "    changed: a.txt, b.txt, c\\x1b[2J",
        "    left, ignored by git: notes.log",
    ]
    job = records(mam)["a"]
    assert (job["files"][:2], job["ignored"]) == (["a.txt", "b.txt"], ["notes.log"])
    assert job["agents"] == [shlex.join(shlex.split(WORKER))]

    mam("retry", "a", "-m", "Shorter")
    assert records(mam)["a-r1"]["files"] == []
    assert "sent back as a-r1" in mam("report").out
    assert "changed:" not in mam("report").out


def test_a_question_is_whole_and_its_command_answers_it(mam, jobs, create, work):
    question = [f"Option {n}: {'very ' * 100}long?" for n in range(30)]
    create("a", f"printf '%s\\n' failed {shlex.join(question)}")
    create("b", WRITES, "--needs", "a"), create("crash", "exit 3")
    work()
    first, *lines = needs_you(mam)
    assert first.startswith("✗ a stopped, and its worker says (1 round, ")
    assert lines[:30] == [f"  │ {line}" for line in question]
    assert lines[30] == '    mam-fsm retry a -m "YOUR ANSWER"'
    assert lines[31].startswith("✗ crash failed: its worker gave up or crashed (")
    assert lines[-2:] == [
        "✗ b never started. Retry a first, and then:",
        "    mam-fsm retry b",
    ]
    assert [job["question"] for job in records(mam).values()] == ["\n".join(question), None, None]
    for command in (lines[30], lines[-1]):
        assert mam(*shlex.split(command)[1:]).status == 0
    assert needs_you(mam)[:2] == ["● 1 job with no owner: a-r1", "    mam-fsm work"]


def test_each_validator_that_fails_is_shown_by_the_end_of_its_output(mam, create, work):
    create("a", WRITES), create("b", WRITES, "--needs", "a")
    check = "sh -c 'test -e a.txt || exit 0; seq 100; echo FAILED {}; exit 1'"
    ran = work("--validate", check.format("tests"), "--validate", check.format("lint"))
    first, *lines = needs_you(mam)
    assert first.startswith("✗ a failed: out of rounds (3 rounds, ")
    for name, part in (("tests", lines[:10]), ("lint", lines[10:20])):
        assert part[0].startswith(f"  │ `{check.format(name)}` exited")
        assert (part[1], part[-1]) == ("  │ … 93 more lines", f"  │ FAILED {name}")
    assert lines[20:22] == [
        "    changed: a.txt",
        '    mam-fsm show a; mam-fsm retry a -m "WHAT TO DO"',
    ]
    views = (["list"], ["show", "a"], ["show", "b"], ["wait", "a"])
    for said in (ran, *(mam(*words) for words in views)):
        assert "out of rounds" in said.out + said.err
        assert not re.search(r"\(limit\)|: limit|  limit", said.out + said.err)


@pytest.mark.parametrize(
    ("reviewer", "cause", "first"),
    [
        ("echo revise; echo Too long; seq 50", "out of rounds", "A reviewer says: Too long"),
        ("exit 3", "its reviewer gave up or crashed", "sh exited with status 3"),
    ],
)
def test_a_reviewers_part_in_a_failure_is_named(mam, create, work, reviewer, cause, first):
    create("a", WRITES)
    work("--reviewer-cmd", f"sh -c '{reviewer}'")
    lines = needs_you(mam)
    assert lines[0].startswith(f"✗ a failed: {cause} (")
    assert lines[1] == f"  │ {first}"


def test_a_hooks_refusal_and_a_worker_that_changed_nothing_are_quoted(mam, repo, create, work):
    (hook := repo / ".git/hooks/pre-commit").write_text("#!/bin/sh\necho Bad style; exit 1\n")
    hook.chmod(0o755)
    create("a", WRITES), create("b", "echo done; echo All is well")
    work()
    lines = needs_you(mam)
    assert lines[1].startswith("  │ The work is not committed, since the pre-commit hook refused")
    assert lines[2] == "  │ Bad style"
    assert lines[-2] == "  │ It says: All is well"


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("no_change", "changed nothing"),
        ("setup_failed", "set-up failed"),
        ("commit_failed", "could not commit"),
        ("merge_conflict", "merge conflict"),
        ("limit", "limit"),
    ],
)
def test_a_reason_is_in_plain_words_for_people_and_as_stored_in_json(mam, create, reason, words):
    create("a", WRITES)
    mam("send", "-j", "a", "fail", "--reason", reason, "--detail", "Why")
    assert needs_you(mam)[:2] == [f"✗ a failed: {words}", "  │ Why"]
    assert mam("show", "a").out.startswith(f"job a error ({words}) after")
    assert records(mam)["a"]["reason"] == reason


def test_a_limit_on_another_event_is_not_called_rounds(mam, jobs):
    states = [State("a", deadline=60), State("ok", outcome="success")]
    edges = [Edge("a", "again", "a", limit=1, otherwise="bad"), Edge("a", "go", "ok")]
    edges += [Edge("*", event, "bad") for event in ("timeout", "fail", "cancel")]
    states.append(State("bad", outcome="failure"))
    jobs.create(Spec("own", initial="a", states=states, edges=edges), "j")
    jobs.send("j", "again"), jobs.send("j", "again")
    lines = needs_you(mam)
    assert lines[0].startswith("✗ j failed: out of tries")
    assert lines[-1] == "    mam-fsm show j"


def test_a_spent_budget_is_answered_with_its_limit_and_not_with_a_retry(mam, create, work):
    create("a", WRITES)
    mam("limits", "--tree-turns", "1")
    work("--reviewer-cmd", "echo approve")
    lines = needs_you(mam)
    assert lines[0].startswith("✗ a failed: over_budget (1 round, ")
    assert lines[-1] == "    mam-fsm limits --tree-turns N"
    assert "retry" not in mam("report").out


def test_work_and_report_leave_the_wait_in_the_queue_out_of_a_jobs_time(mam, work):
    with Registry(clock=FakeClock(time.time() - 3600)) as reg:
        reg.create(unattended_lifecycle(), "a", {"task": f"$ {WRITES}"})
    [took] = re.findall(r"job a completed in ([\d.]+s)\n", work().out)
    assert mam("report").out.splitlines()[3].split()[3] == took


def test_a_queue_needs_a_person_only_while_nothing_works_on_it(mam, jobs, create):
    create("a", WRITES), create("b", WRITES), create("c", WRITES, "--needs", "b")
    assert needs_you(mam) == ["● 2 jobs with no owner: a, b", "    mam-fsm work"]
    with jobs.own("a") as job:
        assert needs_you(mam) == []
        job.send("inject")
        job.ownership.walk_away()
    until(lambda: not jobs.get("a").owned)
    with jobs.own("b") as job:
        assert needs_you(mam) == ["● 1 job with no owner: a", "    mam-fsm work"]
        job.send("cancel")
