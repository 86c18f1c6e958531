"""One `work` process on the stage: `python owner.py [BUG]`, where BUG is one to plant."""

import os
import sys
from pathlib import Path

from mam_fsm import CommandAgent, Registry, work
from mam_fsm.worktrees import cloning, folder, job, recipe

ACT = str(Path(__file__).with_name("act"))


def check_the_folder():
    recipe.Recipe.fresh_folder = lambda self, user, path, commit: (
        own if (own := self.checkout.root / path.name).exists() else self.checkout.top
    )


def forget_needs():
    job.needed_commits = lambda *_: {}


def protect_nothing():
    recipe.Recipe.protected_changes = lambda *_: []


def overlook_submodules():
    folder.Folder._work_in_submodules = lambda *_: []
    check_the_folder()


def share_the_repository():
    clone = cloning.clone

    def linked(user, path, commit, branch=None):
        if branch is None:
            return clone(user, path, commit)
        user("worktree", "add", "--detach", str(path), commit)
        return user.at(path)

    cloning.clone = linked


def clean_before_each_turn():
    opened = job.JobWorktree.open

    def open_and_clean(self):
        place = opened(self)
        self._git("clean", "-fdx", "ignored")
        return place

    job.JobWorktree.open = open_and_clean


def keep_stale_locks():
    folder.Folder.remove_stale_locks = lambda self: None


if __name__ == "__main__":
    for bug in sys.argv[1:]:
        globals()[bug]()
    os.environ["OWNER_PID"] = str(os.getpid())
    with Registry(Path(os.environ["STAGE"], "registry")) as reg:
        work(
            reg,
            workers=[CommandAgent([ACT, "worker"])],
            reviewers=[CommandAgent([ACT, "reviewer"])],
            validate=[["./check"], [ACT, "validator"]],
            setup=["./prepare"],
            worktree=True,
        )
