"""`run`: handlers, faults as events, waits, and answers that come too late."""

import signal
import subprocess
import threading
from enum import Enum
from typing import Literal

import attrs
import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    BadInput,
    InvalidTransition,
    JobOwned,
    Report,
    SpecError,
    Step,
    Usage,
    run,
)
from mam_fsm.running import runner
from tests.machine.samples import PIPELINE
from tests.support import python, until


def handlers(**own):
    plain = {"planning": "planned", "approval": "approve", "coding": "coded", "checking": "passed"}
    return (
        {state: lambda visit, event=event: event for state, event in plain.items()}
        | {"backoff": WAIT}
        | own
    )


def events(reg, id="j"):
    return " ".join(step.event for step in reg.history(id))


def reaches(reg, state, id="j"):
    return until(lambda: [job for job in reg.jobs(state) if job.id == id])[0]


def test_a_visit_knows_its_job_its_number_and_how_it_was_entered(reg):
    seen = []

    def code(visit):
        seen.append((visit.state, visit.number, visit.entered_by.detail, visit.job.data))
        return Step("coded", data={"tries": visit.number})

    def check(visit):
        return Step("revise", detail="Again") if visit.number == 1 else "passed"

    job = run(reg, PIPELINE, handlers(coding=code, checking=check), id="j", data={"task": "x"})
    assert (job.state, events(reg)) == ("merged", "planned approve coded revise coded passed")
    assert seen == [
        ("coding", 1, None, {"task": "x"}),
        ("coding", 2, "Again", {"task": "x", "tries": 1}),
    ]
    assert run(reg, PIPELINE, handlers(planning=lambda visit: 1 / 0), id="j") == job


def raises(error):
    def handler(visit):
        raise error

    return handler


@pytest.mark.parametrize(
    ("handler", "reason", "says"),
    [
        (raises(KeyError("pr")), "exception", "KeyError: 'pr'"),
        (raises(SystemExit(0)), "exception", "SystemExit"),
        (raises(AgentError("agent_exited", "It went.")), "agent_exited", "It went."),
        (lambda visit: None, "abandoned", "returned None"),
        (lambda visit: "passed", "exception", 'cannot "passed" while planning'),
        (lambda visit: 7, "exception", "an event must be a string"),
        (lambda visit: Step("planned", data={"x": object()}), "exception", "not JSON"),
    ],
)
def test_a_fault_with_no_edge_fails_the_job_for_its_reason(reg, handler, reason, says):
    job = run(reg, PIPELINE, handlers(planning=handler), id="j")
    assert (events(reg), job.reason) == ("fail", reason)
    assert says in job.detail


def test_a_fault_never_takes_an_edge_to_a_success(reg):
    job = run(reg, PIPELINE, handlers(checking=raises(AgentError("passed", "Not really."))))
    assert job.state == "failed"


def test_a_fault_with_an_edge_is_retried_and_retry_in_shortens_the_wait(reg):
    job = run(
        reg,
        PIPELINE,
        handlers(coding=raises(AgentError("exception", "No.", retry_in=0.05))),
        id="j",
    )
    assert events(reg) == "planned approve" + " exception timeout" * 3 + " exception"
    assert (job.state, job.reason) == ("failed", "exception")


def test_a_wait_is_unowned_and_the_run_goes_on_after_it(reg, pool):
    running = pool.submit(run, reg, PIPELINE, handlers(approval=WAIT), id="j")
    assert not reaches(reg, "approval").owned
    reg.send("j", "approve")
    assert running.result(30).state == "merged"


def test_two_runs_of_one_job_share_it_and_both_return_its_end(reg, pool):
    visits = []
    table = handlers(approval=WAIT, coding=lambda visit: visits.append(visit) or "coded")
    first = pool.submit(run, reg, PIPELINE, table, id="j")
    reaches(reg, "approval")
    second = pool.submit(run, reg, PIPELINE, table, id="j")
    until(lambda: len(reg.core.watcher._subscribers) == 2)
    reg.send("j", "approve")
    assert first.result(30) == second.result(30)
    assert len(visits) == 1


def test_a_job_with_a_living_owner_is_refused(reg):
    with reg.job(PIPELINE, "j") as job:
        with pytest.raises(JobOwned):
            run(reg, PIPELINE, handlers(), id="j")
        job.send("fail")


def test_a_late_answer_is_a_note_and_the_next_handler_waits_for_it(reg):
    order = []

    def code(visit):
        reg.send("j", "coded")
        assert visit.stop.wait(30)
        with pytest.raises(InvalidTransition):
            visit.ask(lambda turn: order.append("asked"), "Too late")
        visit.beat()
        visit.spend(Usage(output_tokens=5))
        order.append("returned")
        return Step("exception", detail="What I found")

    job = run(
        reg,
        PIPELINE,
        handlers(coding=code, checking=lambda v: order.append("next") or "passed"),
        id="j",
    )
    assert (job.state, job.usage.output_tokens, order) == ("merged", 5, ["returned", "next"])
    assert [note.text for note in reg.notes("j")] == [
        'The handler of coding answered "exception" too late.\nWhat I found'
    ]


