"""What must hold between the jobs of a family, as checks on what a registry has stored."""


def broken_family_rules(jobs, histories):
    """Yield what is wrong. Both arguments are by id, and a parent is read before its children."""
    for job in jobs.values():
        parent = jobs.get(job.parent)
        if parent and parent.outcome and not job.outcome:
            yield f"{job.id} outlives its parent"
        if job.reason == "parent_ended" and not (parent and histories[parent.id][-1].outcome):
            yield f"{job.id} was cancelled for a parent that is live"
        starts = [step for step in histories[job.id] if step.outcome in (None, "success")]
        for needed in filter(None, map(jobs.get, job.needs)):
            good = [step.cursor for step in histories[needed.id] if step.outcome == "success"]
            if any(step.reason is None and not (good and good[0] < step.cursor) for step in starts):
                yield f"{job.id} started before {needed.id} had succeeded"
            if needed.outcome not in (None, "success") and not job.outcome:
                yield f"{job.id} waits for {needed.id}, which cannot succeed"


def assert_family_rules(reg):
    jobs = {job.id: job for job in reg.jobs()}
    assert list(broken_family_rules(jobs, {id: reg.history(id) for id in jobs})) == []
