import pickle

import attrs
import pytest

from mam_fsm import Edge, Group, Proof, Spec, SpecError, State, job_lifecycle, verify
from mam_fsm.machine import bound
from tests.machine.samples import DEPLOY, ENDS, EXITS, machine

TIMEOUT, FAIL = EXITS
TO_B = [("a", "go", "b"), ("b", "go", "done")]
BADLY = 'a state whose outcome is "failure" or "cancelled".'
OR_A_CLOCK_AROUND = "or give a deadline to the spec or to a group around it"
LIMIT_IT = 'a limit, with an "otherwise" outside the loop.'


def found(spec):
    proof = verify(spec)
    assert (proof.ok, bool(proof), proof.exact) == (False, False, False)
    assert (proof.worst_case, proof.worst_run) == (None, None)
    return [(v.rule, v.state, v.trace, v.cycle, str(v)) for v in proof.violations]


def test_a_safe_spec_has_a_bound_and_a_run_that_takes_it():
    assert verify(DEPLOY)
    assert verify(DEPLOY) == Proof((), 1860.0, True, ("start", "retry", "retry", "timeout"))
    assert type(verify(DEPLOY).worst_case) is float


def test_a_spec_that_starts_at_its_end_takes_no_time():
    assert verify(Spec("x", "done", ENDS[:1], [])) == Proof((), 0, True, ())


def test_only_a_spec_can_be_verified():
    with pytest.raises(SpecError, match=r"^verify needs a Spec, not \{\}"):
        verify({})


@pytest.mark.parametrize(
    ("deadline", "exits", "lacks"),
    [
        (None, EXITS, f"a deadline, {OR_A_CLOCK_AROUND}"),
        (1, [FAIL], 'a "timeout" edge'),
        (None, [FAIL], f'a deadline and a "timeout" edge, {OR_A_CLOCK_AROUND}'),
    ],
)
def test_a_live_state_needs_a_deadline_and_a_timeout_edge(deadline, exits, lacks):
    spec = machine({"a": 1, "b": deadline}, *TO_B, ("a", "timeout", "b"), exits=exits)
    message = f'spec "test" can wait in "b" forever. Give it {lacks}.'
    assert found(spec) == [("no_deadline", "b", ("go",), None, message)]


@pytest.mark.parametrize("groups", [[], [Group("g", ["a"])]])
def test_states_with_one_cause_are_one_violation_in_any_spec(groups):
    spec = attrs.evolve(machine({"a": 1, "b": 1}, *TO_B, exits=[TIMEOUT]), groups=groups)
    [violation] = verify(spec).violations
    assert (violation.state, violation.states) == ("a", ("a", "b"))


def test_a_live_state_needs_a_fail_edge():
    spec = machine({"a": 1, "b": 1}, *TO_B, ("a", "fail", "failed"), exits=[TIMEOUT])
    message = f'spec "test" cannot fail in "b". Give it a "fail" edge to {BADLY}'
    assert found(spec) == [("no_failure_exit", "b", ("go",), None, message)]


@pytest.mark.parametrize("event", ["fail", "cancel"])
@pytest.mark.parametrize(
    ("rest", "dst"), [(["b"], "b"), (["done", 1, "done"], "done"), (["failed", 1, "b"], "b")]
)
def test_fail_and_cancel_must_end_the_run_badly_at_once(event, rest, dst):
    message = (
        f'spec "test" cannot be stopped in "a": "{event}" can lead to "{dst}". '
        f"Send it straight to {BADLY}"
    )
    spec = machine({"a": 1, "b": 1}, *TO_B, ("a", event, *rest))
    assert found(spec) == [("no_failure_exit", "a", (), None, message)]


@pytest.mark.parametrize("rest", [["done"], ["a", 2, "done"], ["done", 0, "failed"]])
def test_a_timeout_must_not_lead_straight_to_success(rest):
    message = (
        'spec "test" counts silence in "a" as success: "timeout" can lead to "done". '
        "Send it to a failure, or to a state that checks the work."
    )
    spec = machine({"a": 1}, ("a", "timeout", *rest))
    assert found(spec) == [("silent_success", "a", (), None, message)]


