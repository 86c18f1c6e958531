"""The user's checkout: whether jobs can start from it, and how they are kept out of it."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import attrs

from mam_fsm.agents import process
from mam_fsm.errors import BadInput
from mam_fsm.registry.folders import SUFFIX, branch_of
from mam_fsm.text import one_line
from mam_fsm.worktrees.git import REDIRECTS, Git, GitFailed

#: Variables that hold folders in which programs and libraries are looked for.
_SEARCH_PATHS = (
    *("PATH", "PYTHONPATH", "NODE_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT"),
)
_LINK_MODE = "120000"
# An editable install may be a finder, and so be on no path.
_LIST_IMPORT_PATHS = """
import importlib.metadata, json, sys, urllib.parse
print(*sys.path, sep="\\n")
for package in importlib.metadata.distributions():
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        print(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))
"""


@attrs.frozen
class Checkout:
    """The git checkout around the current folder."""

    top: Path
    #: The current folder within it. A job works in the same place in its own folder.
    prefix: str
    #: The folder that holds the jobs' folders.
    root: Path
    #: What jobs start from: a full name of a ref, or a commit.
    base: str

    @classmethod
    def here(cls, base: str | None) -> "Checkout":
        """Raise `BadInput` if no job could have a folder and a branch from here."""
        git = Git(Path.cwd())
        try:
            top, prefix = git("rev-parse", "--show-toplevel", "--show-prefix").split("\n")
        except GitFailed as error:
            raise BadInput(
                f"worktrees need a git repository, and in {git.folder} {error}"
            ) from None
        name = base or "HEAD"
        if (commit := git.commit_of(name)) is None:
            lack = f'has no commit named "{one_line(name)}"' if base else "has no commit yet"
            raise BadInput(f"worktrees start from {one_line(name)}, and {top} {lack}")
        ref = git("rev-parse", "--symbolic-full-name", name)
        found = cls(Path(top), prefix, _root(git.at(Path(top))), ref if "/" in ref else commit)
        if problem := next(found._problems(git, commit), None):
            raise BadInput(problem)
        return found

    def _problems(self, git: Git, commit: str) -> Iterator[str]:
        if not all(git.answer("var", f"GIT_{who}_IDENT") for who in ("AUTHOR", "COMMITTER")):
            yield (
                "git has no identity to commit the work with; set user.name and user.email "
                "with `git config`"
            )
        if git.commit_of("refs/heads/mam"):
            yield 'git cannot have the branches mam/… beside a branch named "mam"; rename that one'
        if self.prefix and git.answer("cat-file", "-e", f"{commit}:{self.prefix}") is None:
            yield f"{self.prefix} is not committed in {self.base}, so no job's folder would have it"
        nearest = self.root if os.path.lexists(self.root) else self.root.parent
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            yield (
                f"the jobs' folders go in {self.root}, which cannot be written; make that folder, "
                "or a link of that name to another"
            )
        yield from self._pythons_that_import_from_here()

    def _pythons_that_import_from_here(self) -> Iterator[str]:
        changes = self.isolating_variables()
        env = process.environment(changes)
        active = (f"{env[name]}/bin" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if name in env)
        pythons = {shutil.which("python3", path=path) for path in (env.get("PATH"), *active)}
        # A relative entry, such as `src`, leads into the checkout only from the current folder.
        changes["PYTHONPATH"] = None
        for python in filter(None, pythons):
            ran = process.run_for(30, [python, "-c", _LIST_IMPORT_PATHS], env=changes)
            for path in filter(self.holds, ran.stdout.splitlines()):
                yield (
                    f"the Python environment of {python} imports from {path}, so checks would test "
                    "your checkout and not the job's work; deactivate it, and give each job its "
                    "own with --setup"
                )

    @property
    def base_name(self) -> str:
        return self.base.split("/", 2)[2] if self.base.count("/") > 1 else "base"

    def base_commit(self, git: Git) -> str:
        if commit := git.commit_of(self.base):
            return commit
        raise BadInput(f"jobs start from {self.base}, which {self.top} no longer has")

    def second_folder(self, id: str) -> Path:
        return second_folder_of(self.root / id)

    def place_in(self, folder: Path) -> Path:
        """Return the place in a job's folder that matches the current folder's in the checkout."""
        place = folder / self.prefix
        place.mkdir(parents=True, exist_ok=True)
        return place

    def holds(self, path: str) -> bool:
        """Say whether an absolute path leads into the checkout."""
        return Path(path).is_absolute() and _leads_into(self.top, Path(path))

    def stray_links(self, git: Git, folder: Path, base: str, commit: str) -> Iterator[str]:
        """Yield the links that a job's commit points at the checkout, or at the jobs' folders.

        Checks would read through such a link, and a merge would put it in its target's place.
        """
        listed = git.listed("diff", "--raw", "--no-abbrev", "--no-renames", base, commit, "--")
        for entry, path in zip(listed[::2], listed[1::2], strict=True):
            _, mode, _, blob, _ = entry.split()
            if mode != _LINK_MODE:
                continue
            way = os.path.normpath(Path(path).parent / git("cat-file", "blob", blob))
            if way.partition("/")[0] in ("", ".."):
                target = folder.resolve() / way
                if self.holds(str(target)) or _leads_into(self.root.resolve(), target):
                    yield path

    def isolating_variables(self) -> dict[str, str | None]:
        """Return the changes to the environment after which nothing leads into the checkout."""
        changes: dict[str, str | None] = {**REDIRECTS, "GIT_CEILING_DIRECTORIES": str(self.root)}
        for name in _SEARCH_PATHS:
            entries = os.environ.get(name, "").split(os.pathsep)
            if (kept := [entry for entry in entries if not self.holds(entry)]) != entries:
                changes[name] = os.pathsep.join(kept) or None
        return changes

    def why_id_is_unusable(self, id: str) -> str | None:
        if Git(self.top).answer("check-ref-format", f"refs/heads/{branch_of(id)}") is None:
            return f"git cannot have a branch named {branch_of(id)}; give the job another id"
        return why_id_is_taken(self.top, id)


def second_folder_of(folder: Path) -> Path:
    """Return where the checks run for the job that has this folder. No id starts with a dot."""
    return folder.parent / ".checks" / folder.name


def why_id_is_taken(top: Path, id: str) -> str | None:
    """Say whether an earlier job's folder or branch has this id, for the checkout at `top`."""
    git, branch = Git(top), branch_of(id)
    if os.path.lexists(folder := _root(git) / id):
        return f"the folder {folder} exists already; remove it, or use another id"
    if git.commit_of(f"refs/heads/{branch}"):
        return f"the branch {branch} exists already; rename it, or use another id"
    return None


def _leads_into(folder: Path, path: Path) -> bool:
    return any(
        Path(way(path)).is_relative_to(folder) for way in (os.path.normpath, os.path.realpath)
    )


def _root(git: Git) -> Path:
    """A submodule's neighbours are in another checkout, so its jobs go beside the outermost."""
    name = git.folder.name
    while outer := git("rev-parse", "--show-superproject-working-tree"):
        git = git.at(Path(outer))
        name = f"{git.folder.name}.{name}"
    return git.folder.with_name(name + SUFFIX)


def state_of_files(folder: Path) -> object:
    """Return a value that changes with a checkout's files. Outside a checkout, it is None."""
    git = Git(folder, {"GIT_OPTIONAL_LOCKS": "0"})
    if not shutil.which("git") or not (top := git.answer("rev-parse", "--show-toplevel")):
        return None
    entries = git.listed("status", "--porcelain", "--untracked-files=all", "--no-renames")
    paths = [Path(top, entry[3:]) for entry in entries]
    stamps = [path.lstat().st_ctime_ns for path in paths if os.path.lexists(path)]
    return git.commit_of("HEAD"), entries, stamps
