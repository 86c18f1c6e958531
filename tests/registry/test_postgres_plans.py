"""Work on live jobs must not read the ended ones, whichever plan the server has kept."""

import pytest

from mam_fsm import Registry
from mam_fsm.registry import rows
from tests.support import until

ENDED = 10_000


def use(reg):
    cursor, job = reg.cursor(), reg.create()
    with reg.claim(timeout=0) as owned:
        reg.core.store._pool.use(reg.core.store._leases._renew)
        reg.core.read(lambda tx: rows.watch_named(tx, [job.id, "another"]))
        reg.core.read(rows.watch_depended_on)
        reg.note(job.id, "a note")
        owned.send("inject"), owned.send("fail")
    reg.notes(job.id), reg.history(job.id), reg.sweep()
    reg.jobs(limit=5, newest_first=True), reg.jobs(limit=5, after=job.id)
    return cursor, job


@pytest.mark.parametrize("plans", ["auto", "force_generic_plan"])
@pytest.mark.parametrize("statistics", ["fresh", "from when it was small"])
def test_ended_jobs_are_not_read(cluster, plans, statistics):
    url = cluster.new_registry()
    schema = url.rpartition("=")[2]
    reg = Registry(f"{url}&application_name={schema}&options=-cplan_cache_mode%3D{plans}")
    use(reg)
    with cluster.connect(url) as db:
        db.execute("ANALYZE jobs, history")
        for _ in range(6):  # the sixth run of a statement may settle on a generic plan
            use(reg)
        db.execute(
            "WITH ended AS (INSERT INTO jobs "
            "(id, spec, state, edges_used, outcome, version, created_at, entered_at, data) "
            "SELECT n, '', 'completed', '[]', 'success', 1, 0, 0, '{}' "
            f"FROM generate_series(1, {ENDED}) AS n RETURNING seq) "
            "INSERT INTO history (job, version, event, src, dst, at) "
            "SELECT seq, 1, '', '', '', 0 FROM ended"
        )
        if statistics == "fresh":
            db.execute("ANALYZE jobs, history")
        cursor, job = use(reg)
        if statistics == "fresh":
            reg.jobs(live=True), reg.jobs("pending", live=True, limit=5)
            list(reg.follow(cursor, timeout=0)), list(reg.follow(job=job.id))

        # A session reports its counts as it ends.
        sessions = "SELECT FROM pg_stat_activity WHERE application_name = %s"
        until(lambda: reg.close() or not db.execute(sessions, (schema,)).rowcount)
        counts = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_user_tables "
        counts += "WHERE schemaname = %s"
        assert until(lambda: db.execute(counts, (schema,)).fetchone()[0]) < ENDED / 2
