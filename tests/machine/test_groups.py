"""Groups, clocks and shared budgets, as a spec's data and as its proof."""

import math
import re
from enum import IntEnum, StrEnum

import attrs
import pytest
from transitions import Machine
from transitions.extensions import HierarchicalMachine
from transitions.extensions.states import Timeout, add_state_features

from mam_fsm import Edge, Group, Spec, SpecError, State, diagram, job_lifecycle, verify
from mam_fsm.specs import BUILT_IN
from tests.machine.samples import ENDS, EXITS, PIPELINE, nested, replay


def spec_with(groups=(), edges=(), **more):
    states = [State("a", 1), State("b", 1), *ENDS]
    return Spec(
        "x",
        "a",
        states,
        [Edge("a", "go", "b"), Edge("b", "go", "done"), *edges, *EXITS],
        groups=groups,
        **more,
    )


def test_the_pipeline_takes_the_two_hours_that_it_says():
    proof = verify(PIPELINE)
    assert (proof.ok, proof.worst_case, proof.exact, proof.warnings) == (True, 7200, True, ())
    assert Spec.from_dict(PIPELINE.to_dict()) == PIPELINE


def test_a_spec_that_uses_nothing_new_keeps_its_stored_form():
    data = job_lifecycle().to_dict()
    assert list(data) == ["name", "initial", "states", "edges"]
    assert not re.search("heartbeat|budget|'per'", str(data))


def test_the_innermost_edge_wins():
    coding = replay(PIPELINE, ["planned", "approve"])
    assert PIPELINE.step(coding, "timeout").state == "backoff"
    assert PIPELINE.step(PIPELINE.start(), "timeout").state == "failed"
    assert [group.name for group in PIPELINE.groups_of("coding")] == ["attempt"]


def test_edges_share_a_budget_and_leaving_a_group_clears_its_counts():
    revised = ["coded", "revise"] * 2
    tries = [*revised, "exception", "timeout", *revised, "coded", "too_slow", "timeout"]
    at = replay(PIPELINE, ["planned", "approve", *tries, "owner_lost", "timeout"])
    assert (at.state, at.used) == ("coding", (("*", "retries", 3),))
    assert PIPELINE.step(at, "timeout").state == "failed"
    assert replay(PIPELINE, [*revised, "coded", "revise"], at).state == "failed"
    assert PIPELINE.position(at.state, at.used) == at


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        ({"groups": [Group("g", ["a"]), Group("h", ["a", "b"])]}, '"h": "a" is also in "g"'),
        ({"groups": [Group("g", ["g"])]}, '"g".*itself'),
        ({"groups": [Group("g", ["h"]), Group("h", ["g"])]}, "itself"),
        ({"groups": [Group("a", ["b"])]}, '"a"'),
        ({"groups": [Group("g", ["done"])]}, '"g".*"done"'),
        ({"groups": [Group("g", ["c"])]}, '"g".*"c"'),
        ({"groups": [Group("g", [])]}, '"g"'),
        ({"groups": [Group("g", "a")]}, '"g"'),
        *(
            ({"groups": [Group("g", ["a"], bad)]}, '"g".*deadline')
            for bad in (0, -1, math.nan, "5")
        ),
        *(({"deadline": bad}, "deadline") for bad in (0, -1, math.nan, "5")),
        (
            {"edges": [Edge(s, "x", "a", n, "failed", "b") for n, s in enumerate("ab")]},
            'budget "b"',
        ),
        ({"edges": [Edge("a", "x", "a", budget="b")]}, "limit"),
        (
            {"groups": [Group("g", ["a"])], "edges": [Edge("a", "x", "b", 1, "failed", per="g")]},
            '"g"',
        ),
        ({"groups": [Group("g", ["a"])], "edges": [Edge("b", "x", "g")]}, '"g"'),
    ],
)
def test_a_bad_part_is_named(parts, says):
    with pytest.raises(SpecError, match=says):
        spec_with(**parts)


@pytest.mark.parametrize("bad", [0, -1, math.nan, "5"])
def test_a_bad_heartbeat_is_named(bad):
    with pytest.raises(SpecError, match=r'"a".*heartbeat'):
        Spec("x", "a", [State("a", 1, heartbeat=bad), *ENDS], EXITS)


def test_a_heartbeat_bounds_nothing():
    spec = Spec("x", "a", [State("a", heartbeat=5), *ENDS], [Edge("a", "go", "done"), *EXITS])
    assert [found.rule for found in verify(spec).violations] == ["no_deadline"]
    assert verify(attrs.evolve(spec, deadline=60)).worst_case == 60


