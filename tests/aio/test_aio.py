"""The asyncio way in."""

import asyncio
import inspect
import itertools
import os
import threading

import pytest

import mam_fsm
from mam_fsm import BadInput, JobAbandoned, JobFailed, Report, WaitTimeout, aio, locks
from tests.support import python, until


def run(location, main, **options):
    async def with_registry():
        async with aio.Registry(location, **options) as reg:
            return await main(reg)

    return asyncio.run(with_registry())


async def worker(turn):
    await asyncio.sleep(0)
    return Report("done", f"round {turn.round}")


async def eventually(condition):
    await asyncio.to_thread(until, condition)


@pytest.mark.parametrize("name", ["Registry", "Scope", "Governor"])
def test_classes_have_the_sync_names(name):
    public = {n for n in dir(getattr(mam_fsm, name)) if not n.startswith("_")}
    assert public - set(dir(getattr(aio, name))) <= {"on_end", "spec"}


@pytest.mark.parametrize("name", ["ask", "delegate", "run", "serve", "Registry"])
def test_functions_take_the_sync_arguments(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert arguments(aio) == arguments(mam_fsm)


def test_scope_sends_and_shows_its_fields(location):
    async def main(reg):
        async with reg.job(data={"a": 1}) as job:
            waiter = asyncio.create_task(reg.wait(job.id))
            assert await aio.ask(job, worker, "x") == Report("done", "round 1")
            assert job.state == "running"
            await job.send("complete", data={"b": 2})
        assert reg.location == reg.sync.location
        assert job.check() == await waiter == await reg.get(job.id)
        assert job.data == {"a": 1, "b": 2}
        assert [step.dst async for step in reg.follow(job=job.id)][-1] == "completed"

    run(location, main)


def test_scope_is_left_by_the_sync_rules(location):
    async def main(reg):
        with pytest.raises(JobAbandoned):
            async with reg.job(id="left"):
                pass
        with pytest.raises(KeyError):
            async with reg.job(id="raised"):
                raise KeyError
        with pytest.raises(JobFailed, match="cancelled"):
            async with reg.job(id="elsewhere") as job:
                await reg.cancel(job.id)
        with pytest.raises(WaitTimeout):
            async with reg.claim(timeout=0.05):
                pass
        with pytest.raises(BadInput, match="async with"):
            _ = reg.job().state
        return [job.reason for job in await reg.jobs()]

    assert run(location, main) == ["abandoned", "exception", "cancelled"]


def test_closing_a_generator_or_a_coroutine_cancels_its_job(location):
    async def main(reg):
        async def steps():
            async with reg.job(id="generator"):
                yield

        async def parked():
            async with reg.job(id="coroutine"):
                await forever

        generator = steps()
        await anext(generator)
        await generator.aclose()
        forever, coroutine = asyncio.Future(), parked()
        while (awaited := coroutine.send(None)) is not forever:
            await asyncio.wait([awaited])
        coroutine.close()
        return [job.reason for job in await reg.wait_all(["generator", "coroutine"], 30)]

    assert run(location, main) == ["interrupted", "interrupted"]


class CancelAt:
    """Awaits a coroutine, and cancels its task at some of the points where it is suspended."""

    def __init__(self, coroutine, points):
        self.coroutine, self.points, self.hit = coroutine, points, False

    def __await__(self):
        error = None
        for point in itertools.count():
            try:
                awaited = self.coroutine.throw(error) if error else self.coroutine.send(None)
            except StopIteration as end:
                return end.value
            if point in self.points:
                self.hit = asyncio.current_task().cancel()
            try:
                error = yield awaited
            except asyncio.CancelledError as cancelled:
                error = cancelled


async def by_hand(reg):
    async with reg.job() as job:
        await aio.ask(job, worker, "x")
        await job.send("complete")


async def by_claim(reg):
    async with reg.claim() as job:
        await job.send("inject")


async def by_delegate(reg):
    await aio.delegate(reg, "x", worker=worker, reviewers=[lambda turn: Report("approve")])


@pytest.mark.parametrize("times", [1, 2, 50])
@pytest.mark.parametrize("loop", [by_hand, by_claim, by_delegate])
def test_cancelling_at_any_await_however_often_ends_the_job(location, loop, times):
    async def attempt(driver):
        await driver

    async def main(reg):
        for point in itertools.count():
            if loop is by_claim and not await reg.jobs("pending"):
                await reg.create()
            driver = CancelAt(loop(reg), range(point, point + times))
            task = asyncio.create_task(attempt(driver))
            await asyncio.wait([task])
            if not driver.hit:
                task.exception()
                break
            assert task.cancelled()
            live = await reg.jobs(live=True)
            assert [job for job in live if job.owned or loop is not by_claim] == []
        return await reg.jobs()

    reasons = {job.reason for job in run(location, main)}
    assert "interrupted" in reasons
    assert reasons <= {"interrupted", None, "abandoned"}


@pytest.mark.parametrize("ending", ["task", "job", "deadline"])
def test_coroutine_agent_is_cancelled_and_tidies_up_before_delegate_returns(
    location, clock, ending
):
    async def main(reg):
        started, log = asyncio.Event(), []

        async def hung(turn):
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                log.append(turn.stop.is_set())

        task = asyncio.create_task(aio.delegate(reg, "x", worker=hung, id="j"))
        await started.wait()
        if ending == "task":
            task.cancel()
        elif ending == "job":
            await reg.cancel("j")
        else:
            clock.advance(3600)
        await asyncio.wait([task])
        assert (log, task.cancelled()) == ([True], ending == "task")
        return (await reg.get("j")).reason

    reasons = {"task": "interrupted", "job": "cancelled", "deadline": "timeout"}
    assert run(location, main, clock=clock) == reasons[ending]


def test_agents_of_every_kind_work_together(location, tmp_path):
    class Transport:
        async def deliver(self, turn):
            self.loop = asyncio.get_running_loop()

        async def collect(self, turn):
            return Report("revise" if turn.round == 1 else "approve")

    async def broken(turn):
        raise OSError("boom")

    async def main(reg):
        transport, command = Transport(), mam_fsm.CommandAgent(["echo", "approve"], cwd=tmp_path)
        job = await aio.delegate(
            reg, "x", worker=lambda turn: worker(turn), reviewers=[transport, command]
        )
        assert job.check().data["result"] == "round 2"
        assert transport.loop is asyncio.get_running_loop()
        assert (await aio.delegate(reg, "x", worker=broken)).reason == "agent_failed"

    run(location, main)


def test_loop_runs_on_while_the_store_is_blocked(tmp_path):
    async def main(reg):
        with locks.lock(tmp_path / "write.lock"):
            tasks = [asyncio.create_task(loop(reg)) for loop in (by_hand, by_delegate)]
            await eventually(lambda: "mam-fsm lock" in [t.name for t in threading.enumerate()])
            assert not any(task.done() for task in tasks)
        await asyncio.gather(*tasks)
        return [job.state for job in await reg.jobs()]

    assert run(tmp_path, main) == ["completed", "completed"]


def test_thousand_waits_share_a_few_threads_and_descriptors(location, clock):
    async def main(reg):
        ids = [(await reg.create()).id for _ in range(100)] * 10
        threads, files = threading.active_count(), len(os.listdir("/dev/fd"))  # noqa: PTH208
        waits = asyncio.gather(*map(reg.wait, ids))
        await eventually(lambda: len(reg.sync.core.watcher._subscribers) == 1000)
        assert threading.active_count() - threads < 15
        assert len(os.listdir("/dev/fd")) - files < 20  # noqa: PTH208
        clock.advance(300)
        assert [(job.id, job.reason) for job in await waits] == [(id, "timeout") for id in ids]

    run(location, main, clock=clock)


def test_cancelled_wait_leaves_the_job_untouched(reg):
    async def main(twin):
        job = await twin.create()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(twin.wait(job.id), 0.1)
        with pytest.raises(WaitTimeout):
            await twin.wait_all([job.id], 0.05)
        assert reg.get(job.id) == job
        assert not reg.core.watcher._subscribers

    run(reg, main)


def test_governor_decides_and_its_job_is_delegated(location):
    async def main(reg):
        gov = aio.Governor(reg, mam_fsm.Policy())
        candidates = [{"task_id": t, "head_sha": "a", "terminal_state": "completed"} for t in "xy"]
        decisions = await asyncio.gather(*map(gov.evaluate, candidates))
        assert sorted(d.decision for d in decisions) == ["ALLOW", "QUEUE"]
        [id] = [d.job_id for d in decisions if d.job_id]
        (await aio.delegate(reg, "x", worker=worker, id=id)).check()
        assert len(await gov.decisions()) == 2

    run(location, main)


def test_scope_shows_the_end_that_a_failed_turn_gave_it(reg):
    async def main(twin):
        with pytest.raises(JobFailed):
            async with twin.job() as job:
                with pytest.raises(JobFailed):
                    await aio.ask(job, lambda turn: Report("failed"), "x")
                assert (job.state, job.reason) == ("error", "agent_failed")

    run(reg, main)


def test_one_reviewer_in_place_of_a_list_is_refused_before_there_is_a_job(reg):
    with pytest.raises(BadInput, match="list of agents"):
        run(reg, lambda twin: aio.delegate(twin, "x", worker=worker, reviewers=worker))
    assert reg.jobs() == []


def test_registry_that_was_used_before_a_fork_serves_the_child(tmp_path):
    code = """
        import asyncio, os, signal, sys
        from mam_fsm import aio

        reg = aio.Registry(sys.argv[1])
        async def create():
            await asyncio.gather(*(reg.create() for _ in range(20)))

        asyncio.run(create())
        if os.fork() == 0:
            signal.alarm(60)
            asyncio.run(create())
            os._exit(0)
        print(os.wait()[1], len(asyncio.run(reg.jobs())))
    """
    with python(code, tmp_path / "jobs") as program:
        assert program.stdout.read().split() == ["0", "40"]
