"""The boundary of a registry: every transaction starts here.

The layers above hold no SQL about jobs. They pass a *named operation*, a function of one of this
package's modules, to `read`, `write` or `change`: `core.change(id, log.add, "note", text)`.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from mam_fsm import inside
from mam_fsm.errors import (
    AgentError,
    BadInput,
    InvalidTransition,
    JobExists,
    JobNotFound,
    JobOwned,
    MamError,
)
from mam_fsm.machine import Spec
from mam_fsm.registry import changes, inputs, limits, passwords, rows, stored_specs
from mam_fsm.registry.location import open_store
from mam_fsm.registry.rows import Row
from mam_fsm.registry.rules import Message
from mam_fsm.registry.sqlite.mirror import Mirror
from mam_fsm.registry.store import Tx
from mam_fsm.registry.watcher import Watcher
from mam_fsm.text import one_line
from mam_fsm.usage import Usage

jobs_log = logging.getLogger("mam_fsm.jobs")
P = ParamSpec("P")
T = TypeVar("T")
#: A named operation: a function of a transaction, and of arguments of its own.
Operation = Callable[Concatenate[Tx, P], T]

_REFUSALS = (InvalidTransition, JobOwned, JobExists, BadInput, AgentError)


class Core:
    """An open store, with its watcher and its mirror. `Registry` is the public face of one."""

    def __init__(
        self, where: Path | str, clock: Callable[[], float] | None, lease: float, mirror: bool
    ) -> None:
        self.location = str(where)
        if isinstance(where, str):
            where = passwords.restored(where)
        #: The location with the passwords that a parent process took out. Only for our own code.
        self.where = where
        self.store = open_store(where, clock, lease)
        if isinstance(where, str):
            passwords.opened.add(where)
        self.watcher = Watcher(self.store, self.current)
        self.mirror = Mirror(self.store, where) if isinstance(where, Path) else None
        if self.mirror:
            if mirror:
                self.mirror.turn_on()
            self.mirror.protect()
            self.mirror.catch_up()

    def child_variables(self, *, is_detached: bool = False) -> dict[str, str | None]:
        """The changes to a child's environment that lead it here, with no password. None unsets.

        They work until this process exits, or with `is_detached` afterwards too.
        """
        if isinstance(self.where, Path):
            return {inside.REGISTRY: self.location}
        return passwords.child_variables(self.where, is_detached)

    def read(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run an operation that changes nothing, on jobs as they are stored."""
        if self.mirror:
            self.mirror.catch_up()
        return self.store.read(lambda tx: operation(tx, *args, **kwargs))

    def write(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run an operation in one transaction. It may be run again, so it changes nothing else."""

        def work(tx: Tx) -> tuple[T, list[tuple[str, ...]]]:
            tx.steps = []
            return operation(tx, *args, **kwargs), tx.steps

        result, steps = self.store.write(work)
        if jobs_log.isEnabledFor(logging.INFO):
            for id, src, event, dst, reason in steps:
                why = f" ({reason})" if reason else ""
                jobs_log.info("job %s: %s", id, one_line(f"{src} -{event}-> {dst}{why}", 1000))
        if self.mirror:
            self.mirror.catch_up()
        return result

    def attempt(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Write, and raise a refusal only after the commit: what it reports must be stored."""

        def attempt(tx: Tx) -> "T | MamError":
            try:
                return operation(tx, *args, **kwargs)
            except _REFUSALS as refusal:
                return refusal

        result = self.write(attempt)
        if isinstance(result, MamError):
            raise result
        return result

    def change(
        self,
        id: str,
        operation: Callable[Concatenate[Tx, Row, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Lock a job, settle it, and run an operation on its row, in one transaction."""
        inputs.check_id(id)
        stored_specs.prepare()  # slow the first time, so not under the lock
        return self.attempt(lambda tx: operation(tx, changes.settled(tx, id), *args, **kwargs))

    def step(self, id: str, message: Message) -> Row:
        """Take a step. The message may make it depend on the job's owner and version."""
        if id in inside.jobs_in_turn():
            message = message._replace(from_its_agent=True)
        return self.change(id, changes.send, message)

    def spend(self, id: str, usage: Usage, reported_turns: int = 0) -> Row:
        inputs.check_id(id)
        if not isinstance(usage, Usage):
            raise BadInput(f"usage must be a Usage, not {usage!r:.80}")

        def spend(tx: Tx) -> Row:
            limits.lock(tx)
            return limits.spend(tx, changes.settled(tx, id), usage, reported_turns)

        return self.write(spend)

    def current(self, id: str) -> Row:
        """Read a job, and take the write lock only if it needs settling."""
        inputs.check_id(id)

        def read(tx: Tx) -> Row | None:
            row = rows.load(tx, id)
            if changes.is_overdue(tx, row):
                stored_specs.load(tx, row)  # slow the first time, so not under the lock
            return None if changes.needs_settling(tx, row) else row

        return self.read(read) or self.write(changes.settled, id)

    def now(self) -> float:
        """The registry's time, in epoch seconds."""
        return self.store.read(lambda tx: tx.now)

    def spec(self, row: Row) -> Spec:
        return stored_specs.known(row) or self.read(stored_specs.load, row)

    def settle_all(self) -> list[Row]:
        """Settle every job, and return those that this moved."""
        moved: dict[str, Row] = {}
        due = [job.id for job in self.read(rows.watch_all) if job.due_in <= 0]
        if due and self.read(changes.overdue_sources):
            related = self.write(lambda tx: changes.settle_sources(tx, tx.for_update))
            moved = {row.id: row for row in related}
        # One commit for each job, so that others get their turn and a crash loses nothing.
        for id in due:
            with rows.skipping_damage(), suppress(JobNotFound):  # someone else may have pruned it
                moved[id] = self.current(id)
        return list(moved.values())
