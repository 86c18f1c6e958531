from contextlib import suppress

import pytest

from mam_fsm import WAIT, AgentError, MamError, Step
from mam_fsm.testing import LoopFailed, check_handlers
from tests.machine.samples import PIPELINE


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
    assert check_handlers(PIPELINE, GOOD | {"checking": checking}, data={"task": "x"}) > 40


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
