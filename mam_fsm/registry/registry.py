"""The registry: where jobs are created, owned, moved, read and waited for."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar
from weakref import WeakValueDictionary

from mam_fsm.errors import (
    BadInput,
    InvalidTransition,
    JobExists,
    JobNotFound,
    JobOwned,
    MamError,
    WaitTimeout,
)
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import inputs, queries, rules, stored_specs, table, waits
from mam_fsm.registry.job import Job, Note, Transition
from mam_fsm.registry.location import open_store, resolve
from mam_fsm.registry.rules import DamagedJob, Message, Row
from mam_fsm.registry.scope import Scope
from mam_fsm.registry.sqlite.mirror import Mirror
from mam_fsm.registry.store import Tx
from mam_fsm.registry.watcher import Watcher

log = logging.getLogger("mam_fsm")
T = TypeVar("T")


class Registry:
    """Jobs in a folder (SQLite) or at a `postgresql://` URL. Safe across threads and `fork`.

    Every read and write first settles the jobs that it touches: it records their passed deadlines
    and lost owners. The default location is `$MAM_REGISTRY_DIR`, else `.mam-fsm`.

    `clock` gives epoch seconds, and must be quick. `mirror` also keeps plain files in the folder,
    from then on. `lease` is how long a PostgreSQL owner may be silent.
    """

    def __init__(
        self,
        location: StrPath | None = None,
        *,
        clock: Callable[[], float] | None = None,
        mirror: bool = False,
        lease: float = 15,
    ) -> None:
        where = resolve(location)
        if mirror and not isinstance(where, Path):
            raise BadInput("mirror=True needs a registry in a folder")
        clock = None if clock is None else inputs.check_clock(clock)
        if not 0 < inputs.check_seconds("lease", lease) <= 86400:
            raise BadInput(f"lease must be above 0 and at most a day, not {lease!r}")
        #: The absolute folder or the URL, password and all: what `$MAM_REGISTRY_DIR` takes.
        self.location = str(where)
        self._store = open_store(where, clock, lease)
        self._scopes: WeakValueDictionary[str, Scope] = WeakValueDictionary()
        self._watcher = Watcher(self._store, self._current)
        self._mirror = Mirror(self._store, where) if isinstance(where, Path) else None
        if self._mirror:
            if mirror:
                self._mirror.turn_on()
            self._mirror.catch_up()

    def job(
        self,
        spec: Spec | None = None,
        id: str | None = None,
        data: Mapping[str, object] | None = None,
        *,
        adopt: bool = False,
    ) -> Scope:
        """Create a job and own it. With `adopt`, an unowned job that waits under `id` is taken."""
        new = table.NewJob.of(spec, id, data)
        take = table.adopt if adopt else table.create
        return Scope(self, lambda tx, owner: take(tx, new, owner), new=new)

    def own(self, id: str) -> Scope:
        """Own a live job. Entering raises `JobOwned` if someone alive has it."""
        inputs.check_id(id)
        return Scope(self, lambda tx, owner: table.own(tx, table.settled(tx, id), owner))

    def claim(self, timeout: float | None = None) -> Scope:
        """Own the oldest unowned job in its initial state. Entering waits for one."""
        return Scope(self, table.claim, timeout)

    def create(
        self,
        spec: Spec | None = None,
        id: str | None = None,
        data: Mapping[str, object] | None = None,
    ) -> Job:
        """Create an unowned job. Only its deadlines bound it."""
        new = table.NewJob.of(spec, id, data)
        return rules.as_job(self._write(lambda tx: table.create(tx, new)))

    def send(
        self,
        id: str,
        event: str,
        reason: str | None = None,
        detail: str | None = None,
        data: Mapping[str, object] | None = None,
        version: int | None = None,
    ) -> Job:
        """Take a step, from any process. With `version`, only if the job is still there."""
        message = Message.of(event, reason, detail, data, version)
        scope = self._scopes.get(id) if type(id) is str else None
        if scope and (last := scope._row) and (row := self._store.send_by_shortcut(last, message)):
            scope._keep(row)
            if self._mirror:
                self._mirror.catch_up()
            return rules.as_job(row)

        def step(tx: Tx, row: Row) -> Row:
            row = table.send(tx, row, message)
            sent.append(row)
            return row

        inputs.check_id(id)
        if not stored_specs.any_known():
            self.spec(id)  # a process's first spec is slow to load, so not under the lock
        sent: list[Row] = []
        job = self._change(id, step)
        if scope:
            scope._keep(sent[-1])
        return job

    def cancel(self, id: str, reason: str | None = None, detail: str | None = None) -> Job:
        """End a job with `cancel`, or with `fail` if its state has no `cancel`."""
        return self.send(id, "cancel", reason, detail)

    def note(self, id: str, text: str) -> None:
        """Keep a remark beside a job's history. The job does not change."""
        inputs.check_id(id)
        note = inputs.as_text(text, inputs.DETAIL_LIMIT) or ""
        sql = "INSERT INTO notes (job, at, note) VALUES (?, ?, ?)"
        self._write(lambda tx: tx.execute(sql, (table.settled(tx, id).seq, tx.now, note)))

    def get(self, id: str) -> Job:
        row = self._current(id)
        if self._mirror:
            self._mirror.repair(row)
        return rules.as_job(row)

    def spec(self, id: str) -> Spec:
        """The spec that was stored with a job."""
        inputs.check_id(id)
        return self._read(lambda tx: stored_specs.load(tx, queries.load(tx, id)))

    def history(self, id: str) -> list[Transition]:
        row = self._current(id)
        return self._read(lambda tx: queries.history(tx, row))

    def notes(self, id: str) -> list[Note]:
        row = self._current(id)
        return self._read(lambda tx: queries.notes(tx, row))

    def jobs(
        self,
        state: str | None = None,
        *,
        live: bool | None = None,
        older_than: float | None = None,
        newer_than: float | None = None,
        limit: int | None = None,
        after: str | None = None,
        newest_first: bool = False,
    ) -> list[Job]:
        """List jobs in order of creation. For the next page, give the last one's id as `after`.

        Ages are seconds since creation. A damaged job is logged by name and left out.
        """
        select = partial(
            queries.select,
            state=inputs.as_text(state, inputs.DETAIL_LIMIT),
            live=None if live is None else bool(live),
            older_than=older_than and inputs.check_seconds("older_than", older_than),
            newer_than=newer_than and inputs.check_seconds("newer_than", newer_than),
            limit=limit and inputs.check_count("limit", limit),
            after=None if after is None else inputs.check_id(after),
            newest_first=newest_first,
        )
        self._settle_all()
        rows, now = self._read(lambda tx: (select(tx), tx.now))
        found = []
        for row in rows:
            try:
                # A slow commit can bring in a job that is overdue already.
                if isinstance(row.deadline_at, float) and row.deadline_at <= now:
                    row = self._current(row.id)
                    if (live and row.outcome) or state not in (None, row.state):
                        continue
                found.append(rules.as_job(row))
            except JobNotFound:
                continue  # settled and pruned by someone else
            except DamagedJob as error:
                log.warning("%s", error)
        return found

    def wait(self, id: str, timeout: float | None = None) -> Job:
        """Return the job once it has ended, well or badly. `WaitTimeout` leaves it untouched."""
        return self.wait_any([id], timeout)

    def wait_any(self, ids: Iterable[str], timeout: float | None = None) -> Job:
        """Return the first of these jobs to end."""
        return self._watcher.wait(waits.for_any(self, ids, timeout))

    def wait_all(self, ids: Iterable[str], timeout: float | None = None) -> list[Job]:
        """Return these jobs, in this order, once all have ended."""
        return self._watcher.wait(waits.for_all(self, ids, timeout))

    def follow(
        self, after: int | None = None, *, job: str | None = None, timeout: float | None = None
    ) -> Iterator[Transition]:
        """Yield every transition after a cursor, by any process, and wait for more.

        It stops after `timeout` seconds without one, and with `job`, at that job's end.
        """
        stream = waits.Stream(self, after, job, timeout)

        def steps() -> Iterator[Transition]:
            with suppress(WaitTimeout):
                while batch := self._watcher.wait(stream.wait):
                    yield from batch

        return steps()

    def cursor(self) -> int:
        """The present, for `follow`."""
        return self._store.horizon()

    def now(self) -> float:
        """The registry's time, in epoch seconds. On PostgreSQL it is the database's."""
        return self._store.read(lambda tx: tx.now)

    def sweep(self) -> list[Job]:
        """Settle every job, and return those that this moved."""
        moved = self._settle_all()
        self._store.tidy()
        return moved

    def prune(self, older_than: float) -> int:
        """Delete jobs that ended at least this many seconds ago, and return how many."""
        inputs.check_seconds("older_than", older_than)
        self.sweep()
        prune = partial(table.prune, before=self.now() - older_than, limit=queries.BATCH)
        count = after = 0
        while pruned := self._write(partial(prune, after=after)):
            count, after = count + len(pruned), pruned[-1][0]
            if self._mirror:
                self._mirror.forget([id for _, id in pruned])
        return count

    def close(self) -> None:
        """Let go of connections. The next use opens them again."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Registry({self._store.name!r})"

    def _read(self, work: Callable[[Tx], T]) -> T:
        if self._mirror:
            self._mirror.catch_up()
        return self._store.read(work)

    def _write(self, work: Callable[[Tx], T]) -> T:
        result = self._store.write(work)
        if self._mirror:
            self._mirror.catch_up()
        return result

    def _attempt(self, work: Callable[[Tx], T]) -> T:
        """Write, and raise a refusal only after the commit: what it reports must be stored."""

        def attempt(tx: Tx) -> "T | MamError":
            try:
                return work(tx)
            except (InvalidTransition, JobOwned, JobExists, BadInput) as refusal:
                return refusal

        result = self._write(attempt)
        if isinstance(result, MamError):
            raise result
        return result

    def _change(self, id: str, change: Callable[[Tx, Row], Row]) -> Job:
        return self._attempt(lambda tx: rules.as_job(change(tx, table.settled(tx, id))))

    def _current(self, id: str) -> Row:
        """Read a job, and take the write lock only if it needs settling."""
        inputs.check_id(id)

        def read(tx: Tx) -> Row | None:
            row = queries.load(tx, id)
            if not table.overdue(tx, row):
                return row
            stored_specs.load(tx, row)  # slow the first time, so not under the lock
            return None

        return self._read(read) or self._write(lambda tx: table.settled(tx, id))

    def _settle_all(self) -> list[Job]:
        """One commit for each job, so that others get their turn and a crash loses nothing."""
        moved = []
        for due in self._read(queries.glance_at_all):
            try:
                if due.due_in <= 0:
                    moved.append(rules.as_job(self._current(due.id)))
            except JobNotFound:
                continue  # settled and pruned by someone else
            except DamagedJob as error:
                log.warning("%s", error)
        return moved
