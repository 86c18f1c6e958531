"""What a handler's `ask` and `once` refuse, and which stored answer each request is given."""

import re
from contextlib import suppress
from enum import Enum
from pathlib import Path

import attrs
import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    BadInput,
    BaseAgent,
    Edge,
    InvalidTransition,
    JobFinished,
    Report,
    StaleVersion,
    Step,
    Usage,
    ask,
    run,
)
from mam_fsm.registry import changes, reuse
from mam_fsm.running.turns import PROMPT_LIMIT
from tests.running.test_resuming import FIX, die, fix
from tests.running.test_run import events
from tests.support import until

LOOPING = attrs.evolve(FIX, edges=[*FIX.edges, Edge("coding", "again", "coding", 3, "failed")])


class Recorder(BaseAgent):
    """An agent that keeps its turns. With an address it stands for a pane."""

    def __init__(self, address=None, answer=lambda turn: Report("done", "1")):
        self._address, self._answer, self.turns = address, answer, []

    def address(self):
        return self._address

    def deliver(self, turn):
        self.turns.append(turn)
        return Path("report")

    def collect(self, turn):
        return self._answer(turn)


def done(turn):
    return Report("done", turn.prompt)


def across_a_death(reg, before, after=None, spec=FIX):
    """Return what one call gives the first owner's handler, and another gives the second's."""
    results = []

    def code(visit):
        results.append(((after or before) if results else before)(visit))
        return die(visit) if len(results) == 1 else "coded"

    job = fix(reg, code, spec=spec)
    assert job.state == "done", job.detail
    return results


def in_a_visit(reg, call, spec=FIX):
    """Return what a call gives a handler, or the error that it raises there."""
    results = []

    def code(visit):
        try:
            results.append(call(visit))
        except Exception as error:
            results.append(error)
        return "coded"

    fix(reg, code, spec=spec)
    return results[0]


def turns_paid(reg):
    return [entry.kind for entry in reg.log("j")].count("turn")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"session": ""}, BadInput, "session must be a name, which is text, not ''"),
        ({"key": 1}, BadInput, "key must be a name, which is text, not 1"),
        ({"folder": "here"}, BadInput, "folder must be a pathlib.Path, not 'here'"),
        ({"round": 0}, BadInput, "round must be"),
        ({"role": "judge"}, BadInput, ".*'judge'"),
        ({"prompt": " "}, BadInput, "the prompt must be text that is not blank"),
        ({"prompt": "x" * PROMPT_LIMIT, "returns": int}, BadInput, "the prompt, with its JSON"),
        ({"kee": "a"}, TypeError, r"ask\(\) got an unexpected keyword argument 'kee'"),
    ],
)
def test_a_bad_request_is_named_and_costs_no_turn(reg, options, error, words):
    raised = in_a_visit(reg, lambda visit: visit.ask(done, **{"prompt": "Go", **options}))
    assert (type(raised), turns_paid(reg)) == (error, 0)
    assert re.match(words, str(raised))


def test_a_session_is_for_one_agent_at_a_time(reg):
    raised = in_a_visit(reg, lambda v: v.ask_all({"a": done, "b": done}, "Go", session="s"))
    assert "2 agents cannot share it" in str(raised)


@pytest.mark.parametrize("name", ["", 1])
def test_once_needs_a_name(reg, name):
    raised = in_a_visit(reg, lambda visit: visit.once(name, int))
    assert str(raised) == f"once needs a name, which is text, not {name!r}"


def test_an_agent_that_cannot_give_its_address_is_a_fault_with_its_name(reg):
    class Lost(Recorder):
        def address(self):
            raise OSError("No server.")

    raised = in_a_visit(reg, lambda visit: visit.ask_all({"scout": Lost()}, "Go"))
    assert (raised.reason, "scout" in raised.detail) == ("injection_failed", True)


def test_a_turn_gets_what_the_request_says(reg, tmp_path):
    agent = Recorder()
    options = {"round": 1, "session": "s", "folder": tmp_path}
    in_a_visit(reg, lambda v: (v.ask(agent, "Go", **options), v.ask(agent, "Go", round=7)))
    assert [(turn.round, turn.session, turn.folder) for turn in agent.turns] == [
        (1, "s", tmp_path),
        (7, None, None),
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"prompt": "Other"}),
        ({}, {"role": "reviewer"}),
        ({}, {"folder": Path("/")}),
        ({"session": "a"}, {"session": "b"}),
        ({"key": "a"}, {"key": "b"}),
        ({"key": "a", "returns": int}, {"key": "a", "returns": float}),
        ({"returns": int}, {"prompt": "Other", "returns": int}),
        ({"key": "a", "returns": int}, {"key": "b", "returns": int}),
        ({"session": "a", "key": "bc"}, {"session": "ab", "key": "c"}),
    ],
)
def test_a_request_that_differs_in_any_part_gets_no_stored_answer(reg, first, second):
    def agent(turn):
        return Report("done" if turn.role == "worker" else "approve", "1")

    def asking(options):
        return lambda visit: visit.ask(agent, **{"prompt": "Go", **options})

    across_a_death(reg, asking(first), asking(second))
    assert turns_paid(reg) == 2


