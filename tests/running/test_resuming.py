"""A visit survives its owner, and a resumed handler pays for no finished turn twice."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs
import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    BadInput,
    BaseAgent,
    CommandAgent,
    Edge,
    InvalidTransition,
    Limits,
    Report,
    Spec,
    SpecError,
    State,
    Step,
    Usage,
    aio,
    run,
)
from mam_fsm.registry import changes
from tests.running.test_run import events, reaches
from tests.support import python, until

FIX = Spec(
    "fix",
    initial="coding",
    deadline=7200,
    takeovers=2,
    states=[
        State("coding", deadline=1800),
        State("checking", deadline=600),
        State("resting", backoff=(0.01, 0.04)),
        State("done", outcome="success"),
        State("failed", outcome="failure"),
    ],
    edges=[
        Edge("coding", "coded", "checking"),
        Edge("checking", "approve", "done"),
        Edge("checking", "revise", "coding", limit=2, otherwise="failed"),
        Edge("coding", "fault", "resting", limit=3, otherwise="failed"),
        Edge("resting", "timeout", "coding"),
        Edge("*", "timeout", "failed"),
        Edge("*", "fail", "failed"),
    ],
)


def fix(reg, coding, checking=lambda visit: "approve", spec=FIX):
    return run(reg, spec, {"coding": coding, "checking": checking, "resting": WAIT}, id="j")


def record_death(ownership):
    """Spare the wait for a lease to run out, which is what tells PostgreSQL of a death."""
    ownership.core.change(ownership.row.id, changes.lose_owner, ownership.token)


def die(visit):
    """End this owner as a lost lease does, and wait to be stopped."""
    visit._state.ownership._lose()
    record_death(visit._state.ownership)
    visit.stop.wait(30)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def echo(paid):
    def agent(turn):
        paid.append(turn.prompt)
        return Report("done", f"{turn.prompt} {len(paid)}", Usage(usd=1))

    return agent


KILLED = """
    import os, sys
    from mam_fsm import Registry, Report
    from tests.running.test_resuming import fix

    def agent(turn):
        print(turn.prompt)
        return Report("done", turn.prompt.upper())

    def code(visit):
        said = [visit.ask(agent, "one").text, visit.ask(agent, "two").text]
        if sys.argv[2] == "die":
            os.kill(os.getpid(), 9)
        print(*said, visit.ask(agent, "three").text, visit.number, visit.entered_by)
        return "coded"

    fix(Registry(sys.argv[1], lease=1), code)
