"""The verifier, `step` and `route` agree with a brute-force explorer on generated specs."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mam_fsm import Spec, verify
from mam_fsm.machine.bound import upper_bound
from mam_fsm.specs import BUILT_IN
from tests.machine.explorer import Explorer
from tests.machine.generated import random_spec
from tests.machine.samples import replay

specs = st.randoms(use_true_random=False).map(random_spec)


def check_rules(spec, explorer):
    violations = verify(spec).violations
    cycles = [found for found in violations if found.rule == "unbounded_cycle"]
    others = {(v.rule, state) for v in violations if v not in cycles for state in v.states}
    assert others == explorer.broken_rules()
    assert bool(cycles) == bool(explorer.on_free_cycles())
    assert cycles or not explorer.can_loop_forever()
    for found in cycles:
        state = found.state
        for event in found.cycle:
            edge = explorer.edges[state][event]
            state = edge.get("otherwise", edge["dst"])
        assert found.cycle
        assert state == found.state
    distances = explorer.distances(explorer.start)
    for found in violations:
        check_route(spec, spec.start(), found.trace, found.state, distances)


def check_route(spec, at, events, goal, distances):
    if goal in distances:
        assert len(events) == distances[goal]
        assert replay(spec, events, at).state == goal
    else:
        assert events is None


def check_bound(spec, explorer):
    proof = verify(spec)
    if not proof.ok:
        assert proof.worst_case is None
        return
    assert proof.exact
    assert proof.worst_case == explorer.longest() <= upper_bound(spec.table)
    at, waited = spec.start(), 0
    for event in proof.worst_run:
        waited += spec.state(at.state).deadline
        at = spec.step(at, event)
    assert at.outcome is not None
    assert waited == proof.worst_case


def check_steps_and_routes(spec, explorer):
    def position(at):
        return spec.position(at[0], [(*edge, n) for edge, n in Counter(at[1]).items()])

    positions = list(explorer.runs(explorer.start))
    sample = positions[:: len(positions) // 20 + 1]
    for at in sample:
        moves = {event: position(after) for event, after in explorer.moves(at).items()}
        assert {event: spec.step(position(at), event) for event in spec.events(at[0])} == moves
    for at in sample[::8]:
        distances = explorer.distances(at, avoid=("timeout",))
        for goal in explorer.states:
            check_route(spec, position(at), spec.route(position(at), goal), goal, distances)


def check(data):
    spec, explorer = Spec.from_dict(data), Explorer(data)
    check_rules(spec, explorer)
    check_bound(spec, explorer)
    check_steps_and_routes(spec, explorer)
    return verify(spec)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if BUILT_IN[name].deadline is None])
def test_explorer_agrees_that_a_built_in_machine_is_safe(name):
    assert check(BUILT_IN[name].to_dict()).ok


def test_explorer_agrees_on_seeded_specs_that_break_every_rule_between_them():
    proofs = [check(random_spec(random.Random(seed))) for seed in range(120)]
    assert 40 < sum(proof.ok for proof in proofs) < 80
    assert len({found.rule for proof in proofs for found in proof.violations}) == 6


@settings(max_examples=150)
@given(specs)
def test_explorer_agrees_on_generated_specs(data):
    check(data)


@pytest.mark.prove
@pytest.mark.timeout(1800)
@settings(max_examples=2000)
@given(specs)
def test_explorer_agrees_on_many_more_generated_specs(data):
    check(data)
