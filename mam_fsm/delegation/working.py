"""`work`: `serve`, with the standard handlers and a pool of workers that protects its queue."""

import logging
import os
import resource
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import attrs

from mam_fsm.delegation import worktrees
from mam_fsm.delegation.delegating import may_go_on
from mam_fsm.delegation.standard import Delegation
from mam_fsm.delegation.team import Team
from mam_fsm.errors import BadInput, SpecError
from mam_fsm.machine import Spec
from mam_fsm.machine.gates import Budget
from mam_fsm.registry import Job, Registry, changes, claiming, limits, log, queries, stored_specs
from mam_fsm.registry.rows import DamagedJob, Row, as_job, read_data
from mam_fsm.registry.rules import Message
from mam_fsm.registry.schema import WAITING
from mam_fsm.registry.store import Tx
from mam_fsm.running import turn_records
from mam_fsm.running.adapters import extras
from mam_fsm.running.handlers import Program
from mam_fsm.running.runner import Runner
from mam_fsm.running.serve import Server
from mam_fsm.running.turn_records import Past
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
    """`teams` differ only in their worker. `on_end` is called with each job that ends here."""

    def __init__(
        self,
        reg: Registry,
        teams: Sequence[Team],
        *,
        worktree: bool = False,
        on_end: Callable[[Job], object] = lambda job: None,
    ) -> None:
        super().__init__(reg.core, self._shape_of)
        self._workers = [_Worker(team, extras(team.worker).address()) for team in teams]
        self._any_team, self._on_end = teams[0], on_end
        found = [worktrees.Repository.for_team(team) for team in teams if worktree]
        self._repository = found[0] if found else None
        self._busy: dict[Runner, _Worker] = {}
        self._faults = 0
        self._resume_at = 0.0
        self._told: str | None = None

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
        with suppress(SpecError):
            return Delegation(spec, self._any_team, "", {})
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
        is_anothers_spawn = "task" not in data and {"task_id", "terminal_state"} <= data.keys()
        if not program or row.state not in program.actions or not may_go_on(tx, row, program):
            return []
        if is_anothers_spawn or (
            worktrees.has_worktree(data) and "base" in data and not self._repository
        ):
            return []
        open_turns = turn_records.open_turns(tx, row)
        able = [worker for worker in self._workers if worker.team.has_panes_of(open_turns)]
        # The pane that began the work has its conversation, and its checkout.
        began = row.version and Past.of(log.entries(tx, row), "worker").turn.get("address")
        same = [worker for worker in able if began and worker.address == began]
        return sorted(same or able, key=lambda worker: (worker.jobs, worker.address is None))

    def _try(self, row: Row, check: bool) -> Runner | None:
        for worker in self.core.read(lambda tx: self._workers_for(tx, row)):
            if worker.is_free and not (check and self._obstacle(worker, row)):
                return self._start(row, worker)
        return None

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
                found = extras(worker.team.worker).obstacle()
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
            if _task_of(row) is None:
                detail = 'work claimed it, and its data has no text under "task"'
                return changes.send(tx, row, Message("fail", "no_task", detail))
            log.add(tx, row, "note", f"Claimed by process {os.getpid()} on {socket.gethostname()}")
            return row

        if (ownership := self.own(take)) is None:
            return None
        row = ownership.row
        if task := _task_of(row) or "":
            taken_over = " (taken over)" * (row.reason == "owner_lost")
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
        if row.outcome:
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

    def _tell(self, message: str) -> None:
        if message != self._told:
            logger.warning("%s", message)
        self._told = message


def _patience(worker: _Worker) -> float:
    return extras(worker.team.worker).delivery_limit / 2


def _spent(tx: Tx) -> list[Budget]:
    return [budget for budget in limits.daily_budgets(tx) if budget.spent]


def _task_of(row: Row) -> str | None:
    task = read_data(row).get("task")
    return task if isinstance(task, str) and task.strip() else None
