"""The names of a job's folder and branch, for pruning the job and for naming its retry."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mam_fsm.registry import rows
from mam_fsm.registry.location import in_users_checkout
from mam_fsm.registry.rows import DamagedJob, Row, read_data
from mam_fsm.registry.sqlite.git import printed
from mam_fsm.registry.store import Tx

#: The jobs' folders go beside the checkout: inside it, its tools would find every file twice.
SUFFIX = ".mam-worktrees"


def branch_of(id: str) -> str:
    return f"mam/{id}"


def has_worktree(data: Mapping[str, object]) -> bool:
    """Say whether a job's data names a folder of ours. The same keys may be a user's own."""
    path = Path(str(data.get("worktree")))
    return path.parent.name.endswith(SUFFIX) and data.get("branch") == branch_of(path.name)


def named_by(row: Row) -> Path | None:
    """Return the folder in a job's data. A retry's data may name an earlier try's folder."""
    with suppress(DamagedJob):
        if SUFFIX in str(row.data) and has_worktree(data := read_data(row)):
            return Path(data["worktree"])
    return None


def left_to(tx: Tx, row: Row) -> Path | None:
    """Return the folder that goes with a job: the one that it names, unless another job does."""
    if (folder := named_by(row)) is None:
        return None
    others = rows.select(tx, "id IN (?, ?) AND seq <> ?", folder.name, row.retried_as, row.seq)
    return None if folder in map(named_by, others) else folder


def ids_in_use(row: Row) -> set[str]:
    """Return the ids that have a branch or a folder, where a job has run or else here."""
    ids, place = set(), Path()
    if folder := named_by(row):
        ids = {path.name for path in folder.parent.glob("*")}
        place = folder if folder.is_dir() else Path(str(folder.parent).removesuffix(SUFFIX))
    elif "task" not in read_data(row):
        return ids
    branches = ("for-each-ref", "--format=%(refname:lstrip=3)", f"refs/heads/{branch_of('')}")
    with suppress(FileNotFoundError):  # the current folder has been deleted
        ids |= {*printed(in_users_checkout(place.absolute()), *branches).split()}
    return ids
