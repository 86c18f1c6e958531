"""Specs as a registry keeps them: proved safe, and stored once under a digest of their JSON.

A digest begins with a hash of the spec's *shape*: all of it but its numbers. Specs that differ only
in their clocks and limits have the same handlers, so their jobs wait in one queue.
"""

import os
from functools import cache, lru_cache

import orjson

from mam_fsm.errors import SpecError
from mam_fsm.locks import without_forks
from mam_fsm.machine.spec import Spec, verify
from mam_fsm.registry.rows import DamagedJob, Row, damaged
from mam_fsm.registry.schema import SHAPE_LENGTH
from mam_fsm.registry.store import Tx

_known: dict[str, Spec] = {}
_MOST_KNOWN = 512


def admit(spec: Spec | None) -> Spec:
    """Return the spec, by default the lifecycle, if a registry may run it."""
    default = prepare()
    spec = default if spec is None else spec
    if not isinstance(spec, Spec):
        raise SpecError(f"spec must be a Spec, not {type(spec).__name__}")
    _encode(spec)
    return spec


@cache
@without_forks  # a child forked in the middle of an import would wait for it for ever
def prepare() -> Spec:
    """Import all that stepping needs, which a process that only reads jobs never does.

    It is slow, so call it before taking a lock. It returns the default spec.
    """
    from mam_fsm.specs import job_lifecycle

    spec = job_lifecycle()
    verify(spec)
    _remember(_digest(orjson.dumps(spec.to_dict()).decode()), spec)
    return spec


@lru_cache(maxsize=128)
def _encode(spec: Spec) -> tuple[str, str]:
    from mam_fsm.machine.verifier import is_safe

    if not is_safe(spec.table):
        violations = verify(spec).violations
        first, more = violations[0], len(violations) - 1
        rest = f" ({more} more: see verify)" if more else ""
        raise SpecError(f"a registry runs only safe specs; {first.rule}: {first.message}{rest}")
    for state in spec.states:
        if state.each is not None:
            _encode(state.each)
        if state.outcome is None and state.deadline == 0:
            raise SpecError(
                f'spec "{spec.name}": "{state.name}" has deadline=0, so no job can wait in it; '
                "give it a deadline above 0"
            )
    body = orjson.dumps(spec.to_dict()).decode()
    _remember(digest := _digest(body), spec)
    return digest, body


def _digest(body: str) -> str:
    import json

    shape = json.loads(body, parse_int=lambda _: 0, parse_float=lambda _: 0)
    return _hash(json.dumps(shape))[:SHAPE_LENGTH] + _hash(body)


def _hash(body: str) -> str:
    import hashlib

    return hashlib.sha256(body.encode()).hexdigest()[:32]


def _remember(digest: str, spec: Spec) -> None:
    # The first step compiles the spec, which is better done outside the write lock.
    if spec.start().outcome is None:
        spec.step(spec.start(), "fail")
    if len(digests := list(_known)) >= _MOST_KNOWN:
        # Forgetting the oldest would make a loop over one spec too many read every spec again.
        _known.pop(digests[int.from_bytes(os.urandom(4)) % len(digests)], None)
    _known[digest] = spec


def known(row: Row) -> Spec | None:
    return _known.get(row.spec)


def save(tx: Tx, spec: Spec) -> str:
    """Store a spec unless it is there, and return its digest."""
    tx.execute("INSERT INTO specs VALUES (?, ?) ON CONFLICT DO NOTHING", stored := _encode(spec))
    return stored[0]


def load(tx: Tx, row: Row) -> Spec:
    prepare()
    if (spec := _known.get(row.spec)) is None:
        found = tx.query("SELECT body FROM specs WHERE digest = ?", (row.spec,))
        if not found or not str(row.spec).endswith(_hash(str(found[0][0]))):
            raise damaged(row.id, "its spec is missing or has been changed")
        try:
            spec = Spec.from_dict(orjson.loads(found[0][0]))
        except ValueError as error:
            raise DamagedJob(
                f"job {row.id} has a spec that this mam-fsm cannot read, perhaps from a newer "
                f"release: {error}"
            ) from error
        _remember(row.spec, spec)
    return spec
