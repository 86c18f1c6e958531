import asyncio
import threading
from contextlib import suppress

import pydantic
import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    BadInput,
    Edge,
    MamError,
    Registry,
    Spec,
    State,
    Step,
    delegate,
)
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


def table(*states, edges):
    ends = [State("done", outcome="success"), State("failed", outcome="failure")]
    usual = [Edge("*", "timeout", "failed"), Edge("*", "fail", "failed")]
    return Spec(states[0].name, states[0].name, [*states, *ends], [*edges, *usual], deadline=9000)


ONE = table(State("work", deadline=60), edges=[Edge("work", "ok", "done")])
PARENT = table(State("fan", deadline=600, each=ONE, most=3), edges=[Edge("fan", "ok", "done")])


def failure_of(*arguments, **options):
    with pytest.raises(LoopFailed) as raised:
        check_handlers(*arguments, **options)
    return raised.value


def broken(visit):
    raise NameError("never tried")


def needs_a_real_plan(visit):
    return "planned" if visit.ask(real_agent, "Plan").text else "fail"


def test_handlers_that_no_run_gets_past_do_not_pass():
    handlers = GOOD | {"planning": needs_a_real_plan, "coding": broken, "checking": broken}
    failure = failure_of(PIPELINE, handlers)
    assert failure.rule == "never_succeeds"
    assert "give answers=" in str(failure)
    assert failure_of(PIPELINE, handlers, answers={"planning": "1. x"}).rule == "mistake"


FORK = table(
    State("sort", deadline=60),
    State("rare", deadline=60),
    edges=[Edge("sort", "ok", "done"), Edge("sort", "odd", "rare"), Edge("rare", "ok", "done")],
)


def test_a_handler_that_is_never_called_does_not_pass():
    failure = failure_of(FORK, {"sort": lambda visit: "ok", "rare": broken})
    assert failure.rule == "never_called"
    assert "the handler of rare" in str(failure)


def test_handlers_behind_a_waits_other_events_are_called():
    spec = table(
        State("first", deadline=60),
        State("second", deadline=60),
        State("rare", deadline=60),
        edges=[
            *(Edge(state, "ok", "done") for state in ("first", "second", "rare")),
            Edge("first", "odd", "second"),
            Edge("second", "odd", "rare"),
        ],
    )
    failure = failure_of(spec, {"first": WAIT, "second": WAIT, "rare": broken})
    assert (failure.rule, failure.faults) == ("mistake", ("odd", "odd"))


class Plan(pydantic.BaseModel):
    steps: list[str]


@pytest.mark.parametrize(
    "answers",
    [
        {"work": Plan(steps=["a"])},
        {"work": {"steps": ["a"]}},
        {"work": '{"steps": ["a"]}'},
        lambda turn: {"steps": [turn.prompt[0]]},
    ],
)
def test_answers_reach_a_handler_that_asks_for_a_type(answers):
    def work(visit):
        return "ok" if visit.ask(real_agent, "a", returns=Plan).steps == ["a"] else "fail"

    check_handlers(ONE, {"work": work}, answers=answers)
    assert failure_of(ONE, {"work": work}).rule == "never_succeeds"


def test_answers_for_no_state_are_refused():
    with pytest.raises(BadInput, match="wrok"):
        check_handlers(ONE, {"work": broken}, answers={"wrok": ""})


def best_of_three(visit):
    approved = []
    for number in range(3):
        with suppress(AgentError):
            visit.ask(real_agent, f"Try approach {number}")
            approved += [visit.ask(real_agent, "Judge", role="reviewer").verdict == "approve"]
    return "ok" if any(approved) else "fail"


def test_a_failed_candidate_beside_an_approved_one_is_no_false_success():
    check_handlers(ONE, {"work": best_of_three})
    regardless = {"work": lambda visit: best_of_three(visit) and "ok"}
    assert failure_of(ONE, regardless).rule == "false_success"


def skips_its_second_step(visit):
    visit.ask(real_agent, "Write it")
    with suppress(AgentError):
        visit.ask(real_agent, "Test it")
    return "ok"


def hears_one_reviewer_of_two(visit):
    visit.ask(real_agent, "Write it")
    first, _ = (visit.ask(real_agent, "Review", role="reviewer") for _ in range(2))
    return "ok" if first.verdict == "approve" else "fail"


@pytest.mark.parametrize("work", [skips_its_second_step, hears_one_reviewer_of_two])
def test_a_yes_to_another_question_excuses_no_failure(work):
    assert failure_of(ONE, {"work": work}).rule == "false_success"


def test_a_handler_reads_the_registry_of_its_run():
    def work(visit):
        return "ok" if visit.registry.get(visit.job.id).state == "work" else "fail"

    check_handlers(ONE, {"work": work})


def racing(work, judge=any):
    def fan(visit):
        children = visit.each([{}] * 3, {"work": work}, first=True)
        return "ok" if judge(child.outcome == "success" for child in children) else "fail"

    return {"fan": fan}


def honest(visit):
    return visit.ask(real_agent, "Do it") and "ok"


def test_children_get_scripted_agents_and_faults():
    assert check_handlers(PARENT, racing(honest)) > 10
    assert failure_of(PARENT, racing(broken)).rule == "mistake"
    assert failure_of(PARENT, racing(skips_its_second_step)).rule == "false_success"
    assert "of its children in fan none" in str(failure_of(PARENT, racing(honest, judge=bool)))


@pytest.mark.parametrize(
    "call",
    [
        lambda visit: visit.ask("claude", "Do it"),
        lambda visit: visit.ask(real_agent, "Do it", key=5),
        lambda visit: visit.each([{}], {"work": honest}, concurrency=0)[0].check(),
    ],
)
def test_arguments_that_a_real_run_refuses_do_not_pass(call):
    assert failure_of(PARENT, {"fan": lambda visit: call(visit) and "ok"}).rule == "mistake"


def test_a_task_group_passes_on_faults_and_hides_no_mistake():
    def in_a_group(*calls):
        async def work(visit):
            async with asyncio.TaskGroup() as group:
                for call in calls:
                    group.create_task(call(visit))
            return "ok"

        return {"work": work}

    async def ask(visit):
        await visit.ask(real_agent, "Do it")

    async def crash(visit):
        broken(visit)

    check_handlers(ONE, in_a_group(ask))
    assert failure_of(ONE, in_a_group(ask, crash)).rule == "mistake"


def test_a_childs_wait_is_left():
    check_handlers(PARENT, racing(WAIT))


def test_a_job_that_a_handler_delegates_asks_no_real_agent(tmp_path):
    asked = []

    def work(visit, reg=None):
        job = delegate(reg or visit.registry, "task", worker=asked.append, parent=None)
        return "ok" if job.outcome == "success" else "fail"

    check_handlers(ONE, {"work": work})
    with Registry(tmp_path) as real:
        assert "use visit.registry" in str(failure_of(ONE, {"work": lambda v: work(v, real)}))
    assert not asked
