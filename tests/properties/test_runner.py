"""Generated tables, run by several runners whose handlers do whatever the test tells them."""

import queue
import threading
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from mam_fsm import WAIT, AgentError, InvalidTransition, Registry, Step, serve, verify
from mam_fsm.running import runner
from mam_fsm.testing import FakeClock, safe_specs
from tests.properties.owners import die
from tests.support import until

picks = st.integers(0, 99)


class Runners(RuleBasedStateMachine):
    """Each handler hangs until it is given an order. An answer carries the version of its visit."""

    def __init__(self, new_location, seen):
        super().__init__()
        self.clock, self.stop, self.seen = FakeClock(), threading.Event(), seen
        self.reg = Registry(new_location(), clock=self.clock)
        self.hanging, self.begun, self.threads = [], [], []

    @initialize(
        spec=safe_specs(4, clocks=True), waits=st.sets(st.sampled_from(["s1", "s2"]), max_size=1)
    )
    def start(self, spec, waits):
        self.spec, self.waits = spec, waits
        table = {state: WAIT if state in waits else self.handle for state in spec.table.live}
        options = {"concurrency": 3, "stop": self.stop}
        for _ in range(2):
            self.threads += [
                threading.Thread(target=serve, args=(self.reg, spec, table), kwargs=options)
            ]
            self.threads[-1].start()
        self.create()

    def handle(self, visit):
        orders = queue.SimpleQueue()
        self.begun.append(visit)
        self.hanging.append((visit, orders))
        return "fail" if self.stop.is_set() else orders.get()()

    def come_to_rest(self):
        """Wait until each live job is in a wait, or has a handler that hangs."""

        def is_at_rest(job):
            visits = [(visit.job.id, visit.job.version) for visit, _ in self.hanging]
            return not job.owned if job.state in self.waits else (job.id, job.version) in visits

        until(lambda: all(map(is_at_rest, self.reg.jobs(live=True))))

    @rule()
    def create(self):
        if len(self.reg.jobs(live=True)) < 3:
            self.reg.create(self.spec)
            self.come_to_rest()

    @rule(
        pick=picks, how=st.sampled_from(["event"] * 3 + ["raise", "fault", "none", "die"]), n=picks
    )
    def answer(self, pick, how, n):
        if not self.hanging:
            return
        visit, orders = self.hanging.pop(pick % len(self.hanging))
        id, version = visit.job.id, visit.job.version
        before, notes = self.reg.get(id), len(self.reg.notes(id))
        is_late = before.version != version
        events = [
            event for event in self.spec.events(visit.state) if event not in ("fail", "cancel")
        ]

        def order():
            if how in ("raise", "fault"):
                raise AgentError("exception", "planned", 1) if how == "fault" else KeyError
            return (
                None if how == "none" else Step(events[n % len(events)], detail=f"from {version}")
            )

        if how == "die" and not is_late:
            die(visit._stay)
        orders.put(order)
        self.seen[how, is_late] += 1
        if not is_late:
            until(lambda: self.reg.get(id).version > version)
        elif how in ("event", "die"):
            until(lambda: len(self.reg.notes(id)) > notes)
            assert self.reg.get(id).version == before.version
        self.come_to_rest()

    @rule(pick=picks, n=picks)
    def outside_event(self, pick, n):
        for job in (live := self.reg.jobs(live=True)) and [live[pick % len(live)]]:
            events = self.spec.events(job.state)
            self.reg.send(job.id, events[n % len(events)])
            self.come_to_rest()

    @rule(seconds=st.sampled_from([0.4, 1, 9, 100]))
    def jump(self, seconds):
        self.clock.advance(seconds)
        self.come_to_rest()

    def teardown(self):
        try:
            if self.threads:
                self.clock.advance(verify(self.spec).worst_case)
                self.check_the_record()
        finally:
            self.stop.set()
            for job in self.reg.jobs(live=True):
                with suppress(InvalidTransition):
                    self.reg.cancel(job.id)
            for _, orders in self.hanging:
                orders.put(lambda: None)
            for thread in self.threads:
                thread.join()
            self.reg.close()

    def check_the_record(self):
        for job in self.reg.jobs():
            assert job.outcome is not None
            assert (job.entered_at - job.created_at).total_seconds() <= verify(self.spec).worst_case
            for step in self.reg.history(job.id):
                if "from " in (step.detail or "")[-9:]:
                    assert step.detail.endswith(f"from {step.version - 1}")
        # Each visit had one handler, and so one runner, which was told its number rightly.
        assert len({(visit.job.id, visit.job.version) for visit in self.begun}) == len(self.begun)
        for visit in self.begun:
            states = [self.spec.initial, *(step.dst for step in self.reg.history(visit.job.id))]
            assert visit.number == states[: visit.job.version + 1].count(visit.state)


@pytest.mark.parametrize(
    "examples", [12, pytest.param(200, marks=[pytest.mark.long, pytest.mark.timeout(1800)])]
)
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_each_step_lands_in_its_own_visit_and_every_job_ends(
    request, tmp_path_factory, monkeypatch, store, examples
):
    monkeypatch.setattr(runner, "GRACE", 0.02)
    monkeypatch.setattr(runner, "_NOTICE", 0.01)
    new_location, seen = lambda: tmp_path_factory.mktemp("registry"), Counter()
    if store == "postgres":
        new_location = request.getfixturevalue("cluster").new_registry
    options = settings(max_examples=examples, stateful_step_count=25)
    run_state_machine_as_test(lambda: Runners(new_location, seen), settings=options)
    assert seen["event", False] and seen["event", True] and seen["die", False]
