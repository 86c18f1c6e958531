"""One pane: finding it, looking at it, and sending it text only if it is as we last saw it."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import attrs

from mam_fsm.agents.tmux.server import SEPARATOR, NoAnswer, Refused, Server, as_path, fields, script
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.text import one_line, suggest

# Pane ids start again with each server, so an id alone could come to name a stranger.
IDENTITY = "#{pid}-#{start_time}-#{pane_id}"
#: The format that `Pane.from_address` reads.
ADDRESS = fields("#{socket_path}", "#{pane_id}", IDENTITY)

#: A pane option that names the turn of the last paste, until that turn is over.
_TURN = "@mam-fsm-turn"
# What tmux can compare by itself, in the same step as it sends. An exit or a dialog changes it.
_STAMP = (
    IDENTITY + " #{pane_pid} #{pane_dead} #{cursor_x} #{cursor_y} #{cursor_flag}"
    " #{s/[^A-Za-z0-9]/_/:pane_current_command}"
    f" #{{s/[^A-Za-z0-9]/_/:{_TURN}}}"
)
_NOTE = "@mam-fsm-draft"
# From 3.7, a stalled server cuts a format short. The last field shows that it has not.
_END = "#{pid}"
_FRAME = {
    "identity": IDENTITY,
    "stamp": _STAMP,
    "pid": "#{pane_pid}",
    "dead": "#{pane_dead}",
    "exit_status": "#{pane_dead_status}",
    "input_off": "#{pane_input_off}",
    "x": "#{cursor_x}",
    "y": "#{cursor_y}",
    "cursor_visible": "#{cursor_flag}",
    "full_screen": "#{alternate_on}",
    "width": "#{pane_width}",
    "height": "#{pane_height}",
    "tty": "#{pane_tty}",
    "command": "#{pane_current_command}",
    "cwd": "#{pane_current_path}",
    "title": "#{pane_title}",
    "note": f"#{{{_NOTE}}}",
    "turn": f"#{{{_TURN}}}",
}
_PLACE = fields(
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


@attrs.frozen(kw_only=True)
class Frame:
    """A pane at one instant. `screen` has its colours, and `note` is the last paste's note."""

    screen: str
    identity: str
    stamp: str
    pid: int = attrs.field(converter=int)
    dead: bool = attrs.field(converter=_flag)
    exit_status: str
    input_off: bool = attrs.field(converter=_flag)
    x: int = attrs.field(converter=int)
    y: int = attrs.field(converter=int)
    cursor_visible: bool = attrs.field(converter=_flag)
    full_screen: bool = attrs.field(converter=_flag)
    width: int = attrs.field(converter=int)
    height: int = attrs.field(converter=int)
    tty: str
    command: str
    cwd: str = attrs.field(converter=as_path)
    title: str
    note: str
    turn: str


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
            listing = server.run(["list-panes", "-a", "-F", fields(_PLACE, ADDRESS, "")])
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
        describe = ["display-message", "-p", "-t", self.id, fields("", *_FRAME.values(), _END)]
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
        found = dict(zip(_FRAME, values, strict=True))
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
            script(["send-keys", *keys]),
            script(["send-keys", "-c", "mam-fsm-no-client", *keys]),
        )
        alone = script(
            self._set(option, "off"),
            press,
            ["set-option", "-p", "-u", "-t", self.id, option],
            self._when(f"#{{!=:#{{{option}}},1}}", script(self._set(option, "on"))),
        )
        return self._send(seen, [self._when(f"#{{{option}}}", alone, script(press))])

    def forget_turn(self, turn: str) -> None:
        """Record that the pane's later work is not this turn's."""
        self.if_still_there(
            self._when(f"#{{==:#{{{_TURN}}},{turn}}}", script(self._set(_TURN, "")))
        )

    def if_still_there(self, *commands: list[str]) -> None:
        """Run commands unless the pane, or its server, has gone."""
        with suppress(Refused, NoAnswer):
            self.server.run(self._when(f"#{{==:{IDENTITY},{self.identity}}}", script(*commands)))

    def _send(
        self, seen: Frame, commands: list[list[str]], otherwise: Sequence[list[str]] = ()
    ) -> bool:
        # Pasting into a dead pane crashes the tmux 3.3 server, so tmux itself checks first.
        # In copy mode a paste loses its brackets, and keys never reach the program.
        send = script(["copy-mode", "-q", "-t", self.id], *commands)
        refuse = script(*otherwise, ["display-message", "-p", "changed"])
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
