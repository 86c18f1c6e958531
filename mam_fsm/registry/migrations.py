"""Bringing a registry of an older release to today's format. No other module knows the past.

| Release | SQLite | PostgreSQL | Lacks                                             |
|---------|--------|------------|---------------------------------------------------|
| 0.1     | 1      | 1          | as 0.2, and its history counts with AUTOINCREMENT |
| 0.2     | 2      | 1          | ties, limits, clocks, and kinds of entries        |
| 0.3     | 3      | 2          | retries that share their job's tree               |

Every format takes the same path, inside the caller's one transaction: each table is made again
from `schema.py` and gets its old rows back, and then what those rows lack is filled in.
"""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import Any

import orjson

from mam_fsm.errors import RegistryError
from mam_fsm.registry.schema import ADD_TO_TREE, Tables, placeholders
from mam_fsm.registry.sqlite import database
from mam_fsm.registry.store import Tx

#: The names of the columns of each stored table.
Layout = dict[str, list[str]]

#: A process of an older release that is still connected never looks at the version again. Each of
#: its writes names one of these old names first, and so fails before it can store a wrong row.
_OLD_TABLE_NAMES = {"entries": "notes"}
_NEW_COLUMN_NAMES = {"used": "edges_used", "value": "body", "note": "text"}
#: Columns that old rows may lack, and that cannot be left empty.
_COMPUTED = {
    "trees": {"turns": "spawned_turns"},  # the only turns that were counted
    "entries": {
        "kind": """coalesce(kind,
            CASE substr(note, 1, 13) WHEN 'Report file: ' THEN 'delivery' ELSE 'note' END)""",
        "version": """coalesce(version,
            (SELECT count(*) FROM history WHERE job = notes.job AND at <= notes.at))""",
    },
}

_SQLITE_COLUMNS = """
    SELECT tables.name, columns.name
    FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
    WHERE tables.type = 'table' AND tables.name <> 'sqlite_sequence'"""
_POSTGRES_COLUMNS = """
    SELECT table_name::text, column_name::text FROM information_schema.columns
    WHERE table_schema = current_schema() AND table_name <> 'sessions'"""
_IN_OUR_SCHEMA = "relnamespace = quote_ident(current_schema())::regnamespace"


class OwnedByOlderRelease(RegistryError):
    """The registry cannot be migrated yet, because the migration would break a running job."""


def on_opening(migrate: Callable[[], object]) -> None:
    """Migrate if this process can. If not, it reads a `Copy`, and each write tries again."""
    try:
        migrate()
    except RegistryError as error:
        if isinstance(error, OwnedByOlderRelease):
            raise


def migrate_sqlite(tx: Tx, name: str, version: int) -> None:
    """Migrate the registry called `name` from this version of the format."""
    _refuse_if_owned(tx, name)
    # Dropping a table forgets its counter, and a pruned job's `seq` must not be given out again.
    counters = dict(tx.query("SELECT name, seq FROM sqlite_sequence"))
    keep = ["history"] if version > 1 else []
    _rebuild(tx, database.TABLES, _layout(tx, _SQLITE_COLUMNS), keep)
    tx.execute("DELETE FROM sqlite_sequence")
    tx.execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", (counters.get("jobs", 0),))
    if last_cursor := counters.get("history"):  # as the trigger `keep_last_cursor` keeps it
        tx.execute(
            "INSERT OR IGNORE INTO history (seq, job, version, event, src, dst, at) "
            "VALUES (?, 0, 0, '', '', '', 0)",
            (last_cursor,),
        )
    for statement in database.STAMP:
        tx.execute(statement)


