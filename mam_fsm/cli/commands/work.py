"""`mam-fsm work`: claim waiting jobs, and delegate them to this host's agents."""

import logging
import os
import socket
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

import click

from mam_fsm.agents.turn import Agent
from mam_fsm.cli import drawing
from mam_fsm.cli.agent_options import Agents, agent_options
from mam_fsm.cli.job_lines import headline
from mam_fsm.cli.opening import open_registry, registry_name
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import complain, discard, record, say, say_json
from mam_fsm.cli.progress import show_library_progress
from mam_fsm.errors import BadInput, JobFinished, RegistryError, WaitTimeout
from mam_fsm.registry import Job, JobFailed, Registry, Scope
from mam_fsm.signals import STOPS, Interrupted, handling
from mam_fsm.text import describe, one_line

log = logging.getLogger("mam_fsm")
#: How long a wait for a job may keep a signal unanswered.
_CLAIM_WAIT = 0.5
_POLL = 0.05


class Shift:
    """The main thread claims; each job runs in a thread, and holds one of the free workers."""

    def __init__(self, reg: Registry, agents: Agents, free: list[Agent], as_json: bool) -> None:
        self.reg, self.agents, self.as_json = reg, agents, as_json
        self.reviewers = agents.reviewers()
        self.free = deque(free)
        self.running: dict[str, threading.Thread] = {}
        self.signals: list[int] = []
        #: Why this host can take no more jobs.
        self.fault: BadInput | None = None

    def claim_jobs(self, limit: int, until_idle: bool) -> None:
        while not self.signals and not self.fault:
            busy = self._count_running()
            if busy >= limit:
                time.sleep(_POLL)
                continue
            try:
                self._start_one()
            except WaitTimeout:
                if until_idle and not busy:
                    return
            except RegistryError as error:
                log.warning("%s", error)
                time.sleep(_CLAIM_WAIT)

    def finish(self) -> None:
        if count := self._count_running():
            say(f"stopping once {count} running job(s) end; signal again to cancel", err=True)
        while self._count_running():
            if len(self.signals) > (0 if self.fault else 1):
                self._cancel_all(str(Interrupted(self.signals[-1])))
            time.sleep(_POLL)

    def _count_running(self) -> int:
        self.running = {id: thread for id, thread in self.running.items() if thread.is_alive()}
        return len(self.running)

    def _cancel_all(self, how: str) -> None:
        for id in self.running:
            with suppress(JobFinished):
                self.reg.cancel(id, "interrupted", f"its worker was stopped {how}")

    def _start_one(self) -> None:
        with suppress(JobFailed, JobFinished), ExitStack() as owning:
            job = owning.enter_context(self.reg.claim(_CLAIM_WAIT))
            if self.signals or self.fault:
                job.release()
                return
            work = (job, self.free.popleft(), owning.pop_all())
            self.running[job.id] = threading.Thread(target=self._run, args=work, daemon=True)
            self.running[job.id].start()

    def _run(self, job: Scope, worker: Agent, owning: ExitStack) -> None:
        try:
            with suppress(JobFailed, JobFinished), owning:
                self._delegate(job, worker)
            if job.outcome:
                self._say_end(job.get())
        except Exception as error:
            complain(f"job {job.id}: {describe(error)}")
        finally:
            self.free.append(worker)

    def _delegate(self, job: Scope, worker: Agent) -> None:
        task = job.data.get("task")
        if not isinstance(task, str) or not task.strip():
            job.send("fail", "no_task", 'work claimed it, and its data has no text under "task"')
            return
        try:
            team = self.agents.team(task, worker, self.reviewers)
        except BadInput as error:
            # With its pane gone, this host would fail every job in the queue.
            self.fault = error
            job.release()
            return
        log.info("job %s: %s", job.id, one_line(task, 80))
        self.reg.note(job.id, f"Claimed by process {os.getpid()} on {socket.gethostname()}")
        team.run(job)

    def _say_end(self, job: Job) -> None:
        try:
            if self.as_json:
                say_json(record(job))
            else:
                drawing.draw([headline(job, job.entered_at)])
        except OSError:
            discard(sys.stdout)


@click.command("work")
@agent_options
@click.option(
    "-c",
    "--concurrency",
    metavar="N",
    type=click.IntRange(1, 1000),
    help="The most jobs at once. Default: one for each worker.",
)
@click.option("--until-idle", is_flag=True, help="Exit once no job is waiting or running here.")
@json_option
def command(concurrency: int | None, until_idle: bool, as_json: bool, **named: Any) -> None:
    """Claim waiting jobs, and delegate them to this host's agents.

    A job's task is its data's "task", which create --task sets. Repeat --worker for each pane; a
    --worker-cmd can run several jobs at once. The first Ctrl-C or SIGTERM lets running jobs
    finish, and the second cancels them.

    \b
    Examples:
      mam-fsm work --worker work:0.0 --worker work:0.1 --validate "pytest -q"
      mam-fsm --registry-dir "$DATABASE_URL" work --worker-cmd "codex exec -" -c 4
    """
    agents = Agents(**named)
    workers = agents.workers()
    for worker in workers:
        agents.team("any task", worker, agents.reviewers())
    limit = concurrency or len(workers)
    panes, commands = workers[: len(agents.worker)], workers[len(agents.worker) :]
    if not commands and limit > len(panes):
        raise click.UsageError(f"A pane runs one job at a time, so -c {limit} needs {limit} panes.")
    shift = Shift(open_registry(), agents, panes + commands * limit, as_json)
    show_library_progress()
    with handling(STOPS, shift.signals.append):
        log.info("taking jobs from %s, %d at a time", registry_name(), limit)
        shift.claim_jobs(limit, until_idle)
        shift.finish()
    if shift.fault:
        raise shift.fault
    if len(shift.signals) > 1:
        Interrupted(shift.signals[-1]).leave()
