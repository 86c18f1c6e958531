"""Every way out of a scope."""

import asyncio
import concurrent.futures
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import attrs
import pytest

from mam_fsm import (
    BadInput,
    Edge,
    InvalidTransition,
    JobAbandoned,
    JobExists,
    JobFailed,
    JobFinished,
    JobNotFound,
    JobOwned,
    Registry,
    RegistryError,
    Spec,
    State,
    WaitTimeout,
    ask,
    job_lifecycle,
)
from mam_fsm.registry.scope import JobFields, _Field
from mam_fsm.testing import ScriptedAgent
from tests.registry.support import SPENT, said
from tests.support import python, until

OWNER = """
    import os, sys, mam_fsm

    def loop(reg):
        for _ in range(3):
            with reg.job(id="j") as job:
                job.send("inject")
                print("owning")
                input()
                {way_out}

    loop(mam_fsm.Registry(sys.argv[1], lease=3))
"""

WAITER = """
    import sys, mam_fsm
    reg = mam_fsm.Registry(sys.argv[1])
    print(reg.get("j").state)
    job = reg.wait("j", timeout=3900)
    print(job.state, job.reason)
"""


def finish(job):
    for event in ("inject", "delivered", "complete"):
        job.send(event)


@pytest.mark.parametrize(
    ("way_out", "ending"),
    [
        ("return", "error abandoned"),
        ("break", "error abandoned"),
        ("pass", "error abandoned"),
        ("sys.exit(0)", "error abandoned"),
        ("sys.exit(3)", "error exception"),
        ("raise OSError('disk')", "error exception"),
        (signal.SIGINT, "cancelled interrupted"),
        ("os._exit(1)", "error owner_lost"),
        (signal.SIGTERM, "error owner_lost"),
        (signal.SIGKILL, "error owner_lost"),
    ],
)
def test_every_way_out_ends_the_job_and_frees_a_waiter_elsewhere(location, way_out, ending):
    code = OWNER.format(way_out=way_out if isinstance(way_out, str) else "pass")
    with python(code, location) as owner:
        assert owner.stdout.readline() == "owning\n"
        with python(WAITER, location) as waiter:
            assert waiter.stdout.readline() == "injecting\n"
            if isinstance(way_out, str):
                print(file=owner.stdin, flush=True)
            else:
                owner.send_signal(way_out)
            assert waiter.communicate(timeout=30)[0] == f"{ending}\n"
        assert owner.wait(30) != 0


@pytest.mark.parametrize("code", [None, 0, False, 256])
def test_exit_that_reads_as_success_is_abandonment(reg, code):
    with pytest.raises(JobAbandoned, match="still pending") as raised, reg.job() as job:
        sys.exit(code)
    assert raised.value.job == reg.get(job.id)
    assert (job.state, job.reason) == ("error", "abandoned")


@pytest.mark.parametrize("kind", [KeyboardInterrupt, asyncio.CancelledError, GeneratorExit])
def test_interruption_cancels_and_surfaces(reg, kind):
    with pytest.raises(kind), reg.job() as job:
        raise kind
    assert (job.state, job.reason, job.detail) == ("cancelled", "interrupted", kind.__name__)


def test_interruption_fails_a_job_whose_spec_has_no_cancel(reg):
    spec = Spec(
        "plain",
        initial="on",
        states=[State("on", 9), State("ok", outcome="success"), State("bad", outcome="failure")],
        edges=[Edge("on", "go", "ok"), Edge("*", "timeout", "bad"), Edge("*", "fail", "bad")],
    )
    with pytest.raises(KeyboardInterrupt), reg.job(spec) as job:
        raise KeyboardInterrupt
    assert [(h.event, h.dst, h.reason) for h in reg.history(job.id)] == [
        ("fail", "bad", "interrupted")
    ]


def test_exception_is_recorded_with_where_it_was_raised(reg):
    with pytest.raises(ValueError, match="boom"), reg.job() as job:
        raise ValueError("boom")
    assert job.detail.startswith("ValueError: boom\n")
    assert "test_scope.py" in job.detail


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [Unprintable(), ValueError("\udcff\0"), ValueError("é" * 3_000_000)],
    ids=["unprintable", "unstorable", "huge"],
)
def test_no_exception_is_too_odd_to_record(reg, error):
    with pytest.raises(type(error)) as raised, reg.job() as job:
        raise error
    assert raised.value is error
    assert reg.get(job.id).reason == "exception"
    assert len(job.detail) < 100_000


def test_completed_job_stays_completed_when_its_loop_then_fails(reg):
    with pytest.raises(ZeroDivisionError), reg.job() as job:
        finish(job)
        _ = 1 / 0
    assert reg.get(job.id).check().state == "completed"
    assert [h.event for h in reg.history(job.id)] == ["inject", "delivered", "complete"]


