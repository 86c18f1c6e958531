"""`delegate`: `run`, with the standard handlers."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Unpack

import attrs

from mam_fsm.agents.turn import AgentLike
from mam_fsm.agents.validator import Commands
from mam_fsm.delegation import briefs, terms
from mam_fsm.delegation.briefs import Brief
from mam_fsm.delegation.program import Delegation
from mam_fsm.delegation.team import Team
from mam_fsm.errors import BadInput, SpecError, StaleVersion
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, Registry, Scope
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.running.handlers import Handlers, Program, as_actions, check_fit
from mam_fsm.running.run import run_to_end
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Procedure, Runtime, Threads, check_callback, drive
from mam_fsm.running.turns import check_request
from mam_fsm.specs import ROUNDS, job_lifecycle
from mam_fsm.worktrees import WorktreeOptions


def delegate(
    reg: Registry | Scope,
    task: str,
    *,
    worker: AgentLike,
    reviewers: Iterable[AgentLike] = (),
    validate: Commands | None = None,
    validate_cwd: StrPath | None = None,
    spec: Spec | None = None,
    id: str | None = None,
    data: Mapping[str, object] | None = None,
    max_rounds: int | None = None,
    worker_prompt: Callable[[Brief], str] = briefs.for_worker,
    reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer,
    handlers: Handlers | None = None,
    parent: str | None = None,
    needs: Iterable[str] = (),
    priority: int = 0,
    worktree: bool = False,
    on_start: Callable[[Job], object] | None = None,
    **options: Unpack[WorktreeOptions],
) -> Job:
    """Have a worker do a task until it passes review, and return the ended job.

    Args:
        reg: Where the job is stored; or a scope, to run the job that the scope owns.
        task: What to do. It is the first prompt, and is stored as `data["task"]`.
        worker: The agent that does it.
        reviewers: Agents that must all approve.
        validate: A command's words, or a list of commands, that must pass before any review.
        validate_cwd: Where those run; by default in the worker's folder.
        spec: The job's table; by default `job_lifecycle()`. A built-in one is narrowed to the team.
        id: The job's name. As in `run`, a stored job goes on or is returned, if it has this task.
        data: JSON to keep with a new job.
        max_rounds: How many tries the worker has, if no spec is given; by default 3.
        worker_prompt: Writes the worker's prompt from a `Brief`.
        reviewer_prompt: Writes the reviewers' prompt from a `Brief`.
        handlers: Handlers by state, to add to the standard ones or to replace some.
        parent: The job whose end cancels this one.
        needs: The jobs that must succeed before this one starts.
        priority: Among jobs that wait for an owner, the higher is taken first.
        worktree: Give the job a folder and a branch of its own, and check its commit.
        on_start: A plain function, called with the job once it exists, before any turn.
        options: With `worktree`: `setup`, `base`, `protect` and the others of `Worktrees`.
    """
    if not isinstance(reg, Registry | Scope):
        raise BadInput(f"delegate needs a Registry, not {reg!r:.80}")
    checks = (reviewers, validate, worker_prompt, reviewer_prompt, worktree, validate_cwd)
    [team] = Team.for_each([worker], *checks, **options)
    job = (spec, id, data, parent, needs, priority, on_start, max_rounds, handlers)
    return drive(prepare_delegation(reg, task, team, *job)(Threads()))


def prepare_delegation(
    target: Registry | Scope,
    task: str,
    team: Team,
    spec: Spec | None,
    id: str | None,
    data: Mapping[str, object] | None,
    parent: str | None,
    needs: Iterable[str],
    priority: int,
    on_start: Callable[[Job], object] | None,
    max_rounds: int | None = None,
    handlers: object = None,
    aio_reg: object = None,
) -> Procedure[Job]:
    """Check all that can be checked before a job is touched, and return the run for a runtime."""
    check_request(task, what="the task")
    check_callback("on_start", on_start)
    # The standard handlers follow any table. The caller's own were written for the given one.
    written_for = spec if handlers else None
    if isinstance(target, Scope):
        if needs or priority or any(x is not None for x in (spec, id, data, max_rounds, parent)):
            raise BadInput(
                "a scope has its job already, so spec, id, data, max_rounds, parent, needs and "
                "priority do not apply"
            )
        target.ownership.check_not_released("delegate")
        spec = target.spec
    elif spec is None:
        spec = team.stretched(job_lifecycle(ROUNDS if max_rounds is None else max_rounds))
    elif max_rounds is not None:
        raise BadInput("give spec or max_rounds, not both: job_lifecycle(max_rounds=…) is a spec")
    elif not isinstance(spec, Spec):
        raise SpecError(f"spec must be a Spec, not {type(spec).__name__}")
    reg = target.registry if isinstance(target, Scope) else target
    team.check_limits(reg.limits())
    own = as_actions({} if handlers is None else handlers, spec, reg, aio_reg)

    def program_for(its_spec: Spec, start: str | None = None) -> Delegation:
        program = Delegation(its_spec, team, task, own, start)
        if written_for:
            check_fit(program.narrowed(written_for), its_spec)
        return program

    def started(row: Row) -> None:
        if on_start:
            on_start(as_job(row))

    if isinstance(target, Scope):
        row = target.ownership.refresh()
        program = program_for(spec, None if row.outcome else row.state)
        if problem := program.why_too_few_turns(row):
            raise SpecError(f"job {row.id}: {problem}")
        if problem := terms.why_elsewhere(row, team) or terms.why_too_few_checks(row, team):
            raise BadInput(f"job {row.id}: {problem}")
        started(row)
        return partial(_run_in_scope, target, program)
    program = program_for(spec)  # a missing event says more than the verifier would
    if problem := program.why_too_few_turns():
        raise SpecError(f"cannot delegate this task: {problem}")
    data = briefs.with_task(data, task, team.worktrees is not None)
    new = NewJob.of(program.narrowed(spec), id, data, parent, needs, priority)
    memo = terms.for_new_job(team) | program.memo_of_narrowing()
    new = attrs.evolve(new.made_here(target.location), memo=memo)
    if id and team.worktrees:
        terms.refuse_new_id(target.core, id, team.worktrees.recipe.checkout.why_id_is_unusable(id))
    return partial(run_to_end, target.core, new, program_for, on_start=started)


async def _run_in_scope(scope: Scope, program: Program, runtime: Runtime) -> Job:
    """Run a job that the caller's block owns, and goes on owning."""
    await Runner(scope.ownership, program, owns_waits=True).run(runtime)
    row = scope.ownership.row
    if row.outcome is None:
        raise StaleVersion(f"job {row.id}: cannot go on; it is no longer this owner's")
    return as_job(row)
