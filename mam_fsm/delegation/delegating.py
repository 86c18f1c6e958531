"""`delegate`: `run`, with the standard handlers."""

from collections.abc import Callable, Iterable, Mapping

import attrs

from mam_fsm.agents.turn import AgentLike
from mam_fsm.delegation import prompts, tasks, worktrees
from mam_fsm.delegation.prompts import Brief
from mam_fsm.delegation.standard import Delegation
from mam_fsm.delegation.team import Team
from mam_fsm.delegation.validator import Commands
from mam_fsm.errors import BadInput, JobOwned, SpecError, StaleVersion
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, Registry, Scope, creating, inputs, log, steps, stored_specs
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.rows import Row, as_job, read_data
from mam_fsm.registry.store import Tx
from mam_fsm.running import handlers as handling
from mam_fsm.running import turn_records
from mam_fsm.running.handlers import Program
from mam_fsm.running.run import Handlers, OneJob
from mam_fsm.running.runner import Runner
from mam_fsm.running.runtime import Runtime, Threads, drive
from mam_fsm.running.turn_records import Past
from mam_fsm.running.turns import check_request
from mam_fsm.specs import ROUNDS, job_lifecycle
from mam_fsm.text import one_line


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
    worker_prompt: Callable[[Brief], str] = prompts.for_worker,
    reviewer_prompt: Callable[[Brief], str] = prompts.for_reviewer,
    handlers: Handlers | None = None,
    parent: str | None = None,
    needs: Iterable[str] = (),
    worktree: bool = False,
) -> Job:
    """Have a worker do a task until it passes review, and return the ended job.

    `validate` is a command, or a list of commands, that must pass before the reviewers are asked;
    it runs in the worker's folder. An `id` that names a waiting, unowned job runs that job, under
    the spec and data that it has, unless it has another task. So does a scope in place of the
    registry. `handlers` adds to the standard ones, or replaces some. With `worktree`, the job gets
    a git worktree and a branch of its own.
    """
    if not isinstance(reg, Registry | Scope):
        raise BadInput(f"delegate needs a Registry, not {reg!r:.80}")
    team = Team.of(worker, reviewers, validate, validate_cwd, worker_prompt, reviewer_prompt)
    order = Order(task, spec, id, data, max_rounds, handlers, parent, needs, worktree)
    return drive(order.prepare(reg, team).see_through(Threads()))


@attrs.frozen
class Order:
    """All that `delegate` is told, beside who will do the work."""

    task: str
    spec: Spec | None = None
    id: str | None = None
    data: Mapping[str, object] | None = None
    max_rounds: int | None = None
    handlers: object = None
    parent: str | None = None
    needs: Iterable[str] = ()
    worktree: bool = False
    allow_async: bool = False

    def prepare(self, target: Registry | Scope, team: Team) -> "DelegatedJob | InScope":
        """Check everything that can be checked before a job is created or touched."""
        check_request(self.task, what="the task")
        if isinstance(target, Registry):
            return self.for_registry(target, team)
        if self.needs or any(
            setting is not None
            for setting in (self.spec, self.id, self.data, self.max_rounds, self.parent)
        ):
            raise BadInput(
                "a scope has its job already, so spec, id, data, max_rounds, parent and needs "
                "do not apply"
            )
        target.ownership.check_not_released("delegate")
        team.check_limits(target.registry.limits())
        row = target.ownership.refresh()
        program_for = self._programs(team, target.spec)
        return InScope(target, program_for(target.spec, None if row.outcome else row.state))

    def for_registry(self, reg: Registry, team: Team) -> "DelegatedJob":
        if self.spec is not None and self.max_rounds is not None:
            raise BadInput(
                "give spec or max_rounds, not both: job_lifecycle(max_rounds=…) is a spec"
            )
        spec, data = self.spec, tasks.with_task(self.data, self.task, self.worktree)
        if spec is None:
            spec = team.stretched(
                job_lifecycle(ROUNDS if self.max_rounds is None else self.max_rounds)
            )
        if not isinstance(spec, Spec):
            raise SpecError(f"spec must be a Spec, not {type(spec).__name__}")
        team.check_limits(reg.limits())
        program_for = self._programs(team, spec)
        # Called only to raise: a missing event explains more than the verifier's faults would.
        program_for(spec)
        new = NewJob.of(spec, self.id, data, self.parent, self.needs).made_here(reg.location)
        return DelegatedJob(reg, new, program_for, team, self)

    def _programs(self, team: Team, spec: Spec) -> Callable[..., Program]:
        given = {} if self.handlers is None else self.handlers
        own = handling.checked(given, spec, allow_async=self.allow_async)
        repository = worktrees.Repository.for_team(team) if self.worktree else None

        def program_for(its_spec: Spec, start: str | None = None) -> Program:
            program = Delegation(its_spec, team, self.task, own, start)
            return worktrees.in_worktree(program, repository) if repository else program

        return program_for


class DelegatedJob(OneJob):
    def __init__(
        self,
        reg: Registry,
        new: NewJob,
        program_for: Callable[[Spec], Program],
        team: Team,
        order: Order,
    ) -> None:
        super().__init__(reg.core, new, program_for)
        self._team, self._order = team, order

    def go_on_with(self, tx: Tx, row: Row) -> Row:
        if not may_go_on(tx, row, self.program):
            raise creating.has_started(row)
        data, task = read_data(row), self._order.task
        # A live job with no task, such as a governor's spawn, is given this one.
        stored = data.get("task", None if row.outcome else task)
        if not isinstance(stored, str) or stored.strip() != task.strip():
            raise creating.is_another(row, f"its task is {one_line(repr(stored), 80)}")
        gets_worktree = self._order.worktree and not worktrees.has_worktree(data)
        if row.version == 0 and (problem := tasks.why_not_to_start(data, gets_worktree)):
            raise BadInput(f"job {row.id}: {problem}")
        if not row.outcome and not self.can_take(tx, row):
            panes = ", ".join(turn_records.open_turns(tx, row).values())
            raise JobOwned(f"job {row.id} is in the middle of a turn in {panes}; give that pane")
        return steps.update(tx, row, row._replace(data=inputs.merge_data(data, {"task": stored})))

    def can_take(self, tx: Tx, row: Row) -> bool:
        return self._team.has_panes_of(turn_records.open_turns(tx, row))


@attrs.frozen
class InScope:
    """A job that the caller's block owns, and goes on owning."""

    scope: Scope
    program: Program

    async def see_through(self, runtime: Runtime) -> Job:
        await Runner(self.scope.ownership, self.program, keeps=True).run(runtime)
        row = self.scope.ownership.row
        if row.outcome is None:
            raise StaleVersion(f"job {row.id}: cannot go on; it is no longer this owner's")
        return as_job(row)


def may_go_on(tx: Tx, row: Row, program: Program) -> bool:
    """Say whether the standard handlers may take a job that they did not create.

    On a spec that release 0.2 accepts, a job that has started is somebody else's business, unless
    they let go of it themselves, for a wait or by dying.
    """
    spec = stored_specs.load(tx, row)
    if not spec.table.is_simple or (row.state == spec.initial and not row.outcome):
        return True
    if row.outcome or row.version == 0:
        return False
    [last, *_] = log.steps(tx, row, after_version=row.version - 1)
    was_let_go = program.waits & {last.src, last.dst} or last.event == "owner_lost"
    is_ours = spec.initial in program.waits or Past.of(log.entries(tx, row), "worker").turn
    return bool(was_let_go and is_ours)
