"""Events that come early are kept by `defer`, and those that come twice are dropped by `key`."""

import asyncio
import sys

import attrs
import pytest

from mam_fsm import (
    WAIT,
    BadInput,
    CommandAgent,
    Edge,
    InvalidTransition,
    Require,
    Spec,
    SpecError,
    State,
    aio,
    diagram,
    run,
)
from mam_fsm.registry import early_events
from tests.running.test_children import ENDS, USUAL
from tests.running.test_resuming import die

PULL = Spec(
    "pull",
    "testing",
    [
        State("testing", deadline=60, defer=["approved", "refused"]),
        State("building", deadline=60, defer=["approved"]),
        State("fixing", deadline=60),
        State("review", deadline=60),
        *ENDS,
    ],
    [
        Edge("testing", "green", "review"),
        Edge("testing", "build", "building"),
        Edge("testing", "red", "fixing"),
        Edge("building", "timeout", "review"),
        Edge("fixing", "fixed", "review"),
        Edge("review", "approved", "done"),
        Edge("review", "refused", "failed"),
        *USUAL,
    ],
    deadline=600,
    takeovers=1,
)


def notes(reg, id="p"):
    return [entry.text for entry in reg.log(id) if entry.kind == "note"]


def stored_keys(reg):
    return reg.core.read(lambda tx: tx.query("SELECT key FROM send_keys ORDER BY key"))


def test_the_newest_kept_event_is_taken_with_its_data_and_the_rest_are_dropped(reg):
    reg.create(PULL, "p")
    reg.create(PULL, "next", needs=["p"])
    for event, by in [("approved", "a"), ("refused", "b"), ("approved", "c")]:
        job = reg.send("p", event, detail=by, data={by: True})
        assert (job.state, job.version, job.data) == ("testing", 0, {})
    job = reg.send("p", "green")
    assert (job.state, job.detail, job.data) == ("done", "c", {"c": True})
    assert [step.event for step in reg.history("p")] == ["green", "approved"]
    assert 'Dropped the kept event "refused": the job went on to review' in notes(reg)
    with reg.claim() as dependent:
        assert dependent.send("fail").id == "next"


def test_a_dropped_event_never_fires(reg):
    reg.create(PULL, "p")
    for event in ("approved", "red", "fixed"):
        job = reg.send("p", event)
    assert job.state == "review"


def test_an_event_is_kept_through_states_that_defer_it_and_taken_after_a_timeout(timed, clock):
    timed.create(PULL, "p")
    for event in ("approved", "refused", "build"):
        timed.send("p", event)
    clock.advance(61)
    assert timed.get("p").state == "done"


def test_a_kept_event_outlives_an_owner_and_does_not_end_a_visit(reg):
    calls = []

    def testing(visit):
        calls.append(visit.number)
        if len(calls) == 1:
            reg.send("p", "approved")
            assert not visit.stop.is_set()
            return die(visit)
        return "green"

    handlers = dict.fromkeys(PULL.table.live, WAIT) | {"testing": testing}
    assert (run(reg, PULL, handlers, id="p").state, calls) == ("done", [1, 1])


def test_a_jobs_own_turn_cannot_leave_an_event_for_later(reg):
    script = f"{sys.executable} -m mam_fsm send approved 2>&1 | sed s/^/said:/; echo DONE"
    said = []

    def testing(visit):
        said.append(visit.ask(CommandAgent(["sh", "-c", script]), "go").text)
        return "green"

    handlers = dict.fromkeys(PULL.table.live, lambda visit: "fail") | {"testing": testing}
    assert run(reg, PULL, handlers).state == "failed"
    assert "inside its own agent's turn" in said[0]


def test_a_handlers_own_answer_is_not_deferred(reg):
    job = run(reg, PULL, dict.fromkeys(PULL.table.live, lambda visit: "approved"))
    assert job.reason == "exception"


def test_a_retry_has_neither_the_kept_events_nor_the_keys(reg):
    reg.create(PULL, "p")
    reg.send("p", "approved", key="1")
    reg.send("p", "fail")
    assert reg.send(reg.retry("p").id, "green", key="1").state == "review"


def test_a_second_send_with_a_key_does_nothing_even_after_the_end(reg):
    reg.create(PULL, "p")
    for event in ("approved", "refused", "approved", "green", "green", "approved"):
        job = reg.send("p", event, key=event)
    assert (job.state, job.version) == ("failed", 2)


def test_a_refused_send_does_not_use_its_key_up(reg):
    reg.create(PULL, "p")
    with pytest.raises(InvalidTransition):
        reg.send("p", "fixed", key="1")
    reg.send("p", "red")
    assert reg.send("p", "fixed", key="1").state == "review"


def test_sends_that_race_with_one_key_take_one_step(location):
    async def main():
        async with aio.Registry(location) as reg:
            await reg.create(PULL, "p")
            return await asyncio.gather(*(reg.send("p", "red", key="1") for _ in range(8)))

    assert [job.version for job in asyncio.run(main())] == [1] * 8


def test_keys_are_bounded_and_pruned_with_their_job(reg, monkeypatch):
    monkeypatch.setattr(early_events, "MAX_KEYS", 2)
    reg.create(PULL, "p")
    for key in "abc":
        reg.send("p", "approved", key=key)
    assert stored_keys(reg) == [("b",), ("c",)]
    reg.cancel("p")
    reg.prune(older_than=0)
    assert stored_keys(reg) == []


@pytest.mark.parametrize("key", ["", 7, "x" * 257, "\0", "\ud800"])
def test_a_bad_key_is_refused(reg, key):
    with pytest.raises(BadInput, match="key must be"):
        reg.send(reg.create(PULL).id, "green", key=key)


@pytest.mark.parametrize(
    ("defer", "words"),
    [
        (["timeout"], "the library sends"),
        (["cancel"], "the library sends"),
        (["aproved"], "approved"),
        (["green"], "has an edge for it"),
        (["fixed"], "required"),
        ("approved", "a list"),
    ],
)
def test_some_events_cannot_be_deferred(defer, words):
    states = [State("testing", deadline=60, defer=defer), *PULL.states[1:]]
    with pytest.raises(SpecError, match=words):
        attrs.evolve(PULL, states=states, requires=[Require("fixed")])


def test_what_a_state_defers_is_drawn_and_stored():
    assert "defers approved, refused" in diagram(PULL)
    assert Spec.from_dict(PULL.to_dict()) == PULL


def test_a_kept_event_that_is_refused_is_dropped_with_the_cause(reg):
    reg.create(PULL, "p")
    reg.send("p", "approved")
    reg.core.write(lambda tx: tx.execute("UPDATE jobs SET condition = ?", ('"it is unchecked"',)))
    assert reg.send("p", "green").state == "review"
    assert notes(reg)[-1] == (
        'Dropped the kept event "approved": job p: cannot "approved"; it is unchecked'
    )
