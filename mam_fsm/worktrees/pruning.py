"""Removing an ended job's folders, unless they hold the last copy of something."""

import logging
from contextlib import suppress
from pathlib import Path

from mam_fsm.errors import BadInput
from mam_fsm.registry.location import CHECKOUT_KEY
from mam_fsm.worktrees import cloning
from mam_fsm.worktrees.checkout import second_folder_of
from mam_fsm.worktrees.folder import Folder, named
from mam_fsm.worktrees.git import Git

logger = logging.getLogger("mam_fsm")


def why_keep(path: Path) -> str | None:
    """Say what would be lost with a job's folder, if anything would."""
    git = Git(path, {"GIT_CEILING_DIRECTORIES": str(path.parent)})
    try:
        checkout = git.answer("config", CHECKOUT_KEY)
        lost = Folder(git, git.at(Path(checkout or path))).last_copies()
    except BadInput:
        lost = ["files that git cannot read"]
    return f"which holds the last copy of {named(lost)}; --force removes it" if lost else None


def remove(path: Path) -> None:
    """Remove a job's folders, or say what is left. Its branch stays."""
    if (path / ".git").is_file():  # a linked worktree, which the user's repository has a record of
        with suppress(BadInput):
            Git(path)("worktree", "remove", "--force", "--force", "--", str(path))
    for folder in (second_folder_of(path), path):
        try:
            cloning.remove(folder)
        except OSError as error:
            logger.warning("cannot remove all of %s, so remove it by hand: %s", folder, error)
        with suppress(OSError):
            folder.parent.rmdir()
