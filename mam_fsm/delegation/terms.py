"""A job's terms: where it may be run, and with how many checks. Its memo keeps them.

made_in  its repository, as `repository.describe` gives it. `Registry.create` knows no git, and
         stores only the `host` and the `folder`
checks   how many validators and reviewers it was first run with, and whether in a worktree
"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mam_fsm.delegation.team import Team
from mam_fsm.errors import BadInput, JobFinished, JobNotFound, StaleVersion
from mam_fsm.registry import changes
from mam_fsm.registry.core import Core
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row, read_memo
from mam_fsm.text import counted, one_line
from mam_fsm.worktrees import repository

_WAY_OUT = "give those, or cancel it and use `retry --forget-checks`"


def for_new_job(team: Team | None = None) -> dict[str, Any]:
    """Return the memo of a job that is made here, for this team or for any."""
    made_in = next(filter(None, map(repository.describe, _folders(team))), None)
    terms = {"made_in": made_in, "checks": team and _checks(team)}
    return {key: value for key, value in terms.items() if value}


def _folders(team: Team | None) -> Iterator[Path]:
    """A worker may have a folder of its own, and a job of either repository is meant for it."""
    if team and (folder := team.worker_base.folder()):
        yield folder
    with suppress(FileNotFoundError):
        yield Path.cwd()


def _checks(team: Team) -> dict[str, int]:
    counts = {
        "validator": len(team.validator.commands) if team.validator else 0,
        "reviewer": len(team.reviewers),
        "worktree": int(team.worktrees is not None),
    }
    return {check: count for check, count in counts.items() if count}


def refuse_new_id(core: Core, id: str, problem: str | None) -> None:
    """Raise the problem with an id's branch or folder, unless those may be a stored job's own."""
    if problem:
        try:
            core.current(id)
        except JobNotFound:
            raise BadInput(f"cannot create job {id}: {problem}") from None


def remember_checks(ownership: Ownership, team: Team) -> None:
    """Store the team's checks, unless an earlier runner of the job has stored its own."""
    while _checks(team) and "checks" not in read_memo(row := ownership.row):
        with suppress(JobFinished, StaleVersion):
            held = (ownership.token, row.version)
            ownership.core.change(row.id, changes.amend, *held, {}, {"checks": _checks(team)})
        if ownership.refresh().version == row.version:
            return


def why_too_few_checks(row: Row, team: Team) -> str | None:
    ours, first = _checks(team), read_memo(row).get("checks", {})
    lacking = [
        counted(count, check) for check, count in first.items() if ours.get(check, 0) < count
    ]
    return f"it was first run with {' and '.join(lacking)}; {_WAY_OUT}" if lacking else None


def why_elsewhere(row: Row, team: Team) -> str | None:
    """Say which other repository a job belongs to."""
    made_in = read_memo(row).get("made_in")
    if made_in and not made_in.get("commits"):
        is_here = made_in["host"] == socket.gethostname()
        made_in = repository.describe(Path(made_in["folder"])) if is_here else None
    if not made_in or any(repository.is_same(made_in, folder) for folder in _folders(team)):
        return None
    where = one_line(f"{made_in['folder']} on {made_in['host']}", 300)
    return f"it was created in the repository {where}; run it there, or in a clone"
