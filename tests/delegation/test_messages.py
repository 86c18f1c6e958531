"""`retry` with a message: who hears it, and what becomes of the jobs that need the old one."""

import asyncio

import pytest
from click.testing import CliRunner

from mam_fsm import BadInput, InvalidTransition, Report, aio, unattended_lifecycle, work
from mam_fsm.cli.root import root
from mam_fsm.testing import ScriptedAgent

TASK = "Add paging.\n\nKeep the old calls working."
QUESTION, ANSWER = "Pages of 10, or of 50?", "Use fifty."


def queue(reg, id, needs=()):
    return reg.create(unattended_lifecycle(), id, {"task": TASK}, needs=needs)


def run(reg, *script, reviewers=()):
    worker = ScriptedAgent(*script)
    work(reg, workers=[worker], reviewers=reviewers, until_idle=True)
    return [turn.prompt for turn in worker.turns]


def test_every_agent_gets_the_task_the_question_and_the_answer_in_every_round(reg):
    queue(reg, "j")
    run(reg, Report("failed", QUESTION))
    assert reg.retry("j", ANSWER).data["task"] == TASK
    reviewer = ScriptedAgent("revise", "approve")
    prompts = run(reg, reviewers=[reviewer]) + [turn.prompt for turn in reviewer.turns]
    assert len(prompts) == 4
    for prompt in prompts:
        assert prompt.index(TASK) < prompt.index(QUESTION) < prompt.index(ANSWER)
    assert reg.notes("j-r1")[0].text == ANSWER


def test_messages_outlast_a_takeover_prune_and_more_retries(reg):
    queue(reg, "j")
    run(reg, Report("failed", QUESTION))
    reg.retry("j", ANSWER)

    async def leave_in_mid_turn():
        async def worker(turn):
            working.cancel()
            await asyncio.Event().wait()

        working = asyncio.create_task(aio.work(aio.Registry(reg), workers=[worker]))
        await asyncio.wait([working])

    asyncio.run(leave_in_mid_turn())
    [taken_over] = run(reg, Report("failed", "Sorted how?"))
    assert QUESTION in taken_over and ANSWER in taken_over
    reg.cancel(reg.retry("j-r1", "By date.").id)
    reg.cancel(reg.retry("j-r2").id)
    reg.retry("j-r3", "Newest first.")
    reg.prune(0)
    [prompt] = run(reg)
    said = [TASK, QUESTION, ANSWER, "Sorted how?", "By date.", "Newest first."]
    assert [prompt.count(words) for words in said] == [1] * 6
    assert sorted(said, key=prompt.index) == said


def test_a_completed_job_is_sent_back_only_with_words_and_without_the_objections_it_met(reg):
    queue(reg, "j")
    reviewers = [ScriptedAgent(Report("revise", "Add a test."), "approve")]
    run(reg, reviewers=reviewers)
    with pytest.raises(InvalidTransition, match="it succeeded, so say what to change"):
        reg.retry("j")
    asyncio.run(aio.Registry(reg).retry("j", "Rename it."))
    [prompt] = run(reg, reviewers=reviewers)
    assert "Rename it." in prompt and "Add a test." not in prompt
    assert [job.state for job in reg.jobs()] == ["completed", "completed"]


@pytest.mark.parametrize("message", ["", " \n", 3, "x" * 2**20, "\ud800"], ids=range(5))
def test_a_bad_message_makes_no_retry(reg, message):
    reg.cancel(queue(reg, "j").id)
    with pytest.raises(BadInput):
        reg.retry("j", message)
    assert reg.get("j").retried_as is None


def test_jobs_that_wait_on_work_that_is_sent_back_wait_for_its_retry(reg, location):
    queue(reg, "a")
    queue(reg, "done", ["a"])
    run(reg)
    queue(reg, "b", ["a"])
    queue(reg, "c", ["a", "b"])
    queue(reg, "begun", ["a"])
    with reg.own("begun") as begun:
        ran = CliRunner().invoke(root, ["--registry-dir", location, "retry", "a", "-m", "-"], "No.")
        assert begun.outcome is None
        begun.send("cancel")
    assert (ran.exit_code, ran.stdout) == (0, "a-r1\n")
    assert "2 waiting jobs that needed a" in ran.stderr
    assert [reg.get(id).reason for id in "bc"] == ["sent_back"] * 2
    assert reg.get("c-r1").needs == ("a-r1", "b-r1")
    assert reg.get("done").retried_as is None
    assert ["No." in prompt for prompt in run(reg)][-3:] == [True, False, False]


def test_a_new_job_cannot_need_work_that_was_sent_back(reg):
    queue(reg, "a")
    run(reg)
    reg.retry(reg.cancel(reg.retry("a", "No.").id).id)
    with pytest.raises(BadInput, match="cannot need a, which was sent back; need its retry, a-r2"):
        queue(reg, "b", ["a"])
    assert [job.id for job in reg.jobs()] == ["a", "a-r1", "a-r2"]
    queue(reg, "b", ["a-r2"])
    run(reg)
    assert reg.get("b").state == "completed"


def test_sent_back_work_is_not_built_on_once_its_retry_is_pruned(reg, location):
    queue(reg, "a")
    run(reg)
    queue(reg, "b", ["a"])
    with reg.own("b") as begun:
        reg.cancel(reg.retry("a", "No.").id)
        assert reg.prune(0) == 1
        begun.send("fail")
    with pytest.raises(BadInput, match="which was sent back; its retry was pruned"):
        queue(reg, "c", ["a"])
    reg.send(queue(reg, "other").id, "fail")
    ran = CliRunner().invoke(root, ["--registry-dir", location, "retry", "--failed"])
    assert ran.stdout == "other-r1\n" and "it needs a-r1, which was pruned" in ran.stderr
