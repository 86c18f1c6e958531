"""`delegate` under generated agents, and under a fault at every call that it makes."""

import os
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mam_fsm import BaseAgent, Registry, RegistryError, delegate, job_lifecycle
from mam_fsm.testing import FakeClock, ScriptedAgent, scripts
from tests.properties.promise import assert_ended_once_and_in_time
from tests.support import until

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", 40))

#: The reason that each faulty step gives a job, where that is not its own name.
REASONS = {
    "no": "agent_failed",
    "crash": "agent_failed",
    "hang": "timeout",
    "freeze": "timeout",
    "late": "timeout",
    "cancel": "cancelled",
    "ctrl_c": "interrupted",
}


def foresee(worker, reviewers, max_rounds):
    """Return the round in which the job ends, and the reasons that it may end for."""
    for round in range(1, max_rounds + 1):
        work, *reviews = (script[min(round, len(script)) - 1] for script in (worker, *reviewers))
        if work != "yes":
            return round, {REASONS.get(work, work)}
        # Reviewers run in parallel, so any one's fault may be the first.
        if faults := {REASONS.get(step, step) for step in reviews if step not in ("yes", "no")}:
            return round, faults
        if "no" not in reviews:
            return round, {None}
    return max_rounds, {"limit"}


def steady_then_scripted(step):
    return st.builds(lambda n, script: [step] * n + script, st.integers(0, 3), scripts(3))


@settings(max_examples=EXAMPLES)
@given(
    worker=steady_then_scripted("yes"),
    reviewers=st.lists(steady_then_scripted("no"), max_size=3),
    max_rounds=st.integers(1, 4),
)
def test_whatever_the_agents_do_the_job_ends_for_the_reason_that_they_gave(
    timed, clock, worker, reviewers, max_rounds
):
    team = [ScriptedAgent(*s, registry=timed, clock=clock) for s in (worker, *reviewers)]
    id = timed.create(job_lifecycle(max_rounds)).id
    rounds, reasons = foresee(worker, reviewers, max_rounds)
    try:
        returned = delegate(timed, "Fix it", worker=team[0], reviewers=team[1:], id=id)
    except KeyboardInterrupt:
        assert "interrupted" in reasons
    else:
        assert returned == timed.get(id)
        assert returned.reason != "interrupted"

    job = timed.get(id)
    assert job.reason in reasons
    assert (job.outcome == "success") == (reasons == {None})
    assert [turn.round for turn in team[0].turns] == list(range(1, rounds + 1))
    assert_ended_once_and_in_time(timed, id)


@attrs.define
class Saboteur:
    """Raises once, at the nth call of one kind, before or after that call takes effect."""

    point: tuple[str, int] | None = None
    when: str = ""
    error: BaseException | None = None
    struck: bool = False
    calls: Counter = attrs.Factory(Counter)
    lock: threading.Lock = attrs.Factory(threading.Lock)

    def call(self, kind, effect):
        with self.lock:
            self.calls[kind] += 1
            here = (kind, self.calls[kind]) == self.point
        if here and self.when == "before":
            self.strike()
        result = effect(lambda: here and self.when == "before the commit" and self.strike())
        if here and self.when == "after":
            self.strike()
        return result

    def strike(self):
        self.struck = True
        raise self.error


class SabotagedAgent(BaseAgent):
    stop_limit = 60  # it always stops, however loaded the machine

    def __init__(self, name, saboteur, *script):
        self.name, self.saboteur, self.inner = name, saboteur, ScriptedAgent(*script)
        self.reservations = 0
        self.delivered, self.collected = [], []

    def touch(self, method, effect=lambda: None):
        return self.saboteur.call(f"{self.name}.{method}", lambda _: effect())

    def check(self):
        self.touch("check")

    @contextmanager
    def reserve(self, turn):
        self.touch("reserve")
        self.reservations += 1
        try:
            yield
        finally:
            self.reservations -= 1
            self.touch("unreserve")

    def deliver(self, turn):
        self.touch("deliver", lambda: self.inner.deliver(turn))
        self.delivered.append(turn)
        return Path("report.md")

    def collect(self, turn):
        self.collected.append(turn)
        return self.touch("collect", lambda: self.inner.collect(turn))


