import threading

import pytest

from mam_fsm import AgentError, BadInput, Report, Turn, delegate, job_lifecycle
from mam_fsm.testing import ScriptedAgent


def test_each_turn_takes_the_next_step_and_the_last_repeats():
    agent = ScriptedAgent("no", Report("done", "Fixed."), "yes")
    roles = ["reviewer", "worker", "worker", "reviewer"]
    reports = [agent(Turn(f"prompt {n}", role)) for n, role in enumerate(roles)]
    assert reports == [
        Report("revise"),
        Report("done", "Fixed."),
        Report("done"),
        Report("approve"),
    ]
    assert [turn.prompt for turn in agent.turns] == [f"prompt {n}" for n in range(4)]


@pytest.mark.parametrize(
    ("step", "state", "reason"),
    [
        ("done", "running", None),
        ("failed", "running", "agent_failed"),
        ("approve", "running", "bad_report"),
        ("injection_failed", "injecting", "injection_failed"),
        ("agent_exited", "running", "agent_exited"),
        ("agent_idle", "running", "agent_idle"),
        ("agent_blocked", "running", "agent_blocked"),
        ("bad_report", "running", "bad_report"),
        ("crash", "running", "agent_failed"),
        (OSError("no network"), "running", "agent_failed"),
        ("hang", "running", "timeout"),
        ("freeze", "injecting", "timeout"),
        ("late", "running", "timeout"),
        ("cancel", "running", "cancelled"),
    ],
)
def test_a_step_ends_the_job_where_and_why_it_says(timed, clock, step, state, reason):
    job = delegate(timed, "Fix it", worker=ScriptedAgent(step, registry=timed, clock=clock))
    assert (timed.history(job.id)[-1].src, job.reason) == (state, reason)


def test_ctrl_c_reaches_the_caller_and_cancels_the_job(reg):
    with pytest.raises(KeyboardInterrupt):
        delegate(reg, "Fix it", worker=ScriptedAgent("ctrl_c"), id="j")
    assert (reg.get("j").state, reg.get("j").reason) == ("cancelled", "interrupted")


def test_a_hang_moves_the_clock_no_further_than_the_deadline(timed, clock):
    start = clock.now
    delegate(timed, "Fix it", worker=ScriptedAgent("hang", registry=timed, clock=clock))
    assert clock.now - start == pytest.approx(3600, abs=0.01)


def test_a_hang_with_no_clock_lasts_until_the_turn_is_stopped(reg):
    agent = ScriptedAgent("hang")
    job = delegate(reg, "Fix it", worker=agent, spec=job_lifecycle(running=0.1))
    assert job.reason == "timeout"
    assert agent.turns[0].stop.is_set()


def test_a_turn_that_was_never_delivered_has_no_report():
    agent, turn = ScriptedAgent("injection_failed", "yes"), Turn("Fix it")
    with pytest.raises(AgentError, match="injection_failed"):
        agent.deliver(turn)
    with pytest.raises(AgentError, match="never got the prompt"):
        agent.collect(turn)
    assert agent(turn) == Report("done")


def test_parallel_turns_each_take_one_step():
    agent, verdicts = ScriptedAgent(*["no"] * 8, "yes"), []
    threads = [
        threading.Thread(target=lambda: verdicts.append(agent(Turn("Fix it")).verdict))
        for _ in range(16)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(verdicts) == ["done"] * 8 + ["failed"] * 8


@pytest.mark.parametrize(
    ("step", "said"), [("hung", "hang"), (["yes"], "not a step"), ("cancel", "registry=")]
)
def test_a_step_that_cannot_be_played_is_refused_at_once(step, said):
    with pytest.raises(BadInput, match=said):
        ScriptedAgent(step)


def test_a_clock_needs_the_registry_that_reads_it(clock, reg):
    for registry in (None, reg):
        with pytest.raises(BadInput, match="registry="):
            ScriptedAgent("hang", registry=registry, clock=clock)


def test_a_usage_limit_says_when_to_try_again():
    with pytest.raises(AgentError) as raised:
        ScriptedAgent("usage_limit")(Turn("Fix it"))
    assert (raised.value.reason, raised.value.retry_in) == ("usage_limit", 60)
