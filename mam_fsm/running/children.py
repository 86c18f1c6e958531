"""`Visit.each`: a child for each item, run by the handler that wants it."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice

import attrs

from mam_fsm.errors import AgentError, BadInput, InvalidTransition, SpecError
from mam_fsm.numbers import check_count
from mam_fsm.registry import Job, Registry, changes, creating, rows
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.registry.rules import Message
from mam_fsm.running.handlers import Program, as_actions
from mam_fsm.running.runtime import Flag, Runtime, Task
from mam_fsm.running.visit_state import VisitState
from mam_fsm.running.waiting import (
    RUNNER_GRACE,
    own_if_free,
    until_lease_is_renewed_or_lost,
    until_moved,
)
from mam_fsm.text import quoted

#: Runs an owned job until it ends or is handed on.
RunJob = Callable[[Runtime, Ownership, Program], Awaitable[None]]


@attrs.define
class _Child:
    new: NewJob
    #: The job as it was last seen. None until it has been created.
    row: Row | None = None


async def run_each(
    visit: VisitState,
    run_job: RunJob,
    runtime: Runtime,
    registries: tuple[Registry, object],
    items: Iterable[Mapping[str, object]],
    handlers: object,
    concurrency: int,
    first: bool,
) -> list[Job]:
    """`registries` are those that the children's plain and `async def` handlers are given."""
    check_count("concurrency", concurrency, least=1)
    if not isinstance(first, bool):
        raise BadInput(f"first must be True or False, not {first!r:.80}")
    state = visit.spec.state(visit.row.state)
    if state.each is None:
        raise SpecError(f"the state {quoted(state.name)} has no children; give it each= and most=")
    program = Program.with_every_state(state.each, as_actions(handlers, state.each, *registries))
    children = await runtime.call(partial(_plan, visit, items))
    live = [child for child in children if not (child.row and child.row.outcome)]
    # A resumed handler goes on with the children that it has, before it makes more.
    waiting = iter(sorted(live, key=lambda child: child.row is None))
    running: dict[Task[None], _Child] = {}
    stopping = Flag()
    is_won = first and any(map(_has_succeeded, children))
    try:
        while not is_won:
            for child in islice(waiting, concurrency - len(running)):
                work = partial(_run_child, visit, run_job, child, program, stopping)
                running[runtime.start(work, blocks=False)] = child
            if not running:
                break
            await runtime.wait([visit.stop, *(task.finished for task in running)])
            if visit.stop.is_set():
                await runtime.call(partial(visit.refuse, "run its children"))
            for task in [task for task in running if task.finished.is_set()]:
                is_won |= _has_succeeded(running.pop(task)) and first
                if task.error is not None:
                    raise task.error
    finally:
        await runtime.shield(_stop_all(runtime, visit, live, running, stopping, is_won))
    return [as_job(child.row) for child in children if child.row]


def _has_succeeded(child: _Child) -> bool:
    return child.row is not None and child.row.outcome == "success"


def _was_cut_short_by_a_pause(child: Row, parent: Row) -> bool:
    """A pause cancels a child by its step, or sooner by unwinding the parent's handler."""
    is_cancelled = child.reason in (changes.PARENT_MOVED, "interrupted")
    return is_cancelled and creating.parents_visit(child) != parent.visit_version


def _plan(visit: VisitState, items: Iterable[Mapping[str, object]]) -> list[_Child]:
    """Check every item, and name its child so that a resumed handler finds the same one."""
    row, core = visit.row, visit.ownership.core
    state, since = visit.spec.state(row.state), rows.reusable_since(row)
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise BadInput(f"items must be a list with a dict for each child, not {items!r:.80}")
    room = (state.most or 0) - visit.children_asked
    if len(listed := list(islice(items, room + 1))) > room:
        raise AgentError("over_budget", creating.too_many_children(state))
    for item in listed:
        if not isinstance(item, Mapping):
            raise BadInput(f"each item is its child's data, so it must be a dict, not {item!r:.80}")
    jobs = [NewJob.of(state.each, None, item, row.id).made_here(core.location) for item in listed]
    visit.children_asked += len(jobs)
    children = []
    for new in jobs:
        while True:
            id = f"{row.id[:100]}.{visit.next_key('child', row.seq, since, new.data)}"
            found = core.read(rows.select, "id = ?", id) if since < row.version else []
            if not (found and _was_cut_short_by_a_pause(found[0], row)):
                break
        children.append(_Child(attrs.evolve(new, id=id), *found))
    return children


async def _run_child(
    visit: VisitState,
    run_job: RunJob,
    child: _Child,
    program: Program,
    stopping: Flag,
    runtime: Runtime,
) -> None:
    core, new = visit.ownership.core, child.new

    def take(ownership: Ownership) -> Row:
        if child.row is None:
            held = (visit.ownership.token, visit.row.version)
            is_owned = new.spec.initial not in program.waits
            ownership.take(partial(creating.create_child, new=new, held=held, is_owned=is_owned))
            return ownership.row
        return own_if_free(ownership, new.id, program)

    if child.row is not None:
        await until_lease_is_renewed_or_lost(runtime, core, new.id)
    while not (stopping.is_set() or (child.row and child.row.outcome)):
        ownership = Ownership(core, stopping.is_set)
        child.row = await runtime.call(partial(take, ownership))
        if ownership.has_job:
            with stopping.calling(partial(ownership.stop, KeyboardInterrupt("its parent stopped"))):
                await run_job(runtime, ownership, program)
            child.row = ownership.row
        elif not child.row.outcome:
            await until_moved(runtime, core, child.row, None, stopping)


async def _stop_all(
    runtime: Runtime,
    visit: VisitState,
    children: list[_Child],
    running: Iterable[Task[None]],
    stopping: Flag,
    is_won: bool,
) -> None:
    """Cancel the live children, unless the visit is over.

    Then the parent's step has cancelled them, or they are left as its owner's death leaves them.
    """
    reason, detail = ("outrun", "another child succeeded first") if is_won else ("interrupted", "")
    core, cancel = visit.ownership.core, Message("cancel", reason, detail or None, own_reason=True)

    def cancel_the_live() -> None:
        for child in children:
            if child.row and not child.row.outcome and not visit.stop.is_set():
                with suppress(InvalidTransition):
                    core.step(child.new.id, cancel)
                child.row = core.current(child.new.id)

    try:
        await runtime.call(cancel_the_live)
    finally:
        await runtime.call(stopping.set)
    for task in running:
        await runtime.wait([task.finished], RUNNER_GRACE)
    await runtime.call(cancel_the_live)  # one may have been created meanwhile
