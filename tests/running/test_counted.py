"""The registry holds a job to its spec's `turns` and `requires`, whoever asks."""

import asyncio
import sys
from contextlib import ExitStack, suppress
from itertools import product

import attrs
import pytest

from mam_fsm import (
    AgentError,
    CommandAgent,
    Edge,
    InvalidTransition,
    JobFailed,
    Limits,
    Report,
    Require,
    Spec,
    State,
    aio,
    ask,
    delegate,
    job_lifecycle,
    run,
    unattended_lifecycle,
    verify,
)
from tests.machine.samples import ENDS, EXITS
from tests.machine.test_three_proofs import die, lose_owner
from tests.support import python, until

SHIP = Spec(
    "ship",
    "working",
    [State("working", turns=3), State("merging"), *ENDS],
    [Edge("working", "sign", "merging"), Edge("merging", "merged", "done"), *EXITS],
    deadline=3600,
    takeovers=1,
    requires=[Require("sign")],
)


def ship(reg, working, merging=lambda visit: "merged", spec=SHIP, **options):
    return run(reg, spec, {"working": working, "merging": merging}, **options)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(paid):
    def answer(turn):
        paid.append(turn.prompt)
        return Report("done" if turn.role == "worker" else "approve")

    return answer


@pytest.fixture
def greedy(agent):
    def handler(visit):
        for n in range(10):
            visit.ask(agent, f"Turn {n}")

    return handler


def refusals(reg, job):
    return [entry.facts["gate"] for entry in reg.log(job.id) if entry.kind == "refusal"]


def test_one_turn_too_many_is_the_fault_over_budget(reg, greedy, paid):
    job = ship(reg, greedy)
    assert (job.reason, len(paid), refusals(reg, job)) == ("over_budget", 3, ["state_turns"])
    assert 'all the turns that its spec gives the state "working" (turns=3)' in job.detail


def test_the_other_states_of_a_counted_spec_have_no_turns(reg, greedy, paid):
    job = ship(reg, lambda visit: "sign", greedy)
    assert (job.reason, paid, "(turns=0)" in job.detail) == ("over_budget", [], True)


def test_the_threads_of_ask_all_share_the_turns(reg, agent, paid):
    job = ship(reg, lambda visit: visit.ask_all({f"a{n}": agent for n in range(12)}, "Go"))
    turns = [entry for entry in reg.log(job.id) if entry.kind == "turn"]
    assert (job.reason, len(turns)) == ("over_budget", 3)
    assert len(paid) <= 3  # a refusal stops the turns that have just been admitted


def test_tasks_that_race_share_the_turns(reg, agent, paid):
    async def working(visit):
        asks = (visit.ask(agent, f"Turn {n}") for n in range(12))
        answers = await asyncio.gather(*asks, return_exceptions=True)
        assert [a.reason for a in answers if isinstance(a, AgentError)] == ["over_budget"] * 9
        return "sign"

    handlers = {"working": working, "merging": lambda visit: "merged"}
    assert asyncio.run(aio.run(aio.Registry(reg), SHIP, handlers)).state == "done"
    assert len(paid) == 3


RACER = """
    import sys
    from mam_fsm import MamError, Registry, Report, ask

    def agent(turn):
        print("turn")
        return Report("done")

    reg = Registry(sys.argv[1])
    print("ready")
    input()
    while not reg.get("j").outcome:
        try:
            with reg.own("j") as job:
                ask(job, agent, "Go")
                job.release()
        except MamError:
            pass
"""


def test_processes_that_pass_a_job_between_them_share_the_turns(reg, location):
    reg.create(SHIP, id="j")
    with ExitStack() as stack:
        racers = [stack.enter_context(python(RACER, location)) for _ in range(3)]
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
        for racer in racers:
            print(file=racer.stdin, flush=True)
        assert "".join(racer.stdout.read() for racer in racers).split() == ["turn"] * 3
    assert reg.get("j").reason == "over_budget"


def test_a_scope_is_held_to_the_turns(reg, agent, paid):
    with pytest.raises(JobFailed), reg.job(SHIP) as job:
        for _ in range(10):
            ask(job, agent, "Go")
    assert (job.get().reason, len(paid)) == ("over_budget", 3)


def test_a_takeover_gives_the_turns_again_and_stored_answers_are_free(reg, greedy, paid):
    def working(visit):
        with suppress(AgentError):
            greedy(visit)
        die(visit)

    assert ship(reg, working).reason == "owner_lost"
    assert paid == [f"Turn {n}" for n in range(6)]
    assert verify(SHIP).worst_turns == 6