def migrate_postgres(tx: Tx, name: str, tables: Tables) -> None:
    """Migrate the registry called `name` to these tables. The caller stores the version."""
    sql = "SELECT relowner::regrole::text, pg_has_role(relowner, 'USAGE') FROM pg_class"
    [(owner, is_ours)] = tx.query(f"{sql} WHERE oid = 'jobs'::regclass")
    if not is_ours:
        raise RegistryError(
            f"registry {name} has an older format, which only the owner of its tables can "
            f"migrate; open it once as the role {owner}"
        )
    # The store's time limits suit short statements.
    tx.execute("SET LOCAL statement_timeout = 0")
    tx.execute("SET LOCAL idle_in_transaction_session_timeout = '1min'")
    old = _layout(tx, _POSTGRES_COLUMNS)
    ours = [table for table in (*tables, *_OLD_TABLE_NAMES.values()) if table in old]
    tx.execute(f"LOCK TABLE {', '.join(table for table in ours if table != 'formats')}")
    _refuse_if_owned(tx, name)

    relations, grants = _relations(tx), _grants(tx)
    [(last_job,)] = tx.query("SELECT last_value FROM jobs_seq_seq")
    _rebuild(tx, tables, old, keep=["formats", "history", "sessions"])
    tx.query("SELECT setval('jobs_seq_seq', ?)", (last_job,))
    tx.query("SELECT setval('entries_seq_seq', max(seq)) FROM entries")
    old_names = {relation for _, relation, _ in relations}
    for _, relation, kind in sorted(_relations(tx) - relations):
        # A table or sequence that is new altogether gets the rights that `jobs` and its own had.
        model = _OLD_TABLE_NAMES.get(relation, relation)
        if model not in old_names:
            model = "jobs" if kind == "r" else "jobs_seq_seq"
        if kind == "r":
            tx.execute(f"ALTER TABLE {relation} OWNER TO {owner}")
        for right, grantee in grants[model]:
            tx.execute(f"GRANT {right} ON {relation} TO {grantee}")


def _relations(tx: Tx) -> set[tuple[int, str, str]]:
    """Return the number, name and kind of each table ("r") and sequence ("S")."""
    sql = "SELECT oid::bigint, relname::text, relkind::text FROM pg_class"
    return set(tx.query(f"{sql} WHERE {_IN_OUR_SCHEMA} AND relkind IN ('r', 'S')"))


def _grants(tx: Tx) -> dict[str, list[tuple[str, str]]]:
    """Return each relation's rights and their grantees, in the words of GRANT."""
    found = defaultdict(list)
    for relation, right, grantee in tx.query(
        f"""SELECT relname::text, privilege_type,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
            || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END
        FROM pg_class, aclexplode(relacl) WHERE {_IN_OUR_SCHEMA}"""
    ):
        found[relation].append((right, grantee))
    return found


def _refuse_if_owned(tx: Tx, name: str) -> None:
    sql = "SELECT id, owner, lease_until FROM jobs WHERE owner IS NOT NULL ORDER BY seq"
    for id, owner, lease_until in tx.query(sql):
        if tx.lost_at(owner, lease_until) is None:
            raise OwnedByOlderRelease(
                f"cannot migrate registry {name} while process {owner.partition('-')[0]}, of an "
                f"older mam-fsm, owns job {id}; let that process finish, or stop it"
            )


def _layout(tx: Tx, columns_query: str) -> Layout:
    found: Layout = {}
    for table, column in tx.query(columns_query):
        found.setdefault(table, []).append(column)
    return found


def _rebuild(tx: Tx, tables: Tables, old: Layout, keep: Collection[str]) -> None:
    """Make every table but those to `keep` as it is today, with the rows that it had."""
    if "kind" not in old["notes"]:
        for column in ("kind TEXT", "version BIGINT", "facts TEXT"):
            tx.execute(f"ALTER TABLE notes ADD COLUMN {column}")
    remade = {table: statements for table, statements in tables.items() if table not in keep}
    for table, (create, *_) in remade.items():
        source = _OLD_TABLE_NAMES.get(table, f"old_{table}")
        if table in old:
            # Renaming would leave PostgreSQL's keys and sequences under the names that we need.
            tx.execute(f"CREATE TABLE {source} AS SELECT * FROM {table}")
            tx.execute(f"DROP TABLE {table}")
        tx.execute(create)
        if table == "open_turns":  # its rows are made again from the log
            tx.execute(f"DROP TABLE IF EXISTS {source}")
        elif old_columns := old.get(_OLD_TABLE_NAMES.get(table, table)):
            values = {_NEW_COLUMN_NAMES.get(c, c): c for c in old_columns if c != "claimable"}
            values |= _COMPUTED.get(table, {})
            tx.execute(
                f"INSERT INTO {table} ({', '.join(values)}) "
                f"SELECT {', '.join(values.values())} FROM {source}"
            )
            tx.execute(f"DROP TABLE {source}")
    _fill_in_clocks(tx)
    _fill_in_deliveries(tx)
    _fill_in_visits(tx)
    _fill_in_conditions(tx)
    _share_trees(tx, _fill_in_retries(tx))
    # An index is quicker to make once its rows are final.
    for _, *indexes in remade.values():
        for statement in indexes:
            tx.execute(statement)
    _fill_in_turns(tx)
    _mark_lower_bounds(tx)


