"""mam-fsm's `run`, `serve` and `work`."""

import asyncio
import os
import queue
import tempfile
import threading
import time
from pathlib import Path

import attrs

from benchmarks.contenders.roles import STEPS, Runner
from mam_fsm import WAIT, Edge, Registry, Report, Spec, State, aio, job_lifecycle, run, serve, work

ONE_STEP = Spec(
    "one step",
    initial="working",
    deadline=3600,
    states=[
        State("working"),
        State("done", outcome="success"),
        State("failed", outcome="failure"),
    ],
    edges=[
        Edge("working", "worked", "done"),
        Edge("working", "owner_lost", "working", limit=1, otherwise="failed"),
        Edge("*", "fail", "failed"),
    ],
)


class EmptyHandlers(Runner):
    def __init__(self, location):
        self.registry, self.spec = Registry(location), job_lifecycle()
        self.handlers = {src: lambda visit, event=event: event for event, src, _ in STEPS}
        self.handlers["reviewing"] = WAIT

    def lifecycle(self):
        assert run(self.registry, self.spec, self.handlers).state == "completed"


class Takeover:
    """One process calls `begin()` and is killed. Another's `resumed()` returns an instant."""

    def __init__(self, location, has_pidfd=True):
        if not has_pidfd:
            vars(os).pop("pidfd_open", None)
        self.registry, self.started = Registry(location), queue.Queue()

    def begin(self):
        self._start(run, lambda visit: self.started.put(None) or time.sleep(600))
        self.started.get()

    def stand_by(self):
        self._start(serve, lambda visit: self.started.put(time.monotonic()) or "worked")

    def resumed(self):
        return self.started.get()

    def _start(self, runner, handler):
        args = (self.registry, ONE_STEP, {"working": handler})
        threading.Thread(target=runner, args=args, daemon=True).start()


class Script:
    """Runs one named job. With its own `temporary` folder, it is as on another host."""

    def __init__(self, location, lease, temporary=None):
        if temporary:
            Path(temporary).mkdir()
            tempfile.tempdir = temporary
        self.registry, self.started = Registry(location, lease=lease), queue.Queue()

    def run(self):
        """Return the instant at which its handler starts."""
        handlers = {"working": lambda visit: self.started.put(time.monotonic()) or time.sleep(600)}
        args = (self.registry, ONE_STEP, handlers)
        threading.Thread(target=run, args=args, kwargs={"id": "job"}, daemon=True).start()
        return self.started.get()


class Crowd:
    def __init__(self, location):
        self.location = location

    def threads_at_once(self, count):
        """The most threads while this many jobs are all in a turn of an async agent."""
        return asyncio.run(self._threads_at_once(count))

    async def _threads_at_once(self, count):
        everyone, most = asyncio.Barrier(count), 0

        async def agent(turn):
            nonlocal most
            await everyone.wait()
            await asyncio.sleep(0.1)
            most = max(most, threading.active_count())
            return Report("done")

        async with aio.Registry(self.location) as reg:
            jobs = [aio.delegate(reg, "task", worker=agent) for _ in range(count)]
            assert {job.state for job in await asyncio.gather(*jobs)} == {"completed"}
        return most

    def idle_with_waiting(self, count, seconds):
        """The share of a core, threads and descriptors of a `serve` whose jobs all wait."""
        spec = attrs.evolve(
            ONE_STEP,
            initial="approval",
            states=[State("approval"), *ONE_STEP.states],
            edges=[Edge("approval", "approve", "working"), *ONE_STEP.edges],
        )
        reg = Registry(self.location)
        for _ in range(count):
            reg.create(spec)
        args = (reg, spec, {"approval": WAIT, "working": lambda visit: "worked"})
        threading.Thread(target=serve, args=args, daemon=True).start()
        time.sleep(seconds / 10)
        share = _percent_of_a_core(seconds)
        return share, threading.active_count(), len(list(Path("/dev/fd").iterdir()))

    def create_with_own_specs(self, count, first_deadline):
        with Registry(self.location) as reg:
            for number in range(count):
                reg.create(job_lifecycle(pending=first_deadline + number))


def _percent_of_a_core(seconds):
    cpu = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - cpu) / seconds * 100


class Crew:
    """A `work` whose agent is an empty function, or a `serve` of one step."""

    share_of_a_core = staticmethod(_percent_of_a_core)

    def __init__(self, location):
        self.registry = Registry(location)

    def start_work(self):
        options = {"workers": [lambda turn: Report("done")], "stop": threading.Event()}
        threading.Thread(target=work, args=[self.registry], kwargs=options, daemon=True).start()

    def start_serve(self):
        args = (self.registry, ONE_STEP, {"working": lambda visit: "worked"})
        threading.Thread(target=serve, args=args, daemon=True).start()


class FanOut:
    def __init__(self, location):
        self.registry = Registry(location)
        working = State("working", each=ONE_STEP, most=1000)
        self.spec = attrs.evolve(ONE_STEP, name="parent", states=[working, *ONE_STEP.states[1:]])

    def seconds_for(self, count):
        def fan_out(visit):
            ended = visit.each([{"n": n} for n in range(count)], {"working": lambda _: "worked"})
            assert [child.state for child in ended] == ["done"] * count
            return "worked"

        start = time.perf_counter()
        run(self.registry, self.spec, {"working": fan_out}).check()
        return time.perf_counter() - start