def test_a_prompt_that_is_not_utf_8_has_a_stored_answer_too(reg):
    across_a_death(reg, lambda visit: visit.ask(lambda turn: Report("done"), "caf\udce9"))
    assert turns_paid(reg) == 1


def test_a_validator_is_run_again(reg):
    class Free(Recorder):
        is_paid = False

    agent = Free("checks")
    across_a_death(reg, lambda visit: visit.ask(agent, "Go"))
    assert len(agent.turns) == 2


def test_each_result_of_once_is_found_by_its_name(reg):
    results = across_a_death(
        reg,
        lambda visit: [visit.once("a", lambda: 1), visit.once("b", lambda: 2)],
        lambda visit: [visit.once("b", int), visit.once("a", int)],
    )
    assert results == [[1, 2], [2, 1]]
    assert [entry.text for entry in reg.log("j") if entry.kind == "once"] == ["a", "b"]


def test_a_stored_fault_is_the_same_fault(reg):
    def broken(turn):
        raise AgentError("bad_report", "Garbled.", 5)

    def asking(visit):
        with pytest.raises(AgentError) as caught:
            visit.ask(broken, "Go")
        return caught.value.reason, caught.value.detail, caught.value.retry_in

    assert (across_a_death(reg, asking), turns_paid(reg)) == (
        [("bad_report", "Garbled.", 5)] * 2,
        1,
    )


@pytest.mark.parametrize(("text", "shown"), [("No.", "No."), ("", "(no details)")])
def test_a_stored_failure_has_its_report(reg, text, shown):
    report = Report("failed", text, Usage(usd=1))

    def asking(visit):
        with pytest.raises(AgentError) as caught:
            visit.ask(lambda turn: report, "Go")
        return caught.value.reason, caught.value.detail, caught.value.report

    wanted = ("agent_failed", f"the worker reported failure: {shown}", report)
    assert across_a_death(reg, asking) == [wanted] * 2


def test_a_handlers_own_step_ends_the_reuse_and_starts_the_count_again(reg):
    calls = []

    def count(visit):
        return visit.once("n", lambda: calls.append(1) or len(calls))

    def around_a_step(visit):
        return count(visit), visit.send("again").version, count(visit), visit.entered_by.event

    results = across_a_death(reg, around_a_step, spec=LOOPING)
    assert results == [(1, 1, 2, "again"), (2, 3, 3, "again")]


def test_a_turn_takes_those_of_its_own_steps_that_have_an_edge(reg):
    def code(visit):
        visit.ask(done, "Go", on_free="again", on_delivered=Step("again", "sent"))
        visit.ask(done, "Go", on_free="unknown")
        return visit.entered_by.reason

    assert in_a_visit(reg, code, LOOPING) == "sent"
    assert events(reg) == "again again coded approve"


@pytest.mark.parametrize(
    ("call", "action"),
    [
        (lambda visit: visit.ask(done, "Go"), "ask"),
        (lambda visit: visit.once("a", lambda: 1 / 0), "call once"),
        (lambda visit: visit.send("fail"), '"fail"'),
    ],
)
@pytest.mark.parametrize(
    ("event", "error", "why"),
    [
        ("coded", StaleVersion, "its handler's visit is over"),
        ("timeout", JobFinished, "it has ended as failed (timeout)"),
    ],
)
def test_a_visit_that_is_over_starts_nothing(reg, call, action, event, error, why):
    raised = in_a_visit(reg, lambda visit: visit.send(event) and call(visit))
    assert (type(raised), str(raised)) == (error, f"job j: cannot {action}; {why}")


def test_a_result_that_comes_after_the_visit_is_not_stored(reg):
    raised = in_a_visit(reg, lambda visit: visit.once("a", lambda: visit.send("coded").state))
    assert str(raised) == "job j: cannot store a result; its handler's visit is over"
    assert "once" not in [entry.kind for entry in reg.log("j")]


def test_a_turn_whose_own_step_ends_the_visit_is_not_sent(reg):
    agent = Recorder()
    raised = in_a_visit(reg, lambda visit: visit.ask(agent, "Go", on_free="coded"))
    assert (str(raised), agent.turns) == ("job j: cannot ask; its handler's visit is over", [])


