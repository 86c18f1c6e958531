"""A mapping that spills into a temporary file, so that a long history does not fill memory."""

import sqlite3
import weakref
from collections.abc import Iterator, MutableMapping
from typing import TypeVar

V = TypeVar("V", int, str)


class TemporaryMap(MutableMapping[str, V]):
    def __init__(self) -> None:
        # With no name, SQLite makes a file only once its cache is full, and deletes it itself.
        self._db = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.execute("PRAGMA cache_size = -256")  # KiB
        self._db.execute("CREATE TABLE map (key TEXT PRIMARY KEY, value) WITHOUT ROWID")

    def __getitem__(self, key: str) -> V:
        found: list[tuple[V]] = self._db.execute(
            "SELECT value FROM map WHERE key = ?", (key,)
        ).fetchall()
        if not found:
            raise KeyError(key)
        return found[0][0]

    def __setitem__(self, key: str, value: V) -> None:
        self._db.execute("INSERT OR REPLACE INTO map VALUES (?, ?)", (key, value))

    def __delitem__(self, key: str) -> None:
        if not self._db.execute("DELETE FROM map WHERE key = ?", (key,)).rowcount:
            raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return (key for (key,) in self._db.execute("SELECT key FROM map"))

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM map").fetchone()[0])

    def __bool__(self) -> bool:
        # Without this, Python would count every row.
        return bool(self._db.execute("SELECT 1 FROM map LIMIT 1").fetchall())
