"""`visit.each`: children that a state's table allows, run by the handler that wants them."""

import asyncio
import os
import signal
import threading

import attrs
import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    Edge,
    InvalidTransition,
    Limits,
    Registry,
    Report,
    Spec,
    SpecError,
    State,
    Step,
    aio,
    diagram,
    run,
    serve,
    verify,
)
from tests.running.test_resuming import die
from tests.support import python, until

ENDS = [State("done", outcome="success"), State("failed", outcome="failure")]
USUAL = [Edge("*", "timeout", "failed"), Edge("*", "fail", "failed")]
PART = Spec(
    "part",
    "work",
    [State("work", deadline=60, turns=1), *ENDS],
    [Edge("work", "ok", "done"), *USUAL],
    deadline=600,
    takeovers=1,
)


def whole(part=PART, most=5, deadline=600):
    return Spec(
        "whole",
        "fan",
        [
            State("fan", deadline=deadline, turns=0, each=part, most=most),
            State("rest", deadline=60),
            *ENDS,
        ],
        [
            Edge("fan", "ok", "done"),
            Edge("fan", "pause", "rest", limit=1, otherwise="failed"),
            Edge("fan", "usage_limit", "rest", limit=1, otherwise="failed"),
            Edge("rest", "timeout", "fan"),
            *USUAL,
        ],
        deadline=6000,
        takeovers=1,
    )


def items(count):
    return [{"n": n} for n in range(count)]


def fan_out(work, count=3, **options):
    def fan(visit):
        children = visit.each(items(count), {"work": work}, **options)
        return Step("ok", data={"ends": [[c.data["n"], c.reason or c.state] for c in children]})

    return {"fan": fan, "rest": WAIT}


def until_stopped(visit):
    visit.stop.wait(30)


def children_of(reg, id="p"):
    return [job for job in reg.jobs() if job.parent == id]


def test_children_come_back_in_the_items_order_and_few_are_live_at_once(reg):
    live, pairs = [], threading.Barrier(2)

    def work(visit):
        live.append(len(reg.jobs(live=True)) - 1)
        pairs.wait(30)
        return "fail" if visit.job.data["n"] == 2 else "ok"

    job = run(reg, whole(), fan_out(work, 4, concurrency=2))
    assert job.data["ends"] == [[0, "done"], [1, "done"], [2, "fail"], [3, "done"]]
    assert max(live) == 2


def test_the_first_success_cancels_the_live_and_starts_no_more(reg):
    together = threading.Barrier(3)

    def work(visit):
        together.wait(30)
        return "ok" if visit.job.data["n"] == 1 else until_stopped(visit)

    job = run(reg, whole(), fan_out(work, 5, first=True), id="p")
    assert job.data["ends"] == [[0, "outrun"], [1, "done"], [2, "outrun"]]
    assert len(children_of(reg)) == 3


def test_more_than_most_is_over_budget_before_any_child_starts(reg):
    job = run(reg, whole(most=2), fan_out(lambda visit: "ok"), id="p")
    assert (job.reason, children_of(reg)) == ("over_budget", [])


def test_most_counts_every_call_in_a_visit_through_a_takeover(reg):
    owners = []

    def fan(visit):
        owners.append(len(owners))
        visit.each([{"owner": owners[-1]}] * 2, {"work": lambda visit: "ok"})
        return die(visit)

    job = run(reg, whole(most=3), {"fan": fan, "rest": WAIT}, id="p")
    assert (job.reason, len(children_of(reg))) == ("over_budget", 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("abc", {"work": until_stopped}), "a list with a dict"),
        (([1], {"work": until_stopped}), "must be a dict"),
        (([{}, {"x": object()}], {"work": until_stopped}), "JSON"),
        (([{}], {}), 'no handler for "work"'),
    ],
)
def test_bad_arguments_are_refused_before_any_child_starts(reg, arguments, words):
    job = run(reg, whole(), {"fan": lambda visit: visit.each(*arguments), "rest": WAIT}, id="p")
    assert (job.reason, children_of(reg)) == ("exception", [])
    assert words in job.detail


@pytest.mark.parametrize("event", ["pause", "fail", "cancel"])
def test_leaving_the_state_cancels_the_live_children_in_the_same_step(reg, pool, event):
    running = pool.submit(run, reg, whole(), fan_out(until_stopped, 5), id="p")
    until(lambda: len(children_of(reg)) == 3)
    reg.send("p", event)
    assert [child.outcome is None for child in children_of(reg)] == [False] * 3
    if event == "pause":
        reg.cancel("p")
    running.result(30)
    assert len(children_of(reg)) == 3


