"""The narrowed unattended table has a turn for every honest job, and none beyond its bound."""

from contextlib import nullcontext, suppress

import pytest

from mam_fsm import (
    WAIT,
    AgentError,
    BaseAgent,
    Report,
    delegate,
    run,
    unattended_lifecycle,
    verify,
)
from mam_fsm.testing import ScriptedAgent
from mam_fsm.testing.fakes import pass_deadline
from tests.running.test_resuming import die, record_death
from tests.support import until


class Unlucky(BaseAgent):
    """Meets the next of `mishaps`, each written `state:what`, when the job is in that state."""

    def __init__(self, reg, clock, mishaps, address=None):
        self.reg, self.clock, self.mishaps, self._address = reg, clock, mishaps, address

    def address(self):
        return self._address

    def reserve(self, turn):
        self.ownership = turn.job._ownership
        self.suffer(turn, "pending")
        return nullcontext()

    def deliver(self, turn):
        self.suffer(turn, "injecting")

    def collect(self, turn):
        self.suffer(turn, "running" if turn.role == "worker" else "reviewing")
        verdicts = ["done"] * 2 if turn.role == "worker" else ["revise", "approve"]
        return Report(verdicts[turn.round - 1], "Because.")

    def wait_until_unblocked(self, turn):
        self.suffer(turn, "blocked")

    def suffer(self, turn, state):
        job = self.reg.get("j")
        if turn.stop.is_set() or job.state != state or not self.mishaps:
            return
        if not self.mishaps[0].startswith(state):
            return
        match self.mishaps.pop(0).split(":")[1]:
            case "death":
                self.ownership._lose()
                record_death(self.ownership)
            case "timeout":
                pass_deadline(self.clock, job)
            case fault:
                raise AgentError(fault, "Not now.")
        assert turn.stop.wait(30)


def ended(reg, clock, running):
    """Let each pause pass at once, and return the ended job."""

    def is_done():
        for job in reg.jobs(live=True):
            if job.state.endswith("paused"):
                pass_deadline(clock, job)
        return running.done()

    until(is_done, 60)
    return running.result()


def kinds(reg):
    return [entry.kind for entry in reg.log("j")]


@pytest.mark.parametrize("address", [None, "a pane"], ids=["asked again", "picked up"])
@pytest.mark.parametrize(
    "story",
    [
        "pending:death injecting:death running:death reviewing:death",
        "injecting:usage_limit running:usage_limit reviewing:usage_limit",
        "injecting:agent_blocked running:agent_blocked blocked:death running:death",
        "injecting:timeout reviewing:timeout",
        "running:agent_blocked running:timeout running:death running:usage_limit",
        "reviewing:death reviewing:usage_limit reviewing:timeout injecting:death",
        "reviewing:death injecting:agent_blocked running:usage_limit injecting:timeout",
    ],
)
def test_no_mishap_costs_an_honest_job_its_turn(timed, clock, pool, story, address):
    mishaps = story.split()
    worker = Unlucky(timed, clock, mishaps, address)
    reviewers = [Unlucky(timed, clock, mishaps), ScriptedAgent()]
    options = {"reviewers": reviewers, "spec": unattended_lifecycle(2, takeovers=4), "id": "j"}
    job = ended(timed, clock, pool.submit(delegate, timed, "Go", worker=worker, **options))
    assert (job.state, mishaps) == ("completed", []), job.detail
    assert "refusal" not in kinds(timed)
    assert 6 <= kinds(timed).count("turn") <= verify(timed.spec("j")).worst_turns


def test_greedy_handlers_on_the_dearest_run_start_just_the_bound(timed, clock, pool):
    spec = unattended_lifecycle(2, takeovers=1, waits=1, reviewers=2, checked=True)
    turn = "inject delivered"
    events = iter(
        f"inject timeout {turn} timeout {turn} usage_limit {turn} review timeout death "
        "revise delivered review approve".split()
    )
    agent = ScriptedAgent()

    def greedy(visit):
        with suppress(AgentError):
            for _ in range(5):
                visit.ask(agent, f"Turn {len(agent.turns)}")
        event = next(events)
        return die(visit) if event == "death" else event

    handlers = dict.fromkeys(["pending", "injecting", "running", "reviewing"], greedy)
    handlers |= dict.fromkeys(["paused", "review_paused", "blocked"], WAIT)
    job = ended(timed, clock, pool.submit(run, timed, spec, handlers, id="j"))
    assert job.state == "completed", job.detail
    assert len(agent.turns) == verify(spec).worst_turns == 17
