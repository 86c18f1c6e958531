"""Clocks in a registry: the job's, groups', heartbeats, `within`, and takeovers."""

import math

import attrs
import pytest

from mam_fsm import BadInput, Edge, JobFailed, JobFinished, RegistryError, StaleVersion, State
from mam_fsm.registry import rules, stored_specs
from tests.machine.samples import ENDS, PIPELINE, machine
from tests.properties.owners import die
from tests.registry.support import SPENT, damage


def coding(reg, spec=PIPELINE):
    reg.create(spec, "j")
    reg.send("j", "planned")
    return reg.send("j", "approve")


def story(reg, id="j"):
    start = reg.get(id).created_at
    return [(s.event, s.dst, s.reason, (s.at - start).total_seconds()) for s in reg.history(id)[2:]]


def due(reg):
    return {c.kind: (c.event, c.due_at.timestamp() - reg.now()) for c in reg.clocks("j")}


def test_steps_inside_a_group_restart_only_the_states_clocks(timed, clock):
    coding(timed)
    clock.advance(200)
    timed.send("j", "coded")
    job = timed.send("j", "revise")
    assert due(timed) == {
        "job": ("fail", 7000),
        "group": ("too_slow", 1600),
        "state": ("timeout", 1500),
        "heartbeat": ("timeout", 300),
    }
    assert job.deadline_at.timestamp() == clock.now + 300


def test_a_beat_is_no_step_and_extends_no_other_clock(timed, clock):
    coding(timed)
    for _ in range(5):
        clock.advance(299)
        assert timed.beat("j").version == 2
    clock.advance(5)
    assert story(timed) == [("timeout", "backoff", "timeout", 1500)]
    timed.cancel("j")
    assert timed.clocks("j") == []
    with pytest.raises(JobFinished, match="cannot beat;"):
        timed.beat("j")


def test_a_late_beat_does_not_bring_the_visit_back(timed, clock):
    coding(timed)
    clock.advance(300)
    job = timed.beat("j")
    assert (job.state, job.detail) == ("backoff", "no beat for 5m while coding")


def test_clocks_fire_in_order_each_at_its_instant_and_the_outermost_wins_a_tie(timed, clock):
    coding(timed, attrs.evolve(PIPELINE, deadline=900))
    clock.advance(10**6)
    assert story(timed) == [
        ("timeout", "backoff", "timeout", 300),
        ("timeout", "coding", "timeout", 600),
        ("fail", "failed", "timeout", 900),
    ]


def test_within_shortens_a_stay_and_never_lengthens_one(timed):
    coding(timed)
    assert timed.send("j", "exception", within=7).deadline_at.timestamp() == timed.now() + 7
    timed.send("j", "timeout")
    assert (
        timed.send("j", "exception", within=math.inf).deadline_at.timestamp() == timed.now() + 300
    )
    plain = timed.send(timed.create().id, "inject", within=2)
    assert plain.deadline_at.timestamp() == timed.now() + 2


def test_within_does_nothing_where_there_is_no_timeout_edge(timed):
    edges = [edge for edge in PIPELINE.edges if edge != Edge("*", "timeout", "failed")]
    timed.create(attrs.evolve(PIPELINE, edges=[*edges, Edge("planning", "timeout", "failed")]), "j")
    timed.send("j", "planned", within=1)
    assert due(timed) == {"job": ("fail", 7200)}


@pytest.mark.parametrize("bad", [0, -1, math.nan, "5", True])
def test_a_bad_within_is_refused(timed, bad):
    with pytest.raises(BadInput, match="within must be"):
        timed.send(timed.create().id, "inject", within=bad)


def test_a_crash_at_night_is_a_takeover_in_the_morning(timed, clock):
    coding(timed)
    with pytest.raises(JobFailed, match="has not ended"), timed.own("j") as job:
        die(job)
        clock.advance(400)
        assert story(timed) == [("owner_lost", "backoff", "owner_lost", 300)]
        assert not timed.get("j").owned
        with pytest.raises(StaleVersion, match="no longer this owner's"):
            job.send("fail")
    assert timed.get("j").state == "backoff"


