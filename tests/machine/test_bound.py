import attrs
import pytest

from mam_fsm import Edge, Group, verify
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


def test_parts_of_a_second_add_up():
    spec = machine({"a": 0.5, "b": 0.25}, ("a", "go", "b"), ("b", "go", "done"))
    assert verify(spec).worst_case == 0.75


def test_two_states_can_trade_a_job_until_its_clock_runs_out():
    spec = machine({"a": 1, "b": 1}, ("a", "go", "b"), ("b", "back", "a"), ("b", "go", "done"))
    assert verify(attrs.evolve(spec, deadline=60)).worst_case == 60


def test_the_longest_run_need_not_be_the_one_with_most_time_after_its_group():
    ways = [("a", "out", "c"), ("a", "stay", "b"), ("b", "go", "done"), ("c", "go", "done")]
    spec = machine({"a": 1, "b": 10, "c": 5}, *ways)
    assert verify(attrs.evolve(spec, groups=[Group("g", ["a", "b"], 10)])).worst_case == 10


def test_a_count_that_is_cleared_gives_its_time_again():
    base = machine({"a": 1, "b": 1}, ("a", "out", "b"), ("b", "in", "a", 1, "done"))
    edges = [*base.edges, Edge("a", "again", "a", 1, "failed", per="g")]
    assert verify(attrs.evolve(base, edges=edges, groups=[Group("g", ["a"])])).worst_case == 6


def test_the_longest_run_crosses_a_cycle_by_the_first_of_its_shortest_ways():
    there = [("a", "go", "b"), ("a", "also", "b"), ("b", "on", "c"), ("b", "back", "a")]
    spec = machine({"a": 1, "b": 1, "c": 5}, *there, ("c", "end", "done"))
    proof = verify(attrs.evolve(spec, groups=[Group("g", ["a", "b"], 10)]))
    assert (proof.worst_case, proof.worst_run) == (15, ("go", "on", "timeout"))


def test_the_upper_bound_gives_a_cycle_its_clock_each_time_that_a_count_restarts_it():
    ways = [("a", "spin", "a"), ("a", "out", "b"), ("b", "in", "a", 2, "done")]
    spec = attrs.evolve(machine({"a": 1, "b": 1}, *ways), groups=[Group("g", ["a"], 10)])
    assert bound.upper_bound(spec.table) == verify(spec).worst_case == 3 * 11


def test_the_upper_bound_counts_one_event_in_two_states_twice():
    spec = machine({"a": 1, "b": 10}, ("a", "x", "b", 2, "done"), ("b", "x", "a", 2, "done"))
    assert bound.upper_bound(spec.table) == verify(spec).worst_case == 23


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_upper_bound_spends_a_shared_budget_on_its_dearest_edge(order):
    base = machine({name: {"a": 1, "b": 10}[name] for name in order}, ("b", "go", "done"))
    shared = [Edge(src, "x", dst, 2, "done", budget="n") for src, dst in (order, order[::-1])]
    spec = attrs.evolve(base, initial="a", edges=[*base.edges, *shared])
    assert bound.upper_bound(spec.table) == 1 + 2 * 10
