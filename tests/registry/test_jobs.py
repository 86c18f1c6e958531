"""Creating, moving, listing and pruning jobs."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import attrs
import pytest

from mam_fsm import (
    BadInput,
    Edge,
    InvalidTransition,
    JobEvent,
    JobExists,
    JobFailed,
    JobFinished,
    JobNotFound,
    JobState,
    Registry,
    RegistryError,
    Spec,
    SpecError,
    StaleVersion,
    State,
    job_lifecycle,
)
from mam_fsm.registry import stored_specs
from mam_fsm.text import MIB
from tests.registry.support import SPENT
from tests.support import python


def test_new_job_is_frozen_pending_and_has_a_deadline(timed, clock):
    job = timed.create(data={"task": "é"})
    start = datetime.fromtimestamp(clock(), UTC)
    assert (job.state, job.outcome, job.version, job.data) == ("pending", None, 0, {"task": "é"})
    assert (job.created_at, job.entered_at) == (start, start)
    assert job.deadline_at == start + timedelta(seconds=300)
    assert timed.get(job.id) == job
    assert timed.history(job.id) == []
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        job.state = "completed"


def test_each_step_is_in_the_history_and_data_merges_by_key(timed, clock):
    id = timed.create(data={"a": 1, "b": {"x": 1}}).id
    timed.send(id, JobEvent.INJECT, reason="go", detail="now", data={"b": {"y": 2}})
    clock.advance(5)
    job = timed.send(id, "delivered", data={"c": None})
    assert (job.state, job.version, job.reason) == (JobState.RUNNING, 2, None)
    assert job.data == {"a": 1, "b": {"y": 2}, "c": None}
    assert job.deadline_at - job.created_at == timedelta(seconds=3605)
    assert [(h.event, h.src, h.dst, h.reason, h.detail, h.at) for h in timed.history(id)] == [
        ("inject", "pending", "injecting", "go", "now", job.created_at),
        ("delivered", "injecting", "running", None, None, job.entered_at),
    ]


def test_illegal_event_names_those_allowed_and_changes_nothing(reg):
    job = reg.create(id="j")
    with pytest.raises(InvalidTransition, match=r'job j: cannot "approve" while pending.*inject'):
        reg.send("j", "approve", data={"a": 1})
    assert reg.get("j") == job


def test_stale_version_is_refused(reg):
    id = reg.create().id
    reg.send(id, "inject", version=0)
    with pytest.raises(StaleVersion, match="version 1, not 0"):
        reg.send(id, "fail", version=0)


@pytest.mark.parametrize(("event", "reason"), [("fail", "fail"), ("cancel", "cancelled")])
def test_ended_job_says_why_and_never_changes(reg, event, reason):
    job = reg.send(reg.create().id, event)
    assert (job.reason, job.deadline_at) == (reason, None)
    for late in (lambda: reg.send(job.id, "inject"), lambda: reg.cancel(job.id)):
        with pytest.raises(JobFinished, match=reason):
            late()
    assert reg.get(job.id) == job
    with pytest.raises(JobFailed) as raised:
        job.check()
    assert pickle.loads(pickle.dumps(raised.value)).job == job


def test_database_itself_refuses_to_change_an_ended_job(reg):
    reg.cancel(reg.create().id)
    with pytest.raises(RegistryError, match="never changes"):
        reg.core.write(lambda tx: tx.execute("UPDATE jobs SET state = 'completed'"))


def test_live_job_does_not_pass_its_check(reg):
    with pytest.raises(JobFailed, match="has not ended"):
        reg.create().check()


def test_racing_senders_leave_one_terminal_row_and_the_late_are_told(reg):
    id = reg.create().id
    reg.send(id, "inject")
    reg.send(id, "delivered")

    def send(event):
        try:
            return reg.send(id, event)
        except JobFinished:
            return None

    with ThreadPoolExecutor(9) as pool:
        acknowledged = list(filter(None, pool.map(send, ["complete", "fail", "cancel"] * 3)))
    assert acknowledged == [reg.get(id)]
    assert [h.dst for h in reg.history(id) if h.outcome] == [acknowledged[0].state]


@pytest.mark.parametrize("id", ["", "-a", "../a", "a/b", "a b", "é", "a\n", "a" * 129, 7])
def test_bad_id_is_refused_everywhere(reg, id):
    for use in (lambda: reg.create(id=id), lambda: reg.job(id=id), lambda: reg.get(id)):
        with pytest.raises(BadInput, match="bad job id"):
            use()


def test_ids_are_unique_and_unknown_ones_are_named(reg):
    assert reg.create(id="A" + "1._+-" * 25 + "zz").version == 0
    reg.create(id="j")
    with pytest.raises(JobExists, match="job j "):
        reg.create(id="j")
    for use in (reg.get, reg.wait, reg.history, reg.cancel, reg.spec, reg.notes):
        with pytest.raises(JobNotFound, match="nobody"):
            use("nobody")


def nested(depth):
    data = {}
    for _ in range(depth):
        data = {"a": data}
    return data


BAD_DATA = {
    "list": [1],
    "set": {"a": {1}},
    "key": {1: 2},
    "nan": {"a": [{"b": float("nan")}]},
    "surrogate": {"a": "\udcff"},
    "big int": {"a": 2**70},
    "datetime": {"a": datetime.now(UTC)},
    "deep": nested(2000),
    "large": {"a": "x" * MIB},
}


def test_data_that_would_not_read_back_is_refused_but_cannot_stop_a_failure(reg):
    for name, data in BAD_DATA.items():
        with pytest.raises(BadInput, match="data"):
            reg.create(data=data)
        id = reg.create().id
        with pytest.raises(BadInput, match="data"):
            reg.send(id, "inject", data=data)
        job = reg.send(id, "fail", reason="r\0" * 999, detail="d\udcff", data=data)
        assert (job.state, job.version, job.data) == ("error", 1, {}), name
        assert job.detail.startswith("d\ufffd\n(Its data was not stored: ")
    assert len(reg.jobs()) == len(BAD_DATA)


def test_data_limit_holds_for_the_merged_whole(reg):
    id = reg.create(data={"a": "x" * (MIB - len('{"a":""}'))}).id
    with pytest.raises(BadInput, match="1 MiB"):
        reg.send(id, "inject", data={"b": 1})
    assert list(reg.send(id, "fail", data={"b": 1}).data) == ["a"]


def test_users_text_stays_text(reg):
    text = "'); DROP TABLE jobs; -- %s ? {serial} \\"
    job = reg.send(reg.create().id, "fail", reason=text, detail=text, data={text: "\0" + text})
    assert reg.get(job.id) == job
    assert (job.reason, job.detail, job.data) == (text, text, {text: "\0" + text})
    assert reg.jobs(text) == []


@pytest.mark.parametrize(("deadline", "word"), [(None, "no_deadline"), (0, "deadline=0")])
def test_spec_that_could_leave_a_job_live_is_refused(reg, deadline, word):
    spec = Spec(
        "loose",
        initial="on",
        states=[
            State("on", deadline),
            State("ok", outcome="success"),
            State("bad", outcome="failure"),
        ],
        edges=[Edge("on", "go", "ok"), Edge("*", "timeout", "bad"), Edge("*", "fail", "bad")],
    )
    with pytest.raises(SpecError, match=word):
        reg.create(spec)
    assert reg.jobs() == []


def test_jobs_are_listed_by_state_and_age_in_pages(timed, clock):
    for id in "edcba":
        timed.create(id=id)
        clock.advance(10)
    timed.cancel("d")
    timed.send("b", "inject")

    def ids(*state, **filters):
        return "".join(job.id for job in timed.jobs(*state, **filters))

    assert ids() == "edcba"
    assert ids("pending") == ids(JobState.PENDING) == "eca"
    assert (ids(live=True), ids(live=False)) == ("ecba", "d")
    assert (ids(older_than=30), ids(newer_than=30)) == ("edc", "ba")
    assert [ids(limit=2, after=last) for last in (None, "d", "b", "a")] == ["ed", "cb", "a", ""]
    assert ids(limit=2, after="b", newest_first=True) == "cd"
    assert ids(limit=0) == ""
    with pytest.raises(BadInput, match="limit"):
        timed.jobs(limit=-1)


def test_notes_are_kept_beside_the_history(reg):
    job = reg.create()
    reg.note(job.id, "one")
    reg.note(job.id, "two")
    assert [note.text for note in reg.notes(job.id)] == ["one", "two"]
    assert reg.get(job.id) == job


def test_prune_drops_only_jobs_that_ended_long_enough_ago(timed, clock):
    timed.note(timed.cancel(timed.create(id="old").id).id, "gone too")
    timed.create(job_lifecycle(pending=10), id="timed-out-unseen")
    timed.create(id="live")
    clock.advance(100)
    timed.cancel(timed.create(id="recent").id)
    assert timed.prune(older_than=90) == 2
    assert [job.id for job in timed.jobs()] == ["live", "recent"]
    again = timed.create(id="old")
    assert (timed.history(again.id), timed.notes(again.id)) == ([], [])


def test_damaged_row_is_named_and_the_other_jobs_stay_readable(timed, clock, caplog):
    for id in ("hurt", "fine"):
        timed.create(id=id)
    timed.core.write(lambda tx: tx.execute("UPDATE jobs SET data = '{oops' WHERE id = 'hurt'"))
    with pytest.raises(RegistryError, match="job hurt is damaged"):
        timed.get("hurt")
    assert [job.id for job in timed.jobs()] == ["fine"]
    assert "job hurt is damaged" in caplog.text
    with timed.claim(0) as job:
        assert job.send("cancel").id == "fine"
    clock.advance(300)
    assert [h.event for h in timed.history("hurt")] == ["timeout"]


@pytest.mark.parametrize(
    "damage", ["state = 'x'", "edges_used = '7'", "spec = 'x'", "deadline_at = NULL"]
)
def test_damaged_position_is_named_and_does_not_stop_settling(timed, clock, damage):
    for id in ("hurt", "fine"):
        timed.create(id=id)
    timed.core.write(lambda tx: tx.execute(f"UPDATE jobs SET {damage} WHERE id = 'hurt'"))
    clock.advance(300)
    assert [job.id for job in timed.sweep()] == ["fine"]
    with pytest.raises(RegistryError, match="job hurt is damaged"):
        timed.get("hurt")


@pytest.mark.slow
def test_sixteen_processes_open_one_new_registry_together(location):
    code = """
        import os, sys, mam_fsm.registry
        gate, opener = os.pipe()
        for _ in range(16):
            if os.fork() == 0:
                os.close(opener)
                os.read(gate, 1)
                mam_fsm.Registry(sys.argv[1]).create()
                os._exit(0)
        os.close(opener)
        print([os.wait()[1] for _ in range(16)])
    """
    with python(code, location) as process:
        assert process.communicate(timeout=120)[0] == f"{[0] * 16}\n"
    with Registry(location) as reg:
        assert len(reg.jobs()) == 16


def test_eight_competing_writers_all_make_progress(reg, location):
    # Each goes on writing until the slowest has had its turns, so a starved one never finishes.
    code = """
        import os, sys, select, mam_fsm
        reg = mam_fsm.Registry(sys.argv[1])
        done, working = os.pipe()
        for writer in range(8):
            if os.fork() == 0:
                for _ in range(20):
                    reg.create(data={"writer": writer})
                os.close(working)
                while not select.select([done], [], [], 0)[0]:
                    reg.create()
                os._exit(0)
        os.close(working)
        print([os.wait()[1] for _ in range(8)])
    """
    with python(code, location) as process:
        assert process.communicate(timeout=120)[0] == f"{[0] * 8}\n"
    assert sum("writer" in job.data for job in reg.jobs()) == 160


def test_used_up_limit_keeps_the_senders_reason_in_the_detail(timed):
    told = '"again" has used up its limit in a'
    for sent, kept in [((), told), (("flaky", "3 tests"), f"{told}\nflaky: 3 tests")]:
        id = timed.create(SPENT).id
        assert timed.send(id, "again").reason is None
        job = timed.send(id, "again", *sent)
        assert (job.reason, job.detail) == ("limit", kept)


@pytest.mark.parametrize("event", ["fail", "cancel"])
@pytest.mark.parametrize("data", [{"x": object()}, {"x": "x" * (MIB // 2)}], ids=["odd", "large"])
def test_failure_says_that_its_data_was_dropped(timed, event, data):
    for detail, start in [(None, ""), ("why", "why\n")]:
        id = timed.create(data={"kept": "x" * (MIB // 2)}).id
        job = timed.send(id, event, detail=detail, data=data)
        assert job.detail.startswith(f"{start}(Its data was not stored: data is ")
        assert list(job.data) == ["kept"]


def test_a_step_reads_a_spec_that_this_process_does_not_know(reg, monkeypatch):
    job = reg.create()
    monkeypatch.setattr(stored_specs, "_known", {"another": reg.spec(job.id)})
    assert reg.send(job.id, "inject").state == "injecting"
