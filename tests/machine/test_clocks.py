"""`worst_case` is safe and tight: a second search finds a run, and a real registry takes it."""

import itertools
import math
import random
from collections import Counter
from contextlib import suppress

import pytest

from mam_fsm import InvalidTransition, Registry, Spec, verify
from mam_fsm.machine import bound, clocks
from tests.machine.explorer import Explorer
from tests.machine.generated import timed_spec
from tests.machine.samples import replay
from tests.machine.test_explorer import check_route, check_steps_and_routes

#: Each wait is cut by this share, so that its event comes just before a clock falls due.
HAIR = 1e-5


@pytest.fixture
def on_sqlite(tmp_path, clock):
    with Registry(tmp_path / "registry", clock=clock) as registry:
        yield registry


def safe_ones(seeds):
    generated = (timed_spec(random.Random(seed)) for seed in seeds)
    return (data for data in generated if verify(Spec.from_dict(data)).ok)


def lasted(job):
    assert job.outcome is not None
    return (job.entered_at - job.created_at).total_seconds()


def stay(reg, clock, id, seconds):
    """Let time pass, with a beat often enough for any heartbeat."""
    beats = math.ceil(seconds * 2)
    for _ in range(beats):
        clock.advance(seconds / beats)
        with suppress(InvalidTransition):
            reg.beat(id)


def check_bound(reg, clock, data):
    spec = Spec.from_dict(data)
    worst_case = verify(spec).worst_case
    longest, run = Explorer(data).longest_timed_run()
    assert longest == worst_case <= bound.upper_bound(spec.table)
    assert replay(spec, verify(spec).worst_run).outcome is not None

    # Some run comes within an instant of it, and in that run no clock fires.
    id = reg.create(spec).id
    for version, (wait, event) in enumerate(run):
        stay(reg, clock, id, wait * (1 - HAIR))
        assert reg.get(id).version == version
        reg.send(id, event)
    assert lasted(reg.get(id)) == pytest.approx(worst_case, abs=0.01)

    # No run lasts longer: neither that one with a slower sender, nor one that dawdles at random.
    rng = random.Random(0)
    dawdles = [((rng.choice([0, 0.9, 2.9]), None) for _ in itertools.count()) for _ in range(2)]
    for plan in (itertools.chain(run, itertools.repeat((1, "nothing"))), *dawdles):
        job = reg.create(spec)
        for wait, event in itertools.islice(plan, 400):
            stay(reg, clock, job.id, wait * (1 - HAIR) + 0.001 * (event is None))
            if (job := reg.get(job.id)).outcome:
                break
            onward = [e for e in spec.events(job.state) if e not in ("fail", "cancel", "timeout")]
            with suppress(InvalidTransition):
                reg.send(job.id, event or rng.choice(onward))
        assert lasted(reg.get(job.id)) <= worst_case + 1e-4


def test_the_bound_is_what_a_real_registry_allows(on_sqlite, clock):
    checked = [check_bound(on_sqlite, clock, data) for data in safe_ones(range(120))]
    assert len(checked) > 40


@pytest.mark.prove
@pytest.mark.timeout(1800)
def test_the_same_on_many_more_specs(on_sqlite, clock):
    for data in safe_ones(range(120, 1500)):
        check_bound(on_sqlite, clock, data)


def restarts_every_clock(spec, name, now, before=(), *rest, real=clocks.on_entering):
    return real(spec, name, now, (), *rest)


def forgets_groups(spec, name, now, *rest, real=clocks.on_entering):
    return [c for c in real(spec, name, now, *rest) if c.kind != "group"] or real(spec, name, now)


def beats_extend_everything(running, spec, now):
    return [clock._replace(due=max(clock.due, now + 1)) for clock in running]


def ignores_enclosing_clocks(self, future, its_chain, chain, stay):
    return (*[0] * len(chain), future[-1] + stay)


@pytest.mark.parametrize(
    ("owner", "name", "mistake"),
    [
        (clocks, "on_entering", restarts_every_clock),
        (clocks, "on_entering", forgets_groups),
        (clocks, "after_beat", beats_extend_everything),
        (clocks, "after_beat", lambda running, spec, now: running),
        (clocks, "first_due", lambda running: max(running, key=lambda clock: clock.due)),
        (bound._Times, "before", ignores_enclosing_clocks),
        (bound._Times, "in_cycle", lambda self, states, chain: 0),
    ],
    ids=["restart", "no groups", "long beats", "no beats", "latest", "sum", "no laps"],
)
def test_a_planted_mistake_is_caught(on_sqlite, clock, monkeypatch, owner, name, mistake):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError):
        for data in safe_ones(range(120)):
            check_bound(on_sqlite, clock, data)


def test_the_explorer_agrees_on_the_rules_the_steps_and_the_routes():
    seen = Counter()
    for seed in range(150):
        data = timed_spec(random.Random(seed))
        spec, explorer = Spec.from_dict(data), Explorer(data)
        proof = verify(spec)
        found = {(v.rule, state) for v in proof.violations for state in v.states}
        cycles = {pair for pair in found if pair[0] == "unbounded_cycle"}
        assert found - cycles == explorer.broken_rules()
        assert cycles or not explorer.can_outlast_every_clock()
        if proof.ok and explorer.can_loop_forever():
            assert "timed_cycle" in [warning.rule for warning in proof.warnings]
        for finding in (*proof.violations, *proof.warnings):
            seen[finding.rule] += 1
            distances = explorer.distances(explorer.start)
            check_route(spec, spec.start(), finding.trace, finding.state, distances)
        check_steps_and_routes(spec, explorer)
        assert Spec.from_dict(spec.to_dict()) == spec
    assert seen.keys() >= {
        "no_deadline",
        "no_group_exit",
        "unbounded_cycle",
        "timed_cycle",
        "silent_success",
    }


def test_the_explorer_finds_the_same_positions_and_moves():
    for seed in range(150):
        data = timed_spec(random.Random(seed))
        table, explorer = Spec.from_dict(data).table, Explorer(data)
        states, moves, _ = bound.explore(table)
        theirs = {0: explorer.start}
        for number, state in enumerate(states):
            assert theirs[number][0] == state
            onward = explorer.moves(theirs[number])
            for event, after in zip(table.edges[state], moves[number], strict=True):
                assert theirs.setdefault(after, onward[event]) == onward[event]
        assert sorted(theirs.values()) == sorted(explorer.runs(explorer.start))


def test_a_week_with_nobody_looking_leaves_the_same_history(timed, clock):
    def story(job):
        steps = timed.history(job.id)
        return [(s.event, s.dst, s.reason, s.detail, s.at - job.created_at) for s in steps]

    for data in safe_ones(range(40)):
        spec = Spec.from_dict(data)
        watched, left_alone = timed.create(spec), timed.create(spec)
        for job in (watched, left_alone):
            timed.send(job.id, "next")
        while timed.get(watched.id).outcome is None:
            clock.advance(0.5)
        clock.advance(7 * 86400)
        assert story(left_alone) == story(watched)
