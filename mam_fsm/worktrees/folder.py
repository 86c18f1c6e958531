"""What happens in a job's folder: merging, committing, and what must not be lost."""

import shlex
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import orjson

from mam_fsm.errors import AgentError
from mam_fsm.files import has_dot_git
from mam_fsm.text import abridged, one_line
from mam_fsm.worktrees import cloning, setup_files
from mam_fsm.worktrees.git import Git, GitFailed, literal, output_of


class Objection(Exception):
    """Why the work cannot pass as it is, in words that a worker can act on."""


class HookRefused(Objection):
    """One of the user's hooks has refused the commit."""


class Conflict(Exception):
    """A merge has conflicts in some files, and has been undone."""


def named(paths: Sequence[str]) -> str:
    return abridged([one_line(path) for path in paths])


@attrs.frozen
class Folder:
    """A job's folder. `git` runs at its top, and `user` at the top of the user's checkout."""

    git: Git
    user: Git

    def remove_stale_locks(self) -> None:
        """Call this only while no process of the job runs. Any lock is then a killed one's."""
        own = self.git.git_dir
        for lock in (*own.glob("*.lock"), *own.glob("ref*/**/*.lock")):
            lock.unlink()

    def merge_those_that_fit(self, commits: Mapping[str, str]) -> dict[str, str]:
        """Merge commits, given by name, and return those that conflict."""
        unmerged = {}
        for name, commit in commits.items():
            try:
                self._merge(name, commit)
            except Conflict:
                unmerged[name] = commit
        return unmerged

    def merge_all(self, commits: Iterable[tuple[str, str]], uncommitted: str | None) -> None:
        """Merge named commits, and stage a snapshot's changes on top, or raise `Conflict`.

        After a conflict, the snapshot's changes are back on the commit that they were made on.
        """
        try:
            for name, commit in commits:
                self._merge(name, commit)
            if uncommitted:
                self._reapply(uncommitted)
        except Conflict:
            if uncommitted:
                self.git("reset", "-q", "--hard", f"{uncommitted}^")
                self.git("read-tree", "-u", "--reset", uncommitted)
            raise

    def _merge(self, name: str, commit: str) -> None:
        """Merge a commit, or raise `Conflict`. A person can then merge it here by its name."""
        try:
            self.git("merge", "-q", "--ff", "--no-verify", "-m", f"Merge {name}", commit)
        except GitFailed as error:
            if not (files := self._unmerged()):
                raise
            self.git("merge", "--abort")
            self.git("branch", "--force", name, commit)
            raise Conflict(
                f"{name} conflicts with what came before, in {named(files)}. Run `git merge "
                f"{shlex.quote(name)}` in {self.git.folder}, resolve that, and retry the job."
            ) from error

    def snapshot(self) -> tuple[str, str | None]:
        """Return the folder's commit, and one for its uncommitted changes if it has any.

        No file, index or ref of the folder changes. A merge that is under way counts as committed.
        """
        head, merging = self.git("rev-parse", "HEAD"), self.git.commit_of("MERGE_HEAD")
        nested = self._nested_repositories(self._status())
        with tempfile.TemporaryDirectory() as scratch:
            git = self.git.with_env(GIT_INDEX_FILE=f"{scratch}/index")
            git("read-tree", head)
            self._stage(git, nested)
            tree = git("write-tree")
        if not merging and tree == git("rev-parse", "HEAD^{tree}"):
            return head, None
        parents = ("-p", head, "-p", merging) if merging else ("-p", head)
        made = git("commit-tree", *parents, "-m", "Keep an earlier try's uncommitted work", tree)
        return (made, None) if merging else (head, made)

    def _reapply(self, changes: str) -> None:
        try:
            self.git("cherry-pick", "--no-commit", changes)
        except GitFailed as error:
            if not (files := self._unmerged()):
                raise
            raise Conflict(
                f"the earlier try's uncommitted changes conflict with today's base, in "
                f"{named(files)}. Commit them in {self.git.folder}, and retry the job."
            ) from error

    def record_setup(self, has_run: bool) -> None:
        """Keep all that set-up has done out of the job's commits."""
        if has_run:
            self.git("checkout-index", "--all", "--force", "--index")
        status = self._status("--ignored=matching")
        setup_files.record(self.git, (path for path in status if status[path] in ("??", "!!")))

    def commit(self, message: str, start: str, seconds: float) -> None:
        """Commit all that can be, with the user's hooks, and raise `Objection` about the rest.

        `start` is the user's commit that the work began from.
        """
        end = time.monotonic() + seconds
        self._reveal_hidden_edits()
        status = self._status()
        self._refuse_unfinished_merge(status)
        nested = self._nested_repositories(status)
        self._stage(self.git, nested)
        self._refuse_conflict_markers(start)
        if self._has_something_to_commit():
            cloning.copy_hooks(self.user, self.git)
            try:
                self._commit_with_hooks(message, end)
            except HookRefused:
                # A formatter fixes files and refuses, so that its fixes are staged too.
                if self.git.answer("diff", "--quiet", "--ignore-submodules") is not None:
                    raise
                self._stage(self.git, nested)
                if self._has_something_to_commit():
                    self._commit_with_hooks(message, end)
        if problems := [*map(_NESTED.format, nested), *self._work_in_submodules(start)]:
            raise Objection("\n".join(problems))

    def _status(self, *options: str) -> dict[str, str]:
        """Return git's two letters for each path that differs from the commit."""
        everything = ("--untracked-files=all", "--ignore-submodules=none")
        entries = self.git.listed("status", "--porcelain", "--no-renames", *everything, *options)
        return {entry[3:]: entry[:2] for entry in entries}

    def _reveal_hidden_edits(self) -> None:
        """`status` and `add` pass over a file that is marked assume-unchanged or skip-worktree."""
        marked = [entry[2:] for entry in self.git.listed("ls-files", "-v") if entry[0] in "hsS"]
        if present := [path for path in marked if (self.git.folder / path).exists()]:
            for mark in ("--no-assume-unchanged", "--no-skip-worktree"):
                self.git("update-index", mark, "-z", "--stdin", stdin="\0".join(present))

    def _unmerged(self) -> list[str]:
        return self.git.listed("diff", "--name-only", "--diff-filter=U")

    def _refuse_unfinished_merge(self, status: Mapping[str, str]) -> None:
        if files := [path for path, code in status.items() if "U" in code or code in ("AA", "DD")]:
            raise Objection(
                f"A merge is unfinished, in {named(files)}. Resolve the conflicts, and `git add` "
                "those files."
            )
        if any((self.git.git_dir / name).exists() for name in ("rebase-merge", "rebase-apply")):
            raise Objection("A rebase is unfinished. Continue it to its end, or abort it.")

    def _refuse_conflict_markers(self, start: str) -> None:
        # Git's attribute `conflict-marker-size` marks the files that may hold such lines.
        unmarked = ":(top,attr:!conflict-marker-size)"
        added = ("--cached", "--name-only", "--no-textconv", "--diff-filter=d", "-G^<<<<<<< ")
        suspects = self.git.listed("diff", *added, start, "--", unmarked)
        both = ("grep", "--cached", "-l", "--all-match", "-e", "^<<<<<<< ", "-e", "^>>>>>>> ", "--")
        if files := [path for path in suspects if self.git.answer(*both, *literal([path]))]:
            raise Objection(
                f"Conflict markers are left in {named(files)}. Resolve the conflicts. If a file is "
                "meant to hold such lines, give it `conflict-marker-size=32` in .gitattributes."
            )

    @staticmethod
    def _nested_repositories(status: Mapping[str, str]) -> list[str]:
        return [path for path, code in status.items() if code == "??" and path.endswith("/")]

    def _stage(self, git: Git, left_out: Sequence[str]) -> None:
        others = (f":(top,exclude,literal){path}" for path in left_out)
        git("add", "--all", "--sparse", "--", ":/", *others)
        if made := setup_files.paths(self.git):
            unstage = ("rm", "-qrf", "--cached", "--ignore-unmatch", "--pathspec-file-nul")
            git(*unstage, "--pathspec-from-file=-", stdin="\0".join(literal(made)))

    def _has_something_to_commit(self) -> bool:
        is_same = self.git.answer("diff-index", "--cached", "--quiet", "HEAD", "--") is not None
        return not is_same or self.git.commit_of("MERGE_HEAD") is not None

    def _commit_with_hooks(self, message: str, end: float) -> None:
        with tempfile.NamedTemporaryFile() as trace:
            git, seconds = self.git.with_env(GIT_TRACE2_EVENT=trace.name), end - time.monotonic()
            args = ("commit", "-q", "--cleanup=whitespace", "-F", "-")
            ran = git.run(*args, stdin=message, hooks=True, seconds=seconds)
            if ran.status == 0 and not ran.was_cut_short:
                return
            child, status = _last_child(trace.read())
        hook, output = child.get("hook_name"), output_of(ran)
        who = f"the {hook} hook" if hook else f"`{one_line(shlex.join(child['argv']))}`"
        if ran.was_cut_short:
            how = "was still running when the turn's time ran out"
        # A shell's statuses 126 and 127 say that a program cannot start, which no worker can mend.
        elif hook and 0 < status < 126:
            advice = _ABOUT_MESSAGE.format(message.split("\n")[0]) if "commit-msg" in hook else ""
            raise HookRefused(
                f"The work is not committed, since {who} refused it:\n{output}{advice}"
            )
        elif hook and status in (126, 127):
            how = "failed, for want of a program that --setup must install"
        else:
            who, how = who if status else "`git commit`", "failed"
        kept = f"The work is kept in {self.git.folder}"
        raise AgentError("commit_failed", "\n".join(filter(None, (f"{who} {how}.", output, kept))))

    def _work_in_submodules(self, start: str) -> Iterator[str]:
        """A commit holds only the name of a submodule's commit, which a fresh clone must fetch."""
        for path, commit in cloning.submodules(self.git).items():
            ours = self.git.at(self.git.folder / path)
            is_changed = self.git.answer("rev-parse", f"{start}:{path}") != commit
            if is_changed and path not in self._declared_submodules():
                yield f"{_NESTED.format(path + '/')} Then run `git rm --cached {path}`."
            elif not has_dot_git(ours.folder):
                if any(ours.folder.glob("*")):
                    yield _IN_SUBMODULE.format(path)
            elif ours("status", "--porcelain") or (
                is_changed
                and not ours("for-each-ref", "--count=1", "--contains", commit, "refs/remotes")
            ):
                yield _IN_SUBMODULE.format(path)

    def _declared_submodules(self) -> set[str]:
        entries = self.git.answer("config", "-z", "-f", ".gitmodules", "--get-regexp", r"\.path$")
        return {entry.partition("\n")[2] for entry in (entries or "").split("\0")}

    def ignored_files(self) -> list[str]:
        """Return the ignored paths that neither set-up nor a cache accounts for."""
        status = self._status("--ignored=matching")
        ignored = (path for path in status if status[path] == "!!")
        return [*setup_files.others_among(self.git, ignored)]

    def last_copies(self) -> list[str]:
        """Say what would be lost with the folder."""
        self._reveal_hidden_edits()
        found = [*self._status(), *self.ignored_files()]
        tips = self.git("rev-parse", "HEAD", "--branches", "--tags")
        # A commit that the user's repository lacks altogether makes git fail.
        unshared = ("rev-list", "-1", *tips.split(), "--not", "--branches", "--tags", "--remotes")
        if self.user.answer(*unshared) != "":
            found.append("commits that are on none of your branches")
        if (self.git.folder / ".git").is_dir() and self.git.commit_of("refs/stash"):
            found.append("a stash")
        for path in cloning.submodules(self.git):
            inner = Folder(self.git.at(self.git.folder / path), self.user)
            if has_dot_git(inner.git.folder):
                shared = ("--remotes", "--tags", "--alternate-refs")
                own = inner.git("rev-list", "-1", "--all", "--not", *shared)
                found += [f"commits in {path}"] if own else []
                found += [f"{path}/{file}" for file in inner.ignored_files()]
            elif any(inner.git.folder.glob("*")):
                found.append(f"{path}/")
        return found


_NESTED = "{} is a git repository of its own, so the commit cannot hold its files. Remove its .git."
_ABOUT_MESSAGE = (
    '\nThe message was "{}". Commit the work yourself, with a message that the hook accepts. (A '
    "person can give --commit-message.)"
)
_IN_SUBMODULE = (
    "The submodule {} has changes or commits of its own, which this repository's commit cannot "
    "hold. Undo them, and do the task outside the submodule, or say failed."
)


def _last_child(trace: bytes) -> tuple[dict[str, Any], int]:
    """Read from git's trace which program it started last, and that program's exit status."""
    events = [orjson.loads(line) for line in trace.decode(errors="replace").split("\n")[:-1]]
    child, status = {"argv": ["git", "commit"]}, 0
    for event in events:
        if event["sid"] == events[0]["sid"] and event["event"] == "child_start":
            child, status = event, -1
        elif event["sid"] == events[0]["sid"] and event["event"] == "child_exit":
            status = event["code"]
    return child, status
