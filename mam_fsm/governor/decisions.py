"""Decisions, and their form as JSON."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

import attrs

from mam_fsm.errors import BadInput, MamError
from mam_fsm.governor.candidates import FIELDS, MAX_NAME, Candidate
from mam_fsm.specs import GATES
from mam_fsm.text import describe, fit

Verdict = Literal["ALLOW", "BLOCK", "QUEUE", "TRIP"]


@attrs.frozen(kw_only=True)
class Decision:
    """The governor's answer. Only an ALLOW permits a spawn, and only an ALLOW is true."""

    decision: Verdict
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
        """Read what `to_dict` wrote."""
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


def bad_candidate(raw: object, error: Exception, now: float) -> Decision:
    """Refuse what is not a candidate."""
    return _fault("BAD_CANDIDATE", raw, error, now)


def governor_error(asked: object, error: Exception, now: float) -> Decision:
    """Refuse a candidate, checked or not, because the governor cannot do its work."""
    return _fault("GOVERNOR_ERROR", asked, error, now)


def _fault(reason: str, asked: object, error: Exception, now: float) -> Decision:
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
    """Our own errors explain themselves. Any other needs its name."""
    return fit(str(error) if isinstance(error, MamError) else describe(error), 4096)
