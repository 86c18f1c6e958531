"""What a spec refuses in a state's `defer` and `each`, and in its requirements."""

import attrs
import pytest

from mam_fsm import Edge, Require, SpecError, State
from mam_fsm.machine.table import MAX_REQUIRES
from tests.machine.samples import chain

LINE = chain(["write", "test", "merge"])


def with_first(requires=(), edges=(), **fields):
    states = [State("write", 1, **fields), *LINE.states[1:]]
    return attrs.evolve(LINE, states=states, edges=[*LINE.edges, *edges], requires=requires)


def refusal(**options):
    with pytest.raises(SpecError) as raised:
        with_first(**options)
    return str(raised.value).removeprefix('spec "test": ')


@pytest.mark.parametrize(
    ("event", "why"),
    [
        ("merg", 'no edge has that event; did you mean "merge"?'),
        ("fail", "the library sends that event itself, and it cannot wait"),
        ("cancel", "the library sends that event itself, and it cannot wait"),
        ("test", "it is required, and one that came early would vouch for later work"),
        ("write", "the state has an edge for it; remove one of the two"),
    ],
)
def test_an_event_that_cannot_wait_is_refused_with_the_cause(event, why):
    said = refusal(defer=["merge", event], requires=[Require("test")])
    assert said == f'state "write" cannot defer "{event}": {why}'


def test_a_state_does_not_inherit_an_edge_for_what_it_defers():
    spec = with_first(defer=["merge", "close"], edges=[Edge("*", "close", "failed")])
    assert ["close" in spec.events(state) for state in ("write", "test")] == [False, True]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"each": LINE}, "each needs most: how many children one visit may run"),
        ({"most": 2}, "each must be the children's Spec, not None"),
        ({"each": "x", "most": 2}, 'each must be the children\'s Spec, not "x"'),
        ({"each": LINE, "most": 0}, "most must be a whole number from 1 to 10,000, not 0"),
        ({"each": LINE, "most": 10_001}, "most must be a whole number from 1 to 10,000, not 10001"),
        ({"defer": 5}, "defer must be a list of events, not 5"),
    ],
)
def test_bad_children_or_deferrals_are_refused_with_the_cause(fields, why):
    assert refusal(**fields) == f'state "write": {why}'


def test_a_terminal_state_defers_nothing():
    with pytest.raises(SpecError, match="a terminal state is never left; remove its defer"):
        attrs.evolve(LINE, states=[*LINE.states, State("end", outcome="failure", defer=["test"])])


def test_children_nest_eight_deep_and_no_deeper():
    spec = chain(["write"])
    for _ in range(8):
        spec = with_first(each=spec, most=1)
    assert refusal(each=spec, most=1) == "children can nest 8 deep at most"


def test_a_spec_may_have_the_most_requirements_and_the_fewest_children():
    spec = with_first(each=LINE, most=1, requires=[Require("test")] * MAX_REQUIRES)
    assert (spec.state("write").most, len(spec.requires)) == (1, MAX_REQUIRES)


@pytest.mark.parametrize(
    ("requirement", "words"),
    [
        ("merge", 'each of its requires must be a Require(...), not "merge"'),
        (Require("merge", "writ"), 'the requirement "merge": since "writ" is not a state or a'),
        (Require("merge", "done"), 'the requirement "merge": since "done" is terminal'),
    ],
)
def test_a_bad_requirement_after_a_good_one_is_named(requirement, words):
    assert refusal(requires=[Require("test"), requirement]).startswith(words)
