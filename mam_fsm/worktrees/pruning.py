"""Removing an ended job's folders, unless they hold the last copy of something."""

from contextlib import suppress
from pathlib import Path

from mam_fsm.registry.rows import Row, read_data
from mam_fsm.worktrees import cloning
from mam_fsm.worktrees.folder import Folder
from mam_fsm.worktrees.git import Git, GitFailed
from mam_fsm.worktrees.job import has_worktree


def folder_of(row: Row) -> Path | None:
    """Return a job's own folder, if it is on this host. A retry first has the last try's data."""
    data = read_data(row)
    path = Path(data["worktree"]) if has_worktree(data) else None
    return path if path and path.name == row.id and path.is_dir() else None


def last_copies(path: Path) -> list[str]:
    """Say what would be lost with a job's folder."""
    git = Git(path, {"GIT_CEILING_DIRECTORIES": str(path.parent)})
    try:
        checkout = git.answer("config", cloning.CHECKOUT_KEY)
        return Folder(git, git.at(Path(checkout or path))).last_copies()
    except GitFailed:
        return ["files that git cannot read"]


def remove(path: Path) -> None:
    """Remove a job's folders. Its branch stays."""
    if (path / ".git").is_file():  # a linked worktree, which the user's repository has a record of
        Git(path)("worktree", "remove", "--force", "--force", "--", str(path))
    second = path.parent / ".checks" / path.name
    for folder in (path, second):
        cloning.remove(folder)
    for parent in (second.parent, path.parent):
        with suppress(OSError):
            parent.rmdir()
