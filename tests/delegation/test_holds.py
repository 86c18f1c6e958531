"""After a limit, an outage or a rejected key, `work` holds the agent and keeps its queue."""

import threading
from contextlib import contextmanager

import pytest

from mam_fsm import AgentError, Limits, job_lifecycle, unattended_lifecycle, work
from mam_fsm.delegation.briefs import for_reviewer, for_worker
from mam_fsm.delegation.team import Team
from mam_fsm.delegation.working import Crew
from mam_fsm.registry.held import stopped_agents
from mam_fsm.registry.ownership import Ownership
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Threads, drive
from mam_fsm.specs import HOLDS
from mam_fsm.testing import ScriptedAgent
from mam_fsm.testing.fakes import pass_deadline
from tests.running.test_run import events
from tests.support import until

DAY = 86_400


def queue(reg, *ids, **options):
    for id in ids:
        reg.create(unattended_lifecycle(1), id, {"task": id}, **options)


def asked(agent):
    return [turn.job_id for turn in agent.turns]


def limited_for(seconds):
    return AgentError("usage_limit", "spent", retry_in=seconds)


@pytest.fixture
def working(timed, pool):
    @contextmanager
    def until_idle(**team):
        stop = threading.Event()
        running = pool.submit(work, timed, until_idle=True, stop=stop, **team)
        try:
            yield
            running.result(60)
        finally:
            stop.set()

    return until_idle


@pytest.mark.parametrize("role", ["worker", "reviewer"])
@pytest.mark.parametrize("fault", HOLDS)
def test_the_queue_is_untouched_until_the_pause_is_over(timed, clock, working, caplog, fault, role):
    team = {"worker": ScriptedAgent(), "reviewer": ScriptedAgent()}
    team[role] = ScriptedAgent(fault, fault, "yes")
    queue(timed, "j", "next")
    with working(workers=[team["worker"]], reviewers=[team["reviewer"]]):
        for pauses in (1, 2):
            until(lambda: caplog.text.count("gets no job") == pauses)  # noqa: B023
            assert timed.log("next") == []
            pass_deadline(clock, timed.get("j"))
    assert asked(team[role]) == ["j", "j", "j", "next"]
    assert [job.state for job in timed.jobs()] == ["completed"] * 2  # each had one round


@pytest.mark.parametrize("fault", HOLDS)
def test_the_paused_job_and_the_queue_go_to_the_next_worker(timed, fault):
    workers = [ScriptedAgent(fault), ScriptedAgent(), ScriptedAgent()]
    queue(timed, "j", "next")
    queue(timed, "later", needs=["j"])
    timed.set_limits(Limits(turns_per_day=7))
    work(timed, workers=workers, reviewers=[ScriptedAgent()], until_idle=True)
    assert [*map(asked, workers)] == [["j"], ["j", "next", "later"], []]
    assert events(timed) == f"inject delivered {fault} timeout inject delivered review approve"
    assert [job.state for job in timed.jobs()] == ["completed"] * 3


def test_the_first_worker_has_the_queue_again_after_its_reset(timed, clock):
    first, second = ScriptedAgent(limited_for(600), "yes"), ScriptedAgent()
    queue(timed, "j", "a", "b")

    def on_end(job):
        clock.now += 400

    work(timed, workers=[first, second], until_idle=True, on_end=on_end)
    assert (asked(first), asked(second)) == (["j", "b"], ["j", "a"])


def test_a_first_worker_that_stays_logged_out_is_tried_ever_more_rarely(timed, clock):
    first, second = ScriptedAgent("needs_login"), ScriptedAgent()
    queue(timed, *"abcdefgh")

    def on_end(job):
        clock.now += 6

    work(timed, workers=[first, second], until_idle=True, on_end=on_end)
    assert asked(first) == ["a", "b", "d", "h"]  # held for 5, 10 and 20 s


def test_workers_that_all_fail_do_not_use_up_a_jobs_waits(timed, clock):
    workers = [ScriptedAgent("provider_error") for _ in range(3)]
    queue(timed, "j")
    crew = Crew(
        timed, Team.for_each(workers, (), None, for_worker, for_reviewer, False), (), 1, True, None
    )
    while timed.get("j").outcome is None:
        if program := crew.take_next(ownership := Ownership(timed.core)):
            drive(Runner(ownership, program).run_and_leave(Threads()))
            crew.on_done(ownership)
        else:
            assert timed.get("j").state != "pending"  # `report` would say that it has no owner
            clock.now += 600
    assert timed.get("j").reason == "timeout"
    assert min(len(worker.turns) for worker in workers) > 6


