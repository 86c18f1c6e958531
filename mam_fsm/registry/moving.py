"""Moving a job to a state by the shortest legal way, for callers who do not know its events."""

from contextlib import suppress

from mam_fsm.errors import InvalidTransition, JobFinished, StaleVersion
from mam_fsm.registry.job import Job
from mam_fsm.registry.registry import Registry


def move_to(reg: Registry, id: str, goal: str, reason: str | None, detail: str | None) -> Job:
    """Send the events that lead to `goal`. Only the last one gets `reason` and `detail`."""
    while (job := reg.get(id)).state != goal:
        *first, last = _route(reg, job, goal)
        # If someone else moves the job meanwhile, the way is worked out again.
        with suppress(StaleVersion, JobFinished):
            for event in first:
                job = reg.send(id, event, version=job.version)
            return reg.send(id, last, reason, detail, version=job.version)
    return job


def _route(reg: Registry, job: Job, goal: str) -> tuple[str, ...]:
    spec = reg.spec(job.id)
    spec.state(goal)
    if job.outcome:
        why = f" ({job.reason})" if job.reason else ""
        raise JobFinished(f"job {job.id}: cannot become {goal}; it has ended as {job.state}{why}")
    at = spec.start()
    for row in reg.history(job.id)[: job.version]:
        at = spec.step(at, row.event)
    # An edge whose limit is used up can be as short, and would record "limit" as the reason.
    if spec.step(at, "fail").state == goal:
        return ("fail",)
    if route := spec.route(at, goal):
        return route
    raise InvalidTransition(f"job {job.id}: no events lead from {job.state} to {goal}")
