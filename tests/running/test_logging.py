"""What the `mam_fsm` logger is told of steps and of handlers' faults."""

import asyncio
import logging
import traceback

import attrs
import pytest

from mam_fsm import AgentError, Edge, Spec, State, aio, job_lifecycle, run
from mam_fsm.registry import changes
from mam_fsm.registry.rules import Message

ONE_STEP = Spec(
    "one step",
    "working",
    [
        State("working", deadline=60),
        State("done", outcome="success"),
        State("failed", outcome="failure"),
    ],
    [
        Edge("working", "worked", "done"),
        Edge("working", "timeout", "failed"),
        Edge("*", "fail", "failed"),
    ],
)


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "mam_fsm")
    return lambda level: [record for record in caplog.records if record.levelno == level]


def steps(logged):
    return [record.getMessage() for record in logged(logging.INFO)]


def test_each_step_is_logged_whoever_or_whatever_takes_it(timed, clock, logged):
    timed.create(ONE_STEP, "parent")
    timed.create(job_lifecycle(), "child", parent="parent")
    timed.send("child", "inject", "two\nlines")
    timed.send("child", "delivered")
    clock.advance(61)
    timed.sweep()
    assert steps(logged) == [
        "job child: pending -inject-> injecting (two lines)",
        "job child: injecting -delivered-> running",
        "job parent: working -timeout-> failed (timeout)",
        "job child: running -cancel-> cancelled (parent_ended)",
    ]


def test_a_root_logger_at_info_gets_only_the_steps_that_were_taken(timed, caplog):
    caplog.set_level(logging.INFO)
    # A spec remembers its steps, so this one has a name that no other test has used.
    spec = attrs.evolve(ONE_STEP, name="logged at the root")
    run(timed, spec, {"working": lambda visit: "worked"}, id="j")
    assert caplog.messages == ["job j: working -worked-> done"]


def test_a_step_that_is_rolled_back_is_not_logged(timed, logged):
    def step_and_break(tx, row):
        changes.send(tx, row, Message("worked"))
        raise ZeroDivisionError

    timed.create(ONE_STEP, "j")
    with pytest.raises(ZeroDivisionError):
        timed.core.change("j", step_and_break)
    timed.send("j", "worked")
    assert steps(logged) == ["job j: working -worked-> done"]


def test_a_log_handler_may_use_the_registry(timed, caplog, logged):
    states = []
    caplog.handler.addFilter(lambda record: states.append(timed.get("j").state))
    timed.send(timed.create(ONE_STEP, "j").id, "worked")
    caplog.handler.filters.clear()
    assert states == ["done"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("error", "reason"),
    [(KeyError("plan"), "exception"), (AgentError("agent_failed", "no"), "agent_failed")],
)
def test_a_handlers_fault_is_a_warning_with_its_traceback(reg, logged, error, reason, is_async):
    def broken(visit):
        raise error

    async def broken_async(visit):
        broken(visit)

    if is_async:
        asyncio.run(aio.run(aio.Registry(reg), ONE_STEP, {"working": broken_async}, id="j"))
    else:
        run(reg, ONE_STEP, {"working": broken}, id="j")
    [warning] = logged(logging.WARNING)
    assert warning.getMessage() == f"job j: the handler of working had a fault ({reason})"
    assert traceback.extract_tb(warning.exc_info[2])[-1].name == "broken"
    assert steps(logged) == [f"job j: working -fail-> failed ({reason})"]


@pytest.mark.parametrize(("answer", "says"), [(None, "returned None"), ("flew", 'cannot "flew"')])
def test_an_answer_that_is_no_event_is_a_warning(reg, logged, answer, says):
    run(reg, ONE_STEP, {"working": lambda visit: answer})
    [warning] = logged(logging.WARNING)
    assert says in str(warning.exc_info[1])
