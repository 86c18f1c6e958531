"""Generated histories, played on a real registry and on the model, which must agree."""

import asyncio
import os
import sys
from contextlib import ExitStack

import attrs
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from mam_fsm import MamError, Registry, Scope, job_lifecycle, verify
from mam_fsm.registry import stored_specs
from mam_fsm.testing import FakeClock, safe_specs
from tests.properties.model import Model, ModelJob, Refused, Step
from tests.properties.owners import die
from tests.properties.promise import assert_ended_once_and_in_time
from tests.properties.tables import EARLY_EVENTS, deferring, surviving
from tests.sampling import long_after

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", 8))
# Under the mutation run, only the verdict matters.
PHASES = [Phase.generate] + [Phase.shrink] * ("MUTANT_UNDER_TEST" not in os.environ)

IDS = st.sampled_from("abcdef")
DATA = st.none() | st.dictionaries(st.sampled_from("xy"), st.integers(0, 3) | st.none())
EVENTS = st.sampled_from(["fail", "cancel", "timeout", "complete", "next", "unknown"])
PRIORITIES = st.integers(-1, 2)
KEYS = st.none() | st.sampled_from(["k1", "k2", "k3"])
REASONS = st.sampled_from([None, "because"])
#: What a block can be left by, and the reason that it gives to a live job.
EXITS = [
    (None, "abandoned"),
    (SystemExit(), "abandoned"),
    (SystemExit(0), "abandoned"),
    (SystemExit(3), "exception"),
    (SystemExit("bye"), "exception"),
    (ValueError("oops"), "exception"),
    (KeyboardInterrupt(), "interrupted"),
    (GeneratorExit(), "interrupted"),
    (asyncio.CancelledError(), "interrupted"),
]


@attrs.define
class Block:
    """A `with` block that has been entered and not yet left."""

    scope: Scope
    released: bool = False
    ended_it: bool = False


def seen(value):
    """A result of the registry's or of the model's, in terms that the two share."""
    if isinstance(value, ModelJob):
        times = (value.created_at, value.entered_at, value.deadline_at)
        rest = (len(value.steps), value.owner is not None)
    elif hasattr(value, "deadline_at"):
        moments = (value.created_at, value.entered_at, value.deadline_at)
        times = tuple(moment and moment.timestamp() for moment in moments)
        rest = (value.version, value.owned)
    else:
        return value
    return (value.state, value.outcome, value.reason, value.data, value.priority, *times, *rest)


def attempt(call):
    try:
        return seen(call())
    except Refused as refusal:
        return refusal.args[0]
    except MamError as error:
        return type(error).__name__


def agree(real, model):
    assert attempt(real) == attempt(model)


def has_jobs(machine):
    return machine.model.jobs


def has_blocks(machine):
    return machine.blocks


