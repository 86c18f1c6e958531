"""`work`: `serve`, with the standard handlers and a pool of workers that protects its queue."""

import fcntl
import logging
import os
import resource
import socket
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import attrs

from mam_fsm import inside
from mam_fsm.delegation import tasks, worktrees
from mam_fsm.delegation.delegating import may_go_on
from mam_fsm.delegation.standard import Delegation
from mam_fsm.delegation.team import Team
from mam_fsm.errors import BadInput, JobNotFound, SpecError
from mam_fsm.locks import PrivateFile
from mam_fsm.machine import Spec
from mam_fsm.machine.gates import Budget
from mam_fsm.registry import Job, Registry, claiming, limits, log, queries, stored_specs
from mam_fsm.registry.rows import DamagedJob, Row, as_job, read_data
from mam_fsm.registry.schema import WAITING
from mam_fsm.registry.store import Tx
from mam_fsm.running import turn_records
from mam_fsm.running.adapters import extras
from mam_fsm.running.handlers import Program
from mam_fsm.running.runner import Runner
from mam_fsm.running.serve import Server
from mam_fsm.running.turn_records import Past
from mam_fsm.specs import LIFECYCLES
from mam_fsm.text import duration, one_line

logger = logging.getLogger("mam_fsm")

#: The reasons that say more about the agents, or this host, than about the job.
_FAULTS = (
    *("injection_failed", "agent_failed", "agent_exited", "agent_idle", "agent_blocked"),
    *("bad_report", "usage_limit", "exception", "worktree_failed"),
)
_FAULTS_ALLOWED = 3
_LONGEST_PAUSE = 900
#: The seconds before a worker that could not take a job is looked at again.
_RECHECK = 1.0


@attrs.define(eq=False)
class _Worker:
    team: Team
    #: A pane runs one job at a time, and has an address. Other agents run any number.
    address: str | None
    jobs: int = 0
    obstacle: str | None = None
    obstructed_since: float = 0
    checked_at: float = 0

    @property
    def is_free(self) -> bool:
        return self.address is None or not self.jobs


