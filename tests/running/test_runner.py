"""The runner's corners: races that it loses, trouble of its own, and handlers that linger."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest

from mam_fsm import (
    AgentError,
    Edge,
    InvalidTransition,
    JobFailed,
    RegistryError,
    Report,
    State,
    Step,
    aio,
    delegate,
    inside,
    run,
)
from mam_fsm.numbers import MAX_DEADLINE
from mam_fsm.registry import changes
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import read_memo
from mam_fsm.running import runner
from mam_fsm.running.handlers import Program
from mam_fsm.running.runtime import Threads
from mam_fsm.testing import ScriptedAgent
from tests.delegation.test_table import changed
from tests.machine.samples import PIPELINE
from tests.running.test_children import fan_out, whole
from tests.running.test_run import events, handlers, raises, reaches
from tests.running.test_serve import async_handlers
from tests.support import until

#: Longer than the runner waits before it watches a job, and than its notice to a handler.
A_WHILE = 0.4


@pytest.fixture
def unwatched(monkeypatch):
    """The runner does not see that a job has moved, as in the first moments of a visit."""
    monkeypatch.setattr(runner, "_BEFORE_WATCHING", 30)


@pytest.fixture
def owners(monkeypatch):
    """Every ownership that is made, in order."""
    made, make = [], Ownership.__init__
    monkeypatch.setattr(Ownership, "__init__", lambda *a: (made.append(a[0]), make(*a))[1])
    return made


def notes(reg):
    return [note.text for note in reg.notes("j")]


def test_the_first_two_visits_know_their_number_and_how_they_were_entered(reg):
    seen = []

    def answers(event):
        return lambda visit: seen.append((visit.number, visit.entered_by)) or event

    run(reg, PIPELINE, handlers(planning=answers("planned"), approval=answers("approve")), id="j")
    assert seen == [(1, None), (1, reg.history("j")[0])]


def test_a_slow_handler_is_left_to_work(reg):
    table = handlers(coding=lambda visit: None if visit.stop.wait(A_WHILE) else "coded")
    assert (run(reg, PIPELINE, table, id="j").state, notes(reg)) == ("merged", [])


@pytest.mark.parametrize(
    "first",
    [
        lambda visit: Step("exception", "flaky", within=0.05),
        raises(AgentError("exception", "No.", retry_in=0.05)),
    ],
    ids=["within", "retry_in"],
)
def test_a_handler_sets_the_length_of_the_wait_that_follows(reg, first):
    table = handlers(coding=lambda visit: first(visit) if visit.number == 1 else "coded")
    run(reg, PIPELINE, table, id="j")
    began, ended = reg.history("j")[2:4]
    assert (ended.at - began.at).total_seconds() == pytest.approx(0.05, abs=1e-4)


def test_retry_in_does_not_hurry_a_state_that_has_a_handler(timed):
    def back_off(visit):
        return Step("fail", "seen", str(visit.job.deadline_at - visit.job.entered_at))

    table = handlers(coding=raises(AgentError("exception", "No.", retry_in=1)), backoff=back_off)
    job = run(timed, PIPELINE, table)
    assert (job.reason, job.detail) == ("seen", "0:05:00")


def test_an_answer_does_not_land_in_a_later_visit_to_the_same_state(reg, unwatched):
    def code(visit):
        if visit.number == 1:
            reg.send("j", "coded"), reg.send("j", "revise")
        return Step("coded", data={"visit": visit.number})

    assert run(reg, PIPELINE, handlers(coding=code), id="j").data == {"visit": 2}
    assert notes(reg) == ['The handler of coding answered "coded" too late.\n{"visit":1}']
    assert [entry.kind for entry in reg.log("j")].count("note") == 1


def test_an_error_after_the_job_has_moved_is_put_down_to_that(reg, unwatched):
    table = handlers(coding=lambda visit: reg.send("j", "coded") and 1 / 0)
    assert (run(reg, PIPELINE, table, id="j").state, notes(reg)) == ("merged", [])


def test_a_handler_that_is_stopped_may_return_none(reg):
    def code(visit):
        reg.send("j", "coded")
        visit.stop.wait(30)

    assert (run(reg, PIPELINE, handlers(coding=code), id="j").state, notes(reg)) == ("merged", [])


def test_an_error_after_a_handlers_own_last_step_is_no_fault(reg, caplog):
    def code(visit):
        visit.send("coded")
        raise RuntimeError("The visit is over.")

    assert (run(reg, PIPELINE, handlers(coding=code), id="j").state, notes(reg)) == ("merged", [])
    assert "had a fault" not in caplog.text


def test_the_next_handler_waits_for_one_that_lingers_whatever_other_jobs_do(reg):
    order = []

    def code(visit):
        reg.send("j", "coded")
        visit.stop.wait(30)
        time.sleep(A_WHILE)
        reg.create()
        time.sleep(A_WHILE)
        order.append("returned")

    table = handlers(coding=code, checking=lambda visit: order.append("next") or "passed")
    run(reg, PIPELINE, table, id="j")
    assert order == ["returned", "next"]


def test_the_wait_for_a_lingering_handler_ends_with_the_job(reg, monkeypatch):
    monkeypatch.setattr(runner, "GRACE", 600)
    has_returned = threading.Event()

    def code(visit):
        reg.send("j", "coded")
        visit.stop.wait(30)
        time.sleep(A_WHILE)
        reg.cancel("j")
        has_returned.wait()

    assert run(reg, PIPELINE, handlers(coding=code), id="j").reason == "cancelled"
    has_returned.set()


def test_no_handler_starts_for_a_job_that_ended_while_a_turn_was_being_stopped(
    reg, pool, monkeypatch
):
    began, has_returned, visits = threading.Event(), threading.Event(), []
    # The asking thread is held up, so that stopping its turn is left to the runner.
    monkeypatch.setattr(
        "mam_fsm.running.visit_state.stop_all",
        lambda runtime, turns: runtime.call(has_returned.wait),
    )

    def agent(turn):
        began.set()
        turn.stop.wait(30)
        reg.cancel("j")
        return Report("done")

    def code(visit):
        pool.submit(visit.ask, agent, "Go")
        return began.wait(30) and "coded"

    job = run(reg, PIPELINE, handlers(coding=code, checking=visits.append), id="j")
    has_returned.set()
    assert (job.reason, visits) == ("cancelled", [])


def test_a_worker_that_is_stopped_is_waited_for(reg):
    def worker(turn):
        reg.cancel("j")
        turn.stop.wait(30)
        time.sleep(0.05)
        return stopped.append(True) or Report("done")

    stopped = []
    assert (delegate(reg, "Go", worker=worker, id="j").state, stopped) == ("cancelled", [True])


def test_ctrl_c_inside_a_handler_cancels_the_job_and_is_raised(reg):
    with pytest.raises(KeyboardInterrupt):
        run(reg, PIPELINE, handlers(coding=raises(KeyboardInterrupt())), id="j")
    assert (reg.get("j").reason, reg.get("j").detail) == ("interrupted", "KeyboardInterrupt")
    assert events(reg) == "planned approve fail"


@pytest.mark.parametrize(
    ("state", "error", "step"),
    [
        ("planning", RegistryError("Away."), ("fail", "exception")),
        ("coding", RegistryError("Away."), ("owner_lost", "owner_lost")),
        ("coding", KeyboardInterrupt(), ("fail", "interrupted")),
    ],
)
def test_a_step_that_cannot_be_stored_is_a_takeover_where_the_table_has_one(
    reg, monkeypatch, state, error, step
):
    def break_the_store(visit):
        visit.stop.wait(A_WHILE)
        monkeypatch.setattr(reg.core, "step", lambda id, message: raises(error)(None))
        return "fail"

    with pytest.raises(type(error)):
        run(reg, PIPELINE, handlers(**{state: break_the_store}), id="j")
    until(lambda: reg.get("j").state != state)
    last = reg.history("j")[-1]
    assert (last.src, last.event, last.reason) == (state, *step)


def test_a_lost_lease_stops_the_handler_and_the_job_is_taken_over(reg, owners):
    def code(visit):
        if visit.number == 1:
            visit.stop.wait(A_WHILE)
            owners[-1]._lose()
            stopped.append(visit.stop.wait(30))
        return "coded"

    stopped = []
    run(reg, PIPELINE, handlers(coding=code, backoff=lambda visit: "timeout"), id="j")
    assert (events(reg), stopped) == ("planned approve owner_lost timeout coded passed", [True])


def test_a_step_into_a_wait_lets_go_in_the_same_commit(reg, monkeypatch):
    def step(id, message):
        row = take_step(id, message)
        owned[row.state] = row.owner is not None
        return row

    owned, take_step = {}, reg.core.step
    monkeypatch.setattr(reg.core, "step", step)
    table = handlers(coding=lambda v: Step("exception", within=0.01) if v.number == 1 else "coded")
    run(reg, PIPELINE, table)
    assert (owned["checking"], owned["backoff"]) == (True, False)


@pytest.mark.parametrize(("event", "end"), [("timeout", "merged"), ("cancel", "failed")])
def test_a_job_that_leaves_its_wait_before_it_is_let_go_is_kept(reg, monkeypatch, event, end):
    def code(visit):
        return "coded" if visit.number > 1 else reg.send("j", "exception") and None

    def release_too_late(ownership, version):
        reg.send("j", event)
        with pytest.raises(InvalidTransition) as refused:
            release(ownership, version)
        raise refused.value

    release = Ownership.release
    monkeypatch.setattr(Ownership, "release", release_too_late)
    assert run(reg, PIPELINE, handlers(coding=code), id="j").state == end


#: The lifecycle, with a wait between a review and the end.
SIGNED_OFF = changed(
    Edge("reviewing", "approve", "signing"),
    Edge("signing", "sign", "completed"),
    states=[State("signing", deadline=600)],
    without=["approve"],
)


def delegate_in(scope):
    return delegate(scope, "Go", worker=ScriptedAgent(), reviewers=[ScriptedAgent("yes")])


def test_a_scope_keeps_its_job_through_a_wait(reg, pool):
    with reg.job(SIGNED_OFF, "j") as job:
        running = pool.submit(delegate_in, job)
        reaches(reg, "signing")
        time.sleep(A_WHILE)
        is_owned = reg.get("j").owned
        reg.send("j", "sign")
        assert (running.result(30).state, is_owned) == ("completed", True)


def test_a_scope_that_loses_its_lease_stops_waiting(reg, pool):
    with suppress(InvalidTransition), reg.job(SIGNED_OFF, "j") as job:
        running = pool.submit(delegate_in, job)
        reaches(reg, "signing")
        time.sleep(A_WHILE)
        job.ownership._lose()
        error = running.exception(30)
        job.send("sign")
    assert "no longer this owner's" in str(error)


def test_an_error_in_one_of_delegates_own_handlers_is_raised_too(reg, monkeypatch):
    monkeypatch.setattr("mam_fsm.delegation.standard.StandardHandlers.work", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        delegate(reg, "Go", worker=ScriptedAgent(), id="j")
    assert reg.get("j").reason == "exception"


def test_a_fault_may_bring_data(reg):
    job = delegate(reg, "Go", worker=lambda turn: Report("failed", "Why"))
    assert (job.reason, job.data["result"]) == ("agent_failed", "Why")


@pytest.mark.parametrize(("event", "then"), [("coded", ["in a thread"]), ("cancel", [])])
def test_a_stopped_coroutine_is_cancelled_and_tidies_up_first(location, event, then):
    async def code(visit):
        try:
            await reg.send("j", event)
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0.05)
            seen.append("tidied")

    def check(visit):
        is_main = threading.current_thread() is threading.main_thread()
        seen.append("in the loop" if is_main else "in a thread")
        return "passed"

    async def main():
        async with reg:
            await aio.run(reg, PIPELINE, async_handlers(coding=code, checking=check), id="j")
            return list(seen)

    seen, reg = [], aio.Registry(location)
    assert asyncio.run(main()) == ["tidied", *then]


def test_a_handlers_child_is_run_to_its_end(reg):
    job = run(reg, whole(), fan_out(lambda visit: "ok", count=1))
    assert job.data == {"ends": [[0, "done"]]}


def test_a_prompt_that_may_have_arrived_fails_the_job_despite_an_edge_for_a_lost_owner(reg):
    job = run(reg, PIPELINE, handlers(coding=raises(AgentError("owner_lost", "Sent?"))), id="j")
    assert (events(reg), job.reason) == ("planned approve fail", "owner_lost")


def test_a_handler_is_inside_its_job_and_inside_the_turns_of_its_caller(reg):
    def plan(visit):
        seen.extend([inside.variables()[inside.REGISTRY], inside.jobs_in_turn()])
        return "fail"

    seen = []
    with inside.entered({inside.CHECKED_JOB: "outer inner"}):
        run(reg, PIPELINE, handlers(planning=plan))
    assert seen == [reg.core.location, ["outer", "inner"]]


def test_a_late_answer_keeps_its_reason_and_detail(reg, unwatched):
    table = handlers(coding=lambda visit: reg.cancel("j") and Step("fail", "why", "At length."))
    run(reg, PIPELINE, table, id="j")
    assert notes(reg) == ['The handler of coding answered "fail" too late.\nwhy\nAt length.']


def test_a_handler_that_never_returns_is_waited_for_as_long_as_the_grace(reg, monkeypatch):
    async def skip_the_wait(runtime, flags, timeout=None):
        if not (stops and stops[0].is_set()) or len(waited) == 3:
            return await wait(runtime, flags, timeout)
        waited.append(timeout)
        return False

    def code(visit):
        stops.append(visit.stop)
        reg.send("j", "coded")
        has_returned.wait(30)

    stops, waited, has_returned, wait = [], [], threading.Event(), Threads.wait
    monkeypatch.setattr(Threads, "wait", skip_the_wait)
    run(reg, PIPELINE, handlers(coding=code), id="j")
    has_returned.set()
    assert waited == [0.25, 0, runner.GRACE - 0.25]


@pytest.mark.parametrize(("retry_in", "seconds"), [(0, 0.001), (1e300, MAX_DEADLINE)])
def test_retry_in_is_kept_within_what_a_clock_can_be(reg, monkeypatch, retry_in, seconds):
    def step(id, message):
        asked.append(message.within)
        return take_step(id, message._replace(event="fail") if message.within else message)

    asked, take_step = [], reg.core.step
    monkeypatch.setattr(reg.core, "step", step)
    run(reg, PIPELINE, handlers(coding=raises(AgentError("exception", "No.", retry_in=retry_in))))
    assert asked == [None, None, seconds]


@pytest.mark.parametrize("is_scope", [False, True])
def test_no_visit_begins_for_a_job_that_ended_before_the_runner_read_it(reg, monkeypatch, is_scope):
    async def cancel(*_):
        reg.cancel("j")

    for program in (Program, *Program.__subclasses__()):
        monkeypatch.setattr(program, "on_owned", cancel)
    monkeypatch.setattr(runner.Runner, "_visit", lambda *_: pytest.fail("a visit began"))
    if is_scope:
        with pytest.raises(JobFailed), reg.job(SIGNED_OFF, "j") as job:
            delegate_in(job)
    else:
        run(reg, whole(), fan_out(lambda visit: "ok"), id="j")
    assert reg.get("j").reason == "cancelled"


def test_no_visit_begins_while_its_service_is_stopping(reg, owners):
    def plan(visit):
        owners[-1].is_stopping = lambda: bool(looks) and looks.pop()
        return "planned"

    looks = [True, True]
    table = handlers(planning=plan, approval=lambda visit: "fail" if looks else "approve")
    assert run(reg, PIPELINE, table).state == "merged"


def test_an_owner_with_no_waits_clears_those_of_the_owner_before(reg):
    with reg.job(whole(), "j") as job:
        reg.core.change("j", changes.set_waits, job.ownership.token, ["rest"])
        job.release()
    run(reg, whole(), dict.fromkeys(("fan", "rest"), lambda visit: "ok"), id="j")
    assert read_memo(reg.core.current("j"))["waits"] == []


def test_a_coroutine_learns_how_it_was_entered_without_reading_the_store(location):
    async def approve(visit):
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(visit._state.ownership.core, "read", None)
            return Step("fail", visit.entered_by.event)

    async def main():
        async with aio.Registry(location) as reg:
            return await aio.run(reg, PIPELINE, async_handlers(approval=approve))

    assert asyncio.run(main()).reason == "planned"
