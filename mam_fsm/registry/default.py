"""Where the registry is when nobody names one: one to a project, and out of `git clean`'s reach."""

import os
import stat
from pathlib import Path

from mam_fsm.errors import RegistryError
from mam_fsm.registry.sqlite.git import rev_parse

#: The folder's name outside git, and in a checkout where it exists already.
IN_PROJECT = ".mam-fsm"
#: The folder's name in git's common folder, which all of a repository's worktrees share.
IN_GIT = "mam-fsm"


def folder() -> Path:
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise _unknown("the current folder has been deleted") from None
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
