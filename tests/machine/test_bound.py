import attrs

from mam_fsm import verify
from mam_fsm.machine import bound
from tests.machine.samples import machine


def test_counts_stay_exact_past_the_precision_of_a_float():
    ring = [(f"s{n}", "on", f"s{(n + 1) % 60}", 1, "done") for n in range(60)]
    assert verify(machine({f"s{n}": 1 for n in range(60)}, *ring)).worst_case == 61


def test_a_cycle_of_states_that_take_no_time_takes_none():
    spec = machine({"a": 0}, ("a", "again", "a"), ("a", "go", "done"))
    assert verify(attrs.evolve(spec, deadline=60)).worst_case == 0


def test_the_upper_bound_counts_nothing_for_a_branch_that_no_run_takes():
    spec = machine({"a": 1, "b": 10}, ("a", "go", "b", 0, "done"))
    assert bound.upper_bound(spec.table) == 1
    instant = machine({"a": 0}, ("a", "again", "a", 1, "done"))
    assert bound.upper_bound(instant.table) == 0
