"""Looking for a result in someone else's JSON Lines file."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path

import orjson

from mam_fsm.errors import BadInput
from mam_fsm.governor.candidates import FIELDS, Candidate, comparable

_WHOLE_FIELD = re.compile(rb'"(task_id|head_sha|terminal_state)"\s*:\s*("(?:[^"\\]|\\.)*")')


def in_ledger(ledger: Path, candidate: Candidate) -> bool:
    """Say whether the ledger has this result. Raise if a damaged line might be it."""
    try:
        lines = ledger.read_bytes().splitlines()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise BadInput(f"cannot read the ledger {ledger}: {error.strerror}") from error
    wanted = {name: comparable(name, candidate.fields[name]) for name in FIELDS}

    suspects = []
    for number, raw in enumerate(lines, 1):
        if line := raw.removeprefix(BOM_UTF8).strip():
            fields = _fields(line)
            if fields == wanted:
                return True
            if fields is None and _might_be(line, wanted):
                suspects.append(number)
    if suspects:
        raise BadInput(
            f"line {suspects[0]} of the ledger {ledger} is not a whole UTF-8 JSON object with "
            f"{', '.join(FIELDS)}, and might be this result; repair or remove it"
        )
    return False


def _fields(line: bytes) -> dict[str, str] | None:
    try:
        row = orjson.loads(line)
        return {name: comparable(name, row[name]) for name in FIELDS}
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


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
