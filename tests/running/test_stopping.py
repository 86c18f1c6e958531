"""Stopping a service leaves its jobs for the next owner, and a stopped handler really stops."""

import asyncio
import signal
import socket
import sys
import threading
import time
from contextlib import contextmanager

import anyio
import attrs
import pytest

from mam_fsm import WAIT, Edge, Registry, Report, aio, serve
from tests.machine.samples import PIPELINE
from tests.running.test_resuming import FIX
from tests.running.test_run import events, handlers
from tests.support import python, until


def table(coding):
    return {"coding": coding, "checking": lambda visit: "approve", "resting": WAIT}


@attrs.define
class Stopper:
    """A `stop` that raises in `serve`'s own thread, as a signal's handler does."""

    error: BaseException
    due: threading.Event = attrs.Factory(threading.Event)

    def is_set(self):
        if self.due.is_set():
            raise self.error


def stopped_in_a_handler(reg, spec, make_table, error=KeyboardInterrupt):
    stopper, stopped = Stopper(error()), threading.Event()

    def code(visit):
        stopper.due.set()
        assert visit.stop.wait(30)
        stopped.set()
        return "coded"

    with pytest.raises(error):
        serve(reg, spec, make_table(coding=code), stop=stopper)
    assert stopped.wait(30)
    return reg.get("j")


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_a_stopped_service_hands_a_job_on_until_its_takeovers_are_used_up(reg, error):
    reg.create(FIX, "j")
    reg.create(FIX, "after", needs=["j"])
    for _ in range(FIX.takeovers):
        job = stopped_in_a_handler(reg, FIX, table, error)
        assert (job.state, job.reason, reg.core.current("j").owner) == (
            "coding",
            "owner_lost",
            None,
        )
        assert reg.get("after").outcome is None
    assert stopped_in_a_handler(reg, FIX, table, error).reason == "interrupted"
    assert events(reg) == "owner_lost owner_lost fail"


def test_a_job_with_an_edge_for_a_lost_owner_takes_it(reg):
    reg.create(PIPELINE, "j")
    assert stopped_in_a_handler(reg, PIPELINE, handlers).state == "backoff"


def test_a_job_whose_edge_for_a_lost_owner_would_end_it_is_cancelled(reg):
    spec = attrs.evolve(FIX, edges=[*FIX.edges, Edge("coding", "owner_lost", "failed")])
    reg.create(spec, "j")
    assert stopped_in_a_handler(reg, spec, table).reason == "interrupted"


def test_it_does_not_wait_for_a_handler_that_ignores_its_stop(reg):
    stopper, may_return, returned = Stopper(SystemExit()), threading.Event(), []

    def code(visit):
        stopper.due.set()
        returned.append(may_return.wait(4))

    reg.create(FIX, "j")
    with pytest.raises(SystemExit):
        serve(reg, FIX, table(code), stop=stopper)
    may_return.set()
    assert until(lambda: returned) == [True]


@pytest.mark.parametrize("is_async", [True, False])
def test_the_end_of_asyncio_run_hands_jobs_on_though_it_cancels_every_task(reg, is_async):
    ids, prompts = "abcdefgh", []

    async def agent(turn):
        prompts.append(turn.prompt)
        if turn.prompt == "Second":
            await asyncio.sleep(600)
        return Report("done")

    async def awaited(visit):
        return await visit.ask(agent, "First") and await visit.ask(agent, "Second") and "coded"

    def plain(visit):
        return visit.ask(agent, "First") and visit.ask(agent, "Second") and "coded"

    def serving(**options):
        code = awaited if is_async else plain
        return aio.serve(aio.Registry(reg), FIX, table(code), concurrency=len(ids), **options)

    async def main():
        task = asyncio.create_task(serving())
        while prompts.count("Second") < len(ids):
            await asyncio.wait([task], timeout=0.01)

    for id in ids:
        reg.create(FIX, id)
    asyncio.run(main())
    assert {events(reg, id) for id in ids} == {"owner_lost"}
    prompts.clear()
    asyncio.run(serving(until_idle=True))
    assert {events(reg, id) for id in ids} == {"owner_lost coded approve"}
    assert ["was interrupted" in prompt for prompt in prompts] == [True] * len(ids)


async def cancel_once(work, began):
    task = asyncio.create_task(work)
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def cancel_again_and_again(work, began):
    task = asyncio.create_task(work)
    await began.wait()
    while task.cancel():
        await asyncio.sleep(0.01)
    assert task.cancelled()