def test_a_hold_is_lifted_though_the_paused_job_has_ended_before_work_looks_again(timed):
    worker = ScriptedAgent(limited_for(7200), "yes")
    queue(timed, "j", "next")
    teams = Team.for_each([worker], (), None, for_worker, for_reviewer, False)
    crew = Crew(timed, teams, (), 1, True, None)
    program = crew.take_next(ownership := Ownership(timed.core))
    drive(Runner(ownership, program).run_and_leave(Threads()))
    crew.on_done(ownership)
    assert crew.take_next(Ownership(timed.core)) is None
    for event in ("timeout", "inject", "delivered", "complete"):
        timed.send("j", event)
    crew.take_next(ownership := Ownership(timed.core))
    assert timed.get("next").owned
    ownership.walk_away()


def test_a_person_who_ends_the_pause_ends_every_workers_hold(timed, working, caplog):
    first, second = ScriptedAgent("needs_login", "yes"), ScriptedAgent("needs_login")
    queue(timed, "j")
    with working(workers=[first, second]):
        until(lambda: caplog.text.count("gets no job") == 2)
        timed.send("j", "timeout")
    assert (asked(first), asked(second)) == (["j", "j"], ["j"])


def test_jobs_at_once_all_go_to_the_first_worker(reg):
    first, second = ScriptedAgent(), ScriptedAgent()
    queue(reg, "a", "b", "c")
    work(reg, workers=[first, second], concurrency=3, shared_folder=True, until_idle=True)
    assert (len(first.turns), second.turns) == (3, [])


def test_with_every_worker_held_the_job_goes_to_the_first_that_is_back(timed, clock, working):
    first, second = ScriptedAgent("provider_error", "yes"), ScriptedAgent(limited_for(3 * DAY))
    queue(timed, "j", "next")
    with working(workers=[first, second]):
        until(lambda: timed.get("j").reason == "usage_limit")
        clock.now += 6
    assert (asked(first), asked(second)) == (["j", "j", "next"], ["j"])


@pytest.mark.parametrize("role", ["worker", "reviewer"])
def test_it_is_idle_if_the_limit_outlasts_the_queue(timed, role):
    spent, other = ScriptedAgent(limited_for(3 * DAY)), ScriptedAgent()
    workers, reviewers = ([spent], []) if role == "worker" else ([ScriptedAgent(), other], [spent])
    queue(timed, "j", "next")
    work(timed, workers=workers, reviewers=reviewers, until_idle=True)
    assert (timed.get("j").reason, timed.log("next"), other.turns) == ("usage_limit", [], [])


def test_a_person_who_ends_the_pause_ends_the_hold(timed, working, caplog):
    queue(timed, "j", "next")
    with working(workers=[ScriptedAgent("needs_login", "yes")]):
        until(lambda: "needs a login, a key or credit, so it gets no job for 5s" in caplog.text)
        timed.send("j", "timeout")
    assert [job.state for job in timed.jobs()] == ["completed"] * 2


def test_the_hold_outlives_a_job_that_is_cancelled_retried_and_pruned(
    timed, clock, working, caplog
):
    worker, reset = ScriptedAgent(limited_for(600), "yes"), clock.now + 600
    queue(timed, "j", "next")
    with working(workers=[worker]):
        until(lambda: "gets no job for 10m" in caplog.text)
        timed.retry(timed.cancel("j").id)
        clock.now += 1
        timed.prune(0)
        with pytest.raises(TimeoutError):
            timed.wait("next", timeout=1)
        clock.now = reset + 1
    assert asked(worker) == ["j", "next", "j-r1"]


def test_a_table_with_no_pause_loses_one_job_and_not_the_queue(timed):
    for id in ("j", "a", "b"):
        timed.create(job_lifecycle(), id, {"task": id})
    work(timed, workers=[ScriptedAgent("needs_login"), ScriptedAgent()], until_idle=True)
    assert [job.state for job in timed.jobs()] == ["error", "completed", "completed"]


@pytest.mark.parametrize(("reason", "wait"), [("usage_limit", 600), ("provider_error", None)])
def test_an_agent_is_reported_only_while_its_trouble_lasts(timed, clock, reason, wait):
    queue(timed, "j")
    refused = ScriptedAgent(AgentError(reason, "Not now", retry_in=wait))
    work(timed, workers=[refused, lambda turn: "done"], until_idle=True)
    assert [turn.reason for turn in timed.core.read(stopped_agents, DAY)] == [reason] * bool(wait)
    clock.now += 601
    assert timed.core.read(stopped_agents, DAY) == []
