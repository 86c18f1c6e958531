import copy
import enum
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import attrs
import orjson
import pytest

from mam_fsm import Edge, InvalidTransition, Position, Spec, SpecError, State
from mam_fsm.machine import spec as spec_module
from tests.machine.samples import AWKWARD_NAMES, DEPLOY, chain, machine, replay


@pytest.fixture
def deploy():
    """A copy with nothing cached."""
    return copy.copy(DEPLOY)


def test_a_run_starts_live_and_ends_with_an_outcome(deploy):
    assert deploy.start() == Position("queued", None, ())
    assert replay(deploy, ["start", "healthy"]) == Position("live", "success", ())


def test_a_limit_sends_later_uses_to_otherwise(deploy):
    rolling = replay(deploy, ["start"])
    at = replay(deploy, ["retry", "retry"], rolling)
    assert at == Position("rolling", None, (("rolling", "retry", 2),))
    assert not deploy.exhausted(rolling, "retry")
    assert deploy.exhausted(at, "retry")
    assert not deploy.exhausted(at, "healthy")
    assert deploy.step(at, "retry") == Position("failed", "failure", at.used)


def test_a_limit_of_zero_goes_straight_to_otherwise():
    spec = machine({"a": 1}, ("a", "go", "done", 0, "failed"))
    assert replay(spec, ["go"]) == Position("failed", "failure", ())


def test_a_shared_limit_is_counted_for_each_state_in_one_order():
    spec = machine({"b": 1, "a": 1}, ("*", "go", "a", 1, "failed"))
    assert replay(spec, ["go", "go"]) == Position("a", None, (("a", "go", 1), ("b", "go", 1)))


def test_own_edges_come_first_and_beat_shared_ones():
    spec = machine({"a": 1, "b": 1}, ("*", "x", "b"), ("a", "fail", "b"), ("a", "go", "done"))
    assert spec.events("a") == ("fail", "go", "x", "timeout")
    assert spec.events("done") == ()
    assert replay(spec, ["fail"]).state == "b"
    assert replay(spec, ["fail", "fail"]).state == "failed"


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (["healthy"], 'cannot "healthy" while queued; allowed here: start, timeout, fail'),
        (["fail", "fail"], 'cannot "fail" while failed; allowed here: nothing'),
        ([["start"]], "cannot ['start'] while queued; allowed here: start, timeout, fail"),
    ],
)
def test_an_event_with_no_edge_names_those_allowed(deploy, events, message):
    with pytest.raises(InvalidTransition) as caught:
        replay(deploy, events)
    assert str(caught.value) == message


def test_what_is_not_a_position_of_this_spec_is_refused(deploy):
    with pytest.raises(SpecError, match=r'^expected a Position, as from .*, not "queued"$'):
        deploy.step("queued", "start")
    with pytest.raises(SpecError, match=r'^spec "deploy": "queue" is not a state; did you mean'):
        deploy.step(Position("queue", None, ()), "start")
    with pytest.raises(SpecError, match="is not a state"):
        deploy.state(["queued"])


def test_names_never_collide_with_those_of_transitions():
    spec = chain(AWKWARD_NAMES)
    at = spec.start()
    for name in AWKWARD_NAMES:
        assert at.state == name
        at = spec.step(at, name)
    assert at.outcome == "success"


def test_string_enums_become_plain_text():
    word = enum.Enum("Word", {"A": "a", "GO": "go", "Z": "z", "OK": "success"}, type=str)
    states = [State(word.A, 1), State(word.Z, outcome=word.OK)]
    spec = Spec(word.A, word.A, states, [Edge(word.A, word.GO, word.Z, 1, word.Z)])
    assert "Word" not in repr(spec)
    assert "Word" not in repr(spec.step(spec.start(), word.GO))
    assert "Word" not in repr(spec.position(word.A, [(word.A, word.GO, 1)]))


def test_a_spec_is_a_frozen_value(deploy):
    replay(deploy, ["start"])
    for twin in (DEPLOY, pickle.loads(pickle.dumps(deploy)), copy.deepcopy(deploy)):
        assert {deploy: "found"}[twin] == "found"
    assert attrs.evolve(deploy, initial="rolling") != deploy
    with pytest.raises(AttributeError):
        deploy.name = "other"


def test_a_position_survives_json_and_is_small(deploy):
    at = replay(deploy, ["start", "retry", "healthy"])
    assert {at: "found"}[deploy.position(*orjson.loads(orjson.dumps([at.state, at.used])))]
    assert sum(map(sys.getsizeof, [at, at.used, *at.used])) < 300


@pytest.mark.parametrize(
    "used",
    [
        [["rolling", "retry", 3]],
        [["rolling", "retry", 0]],
        [["rolling", "retry", True]],
        [["rolling", "retry", 1.0]],
        [["rolling", "healthy", 1]],
        [["rolling", "other", 1]],
        [["other", "retry", 1]],
        [["rolling", "retry", 1], ["rolling", "retry", 2]],
        [["rolling", "retry"]],
        ["rolling"],
    ],
)
def test_stored_counts_that_do_not_fit_are_refused(deploy, used):
    with pytest.raises(SpecError) as caught:
        deploy.position("rolling", used)
    assert str(caught.value).replace('"', "'") == (
        f"spec 'deploy': {used[-1]!r} does not fit: used holds one (state, event, count) "
        "for a limited edge, with a count from 1 to its limit"
    )


def test_stored_counts_must_be_a_list(deploy):
    with pytest.raises(SpecError, match=r"^used must be a list, not None$"):
        deploy.position("rolling", None)


def test_answers_are_cached_up_to_a_bound(deploy, monkeypatch):
    monkeypatch.setattr(spec_module, "_CACHED_STEPS", 2)
    first = replay(deploy, ["start"])
    replay(deploy, ["fail"])
    assert replay(deploy, ["start"]) is first
    replay(deploy, ["timeout"])
    assert replay(deploy, ["start"]) is not first


def test_threads_share_a_spec_while_its_cache_turns_over(monkeypatch):
    monkeypatch.setattr(spec_module, "_CACHED_STEPS", 3)
    spec = machine({"a": 1}, ("a", "go", "a", 100, "done"))
    with ThreadPoolExecutor(4) as pool:
        ends = list(pool.map(lambda n: replay(spec, ["go"] * n), range(94, 102)))
    assert [(at.state, at.used[0][2]) for at in ends] == [
        *(("a", n) for n in range(94, 101)),
        ("done", 100),
    ]


def test_a_run_that_starts_at_an_end_has_its_outcome():
    assert Spec("x", "done", [State("done", outcome="success")], []).start().outcome == "success"