def test_job_completed_by_someone_else_leaves_quietly(reg):
    with reg.job() as job:
        for event in ("inject", "delivered", "complete"):
            reg.send(job.id, event)
        assert job.outcome == "success"


@pytest.mark.parametrize("event", ["fail", "cancel"])
def test_scope_that_ends_its_own_job_leaves_quietly(reg, event):
    with reg.job() as job:
        job.send(event, reason="mine")
    assert job.reason == "mine"


def test_job_cancelled_elsewhere_raises_on_leaving(reg):
    with pytest.raises(JobFailed, match=r"cancelled \(cancelled\)") as raised, reg.job() as job:
        reg.cancel(job.id)
    assert not isinstance(raised.value, JobAbandoned)


def test_deadline_that_passed_inside_the_block_raises_even_from_exit_zero(timed, clock):
    with pytest.raises(JobFailed, match="timeout"), timed.job():
        clock.advance(300)
        sys.exit(0)


def test_scope_that_gives_limit_as_its_own_reason_leaves_quietly(reg):
    with reg.job() as job:
        job.send("fail", reason="limit")
    assert job.reason == "limit"


def test_used_up_limit_raises_on_leaving(reg):
    with pytest.raises(JobFailed, match="limit"), reg.job(job_lifecycle(max_rounds=1)) as job:
        for event in ("inject", "delivered", "review"):
            job.send(event)
        job.send("revise", detail="more tests")
    assert job.detail.endswith("\nmore tests")


def test_released_job_is_handed_on_and_its_deadline_holds(timed, clock):
    with timed.job() as job:
        assert not job.release().owned
        with pytest.raises(InvalidTransition, match="released"):
            job.send("inject")
    with timed.claim(0) as again:
        assert again.id == job.id
        again.release()
    clock.advance(300)
    assert (job.state, job.reason) == ("error", "timeout")


def test_scope_has_every_field_of_its_job(reg):
    with reg.job(priority=3) as job:
        fields = attrs.asdict(job.get(), recurse=False)
        assert {name: getattr(job, name) for name in fields} == fields
        job.send("cancel")


def test_job_has_one_owner_at_a_time(reg):
    new = reg.create()
    with reg.own(new.id) as job:
        assert reg.get(new.id).owned
        with pytest.raises(JobOwned), reg.own(new.id):
            pass
        finish(job)
    with pytest.raises(JobFinished), reg.own(new.id):
        pass


def test_refused_creation_leaves_the_existing_job_alone(reg):
    old = reg.create(id="taken")
    with pytest.raises(JobExists), reg.job(id="taken"):
        pass
    assert reg.get("taken") == old


def test_adopting_takes_only_a_job_that_waits(reg):
    reg.create(id="waits", data={"kept": 1})
    with reg.job(id="waits", adopt=True) as job:
        assert job.data == {"kept": 1}
        with pytest.raises(JobOwned), reg.job(id="waits", adopt=True):
            pass
        job.send("inject")
        job.release()
    with pytest.raises(JobExists, match="is injecting"), reg.job(id="waits", adopt=True):
        pass


def test_claim_takes_the_oldest_job_that_is_live_unowned_and_unstarted(timed, clock):
    timed.create(job_lifecycle(pending=1), id="late")
    timed.send(timed.create(id="started").id, "inject")
    with timed.job(id="owned") as owned:
        timed.create(id="z")
        timed.create(id="a")
        clock.advance(2)
        for expected in ("z", "a"):
            with timed.claim(timeout=0) as job:
                assert job.id == expected
                finish(job)
        with pytest.raises(WaitTimeout), timed.claim(timeout=0.05):
            pass
        finish(owned)


def test_waiting_claimers_each_get_a_job_of_their_own(reg):
    def claim(_):
        with reg.claim(timeout=60) as job:
            finish(job)
        return job.id

    with ThreadPoolExecutor(8) as pool:
        claimed = pool.map(claim, range(24))
        created = [reg.create().id for _ in range(24)]
        assert sorted(claimed) == sorted(created)


def test_scope_is_used_once_and_only_in_a_with(reg):
    scope = reg.job()
    with pytest.raises(BadInput, match="entered"):
        scope.send("inject")
    assert reg.jobs() == []
    with scope as job:
        finish(job)
    with pytest.raises(BadInput, match="entered before"), scope:
        pass


def test_users_exception_surfaces_when_the_store_fails_and_the_next_reader_settles(
    location, monkeypatch
):

    def broken(work):
        raise RegistryError("disk full")

    with Registry(location, lease=1) as reg:
        with monkeypatch.context() as patch, pytest.raises(KeyError), reg.job() as job:
            patch.setattr(reg.core.store, "write", broken)
            raise KeyError
        assert reg.wait(job.id, 30).reason == "owner_lost"


