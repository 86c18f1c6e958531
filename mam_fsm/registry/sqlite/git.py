"""Asking git about the repository that a registry's folder is in, and keeping it out of commits."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mam_fsm.errors import RegistryError
from mam_fsm.files import checkout_around
from mam_fsm.text import one_line

if TYPE_CHECKING:
    from subprocess import CompletedProcess


def _run(folder: Path, *args: str) -> "CompletedProcess[bytes]":
    import subprocess  # slow to import, and not needed outside git

    env = os.environ | {"LC_ALL": "C"}
    return subprocess.run(
        ["git", *args], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
    )


def printed(folder: Path, *args: str) -> str:
    """Return what a git command prints. Without a repository or git, that is nothing."""
    with suppress(OSError):
        if checkout_around(folder):
            return os.fsdecode(_run(folder, *args).stdout)
    return ""


def rev_parse(folder: Path, *options: str) -> str | None:
    """Return git's answer, or None outside a repository. Raise if git cannot say."""
    try:
        ran = _run(folder, "rev-parse", *options)
    except OSError as error:
        if not checkout_around(folder):
            return None
        raise RegistryError(
            f"{folder} is in a git repository, and git cannot run: {error}"
        ) from error
    if ran.returncode == 0:
        return os.fsdecode(ran.stdout).removesuffix("\n")
    if b"not a git repository (or any" in ran.stderr:
        return None
    # On macOS, a `git` that is only an offer to install it fails everywhere.
    if b"fatal:" not in ran.stderr and not checkout_around(folder):
        return None
    raise RegistryError(f"git says: {one_line(ran.stderr.decode(errors='replace'), 600)}")


def exclude(folder: Path, patterns: Iterable[str]) -> None:
    """Have git ignore these files in a folder of the user's, with no change to the checkout."""
    with suppress(OSError, RegistryError):  # a registry works without git, and in a sandbox
        own_rules = folder / ".gitignore"
        if not checkout_around(folder) or (own_rules.exists() and own_rules.read_bytes() == b"*\n"):
            return
        if (answer := rev_parse(folder, "--git-path", "info/exclude", "--show-prefix")) is None:
            return
        name, _, prefix = answer.partition("\n")
        prefix = re.sub(r"[\\*?[]", r"\\\g<0>", prefix).replace("\n", "?")
        path = folder / name
        present = path.read_bytes().splitlines() if path.exists() else []
        lines = [os.fsencode(f"/{prefix}{pattern}") for pattern in patterns]
        if missing := [line for line in lines if line not in present]:
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(b"\n".join([b"\n# A mam-fsm registry", *missing, b""]))
