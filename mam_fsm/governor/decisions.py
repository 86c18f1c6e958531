"""Decisions, their records, and the log of those on plain files: JSON Lines, only appended to."""

import logging
import os
import stat
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self

import attrs
import orjson

from mam_fsm.errors import BadInput, MamError
from mam_fsm.files import StrPath, open_private, sync
from mam_fsm.governor.candidates import FIELDS, MAX_NAME, Candidate
from mam_fsm.specs import GATES
from mam_fsm.text import describe, fit

DecisionKind = Literal["ALLOW", "BLOCK", "QUEUE", "TRIP"]

RECORD_VERSION = 1

log = logging.getLogger("mam_fsm")


@attrs.frozen(kw_only=True)
class Decision:
    """The governor's answer. Only an ALLOW permits a spawn, and only an ALLOW is true."""

    decision: DecisionKind
    #: "OK", or what stopped the candidate, such as "DEDUP_HIT".
    reason: str
    task_id: str
    #: "sha|state".
    key: str
    #: When it was decided, as 2026-06-24T01:16:59Z.
    ts: str
    #: When to ask again, if waiting can help.
    retry_at: datetime | None = None
    #: The gates that were asked, in order, and then the state that they led to.
    path: tuple[str, ...]
    candidate: dict[str, Any] | None = attrs.field(default=None, hash=False)
    #: The pending job that an ALLOW created in a registry.
    job_id: str | None = None
    #: The family whose budget the candidate draws on.
    family: str | None = None
    #: Why it was refused, with the count and the limit.
    detail: str = ""

    @property
    def gate(self) -> str | None:
        """The gate that stopped the candidate. None for an ALLOW, and for a fault."""
        return None if self.path[-1] in ("ok", "governor_error") else self.path[-2]

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, keyed as the fields."""
        retry_at = self.retry_at and self.retry_at.isoformat().replace("+00:00", "Z")
        return attrs.asdict(self, recurse=False) | {"retry_at": retry_at, "path": list(self.path)}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Make a decision from `record`, which `to_dict` wrote."""
        try:
            fields = {name: record[name] for name in attrs.fields_dict(cls)}
            fields["path"] = tuple(fields["path"])
            if fields["retry_at"] is not None:
                fields["retry_at"] = datetime.fromisoformat(fields["retry_at"])
            return cls(**fields)
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"not the record of a decision ({describe(error)})") from error

    def __bool__(self) -> bool:
        return self.decision == "ALLOW"

    def __str__(self) -> str:
        text = f"{self.decision} {self.task_id}".rstrip()
        if self.decision == "ALLOW":
            return f"{text}: job {self.job_id}" if self.job_id else text
        text += f": {self.reason}"
        if self.gate:
            text += f" at the {self.gate} gate"
        text += f": {self.detail}"
        if self.retry_at:
            whole_second = (self.retry_at + timedelta(microseconds=999_999)).timestamp()
            text += f"; come back at {stamp(whole_second)}"
        return text


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def fault(
    reason: Literal["BAD_CANDIDATE", "GOVERNOR_ERROR"], asked: object, error: Exception, now: float
) -> Decision:
    """Refuse what is not a candidate, or any candidate because the governor cannot do its work."""
    checked = asked.fields if isinstance(asked, Candidate) else None
    known = checked or (asked if isinstance(asked, dict) else {})
    task_id, head_sha, state = (
        fit(value, 4 * MAX_NAME) if isinstance(value, str) else ""
        for value in map(known.get, FIELDS)
    )
    return Decision(
        decision="BLOCK",
        reason=reason,
        task_id=task_id,
        key=f"{head_sha}|{state}",
        ts=stamp(now),
        path=(GATES.initial, GATES.step(GATES.start(), "fail").state),
        candidate=checked,
        detail=cause(error),
    )


def cause(error: Exception) -> str:
    """Put an error in words. One from outside this library also gets its type's name."""
    return fit(str(error) if isinstance(error, MamError) else describe(error), 4096)


def to_record(decision: Decision, now: float, reset: bool = False) -> dict[str, Any]:
    """A decision with what a replay needs: the exact time, and whether a reset came before it."""
    return decision.to_dict() | {"at": now, "reset": reset, "version": RECORD_VERSION}


def append_to_log(path: Path, record: dict[str, Any]) -> None:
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


def read_log(path: StrPath) -> Iterator[dict[str, Any]]:
    """Yield the records in a log. A torn line is skipped: its ALLOW was never returned."""
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                where = f"line {number} of {path}"
                try:
                    if line.strip():
                        yield checked_record(orjson.loads(line), where)
                except orjson.JSONDecodeError:
                    if not line.lstrip().startswith("{"):
                        raise BadInput(f"{where} is not a JSON object in UTF-8") from None
                    # Only a last line with no newline is certain to have been torn.
                    how = "damaged, or was torn by a crash," if line.endswith("\n") else "torn,"
                    log.warning("%s is %s and was skipped", where, how)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def checked_record(record: object, where: str) -> dict[str, Any]:
    """Return a stored record, unless it is damaged or of another version."""
    if not isinstance(record, dict) or type(record.get("at")) not in (int, float):
        raise BadInput(f"{where} is not the record of a decision")
    if record.get("version") != RECORD_VERSION:
        raise BadInput(
            f"{where} has format version {record.get('version')!r:.20}, and this mam-fsm reads "
            f"version {RECORD_VERSION}; upgrade mam-fsm"
        )
    try:
        Decision.from_dict(record)
    except BadInput as error:
        raise BadInput(f"{where} is {error}") from error
    return record
