"""Plain files that copy the registry, for loops that poll them. The database is the truth."""

import logging
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import orjson

from mam_fsm import locks
from mam_fsm.errors import JobNotFound, RegistryError
from mam_fsm.files import open_private, replace_file, restrict, sync
from mam_fsm.registry import log as job_log
from mam_fsm.registry import rows
from mam_fsm.registry.job import Transition
from mam_fsm.registry.rows import DamagedJob, Row, as_job
from mam_fsm.registry.schema import check_format
from mam_fsm.registry.sqlite import git
from mam_fsm.registry.sqlite.database import HEAD
from mam_fsm.registry.store import Store, Tx

log = logging.getLogger("mam_fsm")

FORMAT = 1
_JSON = orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE
_FILES = ("events.log", ".mirror.lock", ".mirror")
_PATIENCE = 0.5
_LONGEST_LINE = 1 << 16
_LINE_START = b'{"format":'


class Mirror:
    """Copies under a lock of its own, and always from the database, so no file goes back."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store = store
        self._folder = folder
        # How far the copying has come. The file's presence is what turns the mirror on.
        self._mark = folder / ".mirror"
        self.is_on = partial(os.access, str(self._mark), os.F_OK)
        self._stuck = False

    def turn_on(self) -> None:
        try:
            self._mark.touch(0o600)
        except OSError as error:
            raise RegistryError(f"cannot mirror {self._folder}: {error.strerror}") from error

    def protect(self) -> None:
        """Keep the files from strangers and from git, as the database is kept."""
        if not self.is_on():
            return
        with suppress(OSError, RegistryError):
            # The mark is restricted last, so while strangers can read it, they can read job files.
            if self._mark.stat().st_mode & stat.S_IRWXO:
                for (id,) in self._store.read(lambda tx: tx.query("SELECT id FROM jobs")):
                    restrict(self._file(id))
        for name in _FILES:
            restrict(self._folder / name)
        # `*.json` would hide the user's own files, so the pattern is that of a generated id.
        git.exclude(self._folder, (*_FILES, "[0-9a-f]" * 12 + ".json"))

    def catch_up(self) -> None:
        """Copy what has been committed since the mark, by this process or by one that crashed."""
        if self.is_on():
            self._update(self._is_behind, self._copy_news)
            self._update(self._is_behind, self._copy_news)  # for one who gave up waiting for us

    def repair(self, row: Row) -> None:
        """Write a job's file again if someone has removed or changed it."""

        def differs() -> bool:
            path = self._file(row.id)
            return not path.exists() or path.read_bytes() != _render(row)

        if self.is_on():
            self._update(differs, lambda: self._copy([row.id]))

    def forget(self, ids: list[str]) -> None:
        if self.is_on():
            self._update(lambda: True, lambda: self._copy(ids))

    def _update(self, needed: Callable[[], bool], work: Callable[[], None]) -> None:
        # What the caller asked for is done and stored. The next use tries the files again.
        try:
            if needed():
                # A holder that has been stopped costs us one wait, not one for each call.
                lock = locks.lock(f"{self._mark}.lock", 0 if self._stuck else _PATIENCE)
                self._stuck = lock is None
                if lock:
                    restrict(self._folder / ".mirror.lock")
                    with lock:
                        work()
        except (OSError, RegistryError) as error:
            log.warning("the files in %s are behind: %s", self._folder, error)

    def _is_behind(self) -> bool:
        return self._read_mark() != self._store.read(_head)

    def _file(self, id: str) -> Path:
        return self._folder / f"{id}.json"

    def _read_mark(self) -> tuple[int, int]:
        try:
            mark = orjson.loads(self._mark.read_bytes())
            check_format(str(self._mark), mark["format"], FORMAT)
            return int(mark["job"]), int(mark["cursor"])
        except (ValueError, KeyError, TypeError):
            return 0, 0  # new or damaged: copying everything again is safe

    def _copy_news(self) -> None:
        job, cursor = self._read_mark()
        last_job, last_cursor = self._store.read(_head)
        while (job, cursor) != (last_job, last_cursor):
            created, moved = self._news(job, last_job, cursor, last_cursor)
            self._copy({id for _, id in created} | {step.job_id for step in moved})
            self._append(moved)
            job = created[-1][0] if len(created) == rows.BATCH else last_job
            cursor = moved[-1].cursor if len(moved) == rows.BATCH else last_cursor
            mark = {"format": FORMAT, "job": job, "cursor": cursor}
            replace_file(self._mark, orjson.dumps(mark), durable=False)

    def _news(
        self, job: int, last_job: int, cursor: int, last_cursor: int
    ) -> tuple[list[tuple[int, str]], list[Transition]]:
        sql = "SELECT seq, id FROM jobs WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
        created = self._store.read(lambda tx: tx.query(sql, (job, last_job, rows.BATCH)))
        return created, self._store.read(lambda tx: job_log.steps_between(tx, cursor, last_cursor))

    def _copy(self, ids: Iterable[str]) -> None:
        for id in ids:
            try:
                replace_file(self._file(id), _render(self._load(id)))
            except JobNotFound:
                self._file(id).unlink(missing_ok=True)
            except DamagedJob as error:
                log.warning("%s", error)

    def _load(self, id: str) -> Row:
        return self._store.read(lambda tx: rows.load(tx, id))

    def _append(self, steps: list[Transition]) -> None:
        with open(self._folder / "events.log", "a+b", opener=open_private) as file:
            logged = _last_cursor(file)
            file.write(b"".join(_line(step) for step in steps if step.cursor > logged))
            file.flush()
            sync(file.fileno())


def _head(tx: Tx) -> tuple[int, int]:
    [(job, cursor)] = tx.query(HEAD)
    return job, cursor


def _last_cursor(file: BinaryIO) -> int:
    """Drop a line that a crash tore, and return the cursor of the last whole one."""
    start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
    whole, newline, torn = file.read().rpartition(b"\n")
    if torn and _LINE_START.startswith(torn[: len(_LINE_START)]):
        file.truncate(start + len(whole) + len(newline))
    elif torn:
        file.write(b"\n")  # someone else's words
    for line in reversed(whole.split(b"\n")):
        try:
            return int(orjson.loads(line)["cursor"])
        except (ValueError, KeyError, TypeError):
            continue
    return 0


def _line(step: Transition) -> bytes:
    fields = ("cursor", "job_id", "event", "src", "dst", "reason", "at")
    record = {"format": FORMAT} | {name: getattr(step, name) for name in fields}
    return orjson.dumps(record | {"status": step.dst}, option=_JSON)


def _render(row: Row) -> bytes:
    job = as_job(row)
    record = {
        "format": FORMAT,
        "job_id": job.id,
        "status": job.state,
        "outcome": job.outcome,
        "reason": job.reason,
        "version": job.version,
        "created_at": job.created_at,
        "updated_at": job.entered_at,
        "data": orjson.Fragment(row.data),
    }
    return orjson.dumps(record, option=_JSON | orjson.OPT_INDENT_2)
