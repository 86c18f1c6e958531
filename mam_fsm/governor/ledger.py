"""Looking for a result in someone else's JSON Lines file, without parsing all of it each time."""

import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import orjson

from mam_fsm.errors import BadInput
from mam_fsm.files import replace_file
from mam_fsm.governor.candidates import FIELDS, Candidate, comparable

INDEX_VERSION = 1

_BLOCK = 64 * 1024
_WHOLE_FIELD = re.compile(rb'"(task_id|head_sha|terminal_state)"\s*:\s*("(?:[^"\\]|\\.)*")')
_ESCAPED_ASCII = re.compile(rb"\\u00[3-7]")


def in_ledger(ledger: Path, candidate: Candidate, index: Path) -> bool:
    """Say whether the ledger has this result. Raise if a damaged line might be it."""
    try:
        data = ledger.read_bytes()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise BadInput(f"cannot read the ledger {ledger}: {error.strerror}") from error
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    wanted = {name: comparable(name, candidate.fields[name]) for name in FIELDS}

    if any(_fields(line) == wanted for line in _likely_lines(data, candidate)):
        return True
    for start in _damaged_lines(data, index):
        if _might_be(_line_at(data, start), wanted):
            number = data.count(b"\n", 0, start) + 1
            raise BadInput(
                f"line {number} of the ledger {ledger} is not a whole UTF-8 JSON object with "
                f"{', '.join(FIELDS)}, and might be this result; repair or remove it"
            )
    return False


def _fields(line: bytes) -> dict[str, str] | None:
    try:
        row = orjson.loads(line)
        return {name: comparable(name, row[name]) for name in FIELDS}
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _line_at(data: bytes, start: int) -> bytes:
    end = data.find(b"\n", start)
    return data[start : end if end >= 0 else None].removeprefix(BOM_UTF8).strip()


def _likely_lines(data: bytes, candidate: Candidate) -> Iterator[bytes]:
    """Yield the lines with a rare word of the candidate's, or a letter written as an escape."""
    words = re.findall(rb"[a-z0-9]+", f"{candidate.task_id} {candidate.head_sha}".encode().lower())
    longest = sorted(set(words), key=len)[-4:]
    for block in _blocks(data):
        lowered = block.lower()
        word = min(longest, key=lowered[: _BLOCK // 16].count, default=b"{")
        for pattern in (re.compile(re.escape(word)), _ESCAPED_ASCII):
            end = 0
            while found := pattern.search(lowered, end):
                yield _line_at(block, block.rfind(b"\n", 0, found.start()) + 1)
                end = block.find(b"\n", found.start()) + 1 or len(block)


def _blocks(data: bytes) -> Iterator[bytes]:
    """Whole lines, few enough at a time to stay in the processor's cache."""
    start = 0
    while start < len(data):
        end = data.find(b"\n", start + _BLOCK) + 1 or len(data)
        yield data[start:end]
        start = end


def _damaged_lines(data: bytes, index: Path) -> list[int]:
    """Return where each damaged line starts. The index spares us the lines already checked."""
    checked, damaged = _recall(data, index)
    start = checked
    for line in data[checked:].split(b"\n"):
        text = line.removeprefix(BOM_UTF8).strip()
        if text and _fields(text) is None:
            damaged.append(start)
        start += len(line) + 1

    whole = data.rfind(b"\n") + 1
    if whole > checked:
        memo = {
            "version": INDEX_VERSION,
            "size": whole,
            "crc32": zlib.crc32(data[:whole]),
            "damaged": [start for start in damaged if start < whole],
        }
        replace_file(index, orjson.dumps(memo), durable=False)
    return damaged


def _recall(data: bytes, index: Path) -> tuple[int, list[int]]:
    # The index is only a cache. Without one that fits, every line is checked again.
    with suppress(OSError, ValueError, TypeError, KeyError):
        memo = orjson.loads(index.read_bytes())
        if memo["version"] == INDEX_VERSION and memo["crc32"] == zlib.crc32(data[: memo["size"]]):
            return memo["size"], list(memo["damaged"])
    return 0, []


def _might_be(line: bytes, wanted: dict[str, str]) -> bool:
    """A damaged line is harmless only if a whole field shows that it is about something else."""
    # After a torn record, a careless writer puts the next one on the same line.
    for record in line.split(b"{")[1:] or [line]:
        fields = {}
        for name, value in _WHOLE_FIELD.findall(record):
            with suppress(ValueError):
                fields[name.decode()] = comparable(name.decode(), orjson.loads(value))
        if fields.items() <= wanted.items():
            return True
    return False
