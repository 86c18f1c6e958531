"""Typed answers, sessions and stored answers, with the real CLIs."""

from dataclasses import dataclass

import pytest

from mam_fsm import HeadlessAgent, Registry
from tests.lab.lab import AGENTS, Lab
from tests.running.test_resuming import fix
from tests.support import python

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400)]


@dataclass
class Plan:
    title: str
    steps: list[str]


@pytest.mark.parametrize("name", AGENTS)
def test_a_typed_answer_after_one_follow_up_and_a_reviewers_session(tmp_path, name):
    answers, got = ['{"title": "T"}', '```json\n{"title": "T", "steps": ["a"]}\n```', "[1]"], []
    with Registry(tmp_path / "registry") as reg, Lab(tmp_path, answers) as lab:
        agent = HeadlessAgent(name, program=lab.program(name), cwd=lab.work)

        def code(visit):
            got.append(visit.ask(agent, "Plan it", returns=Plan, session="plan"))
            return "coded"

        def check(visit):
            got.append(visit.ask(agent, "Count", "reviewer", returns=list[int], session="plan"))
            return "approve"

        fix(reg, code, check).check()
        first, follow_up, review = lab.prompts()
    assert got == [Plan("T", ["a"]), [1]]
    assert '"required":["title","steps"]' in first["text"]
    assert "steps: Field required" in follow_up["text"]
    assert [len(prompt["before"]) for prompt in (first, follow_up, review)] == [0, 1, 2]


OWNER = """
    import os, sys
    from mam_fsm import HeadlessAgent, Registry
    from tests.running.test_resuming import fix

    location, script, cwd, fate = sys.argv[1:]
    codex = HeadlessAgent("codex", program=["sh", script], cwd=cwd)

    def code(visit):
        steps = visit.ask(codex, "FIRST", returns=list[str])
        if fate == "die":
            os.kill(os.getpid(), 9)
        print(steps, visit.ask(codex, "SECOND").text)
        return "coded"

    fix(Registry(location), code).check()
"""


def test_killed_between_two_turns_of_codex_the_model_sees_the_first_prompt_once(tmp_path):
    with Lab(tmp_path, ['["a"]', "done\nDid it."]) as lab:
        args = (tmp_path / "registry", lab.program("codex")[1], lab.work)
        with python(OWNER, *args, "die") as killed:
            assert killed.wait(200) == -9
        with python(OWNER, *args, "live") as resumed:
            assert (resumed.stdout.read(), resumed.wait()) == ("['a'] Did it.\n", 0)
        first, second = lab.prompts()
    assert ("FIRST" in first["text"], "SECOND" in second["text"]) == (True, True)
    assert [text.strip() for text in second["before"]] == [first["text"].strip()]
