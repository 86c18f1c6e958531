"""Running the governor's queue as it falls due, with a command for each spawn."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TextIO

import attrs

from mam_fsm import inside
from mam_fsm.errors import JobFinished, JobNotFound, RegistryError, RegistryReplaced
from mam_fsm.governor import Decision, Governor
from mam_fsm.governor.in_registry import keeps_its_place
from mam_fsm.launch.spawn import SpawnCommand
from mam_fsm.registry import Job
from mam_fsm.text import describe

_POLL = 0.25
#: Seconds to wait after the governor itself has failed.
_AFTER_FAULT = 10
# Without -P, a project's own click.py or queue.py would be imported in place of ours.
_OWNER = (sys.executable, "-P", "-m", "mam_fsm.launch.spawn")
log = logging.getLogger("mam_fsm")


@attrs.define
class QueueRunner:
    """Drains a queue. Each spawn has a process of its own as its owner, which can outlive us."""

    governor: Governor
    command: SpawnCommand
    on_decision: Callable[[Decision], object]
    #: Called with each spawn's job, once its owner has exited.
    on_end: Callable[[Job], object]
    #: Where the commands' standard output goes. Default: ours.
    stdout: TextIO | None = None
    owners: "dict[str, subprocess.Popen[bytes]]" = attrs.Factory(dict)
    #: The refusal that holds the head of the queue.
    holding: Decision | None = None
    resume_at: float = 0
    #: Whether any spawn has not succeeded.
    failed: bool = False

    def run(self, follow: bool, stops: list[int]) -> None:
        """Run until nothing more can be spawned or, with `follow`, until stopped.

        The caller's signal handler adds to `stops`. Owners get the first of those signals.
        """
        while not stops:
            # A spawn may submit just before it exits, so the queue is read after the owners.
            try:
                self._reap()
                if self._decide_next():
                    continue
            except RegistryError as error:
                if not follow or isinstance(error, RegistryReplaced):
                    raise
                log.warning("%s", error)
            is_waiting = self.holding is not None and _ends_by_itself(self.holding)
            if not (follow or self.owners or is_waiting):
                return
            time.sleep(_POLL)
        for owner in self.owners.values():
            owner.send_signal(stops[0])
        while self.owners:
            # A command may ignore the first signal. At the second, ending its job stops it.
            for job_id in self.owners if len(stops) > 1 else ():
                with suppress(JobFinished, JobNotFound):
                    self.governor.registry.cancel(job_id, "interrupted", "govern run was stopped")
            time.sleep(_POLL / 5)
            self._reap()

    def _decide_next(self) -> bool:
        """Take one decision, and say if the queue has moved."""
        if time.monotonic() < self.resume_at:
            return False
        # Every decision is recorded, so a refusal is asked for again only when it would change.
        foreseen = self.governor.status().next
        if foreseen is None:
            self.holding = None
            return False
        if self.holding is not None and _subject(foreseen) == _subject(self.holding):
            return False
        for decision in self.governor.drain(limit=1):
            self.on_decision(decision)
            self.holding = decision if keeps_its_place(decision) else None
            if decision.reason == "GOVERNOR_ERROR":
                self.resume_at = time.monotonic() + _AFTER_FAULT
            if decision.job_id and decision.candidate:
                self._start(decision.job_id, self.command.env(decision.candidate))
        return self.holding is None

    def _start(self, job_id: str, env: dict[str, str]) -> None:
        reg = self.governor.registry
        try:
            self.owners[job_id] = subprocess.Popen(
                [*_OWNER, job_id, *self.command.argv],
                # The owner may outlive our password file, so it gets the URL with the password.
                env=os.environ | env | {inside.REGISTRY: str(reg.core.where)},
                stdin=subprocess.DEVNULL,
                stdout=self.stdout,
                start_new_session=True,
            )
        except OSError as error:
            reg.send(job_id, "fail", "launch_failed", describe(error))
            raise

    def _reap(self) -> None:
        reg = self.governor.registry
        for job_id, owner in list(self.owners.items()):
            if owner.poll() is None:
                continue
            with suppress(JobNotFound):
                job = reg.get(job_id)
                if job.outcome is None and not job.owned:
                    with suppress(JobFinished):
                        reg.send(job_id, "fail", "launch_failed", "its owner did not start")
                    job = reg.get(job_id)
                self.on_end(job)
            del self.owners[job_id]
            self.failed |= owner.returncode != 0


def _subject(decision: Decision) -> tuple[str, str, str]:
    return decision.task_id, decision.key, decision.reason


def _ends_by_itself(refusal: Decision) -> bool:
    """Say whether a refusal ends with no help from anyone."""
    return refusal.decision == "QUEUE" or refusal.retry_at is not None
