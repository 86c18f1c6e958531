"""One job's way through its worktree. A kill can come anywhere, so each part can be done again.

The job's memo keeps these under "worktree":

    stage         "named"; "made" once the folder may hold work; "ready" once it is set up
    earlier       the `worktree`, `branch`, `base` and `tip` of the try whose work it starts from
    start         the user's commit that it began from
    ancestors     the commits that its commit must descend from, of which the first is its base
    tip           where it has put its branch
    is_committed  whether the worker's last turn has been committed, and any `objection` to that
    is_refused    whether that objection is a hook's
    unchanged     the tree that means no change, and `unchanged_in`, the visit that first found it
    files         for people: the changed files, and `ignored`, the ignored ones that were left
"""

import hashlib
import os
import signal
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import orjson

from mam_fsm.agents import strays
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.files import has_dot_git
from mam_fsm.registry import changes, creating, log
from mam_fsm.registry.core import Core
from mam_fsm.registry.folders import branch_of, has_worktree
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row, read_data, read_memo
from mam_fsm.running.runtime import Threads, drive
from mam_fsm.running.visit_state import VisitState
from mam_fsm.text import fit, one_line
from mam_fsm.worktrees import cloning
from mam_fsm.worktrees.checkout import Checkout
from mam_fsm.worktrees.folder import Conflict, Folder, HookRefused, Objection, named
from mam_fsm.worktrees.git import Git, GitFailed
from mam_fsm.worktrees.recipe import Recipe

#: What a worktree adds to its job's data.
DATA_KEYS = ("worktree", "branch", "base", "commit", "changed")
_MOST_NAMES = 100
_OBJECTION_LIMIT = 32 * 1024
_UNCHECKED = "its work has yet to be committed and to pass its validators"
#: The ownerships under which an earlier owner's processes have been ended.
_tidied: "weakref.WeakSet[Ownership]" = weakref.WeakSet()


class NotHere(BadInput):
    """A commit that a job needs is not in this repository, though it may be in another host's."""


def memo_of(row: Row) -> dict[str, Any]:
    """Return what a job keeps about its worktree. A job whose data has a `base` has begun work."""
    data = read_data(row)
    assumed = {"stage": "ready" if "base" in data else "named", "start": data.get("base")}
    assumed["ancestors"] = [data.get("base")]
    return assumed | dict(read_memo(row).get("worktree", {}))


def has_passed(row: Row) -> bool:
    """Say whether a job's commit has passed its checks, and no worker has had the folder since."""
    return isinstance(orjson.loads(row.condition or "null"), dict)


def needed_commits(core: Core, row: Row, checkout: Checkout) -> dict[str, str]:
    """Return the commits of the jobs that a job needs, by branch, or say which is not here."""
    found = {}
    for id, needed in core.read(creating.all_needed, row).items():
        if needed is None:
            raise BadInput(f"it needs the work of job {id}, which has been pruned")
        if has_worktree(data := read_data(needed)):
            found[data["branch"]] = commit = str(data.get("commit"))
            if not Git(checkout.top).commit_of(commit):
                raise NotHere(
                    f"it needs the commit of job {id}, which {checkout.top} lacks; fetch "
                    f"{data['branch']} from where that job ran"
                )
    return found


def why_not_here(core: Core, row: Row, checkout: Checkout) -> str | None:
    """Say which commit the job would fail for want of, if it were run in this checkout."""
    memo, branch = memo_of(row), branch_of(row.id)
    if read_data(row).get("branch") != branch or memo["stage"] == "named":
        try:
            needed_commits(core, row, checkout)
        except BadInput as error:  # no host could run a job whose need was pruned, so that fails
            return str(error) if isinstance(error, NotHere) else None
    elif not has_dot_git(checkout.root / row.id) and not Git(checkout.top).commit_of(
        memo.get("tip") or f"refs/heads/{branch}"
    ):
        return f"its work is not in {checkout.top}; fetch {branch} from where the job ran"
    return None


