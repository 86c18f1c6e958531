"""The limits on every turn, and what turns use."""

import asyncio
import math
import os
import signal
from contextlib import ExitStack

import pytest

from mam_fsm import (
    AgentError,
    BadInput,
    CommandAgent,
    Governor,
    InvalidTransition,
    JobFailed,
    Limits,
    Report,
    Step,
    Usage,
    aio,
    ask,
    delegate,
    run,
)
from mam_fsm.agents import strays
from tests.agents.panes import private_tmux
from tests.cli.shell import path_with_command, started
from tests.machine.samples import PIPELINE
from tests.running.test_run import handlers
from tests.support import cli, python, until


def done(turn):
    return Report("done")


def using(**amounts):
    return lambda turn: Report("done", usage=Usage(**amounts))


def by_ask(reg):
    with pytest.raises(JobFailed), reg.job() as job:
        ask(job, done, "Go")
    return job.get()


async def awaited(turn):
    return Report("done")


WAYS = {
    "delegate": lambda reg: delegate(reg, "Go", worker=done),
    "command": lambda reg: delegate(reg, "Go", worker=CommandAgent(["false"])),
    "ask": by_ask,
    "visit": lambda reg: run(reg, PIPELINE, handlers(planning=lambda v: v.ask(done, "Go"))),
    "aio": lambda reg: asyncio.run(aio.delegate(aio.Registry(reg), "Go", worker=awaited)),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_a_turn_passes_the_limits_and_a_refusal_is_logged(timed, way):
    timed.set_limits(Limits(turns_per_day=0))
    job = WAYS[way](timed)
    assert (job.reason, "turns_per_day=0" in job.detail) == ("daily_limit", True)
    [refusal] = [entry for entry in timed.log(job.id) if entry.kind != "step"]
    assert (refusal.kind, refusal.facts["gate"]) == ("refusal", "turns_per_day")


def test_a_day_slides_failed_turns_count_and_pruning_refunds_nothing(timed, clock):
    timed.set_limits(Limits(turns_per_day=2))
    delegate(timed, "Go", worker=lambda turn: 1 / 0)
    clock.advance(3600)
    assert delegate(timed, "Go", worker=done, validate=["true"]).state == "completed"
    for seconds, reason in [
        (0, "daily_limit"),
        (82799, "daily_limit"),
        (1, None),
        (0, "daily_limit"),
    ]:
        clock.advance(seconds)
        timed.prune(0)
        assert delegate(timed, "Go", worker=done).reason == reason


def test_a_refusal_says_when_there_is_room(timed, clock):
    def plan(visit):
        visit.ask(using(input_tokens=60, cached_tokens=10**6), "One")
        clock.advance(100)
        visit.ask(using(output_tokens=50), "Two")
        with pytest.raises(AgentError) as raised:
            visit.ask(done, "Three")
        return Step("planned", data={"retry_in": raised.value.retry_in})

    timed.set_limits(Limits(tokens_per_day=100))
    job = run(timed, PIPELINE, handlers(planning=plan)).check()
    assert (job.data["retry_in"], job.usage) == (86300, Usage(60, 10**6, 50))


@pytest.mark.parametrize("name", ["usd_per_day", "usd_per_job"])
def test_money_is_spent_at_exactly_its_limit_and_descendants_count(timed, name):
    timed.set_limits(Limits(**{name: 0.8}))
    timed.create(id="top")
    timed.spend("top", Usage(usd=0.7))
    assert delegate(timed, "Go", worker=using(usd=0.1), parent="top").state == "completed"
    reason = "daily_limit" if "day" in name else "over_budget"
    assert delegate(timed, "Go", worker=done, id="top").reason == reason
    assert delegate(timed, "Go", worker=done).reason == (reason if "day" in name else None)


def test_a_limit_on_money_says_so_when_an_agent_reports_none(timed):
    timed.set_limits(Limits(usd_per_day=5))
    job = delegate(timed, "Go", worker=using(output_tokens=3))
    assert job.usage.usd is None
    assert "reported no cost" in timed.notes(job.id)[0].text


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, "5", True])
def test_a_bad_amount_is_refused(bad):
    for make in (Limits, lambda n: Limits(usd_per_job=n), Usage, lambda n: Usage(usd=n)):
        with pytest.raises(BadInput, match="must be"):
            make(bad)


