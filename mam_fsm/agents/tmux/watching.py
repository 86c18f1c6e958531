"""Looking at a pane again and again: what it shows, and for how long it has shown it."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from difflib import SequenceMatcher

import attrs

from mam_fsm.agents.profile import Profile
from mam_fsm.agents.screen import Reading, plain_rows
from mam_fsm.agents.tmux import terminal
from mam_fsm.agents.tmux.pane import Frame, NoAnswer, Pane
from mam_fsm.errors import AgentError

#: Seconds between looks, while something is about to be sent or has just been.
POLL = 0.03
#: How long a verdict must hold. Half-drawn frames, and the pauses within a turn, are shorter.
STEADY = 0.5


@attrs.frozen
class Sight:
    """A frame and what it means. `unread` counts the input that the program has not taken."""

    frame: Frame
    profile: Profile | None
    reading: Reading
    unread: int = 0
    shell: bool = False

    @classmethod
    def of(cls, frame: Frame, profile: Profile | None) -> "Sight":
        """Read a frame, with the built-in profile that fits it if none is given."""
        if frame.dead:
            status = f" with status {frame.exit_status}" if frame.exit_status else ""
            return cls(frame, profile, _unknown(f"its program has exited{status}"))
        if terminal.is_shell(frame.command, frame.pid):
            why = f"a shell ({frame.command}) has the keyboard, not an agent"
            return cls(frame, profile, _unknown(why), shell=True)
        if frame.input_off:
            return cls(frame, profile, _unknown("its input is off; `select-pane -e` turns it on"))
        profile = profile or Profile.detect(frame.screen, title=frame.title, command=frame.command)
        if profile is None:
            why = "no built-in profile fits the screen; pass a profile, or set MAM_INPUT_PROMPT"
            return cls(frame, None, _unknown(why))
        cursor = (frame.x, frame.y, frame.cursor_visible)
        reading = profile.read(frame.screen, title=frame.title, cursor=cursor, width=frame.width)
        return cls(frame, profile, reading, terminal.unread_input(frame.tty))

    @property
    def verdict(self) -> str:
        return self.reading.verdict

    @property
    def picture(self) -> object:
        """What changes when the program takes text, even white space."""
        return self.text, self.frame.x, self.frame.y

    @property
    def text(self) -> str:
        return "\n".join(plain_rows(self.frame.screen)).strip("\n")

    @property
    def why(self) -> str:
        if self.unread and self.verdict in ("ready", "draft", "unknown"):
            return f"the program is not reading its input, and {self.unread} bytes wait for it"
        return self.reading.why


class Transcript:
    """Gives `record` the rows that appear on a pane's screen after the first look at it."""

    def __init__(self, record: Callable[[str], object]) -> None:
        self._record = record
        self._rows: list[str] | None = None
        self._new: list[str] = []

    def see(self, screen: str) -> None:
        rows = [row for row in screen.split("\n") if row.strip()]
        before = rows if self._rows is None else self._rows
        if rows[:1] == before[:1]:
            # Nothing has scrolled, so a row that has gone again was a spinner, or half drawn.
            self._new = [row for row in self._new if row in rows]
        self.flush()
        for change, _, _, start, end in SequenceMatcher(None, before, rows, False).get_opcodes():
            if change != "equal":
                self._new += rows[start:end]
        self._rows = rows

    def flush(self) -> None:
        if self._new:
            self._record("\n".join(self._new) + "\n")
        self._new = []


class Watch:
    """One turn's view of its pane. `sight` is the latest, and `profile` the one that was found."""

    def __init__(
        self, pane: Pane, profile: Profile | None, transcript: Transcript | None = None
    ) -> None:
        self.pane = pane
        self._transcript = transcript
        self.profile = profile
        self.sight: Sight | None = None
        #: Seconds for which the verdict and the draft, and the whole screen, have not changed.
        self.steady_for = self.still_for = 0.0
        self._looked_at = 0.0
        self._silence: NoAnswer | None = None
        self._agent_pid: int | None = None

    def look(self) -> Sight | None:
        """Look again. Return None if tmux does not answer, and raise if the agent has exited."""
        try:
            sight = Sight.of(self.pane.frame(), self.profile)
        except NoAnswer as silence:
            self._silence = silence
            self.restart_counts()
            return None
        except AgentError as error:
            raise self.error(error.reason, error.detail) from None
        self.see(sight)
        if self._agent_pid is None and sight.reading.draft is not None:
            self.profile, self._agent_pid = sight.profile, sight.frame.pid
        if sight.frame.dead or (sight.shell and self._agent_pid):
            # tmux can know of an exit before it has read the program's last words.
            time.sleep(POLL)
            with suppress(NoAnswer, AgentError):
                self.see(Sight.of(self.pane.frame(), self.profile))
            raise self.error("agent_exited", f"pane {self.pane.name}: {sight.why}")
        if self._agent_pid not in (None, sight.frame.pid):
            raise self.error("agent_exited", f"pane {self.pane.name} was respawned")
        return sight

    def restart_counts(self) -> None:
        """Start the counts again, because what was seen before a key says nothing after it."""
        self.steady_for = self.still_for = self._looked_at = 0.0

    def holds(self, verdict: str, seconds: float) -> bool:
        """Say whether the program has read all its input, and shown this verdict for so long."""
        sight = self.sight
        if sight is None or sight.verdict != verdict or sight.unread:
            return False
        return self.steady_for > seconds

    def is_ready(self, seconds: float = STEADY) -> bool:
        """Say whether the pane has been ready for so long, and also still if work may not show."""
        if self.sight is None or not self.holds("ready", seconds):
            return False
        return self.still_for > seconds or not self.sight.reading.needs_stillness

    def shows(self, field: str) -> re.Match[str] | None:
        """Search the latest screen for the regex that the profile has in this field."""
        regex = getattr(self.profile or (self.sight and self.sight.profile), field, None)
        return re.search(regex, self.sight.text, re.MULTILINE) if regex and self.sight else None

    def why(self) -> str:
        """Say what the last look found."""
        if self._silence or self.sight is None:
            return str(self._silence or "the pane was not looked at")
        if self.holds("ready", 0) and not self.is_ready(min(self.steady_for, STEADY) / 2):
            return "the screen keeps changing"
        return self.sight.why

    def error(self, reason: str, line: str) -> AgentError:
        """Return an error whose detail is one line, and then the last screen."""
        return AgentError(reason, f"{line}\n{self.sight.text}" if self.sight else line)

    def see(self, sight: Sight) -> None:
        """Take a sight as the latest."""
        if self._transcript:
            self._transcript.see(sight.text)
        now, last = time.monotonic(), self.sight
        if last is not None and self._looked_at:
            elapsed = now - self._looked_at
            self.steady_for = self.steady_for + elapsed if _gist(last) == _gist(sight) else 0
            self.still_for = self.still_for + elapsed if last.text == sight.text else 0
        self.sight, self._looked_at, self._silence = sight, now, None


def _gist(sight: Sight) -> object:
    return sight.verdict, sight.reading.draft, bool(sight.unread)


def _unknown(why: str) -> Reading:
    return Reading("unknown", None, why)
