"""A scope: the `with` block that owns a job, and ends it however the block is left."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from mam_fsm.errors import BadInput, InvalidTransition, JobNotFound, RegistryError
from mam_fsm.machine import Spec
from mam_fsm.registry import queries, rules, table
from mam_fsm.registry.job import Job, JobAbandoned, JobFailed
from mam_fsm.registry.rules import Message, Row
from mam_fsm.registry.store import Owner, Tx
from mam_fsm.registry.watcher import Wait
from mam_fsm.text import describe, fit, traced

if TYPE_CHECKING:
    from mam_fsm.registry.registry import Registry

log = logging.getLogger("mam_fsm")


class JobFields:
    """A job's fields, for the scopes that stand for one."""

    def _job(self) -> Job:
        raise NotImplementedError

    @property
    def id(self) -> str:
        return self._job().id

    @property
    def state(self) -> str:
        return self._job().state

    @property
    def outcome(self) -> str | None:
        return self._job().outcome

    @property
    def reason(self) -> str | None:
        return self._job().reason

    @property
    def detail(self) -> str | None:
        return self._job().detail

    @property
    def data(self) -> dict[str, Any]:
        return self._job().data

    @property
    def version(self) -> int:
        return self._job().version

    @property
    def created_at(self) -> datetime:
        return self._job().created_at

    @property
    def entered_at(self) -> datetime:
        return self._job().entered_at

    @property
    def deadline_at(self) -> datetime | None:
        return self._job().deadline_at

    @property
    def owned(self) -> bool:
        return self._job().owned

    def check(self) -> Job:
        """Return the job if it succeeded, and raise `JobFailed` otherwise."""
        return self._job().check()


