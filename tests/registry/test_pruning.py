"""What pruning removes, and what outlives it."""

import pytest

from mam_fsm import JobFailed, JobNotFound
from mam_fsm.registry import receipts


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
    for sql in (
        "INSERT INTO printed (job, turn, position, text, job_size) "
        "SELECT seq, 't', 0, 'words', 5 FROM jobs",
        "INSERT INTO send_keys (job, key, number) SELECT seq, 'k', 1 FROM jobs",
    ):
        timed.core.write(lambda tx, sql=sql: tx.execute(sql))
    assert timed.prune(0) == 2
    # SQLite marks its last cursor with a row of no job.
    steps = "history WHERE job <> 0 OR event <> ''"
    for rows in ("jobs", steps, "entries", "printed", "send_keys"):
        assert timed.core.read(lambda tx, rows=rows: tx.query(f"SELECT 1 FROM {rows}")) == []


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


def test_a_job_that_a_live_job_needs_only_indirectly_is_kept(reg):
    for id, needs in (("a", []), ("b", ["a"]), ("c", ["b"]), ("unused", ["a"])):
        with reg.job(id=id, needs=needs) as job:
            for event in ("inject", "delivered", "complete"):
                job.send(event)
    reg.create(id="live", needs=["c"])
    assert (reg.prune(0), [job.id for job in reg.jobs()]) == (1, ["a", "b", "c", "live"])
    reg.cancel("live")
    assert reg.prune(0) == 4