def test_a_parents_timeout_ends_its_children_and_stops_their_agents(timed, clock, pool):
    turns = []

    def agent(turn):
        turns.append(turn)
        turn.stop.wait(30)

    handlers = fan_out(lambda visit: visit.ask(agent, "go"))
    running = pool.submit(run, timed, whole(deadline=10), handlers, id="p")
    until(lambda: len(turns) == 3)
    clock.advance(11)
    assert not timed.jobs(live=True)
    assert running.result(30).reason == "timeout"
    until(lambda: all(turn.stop.is_set() for turn in turns))


def test_parents_that_fill_serve_do_not_starve_their_children(reg):
    for _ in range(3):
        reg.create(whole())
    serve(reg, whole(), fan_out(lambda visit: "ok"), concurrency=3, until_idle=True)
    assert [job.state for job in reg.jobs()] == ["done"] * 12


def test_a_child_that_waits_is_moved_from_outside(reg, pool):
    running = pool.submit(run, reg, whole(), fan_out(WAIT, 1), id="p")
    until(lambda: children_of(reg))
    reg.send(children_of(reg)[0].id, "ok")
    assert running.result(30).data["ends"] == [[0, "done"]]


KILLED = """
    import os, sys
    from mam_fsm import Registry, Report, run
    from tests.running.test_children import PART, attrs, fan_out, whole

    def agent(turn):
        print(turn.prompt, flush=True)
        return Report("done")

    def work(visit):
        visit.ask(agent, str(visit.job.data["n"]))
        return os.kill(os.getpid(), 9) if visit.job.data["n"] == 1 and sys.argv[3] else "ok"

    spec = whole(attrs.evolve(PART, takeovers=int(sys.argv[2])))
    run(Registry(sys.argv[1]), spec, fan_out(work, concurrency=1), id="p")
"""


@pytest.mark.parametrize(("takeovers", "second"), [(1, "done"), (0, "owner_lost")])
def test_after_a_kill_and_a_prune_no_finished_child_or_turn_is_repeated(
    reg, location, takeovers, second
):
    with python(KILLED, location, takeovers, "kill") as killed:
        assert (killed.stdout.read().split(), killed.wait()) == (["0", "1"], -signal.SIGKILL)
    reg.prune(older_than=0)
    with python(KILLED, location, takeovers, "") as resumed:
        assert resumed.stdout.read().split() == ["2"]
    assert reg.get("p").data["ends"] == [[0, "done"], [1, second], [2, "done"]]


@pytest.mark.parametrize(("how", "runs"), [("usage_limit", 2), ("pause", 4)])
def test_children_are_reused_after_a_limit_and_not_after_a_handlers_own_step(reg, how, runs):
    ran = []

    def fan(visit):
        visit.each([{}, {}], {"work": lambda visit: ran.append(visit.job.id) or "ok"})
        if visit.number > 1:
            return "ok"
        if how == "usage_limit":
            raise AgentError("usage_limit", "spent", retry_in=0.01)
        return Step("pause", within=0.01)

    assert run(reg, whole(), {"fan": fan, "rest": WAIT}).state == "done"
    assert len(set(ran)) == len(ran) == runs


def test_a_retry_has_children_of_its_own_and_a_dependent_waits_for_it(reg):
    def fan(visit):
        visit.each(items(2), {"work": lambda visit: "ok"})
        return "fail" if visit.job.id == "p" else "ok"

    handlers = {"fan": fan, "rest": WAIT}
    run(reg, whole(), handlers, id="p")
    again = reg.retry("p")
    reg.create(whole(), "next", needs=[again.id])
    serve(reg, whole(), handlers, until_idle=True)
    assert [len(children_of(reg, id)) for id in ("p", again.id, "next")] == [2, 2, 2]
    assert reg.get("next").state == "done"


def test_a_child_is_retried_only_through_its_parent(reg):
    run(reg, whole(), fan_out(lambda visit: "fail", 1), id="p")
    with pytest.raises(InvalidTransition, match="so retry p"):
        reg.retry(children_of(reg)[0].id)
    assert not reg.jobs(live=True)


