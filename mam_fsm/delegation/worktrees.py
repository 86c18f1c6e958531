"""A git worktree and a branch for each job, as a layer around the standard handlers.

Nothing here changes the user's checkout or branches, and nothing removes uncommitted work.
"""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import attrs

from mam_fsm import locks
from mam_fsm.agents import process
from mam_fsm.delegation.briefs import WORKTREE_KEYS, WORKTREES_SUFFIX, has_worktree
from mam_fsm.delegation.program import Delegation
from mam_fsm.delegation.team import Team
from mam_fsm.errors import AgentError, BadInput, JobNotFound
from mam_fsm.registry.rows import DamagedJob, Row, read_data
from mam_fsm.registry.rules import Message
from mam_fsm.running.adapters import as_base_agent
from mam_fsm.running.handlers import Action
from mam_fsm.running.runtime import Runtime
from mam_fsm.running.visit_state import Step, VisitState, name_of
from mam_fsm.text import fit, one_line, printable

#: A hook of the user's, or an outer git, may have set these, and they would redirect every command.
_OWN_REPOSITORY = dict.fromkeys(("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"))
_NEVER = threading.Event()


class GitFailed(BadInput):
    """A git command failed. The message has what it printed."""


def git(folder: Path, *args: str, stdin: str = "", visit: VisitState | None = None) -> str:
    """Give `visit` if the command can run hooks: they end with the visit, and get no password."""
    stop, env = (visit.stop, visit.ownership.core.child_variables()) if visit else (_NEVER, {})
    # With no upkeep of its own, git leaves no process behind, and no lock that we do not know.
    argv = ["git", "-c", "gc.auto=0", "-c", "maintenance.auto=false", "-c", "core.quotePath=false"]
    ran = process.run([*argv, *args], stdin=stdin, cwd=folder, env=env | _OWN_REPOSITORY, stop=stop)
    if ran.status != 0:
        output = fit((ran.stdout + ran.stderr).strip(), 16 * 1024)
        raise GitFailed(f"git {args[0]} {process.ending(ran.status)}:\n{output}".rstrip(":\n"))
    return ran.stdout.removesuffix("\n")


def _answer(folder: Path, *args: str) -> str | None:
    """Return what git prints, or None if it says no."""
    with suppress(GitFailed):
        return git(folder, *args)
    return None


def _commit_of(folder: Path, name: str) -> str | None:
    return _answer(folder, "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")


@attrs.frozen
class Repository:
    """The user's repository, found from the worker's folder."""

    top: Path
    #: The worker's folder within it. The job works in the same place in its worktree.
    prefix: str
    git_dir: Path

    @classmethod
    def for_team(cls, team: Team) -> "Repository":
        """Raise `BadInput` if no job of this team could have a worktree."""
        if any(as_base_agent(agent).address() for agent in (team.worker, *team.judges)):
            raise BadInput(
                "a pane cannot move into a job's worktree; use a headless agent or a command"
            )
        if any(getattr(agent, "cwd", None) for agent in (team.worker, *team.judges)):
            raise BadInput("an agent with a cwd of its own cannot move into a job's worktree")
        here = Path.cwd()
        if (top := _answer(here, "rev-parse", "--show-toplevel")) is None:
            raise BadInput(f"worktrees need a git repository, and {here} is not in one")
        if _commit_of(here, "HEAD") is None:
            raise BadInput(f"worktrees start from HEAD, and {top} has no commit yet")
        if not all(_answer(here, "var", f"GIT_{who}_IDENT") for who in ("AUTHOR", "COMMITTER")):
            raise BadInput(
                "git has no identity to commit the work with; set user.name and user.email "
                "with `git config`"
            )
        prefix = git(here, "rev-parse", "--show-prefix")
        return cls(Path(top), prefix, (here / git(here, "rev-parse", "--git-common-dir")).resolve())

    def place_for(self, id: str) -> Path:
        return self.top.with_name(self.top.name + WORKTREES_SUFFIX) / id

    @contextmanager
    def locked(self, stop: threading.Event) -> Iterator[None]:
        """Git's list of worktrees is not safe against two that are added at once."""
        while (lock := locks.lock(self.git_dir / "mam-fsm.lock", 0.5)) is None:
            if stop.is_set():
                raise GitFailed("stopped while waiting for the repository")
        with lock:
            yield


