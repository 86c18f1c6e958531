"""A malformed spec is refused with a message that says where, and what to do."""

import math

import orjson
import pytest

from mam_fsm import Edge, Spec, SpecError, State
from mam_fsm.machine import table
from tests.machine.samples import AWKWARD_NAMES, DEPLOY, ENDS, chain

TEXT = "must be non-empty text with no NUL or lone surrogate, not"
SECONDS = "deadline must be a number of seconds, 0 or more and at most 315,576,000, not"
LIMIT = "limit must be a whole number from 0 to 10,000, not"
UNKNOWN = '"dome" is not a state; did you mean "done"?'


def refusal(build, *args):
    with pytest.raises(SpecError) as caught:
        build(*args)
    return str(caught.value)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("a", 'each of its states must be a State(...), not "a"'),
        (State(""), f'a state\'s name {TEXT} ""'),
        (State(3), f"a state's name {TEXT} 3"),
        (State("a\0"), f'a state\'s name {TEXT} "a\\x00"'),
        (State("\ud800"), f'a state\'s name {TEXT} "\\ud800"'),
        (State("done"), 'two states are named "done"; rename or remove one'),
        (State("*"), 'state "*": in an edge that name means every live state; choose another'),
        (State("a", doc=1), 'state "a": doc must be text with no NUL or lone surrogate, not 1'),
        (
            State("a", outcome="Success"),
            'state "a": "Success" is not an outcome; did you mean "success"?',
        ),
        (State("a", -1), f'state "a": {SECONDS} -1'),
        (State("a", 315_576_000.5), f'state "a": {SECONDS} 315576000.5'),
        (State("a", math.nan), f'state "a": {SECONDS} nan'),
        (State("a", math.inf), f'state "a": {SECONDS} inf'),
        (State("a", True), f'state "a": {SECONDS} True'),
        (State("a", "60"), f"state \"a\": {SECONDS} '60'"),
        (
            State("a", 1, "failure"),
            'state "a": a terminal state is never left; remove its deadline or its outcome',
        ),
    ],
)
def test_a_malformed_state_is_refused(state, message):
    assert refusal(Spec, "x", "done", [*ENDS, state], []) == f'spec "x": {message}'


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        (Edge("a", "", "done"), f'its event {TEXT} ""'),
        (Edge("dome", "e", "a"), f"src {UNKNOWN}"),
        (Edge("a", "e", "dome"), f"dst {UNKNOWN}"),
        (Edge("a", "e", ["x"]), "dst ['x'] is not a state; known: a, done, failed"),
        (Edge("a", "e", "a", 1, "dome"), f"otherwise {UNKNOWN}"),
        (Edge("done", "e", "a"), "a terminal state is never left; remove the edge or the outcome"),
        (Edge("a", "go", "a"), "there are two such edges; make each choice an event of its own"),
        (Edge("*", "go", "a"), "there are two such edges; make each choice an event of its own"),
        (Edge("a", "e", "a", 1), "limit needs otherwise: the state to go to once it is used up"),
        (Edge("a", "e", "a", None, "a"), "otherwise needs limit: how many uses go to dst first"),
        (Edge("a", "e", "a", -1, "a"), f"{LIMIT} -1"),
        (Edge("a", "e", "a", 10_001, "a"), f"{LIMIT} 10001"),
        (Edge("a", "e", "a", 1.5, "a"), f"{LIMIT} 1.5"),
        (Edge("a", "e", "a", True, "a"), f"{LIMIT} True"),
    ],
)
def test_a_malformed_edge_is_refused(edge, message):
    edges = [Edge("a", "go", "done"), Edge("*", "go", "done"), edge]
    assert refusal(Spec, "x", "a", [State("a"), *ENDS], edges) == (
        f'spec "x": edge "{edge.event}" from "{edge.src}": {message}'
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, "done", ENDS, []), f"a spec's name {TEXT} None"),
        (("x", "dome", ENDS, []), f'spec "x": initial {UNKNOWN}'),
        (("x", "done", [], []), 'spec "x": it must have 1 to 10,000 states, not 0'),
        (("x", "done", "done", []), 'a spec\'s states must be a list, not "done"'),
        (("x", "done", ENDS, {}), "a spec's edges must be a list, not {}"),
        (("x", "done", ENDS, [1]), 'spec "x": each of its edges must be an Edge(...), not 1'),
    ],
)
def test_a_malformed_spec_is_refused(arguments, message):
    assert refusal(Spec, *arguments) == message


def test_values_at_the_limits_are_accepted(monkeypatch):
    monkeypatch.setattr(table, "MAX_STATES", 2)
    states = [State("a", 315_576_000), State("b", 0)]
    spec = Spec("x", "a", iter(states), iter([Edge("a", "go", "b", 10_000, "b")]))
    assert spec.states == tuple(states)
    assert "1 to 2 states, not 3" in refusal(Spec, "x", "a", [*states, State("c")], [])


def test_long_or_unseen_text_is_shortened_and_spelled_out_in_a_message():
    assert f'"{"x" * 200}" is not' in refusal(DEPLOY.state, "x" * 200)
    assert f'"{"x" * 199}…" is not' in refusal(DEPLOY.state, "x" * 201)
    assert f" {'1' * 79}… is not" in refusal(DEPLOY.state, int("1" * 81))
    assert '"é\\x1b\\n" is not' in refusal(DEPLOY.state, "é\x1b\n")
    assert '"a\u200c\u200db" is not' in refusal(DEPLOY.state, "a\u200c\u200db")


def test_plain_data_is_keyed_as_the_arguments_without_defaults():
    states = [State("a", 60.0, doc="Waiting."), State("b", 0.5), State("c", 0), ENDS[0]]
    spec = Spec("x", "a", states, [Edge("a", "go", "b", 0.0, "done"), Edge("*", "end", "done")])
    assert orjson.dumps(spec.to_dict()).decode() == (
        '{"name":"x","initial":"a","states":[{"name":"a","deadline":60,"doc":"Waiting."},'
        '{"name":"b","deadline":0.5},{"name":"c","deadline":0},'
        '{"name":"done","outcome":"success"}],'
        '"edges":[{"src":"a","event":"go","dst":"b","limit":0,"otherwise":"done"},'
        '{"src":"*","event":"end","dst":"done"}]}'
    )


@pytest.mark.parametrize("spec", [DEPLOY, chain(AWKWARD_NAMES)], ids=["deploy", "awkward"])
def test_a_spec_survives_json(spec):
    assert Spec.from_dict(orjson.loads(orjson.dumps(spec.to_dict()))) == spec


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Edges": []}, 'a spec has an unknown key "Edges"; did you mean "edges"?'),
        ({"states": {"a": {}}}, "states must be a list, not {'a': {}}"),
        ({"edges": [["a"]]}, "edges[0] must be an object with src, event, dst, not ['a']"),
        ({"edges": [{"src": "a", "dst": "a"}]}, 'edges[0] lacks the key "event"'),
        (
            {"states": [{"name": "a"}, {"name": "b", "dealine": 1}]},
            'states[1] has an unknown key "dealine"; did you mean "deadline"?',
        ),
    ],
)
def test_malformed_plain_data_is_refused(change, message):
    assert refusal(Spec.from_dict, DEPLOY.to_dict() | change) == message


def test_plain_data_must_be_a_whole_object():
    assert refusal(Spec.from_dict, {"name": "x"}) == 'a spec lacks the key "initial"'
    assert refusal(Spec.from_dict, "{}").startswith("a spec must be an object with name, initial")
