"""Finding a program's input box among the rows of its screen."""

import re
import unicodedata
from collections.abc import Iterator

import attrs

from mam_fsm.agents.profile_fields import ProfileFields

#: The most rows that a status line under an unframed box is taken to have.
_FOOTER_ROWS = 3
_BEFORE_PROMPT = re.compile(r"[\s│┃|]*\S*")
_CLOSING_ANCHOR = re.compile(r"(?<=[^\\])\$\Z")
_SIDE_BORDERS = r"^\s*[│┃]|[│┃]$"


@attrs.frozen
class Box:
    """The rows from `top` up to `end`. The text starts `start` characters into the first."""

    top: int
    end: int
    start: int
    is_cut: bool = False

    def text(self, profile: ProfileFields, rows: list[str]) -> str:
        margin = profile.margin or _SIDE_BORDERS
        first = " " * self.start + rows[self.top][self.start :]
        lines = (re.sub(margin, "", row) for row in [first, *rows[self.top + 1 : self.end]])
        return "\n".join(line.strip() for line in lines).strip() or "…" * self.is_cut


def cells(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def search_rows(pattern: str, rows: list[str]) -> re.Match[str] | None:
    return re.search(pattern, "\n".join(rows), re.MULTILINE)


def prompt_end(profile: ProfileFields, row: str) -> int | None:
    """Return where the text starts, if the row starts with the prompt."""
    # A closing `$` describes the empty box, but the same box with a draft must be found too.
    pattern = _CLOSING_ANCHOR.sub("", profile.prompt)
    # tmux trims the space that most prompts end in.
    found = re.search(pattern, row + " ")
    return found.end() if found and _BEFORE_PROMPT.fullmatch(row, 0, found.start()) else None


def is_rule(profile: ProfileFields, row: str) -> bool:
    return bool(profile.rule and re.search(profile.rule, row))


def find_box(
    profile: ProfileFields, rows: list[str], cursor_row: int | None, width: int | None
) -> Box | None:
    """Return the box that takes keys now. Earlier prompts in the transcript look much like it."""
    prompts = _prompts(profile, rows)
    if profile.rule and not profile.below:
        return _ruled(profile, rows, list(prompts))
    last = next(prompts, None)
    if last and profile.below:
        return _framed(profile.below, rows, last)
    return last and _bare(profile, rows, last, cursor_row, width)


def _prompts(profile: ProfileFields, rows: list[str]) -> Iterator[Box]:
    """Yield the rows that could start the box, from the bottom up."""
    for top in reversed(range(len(rows))):
        start = prompt_end(profile, rows[top])
        if start is not None and (not profile.above or search_rows(profile.above, rows[:top])):
            yield Box(top, top + 1, start)
        elif profile.scrolled and top and re.search(profile.scrolled, rows[top - 1]):
            yield Box(top, top + 1, 0, is_cut=True)


def _framed(below: str, rows: list[str], box: Box) -> Box | None:
    frame = re.compile(below, re.MULTILINE)
    for end in range(box.end, len(rows) + 1):
        if frame.match("\n".join(rows[end:])):
            return attrs.evolve(box, end=end)
        # A draft's later rows are indented as far as its first.
        if "".join(rows[end : end + 1])[: box.start].strip(" │┃"):
            break
    return None


def _ruled(profile: ProfileFields, rows: list[str], prompts: list[Box]) -> Box | None:
    """A box starts under a rule or ends on one. A draft may have the prompt's mark in it."""
    if not prompts:
        return None
    rules = [n for n, row in enumerate(rows) if is_rule(profile, row)]
    under_rule = (box for box in prompts if _last_written(rows, box.top) in rules)
    last = prompts[0]
    if box := next(under_rule, None):
        end = next((n for n in rules if n > box.top), _paragraph_end(rows, box.top))
        # With a later prompt outside it, the box has scrolled into the transcript.
        return attrs.evolve(box, end=end) if last.top < end else None
    ends = [n for n in rules if last.top < n < _paragraph_end(rows, last.top)]
    return attrs.evolve(last, end=ends[0]) if ends else None


def _bare(
    profile: ProfileFields, rows: list[str], box: Box, cursor_row: int | None, width: int | None
) -> Box | None:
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
