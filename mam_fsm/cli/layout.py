"""Colour and layout. Users' text goes in only as `Text`, so markup in it is never read."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple, TextIO

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.style import Style
from rich.text import Text

from mam_fsm.registry import Registry
from mam_fsm.text import duration, one_line, printable

COLOURS = {None: "cyan", "success": "green", "failure": "red", "cancelled": "yellow"}
MARKS = {None: "●", "success": "✓", "failure": "✗", "cancelled": "■"}
_GAP = "  "
_PAGE = 1000

#: A table's cell: its text, and its style.
Cell = tuple[str, str]


def console_on(stream: TextIO | None) -> Console:
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def terminal_width() -> int | None:
    """The width of standard output, or None in a pipe, where nothing is wrapped or cut."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else None


def draw(lines: Iterable[Text]) -> None:
    """Print lines on standard output, in colour on a terminal."""
    console = console_on(sys.stdout)
    for line in lines:
        line.rstrip()
        click.echo(rendered(line, console), color=True)


def print_lines(lines: Iterable[str]) -> None:
    """Print lines that are ready, such as a table's."""
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()


def as_texts(lines: Iterable[str]) -> list[Text]:
    """Turn a table's lines into what `draw` takes."""
    return [Text.from_ansi(line) for line in lines]


def rendered(line: Text, console: Console) -> str:
    """Return a line as text, with escape codes for its styles if the console is a terminal."""
    if not console.is_terminal:
        return line.plain
    with console.capture() as captured:
        console.print(line, end="", soft_wrap=True)
    return captured.get()


def cell(text: str | None, style: str = "") -> Text:
    return Text(one_line(text or ""), style)


def state_cell(state: str, outcome: str | None) -> Text:
    return cell(state, COLOURS.get(outcome, ""))


def mark(outcome: str | None) -> Text:
    return cell(MARKS.get(outcome), COLOURS.get(outcome, ""))


def now(reg: Registry) -> datetime:
    return datetime.fromtimestamp(reg.now(), UTC)


def clock(moment: datetime) -> Text:
    return Text(f"{moment.astimezone():%H:%M:%S}", "dim")


def between(start: datetime, end: datetime) -> str:
    return duration((end - start).total_seconds())


def roughly(start: datetime, end: datetime) -> str:
    """Write a span of time in its two largest units, for a column."""
    return duration(int((end - start).total_seconds()), units=2)


def padded(text: Text, width: int) -> Text:
    return Text.assemble(text, " " * (width - text.cell_len))


def cut(text: Text, width: int | None) -> Text:
    text.rstrip()
    if width is not None:
        text.truncate(width, overflow="ellipsis")
    return text


def table(
    names: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    width: int | None,
    spare: Sequence[str] = (),
) -> Iterator[str]:
    """Yield a table's lines, ready to print.

    The `spare` columns are dropped, in that order, until the last column has room in `width`.
    Rows are measured a page at a time, so a long table starts at once, and in little memory. Its
    heading is repeated if a later page needs other columns.
    """
    console = console_on(sys.stdout)
    is_styled = console.is_terminal and console.color_system is not None and not console.no_color
    rows, sizes = iter(rows), [0] * len(names)
    shown: dict[int, int] = {}
    while page := list(islice(rows, _PAGE)):
        columns = [_Column.of(cells) for cells in zip(*page, strict=True)]
        for n, name in enumerate(names):
            longest = max(columns[n].widths)
            sizes[n] = max(sizes[n], longest and max(longest, len(name)))
        before, shown = shown, {n: size for n, size in enumerate(sizes) if size}
        for name in spare:
            *fixed, last = shown.values()
            if width is not None and sum(fixed) + len(_GAP) * len(fixed) + min(last, 10) > width:
                shown.pop(names.index(name), None)
        if shown.keys() != before.keys():
            yield from _lines([_Column.of([(n, "bold")]) for n in names], shown, width, is_styled)
        yield from _lines(columns, shown, width, is_styled)


class _Column(NamedTuple):
    """One column of a page, made safe to print."""

    texts: list[str]
    styles: list[str]
    #: In a terminal's cells.
    widths: list[int]

    @classmethod
    def of(cls, cells: Sequence[Cell]) -> "_Column":
        texts = [t if len(t) <= 200 and t.isprintable() else one_line(t) for t, _ in cells]
        widths = [len(text) if text.isascii() else cell_len(text) for text in texts]
        return cls(texts, [style for _, style in cells], widths)

    def fitted(self, size: int, room: int, is_styled: bool) -> list[str]:
        """Return the cells padded to `size`, and cut where the line has less room than that."""
        parts = []
        for text, style, used in zip(*self, strict=True):
            if used > room:
                text, used = set_cell_size(text, room - 1) + "…", room
            if is_styled and style:
                text = Style.parse(style).render(text)
            parts.append(text + " " * (size - used))
        return parts


def _lines(
    columns: Sequence[_Column], sizes: dict[int, int], width: int | None, is_styled: bool
) -> list[str]:
    fitted, room = [], sys.maxsize if width is None else width
    for n, size in sizes.items():
        fitted.append(columns[n].fitted(size, room, is_styled))
        if (room := room - size - len(_GAP)) <= 0:
            break
    return [_GAP.join(row).rstrip() for row in zip(*fitted, strict=True)]


def quoted(text: str, margin: str, width: int | None, most: int | None = None) -> Iterator[Text]:
    """Yield a text's lines, each after `margin`. Past `most` lines, the middle is left out."""
    lines = _squeezed(printable(text).expandtabs(4))
    if width is not None:
        lines = [part for line in lines for part in _wrapped(line, width - cell_len(margin))]
    styled = [Text(line) for line in lines]
    if most is not None and len(lines) > most + 1:
        gap = Text(f"… {len(lines) - most:,} more lines", "dim")
        styled[most // 2 : len(lines) - (most - most // 2)] = [gap]
    for line in styled:
        yield Text.assemble((margin, "dim"), line)


def _squeezed(text: str) -> list[str]:
    """Split text into lines, with one blank line for each run of them, as a screen has many."""
    lines: list[str] = []
    for line in map(str.rstrip, text.rstrip().split("\n")):
        if line or (lines and lines[-1]):
            lines.append(line)
    return lines


def _wrapped(line: str, width: int) -> list[str]:
    if cell_len(line) <= width:
        return [line]
    return [part.plain.rstrip() for part in Text(line).wrap(console_on(None), max(width, 10))]
