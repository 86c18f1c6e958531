"""The SPIN model checker agrees with the verifier. Run these with `make prove`."""

import random

import attrs
import pytest

from mam_fsm import Spec, job_lifecycle, unattended_lifecycle, verify
from mam_fsm.specs import BUILT_IN
from tests.machine.generated import counted_spec, random_spec, timed_spec
from tests.machine.promela import claims_that_hold, counting_model, model
from tests.machine.samples import FIX

pytestmark = pytest.mark.prove

SAFE = {"ends", "within_bound", "no_silent_success", "stoppable", "groups_exit", "never_there"}

#: Each claim, and the rules that a spec must break for it to be false.
RULES = {
    "ends": {"no_deadline", "unbounded_cycle"},
    "no_silent_success": {"silent_success"},
    "stoppable": {"no_failure_exit"},
}


def ask_spin(spec, folder):
    proof = verify(spec)
    no_way_there = {found.state for found in proof.violations if found.trace is None}
    return claims_that_hold(model(spec.to_dict(), proof.worst_case or 0, no_way_there), folder)


def must_show_in_a_run(spec, found):
    """The rules also count branches that no run takes. Say whether this is plainly not one."""
    if found.trace is None:
        return False
    if found.rule == "no_deadline":
        return True
    limited = {edge.event for edge in spec.edges if edge.limit is not None}
    events = {"silent_success": ["timeout"], "no_failure_exit": ["fail", "cancel"]}
    return limited.isdisjoint(found.cycle or events[found.rule])


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_machine_ends_by_its_bound_and_can_take_that_long(name, tmp_path):
    assert verify(BUILT_IN[name]).ok
    assert ask_spin(BUILT_IN[name], tmp_path) == SAFE


@pytest.mark.parametrize("seed", range(300))
def test_spin_agrees_on_a_random_machine(seed, tmp_path):
    spec = Spec.from_dict(random_spec(random.Random(seed)))
    proof, holding = verify(spec), ask_spin(spec, tmp_path)
    if proof.ok:
        assert holding - {"never_succeeds"} == SAFE
    assert "never_there" in holding
    if any(found.rule == "no_success" for found in proof.violations):
        assert "never_succeeds" in holding
    for claim, rules in RULES.items():
        broken = [found for found in proof.violations if found.rule in rules]
        if not broken:
            assert claim in holding
        elif any(must_show_in_a_run(spec, found) for found in broken):
            assert claim not in holding


@pytest.mark.parametrize("seed", range(100))
def test_spin_agrees_on_a_random_machine_with_groups_and_budgets(seed, tmp_path):
    spec = Spec.from_dict(timed_spec(random.Random(seed)))
    proof, holding = verify(spec), ask_spin(spec, tmp_path)
    if proof.ok:
        assert holding - {"never_succeeds"} == SAFE
    # A run that cannot leave a group when its time is up does not end either.
    of_groups = {"groups_exit": {"no_group_exit"}, "ends": RULES["ends"] | {"no_group_exit"}}
    for claim, rules in (RULES | of_groups).items():
        assert claim in holding or any(found.rule in rules for found in proof.violations)


def test_spin_refutes_a_bound_that_is_one_second_short(tmp_path):
    spec = BUILT_IN["lifecycle"]
    text = model(spec.to_dict(), verify(spec).worst_case - 1, there=["error"])
    assert claims_that_hold(text, tmp_path) == SAFE - {"within_bound", "never_there"}


def check_turns_and_requirements(spec, folder):
    # A spec that skips a check has no bound, so each proof is asked for by itself.
    unchecked = attrs.evolve(spec, requires=[])
    worst_turns = verify(unchecked).worst_turns
    holding = claims_that_hold(counting_model(spec.to_dict(), worst_turns or 0), folder)
    if worst_turns is not None:
        assert holding & {"within_turns", "under_turns"} == {"within_turns"}
    for n, require in enumerate(spec.requires):
        violations = verify(attrs.evolve(spec, requires=[require])).violations
        traces = [found.trace for found in violations if found.rule == "skipped_check"]
        assert (f"checked_{n}" in holding) == all(trace is None for trace in traces)


@pytest.mark.parametrize(
    "spec",
    [
        FIX,
        job_lifecycle(reviewers=2, checked=True),
        unattended_lifecycle(waits=3, reviewers=2, checked=True),
    ],
    ids=lambda spec: spec.name,
)
def test_spin_agrees_on_the_turns_and_checks_of_a_lifecycle(spec, tmp_path):
    assert verify(spec).worst_turns
    check_turns_and_requirements(spec, tmp_path)


@pytest.mark.parametrize("seed", range(100))
def test_spin_agrees_on_the_turns_and_checks_of_a_random_machine(seed, tmp_path):
    check_turns_and_requirements(Spec.from_dict(counted_spec(random.Random(seed))), tmp_path)


def test_spin_refutes_a_bound_that_is_one_turn_short_and_a_way_round_a_check(tmp_path):
    data = FIX.to_dict()
    data["edges"].append({"src": "coding", "event": "hotfix", "dst": "done"})
    assert claims_that_hold(counting_model(data, verify(FIX).worst_turns - 1), tmp_path) == set()
