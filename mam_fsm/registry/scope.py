"""A scope: the `with` block that owns a job, and ends it however the block is left."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Generic, Never, Self, TypeVar, cast

import attrs

from mam_fsm.errors import BadInput
from mam_fsm.machine import Spec
from mam_fsm.machine.parts import Outcome
from mam_fsm.registry.core import Core
from mam_fsm.registry.job import Job, JobAbandoned, JobFailed
from mam_fsm.registry.ownership import Ownership, Phase, Take
from mam_fsm.registry.rows import as_job
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Tx
from mam_fsm.registry.watcher import Wait
from mam_fsm.usage import Usage

T = TypeVar("T")


class _Field(Generic[T]):
    """A read-only attribute that gives the `Job` field of the same name."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, scope: "JobFields", _owner: type) -> T:
        return cast(T, self if scope is None else getattr(scope._job(), self._name))  # noqa: SLF001

    def __set__(self, _scope: object, _value: Never) -> None:
        raise AttributeError(f"a job's {self._name} cannot be set")


class JobFields:
    """A job's fields, for the scopes that stand for one. `Job` says what each is."""

    id = _Field[str]()
    state = _Field[str]()
    outcome = _Field[Outcome | None]()
    reason = _Field[str | None]()
    detail = _Field[str | None]()
    data = _Field[dict[str, Any]]()
    version = _Field[int]()
    created_at = _Field[datetime]()
    entered_at = _Field[datetime]()
    deadline_at = _Field[datetime | None]()
    owned = _Field[bool]()
    parent = _Field[str | None]()
    needs = _Field[tuple[str, ...]]()
    origin = _Field[str | None]()
    usage = _Field[Usage]()
    retried_as = _Field[str | None]()
    retry_of = _Field[str | None]()
    priority = _Field[int]()

    def _job(self) -> Job:
        raise NotImplementedError

    def check(self) -> Job:
        """Return the job if it succeeded, and raise `JobFailed` otherwise."""
        return self._job().check()


class BaseScope(JobFields):
    """All of a `Scope` but its `registry`, which is made where both classes are known."""

    def __init__(
        self,
        core: Core,
        take: Take,
        timeout: float | None = None,
        any_to_take: Callable[[Tx], object] = lambda tx: True,
    ) -> None:
        #: For the library's own layers.
        self.ownership = Ownership(core)
        #: Entering the block, as a wait that threads and asyncio can both run.
        self.entry = Wait(
            _Entering(self.ownership, take, any_to_take), None, timeout, "no job to claim"
        )
        #: Whether the job's end is one that this scope chose, and so no surprise to raise.
        self._chose_its_end = False

    @property
    def id(self) -> str:  # type: ignore[override]
        """The job's id. Unlike the other fields, it costs no read of the registry."""
        return self.ownership.row.id

    @property
    def spec(self) -> Spec:
        """The spec that is stored with the job."""
        return self.ownership.core.spec(self.ownership.row)

    def get(self) -> Job:
        """Return the job as it is now."""
        return as_job(self.ownership.refresh())

    _job = get

    def send(
        self,
        event: str,
        reason: str | None = None,
        detail: str | None = None,
        data: Mapping[str, object] | None = None,
        version: int | None = None,
        *,
        within: float | None = None,
        key: str | None = None,
    ) -> Job:
        """Take a step, with the arguments of `Registry.send`. It is on disk when this returns."""
        row = self.ownership.send(Message.of(event, reason, detail, data, version, within, key))
        self._chose_its_end = bool(row.outcome) and (row.reason != "limit" or reason == "limit")
        return as_job(row)

    def release(self) -> Job:
        """Hand the job on, live and unowned. Its deadlines still hold."""
        return as_job(self.ownership.release())

    @contextmanager
    def on_end(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, call back when work on the job should stop.

        That is when it ends, or when its store or its lease is lost. The call comes from another
        thread, perhaps more than once, and must be quick: set an `Event`.
        """
        with (
            self.ownership.on_lost(callback),
            self.ownership.core.watcher.watch([self.id], callback),
        ):
            yield

    def __repr__(self) -> str:
        return f"<Scope of job {self.ownership.last_seen and self.id}>"

    def __enter__(self) -> Self:
        self.ownership.core.watcher.wait(self.entry)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        ownership = self.ownership
        if error is not None and _is_clean_exit(error):
            error = None
        was_owning = ownership.phase in (Phase.OWNING, Phase.LOST)
        was_live = ownership.leave(error)
        if error is None and was_owning and ownership.phase is Phase.LEFT:
            if was_live:
                raise JobAbandoned(as_job(ownership.row))
            if ownership.row.outcome != "success" and not self._chose_its_end:
                raise JobFailed(as_job(ownership.row))


@attrs.define
class _Entering:
    ownership: Ownership
    take: Take
    any_to_take: Callable[[Tx], object]
    has_missed: bool = False

    def __call__(self) -> bool | None:
        if (row := self.ownership.last_seen) is not None:
            raise BadInput(f"the scope of job {row.id} has been entered before; make a new one")
        # A waiting claim is woken at every commit, and mostly need not take the write lock.
        if self.has_missed and not self.ownership.core.read(self.any_to_take):
            return None
        self.has_missed = not self.ownership.take(self.take)
        return None if self.has_missed else True


def _is_clean_exit(error: BaseException) -> bool:
    if not isinstance(error, SystemExit):
        return False
    # A status is one byte, so 256 reads as success too.
    return error.code is None or (isinstance(error.code, int) and error.code % 256 == 0)
