"""The tables that both stores hold, as they are today. `migrations.py` has the older layouts.

Times are epoch seconds. A column named `job`, `source` or `root` holds a job's `seq`, since an id
can be used again after `prune`.
"""

from collections.abc import Mapping, Sequence

from mam_fsm.errors import RegistryError

#: For each table, the statement that creates it, and then those for its indexes and triggers.
Tables = Mapping[str, Sequence[str]]

#: The jobs that someone could take now.
WAITING = "owner IS NULL AND outcome IS NULL AND unmet = 0 AND reserved = 0"
#: A spec's digest begins with this many characters, which the specs of one shape share.
SHAPE_LENGTH = 16
#: The name of a waiting job's queue: its spec's shape, and its state.
QUEUE = f"(substr(spec, 1, {SHAPE_LENGTH}) || state)"
#: Adds amounts to a tree's row, which need not exist yet.
ADD_TO_TREE = """INSERT INTO trees (root, turns, spawned_turns, usd) VALUES (?, ?, ?, ?)
    ON CONFLICT (root) DO UPDATE SET turns = trees.turns + excluded.turns,
    spawned_turns = trees.spawned_turns + excluded.spawned_turns, usd = trees.usd + excluded.usd"""

_TABLES: Tables = {
    # The version of each part that has tables here, such as the governor.
    "formats": ["CREATE TABLE formats (part TEXT PRIMARY KEY, version BIGINT NOT NULL)"],
    # The registry's limits, and on SQLite its identity.
    "settings": ["CREATE TABLE settings (name TEXT PRIMARY KEY, body TEXT NOT NULL)"],
    # Each spec as JSON, stored once however many jobs have it.
    "specs": ["CREATE TABLE specs (digest TEXT PRIMARY KEY, body TEXT NOT NULL)"],
    # Each job as it is now. `Row` says what the columns mean.
    "jobs": [
        """CREATE TABLE jobs (
            seq {job_key},
            id TEXT NOT NULL UNIQUE,
            spec TEXT NOT NULL,
            state TEXT NOT NULL,
            edges_used TEXT NOT NULL,
            outcome TEXT,
            version BIGINT NOT NULL,
            created_at DOUBLE PRECISION NOT NULL,
            entered_at DOUBLE PRECISION NOT NULL,
            deadline_at DOUBLE PRECISION,
            owner TEXT,
            lease_until DOUBLE PRECISION,
            reason TEXT,
            detail TEXT,
            data TEXT NOT NULL,
            clocks TEXT,
            usage TEXT,
            parent TEXT,
            needs TEXT,
            origin TEXT,
            root BIGINT,
            depth BIGINT NOT NULL DEFAULT 0,
            unmet BIGINT NOT NULL DEFAULT 0,
            has_dependents BIGINT NOT NULL DEFAULT 0,
            closed BIGINT NOT NULL DEFAULT 0,
            reserved BIGINT NOT NULL DEFAULT 0,
            retried_as TEXT,
            retry_of TEXT,
            memo TEXT,
            priority BIGINT NOT NULL DEFAULT 0,
            visits TEXT,
            visit_version BIGINT NOT NULL DEFAULT 0,
            visit_turns BIGINT NOT NULL DEFAULT 0,
            visit_children BIGINT NOT NULL DEFAULT 0,
            takeovers BIGINT NOT NULL DEFAULT 0,
            resumable TEXT,
            condition TEXT,
            deferred TEXT
        )""",
        f"""CREATE INDEX jobs_waiting ON jobs ({QUEUE}, priority DESC, seq, version)
        WHERE {WAITING}""",
        "CREATE INDEX jobs_owned ON jobs (owner) WHERE owner IS NOT NULL",
        "CREATE INDEX jobs_root ON jobs (root, outcome) WHERE root IS NOT NULL",
        "CREATE INDEX jobs_source ON jobs (deadline_at) WHERE has_dependents = 1 AND owner IS NULL",
        """CREATE INDEX jobs_source_owned ON jobs (seq)
        WHERE has_dependents = 1 AND owner IS NOT NULL""",
    ],
    # Every step of every job. `seq` is the cursor of `follow`.
    "history": [
        """CREATE TABLE history (
            seq {log_key},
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
        )"""
    ],
    # The rest of each job's log, as `Entry` describes it. `key` marks a reusable answer.
    "entries": [
        """CREATE TABLE entries (
            seq {log_key},
            job BIGINT NOT NULL,
            at DOUBLE PRECISION NOT NULL,
            kind TEXT NOT NULL,
            version BIGINT NOT NULL,
            text TEXT NOT NULL,
            facts TEXT,
            key TEXT
        )""",
        "CREATE INDEX entries_job ON entries (job, version)",
    ],
    # What agents printed, in pieces. `turn` is the id that the log gives the turn.
    # `job_size` is the length of all the job's pieces once this one's batch was stored.
    "printed": [
        """CREATE TABLE printed (
            seq {log_key},
            job BIGINT NOT NULL,
            turn TEXT NOT NULL,
            position BIGINT NOT NULL,
            text TEXT NOT NULL,
            job_size BIGINT NOT NULL
        )""",
        "CREATE INDEX printed_job ON printed (job, seq)",
        "CREATE INDEX printed_turn ON printed (job, turn, position)",
    ],
    # The keys that `send` has been given, so that a second send with one does nothing.
    "send_keys": [
        """CREATE TABLE send_keys (
            job BIGINT NOT NULL, key TEXT NOT NULL, number BIGINT NOT NULL, PRIMARY KEY (job, key)
        )""",
        "CREATE INDEX send_keys_number ON send_keys (job, number)",
    ],
    # `job` is a child of `source` ("parent"), needs it ("needs"), was made from it ("origin"), or
    # does it again ("retry"). "each" also marks a child of its parent's present visit.
    "links": [
        """CREATE TABLE links (
            source BIGINT NOT NULL,
            kind TEXT NOT NULL,
            job BIGINT NOT NULL,
            PRIMARY KEY (source, kind, job)
        )""",
        "CREATE INDEX links_job ON links (job, kind)",
    ],
    # Turns that a later one may pick up. `turns.py` says what the columns mean.
    "open_turns": [
        """CREATE TABLE open_turns (
            job BIGINT NOT NULL,
            seat TEXT NOT NULL,
            request TEXT NOT NULL,
            role TEXT NOT NULL,
            address TEXT,
            version BIGINT NOT NULL,
            is_delivered BIGINT NOT NULL,
            saved TEXT NOT NULL,
            left_by TEXT NOT NULL,
            PRIMARY KEY (job, seat, request)
        )""",
        "CREATE INDEX open_turns_address ON open_turns (address) WHERE address IS NOT NULL",
    ],
    # What each of a job's conversations has saved, as JSON.
    "seats": [
        """CREATE TABLE seats (
            job BIGINT NOT NULL, seat TEXT NOT NULL, saved TEXT NOT NULL, PRIMARY KEY (job, seat)
        )"""
    ],
    # What the jobs under one root have used. `spawned_turns` counts the jobs that agents made.
    "trees": [
        """CREATE TABLE trees (
            root BIGINT PRIMARY KEY,
            turns BIGINT NOT NULL,
            spawned_turns BIGINT NOT NULL,
            usd DOUBLE PRECISION NOT NULL
        )"""
    ],
    # Running totals for the whole registry, after each turn's start and each report of usage.
    "spending": [
        """CREATE TABLE spending (
            seq BIGINT PRIMARY KEY,
            at DOUBLE PRECISION NOT NULL,
            turns BIGINT NOT NULL,
            tokens DOUBLE PRECISION NOT NULL,
            usd DOUBLE PRECISION NOT NULL
        )""",
        "CREATE INDEX spending_at ON spending (at, seq)",
    ],
    # How jobs ended, for a layer above that must learn it even if the jobs are pruned first.
    "receipts": [
        "CREATE TABLE receipts (job_id TEXT PRIMARY KEY, outcome TEXT, ended_at DOUBLE PRECISION)",
        "CREATE INDEX receipts_ended ON receipts (ended_at) WHERE ended_at IS NOT NULL",
    ],
}


def tables(job_key: str, log_key: str, own: Tables) -> Tables:
    """Return the tables in one store's SQL.

    `job_key` and `log_key` declare keys that count up; a job's is never used twice. `own` has the
    store's further statements. They include `jobs_live`, an index of unowned jobs' deadlines.
    """
    return {
        name: [sql.format(job_key=job_key, log_key=log_key) for sql in _TABLES.get(name, ())]
        + list(own.get(name, ()))
        for name in {**_TABLES, **own}
    }


def check_format(where: str, found: int, known: int) -> None:
    if found > known:
        raise RegistryError(
            f"{where} has format version {found}, and this mam-fsm reads up to {known}; "
            "upgrade mam-fsm"
        )


def placeholders(values: Sequence[object]) -> str:
    return f"({', '.join('?' * len(values))})"