def test_a_refused_step_leaves_the_visit_as_it_was(reg):
    def code(visit):
        with pytest.raises(InvalidTransition):
            visit.send("unknown")
        return visit.send(Step("again", "why", "More.", {"n": 1}, within=7))

    job = in_a_visit(reg, code, LOOPING)
    assert (job.reason, job.detail, job.data) == ("why", "More.", {"n": 1})
    assert (job.deadline_at - job.entered_at).total_seconds() == pytest.approx(7)


@pytest.mark.parametrize("reason", ["usage_limit", "bad_report"])
def test_a_fault_that_will_not_be_resumed_stops_the_other_agents(reg, reason):
    def broken(turn):
        raise AgentError(reason, "No.")

    def slow(turn):
        stopped.append(turn.stop.wait(30))
        return Report("done")

    def asking(visit):
        return visit.ask_all({"a": broken, "b": slow}, "Go")

    stopped = []
    handlers = {"coding": asking, "checking": asking, "resting": WAIT}
    # Only "coding" has an edge for a fault, and only a limit is a pause.
    first = "checking" if reason == "usage_limit" else "coding"
    job = run(reg, attrs.evolve(FIX, initial=first), handlers)
    assert (job.state, all(stopped)) == ("failed", True)


@pytest.mark.parametrize(
    ("role", "options", "resumes"),
    [
        ("worker", {}, "takeover"),
        ("worker", {"key": "k"}, None),
        ("worker", {"key": "k", "on_delivered": "unknown"}, "takeover"),
        ("reviewer", {}, None),
    ],
)
def test_which_open_turns_outlast_a_step(reg, role, options, resumes):
    def answer(turn):
        if len(pane.turns) == 1:
            die(visits[0])
        return Report("done" if role == "worker" else "approve")

    def code(visit):
        visits.append(visit)
        if len(visits) == 2:
            return "again"
        return visit.ask(pane, "Go", role, **options) and "coded"

    pane, visits = Recorder("pane", answer), []
    assert fix(reg, code, spec=LOOPING).state == "done"
    assert [turn.resumes for turn in pane.turns] == [None, resumes]


@pytest.mark.parametrize(
    ("first", "second", "resumes"),
    [
        ({}, {}, "takeover"),
        ({}, {"prompt": "Other"}, None),
        ({"key": "k"}, {"key": "k", "prompt": "Other"}, "takeover"),
    ],
)
def test_an_open_turn_is_picked_up_only_by_its_own_request(reg, first, second, resumes):
    def answer(turn):
        if len(pane.turns) == 1:
            die(visits[0])
        return Report("done")

    def code(visit):
        visits.append(visit)
        options = first if len(visits) == 1 else second
        return visit.ask(pane, **{"prompt": "Go", **options}) and "coded"

    pane, visits = Recorder("pane", answer), []
    assert fix(reg, code).state == "done"
    assert [turn.resumes for turn in pane.turns] == [None, resumes]


@pytest.mark.parametrize(("deadline", "left"), [(30, 20), (600, 585)])
def test_a_turn_leaves_time_to_say_that_it_took_too_long(timed, deadline, left):
    coding = attrs.evolve(FIX.states[0], deadline=deadline, heartbeat=10)
    spec = attrs.evolve(FIX, states=[coding, *FIX.states[1:]])
    agent = Recorder(answer=lambda turn: Report("done", str(turn.job.seconds_left())))
    assert float(in_a_visit(timed, lambda visit: visit.ask(agent, "Go"), spec).text) == left


def test_a_visit_changes_its_job_only_while_the_job_is_as_it_left_it(reg):
    def code(visit):
        visit._state.change(changes.amend, {"n": 1}, {})
        seen.append(visit.job.data)
        reg.send("j", "coded")
        visit._state.change(changes.amend, {"n": 2}, {})

    seen = []
    assert isinstance(in_a_visit(reg, code), StaleVersion)
    assert seen == [reg.get("j").data] == [{"n": 1}]


def test_a_visit_knows_where_an_edge_leads_once_its_limit_is_used_up(reg):
    def code(visit):
        return [visit.send("again") and visit._state.state_after("again") for _ in range(3)]

    assert in_a_visit(reg, code, LOOPING) == ["coding", "coding", "failed"]


def test_a_turn_that_takes_a_step_keeps_its_place_among_equal_requests(reg):
    agent = Recorder("pane", lambda turn: Report("done", str(len(agent.turns))))

    def twice(visit):
        return visit.ask(agent, "Go", on_free="again").text, visit.ask(agent, "Go").text

    assert across_a_death(reg, twice, spec=LOOPING) == [("1", "2")] * 2


def test_an_answer_outlasts_several_pauses_and_the_turns_between_them(reg):
    def limited(turn):
        if turn.round < 3:
            raise AgentError("usage_limit", "Later.")
        return Report("done")

    agent = Recorder("pane")
    job = fix(reg, lambda visit: visit.ask(agent, "a") and visit.ask(limited, "b") and "coded")
    assert (job.state, len(agent.turns)) == ("done", 1)


