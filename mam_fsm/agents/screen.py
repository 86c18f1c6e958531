"""Reading one captured screen with a profile: where the input box is, and what the program does.

When unsure, the verdict is `unknown`.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator

import attrs

from mam_fsm.agents.profile_fields import ProfileFields

Cursor = tuple[int, int] | tuple[int, int, bool]

_ESCAPE = re.compile(r"(\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x0e\x0f])")
_COLOUR = re.compile(r"\b[345]8;(?:5;\d+|2;\d+;\d+;\d+)")
_MENU_ITEM = re.compile(r"\d+[.)] |(?:Yes|No)\b")
_SHELL_PROMPT = re.compile(r"^(?! ).*(?:[$#]|(?<!\d)%)$")
#: With no box to go by, how many rows from the bottom are searched for each signal.
_DIALOG_ROWS = 16
_BUSY_ROWS = 2
#: The most rows that a status line under an unframed box is taken to have.
_FOOTER_ROWS = 3
_BEFORE_PROMPT = re.compile(r"[\s│┃|]*\S*")
_CLOSING_ANCHOR = re.compile(r"(?<=[^\\])\$\Z")
_SIDE_BORDERS = r"^\s*[│┃]|[│┃]$"


@attrs.frozen
class Reading:
    """What a profile sees on a screen."""

    #: `ready`, `busy`, `draft`, `dialog` or `unknown`.
    verdict: str
    #: The text in the input box, row by row: "" if it is empty, `None` if no box takes keys.
    draft: str | None
    #: The reason for the verdict, for people.
    why: str
    #: The rows that decided it, each with its number from 0.
    lines: tuple[tuple[int, str], ...] = ()
    #: Whether `ready` holds only if the screen is also still, since work might not show on it.
    needs_stillness: bool = False
    #: Whether the start of the draft has scrolled out of sight.
    is_cut: bool = False


@attrs.frozen
class _Box:
    """An input box: the rows from `top` up to `end`, with text from `start` in the first."""

    top: int
    end: int
    start: int
    is_cut: bool = False

    def text(self, profile: ProfileFields, rows: list[str]) -> str:
        margin = profile.margin or _SIDE_BORDERS
        first = " " * self.start + rows[self.top][self.start :]
        lines = (re.sub(margin, "", row) for row in [first, *rows[self.top + 1 : self.end]])
        text = "\n".join(line.strip() for line in lines).strip()
        # A box that has scrolled holds a draft, even if the rows in sight are blank.
        return "…" if self.is_cut and not text else text


def cells(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def plain_rows(screen: str) -> list[str]:
    """Return the rows without colour or trailing space, down to the last one that has text."""
    text = _ESCAPE.sub("", screen).replace("\xa0", " ")
    return [row.rstrip() for row in text.rstrip().split("\n")]


def read_screen(
    profile: ProfileFields, screen: str, title: str | None, cursor: Cursor | None, width: int | None
) -> Reading:
    """The work of `Profile.read`. A dialog outranks work, and work outranks a draft."""
    rows = plain_rows(screen)
    if _shows(profile.dialog_title, title):
        return Reading("dialog", None, f'the title is "{title}"')
    shown_row = cursor[1] if cursor and all(cursor[2:]) else None
    box = _find_box(profile, rows, shown_row, width)
    if box is None:
        return _without_box(profile, rows, title, "no input box is on the screen")

    def reading(verdict: str, draft: str | None, why: str, numbers: Iterable[int]) -> Reading:
        return Reading(verdict, draft, why, _lines(rows, numbers), is_cut=box.is_cut)

    inside, below = range(box.top, box.end), range(box.end, len(rows))
    has_cursor = shown_row is not None and shown_row in inside
    if profile.cursor_in_box and cursor and not has_cursor:
        return _without_box(profile, rows, title, "the cursor is not in the input box")
    if below and not has_cursor and _SHELL_PROMPT.search(rows[-1]):
        return reading("unknown", None, "a shell's prompt is under the input box", below[-1:])
    if not has_cursor and (found := _matching(profile.overlay, rows, range(box.top))):
        return reading("dialog", None, "a menu is open over the transcript", found)

    draft = _draft(profile, screen, rows, box, cursor)
    if found := _matching(profile.dialog, rows, _dialog_zone(profile, rows, box, draft)):
        return reading("dialog", None, "a dialog is open", found)
    if found := _work(profile, rows, box):
        return reading("busy", draft, "work is in progress", found)
    if _shows(profile.busy_title, title):
        return reading("busy", draft, f'the title is "{title}"', ())
    if _shows(profile.streaming, "\n".join(rows)):
        return reading("busy", draft, "the last reply has not ended", ())
    if draft:
        return reading("draft", draft, "the input box holds text", inside)
    if title is None and _shows(profile.unfinished, "\n".join(rows)):
        return reading("unknown", draft, "only the title can tell whether the reply is over", ())
    ready = reading("ready", draft, "the input box is empty, with no work or dialog", inside)
    is_silent = not profile.shows_busy or _shows(profile.silent, "\n".join(rows))
    return attrs.evolve(ready, needs_stillness=is_silent)


def _without_box(profile: ProfileFields, rows: list[str], title: str | None, why: str) -> Reading:
    written = [n for n, row in enumerate(rows) if row]
    found = _matching(profile.dialog, rows, written[-_DIALOG_ROWS:])
    if found := found or _matching(profile.overlay, rows, written):
        return Reading("dialog", None, "a dialog is open", _lines(rows, found))
    if not profile.below:
        status = [n for n in written[-_BUSY_ROWS:] if _prompt_end(profile, rows[n]) is None]
        if found := _matching(profile.busy, rows, status):
            return Reading("busy", None, "work is in progress", _lines(rows, found))
    if _shows(profile.busy_title, title):
        return Reading("busy", None, f'the title is "{title}"')
    return Reading("unknown", None, why)


def _draft(
    profile: ProfileFields, screen: str, rows: list[str], box: _Box, cursor: Cursor | None
) -> str:
    text = box.text(profile, rows)
    if not text:
        return ""
    # A hint leaves the cursor at its start. The same words, typed, do not.
    hint_column = cells(rows[box.top][: box.start]) + 1
    if profile.below and cursor and cursor[1] == box.top and cursor[0] > hint_column:
        return text
    if profile.placeholder and re.match(profile.placeholder, text):
        return ""
    if profile.dim_placeholder and "\x1b" in screen:
        bright = _without_dim(screen).split("\n")
        return text if box.text(profile, bright) else ""
    return text


def _without_dim(screen: str) -> str:
    """Return plain text in which dim text is blank, as is a drawn cursor that rests on it."""
    screen = re.sub(r"\x1b\[7m(?:\x1b\[[\d;]*m)*[^\x1b\n](?=\x1b\[(?:0;)?2m)", " ", screen)
    dim, kept = False, []
    for n, piece in enumerate(_ESCAPE.split(screen)):
        if n % 2 == 0:
            kept.append(re.sub(".", " ", piece) if dim else piece)
        elif piece.endswith("m"):
            for code in _COLOUR.sub("38", piece[2:-1]).split(";"):
                dim = code == "2" or (dim and code not in ("", "0", "22"))
    return "".join(kept)


def _work(profile: ProfileFields, rows: list[str], box: _Box) -> list[int]:
    """Return the rows that show work in progress."""
    if profile.spinner and (found := _search_rows(profile.spinner, rows[: box.top])):
        return [found.string.count("\n", 0, found.start())]
    zone = [*_status_above(profile, rows, box)[:1], *range(box.end, len(rows))]
    return _matching(profile.busy, rows, zone)


def _dialog_zone(profile: ProfileFields, rows: list[str], box: _Box, draft: str) -> list[int]:
    below = range(box.end, len(rows))
    if not profile.below and _MENU_ITEM.match(draft):
        # Menus mark their choice as programs mark their prompt.
        return list(range(max(0, box.top - _DIALOG_ROWS), len(rows)))
    above = _status_above(profile, rows, box)
    return [*(above if profile.rule else above[:1]), *below]


def _status_above(profile: ProfileFields, rows: list[str], box: _Box) -> list[int]:
    """Return the paragraph over the box, from the bottom up, without the user's own words."""
    if profile.below:
        return []
    paragraph: list[int] = []
    for n in reversed(range(box.top)):
        if _prompt_end(profile, rows[n]) is not None:
            while paragraph and rows[paragraph[-1]].startswith("  "):
                paragraph.pop()
            break
        if rows[n] and not _is_rule(profile, rows[n]):
            paragraph.append(n)
        elif paragraph:
            break
    return paragraph


