"""What a handler gets from an agent: typed answers, whole answers, and conversations."""

import asyncio
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    BadInput,
    CommandAgent,
    HeadlessAgent,
    Limits,
    Report,
    Usage,
    aio,
    ask,
    read_verdict,
)
from mam_fsm.agents.verdicts import TEXT_LIMIT
from mam_fsm.testing import ScriptedAgent
from tests.agents.panes import private_tmux
from tests.running.test_resuming import FIX, die, fix


@dataclass
class Plan:
    title: str
    steps: list[str]


PLAN, GOOD, BAD = Plan("T", ["a"]), '{"title": "T", "steps": ["a"]}', '{"title": "T"}'

#: Gives the nth run the nth answer, and logs each run. "codex" prints Codex's events.
PROGRAM = """
import json, os, sys
from pathlib import Path

with open("runs", "a") as runs:
    print(json.dumps({"args": sys.argv[2:], "prompt": sys.stdin.read()}), file=runs)
n = len(Path("runs").read_text().splitlines())
answer = json.loads(Path("answers").read_text())[n - 1]
if sys.argv[1] == "file":
    Path(os.environ["MAM_REPORT"]).write_text(answer)
elif sys.argv[1] == "printed":
    print(answer)
else:
    print(json.dumps({"type": "thread.started", "thread_id": f"{Path.cwd().name}-{n}"}))
    print(json.dumps({"type": "item.completed", "item": {"type": "agent_message", "text": answer}}))
    print(json.dumps({"type": "turn.completed"}))
"""


def runs(folder):
    return [json.loads(line) for line in (folder / "runs").read_text().splitlines()]


def answering(kind, folder, *answers):
    """Return an agent that gives these answers, and a function that lists its prompts."""
    if kind in ("codex", "file", "printed"):
        folder.mkdir(exist_ok=True)
        (folder / "answers").write_text(json.dumps(answers))
        argv = [sys.executable, "-Sc", PROGRAM, kind]
        agent = CommandAgent(argv, folder)
        if kind == "codex":
            agent = HeadlessAgent("codex", program=argv, cwd=folder)
        return agent, lambda: [run["prompt"] for run in runs(folder)]
    scripted = ScriptedAgent(*(Report("done", answer) for answer in answers))

    class Transport:
        deliver, collect = scripted.deliver, scripted.collect

    agents = {"scripted": scripted, "function": lambda t: scripted(t), "transport": Transport()}
    return agents[kind], lambda: [turn.prompt for turn in scripted.turns]


def result_of(reg, asking):
    """Return what `asking(visit)` returns in a handler, or the error that it raises."""
    results = []

    def code(visit):
        try:
            results.append(asking(visit))
        except (AgentError, BadInput) as error:
            results.append(error)
        return "coded"

    fix(reg, code).check()
    return results[0]


def plan_from(reg, agent, role="worker"):
    return result_of(reg, lambda visit: visit.ask(agent, "Plan it", role, returns=Plan))


KINDS = ["function", "transport", "scripted", "codex", "file", "printed"]
FOLLOWED_UP = [(kind, "worker") for kind in KINDS[:4]] + [(kind, "reviewer") for kind in KINDS]


@pytest.mark.parametrize("kind", KINDS)
def test_every_agent_is_given_the_schema_and_answers_with_the_type(reg, tmp_path, kind):
    agent, prompts = answering(kind, tmp_path, GOOD)
    assert plan_from(reg, agent) == PLAN
    [prompt] = prompts()
    assert '"required":["title","steps"]' in prompt
    assert '"done" if' not in prompt


@pytest.mark.parametrize(("kind", "role"), FOLLOWED_UP)
def test_a_misfit_gets_one_follow_up_with_the_error_in_the_same_turn(reg, tmp_path, kind, role):
    agent, prompts = answering(kind, tmp_path, BAD, GOOD)
    reg.set_limits(Limits(turns_per_day=1))
    assert plan_from(reg, agent, role) == PLAN
    assert "steps: Field required" in prompts()[1]


@pytest.mark.parametrize("first", [BAD, "No idea."])
@pytest.mark.parametrize("kind", KINDS)
def test_then_it_is_a_bad_report_and_a_worker_command_runs_once(reg, tmp_path, kind, first):
    agent, prompts = answering(kind, tmp_path, first, BAD, GOOD)
    error = plan_from(reg, agent)
    assert (error.reason, "does not fit" in error.detail) == ("bad_report", True)
    assert len(prompts()) == (1 if isinstance(agent, CommandAgent) else 2)


