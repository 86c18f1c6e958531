"""A folder and a branch for each job, and a success that is a checked commit."""

from mam_fsm.worktrees.recipe import WorktreeOptions
from mam_fsm.worktrees.worktrees import Change, Worktrees

__all__ = ["Change", "WorktreeOptions", "Worktrees"]
