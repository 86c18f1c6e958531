"""Owning one job: taking it, acting as its owner, and ending it however the owner leaves."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum

from mam_fsm.errors import BadInput, InvalidTransition, JobNotFound, MamError, RegistryError
from mam_fsm.machine import Spec
from mam_fsm.registry import changes, rules, stored_specs
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import Row
from mam_fsm.registry.rules import Message
from mam_fsm.registry.store import Owner, Tx
from mam_fsm.text import describe, fit, traced

log = logging.getLogger("mam_fsm")

#: Inside a transaction, gives a job to the owner with this token. None means that there is none.
#: It may also return a job that it has left as it was, which the caller sees from `row.owner`.
Take = Callable[[Tx, str], Row | None]


class Phase(Enum):
    NEW = "it has no job yet"
    OWNING = "it owns its job"
    LOST = "its lease has run out, or its service has stopped, so others take it for dead"
    RELEASED = "it has handed its job on"
    LEFT = "it has ended its job, or left that to the next reader"


class Ownership:
    """One owner's hold on one job, from taking it to letting go. It is used once.

    A service gives `is_stopping`. Stopping a service hands its job on, if the job can survive that.
    """

    def __init__(self, core: Core, is_stopping: Callable[[], bool] | None = None) -> None:
        self.core = core
        self._is_a_service = is_stopping is not None
        self.is_stopping = is_stopping or (lambda: False)
        self.phase = Phase.NEW
        #: The job as this owner last saw it.
        self.last_seen: Row | None = None
        #: What the job's row holds as its owner.
        self.token = ""
        #: The lock or lease that shows other processes that this owner is alive.
        self.sign_of_life: Owner | None = None
        #: How many turns workers have been given under this ownership.
        self.worker_turns = 0
        self._pid = os.getpid()
        self._on_lost: list[Callable[[], object]] = []
        self._held = ExitStack()

    @property
    def row(self) -> Row:
        if self.last_seen is None:
            raise BadInput("a scope has no job until it is entered: use `with reg.job() as job`")
        return self.last_seen

    @property
    def has_job(self) -> bool:
        return self.last_seen is not None

    @property
    def is_shared(self) -> bool:
        """Whether the job's real owner is a process that started this one."""
        return self.sign_of_life is not None and self.token != self.sign_of_life.token

    @property
    def is_handing_on(self) -> bool:
        """Whether its service is stopping, and the job is left for a next owner."""
        row = self.row
        if row.outcome or not self.is_stopping():
            return False
        return row.owner != self.token or _survives_death(row, self.core.spec(row))

    def take(self, take: Take) -> bool:
        """Try to become a job's owner."""
        self.phase, self._pid = Phase.NEW, os.getpid()
        sign = self.sign_of_life = self.core.store.new_owner(self._lose)

        def work(tx: Tx) -> None:
            self.last_seen = None
            if self.phase is Phase.LOST:  # a job taken now would only be lost with the lease
                raise RegistryError(f"registry {self.core.store.name} was away for a lease")
            if row := take(tx, sign.token):
                self.last_seen, self.token = row, row.owner or sign.token

        try:
            self.core.attempt(work)
        except BaseException as error:
            # Ctrl-C most often lands in the commit's fsync, when the job is ours already.
            if self.last_seen is not None:
                self.leave(error)
            self._let_go(Phase.NEW)
            raise
        if self.last_seen is None:
            self._let_go(Phase.NEW, reusable=True)
        elif self.phase is Phase.NEW:
            self.phase = Phase.OWNING
        return self.last_seen is not None

    def share(self, row: Row) -> None:
        """Act for the owner that a job has already, which is a process that started this one."""
        self.take(lambda _tx, _owner: row)

    def refresh(self) -> Row:
        """Read the job again, unless it has been seen to end."""
        return self.row if self.row.outcome else self._remember(self.core.current(self.row.id))

    def _remember(self, row: Row) -> Row:
        # Threads share an ownership, and a slow reader must not bring back an older row.
        if row.version >= self.row.version:
            self.last_seen = row
        return row

    def send(self, message: Message) -> Row:
        """Take a step, unless the job is no longer ours."""
        self.check_not_released(f'"{message.event}"')
        return self._remember(self.core.step(self.row.id, message._replace(owner=self.token)))

    def beat(self, version: int | None) -> None:
        """Restart the heartbeat, unless the job has left this version, or is no longer ours."""
        with suppress(InvalidTransition):
            self.core.change(self.row.id, changes.beat, self.token, version)

    def check_not_released(self, action: str) -> None:
        if self.phase is Phase.RELEASED:
            raise InvalidTransition(
                f"job {self.row.id}: cannot {action}; it was released, so own it again to go on"
            )

    def release(self, version: int | None = None) -> Row:
        """Hand the job on, live and unowned. With `version`, only if it is still there."""
        if self.sign_of_life is None or self._pid != os.getpid():
            raise InvalidTransition(
                f"job {self.row.id}: cannot release it; this scope is not its owner"
            )

        def hand_on(tx: Tx, row: Row) -> Row:
            rules.check_held(row, "release it", self.token, version)
            return changes.set_owner(tx, row, None)

        self._remember(self.core.change(self.row.id, hand_on))
        self._let_go(Phase.RELEASED)
        return self.row

    def hold(self, resources: ExitStack) -> None:
        """Keep something, such as a worker's pane, for as long as the job is owned."""
        self._held.push(resources)
        if self.sign_of_life is None:
            self._held.close()

    @contextmanager
    def on_lost(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, call back if the lease runs out."""
        self._on_lost.append(callback)
        try:
            if self.phase is Phase.LOST:
                callback()
            yield
        finally:
            self._on_lost.remove(callback)

    def leave(self, error: BaseException | None) -> bool:
        """End the job if it is still live and ours, and say whether it was. Every block ends here.

        A fault in the store is raised only if there is no `error` for it to hide.
        """
        if self.sign_of_life is None or self._pid != os.getpid():
            return False  # released, or a forked child that leaves its parent's block
        try:
            return self.row.outcome is None and self._end(error)
        except Exception:
            if error is None:
                raise
            log.warning("job %s is left for the next reader to settle", self.row.id, exc_info=True)
            return False
        finally:
            self.walk_away()

    def stop(self, error: BaseException) -> None:
        """Take the last step as `leave` does, and wake the runner, which then lets go."""
        try:
            self._end(error)
        except MamError as fault:
            log.warning("job %s is left for the next reader to settle: %s", self.row.id, fault)
        self._lose()

    def walk_away(self) -> None:
        """Let go without a step. If the job is still ours, readers will find its owner lost."""
        self._let_go(Phase.LEFT, reusable=self.row.owner != self.token)

    def _end(self, error: BaseException | None) -> bool:
        is_stop = self._is_a_service and stops_a_service(error)
        message = interrupted_by(error) if is_stop and error is not None else _last_message(error)

        def end(tx: Tx) -> tuple[Row, bool]:
            row = changes.settled(tx, self.row.id)
            if row.owner != self.token:
                return row, False
            if is_stop and _survives_death(row, stored_specs.load(tx, row)):
                return changes.lose_owner(tx, row, self.token), True
            detail = message.detail or f"its scope was left while it was still {row.state}"
            return changes.send(tx, row, message._replace(detail=detail)), True

        try:
            self.last_seen, was_live = self.core.write(end)
        except JobNotFound:
            raise JobNotFound(f"job {self.row.id} ended and was pruned inside its scope") from None
        return was_live

    def _let_go(self, phase: Phase, reusable: bool = False) -> None:
        """Drop the sign of life, so that readers fail a live job. Reuse it if no job has it."""
        sign, self.sign_of_life, self.phase = self.sign_of_life, None, phase
        if sign is not None and reusable:
            sign.recycle()
        elif sign is not None:
            sign.drop()
        self._held.close()

    def _lose(self) -> None:
        if self.phase in (Phase.NEW, Phase.OWNING):
            self.phase = Phase.LOST
        for callback in list(self._on_lost):
            callback()


def is_interruption(error: BaseException | None) -> bool:
    """Whether it is Ctrl-C, or the cancelling of a task."""
    kinds: tuple[type[BaseException], ...] = (KeyboardInterrupt, GeneratorExit)
    # Importing these is slow, and a program that has not imported one cannot raise its error.
    for module in ("asyncio", "concurrent.futures"):
        if cancelled := getattr(sys.modules.get(module), "CancelledError", None):
            kinds += (cancelled,)
    return isinstance(error, kinds)


def stops_a_service(error: BaseException | None) -> bool:
    return is_interruption(error) or isinstance(error, SystemExit)


def _survives_death(row: Row, spec: Spec) -> bool:
    return rules.receive(row, spec, rules.owner_lost(row, spec), row.entered_at)[1].outcome is None


def interrupted_by(error: BaseException) -> Message:
    return Message("cancel", "interrupted", fit(describe(error), 1024), own_reason=True)


def _last_message(error: BaseException | None) -> Message:
    """What is sent to a job that is still live when its owner leaves."""
    if error is None:
        return Message("fail", "abandoned", own_reason=True)
    if is_interruption(error):
        return interrupted_by(error)
    return Message("fail", "exception", traced(error), own_reason=True)