class JobWorktree:
    """What `Worktrees` does, for one visit of one job."""

    def __init__(self, recipe: Recipe, visit: VisitState) -> None:
        self._recipe, self._visit, self._checkout = recipe, visit, recipe.checkout
        self._core, self._id = visit.ownership.core, visit.row.id
        self._path, self._branch = self._checkout.root / self._id, branch_of(self._id)
        # Every process in the job's folders has this tag, so that the next owner can end it.
        self._tag = hashlib.sha256(os.fsencode(self._path)).hexdigest()[:16]
        tags = f"{os.environ.get(strays.TAG, '')}:{self._tag}".lstrip(":")
        self._env = self._checkout.isolating_variables() | {strays.TAG: tags}
        env = {**self._core.child_variables(), **self._env}
        self._user = Git(self._checkout.top, env, visit.stop)
        self._git = self._user.at(self._path)
        self._folder = Folder(self._git, self._user)

    @property
    def memo(self) -> dict[str, Any]:
        return memo_of(self._visit.row)

    @property
    def _data(self) -> Mapping[str, Any]:
        return self._visit.job.data

    @property
    def is_open(self) -> bool:
        return self._visit.folder is not None and self._visit.folder.is_relative_to(self._path)

    def _store(
        self,
        data: Mapping[str, str | None] | None = None,
        condition: str | Mapping[str, object] = _UNCHECKED,
        first: Callable[[], object] = lambda: None,
        **memo: object,
    ) -> None:
        """Change the job's data and memo. Unless it is given a `condition`, it cannot succeed."""
        whole = {"worktree": self.memo | memo}
        self._visit.change(changes.amend, data or {}, whole, condition, first)

    def open(self) -> Path:
        self._take_over()
        if not (has_worktree(self._data) and self._data["branch"] == self._branch):
            self._name()
        if self.memo["stage"] == "named":
            self._make()
        elif "base" not in self._data:
            raise AgentError("merge_conflict", f"its merge in {self._path} has failed; retry it")
        elif not has_dot_git(self._path):
            self._make_again()
        self._folder.remove_stale_locks()
        if self.memo["stage"] == "made":
            cloning.add_submodules(self._user, self._git)
            cloning.copy_ignore_rules(self._user, self._git)
            cloning.copy_hooks(self._user, self._git)
            self._recipe.set_up(self._git)
            self._folder.record_setup(has_run=bool(self._recipe.setup))
        self._store({"worktree": str(self._path)}, stage="ready", is_committed=False)
        return self._run_agents_in(self._checkout.place_in(self._path))

    def _run_agents_in(self, place: Path) -> Path:
        self._visit.folder, self._visit.env = place, self._env
        self._visit.checkout = self._checkout.top / self._checkout.prefix
        return place

    def _take_over(self) -> None:
        """End what a dead owner has left running, and tidy up likewise once the job has ended."""
        ownership = self._visit.ownership

        def tidy_up() -> None:
            if ownership.row.outcome:
                strays.end([], self._tag, signal.SIGTERM, 0.5)
                with suppress(OSError):
                    cloning.remove(self._checkout.second_folder(self._id))

        if ownership not in _tidied:
            strays.end([], self._tag, signal.SIGTERM, 0.5)
            _tidied.add(ownership)
            ownership.hold(at_the_end := ExitStack())
            at_the_end.callback(tidy_up)

    def _name(self) -> None:
        """Store the names before they are used, so that what has them later is known as ours."""
        data, earlier = self._data, self.memo.get("earlier") or {}
        if not has_worktree(data) and (used := [key for key in DATA_KEYS if key in data]):
            raise BadInput(f'the key "{used[0]}" in its data is needed for its worktree; rename it')
        if problem := self._checkout.why_id_is_unusable(self._id):
            raise BadInput(problem)
        # A retry has the data of the try before it, whose folder may be only half made.
        if has_worktree(data) and self.memo["stage"] != "named":
            earlier |= {key: data[key] for key in ("worktree", "branch", "base") if key in data}
            earlier["tip"] = self.memo.get("tip")
        elif has_worktree(data) and not earlier:
            earlier = {"branch": data["branch"]}
        names = dict.fromkeys(DATA_KEYS) | {"worktree": str(self._path), "branch": self._branch}
        memo = {"worktree": {"stage": "named", "earlier": earlier}}
        self._visit.change(changes.amend, names, memo, _UNCHECKED)

    def _make(self) -> None:
        """Make the folder from scratch. Nobody has worked in it yet, so nothing can be lost."""
        row, git, base_name = self._visit.row, self._git, self._checkout.base_name
        start = self._checkout.base_commit(self._user)
        wanted = needed_commits(self._core, row, self._checkout)
        cloning.clone(self._user, self._path, start, self._branch)
        work, uncommitted = self._earlier_work()
        earlier_tip = next(iter(work.values()), None)
        if earlier_tip:
            # A retry's base is its earlier try's base, brought up to date. That holds none of the
            # earlier work, so the checks of the job's change cover that work too.
            earlier_base = git.commit_of(self.memo["earlier"].get("base", earlier_tip))
            git("reset", "-q", "--hard", earlier_base or earlier_tip)
            wanted = {base_name: start, **wanted}
        unmerged = self._folder.merge_those_that_fit(wanted)
        base = git("rev-parse", "HEAD")
        # Merges that conflict are tried again: a person may have resolved them in the earlier work.
        merges = [*unmerged.items()]
        if earlier_tip:
            git("reset", "-q", "--hard", earlier_tip)
            merges = [*work.items(), (base_name, base), *merges]
        try:
            self._folder.merge_all(merges, uncommitted)
        except Conflict as conflict:
            self._publish(git("rev-parse", "HEAD"), {}, stage="made")
            raise AgentError("merge_conflict", str(conflict)) from None
        # Work that succeeded and was sent back must change again.
        tries = self._core.read(creating.earlier_tries, row)
        unchanged = "HEAD" if any(old.outcome == "success" for old in tries) else base
        head, tree = git("rev-parse", "HEAD", f"{unchanged}^{{tree}}").split()
        ancestors = [base, *unmerged.values()]
        self._publish(
            head, {"base": base}, stage="made", start=start, ancestors=ancestors, unchanged=tree
        )

    def _earlier_work(self) -> tuple[dict[str, str], str | None]:
        """Fetch an earlier try's commits, by name, and a snapshot of what it has not committed."""
        earlier, uncommitted = self.memo.get("earlier") or {}, None
        work: dict[str, str] = {}
        if "worktree" in earlier and (path := Path(earlier["worktree"])).exists():
            if not has_dot_git(path):
                raise BadInput(
                    f"the earlier try's folder {path} has lost its .git, so its work cannot be "
                    "read; commit what you need to its branch, remove the folder, and retry"
                )
            old = Folder(self._user.at(path), self._user)
            work["earlier"], uncommitted = old.snapshot()
            self._git.fetch(old.git.folder, uncommitted or work["earlier"])
        if earlier and (tip := self._user.commit_of(f"refs/heads/{earlier['branch']}")):
            # Unless a person has committed to the old branch, the old folder has the last word.
            if not (work and tip == earlier.get("tip")):
                work[earlier["branch"]] = tip
        elif earlier and not work:
            note = f"{earlier['branch']} and its folder are not here, so the job starts afresh"
            self._core.change(self._id, log.add, "note", note)
        return work, uncommitted

    def _make_again(self) -> None:
        """Clone the job's branch, since its folder has been removed or is on another host."""
        tip = self._user.commit_of(self.memo.get("tip") or f"refs/heads/{self._branch}")
        if tip is None or os.path.lexists(self._path):
            lack = f"{self._path} has lost its .git" if tip else f"{self._branch} is not here"
            raise BadInput(f"its work is not to be had, since {lack}")
        unfinished = self._checkout.second_folder(self._id)
        cloning.clone(self._user, unfinished, tip, self._branch)
        self._store(stage="made")
        unfinished.rename(self._path)

    def _publish(self, commit: str, data: Mapping[str, str], **memo: object) -> None:
        """Move the job's branch in the user's repository, and store that."""
        user, branch = self._user, self._branch
        user.fetch(self._path, commit)
        tip = user.commit_of(f"refs/heads/{branch}")
        is_ours = tip in (None, commit, self.memo.get("tip")) or self.memo["stage"] == "named"
        if not (is_ours or user.descends(commit, str(tip))):
            raise GitFailed(f"someone else has moved {branch}; retry the job to merge that")
        lock = user.common_dir / f"refs/heads/{branch}.lock"

        def move() -> None:
            # Only the job's owner moves this branch, so a lock on it is one that a kill has left.
            with suppress(OSError):
                lock.unlink()
            user("branch", "--force", "--no-track", branch, commit)

        # The job's row is locked while the branch moves, so an ended job's branch never does.
        self._store(data, _UNCHECKED, move if tip != commit else lambda: None, tip=commit, **memo)

    def commit(self) -> None:
        memo, base, objection = self.memo, self.memo["ancestors"][0], None
        self._folder.remove_stale_locks()
        try:
            message = self._recipe.message_for(self._id, self._data.get("task"))
            self._folder.commit(message, memo["start"], self._visit.seconds_left())
        except Objection as raised:
            objection = raised
        head = self._git("rev-parse", "HEAD")
        if lost := [commit for commit in memo["ancestors"] if not self._git.descends(head, commit)]:
            words = (
                f"The work no longer descends from the commit {lost[0]}, which it started from. "
                f"Run `git merge {lost[0]}`, or do the work again on top of that commit."
            )
            self._store(is_committed=True, objection=words, is_refused=False)
            return
        between = ("--no-renames", base, head, "--")
        changed = self._git("diff", "--shortstat", *between).strip()
        self._publish(
            head,
            {"commit": head, "changed": changed or "nothing"},
            is_committed=True,
            objection=objection and fit(str(objection), _OBJECTION_LIMIT),
            is_refused=isinstance(objection, HookRefused),
            files=[*map(one_line, self._git.listed("diff", "--name-only", *between)[:_MOST_NAMES])],
            ignored=[*map(one_line, self._folder.ignored_files()[:_MOST_NAMES])],
        )

    def check(self, round: int | None) -> str | None:
        self._take_over()
        if objection := self.memo.get("objection"):
            return str(objection)
        # Any step can change a job's data, but none can change its memo.
        base, commit, visit = self.memo["ancestors"][0], self.memo["tip"], self._visit
        proven = {"commit": commit, "branch": self._branch, "worktree": str(self._path)}
        self._store({**proven, "base": base})
        if objection := self._judge_the_change(base, commit):
            return objection
        second = self._checkout.second_folder(self._id)
        self._run_agents_in(self._recipe.fresh_folder(self._user, second, commit))
        if validator := self._recipe.validator:
            asked = visit.ask(
                Threads(), {"validate": validator}, "check", "reviewer", False, None, round=round
            )
            if (report := drive(asked)["validate"]).verdict != "approve":
                return str(report.text) + self._about_ignored_files()
        self._store(condition=proven)
        return None

    def _judge_the_change(self, base: str, commit: str) -> str | None:
        """This asks the user's repository, whose answers no worker can have changed."""
        user, memo = self._user, self.memo
        if not all(user.descends(commit, ancestor) for ancestor in memo["ancestors"]):
            return f"The work does not descend from {base}. Do it again on top of that commit."
        if files := self._recipe.protected_changes(user, base, commit):
            return (
                f"These files are protected, and the work changes them: {named(files)}. Put them "
                f"back as they are in the commit {base}. If the task needs that change, say failed."
                " (A person can choose the protected files with --protect.)"
            )
        if links := [*self._checkout.stray_links(user, self._path, base, commit)]:
            return (
                f"These links lead into a folder that only this machine has: {named(links)}. "
                "Remove them, or make each a relative link to a file of the repository."
            )
        trees = user("rev-parse", f"{commit}^{{tree}}", f"{base}^{{tree}}").split()
        if trees[0] not in (trees[1], memo.get("unchanged")) or self._recipe.allows_no_change:
            return None
        if memo.get("unchanged_in") not in (None, self._visit.row.visit_version):
            words = "its worker has said done twice with nothing changed"
            raise AgentError("no_change", f"{words}{self._about_ignored_files()}")
        self._store(unchanged_in=self._visit.row.visit_version)
        return (
            "Nothing has changed. Do the task in this folder. If you cannot, or need a decision, "
            f"say failed and ask.{self._about_ignored_files()}"
        )

    def _about_ignored_files(self) -> str:
        ignored = named(self.memo.get("ignored", []))
        return ignored and f"\n\nGit ignores these, so they are not in the commit: {ignored}"
