"""Clients that `work` in worktrees of one repository, which tests/invariant/checker.py judges."""

import os
import sys

from mam_fsm import Report, unattended_lifecycle, work
from tests.chaos.clients import Client
from tests.invariant.checker import Checker, git
from tests.invariant.stage import commit, write

#: It fails on a `.bad` file, and on a `.needs` file that names a missing file.
CHECK = """#!/bin/sh
for bad in work/*.bad; do [ ! -e "$bad" ] || exit 1; done
for need in $(cat work/*.needs 2>/dev/null); do [ -e "$need" ] || exit 1; done
"""
SPEC = unattended_lifecycle(takeovers=20)


def new_checkout(folder):
    """Make a user's repository with uncommitted work, and return the checker that watches it."""
    app = folder / "app"
    git(folder, "init", "-q", "--template=", "-b", "main", app)
    git(app, "config", "user.name", "User")
    git(app, "config", "user.email", "user@example.invalid")
    for name, text in {"check": CHECK, ".gitignore": "ignored/\n", "work/README": "1\n"}.items():
        write(app / name, text)
    commit(app, "Start")
    write(app / "work/README", "the user's\n")
    return Checker(app, folder / "app.mam-worktrees", [["./check"]], ["check"])


class WorktreeClient(Client):
    def __init__(self, setup, diary, seed, checkout):
        super().__init__(setup, diary, seed)
        os.chdir(checkout)
        sys.addaudithook(self._note_program)

    def _note_program(self, event, _):
        """Kills are paced by the diary, so these entries spread them over git's commands."""
        if event == "subprocess.Popen":
            self.diary.write("calls", call="a program")

    def actions(self):
        return {self.work_on_the_queue: 1}

    def work_on_the_queue(self):
        self._fill_the_queue()
        work(
            self.reg,
            workers=[self._worker],
            reviewers=[self._reviewer],
            validate=["./check"],
            worktree=True,
            until_idle=True,
            on_end=self._fill_the_queue,
        )

    def _fill_the_queue(self, ended=None):
        jobs = self.ask("list", lambda: self.reg.jobs(limit=8, newest_first=True))
        if sum(not (job.outcome or job.owned) for job in jobs) < 3:
            sound = [job.id for job in jobs if job.outcome in (None, "success")]
            needs = self.dice.sample(sound, min(len(sound), self.dice.choice([0, 0, 1, 2])))
            self.ask("create", lambda: self.reg.create(SPEC, data={"task": "Work"}, needs=needs))

    def _begin(self, turn):
        return self.note_turn(turn, f"{turn.job_id}: {turn.role} in round {turn.round}")

    def _worker(self, turn):
        name, folder = self._begin(turn), turn.folder
        for path in (*folder.glob("work/*.bad"), *folder.glob("work/*.needs")):
            path.unlink()
        write(folder / f"work/{name}", name)
        self.diary.write("made", text=name)
        match self.dice.randrange(8):
            case 0:
                write(folder / f"work/{name}.bad", "")
            case 1 | 2:  # the check passes in this folder, and in no clone
                write(folder / f"ignored/{name}", "")
                write(folder / f"work/{name}.needs", f"ignored/{name}")
        return Report("done", name)

    def _reviewer(self, turn):
        answer = self._begin(turn)
        write(turn.folder / "work/late.bad", "")  # what a reviewer changes is thrown away
        return Report(self.dice.choice(["approve"] * 7 + ["revise"]), answer)
