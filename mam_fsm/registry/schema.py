"""The tables that both stores hold, and how a registry from release 0.1 or 0.2 gets the rest.

A new registry is made as an old one and then migrated, so each table is described once. The
migration only adds, so that a process of release 0.2 can finish the job that it is in.
"""

from collections.abc import Sequence
from functools import cache

from mam_fsm.errors import RegistryError

#: Each store fills in its keys, which count up and are never used twice, and adds `jobs_live`: an
#: index of deadlines that holds at least the unowned jobs.
OLD_TABLES = (
    "CREATE TABLE formats (part TEXT PRIMARY KEY, version BIGINT NOT NULL)",
    "CREATE TABLE specs (digest TEXT PRIMARY KEY, body TEXT NOT NULL)",
    """CREATE TABLE jobs (
        seq {serial},
        id TEXT NOT NULL UNIQUE,
        spec TEXT NOT NULL,
        state TEXT NOT NULL,
        used TEXT NOT NULL,
        outcome TEXT,
        version BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        entered_at DOUBLE PRECISION NOT NULL,
        deadline_at DOUBLE PRECISION,
        owner TEXT,
        lease_until DOUBLE PRECISION,
        claimable BIGINT NOT NULL,
        reason TEXT,
        detail TEXT,
        data TEXT NOT NULL
    )""",
    "CREATE INDEX jobs_owned ON jobs (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX jobs_claimable ON jobs (seq) WHERE claimable = 1",
    """CREATE TABLE history (
        seq {history_key},
        job BIGINT NOT NULL,
        version BIGINT NOT NULL,
        event TEXT NOT NULL,
        src TEXT NOT NULL,
        dst TEXT NOT NULL,
        outcome TEXT,
        at DOUBLE PRECISION NOT NULL,
        reason TEXT,
        detail TEXT,
        UNIQUE (job, version)
    )""",
    """CREATE TABLE notes (
        seq {serial}, job BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL, note TEXT NOT NULL
    )""",
    "CREATE INDEX notes_job ON notes (job)",
    "CREATE TABLE receipts (job_id TEXT PRIMARY KEY, outcome TEXT, ended_at DOUBLE PRECISION)",
    "CREATE INDEX receipts_ended ON receipts (ended_at) WHERE ended_at IS NOT NULL",
)

_TEXT, _NUMBER, _ZERO = "TEXT", "BIGINT", "BIGINT NOT NULL DEFAULT 0"
#: `Row` says what a job's columns mean, and `log.py` those of the notes.
_NEW_COLUMNS = {
    "jobs": {
        **dict.fromkeys(("clocks", "usage", "parent", "needs", "origin", "retried_as"), _TEXT),
        "root": _NUMBER,
        **dict.fromkeys(("depth", "unmet", "has_dependents", "closed", "reserved"), _ZERO),
    },
    "notes": {"kind": _TEXT, "version": _NUMBER, "facts": _TEXT},
}
_OLD_COLUMNS = {
    "jobs": "seq, id, spec, state, used, outcome, version, created_at, entered_at, deadline_at, "
    "owner, lease_until, claimable, reason, detail, data",
    "notes": "seq, job, at, note",
}
_TIME = "DOUBLE PRECISION NOT NULL"
#: Each new table's columns, and its primary key.
_NEW_TABLES = {
    # `job` is a child of `source` ("parent"), needs it ("needs"), or was made from it ("origin").
    "links": ({"source": _NUMBER, "kind": _TEXT, "job": _NUMBER}, "source, kind, job"),
    # Turns in panes that have not been collected.
    "open_turns": ({"job": _NUMBER, "seat": _TEXT, "address": _TEXT}, "job, seat"),
    # What the jobs under one root have used.
    "trees": ({"root": _NUMBER, "spawned_turns": _NUMBER, "usd": _TIME}, "root"),
    # Running totals for the whole registry, after each turn's start and each report of usage.
    "spending": (
        {"seq": _NUMBER, "at": _TIME, "turns": _NUMBER, "tokens": _TIME, "usd": _TIME},
        "seq",
    ),
    "settings": ({"name": _TEXT, "value": _TEXT}, "name"),
}

#: The jobs that someone could take now.
WAITING = "owner IS NULL AND outcome IS NULL AND unmet = 0 AND reserved = 0"

MIGRATION = (
    *(
        f"ALTER TABLE {table} ADD COLUMN {name} {kind}"
        for table, columns in _NEW_COLUMNS.items()
        for name, kind in columns.items()
    ),
    *(
        f"CREATE TABLE {table} ({', '.join(map(' '.join, columns.items()))}, PRIMARY KEY ({key}))"
        for table, (columns, key) in _NEW_TABLES.items()
    ),
    f"CREATE INDEX jobs_waiting ON jobs ((spec || state), seq) WHERE {WAITING}",
    "CREATE INDEX jobs_source ON jobs (deadline_at) WHERE has_dependents = 1 AND owner IS NULL",
    "CREATE INDEX jobs_source_owned ON jobs (seq) WHERE has_dependents = 1 AND owner IS NOT NULL",
    "CREATE INDEX jobs_root ON jobs (root, outcome) WHERE root IS NOT NULL",
    "CREATE INDEX links_job ON links (job, kind)",
    "CREATE INDEX open_turns_address ON open_turns (address)",
    "CREATE INDEX spending_at ON spending (at, seq)",
)


@cache
def as_if_migrated(real_tables: str) -> str:
    """Return a WITH clause under which a query reads an old registry as a migrated one.

    `real_tables` is the prefix that names a stored table, past the clause's own of that name.
    """

    def blanks(columns: dict[str, str]) -> str:
        return ", ".join(
            f"0 AS {name}" if kind == _ZERO else f"CAST(NULL AS {kind.split(' NOT')[0]}) AS {name}"
            for name, kind in columns.items()
        )

    views = {
        table: f"SELECT {_OLD_COLUMNS[table]}, {blanks(columns)} FROM {real_tables}.{table}"
        for table, columns in _NEW_COLUMNS.items()
    }
    views |= {table: f"SELECT {blanks(new[0])} WHERE 1 = 0" for table, new in _NEW_TABLES.items()}
    return "WITH " + ", ".join(f"{name} AS NOT MATERIALIZED ({sql})" for name, sql in views.items())


def check_format(where: str, found: int, known: int) -> None:
    if found > known:
        raise RegistryError(
            f"{where} has format version {found}, and this mam-fsm reads up to {known}; "
            "upgrade mam-fsm"
        )


def placeholders(values: Sequence[object]) -> str:
    return f"({', '.join('?' * len(values))})"
