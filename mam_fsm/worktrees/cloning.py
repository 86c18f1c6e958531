"""Making a job's folder: a clone that borrows the user's history, and shares nothing else.

A linked worktree would share the stash, the refs and the configuration with the user.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mam_fsm.files import has_dot_git, is_shared, restrict
from mam_fsm.registry.folders import SUFFIX
from mam_fsm.registry.location import CHECKOUT_KEY
from mam_fsm.worktrees.git import Git, GitFailed, literal

#: The settings that describe one repository, lead to another, or may hold a password.
_NOT_COPIED = re.compile(
    r"(remote|branch|submodule|extensions|include|includeif|http|credential|url|maintenance)\."
    r"|core\.(repositoryformatversion|bare|worktree|sparsecheckout)|index\.sparse|lfs\.storage"
)


def clone(user: Git, folder: Path, commit: str, branch: str | None = None) -> Git:
    """Replace `folder` with a clone of the user's checkout at a commit, without its submodules.

    `branch` is a branch of the user's repository, which the clone is then on.
    """
    remove(folder)
    for parent in reversed(folder.parents):
        # The checkout may be private, so the folder that holds its copies must be.
        if not parent.exists() or (parent.name.endswith(SUFFIX) and not is_shared(parent)):
            parent.mkdir(0o700, exist_ok=True)
            restrict(parent)
    settings = (f"--config={setting}" for setting in _settings(user))
    local = user.with_env(GIT_ALLOW_PROTOCOL="file")
    options = ("--shared", "--no-checkout", "--template=", "--origin=origin", *settings)
    local("clone", "-q", *options, "--", str(user.folder), str(folder))
    git = user.at(folder)
    if not git.commit_of(commit):  # a shallow repository lends nothing, and only refs are copied
        local.at(folder)("fetch", "--no-tags", "--update-shallow", "origin", commit)
    git("checkout", "-q", "--force", *(("-B", branch) if branch else ("--detach",)), commit)
    git("config", "--remove-section", "remote.origin")
    return git


def remove(folder: Path) -> None:
    if folder.exists():
        # Some tools, such as Go, make their caches read-only.
        for inner in (folder, *folder.rglob("*/")):
            if not inner.is_symlink():
                inner.chmod(0o700)
        shutil.rmtree(folder)


def _settings(user: Git) -> Iterator[str]:
    """Yield the settings that the checkout has, and that a repository elsewhere would lack."""

    def settings_in(git: Git) -> list[str]:
        return git("config", "-z", "--list", hooks=True).split("\0")[:-1]

    everywhere = settings_in(user.at(Path("/")))
    storage = "lfs"
    for entry in settings_in(user):
        key, has_value, value = entry.partition("\n")
        storage = value if key == "lfs.storage" else storage
        if key in ("core.excludesfile", "core.attributesfile") and not value.startswith("~"):
            yield f"{key}={value and user.folder / value}"
        elif entry in everywhere:
            everywhere.remove(entry)
        elif not _NOT_COPIED.match(key):
            yield f"{key}={value if has_value else 'true'}"
    # Git does not fetch LFS's files with a commit, so they go straight to the user's store.
    yield f"lfs.storage={user.common_dir / storage}"
    yield f"{CHECKOUT_KEY}={user.folder}"


def submodules(git: Git) -> dict[str, str]:
    """Return the commit that the index has for each submodule's path."""
    entries = (entry.split(maxsplit=3) for entry in git.listed("ls-files", "--stage"))
    return {path: commit for mode, commit, _, path in entries if mode == "160000"}


def add_submodules(user: Git, git: Git) -> None:
    """Clone each submodule from the user's copy, or else from its own address."""
    if not (git.folder / ".gitmodules").exists():
        return
    for path, commit in submodules(git).items():
        theirs = user.at(user.folder / path)
        if has_dot_git(theirs.folder) and theirs.commit_of(commit):
            add_submodules(theirs, clone(theirs, git.folder / path, commit))
            git.answer("submodule", "init", "--", *literal([path]))
        else:
            # The user does without this one too, and may have no access to it.
            with suppress(GitFailed):
                git("submodule", "update", "--init", "--recursive", "--", *literal([path]))


def copy_hooks(user: Git, git: Git) -> None:
    """Give a clone the hooks that it lacks. They may be in an ignored folder, as husky's are."""
    theirs, ours = user.hooks_dir(), git.hooks_dir()

    def copy_if_missing(src: str, dst: str) -> None:
        if not Path(src).exists() or os.path.lexists(dst):
            return
        # A hook that is a link may look for files beside its target, so it stays a link if it can.
        target = Path(src).is_symlink() and (Path(dst).parent / Path(src).readlink()).resolve()
        is_usable = target and target.exists() and not target.is_relative_to(user.folder)
        shutil.copy2(src, dst, follow_symlinks=not is_usable)

    if theirs.is_dir() and ours.resolve().is_relative_to(git.folder.resolve()):
        shutil.copytree(theirs, ours, copy_function=copy_if_missing, dirs_exist_ok=True)


def copy_ignore_rules(user: Git, git: Git) -> None:
    """Give a clone the rules that the user has not committed."""
    (git.common_dir / "info").mkdir(exist_ok=True)
    for name in ("info/exclude", "info/attributes"):
        if (user.common_dir / name).is_file():
            shutil.copyfile(user.common_dir / name, git.common_dir / name)
    rules = ["__pycache__/", ".DS_Store"]  # these appear with no edit, and are nobody's work
    uncommitted = ("--porcelain", "--no-renames", "--untracked-files=all", "--ignored=matching")
    reader = user.with_env(GIT_OPTIONAL_LOCKS="0")
    for entry in reader.listed("status", *uncommitted, "--", ":(glob)**/.gitignore"):
        name = entry[3:]
        committed, place = _lines(git.folder / name), _escaped(str(PurePosixPath("/", name).parent))
        for rule in _lines(user.folder / name):
            if rule not in committed and not rule.startswith("#"):
                negation, pattern = ("!", rule[1:]) if rule.startswith("!") else ("", rule)
                depth = "" if "/" in pattern.rstrip("/") else "**/"
                rules.append(f"{negation}{place.rstrip('/')}/{depth}{pattern.lstrip('/')}")
    _add_rules(git, rules)


def ignore(git: Git, paths: list[str]) -> None:
    _add_rules(git, [f"/{_escaped(path.rstrip('/'))}" for path in paths])


def _add_rules(git: Git, rules: list[str]) -> None:
    if rules:
        with (git.common_dir / "info/exclude").open("a", errors="surrogateescape") as file:
            file.write("\n".join(["", *rules, ""]))


def _lines(file: Path) -> list[str]:
    text = file.read_text("utf-8-sig", "surrogateescape") if file.is_file() else ""
    return [line for line in text.splitlines() if line.strip()]


def _escaped(path: str) -> str:
    return re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?")