def test_only_what_an_agent_makes_counts_as_spawned(timed):
    def recursing(turn):
        return Report("done", delegate(timed, "Again", worker=recursing).state)

    timed.set_limits(Limits(spawned_turns=0))
    making = handlers(
        planning=lambda visit: delegate(timed, "Go", worker=done, id="made") and "planned"
    )
    run(timed, PIPELINE, making)
    assert timed.get("made").state == "completed"
    timed.set_limits(Limits(max_depth=3))
    delegate(timed, "Go", worker=recursing)
    assert [job.reason for job in timed.jobs()[2:]] == [None] * 4 + ["over_budget"]


def test_a_trees_turns_are_shared_by_all_its_jobs_and_retries_and_outlast_prune(timed, clock):
    def make_jobs(visit):
        made = [delegate(timed, "Go", worker=done, id=f"made-{n}") for n in range(3)]
        assert [job.reason for job in made] == [None, None, "over_budget"]
        return "planned"

    assert timed.limits().tree_turns == 1000
    timed.set_limits(Limits(tree_turns=2))
    assert run(timed, PIPELINE, handlers(planning=make_jobs)).outcome == "success"
    clock.advance(100)
    retry = timed.retry("made-2")
    refused = delegate(timed, "Go", worker=done, id=retry.id)
    assert refused.detail.endswith("its tree of jobs has had 2 turns (tree_turns=2)")

    # The root goes. The retry has had no turn, so it keeps the try that it is to learn from.
    assert (timed.prune(60), [job.id for job in timed.jobs()]) == (3, ["made-2", retry.id])
    assert delegate(timed, "Go", worker=done, id=timed.retry(retry.id).id).reason == "over_budget"
    assert delegate(timed, "Another tree", worker=done).state == "completed"


