"""Reading the JSON and TOML files that users write, and writing private files."""

import fcntl
import io
import os
import pwd
import re
import stat
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from mam_fsm.errors import BadInput
from mam_fsm.text import MIB, suggest

StrPath = str | os.PathLike[str]


def read_text(path: StrPath, limit: int = 16 * MIB) -> str:
    """Return a file's text, as `read_stream` does. A file of over `limit` bytes is refused."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise BadInput(f"{path!r:.80} is not the path of a file")
    try:
        with Path(path).open("rb") as file:
            return read_stream(file, str(path), limit)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def read_stream(stream: BinaryIO, name: str, limit: int) -> str:
    """Return at most `limit` bytes of UTF-8 as text, without a BOM and with line endings as LF."""
    raw = stream.read(limit + 1)
    if len(raw) > limit:
        raise BadInput(f"{name} is too large: the limit is {limit / MIB:g} MiB")
    try:
        return io.TextIOWrapper(io.BytesIO(raw), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise BadInput(f"{name} is not UTF-8 text; save it as UTF-8") from error


def read_document(path: StrPath, limit: int = 16 * MIB) -> dict[str, Any]:
    """Return the table in a `.toml` file, or the JSON object in any other."""
    return parse_document(read_text(path, limit), str(path))


def parse_document(text: str, name: str) -> dict[str, Any]:
    """Read text as TOML if its name ends in `.toml`, and else as a JSON object."""
    import tomllib

    kind = "TOML" if Path(name).suffix.lower() == ".toml" else "JSON"
    try:
        document = tomllib.loads(text) if kind == "TOML" else orjson.loads(text)
    except (ValueError, RecursionError) as error:
        # The character may be one that no editor shows, such as a no-break space.
        place, found = re.search(r"at line (\d+), column (\d+)\)$", str(error)), ""
        if place and (char := text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]):
            found = f", where it has {char!a}"
        raise BadInput(f"{name} is not valid {kind}: {error}{found}") from error
    if not isinstance(document, dict):
        raise BadInput(f"{name} must hold a JSON object, not {type(document).__name__}")
    return document


def check_keys(keys: Iterable[object], known: Collection[str], where: str) -> None:
    """Refuse a key that is not known, suggesting the right one."""
    for key in keys:
        if key not in known:
            raise BadInput(f'{where}: unknown key "{key}"; {suggest(key, known)}')


def replace_file(path: Path, *content: bytes, durable: bool = True) -> None:
    """Give readers the old content or the new, never a part. Writers must hold a lock."""
    # One name for the draft, so that killed writers leave one stray file at most.
    draft = path.with_name(f".{path.name}.tmp")
    with open(draft, "wb", opener=open_private) as file:
        file.writelines(content)
        if durable:
            file.flush()
            sync(file.fileno())
    draft.replace(path)
    if durable:
        sync_folder(path.parent)


def sync(fd: int) -> None:
    """Make a file's content survive a power cut."""
    os.fsync(fd)
    if sys.platform == "darwin":
        # There fsync stops at the drive's cache. Network folders have no way past it.
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        sync(fd)
    finally:
        os.close(fd)


def is_shared(folder: Path) -> bool:
    """Say whether a group may write in a folder on purpose, and not just by a umask of 002."""
    info = folder.stat()
    if not info.st_mode & stat.S_IWGRP:
        return False
    if info.st_mode & stat.S_ISGID:
        return True
    try:
        owners_group = pwd.getpwuid(info.st_uid).pw_gid
    except KeyError:  # a container's user often has no name
        owners_group = os.getegid() if info.st_uid == os.geteuid() else info.st_uid
    return info.st_gid != owners_group and not info.st_mode & stat.S_IWOTH


def restrict(path: Path) -> None:
    """Let only its owner use a file or folder of ours, and in a shared folder the group too."""
    with suppress(OSError):  # it is missing, or its file system is read-only or has no modes
        info = path.lstat()
        is_plain = stat.S_ISREG(info.st_mode) or stat.S_ISDIR(info.st_mode)
        if not is_plain or info.st_uid != os.geteuid():
            return
        mode = info.st_mode & (stat.S_IRWXU | stat.S_ISGID)
        if is_shared(path.parent):
            with suppress(PermissionError):  # the folder's owner need not be in its group
                if info.st_gid != (group := path.parent.stat().st_gid):
                    os.chown(path, -1, group)
                mode |= (mode & stat.S_IRWXU) >> 3
        if mode != stat.S_IMODE(info.st_mode):
            path.chmod(mode)


def open_private(path: StrPath, flags: int) -> int:
    """An `opener` for `open`, for a file that strangers must at no moment be able to read."""
    fd = os.open(path, flags, 0o600)
    restrict(Path(path))
    return fd


def private_folder(folder: Path) -> None:
    """Create a folder that only its user can enter, and that git ignores.

    An existing folder is the user's, and is left alone, unless its name starts with `.mam-fsm`.
    A folder with such a name is open to the group if it is shared, or is in a shared folder.
    """
    is_ours = folder.name.startswith(".mam-fsm")
    try:
        folder.mkdir(mode=0o700, parents=True)
    except FileExistsError:
        if not is_ours or folder.is_symlink():
            return
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
        file.write("*\n")
    if is_ours and not is_shared(folder):
        restrict(folder)


def has_dot_git(folder: Path) -> bool:
    """Say whether a folder is the top of a checkout, without running git."""
    try:
        # Codex's sandbox can leave an empty `.git` in each folder that it may write, /tmp too.
        return any((folder / ".git").iterdir())
    except OSError:  # there is none, or it is a linked worktree's file, or we may not read it
        return os.path.lexists(folder / ".git")


def checkout_around(folder: Path) -> Path | None:
    """Return the top of the nearest checkout that holds a folder, without running git."""
    return next(filter(has_dot_git, (folder, *folder.parents)), None)
