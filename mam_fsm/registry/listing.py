"""Listing jobs, a page at a time, each as it is once it has been settled."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mam_fsm.errors import JobNotFound
from mam_fsm.numbers import check_count, check_seconds
from mam_fsm.registry import inputs, rows
from mam_fsm.registry.core import Core
from mam_fsm.registry.job import Job
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.registry.store import Tx
from mam_fsm.text import MIB

#: A page holds about this much text at the most.
_PAGE_SIZE = 2 * MIB


_LIVENESS = {
    None: "1 = 1",
    # Put this way, it reads the live jobs alone, however many have ended.
    True: """seq IN (
        SELECT seq FROM jobs WHERE owner IS NULL AND deadline_at IS NOT NULL
        UNION ALL SELECT seq FROM jobs WHERE owner IS NOT NULL
    )""",
    False: "outcome IS NOT NULL",
}


class Selection(NamedTuple):
    """Which jobs to list. Times are epoch seconds, and jobs are named by `seq`."""

    state: str | None = None
    live: bool | None = None
    created_by: float | None = None
    created_after: float | None = None
    entered_after: float | None = None
    parent: int | None = None
    after: int | None = None
    before: int | None = None
    newest_first: bool = False

    def past(self, seq: int | None) -> "Selection":
        """The rest of the list, beyond one job."""
        return self._replace(before=seq) if self.newest_first else self._replace(after=seq)

    def sql(self, limit: int | None = None) -> tuple[str, list[object]]:
        """Return what follows WHERE, and its parameters."""
        conditions = {
            "state = ?": self.state,
            "created_at <= ?": self.created_by,
            "created_at > ?": self.created_after,
            "entered_at > ?": self.entered_after,
            "seq IN (SELECT job FROM links WHERE source = ? AND kind = 'parent')": self.parent,
            "seq > ?": self.after,
            "seq < ?": self.before,
        }
        given = {sql: value for sql, value in conditions.items() if value is not None}
        sql = f"{' AND '.join([_LIVENESS[self.live], *given])} ORDER BY seq"
        if self.newest_first:
            sql += " DESC"
        if limit is not None:
            sql += f" LIMIT {limit:d}"
        return sql, list(given.values())


def select(
    core: Core,
    state: str | None = None,
    live: bool | None = None,
    older_than: float | None = None,
    newer_than: float | None = None,
    after: str | None = None,
    newest_first: bool = False,
    parent: str | None = None,
) -> Selection:
    """Check what a caller asks for, settle every job, and turn ages and ids into what is stored."""

    def read(tx: Tx) -> Selection:
        def ago(name: str, seconds: float | None) -> float | None:
            return None if seconds is None else tx.now - check_seconds(name, seconds)

        def seq_of(id: str | None) -> int | None:
            return None if id is None else rows.load(tx, inputs.check_id(id)).seq

        return Selection(
            state=inputs.as_text(state, inputs.DETAIL_LIMIT),
            live=None if live is None else bool(live),
            created_by=ago("older_than", older_than),
            created_after=ago("newer_than", newer_than),
            parent=seq_of(parent),
            newest_first=bool(newest_first),
        ).past(seq_of(after))

    core.settle_all()
    return core.read(read)


def oldest_first(core: Core, chosen: Selection, limit: int | None) -> Selection:
    """Turn a selection of the newest jobs into the same jobs in the order of their creation."""
    if limit is not None:
        where, params = chosen.sql(1)
        sql = f"SELECT seq FROM jobs WHERE {where} OFFSET {check_count('limit', limit):d}"
        for (first_left_out,) in core.read(lambda tx: tx.query(sql, params)):
            chosen = chosen._replace(after=first_left_out)
    return chosen._replace(newest_first=False)


def jobs(core: Core, chosen: Selection, limit: int | None = None) -> Iterator[Job]:
    """Yield the chosen jobs. A damaged one is logged by name and left out."""
    return readable(stored(core, chosen, limit))


def stored(core: Core, chosen: Selection, limit: int | None = None) -> Iterator[Row]:
    left = math.inf if limit is None else check_count("limit", limit)
    while left:
        page, now = core.read(_page, chosen, int(min(left, rows.BATCH)))
        if not page:
            return
        left, chosen = left - len(page), chosen.past(page[-1].seq)
        for row in page:
            # A slow commit, or a slow reader, can bring in a job that is overdue already.
            if not isinstance(row.deadline_at, float) or row.deadline_at > now:
                yield row
                continue
            with rows.skipping_damage(), suppress(JobNotFound):  # someone else may have pruned it
                row = core.current(row.id)
                if not (chosen.live and row.outcome) and chosen.state in (None, row.state):
                    yield row


def _page(tx: Tx, chosen: Selection, most: int) -> tuple[list[Row], float]:
    where, params = chosen.sql(most)
    sizes = f"SELECT length(data) + coalesce(length(detail), 0) FROM jobs WHERE {where}"
    count = total = 0
    for (size,) in tx.query(sizes, params):
        count, total = count + 1, total + size
        if total > _PAGE_SIZE:
            break
    return rows.select(tx, chosen.sql(count)[0], *params), tx.now


def readable(found: Iterable[Row]) -> Iterator[Job]:
    for row in found:
        with rows.skipping_damage():
            yield as_job(row)
