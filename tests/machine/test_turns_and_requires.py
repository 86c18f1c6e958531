"""What a spec says about turns and checks, and what `verify` says back."""

import json
import pickle
import tomllib
from itertools import pairwise

import attrs
import pytest

from mam_fsm import (
    Edge,
    Group,
    Require,
    Spec,
    SpecError,
    State,
    job_lifecycle,
    unattended_lifecycle,
    verify,
)
from mam_fsm.machine import verifier
from mam_fsm.specs import BUILT_IN
from tests.machine.samples import FIX, audited, machine, replay

FIX_AS_TOML = """\
name = "fix"
initial = "coding"
deadline = "2h"
takeovers = 2
states = [
    { name = "coding", deadline = "30m", turns = 1 },
    { name = "checking", deadline = "10m", turns = 2 },
    { name = "resting", backoff = [10, 300] },
    { name = "done", outcome = "success" },
    { name = "failed", outcome = "failure" },
]
edges = [
    { src = "coding", event = "coded", dst = "checking" },
    { src = "checking", event = "approve", dst = "done" },
    { src = "checking", event = "revise", dst = "coding", limit = 2, otherwise = "failed" },
    { src = "coding", event = "fault", dst = "resting", limit = 3, otherwise = "failed" },
    { src = "resting", event = "timeout", dst = "coding" },
    { src = "*", event = "timeout", dst = "failed" },
    { src = "*", event = "fail", dst = "failed" },
]
requires = [{ event = "approve", since = "coding" }]
"""


def with_turns(spec, **turns):
    states = [attrs.evolve(state, turns=turns.get(state.name)) for state in spec.states]
    return attrs.evolve(spec, states=states)


def with_edges(spec, *edges):
    return attrs.evolve(spec, edges=[*spec.edges, *(Edge(*edge) for edge in edges)])


def test_one_state_with_turns_makes_a_spec_counted_even_with_none():
    assert verify(with_turns(FIX)).worst_turns is None
    assert verify(with_turns(FIX, coding=0)).worst_turns == 0
    assert verify(with_turns(FIX, coding=1)).worst_turns == 3 + 3 + 2


def test_a_state_with_an_edge_for_a_death_gets_no_turns_from_takeovers():
    assert verify(with_edges(FIX, ("checking", "owner_lost", "failed"))).worst_turns == 12 + 2 * 1


def test_past_100_000_positions_the_bound_is_still_never_too_low():
    loops = [("a", "x", "a", 400, "done"), ("a", "y", "a", 400, "done")]
    spec = attrs.evolve(with_turns(machine({"a": 1}, *loops), a=2), deadline=999, takeovers=3)
    assert (verify(spec).worst_turns, verify(spec).exact) == (2 * (801 + 3), False)


def test_a_loop_that_only_a_clock_ends_may_hold_no_turns():
    [found] = verify(with_edges(FIX, ("checking", "nag", "coding"))).violations
    assert (found.rule, found.trace, found.cycle) == ("unbounded_turns", (), ("coded", "nag"))
    assert found.message == (
        'spec "fix" has no bound on its turns, since only a clock ends a loop through "coding": '
        'coding -coded-> checking -nag-> coding. Give "nag" a limit, with an "otherwise" outside '
        "the loop."
    )
    assert verify(with_edges(FIX, ("resting", "poll", "resting"))).worst_turns == 16


def test_rework_after_an_approval_needs_another():
    spec = machine(
        {"coding": 1, "checking": 1, "merging": 1},
        ("coding", "coded", "checking"),
        ("checking", "approve", "merging"),
        ("merging", "conflict", "coding", 1, "failed"),
        ("coding", "rebased", "merging"),
        ("merging", "merged", "done"),
    )
    [found] = verify(attrs.evolve(spec, requires=[Require("approve", "coding")])).violations
    assert (found.rule, found.trace) == ("skipped_check", ("rebased", "merged"))
    assert found.message == (
        'spec "test" can succeed in "done" with no "approve" since it last entered "coding": '
        "coding -rebased-> merging -merged-> done. Remove an edge of that chain, or point one at "
        'a state from which only "approve" leads on to success.'
    )


def test_the_trace_of_a_skipped_check_uses_up_the_limit_that_it_needs():
    [found] = verify(with_edges(FIX, ("checking", "flaky", "checking", 2, "done"))).violations
    assert found.trace == ("coded", "flaky", "flaky", "flaky")
    [found] = verify(with_edges(FIX, ("checking", "skip", "done", 0, "failed"))).violations
    assert (found.rule, found.trace) == ("skipped_check", None)


