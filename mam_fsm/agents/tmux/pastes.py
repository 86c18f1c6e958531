"""What is pasted for a prompt, and how it is recognised in an input box."""

import hashlib
import re
import unicodedata
from pathlib import Path

import attrs

from mam_fsm.agents.profile import BUILT_IN, Profile
from mam_fsm.agents.reports import as_text
from mam_fsm.agents.screen import Reading, cells
from mam_fsm.agents.tmux.pane import Frame
from mam_fsm.agents.tmux.terminal import may_have_shell
from mam_fsm.errors import AgentError
from mam_fsm.files import open_private
from mam_fsm.text import printable

#: A prompt of more characters than this goes in a file.
PASTE_LIMIT = 100_000

_ANY_CHIP = r"\[[^\[\]]*(?:\d|[Pp]aste)[^\[\]]*\]"
#: Every program with a `chip` collapses a paste of more characters than this.
_COLLAPSED = 1000
#: Claude Code folds the middle of a longer draft, and each piece takes a look or two.
_PIECEWISE_CHARS, _PIECEWISE_PIECES = 9000, 30
#: Fewer letters than this do not tell our text from someone else's.
_FEWEST_LETTERS = 12
#: A path with no character that any shell acts on.
_PLAIN_PATH = re.compile(r"[\w /.,:@%+=\x80-\U0010ffff-]+")


@attrs.frozen
class PastedPrompt:
    """The pastes that make up one prompt."""

    pieces: tuple[str, ...]

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def note(self) -> str:
        """What `is_leftover` needs, without the text itself."""
        return f"{_digest(self.text)}:{len(self.text)}"

    def first(self, count: int) -> "PastedPrompt":
        return PastedPrompt(self.pieces[:count])

    def is_whole_in(self, reading: Reading) -> bool:
        """Say whether the box holds all of this message, as far as it lets us see."""
        whole, seen = _letters(self.text), _letters(reading.draft or "")
        return whole.endswith(seen) if reading.is_cut else whole == seen

    def shows_in(self, reading: Reading, profile: Profile) -> bool:
        """Say whether a draft is this message, a part of it, or a collapsed paste, and no more."""
        draft = reading.draft or ""
        if len(self.pieces) > 1:
            return self.is_whole_in(reading)
        whole, words = _letters(self.text), self._without_chips(draft, profile)
        if words == draft and len(_letters(draft)) < _FEWEST_LETTERS:
            return False
        return all(_letters(row) in whole for row in words.split("\n"))

    def has_ending(self, draft: str) -> bool:
        """Say whether a draft is exactly the end of this message, with its report's name."""
        return "Report file:" in draft and _without_space(self.text).endswith(_without_space(draft))

    def ends_in(self, draft: str, profile: Profile) -> bool:
        """Say whether the end of the message has been drawn."""
        tail = _letters(self.text)[-_FEWEST_LETTERS:]
        return _letters(draft).endswith(tail) or self._without_chips(draft, profile) != draft

    def _without_chips(self, draft: str, profile: Profile) -> str:
        def unless_ours(found: re.Match[str]) -> str:
            return found[0] if _without_space(found[0]) in _without_space(self.text) else "\n"

        for chip in filter(None, (profile.chip, _ANY_CHIP)):
            draft = re.sub(chip, unless_ours, draft)
        return draft


def compose(prompt: str, profile: Profile, frame: Frame, prompt_file: Path) -> PastedPrompt:
    """Return what to paste. A prompt that cannot go in whole is written to `prompt_file`.

    So is one that a shell might run, since a terminal hands unread input to its next reader.
    """
    text = printable(prompt.replace("\r\n", "\n").replace("\r", "\n"))
    if profile.paste and len(text) <= PASTE_LIMIT:
        pieces = _split(text, profile)
        agents = (*BUILT_IN, profile.name)
        if _can_be_seen(pieces, profile, frame) and not may_have_shell(frame.pid, agents):
            return PastedPrompt(pieces)
    try:
        with open(
            prompt_file, "x", encoding="utf-8", errors="backslashreplace", opener=open_private
        ) as file:
            file.write(f"{prompt}\n")
    except OSError as error:
        message = f"cannot write the prompt to {prompt_file}: {error.strerror}"
        raise AgentError("injection_failed", message) from error
    name = _harmless_name(prompt_file, Path(frame.cwd))
    return PastedPrompt((f"Read my request in this file and carry it out. Prompt file: {name}",))


def _harmless_name(file: Path, cwd: Path) -> str:
    """Name a file so that a shell finds no command in the name. Shells differ on quoting."""
    paths = [file, file.relative_to(cwd)] if file.is_relative_to(cwd) else [file]
    return next(filter(_PLAIN_PATH.fullmatch, map(as_text, paths)), file.as_uri())


def is_leftover(draft: str, profile: Profile, note: str) -> bool:
    """Say whether a draft is provably the last message pasted into its pane, and nothing else."""
    digest, _, length = note.partition(":")
    # A count of lines would not do: anyone's paste can have 12.
    is_chip = profile.chip is not None and re.fullmatch(profile.chip, draft) is not None
    return _digest(draft) == digest or (is_chip and f" {length} chars" in draft)


def _split(text: str, profile: Profile) -> tuple[str, ...]:
    """Cut text into pastes that are each small enough to count as the user's own words."""
    if not (profile.inline_chars or profile.inline_lines):
        return (text,)
    size, count = profile.inline_chars or len(text), profile.inline_lines or len(text)
    pieces = [""]
    for word in re.findall(rf"\s|\S{{1,{max(size // 2, 1)}}}", text):
        longer = pieces[-1] + word
        # Programs in JavaScript count an emoji as two characters.
        too_long = profile.inline_chars and len(longer.encode("utf-16-le")) // 2 > size
        if pieces[-1] and (too_long or longer.count("\n") >= count):
            pieces.append(word)
        else:
            pieces[-1] = longer
    return tuple(pieces)


def _can_be_seen(pieces: tuple[str, ...], profile: Profile, frame: Frame) -> bool:
    """Say whether the profile will still know the input box once it holds the text."""
    text = "".join(pieces)
    # In a short pane, Claude Code folds even a paste that is within its usual number of lines.
    if profile.inline_lines and frame.height < profile.inline_lines + 10:
        return False
    if len(pieces) > 1:
        if len(text) > _PIECEWISE_CHARS or len(pieces) > _PIECEWISE_PIECES:
            return False
    elif profile.chip:
        # A chip that counts lines stands for any tall paste, however few its characters.
        is_tall = "lines" in profile.chip and text.count("\n") >= 5
        if is_tall or len(text) > _COLLAPSED:
            return True
    # Codex drops its footer once a draft nears two thirds of the pane.
    room = frame.height * 2 // 3 - 5 if profile.chip else frame.height - 6
    # Wrapping at words wastes the end of each row.
    width = max(frame.width - 12, 1)
    rows = sum(cells(line) // width + 1 for line in text.expandtabs().split("\n"))
    # Only a full-screen program scrolls inside its box. Another's box grows out of the pane.
    return rows <= room or (profile.scrolled is not None and frame.full_screen)


def _letters(text: str) -> str:
    """Keep what survives wrapping, borders, and a terminal's idea of wide and joined letters."""
    return re.sub("[^A-Za-z0-9]", "", unicodedata.normalize("NFKD", text))


def _digest(text: str) -> str:
    return hashlib.sha256(_without_space(text).encode(errors="replace")).hexdigest()[:32]


def _without_space(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())