@pytest.mark.slow
def test_sixteen_processes_that_race_for_fifty_turns_get_fifty(reg, location):
    code = """
        import sys, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1])
        print("ready")
        input()
        done = lambda turn: mam_fsm.Report("done")
        while mam_fsm.delegate(reg, "Go", worker=done).reason is None:
            pass
    """
    reg.set_limits(Limits(turns_per_day=50))
    with ExitStack() as stack:
        racers = [stack.enter_context(python(code, location)) for _ in range(16)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            print(file=racer.stdin, flush=True)
        assert [racer.wait(120) for racer in racers] == [0] * 16
    assert (len(reg.jobs("completed")), len(reg.jobs("error"))) == (50, 16)


#: Each turn starts five more jobs, by the command and from another folder.
STORM = """#!/bin/sh
mkdir -p elsewhere && cd elsewhere || exit
for n in 1 2 3 4 5; do mam-fsm {} ; done
echo done
"""


def storm(tmp_path, words):
    script = tmp_path / "storm.sh"
    script.write_text(STORM.format(words.format(script)))
    script.chmod(0o755)
    return script


def spawned_turns(reg):
    made = [job for job in reg.jobs() if job.origin]
    return sum(entry.kind == "turn" for job in made for entry in reg.log(job.id))


@pytest.mark.parametrize(
    "most",
    [6, pytest.param(None, marks=[pytest.mark.long, pytest.mark.timeout(1800)], id="default")],
)
@pytest.mark.parametrize("start", ["command", "pane"])
@pytest.mark.slow
def test_an_agent_that_keeps_starting_jobs_stops_at_its_budget(
    reg, location, tmp_path, monkeypatch, start, most
):
    monkeypatch.setenv("PATH", path_with_command())
    if most:
        reg.set_limits(Limits(spawned_turns=most))
    script = storm(tmp_path, "delegate Again --worker-cmd {} >/dev/null 2>&1 || true")
    with private_tmux(tmp_path) as tmux:
        worker = CommandAgent([script], cwd=tmp_path)
        if start == "pane":
            worker = tmux.misbehaving(flags=["--run", script], env={"PATH": os.environ["PATH"]})
        assert delegate(reg, "Go", worker=worker).state == "completed"
    assert spawned_turns(reg) == (most or 100)
    assert {job.reason for job in reg.jobs()} == {None, "over_budget"}
    assert (reg.jobs(live=True), list(tmp_path.rglob(".mam-fsm"))) == ([], [])


@pytest.mark.slow
def test_cancelling_the_tree_in_a_storm_leaves_no_job_and_no_process(
    reg, location, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", path_with_command())
    script = storm(tmp_path, "create --task Again >/dev/null")
    script.write_text(script.read_text() + "sleep 600\n")
    monkeypatch.chdir(tmp_path)  # `work` leaves alone a job that was made in another repository
    reg.create(id="top", data={"task": "Go"})
    with started(
        "--registry-dir",
        location,
        "work",
        "-c",
        "4",
        "--shared-folder",
        "--worker-cmd",
        script,
        cwd=tmp_path,
    ) as work:
        until(lambda: len(reg.jobs()) > 8, 120)
        reg.cancel("top", tree=True)
        count = len(reg.jobs())
        saved = [
            e.facts["saved"] for job in reg.jobs() for e in reg.log(job.id) if e.kind == "saved"
        ]
        assert len(saved) > 1
        until(lambda: not any(strays.family(0, facts["process"]) for facts in saved))
        work.send_signal(signal.SIGTERM)
        assert work.wait(60) == 0
    assert (len(reg.jobs()), reg.jobs(live=True)) == (count, [])


def costs_five(turn):
    return Report("failed", usage=Usage(usd=5))


def test_retries_share_their_jobs_money_even_after_prune(timed, clock):
    timed.set_limits(Limits(usd_per_job=15))
    job = delegate(timed, "T", worker=costs_five)
    for _ in range(2):
        clock.advance(100)
        job = delegate(timed, "T", worker=costs_five, id=timed.retry(job.id).id)
        assert (job.reason, timed.prune(50)) == ("agent_failed", 1)
    for _ in range(3):
        job = delegate(timed, "T", worker=costs_five, id=timed.retry(job.id).id)
        assert (job.reason, job.usage.usd) == ("over_budget", None)


def test_a_childs_budget_outlives_its_pruned_root(timed, clock):
    timed.set_limits(Limits(usd_per_job=10))
    timed.create(id="root")
    child = delegate(timed, "T", worker=costs_five, parent="root")
    timed.cancel("root")
    clock.advance(100)
    child = delegate(timed, "T", worker=costs_five, id=timed.retry(child.id).id)
    assert timed.prune(50) == 2
    assert (
        delegate(timed, "T", worker=costs_five, id=timed.retry(child.id).id).reason == "over_budget"
    )


def test_a_turn_can_lower_a_limit_and_cannot_raise_one_even_from_a_job_that_it_made(reg):
    reg.set_limits(Limits(turns_per_day=10))

    def inner(turn):
        for wider in (Limits(turns_per_day=11), Limits(), Limits(10, spawned_turns=None)):
            with pytest.raises(BadInput, match="a person must"):
                reg.set_limits(wider)
        with pytest.raises(BadInput, match="a person must"):
            Governor(reg).reset()
        with pytest.raises(InvalidTransition, match="own agent's turn"):
            reg.send("outer", "complete")
        reg.set_limits(Limits(turns_per_day=9))
        return Report("done")

    def outer(turn):
        delegate(reg, "T", worker=inner).check()
        return Report("done")

    delegate(reg, "T", worker=outer, id="outer").check()
    assert reg.limits() == Limits(turns_per_day=9)


def test_a_handlers_agent_that_cannot_report_is_refused_by_name(reg):
    reg.set_limits(Limits(tokens_per_day=100))
    with pytest.raises(JobFailed, match="reports no tokens") as failure, reg.job() as job:
        ask(job, CommandAgent(["echo", "done"]), "T")
    assert failure.value.job.reason == "over_budget"


@pytest.mark.parametrize(
    ("reviewers", "is_lower_bound"),
    [(Usage(1, usd=1), False), (Usage(1), True), (None, True)],
    ids=["whole", "no cost", "no usage"],
)
def test_a_total_that_lacks_some_turns_says_so(reg, location, reviewers, is_lower_bound):
    def agent(turn):
        assert reg.get(turn.job_id).usage.is_lower_bound
        if turn.role == "worker":
            return Report("done", usage=Usage(5, usd=2))
        return Report("approve", usage=reviewers)

    job = delegate(reg, "T", worker=agent, reviewers=[agent], validate=["true"]).check()
    assert job.usage.is_lower_bound == is_lower_bound
    assert ("at least" in cli("--registry-dir", location, "report").stdout) == is_lower_bound
