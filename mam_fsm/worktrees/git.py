"""Running git in one folder."""

import math
import os
import threading
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import attrs

from mam_fsm.agents import process
from mam_fsm.errors import BadInput
from mam_fsm.registry import passwords
from mam_fsm.text import fit

#: A hook of the user's, or an outer git, may have set these, and they would redirect every command.
REDIRECTS: Mapping[str, None] = dict.fromkeys(
    (
        *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_CONFIG"),
        *("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_QUARANTINE_PATH"),
        *("GIT_NAMESPACE", "GIT_PREFIX", "GIT_SHALLOW_FILE", "GIT_GRAFT_FILE"),
    )
)
# With no upkeep and no monitor, git leaves no process behind.
# Protocol 2 lets a commit be fetched by its hash.
# A reftable has one lock for all refs, which the user's own git may hold for a moment.
_SETTINGS = (
    *("gc.auto=0", "maintenance.auto=false", "core.fsmonitor=false"),
    *("core.quotePath=false", "protocol.version=2", "submodule.recurse=false"),
    "reftable.lockTimeout=3000",
)
_NO_HOOKS = "core.hooksPath=/dev/null"


class GitFailed(BadInput):
    """A git command failed. The message has what it printed."""


def output_of(ran: process.Finished) -> str:
    return fit(passwords.hidden(ran.stdout + ran.stderr).strip(), 16 * 1024)


def literal(paths: Iterable[str]) -> list[str]:
    """Return pathspecs that mean just these paths, from the top of the repository."""
    return [f":(top,literal){path}" for path in paths]


@attrs.frozen
class Git:
    """Git in `folder`, with the variables `env` changed. A command ends once `stop` is set."""

    folder: Path
    env: Mapping[str, str | None] = attrs.Factory(dict)
    stop: threading.Event = attrs.Factory(threading.Event)

    def at(self, folder: Path) -> "Git":
        return attrs.evolve(self, folder=folder)

    def with_env(self, **env: str | None) -> "Git":
        return attrs.evolve(self, env={**self.env, **env})

    def run(
        self, *args: str, stdin: str = "", hooks: bool = False, seconds: float = math.inf
    ) -> process.Finished:
        """Run a command for at most so many seconds, with the repository's hooks or with none."""
        settings = _SETTINGS if hooks else (*_SETTINGS, _NO_HOOKS)
        argv = ["git", *(word for setting in settings for word in ("-c", setting)), *args]
        env = {**REDIRECTS, "GIT_TERMINAL_PROMPT": "0", **self.env}
        end, stdout = time.monotonic() + seconds, bytearray()
        started = process.Process(argv, stdin=stdin, cwd=self.folder, env=env)
        ran = started.wait(self.stop, lambda: time.monotonic() > end, stdout.extend)
        # A process's own text is cut, and has no NUL. Lists of paths must be exact.
        return attrs.evolve(ran, stdout=os.fsdecode(bytes(stdout)))

    def __call__(self, *args: str, stdin: str = "", hooks: bool = False) -> str:
        """Return what a command prints, or raise `GitFailed`."""
        return _printed(args[0], self.run(*args, stdin=stdin, hooks=hooks))

    def answer(self, *args: str) -> str | None:
        """Return what a command prints, or None if it says no. A killed one has said nothing."""
        ran = self.run(*args)
        return None if 0 < ran.status <= 128 else _printed(args[0], ran)

    def listed(self, command: str, *args: str) -> list[str]:
        """Return the items that a command prints with `-z`."""
        return self(command, "-z", *args).split("\0")[:-1]

    def commit_of(self, name: str) -> str | None:
        return self.answer("rev-parse", "--verify", "-q", "--end-of-options", f"{name}^{{commit}}")

    def descends(self, commit: str, ancestor: str) -> bool:
        return self.answer("merge-base", "--is-ancestor", ancestor, commit) is not None

    def fetch(self, source: Path, *commits: str) -> None:
        """Copy commits from another folder's repository, and change no ref."""
        alone = ("--no-write-fetch-head", "--no-tags", "--no-recurse-submodules")
        self.with_env(GIT_ALLOW_PROTOCOL="file")("fetch", *alone, "--", str(source), *commits)

    @cached_property
    def git_dir(self) -> Path:
        """Where git keeps this folder's index and `HEAD`."""
        return self.folder / self("rev-parse", "--git-dir")

    @cached_property
    def common_dir(self) -> Path:
        """Where git keeps the refs and rules, which a repository's linked worktrees share."""
        return self.folder / self("rev-parse", "--git-common-dir")

    def hooks_dir(self) -> Path:
        """This is asked each time, since set-up may change `core.hooksPath`."""
        return self.folder / self("rev-parse", "--git-path", "hooks", hooks=True)


def _printed(command: str, ran: process.Finished) -> str:
    if ran.status != 0:
        words = f"git {command} {process.ending(ran.status)}:\n{output_of(ran)}"
        raise GitFailed(words.rstrip(":\n"))
    return ran.stdout.removesuffix("\n")