def in_worktree(program: Delegation, repository: Repository) -> Delegation:
    """Have each handler run in the job's worktree, and commit the work before the job succeeds."""
    worktree = _Worktree(program, repository)
    program.gives_worktree = True
    program.actions = {
        state: attrs.evolve(action, call=partial(worktree.call_handler, action))
        for state, action in program.actions.items()
    }
    return program


@attrs.define
class _Worktree:
    program: Delegation
    repository: Repository
    #: The ownership under which it was last made ready. After any other, it is looked at again.
    ready_for: object = None

    async def call_handler(self, action: Action, runtime: Runtime, visit: VisitState) -> object:
        if self.ready_for is not visit.ownership:
            await _in_thread(runtime, "worktree_failed", lambda: self._prepare(visit))
        answer = await action.call(runtime, visit)
        event = name_of(answer.event if isinstance(answer, Step | Message) else answer)
        if isinstance(event, str) and event in visit.events and not visit.stop.is_set():
            dst = visit.state_after(event)
            # Whoever ends a waiting job will run no handler, so that is our last chance too.
            if visit.spec.state(dst).outcome == "success" or (
                dst in self.program.waits and event in ("review", "approve", "complete")
            ):
                await _in_thread(runtime, "commit_failed", lambda: self._commit(visit))
        return answer

    def _prepare(self, visit: VisitState) -> None:
        """Make the worktree, or find it as it was left. Each part can be done again."""
        repository, job = self.repository, visit.job
        with repository.locked(visit.stop):
            if not has_worktree(job.data):
                self._choose(visit)
            data = visit.job.data
            path, branch = Path(data["worktree"]), data["branch"]
            _remove_stale_locks(repository, path, branch)
            if "base" not in data:
                self._make_afresh(visit, path, branch)
            elif not (path / ".git").exists():
                _forget_missing(repository, path)
                git(repository.top, "worktree", "add", "--", str(path), branch, visit=visit)
        folder = path / repository.prefix
        self.program.handlers.folder = folder if folder.is_dir() else path
        self.program.handlers.base, self.ready_for = visit.job.data["base"], visit.ownership

    def _choose(self, visit: VisitState) -> None:
        """Store the names before they are used, so that what has them later is known as ours."""
        top, id = self.repository.top, visit.row.id
        if used := [key for key in WORKTREE_KEYS if key in visit.job.data]:
            raise GitFailed(
                f'the key "{used[0]}" in its data is needed for its worktree; rename it'
            )
        branch, path = f"mam/{id}", self.repository.place_for(id)
        if _answer(top, "check-ref-format", f"refs/heads/{branch}") is None:
            raise GitFailed(f"git cannot have a branch named {branch}; give the job another id")
        if _commit_of(top, f"refs/heads/{branch}") or path.exists():
            taken = f"the folder {path}" if path.exists() else f"the branch {branch}"
            raise GitFailed(f"{taken} exists already; rename or remove it, and retry the job")
        visit.add_data(branch=branch, worktree=str(path))

    def _make_afresh(self, visit: VisitState, path: Path, branch: str) -> None:
        """Until the job has a base no agent has run, so a half-made worktree holds no work."""
        top = self.repository.top
        if path.exists():
            shutil.rmtree(path)
        _forget_missing(self.repository, path)
        git(top, "worktree", "add", "-B", branch, "--", str(path), "HEAD", visit=visit)
        for id, needed in _branches_needed(visit):
            try:
                message = f"Merge {needed}"
                merge = ("merge", "--ff", "--no-verify", "-m", message, f"refs/heads/{needed}")
                git(path, *merge, visit=visit)
            except GitFailed as error:
                if files := git(path, "diff", "--name-only", "--diff-filter=U").splitlines():
                    git(path, "merge", "--abort", visit=visit)
                    detail = f"the branch of {id} conflicts with what came before, in these files:"
                    raise AgentError("merge_conflict", "\n".join([detail, *files])) from error
                raise
        visit.add_data(base=git(path, "rev-parse", "HEAD"))

    def _commit(self, visit: VisitState) -> None:
        data = visit.job.data
        path, branch = Path(data["worktree"]), data["branch"]
        if (head := _answer(path, "symbolic-ref", "--quiet", "HEAD")) != f"refs/heads/{branch}":
            raise GitFailed(f"{path} has left {branch} for {head or 'a detached HEAD'}")
        _remove_stale_locks(self.repository, path, branch)
        git(path, "add", "--all", visit=visit)
        if _answer(path, "diff", "--cached", "--quiet") is None:
            task = printable(fit(str(data.get("task") or visit.row.id), 16 * 1024)).strip()
            subject = one_line(task.partition("\n")[0], 72)
            body = [] if task == subject else [task]
            message = "\n\n".join([subject, *body, f"Job: {visit.row.id}"])
            try:
                git(path, "commit", "--cleanup=whitespace", "-F", "-", stdin=message, visit=visit)
            except GitFailed as error:
                raise GitFailed(f"{error}\nThe work is kept in {path}") from error
        changed = git(path, "diff", "--shortstat", data["base"], "HEAD", "--").strip()
        visit.add_data(commit=git(path, "rev-parse", "HEAD"), changed=changed or "nothing")