def test_ctrl_c_just_after_the_entering_commit_cancels_the_job(reg, monkeypatch):
    def interrupted(work):
        monkeypatch.undo()
        reg.core.store.write(work)
        raise KeyboardInterrupt

    monkeypatch.setattr(reg.core.store, "write", interrupted)
    with pytest.raises(KeyboardInterrupt), reg.job(id="j"):
        pass
    assert reg.get("j").reason == "interrupted"


def test_on_end_calls_back_when_the_job_ends_elsewhere(reg):
    ended = threading.Event()
    with pytest.raises(JobFailed), reg.job() as job, job.on_end(ended.set):
        job.send("inject")
        assert not ended.wait(0.05)
        reg.cancel(job.id)
        assert ended.wait(30)


FORKING_OWNER = """
    import os, sys, mam_fsm
    reg = mam_fsm.Registry(sys.argv[1], lease=3)
    with reg.job(id="j") as job:
        if (child := os.fork()) == 0:
            if sys.argv[2] == "lives":
                input()
                job = reg.create(id="by-the-child")
                print(job.id)
            sys.exit(0)
        if sys.argv[2] == "leaves":
            assert os.waitpid(child, 0)[1] == 0
        print("forked")
        os.read(os.pipe()[0], 1)
"""


def test_forked_child_that_leaves_the_block_does_not_end_the_job(reg, location):
    with python(FORKING_OWNER, location, "leaves") as owner:
        assert owner.stdout.readline() == "forked\n"
        job = reg.get("j")
        assert (job.state, job.owned) == ("pending", True)


def test_forked_child_does_not_keep_a_killed_owner_alive_and_can_still_write(reg, location):
    with python(FORKING_OWNER, location, "lives") as owner:
        assert owner.stdout.readline() == "forked\n"
        owner.kill()
        assert reg.wait("j", 30).reason == "owner_lost"
        print(file=owner.stdin, flush=True)
        assert owner.stdout.readline() == "by-the-child\n"
    assert reg.get("by-the-child").state == "pending"


def test_forking_while_other_threads_write_is_safe(reg, location):
    code = """
        import os, sys, threading, mam_fsm
        reg, done = mam_fsm.Registry(sys.argv[1]), threading.Event()
        def write():
            while not done.is_set():
                reg.wait(reg.cancel(reg.create().id).id)
        thread = threading.Thread(target=write)
        thread.start()
        for n in range(10):
            if (child := os.fork()) == 0:
                reg.create(id=f"child-{n}")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        done.set()
    """
    with python(code, location, env=os.environ | {"PYTHONWARNINGS": "ignore"}) as process:
        until(lambda: process.poll() is not None, 120)
        assert process.returncode == 0
    assert {job.id for job in reg.jobs("pending")} == {f"child-{n}" for n in range(10)}


def test_scope_has_no_id_until_it_is_entered(timed):
    scope = timed.job(id="j")
    assert "until it is entered" in said(BadInput, lambda: scope.id)
    with scope:
        assert repr(scope) == "<Scope of job j>"
        scope.send("fail", "why", "more", {"x": 1}, 0)
    job = scope.get()
    assert (job.reason, job.detail, job.data) == ("why", "more", {"x": 1})
    assert said(JobFailed, scope.check) == "job j ended as error (why): more"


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


def test_scope_counts_its_workers_turns_from_one(timed):
    agent = ScriptedAgent()
    with timed.job() as job:
        for _ in range(2):
            ask(job, agent, "Fix it")
        job.send("complete")
    assert [turn.round for turn in agent.turns] == [1, 2]


def test_a_scopes_fields_are_read_only_and_can_be_listed_from_its_class():
    class Fields(JobFields):
        state = _Field()

    assert Fields.state is vars(Fields)["state"]
    refusal = said(AttributeError, lambda: setattr(Fields(), "state", "completed"))
    assert refusal == "a job's state cannot be set"


def test_a_scopes_second_send_with_a_key_does_nothing(timed):
    with timed.job() as job:
        assert [job.send("inject", key="k").version for _ in range(2)] == [1, 1]
        job.send("cancel")


def test_a_scope_remembers_an_end_that_it_saw_and_names_one_that_was_pruned_unseen(timed):
    seen, unseen = timed.job(id="a").__enter__(), timed.job(id="b").__enter__()
    seen.send("cancel"), timed.cancel("b")
    timed.prune(0)
    assert seen.state == "cancelled"
    assert said(JobNotFound, lambda: unseen.__exit__(None, None, None)) == (
        "job b ended and was pruned inside its scope"
    )
