"""`work`, from Python."""

import asyncio
import threading

import attrs
import pytest

from mam_fsm import (
    BadInput,
    Edge,
    Limits,
    Report,
    Spec,
    State,
    aio,
    job_lifecycle,
    unattended_lifecycle,
    work,
)
from mam_fsm.registry import claiming
from mam_fsm.testing import ScriptedAgent
from mam_fsm.worktrees import repository
from tests.support import until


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


class Beside:
    """Jobs with no task, with a count of `work`'s looks, and the pages that it reads."""

    def __init__(self, reg, monkeypatch):
        self.period, self.looks, self.read = 0, 0, []
        newest, page = claiming.newest, claiming.page

        def counted_look(tx):
            self.looks += 1
            return newest(tx)

        def noted_page(*args):
            rows = page(*args)
            self.read.append([row.id for row in rows])
            return rows

        monkeypatch.setattr(claiming, "newest", counted_look)
        monkeypatch.setattr(claiming, "page", noted_page)
        monkeypatch.setattr(repository, "period", lambda: self.period)
        self.reg, self.ids = reg, [reg.create().id for _ in range(9)]

    def look(self, times):
        """Make commits that change no queue, until `work` has begun this many more looks."""
        goal = self.looks + times

        def has_looked():
            self.reg.note(self.ids[0], "Look")
            return self.looks >= goal

        until(has_looked)


@pytest.fixture
def beside(reg, pool, monkeypatch):
    found, stop = Beside(reg, monkeypatch), threading.Event()
    working = pool.submit(work, reg, workers=[ScriptedAgent()], stop=stop)
    try:
        found.look(3)
        yield found
    finally:
        stop.set()
        working.result()


def test_it_reads_the_jobs_that_it_leaves_alone_once_in_a_period(beside):
    assert [id for page in beside.read for id in page] == beside.ids
    beside.read.clear()
    beside.look(3)
    assert beside.read == []
    beside.period += 1
    beside.look(3)
    assert [id for page in beside.read for id in page] == beside.ids


def test_it_takes_a_job_that_it_left_alone_once_a_step_gives_the_job_a_task(reg, beside):
    reg.send(beside.ids[4], "inject", data={"task": "T"})
    assert reg.wait(beside.ids[4], 30).state == "completed"


def test_it_notices_each_way_to_join_the_jobs_that_it_leaves_alone(reg, beside):
    task = {"task": "T"}
    reg.create(id="needs", data=task, needs=[reg.create(id="new", data=task, priority=-1).id])
    reg.wait("needs", 30).check()
    with reg.job(id="released", data=task) as job:
        beside.look(3)
        job.release()
    reg.wait("released", 30).check()


def test_it_names_each_job_whose_spec_it_cannot_run_and_reads_it_once(reg, beside, caplog):
    states = [State("waiting", 60), State("ok", outcome="success"), State("bad", outcome="failure")]
    edges = [Edge("waiting", "go", "ok"), Edge("*", "fail", "bad"), Edge("*", "timeout", "bad")]
    for seconds in (100, 200):
        reg.create(Spec("lifecycle", "waiting", states, edges, deadline=seconds), f"j{seconds}")
        until(lambda seconds=seconds: f"leaving job j{seconds} alone" in caplog.text)
    beside.look(6)
    beside.read.clear()
    beside.look(6)
    assert beside.read == []
