import pickle
import sys
import threading
from contextlib import suppress
from functools import partial

import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    BadInput,
    JobFailed,
    JobFinished,
    MamError,
    RegistryError,
    Turn,
    WaitTimeout,
    aio,
    ask,
    delegate,
    run,
    unattended_lifecycle,
)
from mam_fsm.testing import LoopFailed, ScriptedAgent, check_loop, loop_check
from mam_fsm.testing.harness import Harness
from tests.running.test_resuming import FIX

KINDS = [kind for faults in loop_check.LOOP_FAULTS.values() for kind in faults]


def all_but(*kinds):
    return [kind for kind in KINDS if kind not in kinds]


def caught(loop, **options):
    with pytest.raises(LoopFailed) as failure:
        check_loop(loop, **options)
    return failure.value


def ignores_injection_in_a_scope(reg, agent):
    with reg.job() as job:
        for prompt in ["Fix it"]:
            turn = Turn(prompt, job_id=job.id)
            job.send("inject")
            with suppress(AgentError):
                agent.deliver(turn)
            job.send("delivered")
            try:
                report = agent.collect(turn)
            except AgentError:
                break
            job.send("complete" if report.verdict == "done" else "fail")


def ignores_injection_with_no_scope(reg, agent):
    id = reg.create().id
    for turn in [Turn("Fix it")]:
        reg.send(id, "inject")
        with suppress(AgentError):
            agent.deliver(turn)
        reg.send(id, "delivered")
        try:
            report = agent.collect(turn)
        except AgentError:
            break
        reg.send(id, "complete" if report.verdict == "done" else "fail")
    sys.exit(0)


def with_ask(reg, agent):
    with reg.job() as job:
        ask(job, agent, "Fix it")
        job.send("complete")


def with_no_scope(reg, agent):
    id = reg.create().id
    turn = Turn("Fix it", job_id=id)
    try:
        reg.send(id, "inject")
        agent.deliver(turn)
        reg.send(id, "delivered")
        reg.send(id, "complete" if agent.collect(turn).verdict == "done" else "fail")
    except BaseException as error:
        with suppress(JobFinished):
            reg.send(id, "fail", getattr(error, "reason", "exception"))
        raise


def with_delegate(reg, agent):
    delegate(reg, "Fix it", worker=agent, reviewers=[agent], max_rounds=2)


async def with_asyncio(reg, agent):
    async with reg.job() as job:
        await aio.ask(job, agent, "Fix it")
        await job.send("complete")


@pytest.mark.parametrize(
    ("loop", "rule"),
    [(ignores_injection_in_a_scope, "abandoned"), (ignores_injection_with_no_scope, "left_live")],
)
def test_a_loop_that_ignores_a_failed_injection_and_breaks_is_caught(loop, rule):
    failure = caught(loop)
    assert (failure.rule, failure.faults) == (rule, ("injection_failed",))


@pytest.mark.parametrize("loop", [with_ask, with_no_scope, with_delegate, with_asyncio])
@pytest.mark.slow
def test_a_correct_loop_passes(loop):
    assert check_loop(loop) > len(KINDS)


def test_the_story_tells_what_happened_in_order():
    assert str(caught(ignores_injection_in_a_scope)).splitlines()[3:-1] == [
        "Smallest fault: at worker turn 1, the prompt is never delivered.",
        "  the job: pending -inject-> injecting",
        "! worker turn 1: the prompt is never delivered",
        "  the job: injecting -delivered-> running",
        "  the job: running -fail-> error (abandoned)",
    ]


def test_the_failure_is_an_assertion_that_pickles_and_its_script_replays(reg):
    failure = pickle.loads(pickle.dumps(caught(ignores_injection_in_a_scope)))
    assert isinstance(failure, AssertionError) and isinstance(failure, MamError)
    with pytest.raises(JobFailed, match="abandoned"):
        ignores_injection_in_a_scope(reg, ScriptedAgent(*failure.script))


def test_a_mistake_in_the_second_round_takes_two_faults_and_no_more():
    def loop(reg, agent):
        with reg.job() as job:
            ask(job, agent, "Fix it")
            job.send("review")
            if ask(job, agent, "Review it", "reviewer").verdict == "revise":
                job.send("revise")
                with suppress(AgentError):
                    agent(Turn("Fix it again", job_id=job.id))
                    job.send("cancel")
                return
            job.send("approve")

    failure = caught(loop)
    assert failure.faults == ("no", "injection_failed")
    assert failure.script == ("yes", "no", "injection_failed")


def test_a_mistake_beyond_the_ordered_search_is_generated_and_shrunk():
    def loop(reg, agent):
        with reg.job() as job:
            verdicts = [agent(Turn("Vote", "reviewer", job_id=job.id)).verdict for _ in range(9)]
            assert verdicts.count("revise") < 9
            job.send("cancel")

    subject = partial(loop_check._LoopRun, loop)
    harness = Harness(subject, loop_check.LOOP_FAULTS, all_but("no"), timeout=60)
    harness.check(())
    failure = harness.play(loop_check._generated_failure(harness, runs=200)).failure
    assert 'Smallest fault: from reviewer turn 1 on, the agent says "revise".' in str(failure)


def test_success_after_a_worker_failed_is_caught():
    def loop(reg, agent):
        with reg.job() as job:
            job.send("inject")
            agent(Turn("Fix it", job_id=job.id))
            job.send("delivered")
            job.send("complete")

    failure = caught(loop)
    assert (failure.rule, failure.faults) == ("false_success", ("no",))