@pytest.mark.parametrize("role", ["worker", "reviewer"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_agent_may_still_say_failed(reg, tmp_path, kind, role):
    agent, prompts = answering(kind, tmp_path, "failed\nNo disk.")
    error = plan_from(reg, agent, role)
    assert (error.reason, error.report.text, len(prompts())) == ("agent_failed", "No disk.", 1)


@pytest.mark.parametrize(("second", "wanted"), [("[1]", [1]), ("[x]", "bad_report")])
def test_a_pane_gets_one_follow_up(reg, tmp_path, second, wanted):
    with private_tmux(tmp_path) as tmux:
        agent = tmux.scripted("--verdicts", f"done:[x],done:{second}")
        got = result_of(reg, lambda visit: visit.ask(agent, "Count", returns=list[int]))
        first, follow_up = tmux.prompts(agent)
    assert getattr(got, "reason", got) == wanted
    assert '"type":"array"' in first
    assert "Invalid JSON" in follow_up


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        (f"```json\n{GOOD}\n```", PLAN),
        (f"Here it is:\r\n```\r\n{GOOD}\r\n```\r\nGood luck.", PLAN),
        (f"\ufeffdone\n{GOOD}", PLAN),
        ('{"title":\n"failed",\n"steps": ["```"]}', Plan("failed", ["```"])),
        (f"failed\nIt would have been:\n```json\n{GOOD}\n```", "agent_failed"),
        ('{"verdict": "failed", "why": "No disk."}', "agent_failed"),
        (f"I could not complete the task. A sample:\n```json\n{GOOD}\n```", "bad_report"),
        (f"```json\n{GOOD}\n```\nor\n```json\n{GOOD}\n```", "bad_report"),
        ("done", "bad_report"),
        ("", "bad_report"),
    ],
)
def test_json_is_bare_or_fenced_and_the_words_around_it_can_take_it_back(reg, answer, wanted):
    got = plan_from(reg, lambda turn: Report("done", answer))
    assert getattr(got, "reason", got) == wanted


def test_a_trusted_exit_status_is_no_typed_answer(reg, tmp_path):
    assert plan_from(reg, CommandAgent(["true"], tmp_path, require_report=False)).reason == (
        "bad_report"
    )


def test_a_command_that_echoes_a_prompt_with_an_example_has_not_answered(reg, tmp_path):
    prompt, agent = f"Like this:\n```json\n{GOOD}\n```", CommandAgent(["cat"], tmp_path)
    assert result_of(reg, lambda v: v.ask(agent, prompt, returns=Plan)).reason == "bad_report"


def test_a_function_sees_the_schema_and_both_of_its_answers_are_paid_for(reg):
    agent = ScriptedAgent(Report("done", BAD, Usage(usd=1)), Report("done", GOOD, Usage(usd=2)))
    assert plan_from(reg, agent) == PLAN
    assert [turn.schema["required"] for turn in agent.turns] == [["title", "steps"]] * 2
    assert reg.get("j").usage.usd == 3


@pytest.mark.parametrize("returns", [type("Plain", (), {}), Callable[[], int], "Nowhere", 5])
def test_a_type_that_pydantic_cannot_take_costs_no_turn(reg, returns):
    agent = ScriptedAgent()
    error = result_of(reg, lambda visit: visit.ask(agent, "Plan it", returns=returns))
    assert ("not a type that pydantic can read" in str(error), agent.turns) == (True, [])


