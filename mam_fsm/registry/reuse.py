"""Which of a job's handlers may reuse their stored answers."""

import orjson

from mam_fsm.registry.rows import Row, read_map
from mam_fsm.specs import PAUSES


def resumable_after(row: Row, reason: str | None, own_reason: bool) -> str | None:
    """Say which handlers can be resumed after a step with this reason.

    A handler can be if the library cut it short, and only clocks and takeovers have come since.
    """
    since = read_map(row, row.resumable) if own_reason else {}
    if own_reason and reason in ("owner_lost", *PAUSES):
        since.setdefault(row.state, row.visit_version)
    elif reason == "timeout":
        since.pop(row.state, None)
    else:
        since = {}
    return orjson.dumps(since).decode() if since else None


def resumable_here_alone(row: Row) -> Row:
    """End the reuse of every other state's answers."""
    since = read_map(row, row.resumable).get(row.state)
    return row._replace(
        resumable=None if since is None else orjson.dumps({row.state: since}).decode()
    )