async def cancel_an_anyio_scope(work, began):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: work)
        await began.wait()
        group.cancel_scope.cancel()


@pytest.mark.parametrize("cancel", [cancel_once, cancel_again_and_again, cancel_an_anyio_scope])
@pytest.mark.parametrize(("how", "reason"), [("run", "interrupted"), ("serve", "owner_lost")])
def test_a_cancelled_task_returns_once_its_handler_is_cancelled(reg, cancel, how, reason):
    async def main():
        began, tidied = asyncio.Event(), []

        async def code(visit):
            try:
                began.set()
                await asyncio.sleep(600)
            finally:
                tidied.append(visit.stop.is_set())

        options = {"id": "j"} if how == "run" else {}
        await cancel(getattr(aio, how)(aio.Registry(reg), FIX, table(code), **options), began)
        return list(tidied)

    reg.create(FIX, "j")
    assert asyncio.run(main()) == [True]
    assert reg.get("j").reason == reason


@pytest.mark.parametrize("cancel", [cancel_again_and_again, cancel_an_anyio_scope])
def test_a_cancelled_ask_returns_once_its_agent_has_stopped(tmp_path, cancel):
    async def main():
        loop, began, stopped = asyncio.get_running_loop(), asyncio.Event(), []

        def slow_to_stop(turn):
            loop.call_soon_threadsafe(began.set)
            turn.stop.wait(30)
            time.sleep(0.1)
            stopped.append(True)

        async def ask():
            async with aio.Registry(tmp_path).job() as job:
                await aio.ask(job, slow_to_stop, "Go")

        await cancel(ask(), began)
        return list(stopped)

    assert asyncio.run(main()) == [True]


def test_a_stop_iteration_off_the_loop_is_raised(tmp_path):
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(aio.Registry(tmp_path).call(lambda reg: next(iter(()))))


def test_a_loop_in_a_thread_outlives_the_main_thread(tmp_path):
    code = """
        import asyncio, sys, threading
        from mam_fsm import Report, aio

        began = threading.Event()

        async def worker(turn):
            began.set()
            while threading.main_thread().is_alive():
                await asyncio.sleep(0.01)
            return Report("done")

        async def main():
            print((await aio.delegate(aio.Registry(sys.argv[1]), "Go", worker=worker)).state)

        threading.Thread(target=asyncio.run, args=[main()]).start()
        began.wait()
    """
    with python(code, tmp_path) as script:
        assert script.stdout.read() == "completed\n"


SERVICE = """
    import asyncio, socket, sys
    from contextlib import asynccontextmanager, suppress

    import uvicorn
    from fastapi import FastAPI

    from mam_fsm import CommandAgent, Report, aio
    from tests.running.test_stopping import FIX, table

    location, listener, *command = sys.argv[1:]
    reg = aio.Registry(location, lease=600)

    async def planner(turn):
        print("planned")
        return Report("done")

    async def code(visit):
        await visit.ask(planner, "Plan")
        await visit.ask(CommandAgent(command, require_report=False), "Code")
        return "coded"

    @asynccontextmanager
    async def lifespan(app):
        serving = asyncio.create_task(aio.serve(reg, FIX, table(code)))
        yield
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving

    app = FastAPI(lifespan=lifespan)

    @app.post("/jobs/{id}")
    async def submit(id: str):
        return (await reg.create(FIX, id)).state

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server.run([socket.socket(fileno=int(listener))])
"""


def test_a_web_service_that_gets_sigterm_in_mid_turn_finishes_at_its_next_start(location, tmp_path):
    @contextmanager
    def service(*command):
        fd = listener.fileno()
        with python(SERVICE, location, fd, *command, pass_fds=[fd]) as process:
            yield process
            process.terminate()
            assert process.wait(30) in (0, -signal.SIGTERM)
            printed.append(process.stdout.read())

    began, stopped, printed = tmp_path / "began", tmp_path / "stopped", []
    slow = f"""
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path({str(stopped)!r}).touch()))
pathlib.Path({str(began)!r}).touch()
time.sleep(600)"""
    with socket.create_server(("127.0.0.1", 0)) as listener, Registry(location) as reg:
        with (
            service(sys.executable, "-c", slow),
            socket.create_connection(listener.getsockname()) as client,
        ):
            client.sendall(b"POST /jobs/j HTTP/1.0\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"
            until(began.exists)
        assert stopped.exists()
        assert events(reg) == "owner_lost"
        with service("true"):
            assert reg.wait("j", 60).state == "done"
        assert printed == ["planned\n", ""]
