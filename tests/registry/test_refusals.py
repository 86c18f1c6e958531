"""What a registry refuses to do to a job, and what it then says."""

from functools import partial

import attrs

from mam_fsm import (
    BadInput,
    Edge,
    InvalidTransition,
    JobFinished,
    JobOwned,
    Require,
    StaleVersion,
    WaitTimeout,
    inside,
)
from mam_fsm.registry import rules
from tests.machine.samples import PIPELINE
from tests.registry.support import SPENT, said


def test_refusals_name_the_job_the_cause_and_the_way_out(timed):
    with timed.job(id="j") as job:
        assert said(JobOwned, timed.own("j").__enter__) == (
            "job j has a living owner; wait for it, or cancel it"
        )
        assert said(StaleVersion, lambda: job.send("inject", version=4)) == (
            "job j is pending at version 0, not 4; read it again"
        )
        assert said(BadInput, lambda: job.send(7)) == "an event must be a string, not 7"
        assert said(BadInput, job.__enter__).startswith("the scope of job j has been entered")
        job.send("fail", "stuck")
        ended = "it has ended as error (stuck)"
        assert said(JobFinished, job.release) == f"job j: cannot release it; {ended}"
        assert said(JobFinished, lambda: job.send("inject")) == f'job j: cannot "inject"; {ended}'
    assert said(JobFinished, timed.own("j").__enter__) == f"job j: cannot own it; {ended}"
    assert said(WaitTimeout, timed.claim(0).__enter__) == "no job to claim after 0s"


def test_refusal_by_a_job_that_succeeded_gives_no_reason(timed):
    timed.send(timed.create(SPENT, "j").id, "finish")
    assert said(JobFinished, lambda: timed.cancel("j")).endswith("it has ended as ok")


def test_released_scope_can_neither_send_nor_release(timed):
    with timed.job(id="j") as job:
        assert not job.release().owned
        assert said(InvalidTransition, lambda: job.send("inject")).startswith(
            'job j: cannot "inject"; it was released'
        )
        assert said(InvalidTransition, job.release).startswith("job j: cannot release it")


def test_version_that_is_not_a_count_is_refused_by_name(timed):
    timed.create(id="j")
    assert said(BadInput, lambda: timed.send("j", "inject", version=-1)).startswith("version must")


def test_an_agent_whose_work_is_to_be_checked_can_neither_succeed_nor_approve(timed):
    timed.create(PIPELINE, "j")
    refusal = 'from inside its own agent\'s turn; report "done" and let the turn end'

    def send_as_agent(event):
        with inside.entered({inside.CHECKED_JOB: "j", inside.REGISTRY: timed.location}):
            timed.send("j", event)

    for allowed, refused in [("planned", "approve"), ("coded", "passed")]:
        send_as_agent(allowed)
        told = said(InvalidTransition, partial(send_as_agent, refused))
        assert told == f'job j: cannot "{refused}" {refusal}'
        timed.send("j", refused)


def test_a_fault_is_never_the_event_that_leads_to_a_success():
    assert [rules.fault_event(SPENT, "a", why) for why in ("again", "finish")] == ["again", "fail"]


def test_neither_a_fault_nor_the_jobs_own_agent_sends_an_event_that_the_spec_requires(timed):
    spec = attrs.evolve(PIPELINE, requires=[Require("planned")])
    assert rules.fault_event(spec, "planning", "planned") == "fail"
    timed.create(spec, "j")
    with inside.entered({inside.CHECKED_JOB: "j", inside.REGISTRY: timed.location}):
        assert "its own agent's turn" in said(InvalidTransition, lambda: timed.send("j", "planned"))


def test_the_edge_fault_covers_neither_a_timeout_nor_a_death():
    spec = attrs.evolve(SPENT, edges=[Edge("a", "fault", "bad"), Edge("a", "finish", "ok")])
    events = [rules.fault_event(spec, "a", why) for why in ("odd", "timeout", "owner_lost")]
    assert events == ["fault", "fail", "fail"]


def test_a_key_has_up_to_256_characters(timed):
    timed.create(id="j")
    assert said(BadInput, lambda: timed.send("j", "inject", key="k" * 257)).startswith("key must")
    assert timed.send("j", "inject", key="k" * 256).version == 1
    assert timed.send("j", "delivered", key="k").version == 2
