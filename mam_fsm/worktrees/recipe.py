"""What is the same for every job: its set-up, its validators, and the rules for its commit."""

import logging
import os
import re
import shlex
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.agents.validator import Commands, Validator, as_commands
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.numbers import MAX_DEADLINE, check_seconds
from mam_fsm.text import duration, fit, one_line, printable
from mam_fsm.worktrees import cloning
from mam_fsm.worktrees.checkout import Checkout
from mam_fsm.worktrees.git import Git, literal, output_of

logger = logging.getLogger("mam_fsm")

_LEADS_OUT = re.compile(r"^/|(^|/)\.\.(/|$)")
_NOT_FROM_CHECKOUT = (
    " outside your checkout. Have --setup install it, and give its path in the job's folder, such "
    "as .venv/bin/pytest"
)


class WorktreeOptions(TypedDict, total=False):
    """The keyword arguments of `Worktrees`, which says what each is."""

    setup: Commands | None
    setup_timeout: float
    base: str | None
    protect: Sequence[str] | None
    commit_message: str | None
    allow_no_change: bool


class Recipe:
    def __init__(self, validate: Commands | None, options: WorktreeOptions) -> None:
        _check_options(options)
        self.validator = None if validate is None else Validator(validate)
        self.setup = as_commands(setup) if (setup := options.get("setup")) else []
        self.setup_timeout = options.get("setup_timeout", 1800)
        self.allows_no_change = options.get("allow_no_change", False)
        self._protect, self._message = options.get("protect"), options.get("commit_message")
        self.checkout = Checkout.here(options.get("base"))
        for glob in self._protect or ():
            # This is no error, since a glob may be meant to keep new files out.
            if not Git(self.checkout.top)("ls-files", "--", *_pathspecs([glob])):
                logger.warning("protect: no file in %s matches %r", self.checkout.top, glob)
        env = self.checkout.isolating_variables()
        for argv in (*self.setup, *(self.validator.commands if self.validator else ())):
            if "/" not in argv[0]:  # a path is one in the job's folder
                try:
                    process.find_program(argv, env=env)
                except BadInput as error:
                    hint = _NOT_FROM_CHECKOUT if "PATH" in env else ""
                    raise BadInput(f"{error}{hint}") from None
        self._programs = self._programs_in_checkout()
        self._uncommitted = self._uncommitted_programs()

    def _programs_in_checkout(self) -> dict[str, str]:
        """Return the validators' programs, as each was given, by its path from the top."""
        top, found = self.checkout.top, {}
        for name in self.validator.programs() if self.validator else ():
            for way in (os.path.normpath, os.path.realpath):
                path = os.path.relpath(way(top / self.checkout.prefix / name), top)
                if not path.startswith(".."):
                    found[path] = name
        return found

    def _uncommitted_programs(self) -> list[str]:
        """Return the programs that only the user's checkout has, which set-up must then supply."""
        wanted = [path for path, name in self._programs.items() if not name.startswith("/")]
        git = Git(self.checkout.top)
        untracked = git.listed("ls-files", "--others", "--", *literal(wanted)) if wanted else []
        found = [path for path in wanted if path in untracked]
        # A shell script may build a program before it runs that program.
        words = (
            {word for argv in self.validator.commands for word in argv} if self.validator else ()
        )
        if not self.setup and (missing := [p for p in found if self._programs[p] in words]):
            raise BadInput(
                f"the validator {one_line(missing[0])} is not committed, so no job's folder would "
                "have it; commit it, or have --setup install it"
            )
        return found

    def check_base(self, stop: threading.Event) -> str | None:
        """Run set-up and the validators on the base, and return what a validator objects to.

        Raises `BadInput` if set-up fails or a validator cannot start, since no job could then pass.
        """
        if not self.setup and not self.validator:
            return None
        user = Git(self.checkout.top, self.checkout.isolating_variables(), stop)
        path = self.checkout.second_folder(f".base-{process.new_tag()}")
        where = f"{self.checkout.prefix} of " if self.checkout.prefix else ""
        on_base = f"on {self.checkout.base_name}, in {where}a fresh folder"
        try:
            place = self.fresh_folder(user, path, self.checkout.base_commit(user))
            objections = []
            for argv in self.validator.commands if self.validator else ():
                ran = process.run_for(self.setup_timeout, argv, cwd=place, env=user.env, stop=stop)
                words = f"`{shlex.join(argv)}` {process.ending(ran.status)}.\n{output_of(ran)}"
                if ran.status in (126, 127):
                    raise BadInput(words)
                objections += [words] if ran.status else []
        except (AgentError, BadInput) as error:
            why = error.detail if isinstance(error, AgentError) else error
            lacking = "" if self.setup else " with no --setup"
            raise BadInput(f"no job could pass, since {on_base}{lacking}, {why}") from None
        finally:
            cloning.remove(path)
        return f"{on_base}, {objections[0]}" if objections else None

    def fresh_folder(self, user: Git, path: Path, commit: str) -> Path:
        """Make a folder at a commit and set it up. Return the place in it where commands run."""
        git = cloning.clone(user, path, commit)
        cloning.add_submodules(user, git)
        return self.set_up(git)

    def set_up(self, git: Git) -> Path:
        """Run the set-up commands in a folder, or raise `setup_failed`. Return where they ran."""
        place, end = self.checkout.place_in(git.folder), time.monotonic() + self.setup_timeout
        env = {**git.env, inside.CHECKOUT: str(self.checkout.top)}
        for argv in self.setup:
            command = f"the set-up `{shlex.join(argv)}`"
            try:
                ran = process.run_for(
                    end - time.monotonic(), argv, cwd=place, env=env, stop=git.stop
                )
            except BadInput as error:
                raise AgentError("setup_failed", f"{command} did not start: {error}") from None
            if ran.status != 0 or ran.was_cut_short:
                too_long = f"took over {duration(self.setup_timeout)}"
                how = too_long if ran.was_cut_short else process.ending(ran.status)
                raise AgentError("setup_failed", f"{command} {how}.\n{output_of(ran)}".rstrip())
        return place

    def message_for(self, id: str, task: object) -> str:
        whole = printable(fit(str(task or id), 16 * 1024)).strip()
        fields = {"{task}": one_line(whole.partition("\n")[0], 72), "{id}": id}
        if self._message:
            return re.sub(r"\{task\}|\{id\}", lambda found: fields[found[0]], self._message)
        return "\n\n".join(dict.fromkeys([fields["{task}"], whole, f"Job: {id}"]))

    def protected_changes(self, user: Git, base: str, commit: str) -> list[str]:
        diff = ("diff", "--name-only", "--no-renames", base, commit)
        if self._protect is not None:
            return user.listed(*diff, "--", *_pathspecs(self._protect)) if self._protect else []
        if not self._programs:
            return []
        # A program that neither the base nor the user has is one that the worker is meant to write.
        changed = user.listed(*diff, "--diff-filter=a", "--", *literal(self._programs))
        if self._uncommitted:
            changed += user.listed(*diff, "--diff-filter=A", "--", *literal(self._uncommitted))
        return changed


