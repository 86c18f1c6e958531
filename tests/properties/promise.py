"""The promise, as checks on what a registry has stored."""

from mam_fsm import verify
from tests.properties.model import ModelJob


def assert_ended_once_and_in_time(reg, id):
    job, history, spec = reg.get(id), reg.history(id), reg.spec(id)
    assert job.outcome is not None
    assert job.outcome == "success" or job.reason
    assert [row for row in history if row.outcome] == history[-1:]
    assert [row.version for row in history] == list(range(1, job.version + 1))
    assert (history[-1].at, history[-1].reason) == (job.entered_at, job.reason)
    assert (job.entered_at - job.created_at).total_seconds() <= verify(spec).worst_case
    assert not job.owned

    replayed = ModelJob(spec.to_dict(), now=0)
    for row in history:
        assert row.src == replayed.state
        if row.event == "owner_lost" and replayed.can_be_taken_over():
            replayed.take_over(at=0)
        else:
            replayed.take(row.event, at=0)
        assert row.dst == replayed.state
    assert (replayed.state, replayed.outcome) == (job.state, job.outcome)
