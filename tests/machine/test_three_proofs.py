"""A brute-force explorer, and then a real registry, agree with the proofs of turns and checks."""

import itertools
import random
from collections import Counter
from contextlib import suppress

import attrs
import pytest

from mam_fsm import (
    AgentError,
    Registry,
    Report,
    Spec,
    job_lifecycle,
    run,
    unattended_lifecycle,
    verify,
)
from mam_fsm.machine import bound, findings, graph
from mam_fsm.machine.table import Table
from mam_fsm.registry import limits, rules
from tests.machine.explorer import TAKEOVER, Explorer, both_branches
from tests.machine.generated import counted_spec, random_spec, timed_spec
from tests.machine.samples import FIX, replay
from tests.machine.test_explorer import check_route

CYCLES = ("unbounded_cycle", "unbounded_turns")


def generated(seeds, bases=(timed_spec, random_spec)):
    return (counted_spec(random.Random(seed), base) for seed in seeds for base in bases)


def check_turns(spec, explorer):
    proof = verify(attrs.evolve(spec, requires=[]))
    if explorer.can_pay_forever():
        assert any(found.rule in CYCLES for found in proof.violations)
    if proof.ok:
        assert explorer.dearest_run()[0] == proof.worst_turns
        assert proof.worst_turns <= bound.most_turns(spec.table, None, {})
    else:
        assert proof.worst_turns is None
    for found in (found for found in proof.violations if found.rule == "unbounded_turns"):
        assert explorer.turns(found.state)
        check_route(
            spec, spec.start(), found.trace, found.state, explorer.distances(explorer.start)
        )
        check_lap(spec, explorer, found)


def check_lap(spec, explorer, found):
    """A lap is a chain of edges back to its state. With no limit on it, `step` goes round it."""
    states, has_limit = {found.state}, False
    for event in found.cycle:
        edges = [explorer.edges[state].get(event, {}) for state in states]
        states = {dst for edge in edges for dst in both_branches(edge)}
        has_limit |= any("limit" in edge for edge in edges)
    assert found.cycle
    assert found.state in states
    if found.trace is not None and not has_limit:
        assert replay(spec, found.trace + found.cycle * 5).state == found.state


def check_requirements(spec, explorer):
    for require, plain in zip(spec.requires, explorer.requires, strict=True):
        violations = verify(attrs.evolve(spec, requires=[require])).violations
        skipped = [found for found in violations if found.rule == "skipped_check"]
        assert {found.state for found in skipped} == explorer.skips(plain, any_branch=True).keys()
        for found in skipped:
            check_route(spec, spec.start(), found.trace, found.state, explorer.skips(plain))
            assert not explorer.meets(plain, explorer.steps(found.trace or ()))


def check(data):
    spec, explorer = Spec.from_dict(data), Explorer(data)
    assert Spec.from_dict(spec.to_dict()) == spec
    check_turns(spec, explorer)
    check_requirements(spec, explorer)
    proof = verify(spec)
    others = [found for found in proof.violations if found.rule not in CYCLES]
    assert {(v.rule, state) for v in others for state in v.states} == explorer.broken_rules()
    return spec, proof


def test_the_explorer_agrees_on_specs_of_every_kind():
    seen = Counter()
    for spec, proof in map(check, generated(range(120))):
        seen.update(found.rule for found in proof.violations)
        if proof.worst_turns:
            seen.update({"takeovers"} if spec.takeovers else ())
            seen.update("per" for edge in spec.edges if edge.per)
            seen.update("budget" for edge in spec.edges if edge.budget)
            kinds = dict.fromkeys(spec.table.groups, "since a group") | {None: "ever"}
            seen.update(kinds.get(require.since, "since a state") for require in spec.requires)
    wanted = ["unbounded_turns", "skipped_check", "takeovers", "per", "budget"]
    assert min(seen[kind] for kind in [*wanted, "ever", "since a group", "since a state"]) >= 2


@pytest.mark.prove
@pytest.mark.timeout(1800)
def test_the_explorer_agrees_on_many_more_specs():
    for data in generated(range(120, 2620)):
        check(data)


@pytest.mark.parametrize("reviewers", [0, 2])
def test_the_explorer_agrees_on_the_lifecycles(reviewers):
    team = {"reviewers": reviewers, "checked": True}
    for spec in (job_lifecycle(**team), unattended_lifecycle(2, waits=2, takeovers=2, **team)):
        assert check(spec.to_dict())[1].ok


def ignores_takeovers(self, *arguments, real=bound._Turns.__init__):
    real(self, *arguments)
    self.again = dict.fromkeys(self.again, 0)


def never_clears(self, require, was_met, src, event, dst):
    return was_met or event == require.event


def clears_inside_a_group(self, require, was_met, src, event, dst, real=Table.is_met_after):
    inside = dst in self.members.get(require.since, ())
    return not inside and real(self, require, was_met, src, event, dst)


def counts_the_edge_that_enters(self, require, was_met, src, event, dst, real=Table.is_met_after):
    return event == require.event or real(self, require, was_met, src, event, dst)


