"""`TmuxAgent`, its settings from the environment, and all that libtmux is used for."""

import math
import os
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.agents.profile import Profile
from mam_fsm.agents.tmux import collecting, sessions
from mam_fsm.agents.tmux.injection import AT_REST, Injection, can_clear, time_limit
from mam_fsm.agents.tmux.pane import NoAnswer, Pane, Server, as_path
from mam_fsm.agents.tmux.reservations import is_reserved, reserved
from mam_fsm.agents.tmux.watching import POLL, STEADY, Sight, Transcript, Watch
from mam_fsm.agents.turn import BaseAgent, Report, Turn, UsageFigure
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.files import StrPath
from mam_fsm.numbers import check_seconds

if TYPE_CHECKING:
    import libtmux


class TmuxAgent(BaseAgent):
    """A terminal program in a tmux pane.

    `target` is `"work:0.1"`, `"%3"`, `"work"` or a `libtmux.Pane`. `profile` is a `Profile`, a
    built-in name or a file; by default it is detected. `socket` is the server's: a path, or a name
    as in `tmux -L`. Each of the two attempts at a delivery has `settle` seconds. The agent may sit
    idle or in a dialog, with no report, for `idle_timeout` seconds. Reports go in `cwd`, by default
    the program's working folder.
    """

    stop_limit = collecting.INTERRUPT_LIMIT + 1

    def __init__(
        self,
        target: "str | libtmux.Pane",
        profile: Profile | StrPath | None = None,
        *,
        socket: StrPath | None = None,
        settle: float | None = None,
        idle_timeout: float = 120,
        cwd: StrPath | None = None,
    ) -> None:
        if not isinstance(target, str):
            target, socket = _unwrap(target)
        self.target = target
        self.profile = choose_profile(profile)
        self.settle = _settle_from_env() if settle is None else _seconds("settle", settle)
        self.idle_timeout = _seconds("idle_timeout", idle_timeout)
        self.delivery_limit = time_limit(self.settle)
        cwd = process.as_folder(cwd)
        self._cwd = None if cwd is None else Path(cwd).absolute()
        self._server = Server.at(socket)
        self._pane: Pane | None = None
        self._finding = threading.Lock()
        #: What marks the processes of a program that `start` has started.
        self._tag: str | None = None
        self._turns: dict[Turn, tuple[Injection, ExitStack]] = {}

    @classmethod
    def start(
        cls,
        argv: Sequence[StrPath],
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        profile: Profile | StrPath | None = None,
        socket: StrPath | None = None,
        name: str | None = None,
        size: tuple[int, int] = (120, 40),
        settle: float | None = None,
        idle_timeout: float = 120,
    ) -> Self:
        """Run `argv` in a new detached session, which `close()` or the end of a `with` block ends.

        The program runs in `cwd`, with `env` added to the tmux server's own environment. `name` is
        the session's, and `size` its columns and rows. The other arguments are `TmuxAgent`'s.
        """
        agent = cls("", profile, socket=socket, settle=settle, idle_timeout=idle_timeout)
        tag = process.new_tag()
        agent._pane = sessions.start(agent._server, argv, cwd, env or {}, name, size, tag)
        agent.target, agent._tag = agent._pane.name, tag
        return agent

    def close(self) -> None:
        """End the program and its session if `start` made them. Other panes are left alone."""
        if self._tag:
            sessions.close(self._found(), self._tag)
            self._tag = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"TmuxAgent({self.target!r})"

    @property
    def pane(self) -> "libtmux.Pane":
        """The pane as libtmux has it, for layout and the like. Its calls have no time limit."""
        import libtmux

        self.check()
        found = self._found()
        return libtmux.Pane.from_pane_id(libtmux.Server(socket_path=found.socket), found.id)

    def check(self) -> None:
        if self._cwd is not None and not self._cwd.is_dir():
            raise BadInput(f"the working folder {self._cwd} of pane {self.target} does not exist")
        try:
            with suppress(NoAnswer):
                self._found().frame()
        except AgentError as error:
            raise BadInput(error.detail) from None

    def obstacle(self) -> str | None:
        pane = self._found()
        if is_reserved(pane):
            return f"pane {pane.name} is in use by another job"
        watch = Watch(pane, self.profile)
        # One look can fall in a pause of the agent's work, so it must stay ready for a moment.
        end = time.monotonic() + 4 * STEADY
        while not watch.is_ready(AT_REST):
            try:
                sight = watch.look()
            except AgentError as error:
                raise BadInput(error.detail.partition("\n")[0]) from None
            if sight and sight.verdict == "draft" and can_clear(sight):
                break
            if not sight or sight.verdict != "ready" or time.monotonic() > end:
                return f"pane {pane.name} is not ready: {watch.why()}"
            time.sleep(POLL)
        folder = self.folder()
        if folder is None or not folder.is_dir():
            return f"the working folder of pane {pane.name} is gone"
        return None

    def folder(self) -> Path | None:
        if self._cwd is None:
            with suppress(AgentError, NoAnswer):
                if cwd := self._found().frame().cwd:
                    return Path(cwd)
        return self._cwd

    def address(self) -> str:
        pane = self._found()
        return f"pane {pane.id} of tmux server {pane.identity.rpartition('-')[0]}"

    def reported_usage(self) -> Collection[UsageFigure]:
        return ()

    def wait_until_unblocked(self, turn: Turn) -> None:
        watch = Watch(self._found(), self.profile)
        while not turn.stop.wait(0.25):
            sight = watch.look()
            if sight and sight.verdict != "dialog" and watch.holds(sight.verdict, STEADY):
                return

    def reserve(self, turn: Turn) -> AbstractContextManager[object]:
        # A reviewer does not wait for a job to end: that job may be waiting for a review from ours.
        return reserved(self._found(), turn, "job") if turn.role == "worker" else nullcontext()

    def reserve_turn(self, turn: Turn) -> AbstractContextManager[object]:
        return reserved(self._found(), turn, "use")

    def deliver(self, turn: Turn) -> Path | None:
        pane = self._found()
        # Plain words come first, so that a "/" or "!" never starts the input.
        words = f"Task:\n{turn.prompt}"
        transcript = Transcript(turn.job.record)
        watch = Watch(pane, self.profile, transcript)
        sent = Injection(watch, turn, words, self.settle, cwd=self._cwd)
        with ExitStack() as ending:
            ending.callback(transcript.flush)
            ending.enter_context(reserved(pane, turn, "turn"))
            with suppress(OSError):  # no turn is lost for want of this file
                ending.enter_context(
                    inside.publish_for_pane(pane.socket, pane.server_pid, pane.id, turn.variables())
                )
            ending.callback(_interrupt_if_stopped, sent)
            if turn.resumes and turn.saved.get("report"):
                sent.report, sent.progress = Path(as_path(turn.saved["report"])), "entered"
                if turn.saved.get("limit") and turn.resumes != "takeover":
                    collecting.go_on_after_limit(sent)
            else:
                sent.run()
            self._turns[turn] = sent, ending.pop_all()
        return sent.report

    def collect(self, turn: Turn) -> Report:
        sent, ending = self._turns.pop(turn)
        with ending:
            report = collecting.collect(sent, self.idle_timeout)
        assert sent.report
        sent.watch.pane.forget_turn(sent.turn_name)
        with suppress(OSError):
            for kind in ("prompt", "reminder", "again.reminder"):
                sent.report.with_suffix(f".{kind}.md").unlink(missing_ok=True)
        return report

    def _found(self) -> Pane:
        # Found once, so that a renumbered window or a new server never redirects a job.
        with self._finding:
            if self._pane is None:
                self._pane = Pane.find(self._server, self.target)
            return self._pane


