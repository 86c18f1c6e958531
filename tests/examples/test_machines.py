"""The example lifecycles. Each bound is worked out apart from `verify`."""

import runpy
from pathlib import Path

import attrs

from mam_fsm import Edge, diagram, verify

FOLDER = Path(__file__).parents[2] / "examples" / "machines"


def load(name, function):
    return runpy.run_path(str(FOLDER / f"{name}.py"))[function]


def test_an_activity_has_its_attempts_unless_schedule_to_close_comes_first():
    activity = load("temporal_activity", "activity")
    assert verify(activity()).worst_case == 3 * (60 + 300) + 2 * 100
    assert verify(activity(attempts=100)).worst_case == 3600


def test_an_airflow_task_that_gets_its_slots_at_once_is_bounded_by_its_tries(timed, clock):
    task = load("airflow_task", "task")()
    assert verify(task).worst_case == 14400  # nothing else bounds the wait for a slot
    job = timed.send(timed.create(task).id, "schedule")
    for _ in range(3):
        timed.send(job.id, "queue")
        clock.advance(599)
        timed.send(job.id, "start")
        clock.advance(1800 + 300)
    job = timed.get(job.id)
    assert (job.state, job.reason) == ("failed", "timeout")
    assert (job.entered_at - job.created_at).total_seconds() == 3 * (599 + 1800) + 2 * 300


def test_each_retrier_of_a_step_functions_task_has_its_own_count():
    proof = verify(load("step_functions_task", "workflow")())
    assert proof.worst_case == (1 + 2 + 3) * 300 + (2 + 3) * 30 + 120
    assert [(warning.rule, warning.state) for warning in proof.warnings] == [("dead_end", "Refund")]


def test_a_pull_request_pays_for_each_rework_and_cannot_skip_a_check():
    spec = load("pull_request", "pull_request")()
    proof = verify(spec)
    # The plan, 1 + 3 + 2 codings, 2 rebases, 1 + 2 + 2 reviews by two, and 2 takeovers of a review.
    assert (proof.worst_turns, proof.warnings) == (1 + 6 + 2 + 5 * 2 + 2 * 2, ())
    hasty = attrs.evolve(spec, edges=[*spec.edges, Edge("pushing", "trivial", "merging")])
    assert {violation.rule for violation in verify(hasty).violations} == {"skipped_check"}


def test_the_page_has_todays_diagrams():
    page = (FOLDER / "README.md").read_text("utf-8")
    specs = {
        "temporal_activity": "ACTIVITY",
        "airflow_task": "TASK",
        "step_functions_task": "WORKFLOW",
        "pull_request": "PULL_REQUEST",
    }
    assert all(diagram(load(name, spec)) in page for name, spec in specs.items())
