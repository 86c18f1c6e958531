import enum
from functools import partial

import pytest
from transitions import Machine
from transitions.extensions import HierarchicalMachine
from transitions.extensions.states import Retry, Timeout, add_state_features

from mam_fsm import Spec, SpecError, State, verify

OUTCOMES = {"done": "success", "failed": "failure"}


@add_state_features(Timeout, Retry)
class Timed(Machine):
    pass


@add_state_features(Timeout)
class Nested(HierarchicalMachine):
    pass


def build(states, transitions, kind=Timed, initial="a", **options):
    states = [*states, "done", "failed"]
    return kind(states=states, transitions=transitions, initial=initial, **options)


def read(*args, **options):
    return Spec.from_transitions(build(*args, **options), OUTCOMES)


def edges(spec):
    return {(edge.src, edge.event, edge.dst) for edge in spec.edges}


def timed(on_timeout):
    return {"name": "a", "timeout": 5, "on_timeout": on_timeout}


def test_a_plain_machine_can_be_verified():
    transitions = [["go", "a", "b"], ["go", "b", "done"], ["fail", "*", "failed"]]
    machine = build(["a", "b"], [*transitions, ["timeout", ["a", "b"], "failed"]], Machine)
    spec = Spec.from_transitions(machine, OUTCOMES, deadlines={"a": 1, "b": 2})
    assert (spec.name, spec.events("a")) == ("machine", ("go", "fail", "timeout"))
    assert verify(spec).worst_case == 3
    assert machine.state == "a"
    assert verify(Spec.from_transitions(machine, OUTCOMES)).violations[0].rule == "no_deadline"


@pytest.mark.parametrize("options", [{}, {"model_attribute": "at"}, {"auto_transitions": False}])
def test_auto_transitions_are_left_out_but_not_triggers_that_look_like_them(options):
    spec = read(["a"], [["to_do", "a", "done"], ["failed", "a", "failed"]], **options)
    assert spec.events("a") == ("to_do", "failed")


def test_a_written_to_trigger_is_kept_when_there_are_no_auto_transitions():
    spec = read(["a"], [["to_done", "a", "done"]], auto_transitions=False)
    assert spec.events("a") == ("to_done",)


def test_each_conditional_branch_is_an_event_of_its_own():
    def branch(dest, **conditions):
        return {"trigger": "go", "source": "a", "dest": dest, **conditions}

    transitions = [
        branch("done", conditions="green", unless=callable),
        *(branch(dest, conditions=partial(bool)) for dest in ("done", "a", "failed")),
        branch("="),
        branch("failed"),
    ]
    assert edges(read(["a"], transitions)) == {
        ("a", "go if green and not callable", "done"),
        ("a", "go if partial", "done"),
        ("a", "go if partial #2", "a"),
        ("a", "go if partial #3", "failed"),
        ("a", "go", "a"),
    }


def test_an_internal_transition_is_no_step():
    assert read(["a"], [["ping", ["a", "done"], None], ["ping", "a", "done"]]).edges == ()


def test_a_wildcard_does_not_leave_a_terminal_state():
    spec = read(["a"], [["stay", "*", "="], ["fail", "*", "failed"]])
    assert edges(spec) == {("a", "stay", "a"), ("a", "fail", "failed")}


@pytest.mark.parametrize("on_timeout", ["expire", "to_failed", [print, "log", "expire"]])
def test_a_timeout_state_gives_a_deadline_and_a_timeout_edge(on_timeout):
    spec = read([timed(on_timeout), "b"], [["expire", "a", "failed"]])
    assert spec.states[:2] == (State("a", 5), State("b"))
    assert edges(spec) == {("a", "expire", "failed"), ("a", "timeout", "failed")}


def test_a_timer_that_calls_unknown_code_is_not_taken_to_end_the_wait():
    assert read([timed("log")], []).events("a") == ()


def test_given_deadlines_beat_timeout_states():
    machine = build([timed("timeout")], [["timeout", "a", "failed"]])
    assert Spec.from_transitions(machine, OUTCOMES, {"a": 9}).state("a").deadline == 9


@pytest.mark.parametrize("kind", [Machine, HierarchicalMachine])
def test_enum_states_go_by_their_names(kind):
    light = enum.Enum("Light", ["RED", "OFF"])
    machine = kind(states=light, initial=light.RED, transitions=[["go", light.RED, light.OFF]])
    spec = Spec.from_transitions(machine, {light.OFF: "success"}, {"RED": 1})
    assert spec.states == (State("RED", 1), State("OFF", outcome="success"))
    assert edges(spec) == {("RED", "go", "OFF")}


