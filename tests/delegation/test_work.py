"""`work`, from Python."""

import asyncio

import attrs
import pytest

from mam_fsm import BadInput, Limits, Report, aio, job_lifecycle, unattended_lifecycle, work
from mam_fsm.testing import ScriptedAgent


def test_it_runs_tasks_in_order_of_their_needs_and_tells_of_each_end(reg):
    own = attrs.evolve(job_lifecycle(), name="own")
    reg.create(unattended_lifecycle(), "first", {"task": "One"})
    reg.create(own, "second", {"task": "Two"}, needs=["first"])
    reg.create(id="no-task")
    worker, ended = ScriptedAgent(), []
    options = {"reviewers": [ScriptedAgent()], "validate": ["true"], "specs": [own]}
    work(reg, workers=[worker], until_idle=True, on_end=ended.append, **options)
    assert [(job.id, job.state) for job in ended] == [
        ("first", "completed"),
        ("second", "completed"),
    ]
    assert [turn.prompt for turn in worker.turns] == ["One", "Two"]
    assert reg.get("no-task").version == 0


def test_it_runs_a_retry_until_the_trees_turns_are_spent(reg):
    reg.set_limits(Limits(tree_turns=2))
    job, reasons = reg.create(id="j", data={"task": "T"}), []
    for _ in range(3):
        work(reg, workers=[lambda turn: Report("failed")], until_idle=True)
        reasons.append(reg.get(job.id).reason)
        job = reg.retry(job.id)
    assert reasons == ["agent_failed", "agent_failed", "over_budget"]


def test_it_passes_over_more_jobs_than_a_page_holds(reg):
    for _ in range(9):
        reg.create()
    reg.create(id="last", data={"task": "T"})
    work(reg, workers=[ScriptedAgent()], until_idle=True)
    assert reg.get("last").state == "completed"


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"workers": []}, "one agent or more"),
        ({"workers": ScriptedAgent()}, "a list"),
        ({"concurrency": 2}, "shared_folder"),
        ({"concurrency": 0}, "concurrency"),
        ({"specs": "own"}, "a list"),
        ({"specs": None}, "a list"),
        ({"specs": [5]}, "a list"),
        ({"on_end": []}, "plain function"),
    ],
)
def test_bad_input_is_refused_before_any_claim(reg, options, says):
    reg.create(id="j", data={"task": "T"})
    with pytest.raises(BadInput, match=says):
        work(reg, **{"workers": [ScriptedAgent()], "until_idle": True} | options)
    assert reg.log("j") == []


def test_awaited_work_runs_coroutine_agents_at_once(location):
    async def main():
        together = asyncio.Barrier(2)

        async def worker(turn):
            await together.wait()
            return Report("done")

        async with aio.Registry(location) as reg:
            for id in "ab":
                await reg.create(id=id, data={"task": id})
            options = {"concurrency": 2, "shared_folder": True, "until_idle": True}
            await aio.work(reg, workers=[worker], **options)
            return [job.state for job in await reg.jobs()]

    assert asyncio.run(main()) == ["completed"] * 2
