"""An outage or a rejected key pauses a job where its table can, and else is `agent_failed`."""

import attrs
import pytest

from mam_fsm import Edge, delegate, job_lifecycle, unattended_lifecycle
from mam_fsm.registry.rules import fault_event
from mam_fsm.running.handlers import misfit
from mam_fsm.specs import PROVIDER_FAULTS, is_lifecycle
from mam_fsm.testing import ScriptedAgent
from mam_fsm.testing.fakes import pass_deadline
from tests.running.test_run import events, reaches

pytestmark = pytest.mark.parametrize("fault", PROVIDER_FAULTS)


@pytest.mark.parametrize(
    ("role", "story"),
    [
        ("worker", "inject delivered {} timeout inject delivered review approve"),
        ("reviewer", "inject delivered review {} timeout approve"),
    ],
)
def test_it_pauses_with_backoff_and_spends_no_round(timed, clock, pool, fault, role, story):
    team = {"worker": ScriptedAgent(), "reviewer": ScriptedAgent()}
    team[role] = ScriptedAgent(fault, "yes")
    options = {"reviewers": [team["reviewer"]], "spec": unattended_lifecycle(1), "id": "j"}
    running = pool.submit(delegate, timed, "Go", worker=team["worker"], **options)
    paused = reaches(timed, "paused" if role == "worker" else "review_paused")
    assert (paused.reason, paused.deadline_at.timestamp() - clock.now) == (fault, 5)
    pass_deadline(clock, paused)
    assert running.result(30).state == "completed"
    assert events(timed) == story.format(fault)
    assert [(turn.round, turn.resumes) for turn in team[role].turns] == [(1, None), (1, "pause")]


def test_it_takes_its_own_edge_then_agent_failed_then_fault_then_fail(fault):
    base, order = job_lifecycle(), [fault, "agent_failed", "fault", "fail"]
    for n, expected in enumerate(order):
        edges = [Edge("running", event, "error") for event in order[n:-1]]
        spec = attrs.evolve(base, edges=[*base.edges, *edges])
        assert fault_event(spec, "running", fault) == expected


def test_a_table_with_no_edge_for_it_is_still_the_unattended_one(reg, fault):
    new = unattended_lifecycle()
    old = attrs.evolve(new, edges=[e for e in new.edges if e.event not in PROVIDER_FAULTS])
    assert is_lifecycle(old)
    assert misfit(new, old) is None
    job = delegate(reg, "Go", worker=ScriptedAgent(fault), spec=old)
    assert (job.state, job.reason) == ("error", fault)
