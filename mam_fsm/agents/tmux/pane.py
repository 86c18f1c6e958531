"""Talking to tmux: finding a pane, capturing it, and sending it text only if it has not changed.

libtmux is not used here. It cannot limit a call's time, and a stopped server never answers. It also
cannot feed a call text, or check a pane and send to it in one step.
"""

import os
import re
import secrets
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import attrs

from mam_fsm import inside
from mam_fsm.errors import AgentError, BadInput, MamError
from mam_fsm.files import StrPath
from mam_fsm.text import duration, one_line, suggest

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
            found = re.match(r"tmux (\d+)\.(\d+)", said)
            if found and (int(found[1]), int(found[2])) < _OLDEST:
                raise BadInput(f"{one_line(said)} is too old; install tmux 3.2 or newer")

    def run(self, *commands: list[str], stdin: bytes = b"") -> str:
        """Run commands back to back in one call, and return what they print."""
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
    """tmux 3.4 prints `$name` as `\\$name`. The separator holds one, which shows if it did."""
    if SEPARATOR.replace("$", "\\$") not in line:
        return line
    return re.sub(r"\\\$(?=[A-Za-z_{])", "$", line)


def as_path(said: str) -> str:
    """tmux speaks UTF-8 whatever our locale is. Return a path as this process names it."""
    return os.fsdecode(said.encode(errors="surrogateescape"))


def _fields(*formats: str) -> str:
    """Return one tmux format whose output splits at `SEPARATOR` into these formats' values."""
    return SEPARATOR.join(formats)


def _script(*commands: list[str]) -> str:
    """Quote commands as the one argument that `if-shell` takes."""
    return " ; ".join(
        " ".join("'" + arg.replace("'", "'\"'\"'") + "'" for arg in command) for command in commands
    )


# Pane ids start again with each server, so an id alone could come to name another pane.
_IDENTITY = "#{pid}-#{start_time}-#{pane_id}"
#: The format that `Pane.from_address` reads.
ADDRESS = _fields("#{socket_path}", "#{pane_id}", _IDENTITY)

#: A pane option that names the turn of the last paste, until that turn is over.
_TURN = "@mam-fsm-turn"
# What tmux can compare by itself, in the same step as it sends. An exit or a dialog changes it.
_STAMP = (
    _IDENTITY + " #{pane_pid} #{pane_dead} #{cursor_x} #{cursor_y} #{cursor_flag}"
    " #{s/[^A-Za-z0-9]/_/:pane_current_command}"
    f" #{{s/[^A-Za-z0-9]/_/:{_TURN}}}"
)
#: A pane option by which a later turn can tell that a draft is the last paste.
_NOTE = "@mam-fsm-draft"
# From 3.7, a stalled server cuts a format short. The last field shows that it has not.
_END = "#{pid}"
_PLACE = _fields(
    "#{session_name}",
    "#{session_id}",
    "#{window_index}",
    "#{window_name}",
    "#{window_id}",
    "#{window_active}",
    "#{pane_index}",
    "#{pane_active}",
)


def _flag(value: str) -> bool:
    return value == "1"


def _from_tmux(format: str, converter: Callable[[str], object] = str) -> Any:
    return attrs.field(converter=converter, metadata={"format": format})


@attrs.frozen(kw_only=True)
class Frame:
    """A pane at one instant. `screen` has its colours, and `note` is the last paste's note."""

    screen: str
    identity: str = _from_tmux(_IDENTITY)
    stamp: str = _from_tmux(_STAMP)
    pid: int = _from_tmux("#{pane_pid}", int)
    dead: bool = _from_tmux("#{pane_dead}", _flag)
    exit_status: str = _from_tmux("#{pane_dead_status}")
    input_off: bool = _from_tmux("#{pane_input_off}", _flag)
    x: int = _from_tmux("#{cursor_x}", int)
    y: int = _from_tmux("#{cursor_y}", int)
    cursor_visible: bool = _from_tmux("#{cursor_flag}", _flag)
    full_screen: bool = _from_tmux("#{alternate_on}", _flag)
    width: int = _from_tmux("#{pane_width}", int)
    height: int = _from_tmux("#{pane_height}", int)
    tty: str = _from_tmux("#{pane_tty}")
    command: str = _from_tmux("#{pane_current_command}")
    cwd: str = _from_tmux("#{pane_current_path}", as_path)
    title: str = _from_tmux("#{pane_title}")
    note: str = _from_tmux(f"#{{{_NOTE}}}")
    turn: str = _from_tmux(f"#{{{_TURN}}}")


_FRAME = {field.name: field.metadata["format"] for field in attrs.fields(Frame) if field.metadata}


