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
    seats = [(id, seat) for id, seat in reg.core.read(turns.unowned_seats) if id in ids]
    if not seats:
        return []

    from mam_fsm.agents.tmux.orphans import Orphan
    from mam_fsm.running.turn_records import Past

    pasts = ((id, Past.of(reg.log(id), seat)) for id, seat in seats)
    return [
        Orphan(id, past.saved)
        for id, past in pasts
        if past.saved.get("pane") and past.saved.get("report")
        if past.end is None or past.end.facts.get("left_by")
    ]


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