"""


def test_a_handler_that_is_killed_after_two_of_three_turns_pays_for_three(reg, location):
    with python(KILLED, location, "die") as first:
        assert first.stdout.read().split() == ["one", "two"]
    reaches(reg, "coding")
    next(reg.follow(job="j"))
    with python(KILLED, location, "live") as second:
        assert second.stdout.read().splitlines() == ["three", "ONE TWO THREE 1 None"]
    assert events(reg) == "owner_lost coded approve"


def test_the_nth_request_gets_the_nth_answer_and_costs_nothing(reg, echo, paid):
    reg.set_limits(Limits(tree_turns=3))
    seen = []

    def code(visit):
        seen.append([visit.ask(echo, "same") for _ in range(min(2 + len(seen), 3))])
        return die(visit) if len(seen) < 3 else "coded"

    job = fix(reg, code)
    assert [report.text for report in seen[2]] == ["same 1", "same 2", "same 3"]
    assert (job.state, job.usage.usd, seen[0]) == ("done", 3, seen[2][:2])


def test_one_death_too_many_fails_the_job(reg):
    assert fix(reg, die).reason == "owner_lost"
    assert events(reg) == "owner_lost owner_lost fail"


@pytest.mark.parametrize(
    ("reason", "prompts"),
    [
        *((why, ["a"]) for why in ("usage_limit", "daily_limit", "provider_error", "needs_login")),
        *((why, ["a", "a"]) for why in ("agent_failed", "bad_report")),
    ],
)
def test_only_a_pause_resumes_a_handler(reg, echo, paid, reason, prompts):
    def second(turn):
        if turn.round == 1:
            raise AgentError(reason, "Later.")
        return Report("done")

    job = fix(reg, lambda visit: visit.ask(echo, "a") and visit.ask(second, "b") and "coded")
    assert (job.state, paid, events(reg)) == ("done", prompts, "fault timeout coded approve")


def test_a_step_by_anyone_else_ends_all_reuse(timed, echo, paid, pool):
    def code(visit):
        visit.ask(echo, "a")
        if visit.number == 1:
            raise AgentError("usage_limit", "Later.")
        return "coded"

    running = pool.submit(fix, timed, code)
    reaches(timed, "resting")
    timed.send("j", "timeout")
    assert (running.result(30).state, paid) == ("done", ["a", "a"])


def test_an_old_approval_never_answers_for_new_work(reg):
    verdicts, deaths = iter(["approve", "revise", "approve"]), []

    def reviewer(turn):
        return Report(next(verdicts))

    def check(visit):
        verdict = visit.ask(reviewer, "Look", "reviewer").verdict
        if visit.number == 1 and not deaths:
            deaths.append(die(visit))
        return "revise" if visit.number == 1 else verdict

    fix(reg, lambda visit: "coded", check)
    assert events(reg) == "coded owner_lost revise coded revise coded approve"


def test_a_fault_that_the_handler_caught_is_not_paid_for_again(reg, paid):
    def broken(turn):
        paid.append(turn.prompt)
        return Report("failed", "No.") if turn.prompt == "says" else 1 / 0

    def code(visit):
        for prompt in ("says", "raises"):
            with pytest.raises(AgentError) as fault:
                visit.ask(broken, prompt)
            faults.append(fault.value.detail)
        return die(visit) if len(faults) == 2 else "coded"

    faults = []
    assert (fix(reg, code).state, paid) == ("done", ["says", "raises"])
    assert faults[:2] == faults[2:]


def saying(word, _turn=None):
    return Report("done", word) if _turn else lambda turn: Report("done", word)


class Named:
    def __init__(self, word):
        self.word = word

    def __call__(self, turn):
        return Report("done", self.word)


@attrs.define
class Client:
    model: str
    last_prompt: str = ""

    def complete(self, turn):
        self.last_prompt = turn.prompt
        return Report("done", self.model)


class Unbound:
    __slots__ = ()

    def __getattr__(self, name):
        raise RuntimeError("working outside of a request")


@attrs.define
class Bot:
    client: Client
    request: Unbound = attrs.Factory(Unbound)

    def __call__(self, turn):
        return self.client.complete(turn)


def through(client):
    return lambda turn: client.complete(turn)


def with_environment(word):
    return CommandAgent(["sh", "-c", 'echo done; echo "$WORD"'], env={**os.environ, "WORD": word})


@pytest.mark.parametrize(
    "agents",
    [
        [lambda turn: Report("done", "a"), lambda turn: Report("done", "b")],
        [saying("a"), saying("b")],
        [partial(saying, "a"), partial(saying, "b")],
        [Named("a"), Named("b")],
        [Client("a").complete, Client("b").complete],
        [through(Client("a")), through(Client("b"))],
        [Bot(Client("a")), Bot(Client("b"))],
    ],
    ids=["lambdas", "closures", "partials", "objects", "methods", "clients", "nested"],
)
def test_two_agents_with_one_label_never_get_each_others_answers(reg, agents):
    said = []

    def code(visit):
        if not said:
            said.append(visit.ask(agents[0], "same").text)
            die(visit)
        said.extend(visit.ask(agent, "same").text for agent in reversed(agents))
        return "coded"

    with suppress(InvalidTransition):
        fix(reg, code)
    assert said == ["a", "b", "a"]
    assert [entry.kind for entry in reg.log("j")].count("turn") == 2


def test_a_copy_of_the_environment_and_of_the_job_do_not_make_another_agent(
    reg, monkeypatch, tmp_path
):
    def code(visit):
        job = visit.job
        monkeypatch.setenv("INVOCATION", str(len(said)))
        agents = [*map(with_environment, "ba" if said else "ab"), lambda _: Report("done", job.id)]
        said.extend([visit.ask(agent, "same").text for agent in agents])
        return die(visit) if len(said) == 3 else "coded"

    said = []
    monkeypatch.chdir(tmp_path)
    fix(reg, code)
    assert said == [*"abjbaj"]
    assert [entry.kind for entry in reg.log("j")].count("turn") == 3


def test_parallel_turns_are_each_reused(reg, echo, paid):
    def code(visit):
        with ThreadPoolExecutor() as pool:
            rounds.append([r.text for r in pool.map(partial(visit.ask, echo), "abc")])
        rounds.append([r.text for r in visit.ask_all({"x": echo, "y": echo}, "d").values()])
        return die(visit) if len(rounds) == 2 else "coded"

    rounds = []
    fix(reg, code)
    assert (sorted(paid), rounds[:2]) == ([*"abcdd"], rounds[2:])


def test_a_key_stands_for_a_prompt_that_changes(reg, echo, paid):
    def code(visit):
        visit.ask(echo, f"at version {visit.job.version}", key="plan")
        return "coded" if visit.job.version else die(visit)

    assert (fix(reg, code).state, paid) == ("done", ["at version 0"])


def test_once_is_called_again_only_if_the_death_was_inside_it(reg):
    calls, results = [], []

    def code(visit):
        def second():
            calls.append("second")
            return die(visit) if len(calls) == 2 else None

        results.append(visit.once("first", lambda: calls.append("first") or {"pr": (1, 2)}))
        visit.once("second", second)
        return "coded"

    assert (fix(reg, code).state, calls) == ("done", ["first", "second", "second"])
    assert results == [{"pr": [1, 2]}] * 2


def test_a_result_of_once_that_is_not_json_is_named(reg):
    def code(visit):
        with pytest.raises(BadInput, match=r'once\("when"\).*not JSON'):
            visit.once("when", object)
        return "coded"

    assert fix(reg, code).state == "done"


def test_an_awaited_handler_is_resumed_too(location, paid):
    async def agent(turn):
        paid.append(turn.prompt)
        if paid == ["once", "plain", "a", "b"]:
            raise AgentError("usage_limit", "Later.")
        return Report("done")

    async def effect():
        paid.append("once")

    async def code(visit):
        await visit.once("awaited", effect)
        await visit.once("plain", lambda: paid.append("plain"))
        await visit.ask(agent, "a"), await visit.ask(agent, "b")
        return (await visit.registry.get("j")).state and "coded"

    async def main():
        handlers = {"coding": code, "checking": lambda visit: "approve", "resting": WAIT}
        async with aio.Registry(location) as reg:
            return await aio.run(reg, FIX, handlers, id="j")

    assert (asyncio.run(main()).state, paid) == ("done", ["once", "plain", "a", "b", "b"])


def test_a_retry_reuses_nothing_and_has_its_own_takeovers(reg, echo, paid):
    fix(reg, lambda visit: visit.ask(echo, "a") and die(visit))
    handlers = {"checking": lambda visit: "approve", "resting": WAIT}
    handlers["coding"] = lambda v: v.ask(echo, "a") and ("coded" if v.job.version else die(v))
    assert (run(reg, FIX, handlers, id=reg.retry("j").id).state, paid) == ("done", ["a", "a"])


def test_only_the_jobs_clock_runs_until_the_next_owner(timed, clock):
    with timed.job(FIX, "j") as job:
        clock.advance(1000)
        job.ownership.walk_away()
        record_death(job.ownership)
    next(timed.follow(job="j"))
    clock.advance(3000)
    assert [c.kind for c in timed.clocks("j")] == ["job"]
    with timed.own("j") as job:
        assert (job.state, job.deadline_at.timestamp() - clock.now) == ("coding", 1800)
        job.release()
    clock.advance(1800)
    assert timed.get("j").detail == "still coding after 30m"


def test_a_backoff_doubles_to_its_most_and_within_can_only_lengthen_it(timed):
    spec = attrs.evolve(
        FIX,
        states=[State("resting", 100, backoff=(10, 35)), *FIX.states[:2], *FIX.states[3:]],
        edges=[attrs.evolve(e, limit=9) if e.event == "fault" else e for e in FIX.edges],
    )
    timed.create(spec, "j")
    stays = []
    for within in (None, 1, None, None, 60, 500):
        job = timed.send("j", "fault", within=within)
        stays.append((job.deadline_at - job.entered_at).total_seconds())
        timed.send("j", "timeout")
    assert stays == [10, 20, 35, 35, 60, 100]


def test_fault_covers_neither_a_timeout_nor_a_death(reg):
    def times_out(visit):
        raise AgentError("timeout", "Slow.")

    assert fix(reg, times_out).state == "failed"
    reg.prune(0)
    fix(reg, die, spec=attrs.evolve(FIX, takeovers=0))
    assert events(reg) == "fail"


def test_takeovers_need_a_deadline():
    with pytest.raises(SpecError, match="takeovers needs the job's deadline"):
        attrs.evolve(FIX, deadline=None)


def test_one_handler_steps_among_its_states_until_it_leaves_them(reg):
    def both(visit):
        if visit.state == "coding":
            seen.append((visit.send(Step("coded", data={"n": 1})).data, visit.number))
        assert visit.registry is reg
        if visit.number == 1:
            visit.send("revise"), visit.send("fault")
            with pytest.raises(InvalidTransition):
                visit.send("timeout")
            return None
        return "approve"

    seen = []
    run(reg, FIX, {("coding", "checking"): both, "resting": WAIT}, id="j")
    assert events(reg) == "coded revise fault timeout coded approve"
    assert seen == [({"n": 1}, 1), ({"n": 1}, 2)]


def test_turns_that_name_a_session_share_what_was_saved_in_any_state(reg):
    def agent(turn):
        seen.append(turn.saved.get("n", 0))
        turn.job.save({"n": seen[-1] + 1})
        return Report("done")

    def asking(event):
        return lambda v: v.ask(agent, "x", session="s") and v.ask(agent, "y") and event

    seen = []
    fix(reg, asking("coded"), asking("approve"))
    assert seen == [0, 0, 1, 0]


def test_agents_that_differ_only_in_their_settings_never_get_each_others_answers(reg):
    def command(word):
        return CommandAgent(["sh", "-c", "echo done; echo $WORD"], env={"WORD": word})

    def closure(settings):
        return lambda turn: Report("done", settings["word"])

    said = []

    def code(visit):
        word = "b" if said else "a"
        said.extend(visit.ask(a, "same").text for a in (command(word), closure({"word": word})))
        return "coded" if word == "b" else die(visit)

    fix(reg, code)
    assert said == ["a", "a", "b", "b"]


def test_an_agent_may_close_over_a_variable_that_has_no_value_yet(reg):
    def code(visit):
        return visit.ask(lambda turn: Report("done") if turn.round else later, "a") and "coded"

    later = fix(reg, code)
    assert later.state == "done"


def test_a_turn_in_another_state_ends_the_reuse_of_an_approval(timed, clock, pool):
    edges = [Edge("coding", "timeout", "checking"), Edge("checking", "usage_limit", "resting")]
    spec, seen = attrs.evolve(FIX, edges=[*FIX.edges, *edges]), []

    def coder(turn):
        if turn.round == 2:
            clock.advance(1800)
            timed.get("j")
            turn.stop.wait(30)
        return Report("done")

    def check(visit):
        visit.ask(lambda turn: seen.append(turn.round) or Report("approve"), "Look", "reviewer")
        if visit.number == 1:
            raise AgentError("usage_limit", "Later.")
        return "approve"

    running = pool.submit(fix, timed, lambda v: v.ask(coder, "Code") and "coded", check, spec)
    reaches(timed, "resting")
    clock.advance(1)
    timed.get("j")
    assert (running.result(30).state, seen) == ("done", [1, 2])


def test_a_pause_lets_the_other_agents_finish_and_keeps_their_answers(reg, paid):
    def limited(turn):
        if turn.round == 1:
            raise AgentError("usage_limit", "Later.")
        return Report("done")

    def slow(turn):
        paid.append(turn.round)
        until(lambda: any(entry.kind == "fault" for entry in reg.log("j")))
        turn.stop.wait(0.2)
        return Report("done")

    job = fix(reg, lambda visit: visit.ask_all({"a": limited, "b": slow}, "Go") and "coded")
    assert (job.state, paid) == ("done", [1])


def test_once_in_a_loop_does_each_items_work_once(reg, paid):
    def code(visit):
        results.append([visit.once("pr", lambda x=x: paid.append(x) or x) for x in "abc"])
        return die(visit) if len(results) == 1 else "coded"

    results = []
    fix(reg, code)
    assert (paid, results) == ([*"abc"], [[*"abc"]] * 2)


def test_a_review_that_was_begun_before_anothers_step_is_not_picked_up(reg):
    class Pane(BaseAgent):
        def address(self):
            return "pane"

        def deliver(self, turn):
            seen.append((turn.prompt, turn.resumes))
            return Path("report")

        def collect(self, turn):
            if len(seen) == 1:
                die(visits[0])
            return Report("approve")

    def check(visit):
        visits.append(visit)
        if len(visits) == 2:
            return "revise"
        return visit.ask(Pane(), f"Version {visit.number}", "reviewer", key="review").verdict

    seen, visits = [], []
    assert fix(reg, lambda visit: "coded", check).state == "done"
    assert seen == [("Version 1", None), ("Version 2", None)]


def test_a_handler_waits_for_its_child_that_another_owner_still_runs(reg, pool):
    reg.create(FIX, "parent")
    handlers = {"coding": lambda visit: 1 / 0, "checking": lambda visit: "approve", "resting": WAIT}
    with reg.job(FIX, "child", parent="parent") as child:
        waiting = pool.submit(run, reg, FIX, handlers, id="child", parent="parent")
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        child.send("coded"), child.send("approve")
    assert waiting.result(30).state == "done"


def test_a_wait_that_an_owner_dies_in_before_it_lets_go_keeps_its_clock(timed, clock):
    states = [State("resting", deadline=5) if s.backoff else s for s in FIX.states]

    def code(visit):
        if visit.number > 1:
            return "coded"
        timed.send("j", "fault")
        die(visit)
        return clock.advance(6)

    fix(timed, code, spec=attrs.evolve(FIX, states=states))
    assert events(timed) == "fault owner_lost timeout coded approve"