def test_one_cause_is_reported_once_with_a_path_and_a_way_out():
    [found] = verify(spec_with([Group("g", ["a", "b"], 5, "late")])).violations
    assert (found.rule, found.states, found.trace) == ("no_group_exit", ("a", "b"), ())
    assert 'Add one from "g" to a state outside' in found.message


def test_warnings_leave_a_spec_safe():
    states = [State("a"), State("tidying"), *ENDS]
    edges = [Edge("a", "again", "a"), Edge("a", "go", "done"), Edge("a", "undo", "tidying")]
    proof = verify(Spec("x", "a", states, [*edges, *EXITS], deadline=60))
    assert (proof.ok, proof.worst_case) == (True, 60)
    assert [(w.rule, w.trace) for w in proof.warnings] == [
        ("timed_cycle", ()),
        ("dead_end", ("undo",)),
    ]


@pytest.mark.parametrize("size", [1, 10])
def test_a_large_nested_spec_is_proved(size):
    proof = verify(nested(size))
    assert proof.ok
    assert 0 < proof.worst_case < math.inf


@pytest.mark.parametrize("spec", [PIPELINE, *BUILT_IN.values()], ids=lambda spec: spec.name)
def test_every_event_and_group_is_in_the_picture(spec):
    text = " ".join(re.findall(r"<text[^>]*>([^<]*)", diagram(spec, "svg")))
    words = {*re.findall(r"\w+", text)}
    assert words >= {edge.event for edge in spec.edges} | {group.name for group in spec.groups}


def test_a_group_is_drawn_as_a_box_with_its_clock():
    assert re.search(r'state "attempt .*30m.*too_slow.*" as \w+ \{', diagram(PIPELINE))
    assert "2h" in diagram(PIPELINE, "dot")


def test_an_exported_machine_keeps_shared_and_cleared_counts():
    machine, at = PIPELINE.to_transitions(), PIPELINE.start()
    lap = ["coded", "revise", "coded", "revise", "exception", "timeout"]
    for event in ["planned", "approve", *lap * 3, "owner_lost"]:
        machine.trigger(event)
        at = PIPELINE.step(at, event)
        assert (machine.state, machine.state_used) == (at.state, at.used)
    assert at.state == "failed"


@add_state_features(Timeout)
class Timed(HierarchicalMachine):
    pass


def test_a_parent_with_a_timeout_becomes_a_group():
    parent = {"name": "try", "children": ["a", "b"], "initial": "a"}
    machine = Timed(
        states=[parent | {"timeout": 30, "on_timeout": "to_failed"}, "done", "failed"],
        transitions=[["go", "try_a", "try_b"], ["go", "try_b", "done"], ["error", "try", "failed"]],
        initial="try",
    )
    outcomes = {"done": "success", "failed": "failure"}
    spec = Spec.from_transitions(machine, outcomes, deadline=100, events={"error": "fail"})
    assert [(g.name, g.states, g.deadline) for g in spec.groups] == [
        ("try", ("try_a", "try_b"), 30)
    ]
    assert (verify(spec).worst_case, spec.deadline) == (30, 100)


def test_an_outcome_goes_on_the_enum_member_that_was_named():
    deploy, rollback = IntEnum("Deploy", "START DONE"), IntEnum("Rollback", "START DONE")
    machine = HierarchicalMachine(
        states=[
            {"name": n, "children": e} for n, e in (("rollback", rollback), ("deploy", deploy))
        ],
        transitions=[["go", "deploy_START", "deploy_DONE"]],
        initial="deploy_START",
        model=None,
    )
    spec = Spec.from_transitions(machine, {deploy.DONE: "success"})
    assert [state.name for state in spec.states if state.outcome] == ["deploy_DONE"]


def test_a_member_of_a_string_enum_finds_its_state_and_a_shared_edge_is_drawn_once():
    names = StrEnum("S", "A B C DONE FAILED")
    steps = [["go", names.A, names.DONE], ["fail", "*", names.FAILED]]
    outcomes = {names.DONE: "success", names.FAILED: "failure"}
    spec = Spec.from_transitions(
        Machine(states=names, transitions=steps, initial=names.A), outcomes
    )
    assert spec.step(spec.start(), "go").state == spec.state(names.DONE).name
    assert diagram(spec).count("fail →") == 1
