"""The corners of scopes and settling, where a mutant could otherwise hide."""

import concurrent.futures
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial

import attrs
import pytest

from mam_fsm import (
    BadInput,
    Edge,
    InvalidTransition,
    JobAbandoned,
    JobFailed,
    JobFinished,
    JobNotFound,
    JobOwned,
    RegistryError,
    Spec,
    StaleVersion,
    State,
    WaitTimeout,
    ask,
    inside,
    job_lifecycle,
)
from mam_fsm.registry import (
    changes,
    claiming,
    creating,
    queries,
    receipts,
    rules,
    steps,
    stored_specs,
)
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rules import Message
from mam_fsm.testing import ScriptedAgent
from mam_fsm.text import MIB
from tests.machine.samples import PIPELINE
from tests.properties.owners import die
from tests.support import until

#: Its `timeout` and `fail` have used up their limits from the start, and it has no `cancel`.
SPENT = Spec(
    "spent",
    "a",
    [State("a", deadline=10), State("ok", outcome="success"), State("bad", outcome="failure")],
    [
        Edge("a", "finish", "ok"),
        Edge("a", "again", "a", limit=1, otherwise="bad"),
        Edge("a", "timeout", "bad", limit=0, otherwise="bad"),
        Edge("a", "fail", "bad", limit=0, otherwise="bad"),
    ],
)


def said(kind, call):
    with pytest.raises(kind) as raised:
        call()
    return str(raised.value)


def damage(reg, change):
    reg.core.write(lambda tx: tx.execute(f"UPDATE jobs SET {change} WHERE id = 'j'"))


def is_queued(reg):
    return reg.core.read(lambda tx: any(claiming.waiting(tx, claiming.at_its_start(None))))


def stored(reg, id):
    """The row as it is, unsettled."""
    return reg.core.read(lambda tx: queries.load(tx, id))


def test_refusals_name_the_job_the_cause_and_the_way_out(timed):
    with timed.job(id="j") as job:
        assert said(JobOwned, timed.own("j").__enter__) == (
            "job j has a living owner; wait for it, or cancel it"
        )
        assert said(StaleVersion, lambda: job.send("inject", version=4)) == (
            "job j is pending at version 0, not 4; read it again"
        )
        assert said(BadInput, lambda: job.send(7)) == "an event must be a string, not 7"
        assert said(BadInput, job.__enter__).startswith("the scope of job j has been entered")
        job.send("fail", "stuck")
        ended = "it has ended as error (stuck)"
        assert said(JobFinished, job.release) == f"job j: cannot release it; {ended}"
        assert said(JobFinished, lambda: job.send("inject")) == f'job j: cannot "inject"; {ended}'
    assert said(JobFinished, timed.own("j").__enter__) == f"job j: cannot own it; {ended}"
    assert said(WaitTimeout, timed.claim(0).__enter__) == "no job to claim after 0s"


def test_refusal_by_a_job_that_succeeded_gives_no_reason(timed):
    timed.send(timed.create(SPENT, "j").id, "finish")
    assert said(JobFinished, lambda: timed.cancel("j")).endswith("it has ended as ok")


def test_released_scope_can_neither_send_nor_release(timed):
    with timed.job(id="j") as job:
        assert not job.release().owned
        assert said(InvalidTransition, lambda: job.send("inject")).startswith(
            'job j: cannot "inject"; it was released'
        )
        assert said(InvalidTransition, job.release).startswith("job j: cannot release it")


def test_scope_has_no_id_until_it_is_entered(timed):
    scope = timed.job(id="j")
    assert "until it is entered" in said(BadInput, lambda: scope.id)
    with scope:
        assert repr(scope) == "<Scope of job j>"
        scope.send("fail", "why", "more", {"x": 1}, 0)
    job = scope.get()
    assert (job.reason, job.detail, job.data) == ("why", "more", {"x": 1})
    assert said(JobFailed, scope.check) == "job j ended as error (why): more"


def test_scope_sees_what_others_send_and_remembers_the_end_after_pruning(timed):
    with pytest.raises(JobFailed, match="cancelled"), timed.job(id="j") as job:
        timed.send("j", "inject")
        assert job.state == "injecting"
        timed.cancel("j")
        assert job.state == "cancelled"
        timed.prune(0)
        assert job.state == "cancelled"