def test_a_handler_that_hangs_holds_up_neither_the_job_nor_its_end(timed, clock, monkeypatch):
    monkeypatch.setattr(runner, "GRACE", 0.5)
    let_go = threading.Event()

    def hang_after(action):
        return lambda visit: (action(), let_go.wait(), "passed")[-1]

    moved = hang_after(lambda: timed.send("j", "coded"))
    job = run(
        timed,
        PIPELINE,
        handlers(coding=moved, checking=hang_after(lambda: clock.advance(7200))),
        id="j",
    )
    assert job.reason == "timeout"
    let_go.set()
    until(lambda: len(timed.notes("j")) == 2)
    assert timed.get("j") == job


def test_a_cancel_interrupts_the_agent_before_run_returns(reg):
    stopped = []

    def agent(turn):
        reg.cancel("j")
        stopped.append(turn.stop.wait(30))
        return Report("done")

    job = run(reg, PIPELINE, handlers(coding=lambda v: v.ask(agent, "Go") and "coded"), id="j")
    assert (job.reason, stopped) == ("cancelled", [True])


def test_ask_sends_no_event_and_raises_a_workers_failure(reg):
    def plan(visit):
        assert (
            visit.ask(lambda turn: Report("revise", "No."), "Look", role="reviewer").text == "No."
        )
        visit.ask(lambda turn: Report("failed", "Too hard."), "Plan")

    job = run(reg, PIPELINE, handlers(planning=plan), id="j")
    assert (events(reg), job.reason) == ("fail", "agent_failed")
    assert [entry.kind for entry in reg.log("j")] == ["turn", "report", "turn", "report", "step"]


def test_a_job_that_a_handler_makes_has_it_as_origin(reg):
    run(reg, PIPELINE, handlers(planning=lambda v: reg.create(id="made") and "planned"), id="j")
    assert (reg.get("made").origin, reg.get("made").outcome) == ("j", None)


def test_run_waits_for_what_the_job_needs(reg, pool):
    reg.create(PIPELINE, "first")
    running = pool.submit(run, reg, PIPELINE, handlers(), id="j", needs=["first"])
    assert reaches(reg, "planning").version == 0
    done = run(reg, PIPELINE, handlers(), id="first")
    assert running.result(30).state == "merged"
    assert reg.history("j")[0].at >= done.entered_at


SCRIPT = """
    import os, sys
    from mam_fsm import Registry, run
    from tests.machine.samples import PIPELINE
    from tests.running.test_run import WAIT, handlers

    def code(visit):
        print("coding", visit.number)
        if visit.number == 1:
            input()
        return "coded"

    table = handlers(coding=code, backoff=lambda v: "timeout", **dict.fromkeys(sys.argv[2:], WAIT))
    print(run(Registry(sys.argv[1], lease=1), PIPELINE, table, id="j").state)
"""


def test_running_a_killed_script_again_resumes_it(reg, location):
    with python(SCRIPT, location) as script:
        assert script.stdout.readline() == "coding 1\n"
    reaches(reg, "backoff")
    with python(SCRIPT, location) as script:
        assert script.stdout.read() == "coding 2\nmerged\n"


@pytest.mark.parametrize("waits", [[], ["approval"]], ids=["in a handler", "in a wait"])
def test_ctrl_c_cancels(reg, location, waits):
    with python(SCRIPT, location, *waits, stderr=subprocess.DEVNULL) as script:
        reaches(reg, "approval" if waits else "coding")
        script.send_signal(signal.SIGINT)
        assert script.wait(30) != 0
    assert reg.get("j").reason == "interrupted"


def test_a_job_goes_on_under_the_spec_that_it_has(reg):
    reg.create(PIPELINE, "j")
    run(reg, attrs.evolve(PIPELINE, deadline=1), handlers(), id="j")
    assert reg.spec("j") == PIPELINE


def wrong_literal(visit) -> Literal["coded", "passed"] | Step: ...


def wrong_text(visit: "NotImported") -> "Literal['codded']": ...  # noqa: F821


Events = Enum("Events", {"GOOD": "coded", "BAD": "nonsense"})


def wrong_enum(visit) -> Events: ...


async def awaited(visit): ...


@pytest.mark.parametrize(
    ("table", "says"),
    [
        ({"planning": WAIT}, 'no handler for "approval", "coding"'),
        (handlers(codng=WAIT), 'did you mean "coding"'),
        (handlers(merged=WAIT), '"merged", which has ended'),
        (handlers(attempt=WAIT), '"attempt", which is no state'),
        (handlers(coding="coded"), "must be a function"),
        (handlers(coding=wrong_literal), 'can return "passed"'),
        (handlers(coding=wrong_text), 'can return "codded".*did you mean "coded"'),
        (handlers(coding=wrong_enum), 'can return "nonsense"'),
    ],
)
def test_handlers_that_do_not_fit_are_refused_before_there_is_a_job(reg, table, says):
    with pytest.raises(SpecError, match=says):
        run(reg, PIPELINE, table)
    assert reg.jobs() == []


def test_a_coroutine_needs_aio(reg):
    with pytest.raises(BadInput, match=r"mam_fsm\.aio"):
        run(reg, PIPELINE, handlers(coding=awaited))