def test_leaving_a_block_ends_the_job_whatever_edges_its_state_has(timed):
    coding(timed)
    with pytest.raises(KeyError), timed.own("j"):
        raise KeyError
    assert story(timed) == [("fail", "failed", "exception", 0)]


def test_a_timed_cycle_ends_at_the_most_steps(timed, monkeypatch):
    monkeypatch.setattr(rules, "MAX_STEPS", 20)
    job = timed.create(
        attrs.evolve(SPENT, edges=[*SPENT.edges, Edge("a", "spin", "a")], deadline=60)
    )
    while job.outcome is None:
        job = timed.send(job.id, "spin")
    assert (job.version, job.reason, job.detail) == (20, "limit", "it has taken 20 steps")


def test_within_gives_a_clock_to_a_state_that_has_none(timed):
    timed.create(PIPELINE, "j")
    timed.send("j", "planned", within=5)
    assert due(timed) == {"job": ("fail", 7200), "state": ("timeout", 5)}


def test_a_state_clock_and_a_heartbeat_both_run(timed):
    spec = machine({"a": 100}, ("a", "finish", "done"))
    timed.create(attrs.evolve(spec, states=[State("a", 100, heartbeat=10), *ENDS]), "j")
    assert due(timed) == {"state": ("timeout", 100), "heartbeat": ("timeout", 10)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("deadline_at = NULL", "it is live and has no deadline"),
        ("clocks = '[7]'", r"its clocks cannot be read \(.+\)"),
    ],
)
def test_damaged_clocks_are_named(timed, change, cause):
    coding(timed)
    damage(timed, change)
    with pytest.raises(RegistryError, match=f"^job j is damaged in the registry: {cause}$"):
        timed.send("j", "coded")


def test_a_timeout_says_which_clock_ran_out(timed, clock):
    [group] = PIPELINE.groups
    coding(timed, attrs.evolve(PIPELINE, deadline=120, groups=[attrs.evolve(group, deadline=60)]))
    clock.advance(120)
    assert [(step.event, step.detail) for step in timed.history("j")[2:]] == [
        ("too_slow", "still coding after 1m in attempt"),
        ("fail", "still backoff when the job's 2m ran out"),
    ]


def test_a_process_that_has_never_seen_the_spec_can_beat(timed, clock, monkeypatch):
    coding(timed)
    clock.advance(100)
    monkeypatch.setattr(stored_specs, "_known", {})
    assert timed.beat("j").deadline_at.timestamp() == clock.now + 300


@pytest.mark.parametrize("look", [lambda reg: reg.get("j"), lambda reg: reg.beat("j")])
def test_a_process_that_never_saw_the_spec_can_apply_its_clocks(timed, clock, monkeypatch, look):
    coding(timed)
    clock.advance(300)
    monkeypatch.setattr(stored_specs, "_known", {})
    assert look(timed).state == "backoff"


def test_a_job_with_no_clock_but_its_states_shows_that_one(timed, clock):
    timed.create(SPENT, "j")
    [only] = timed.clocks("j")
    assert (only.kind, only.name, only.event) == ("state", "a", "timeout")
    assert only.due_at.timestamp() == clock.now + 10


def test_a_scope_can_shorten_the_next_stay(timed):
    with timed.job() as job:
        assert job.send("inject", within=5).deadline_at.timestamp() == timed.now() + 5
        job.send("cancel")


def test_a_backoff_doubles_from_the_jobs_first_state_and_within_only_lengthens_it(timed):
    spec = machine({"a": 100}, ("a", "finish", "done"))
    again = Edge("a", "again", "a", limit=9, otherwise="failed")
    states = [State("a", 100, backoff=(0.25, 3)), *ENDS]
    jobs = [timed.create(attrs.evolve(spec, states=states, edges=[*spec.edges, again]), "j")]
    jobs += [timed.send("j", "again", within=within) for within in (None, 0.5, 7, None)]
    assert [job.deadline_at.timestamp() - timed.now() for job in jobs] == [0.25, 0.5, 1, 7, 3]