@pytest.mark.parametrize(("since", "is_safe"), [("work", True), ("b", False), ("a", True)])
def test_a_step_inside_a_group_does_not_enter_it(since, is_safe):
    spec = machine({"a": 1, "b": 1}, ("a", "approve", "b"), ("b", "go", "done"))
    changes = {"groups": [Group("work", ["a", "b"])], "requires": [Require("approve", since)]}
    assert verify(attrs.evolve(spec, **changes)).ok == is_safe


def test_a_large_spec_has_its_bound_and_an_unsafe_one_its_traces():
    # Each of 20 stretches of 7 states is gone through twice more, and there are 3 takeovers.
    assert verify(audited(1)).worst_turns == 200 + 20 * 7 * 2 + 3
    spec = audited(1, is_safe=False)
    violations = verify(spec).violations
    assert [v.rule for v in violations] == ["unbounded_turns"] * 4 + ["skipped_check"] * 5
    assert all(replay(spec, found.trace).state == found.state for found in violations)


def near_misses(event):
    warnings = verify(machine({"a": 1}, ("a", "go", "done"), ("a", event, "failed"))).warnings
    return [found.message for found in warnings if found.rule == "near_miss"]


@pytest.mark.parametrize(
    ("event", "fault"),
    [
        *((e, "owner_lost") for e in ("ownerlost", "owner-lost", "OwnerLost", "owner_lots")),
        *((e, "timeout") for e in ("time_out", "timed_out", "TIMEOUT", "timout", "timeuot")),
        *((e, "usage_limit") for e in ("usage_limits", "usage_limot")),
        ("falut", "fault"),
        ("need_login", "needs_login"),
    ],
)
def test_an_event_that_is_nearly_a_fault_is_a_warning(event, fault):
    assert near_misses(event) == [
        f'spec "test" has the event "{event}" in "a", which the fault "{fault}" will not take. '
        f'If the edge is for that fault, rename it "{fault}".'
    ]


ORDINARY = """
    abandon abort add_report agent_done agent_unblocked approve bad_repo blocked cancel ci_failed
    ci_timeout db_timeout default error exception execution exemption expired failed failure false
    fault inspection_failed io_exception limit login needs_info needs_logs no_timeout over_limit
    owner_left owner_lost rate_limit report retry t time_up timer under_budget vault _ 완료
"""


def test_ordinary_events_and_the_built_in_machines_get_no_such_warning():
    assert [event for event in ORDINARY.split() if near_misses(event)] == []
    assert "near_miss" not in {w.rule for spec in BUILT_IN.values() for w in verify(spec).warnings}


@pytest.mark.parametrize("turns", [-1, 1.5, True, "2", [1], float("nan"), 10**9])
def test_bad_turns_are_refused(turns):
    with pytest.raises(SpecError, match='spec "fix": state "coding": turns must be'):
        with_turns(FIX, coding=turns)


def test_a_terminal_state_has_no_turns():
    with pytest.raises(SpecError, match="remove its turns"):
        with_turns(FIX, done=0)


@pytest.mark.parametrize(
    ("requires", "words"),
    [
        ([Require("aprove")], 'no edge has that event; did you mean "approve"'),
        (
            [Require("approve", "codeing")],
            'not a state or a group; did you mean "coding"',
        ),
        ([Require("approve", "*")], "is not a state or a group"),
        ([Require("approve", ["coding"])], "is not a state or a group"),
        ([Require("approve", "done")], 'since "done" is terminal'),
        ([Require(None)], "no edge has that event"),
        ([Require(["approve"])], "no edge has that event"),
        (["approve"], r"must be a Require\(...\)"),
        (Require("approve"), "requires must be a list"),
        ("approve", "requires must be a list"),
        ([Require("approve")] * 101, "100 requirements at most"),
    ],
)
def test_a_bad_requirement_is_refused(requires, words):
    with pytest.raises(SpecError, match=words):
        attrs.evolve(FIX, requires=requires)


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("requires", "require", 'did you mean "requires"'),
        ("since", "sinse", r'requires\[0\] has an unknown key .* did you mean "since"'),
        ("turns = 1", "turn = 1", 'did you mean "turns"'),
        ('[{ event = "approve", since', "[{ since", 'lacks the key "event"'),
    ],
)
def test_a_mistake_in_a_file_is_named(right, wrong, words):
    with pytest.raises(SpecError, match=words):
        Spec.from_dict(tomllib.loads(FIX_AS_TOML.replace(right, wrong)))