class Work(Server):
    """`teams` differ only in their worker. `on_end` is called with each job that ends here.

    It takes the jobs that have a task, on a built-in lifecycle or on a spec named in `specs`.
    """

    def __init__(
        self,
        reg: Registry,
        teams: Sequence[Team],
        *,
        specs: Collection[str] = (),
        worktree: bool = False,
        shared_folder: bool = False,
        on_end: Callable[[Job], object] = lambda job: None,
    ) -> None:
        super().__init__(reg.core, self._shape_of)
        for team in teams:
            team.check_limits(reg.limits())
        self._specs = {*LIFECYCLES, *specs}
        # A turn that runs `work` is waiting for it, and has the folder already.
        self._needs_folder_alone = not (worktree or shared_folder or inside.jobs_in_turn())
        self._has_failure = False
        #: The jobs that were let go here before they had ended.
        self._unfinished: set[str] = set()
        self._workers = [_Worker(team, extras(team.worker).address()) for team in teams]
        self._any_team, self._on_end = teams[0], on_end
        found = [worktrees.Repository.for_team(team) for team in teams if worktree]
        self._repository = found[0] if found else None
        self._busy: dict[Runner, _Worker] = {}
        self._faults = 0
        self._resume_at = 0.0
        self._told: str | None = None
        self._told_once: set[str] = set()

    def room_for(self, concurrency: int) -> int:
        """Return how many jobs this process has descriptors for. No job must fail for want."""
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # Starting a program takes about a dozen for a moment, and the registry takes as many.
        each = 4 + 12 * max([1, *map(len, self._any_team.panels)])
        room = concurrency if most == resource.RLIM_INFINITY else (most - 24) // each
        if room < 1:
            raise BadInput(f"{most} open files are too few to run a job; raise it with `ulimit -n`")
        if room < concurrency:
            logger.warning("%d open files allow only %d jobs at once; see `ulimit -n`", most, room)
        return min(room, concurrency)

    def _shape_of(self, spec: Spec) -> Program | None:
        try:
            program = Delegation(spec, self._any_team, "", {})
        except SpecError:
            return None
        if spec.name in self._specs:
            return program
        logger.warning("leaving jobs of the spec %s alone; to take them, add --spec", spec.name)
        return None

    def would_take(self, tx: Tx, row: Row) -> bool:
        frees_at = max((b.frees_at.timestamp() for b in _spent(tx) if b.frees_at), default=0)
        return bool(self._workers_for(tx, row)) and frees_at < (row.deadline_at or 0)

    def take_next(self) -> Runner | None:
        # A pane that is in the middle of a job's turn looks busy, and costs no new turn.
        where = f"seq IN (SELECT job FROM open_turns) AND {WAITING} ORDER BY seq"
        for row in self.core.read(lambda tx: queries.rows(tx, where)):
            has_worker = "worker" in self.core.read(lambda tx: turn_records.open_turns(tx, row))  # noqa: B023
            if runner := self._try(row, check=not has_worker):
                return runner
        if time.monotonic() < self._resume_at:
            return None
        after = 0
        while waiting := self.core.read(partial(self._next_waiting, after)):
            if spent := self.core.read(_spent):
                self._tell(f"claiming nothing: {spent[0].what} ({spent[0].name}={spent[0].limit})")
                return None
            if runner := self._try(waiting, check=True):
                self._told = None
                return runner
            if not any(worker.is_free and not worker.obstacle for worker in self._workers):
                return None
            after = waiting.seq
        return None

    def _next_waiting(self, after: int, tx: Tx) -> Row | None:
        return next(claiming.waiting(tx, self.has_handler, after), None)

    def _workers_for(self, tx: Tx, row: Row) -> list[_Worker]:
        """Return the workers that could take this job, the least busy first."""
        try:
            data, spec = read_data(row), stored_specs.load(tx, row)
        except DamagedJob as error:
            logger.warning("%s", error)
            return []
        program = self.program_for(spec)
        if not program or row.state not in program.actions or not may_go_on(tx, row, program):
            return []
        if problem := self._why_not_ours(row, data):
            self._tell_once(problem)
            return []
        open_turns = turn_records.open_turns(tx, row)
        able = [worker for worker in self._workers if worker.team.has_panes_of(open_turns)]
        # The pane that began the work has its conversation, and its checkout.
        began = row.version and Past.of(log.entries(tx, row), "worker").turn.get("address")
        same = [worker for worker in able if began and worker.address == began]
        return sorted(same or able, key=lambda worker: (worker.jobs, worker.address is None))

    def _why_not_ours(self, row: Row, data: dict[str, object]) -> str | None:
        if tasks.task_in(data) is None:
            return 'leaving jobs with no "task" in their data alone'
        has_worktree = worktrees.has_worktree(data)
        if has_worktree and "base" in data and not self._repository:
            return f"leaving job {row.id} alone: it has a worktree, so add --worktree"
        gets_worktree = self._repository is not None and not has_worktree
        problem = None if row.version else tasks.why_not_to_start(data, gets_worktree)
        return problem and f"leaving job {row.id} alone: {problem}"

    def _try(self, row: Row, check: bool) -> Runner | None:
        for worker in self.core.read(lambda tx: self._workers_for(tx, row)):
            if worker.is_free and not (check and self._obstacle(worker, row)):
                with ExitStack() as folder:
                    if worker.address or self._lock_folder(worker, folder):
                        if runner := self._start(row, worker):
                            runner.ownership.hold(folder.pop_all())
                        return runner
        return None

    def _lock_folder(self, worker: _Worker, until: ExitStack) -> bool:
        """Keep other jobs of any `work` out of a worker's folder, and say whether it was free."""
        folder = extras(worker.team.worker).folder()
        if self._needs_folder_alone and folder:
            # Every subfolder of a checkout shares one queue, and can edit all of the checkout.
            folder = next(
                (top for top in (folder, *folder.parents) if (top / ".git").exists()), folder
            )
            lock = until.enter_context(PrivateFile(folder, os.O_RDONLY))
            try:
                fcntl.flock(lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not self.running:
                    self._tell(
                        f"waiting while another `work` has a job in {folder}; to run both at once, "
                        "add --worktree or --shared-folder"
                    )
                return False
        return True

    def _obstacle(self, worker: _Worker, row: Row) -> str | None:
        """Say why a worker cannot start a turn. One that has gone for good leaves the pool."""
        if worker.obstacle and time.monotonic() < worker.checked_at + _RECHECK:
            return worker.obstacle
        for judge in worker.team.judges:
            extras(judge).check()  # without it, every job would fail
        address = worker.address
        others = self.core.read(lambda tx: turn_records.jobs_in(tx, address)) if address else []
        try:
            if others := [id for id in others if id != row.id]:
                found: str | None = f"{address} is in the middle of a turn of job {others[0]}"
            else:
                uncounted = worker.team.why_uncounted(self.core.read(limits.load))
                found = uncounted or extras(worker.team.worker).obstacle()
        except BadInput as error:
            self._workers.remove(worker)
            if not self._workers:
                raise
            found = str(error)
        if found and (not worker.obstacle or others):
            worker.obstructed_since = time.monotonic()
        if found and one_line(found, 60) != one_line(worker.obstacle or "", 60):
            logger.warning("%s, so it claims nothing", one_line(found, 500))
        worker.obstacle, worker.checked_at = found, time.monotonic()
        return found

    def _start(self, seen: Row, worker: _Worker) -> Runner | None:
        def take(tx: Tx, owner: str) -> Row | None:
            if (row := claiming.take(tx, seen, owner)) is None:
                return None
            log.add(tx, row, "note", f"Claimed by process {os.getpid()} on {socket.gethostname()}")
            return row

        if (ownership := self.own(take)) is None:
            return None
        row = ownership.row
        task = read_data(row)["task"]
        taken_over = " (taken over)" if row.reason == "owner_lost" else ""
        logger.info("job %s%s: %s", row.id, taken_over, one_line(task, 80))
        program = Delegation(self.core.spec(row), worker.team, task, {})
        if self._repository:
            program = worktrees.in_worktree(program, self._repository)
        runner = Runner(ownership, program)
        self._busy[runner] = worker
        worker.jobs += 1
        return runner

    def on_done(self, runner: Runner) -> None:
        self._busy.pop(runner).jobs -= 1
        row = runner.ownership.row
        self._has_failure |= row.outcome == "failure"
        self._unfinished.add(row.id)
        if row.outcome:
            self._unfinished.remove(row.id)
            self._on_end(as_job(row))
        elif row.deadline_at is not None and row.reason:
            until = time.strftime("%H:%M:%S", time.localtime(row.deadline_at))
            logger.info("job %s is %s (%s) until %s", row.id, row.state, row.reason, until)
        if row.reason in _FAULTS:
            self._faults += 1
        elif row.outcome == "success" or row.reason == "limit":
            self._faults = self._resume_at = 0
        if row.reason in _FAULTS and self._faults >= _FAULTS_ALLOWED:
            pause = min(2 ** min(self._faults - _FAULTS_ALLOWED, 20), _LONGEST_PAUSE)
            self._resume_at = time.monotonic() + pause
            message = "%d faults in a row, the last %s; slowing down: the next job is taken in %s"
            logger.warning(message, self._faults, row.reason, duration(pause))

    def has_failure(self) -> bool:
        """Say whether a job that was taken here has failed, here or after it was let go."""
        for id in self._unfinished:
            with suppress(JobNotFound):
                self._has_failure |= self.core.current(id).outcome == "failure"
        return self._has_failure

    def is_idle(self) -> bool:
        if super().is_idle():
            return True
        # A worker is given as long to become ready as a delivery would have given it.
        now = time.monotonic()
        if all(
            w.obstacle and w.checked_at > max(now - 2 * _RECHECK, w.obstructed_since + _patience(w))
            for w in self._workers
        ):
            reasons = "; ".join(str(worker.obstacle) for worker in self._workers)
            raise BadInput(f"no worker can take a job, so the queue is untouched: {reasons}")
        return False

    def _tell_once(self, message: str) -> None:
        if message not in self._told_once:
            self._told_once.add(message)
            logger.warning("%s", message)

    def _tell(self, message: str) -> None:
        if message != self._told:
            logger.warning("%s", message)
        self._told = message


def _patience(worker: _Worker) -> float:
    return extras(worker.team.worker).delivery_limit / 2


def _spent(tx: Tx) -> list[Budget]:
    return [budget for budget in limits.daily_budgets(tx) if budget.spent]
