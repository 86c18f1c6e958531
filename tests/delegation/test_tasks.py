"""A job runs the whole of its own task, and keeps its user's data."""

import pytest

from mam_fsm import BadInput, InvalidTransition, JobExists, Report, delegate, unattended_lifecycle


def done(turn):
    return Report("done")


@pytest.mark.parametrize("spec", [None, unattended_lifecycle()])
def test_a_retry_gets_the_whole_of_a_long_task_and_all_of_the_users_data(reg, spec):
    task, prompts = "\n".join(f"requirement {n}: {'x' * 80}" for n in range(300)), []
    data = {"commit": "mine", "changed": True}
    delegate(reg, task, worker=lambda turn: Report("failed"), id="j", data=data, spec=spec)
    again = reg.retry("j")
    assert data.items() <= again.data.items()

    def worker(turn):
        prompts.append(turn.prompt)
        return Report("done")

    assert delegate(reg, again.data["task"], worker=worker, id=again.id).state == "completed"
    assert prompts == [task]


@pytest.mark.parametrize("key", ["task", "result"])
def test_data_that_would_be_overwritten_is_refused_before_there_is_a_job(reg, key):
    with pytest.raises(BadInput, match=f'the key "{key}"'):
        delegate(reg, "T", worker=done, data={key: "mine"})
    assert reg.jobs() == []


@pytest.mark.parametrize("spec", [None, unattended_lifecycle()])
def test_an_id_with_another_task_is_refused_whether_it_waits_or_has_ended(reg, spec):
    reg.create(spec, id="j", data={"task": "Old"})
    with pytest.raises(JobExists, match="its task is 'Old'"):
        delegate(reg, "New", worker=done, id="j", spec=spec)
    assert (reg.get("j").state, reg.get("j").owned) == ("pending", False)
    assert delegate(reg, "Old", worker=done, id="j", spec=spec).state == "completed"
    with pytest.raises(JobExists):
        delegate(reg, "New", worker=done, id="j", spec=spec)


def test_an_id_that_lacks_a_given_tie_is_refused(reg):
    reg.create(id="other")
    reg.create(id="j")
    with pytest.raises(JobExists, match="does not need other"):
        delegate(reg, "T", worker=done, id="j", needs=["other"])
    with pytest.raises(JobExists, match="is no child of other"):
        reg.job(id="j", adopt=True, parent="other").__enter__()
    assert delegate(reg, "T", worker=done, id="j").data["task"] == "T"


def test_prune_keeps_what_a_recent_failure_needs_so_its_retry_still_waits(timed, clock):
    timed.create(unattended_lifecycle(), id="first")
    timed.send("first", "fail")
    clock.advance(100)
    timed.create(id="second", needs=["first"])
    assert timed.prune(50) == 0
    with pytest.raises(InvalidTransition, match="retry that first"):
        timed.retry("second")
    assert (timed.retry("first").id,) == timed.retry("second").needs


def test_several_validators_are_a_list_of_commands(reg):
    job = delegate(reg, "T", worker=done, validate=[["false"], ["true"]], max_rounds=1)
    assert job.reason == "limit"
    assert delegate(reg, "T", worker=done, validate=[["true"], ["true"]]).state == "completed"
    with pytest.raises(BadInput):
        delegate(reg, "T", worker=done, validate=["true", ["false"]])


def test_prune_keeps_the_objections_of_a_retry_that_never_started(timed, clock):
    objects, prompts = [lambda turn: Report("revise", "Add a test.")], []
    delegate(timed, "T", worker=done, reviewers=objects, max_rounds=1, id="j")
    clock.advance(100)
    timed.cancel(timed.retry("j").id)
    timed.prune(50)
    again = timed.retry("j-r1")
    delegate(
        timed,
        "T",
        worker=lambda turn: prompts.append(turn.prompt) or done(turn),
        reviewers=[lambda turn: Report("approve")],
        id=again.id,
    )
    assert "Add a test." in prompts[0]


def test_a_callback_that_would_never_run_is_refused_before_there_is_a_job(reg):
    async def on_start(job):
        pass

    for wrong in (on_start, "hi"):
        with pytest.raises(BadInput, match="plain function"):
            delegate(reg, "T", worker=done, on_start=wrong)
    assert reg.jobs() == []
