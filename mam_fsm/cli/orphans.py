"""Finding the panes that work on for jobs that have no owner."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from mam_fsm.registry import Registry, turns

if TYPE_CHECKING:
    from mam_fsm.agents.tmux.orphans import Orphan

#: How many panes are looked at together, since each look at a stalled server takes seconds.
_AT_ONCE = 16


def find(reg: Registry, ids: Collection[str]) -> list["Orphan"]:
    """Return the turns of these jobs that a pane was given, and that no owner has collected."""
    found = [
        (id, saved)
        for id, saved in reg.core.read(turns.unowned)
        if id in ids and saved.get("pane") and saved.get("report")
    ]
    if not found:
        return []

    from mam_fsm.agents.tmux.orphans import Orphan

    return [Orphan(id, saved) for id, saved in found]


def at_work(reg: Registry, ids: Collection[str]) -> dict[str, list[str]]:
    """For each of these jobs that has any, say in words which panes work on."""
    from concurrent.futures import ThreadPoolExecutor

    orphans = find(reg, ids)
    found: dict[str, list[str]] = {}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for orphan, words in zip(orphans, pool.map(lambda o: o.work(), orphans), strict=True):
            if words:
                found.setdefault(orphan.job_id, []).append(words)
    return found
