"""Parents of a hierarchical machine as groups, and triggers under new names."""

import pytest
from transitions.extensions import HierarchicalMachine

from mam_fsm import Group, Spec, SpecError
from tests.machine.samples import BOXED
from tests.machine.test_importing import OUTCOMES, Nested, build, edges, timed


def parent(name="p", children=("a", "b"), **more):
    first = children[0]
    initial = first if isinstance(first, str) else first["name"]
    return {"name": name, "children": list(children), "initial": initial, **more}


def read(states, transitions=(), kind=Nested, initial="p", outcomes=OUTCOMES, **options):
    return Spec.from_transitions(
        build(states, list(transitions), kind, initial), outcomes, **options
    )


@pytest.mark.parametrize(
    ("on_timeout", "events", "event"),
    [
        ("give_up", None, "give_up"),
        ("give_up", {"give_up": "late"}, "late"),
        ("to_failed", None, "p timeout"),
        ("unknown_code", None, "timeout"),
    ],
)
def test_a_parents_timer_sends_the_event_that_it_calls(on_timeout, events, event):
    states = [parent(timeout=30, on_timeout=on_timeout)]
    spec = read(states, [["give_up", "p", "failed"]], events=events)
    assert spec.groups == (Group("p", ["p_a", "p_b"], 30, event),)


def test_a_given_deadline_makes_a_group_and_beats_a_timer():
    plain = read([parent()], kind=HierarchicalMachine, deadlines={"p": 9})
    assert plain.groups == (Group("p", ["p_a", "p_b"], 9, "fail"),)
    assert read([parent(timeout=30, on_timeout="x")], deadlines={"p": 9}).groups[0].deadline == 9


def test_timed_parents_nest_and_others_make_no_group():
    inner = parent("q", ["b"], timeout=5, on_timeout="x")
    ended = parent("r", ["won"], timeout=5, on_timeout="x")
    states = [parent("p", ["a", inner], timeout=30, on_timeout="x"), ended, parent("untimed")]
    spec = read(states, outcomes=OUTCOMES | {"r_won": "success"})
    assert [(group.name, group.states) for group in spec.groups] == [
        ("p", ("p_a", "p_q")),
        ("p_q", ("p_q_b",)),
    ]


def test_a_parent_that_is_a_state_too_keeps_its_timer_for_the_group():
    states = [{"name": "p", "children": ["a"], "timeout": 30, "on_timeout": "x"}]
    assert read(states).state("p").deadline is None
    spec = read(states, deadlines={"p": 9})
    assert spec.groups == (Group("p (all)", ["p", "p_a"], 30, "timeout"),)
    assert spec.state("p").deadline == 9


def test_an_exported_machine_comes_back_with_its_groups_and_its_limits():
    spec = Spec.from_transitions(
        BOXED.to_transitions(), OUTCOMES, {"attempt": 60}, events={"flaky": "again"}
    )
    assert [(group.name, group.deadline) for group in spec.groups] == [
        ("release", None),
        ("attempt", 60),
        ("work", None),
    ]
    again = spec.table.edges["testing"]["again"]
    assert (again.limit, again.per) == (2, "attempt")


def test_a_timer_finds_its_trigger_under_a_new_name():
    machine = build([timed("give_up")], [["give_up", "a", "failed"]])
    spec = Spec.from_transitions(machine, OUTCOMES, events={"give_up": "fail"})
    assert edges(spec) == {("a", "fail", "failed"), ("a", "timeout", "failed")}


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (["error"], "events must be a dict keyed by trigger, not ['error']"),
        ({"eror": "fail"}, 'events: "eror" is not a trigger; did you mean "error"?'),
    ],
)
def test_only_a_trigger_can_be_renamed(events, message):
    with pytest.raises(SpecError) as refused:
        read([parent()], [["error", "p", "failed"]], events=events)
    assert str(refused.value) == message
