"""Telling what set-up and tools have made in a job's folder from a worker's or a person's work."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from mam_fsm.agents import reports
from mam_fsm.worktrees import cloning
from mam_fsm.worktrees.git import Git

#: Among git's own files: the untracked paths that set-up left. Its time is when set-up ended.
_LIST = "mam-fsm-setup"
#: Files and folders that their tools make again.
_CACHES = (
    *("__pycache__", "*.pyc", "*.egg-info", ".venv", ".tox", ".nox", ".hypothesis", ".coverage"),
    *(".pytest_cache", ".mypy_cache", ".ruff_cache", "node_modules", ".eslintcache", ".turbo"),
    *(".gradle", ".DS_Store", reports.FOLDER),
)
#: A folder that holds one of these is a cache too, whatever its name.
_CACHE_MARKERS = ("pyvenv.cfg", "CACHEDIR.TAG")


def record(git: Git, untracked: Iterable[str]) -> None:
    """Have git ignore what set-up left. A cache counts whole, since tools go on adding to it."""
    caches = {path: _cache_around(git.folder, path) for path in untracked}
    # A folder that holds committed files is the project's, whatever its name.
    files = git.listed("ls-files") if any(caches.values()) else []
    tracked = {str(folder) for file in files for folder in PurePosixPath(file).parents}
    made = sorted(
        {cache if cache and cache not in tracked else path for path, cache in caches.items()}
    )
    cloning.ignore(git, made)
    (git.git_dir / _LIST).write_bytes(os.fsencode("\0".join(made)))


def paths(git: Git) -> list[str]:
    return _read(git)[0]


def others_among(git: Git, ignored: Iterable[str]) -> Iterator[str]:
    """Yield the ignored paths that are neither caches, nor just as set-up left them."""
    made, ended_at = _read(git)
    known = {PurePosixPath(path) for path in made}
    for path in ignored:
        if _cache_around(git.folder, path):
            continue
        is_setups = not known.isdisjoint(_way_to(path))
        if not is_setups or _is_written_since(git.folder / path, ended_at):
            yield path


def _read(git: Git) -> tuple[list[str], int]:
    file = git.git_dir / _LIST
    if not file.exists():
        return [], 0
    return [*filter(None, os.fsdecode(file.read_bytes()).split("\0"))], file.stat().st_mtime_ns


def _way_to(path: str) -> list[PurePosixPath]:
    """Return `a`, `a/b` and `a/b/c` for `a/b/c`."""
    return [*reversed(PurePosixPath(path).parents[:-1]), PurePosixPath(path)]


def _cache_around(top: Path, path: str) -> str | None:
    return next((str(step) for step in _way_to(path) if _is_cache(top / step)), None)


def _is_cache(path: Path) -> bool:
    is_marked = any(os.path.lexists(path / marker) for marker in _CACHE_MARKERS)
    return is_marked or any(map(path.match, _CACHES))


def _is_written_since(path: Path, time_ns: int) -> bool:
    if _is_cache(path):
        return False
    if path.is_dir() and not path.is_symlink():
        return any(_is_written_since(inner, time_ns) for inner in path.glob("*"))
    return os.path.lexists(path) and path.lstat().st_mtime_ns > time_ns
