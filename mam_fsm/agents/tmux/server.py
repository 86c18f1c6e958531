"""Calls to one tmux server, each with a time limit."""

import os
import re
import secrets
import subprocess
from contextlib import suppress
from typing import Self

import attrs

from mam_fsm import inside
from mam_fsm.errors import BadInput, MamError
from mam_fsm.files import StrPath
from mam_fsm.text import duration, one_line

CALL_LIMIT = 5.0
_OLDEST = (3, 2)

# Titles and paths are other programs' text, so they must not be able to guess this.
SEPARATOR = f"|$s{secrets.token_hex(6)}|"


class Refused(MamError):
    """tmux ran, and said no: there is no such server or pane, for example."""


class NoAnswer(MamError):
    """tmux did not answer in time. What was asked may still be done later."""


@attrs.frozen
class Server:
    """The options that choose a tmux server. With none, tmux chooses as it does in a shell."""

    options: tuple[str, ...] = ()

    @classmethod
    def at(cls, socket: StrPath | None) -> Self:
        """Take a socket's path, or a name as in `tmux -L`."""
        if socket is None:
            return cls()
        if not isinstance(socket, str | os.PathLike) or not socket or "\0" in os.fspath(socket):
            raise BadInput(f"socket must be a tmux socket's path or name, not {socket!r}")
        if isinstance(socket, str) and "/" not in socket:
            return cls(("-L", socket))
        return cls(("-S", os.path.abspath(socket)))  # noqa: PTH100

    def check_version(self) -> None:
        """Refuse a tmux that lacks what a safe paste needs. A build with no number passes."""
        with suppress(Refused, NoAnswer):
            said = self.run(["-V"]).strip()
            if (found := re.match(r"tmux (\d+)\.(\d+)", said)) and (
                int(found[1]),
                int(found[2]),
            ) < _OLDEST:
                raise BadInput(f"{one_line(said)} is too old; install tmux 3.2 or newer")

    def run(self, *commands: list[str], stdin: bytes = b"") -> str:
        """Run commands back to back in one call, and return what they print."""
        # libtmux cannot limit a call's time or feed it text, and a stopped server never answers.
        argv = ["tmux", "-u", *self.options]
        for command in commands:
            # tmux takes a ";" at the end of any argument for the end of the command.
            argv += [f"{arg[:-1]}\\;" if arg.endswith(";") else arg for arg in command] + [";"]
        try:
            # In its own session, the call is not cut in half by a Ctrl-C at our terminal.
            done = subprocess.run(
                argv[:-1],
                input=stdin,
                capture_output=True,
                timeout=CALL_LIMIT,
                env=_environment(),
                start_new_session=True,
            )
        except FileNotFoundError:
            raise BadInput("tmux is not on PATH; install tmux 3.2 or newer") from None
        except subprocess.TimeoutExpired:
            raise NoAnswer(f"tmux did not answer within {duration(CALL_LIMIT)}") from None
        if done.returncode:
            said = one_line(done.stderr.decode(errors="replace"))
            raise Refused(said or f"tmux exited with status {done.returncode}")
        return "\n".join(map(_unescaped, done.stdout.decode(errors="surrogateescape").split("\n")))


def _environment() -> dict[str, str] | None:
    """A call may start the server, which hands its environment to every pane that it ever makes."""
    if inside.JOB_ID not in os.environ:
        return None
    return {name: value for name, value in os.environ.items() if name not in inside.ALL}


def _unescaped(line: str) -> str:
    """tmux 3.4 prints `$name` as `\\$name`. The separator holds one, and so gives that away."""
    if SEPARATOR.replace("$", "\\$") not in line:
        return line
    return re.sub(r"\\\$(?=[A-Za-z_{])", "$", line)


def as_path(said: str) -> str:
    """tmux speaks UTF-8 whatever our locale is. Return a path as this process names it."""
    return os.fsdecode(said.encode(errors="surrogateescape"))


def fields(*formats: str) -> str:
    """Return one tmux format whose output splits at `SEPARATOR` into these formats' values."""
    return SEPARATOR.join(formats)


def script(*commands: list[str]) -> str:
    """Quote commands as the one argument that `if-shell` takes."""
    return " ; ".join(
        " ".join("'" + arg.replace("'", "'\"'\"'") + "'" for arg in command) for command in commands
    )