def _pathspecs(globs: Sequence[str]) -> list[str]:
    """Git reads a glob in two ways, and a path that either matches is protected."""
    return [f":({magic}){os.path.normpath(glob)}" for glob in globs for magic in ("", "glob")]


def _check_options(options: WorktreeOptions) -> None:
    if unknown := options.keys() - WorktreeOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    seconds = options.get("setup_timeout", 1)
    check_seconds("setup_timeout", seconds, above_zero=True, most=MAX_DEADLINE)
    base, message, protect = map(options.get, ("base", "commit_message", "protect"))
    for name, text in (("base", base), ("commit_message", message)):
        if text is not None and not (isinstance(text, str) and text.strip() and "\0" not in text):
            raise BadInput(f"{name} must be text that is not blank, not {text!r:.80}")
    for field in set(re.findall(r"\{\w*\}", str(message))) - {"{task}", "{id}"}:
        raise BadInput(f"a commit message can have {{task}} and {{id}}, but not {field}")
    if protect is not None and not (
        isinstance(protect, list | tuple)
        and all(isinstance(g, str) and g and not _LEADS_OUT.search(g) for g in protect)
    ):
        raise BadInput(
            "protect must be a list of globs from the top of the repository, such as "
            f'["tests/**"], not {protect!r:.80}'
        )
    if not isinstance(options.get("allow_no_change", False), bool):
        raise BadInput("allow_no_change must be True or False")
