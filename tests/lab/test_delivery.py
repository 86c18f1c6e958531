"""A quick run of the soak's cases, on each real agent."""

import json
import time
from itertools import pairwise
from pathlib import Path

import pytest

from mam_fsm import AgentError, Profile, TmuxAgent, Turn
from tests.agents.panes import failure_of, private_tmux, take_turn, turn_in_background
from tests.lab.delivery import PROMPTS, arrivals, is_exactly_once, real_pane
from tests.lab.lab import AGENTS, Lab
from tests.support import until

pytestmark = [pytest.mark.agents, pytest.mark.timeout(400)]


@pytest.mark.parametrize("name", AGENTS)
def test_awkward_prompts_arrive_once_also_after_a_stream_and_an_interrupt(name):
    small = "\n".join(text for kind, text in PROMPTS.items() if kind not in ("20 kB", "one line"))
    texts = {
        "tag0x": "/tidy tag0x\n" + small.format(tag="this"),
        "tag1x": PROMPTS["20 kB"].format(tag="tag1x"),
        "tag2x": PROMPTS["starts with !"].format(tag="tag2x"),
    }
    with real_pane(name, settle=60) as real:
        assert take_turn(real.agent, texts["tag0x"]).verdict == "done"
        real.set_going("Talk [[stream 2]]")
        assert take_turn(real.agent, texts["tag1x"]).verdict == "done"
        with turn_in_background(real.agent, "Ponder tag9x [[think 300]]" + "\nmore" * 20):
            until(lambda: arrivals(real.lab.prompts(), "tag9x"), 120)
        assert take_turn(real.agent, texts["tag2x"]).verdict == "done"

        prompts = real.lab.prompts()
        assert [tag for tag in texts if not is_exactly_once(prompts, tag, texts[tag])] == []
        # Claude Code would mark one large paste as quoted material.
        assert not any("<pasted_content" in entry["text"] for entry in prompts)
        assert texts["tag0x"] in prompts[0]["text"]


@pytest.mark.parametrize("name", AGENTS)
def test_a_permission_dialog_is_never_answered(name):
    with real_pane(name, asking=True) as real:
        approved = real.open_dialog()
        error = failure_of(TmuxAgent(real.agent.target, socket=real.tmux.socket, settle=1))
        assert error.reason == "injection_failed"
        real.wait_until("dialog")
        assert not approved.exists()


def test_codex_with_no_animations_is_busy_until_its_reply_has_ended(tmp_path):
    with Lab(tmp_path) as lab, private_tmux(lab.work) as tmux:
        agent = tmux.start([*lab.tui("codex"), "-c", "tui.animations=false"], settle=60)
        agent.deliver(Turn("Go [[think 2]] [[stream 2]] [[stall 3]]"))
        # Codex draws the prompt a moment before it starts on it.
        until(lambda: lab.prompts() and "esc to interrupt" in tmux.screen(agent))
        screens = []
        while not any(entry["kind"] == "replied" for entry in lab.mock.entries()):
            screens.append(tmux.screen(agent))
            time.sleep(0.1)
        assert len(screens) > 10
        verdicts = [Profile.named("codex").classify(screen, title="demo") for screen in screens]
        # One frame can fall between two of Codex's phases. Nothing is sent on less than 0.25 s.
        for pair, screen in zip(pairwise(verdicts[:-3]), screens, strict=False):
            assert "busy" in pair, screen
        until(lambda: agent.obstacle() is None)


def test_claude_code_in_vim_mode_is_really_interrupted(tmp_path):
    with Lab(tmp_path) as lab, private_tmux(lab.work) as tmux:
        argv = lab.tui("claude")
        settings = Path(argv[1]).with_name(".claude.json")
        settings.write_text(json.dumps(json.loads(settings.read_text()) | {"editorMode": "vim"}))
        agent = tmux.start(argv, settle=60)
        turn = Turn(f"Go [[think 8]] [[write {lab.work}/late.txt]]")
        agent.deliver(turn)
        turn.stop.set()
        with pytest.raises(AgentError, match="stopped"):
            agent.collect(turn)
        until(lambda: any(entry["kind"] in ("aborted", "replied") for entry in lab.mock.entries()))
        assert take_turn(agent).verdict == "done"
        assert not (lab.work / "late.txt").exists()


def test_claude_code_in_a_short_pane_takes_one_job_after_another(tmp_path):
    with Lab(tmp_path) as lab, private_tmux(lab.work) as tmux:
        agent = tmux.start(lab.tui("claude"), size=(120, 11), settle=60)
        assert [take_turn(agent, "Two\nlines").verdict for _ in range(2)] == ["done", "done"]
        assert len(lab.prompts()) == 2
