"""An orphan is a turn that its pane goes on with, although no owner waits for the report."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mam_fsm.agents import reports
from mam_fsm.agents.profile import Profile
from mam_fsm.agents.tmux import collecting
from mam_fsm.agents.tmux.injection import Injection
from mam_fsm.agents.tmux.pane import Pane, as_path
from mam_fsm.agents.tmux.reservations import is_in_turn_of
from mam_fsm.agents.tmux.terminal import foreground_pid
from mam_fsm.agents.tmux.watching import Watch
from mam_fsm.agents.turn import Turn
from mam_fsm.errors import AgentError, BadInput


class Orphan:
    """A turn that was never collected, rebuilt from what it `saved`."""

    def __init__(self, job_id: str, saved: Mapping[str, Any]) -> None:
        self.job_id, self._facts = job_id, saved["pane"]
        self.pane = Pane(*self._facts["address"])
        self._report = Path(as_path(saved["report"]))
        stored = self._facts["profile"]
        profile = Profile.named(stored) if isinstance(stored, str) else Profile(**stored)
        self._watch = Watch(self.pane, profile)
        self._sent = Injection(self._watch, Turn("", job_id=job_id), "", 1, report=self._report)
        self._sent.progress = "entered"

    def work(self) -> str | None:
        """Say that the pane is, or may be, at work on this turn. None means that it is not."""
        name = f"pane {self.pane.name}"
        try:
            if not self._may_go_on():
                return None
        except (AgentError, BadInput):
            if (host := self._facts["host"]) == os.uname().nodename:
                return None
            return f"{name} on host {host} may still be at work"
        if self._watch.sight is None:
            return f"{name} may still be at work ({self._watch.why()})"
        return f"{name} is still at work" if self._is_busy() else None

    def interrupt(self) -> bool:
        """Stop the work, if it is this turn's. Say whether it was seen to stop."""
        try:
            if not self._may_go_on() or not self._is_busy():
                return False
            collecting.interrupt(self._sent)
            if self._watch.look() is None or self._is_busy():
                return False
        except (AgentError, BadInput):
            return False
        self.pane.forget_turn(self._sent.turn_name)
        return True

    def _may_go_on(self) -> bool:
        """Look at the pane. Raise if it is gone, or if there is no tmux here."""
        # Work after the report is someone else's. A living owner interrupts its turn itself.
        if reports.has_text(self._report) or is_in_turn_of(self.pane, self.job_id):
            return False
        if (sight := self._watch.look()) is None:
            return True
        if sight.frame.turn != self._sent.turn_name:
            return False
        # The pane may run a new agent by now, which never had the prompt.
        return bool(self._facts["program"] == foreground_pid(sight.frame.pid))

    def _is_busy(self) -> bool:
        sight, profile = self._watch.sight, self._watch.profile
        assert profile
        return sight is not None and sight.verdict == ("busy" if profile.shows_busy else "unknown")