def test_all_of_it_goes_through_plain_data_and_pickling():
    assert Spec.from_dict(tomllib.loads(FIX_AS_TOML)) == FIX
    for spec in (FIX, with_turns(FIX, coding=0), attrs.evolve(FIX, requires=[Require("coded")])):
        assert Spec.from_dict(json.loads(json.dumps(spec.to_dict()))) == spec
        assert pickle.loads(pickle.dumps(spec)) == spec
    proof = pickle.loads(pickle.dumps(verify(with_edges(FIX, ("coding", "hotfix", "done")))))
    assert proof.violations[0].trace == ("hotfix",)
    assert attrs.evolve(FIX, states=[State("coding", 1800, turns=1.0), *FIX.states[1:]]) == FIX


def test_a_lifecycle_counts_a_worker_and_its_reviewers_in_each_round():
    assert verify(job_lifecycle()).worst_turns is None
    assert verify(job_lifecycle(3, reviewers=2)).worst_turns == 3 * (1 + 2)
    assert verify(job_lifecycle(3, reviewers=0)).worst_turns == 3


@pytest.mark.parametrize("lifecycle", [job_lifecycle, unattended_lifecycle])
def test_a_checked_lifecycle_succeeds_only_by_an_approval(lifecycle):
    spec = lifecycle(checked=True)
    assert (verify(spec).ok, spec.requires) == (True, (Require("approve", since="running"),))
    [found] = verify(attrs.evolve(lifecycle(), requires=spec.requires)).violations
    assert found.trace == ("inject", "delivered", "complete")


@pytest.mark.parametrize("lifecycle", [job_lifecycle, unattended_lifecycle])
@pytest.mark.parametrize(
    ("name", "value"), [*(("reviewers", n) for n in (-1, 1.5, True, ["a"])), ("checked", "no")]
)
def test_a_lifecycle_refuses_a_bad_team(lifecycle, name, value):
    with pytest.raises(SpecError, match=name):
        lifecycle(**{name: value})


def test_a_required_event_that_a_clock_sends_is_warned_of():
    spec = Spec(
        "lax",
        "checking",
        [
            State("checking"),
            State("merging"),
            State("done", outcome="success"),
            State("failed", outcome="failure"),
        ],
        [
            Edge("checking", "approve", "merging"),
            Edge("merging", "merged", "done"),
            Edge("*", "fail", "failed"),
        ],
        deadline=60,
        groups=[Group("patience", ["checking"], deadline=5, event="approve")],
        requires=[Require("approve")],
    )
    assert [(w.rule, w.state) for w in verify(spec).warnings] == [("timed_check", "checking")]


def test_printing_a_proof_says_what_is_proved_or_what_to_change():
    spec = attrs.evolve(FIX, requires=[*FIX.requires, Require("coded")])
    assert str(verify(spec)).splitlines() == [
        "Every run ends within 2h.",
        "Every run starts at most 16 turns.",
        "Every run succeeds only with approve since it last entered coding.",
        "Every run succeeds only with coded.",
    ]
    assert str(verify(machine({"a": 0}, ("a", "go", "done")))) == "Every run ends within 0s."
    unsafe = machine({"a": 1})
    assert str(verify(unsafe)).splitlines() == [v.message for v in verify(unsafe).violations]
    assert (verifier.is_safe(spec.table), verifier.is_safe(unsafe.table)) == (True, False)


def test_a_loop_with_no_turns_adds_none():
    assert (
        verify(with_edges(with_turns(FIX, coding=0), ("resting", "poll", "resting"))).worst_turns
        == 0
    )


def test_a_takeover_in_a_state_that_no_run_enters_is_no_longest_run():
    ways = [("a", "go", "b", 0, "done"), ("a", "owner_lost", "failed")]
    proof = verify(attrs.evolve(machine({"a": 1, "b": 1}, *ways), deadline=60, takeovers=1))
    assert (proof.worst_case, proof.exact, proof.worst_run) == (60, False, None)


def test_each_skipped_requirement_is_a_violation_whose_chain_shows_a_used_up_limit():
    ways = [("a", "x", "a", 1, "done"), ("a", "y", "failed"), ("a", "z", "failed")]
    spec = attrs.evolve(machine({"a": 1}, *ways), requires=[Require("y"), Require("z")])
    assert [found.message.partition(". ")[0] for found in verify(spec).violations] == [
        f'spec "test" can succeed in "done" with no "{event}": a -x (past limit)-> done'
        for event in "yz"
    ]