class Scope(JobFields):
    """An owned job. Get one from `Registry.job`, `own` or `claim`, and use it in a `with`.

    Its fields are those of `Job`, read from the registry each time.
    """

    def __init__(
        self,
        registry: "Registry",
        take: Callable[[Tx, str], Row | None],
        timeout: float | None = None,
        new: table.NewJob | None = None,
    ) -> None:
        self.registry = registry
        self._take = take
        self._timeout = timeout
        self._new = new
        self._id: str | None = None
        self._owner: Owner | None = None
        self._pid = os.getpid()
        self._last: Job | None = None
        #: The job as this owner last wrote it. Only a hint: a store checks before it writes.
        self._row: Row | None = None
        self._missed = False
        self._released = False
        self._lost = False
        self._ended_itself = False
        self._on_lost: list[Callable[[], object]] = []
        self._rounds = 0
        self._held = ExitStack()

    @property
    def id(self) -> str:
        if self._id is None:
            raise BadInput("a scope has no job until it is entered: use `with reg.job() as job`")
        return self._id

    @property
    def spec(self) -> Spec:
        return self.registry.spec(self.id)

    def get(self) -> Job:
        """Return the job as it is now."""
        if self._last is None or self._last.outcome is None:
            self._last = self.registry.get(self.id)
        return self._last

    _job = get

    def send(
        self,
        event: str,
        reason: str | None = None,
        detail: str | None = None,
        data: Mapping[str, object] | None = None,
        version: int | None = None,
    ) -> Job:
        """Take a step. It is on disk when this returns."""
        if self._released:
            raise InvalidTransition(f"job {self.id} was released; own it again to go on")
        job = self._last = self.registry.send(self.id, event, reason, detail, data, version)
        self._ended_itself = job.outcome is not None and (
            job.reason != "limit" or reason == "limit"
        )
        return job

    def release(self) -> Job:
        """Hand the job on, live and unowned. Its deadlines still hold."""
        owner = self._owner
        if owner is None or self._pid != os.getpid():
            raise InvalidTransition(
                f"job {self.id}: cannot release it; this scope is not its owner"
            )

        def hand_on(tx: Tx, row: Row) -> Row:
            rules.check_live(row, "release it")
            return table.set_owner(tx, row, None)

        self._last = self.registry._change(self.id, hand_on)
        self._released = True
        self._let_go()
        return self._last

    @contextmanager
    def on_end(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, call back when work on the job should stop.

        That is when it ends, or when its store or its lease is lost. The call comes from another
        thread, perhaps more than once, and must be quick: set an `Event`.
        """
        self._on_lost.append(callback)
        try:
            if self._lost:
                callback()
            with self.registry._watcher.watch([self.id], callback):
                yield
        finally:
            self._on_lost.remove(callback)

    def __repr__(self) -> str:
        return f"<Scope of job {self._id}>"

    def __enter__(self) -> Self:
        return self.registry._watcher.wait(self._entry())

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._leave(error)

    def _entry(self) -> Wait[Self]:
        if self._id is not None:
            raise BadInput(f"the scope of job {self._id} has been entered before; make a new one")
        return Wait(self._try_to_enter, None, self._timeout, "no job to claim")

    def _try_to_enter(self) -> Self | None:
        if self._missed and not self.registry._read(queries.any_claimable):
            return None
        self._pid, self._lost = os.getpid(), False
        owner = self._owner = self.registry._store.new_owner(self._lose)
        try:
            if row := self._create_by_shortcut(owner) or self._take_job(owner):
                self._keep(row)
                self.registry._scopes[row.id] = self
                return self
        except BaseException as error:
            # Ctrl-C most often lands in the commit's fsync, when the job is ours already.
            if self._id is not None:
                self._leave(error)
            self._let_go()
            raise
        self._missed = True
        self._let_go(jobless=True)
        return None

    def _create_by_shortcut(self, owner: Owner) -> Row | None:
        if (new := self._new) is None:
            return None

        def before() -> None:
            self._check_lease()
            self._id = new.id

        try:
            row = self.registry._store.create_by_shortcut(new, owner.token, before)
        except RegistryError:
            if self._lost:  # so is the job, if it was stored after all
                self._id = None
            raise
        return self._stand_for(row)

    def _take_job(self, owner: Owner) -> Row | None:
        def take(tx: Tx) -> Row | None:
            self._check_lease()
            return self._stand_for(self._take(tx, owner.token))

        return self.registry._attempt(take)

    def _stand_for(self, row: Row | None) -> Row | None:
        self._id, self._last = (row.id, rules.as_job(row)) if row else (None, None)
        return row

    def _keep(self, row: Row) -> None:
        owner = self._owner
        self._row = row if owner and row.owner == owner.token else None

    def _check_lease(self) -> None:
        if self._lost:  # a job taken now would only be lost with the lease
            self._id = None
            raise RegistryError(f"registry {self.registry._store.name} was away for a lease")

    def _lose(self) -> None:
        self._lost = True
        for callback in list(self._on_lost):
            callback()

    def _leave(self, error: BaseException | None) -> None:
        """End the scope. Sync and async blocks both come here."""
        if self._owner is None or self._pid != os.getpid():
            return  # released, or a forked child that leaves its parent's block
        normally = error is None or _is_clean_exit(error)
        try:
            job, by_leaving = self._end(self._owner, None if normally else error)
        except Exception:
            if normally:
                raise
            log.warning("job %s is left for the next reader to settle", self.id, exc_info=True)
            return
        finally:
            self._let_go(jobless=bool(self._last and self._last.outcome))
        if normally and by_leaving:
            raise JobAbandoned(job)
        if normally and job.outcome not in (None, "success") and not self._ended_itself:
            raise JobFailed(job)

    def _end(self, owner: Owner, error: BaseException | None) -> tuple[Job, bool]:
        """Return the ended job, and whether it took this to end it."""
        if self._last is not None and self._last.outcome is not None:
            return self._last, False
        message = _farewell(error)

        def end(tx: Tx) -> tuple[Row, bool]:
            row = table.settled(tx, self.id)
            if row.owner != owner.token:
                return row, False
            detail = message.detail or f"its scope was left while it was still {row.state}"
            return table.send(tx, row, message._replace(detail=detail)), True

        try:
            row, by_leaving = self.registry._write(end)
        except JobNotFound:
            raise JobNotFound(f"job {self.id} ended and was pruned inside its scope") from None
        self._last = rules.as_job(row)
        return self._last, by_leaving

    def _hold(self, resources: ExitStack) -> None:
        """Keep something, such as a worker's pane, for as long as the job is owned."""
        self._held.push(resources)
        if self._owner is None:
            self._held.close()

    def _let_go(self, jobless: bool = False) -> None:
        """Unless it is surely `jobless`, the owner must be seen to have gone."""
        owner, self._owner, self._row = self._owner, None, None
        if owner is not None:
            if jobless:
                owner.recycle()
            else:
                owner.drop()
        self._held.close()


def _is_clean_exit(error: BaseException) -> bool:
    if not isinstance(error, SystemExit):
        return False
    # A status is one byte, so 256 reads as success too.
    return error.code is None or (isinstance(error.code, int) and error.code % 256 == 0)


def _farewell(error: BaseException | None) -> Message:
    """What a scope sends to a job that is still live when its block is left."""
    if error is None:
        return Message("fail", "abandoned", own_reason=True)
    interruptions: tuple[type[BaseException], ...] = (KeyboardInterrupt, GeneratorExit)
    # Importing these is slow, and a program that has not imported one cannot raise its error.
    for module in ("asyncio", "concurrent.futures"):
        if cancelled := getattr(sys.modules.get(module), "CancelledError", None):
            interruptions += (cancelled,)
    if isinstance(error, interruptions):
        return Message("cancel", "interrupted", fit(describe(error), 1024), own_reason=True)
    return Message("fail", "exception", traced(error), own_reason=True)