def _fill_in_visits(tx: Tx) -> None:
    """Visits were counted from the history each time."""
    visits: dict[int, dict[str, int]] = defaultdict(dict)
    live = "SELECT seq FROM jobs WHERE outcome IS NULL"
    sql = f"SELECT job, dst, count(*) FROM history WHERE job IN ({live}) GROUP BY job, dst"
    for job, state, count in tx.query(sql):
        visits[job][state] = count
    _update(tx, "jobs", "visits", "TEXT", {job: _json(counts) for job, counts in visits.items()})
    tx.execute("UPDATE jobs SET visit_version = version WHERE outcome IS NULL AND version > 0")
    cut_short = tx.query(
        "SELECT job, src, history.version - 1 FROM history JOIN jobs ON jobs.seq = job "
        "WHERE jobs.version = history.version AND jobs.outcome IS NULL AND event = 'owner_lost'"
    )
    resumable = {job: _json({state: since}) for job, state, since in cut_short}
    _update(tx, "jobs", "resumable", "TEXT", resumable)


def _fill_in_turns(tx: Tx) -> None:
    """What a seat had saved, and whether its last turn was unfinished, were read from the log."""
    seats: dict[tuple[int, str], dict[str, Any]] = {}
    last_turns: dict[tuple[int, str], dict[str, Any]] = {}
    for job, version, kind, stored in tx.query(
        "SELECT job, version, kind, facts FROM entries WHERE facts IS NOT NULL AND job IN "
        "(SELECT seq FROM jobs WHERE outcome IS NULL OR reason IN ('owner_lost', 'timeout'))"
        " ORDER BY seq"
    ):
        with suppress(ValueError, KeyError, TypeError):  # a damaged entry stays damaged
            facts = orjson.loads(stored)
            place = (job, facts["seat"])
            saved = seats.setdefault(place, {})
            if kind == "turn":
                turn = {name: facts[name] for name in ("turn", "role", "address", "key")}
                last_turns[place] = turn | {"version": version, "left_by": "takeover"}
                if not facts["resumes"]:
                    saved.pop("report", None)
            elif kind == "saved":
                saved |= facts["saved"]
            elif facts["turn"] == last_turns[place]["turn"]:
                last_turns[place]["left_by"] = facts.get("left_by")
    for (job, old_seat), turn in last_turns.items():
        kept, role, address = _json(seats[job, old_seat]), turn["role"], turn["address"]
        # Other than the standard worker's, a seat knew its agent by the label alone.
        seat = old_seat if old_seat == "worker" else f"{old_seat} *"
        place = (job, f"{role} {address}" if address else seat)
        tx.execute("INSERT INTO seats VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (*place, kept))
        if turn["left_by"]:
            # 0.3 ended a job whose owner died during a delivery, so a live job's prompt arrived.
            tx.execute(
                "INSERT INTO open_turns VALUES (?, ?, ?, ?, ?, ?, 1, ?, ?) ON CONFLICT DO NOTHING",
                (*place, turn["key"], role, address, turn["version"], kept, turn["left_by"]),
            )


def _fill_in_clocks(tx: Tx) -> None:
    """A job whose only clock was its state's deadline had that in `deadline_at` alone."""
    sql = "SELECT seq, state, deadline_at FROM jobs WHERE outcome IS NULL AND clocks IS NULL"
    clocks = {
        seq: _json([["state", state, due]])
        for seq, state, due in tx.query(sql)
        if isinstance(state, str) and isinstance(due, float)  # a damaged row stays damaged
    }
    _update(tx, "jobs", "clocks", "TEXT", clocks)


def _fill_in_deliveries(tx: Tx) -> None:
    """Up to 0.2, the place where a report was expected was in the words of a note alone."""
    sql = "SELECT seq, substr(text, 14) FROM entries WHERE kind = 'delivery' AND facts IS NULL"
    facts = {seq: _json({"report": report}) for seq, report in tx.query(sql)}
    _update(tx, "entries", "facts", "TEXT", facts)


def _fill_in_conditions(tx: Tx) -> None:
    """0.3 committed a worktree only as its job succeeded, so no other's work has been checked."""
    conditions = {}
    sql = "SELECT seq, data FROM jobs WHERE coalesce(outcome, '') <> 'success' AND data LIKE ?"
    for seq, stored in tx.query(sql, ("%.mam-worktrees/%",)):
        with suppress(ValueError, KeyError, TypeError):  # a damaged row stays damaged
            data = orjson.loads(stored)
            folder = PurePath(data["worktree"])
            if folder.parent.suffix == ".mam-worktrees" and data["branch"] == f"mam/{folder.name}":
                conditions[seq] = _json("its work has yet to be checked")
    _update(tx, "jobs", "condition", "TEXT", conditions)


def _fill_in_retries(tx: Tx) -> dict[int, int]:
    """Give 0.3's retries what they had in their data, and return the job that each does again."""
    sql = "SELECT id, retried_as, seq FROM jobs WHERE retried_as IS NOT NULL"
    retried = {(id, retry): seq for id, retry, seq in tx.query(sql)}
    retry_of, memos, sources = {}, {}, {}
    sql = """SELECT seq, id, data FROM jobs WHERE replace(data, '"retry_of":', '') <> data"""
    for seq, id, stored in tx.query(sql):
        # The job that was retried may have been pruned, so a retry is known by its id and data.
        with suppress(ValueError, KeyError, TypeError):
            data = orjson.loads(stored)
            if isinstance(data["retry_of"], str) and re.search(r"-r\d+\Z", id):
                retry_of[seq] = data["retry_of"]
                if (source := retried.get((data["retry_of"], id), seq)) < seq:
                    sources[seq] = source
                if all(isinstance(text, str) for text in data["objections"]):
                    memos[seq] = {"objections": data["objections"]}
    for seq in _with_cut_task(tx):
        memos[seq] = memos.get(seq, {}) | {"is_task_cut": True}
    _update(tx, "jobs", "retry_of", "TEXT", retry_of)
    _update(tx, "jobs", "memo", "TEXT", {seq: _json(memo) for seq, memo in memos.items()})
    for seq, source in sources.items():
        tx.execute("INSERT INTO links (source, kind, job) VALUES (?, 'retry', ?)", (source, seq))
    return sources


def _with_cut_task(tx: Tx) -> Iterator[int]:
    """Yield the jobs whose task was cut to 16 KiB. A mark stands in the middle of such a task."""
    cut = re.compile(r"(?s).{2000,8200}\n\[… cut from [\d,]+ bytes …\]\n.{2000,8200}")
    sql = "SELECT seq, data FROM jobs WHERE replace(data, '[… cut from ', '') <> data"
    for seq, stored in tx.query(sql):
        with suppress(ValueError, KeyError, TypeError):
            if cut.fullmatch(orjson.loads(stored)["task"]):
                yield seq


def _mark_lower_bounds(tx: Tx) -> None:
    """A total did not say that it lacked the tokens or the cost of some turns."""
    tx.execute(
        """UPDATE jobs SET usage = replace(usage, '}', ',"is_lower_bound":true}')
        WHERE usage IS NOT NULL AND 0 < (
            SELECT sum(CASE
                WHEN kind = 'turn' AND replace(facts, '"seat":"validate"', '') = facts THEN 1
                WHEN kind = 'usage' AND (
                    replace(facts, '"usd":null', '') = facts
                    OR replace(jobs.usage, '"usd":null', '') <> jobs.usage
                ) THEN -1 ELSE 0 END)
            FROM entries WHERE job = jobs.seq
        )"""
    )


def _share_trees(tx: Tx, retried: dict[int, int]) -> None:
    """A retry with no origin began a tree of its own in 0.3. Join it to the retried job's tree."""
    origins = dict(tx.query("SELECT job, source FROM links WHERE kind = 'origin'"))
    roots: dict[int, int] = {}
    depths: dict[int, int] = {}
    new_roots: dict[int, int] = {}
    new_depths: dict[int, int] = {}
    # In this order, a job comes after the one that it retries, its origin and its root.
    for seq, root, depth in tx.query("SELECT seq, coalesce(root, seq), depth FROM jobs ORDER BY 1"):
        if seq in retried:
            roots[seq], depths[seq] = roots[retried[seq]], depths[retried[seq]]
        else:
            above = depths.get(origins.get(seq, 0), 0)
            roots[seq], depths[seq] = roots.get(root, root), above + 1 if above else depth
        if roots[seq] != root:
            new_roots[seq] = roots[seq]
        if depths[seq] != depth:
            new_depths[seq] = depths[seq]
    _update(tx, "jobs", "root", "BIGINT", new_roots)
    _update(tx, "jobs", "depth", "BIGINT", new_depths)
    for root, *used in tx.query("SELECT root, turns, spawned_turns, usd FROM trees"):
        if root in new_roots:
            tx.execute("DELETE FROM trees WHERE root = ?", (root,))
            tx.execute(ADD_TO_TREE, (new_roots[root], *used))


def _update(tx: Tx, table: str, column: str, kind: str, by_seq: dict[int, Any]) -> None:
    """Set a column, whose SQL type is `kind`, in many rows with few statements."""
    pairs = list(by_seq.items())
    for start in range(0, len(pairs), 400):
        batch = pairs[start : start + 400]
        tx.execute(
            f"UPDATE {table} SET {column} = CAST(new.column2 AS {kind}) "
            f"FROM (VALUES {', '.join(['(?, ?)'] * len(batch))}) AS new "
            "WHERE seq = CAST(new.column1 AS BIGINT)",
            [value for pair in batch for value in pair],
        )


def _json(value: object) -> str:
    return orjson.dumps(value).decode()


class Copy:
    """How a process reads an old registry that it cannot migrate: it migrates a copy in memory.

    The copy is made again whenever the registry may have changed.
    """

    def __init__(self, columns_query: str, changes_query: str) -> None:
        self._columns_query, self._changes_query = columns_query, changes_query
        self._latest: tuple[object, sqlite3.Connection] | None = None

    @classmethod
    def of_sqlite(cls) -> "Copy":
        """Make one for each connection, since SQLite counts changes by connection."""
        return cls(_SQLITE_COLUMNS, "PRAGMA data_version")

    @classmethod
    def of_postgres(cls) -> "Copy":
        return cls(_POSTGRES_COLUMNS, "SELECT txid_current_snapshot()::text")

    def as_of(self, real: Tx) -> Tx:
        """Return a transaction that reads what `real` would read after a migration."""
        return _CopyTx(cache(lambda: self._fresh(real)), real)

    def _fresh(self, real: Tx) -> sqlite3.Connection:
        changes, latest = real.query(self._changes_query), self._latest
        if latest is None or latest[0] != changes:
            latest = self._latest = changes, self._make(real)
        return latest[1]

    def _make(self, real: Tx) -> sqlite3.Connection:
        db = sqlite3.connect(":memory:", check_same_thread=False, factory=_InMemory)
        old = _layout(real, self._columns_query)
        for table, columns in old.items():
            # The schema may also hold tables that are not ours.
            if table in (*database.TABLES, "notes") or re.fullmatch(r"governor(_[a-z]+)?", table):
                db.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
                rows = real.query(f"SELECT {', '.join(columns)} FROM {table}")
                db.executemany(f"INSERT INTO {table} VALUES {placeholders(columns)}", rows)
        _rebuild(_CopyTx(lambda: db, real), database.TABLES, old, keep=())
        return db


class _InMemory(sqlite3.Connection):
    def __del__(self) -> None:
        self.close()  # when the last reader has finished with it


class _CopyTx:
    """Reads the copy's rows, with the real registry's time and owners. Only a query copies."""

    def __init__(self, db: Callable[[], sqlite3.Connection], real: Tx) -> None:
        self._db, self._real = db, real

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        return self._db().execute(sql, params).fetchall()

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self._db().execute(sql, params)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
