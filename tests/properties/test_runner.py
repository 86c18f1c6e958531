"""Generated tables, run by several runners whose handlers do whatever the test tells them."""

import queue
import threading
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from mam_fsm import WAIT, AgentError, InvalidTransition, Registry, Step, serve, verify
from mam_fsm.running import runner
from mam_fsm.testing import FakeClock, safe_specs
from mam_fsm.testing.fakes import pass_deadline
from tests.properties.asking import TROUBLES, Witness, scripts
from tests.properties.owners import die
from tests.properties.tables import surviving
from tests.support import until

picks = st.integers(0, 99)
TABLES = safe_specs(4, clocks=True)


class Runners(RuleBasedStateMachine):
    """Each handler hangs until it is given an order. An answer carries the version of its visit."""

    def __init__(self, new_location, seen):
        super().__init__()
        self.clock, self.stop, self.seen = FakeClock(), threading.Event(), seen
        self.reg = Registry(new_location(), clock=self.clock)
        self.hanging, self.begun, self.threads = [], [], []

    @initialize(
        spec=TABLES | surviving(TABLES), waits=st.sets(st.sampled_from(["s1", "s2"]), max_size=1)
    )
    def start(self, spec, waits):
        self.spec, self.waits = spec, waits | {state.name for state in spec.states if state.backoff}
        table = {state: WAIT if state in self.waits else self.handle for state in spec.table.live}
        options = {"concurrency": 3, "stop": self.stop}
        for _ in range(2):
            self.threads += [
                threading.Thread(target=serve, args=(self.reg, spec, table), kwargs=options)
            ]
            self.threads[-1].start()
        self.create()

    def handle(self, visit):
        orders = queue.SimpleQueue()
        self.begun.append((visit.job, visit.number))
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
        pick=picks, how=st.sampled_from(["event", "die"] * 3 + ["raise", "fault", "none"]), n=picks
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
            die(visit._state)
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
        assert len({(job.id, job.version) for job, _ in self.begun}) == len(self.begun)
        for job, number in self.begun:
            steps = self.reg.history(job.id)[: job.version]
            entries = [step for step in steps if step.event in self.spec.events(step.src)]
            states = [self.spec.initial, *(step.dst for step in entries)]
            assert number == states.count(job.state)


class Askers(Runners):
    """A handler can also be told to ask its agents, and each of their turns can meet trouble."""

    @initialize(spec=surviving(safe_specs(2)), script=scripts(), troubles=TROUBLES)
    def start(self, spec, script, troubles):
        self.witness = Witness(self.reg, self.clock, script)
        super().start(spec, set())
        self.ask(0, troubles)

    @rule(pick=picks, troubles=TROUBLES)
    def ask(self, pick, troubles):
        """One job's handlers ask, one after another, so that some of them are resumed."""
        self.create()
        live = self.reg.jobs(live=True)
        id = live[pick % len(live)].id
        for trouble, n in troubles:
            while (job := self.reg.get(id)).state in self.waits:
                pass_deadline(self.clock, job)
            self.come_to_rest()
            for visit, orders in list(self.hanging):
                if (visit.job.id, visit.job.version) == (id, job.version):
                    self.hanging.remove((visit, orders))
                    orders.put(partial(self.witness.handle, visit, trouble, n))
                    until(lambda visit=visit: self.witness.has_returned(visit))
                    until(lambda job=job: self.reg.get(id).version > job.version)
        self.come_to_rest()

    def check_the_record(self):
        super().check_the_record()
        self.seen += self.witness.check()


@pytest.fixture
def play(new_location, monkeypatch):
    """Runs a machine, and returns how often it saw each kind of thing."""
    monkeypatch.setattr(runner, "GRACE", 0.02)
    monkeypatch.setattr(runner, "_NOTICE", 0.01)
    seen = Counter()

    def run(machine, examples, steps):
        # Threads race, so a failure need not come again, and shrinking it would take minutes.
        options = settings(
            max_examples=examples, stateful_step_count=steps, phases=[Phase.generate]
        )
        run_state_machine_as_test(lambda: machine(new_location, seen), settings=options)
        return seen

    return run


quick_or_long = pytest.mark.parametrize(
    "examples", [12, pytest.param(200, marks=[pytest.mark.long, pytest.mark.timeout(1800)])]
)


@quick_or_long
def test_each_step_lands_in_its_own_visit_and_every_job_ends(play, examples):
    seen = play(Runners, examples, steps=25)
    assert seen["event", False] and seen["event", True] and seen["die", False]


@quick_or_long
def test_a_finished_turn_is_reused_by_a_resumed_handler_alone_and_no_prompt_is_sent_twice(
    play, examples
):
    seen = play(Askers, examples, steps=8)
    assert seen["reused"] and seen["asked anew"] and seen["picked up"]
