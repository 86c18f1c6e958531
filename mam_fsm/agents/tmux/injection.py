"""Getting a prompt into a pane exactly once.

The table `specs.injection` decides which state follows which, and how long each may take.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import attrs

from mam_fsm.agents import reports
from mam_fsm.agents.profile import BUILT_IN, Profile
from mam_fsm.agents.tmux.pane import CALL_LIMIT
from mam_fsm.agents.tmux.pastes import PastedPrompt, compose, is_leftover
from mam_fsm.agents.tmux.terminal import foreground_pid
from mam_fsm.agents.tmux.watching import POLL, STEADY, Sight, Watch
from mam_fsm.agents.turn import Turn
from mam_fsm.errors import AgentError
from mam_fsm.machine import clocks
from mam_fsm.specs import injection
from mam_fsm.text import duration, one_line

log = logging.getLogger("mam_fsm")

#: How long a pane must stay ready if it was found ready, and would show any work.
AT_REST = 0.25
#: How long a dialog must stay before a job that can wait for a person does so.
BLOCKED_AFTER = 2.0
#: How long a draft must sit unchanged before it counts as stuck, or as all that will be drawn.
PATIENCE = 2.0

_WAITED_FOR = {
    "untouched": "an empty input box",
    "pasted": "the paste to be echoed",
    "entered": "the prompt to be accepted",
}
_LEFT_BEHIND = {
    "untouched": "The prompt was not sent.",
    "pasted": "No Enter was sent; the paste may show up as a draft.",
    "entered": "An Enter was sent and may still land.",
}


_table = lru_cache(maxsize=32)(injection)


def time_limit(settle: float) -> float:
    """The longest that an injection takes, if tmux stops answering at the worst moment."""
    return (_table(settle).deadline or 0) + CALL_LIMIT + 1


class Injection:
    """One prompt on its way to one pane. Each state's work is a method that returns an event."""

    def __init__(
        self,
        watch: Watch,
        turn: Turn,
        words: str,
        settle: float,
        *,
        cwd: Path | None = None,
        report: Path | None = None,
    ) -> None:
        self.watch, self.turn, self.words, self.settle, self.cwd = watch, turn, words, settle, cwd
        #: Where the agent is told to report. It is chosen at the paste, unless it was given.
        self.report = report
        self._is_follow_up = report is not None
        #: It has no pieces until the first paste.
        self.message = PastedPrompt(())
        #: The last thing that may have reached the pane: untouched, pasted or entered.
        self.progress = "untouched"
        #: The latest sight of the message in the input box.
        self.echo: Sight | None = None
        self._pieces_sent = 0
        self._before_piece: object = None
        self._steady = min(STEADY, settle / 2)
        self._patience = min(PATIENCE, max(settle / 3, STEADY))
        self._spec = _table(settle)
        self._clocks: list[clocks.Running] = []

    @property
    def turn_name(self) -> str:
        """What marks the pane as at work on this turn. A second question has the same name."""
        return self.report.stem.removesuffix(".again") if self.report else ""

    def run(self) -> None:
        """Return once the agent has the prompt, or raise."""
        at = self._spec.start()
        while at.outcome is None:
            self._clocks = clocks.on_entering(self._spec, at.state, time.monotonic(), self._clocks)
            try:
                event = _ACTIONS[at.state](self)
            except AgentError:
                # An agent can take its prompt, report and exit between two looks.
                if not self._is_answered():
                    raise
                return
            at = self._spec.step(at, event)
        if at.outcome == "cancelled":
            raise self.watch.error("injection_failed", f"pane {self.watch.pane.name}: stopped")
        if at.outcome == "failure":
            tried = f"2 attempts of up to {duration(self.settle)}"
            line = f"gave up after {tried} {self._hindrance()}. {_LEFT_BEHIND[self.progress]}"
            raise self.watch.error("injection_failed", line)

    def raise_if_blocked(self, seconds: float = BLOCKED_AFTER) -> None:
        """Raise `agent_blocked` if a dialog has shown for so long, and the job can wait."""
        if self.turn.can_block and self.watch.holds("dialog", seconds):
            raise self.watch.error("agent_blocked", f"pane {self.watch.pane.name} shows a dialog")

    def wait(self) -> str:
        hold = min(AT_REST, self._steady)
        for sight in self._looks():
            if self._is_answered():
                return "cancel"
            self.raise_if_blocked(min(BLOCKED_AFTER, self.settle / 2))
            if sight.verdict != "ready" or sight.reading.needs_stillness:
                hold = self._steady
            if self.watch.is_ready(hold):
                return "ready"
            if self._is_still("draft", self._steady) and can_clear(sight):
                return "leftover"
        return self._out_of_time()

    def clear(self) -> str:
        sight, profile = self._seen()
        log.info("pane %s: clearing a draft that an earlier turn left", self.watch.pane.name)
        for key in profile.clear:
            self.watch.pane.press(sight.frame, key)
        self._sent()
        for later in self._looks():
            if later.reading.draft == "":
                return "cleared"
        return self._out_of_time()

    def paste(self) -> str:
        sight, profile = self._seen()
        if not self.message.pieces:
            self.message = self._compose(sight, profile)
        # From here on the agent may have the prompt, so a later owner must not send it again.
        assert self.report
        self.turn.job.save({"report": reports.as_text(self.report), "pane": self._pane_facts()})
        event = "cancel" if self.turn.stop.is_set() else self._paste_a_piece(sight)
        if event == "changed" and not self._is_follow_up:
            self.turn.job.save({"report": None})
        return event

    def await_echo(self) -> str:
        gap = self._seen()[1].enter_gap
        if self.progress == "entered":
            gap = max(gap, self._patience)  # The usual gap has just proved too short.
        for sight in self._looks():
            if self._is_accepted(sight):
                return "accepted"
            if self._pieces_sent < len(self.message.pieces):
                # Some releases of Claude Code keep only the last of pastes that come together.
                if self._shows_the_last_piece(sight):
                    self._paste_a_piece(sight)
            elif self._is_echoed(sight, gap):
                self.echo = sight
                return "echoed"
        return self._out_of_time()

    def submit(self) -> str:
        if self.turn.stop.is_set():
            return "cancel"
        if not self.watch.pane.press(self._seen()[0].frame, "Enter"):
            self.watch.restart_counts()
            return "changed"
        return self._sent("entered")

    def confirm(self) -> str:
        for sight in self._looks():
            if self._is_accepted(sight):
                return "accepted"
            if self._is_echoed(sight, self._patience):
                return "stuck"
        return self._out_of_time()

    def probe(self) -> str:
        # A program that froze after it read our Enter looks just like one that dropped it. A
        # second Enter could answer its next dialog, while dialogs ignore a paste.
        log.info("pane %s: the prompt is still in the input box", self.watch.pane.name)
        return self._sent() if self.watch.pane.paste(self._seen()[0].frame, " ") else "changed"

    def resume(self) -> str:
        log.info("retrying once, after %s", self._hindrance())
        return self.progress

    def _looks(self) -> Iterator[Sight]:
        """Look until a clock runs out or the turn is stopped."""
        while not self.turn.stop.is_set() and time.monotonic() < clocks.first_due(self._clocks).due:
            if sight := self.watch.look():
                yield sight
            # Nothing is about to happen while a verdict has been the same for long.
            self.turn.stop.wait(POLL if self.watch.steady_for < 2 * PATIENCE else 4 * POLL)

    def _out_of_time(self) -> str:
        if self.turn.stop.is_set():
            return "cancel"
        return clocks.event_of(clocks.first_due(self._clocks), self._spec)

    def _sent(self, progress: str | None = None) -> str:
        self.progress = progress or self.progress
        self.watch.restart_counts()
        return "sent"

    def _seen(self) -> tuple[Sight, Profile]:
        assert self.watch.sight and self.watch.profile, "only a seen input box leads here"
        return self.watch.sight, self.watch.profile

    def _pane_facts(self) -> dict[str, Any]:
        """What an `Orphan` needs to find and read this pane from any process."""
        pane, (sight, profile) = self.watch.pane, self._seen()
        is_built_in = profile.name in BUILT_IN and profile == Profile.named(profile.name)
        fields = attrs.asdict(profile, filter=lambda field, _: field.name != "headless")
        socket = reports.as_text(Path(pane.socket))
        return {
            "host": os.uname().nodename,
            "address": [one_line(pane.name), socket, pane.id, pane.identity],
            "program": foreground_pid(sight.frame.pid),
            "profile": profile.name if is_built_in else fields,
        }

    def _compose(self, sight: Sight, profile: Profile) -> PastedPrompt:
        if self.report is None:
            if not (self.cwd or sight.frame.cwd):
                line = f"tmux cannot tell the working folder of {self.watch.pane.name}; pass cwd="
                raise self.watch.error("injection_failed", line)
            self.report = reports.new_path(self.cwd or Path(sight.frame.cwd), self.turn)
        prompt = f"{self.words}\n\n{reports.instructions(self.turn, self.report)}"
        prompt_file = self.report.with_suffix(
            ".reminder.md" if self._is_follow_up else ".prompt.md"
        )
        if self._is_follow_up:
            reports.remove(prompt_file)  # a turn that is picked up can have had one already
        return compose(prompt, profile, sight.frame, prompt_file)

    def _paste_a_piece(self, sight: Sight) -> str:
        so_far = self.message.first(self._pieces_sent + 1)
        if not self.watch.pane.paste(sight.frame, so_far.pieces[-1], so_far.note, self.turn_name):
            self.watch.restart_counts()
            return "changed"
        self._pieces_sent += 1
        self._before_piece = sight.picture
        return self._sent("pasted")

    def _shows_the_last_piece(self, sight: Sight) -> bool:
        if sight.verdict != "draft" or sight.unread:
            return False
        # A piece of white space may change nothing that can be seen.
        has_moved = sight.picture != self._before_piece or self.watch.steady_for > self._patience
        return has_moved and self.message.first(self._pieces_sent).is_whole_in(sight.reading)

    def _is_still(self, verdict: str, seconds: float) -> bool:
        return self.watch.holds(verdict, seconds) and self.watch.still_for > seconds

    def _is_answered(self) -> bool:
        return self.report is not None and reports.has_text(self.report)

    def _is_echoed(self, sight: Sight, seconds: float) -> bool:
        profile, draft = self._seen()[1], sight.reading.draft or ""
        # An Enter that became a newline can move the cursor out of what a profile calls a box.
        same_text = self.echo is not None and sight.text.split() == self.echo.text.split()
        if same_text and self._shows_its_work() and self._is_still("unknown", seconds):
            return True
        if not self.message.ends_in(draft, profile):
            seconds = max(seconds, self._patience)
        return self.watch.holds("draft", seconds) and self.message.shows_in(sight.reading, profile)

    def _is_accepted(self, sight: Sight) -> bool:
        if self._is_answered():
            return True
        if self.progress != "entered":
            return False
        if sight.reading.draft:
            # Someone may start on a draft of their own as soon as the box is free.
            ours = self.message.shows_in(sight.reading, self._seen()[1])
            return not ours and self.watch.holds("busy", STEADY)
        if sight.verdict == "unknown":
            return not self._shows_its_work() and self.watch.holds("unknown", self._steady)
        return self.watch.holds(sight.verdict, STEADY if sight.verdict == "dialog" else 2 * POLL)

    def _shows_its_work(self) -> bool:
        """A program that reads lines just leaves its prompt behind. Others show that they work."""
        profile = self._seen()[1]
        return profile.paste and profile.shows_busy

    def _hindrance(self) -> str:
        why = self.watch.why()
        if self.progress == "pasted" and self.watch.holds("draft", 0):
            why = "the input box holds other text"
        return f"waiting for {_WAITED_FOR[self.progress]} in pane {self.watch.pane.name}: {why}"


def can_clear(sight: Sight) -> bool:
    """Say whether the draft is provably ours, and the profile knows how to remove it."""
    profile, draft = sight.profile, sight.reading.draft
    return bool(
        profile and profile.clear and draft and is_leftover(draft, profile, sight.frame.note)
    )


_ACTIONS: dict[str, Callable[[Injection], str]] = {
    "waiting": Injection.wait,
    "clearing": Injection.clear,
    "pasting": Injection.paste,
    "echoing": Injection.await_echo,
    "submitting": Injection.submit,
    "confirming": Injection.confirm,
    "probing": Injection.probe,
    "retrying": lambda _: "retry",
    "resuming": Injection.resume,
}
