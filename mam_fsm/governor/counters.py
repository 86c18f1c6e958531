"""A tally as a counters file."""

import re
import zlib
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any
from urllib.parse import quote

import attrs
import orjson

from mam_fsm.errors import BadInput
from mam_fsm.files import read_document, replace_file
from mam_fsm.governor.tally import Tally
from mam_fsm.text import MIB

VERSION = 1

_LIMIT = 1024 * MIB
_HEAD = re.compile(rb'\{"version":%d,"crc32":(\d+),"counts":' % VERSION)
_TABLES = ("results", "tasks", "families")


@attrs.define
class TextTable:
    """Numbers by name, as `;name=3;other=1;`.

    A decision wants one name of each table, so it searches the text and builds no dict.
    """

    text: str = ";"

    def get(self, name: str, default: int, /) -> int:
        place = self._find(name)
        return int(self.text[place]) if place else default

    def __setitem__(self, name: str, number: int) -> None:
        if place := self._find(name):
            self.text = f"{self.text[: place.start]}{number}{self.text[place.stop :]}"
        else:
            self.text += f"{_label(name)[1:]}{number};"

    def _find(self, name: str) -> slice | None:
        """Where a name's number stands."""
        label = _label(name)
        if (found := self.text.find(label)) < 0:
            return None
        start = found + len(label)
        return slice(start, self.text.index(";", start))


def _label(name: str) -> str:
    return ";" + quote(name, safe="+,[]") + "="


def empty() -> Tally:
    return Tally(results=TextTable(), tasks=TextTable(), families=TextTable())


def read(path: Path) -> Tally:
    counts = _as_we_wrote_it(path) or _as_anyone_saved_it(path)
    counts |= {name: TextTable(counts[name]) for name in _TABLES}
    return Tally(**counts)


def _as_we_wrote_it(path: Path) -> dict[str, Any] | None:
    """Check the bytes where they lie: decoding a large file and encoding it again is slow."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        raw = file.read(_LIMIT)
        if (head := _HEAD.match(raw)) and raw.endswith(b"}\n"):
            counts = memoryview(raw)[head.end() : -2]
            if zlib.crc32(counts) == int(head[1]):
                return dict(orjson.loads(counts))
    return None


def _as_anyone_saved_it(path: Path) -> dict[str, Any]:
    stored = read_document(path, _LIMIT)
    version = stored.get("version")
    if type(version) is int and version > VERSION:
        raise BadInput(
            f"{path} has format version {version}, and this mam-fsm reads "
            f"version {VERSION}; upgrade mam-fsm"
        )
    counts, names = stored.get("counts", {}), attrs.fields_dict(Tally)
    if isinstance(counts, dict) and counts.keys() == names.keys():
        counts = {name: counts[name] for name in names}  # a formatter may have sorted them
    if version != VERSION or stored.get("crc32") != zlib.crc32(orjson.dumps(counts)):
        raise BadInput(
            f"the counters {path} are damaged or were edited; restore the file, "
            "or remove it to start every budget again"
        )
    return dict(counts)


def write(path: Path, tally: Tally) -> None:
    # In parts, to spare copies of the tables. They hold nothing that JSON would escape.
    parts, comma = [], b"{"
    for name, value in attrs.asdict(tally, recurse=False).items():
        parts.append(b'%b"%b":' % (comma, name.encode()))
        parts += (b'"', value.text.encode(), b'"') if name in _TABLES else (orjson.dumps(value),)
        comma = b","
    parts.append(b"}")
    crc32 = reduce(lambda crc, part: zlib.crc32(part, crc), parts, 0)
    replace_file(path, b'{"version":%d,"crc32":%d,"counts":' % (VERSION, crc32), *parts, b"}\n")
