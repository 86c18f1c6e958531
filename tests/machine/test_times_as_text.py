import json

import pytest

from mam_fsm import Spec, SpecError


def with_times(job, group, state, heartbeat):
    return Spec.from_dict(
        {
            "name": "build",
            "initial": "working",
            "deadline": job,
            "states": [
                {"name": "working", "deadline": state, "heartbeat": heartbeat},
                {"name": "built", "outcome": "success"},
            ],
            "groups": [{"name": "attempt", "states": ["working"], "deadline": group}],
            "edges": [{"src": "working", "event": "pass", "dst": "built"}],
        }
    )


def test_every_time_may_be_text_and_is_stored_as_its_number():
    written, plain = with_times("1d", "1h 30m", "15m", "1.5s"), with_times(86400, 5400, 900, 1.5)
    assert json.dumps(written.to_dict()) == json.dumps(plain.to_dict())


def test_a_time_that_is_in_doubt_is_refused_with_its_place():
    with pytest.raises(SpecError, match=r'the deadline of groups\[0\]: "1h30" is not a time'):
        with_times(1, "1h30", 1, 1)


def test_a_number_is_not_read_as_text():
    stored = with_times(1e-05, 1, 1, 1).to_dict()
    stored["states"][0]["backoff"] = [1e-05, "1m"]
    spec = Spec.from_dict(stored)
    assert (spec.deadline, spec.state("working").backoff) == (1e-05, (1e-05, 60))


def test_a_childs_times_may_be_text_too():
    child = with_times(60, 1, 1, 1)
    stored = child.to_dict()
    stored["states"][0] |= {"each": child.to_dict() | {"deadline": "1m"}, "most": 2}
    parent = Spec.from_dict(stored)
    assert parent.state("working").each == child
    assert parent.to_dict()["states"][0] == stored["states"][0] | {"each": child.to_dict()}
    stored["states"][0]["each"]["deadline"] = "1h30"
    with pytest.raises(SpecError, match=r'the children of states\[0\]: .*"1h30" is not a time'):
        Spec.from_dict(stored)