def test_a_job_that_starts_at_its_success_has_skipped_its_check():
    spec = machine({"a": 1}, ("a", "approve", "done"))
    found = verify(attrs.evolve(spec, initial="done", requires=[Require("approve")])).violations
    assert 'with no "approve": done. Remove' in found[-1].message


@pytest.mark.parametrize(("paying", "lap"), [("a", ("go", "back")), ("b", ("back", "go"))])
def test_a_clocks_loop_is_shown_from_its_state_with_turns(paying, lap):
    ways = [("a", "go", "b"), ("b", "back", "a"), ("b", "end", "done")]
    spec = attrs.evolve(with_turns(machine({"a": 1, "b": 1}, *ways), **{paying: 1}), deadline=60)
    [found] = verify(spec).violations
    assert (found.state, found.cycle, verify(spec).warnings) == (paying, lap, ())


def with_children(**children):
    """Return a counted chain of states, each with up to 3 children of a spec."""
    ways = [(src, "go", dst) for src, dst in pairwise(["a", *children, "done"])]
    spec = with_turns(machine(dict.fromkeys(["a", *children], 1), *ways), a=1)
    states = [
        attrs.evolve(s, each=children[s.name], most=3) if s.name in children else s
        for s in spec.states
    ]
    return attrs.evolve(spec, states=states)


def test_the_turns_of_children_are_added():
    assert verify(with_children(b=FIX)).worst_turns == 1 + 3 * 16


@pytest.mark.parametrize(
    ("child", "rule", "why"),
    [
        (
            with_turns(FIX),
            "unbounded_turns",
            "is not counted. Give that spec's states their turns.",
        ),
        (
            with_edges(FIX, ("coding", "timeout", "done")),
            "unsafe_child",
            'counts silence in "coding" as success: "timeout" can lead to "done". '
            "Send it to a failure, or to a state that checks the work.",
        ),
    ],
)
def test_each_unfit_spec_of_children_is_one_violation(child, rule, why):
    spec = with_children(b=child, c=attrs.evolve(child, name="other"), d=child)
    first, second = verify(spec).violations
    assert (first.rule, first.states, second.states) == (rule, ("b", "d"), ("c",))
    assert second.message == f'spec "test" has children in "c" whose spec "other" {why}'


def test_a_spec_that_is_not_counted_may_loop_through_children_that_are_not():
    spec = with_edges(with_turns(with_children(b=with_turns(FIX))), ("b", "again", "b"))
    assert verify(attrs.evolve(spec, deadline=60)).violations == ()


def test_two_loops_with_turns_are_two_violations():
    spec = with_edges(FIX, ("coding", "more", "coding"), ("checking", "more", "checking"))
    assert sorted(found.states for found in verify(spec).violations) == [("checking",), ("coding",)]


def test_a_lap_that_must_leave_a_group_still_passes_its_state_with_turns():
    ways = [("a", "spin", "a"), ("a", "on", "b"), ("b", "back", "a"), ("b", "out", "c")]
    spec = machine(dict.fromkeys("abc", 1), *ways, ("c", "in", "b"), ("c", "go", "done"))
    spec = attrs.evolve(with_turns(spec, a=1), deadline=60, groups=[Group("g", ["a", "b"], 5)])
    assert [found.cycle for found in verify(spec).violations] == [("on", "out", "in", "back")]


def test_each_required_event_that_silence_sends_has_its_own_warning():
    spec = machine({"a": 1}, ("a", "go", "done"), ("a", "owner_lost", "failed"))
    spec = attrs.evolve(spec, requires=[Require("timeout"), Require("owner_lost")])
    assert [warning.message for warning in verify(spec).warnings] == [
        f'spec "test" requires "{event}", which silence in "a" sends with nothing checked. '
        "Require an event that only a check sends."
        for event in ("timeout", "owner_lost")
    ]


def test_two_near_misses_are_two_warnings():
    spec = machine({"a": 1}, ("a", "timout", "done"), ("a", "falut", "failed"))
    assert [warning.rule for warning in verify(spec).warnings] == ["near_miss"] * 2


def test_a_step_inside_the_group_is_not_offered_as_a_way_round_its_check():
    checked = [("a", "ok", "b"), ("b", "go", "done")]
    unchecked = [("a", "x", "c"), ("c", "y", "d"), ("d", "z", "done")]
    spec = machine(dict.fromkeys("abcd", 1), *checked, *unchecked)
    spec = attrs.evolve(spec, groups=[Group("g", ["a", "b"])], requires=[Require("ok", "g")])
    assert [violation.trace for violation in verify(spec).violations] == [("x", "y", "z")]
