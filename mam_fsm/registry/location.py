"""From what a user names as a registry to an open store."""

import os
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from mam_fsm import inside
from mam_fsm.errors import BadInput, RegistryError
from mam_fsm.files import StrPath
from mam_fsm.locks import without_forks
from mam_fsm.registry import default, passwords
from mam_fsm.registry.sqlite.store import SqliteStore
from mam_fsm.registry.store import Store

if TYPE_CHECKING:
    from mam_fsm.registry.postgres.store import PostgresStore


def resolve(location: StrPath | None) -> Path | str:
    """Return an absolute folder, or a PostgreSQL URL."""
    if location is None:
        named = os.environ.get(inside.REGISTRY) or inside.variables().get(inside.REGISTRY)
        if not named:
            return default.folder().resolve()
        location = named
    text = os.fspath(location) if isinstance(location, os.PathLike) else location
    # What is refused is never quoted in full: it may hold a password.
    if not isinstance(text, str):
        raise _refusal(type(text).__name__)
    if not text.strip() or "\0" in text:
        raise _refusal("text with a NUL in it" if "\0" in text else repr(text))
    # Path() folds a URL's two slashes into one, and must not make a folder of a password.
    if url := re.match(r"\s*([A-Za-z][\w+.-]+):/(/?)", text):
        if url[1].lower() not in ("postgresql", "postgres") or not url[2]:
            raise _refusal(f"{url[0]}…")
        return "postgresql://" + text[url.end() :].rstrip()
    if "://" in text or re.search(r"(^|\s)(host|dbname|password)\s*=", text):
        raise _refusal("another kind of connection string")
    return Path(os.path.expanduser(text)).resolve()  # noqa: PTH111 (Path's raises on "~nobody")


def is_same(a: str, b: str) -> bool:
    """Say whether two locations name one registry, with or without its passwords."""

    def identity(location: str) -> Path | str:
        where = resolve(location)
        return where if isinstance(where, Path) else passwords.split(where)[0]

    try:
        return identity(a) == identity(b)
    except BadInput:
        return False


def _refusal(what: str) -> BadInput:
    return BadInput(f"a registry is a folder or a postgresql:// URL, not {what}")


def exists(where: Path | str) -> bool:
    """Say whether a registry is there, and create nothing."""
    if isinstance(where, str):
        with closing(_postgres()(passwords.restored(where), None, 15, create=False)) as store:
            return store.exists
    try:
        (where / "registry.db").stat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # opening it names any other cause
    return True


def open_store(where: Path | str, clock: Callable[[], float] | None, lease: float) -> Store:
    return (
        SqliteStore(where, clock) if isinstance(where, Path) else _postgres()(where, clock, lease)
    )


@without_forks  # a child forked in the middle of an import would wait for it for ever
def _postgres() -> "type[PostgresStore]":
    try:
        from mam_fsm.registry.postgres.store import PostgresStore
    except ImportError as error:
        raise RegistryError(
            "a PostgreSQL registry needs psycopg: pip install 'mam-fsm[postgres]'"
        ) from error
    return PostgresStore
