"""What a registry keeps of agents' turns, and what a later turn learns from that."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mam_fsm.agents.turn import BaseAgent, JobLink, Report, Resumption
from mam_fsm.errors import AgentError, InvalidTransition
from mam_fsm.registry import Entry, changes, limits, log, rules
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row
from mam_fsm.registry.store import Tx
from mam_fsm.usage import Usage

logger = logging.getLogger("mam_fsm")


class Past(NamedTuple):
    """What the log says of one seat's turns. A seat is an agent's place in a job: "reviewer 2"."""

    #: All that the agent saved.
    saved: dict[str, Any]
    #: The facts of the last turn, and the entry of its report or its fault.
    turn: Mapping[str, Any]
    end: Entry | None

    @classmethod
    def of(cls, entries: Sequence[Entry], seat: str) -> "Past":
        saved: dict[str, Any] = {}
        turn: Mapping[str, Any] = {}
        end = None
        for entry in (entry for entry in entries if entry.facts.get("seat") == seat):
            if entry.kind == "turn":
                turn, end = entry.facts, None
                if not turn["resumes"]:
                    saved.pop("report", None)
            elif entry.kind == "saved":
                saved |= entry.facts["saved"]
            elif entry.facts.get("turn") == turn.get("turn"):
                end = entry
        return cls(saved, turn, end)

    def left_by(self, key: str, address: str | None) -> Resumption | None:
        """Say why the last turn was left unfinished, if it was this request to this agent."""
        if (self.turn.get("key"), self.turn.get("address")) != (key, address):
            return None
        return "takeover" if self.end is None else self.end.facts.get("left_by")


def open_turns(tx: Tx, row: Row) -> dict[str, str]:
    """Return the address of each pane with a turn of this job that has not been collected."""
    return dict(tx.query("SELECT seat, address FROM open_turns WHERE job = ?", (row.seq,)))


def jobs_in(tx: Tx, address: str) -> list[str]:
    """Return the live jobs that have such a turn in this pane."""
    sql = (
        "SELECT id FROM open_turns JOIN jobs ON jobs.seq = open_turns.job "
        "WHERE address = ? AND outcome IS NULL"
    )
    return [id for (id,) in tx.query(sql, (address,))]


class TurnRecord(JobLink):
    """One turn's writes to its job. Each is a commit."""

    def __init__(self, ownership: Ownership, name: str, facts: Mapping[str, Any]) -> None:
        self._ownership, self._core, self._id = ownership, ownership.core, ownership.row.id
        self._name, self._facts = name, facts
        self._tag = {"seat": facts["seat"], "turn": facts["turn"]}
        self._next_beat = 0.0
        self._is_counted = self._has_cost = False
        #: The visit that the turn now belongs to. None is any, while the job is this owner's.
        self.version: int | None = None

    def begin(self, agent: BaseAgent, counted: bool) -> None:
        """Store the turn before its prompt is sent. If it is `counted`, pass the limits first."""
        label, reported = agent.label(), agent.reported_usage()

        def begin(tx: Tx) -> None:
            limits.lock(tx)
            row = changes.settled(tx, self._id)
            rules.check_held(row, "ask", self._ownership.token, self.version)
            if counted:
                limits.admit(tx, row, label, reported)
            log.add(tx, row, "turn", facts=self._facts)
            if address := self._facts["address"]:
                self._close(tx, row)
                sql = "INSERT INTO open_turns (job, seat, address) VALUES (?, ?, ?)"
                tx.execute(sql, (row.seq, self._tag["seat"], address))

        self._core.attempt(begin)
        self._is_counted = counted

    def delivered(self, report: str) -> None:
        text, facts = f"Report file: {report}", {"report": report}
        self._core.change(self._id, lambda tx, row: log.add(tx, row, "delivery", text, facts))

    def reported(self, report: Report, is_wanted: bool) -> None:
        if report.usage is not None:
            self.spend(report.usage)

        def store(tx: Tx, row: Row) -> None:
            is_ours = row.owner == self._ownership.token
            if is_wanted and is_ours and self.version in (None, row.version):
                log.add(tx, row, "report", report.text, self._tag | {"verdict": report.verdict})
            else:
                when = "as the job ended" if row.outcome else "after the job had moved on"
                log.add(tx, row, "note", f"Reported {when}:\n{transcript({self._name: report})}")
                log.add(tx, row, "fault", "its report came late", self._tag | {"reason": "stopped"})
            if is_ours:
                self._close(tx, row)
            if self._is_counted and not self._has_cost and limits.limits_money(tx):
                words = f"the {self._name} reported no cost, so the limit on money cannot count it"
                log.add(tx, row, "note", words.capitalize())
                logger.warning("%s", words)

        self._core.change(self._id, store)

    def failed(self, error: AgentError, left_by: Resumption | None) -> None:
        """Store a fault. With `left_by`, the turn stays open, to be picked up again."""
        facts = self._tag | {"reason": str(error.reason)[:200], "left_by": left_by}

        def store(tx: Tx, row: Row) -> None:
            if row.outcome or row.owner == self._ownership.token:
                log.add(tx, row, "fault", error.detail, facts)
                if left_by is None:
                    self._close(tx, row)

        self._core.change(self._id, store)

    def _close(self, tx: Tx, row: Row) -> None:
        tx.execute(
            "DELETE FROM open_turns WHERE job = ? AND seat = ?", (row.seq, self._tag["seat"])
        )

    def save(self, facts: Mapping[str, Any]) -> None:
        def save(tx: Tx, row: Row) -> None:
            rules.check_held(row, "save", self._ownership.token, None)
            log.add(tx, row, "saved", facts={"seat": self._tag["seat"], "saved": dict(facts)})

        self._core.change(self._id, save)

    def note(self, text: str) -> None:
        self._core.change(self._id, lambda tx, row: log.add(tx, row, "note", text))

    def beat(self) -> None:
        row = self._ownership.row
        heartbeat = self._core.spec(row).state(row.state).heartbeat
        if heartbeat is not None and time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + min(heartbeat / 20, 1)
            beat(self._ownership, self.version)

    def spend(self, usage: Usage) -> None:
        self._core.spend(self._id, usage)
        self._has_cost |= usage.usd is not None


def beat(ownership: Ownership, version: int | None) -> None:
    """Beat, unless the visit is over."""

    def beat(tx: Tx, row: Row) -> None:
        rules.check_held(row, "beat", ownership.token, version)
        changes.beat(tx, row)

    with suppress(InvalidTransition):
        ownership.core.change(ownership.row.id, beat)


def transcript(reports: Mapping[str, Report]) -> str:
    """Reports as people read them in a step's detail. Objections come first."""
    ordered = sorted(reports.items(), key=lambda named: named[1].verdict != "revise")
    return "\n\n".join(f"{name}: {r.verdict}\n{r.text}".rstrip() for name, r in ordered)