@contextmanager
def sabotaged(store, saboteur):
    """Put a store's calls through the saboteur, but for the watcher's, which have no order."""

    def wrap(name):
        real = getattr(store, name)

        def call(argument):
            if threading.current_thread().name == "mam-fsm watcher":
                return real(argument)
            if name != "write":
                return saboteur.call(f"store.{name}", lambda _: real(argument))
            return saboteur.call("store.write", lambda hook: real(then(argument, hook)))

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("read", "write", "new_owner"):
            patch.setattr(store, name, wrap(name))
        yield


def then(work, hook):
    def both(tx):
        result = work(tx)
        hook()
        return result

    return both


def play(reg, id, saboteur):
    """Two rounds: the reviewer objects once. Return the agents, and what the caller got."""
    team = SabotagedAgent("worker", saboteur), SabotagedAgent("reviewer", saboteur, "no", "yes")
    with sabotaged(reg.core.store, saboteur):
        try:
            return team, delegate(reg, "Fix it", worker=team[0], reviewers=team[1:], id=id)
        except (Exception, KeyboardInterrupt) as error:
            return team, error


def check_ending(reg, id, saboteur, team, got):
    """The clock has not moved, so no deadline has helped."""
    kind, error = saboteur.point[0], saboteur.error
    assert saboteur.struck
    for agent in team:
        until(lambda agent=agent: agent.reservations == 0)
        assert agent.collected == agent.delivered
        rounds = [turn.round for turn in agent.inner.turns]
        assert rounds == [1, 2][: len(rounds)]

    if id not in [job.id for job in reg.jobs()]:
        assert got is error
        assert not team[0].inner.turns
        return
    assert_ended_once_and_in_time(reg, id)
    job = reg.get(id)
    if job.outcome == "success":
        assert len(team[1].collected) == 2
    if isinstance(error, KeyboardInterrupt):
        assert got is error
        assert job.reason in (None, "interrupted")
    elif kind.startswith("store."):
        assert got is error
        assert job.reason in (None, "exception")
    else:
        assert got == job
        late = kind.endswith((".collect", ".unreserve"))
        assert job.reason in (("agent_failed", None) if late else ("injection_failed",))
        assert job.reason is None or "sabotage" in job.detail


@pytest.mark.parametrize(
    ("touched", "error"),
    [
        ("store.", RegistryError),
        ("store.", KeyboardInterrupt),
        (("worker.", "reviewer."), RuntimeError),
        (("worker.", "reviewer."), KeyboardInterrupt),
    ],
    ids=["store-error", "store-ctrl_c", "agent-error", "agent-ctrl_c"],
)
def test_a_fault_at_any_call_ends_the_job_at_once_and_is_not_hidden(location, touched, error):
    with Registry(location, clock=FakeClock()) as reg:
        healthy = Saboteur()
        assert play(reg, "healthy", healthy)[1].outcome == "success"
        cases = [
            Saboteur((kind, nth), when, error("sabotage"))
            for kind, count in healthy.calls.items()
            if kind.startswith(touched)
            for nth in range(1, count + 1)
            for when in ("before", "before the commit", "after")
            if when != "before the commit" or kind == "store.write"
        ]
        failures = []
        for number, saboteur in enumerate(cases):
            team, got = play(reg, f"job{number}", saboteur)
            # A slow visit is watched, which takes reads that a quick one never makes.
            if saboteur.point[0] == "store.read" and not saboteur.struck:
                assert got.outcome == "success"
                continue
            try:
                check_ending(reg, f"job{number}", saboteur, team, got)
            except AssertionError as failure:
                failures.append(f"{saboteur.when} {saboteur.point}: {got!r:.200}\n{failure}")
        assert not failures, "\n\n".join(failures)
        assert sum(saboteur.struck for saboteur in cases) >= 36
