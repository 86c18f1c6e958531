"""A user's repository, and agents that are shell scripts."""

import subprocess
from pathlib import Path

from mam_fsm import Report
from mam_fsm.agents import process


def sh(script, cwd=".", env=None):
    return subprocess.check_output(["sh", "-ec", script], cwd=cwd, env=env, text=True).strip()


def new_repository(folder, script):
    folder.mkdir()
    identity = "git config user.name Test; git config user.email test@example.invalid"
    sh(f"git init -q -b main; {identity}; {script}; git add .; git commit -qm Start", folder)
    return folder


def commit(script):
    """Commit what a script does in the user's checkout."""
    sh(f"{script}; git add -A; git commit -qm More")


def hook(name, script, folder=".git/hooks"):
    path = Path(folder, name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script if script.startswith("#!") else f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def add_submodule(folder):
    new_repository(folder, "echo lib >lib.txt")
    commit(f"git -c protocol.file.allow=always submodule -q add '{folder}' lib")


def changed(job):
    """The paths that a completed job's branch changes."""
    assert job.outcome == "success", (job.reason, job.detail)
    assert sh(f"git rev-parse {job.data['branch']}") == job.data["commit"]
    return sh(f"git diff -z --name-only {job.data['base']} {job.data['commit']}").split("\0")[:-1]


def users_state():
    """All of the user's that no job may change."""
    refs = "git for-each-ref | grep -v refs/heads/mam/"
    return sh(f"git status -sb; git diff HEAD; git stash list; git config --local -l; {refs}")


class Shell:
    """An agent that runs one script in each turn, and the last again once they run out."""

    def __init__(self, *scripts, verdicts=()):
        self.scripts, self.verdicts = scripts, list(verdicts)
        self.prompts, self.printed = [], []

    def __call__(self, turn):
        script = self.scripts[min(len(self.prompts), len(self.scripts) - 1)]
        self.prompts.append(turn.prompt)
        self.printed.append(sh(script, turn.folder, process.environment(turn.variables())))
        usual = "done" if turn.role == "worker" else "approve"
        return Report(self.verdicts.pop(0) if self.verdicts else usual, self.printed[-1])
