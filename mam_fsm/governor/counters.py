"""A tally as a counters file. Each table of numbers by name is one string: `;name=3;other=1;`."""

import zlib
from pathlib import Path
from urllib.parse import quote, unquote

import attrs
import orjson

from mam_fsm.errors import BadInput
from mam_fsm.files import read_document, replace_file
from mam_fsm.governor.tally import Tally
from mam_fsm.text import MIB

VERSION = 1

_LIMIT = 1024 * MIB
_TABLES = ("results", "tasks", "families")


def read(path: Path) -> Tally:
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
    return Tally(**counts | {name: _table_from(counts[name]) for name in _TABLES})


def write(path: Path, tally: Tally) -> None:
    counts = attrs.asdict(tally, recurse=False)
    counts |= {name: _text_from(counts[name]) for name in _TABLES}
    stored = {"version": VERSION, "crc32": zlib.crc32(orjson.dumps(counts)), "counts": counts}
    replace_file(path, orjson.dumps(stored, option=orjson.OPT_APPEND_NEWLINE))


def _table_from(text: str) -> dict[str, int]:
    pairs = (entry.partition("=") for entry in text.split(";") if entry)
    return {unquote(name): int(number) for name, _, number in pairs}


def _text_from(table: dict[str, int]) -> str:
    return ";" + "".join(f"{quote(name, safe='+,[]')}={n};" for name, n in table.items())
