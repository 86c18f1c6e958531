"""From what a user names as a registry, or the default place, to an open store."""

import os
import re
import stat
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from mam_fsm import inside
from mam_fsm.errors import BadInput, RegistryError
from mam_fsm.files import StrPath
from mam_fsm.locks import without_forks
from mam_fsm.registry import passwords
from mam_fsm.registry.sqlite.git import printed, rev_parse
from mam_fsm.registry.sqlite.store import SqliteStore
from mam_fsm.registry.store import Store

if TYPE_CHECKING:
    from mam_fsm.registry.postgres.store import PostgresStore


#: The folder's name outside git, and in a checkout where it exists already.
IN_PROJECT = ".mam-fsm"
#: The folder's name in git's common folder, which all of a repository's worktrees share.
IN_GIT = "mam-fsm"
#: In the git configuration of a job's folder: the checkout that it was cloned from.
CHECKOUT_KEY = "mam-fsm.checkout"


def resolve(location: StrPath | None) -> Path | str:
    """Return an absolute folder, or a PostgreSQL URL."""
    if location is None:
        named = os.environ.get(inside.REGISTRY) or inside.variables().get(inside.REGISTRY)
        if not named:
            return default_folder().resolve()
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


def default_folder() -> Path:
    """Where the registry is if nobody names one: one to a project, out of `git clean`'s reach."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise _unknown("the current folder has been deleted") from None
    if not (here := in_users_checkout(here)).exists():
        raise _unknown(f"this is a job's folder, and its checkout {here} is gone")
    if os.path.isdir(here / IN_PROJECT):  # noqa: PTH112 (Path's raises if we may not look)
        return here / IN_PROJECT
    repository = find_repository(here)
    if repository is None:
        places, new = _own_parents(here), here / IN_PROJECT
    else:
        top, common = repository
        places, new = [p for p in here.parents if p.is_relative_to(top)], common / IN_GIT
        if common.name == ".git":  # a linked worktree shares the main checkout's registry
            places.append(common.parent)
    return next((p / IN_PROJECT for p in places if (p / IN_PROJECT).is_dir()), new)


def in_users_checkout(here: Path) -> Path:
    """Return `here`, or for a place in a job's folder the same place in the user's checkout."""
    # A job's folder may be cloned from another's. The first value is the outermost checkout.
    named = printed(here, "config", "--local", "-z", "--get-all", CHECKOUT_KEY).partition("\0")[0]
    if not named:
        return here
    place = Path(named, printed(here, "rev-parse", "--show-prefix").removesuffix("\n"))
    return place if place.is_dir() else Path(named)


def find_repository(here: Path) -> tuple[Path, Path] | None:
    """Return the top of the checkout and git's common folder, or None outside git."""
    try:
        answer = rev_parse(here, "--is-inside-work-tree", "--git-common-dir", "--show-cdup")
    except RegistryError as error:
        # A guess could start a second registry, which would have none of the first one's limits.
        raise _unknown(str(error)) from error
    if answer is None:
        return None
    is_in_checkout, _, common = answer.partition("\n")
    if is_in_checkout == "true":
        common, _, way_up = common.rpartition("\n")
    else:  # git may add the path of a checkout that is elsewhere
        common, way_up = common.partition("\n")[0], ""
    return (here / way_up).resolve(), (here / common).resolve()


def _own_parents(here: Path) -> list[Path]:
    """The folders above that can be one project: not a home, another user's, or one like /tmp."""
    home, found = Path(os.path.expanduser("~")).resolve(), []  # noqa: PTH111 (Path's can raise)
    for parent in here.parents[:-1]:
        info = parent.stat()
        if (
            home.is_relative_to(parent)
            or info.st_uid != os.geteuid()
            or info.st_mode & stat.S_IWOTH
        ):
            break
        found.append(parent)
    return found


def _unknown(cause: str) -> RegistryError:
    return RegistryError(
        f"cannot tell where the default registry is: {cause}. "
        "Put that right, or name the registry with --registry-dir or $MAM_REGISTRY_DIR"
    )
