"""The governor's tables: its spawns, its log and its queue. One SQL text serves every store.

No statement reads more as spawns pile up: they are numbered in order of time, so the count in a
window is the difference of two numbers.
"""

import sqlite3
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import attrs
import orjson

from mam_fsm.errors import BadInput, RegistryError
from mam_fsm.governor.candidates import DECIDING_FIELDS, Candidate, family_of, parse
from mam_fsm.governor.counting import Spawn
from mam_fsm.governor.decisions import checked_record
from mam_fsm.governor.policy import Policy, circuit_window
from mam_fsm.registry.store import Tx

VERSION = 1

_TIMES = ("at", "late_at")

SCHEMA = (
    """CREATE TABLE governor (
        policy TEXT NOT NULL,
        spawns BIGINT NOT NULL,
        live BIGINT NOT NULL,
        first_sample BIGINT NOT NULL,
        tripped_at DOUBLE PRECISION
    )""",
    "INSERT INTO governor VALUES ('{}', 0, 0, 0, NULL)",
    """CREATE TABLE governor_spawns (
        number BIGINT PRIMARY KEY,
        result TEXT NOT NULL UNIQUE,
        job_id TEXT NOT NULL UNIQUE,
        task_id TEXT NOT NULL,
        family TEXT NOT NULL,
        at DOUBLE PRECISION NOT NULL,
        live BIGINT NOT NULL,
        failed BIGINT NOT NULL,
        late_at DOUBLE PRECISION
    )""",
    "CREATE INDEX governor_spawns_at ON governor_spawns (at, number)",
    "CREATE INDEX governor_spawns_live ON governor_spawns (job_id) WHERE live = 1",
    "CREATE INDEX governor_spawns_failed ON governor_spawns (failed, number)",
    "CREATE INDEX governor_spawns_late ON governor_spawns (late_at) WHERE late_at IS NOT NULL",
    """CREATE TABLE governor_counts (
        kind TEXT NOT NULL, name TEXT NOT NULL, spawns BIGINT NOT NULL, PRIMARY KEY (kind, name)
    )""",
    """CREATE TABLE governor_log (
        seq BIGINT PRIMARY KEY, is_decision BIGINT NOT NULL, record TEXT NOT NULL
    )""",
    """CREATE TABLE governor_queue (
        seq BIGINT PRIMARY KEY, result TEXT NOT NULL UNIQUE, candidate TEXT NOT NULL, parent TEXT
    )""",
)


class Scratch:
    """Empty tables in a temporary database, so that a long history does not fill memory."""

    def __init__(self) -> None:
        # With no name, SQLite makes a file only once its cache is full, and deletes it itself.
        self._db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        for statement in SCHEMA:
            self.execute(statement)

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        return self._db.execute(sql, params).fetchall()

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self._db.execute(sql, params)


