"""`delegate`: `run`, with the standard handlers."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from mam_fsm.agents.turn import AgentLike
from mam_fsm.delegation import prompts, worktrees
from mam_fsm.delegation.prompts import Brief
from mam_fsm.delegation.standard import Delegation
from mam_fsm.delegation.team import Team
from mam_fsm.errors import BadInput, JobOwned, SpecError, StaleVersion
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Job, Registry, Scope, creating, log, stored_specs
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.rows import Row, as_job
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
from mam_fsm.text import fit

#: How much of the task is kept in the data of a job that no other owner can take over.
_TASK_KEPT = 16 * 1024


def delegate(
    reg: Registry | Scope,
    task: str,
    *,
    worker: AgentLike,
    reviewers: Iterable[AgentLike] = (),
    validate: Sequence[StrPath] | None = None,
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

    `validate` is a command that must pass before the reviewers are asked; it runs in the worker's
    folder. An `id` that names a waiting, unowned job runs that job, under the spec and data that
    it has. So does a scope in place of the registry. `handlers` adds to the standard ones, or
    replaces some. With `worktree`, the job gets a git worktree and a branch of its own.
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
        row = target.ownership.refresh()
        program_for = self._programs(team, target.spec)
        return InScope(target, program_for(target.spec, None if row.outcome else row.state))

    def for_registry(self, reg: Registry, team: Team) -> "DelegatedJob":
        if self.spec is not None and self.max_rounds is not None:
            raise BadInput(
                "give spec or max_rounds, not both: job_lifecycle(max_rounds=…) is a spec"
            )
        spec, data = self.spec, self.data
        if spec is None:
            spec = team.stretched(
                job_lifecycle(ROUNDS if self.max_rounds is None else self.max_rounds)
            )
        if not isinstance(spec, Spec):
            raise SpecError(f"spec must be a Spec, not {type(spec).__name__}")
        if data is None or isinstance(data, Mapping):
            if spec.table.is_simple:
                data = {"task": fit(self.task, _TASK_KEPT), **(data or {})}
            else:  # whoever takes the job over has only its data to tell it the task
                data = {**(data or {}), "task": self.task}
        program_for = self._programs(team, spec)
        # Called only to raise: a missing event explains more than the verifier's faults would.
        program_for(spec)
        new = NewJob.of(spec, self.id, data, self.parent, self.needs).made_here(reg.location)
        return DelegatedJob(reg, new, program_for, team)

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
        self, reg: Registry, new: NewJob, program_for: Callable[[Spec], Program], team: Team
    ) -> None:
        super().__init__(reg.core, new, program_for)
        self._team = team

    def check_existing(self, tx: Tx, row: Row) -> None:
        if not may_go_on(tx, row, self.program):
            raise creating.has_started(row)
        if not row.outcome and not self.can_take(tx, row):
            panes = ", ".join(turn_records.open_turns(tx, row).values())
            raise JobOwned(f"job {row.id} is in the middle of a turn in {panes}; give that pane")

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
