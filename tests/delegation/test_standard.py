"""The standard handlers use only public names, and run any stored built-in lifecycle."""

import ast
import threading
from pathlib import Path

import pytest

import mam_fsm
from mam_fsm import AgentError, Registry, Report, aio, delegate, unattended_lifecycle, work
from mam_fsm.delegation import standard
from mam_fsm.testing import ScriptedAgent
from mam_fsm.testing.fakes import pass_deadline
from tests.formats import night
from tests.running.test_resuming import record_death
from tests.running.test_run import events, reaches


def test_they_take_only_public_names_from_the_runner_and_the_registry():
    nodes = list(ast.walk(ast.parse(Path(standard.__file__).read_text())))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    paths = {
        ".".join(filter(None, (getattr(node, "module", None), name.name))): name.asname or name.name
        for node in imports
        for name in node.names
    }
    guarded = ("mam_fsm.running", "mam_fsm.registry")
    taken = [name for path, name in paths.items() if path.startswith(guarded)]
    public = [getattr(module, name) for module in (mam_fsm, aio) for name in module.__all__]
    assert taken
    assert [name for name in taken if getattr(standard, name, None) not in public] == []

    hidden = [
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute) and (node.attr[0] == "_" or node.attr == "core")
    ]
    assert [use for use in hidden if not use.startswith("self._")] == []


@pytest.fixture(scope="module")
def old_table(tmp_path_factory):
    """The unattended lifecycle as release 0.3.0 stored it."""
    with Registry(night.restore(tmp_path_factory.mktemp("night"))) as reg:
        return reg.spec("parser")


@pytest.mark.parametrize("by", ["delegate", "work"])
@pytest.mark.parametrize(
    ("state", "before", "after", "workers_turns"),
    [
        ("interrupted", "inject delivered", "continue review approve", 1),
        ("review_pending", "inject delivered review", "continue approve", 0),
    ],
)
def test_a_job_goes_on_under_the_table_of_0_3(
    reg, old_table, by, state, before, after, workers_turns
):
    with reg.job(old_table, "j", {"task": "Go"}) as job:
        for event in before.split():
            job.send(event)
        job.ownership.walk_away()
        record_death(job.ownership)
    assert reg.get("j").state == state
    worker, reviewer = ScriptedAgent(), ScriptedAgent()
    if by == "work":
        work(reg, workers=[worker], reviewers=[reviewer], until_idle=True, shared_folder=True)
    else:
        delegate(
            reg, "Go", worker=worker, reviewers=[reviewer], spec=unattended_lifecycle(), id="j"
        )
    assert (reg.get("j").state, events(reg)) == ("completed", f"{before} owner_lost {after}")
    assert (len(worker.turns), len(reviewer.turns), reg.spec("j")) == (workers_turns, 1, old_table)


def test_a_table_with_no_backoff_pauses_for_15_minutes(timed, clock, pool, old_table):
    reviewer = ScriptedAgent(AgentError("usage_limit", "Later."), "yes")
    team = {"worker": ScriptedAgent(), "reviewers": [reviewer]}
    running = pool.submit(delegate, timed, "Go", spec=old_table, id="j", **team)
    paused = reaches(timed, "review_paused")
    assert paused.deadline_at.timestamp() - clock.now == 900
    pass_deadline(clock, paused)
    assert running.result(30).state == "completed"
    assert events(timed) == "inject delivered review usage_limit timeout continue approve"


def test_a_review_whose_pause_ends_with_no_runner_waits_on_the_jobs_clock(timed, clock):
    made = timed.create(unattended_lifecycle(), "j", {"task": "T"})
    stop, left = threading.Event(), []

    def reviewer(turn):
        if not stop.is_set():
            stop.set()
            raise AgentError("usage_limit", "spent", retry_in=60)
        left.append(timed.get("j").deadline_at.timestamp() - clock())
        return Report("approve")

    team = {"workers": [ScriptedAgent()], "reviewers": [reviewer]}
    work(timed, stop=stop, **team)
    clock.advance(5 * 3600)
    assert (timed.get("j").state, timed.get("j").deadline_at) == ("reviewing", made.deadline_at)
    work(timed, until_idle=True, **team)
    assert (timed.get("j").state, left) == ("completed", [1800])
