"""`serve`, and the awaited twins of it and of `run`."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

from mam_fsm import WAIT, Registry, Report, Step, Usage, aio, serve
from tests.machine.samples import PIPELINE
from tests.running.test_run import SCRIPT, handlers, reaches
from tests.support import python, until


def states(reg):
    return {job.id: job.state for job in reg.jobs()}


def test_it_takes_its_own_jobs_oldest_first_in_any_state_and_leaves_the_rest(reg):
    order = []
    reg.create(id="lifecycle")
    reg.create(attrs.evolve(PIPELINE, name="another"), "another")
    for id in ("a", "b", "c"):
        reg.create(attrs.evolve(PIPELINE, deadline=1000 + ord(id)), id)
    reg.send("b", "planned")
    table = handlers(coding=lambda visit: order.append(visit.job.id) or "coded")
    serve(reg, PIPELINE, table, concurrency=1, until_idle=True)
    assert order == ["a", "b", "c"]
    assert [job.version for job in reg.jobs(live=True)] == [0, 0]


def test_until_idle_sits_out_a_backoff_and_waits_for_no_person(reg):
    def code(visit):
        return Step("exception", within=0.3) if visit.number == 1 else "coded"

    reg.create(PIPELINE, "asleep")
    reg.create(PIPELINE, "after-asleep", needs=["asleep"])
    reg.create(PIPELINE, "j")
    reg.create(PIPELINE, "after-j", needs=["j"])
    reg.send("j", "planned"), reg.send("j", "approve")
    serve(reg, PIPELINE, handlers(approval=WAIT, coding=code), concurrency=1, until_idle=True)
    assert states(reg) == {
        "asleep": "approval",
        "after-asleep": "planning",
        "j": "merged",
        "after-j": "approval",
    }


def test_until_idle_waits_for_a_dependency_that_someone_else_runs(reg):
    with ThreadPoolExecutor(1) as pool, reg.job(id="theirs") as theirs:
        reg.create(PIPELINE, "j", needs=["theirs"])
        serving = pool.submit(serve, reg, PIPELINE, handlers(), until_idle=True)
        until(lambda: reg.core.watcher._subscribers)
        for event in ("inject", "delivered", "complete"):
            theirs.send(event)
        serving.result(30)
    assert reg.get("j").state == "merged"


def test_it_keeps_to_its_concurrency_and_finishes_what_it_has_when_stopped(reg):
    stop, go = threading.Event(), threading.Event()
    for id in "abc":
        reg.create(PIPELINE, id)
    table = handlers(coding=lambda visit: go.wait(30) and "coded")
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve, reg, PIPELINE, table, concurrency=2, stop=stop)
        reaches(reg, "coding", "a"), reaches(reg, "coding", "b")
        stop.set()
        go.set()
        serving.result(30)
    assert states(reg) == {"a": "merged", "b": "merged", "c": "planning"}


@pytest.mark.parametrize("has_pidfd", [True, False])
def test_it_takes_over_from_an_owner_that_is_killed(reg, location, monkeypatch, has_pidfd):
    if not has_pidfd:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool, python(SCRIPT, location) as script:
        script.stdout.readline()
        serving = pool.submit(
            serve, reg, PIPELINE, handlers(backoff=lambda v: "timeout"), stop=stop
        )
        until(lambda: reg.core.watcher._subscribers)
        script.kill()
        try:
            assert reg.wait("j", 30).state == "merged"
        finally:
            stop.set()
            serving.result(30)


def answers(event):
    async def handler(visit):
        return event

    return handler


def async_handlers(**own):
    plain = {"planning": "planned", "approval": "approve", "coding": "coded", "checking": "passed"}
    return {state: answers(event) for state, event in plain.items()} | {"backoff": WAIT} | own


def test_awaited_handlers_ask_beat_and_spend_beside_plain_ones(location):
    async def agent(turn):
        return Report("done", turn.prompt)

    async def code(visit):
        await visit.beat()
        await visit.spend(Usage(usd=1))
        return Step("coded", data={"said": (await visit.ask(agent, "Hello")).text})

    async def main():
        table = async_handlers(
            coding=code, checking=lambda visit: visit.ask(agent, "Hi") and "passed"
        )
        async with aio.Registry(location) as reg:
            await reg.create(PIPELINE, "served")
            await aio.serve(reg, PIPELINE, table, until_idle=True)
            return await reg.get("served"), await aio.run(reg, PIPELINE, table)

    for job in asyncio.run(main()):
        assert (job.state, job.data, job.usage.usd) == ("merged", {"said": "Hello"}, 1)


@pytest.mark.slow
def test_many_awaited_jobs_at_once_take_few_threads(tmp_path):
    async def main():
        count, before = 150, threading.active_count()
        together, threads = asyncio.Barrier(2 * count), []

        async def agent(turn):
            await together.wait()
            threads.append(threading.active_count() - before)
            return Report("done")

        async def code(visit):
            return await visit.ask(agent, "Go") and "coded"

        async with aio.Registry(Registry(tmp_path)) as reg:
            runs = [aio.run(reg, PIPELINE, async_handlers(coding=code)) for _ in range(count)]
            runs += [aio.delegate(reg, "Go", worker=agent) for _ in range(count)]
            return {job.outcome for job in await asyncio.gather(*runs)}, max(threads)

    outcomes, threads = asyncio.run(main())
    assert outcomes == {"success"}
    assert threads < 10