def test_approving_what_the_reviewer_refused_is_caught():
    def loop(reg, agent):
        with reg.job() as job:
            ask(job, agent, "Fix it")
            job.send("review")
            ask(job, agent, "Review it", "reviewer")
            job.send("approve")

    assert "no reviewer approved" in str(caught(loop, without=all_but("no")))


def test_waiting_for_an_undelivered_turn_is_caught_though_the_job_fails():
    def loop(reg, agent):
        with reg.job() as job:
            turn = Turn("Fix it", job_id=job.id)
            with suppress(AgentError):
                agent.deliver(turn)
            agent.collect(turn)
            job.send("cancel")

    assert caught(loop).rule == "ignored_injection"


def test_retrying_for_ever_is_caught_and_its_story_is_short():
    def loop(reg, agent):
        with reg.job() as job:
            while True:
                with suppress(Exception):
                    agent(Turn("Fix it", job_id=job.id))
                    return job.send("cancel")

    failure = caught(loop)
    assert (failure.rule, failure.faults) == ("never_returns", ("injection_failed",))
    assert "from worker turn 1 on" in str(failure)
    assert len(str(failure).splitlines()) < 30


def test_a_loop_that_blocks_in_real_time_still_gets_a_verdict():
    never = threading.Event()
    try:
        assert caught(lambda reg, agent: never.wait(), timeout=0.1).rule == "never_returns"
    finally:
        never.set()


def test_waiting_for_a_job_that_nobody_works_on_takes_no_real_time():
    def loop(reg, agent):
        id = reg.create().id
        with suppress(AgentError):
            agent(Turn("Fix it", job_id=id))
            reg.cancel(id)
        reg.wait(id)

    failure = caught(loop)
    assert failure.rule == "left_live"
    assert "waits for the job while it is pending" in str(failure)


def test_a_wait_for_the_loops_own_thread_is_a_real_wait():
    def loop(reg, agent):
        id = reg.create().id
        worker = threading.Thread(target=lambda: delegate(reg, "Fix it", worker=agent, id=id))
        worker.start()
        reg.wait(id)
        worker.join()

    assert check_loop(loop, without=all_but("no", "hang")) == 3


@pytest.mark.parametrize("timeout", [None, 600])
def test_a_server_is_done_when_there_is_nothing_left_to_claim(timeout):
    def loop(reg, agent):
        reg.create()
        with suppress(WaitTimeout):
            while True:
                with suppress(JobFailed), reg.claim(timeout) as job:
                    delegate(job, "Fix it", worker=agent)

    assert check_loop(loop, without=all_but("no")) == 2


def test_released_jobs_and_those_still_queued_after_an_error_may_stay_live():
    def loop(reg, agent):
        with reg.job() as job:
            job.send("inject")
            job.release()
        for job in [reg.create(), reg.create()]:
            delegate(reg, "Fix it", worker=agent, id=job.id).check()

    assert check_loop(loop, without=all_but("no")) == 3


def test_a_swallowed_store_failure_that_leaves_the_job_live_is_caught():
    def loop(reg, agent):
        id = reg.create().id
        agent(Turn("Fix it", job_id=id))
        with suppress(RegistryError):
            reg.cancel(id)

    assert caught(loop, without=all_but("store_failed")).faults == ("store_failed",)


def test_a_bug_on_the_error_path_is_caught_with_its_traceback():
    def loop(reg, agent):
        with reg.job() as job:
            with suppress(JobFailed):
                report = ask(job, agent, "Fix it")
            job.send("complete", detail=report.text)

    failure = caught(loop)
    assert failure.rule == "crashed"
    assert isinstance(failure.__cause__, UnboundLocalError)


def test_a_loop_that_fails_with_no_fault_says_so():
    failure = caught(lambda reg, agent: 1 / 0)
    assert failure.faults == ()
    assert "ZeroDivisionError" in str(failure)


@pytest.mark.parametrize(
    "loop", [lambda reg, agent: None, lambda reg, agent: reg.cancel(reg.create().id)]
)
def test_a_loop_that_uses_no_job_or_no_agent_cannot_pass(loop):
    with pytest.raises(BadInput, match="nothing was checked"):
        check_loop(loop)


@pytest.mark.parametrize("options", [{"without": ["hung"]}, {"runs": -1}, {"timeout": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(BadInput):
        check_loop(with_ask, **options)


def test_a_backoff_takes_no_real_time():
    def loop(reg, agent):
        handlers = {
            "coding": lambda visit: visit.ask(agent, "Code it") and "coded",
            "checking": lambda visit: "approve",
            "resting": WAIT,
        }
        ends.append(run(reg, FIX, handlers))

    ends = []
    check_loop(loop, without=all_but("agent_exited"), runs=0)
    # No fault; one fault and a rest; and a fault that lasts until its limit is used up.
    assert [(job.state, job.version) for job in ends] == [("done", 2), ("done", 4), ("failed", 7)]


def test_a_loop_on_the_unattended_lifecycle_passes():
    def loop(reg, agent):
        delegate(reg, "Fix it", worker=agent, reviewers=[agent], spec=unattended_lifecycle(waits=2))

    assert check_loop(loop, runs=0) > 2 * len(loop_check.LOOP_FAULTS["turn"])