class Histories(RuleBasedStateMachine):
    """No invariant reads the registry: a read settles, and would hide a write that does not."""

    def __init__(self, location, specs):
        super().__init__()
        self.location, self.specs = location, specs
        self.clock = FakeClock()
        self.model = Model(self.clock)
        self.blocks = []
        self.opened = ExitStack()
        self.reg = self.open()

    def open(self):
        return self.opened.enter_context(Registry(self.location, clock=self.clock, lease=3600))

    def draw_id(self, data):
        live = [id for id, job in self.model.jobs.items() if not job.outcome]
        return data.draw(st.sampled_from(live * 4 + [*self.model.jobs, "unknown"]), label="id")

    def draw_block(self, data):
        return self.blocks[data.draw(st.integers(0, len(self.blocks) - 1), label="block")]

    def enter(self, scope):
        self.blocks.append(Block(scope.__enter__()))
        return scope.id

    @initialize(data=st.data())
    def start_with_a_queued_job_and_an_owned_one(self, data):
        self.spec = data.draw(self.specs, label="spec")
        self.create("a", None, 0)
        self.create_and_own("b", None, 0)

    @rule(id=IDS, values=DATA, priority=PRIORITIES)
    def create(self, id, values, priority):
        agree(
            lambda: self.reg.create(self.spec, id, values, priority=priority).id,
            lambda: self.model.create(id, self.spec.to_dict(), values, None, priority),
        )

    @rule(id=IDS, values=DATA, priority=PRIORITIES)
    def create_and_own(self, id, values, priority):
        agree(
            lambda: self.enter(self.reg.job(self.spec, id, values, priority=priority)),
            lambda: self.model.create(id, self.spec.to_dict(), values, "alive", priority),
        )

    @rule(id=IDS, values=DATA, priority=PRIORITIES)
    def adopt(self, id, values, priority):
        agree(
            lambda: self.enter(self.reg.job(self.spec, id, values, adopt=True, priority=priority)),
            lambda: self.model.adopt(id, self.spec.to_dict(), values, priority),
        )

    @rule(data=st.data())
    def own(self, data):
        id = self.draw_id(data)
        agree(lambda: self.enter(self.reg.own(id)), lambda: self.model.own(id))

    @rule()
    def claim(self):
        agree(lambda: self.enter(self.reg.claim(timeout=0)), self.model.claim)

    @rule(priorities=st.dictionaries(IDS, PRIORITIES, min_size=2))
    def queue_several_and_claim(self, priorities):
        """Single steps seldom leave a claim a choice."""
        for id, priority in priorities.items():
            self.create(id, None, priority)
        self.claim()

    @rule(data=st.data(), event=EVENTS, reason=REASONS, values=DATA, version=st.integers(-3, 2))
    def send_anything(self, data, event, reason, values, version):
        id, key = self.draw_id(data), data.draw(KEYS, label="key")
        self.send(id, event, reason, values, None if version < 0 else version, key=key)

    @precondition(lambda self: any(state.defer for state in self.spec.states))
    @rule(data=st.data(), events=st.lists(st.sampled_from([*EARLY_EVENTS, "next"]), min_size=4))
    def send_events_early_and_twice(self, data, events):
        """Single steps seldom keep several events, or carry one through several states."""
        id = self.draw_id(data)
        for number, event in enumerate(events):
            key, reason = data.draw(KEYS, label="key"), data.draw(REASONS, label="reason")
            within = data.draw(st.sampled_from([None, 0.25]), label="within")
            self.send(id, event, reason, {event: number}, None, within=within, key=key)
        self.look_at(id, "history")

    @precondition(has_jobs)
    @rule(data=st.data(), steps=st.integers(1, 12), values=DATA, by_owner=st.booleans())
    def make_progress(self, data, steps, values, by_owner):
        id = self.draw_id(data)
        owners = [b for b in self.blocks if by_owner and b.scope.id == id and not b.released]
        for _ in range(steps):
            exits = self.model.jobs[id].exits() if id in self.model.jobs else {}
            # Limited edges are drawn more often, so that runs get as far as using one up.
            events = [
                event
                for event, edge in exits.items()
                if edge["src"] != "*"
                for _ in range(4 if "limit" in edge or event == "review" else 1)
            ]
            if events:
                event = data.draw(st.sampled_from(events), label="event")
                within = data.draw(st.sampled_from([None, None, 0.25, 5]), label="within")
                self.send(id, event, None, values, None, *owners, within=within)

    @precondition(has_blocks)
    @rule(data=st.data())
    def use_up_a_limit_and_leave(self, data):
        """Single steps seldom get this far before something else ends the job."""
        block = self.draw_block(data)
        id = block.scope.id
        self.look_at(id, "get")
        while not block.released and (exits := self.model.jobs[id].exits()):
            limited = [event for event, edge in exits.items() if "limit" in edge]
            onward = [
                event for event in ("inject", "delivered", "review", "next") if event in exits
            ]
            self.send(id, [*limited, *onward][0], None, None, None, block)
        self.leave_block(block, None, "abandoned")

    @precondition(has_blocks)
    @rule(data=st.data(), event=EVENTS, reason=REASONS)
    def send_from_a_scope(self, data, event, reason):
        block = self.draw_block(data)
        if block.released:
            assert attempt(lambda: block.scope.send(event)) == "InvalidTransition"
        else:
            self.send(block.scope.id, event, reason, None, None, block)

    def send(self, id, event, reason, values, version, block=None, within=None, key=None):
        def real():
            options = {"data": values, "version": version, "within": within, "key": key}
            if block:
                return block.scope.send(event, reason, **options)
            return self.reg.send(id, event, reason, **options)

        def model():
            job = self.model.send(id, event, reason, values, version, within, key)
            if block and job.outcome:
                block.ended_it = job.reason != "limit"
            return job

        agree(real, model)

    @precondition(has_blocks)
    @rule(data=st.data())
    def release(self, data):
        block = self.draw_block(data)
        if block.released:
            assert attempt(block.scope.release) == "InvalidTransition"
        else:
            agree(block.scope.release, lambda: self.model.release(block.scope.id))
            block.released = self.model.jobs[block.scope.id].outcome is None

    @precondition(has_blocks)
    @rule(data=st.data(), exit=st.sampled_from(EXITS))
    def leave(self, data, exit):
        self.leave_block(self.draw_block(data), *exit)

    def leave_block(self, block, error, how):
        self.blocks.remove(block)
        agree(
            lambda: block.scope.__exit__(error and type(error), error, None),
            lambda: (
                None if block.released else self.model.leave(block.scope.id, how, block.ended_it)
            ),
        )

    @precondition(has_blocks)
    @rule(data=st.data())
    def lose_an_owner(self, data):
        self.kill(self.draw_block(data))

    def kill(self, block):
        self.blocks.remove(block)
        job = self.model.jobs[block.scope.id]
        die(block.scope)
        if job.owner and not block.released:
            job.owner = "dead"

    @precondition(lambda self: self.spec.takeovers)
    @rule(data=st.data(), pauses=st.lists(st.sampled_from([0, 0.25, 1, 30]), max_size=4))
    def lose_one_owner_after_another(self, data, pauses):
        """Single steps seldom give a job its next owner, or use up its takeovers."""
        id = self.draw_id(data)
        for seconds in pauses:
            agree(lambda: self.enter(self.reg.own(id)), lambda: self.model.own(id))
            self.look_at(id, "get")
            for block in [block for block in self.blocks if block.scope.id == id]:
                self.kill(block)
            self.clock.advance(seconds)

    @rule(seconds=st.sampled_from([0.25, 1, 30, 400, 5000]))
    def pass_time(self, seconds):
        self.clock.advance(seconds)

    @rule(early=st.sampled_from([0, 0.25]))
    def go_to_the_next_deadline(self, early):
        ahead = [job.deadline_at - early for job in self.model.jobs.values() if not job.outcome]
        self.clock.now = min((at for at in ahead if at > self.clock.now), default=self.clock.now)

    @rule()
    def reopen(self):
        self.reg.close()
        stored_specs._known.clear()  # as in a new process
        self.reg = self.open()

    @rule(data=st.data(), how=st.sampled_from(["get", "history", "wait", "jobs", "sweep"]))
    def look(self, data, how):
        if how == "sweep":
            assert {job.id for job in self.reg.sweep()} == self.model.sweep()
        elif how == "jobs":
            self.model.sweep()
            listed = [(job.id, seen(job)) for job in self.reg.jobs()]
            assert listed == [(id, seen(job)) for id, job in self.model.jobs.items()]
        else:
            self.look_at(self.draw_id(data), how)

    def look_at(self, id, how):
        def history():
            rows = self.reg.history(id)
            return [Step(r.event, r.src, r.dst, r.reason, r.at.timestamp()) for r in rows]

        def ended():
            return self.model.get(id) if self.model.get(id).outcome else "WaitTimeout"

        if how == "get":
            agree(lambda: self.reg.get(id), lambda: self.model.get(id))
        elif how == "history":
            agree(history, lambda: self.model.get(id).steps)
        else:
            agree(lambda: self.reg.wait(id, timeout=0), ended)

    @precondition(lambda self: not self.blocks)
    @rule(older_than=st.sampled_from([0, 1, 400]))
    def prune(self, older_than):
        assert self.reg.prune(older_than) == self.model.prune(older_than)

    def teardown(self):
        try:
            if sys.exception() is None:
                self.every_job_ends()
        finally:
            with self.opened:
                self.empty_the_registry()

    def every_job_ends(self):
        """With its owner alive and silent, if it has one, and with nobody looking till then."""
        for id, job in self.model.jobs.items():
            self.clock.now = max(self.clock.now, job.created_at + verify(self.spec).worst_case)
            self.look_at(id, "get")
            self.look_at(id, "history")
            assert_ended_once_and_in_time(self.reg, id)
        assert self.reg.jobs(live=True) == []

    def empty_the_registry(self):
        for block in self.blocks:
            die(block.scope)
        self.clock.advance(1e6)
        self.reg.prune(0)


@pytest.mark.parametrize(
    "specs",
    [
        st.builds(job_lifecycle, st.integers(1, 3)),
        safe_specs(4),
        surviving(safe_specs(3)),
        deferring(safe_specs(3) | surviving(safe_specs(2))),
    ],
    ids=["lifecycle", "generated", "surviving", "deferring"],
)
@pytest.mark.parametrize("examples", long_after(1, [EXAMPLES, 25]))
def test_after_any_history_the_registry_matches_the_model_and_every_job_ends(
    location, specs, examples
):
    run_state_machine_as_test(
        lambda: Histories(location, specs),
        settings=settings(
            max_examples=examples,
            stateful_step_count=30,
            phases=PHASES,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )
