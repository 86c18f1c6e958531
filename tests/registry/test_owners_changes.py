"""What a runner changes in its job besides steps: data, conditions, results, spec and children."""

from functools import partial

import attrs
import pytest

from mam_fsm import Edge, InvalidTransition, StaleVersion, State
from mam_fsm.registry import changes, creating, log, rows, stored_specs
from mam_fsm.registry.rules import Message
from tests.machine.samples import ENDS, PIPELINE, machine
from tests.registry.support import damage, said, stored
from tests.running.test_children import PART, whole


@pytest.fixture
def location(tmp_path):
    """SQLite alone, since these rules are the same code on both stores."""
    return str(tmp_path / "registry")


def owned(reg, spec=PIPELINE, **options):
    """Return the scope of a new job, its owner's token, and a function that changes the job."""
    scope = reg.job(spec, "j", **options).__enter__()
    return scope, scope.ownership.token, partial(reg.core.change, "j")


def test_amending_merges_data_and_memo_and_none_removes_a_key(timed):
    job, token, change = owned(timed, data={"kept": 1, "gone": 2})
    change(changes.amend, token, 0, {"gone": None, "new": 3}, {"a": 1, "b": 2})
    change(changes.amend, token, 0, {}, {"b": None})
    row = change(changes.amend, token, 0, {"new": 4}, {})
    assert row == stored(timed, "j")
    assert (job.version, job.data, rows.read_memo(row)) == (0, {"kept": 1, "new": 4}, {"a": 1})


@pytest.mark.parametrize(
    ("operation", "arguments", "action"),
    [
        (changes.amend, ({"n": 1}, {}), "amend it"),
        (changes.add_result, ("push", {}, "key"), "store a result"),
        (changes.beat, (), "beat"),
    ],
)
def test_only_the_owner_at_its_version_may_change_a_job(timed, operation, arguments, action):
    _job, token, change = owned(timed)
    assert said(StaleVersion, lambda: change(operation, "another", 0, *arguments)) == (
        f"job j: cannot {action}; it is no longer this owner's"
    )
    assert "not 1" in said(StaleVersion, lambda: change(operation, token, 1, *arguments))


def test_a_result_is_returned_as_it_is_logged_and_is_found_by_its_key(timed):
    _job, token, change = owned(timed)
    entry = change(changes.add_result, token, 0, "push", {"value": 1}, "key")
    assert (entry.kind, entry.text, timed.log("j")[-1]) == ("once", "push", entry)
    assert timed.core.read(log.stored_since, stored(timed, "j"), 0) == {"key": entry}


def test_a_success_waits_for_its_condition_which_the_steps_own_data_may_meet(timed):
    job, token, change = owned(timed, machine({"a": 9}, ("a", "finish", "done")))
    change(changes.amend, token, 0, {}, {}, "it is unchecked")
    change(changes.amend, token, 0, {"commit": "old"}, {})
    finish = partial(job.send, "finish")
    assert said(InvalidTransition, finish) == 'job j: cannot "finish"; it is unchecked'
    change(changes.amend, token, 0, {}, {}, {"commit": "new"})
    assert said(InvalidTransition, finish) == (
        'job j: cannot "finish"; only new has passed as its data\'s "commit"'
    )
    assert finish(data={"commit": "new"}).outcome == "success"


def test_a_condition_holds_back_no_other_step(timed):
    job, token, change = owned(timed)
    change(changes.amend, token, 0, {}, {}, "it is unchecked")
    assert (job.send("planned").state, job.send("fail").state) == ("approval", "failed")


def test_only_its_owner_replaces_a_jobs_spec_and_only_before_it_has_begun(timed, clock):
    old = attrs.evolve(
        machine({"a": 9, "b": 9}, ("a", "go", "b"), ("b", "ok", "done")), deadline=50
    )
    new = attrs.evolve(old, states=[State("a", 20), State("b", 9), *ENDS])
    job, token, change = owned(timed, old)
    clock.advance(5)
    change(changes.replace_spec, "another", new, {})
    assert timed.core.spec(stored(timed, "j")) == old
    change(changes.replace_spec, token, new, {"counted": True})
    assert rows.read_memo(stored(timed, "j")) == {"counted": True}
    assert [c.due_at.timestamp() - clock.now for c in timed.clocks("j")] == [45, 15]
    job.send("go")
    change(changes.replace_spec, token, old, {})
    assert timed.core.spec(stored(timed, "j")) == new


