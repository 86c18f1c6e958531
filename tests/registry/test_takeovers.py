"""A spec's takeovers: a dead owner leaves its job where it is, for the next owner."""

import attrs
import pytest

from mam_fsm import WAIT, Edge, Group, InvalidTransition, Report, Spec, StaleVersion, State, run
from mam_fsm.errors import AgentError
from mam_fsm.registry import changes, rules
from mam_fsm.registry.rules import Message
from tests.properties.owners import die
from tests.registry.support import stored

NIGHT = Spec(
    "night",
    initial="working",
    deadline=1000,
    takeovers=2,
    states=[
        State("working", deadline=100, heartbeat=60),
        State("merging", deadline=100),
        State("resting", backoff=(10, 40)),
        State("done", outcome="success"),
        State("failed", outcome="failure"),
    ],
    groups=[Group("attempt", ["working", "merging"], deadline=300, event="too_long")],
    edges=[
        Edge("working", "worked", "merging"),
        Edge("merging", "merged", "done"),
        Edge("merging", "owner_lost", "working", limit=1, otherwise="failed"),
        Edge("working", "fault", "resting", limit=5, otherwise="failed"),
        Edge("resting", "timeout", "working"),
        Edge("attempt", "too_long", "failed"),
        Edge("*", "timeout", "failed"),
        Edge("*", "fail", "failed"),
    ],
)


@pytest.fixture(autouse=True)
def job(timed):
    return timed.create(NIGHT, "j")


def lose_an_owner(reg, id="j"):
    die(reg.own(id).__enter__())
    return reg.get(id)


def story(reg, id="j"):
    start = reg.get(id).created_at
    return [(s.event, s.dst, s.reason, (s.at - start).total_seconds()) for s in reg.history(id)]


def due(reg):
    return {clock.kind: clock.due_at.timestamp() - reg.now() for clock in reg.clocks("j")}


def test_only_the_jobs_clock_runs_meanwhile_and_the_others_start_with_the_next_owner(timed, clock):
    clock.advance(50)
    job = lose_an_owner(timed)
    assert (job.state, job.owned, job.outcome) == ("working", False, None)
    assert due(timed) == {"job": 950}
    clock.advance(400)
    with timed.claim(0) as scope:
        assert due(timed) == {"job": 550, "group": 300, "state": 100, "heartbeat": 60}
        scope.release()


def test_handing_a_job_on_after_a_takeover_starts_no_clock_again(timed, clock):
    lose_an_owner(timed)
    for _ in range(2):
        with timed.own("j") as scope:
            scope.release()
        clock.advance(20)
    assert due(timed) == {"job": 960, "group": 260, "state": 60, "heartbeat": 20}
    assert len(timed.clocks("j")) == 4


def test_a_job_that_nobody_takes_over_fails_at_its_own_deadline(timed, clock):
    lose_an_owner(timed)
    clock.advance(5000)
    assert story(timed) == [
        ("owner_lost", "working", "owner_lost", 0),
        ("fail", "failed", "timeout", 1000),
    ]


def test_a_death_that_is_noticed_after_the_states_deadline_is_still_a_takeover(timed, clock):
    die(timed.own("j").__enter__())
    clock.advance(500)
    assert story(timed) == [("owner_lost", "working", "owner_lost", 60)]


def test_a_step_from_outside_starts_the_clocks_that_a_takeover_stopped(timed, clock):
    lose_an_owner(timed)
    clock.advance(400)
    timed.send("j", "worked")
    assert due(timed) == {"job": 600, "group": 300, "state": 100}


def test_a_backoff_runs_on_through_a_takeover_which_is_no_new_stay(timed, clock):
    timed.send("j", "fault")
    clock.advance(4)
    lose_an_owner(timed)
    assert due(timed) == {"job": 996, "state": 6}
    clock.advance(6)
    timed.send("j", "fault")
    assert due(timed)["state"] == 20


def test_takeovers_are_counted_over_all_states_and_one_more_death_fails_the_job(timed):
    lose_an_owner(timed)
    timed.send("j", "fault")
    lose_an_owner(timed)
    job = lose_an_owner(timed)
    assert (job.state, job.reason) == ("failed", "owner_lost")
    assert [step[0] for step in story(timed)] == ["owner_lost", "fault", "owner_lost", "fail"]


def test_an_owner_lost_edge_comes_first_and_spends_no_takeover(timed):
    timed.send("j", "worked")
    assert [lose_an_owner(timed).state for _ in range(4)] == [*["working"] * 3, "failed"]


def test_a_takeover_cannot_be_sent_and_the_dead_owner_cannot_step(timed):
    with pytest.raises(InvalidTransition):
        timed.send("j", "owner_lost")
    die(dead := timed.own("j").__enter__())
    with timed.own("j") as scope:
        with pytest.raises(StaleVersion):
            dead.send("worked")
        assert scope.release().version == 1


@pytest.mark.parametrize(
    ("tie", "reason"),
    [({"needs": ["j"]}, "dependency_failed"), ({"parent": "j"}, "parent_ended")],
    ids=["needs", "parent"],
)
def test_a_dependent_outlasts_takeovers_but_not_one_death_too_many(timed, tie, reason):
    timed.create(NIGHT, "dependent", **tie)
    lose_an_owner(timed), lose_an_owner(timed)
    assert timed.get("dependent").version == 0
    lose_an_owner(timed)
    assert timed.get("dependent").reason == reason