def test_a_cycle_of_unlimited_edges_is_named_with_the_edge_to_limit():
    edges = [("b", "on", "c"), ("c", "round", "d"), ("d", "back", "b"), ("d", "too", "b")]
    spec = machine(dict.fromkeys("abcd", 1), *TO_B, *edges)
    message = (
        f'spec "test" can loop forever: b -on-> c -round-> d -back-> b. Give "back" {LIMIT_IT}'
    )
    assert found(spec) == [("unbounded_cycle", "b", ("go",), ("on", "round", "back"), message)]


def test_a_cycle_of_otherwise_branches_is_unbounded_too():
    edges = [("a", "x", "done", 1, "b"), ("b", "y", "b", 1, "c"), ("c", "z", "c", 1, "a")]
    message = (
        'spec "test" can loop forever: a -x-> b -y-> c -z-> a. '
        'Point the "otherwise" of "z" outside the loop.'
    )
    spec = machine(dict.fromkeys("abc", 1), *edges)
    assert found(spec) == [("unbounded_cycle", "a", (), ("x", "y", "z"), message)]


def test_each_tangle_is_reported_once_by_a_cycle_that_replays():
    edges = [("a", "x", "b", 1, "a"), ("a", "spin", "a"), ("b", "y", "done", 1, "b")]
    violations = verify(machine({"a": 1, "b": 1}, *edges)).violations
    assert [(v.state, v.cycle) for v in violations] == [("a", ("spin",)), ("b", ("y",))]


@pytest.mark.parametrize(
    ("size", "part"), [(20, "s10 -e-> s11"), (21, "-e-> s10 … 1 more … -e-> s12")]
)
def test_a_long_cycle_is_abridged_in_its_message(size, part):
    ring = [(f"s{n}", "e", f"s{(n + 1) % size}") for n in range(size)]
    spec = machine({f"s{n}": 1 for n in range(size)}, *ring, ("s0", "go", "done"))
    [violation] = verify(spec).violations
    assert part in violation.message
    assert len(violation.cycle) == size


def test_a_state_with_no_way_in_is_unreachable_and_success_must_be_reachable():
    assert found(machine({"a": 1})) == [
        (
            *("unreachable", "done", None, None),
            'spec "test" never reaches "done". Add an edge that leads to it, or remove it.',
        ),
        (
            *("no_success", "a", (), None),
            'spec "test" can never succeed. Add an edge to a state whose outcome is "success".',
        ),
    ]


def test_a_limit_of_zero_does_not_make_its_destination_unreachable():
    spec = machine({"a": 1, "b": 100}, ("a", "retry", "b", 0, "done"))
    assert verify(spec).worst_case == 1


def test_a_proof_can_be_pickled():
    proof = verify(Spec("x", "a", [State("a", 1), State("b")], [Edge("a", "go", "b")]))
    assert pickle.loads(pickle.dumps(proof)) == proof
    assert pickle.loads(pickle.dumps(proof)).violations[1].trace == ("go",)


@pytest.mark.parametrize(("most", "exact"), [(10, True), (9, False)])
def test_the_bound_is_exact_up_to_a_number_of_positions(monkeypatch, most, exact):
    monkeypatch.setattr(bound, "MAX_POSITIONS", most)
    proof = verify(DEPLOY)
    assert (proof.violations, proof.worst_case, proof.exact) == ((), 1860, exact)
    assert (proof.worst_run is not None) is exact


def test_the_upper_bound_is_tight_for_the_lifecycle():
    assert bound.upper_bound(job_lifecycle(max_rounds=50).table) == 300 + 50 * (60 + 3600 + 1800)


@pytest.mark.parametrize(("timed", "endless"), ["ab", "ba"])
def test_a_cycle_that_a_clock_ends_hides_no_endless_one(timed, endless):
    spec = machine({"a": 1, "b": 1}, *TO_B, ("a", "spin", "a"), ("b", "spin", "b"))
    proof = verify(attrs.evolve(spec, groups=[Group("g", [timed], 5)]))
    assert [(found.rule, found.state) for found in (*proof.violations, *proof.warnings)] == [
        ("unbounded_cycle", endless),
        ("timed_cycle", timed),
    ]
