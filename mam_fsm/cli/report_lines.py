"""What `report` knows about each job."""

import logging
from collections.abc import Sequence

import attrs

from mam_fsm.cli.waiting import Waiting, waiting
from mam_fsm.delegation.briefs import last_objections
from mam_fsm.registry import creating, listing, log, ties
from mam_fsm.registry.core import Core
from mam_fsm.registry.job import OUT_OF_ROUNDS, Job, reason_in_words
from mam_fsm.registry.rows import DamagedJob, Row, as_job, read_memo
from mam_fsm.specs import HOLDS, LIFECYCLES
from mam_fsm.usage import Usage

logger = logging.getLogger("mam_fsm")


@attrs.frozen
class Line:
    """One job in a report."""

    job: Job
    #: How often its worker was given the task. A pause or a takeover does not begin a round.
    rounds: int
    #: How often it has outlived an owner.
    takeovers: int
    #: From its first step until its end, or until now.
    seconds: float
    waiting: Waiting | None
    #: Whether it is live, and of a kind that `mam-fsm work` takes.
    is_for_work: bool
    #: The labels of the workers that have had a turn.
    agents: Sequence[str]
    #: What its commit changes, and the ignored files that are only in its folder.
    files: Sequence[str]
    ignored: Sequence[str]
    #: What it has used with all the jobs that were made from it.
    tree_usage: Usage
    #: Whether its parent's `each` made it, and so decides what its failure means.
    is_parents_concern: bool
    #: What its worker said with `failed`, if that ended the job.
    question: str | None = None
    #: What its last round was refused for, if it ran out of rounds.
    objections: Sequence[str] = ()
    #: "worker" or "reviewer", if a failed job's last report or fault came from one.
    last_role: str | None = None
    #: The gate that refused its turn, if that ended the job.
    gate: str | None = None
    #: Whether it waits for an owner, and none is in sight.
    is_unattended: bool = False
    #: The panes that work on for it with no owner, in words. Only tmux can tell.
    panes_at_work: Sequence[str] = ()

    @property
    def needs_a_person(self) -> bool:
        return self.is_stuck or self.is_unattended or bool(self.panes_at_work)

    @property
    def is_stuck(self) -> bool:
        """Whether it failed and has no retry, or waits for a person."""
        if self.job.outcome == "failure":
            return self.job.retried_as is None and not self.is_parents_concern
        return self.waiting is not None and self.waiting.for_a_person


def read(core: Core, since: float) -> list[Line]:
    """Return every live job, and each that ended in the last so many seconds, oldest first."""
    live = listing.select(core, live=True)
    now = core.now()
    ended = live._replace(live=False, entered_after=now - since)
    by_seq = {}
    # Ended jobs are read last, so one that ends meanwhile is still there.
    found = [*listing.stored(core, live), *listing.stored(core, ended)]
    tree_usage = core.read(ties.tree_usage, found)
    for row in found:
        try:
            by_seq[row.seq] = _line(core, row, now, tree_usage[row.seq])
        except DamagedJob as error:
            logger.warning("%s", error)
    lines = [by_seq[seq] for seq in sorted(by_seq)]
    # While its agent is held, a `work` that is running owns no job.
    is_work_running = any(n.is_for_work and (n.job.owned or n.job.reason in HOLDS) for n in lines)

    def is_unattended(line: Line) -> bool:
        is_queue_stopped = line.is_for_work and not is_work_running
        has_none = line.waiting is not None and line.waiting.for_an_owner
        return has_none and (is_queue_stopped or line.job.reason == "owner_lost")

    return [attrs.evolve(n, is_unattended=True) if is_unattended(n) else n for n in lines]


def _line(core: Core, row: Row, now: float, tree_usage: Usage) -> Line:
    job = as_job(row)
    started, events = core.read(log.count_steps, row)
    has_worked = "inject" in events or "delivered" in events
    # Until a retry starts, it has the memo of the try before it.
    worktree = read_memo(row).get("worktree", {}) if has_worked else {}
    line = Line(
        job,
        rounds=has_worked + events.get("revise", 0),
        takeovers=events.get("owner_lost", 0),
        seconds=0 if started is None else (row.entered_at if row.outcome else now) - started,
        waiting=waiting(core, row),
        is_for_work=not row.outcome and "task" in job.data and core.spec(row).name in LIFECYCLES,
        agents=core.read(log.workers, row) if row.version else [],
        files=worktree.get("files", []),
        ignored=worktree.get("ignored", []),
        tree_usage=tree_usage,
        is_parents_concern=creating.parents_visit(row) is not None,
    )
    if row.outcome != "failure":
        return line
    entries = core.read(log.entries, row)
    kinds = ("report", "fault", "refusal")
    last = next((entry for entry in reversed(entries) if entry.kind in kinds), None)
    # Reviewers' names are numbered, as in "reviewer 1".
    if last and (role := str(last.facts.get("name")).partition(" ")[0]) in ("worker", "reviewer"):
        line = attrs.evolve(line, last_role=role)
    if reason_in_words(row) == OUT_OF_ROUNDS:
        return attrs.evolve(line, objections=last_objections(entries))
    if last and row.reason == "agent_failed" and last.facts.get("verdict") == "failed":
        return attrs.evolve(line, question=last.text or None)
    if last and row.reason == "over_budget":
        return attrs.evolve(line, gate=last.facts.get("gate"))
    return line