def test_a_pause_with_an_edge_of_its_own_lets_the_other_agents_finish(reg):
    def limited(turn):
        raise AgentError("usage_limit", "Later.")

    def slow(turn):
        until(lambda: any(entry.kind == "fault" for entry in reg.log("j")))
        turn.stop.wait(0.1)
        return Report("done")

    spec = attrs.evolve(FIX, edges=[*FIX.edges, Edge("checking", "usage_limit", "failed")])
    fix(reg, lambda visit: "coded", lambda v: v.ask_all({"a": limited, "b": slow}, "Go"), spec)
    assert "report" in [entry.kind for entry in reg.log("j")]


def test_a_scopes_turn_takes_its_steps_from_wherever_the_job_is(reg):
    class Moving(Recorder):
        def deliver(self, turn):
            reg.send("j", "coded")
            return super().deliver(turn)

    spec = attrs.evolve(
        FIX, edges=[*FIX.edges, Edge("checking", "delivered", "checking", 1, "failed")]
    )
    with reg.job(spec, "j") as job:
        ask(job, Moving(), "Go")
        job.send("approve")
    assert events(reg) == "coded delivered approve"


def test_each_agent_gets_its_own_prompt_and_the_schema(reg):
    agents, prompts = {"a": Recorder("left"), "b": Recorder("right")}, {"a": "One", "b": "Two"}
    assert in_a_visit(reg, lambda v: v.ask_all(agents, prompts, returns=int)) == {"a": 1, "b": 1}
    turns = [turn for agent in agents.values() for turn in agent.turns]
    assert [(turn.prompt[:3], bool(turn.schema)) for turn in turns] == [
        ("One", True),
        ("Two", True),
    ]


def test_a_pane_has_one_conversation_whatever_session_is_named(reg):
    def answer(turn):
        turn.job.save({"asked": turn.prompt})
        return Report("done")

    pane = Recorder("pane", answer)
    in_a_visit(reg, lambda visit: [visit.ask(pane, name, session=name) for name in "ab"])
    assert [turn.saved for turn in pane.turns] == [{}, {"asked": "a"}]


def test_a_visit_shows_its_job_as_of_its_last_step(reg):
    def code(visit):
        before = visit.job.version, visit.entered_by
        return before, (visit.send("again").version, visit.entered_by.event)

    assert in_a_visit(reg, code, LOOPING) == ((0, None), (1, "again"))


def test_an_event_may_be_a_member_of_an_enum(reg):
    members = Enum("Events", {"ONE_MORE": "again", "again": 1})
    assert in_a_visit(reg, lambda v: [v.send(e).version for e in members], LOOPING) == [1, 2]


def test_a_handlers_step_is_refused_after_anothers(reg):
    raised = in_a_visit(reg, lambda visit: reg.send("j", "coded") and visit.send("approve"))
    assert isinstance(raised, StaleVersion)


def test_a_handlers_step_into_a_wait_lets_go_of_the_job(reg):
    def code(visit):
        return visit.send("fault") and visit._state.row.owner

    assert in_a_visit(reg, code) is None


@pytest.mark.parametrize(
    ("reason", "is_own", "after"),
    [
        ("owner_lost", True, '{"checking":1,"coding":2}'),
        ("timeout", True, '{"checking":1}'),
        ("timeout", False, None),
        ("usage_limit", False, None),
        ("bad_report", True, None),
    ],
)
def test_only_the_librarys_own_steps_keep_handlers_resumable(reg, reason, is_own, after):
    row = in_a_visit(reg, lambda visit: visit._state.row)
    row = row._replace(resumable='{"checking":1,"coding":2}')
    assert reuse.resumable_after(row, reason, is_own) == after


def test_a_fault_is_raised_once_the_other_turns_have_stopped_and_are_forgotten(reg):
    def code(visit):
        with pytest.raises(AgentError, match="division"):
            visit.ask_all({"a": lambda turn: until(lambda: slow.turns) and 1 / 0, "b": slow}, "Go")
        return slow.turns[0].stop.is_set(), list(visit._state.turns)

    slow = Recorder("pane", lambda turn: turn.stop.wait(30) and Report("done"))
    assert in_a_visit(reg, code) == (True, [])


def test_a_step_gives_a_handler_all_its_children_again(reg):
    assert in_a_visit(reg, lambda v: v.send("again") and v._state.children_asked, LOOPING) == 0


def test_a_handler_cannot_go_on_after_a_step_that_may_have_been_stored(reg, monkeypatch):
    def code(visit):
        with monkeypatch.context() as patch, suppress(ZeroDivisionError):
            patch.setattr(reg.core, "step", lambda id, message: 1 / 0)
            visit.send("coded")
        raise AgentError("bad_report", "Later.")

    with pytest.raises(ZeroDivisionError):
        fix(reg, code)