def test_a_child_goes_by_its_enum_member_or_its_full_name():
    step = enum.Enum("Step", ["X", "Y"])
    machine = build([{"name": "a", "children": step, "initial": step.X}, "b_z"], [], Nested)
    spec = Spec.from_transitions(machine, OUTCOMES, {step.X: 1, "a_Y": 2})
    assert (spec.initial, spec.states[:2]) == ("a_X", (State("a_X", 1), State("a_Y", 2)))
    with pytest.raises(SpecError, match='"z" is not a state'):
        Spec.from_transitions(machine, OUTCOMES, {"z": 1})
    with pytest.raises(SpecError, match=r"Other\.X: 1> is not a state"):
        Spec.from_transitions(machine, OUTCOMES, {enum.Enum("Other", ["X"]).X: 1})


def test_nested_states_are_flattened_to_what_the_machine_really_does():
    inner = {"name": "y", "children": ["p", {"name": "q", "final": True}], "initial": "p"}
    inner["transitions"] = [["go", "p", "q"]]
    outer = {"name": "a", "children": ["x", inner], "initial": "x"}
    outer["transitions"] = [["go", "x", "y"], ["back", "y", "x"]]
    bare = {"name": "b", "children": ["z"]}
    transitions = [["go", "a", "b"], ["go", "b", "b_z"], ["go", "b_z", "done"]]
    transitions += [["back", "b", "a"], ["back", "a_y_q", "done"], ["fail", "*", "failed"]]
    machine = build([outer, bare], transitions, Nested)
    spec = Spec.from_transitions(machine, OUTCOMES)
    live = [state.name for state in spec.states if not state.outcome]
    assert (spec.initial, live) == ("a_x", ["a_x", "a_y_p", "a_y_q", "b", "b_z"])

    really = set()
    for state in live:
        for trigger in ("go", "back", "fail"):
            machine.set_state(state)
            if machine.may_trigger(trigger) and machine.trigger(trigger):
                really.add((state, trigger, machine.state))
    assert edges(spec) == really


def test_a_parent_s_transition_does_not_leave_a_terminal_child():
    parent = {"name": "a", "children": ["x", "y"], "initial": "x"}
    machine = build([parent], [["stop", "a", "failed"]], Nested)
    spec = Spec.from_transitions(machine, OUTCOMES | {"a_y": "success"})
    assert edges(spec) == {("a_x", "stop", "failed")}


LEAVES = (
    '"go" leaves "done", but a state with an outcome is never left; '
    "remove the transition, or the state from outcomes"
)
PARALLEL = "has parallel states, but a run is in one state at a time"


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ("a", 'expected a transitions.Machine, not "a"'),
        (Machine(model=None, initial=None), "the machine has no initial state; give it one"),
        (build(["a"], [["go", "done", "a"]]), LEAVES),
        (build(["a"], [["go", ["a", "failed"], "="], ["go", "done", "a"]]), LEAVES),
        (build(["a"], [["go", ["a", "failed"], "failed"], ["go", "done", "="]]), LEAVES),
        (build([{"name": "a", "parallel": ["x", "y"]}], [], Nested), f'"a" {PARALLEL}'),
        (build(["a", "b"], [], Nested, ["a", "b"], model=None), f"the machine {PARALLEL}"),
        (
            build([{"name": "a", "final": True}], []),
            '"a" is final, so outcomes must say how it ends a run',
        ),
        (
            build([timed("to_done")], [["timeout", "a", "failed"]]),
            '"a" has two ways to time out, to "done" and to "failed"; keep one',
        ),
        (
            build([{"name": "a", "retries": 1, "on_failure": "to_failed"}], []),
            '"a" is a Retry state, whose count starts again at each visit; '
            "a spec counts per run, so write it as an Edge with a limit",
        ),
        (
            build(["a"], [["go", "a", "dome"]]),
            'spec "machine": edge "go" from "a": dst "dome" is not a state; did you mean "done"?',
        ),
    ],
)
def test_what_a_spec_cannot_hold_is_refused_by_name(machine, message):
    with pytest.raises(SpecError) as caught:
        Spec.from_transitions(machine, OUTCOMES)
    assert str(caught.value) == message


def test_outcomes_and_deadlines_must_name_states():
    machine = build(["a"], [])
    with pytest.raises(SpecError, match=r'^outcomes: "Done" is not a state; did you mean "done"'):
        Spec.from_transitions(machine, {"Done": "success"})
    with pytest.raises(SpecError, match=r"^deadlines must be a dict keyed by state, not 60$"):
        Spec.from_transitions(machine, OUTCOMES, 60)
    with pytest.raises(SpecError, match="remove its deadline or its outcome"):
        Spec.from_transitions(machine, OUTCOMES, {"done": 1})
