"""The things that one can wait for, each as a `Wait` that threads and asyncio both run."""

from collections.abc import Iterable

from mam_fsm.errors import BadInput
from mam_fsm.numbers import check_count
from mam_fsm.registry import inputs, log
from mam_fsm.registry.core import Core
from mam_fsm.registry.job import Job, Transition
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.registry.watcher import Wait


def _still_live(ids: list[str], word: str) -> str:
    return f"job {ids[0]} is still live" if len(ids) == 1 else f"{word} {len(ids)} jobs are live"


def for_any(core: Core, ids: Iterable[str], timeout: float | None) -> Wait[Job]:
    wanted = inputs.check_ids(ids)
    if not wanted:
        raise BadInput("there is no job to wait for")

    def first_to_end() -> Job | None:
        ended = [row for row in map(core.current, wanted) if row.outcome]
        return as_job(min(ended, key=lambda row: row.entered_at)) if ended else None

    return Wait(first_to_end, wanted, timeout, _still_live(wanted, "all"))


def for_all(core: Core, ids: Iterable[str], timeout: float | None) -> Wait[list[Job]]:
    wanted = inputs.check_ids(ids)
    seen: dict[str, Row] = {}

    def all_ended() -> list[Job] | None:
        if not seen:  # an unknown id is refused at once, wherever it stands
            seen.update({id: core.current(id) for id in wanted})
        for id in wanted:
            if seen[id].outcome is None:
                seen[id] = core.current(id)
                if seen[id].outcome is None:
                    return None
        return [as_job(seen[id]) for id in wanted]

    return Wait(all_ended, wanted, timeout, _still_live(wanted, "some of"))


class Stream:
    """A reader's place in the history. `wait` gives the next transitions; none at its end."""

    def __init__(
        self, core: Core, after: int | None, job: str | None, timeout: float | None
    ) -> None:
        self._core = core
        self._cursor = 0 if after is None else check_count("after", after)
        self._job = None if job is None else inputs.check_id(job)
        self._settled = False
        self.wait = Wait(self._next, None, timeout, "no transition")
        self.wait.end()  # refuses a bad timeout now

    def _next(self) -> list[Transition] | None:
        core, id = self._core, self._job
        if id is None and not self._settled:
            core.settle_all()  # from here on the watcher does it
            self._settled = True
        row = None if id is None else core.current(id)
        horizon = core.store.horizon()
        if steps := core.read(lambda tx: log.steps_between(tx, self._cursor, horizon, id)):
            self._cursor = steps[-1].cursor
            return steps
        if row and row.outcome:
            last = core.read(lambda tx: log.steps(tx, row, after_version=row.version - 1))
            return None if last and last[0].cursor > self._cursor else []
        return None