def test_a_takeover_does_not_let_a_job_start_before_its_dependency(timed):
    timed.create(NIGHT, "next", needs=["j"])
    assert lose_an_owner(timed, "next").state == "working"
    with pytest.raises(InvalidTransition, match="until the jobs that it needs"):
        timed.send("next", "worked")
    lose_an_owner(timed)
    timed.send("j", "worked"), timed.send("j", "merged")
    with timed.claim(0) as scope:
        assert (scope.id, scope.send("worked").state) == ("next", "merging")
        scope.release()


def test_a_retry_has_all_its_takeovers_and_its_first_backoff_again(timed):
    timed.send("j", "fault")
    assert [lose_an_owner(timed).outcome for _ in range(3)] == [None, None, "failure"]
    id = timed.retry("j").id
    assert timed.send(id, "fault").deadline_at.timestamp() - timed.now() == 10
    assert [lose_an_owner(timed, id).outcome for _ in range(3)] == [None, None, "failure"]


def test_prune_spares_a_job_that_waits_for_its_next_owner(timed, clock):
    die(timed.own("j").__enter__())
    clock.advance(999)
    assert timed.prune(0) == 0
    clock.advance(1)
    assert timed.prune(0) == 1


def test_prune_takes_a_jobs_open_turns_conversations_and_answers_with_it(timed):
    def agent(turn):
        turn.job.save({"session": "s"})
        if turn.prompt == "second":
            raise AgentError("usage_limit", "Later.")
        return Report("done")

    def work(visit):
        visit.ask(agent, "first"), visit.ask(agent, "second")

    def counts():
        tables = ("open_turns", "seats", "entries WHERE key IS NOT NULL")
        return [
            timed.core.read(lambda tx, t=t: len(tx.query(f"SELECT 1 FROM {t}"))) for t in tables
        ]

    edges = [attrs.evolve(e, limit=0) if e.event == "fault" else e for e in NIGHT.edges]
    handlers = {"working": work, "merging": WAIT, "resting": WAIT}
    assert run(timed, attrs.evolve(NIGHT, edges=edges), handlers).reason == "usage_limit"
    assert counts() == [1, 1, 1]
    assert (timed.prune(0), counts()) == (1, [0, 0, 0])


def test_a_takeover_keeps_the_visit_and_gives_it_its_turns_again(timed, clock):
    scope = timed.own("j").__enter__()
    timed.core.write(lambda tx: tx.execute("UPDATE jobs SET visit_turns = 1"))
    clock.advance(5)
    row = timed.core.change("j", changes.lose_owner, scope.ownership.token)
    assert (row.version, row.visit_version, row.visit_turns, row.entered_at) == (1, 0, 0, clock.now)
    assert (row.detail, row.resumable) == (
        "its owner went away while it was working",
        '{"working":0}',
    )
    timed.core.write(lambda tx: tx.execute("UPDATE jobs SET visit_turns = 1"))
    timed.send("j", "worked")
    row = stored(timed, "j")
    assert (row.visit_version, row.visit_turns, row.resumable) == (2, 0, None)


def test_a_death_in_a_state_that_needs_no_owner_stops_no_clock(timed):
    token = (scope := timed.own("j").__enter__()).ownership.token
    timed.core.change("j", changes.set_waits, token, ["working"])
    timed.core.change("j", changes.set_waits, "another", [])
    die(scope)
    assert due(timed) == {"job": 1000, "group": 300, "state": 100, "heartbeat": 60}


@pytest.mark.parametrize(
    ("takeovers", "is_owned", "running"), [(2, False, 1), (2, True, 4), (0, False, 4)]
)
def test_a_job_that_is_back_from_a_pause_waits_for_an_owner_on_its_own_clock_alone(
    timed, clock, takeovers, is_owned, running
):
    timed.create(attrs.evolve(NIGHT, takeovers=takeovers), "paused")
    with timed.own("paused") as scope:
        scope.ownership.send(Message("fault", "usage_limit", own_reason=True))
        if not is_owned:
            scope.release()
        clock.advance(10)
        assert (scope.state, len(timed.clocks("paused"))) == ("working", running)
        if is_owned:
            scope.release()


def test_a_takeover_ends_the_dead_owners_lease(timed, clock):
    row = stored(timed, "j")._replace(owner="dead", lease_until=clock.now)
    _event, row = rules.receive(row, NIGHT, rules.owner_lost(row, NIGHT), clock.now)
    assert (row.owner, row.lease_until) == (None, None)


def test_a_timeout_counts_from_the_next_owner_or_is_the_wait_that_was_asked_for(timed, clock):
    timed.send("j", "worked", within=5)
    timed.create(attrs.evolve(NIGHT, states=[State("working", 100), *NIGHT.states[1:]]), "resumed")
    lose_an_owner(timed, "resumed")
    clock.advance(50)
    timed.own("resumed").__enter__().release()
    clock.advance(100)
    assert timed.get("j").detail == "still merging after 5s"
    assert timed.get("resumed").detail == "still working after 1m 40s"


@pytest.mark.parametrize(("heartbeat", "more"), [(None, []), (500, ["heartbeat"])])
def test_an_owner_keeps_the_wait_of_a_paused_state_that_has_no_deadline(
    timed, clock, heartbeat, more
):
    states = [State("resting", heartbeat=heartbeat) if s.backoff else s for s in NIGHT.states]
    timed.create(attrs.evolve(NIGHT, states=states, takeovers=0), "paused")
    timed.core.step("paused", Message("fault", "usage_limit", within=30, own_reason=True))
    with timed.own("paused") as job:
        job.release()
    assert [running.kind for running in timed.clocks("paused")] == ["job", "state", *more]
    clock.advance(31)
    assert timed.get("paused").state == "working"
