"""Candidates, the results that ask for a spawn: checking one, and telling when two are equal."""

import re
from collections.abc import Mapping
from typing import Any

import attrs
import orjson

from mam_fsm import inside
from mam_fsm.errors import BadInput
from mam_fsm.registry.inputs import check_size
from mam_fsm.registry.job import Job
from mam_fsm.registry.scope import JobFields
from mam_fsm.text import MIB, fit, is_storable, one_line

FIELDS = ("task_id", "head_sha", "terminal_state")
#: All that the gates read of a candidate.
DECIDING_FIELDS = (*FIELDS, "parent")
#: The four ways in which a task ends, each with the other words that results use for it.
TERMINAL_STATES = {
    "completed": ("done", "success", "succeeded", "successful", "passed", "ok"),
    "failed": ("error", "errored", "fail", "failure", "timeout", "timed_out"),
    "blocked": ("cancelled", "canceled", "aborted"),
    "crash": ("crashed", "killed", "owner_lost"),
}
MAX_NAME = 256

_MEANINGS = {word: state for state, words in TERMINAL_STATES.items() for word in words}
#: orjson writes no deeper than this.
_MAX_DEPTH = 255
#: The digits in git's short hash. Any fewer may be a hash that has lost its leading zeros.
_SHORT_HASH = 7
_RETRY_SUFFIXES = re.compile(r"(?<=.)(?:\+[0-9]+|-r[0-9]+)+\Z", re.IGNORECASE)
_HEX = re.compile("[0-9a-fA-F]+")


@attrs.frozen
class Candidate:
    """A candidate that has been checked. `fields` is all of it, as JSON data."""

    task_id: str
    head_sha: str
    terminal_state: str
    parent: str | None
    fields: dict[str, Any]

    @property
    def key(self) -> str:
        return f"{self.head_sha}|{self.terminal_state}"

    @property
    def identity(self) -> str:
        """What is equal for two copies of one result, and for no others."""
        return orjson.dumps([comparable(name, getattr(self, name)) for name in FIELDS]).decode()

    @property
    def family(self) -> str:
        """The family that the task id names. It is used unless the parent is a spawned job."""
        return family_of(self.task_id)

    @property
    def failed(self) -> bool:
        return self.terminal_state in ("failed", "crash")


def family_of(task_id: str) -> str:
    return _RETRY_SUFFIXES.sub("", task_id)


def comparable(name: str, value: object) -> str:
    """Return a field without the differences that mean nothing."""
    text = _as_text(name, value)
    if name == "terminal_state":
        return _MEANINGS.get(text.lower().replace(" ", "_").replace("-", "_"), text.lower())
    return text.lower() if name == "head_sha" and _HEX.fullmatch(text) else text


def _as_text(name: str, value: object) -> str:
    """Return a field as text. A whole number stands for its digits, where that is certain."""
    if isinstance(value, str):
        return value.strip()
    least = 10 ** (_SHORT_HASH - 1) if name == "head_sha" else 0
    if type(value) is int and name != "terminal_state" and least <= value < 2**64:
        return str(value)
    shown = one_line(repr(value), 60)
    raise BadInput(f'the candidate\'s "{name}" must be text, not {shown}; put it in quotes')


def ambient_parent() -> str | None:
    """The job that this process runs inside, if any."""
    return fit(inside.variables().get(inside.JOB_ID) or "", MAX_NAME) or None


def parse(raw: object, parent: str | None = None) -> Candidate:
    """Check a candidate and copy it. `parent` stands in if it names none."""
    if not isinstance(raw, Mapping):
        raise BadInput(f"a candidate is a dict with {', '.join(FIELDS)}; got {type(raw).__name__}")
    check_size(raw, "the candidate", _MAX_DEPTH)
    task_id, head_sha, state = (checked_name(raw, name) for name in FIELDS)
    state = comparable("terminal_state", state)
    names = {"task_id": task_id, "head_sha": head_sha, "terminal_state": state}
    if raw.get("parent") not in (None, ""):
        parent = names["parent"] = checked_name(raw, "parent")
    try:
        text = orjson.dumps({**raw, **names})
        # A decision holds the candidate, and a list holds decisions: it must fit that deep.
        orjson.dumps([[[orjson.loads(text)]]])
    except TypeError as error:
        raise BadInput(f"the candidate is not JSON data: {error}") from error
    if len(text) > MIB:
        raise BadInput(f"the candidate is {len(text):,} bytes of JSON; the limit is 1 MiB")
    return Candidate(task_id, head_sha, state, parent, orjson.loads(text))


def checked_name(raw: Mapping[Any, Any], name: str) -> str:
    if name not in raw:
        raise BadInput(f'the candidate has no "{name}"')
    value = _as_text(name, raw[name])
    # An empty state is an answer: the task has not ended.
    if not value and name != "terminal_state":
        raise BadInput(f'the candidate\'s "{name}" is empty')
    if len(value) > MAX_NAME:
        raise BadInput(f'the candidate\'s "{name}" is over the limit of {MAX_NAME} characters')
    if not is_storable(value):
        raise BadInput(f'the candidate\'s "{name}" holds a NUL or a lone surrogate')
    return value


def candidate_from(
    job: Job | JobFields, *, task_id: str | None = None, head_sha: str | None = None
) -> dict[str, Any]:
    """Turn an ended `job` into the candidate for its follow-up, with the job as `parent`.

    `task_id` and `head_sha` default to those keys of the job's data, and then to its id.
    """
    if job.outcome is None:
        raise BadInput(f"job {job.id} is still {job.state}; only an ended job is a candidate")
    state = {"success": "completed", "failure": "failed", "cancelled": "blocked"}[job.outcome]
    return {
        "task_id": task_id or job.data.get("task_id") or job.id,
        "head_sha": head_sha or job.data.get("head_sha") or job.id,
        "terminal_state": "crash" if job.reason == "owner_lost" else state,
        "parent": job.id,
    }
