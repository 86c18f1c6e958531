"""The decision log on plain files: JSON Lines, only ever appended to."""

import logging
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath, open_private, sync
from mam_fsm.governor.decisions import Decision

VERSION = 1

log = logging.getLogger("mam_fsm")


def to_record(decision: Decision, now: float, reset: bool = False) -> dict[str, Any]:
    """A decision with what a replay needs: the exact time, and whether a reset came before it."""
    return decision.to_dict() | {"at": now, "reset": reset, "version": VERSION}


def append(path: Path, record: dict[str, Any]) -> None:
    """Add a record durably, on a line of its own even after a torn one."""
    line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab+", buffering=0, opener=open_private) as file:
            info = os.fstat(file.fileno())
            if info.st_size and os.pread(file.fileno(), 1, info.st_size - 1) != b"\n":
                line = b"\n" + line
            while line:
                line = line[file.write(line) :]
            if stat.S_ISREG(info.st_mode):
                sync(file.fileno())
    except OSError as error:
        raise BadInput(f"cannot write the decision log {path}: {error.strerror}") from error


def read(path: StrPath) -> Iterator[dict[str, Any]]:
    """Yield the records in a log. A torn line gave no permission, so it is passed over."""
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                where = f"line {number} of {path}"
                try:
                    if line.strip():
                        yield checked(orjson.loads(line), where)
                except orjson.JSONDecodeError:
                    if not line.lstrip().startswith("{"):
                        raise BadInput(f"{where} is not a JSON object in UTF-8") from None
                    # Only the last line can be known for one that a crash has cut short.
                    how = "damaged, or was torn by a crash," if line.endswith("\n") else "torn,"
                    log.warning("%s is %s and was skipped", where, how)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def checked(record: object, where: str) -> dict[str, Any]:
    """Return a stored record, unless it is damaged or of another version."""
    if not isinstance(record, dict) or type(record.get("at")) not in (int, float):
        raise BadInput(f"{where} is not the record of a decision")
    if record.get("version") != VERSION:
        raise BadInput(
            f"{where} has format version {record.get('version')!r:.20}, and this mam-fsm reads "
            f"version {VERSION}; upgrade mam-fsm"
        )
    try:
        Decision.from_dict(record)
    except BadInput as error:
        raise BadInput(f"{where} is {error}") from error
    return record