def test_without_pydantic_the_error_names_the_extra(reg, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    agent = ScriptedAgent()
    assert ("mam-fsm[typed]" in str(plan_from(reg, agent)), agent.turns) == (True, [])


@pytest.mark.parametrize("key", [None, "plan"])
def test_a_resumed_handler_gets_its_type_back_and_another_type_is_asked_for(reg, key):
    agent, got = ScriptedAgent(Report("done", BAD), Report("done", GOOD)), []

    def code(visit):
        if got:
            got.append(visit.ask(agent, "Plan it", returns=dict, key=key))
        got.append(visit.ask(agent, "Plan it", returns=Plan, key=key))
        got.append(len(agent.turns))
        return die(visit) if len(got) == 2 else "coded"

    fix(reg, code).check()
    assert got == [PLAN, 2, json.loads(GOOD), PLAN, 3]


def test_awaited_handlers_ask_one_agent_or_several_for_a_type(location):
    got = []

    async def agent(turn):
        return Report("done", GOOD if "Field required" in turn.prompt else BAD)

    async def code(visit):
        got.append(await visit.ask(agent, "Plan it", returns=Plan))
        got.append(await visit.ask_all({"a": agent, "b": agent}, "Again", returns=Plan))
        return "coded"

    async def main():
        async with aio.Registry(location) as reg:
            handlers = {"coding": code, "checking": lambda visit: "approve", "resting": WAIT}
            (await aio.run(reg, FIX, handlers)).check()

    asyncio.run(main())
    assert got == [PLAN, {"a": PLAN, "b": PLAN}]


# Whole answers


def test_a_json_report_keeps_its_keys(reg, tmp_path):
    answer = '{"verdict":"done","title":"T","steps":["a"]}'
    agent, _ = answering("codex", tmp_path, answer)
    assert result_of(reg, lambda visit: visit.ask(agent, "Plan it")).text == answer


@pytest.mark.parametrize("kind", ["function", "codex", "file", "printed"])
def test_a_long_answer_is_whole_and_the_same_for_a_resumed_handler(reg, tmp_path, kind):
    text, got = "é" * 250_000, []
    agent, prompts = answering(kind, tmp_path, text if kind == "function" else f"done\n{text}")

    def code(visit):
        got.append(visit.ask(agent, "Write").text == text)
        return die(visit) if len(got) == 1 else "coded"

    fix(reg, code).check()
    assert (got, len(prompts())) == ([True, True], 1)


@pytest.mark.parametrize("size", [TEXT_LIMIT, 5 * TEXT_LIMIT])
@pytest.mark.parametrize("kind", ["function", "codex", "file"])
def test_an_answer_past_the_limit_is_a_fault(reg, tmp_path, kind, size):
    agent, _ = answering(kind, tmp_path, "done\n" + "x" * size)
    error = result_of(reg, lambda visit: visit.ask(agent, "Write"))
    assert error.reason == "bad_report"
    assert error.detail.endswith("is longer than the limit, 512 KiB")


def test_read_verdict_reads_as_the_built_in_agents_do():
    assert read_verdict("Revise\nAdd a test.", "reviewer") == Report("revise", "Add a test.")
    with pytest.raises(AgentError, match="must start or end with") as raised:
        read_verdict("approve", "worker")
    assert raised.value.reason == "bad_report"
    for text, role in [(b"done", "worker"), ("done", "boss")]:
        with pytest.raises(BadInput):
            read_verdict(text, role)


# Conversations


def resumed(folder):
    """Return the conversation that each run has resumed, or None."""
    ours = (run["args"] for run in runs(folder))
    return [next((a for a in args if a.startswith(f"{folder.name}-")), None) for args in ours]


@pytest.mark.parametrize(("role", "yes"), [("worker", "done"), ("reviewer", "approve")])
def test_turns_that_name_a_session_share_a_conversation_in_any_state(reg, tmp_path, role, yes):
    agent, _ = answering("codex", tmp_path / "a", *[yes] * 5)

    def asking(event, *sessions):
        return lambda visit: [visit.ask(agent, "Go", role, session=s) for s in sessions] and event

    fix(reg, asking("coded", "one", None), asking("approve", "two", None, "one")).check()
    assert resumed(tmp_path / "a") == [None, None, None, None, "a-1"]


@pytest.mark.parametrize("in_scope", [False, True])
def test_agents_in_different_folders_do_not_share_a_conversation(reg, tmp_path, in_scope):
    agents = [answering("codex", tmp_path / name, "done", "done")[0] for name in "ab"] * 2
    if in_scope:
        with reg.job() as job:
            for agent in agents:
                ask(job, agent, "Go")
            job.send("complete")
    else:
        result_of(reg, lambda visit: [visit.ask(agent, "Go") for agent in agents])
    assert [resumed(tmp_path / name) for name in "ab"] == [[None, "a-1"], [None, "b-1"]]
    assert "a-1" not in runs(tmp_path / "b")[0]["args"]


def test_agents_that_are_asked_at_once_cannot_share_a_session(reg):
    agents = {"a": ScriptedAgent(), "b": ScriptedAgent()}
    error = result_of(reg, lambda visit: visit.ask_all(agents, "Go", session="one"))
    assert "a session is one conversation" in str(error)


@dataclass
class Findings:
    bugs: tuple[str, ...] = ()


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        (Report("done", '{"verdict": "failed", "why": "I cannot read it"}'), "agent_failed"),
        (Report("done", '{"verdict": "revise"}'), "bad_report"),
        (Report("done", "revise\n```json\n{}\n```"), "bad_report"),
        (Report("revise", "{}"), "bad_report"),
    ],
)
def test_a_refusal_is_not_lost_in_a_type_that_has_defaults(reg, report, reason):
    def code(visit):
        with pytest.raises(AgentError) as fault:
            visit.ask(lambda turn: report, "Find bugs", "reviewer", returns=Findings)
        return "coded" if fault.value.reason == reason else "fail"

    assert fix(reg, code).state == "done"
