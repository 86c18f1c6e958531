"""`work`: `serve`, with the standard handlers and a pool of workers that protects its queue."""

import fcntl
import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Unpack, cast

from mam_fsm import inside
from mam_fsm.agents.turn import AgentLike
from mam_fsm.agents.validator import Commands
from mam_fsm.delegation import briefs, terms
from mam_fsm.delegation.brakes import Brakes
from mam_fsm.delegation.briefs import Brief
from mam_fsm.delegation.holds import Hold, Holds
from mam_fsm.delegation.left_alone import LeftAlone
from mam_fsm.delegation.program import Delegation
from mam_fsm.delegation.team import Team
from mam_fsm.delegation.workers import Worker, jobs_at_once
from mam_fsm.errors import BadInput, InvalidTransition, JobNotFound, SpecError
from mam_fsm.files import checkout_around
from mam_fsm.locks import UninheritedFile
from mam_fsm.machine import Spec, clocks
from mam_fsm.machine.gates import Budget
from mam_fsm.registry import Job, Registry, changes, claiming, limits, log, rules, turns
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import DamagedJob, Row, as_job, read_clocks, read_data
from mam_fsm.registry.rules import Message
from mam_fsm.running.adapters import as_base_agent
from mam_fsm.running.handlers import Program
from mam_fsm.running.runtime import Runtime, Threads, check_callback, drive
from mam_fsm.running.serve import Queue, Stoppable, check_stop, serve_from
from mam_fsm.specs import LIFECYCLES
from mam_fsm.text import one_line
from mam_fsm.worktrees import WorktreeOptions, repository
from mam_fsm.worktrees.job import why_not_here

logger = logging.getLogger("mam_fsm")


def work(
    reg: Registry,
    *,
    workers: Iterable[AgentLike],
    reviewers: Iterable[AgentLike] = (),
    validate: Commands | None = None,
    specs: Iterable[Spec | str] = (),
    concurrency: int | None = None,
    worktree: bool = False,
    shared_folder: bool = False,
    worker_prompt: Callable[[Brief], str] = briefs.for_worker,
    reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer,
    until_idle: bool = False,
    stop: Stoppable | None = None,
    on_end: Callable[[Job], object] | None = None,
    **options: Unpack[WorktreeOptions],
) -> None:
    """Delegate each unowned job that has a `data["task"]`, by priority, and wait for more.

    Args:
        reg: Where the jobs are stored.
        workers: The agents that do the tasks. A job goes to the first that is not held by its
            provider and, if it is a pane, is free.
        reviewers: Agents that must all approve.
        validate: A command's words, or a list of commands, that must pass before any review.
        specs: The specs, or their names, whose jobs are taken besides the built-in lifecycles'.
        concurrency: The most jobs at once; by default one for each pane, and one for the rest.
        worktree: Give each job a folder and a branch of its own, and check its commit.
        shared_folder: Let several jobs edit one folder at once. Without this or `worktree`, a
            `concurrency` above the default is refused.
        worker_prompt: Writes the worker's prompt from a `Brief`.
        reviewer_prompt: Writes the reviewers' prompt from a `Brief`.
        until_idle: Return once only a person could give it more to do.
        stop: An event. Once it is set, take no more jobs, and return when the running ones have
            ended or are waiting.
        on_end: A plain function, called with each job that was taken here and has ended.
        options: With `worktree`: `setup`, `base`, `protect` and the others of `Worktrees`.
    """
    if not isinstance(reg, Registry):
        raise BadInput(f"work needs a Registry, not {reg!r:.80}")
    checks = (reviewers, validate, worker_prompt, reviewer_prompt, worktree)
    teams = Team.for_each(workers, *checks, **options)
    crew = Crew(reg, teams, specs, concurrency, shared_folder, on_end)
    drive(crew.serve(Threads(), until_idle, stop))


