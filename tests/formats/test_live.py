"""The live jobs that a release stored read back whole, and go on to their right ends."""

import subprocess

import orjson
import pytest

from mam_fsm import BadInput, Registry, Usage, run, work
from mam_fsm.registry import held
from mam_fsm.testing import FakeClock
from mam_fsm.testing.fakes import pass_deadline
from tests.formats import live, night
from tests.formats.live import Agent
from tests.formats.snapshot import FIXTURES, NOW, as_known_to, snapshot
from tests.running.test_resuming import die


@pytest.fixture
def clock():
    return FakeClock(NOW)


@pytest.fixture(params=FIXTURES[3:], ids=lambda folder: folder.name)
def archives(request):
    return request.param / "live"


@pytest.fixture(params=["sqlite", "postgres"])
def old(request, archives, clock, tmp_path, monkeypatch):
    """The stored registry, with its repository as the current folder."""
    cluster = request.getfixturevalue("cluster") if request.param == "postgres" else None
    location = night.load(night.unpack(archives, tmp_path, cluster), tmp_path, cluster)
    monkeypatch.chdir(tmp_path / "project")
    with Registry(location, clock=clock) as reg:
        yield reg


def asked(agent):
    """A resumed turn's request comes after a word about the interruption."""
    return [(turn.prompt.split()[-1], turn.resumes) for turn in agent.turns]


def test_registry_reads_as_it_did_in_the_release_that_wrote_it(old, tmp_path):
    expected = orjson.loads((tmp_path / "expected.json").read_bytes())
    assert as_known_to(expected, snapshot(old)) == expected
    workers, validators = old.printed("parser").values()
    assert (workers, "Checked" in validators) == ("Thinking… ✓\n", True)


def test_a_resumed_handler_has_its_answers_its_session_and_its_usage(old):
    agent = Agent()
    job, said = live.build(old, agent, "third")
    assert (job.state, said) == ("done", ["first", "Turn 1.", "Turn 1."])
    assert asked(agent) == [("Build", "takeover")]
    assert agent.turns[0].saved["session"] == "begun by Plan"
    assert (job.usage, job.usage.is_lower_bound) == (Usage(200, 0, 20, 0.5), True)
    assert old.spec("resumed") == live.BUILD


def test_a_visit_keeps_its_cap_on_turns(old):
    agent = Agent()
    job, _ = live.build(old, agent, "third", ["Plan", "Build", "Polish", "Ship"])
    assert job.reason == "over_budget"
    assert asked(agent) == [("Build", "takeover"), ("Polish", None)]


def test_a_job_has_only_the_takeovers_that_were_left(old):
    job = run(old, live.BUILD, {"working": die, "checking": die}, id="resumed")
    assert (job.state, job.reason) == ("failed", "owner_lost")
    assert [step.dst for step in old.history("resumed")] == ["working", "working", "failed"]


def test_a_parent_finds_its_children_and_repeats_no_finished_one(old):
    agent = Agent()
    assert live.change_parts(old, agent).state == "done"
    assert asked(agent) == [("api", "takeover"), ("cli", None)]
    assert [job.state for job in old.jobs(parent="parent")] == ["done"] * 3


def test_a_kept_event_is_taken_and_its_key_is_remembered(old):
    assert old.send("pull", "fail", key="delivery-1").state == "testing"
    job = old.send("pull", "green")
    assert (job.state, job.detail, job.data) == ("done", "Early.", {"by": "a webhook"})


def test_a_backoff_goes_on_doubling(old, clock):
    for id in ("urgent", "parser", "routine", "question-r1"):
        old.cancel(id)
    assert old.get("paused").deadline_at.timestamp() == NOW + 10
    pass_deadline(clock, old.get("paused"))
    live.meet_usage_limit(old)
    assert old.get("paused").deadline_at.timestamp() == pytest.approx(clock.now + 20, abs=0.01)


def test_a_held_agent_is_still_held(old):
    [turn] = old.core.read(held.stopped_agents, 0)
    assert (turn.reason, turn.detail) == ("usage_limit", "Try again later.")


def test_a_worktree_job_keeps_its_terms_and_its_commit(old):
    worker, reviewer, commit = Agent(), Agent(), old.get("parser").data["commit"]
    with pytest.raises(BadInput, match="first run with 1 validator"):
        live.write_parser(old, worker, reviewer, validate=None)
    job = live.write_parser(old, worker, reviewer)
    assert (job.state, job.data["commit"]) == ("completed", commit)
    assert (len(worker.turns), len(reviewer.turns)) == (0, 1)


def test_work_finishes_the_queue_in_order_of_priority(old, clock):
    worker = Agent()
    pass_deadline(clock, old.get("paused"))
    team = {"workers": [worker], "reviewers": [Agent()], "validate": ["true"]}
    work(old, worktree=True, concurrency=1, until_idle=True, **team)
    prompts = {turn.job_id: turn.prompt for turn in worker.turns}
    assert [*prompts] == ["urgent", "paused", "docs", "routine", "question-r1"]
    assert {old.get(id).state for id in [*prompts, "parser"]} == {"completed"}
    assert "Use 8080." in prompts["question-r1"]
    files = subprocess.check_output(["git", "ls-tree", "--name-only", "mam/docs"], text=True)
    assert files.split() == ["docs.txt", "parser.txt"]