@attrs.define
class Tables:
    """A `History` in the tables. The fields from `policy` to `tripped_at` are the governor row."""

    tx: Tx | Scratch
    #: The policy that was last used for a decision.
    policy: Policy
    total: int
    live: int
    first_sample: int
    tripped_at: float | None
    #: Returns the deadlines of live jobs, by their ids.
    deadlines: Callable[[], Mapping[str, float]] = dict

    @classmethod
    def load(cls, tx: Tx | Scratch) -> Self:
        try:
            [(policy, *counts)] = tx.query(
                "SELECT policy, spawns, live, first_sample, tripped_at FROM governor"
            )
            return cls(tx, Policy.from_dict(orjson.loads(policy)), *counts)
        except (ValueError, TypeError) as error:
            raise RegistryError(f"the registry's governor table is damaged: {error}") from error

    def save(self) -> None:
        policy = orjson.dumps(self.policy.to_dict()).decode()
        self.tx.execute(
            "UPDATE governor SET policy = ?, spawns = ?, live = ?, first_sample = ?, "
            "tripped_at = ?",
            (policy, self.total, self.live, self.first_sample, self.tripped_at),
        )

    def has_every_spawn(self) -> bool:
        last = self._value("SELECT COALESCE(MAX(number), -1) FROM governor_spawns")
        return bool(last + 1 == self.total)

    def has_times_after(self, now: float) -> bool:
        times = [self._value(f"SELECT MAX({c}) FROM governor_spawns WHERE {c} > 0") for c in _TIMES]
        return any(time is not None and time > now for time in (*times, self.tripped_at))

    def family(self, task_id: str, parent: str | None) -> str:
        """The family of the parent job, if that was spawned, or else the one of the task id."""
        sql = "SELECT family FROM governor_spawns WHERE job_id = ?"
        return (parent and self._value(sql, parent)) or family_of(task_id)

    def last_spawned(self) -> tuple[str, str] | None:
        """The task and family of the latest spawn."""
        sql = "SELECT task_id, family FROM governor_spawns WHERE number = ?"
        return next(iter(self.tx.query(sql, (self.total - 1,))), None)

    def find(self, where: str, value: object) -> list[Spawn]:
        """Return the spawns that meet an SQL condition with one parameter."""
        columns = "number, at, failed, job_id <> result, live, late_at"
        found = self.tx.query(f"SELECT {columns} FROM governor_spawns WHERE {where}", (value,))
        return [Spawn(*row) for row in found]

    def spawn(self, number: int) -> Spawn:
        return self.find("number = ?", number)[0]

    def has(self, result: str) -> bool:
        return bool(self._value("SELECT 1 FROM governor_spawns WHERE result = ?", result))

    def count(self, kind: str, name: str) -> int:
        sql = "SELECT spawns FROM governor_counts WHERE kind = ? AND name = ?"
        return self._value(sql, kind, name) or 0

    def total_at(self, moment: float) -> int:
        sql = "SELECT number FROM governor_spawns WHERE at > ? ORDER BY at, number LIMIT 1"
        number = self._value(sql, moment)
        return self.total if number is None else int(number)

    def failures_from(self, number: int) -> int:
        sql = "SELECT COUNT(*) FROM governor_spawns WHERE failed = 1 AND number >= ?"
        return int(self._value(sql, number))

    def last_good(self) -> int:
        sql = "SELECT COALESCE(MAX(number), -1) FROM governor_spawns WHERE failed = 0"
        return int(self._value(sql))

    def late_after(self, moment: float) -> list[Spawn]:
        return self.find("late_at > ?", moment)

    def next_deadline(self, first: int) -> float | None:
        sql = "SELECT job_id FROM governor_spawns WHERE live = 1 AND number >= ?"
        if not (deadlines := self.deadlines()):
            return None
        ids = [id for (id,) in self.tx.query(sql, (first,))]
        return min((deadlines[id] for id in ids if id in deadlines), default=None)

    def add(self, candidate: Candidate, family: str, at: float, job_id: str | None) -> None:
        result, task_id = candidate.identity, candidate.task_id
        live, failed = int(job_id is not None), int(candidate.failed)
        # A replayed spawn may have no job. The column must be unique, so it holds the result then.
        self.tx.execute(
            "INSERT INTO governor_spawns VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)",
            (self.total, result, job_id or result, task_id, family, at, live, failed),
        )
        self.tx.execute(
            "INSERT INTO governor_counts VALUES ('task', ?, 1), ('family', ?, 1) "
            "ON CONFLICT (kind, name) DO UPDATE SET spawns = governor_counts.spawns + 1",
            (task_id, family),
        )
        self.total += 1
        self.live += live

    def end(self, spawn: Spawn, at: float, outcome: str) -> None:
        """Count the end of a spawn's job. A probe's success closes the circuit."""
        is_late = at >= spawn.at + circuit_window(self.policy)
        self.tx.execute(
            "UPDATE governor_spawns SET live = 0, failed = ?, late_at = ? WHERE number = ?",
            (int(spawn.failed or outcome == "failure"), at if is_late else None, spawn.number),
        )
        self.live -= spawn.is_live
        if outcome == "success" and spawn.number >= self.first_sample:
            self.tripped_at = None

    def cap_times(self, now: float) -> None:
        for column in _TIMES:
            sql = f"UPDATE governor_spawns SET {column} = ? WHERE {column} > ?"
            self.tx.execute(sql, (now, now))

    def _value(self, sql: str, *params: object) -> Any:
        rows = self.tx.query(sql, params)
        return rows[0][0] if rows else None


