"""Judging "a success is a checked commit", with plain git and a fresh clone.

It imports nothing from the library. A job is a mapping as `mam-fsm show --json` prints it, of which
`id`, `state`, `outcome`, `needs` and `data` are read. Each broken rule raises `Broken`.
"""

import os
import subprocess
import tempfile
from pathlib import Path


class Broken(AssertionError):
    """The message starts with the name of the rule."""


def require(holds, rule, details):
    if not holds:
        raise Broken(f"{rule}: {details}")


def run(folder, *argv, **options):
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True, **options)


def git(folder, *args, **options):
    ran = run(folder, "git", "-c", "protocol.file.allow=always", *map(str, args), **options)
    assert ran.returncode == 0, f"git {args} in {folder}: {ran.stdout}{ran.stderr}"
    return ran.stdout.strip()


def files_in(folder):
    """Return what each file holds, or where each link leads, outside git's own folders."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(parent, name) for name in (*folders, *names)):
            if path.is_symlink():
                found[path] = path.readlink()
            elif path.is_file():
                found[path] = path.read_bytes()
    return found


class Checker:
    """Watches the user's `checkout`, whose jobs have their folders in `folders`.

    `commands` are the set-up and then the validators. No job may change a `protected` path.
    """

    def __init__(self, checkout, folders, commands, protected=()):
        self.checkout, self.folders = Path(checkout), Path(folders)
        self.commands, self.protected = commands, protected
        self._ended, self._proved = {}, set()
        self.accept_checkout()

    def accept_checkout(self):
        """Call this when the user has changed the checkout."""
        self._checkout_state = self._state()

    def check(self, jobs, made=()):
        """Check every rule. `made` has the contents of the files that workers and people wrote."""
        now = self._state()
        for part, before in self._checkout_state.items():
            changes = set(before) ^ set(now[part])
            require(not changes, "untouched", f"the user's {part} changed: {changes}")
        by_id = {job["id"]: job for job in jobs}
        for id, job in by_id.items():
            if job["outcome"]:
                self._ended.setdefault(id, self._tip(id))
            if job["state"] == "completed" and id not in self._proved:
                self._prove(job, by_id)
                self._proved.add(id)
        for id, tip in self._ended.items():
            require(self._tip(id) == tip, "ended", f"the branch of job {id} has moved")
        self._find(made)

    def _tip(self, id):
        return git(self.checkout, "for-each-ref", "--format=%(objectname)", f"refs/heads/mam/{id}")

    def _state(self):
        def lines(*args):
            return git(self.checkout, *args).splitlines()

        return {
            "files": files_in(self.checkout).items(),
            "index": lines("ls-files", "--stage", "--recurse-submodules"),
            "head": lines("rev-parse", "--symbolic-full-name", "HEAD"),
            "stash": lines("stash", "list", "--format=%H"),
            "configuration": lines("config", "--list"),
            "refs": [ref for ref in lines("for-each-ref") if "\trefs/heads/mam/" not in ref],
        }

    def _prove(self, job, by_id):
        id, data = job["id"], job["data"]
        require(self._tip(id) == data.get("commit"), "commit", f"mam/{id} is not at {data}")
        with tempfile.TemporaryDirectory() as clone:
            # A clone that is not local gets only what the branch leads to, and checks every object.
            options = ("--no-local", "--single-branch", "--recurse-submodules", "-b", f"mam/{id}")
            try:
                git(clone, "clone", *options, self.checkout, ".")
            except AssertionError as error:
                raise Broken(f"clone: {error}") from None
            history, needs = git(clone, "rev-list", "HEAD").split(), [*job["needs"]]
            for needed in needs:
                needs += by_id[needed]["needs"]
                commit = by_id[needed]["data"].get("commit")
                require(commit in history, "needs", f"job {id} lacks the commit of job {needed}")
            changed = git(clone, "diff", "--name-only", data["base"], "HEAD").splitlines()
            require(changed, "change", f"job {id} has changed nothing")
            require(not {*changed} & {*self.protected}, "protected", f"job {id} changed {changed}")
            for argv in self.commands:
                ran = run(clone, *argv, env=os.environ | {"MAM_CHECKOUT": str(self.checkout)})
                require(ran.returncode == 0, "passes", f"job {id} fails {argv}: {ran.stdout}")

    def _find(self, made):
        """Each text must be in a file, or in a commit that a ref or a stash leads to."""
        # The folders in `.checks` keep nothing, and an owner may be removing one right now.
        kept = [*self.folders.glob("[!.]*")]
        held = {content for folder in kept for content in files_in(folder).values()}
        missing = {text.encode() for text in made} - held
        hashes = {
            git(self.checkout, "hash-object", "--stdin", input=text.decode()): text
            for text in missing
        }
        for folder in (self.checkout, *(dot.parent for top in kept for dot in top.rglob(".git"))):
            if hashes:
                stashes = run(folder, "git", "stash", "list", "--format=%H").stdout.split()
                objects = run(folder, "git", "rev-list", "--objects", "--all", *stashes).stdout
                hashes = {name: text for name, text in hashes.items() if name not in objects}
        require(not hashes, "kept", f"these are gone: {[*hashes.values()]}")