@attrs.frozen
class Pane:
    """A pane of one run of one server. `name` is what the user called it."""

    name: str
    socket: str = attrs.field(converter=as_path)
    id: str
    identity: str

    @classmethod
    def from_address(cls, name: str, address: str) -> Self:
        return cls(name, *address.rstrip("\n").split(SEPARATOR))

    @classmethod
    def find(cls, server: Server, target: str) -> Self:
        """Resolve a target. tmux would take `kee` for `keep`, so the names are compared here."""
        server.check_version()
        try:
            listing = server.run(["list-panes", "-a", "-F", _fields(_PLACE, ADDRESS, "")])
        except (Refused, NoAnswer) as error:
            raise BadInput(f'cannot look for pane "{one_line(target)}": {error}') from None
        found, known = set(), []
        for row in listing.split(f"{SEPARATOR}\n")[:-1]:
            *place, address = row.split(SEPARATOR, _PLACE.count(SEPARATOR) + 1)
            pane, names = cls.from_address(target, address), _names(*place)
            known.append(names[0])
            if target.removeprefix("=").replace(":=", ":") in (pane.id, *names):
                found.add(pane)
        if not found:
            raise BadInput(f'no tmux pane "{one_line(target)}"; {suggest(target, known)}')
        if len(found) > 1:
            ids = ", ".join(sorted(pane.id for pane in found))
            raise BadInput(f'"{one_line(target)}" names several tmux panes; give one of {ids}')
        return found.pop()

    @property
    def server(self) -> Server:
        return Server(("-S", self.socket))

    @property
    def server_pid(self) -> str:
        return self.identity.partition("-")[0]

    def frame(self) -> Frame:
        """Capture the pane. Raise `agent_exited` if it is gone, and `NoAnswer` if tmux hangs."""
        capture = ["capture-pane", "-p", "-e", "-t", self.id]
        describe = ["display-message", "-p", "-t", self.id, _fields("", *_FRAME.values(), _END)]
        try:
            screen, *values = self.server.run(capture, describe).removesuffix("\n").split(SEPARATOR)
        except Refused as error:
            raise AgentError("agent_exited", f"pane {self.name} is gone: {error}") from None
        if (screen or values) and (len(values) <= len(_FRAME) or not values.pop()):
            raise NoAnswer("tmux cut its answer short")
        # A server that is shutting down answers with nothing.
        if values[:1] != [self.identity]:
            message = f"pane {self.name} is gone: its tmux server was stopped or restarted"
            raise AgentError("agent_exited", message)
        found: dict[str, Any] = dict(zip(_FRAME, values, strict=True))
        if not found["pid"]:  # from 3.8 a dead pane has none, perhaps before it is called dead
            found |= {"pid": "0", "dead": "1"}
        return Frame(screen=screen, **found)

    def paste(self, seen: Frame, text: str, note: str | None = None, turn: str = "") -> bool:
        """Paste text, and keep a note and its turn with the pane. False means nothing was sent."""
        buffer = f"mam-fsm-{secrets.token_hex(6)}"
        try:
            self.server.run(["load-buffer", "-b", buffer, "-"], stdin=text.encode())
        except (Refused, NoAnswer):
            return False
        notes = [] if note is None else [self._set(_NOTE, note), self._set(_TURN, turn)]
        paste = ["paste-buffer", "-p", "-r", "-d", "-b", buffer, "-t", self.id]
        return self._send(seen, [*notes, paste], otherwise=[["delete-buffer", "-b", buffer]])

    def press(self, seen: Frame, key: str) -> bool:
        """Press one key, in this pane alone. False means that it was not sent."""
        # From 3.7, keys are refused if the client last used is read-only, on any session. Naming a
        # client that does not exist leaves none to ask, but before 3.4 there is no `-c`.
        keys, option = ["-t", self.id, "--", key], "synchronize-panes"
        press = self._when(
            "#{m:3.[23]*,#{version}}",
            _script(["send-keys", *keys]),
            _script(["send-keys", "-c", "mam-fsm-no-client", *keys]),
        )
        alone = _script(
            self._set(option, "off"),
            press,
            ["set-option", "-p", "-u", "-t", self.id, option],
            self._when(f"#{{!=:#{{{option}}},1}}", _script(self._set(option, "on"))),
        )
        return self._send(seen, [self._when(f"#{{{option}}}", alone, _script(press))])

    def forget_turn(self, turn: str) -> None:
        """Record that the pane's later work is not this turn's."""
        self.if_still_there(
            self._when(f"#{{==:#{{{_TURN}}},{turn}}}", _script(self._set(_TURN, "")))
        )

    def if_still_there(self, *commands: list[str]) -> None:
        """Run commands unless the pane, or its server, has gone."""
        with suppress(Refused, NoAnswer):
            self.server.run(self._when(f"#{{==:{_IDENTITY},{self.identity}}}", _script(*commands)))

    def _send(
        self, seen: Frame, commands: list[list[str]], otherwise: Sequence[list[str]] = ()
    ) -> bool:
        # Pasting into a dead pane crashes the tmux 3.3 server, so tmux itself checks first.
        # In copy mode a paste loses its brackets, and keys never reach the program.
        send = _script(["copy-mode", "-q", "-t", self.id], *commands)
        refuse = _script(*otherwise, ["display-message", "-p", "changed"])
        try:
            said = self.server.run(self._when(f"#{{==:{_STAMP},{seen.stamp}}}", send, refuse))
        except (Refused, NoAnswer):
            return True  # It may have arrived, or may yet, so it must never be sent again.
        return said.strip() != "changed"

    def _when(self, condition: str, *branches: str) -> list[str]:
        return ["if-shell", "-F", "-t", self.id, condition, *branches]

    def _set(self, option: str, value: str) -> list[str]:
        return ["set-option", "-p", "-t", self.id, option, value]


def _names(
    session: str,
    session_id: str,
    window: str,
    window_name: str,
    window_id: str,
    window_active: str,
    pane: str,
    pane_active: str,
) -> list[str]:
    """Every target that names a pane, the usual one first. A part left out means the active one."""
    windows = [window, window_name, *([""] if _flag(window_active) else [])]
    places = [f"{s}:{w}" for s in (session, session_id) for w in windows] + [window_id]
    if _flag(window_active):
        places += [session, session_id]
    return [f"{place}.{pane}" for place in places] + (places if _flag(pane_active) else [])