def test_scope_says_so_if_its_job_was_pruned_before_it_saw_the_end(timed):
    with pytest.raises(JobNotFound, match="job j ended and was pruned"), timed.job(id="j"):
        timed.cancel("j")
        timed.prune(0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("data = '{'", r"its data is not JSON \(.+\)"),
        ("data = '[]'", "its data is not a JSON object"),
        ("created_at = 1e300", r"one of its times is not a time \(.+\)"),
        ("deadline_at = NULL", "it is live and has no deadline"),
        ("edges_used = '7'", ".*used.*"),
    ],
)
def test_damage_is_named(timed, change, cause):
    timed.create(id="j")
    damage(timed, change)
    with pytest.raises(RegistryError, match=f"^job j is damaged in the registry: {cause}$"):
        timed.send("j", "inject")


def test_limit_keeps_what_the_sender_said(timed):
    told = '"again" has used up its limit in a'
    for sent, kept in [((), told), (("flaky", "3 tests"), f"{told}\nflaky: 3 tests")]:
        id = timed.create(SPENT).id
        assert timed.send(id, "again").reason is None
        job = timed.send(id, "again", *sent)
        assert (job.reason, job.detail) == ("limit", kept)


@pytest.mark.parametrize(
    ("error", "reason", "detail"),
    [
        (SystemExit(512), "abandoned", "its scope was left while it was still a"),
        (SystemExit(257), "exception", "SystemExit: 257"),
        (ValueError("oops"), "exception", "ValueError: oops"),
        (KeyboardInterrupt(), "interrupted", "KeyboardInterrupt"),
    ],
)
def test_scopes_own_reason_stands_where_the_limit_is_used_up(timed, error, reason, detail):
    scope = timed.job(SPENT).__enter__()
    with suppress(JobAbandoned):
        scope.__exit__(type(error), error, None)
    assert (scope.reason, scope.detail) == (reason, detail)
    assert [row.event for row in timed.history(scope.id)] == ["fail"]


def test_exception_is_recorded_with_its_frames_as_python_prints_them(timed):
    def inner():
        raise ValueError("oops")

    with suppress(ValueError), timed.job() as job:
        inner()
    lines = job.detail.splitlines()
    assert [line[:8] for line in lines if "File" in line] == ['  File "'] * 2
    assert lines[-1] == '    raise ValueError("oops")'


def test_interruption_is_known_in_a_program_that_has_not_imported_asyncio(timed, monkeypatch):
    monkeypatch.delitem(sys.modules, "asyncio", raising=False)
    with suppress(concurrent.futures.CancelledError), timed.job() as job:
        raise concurrent.futures.CancelledError
    assert job.reason == "interrupted"


@pytest.mark.parametrize(
    ("lost", "seconds", "reason", "detail"),
    [
        (False, 10, "timeout", "still a after 10s"),
        (True, 10, "timeout", "still a after 10s, and its owner is gone"),
        (True, 9, "owner_lost", "its owner went away while it was a"),
    ],
)
def test_settling_says_what_befell_the_job_and_when(timed, clock, lost, seconds, reason, detail):
    scope = timed.job(SPENT).__enter__()
    if lost:
        die(scope)
    clock.advance(seconds)
    job = timed.get(scope.id)
    assert (job.reason, job.detail, job.entered_at.timestamp()) == (reason, detail, clock.now)
    assert (job.owned, stored(timed, job.id).lease_until) == (False, None)
    scope.__exit__(ValueError, ValueError(), None)