def _shows(pattern: str | None, text: str | None) -> bool:
    return bool(pattern and text and re.search(pattern, text, re.MULTILINE))


def _matching(pattern: str | None, rows: list[str], numbers: Iterable[int]) -> list[int]:
    if pattern is None:
        return []
    search = re.compile(pattern).search
    return sorted(n for n in numbers if search(rows[n]) or search(rows[n] + " "))


def _lines(rows: list[str], numbers: Iterable[int]) -> tuple[tuple[int, str], ...]:
    return tuple((n, rows[n]) for n in numbers)


# Finding the input box


def _search_rows(pattern: str, rows: list[str]) -> re.Match[str] | None:
    return re.search(pattern, "\n".join(rows), re.MULTILINE)


def _prompt_end(profile: ProfileFields, row: str) -> int | None:
    """Return where the text starts, if the row starts with the prompt."""
    # A closing `$` describes the empty box, but the same box with a draft must be found too.
    pattern = _CLOSING_ANCHOR.sub("", profile.prompt)
    # tmux trims the space that most prompts end in.
    found = re.search(pattern, row + " ")
    return found.end() if found and _BEFORE_PROMPT.fullmatch(row, 0, found.start()) else None


def _is_rule(profile: ProfileFields, row: str) -> bool:
    return bool(profile.rule and re.search(profile.rule, row))


