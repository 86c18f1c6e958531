"""`run`: seeing one job through to its end, whoever takes each of its steps."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from mam_fsm import inside
from mam_fsm.errors import BadInput, MamError
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, Registry, changes, creating, stored_specs
from mam_fsm.registry.core import Core
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.ownership import Ownership, interrupted_by, is_interruption
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.registry.store import Tx
from mam_fsm.running import handlers as handling
from mam_fsm.running.handlers import Handler, Program
from mam_fsm.running.runner import Runner, until_moved
from mam_fsm.running.runtime import Runtime, Threads, drive
from mam_fsm.running.visit import Waiting

Handlers = Mapping[Any, Handler | Waiting]


def run(
    reg: Registry,
    spec: Spec,
    handlers: Handlers,
    *,
    id: str | None = None,
    data: Mapping[str, object] | None = None,
    parent: str | None = None,
    needs: Iterable[str] = (),
) -> Job:
    """Run a job by its table, with a handler or `WAIT` for each live state. Return it once ended.

    If `id` names a live job with no owner, that one goes on, under the spec that it has. If it
    names an ended job, that is returned.
    """
    if not isinstance(reg, Registry):
        raise BadInput(f"run needs a Registry, not {reg!r:.80}")
    plan = plan_run(reg, spec, handlers, id, data, parent, needs, allow_async=False)
    return drive(plan.see_through(Threads()))


def plan_run(
    reg: Registry,
    spec: Spec,
    handlers: object,
    id: str | None,
    data: Mapping[str, object] | None,
    parent: str | None,
    needs: Iterable[str],
    *,
    allow_async: bool,
) -> "OneJob":
    new = NewJob.of(spec, id, data, parent, needs).made_here(reg.location)
    actions = handling.checked(handlers, new.spec, allow_async=allow_async)
    return OneJob(reg.core, new, lambda its_spec: handling.program(its_spec, actions, whole=True))


class OneJob:
    """A job to create or go on with. It is checked against its handlers before it is touched."""

    def __init__(self, core: Core, new: NewJob, program_for: Callable[[Spec], Program]) -> None:
        self.core, self.new, self._program_for = core, new, program_for
        self.program = program_for(new.spec)
        #: Called once the job exists and has been taken.
        self.on_start: Callable[[Row], object] = lambda row: None
        self.has_job = False
        # A script that runs under a job may run that job, on behalf of its owner.
        self._callers_token = inside.variables().get(inside.OWNER)

    def go_on_with(self, tx: Tx, row: Row) -> Row:
        """Return the job that has the id already, or raise if it must not be gone on with."""
        return row

    def can_take(self, tx: Tx, row: Row) -> bool:
        """Say whether an unowned job in a state with a handler is one that we can go on with."""
        return True

    async def see_through(self, runtime: Runtime) -> Job:
        ownership = Ownership(self.core)
        try:
            await runtime.call(lambda: self._start(ownership))
            while True:
                if ownership.has_job:
                    runner = Runner(ownership, self.program, keeps=ownership.is_shared)
                    await runner.run_and_leave(runtime)
                    row = ownership.row
                if row.outcome:
                    return as_job(row)
                ownership = Ownership(self.core)
                row = await runtime.call(lambda: self._take_again(ownership))  # noqa: B023
                if not ownership.has_job and not row.outcome:
                    await until_moved(runtime, self.core, row)
        except BaseException as error:
            cause = error
            await runtime.call(lambda: self._give_up(ownership, cause))
            raise

    def _start(self, ownership: Ownership) -> None:
        ownership.take(self._create_or_resume)
        self.has_job = True
        self.on_start(ownership.row)

    def _create_or_resume(self, tx: Tx, owner: str) -> Row:
        if (row := creating.existing(tx, self.new)) is None:
            starts_waiting = self.new.spec.initial in self.program.waits
            return creating.create(tx, self.new, None if starts_waiting else owner)
        is_callers = row.owner is not None and row.owner == self._callers_token
        if row.owner is None or is_callers:
            if row.outcome is None:
                self.program = self._program_for(stored_specs.load(tx, row))
            row = self.go_on_with(tx, row)
            if is_callers or row.outcome or row.state in self.program.waits:
                return row
        return changes.own(tx, row, owner)

    def _take_again(self, ownership: Ownership) -> Row:
        row = self.core.current(self.new.id)
        if not (row.outcome or row.owner or row.unmet or row.state in self.program.waits):
            ownership.take(self._take_if_free)
        return row

    def _take_if_free(self, tx: Tx, owner: str) -> Row | None:
        row = changes.settled(tx, self.new.id)
        is_free = not (row.outcome or row.owner or row.state in self.program.waits)
        return changes.own(tx, row, owner) if is_free and self.can_take(tx, row) else None

    def _give_up(self, ownership: Ownership, error: BaseException) -> None:
        """Ctrl-C cancels the job, unless another runner has it by now."""
        ownership.leave(error)
        if self.has_job and is_interruption(error):
            message = interrupted_by(error)
            with suppress(MamError):
                self.core.change(
                    self.new.id, lambda tx, row: row.owner or changes.send(tx, row, message)
                )
