"""What `work` leaves alone, and when it stops: a job's terms, the base, and the host's faults."""

import asyncio
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from mam_fsm import BadInput, Report, aio, delegate, unattended_lifecycle, work
from mam_fsm.cli.root import root
from mam_fsm.testing import ScriptedAgent
from mam_fsm.worktrees.git import Git
from tests.support import until


def git(*args):
    return subprocess.check_output(["git", *map(str, args)], text=True).strip()


def commit(text):
    Path("README").write_text(text)
    git("add", "README")
    git("commit", "-qm", text)


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    """Two projects, `blog` and `shop`, with the second as the current folder."""
    for who in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{who}_NAME", "t")
        monkeypatch.setenv(f"GIT_{who}_EMAIL", "t@example.invalid")
    for name in ("blog", "shop"):
        git("init", "-q", "-b", "main", tmp_path / name)
        monkeypatch.chdir(tmp_path / name)
        commit(name)
    return tmp_path / "shop"


def queue(reg, *ids, needs=()):
    for id in ids:
        reg.create(unattended_lifecycle(max_rounds=1), id, {"task": "T"}, needs=needs)


def mam(reg, *args):
    ran = CliRunner().invoke(root, ["--registry-dir", reg.location, *args])
    assert ran.exit_code == 0, ran.output


def create(reg, id):
    mam(reg, "create", "--id", id, "--task", "T")


def edits(turn):
    Path(turn.folder, f"{turn.job_id}.txt").write_text("work")
    return Report("done")


def run(reg, worker=None, **options):
    work(reg, workers=[worker or ScriptedAgent()], until_idle=True, **options)
    return {job.id: job.reason if job.outcome == "failure" else job.state for job in reg.jobs()}


@pytest.mark.parametrize("make", [queue, create])
@pytest.mark.parametrize("other", ["../blog", ".."])
def test_a_job_and_its_retry_are_left_to_their_repository(
    reg, shop, monkeypatch, caplog, make, other
):
    make(reg, "j")
    monkeypatch.chdir(other)
    reg.retry(reg.cancel("j").id, forget_checks=True)
    assert run(reg)["j-r1"] == "pending"
    assert caplog.text.count(f"job j-r1 alone: it was created in the repository {shop}") == 1
    with pytest.raises(BadInput, match="was created in the repository"):
        delegate(reg, "T", id="j-r1", worker=ScriptedAgent())
    monkeypatch.chdir(shop)
    assert run(reg)["j-r1"] == "completed"


def test_a_worker_with_a_folder_of_its_own_takes_the_jobs_of_that_repository(
    reg, shop, monkeypatch
):
    class InShop(ScriptedAgent):
        def folder(self):
            return shop

    create(reg, "j")
    monkeypatch.chdir("../blog")
    elsewhere = ScriptedAgent()
    work(reg, workers=[elsewhere, InShop()], until_idle=True)
    assert reg.get("j").state == "completed" and not elsewhere.turns


