"""What a spec says about deaths and faults: `takeovers`, `backoff` and the event `fault`."""

import json
import tomllib

import attrs
import pytest

from mam_fsm import Edge, Spec, SpecError, State, verify


def resting(rest=None, edges=(), **options):
    return Spec(
        "resting",
        "working",
        [
            State("working", deadline=10),
            rest or State("resting", deadline=50, backoff=(1, 8)),
            State("done", outcome="success"),
            State("failed", outcome="failure"),
        ],
        [
            Edge("working", "finish", "done"),
            Edge("working", "fault", "resting", limit=2, otherwise="failed"),
            Edge("working", "timeout", "failed"),
            Edge("resting", "timeout", "working"),
            Edge("*", "fail", "failed"),
            *edges,
        ],
        **options,
    )


def rules(spec):
    return [(found.rule, found.state) for found in verify(spec).violations]


def test_only_deadlines_count_in_the_proof():
    assert verify(resting()).worst_case == 3 * 10 + 2 * 50
    assert rules(resting(State("resting", backoff=(1, 8)))) == [("no_deadline", "resting")]


def test_a_backoff_needs_an_edge_for_its_timeout():
    spec = resting(State("resting", backoff=(1, 8)), deadline=99)
    assert verify(spec)
    edges = [edge for edge in spec.edges if edge.src != "resting"]
    assert rules(attrs.evolve(spec, edges=edges)) == [("no_deadline", "resting")]


def test_a_fault_may_not_lead_straight_to_a_success():
    spec = resting(edges=[Edge("resting", "fault", "failed", limit=1, otherwise="done")])
    assert rules(spec) == [("silent_success", "resting")]
    assert "counts a fault" in verify(spec).violations[0].message


def test_with_takeovers_a_job_can_last_until_its_deadline():
    assert verify(resting(deadline=1000)).worst_case == 130
    proof = verify(resting(deadline=1000, takeovers=1))
    assert (proof.worst_case, proof.exact, proof.worst_run) == (1000, True, ("fail",))


def test_takeovers_that_no_state_can_use_make_the_deadline_only_an_upper_bound():
    proof = verify(resting(edges=[Edge("*", "owner_lost", "failed")], deadline=1000, takeovers=1))
    assert (proof.worst_case, proof.exact) == (1000, False)


@pytest.mark.parametrize(
    "backoff", [5, (5,), (1, 2, 3), (0, 1), (-1, 1), (9, 3), (1, None), (True, 2), "1s", ("a", 2)]
)
def test_a_bad_backoff_is_refused(backoff):
    with pytest.raises(SpecError, match=r'state "resting": .*backoff'):
        resting(State("resting", deadline=50, backoff=backoff))


@pytest.mark.parametrize(
    ("backoff", "words"),
    [
        ((5,), "backoff must be two times, (first, most), not (5,)"),
        ((0, 1), ": each time of backoff must"),
        ((9, 3), "so (9, 3) is the wrong way round"),
    ],
)
def test_the_refusal_of_a_backoff_says_what_is_wrong(backoff, words):
    with pytest.raises(SpecError) as refusal:
        resting(State("resting", deadline=50, backoff=backoff))
    assert words in str(refusal.value)


def test_the_refusal_of_takeovers_says_what_is_wrong():
    with pytest.raises(SpecError, match='"resting": takeovers must be'):
        resting(takeovers=-1, deadline=99)
    why = "the only clock that runs while a job waits for its next owner"
    with pytest.raises(SpecError, match=f": takeovers needs the job's deadline, {why}$"):
        resting(takeovers=1)


def test_a_backoff_may_stay_the_same():
    assert not rules(resting(State("resting", deadline=50, backoff=(5, 5))))


def test_a_terminal_state_has_no_backoff():
    with pytest.raises(SpecError, match="remove its backoff"):
        resting(State("resting", outcome="failure", backoff=(1, 2)))


@pytest.mark.parametrize("takeovers", [-1, 1.5, True, "2", None, 10**9])
def test_bad_takeovers_are_refused(takeovers):
    with pytest.raises(SpecError, match="takeovers"):
        resting(deadline=99, takeovers=takeovers)


def test_takeovers_need_the_jobs_deadline():
    with pytest.raises(SpecError, match="takeovers needs the job's deadline"):
        resting(takeovers=1)


def test_both_go_through_plain_data():
    spec = resting(deadline=99, takeovers=2)
    data = spec.to_dict()
    assert data == json.loads(json.dumps(data))
    assert Spec.from_dict(data) == spec
    data["states"][1] = tomllib.loads('name = "resting"\ndeadline = 50\nbackoff = ["1s", 8.0]')
    assert Spec.from_dict(data).to_dict() == spec.to_dict()