def test_a_job_has_begun_once_it_has_had_a_step_or_a_turn_or_has_ended(timed):
    row = stored(timed, timed.create().id)
    assert changes.is_unbegun(row)
    for sign in ({"visit_version": 1}, {"visit_turns": 1}, {"outcome": "success"}):
        assert not changes.is_unbegun(row._replace(**sign))


def test_a_job_is_not_taken_from_another_owner_or_after_a_step_that_was_not_seen(timed):
    job, token, change = owned(timed)
    seen = stored(timed, "j")
    assert change(changes.lose_owner, "another") == seen
    assert change(changes.send_if_unowned, Message("cancel")) == seen
    job.send("planned"), job.release()
    assert timed.core.write(changes.own_if_unmoved, token, seen) is None
    assert timed.core.write(changes.own_if_unmoved, token, stored(timed, "j")).owner == token


def test_an_unowned_job_takes_a_step_that_is_meant_only_for_such_a_job(timed):
    timed.create(id="j")
    assert timed.core.change("j", changes.send_if_unowned, Message("cancel")).state == "cancelled"


def add_child(reg, job, id, spec=PART):
    new, held = creating.NewJob.of(spec, id, parent="j"), (job.ownership.token, job.version)
    return reg.core.write(creating.create_child, "", new, held, False)


def test_a_step_cancels_the_visits_children_and_theirs_and_a_takeover_does_not(timed, clock):
    job, token, change = owned(timed, whole(most=2))
    add_child(timed, job, "late")
    clock.advance(50)
    add_child(timed, job, "live")
    timed.create(PART, "grandchild", parent="live")
    timed.create(PART, "not-by-each", parent="j")
    change(changes.lose_owner, token)
    assert stored(timed, "live").outcome is None
    clock.advance(20)
    step = timed.send("j", "pause")
    children = [stored(timed, id) for id in ("late", "live", "grandchild", "not-by-each")]
    assert [row.reason for row in children] == ["timeout", "parent_moved", "parent_ended", None]
    assert children[1].detail == "its parent j left fan"
    assert timed.get("live").entered_at == step.entered_at
    assert timed.core.read(lambda tx: tx.query("SELECT 1 FROM links WHERE kind = 'each'")) == []
    assert stored(timed, "j").visit_children == 0


def test_a_child_ends_at_its_parents_timeout_however_late_that_is_seen(timed, clock):
    spec = whole(deadline=10)
    edges = [attrs.evolve(e, event="timeout") if e.event == "pause" else e for e in spec.edges]
    job, _token, _change = owned(timed, attrs.evolve(spec, edges=edges))
    spent = [attrs.evolve(e, limit=0, otherwise="failed") for e in PART.edges]
    add_child(timed, job, "child", attrs.evolve(PART, edges=spent))
    clock.advance(65)
    assert timed.get("child").entered_at == timed.history("j")[0].at
    assert timed.get("child").reason == "parent_moved"


def test_amending_nothing_rewrites_nothing(timed):
    _job, token, change = owned(timed)
    damage(timed, "data = '{ }', memo = '{ }'")
    before = stored(timed, "j")
    assert change(changes.amend, token, 0, {}, {}) == before


def test_a_new_spec_after_a_takeover_leaves_the_jobs_deadline_where_it_was(timed, clock):
    _job, token, change = owned(timed, PART)
    clock.advance(5)
    change(changes.lose_owner, token)
    successor = timed.own("j").__enter__()
    change(changes.replace_spec, successor.ownership.token, PART, {})
    assert timed.clocks("j")[0].due_at.timestamp() - clock.now == 595


def test_each_change_reads_a_spec_that_this_process_does_not_know(timed, monkeypatch):
    _job, token, change = owned(timed, PART)
    monkeypatch.setattr(stored_specs, "_known", {})
    monkeypatch.setattr(stored_specs, "_remember", lambda digest, spec: None)
    change(changes.beat)
    change(changes.lose_owner, token)
    assert change(changes.own, token).takeovers == 1
    assert change(changes.send, Message("ok")).state == "done"


def test_a_new_owner_keeps_the_wait_that_a_step_asked_for(timed, clock):
    spec = attrs.evolve(
        PART,
        states=[State("work"), *PART.states[1:]],
        edges=[Edge("work", "again", "work", limit=1, otherwise="failed"), *PART.edges],
    )
    timed.create(spec, "j")
    timed.send("j", "again", within=5)
    with timed.own("j") as job:
        assert job.deadline_at.timestamp() - clock.now == 5
        job.release()
