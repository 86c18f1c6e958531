"""`Worktrees`: a job's folder, its commit, and the checks without which it cannot succeed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Unpack

import attrs

from mam_fsm.agents.validator import Commands
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.running.visit import AsyncVisit, Visit, state_of
from mam_fsm.text import fit
from mam_fsm.worktrees.git import Git
from mam_fsm.worktrees.job import JobWorktree
from mam_fsm.worktrees.recipe import Recipe, WorktreeOptions

_DIFF_LIMIT = 200_000


@attrs.frozen
class Change:
    """What a job's commit changes from its `base`: the `diff`, and the `deleted` files' names."""

    base: str
    diff: str
    deleted: tuple[str, ...]


class Worktrees:
    """Gives each job a folder and the branch `mam/<id>`, in the repository of the current folder.

    A handler calls `open`, asks its worker, and calls `commit`; a later one calls `check`. From
    `open` on, the job can succeed only while its last commit has passed `check`. The methods
    block: an `async def` handler calls them through `visit.call`.

    Args:
        validate: A command's words, or a list of commands, that the commit must pass.
        setup: The same, to prepare each folder. `$MAM_CHECKOUT` names the user's checkout.
        setup_timeout: The seconds that set-up may take.
        base: The ref that jobs start from; by default the branch that is checked out now.
        protect: Globs for the paths that no job may change; by default the validators' programs.
        commit_message: A template with `{task}`, which is its first line, and `{id}`.
        allow_no_change: Let a job succeed that has changed nothing.
    """

    def __init__(
        self, validate: Commands | None = None, **options: Unpack[WorktreeOptions]
    ) -> None:
        #: For the library's own use.
        self.recipe = Recipe(validate, options)

    def open(self, visit: Visit | AsyncVisit) -> Path:
        """Make the job's folder or find it, and return where this visit's agents now run."""
        with _as_fault("worktree_failed"):
            return JobWorktree(self.recipe, state_of(visit)).open()

    def commit(self, visit: Visit | AsyncVisit) -> None:
        """Commit the job's folder with the user's hooks, and move the job's branch there."""
        job = JobWorktree(self.recipe, state_of(visit))
        if not job.is_open:
            self.open(visit)
        with _as_fault("commit_failed"):
            job.commit()

    def check(self, visit: Visit | AsyncVisit, *, round: int | None = None) -> str | None:
        """Check the job's commit, and return the objection to it, if there is one.

        Set-up and the validators run in a second folder, which is made afresh at that commit. This
        visit's agents then run there too, and what they change is thrown away. `round` is as in
        `Visit.ask`.
        """
        job = JobWorktree(self.recipe, state_of(visit))
        if not job.memo.get("is_committed"):
            self.commit(visit)
        with _as_fault("worktree_failed"):
            return job.check(round)

    def change(self, visit: Visit | AsyncVisit) -> Change:
        """Return what the job's commit changes, as a reviewer needs it."""
        git, data = Git(self.recipe.checkout.top, stop=visit.stop), visit.job.data
        between = ("--no-ext-diff", "--no-color", data["base"], data["commit"], "--")
        with _as_fault("worktree_failed"):
            diff = fit(git("diff", "--irreversible-delete", *between), _DIFF_LIMIT)
            deleted = git.listed("diff", "--name-only", "--diff-filter=D", *between)
        return Change(data["base"], diff, tuple(deleted))


@contextmanager
def _as_fault(reason: str) -> Iterator[None]:
    try:
        yield
    except (BadInput, OSError) as error:
        raise AgentError(reason, str(error)) from error