async def _in_thread(runtime: Runtime, reason: str, work: Callable[[], None]) -> None:
    async def call(_: Runtime) -> None:
        work()

    task = runtime.start(call, blocks=True)
    await runtime.wait([task.finished])
    if isinstance(task.error, BadInput | OSError):
        raise AgentError(reason, str(task.error)) from task.error
    if task.error is not None:
        raise task.error


def _branches_needed(visit: VisitState) -> Iterator[tuple[str, str]]:
    for id in visit.job.needs:
        with suppress(JobNotFound):
            data = read_data(visit.ownership.core.current(id))
            if has_worktree(data):
                yield id, data["branch"]


def _admin_folders(repository: Repository, path: Path) -> list[Path]:
    """Return the folders in which git keeps its own files for the worktree at this path."""
    found = []
    for pointer in repository.git_dir.glob("worktrees/*/gitdir"):
        with suppress(OSError):
            if (pointer.parent / pointer.read_text().strip()).resolve() == (
                path / ".git"
            ).resolve():
                found.append(pointer.parent)
    return found


def _remove_stale_locks(repository: Repository, path: Path, branch: str) -> None:
    """Only the job's owner runs git here, so a lock that it finds is one that a kill left."""
    stale = [lock for admin in _admin_folders(repository, path) for lock in admin.glob("*.lock")]
    for lock in (*stale, repository.git_dir / f"refs/heads/{branch}.lock"):
        lock.unlink(missing_ok=True)


def _forget_missing(repository: Repository, path: Path) -> None:
    # `git worktree prune` would also forget the user's own worktrees on a disk that is away.
    for admin in _admin_folders(repository, path):
        shutil.rmtree(admin)


def tidy_up(pruned: Row) -> Path | None:
    """Remove a pruned job's worktree, or else return it if it holds work. Its branch stays."""
    with suppress(DamagedJob):
        data = read_data(pruned)
        # A retry has taken the worktree over.
        if has_worktree(data) and "base" in data and not pruned.retried_as:
            path = Path(str(data["worktree"]))
            return None if _remove_if_clean(path, data["branch"]) else path
    return None


def _remove_if_clean(path: Path, branch: str) -> bool:
    if not (path / ".git").is_file():
        return True
    head = _answer(path, "symbolic-ref", "--quiet", "HEAD")
    if head != f"refs/heads/{branch}":
        return False  # its commits may be on no branch
    if _answer(path, "status", "--porcelain", "--untracked-files=all") != "":
        return False
    if _answer(path, "worktree", "remove", "--", str(path)) is None:
        return False
    with suppress(OSError):
        path.parent.rmdir()
    return True