@pytest.mark.parametrize("event", ["fail", "cancel"])
@pytest.mark.parametrize("data", [{"x": object()}, {"x": "x" * (MIB // 2)}], ids=["odd", "large"])
def test_failure_says_that_its_data_was_dropped(timed, event, data):
    for detail, start in [(None, ""), ("why", "why\n")]:
        id = timed.create(data={"kept": "x" * (MIB // 2)}).id
        job = timed.send(id, event, detail=detail, data=data)
        assert job.detail.startswith(f"{start}(Its data was not stored: data is ")
        assert list(job.data) == ["kept"]


def test_job_whose_spec_starts_at_its_end_is_never_owned_or_claimed(timed):
    spec = Spec("nothing", "ok", [State("ok", outcome="success")], [])
    with timed.job(spec) as job:
        assert (job.outcome, job.deadline_at, job.get().owned) == ("success", None, False)
    assert not is_queued(timed)


def test_queue_holds_just_the_unowned_jobs_in_their_first_state(timed):
    def queued():
        return is_queued(timed)

    with timed.job(id="j") as job:
        assert not queued()
        job.release()
        assert queued()
    with timed.own("j") as job:
        assert not queued()
        job.release()
    timed.send("j", "inject")
    assert not queued()


def test_adopting_makes_an_owned_job_if_there_is_none(timed):
    with timed.job(id="j", adopt=True) as job:
        assert timed.get("j").owned
        job.send("cancel")


def test_waiting_claim_takes_the_write_lock_only_when_there_is_a_job(timed, monkeypatch):
    scope, writes, write = timed.claim(), [], timed.core.write
    monkeypatch.setattr(timed.core, "write", lambda work: writes.append(work) or write(work))
    attempt = scope.entry.attempt
    assert [attempt() for _ in range(3)] == [None] * 3
    assert len(writes) == 1
    timed.create(id="j")
    assert attempt()
    assert scope.send("cancel").id == "j"
    scope.__exit__(None, None, None)


def test_claim_passes_over_a_damaged_job_and_logs_it(timed, caplog):
    timed.create(id="j")
    damage(timed, "data = '[]'")
    said(WaitTimeout, timed.claim(0).__enter__)
    assert [message[:16] for message in caplog.messages] == ["job j is damaged"]


def test_settling_inside_a_transaction_takes_every_due_job_and_passes_over_damage(
    timed, clock, caplog
):
    for id in ("j", "due"):
        timed.create(id=id)
    timed.create(job_lifecycle(pending=300.5), "later")
    damage(timed, "deadline_at = 0, state = 'x'")
    clock.advance(300)
    timed.core.write(changes.settle_all)
    assert [stored(timed, id).state for id in ("due", "later")] == ["error", "pending"]
    assert [message[:16] for message in caplog.messages] == ["job j is damaged"]


def test_receipt_is_filled_in_when_the_job_ends_and_not_before(timed, clock):
    timed.create(id="j")
    timed.core.write(lambda tx: receipts.request(tx, "j"))
    timed.send("j", "inject")
    assert timed.core.write(receipts.collect) == []
    timed.cancel("j")
    assert list(map(tuple, timed.core.write(receipts.collect))) == [("j", "cancelled", clock.now)]


def test_prune_leaves_no_history_or_notes_behind(timed):
    for id in ("a", "b"):
        timed.note(timed.create(id=id).id, "a remark")
        timed.cancel(id)
    assert timed.prune(0) == 2
    # SQLite marks its last cursor with a row of no job.
    for rows in ("jobs", "history WHERE job <> 0 OR event <> ''", "entries"):
        assert timed.core.read(lambda tx, rows=rows: tx.query(f"SELECT seq FROM {rows}")) == []


def test_a_cursor_is_never_given_out_again_after_a_prune(timed):
    for _ in range(3):
        cursor = timed.cursor()
        job = timed.cancel(timed.create().id)
        [step] = timed.follow(cursor, timeout=0)
        assert (step.job_id, step.cursor) == (job.id, timed.cursor())
        assert timed.prune(0) == 1
        assert list(timed.follow(timeout=0)) == []
        cursor = step.cursor
        timed.cancel(timed.create(id="later").id)
        assert [step.job_id for step in timed.follow(cursor, timeout=0)] == ["later"]
        timed.prune(0)
    assert len(timed.core.read(lambda tx: tx.query("SELECT seq FROM history"))) <= 1


def test_what_a_scope_holds_is_let_go_with_the_job(timed):
    freed = []

    def resource(name):
        stack = ExitStack()
        stack.callback(freed.append, name)
        return stack

    with timed.job() as job:
        job.ownership.hold(resource("pane"))
        assert freed == []
        job.release()
        assert freed == ["pane"]
        job.ownership.hold(resource("late"))
        assert freed == ["pane", "late"]


def test_lost_lease_calls_back_those_who_listen_now_or_later(timed, monkeypatch):
    alarms, new_owner = [], timed.core.store.new_owner
    monkeypatch.setattr(timed.core.store, "new_owner", lambda f: alarms.append(f) or new_owner(f))
    now, later = threading.Event(), threading.Event()
    with timed.job() as job:
        with job.on_end(now.set):
            assert not now.is_set()
            alarms[0]()
            assert now.is_set()
        with job.on_end(later.set):
            assert later.is_set()
        job.send("cancel")


def test_store_failure_on_leaving_is_raised_unless_it_would_hide_another_error(
    timed, monkeypatch, caplog
):
    def broken(work):
        raise RegistryError("disk full")

    first, second = timed.job(id="a").__enter__(), timed.job(id="b").__enter__()
    monkeypatch.setattr(timed.core, "write", broken)
    assert said(RegistryError, lambda: first.__exit__(None, None, None)) == "disk full"
    assert not second.__exit__(ValueError, ValueError(), None)
    assert caplog.messages == ["job b is left for the next reader to settle"]
    assert "disk full" in caplog.text


def test_only_the_process_that_entered_a_scope_may_release_or_end_it(timed, monkeypatch):
    scope = timed.job()
    with scope, monkeypatch.context() as patch:
        patch.setattr(scope.ownership, "_pid", 0)
        said(InvalidTransition, scope.release)
        scope.__exit__(None, None, None)
        assert scope.get().owned
        scope.send("cancel")


@pytest.mark.parametrize(
    "take",
    [lambda reg: reg.own("j"), lambda reg: reg.claim(0), lambda reg: reg.job(id="j", adopt=True)],
    ids=["own", "claim", "adopt"],
)
def test_process_that_has_never_seen_a_jobs_spec_can_take_the_job(timed, take):
    timed.create(SPENT, "j")
    stored_specs._known.clear()
    with take(timed) as job:
        job.send("finish")
    assert job.state == "ok"


def test_row_has_a_lease_just_while_it_has_an_owner(timed):
    def leases(tx):
        tx.lease_until = lambda: 99.0
        rows = [creating.create(tx, creating.NewJob.of(), owner) for owner in (None, "me")]
        rows += [changes.set_owner(tx, rows[0], "me"), changes.set_owner(tx, rows[1], None)]
        rows += [changes.send(tx, rows[2], Message("inject"))]
        rows += [changes.send(tx, rows[-1], Message("fail"))]
        return [row.lease_until for row in rows]

    assert timed.core.write(leases) == [None, 99, 99, None, 99, None]


def test_scope_counts_its_workers_turns_from_one(timed):
    agent = ScriptedAgent()
    with timed.job() as job:
        for _ in range(2):
            ask(job, agent, "Fix it")
        job.send("complete")
    assert [turn.round for turn in agent.turns] == [1, 2]


def test_owner_whose_lease_is_lost_while_it_enters_takes_no_job(timed, monkeypatch):
    new_owner = timed.core.store.new_owner
    monkeypatch.setattr(timed.core.store, "new_owner", lambda lose: lose() or new_owner(lose))
    scope = timed.job()
    assert said(RegistryError, scope.__enter__).endswith("was away for a lease")
    assert "until it is entered" in said(BadInput, lambda: scope.id)
    assert timed.jobs() == []


def test_version_that_is_not_a_count_is_refused_by_name(timed):
    timed.create(id="j")
    assert said(BadInput, lambda: timed.send("j", "inject", version=-1)).startswith("version must")


def test_lease_that_ran_out_before_the_deadline_comes_first_however_late_anyone_looks(timed, clock):
    start = timed.create(id="j").created_at.timestamp()
    clock.advance(1000)

    def settle(tx):
        tx.lost_at = lambda owner, lease_until: lease_until
        return changes.settle(
            tx, queries.load(tx, "j")._replace(owner="me", lease_until=start + 15)
        )

    row = timed.core.write(settle)
    assert (row.reason, row.entered_at) == ("owner_lost", start + 15)


def test_timeout_that_leads_to_a_live_state_gives_its_reason_too(timed, clock):
    again = Edge("a", "timeout", "a", limit=1, otherwise="bad")
    others = [edge for edge in SPENT.edges if edge.event != "timeout"]
    timed.create(Spec("patient", "a", SPENT.states, [again, *others]), "j")
    clock.advance(10)
    assert (timed.get("j").state, timed.get("j").reason) == ("a", "timeout")


def test_a_step_reads_a_spec_that_this_process_does_not_know(reg, monkeypatch):
    job = reg.create()
    monkeypatch.setattr(stored_specs, "_known", {"another": reg.spec(job.id)})
    assert reg.send(job.id, "inject").state == "injecting"


def test_an_overdue_job_in_a_state_that_its_spec_lacks_is_named(timed):
    timed.create(id="j")
    damage(timed, "deadline_at = 0, state = 'x'")
    assert said(RegistryError, lambda: timed.get("j")).endswith("its spec has no state 'x'")


def test_a_fault_is_never_the_event_that_leads_to_a_success():
    assert [rules.fault_event(SPENT, "a", why) for why in ("again", "finish")] == ["again", "fail"]


def test_an_agent_whose_work_is_to_be_checked_can_neither_succeed_nor_approve(timed):
    timed.create(PIPELINE, "j")
    refusal = 'from inside its own agent\'s turn; report "done" and let the turn end'

    def send_as_agent(event):
        with inside.entered({inside.CHECKED_JOB: "j", inside.REGISTRY: timed.location}):
            timed.send("j", event)

    for allowed, refused in [("planned", "approve"), ("coded", "passed")]:
        send_as_agent(allowed)
        told = said(InvalidTransition, partial(send_as_agent, refused))
        assert told == f'job j: cannot "{refused}" {refusal}'
        timed.send("j", refused)


def test_a_job_cannot_succeed_before_what_it_needs(timed):
    timed.create(SPENT, "j", needs=[timed.create().id])
    assert said(InvalidTransition, lambda: timed.send("j", "finish")) == (
        'job j: cannot "finish" until the jobs that it needs have succeeded'
    )


def test_a_reserved_job_is_anyones_once_its_first_owner_has_let_it_go(timed):
    new = attrs.evolve(creating.NewJob.of(None, "j", None), reserved=True)
    timed.core.write(lambda tx: creating.create(tx, new))
    assert not is_queued(timed)
    with timed.own("j") as job:
        job.release()
    assert is_queued(timed)


def test_a_childs_own_deadline_wins_a_tie_with_its_parents(timed, clock):
    timed.create(id="j")
    timed.create(id="child", parent="j")
    clock.advance(300)
    assert (timed.get("j").reason, timed.get("child").reason) == ("timeout", "timeout")


def test_reading_a_family_writes_only_to_pass_on_an_end(timed, monkeypatch):
    timed.create(id="j")
    timed.create(id="child", parent="j")
    timed.cancel(timed.create(id="ended").id)
    writes, write = [], timed.core.write
    with monkeypatch.context() as patched:
        patched.setattr(timed.core, "write", lambda work: writes.append(work) or write(work))
        assert [timed.get(id).outcome for id in ("j", "child", "ended")][:2] == [None, None]
    assert writes == []

    # Release 0.2 stores an end without passing it on.
    timed.core.write(lambda tx: steps.take(tx, queries.load(tx, "j"), Message("cancel"), tx.now))
    timed.get("j")
    assert stored(timed, "child").reason == "parent_ended"


def test_the_step_that_ends_a_parent_returns_its_row_as_stored(timed):
    timed.create(id="j")
    timed.create(parent="j")
    assert timed.core.step("j", Message("cancel")) == stored(timed, "j")


def test_a_scope_can_shorten_the_next_stay(timed):
    with timed.job() as job:
        assert job.send("inject", within=5).deadline_at.timestamp() == timed.now() + 5
        job.send("cancel")


def test_a_job_is_released_only_by_its_owner_and_at_the_version_given(timed):
    timed.create(PIPELINE, "j")
    with suppress(JobFailed), timed.own("j") as job:
        job.send("planned"), job.send("approve")
        stale = said(StaleVersion, lambda: job.ownership.release(1))
        die(job)
        until(lambda: not timed.get("j").owned)
        lost = said(StaleVersion, job.release)
    assert stale.endswith("at version 2, not 1; read it again")
    assert lost.endswith("it is no longer this owner's")


def test_a_script_acts_with_the_token_of_the_owner_that_runs_it(timed):
    with timed.job(id="j") as job:
        script = Ownership(timed.core)
        script.take(lambda tx, token: queries.load(tx, "j"))
        assert (script.token, script.is_shared) == (job.ownership.token, True)
        script.walk_away()
        job.send("cancel")