def choose_profile(profile: Profile | StrPath | None) -> Profile | None:
    """Return the profile that was asked for, or the environment's, or None to detect one."""
    chosen = None if profile is None else Profile.of(profile)
    is_built_in = isinstance(profile, str) and not set(profile) & set("./")
    return chosen if is_built_in else Profile.from_env(chosen)


def agents_in_panes(socket: StrPath | None, profile: Profile | None) -> dict[str, Sight]:
    """Return, by target, a look at each of a server's panes that holds an agent.

    That is a pane that `profile` can read or, with no profile, that a built-in one fits. Raise
    `Refused` if there is no such server, and `NoAnswer` if it is stalled.
    """
    import libtmux

    # libtmux would wait for a stalled server for ever, so a call with a time limit goes first.
    server = Server.at(socket)
    path = as_path(server.run(["display-message", "-p", "#{socket_path}"]).removesuffix("\n"))
    # libtmux's `Server.panes` fails in a locale that is not UTF-8, and on a newline in any pane's
    # folder. So it is asked for the names alone, in UTF-8.
    names = "#{pane_id} #{session_name}:#{window_index}.#{pane_index}"
    found = {}
    for row in libtmux.Server(socket_path=path).cmd("-u", "list-panes", "-a", "-F", names).stdout:
        pane_id, _, target = row.partition(" ")
        with suppress(AgentError, BadInput):  # the pane has closed since it was listed
            sight = Sight.of(Pane.find(server, pane_id).frame(), profile)
            if sight.profile and (profile is None or sight.verdict != "unknown"):
                found[target] = sight
    return found


def _interrupt_if_stopped(sent: Injection) -> None:
    is_for_next_owner = sent.progress == "entered" and sent.turn.job.is_handed_on()
    if sent.turn.stop.is_set() and not is_for_next_owner:
        collecting.interrupt(sent)


def _unwrap(pane: object) -> tuple[str, StrPath | None]:
    import libtmux

    if not isinstance(pane, libtmux.Pane) or pane.pane_id is None:
        raise BadInput(f'a pane is a target such as "work:0.1" or a libtmux.Pane, not {pane!r:.80}')
    path = pane.server.socket_path
    return pane.pane_id, Path(path) if path else pane.server.socket_name


def _seconds(name: str, value: float) -> float:
    return check_seconds(name, value, above_zero=True, most=365 * 86_400)


def _settle_from_env() -> float:
    tries = _number("MAM_SKS_INJECT_TRIES") or _number("SKS_QUIESCENT_TRIES") or 40
    return min(tries * (_number("SKS_QUIESCENT_INTERVAL") or 0.5), 600)


def _number(variable: str) -> float | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise BadInput(f"{variable} must be a number above 0, not {text!r:.80}")
