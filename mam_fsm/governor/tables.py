"""The governor's tables in a registry. One SQL text serves every store.

No statement reads more as spawns pile up: they are numbered in order of time, so the count in a
window is the difference of two numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import attrs
import orjson

from mam_fsm.errors import BadInput, RegistryError
from mam_fsm.governor import journal
from mam_fsm.governor.candidates import DECIDING_FIELDS, Candidate, family_of
from mam_fsm.governor.gates import Counts, has_cooled
from mam_fsm.governor.policy import HOUR, MINUTE, Policy, circuit_window
from mam_fsm.machine.gates import Use
from mam_fsm.registry import changes, creating, queries, receipts
from mam_fsm.registry.store import Tx

VERSION = 1

_STAMPS = ("at", "late_at")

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


@attrs.define
class GovernorState:
    """The governor's state, for the length of one transaction that holds its lock."""

    tx: Tx
    #: The policy that was last used for a decision.
    policy: Policy
    spawns: int
    live: int
    #: The number of the first spawn that the circuit may count.
    first_sample: int
    #: It stays set after a cool-down, until one of the spawns made since, a probe, has succeeded.
    tripped_at: float | None

    @classmethod
    @contextmanager
    def open(cls, tx: Tx) -> Iterator[Self]:
        """Bring the state up to date with the jobs and the clock, and store what changes."""
        tx.lock("governor")
        state = cls.stored(tx)
        if not state.has_every_spawn():
            raise RegistryError("the registry's governor_spawns is damaged: spawns are missing")
        before = state.as_row()
        state.correct_clock()
        state.note_endings()
        yield state
        if state.as_row() != before:
            tx.execute(
                "UPDATE governor SET policy = ?, spawns = ?, live = ?, first_sample = ?, "
                "tripped_at = ?",
                (orjson.dumps(state.policy.to_dict()).decode(), *state.as_row()[1:]),
            )

    @classmethod
    def stored(cls, tx: Tx) -> Self:
        try:
            [(policy, *counts)] = tx.query(
                "SELECT policy, spawns, live, first_sample, tripped_at FROM governor"
            )
            return cls(tx, Policy.from_dict(orjson.loads(policy)), *counts)
        except (ValueError, TypeError) as error:
            raise RegistryError(f"the registry's governor table is damaged: {error}") from error

    def has_every_spawn(self) -> bool:
        last = self._value("SELECT COALESCE(MAX(number), -1) FROM governor_spawns")
        return bool(last + 1 == self.spawns)

    def is_up_to_date(self) -> bool:
        """Say whether `open` would change nothing, so that a reader needs no lock."""
        tx = self.tx
        stamps = [
            self._value(f"SELECT MAX({c}) FROM governor_spawns WHERE {c} > 0") for c in _STAMPS
        ]
        return (
            self.has_every_spawn()
            and all(stamp is None or stamp <= tx.now for stamp in (*stamps, self.tripped_at))
            and not (self.live and any(job.due_in <= 0 for job in queries.watch_all(tx)))
            and not receipts.any_to_collect(tx)
        )

    def is_closed(self, parent: str | None) -> bool:
        """Say whether a job's tree has been cancelled."""
        return bool(parent and self._value("SELECT closed FROM jobs WHERE id = ?", parent))

    def usage(self, policy: Policy, task_id: str, family: str, result: str | None = None) -> Counts:
        now, window = self.tx.now, circuit_window(policy)
        first = max(self._first_after(now - window), self.first_sample)
        failures = self._value(
            "SELECT COUNT(*) FROM governor_spawns WHERE failed = 1 AND number >= ?", first
        )
        late = [
            failed
            for number, at, failed, late_at in self.tx.query(
                "SELECT number, at, failed, late_at FROM governor_spawns WHERE late_at > ?",
                (now - window,),
            )
            if number >= self.first_sample and late_at >= at + window
        ]
        last_good = self._value("SELECT MAX(number) FROM governor_spawns WHERE failed = 0")
        streak_start = max(0 if last_good is None else last_good + 1, self.first_sample)
        seen = result and self._value("SELECT 1 FROM governor_spawns WHERE result = ?", result)
        is_cool = has_cooled(policy, self.tripped_at, now)
        return Counts(
            now=now,
            task_id=task_id,
            family=family,
            seen="was allowed before" if seen else None,
            live=Use(self.live, self._next_deadline(0) if self.live >= policy.max_live else None),
            last_minute=self._window(MINUTE, policy.rate_per_min),
            last_hour=self._window(HOUR, policy.rate_per_hour),
            task_spawns=self._count("task", task_id),
            family_spawns=self._count("family", family),
            tripped_at=None if is_cool else self.tripped_at,
            circuit_spawns=self.spawns - first,
            samples=self.spawns - first + len(late),
            failures=failures + sum(late),
            streak=self.spawns - streak_start,
            probes=self._probes() if is_cool else None,
        )

    def family(self, task_id: str, parent: str | None) -> str:
        sql = "SELECT family FROM governor_spawns WHERE job_id = ?"
        return (parent and self._value(sql, parent)) or family_of(task_id)

    def last_spawned(self) -> tuple[str, str] | None:
        """The task and family of the latest spawn."""
        sql = "SELECT task_id, family FROM governor_spawns WHERE number = ?"
        return next(iter(self.tx.query(sql, (self.spawns - 1,))), None)

    def spend(self, candidate: Candidate, family: str, job: creating.NewJob) -> None:
        """Count a spawn, and create its job."""
        tx, task_id = self.tx, candidate.task_id
        row = creating.create(tx, job)
        receipts.request(tx, job.id)
        if row.outcome is not None:
            receipts.fill_in(tx, row)
        tx.execute(
            "INSERT INTO governor_spawns VALUES (?, ?, ?, ?, ?, ?, 1, ?, NULL)",
            (
                self.spawns,
                candidate.identity,
                job.id,
                task_id,
                family,
                tx.now,
                int(candidate.failed),
            ),
        )
        tx.execute(
            "INSERT INTO governor_counts VALUES ('task', ?, 1), ('family', ?, 1) "
            "ON CONFLICT (kind, name) DO UPDATE SET spawns = governor_counts.spawns + 1",
            (task_id, family),
        )
        self.spawns += 1
        self.live += 1

    def clear_samples(self, tripped_at: float | None) -> None:
        """Trip the circuit or, with None, reset it. Either way it starts again from no samples."""
        self.first_sample = self.spawns
        self.tripped_at = tripped_at

    def as_row(self) -> tuple[object, ...]:
        return self.policy, self.spawns, self.live, self.first_sample, self.tripped_at

    def correct_clock(self) -> None:
        # What was stamped by a clock that ran ahead counts from now, and so for one window.
        now = self.tx.now
        for column in _STAMPS:
            self.tx.execute(
                f"UPDATE governor_spawns SET {column} = ? WHERE {column} > ?", (now, now)
            )
        if self.tripped_at is not None:
            self.tripped_at = min(self.tripped_at, now)

    def note_endings(self) -> None:
        if not self.live:
            return
        changes.settle_all(self.tx)
        for job_id, outcome, ended_at in receipts.collect(self.tx):
            at, failed = min(ended_at, self.tx.now), outcome == "failure"
            [(number, started_at, said_failed)] = self.tx.query(
                "SELECT number, at, failed FROM governor_spawns WHERE job_id = ?", (job_id,)
            )
            is_late = at >= started_at + circuit_window(self.policy)
            self.tx.execute(
                "UPDATE governor_spawns SET live = 0, failed = ?, late_at = ? WHERE job_id = ?",
                (int(failed or said_failed), at if is_late else None, job_id),
            )
            ending = {"job_id": job_id, "at": at, "failed": failed, "outcome": outcome}
            record(self.tx, {"event": "ended", **ending})
            self.live -= 1
            if outcome == "success" and number >= self.first_sample:
                self.tripped_at = None

    def _probes(self) -> Use:
        sql = "SELECT COUNT(*) FROM governor_spawns WHERE live = 1 AND number >= ?"
        count = self._value(sql, self.first_sample)
        return Use(count, self._next_deadline(self.first_sample) if count else None)

    def _first_after(self, moment: float) -> int:
        sql = "SELECT number FROM governor_spawns WHERE at > ? ORDER BY at, number LIMIT 1"
        number = self._value(sql, moment)
        return self.spawns if number is None else int(number)

    def _window(self, span: float, limit: int) -> Use:
        count = self.spawns - self._first_after(self.tx.now - span)
        if count < limit:
            return Use(count)
        at = self._value("SELECT at FROM governor_spawns WHERE number = ?", self.spawns - limit)
        return Use(count, at + span)

    def _next_deadline(self, first: int) -> float:
        deadline = self._value(
            "SELECT MIN((SELECT deadline_at FROM jobs WHERE id = job_id)) "
            "FROM governor_spawns WHERE live = 1 AND number >= ?",
            first,
        )
        # Another host may have ended the jobs since their receipts were collected.
        return deadline if isinstance(deadline, float) else self.tx.now

    def _count(self, kind: str, name: str) -> int:
        sql = "SELECT spawns FROM governor_counts WHERE kind = ? AND name = ?"
        return self._value(sql, kind, name) or 0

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
            found.append((seq, journal.checked(entry, where) if is_decision else entry))
        except BadInput as error:
            raise RegistryError(str(error)) from error
        except ValueError as error:
            raise RegistryError(f"{where} is damaged: {error}") from error
    return found


def trim_candidates(entries: list[tuple[int, dict[str, Any]]], tx: Tx) -> None:
    for place, entry in entries:
        kept = {key: value for key, value in entry["candidate"].items() if key in DECIDING_FIELDS}
        text = orjson.dumps(entry | {"candidate": kept}).decode()
        tx.execute("UPDATE governor_log SET record = ? WHERE seq = ?", (text, place))
