"""Registries with a long past. The library writes one job, and SQL copies its rows."""

import sqlite3
from contextlib import closing

import attrs

from benchmarks.contenders.roles import STEPS
from mam_fsm import Governor, Policy, Registry

NOW = 1_700_000_000.0
LOOSE = Policy(**{field.name: 10**9 for field in attrs.fields(Policy) if field.type is int})

# Job n's id is n times this, in 48 bits: all over the index, as random ids are.
_STRIDE = 0x61C88646805

#: For each table, the columns that count up. Text columns get copy n's names.
_COUNTERS = {
    "jobs": {"seq": "seq + n"},
    "history": {"seq": f"seq + {len(STEPS)} * n", "job": "job + n"},
    "governor_spawns": {"number": "n"},
    "governor_counts": {},
    "governor_log": {"seq": "seq + 2 * n"},
}


def candidate(n):
    return {"task_id": f"task-{n}", "head_sha": f"{n:040x}", "terminal_state": "completed"}


def job_id(n):
    """The id of a copy, from 1."""
    return f"{n * _STRIDE % 2**48:012x}"


def spawn(gov, n):
    """Allow a job, run it to its end, and return its id."""
    with gov.registry.own(gov.evaluate(candidate(n)).job_id) as job:
        for event, _, _ in STEPS:
            job.send(event)
    return job.id


def add_waiting(reg, spec, count):
    """Add this many unowned jobs, with priorities from 0 to 99."""
    model = reg.create(spec).id
    columns = "spec, state, edges_used, version, created_at, entered_at, deadline_at, clocks, data"
    sql = f"""WITH RECURSIVE numbers (n) AS (
        SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {count}
    ) INSERT INTO jobs (id, priority, {columns})
    SELECT id || '-' || n, n * 37 % 100, {columns} FROM numbers, jobs WHERE id = '{model}'"""
    if "://" in reg.location:
        import psycopg

        # The store's own connections have a time limit that suits short statements.
        with psycopg.connect(reg.location, autocommit=True, options="-c search_path=mam_fsm") as db:
            db.execute(sql)
            db.execute("VACUUM ANALYZE jobs")
    else:
        reg.core.write(lambda tx: tx.execute(sql))


def filled_governor(location, spawns):
    """A governor that has allowed this many jobs, all of which have completed.

    Its clock stands still, so they all lie inside every window, which is the worst case.
    """
    gov = Governor(Registry(location, clock=lambda: NOW), LOOSE)
    first = spawn(gov, 0)
    gov.status()  # notes the ending
    gov.registry.close()
    fill = _fill_postgres if "://" in gov.registry.location else _fill_sqlite
    fill(gov.registry.location, first, spawns)
    return gov


def _fill_sqlite(folder, first, spawns):
    # No ANALYZE here: the library never runs it, so a real registry has no statistics.
    with closing(sqlite3.connect(f"{folder}/registry.db")) as db:
        [(mode,)] = db.execute("PRAGMA journal_mode")
        db.execute("PRAGMA journal_mode = MEMORY")
        db.execute("PRAGMA cache_size = -500000")
        _copy(db, first, spawns, lambda number, width: f"printf('%0{width}x', {number})")
        db.commit()
        db.execute(f"PRAGMA journal_mode = {mode}")


def _fill_postgres(url, first, spawns):
    import psycopg

    base, _, schema = url.partition("?schema=")
    with psycopg.connect(base, autocommit=True, options=f"-c search_path={schema}") as db:
        _copy(db, first, spawns, lambda number, width: f"lpad(to_hex({number}), {width}, '0')")
        for table in ("jobs", "history"):
            db.execute(f"SELECT setval('{table}_seq_seq', max(seq)) FROM {table}")
        db.execute(f"VACUUM ANALYZE {', '.join(_COUNTERS)}")
        db.execute("CHECKPOINT")


def _copy(db, first, spawns, as_hex):
    db.execute(
        f"""CREATE TEMPORARY TABLE copies AS
        WITH RECURSIVE numbers (n) AS (
            SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {spawns}
        )
        SELECT n, {as_hex(f"n * {_STRIDE} % {2**48}", 12)} AS new_id, 'task-' || n AS new_task,
            {as_hex("n", 40)} AS new_sha
        FROM numbers WHERE n > 0"""
    )
    db.execute("ANALYZE copies")
    names = {first: "new_id", "task-0": "new_task", candidate(0)["head_sha"]: "new_sha"}
    for table, counters in _COUNTERS.items():
        found = db.execute(f"SELECT * FROM {table}")
        columns, rows = [column[0] for column in found.description], found.fetchall()
        values = []
        for index, column in enumerate(columns):
            value = counters.get(column, column)
            for old, new in names.items():
                if any(old in str(row[index]) for row in rows):
                    value = f"replace({value}, '{old}', {new})"
            values.append(value)
        db.execute(f"CREATE TEMPORARY TABLE model_{table} AS SELECT * FROM {table}")
        db.execute(f"ANALYZE model_{table}")
        source = f"copies CROSS JOIN model_{table}"
        db.execute(f"INSERT INTO {table} SELECT {', '.join(values)} FROM {source}")
    db.execute(f"UPDATE governor SET spawns = {spawns}")