def record(tx: Tx, entry: dict[str, Any]) -> None:
    """Add a decision or an event to the log. The governor's lock must be held."""
    tx.execute(
        "INSERT INTO governor_log VALUES "
        "((SELECT COALESCE(MAX(seq), 0) + 1 FROM governor_log), ?, ?)",
        (int("event" not in entry), orjson.dumps(entry).decode()),
    )


def place_before_last(tx: Tx, count: int) -> int:
    """Return the place in the log after which come the last so many decisions."""
    sql = "SELECT seq FROM governor_log WHERE is_decision = 1 ORDER BY seq DESC LIMIT 1 OFFSET ?"
    return int(found[0][0]) if (found := tx.query(sql, (count,))) else 0


def records(tx: Tx, after: int) -> list[tuple[int, dict[str, Any]]]:
    """Read the next few entries of the log, each with its place. One can hold 1 MiB."""
    sql = "SELECT seq, is_decision, record FROM governor_log WHERE seq > ? ORDER BY seq LIMIT 32"
    found = []
    for seq, is_decision, text in tx.query(sql, (after,)):
        where = f"row {seq} of the registry's governor_log"
        try:
            entry = orjson.loads(text)
            found.append((seq, checked_record(entry, where) if is_decision else entry))
        except BadInput as error:
            raise RegistryError(str(error)) from error
        except ValueError as error:
            raise RegistryError(f"{where} is damaged: {error}") from error
    return found


def trim_candidates(tx: Tx, entries: list[tuple[int, dict[str, Any]]]) -> None:
    """Rewrite entries of the log with only the fields of their candidates that the gates read."""
    for place, entry in entries:
        kept = {key: value for key, value in entry["candidate"].items() if key in DECIDING_FIELDS}
        text = orjson.dumps(entry | {"candidate": kept}).decode()
        tx.execute("UPDATE governor_log SET record = ? WHERE seq = ?", (text, place))


class QueueFull(BadInput):
    """The queue holds `max_queued` candidates."""


class Queued(NamedTuple):
    """A row of the queue."""

    seq: int
    text: str
    parent: str | None

    def candidate(self) -> Candidate:
        try:
            return parse(orjson.loads(self.text), self.parent)
        except ValueError as error:
            where = f"row {self.seq} of the registry's governor_queue"
            raise BadInput(f"{where} is damaged: {error}") from error


def queue_length(tx: Tx | Scratch) -> int:
    return int(tx.query("SELECT COUNT(*) FROM governor_queue")[0][0])


def enqueue(tx: Tx, candidate: Candidate, limit: int) -> bool:
    if tx.query("SELECT 1 FROM governor_queue WHERE result = ?", (candidate.identity,)):
        return False
    if (count := queue_length(tx)) >= limit:
        raise QueueFull(
            f"cannot queue {candidate.task_id}: the queue holds {count} (max_queued={limit}); "
            "come back after a drain"
        )
    tx.execute(
        "INSERT INTO governor_queue VALUES "
        "((SELECT COALESCE(MAX(seq), 0) + 1 FROM governor_queue), ?, ?, ?)",
        (candidate.identity, orjson.dumps(candidate.fields).decode(), candidate.parent),
    )
    return True


def queue_head(tx: Tx) -> Queued | None:
    found = tx.query("SELECT seq, candidate, parent FROM governor_queue ORDER BY seq LIMIT 1")
    return Queued._make(found[0]) if found else None


def dequeue(tx: Tx, entry: Queued) -> None:
    tx.execute("DELETE FROM governor_queue WHERE seq = ?", (entry.seq,))
