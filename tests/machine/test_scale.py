"""Large specs get the right answer. A search that blew up would run into the suite's time limit."""

from itertools import pairwise

import pytest

from mam_fsm import Spec, SpecError, State, verify
from tests.machine.samples import machine, replay
from tests.support import python


def line(size):
    return list(pairwise([*(f"s{n}" for n in range(size)), "done"]))


@pytest.mark.slow
def test_a_chain_of_9000_states_is_exact():
    spec = machine({a: 2 for a, _ in line(9000)}, *((a, "next", b) for a, b in line(9000)))
    proof = verify(spec)
    assert (proof.worst_case, proof.exact) == (18_000, True)
    assert replay(spec, proof.worst_run).outcome == "failure"


@pytest.mark.slow
def test_a_ring_of_9000_faulty_states_has_every_violation():
    edges = [*((a, "next", b) for a, b in line(9000)), ("s8999", "again", "s0")]
    spec = machine({a: None for a, _ in line(9000)}, *edges, ("s8999", "cancel", "done"))
    waits, exit, cycle = verify(spec).violations
    assert len(waits.states) == len(cycle.cycle) == 9000
    assert exit.trace == ("next",) * 8999


def test_a_route_passes_9000_limits_that_cannot_be_used_up():
    edges = [(a, "next", b, 1, "done") for a, b in line(9000)]
    spec = machine({a: 1 for a, _ in line(9000)}, *edges)
    assert spec.route(spec.start(), "done") == ("next",) * 9000


def test_40_limits_of_1000_get_a_tight_upper_bound():
    edges = [e for a, b in line(40) for e in [(a, "retry", a, 1000, "failed"), (a, "next", b)]]
    proof = verify(machine({a: 1 for a, _ in line(40)}, *edges))
    assert (proof.ok, proof.worst_case, proof.exact) == (True, 40 * 1001, False)


def test_a_trace_can_use_up_40_limits_of_1000():
    edges = [(a, "retry", a, 1000, b) for a, b in line(40)]
    [found] = verify(machine({a: 1 for a, _ in line(40)} | {"s39": None}, *edges)).violations
    assert found.trace == ("retry",) * (39 * 1001)


@pytest.mark.slow
def test_a_trace_finds_the_one_limit_among_40_that_matters():
    edges = [(a, "retry", a, 1000, "far" if a == "s39" else "failed") for a, _ in line(40)]
    edges += [*((a, "next", b) for a, b in line(40)), ("s39", "again", "s0", 1000, "failed")]
    [found] = verify(machine({a: 1 for a, _ in line(40)} | {"far": None}, *edges)).violations
    assert found.trace == ("next",) * 39 + ("retry",) * 1001


def test_more_than_10000_states_are_refused():
    with pytest.raises(SpecError, match="1 to 10,000 states, not 10,001"):
        Spec("x", "0", [State(str(n)) for n in range(10_001)], [])


def test_transitions_is_not_imported_before_the_first_step():
    code = """
        import sys
        from mam_fsm import job_lifecycle, verify
        spec = job_lifecycle()
        verify(spec)
        print("transitions" in sys.modules)
        spec.step(spec.start(), "inject")
        print("transitions" in sys.modules)
    """
    with python(code) as process:
        assert process.stdout.read().split() == ["False", "True"]