@pytest.mark.parametrize("lifecycle", [job_lifecycle, unattended_lifecycle])
def test_a_team_fits_its_lifecycle_and_validators_are_free(reg, agent, paid, lifecycle):
    def fussy(turn):
        return agent(turn) if turn.round == 3 else Report("revise", "Again")

    spec = lifecycle(3, reviewers=2, checked=True)
    job = delegate(reg, "Go", worker=agent, reviewers=[agent, fussy], validate=["true"], spec=spec)
    assert (job.state, len(paid)) == ("completed", 3 + 3 + 1)


@pytest.mark.parametrize(
    ("role", "trouble"),
    [*product(["worker", "reviewer"], ["usage_limit", "death"]), ("worker", "agent_blocked")],
)
def test_a_counted_lifecycle_has_turns_for_what_was_cut_short(
    timed, clock, pool, agent, paid, role, trouble
):
    def troubled(turn):
        report = agent(turn)
        if turn.role != role or len(paid) > (2 if role == "worker" else 3):
            return report
        if trouble != "death":
            raise AgentError(trouble, "Later.")
        lose_owner(turn.job._ownership)
        turn.stop.wait(30)
        return report

    def has_ended():
        if (state := spec.state(timed.get("j").state)).backoff:
            clock.advance(5)
        elif state.name == "blocked":
            timed.send("j", "continue")
        return running.done()

    spec = unattended_lifecycle(1, reviewers=1, checked=True)
    timed.create(spec, id="j")
    running = pool.submit(delegate, timed, "Go", worker=troubled, reviewers=[troubled], id="j")
    until(has_ended)
    assert (running.result().state, len(paid)) == ("completed", 4)


def test_a_retry_has_turns_of_its_own_and_pruning_gives_none_back(
    timed, clock, agent, greedy, paid
):
    retry = timed.retry(ship(timed, greedy).id)

    def working(visit):
        visit.ask(agent, "First")
        clock.advance(1)
        timed.prune(0)
        greedy(visit)

    assert (ship(timed, working, id=retry.id).reason, len(paid)) == ("over_budget", 6)


def test_a_turn_that_one_limit_refuses_is_not_counted_by_another(timed, greedy, paid):
    def working(visit):
        timed.set_limits(Limits(turns_per_day=1))
        with pytest.raises(AgentError, match="turns_per_day=1"):
            greedy(visit)
        timed.set_limits(Limits(turns_per_day=4))
        greedy(visit)

    job = ship(timed, working)
    assert (refusals(timed, job), len(paid)) == (["turns_per_day", "state_turns"], 3)
    assert (refusals(timed, ship(timed, greedy)), len(paid)) == (["turns_per_day"], 4)


def test_a_job_has_its_own_turns_beside_its_parent_and_what_it_needs(reg, agent, greedy, paid):
    first = ship(reg, lambda visit: visit.ask(agent, "Go") and "sign")
    second = reg.create(SHIP, parent=reg.create(SHIP).id, needs=[first.id])
    assert (ship(reg, greedy, id=second.id).reason, len(paid)) == ("over_budget", 1 + 3)


def test_a_turn_cannot_send_its_own_job_a_required_event(reg):
    def signs(turn):
        with pytest.raises(InvalidTransition, match="from inside its own agent's turn"):
            reg.send(turn.job_id, "sign")
        return Report("done")

    command = '"$0" -m mam_fsm send sign 2>&1 | grep -q "its own agent"'
    shell = CommandAgent(["sh", "-c", command, sys.executable], require_report=False)
    job = ship(reg, lambda visit: visit.ask(signs, "Go") and visit.ask(shell, "Go") and "fail")
    assert (job.reason, job.version) == ("fail", 1)


@pytest.mark.parametrize("event", ["sign", "fault", "exception", "owner_lost"])
def test_a_fault_takes_no_required_event(reg, event):
    def working(visit):
        if event == "owner_lost":
            return die(visit)
        raise ValueError("Broken") if event == "exception" else AgentError("sign", "Broken")

    edges = [attrs.evolve(SHIP.edges[0], event=event), *SHIP.edges[1:]]
    job = ship(reg, working, spec=attrs.evolve(SHIP, edges=edges, requires=[Require(event)]))
    assert (job.state, job.version) == ("failed", 1)
