"""A profile is what the library knows about one terminal program: regexes and keys, no code."""

import functools
import os
import re
from pathlib import Path

import attrs

from mam_fsm.agents.profile_fields import ProfileFields
from mam_fsm.agents.screen import Cursor, Reading, read_screen
from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath, check_keys, read_document
from mam_fsm.text import MIB, suggest

FORMAT = 1
BUILT_IN = ("claude", "codex", "gemini", "opencode")


@attrs.frozen(kw_only=True)
class Profile(ProfileFields):
    """How to read one program's screen, and which keys it takes.

    Only `prompt` is needed: a regex for the mark that starts the input box. `busy` and `dialog`
    are regexes for the signs of work and of a question. `paste` says that the program takes a
    bracketed paste. `interrupt` and `clear` are the tmux keys that stop work and empty the box.
    `headless` says how to run the program with no terminal. docs/profiles.md has every field.
    """

    @classmethod
    def named(cls, name: str) -> "Profile":
        """Return a built-in profile by `name`: `claude`, `codex`, `gemini` or `opencode`."""
        known = str(name).strip().lower()
        if known not in BUILT_IN:
            raise BadInput(f'no built-in profile is named "{name}"; {suggest(name, BUILT_IN)}')
        return _built_in(known)

    @classmethod
    def load(cls, path: StrPath) -> "Profile":
        """Read the TOML or JSON file at `path`, whose keys are the arguments of `Profile`.

        Its key `extends` names a built-in profile to start from.
        """
        fields = read_document(path, MIB)
        version = fields.pop("format", FORMAT)
        if type(version) is not int or version != FORMAT:
            raise BadInput(
                f"{path} has profile format {version!r}; this mam-fsm reads format {FORMAT}"
            )
        check_keys(fields, [*attrs.fields_dict(cls), "extends", "format"], str(path))
        fields.setdefault("name", Path(path).stem)
        try:
            if "extends" in fields:
                return attrs.evolve(cls.named(fields.pop("extends")), **fields)
            if "headless" in fields:
                fields.setdefault("prompt", "(?!)")  # it has no input box to find
            if "prompt" not in fields:
                raise BadInput('a profile needs "prompt", the mark that starts its input box')
            return cls(**fields)
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from error

    @classmethod
    def of(cls, given: "Profile | StrPath") -> "Profile":
        """Return the profile that is `given` as itself, by a built-in name, or as a file."""
        if isinstance(given, Profile):
            return given
        if isinstance(given, str) and not set(given) & set("./"):
            return cls.named(given)
        if isinstance(given, str | os.PathLike):
            return cls.load(given)
        raise BadInput(f"profile must be a Profile, a built-in name or a file, not {given!r:.80}")

    @classmethod
    def from_env(cls, base: "Profile | None" = None) -> "Profile | None":
        """Return the profile that the `MAM_INPUT_*` variables describe, if they name a prompt.

        With `base`, return it with whatever it lacks taken from the variables.
        """
        prompt = os.environ.get("MAM_INPUT_PROMPT", "").strip()
        if base is None and not prompt:
            return None
        placeholder = re.escape(os.environ.get("MAM_INPUT_PLACEHOLDER", "").strip())
        base = base or cls(re.escape(prompt), name="MAM_INPUT_PROMPT")
        try:
            return attrs.evolve(
                base,
                placeholder=base.placeholder or placeholder,
                rule=base.rule or os.environ.get("MAM_INPUT_RULE_PATTERN"),
            )
        except BadInput as error:
            raise BadInput(f"MAM_INPUT_RULE_PATTERN: {error}") from error

    @classmethod
    def detect(
        cls, screen: str, *, title: str | None = None, command: str | None = None
    ) -> "Profile | None":
        """Return the one built-in profile that fits a pane, or `None`: it may still be starting.

        `screen` is the pane's text, `title` its title, and `command` the name of its foreground
        program.
        """
        readings = {name: _built_in(name).read(screen, title=title) for name in BUILT_IN}
        by_box = [name for name, seen in readings.items() if seen.draft is not None]
        by_command = [name for name in BUILT_IN if name == command]
        by_dialog = [name for name, seen in readings.items() if seen.verdict == "dialog"]
        for names in (by_box, by_command, by_dialog):
            if len(names) == 1:
                return _built_in(names[0])
        return None

    def read(
        self,
        screen: str,
        *,
        title: str | None = None,
        cursor: Cursor | None = None,
        width: int | None = None,
    ) -> Reading:
        """Return the verdict on a screen, the draft in its box, and the rows that decided it.

        `screen`, `title` and `cursor` are as for `classify`. `width` is the pane's, in columns.
        """
        return read_screen(self, screen, title, cursor, width)

    def classify(
        self, screen: str, *, title: str | None = None, cursor: Cursor | None = None
    ) -> str:
        """Return `ready`, `busy`, `draft`, `dialog` or `unknown`.

        `screen` is a pane's plain or coloured text, and `title` the pane's title. `cursor` is
        `(x, y)` from 0 at the top left, or `(x, y, visible)`.
        """
        return self.read(screen, title=title, cursor=cursor).verdict


@functools.cache
def _built_in(name: str) -> Profile:
    return Profile.load(Path(__file__).with_name("profiles") / f"{name}.toml")
