"""A user's repository in mid-work, with two `work` processes whose agents follow plans."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from mam_fsm import Registry, unattended_lifecycle
from tests.invariant.checker import Checker, git, require
from tests.support import cli, until

HERE = Path(__file__).parent
CHECK = """#!/bin/sh
[ -e prepared ] && [ -e lib/library ] || exit 1
[ "$(find files -type f | wc -l)" -eq {files} ] || exit 1
for bad in work/*.bad; do [ ! -e "$bad" ] || exit 1; done
for need in $(cat work/*.needs 2>/dev/null); do [ -e "$need" ] || exit 1; done
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    if text.startswith("#!"):
        path.chmod(0o755)


def commit(folder, message):
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", message, "--no-verify")


class Stage(ExitStack):
    """`hooks` is the folder of the user's hooks, and `bug` names one in owner.py."""

    def __init__(self, root, monkeypatch, files=3, hooks=".git/hooks", bug=None, config=""):
        super().__init__()
        self.root, self.app, self._bug = root, root / "app", bug
        self.folders = root / "app.mam-worktrees"
        write(root / "gitconfig", f"[user]\nname = User\nemail = user@example.invalid\n{config}")
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(root / "gitconfig"))
        monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        monkeypatch.setenv("STAGE", str(root))
        (root / "plans").mkdir()
        self._make_repository(files)
        self._leave_work_in_progress()
        monkeypatch.chdir(self.app)  # a job remembers the repository that it was created in
        write(self.app / hooks / "pre-commit", f"#!/bin/sh\nexec '{HERE}/act' hook\n")
        if hooks != ".git/hooks":
            git(self.app, "config", "core.hooksPath", hooks)
        self.checker = Checker(self.app, self.folders, [["./prepare"], ["./check"]], ["check"])
        self.reg = self.enter_context(Registry(root / "registry"))
        self._owners, self.deaths = [], 0
        self.callback(self.stop)

    def _make_repository(self, files):
        for name in ("lib", "app"):
            git(self.root, "init", "-q", "--template=", "-b", "main", name)
        write(self.root / "lib/library", "library\n")
        commit(self.root / "lib", "Start")
        for n in range(files):
            write(self.app / f"files/{n // 100:02}/{n}", f"file {n}\n")
        write(self.app / "check", CHECK.format(files=files))
        write(self.app / "prepare", "#!/bin/sh\necho >prepared\n")
        write(self.app / ".gitignore", "ignored/\n.venv/\n.husky/\n")
        for name in ("shared", "notes", "work/README"):
            write(self.app / name, "first\n")
        git(self.app, "submodule", "add", self.root / "lib", "lib")
        commit(self.app, "Start")

    def _leave_work_in_progress(self):
        git(self.app, "branch", "spike")
        write(self.app / "notes", "stashed\n")
        git(self.app, "stash", "-m", "the user's")
        write(self.app / "staged", "staged\n")
        git(self.app, "add", "staged")
        for name in ("files/00/0", "prepared", ".venv/python"):
            write(self.app / name, "the user's\n")

    def create(self, id, needs=(), **plans):
        """Queue a job. `plans` gives each role its acts, which are named in `act`."""
        for role, acts in plans.items():
            write(self.root / f"plans/{id}.{role}", "".join(f"{act}\n" for act in acts))
        self.reg.create(unattended_lifecycle(takeovers=9), id, {"task": f"Do {id}"}, needs=needs)

    def set_trap(self, number, git_too, pattern=".", events=0, path=None):
        """Kill the owner inside its nth git command that matches `pattern`. See trap.py."""
        kill = {"git_too": git_too, "events": events, "path": path and str(path)}
        write(self.root / "kill", json.dumps(kill))
        write(self.root / "trap", f"{number} {pattern}\n")

    def lines(self, name):
        return (self.root / name).read_text().splitlines() if (self.root / name).exists() else []

    def _start_owner(self):
        env = os.environ | {"PYTHON": sys.executable, "REAL_GIT": shutil.which("git")}
        env["PATH"] = f"{HERE / 'bin'}{os.pathsep}{env['PATH']}"
        argv = [sys.executable, "-P", HERE / "owner.py", *filter(None, [self._bug])]
        return subprocess.Popen(argv, cwd=self.app, env=env, stdin=subprocess.DEVNULL)

    def run(self, owners=2):
        self.work_until_idle(owners)
        self.check()

    def work_until_idle(self, owners=2):
        """Keep so many `work` processes going until every job has ended."""

        def is_over():
            for owner in [owner for owner in self._owners if owner.poll() is not None]:
                assert owner.returncode == -signal.SIGKILL
                self._owners.remove(owner)
                self.deaths += 1
            if not self.reg.jobs(live=True):
                return True
            self._owners += [self._start_owner() for _ in range(owners - len(self._owners))]
            time.sleep(0.05)  # a night takes seconds, and each look costs CPU time
            return False

        until(is_over, timeout=170)

    def stop(self):
        while self._owners:
            with self._owners.pop() as owner:
                owner.kill()
        for group in self.lines("left"):
            with suppress(ProcessLookupError):
                os.killpg(int(group), signal.SIGKILL)

    def check(self):
        assert not self.lines("unknown")
        keys = ("id", "state", "outcome", "needs", "data")
        jobs = [{key: getattr(job, key) for key in keys} for job in self.reg.jobs()]
        self.checker.check(jobs, [f"{line}\n" for line in self.lines("made")])

    def require_completed(self, id):
        """An honest job completes, with all that its worker made, and with no check's litter."""
        job = self.reg.get(id)
        require(job.state == "completed", "honest", f"job {id}: {job.reason}: {job.detail}")
        names = git(self.app, "ls-tree", "-r", "--name-only", f"mam/{id}").splitlines()
        made = {line.removeprefix("made as ") for line in self.lines("made")}
        lost = {name for name in made if name.startswith(f"work/{id}-")} - {*names}
        require(not lost, "honest", f"the commit of job {id} lacks {lost}")
        litter = {".env", ".venv", "prepared", "work/late.bad", "staged", "ignored"} & {*names}
        require(not litter, "litter", f"the commit of job {id} has {litter}")

    def write_by_hand(self, folder, name):
        write(folder / name, f"made as {name}\n")
        with (self.root / "made").open("a") as made:
            made.write(f"made as {name}\n")

    def prune(self):
        self.stop()
        done = cli("--registry-dir", self.reg.location, "prune", "--older-than", "0s", cwd=self.app)
        assert done.returncode == 0, done.stderr
