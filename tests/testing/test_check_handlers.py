import threading
from contextlib import suppress

import pytest

from mam_fsm import WAIT, AgentError, MamError, Step
from mam_fsm.testing import LoopFailed, check_handlers
from tests.machine.samples import PIPELINE
from tests.running.test_resuming import FIX


def real_agent(turn):
    raise AssertionError("a scripted agent stands in for this one")


def plan(visit):
    return Step("planned", data={"plan": visit.ask(real_agent, visit.job.data["task"]).text})


def code(visit):
    visit.ask(real_agent, f"Follow {visit.job.data['plan']}")
    return "coded"


def check(visit):
    review = visit.ask(real_agent, "Review it", role="reviewer")
    return "passed" if review.verdict == "approve" else Step("revise", detail=review.text)


async def check_awaited(visit):
    review = await visit.ask(real_agent, "Review it", role="reviewer")
    return "passed" if review.verdict == "approve" else "revise"


GOOD = {"planning": plan, "approval": WAIT, "coding": code, "checking": check, "backoff": WAIT}


@pytest.mark.parametrize("checking", [check, check_awaited])
def test_correct_handlers_pass(checking):
    runs = check_handlers(PIPELINE, GOOD | {"checking": checking}, data={"task": "x"})
    # A turn is asked again only after a reviewer's "no", or a hang in coding or in checking.
    healthy, at_visits, at_turns, lasting = 1, 3 * 4, 3 * 6, 3
    assert runs == healthy + at_visits + at_turns + lasting


def ignores_the_verdict(visit):
    visit.ask(real_agent, "Review it", role="reviewer")
    return "passed"


def swallows_faults(visit):
    with suppress(AgentError):
        visit.ask(real_agent, "Code it")
    return "coded"


def keeps_trying(visit):
    while True:
        with suppress(MamError):
            return visit.ask(real_agent, "Code it") and "coded"


def relies_on_memory():
    kept = {}
    return GOOD | {
        "coding": lambda visit: kept["plan"] and "coded",
        "planning": lambda visit: kept.update(plan="x") or "planned",
    }


@pytest.mark.parametrize(
    ("table", "rule", "faults"),
    [
        (GOOD | {"checking": ignores_the_verdict}, "false_success", ("no",)),
        (GOOD | {"coding": swallows_faults}, "false_success", ("no",)),
        (GOOD | {"coding": keeps_trying}, "never_stops", ("timeout",)),
        (GOOD | {"coding": lambda visit: "codded"}, "mistake", ()),
        (relies_on_memory, "mistake", ("owner_lost",)),
    ],
)
def test_a_mistake_is_found_with_the_fault_that_shows_it(table, rule, faults):
    with pytest.raises(LoopFailed) as raised:
        check_handlers(PIPELINE, table, data={"task": "x"})
    assert (raised.value.rule, raised.value.faults) == (rule, faults)
    assert "planning -planned-> approval" in str(raised.value)


def test_a_fault_that_lasts_finds_a_handler_that_gives_up_and_goes_on():
    def tries_twice(visit):
        for _ in range(2):
            with suppress(AgentError):
                return visit.ask(real_agent, "Code it") and "coded"
        return "coded"

    with pytest.raises(LoopFailed) as raised:
        check_handlers(PIPELINE, GOOD | {"coding": tries_twice}, data={"task": "x"})
    assert (raised.value.rule, raised.value.script) == ("false_success", ("yes", "no", "no", "yes"))
    assert 'from worker turn 1 in coding on, the agent says "failed"' in str(raised.value)


def test_handlers_that_a_new_owner_cannot_make_do_not_pass():
    tables = [GOOD] * 3
    with pytest.raises(LoopFailed) as raised:
        check_handlers(PIPELINE, tables.pop, data={"task": "x"})
    assert raised.value.rule == "mistake"
    assert isinstance(raised.value.__cause__, IndexError)


def test_a_handler_that_blocks_is_reported_and_stopped():
    stopped = threading.Event()
    blocks = GOOD | {"planning": lambda visit: visit.stop.wait() and stopped.set()}
    with pytest.raises(LoopFailed, match="had not returned after 1s") as raised:
        check_handlers(PIPELINE, blocks, timeout=1)
    assert raised.value.rule == "never_stops"
    assert stopped.wait(30)


def test_a_table_with_takeovers_a_fault_edge_and_a_backoff_is_checked():
    def new_owner():
        def coding(visit):
            numbers.add(visit.number)
            return visit.ask(real_agent, "Code it") and "coded"

        return {"coding": coding, "checking": checking, "resting": WAIT}

    def checking(visit):
        return visit.ask(real_agent, "Review it", role="reviewer").verdict

    numbers = set()
    check_handlers(FIX, new_owner)
    assert numbers == {1, 2, 3, 4}  # a fault that lasts is rested after three times


def test_a_handler_that_a_takeover_breaks_is_found():
    def new_owner():
        kept = {}
        return {
            "coding": lambda visit: kept.update(verdict="approve") or "coded",
            "checking": lambda visit: kept["verdict"],
            "resting": WAIT,
        }

    with pytest.raises(LoopFailed, match="checking -owner_lost-> checking") as raised:
        check_handlers(FIX, new_owner)
    assert (raised.value.rule, raised.value.faults) == ("mistake", ("owner_lost",))
