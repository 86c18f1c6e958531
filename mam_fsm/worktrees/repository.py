"""Telling whether two folders, perhaps on two hosts, are of the same git repository."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from mam_fsm import inside
from mam_fsm.registry.location import CHECKOUT_KEY
from mam_fsm.worktrees.git import Git

#: How many seconds git's answers are trusted for, by those who would otherwise ask at every poll.
_TRUSTED = 30
#: Finding the first commit of a long history takes seconds, and any old commit does as well.
_DEPTH = 1000


def period() -> int:
    """Return a number that changes when git's answers should be asked for again."""
    return int(time.monotonic() // _TRUSTED)


def describe(folder: Path) -> Mapping[str, Any] | None:
    """Return the `host`, `folder`, `remotes` and some `commits` of the repository around a folder.

    For a job's folder, that is the user's repository.
    """
    return _describe(folder, period())


@lru_cache(maxsize=256)
def _describe(folder: Path, _period: int) -> Mapping[str, Any] | None:
    if not (shutil.which("git") and os.access(folder, os.X_OK)):
        return None
    if not (top := Git(folder).answer("rev-parse", "--show-toplevel")):
        return None
    git = Git(Path(top))
    if (users := git.answer("config", "--local", CHECKOUT_KEY)) and users != top:
        return describe(Path(users))
    history = (git.answer("rev-list", "--first-parent", f"-{_DEPTH}", "HEAD", "--") or "").split()
    urls = (git.answer("config", "--local", "--get-regexp", r"^remote\..*\.url$") or "").split("\n")
    remotes = [_address(url.partition(" ")[2]) for url in urls if url]
    return {**inside.place(git.folder), "remotes": remotes, "commits": history[:1] + history[-1:]}


def _address(url: str) -> str:
    """Return one form for the ssh and https addresses of a repository, without any password."""
    bare = re.sub(r"^\w+://|\?.*", "", os.fsencode(url).decode(errors="replace"))
    bare = re.sub(r"^(?:.*@)?([^/:]+)(?::\d+/|:/?|/)", r"\1/", bare) if bare[:1] != "/" else bare
    return re.sub(r"/?(\.git)?/*$", "", bare)


def is_same(theirs: Mapping[str, Any], folder: Path) -> bool:
    """Say whether a folder is in the repository that was described, or in a clone of it."""
    if (ours := describe(folder)) is None:
        return False
    # A shallow clone may have none of the commits, and is known by where it was cloned from.
    return bool(
        (ours["host"], ours["folder"]) == (theirs["host"], theirs["folder"])
        or {*ours["remotes"]} & {*theirs["remotes"], theirs["folder"]}
        or ours["folder"] in theirs["remotes"]
        or any(_has(folder, commit, period()) for commit in reversed(theirs["commits"]))
    )


@lru_cache(maxsize=4096)
def _has(folder: Path, commit: str, _period: int) -> bool:
    return Git(folder).commit_of(commit) is not None
