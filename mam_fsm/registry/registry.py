"""The registry: where jobs are created, owned, moved, read and waited for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import attrs

from mam_fsm.errors import BadInput, WaitTimeout
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec, clocks
from mam_fsm.numbers import check_seconds
from mam_fsm.registry import (
    changes,
    claiming,
    creating,
    folders,
    inputs,
    limits,
    listing,
    log,
    printed,
    pruning,
    retrying,
    rows,
    ties,
    waits,
)
from mam_fsm.registry.core import Core
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.job import Clock, Entry, Job, Note, Transition
from mam_fsm.registry.limits import Limits
from mam_fsm.registry.limits import change as _change_limits
from mam_fsm.registry.location import resolve
from mam_fsm.registry.rows import as_job, moment, read_clocks
from mam_fsm.registry.rules import Message
from mam_fsm.registry.scope import BaseScope
from mam_fsm.usage import Usage


class Scope(BaseScope):
    """An owned job. Get one from `Registry.job`, `own` or `claim`, and use it in a `with`.

    Its fields are those of `Job`, read from the registry each time.
    """

    registry: "Registry"


class Registry:
    """Jobs in a folder (SQLite) or at a `postgresql://` URL. Safe across threads and `fork`.

    Every read and write first settles the jobs that it touches: it records their passed deadlines
    and lost owners. The default location is `$MAM_REGISTRY_DIR`; else, in a git repository,
    `mam-fsm` in git's own folder; else `.mam-fsm`.

    `clock` gives epoch seconds, and must be quick. `mirror` also keeps plain files in the folder,
    from then on. `lease` is how long a PostgreSQL owner may be silent.
    """

    def __init__(
        self,
        location: StrPath | None = None,
        *,
        clock: Callable[[], float] | None = None,
        mirror: bool = False,
        lease: float = 15,
    ) -> None:
        where = resolve(location)
        if mirror and not isinstance(where, Path):
            raise BadInput("mirror=True needs a registry in a folder")
        clock = None if clock is None else inputs.check_clock(clock)
        check_seconds("lease", lease, above_zero=True, most=86400)
        #: The transactions that everything else is built on. For the library's own layers.
        self.core = Core(where, clock, lease, mirror)
        #: The absolute folder or the URL, password and all: what `$MAM_REGISTRY_DIR` takes.
        self.location = self.core.location

    def job(
        self,
        spec: Spec | None = None,
        id: str | None = None,
        data: Mapping[str, object] | None = None,
        *,
        adopt: bool = False,
        parent: str | None = None,
        needs: Iterable[str] = (),
        priority: int = 0,
    ) -> Scope:
        """Create a job and own it, in a `with`. Leaving the block ends the job.

        The arguments are those of `create`. With `adopt`, an unowned job that has this `id` and is
        still in its initial state is taken, in place of a new one.
        """
        new = NewJob.of(spec, id, data, parent, needs, priority).made_here(self.location)
        take = creating.adopt if adopt else creating.create
        return self._ours(Scope(self.core, lambda tx, owner: take(tx, new, owner)))

    def own(self, id: str) -> Scope:
        """Own a live job. Entering raises `JobOwned` if someone alive has it."""
        inputs.check_id(id)
        return self._ours(
            Scope(self.core, lambda tx, owner: changes.own(tx, changes.settled(tx, id), owner))
        )

    def claim(self, timeout: float | None = None, *, spec: Spec | str | None = None) -> Scope:
        """Own an unowned job in its initial state: of the highest priority, and then the oldest.

        Entering waits for one, and after `timeout` seconds with none raises `WaitTimeout`.
        With `spec`, only a job whose spec has that name.
        """
        if not isinstance(spec, Spec | str | None):
            raise BadInput(f"spec must be a Spec or its name, not {spec!r:.80}")
        wanted = claiming.at_its_start(spec.name if isinstance(spec, Spec) else spec)
        return self._ours(
            Scope(
                self.core,
                partial(claiming.claim, wanted=wanted),
                timeout,
                partial(claiming.has_any, wanted=wanted),
            )
        )

    def _ours(self, scope: Scope) -> Scope:
        scope.registry = self
        return scope

    def create(
        self,
        spec: Spec | None = None,
        id: str | None = None,
        data: Mapping[str, object] | None = None,
        *,
        parent: str | None = None,
        needs: Iterable[str] = (),
        priority: int = 0,
    ) -> Job:
        """Create an unowned job. Only its clocks bound it.

        Args:
            spec: The job's table; by default `job_lifecycle()`.
            id: The job's name; by default a random one.
            data: JSON to keep with the job, up to 1 MiB.
            parent: The job whose end cancels this one.
            needs: The jobs that must succeed before this one starts.
            priority: Among jobs that wait for an owner, the higher is taken first.
        """
        new = NewJob.of(spec, id, data, parent, needs, priority).made_here(self.location)
        return as_job(self.core.attempt(creating.create, new))

    def retry(self, id: str, message: str | None = None, *, forget_checks: bool = False) -> Job:
        """Create a job that does an ended job's work again. No job is retried twice.

        Args:
            id: The ended job.
            message: An answer, or what to change, which agents get with the task. With it, a job
                that succeeded can be sent back too. The jobs that need that one, and that nobody
                has begun, are then cancelled and retried behind it.
            forget_checks: Let it run with fewer checks than the ended job had.
        """
        if message is not None:
            retrying.check_message(message)
        taken = folders.ids_in_use(self.core.current(id))
        return as_job(self.core.change(id, retrying.retry, message, forget_checks, taken))

    def send(
        self,
        id: str,
        event: str,
        reason: str | None = None,
        detail: str | None = None,
        data: Mapping[str, object] | None = None,
        version: int | None = None,
        *,
        within: float | None = None,
        key: str | None = None,
    ) -> Job:
        """Take a step, from any process, and return the job after it.

        Args:
            id: The job to move.
            event: The edge to take. One that the job's state lacks raises `InvalidTransition`,
                and one that it defers is kept for a later state.
            reason: Why, in a word.
            detail: The rest of the story.
            data: Merged into the job's data, by key.
            version: Raise `StaleVersion` unless the job is still at this version.
            within: The state that is entered times out after this many seconds at the latest.
            key: Names this send, as a webhook's delivery id does. A second one does nothing.
        """
        message = Message.of(event, reason, detail, data, version, within, key)
        return as_job(self.core.step(id, message))

    def cancel(
        self, id: str, reason: str | None = None, detail: str | None = None, *, tree: bool = False
    ) -> Job:
        """End a job with `cancel`, or with `fail` if its state has no `cancel`.

        `reason` and `detail` are as in `send`.
        With `tree`, also every job that was made from it, even if it has ended itself.
        """
        if not tree:
            return self.send(id, "cancel", reason, detail)
        message = Message.of("cancel", reason, detail)
        self.core.change(id, ties.close_tree, message)
        return self.get(id)

    def beat(self, id: str) -> Job:
        """Show that work goes on, which restarts the state's heartbeat. It is not a step."""
        return as_job(self.core.change(id, changes.beat))

    def note(self, id: str, text: str) -> None:
        """Keep a remark in a job's log. The job does not change."""
        self.core.change(id, log.add, "note", text)

    def spend(self, id: str, usage: Usage) -> Job:
        """Count tokens and money against a job, live or ended, and the limits. It is not a step."""
        return as_job(self.core.spend(id, usage))

    def limits(self) -> Limits:
        """The limits that every agent's turn must pass."""
        return self.core.read(limits.load)

    def set_limits(self, limits: Limits) -> None:
        """Store limits for every process that uses this registry. A turn can only lower them."""
        if not isinstance(limits, Limits):
            raise BadInput(f"limits must be a Limits, not {limits!r:.80}")
        self.core.write(_change_limits, attrs.asdict(limits))

    def get(self, id: str) -> Job:
        """Return the job as it is now, or raise `JobNotFound`."""
        row = self.core.current(id)
        if self.core.mirror:
            self.core.mirror.repair(row)
        return as_job(row)

    def spec(self, id: str) -> Spec:
        """The spec that was stored with a job."""
        inputs.check_id(id)
        return self.core.spec(self.core.read(rows.load, id))

    def clocks(self, id: str) -> list[Clock]:
        """The clocks that run for a job, outermost first. An ended job has none."""
        row = self.core.current(id)
        return [
            Clock(c.kind, c.name, clocks.event_of(c, self.core.spec(row)), moment(c.due))
            for c in ([] if row.outcome else read_clocks(row))
        ]

    def log(self, id: str) -> list[Entry]:
        """All that happened to a job, in order: steps, notes, turns, reports and usage."""
        return self.core.read(log.entries, self.core.current(id))

    def printed(self, id: str) -> dict[str, str]:
        """What a job's agents printed, keyed by the fact `turn` of each turn's entry in the log."""
        row = self.core.current(id)
        return printed.by_turn(self.core.read(printed.pieces, row), {})

    def history(self, id: str) -> list[Transition]:
        """The steps in a job's log."""
        return self.core.read(log.steps, self.core.current(id))

    def notes(self, id: str) -> list[Note]:
        """The remarks in a job's log, and the places where reports were expected."""
        return [Note(e.text, e.at) for e in self.log(id) if e.kind in ("note", "delivery")]

    def jobs(
        self,
        state: str | None = None,
        *,
        live: bool | None = None,
        older_than: float | None = None,
        newer_than: float | None = None,
        limit: int | None = None,
        after: str | None = None,
        newest_first: bool = False,
        parent: str | None = None,
    ) -> list[Job]:
        """List jobs in order of creation. A damaged job is logged by name and left out.

        Args:
            state: Only jobs in this state.
            live: Only jobs that have not ended, or with False only those that have.
            older_than: Only jobs that were created at least this many seconds ago.
            newer_than: Only jobs that were created less than this many seconds ago.
            limit: The most jobs to return.
            after: The id of the last job on the page before.
            newest_first: Reverse the order.
            parent: Only the children of this job.
        """
        chosen = listing.select(
            self.core, state, live, older_than, newer_than, after, newest_first, parent
        )
        return list(listing.jobs(self.core, chosen, limit))

    def iter_jobs(
        self,
        state: str | None = None,
        *,
        live: bool | None = None,
        older_than: float | None = None,
        newer_than: float | None = None,
        newest_first: bool = False,
        parent: str | None = None,
    ) -> Iterator[Job]:
        """Yield what `jobs` would list, in the same memory however many there are."""
        chosen = listing.select(
            self.core, state, live, older_than, newer_than, None, newest_first, parent
        )
        return listing.jobs(self.core, chosen)

    def wait(self, id: str, timeout: float | None = None) -> Job:
        """Return the job once it has ended, well or badly.

        After `timeout` seconds it raises `WaitTimeout`, and leaves the job untouched.
        """
        return self.wait_any([id], timeout)

    def wait_any(self, ids: Iterable[str], timeout: float | None = None) -> Job:
        """Return the first of these jobs to end, or raise `WaitTimeout` after `timeout` seconds."""
        return self.core.watcher.wait(waits.for_any(self.core, ids, timeout))

    def wait_all(self, ids: Iterable[str], timeout: float | None = None) -> list[Job]:
        """Return these jobs, in this order, once all have ended. `timeout` is as in `wait`."""
        return self.core.watcher.wait(waits.for_all(self.core, ids, timeout))

    def follow(
        self, after: int | None = None, *, job: str | None = None, timeout: float | None = None
    ) -> Iterator[Transition]:
        """Yield every transition after a cursor, by any process, and wait for more.

        It stops after `timeout` seconds without one, and with `job`, at that job's end.
        """
        stream = waits.Stream(self.core, after, job, timeout)

        def steps() -> Iterator[Transition]:
            with suppress(WaitTimeout):
                while batch := self.core.watcher.wait(stream.wait):
                    yield from batch

        return steps()

    def cursor(self) -> int:
        """The present, for `follow`."""
        return self.core.store.horizon()

    def now(self) -> float:
        """The registry's time, in epoch seconds. On PostgreSQL it is the database's."""
        return self.core.now()

    def sweep(self) -> list[Job]:
        """Settle every job, and return those that this moved."""
        moved = self.core.settle_all()
        self.core.store.tidy()
        return list(listing.readable(moved))

    def prune(self, older_than: float) -> int:
        """Delete jobs that ended at least this many seconds ago, and return how many.

        A job is kept while it is in a live job's tree, or is needed by a job that may still run.
        One that has a folder here is kept too, with a warning: `mam-fsm prune` removes both.
        """
        return pruning.prune(self.core, older_than)

    def close(self) -> None:
        """Let go of connections. The next use opens them again."""
        self.core.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Registry({self.core.store.name!r})"
