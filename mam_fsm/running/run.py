"""`run`: taking one job to its end, whoever takes each of its steps."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from mam_fsm import inside
from mam_fsm.errors import BadInput, JobOwned, MamError
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, Registry, changes, creating
from mam_fsm.registry.core import Core
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.ownership import Ownership, interrupted_by, is_interruption
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.running.handlers import Handlers, Program, as_actions, check_fit
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Procedure, Runtime, Threads, drive
from mam_fsm.running.waiting import own_if_free, until_lease_is_renewed_or_lost, until_moved


def run(
    reg: Registry,
    spec: Spec,
    handlers: Handlers,
    *,
    id: str | None = None,
    data: Mapping[str, object] | None = None,
    parent: str | None = None,
    needs: Iterable[str] = (),
    priority: int = 0,
) -> Job:
    """Run a job by its table, and return it once it has ended, well or badly.

    Args:
        reg: Where the job is stored.
        spec: The job's table.
        handlers: For each live state, a function of a `Visit` that returns an event, or `WAIT`.
            A tuple of states as the key lets one call step among them.
        id: The job's name; by default a random one. If it names a live job with no owner, that job
            goes on, under the spec and data that it has. An ended job is returned.
        data: JSON to keep with a new job.
        parent: The job whose end cancels this one.
        needs: The jobs that must succeed before this one starts.
        priority: Among jobs that wait for an owner, the higher is taken first.
    """
    if not isinstance(reg, Registry):
        raise BadInput(f"run needs a Registry, not {reg!r:.80}")
    new = NewJob.of(spec, id, data, parent, needs, priority)
    return drive(prepare_run(reg, new, handlers)(Threads()))


def prepare_run(
    reg: Registry, new: NewJob, handlers: object, aio_reg: object = None
) -> Procedure[Job]:
    """Check the handlers before any job is touched, and return the run for a runtime to do."""
    actions = as_actions(handlers, new.spec, reg, aio_reg)

    def program_for(its_spec: Spec) -> Program:
        check_fit(new.spec, its_spec)
        return Program.with_every_state(its_spec, actions)

    return partial(run_to_end, reg.core, new.made_here(reg.location), program_for)


async def run_to_end(
    core: Core,
    new: NewJob,
    program_for: Callable[[Spec], Program],
    runtime: Runtime,
    on_start: Callable[[Row], object] = lambda row: None,
) -> Job:
    """Create the job or go on with the stored one, and own it whenever it is in a handler's state.

    `on_start` is called once the job exists and has been accepted.
    """
    ownership, has_started = Ownership(core), False

    def start() -> tuple[Program, Row]:
        nonlocal has_started
        program, row = _create_or_resume(ownership, new, program_for)
        has_started = True
        on_start(row)
        return program, row

    def leave(error: BaseException) -> None:
        ownership.leave(error)
        if has_started and is_interruption(error):
            # Ctrl-C cancels a job that is in a `WAIT` too, unless another runner has it by now.
            with suppress(MamError):
                core.change(new.id, changes.send_if_unowned, interrupted_by(error))

    try:
        try:
            program, row = await runtime.call(start)
        except JobOwned:
            if has_started:
                raise
            await until_lease_is_renewed_or_lost(runtime, core, new.id)
            program, row = await runtime.call(start)
        while True:
            if ownership.has_job:
                await Runner(ownership, program, owns_waits=ownership.is_shared).run_and_leave(
                    runtime
                )
                row = ownership.row
            if row.outcome:
                return as_job(row)
            ownership = Ownership(core)
            row = await runtime.call(partial(own_if_free, ownership, new.id, program))
            if not ownership.has_job and not row.outcome:
                await until_moved(runtime, core, row)
    except BaseException as error:
        await runtime.call(partial(leave, error))
        raise


def _create_or_resume(
    ownership: Ownership, new: NewJob, program_for: Callable[[Spec], Program]
) -> tuple[Program, Row]:
    core, program = ownership.core, program_for(new.spec)
    starts_owned = new.spec.initial not in program.waits
    if ownership.take(partial(creating.create_if_absent, new=new, is_owned=starts_owned)):
        return program, ownership.row

    row = core.current(new.id)
    # A script that runs under a job may run that job, on behalf of the job's owner.
    is_callers = row.owner is not None and row.owner == inside.variables().get(inside.OWNER)
    # A resumed handler waits for a child that its job's last owner is still running.
    if not is_callers and not (new.parent and new.parent == row.parent):
        changes.check_unowned(row)
    if row.outcome is None:
        program = program_for(core.spec(row))
    program.check_stored(row)
    if row.outcome is None and (obstacle := program.obstacle(core, row)):
        raise JobOwned(f"job {row.id} {obstacle}")
    if is_callers:
        ownership.share(row)
    elif not (row.outcome or row.owner or row.state in program.waits):
        ownership.take(partial(changes.own_if_unmoved, seen=row))
    return program, row
