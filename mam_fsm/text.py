"""Users' text, made fit to store and to show."""

import re
from collections.abc import Collection, Sequence

MIB = 1 << 20

_MOST_LISTED = 20
_NAME_WIDTH = 200
_TRACE_BYTES = 32 * 1024
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = re.compile(r"(\d+\.?\d*|\.\d+)\s*([smhd])\s*", re.ASCII)


def fit(text: str, limit: int) -> str:
    """Return text that any store accepts, in at most `limit` bytes, cut from the middle."""
    # Only the ends can be kept, and a whole copy of a huge text may not fit in memory.
    whole, end = text, max(limit, 1)
    if len(text) > 2 * end:
        text = text[:end] + text[-end:]
    text = storable(text)
    raw = text.encode()
    if len(raw) <= limit:
        return text
    pieces = (whole[start : start + MIB] for start in range(0, len(whole), MIB))
    size = sum(len(piece.encode(errors="surrogatepass")) for piece in pieces)
    mark = f"\n[… cut from {size:,} bytes …]\n".encode()
    half = (limit - len(mark)) // 2
    kept = raw[:half] + mark + raw[-half:] if half > 0 else raw[: max(limit, 0)]
    return kept.decode(errors="ignore")


def storable(text: str) -> str:
    """Replace lone surrogates, which orjson and SQLite refuse, and NUL, which PostgreSQL does."""
    return _UNSTORABLE.sub("\ufffd", text)


def is_storable(text: str) -> bool:
    """Say whether every store accepts this text as it is."""
    return not _UNSTORABLE.search(text)


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would obey. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    """Return printable text on one line of at most `width` characters."""
    line = " ".join(printable(text[: width + MIB]).split())
    return line if len(line) <= width else line[: width - 1] + "…"


def suggest(word: object, known: Collection[str]) -> str:
    """Return the end of a message about an unknown word: the closest known word, or all."""
    import difflib

    names = [bare(name) for name in known]
    by_lower = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f'did you mean "{by_lower[close[0]]}"?'
    return f"known: {', '.join(names[:_MOST_LISTED])}{', …' if len(names) > _MOST_LISTED else ''}"


def describe(error: BaseException) -> str:
    """Name an exception and its message, even if its `__str__` raises."""
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be read)"
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def traced(error: BaseException) -> str:
    """Describe an exception, and below that where it was raised."""
    import traceback

    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{fit(describe(error), _TRACE_BYTES)}\n{fit(frames, _TRACE_BYTES)}".rstrip()


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 job` or `1,200 jobs`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float, units: int = 4) -> str:
    """Write a span of time for people: `0.25s`, `12s`, `5m`, `1h 5m`, `3d 2h`.

    Only its largest `units` are written.
    """
    if seconds < 59.95:  # more would round to 60s
        return f"{round(max(seconds, 0), 2 if seconds < 10 else 1):g}s"
    rest = round(seconds)
    parts: list[str] = []
    for unit, size in _UNITS.items():
        if rest >= size and len(parts) < units:
            count, rest = divmod(rest, size)
            parts.append(f"{count}{unit}")
    return " ".join(parts)


def parse_duration(text: str, unit: str = "s") -> float:
    """Return the seconds in `90`, `1.5s`, `5m`, `1h 30m` or `7d`, or raise `ValueError`."""
    # Only a number that stands alone is in `unit`: "1h30" may mean minutes.
    span = re.sub(r"\A[\d.]+\Z", rf"\g<0>{unit}", str(text).strip().lower())
    if not span or len(span) > 40 or _SPAN.sub("", span):
        raise ValueError(f'"{one_line(text, 40)}" is not a time such as 90, 90s, 5m, 1h30m or 7d')
    return sum(float(number) * _UNITS[letter] for number, letter in _SPAN.findall(span))


def quoted(value: object) -> str:
    """Show a name in quotes, and any other value as Python would."""
    if isinstance(value, str):
        return f'"{bare(value)}"'
    return one_line(repr(value), 80)


def bare(name: str) -> str:
    """Show a name on one line, with each character that cannot be seen spelled out."""
    text = "".join(map(_visible, name[: _NAME_WIDTH + 1]))
    return text if len(text) <= _NAME_WIDTH else text[: _NAME_WIDTH - 1] + "…"


def _visible(character: str) -> str:
    # The two joiners are part of Persian words and of emoji.
    if character.isprintable() or character in ("\u200c", "\u200d"):
        return character
    return ascii(character)[1:-1]


def abridged(words: Sequence[str], separator: str = ", ") -> str:
    """Join words, leaving out the middle of a long list."""
    if len(words) > _MOST_LISTED:
        half = _MOST_LISTED // 2
        words = [*words[:half], f"… {len(words) - _MOST_LISTED:,} more …", *words[-half:]]
    return separator.join(words)