class Crew:
    """A `Source` of jobs for `work`'s agents. The `teams` differ only in their worker."""

    def __init__(
        self,
        reg: Registry,
        teams: Sequence[Team],
        specs: Iterable[Spec | str],
        concurrency: int | None,
        shared_folder: bool,
        on_end: Callable[[Job], object] | None,
    ) -> None:
        listed = [*specs] if isinstance(specs, Iterable) and not isinstance(specs, str) else [None]
        if not all(isinstance(spec, Spec | str) for spec in listed):
            raise BadInput(f"specs must be a list of specs or of their names, not {specs!r:.80}")
        check_callback("on_end", on_end)
        self.core, self._any_team, self._on_end = reg.core, teams[0], on_end
        worktree = teams[0].worktrees is not None
        self._specs = {*LIFECYCLES, *(s.name if isinstance(s, Spec) else str(s) for s in listed)}
        self._workers = [Worker(team) for team in teams]
        self._concurrency = jobs_at_once(self._workers, concurrency, worktree or shared_folder)
        for team in teams:
            team.check_limits(reg.limits())
        # A turn that runs `work` is waiting for it, and has the folder already.
        self._needs_folder_alone = not (worktree or shared_folder or inside.jobs_in_turn())
        self._queue = Queue(reg.core, self._program_to_match, self._would_take)
        self._left_alone = LeftAlone(self._queue, self._queue.has_handler)
        self._busy: dict[Ownership, Worker] = {}
        #: The jobs that were let go here before they had ended.
        self._let_go: set[str] = set()
        self._brakes, self._holds = Brakes(), Holds(reg.core, len(teams))
        #: What git has said of each job's commits, and the period in which it said so.
        self._lacking: tuple[int, dict[tuple[int, int], str | None]] = (0, {})
        #: The specs whose jobs are meant for `work`, but which this team cannot run.
        self._misfits: dict[Spec, SpecError] = {}
        self._told_misfits = LeftAlone(self._queue, lambda spec, _: spec in self._misfits)
        self._told: str | None = None
        self._tell_once = cache(partial(logger.warning, "%s"))

    async def serve(self, runtime: Runtime, until_idle: bool, stop: Stoppable | None) -> None:
        check_stop(stop)
        if trees := self._any_team.worktrees:
            await self._brakes.check_base(trees.recipe, runtime, stop)
        logger.info("taking jobs from %s, %d at a time", self.core.store.name, self._concurrency)
        await serve_from(self, runtime, self._concurrency, until_idle, stop)
        for id in sorted(self._let_go):
            with suppress(JobNotFound):
                self._pass_on_end(await runtime.call(partial(self.core.current, id)))

    def _program_to_match(self, spec: Spec) -> Program | None:
        """Return a program with no task, which only tells the states that have a handler."""
        try:
            program = Delegation(spec, self._any_team, "", {})
        except SpecError as error:
            if spec.name in self._specs:
                self._misfits[spec] = error
            return None
        if spec.name in self._specs:
            return program
        logger.warning("leaving jobs of the spec %s alone; to take them, add --spec", spec.name)
        return None

    def _spent_budgets(self) -> list[Budget]:
        return [budget for budget in self.core.read(limits.daily_budgets) if budget.spent]

    def _would_take(self, row: Row) -> bool:
        """Say whether a worker and the daily limits will be free before the job's deadline."""
        times = [budget.frees_at.timestamp() for budget in self._spent_budgets() if budget.frees_at]
        held = [self._holds.until(worker.team.worker) for worker in self._workers_for(row)]
        return bool(held) and max([min(held), *times]) < (row.deadline_at or 0)

    def take_next(self, ownership: Ownership) -> Program | None:
        must_wait = self._brakes.are_on()
        self._holds.update()
        for hold in self._holds.current:
            self._hand_over_if_paused(hold)
        # A pane that is in the middle of a job's turn looks busy, and costs no new turn.
        for row in self.core.read(turns.waiting_with_open_turn):
            is_at_work = "worker" in self.core.read(turns.open_addresses, row).values()
            if program := self._try_to_take(ownership, row, check=not is_at_work):
                return program
        if must_wait:
            return None
        for row in self._left_alone.others():
            if spent := self._spent_budgets():
                self._tell(f"claiming nothing: {spent[0].what} ({spent[0].name}={spent[0].limit})")
                return None
            if program := self._try_to_take(ownership, row, check=True):
                self._told = None
                return program
            if not any(self._is_available(w) and not w.obstacle for w in self._workers):
                break
        self._tell_of_misfits()
        return None

    def _is_available(self, worker: Worker) -> bool:
        return worker.is_free and not self._holds.until(worker.team.worker)

    def _hand_over_if_paused(self, hold: Hold) -> None:
        """End a job's pause early if another worker could take it. Its agent stays held."""
        if (row := hold.paused) is None:
            return
        why = "another worker can go on"
        message = Message("timeout", "timeout", why, version=row.version, own_reason=True)
        _, moved = rules.receive(row, self.core.spec(row), message, row.entered_at)
        able = [] if moved.outcome else self._workers_for(moved)
        if any(self._is_available(w) and not self._obstacle(w, moved) for w in able):
            with suppress(InvalidTransition, JobNotFound):
                self.core.change(row.id, changes.send, message)
            hold.paused = None

    def _tell_of_misfits(self) -> None:
        for row in self._told_misfits.others() if self._misfits else ():
            # Specs of one shape share a queue, and only the first job's has been tried so far.
            self._queue.program_for(spec := self.core.spec(row))
            if error := self._misfits.get(spec):
                self._tell_once(f"leaving job {row.id} alone: {error}")
            self._told_misfits.add(row)

    def _workers_for(self, row: Row) -> list[Worker]:
        """Return the workers that could take this job, in the order given."""
        try:
            if not self._queue.has_handler(self.core.spec(row), row.state):
                return []
            problem = self._why_not_ours(row)
        except DamagedJob as error:
            problem = str(error)
        if problem:
            self._tell_once(problem)
            self._left_alone.add(row)
            return []
        panes = self.core.read(turns.open_addresses, row)
        able = [w for w in self._workers if w.team.has_panes(panes)]
        able = [worker for worker in able if not terms.why_elsewhere(row, worker.team)]
        # The pane that began the work has its conversation, and its checkout.
        past = self.core.read(log.entries, row) if row.version else []
        began = briefs.last_worker_turn(past).get("address")
        same = [worker for worker in able if began and worker.address == began]
        return same or able

    def _why_not_ours(self, row: Row) -> str | None:
        if briefs.task_in(read_data(row)) is None:
            return 'leaving jobs with no "task" in their data alone'
        program = cast(Delegation, self._queue.program_for(self.core.spec(row)))
        elsewhere = [terms.why_elsewhere(row, worker.team) for worker in self._workers]
        problem = elsewhere[0] if all(elsewhere) else program.why_not(row) or self._lacks(row)
        return problem and f"leaving job {row.id} alone: {problem}"

    def _lacks(self, row: Row) -> str | None:
        """Say which commit a job needs that is not here. Another host may have it."""
        if not (trees := self._any_team.worktrees) or row.unmet:
            return None
        if self._lacking[0] != repository.period():
            self._lacking = (repository.period(), {})
        if (key := (row.seq, row.version)) not in (known := self._lacking[1]):
            known[key] = why_not_here(self.core, row, trees.recipe.checkout)
        return known[key]

    def _try_to_take(self, ownership: Ownership, row: Row, check: bool) -> Program | None:
        """Take a job for the first worker that is free and, with `check`, could start a turn."""
        for worker in self._workers_for(row):
            is_free = self._is_available(worker) if check else worker.is_free
            if is_free and not (check and self._obstacle(worker, row)):
                with ExitStack() as folder:
                    if worker.address or self._lock_folder(worker, folder):
                        if program := self._take(ownership, row, worker):
                            ownership.hold(folder.pop_all())
                        return program
        return None

    def _lock_folder(self, worker: Worker, until: ExitStack) -> bool:
        """Keep other jobs of any `work` out of a worker's folder, and say whether it was free."""
        folder = worker.team.worker_base.folder()
        if self._needs_folder_alone and folder:
            # Every subfolder of a checkout shares one queue, and can edit all of the checkout.
            folder = checkout_around(folder) or folder
            lock = until.enter_context(UninheritedFile(folder, os.O_RDONLY))
            try:
                fcntl.flock(lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not self._busy:
                    self._tell(
                        f"waiting while another `work` has a job in {folder}; to run both at once, "
                        "add --worktree or --shared-folder"
                    )
                return False
        return True

    def _obstacle(self, worker: Worker, row: Row) -> str | None:
        """Say why a worker cannot start a turn. One that has gone for good leaves the pool."""
        if worker.is_due_a_look:
            for judge in worker.team.judges:
                as_base_agent(judge).check()  # without it, every job would fail
            try:
                worker.look(self.core, row.id)
            except BadInput as error:
                self._workers.remove(worker)
                if not self._workers:
                    raise
                worker.note(str(error))
        return worker.obstacle

    def _take(self, ownership: Ownership, seen: Row, worker: Worker) -> Program | None:
        note = f"Claimed by process {os.getpid()} on {socket.gethostname()}"
        if not ownership.take(partial(claiming.take, seen=seen, note=note)):
            return None
        row = ownership.row
        task = read_data(row)["task"]
        taken_over = " (taken over)" if row.reason == "owner_lost" else ""
        logger.info("job %s%s: %s", row.id, taken_over, one_line(task, 80))
        program = Delegation(self.core.spec(row), worker.team, task, {})
        self._busy[ownership] = worker
        worker.jobs += 1
        return program

    def on_done(self, ownership: Ownership) -> None:
        worker, row = self._busy.pop(ownership), ownership.row
        worker.jobs -= 1
        self._holds.done.append((row, worker.team.worker))
        self._let_go.add(row.id)
        self._brakes.done.append(row)
        self._pass_on_end(row)
        if row.deadline_at is not None and row.reason:
            until = time.strftime("%H:%M:%S", time.localtime(row.deadline_at))
            is_last = clocks.first_due(read_clocks(row)).kind == "job"
            until = f"its deadline, at {until}" if is_last else until
            logger.info("job %s is %s (%s) until %s", row.id, row.state, row.reason, until)

    def _pass_on_end(self, row: Row) -> None:
        if row.outcome:
            self._let_go.remove(row.id)
            if self._on_end:
                self._on_end(as_job(row))

    def is_idle(self) -> bool:
        if self._queue.is_idle():
            return True
        if all(worker.is_stuck for worker in self._workers):
            reasons = "; ".join(str(worker.obstacle) for worker in self._workers)
            raise BadInput(f"no worker can take a job, so the queue is untouched: {reasons}")
        return False

    def _tell(self, message: str) -> None:
        """Warn, unless this was the last warning and no job has been claimed since."""
        if message != self._told:
            logger.warning("%s", message)
        self._told = message
