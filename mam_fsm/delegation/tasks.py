"""A job's task, and the keys that the standard handlers keep beside it in the job's data."""

import re
from collections.abc import Mapping
from typing import Any

from mam_fsm.errors import BadInput
from mam_fsm.running.turns import check_request

#: What a worktree adds to its job's data.
WORKTREE_KEYS = ("worktree", "branch", "base", "commit", "changed")
#: Stored jobs exist whose task was cut to 16 KiB. This mark stands in the middle of such a task.
_CUT = re.compile(r"(?s).{2000,8200}\n\[… cut from [\d,]+ bytes …\]\n.{2000,8200}")


def task_in(data: Mapping[str, object]) -> str | None:
    task = data.get("task")
    return task if isinstance(task, str) and task.strip() else None


def with_task(data: Mapping[str, Any] | None, task: str, worktree: bool = False) -> dict[str, Any]:
    """Return a new job's data with its whole task, which is all that a later owner has to go by."""
    check_request(task, what="the task")
    if not isinstance(data, Mapping | None):
        raise BadInput(f"data must be a JSON object (a dict), not {type(data).__name__}")
    merged = {"task": task, **(data or {})}
    if merged["task"] != task:
        raise BadInput('the key "task" in the data is needed for the task; rename it')
    if problem := key_clash(merged, worktree):
        raise BadInput(problem)
    return merged


def key_clash(data: Mapping[str, object], worktree: bool) -> str | None:
    """Say which key of a user's data the standard handlers would overwrite."""
    for key in ("result", *(WORKTREE_KEYS if worktree else ())):
        if key in data:
            return f'the key "{key}" in the data would be overwritten; rename it'
    return None


def why_not_to_start(data: Mapping[str, object], worktree: bool) -> str | None:
    """Say why a stored job that has taken no step must not be delegated."""
    if "retry_of" not in data:
        return key_clash(data, worktree)
    if _CUT.fullmatch(task_in(data) or ""):
        return "its task was stored without its middle; create the job again with the whole task"
    # A retry's `result` is the earlier try's, and no key of the user's.
    return key_clash({key: None for key in data if key != "result"}, worktree)
