"""Report files: where an agent writes one, how it is told to, and when it is read."""

import os
import re
import stat
import time
from contextlib import suppress
from pathlib import Path

from mam_fsm.agents import typed, verdicts
from mam_fsm.agents.turn import Report, Turn
from mam_fsm.errors import AgentError
from mam_fsm.files import private_folder, restrict
from mam_fsm.text import MIB, fit, one_line

FOLDER = ".mam-fsm-reports"

_MEANINGS = {
    "worker": (
        '"done" if you did the task, or "failed" if you could not, or need a decision and are '
        "asking for it"
    ),
    "reviewer": '"approve" if the work is good as it is, or "revise" if it must change',
}


def new_path(workdir: Path, turn: Turn) -> Path:
    """Return an absolute path that no turn has used, in a private folder that git ignores."""
    folder = workdir.absolute() / FOLDER
    if re.search("[\0-\x1f\x7f-\x9f\ufffd]", as_text(folder)):
        message = f"the name of the working folder {workdir!s:.200} cannot be written in a prompt"
        raise AgentError("injection_failed", one_line(message, 400))
    try:
        workdir.stat()  # a missing working folder is a mistake, and must not be created
        private_folder(folder)
    except OSError as error:
        message = f"cannot create {folder} for the agent's report: {error.strerror}"
        raise AgentError("injection_failed", message) from error
    label = re.sub(r"[^A-Za-z0-9._+-]", "_", f"{turn.job_id[:24] or 'turn'}-{turn.role}")
    return folder / f"{label}-{turn.round}-{os.urandom(4).hex()}.md"


def new_marker_file(report: Path) -> Path:
    """Make an empty file beside a report's place. If it goes, a report may have gone with it."""
    marker_file = report.with_suffix(".started")
    try:
        marker_file.touch(exist_ok=False)
    except OSError as error:
        message = f"cannot write in {report.parent}, where the agent reports: {error.strerror}"
        raise AgentError("injection_failed", message) from error
    return marker_file


def keep_private(report: Path) -> None:
    """Close a report and its folder to other users. The agent may have made the folder anew."""
    if os.path.lexists(report):
        with suppress(OSError):
            private_folder(report.parent)
        restrict(report)


def remove(path: Path) -> bool:
    """Delete a file, and say whether it was there and could be deleted."""
    with suppress(OSError):
        path.unlink()
        return True
    return False


def instructions(turn: Turn, path: Path | None) -> str:
    """Return the words that end a prompt. With no `path`, the report is the final message."""
    if path is None:
        where = "give your report as your final message. "
    else:
        where = f"write your report to this file.\nReport file: {as_text(path)}\n"
    if turn.schema is None:
        form = f"Its first line must be one word: {_MEANINGS[turn.role]}. Put the details"
    else:
        form = (
            "It must be the JSON that was asked for, and nothing else. If you could not do the "
            'task, its first line must be the one word "failed" instead, with the reason'
        )
    # They end in plain words, since a path under the cursor opens some agents' completion menus.
    return f"When you have finished, {where}{form} below that line."


def as_text(path: Path) -> str:
    """A path for a prompt. Agents take their text, and name their files, in UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def second_question(turn: Turn, doubt: verdicts.Unclear, *, remembers: bool) -> str:
    """Ask for an answer that is not in doubt. Unless the agent `remembers`, repeat the request."""
    answer = doubt.answer
    asked = "" if remembers else f"The request was:\n{_quoted(turn.prompt, MIB // 2)}\n\n"
    said = f"You answered:\n{_quoted(answer, 32 * 1024)}" if answer else "No answer reached me."
    if turn.schema is None:
        trouble = "I could not tell your verdict on my last request."
        wanted = "Give your report once more, with one verdict and no other."
    else:
        trouble = f"I could not use your answer to my last request, because {doubt.problem}."
        wanted = "Give your answer once more, as JSON that fits the schema."
    return f"{trouble} Do not start the work again.\n\n{asked}{said}\n\n{wanted}"


def _quoted(text: str, limit: int) -> str:
    return fit("> " + text.replace("\n", "\n> "), limit)


class WatchedReport:
    """A report file that the agent may still be writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._state: object = None
        self._since = 0.0
        self._unreadable_state: object = None

    def quiet_for(self) -> float | None:
        """Return the seconds since the file last changed, or None while there is no file."""
        try:
            found = self.path.lstat()
        except OSError:
            self._state = None
            return None
        if (state := (found.st_ino, found.st_size, found.st_mtime_ns)) != self._state:
            self._state, self._since = state, time.monotonic()
        return time.monotonic() - self._since

    def is_whole(self, turn: Turn, seconds: float) -> bool:
        """Say whether the file holds an answer, and has not changed for so long."""
        if (self.quiet_for() or 0) <= seconds or self._state == self._unreadable_state:
            return False
        try:
            _parse(self.path, turn)
        except AgentError:
            self._unreadable_state = self._state
            return False
        return True


def has_text(path: Path) -> bool:
    """Say whether the agent has begun to write its report."""
    try:
        return path.lstat().st_size > 0
    except OSError:
        return False


def take(path: Path, turn: Turn) -> Report:
    """Read a report file, and delete it unless it was bad."""
    keep_private(path)
    report = _parse(path, turn)
    remove(path)
    return report


def _parse(path: Path, turn: Turn) -> Report:
    text = verdicts.whole(_read(path).decode(errors="replace"), str(path))
    return typed.read(text, turn, str(path), is_file=True)


def _read(path: Path) -> bytes:
    # A FIFO would block us, and a link would let a sandboxed agent read through us.
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise AgentError("bad_report", f"{path} is not a plain file")
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            return file.read(verdicts.TEXT_LIMIT + 1) or b""  # one more byte shows it too long
    except OSError as error:
        raise AgentError("bad_report", f"cannot read {path}: {error.strerror}") from error