@pytest.mark.parametrize("depth", [[], ["--depth=1"]], ids=["whole", "shallow"])
def test_a_clone_on_another_host_is_the_same_repository(reg, shop, tmp_path, monkeypatch, depth):
    if depth:
        git("remote", "add", "origin", "https://me:secret@example.invalid/us/shop.git")
    create(reg, "j")
    commit("later")
    git("clone", "-q", *depth, f"file://{shop}", tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    git("remote", "set-url", "origin", "git@example.invalid:us/shop")
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    shutil.rmtree(shop)
    assert run(reg) == {"j": "completed"}
    assert "secret" not in reg.core.current("j").memo


def test_a_job_that_is_made_in_a_job_s_folder_belongs_to_the_user(reg, shop, monkeypatch, caplog):
    job = delegate(reg, "T", worker=edits, worktree=True)
    monkeypatch.chdir(job.data["worktree"])
    create(reg, "inner")
    monkeypatch.chdir(shop.with_name("blog"))
    assert run(reg)["inner"] == "pending"
    assert f"in the repository {shop} on" in caplog.text


def test_a_retry_keeps_its_checks_until_they_are_forgotten(reg, caplog):
    queue(reg, "j")
    checks = {"validate": [["true"], ["false"]], "reviewers": [ScriptedAgent()]}
    assert run(reg, **checks) == {"j": "limit"}
    reg.retry("j")
    reg.prune(0)
    assert run(reg)["j-r1"] == run(reg, validate=["true"])["j-r1"] == "pending"
    assert caplog.text.count("alone: it was first run with 2 validators and 1 reviewer") == 1
    with pytest.raises(BadInput, match="first run with 1 reviewer;"):
        delegate(reg, "T", id="j-r1", worker=ScriptedAgent(), validate=checks["validate"])
    reg.cancel("j-r1")
    mam(reg, "retry", "j-r1", "--forget-checks")
    assert run(reg)["j-r2"] == "completed"


def test_a_takeover_keeps_the_checks(reg):
    async def leave_in_mid_turn():
        async def worker(turn):
            working.cancel()
            await asyncio.Event().wait()

        serving = aio.work(aio.Registry(reg), workers=[worker], validate=[["true"], ["false"]])
        await asyncio.wait([working := asyncio.create_task(serving)])

    queue(reg, "j")
    asyncio.run(leave_in_mid_turn())
    assert run(reg, validate=["true"]) == {"j": "running"}
    assert run(reg, validate=[["true"], ["true"]]) == {"j": "completed"}


@pytest.mark.parametrize(
    "options", [{"setup": ["false"]}, {"validate": ["./none"]}, {"validate": ["sh", "-c", "none"]}]
)
def test_nothing_is_claimed_if_no_job_could_pass(reg, options):
    queue(reg, "j")
    with pytest.raises(BadInput, match="no job could pass"):
        run(reg, edits, worktree=True, **options)
    assert reg.get("j").state == "pending" and not reg.notes("j")


def test_work_stops_after_two_jobs_run_out_of_rounds_on_a_base_that_fails(reg, caplog):
    queue(reg, *"abc")
    with pytest.raises(BadInput, match=r"(?s)jobs a and b failed in a row.*No module named"):
        run(reg, edits, worktree=True, validate=[sys.executable, "-m", "no_such_tool"])
    assert "a validator fails already" in caplog.text
    assert reg.get("c").state == "pending"


def test_work_goes_on_if_the_jobs_are_at_fault_or_one_mends_the_base(reg):
    queue(reg, *"ab")
    assert run(reg, edits, worktree=True, validate=["sh", "-c", "! ls *.txt"])["b"] == "limit"
    queue(reg, *"cde")
    ends = run(reg, edits, worktree=True, validate=["test", "-e", "d.txt"])
    assert [ends[id] for id in "cde"] == ["limit", "completed", "limit"]


@pytest.mark.parametrize(("status", "why"), [(1, "rounds on a hook"), (127, "was commit_failed")])
def test_a_broken_hook_does_not_spend_the_queue(reg, status, why):
    hook = Path(".git/hooks/pre-commit")
    hook.write_text(f"#!/bin/sh\necho no linter; exit {status}")
    hook.chmod(0o755)
    queue(reg, *"abc")
    with pytest.raises(BadInput, match=f"(?s){why}.*no linter"):
        asyncio.run(aio.work(aio.Registry(reg), workers=[edits], worktree=True))
    assert reg.get("c").state == "pending"


def test_a_set_up_that_breaks_later_does_not_spend_the_queue(reg, tmp_path):
    queue(reg, *"abc")
    with pytest.raises(BadInput, match="was setup_failed"):
        run(reg, edits, worktree=True, setup=["mkdir", tmp_path / "only-once"])
    assert reg.get("c").state == "pending"


@pytest.mark.parametrize("way", ["stop", "cancel"])
def test_the_check_of_the_base_can_be_interrupted(reg, shop, tmp_path, way):
    started, stop = tmp_path / "started", threading.Event()
    setup = ["sh", "-c", f"touch {started}; exec sleep 600"]

    async def main():
        serving = aio.work(
            aio.Registry(reg), workers=[edits], worktree=True, setup=setup, stop=stop
        )
        task = asyncio.create_task(serving)
        await asyncio.to_thread(until, started.exists)
        (stop.set if way == "stop" else task.cancel)()
        await asyncio.wait([task], timeout=60)
        assert task.cancelled() if way == "cancel" else task.result() is None

    queue(reg, "j")
    asyncio.run(main())
    assert not reg.notes("j")
    assert not [*shop.with_name("shop.mam-worktrees").glob(".checks/*")]


def test_a_job_waits_for_a_host_that_has_the_commit_that_it_needs(
    reg, shop, tmp_path, monkeypatch, caplog
):
    git("clone", "-q", shop, tmp_path / "clone")
    needed = delegate(reg, "T", id="a", worker=edits, worktree=True).data["commit"]
    queue(reg, "b", needs=["a"])
    queue(reg, "c", "d")
    monkeypatch.chdir(tmp_path / "clone")
    asked, commit_of = [], Git.commit_of
    monkeypatch.setattr("mam_fsm.worktrees.repository._TRUSTED", 10**9)
    monkeypatch.setattr(Git, "commit_of", lambda git, n: asked.append(n) or commit_of(git, n))
    ends = run(reg, edits, worktree=True)
    assert [ends[id] for id in "bcd"] == ["pending", "completed", "completed"]
    assert caplog.text.count("job b alone: it needs the commit of job a") == 1
    assert asked.count(needed) == 1
    git("fetch", "-q", "origin", "mam/a")
    assert run(reg, edits, worktree=True)["b"] == "completed"


def test_a_job_is_taken_over_only_where_its_work_is(reg, shop, tmp_path, monkeypatch, caplog):
    async def leave_in_review():
        async def reviewer(turn):
            working.cancel()
            await asyncio.Event().wait()

        serving = aio.work(aio.Registry(reg), workers=[edits], reviewers=[reviewer], worktree=True)
        await asyncio.wait([working := asyncio.create_task(serving)])

    git("clone", "-q", shop, tmp_path / "clone")
    queue(reg, "j")
    asyncio.run(leave_in_review())
    monkeypatch.chdir(tmp_path / "clone")
    checks = {"reviewers": [ScriptedAgent()], "worktree": True}
    assert run(reg, edits, **checks) == {"j": "reviewing"}
    assert caplog.text.count("job j alone: its work is not in") == 1
    git("fetch", "-q", "origin", "mam/j:mam/j")
    assert run(reg, edits, **checks) == {"j": "completed"}