def _find_box(
    profile: ProfileFields, rows: list[str], cursor_row: int | None, width: int | None
) -> _Box | None:
    """Return the box that takes keys now. Earlier prompts in the transcript look much like it."""
    prompts = _prompts(profile, rows)
    if profile.rule and not profile.below:
        return _ruled(profile, rows, list(prompts))
    last = next(prompts, None)
    if last and profile.below:
        return _framed(profile.below, rows, last)
    return last and _bare(profile, rows, last, cursor_row, width)


def _prompts(profile: ProfileFields, rows: list[str]) -> Iterator[_Box]:
    """Yield the rows that could start the box, from the bottom up."""
    for top in reversed(range(len(rows))):
        start = _prompt_end(profile, rows[top])
        if start is not None and (not profile.above or _search_rows(profile.above, rows[:top])):
            yield _Box(top, top + 1, start)
        elif profile.scrolled and top and re.search(profile.scrolled, rows[top - 1]):
            yield _Box(top, top + 1, 0, is_cut=True)


def _framed(below: str, rows: list[str], box: _Box) -> _Box | None:
    frame = re.compile(below, re.MULTILINE)
    for end in range(box.end, len(rows) + 1):
        if frame.match("\n".join(rows[end:])):
            return attrs.evolve(box, end=end)
        # A draft's later rows are indented as far as its first.
        if "".join(rows[end : end + 1])[: box.start].strip(" │┃"):
            break
    return None


def _ruled(profile: ProfileFields, rows: list[str], prompts: list[_Box]) -> _Box | None:
    """A box starts under a rule or ends on one. A draft may have the prompt's mark in it."""
    if not prompts:
        return None
    rules = [n for n, row in enumerate(rows) if _is_rule(profile, row)]
    under_rule = (box for box in prompts if _last_written(rows, box.top) in rules)
    last = prompts[0]
    if box := next(under_rule, None):
        end = next((n for n in rules if n > box.top), _paragraph_end(rows, box.top))
        # With a later prompt outside it, the box has scrolled into the transcript.
        return attrs.evolve(box, end=end) if last.top < end else None
    ends = [n for n in rules if last.top < n < _paragraph_end(rows, last.top)]
    return attrs.evolve(last, end=ends[0]) if ends else None


def _bare(
    profile: ProfileFields, rows: list[str], box: _Box, cursor_row: int | None, width: int | None
) -> _Box | None:
    """With no border to go by, output under a prompt means that the line has been entered."""
    width = width or max(40, *map(cells, rows))
    end = box.end
    while end < len(rows) and rows[end]:
        wrapped = cells(rows[end - 1]) >= width - 1
        if not wrapped and not (rows[end].startswith("  ") and cursor_row != end - 1):
            break
        end += 1
    box = attrs.evolve(box, end=end)
    if cursor_row is None:
        rest = rows[end:]
        is_footer = not any(rest[:1]) and sum(map(bool, rest)) <= _FOOTER_ROWS
        return box if is_footer else None
    # Text that fills its last row exactly leaves the cursor on the next.
    if box.top <= cursor_row < end + (cells(rows[end - 1]) >= width):
        return box
    if profile.paste and cursor_row >= end and any(rows[cursor_row : cursor_row + 1]):
        pasted = rows[end : cursor_row + 1]
        signs = [sign for sign in (profile.busy, profile.dialog) if sign]
        if box.text(profile, rows) and not any(re.search(sign, pasted[-1]) for sign in signs):
            return attrs.evolve(box, end=cursor_row + 1)
    return None


def _paragraph_end(rows: list[str], top: int) -> int:
    return next((n for n in range(top, len(rows)) if not rows[n]), len(rows))


def _last_written(rows: list[str], before: int) -> int | None:
    return next((n for n in reversed(range(before)) if rows[n]), None)