def test_a_pause_in_a_task_group_repeats_only_the_children_that_it_cut_short(location):
    ran, second_began = [], asyncio.Event()

    async def work(visit):
        ran.append(visit.job.data["n"])
        if ran == [0, 1]:
            second_began.set()
            await asyncio.Event().wait()
        return "ok"

    async def at_a_limit():
        await second_began.wait()
        raise AgentError("usage_limit", "spent", retry_in=0.01)

    async def fan(visit):
        async with asyncio.TaskGroup() as group:
            each = group.create_task(visit.each(items(2), {"work": work}, concurrency=1))
            if visit.number == 1:
                group.create_task(at_a_limit())
        return [child.check() for child in each.result()] and "ok"

    async def main():
        async with aio.Registry(location) as reg:
            return await aio.run(reg, whole(), {"fan": fan, "rest": WAIT})

    assert (asyncio.run(main()).state, ran) == ("done", [0, 1, 1])


@pytest.mark.parametrize(
    ("old", "words"),
    [
        (whole(None, None), 'has no children in "fan"'),
        (
            whole(attrs.evolve(PART, edges=[Edge("work", "fine", "done"), *USUAL])),
            'has children in "fan" whose spec has no "ok" in "work"',
        ),
    ],
)
def test_a_live_job_whose_childrens_table_has_changed_is_left_alone(reg, old, words):
    reg.create(old, "p")
    handlers = fan_out(lambda visit: "ok")
    with pytest.raises(SpecError, match=words):
        run(reg, whole(), handlers, id="p")
    serve(reg, whole(), handlers, until_idle=True)
    assert [(job.id, job.version) for job in reg.jobs()] == [("p", 0)]


def test_first_is_true_or_false(reg):
    job = run(reg, whole(), fan_out(until_stopped, first="no"), id="p")
    assert "first must be True or False" in job.detail
    assert not children_of(reg)


def test_children_spend_their_trees_turns(reg):
    reg.set_limits(Limits(tree_turns=2))
    handlers = fan_out(lambda v: v.ask(lambda turn: Report("done"), "go") and "ok", concurrency=1)
    assert run(reg, whole(), handlers).data["ends"] == [
        [0, "done"],
        [1, "done"],
        [2, "over_budget"],
    ]


def test_the_next_serve_goes_on_with_the_children_of_one_that_was_stopped(location):
    async def main():
        started = []

        async def work(visit):
            started.append(visit.job.id)
            if len(started) <= 2:
                await asyncio.Event().wait()
            return "ok"

        async def fan(visit):
            children = await visit.each(items(2), {"work": work})
            return "ok" if all(child.state == "done" for child in children) else "fail"

        handlers = {"fan": fan, "rest": WAIT}
        async with aio.Registry(location) as reg:
            await reg.create(whole(), "p")
            serving = asyncio.create_task(aio.serve(reg, whole(), handlers))
            await asyncio.to_thread(until, lambda: len(started) == 2)
            serving.cancel()
            await asyncio.wait([serving])
            await aio.serve(reg, whole(), handlers, until_idle=True)
            assert [job.state for job in await reg.jobs()] == ["done"] * 3
            assert sorted(started[:2]) == sorted(started[2:])

    asyncio.run(main())


def test_ctrl_c_in_run_leaves_no_child_live(location):
    def work(visit):
        if visit.job.data["n"] == 2:
            os.kill(os.getpid(), signal.SIGINT)
        until_stopped(visit)

    with Registry(location) as reg:
        with pytest.raises(KeyboardInterrupt):
            run(reg, whole(), fan_out(work))
        assert not reg.jobs(live=True)


def test_children_are_counted_drawn_and_stored():
    spec = whole()
    assert verify(spec).worst_turns == 3 * 5 * 2  # three visits, each child with one takeover
    assert "runs up to 5 × part" in diagram(spec)
    assert Spec.from_dict(spec.to_dict()) == spec


def test_a_child_that_is_not_counted_or_not_safe_breaks_a_rule():
    uncounted = attrs.evolve(PART, states=[State("work", deadline=60), *ENDS])
    unsafe = attrs.evolve(PART, edges=[Edge("work", "ok", "done")])
    assert [v.rule for v in verify(whole(uncounted)).violations] == ["unbounded_turns"]
    assert [v.rule for v in verify(whole(unsafe)).violations] == ["unsafe_child"]


@pytest.mark.parametrize(
    ("part", "most", "words"), [(PART, None, "needs most"), (None, 2, "Spec"), (PART, 0, "most")]
)
def test_each_and_most_come_together(part, most, words):
    with pytest.raises(SpecError, match=words):
        whole(part, most)