def one_stretch(table, times, inside, clocks):
    return {state: times.stay[state] for state in inside}


MISTAKES = {
    "no takeovers": (bound._Turns, "__init__", ignores_takeovers),
    "takeovers beside owner_lost": (Table, "allows_takeover", lambda self, state: True),
    "per clears nothing": (bound._PackedCounts, "_kept", lambda self, src, dst: -1),
    "upper bound with no loops": (bound, "_stays", one_stretch),
    "no paying cycles": (graph, "cycles_through", lambda table, marked: ()),
    "since never clears": (Table, "is_met_after", never_clears),
    "since clears inside": (Table, "is_met_after", clears_inside_a_group),
    "since clears first": (Table, "is_met_after", counts_the_edge_that_enters),
    "no otherwise": (findings, "targets", lambda edge: [edge.dst]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_explorer_catches_a_mistake_in_the_verifier(monkeypatch, name):
    monkeypatch.setattr(*MISTAKES[name])
    with pytest.raises(AssertionError):
        for data in generated(range(500), [timed_spec]):
            check(data)


@pytest.fixture
def on_sqlite(tmp_path, clock):
    with Registry(tmp_path / "registry", clock=clock) as registry:
        yield registry


def lose_owner(ownership):
    """End this owner. On PostgreSQL its lease runs out at once."""
    sql = "UPDATE jobs SET lease_until = 0 WHERE owner = ? AND lease_until IS NOT NULL"
    ownership.core.write(lambda tx: tx.execute(sql, (ownership.token,)))
    ownership._lose()


def die(visit):
    lose_owner(visit._state.ownership)
    visit.stop.wait(30)


def drive(reg, spec, choose):
    """Run a job whose handlers ask until they are refused. Return its turns and its steps."""
    started, prompts = [], itertools.count()

    def agent(turn):
        started.append(turn.prompt)
        return Report("done")

    def greedy(visit):
        with suppress(AgentError):
            for _ in range(5):  # more than any state has
                visit.ask(agent, f"Turn {next(prompts)}")
        event = choose(visit.job.state)
        return die(visit) if event in (TAKEOVER, "owner_lost") else event

    job = run(reg, spec, dict.fromkeys(spec.table.live, greedy))
    # A takeover takes no edge, and so enters no state.
    steps = [(step.src, step.event, step.dst) for step in reg.history(job.id) if step.src]
    return len(started), [step for step in steps if step[1] in spec.events(step[0])]


def check_real_runs(reg, data, random_runs=2):
    spec, explorer, rng = Spec.from_dict(data), Explorer(data), random.Random(0)
    worst_turns, dearest = verify(spec).worst_turns, iter(explorer.dearest_run()[1])
    assert drive(reg, spec, lambda state: next(dearest, "fail"))[0] == worst_turns

    def at_random(state):
        events = [e for e in spec.events(state) if e not in ("fail", "cancel", "timeout")]
        onward = [event for event in events if event in ("next", "approve", "sign")]
        return rng.choice([*events, *onward * 3, TAKEOVER]) if rng.random() < 0.98 else "fail"

    checked_successes = 0
    for _ in range(random_runs):
        turns, steps = drive(reg, spec, at_random)
        assert turns <= worst_turns
        if spec.state(steps[-1][-1]).outcome == "success":
            assert all(explorer.meets(require, steps) for require in explorer.requires)
            checked_successes += bool(explorer.requires)
    return checked_successes


def safe_ones(seeds):
    return (data for data in generated(seeds, [timed_spec]) if verify(Spec.from_dict(data)).ok)


def test_a_real_run_starts_the_16_turns_of_the_example_and_no_more(timed):
    assert verify(FIX).worst_turns == 16
    check_real_runs(timed, FIX.to_dict())


def test_real_runs_keep_to_both_proofs_and_one_reaches_the_bound(on_sqlite):
    assert sum(check_real_runs(on_sqlite, data) for data in safe_ones(range(50))) > 2


@pytest.mark.prove
@pytest.mark.timeout(1800)
def test_the_same_on_many_more_specs_and_both_stores(timed):
    assert sum(check_real_runs(timed, data, 4) for data in safe_ones(range(50, 500))) > 30


def keeps_the_count(row, *rest, real=rules._taken_over):
    return real(row, *rest)._replace(visit_turns=row.visit_turns)


def one_turn_more(tx, row, real=limits._of_the_visit):
    return real(tx, row._replace(visit_turns=row.visit_turns - 1))


@pytest.mark.parametrize(
    ("owner", "name", "mistake"),
    [
        (limits, "_of_the_visit", one_turn_more),
        (rules, "_taken_over", keeps_the_count),
    ],
    ids=["one turn more", "no turns after a takeover"],
)
def test_real_runs_catch_a_mistake_in_the_registry(on_sqlite, monkeypatch, owner, name, mistake):
    monkeypatch.setattr(owner, name, mistake)
    with pytest.raises(AssertionError):
        check_real_runs(on_sqlite, FIX.to_dict())
