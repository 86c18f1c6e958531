"""Real CLIs that work in the background, use sub-agents or fail in mid-turn."""

import json
import re
from pathlib import Path

import pytest

from mam_fsm import HeadlessAgent, Registry, Report, Usage, delegate
from tests.lab import wire
from tests.lab.lab import Lab
from tests.lab.mock_model import Handler, read_turn, tool_call

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400)]

MAY_RUN = {"claude": ["--allowedTools=Bash"], "gemini": ["--approval-mode", "yolo"]}
SUB_AGENT = {"description": "Look", "prompt": "SUBTASK"}


def run(lab, name, reply, rounds=1):
    """Run a job whose model answers `reply(turn)`: text, a tool's call or an HTTP status.

    Return the job, and the number of requests that the model answered.
    """
    answered = []

    class Replying(Handler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            path = self.path.partition("?")[0]
            events = next((f for end, f in wire.PROTOCOLS.items() if path.endswith(end)), None)
            answer = reply(read_turn(json.loads(body))) if events else 404
            if isinstance(answer, int):
                return self.refuse(answer)
            answered.append(answer)
            text, call = (answer, None) if isinstance(answer, str) else ("", answer)
            return self.stream(map(in_namespace, events([text], call)))

    def review(turn):
        return Report("approve" if turn.round == rounds else "revise", usage=Usage())

    lab.mock.RequestHandlerClass = Replying
    program = lab.program(name)
    home = {"HOME": str(Path(program[1]).parent)}
    worker = HeadlessAgent(name, MAY_RUN.get(name, ()), program=program, cwd=lab.work, env=home)
    with Registry(lab.folder / "registry") as reg:
        return delegate(reg, "Do it", worker=worker, reviewers=[review]), len(answered)


def in_namespace(event):
    """Codex keeps its tools for sub-agents in a namespace."""
    if event.get("item", {}).get("name") in ("spawn_agent", "wait_agent"):
        event["item"]["namespace"] = "multi_agent_v1"
    return event


def assert_exact(usage, requests):
    assert (usage.input_tokens, usage.output_tokens, usage.is_lower_bound) == (
        requests * wire.FRESH,
        requests * wire.OUTPUT,
        False,
    )


def test_a_25_second_background_command_is_waited_for(tmp_path):
    def reply(turn):
        if not turn.said:
            command = "python3 -c 'import time; time.sleep(25)' && touch passed"
            return "Bash", {"command": command, "run_in_background": True}
        return "done\nThey passed." if (lab.work / "passed").exists() else "done\nThey are running."

    with Lab(tmp_path) as lab:
        job, requests = run(lab, "claude", reply)
    assert job.check().data["result"] == "They passed."
    assert_exact(job.usage, requests)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("claude", ("Agent", SUB_AGENT | {"subagent_type": "general-purpose"})),
        ("codex", ("spawn_agent", {"message": "SUBTASK"})),
        ("opencode", ("task", SUB_AGENT | {"subagent_type": "general"})),
        ("gemini", ("invoke_agent", {"agent_name": "generalist", "prompt": "SUBTASK"})),
    ],
)
def test_usage_with_a_sub_agent_and_a_second_round_is_the_mocks_own_count(tmp_path, name, call):
    sub_agents_turns = []

    def reply(turn):
        if "SUBTASK" in turn.prompts[0]:
            sub_agents_turns.append(turn)
            ends_by_tool = "complete_task" in turn.tools
            return ("complete_task", {"result": {"response": "Seen."}}) if ends_by_tool else "Seen."
        if "spawn_agent" in turn.said:
            return "wait_agent", {"targets": re.findall(r"[0-9a-f-]{36}", str(turn.results))[:1]}
        return "done" if turn.said else call

    with Lab(tmp_path) as lab:
        job, requests = run(lab, name, reply, rounds=2)
    assert sub_agents_turns
    assert_exact(job.check().usage, requests)


def test_a_codex_turn_that_fails_has_its_usage(tmp_path):
    with Lab(tmp_path) as lab:
        job, _ = run(lab, "codex", lambda t: 400 if t.said else tool_call(t, {"run": "true"}))
    assert job.reason == "agent_failed"
    assert_exact(job.usage, 1)
