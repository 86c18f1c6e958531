"""What a registry keeps of agents' turns, and what a later turn learns from that."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mam_fsm.agents.turn import BaseAgent, JobLink, Report, Resumption
from mam_fsm.errors import AgentError
from mam_fsm.registry import Entry, limits, log, turns
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.turns import TurnRef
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


class TurnRecord(JobLink):
    """One turn's writes to its job. Each is a commit."""

    def __init__(self, ownership: Ownership, name: str, facts: Mapping[str, Any]) -> None:
        self._ownership, self._core, self._id = ownership, ownership.core, ownership.row.id
        self._name, self._facts = name, facts
        self._next_beat = 0.0
        self._is_counted = self._has_usage = self._has_cost = False
        #: The job's version in the visit that now wants the turn. None is any visit.
        self.version: int | None = None

    @property
    def _ref(self) -> TurnRef:
        seat, turn = self._facts["seat"], self._facts["turn"]
        return TurnRef(self._id, self._ownership.token, self.version, seat, turn)

    def begin(self, agent: BaseAgent, is_counted: bool) -> None:
        """Store the turn before its prompt is sent. If it `is_counted`, pass the limits first."""
        counted = (agent.label(), agent.reported_usage()) if is_counted else None
        self._core.attempt(turns.begin, self._ref, self._facts, counted)
        self._is_counted = is_counted

    def delivered(self, report: str) -> None:
        text = f"Report file: {report}"
        self._core.change(self._id, log.add, "delivery", text, {"report": report})

    def reported(self, report: Report, is_wanted: bool) -> None:
        if report.usage is not None:
            self.spend(report.usage)
        self._core.change(
            self._id,
            turns.add_report,
            self._ref,
            report.verdict,
            report.text,
            is_wanted=is_wanted,
            as_note=transcript({self._name: report}),
        )
        if self._is_counted and not self._has_cost and self._core.read(limits.limits_money):
            words = f"the {self._name} reported no cost, so the limit on money cannot count it"
            self.note(words.capitalize())
            logger.warning("%s", words)

    def failed(self, error: AgentError, left_by: Resumption | None) -> None:
        """Store a fault. With `left_by`, the turn stays open, to be picked up again."""
        reason = str(error.reason)[:200]
        self._core.change(self._id, turns.add_fault, self._ref, reason, error.detail, left_by)

    def save(self, facts: Mapping[str, Any]) -> None:
        self._core.change(self._id, turns.save, self._ref, facts)

    def note(self, text: str) -> None:
        self._core.change(self._id, log.add, "note", text)

    def beat(self) -> None:
        row = self._ownership.row
        heartbeat = self._core.spec(row).state(row.state).heartbeat
        if heartbeat is not None and time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + min(heartbeat / 20, 1)
            self._ownership.beat(self.version)

    def spend(self, usage: Usage) -> None:
        self._core.spend(self._id, usage, int(self._is_counted and not self._has_usage))
        self._has_usage = True
        self._has_cost |= usage.usd is not None


def transcript(reports: Mapping[str, Report]) -> str:
    """Reports as people read them in a step's detail. Objections come first."""
    ordered = sorted(reports.items(), key=lambda named: named[1].verdict != "revise")
    return "\n\n".join(f"{name}: {r.verdict}\n{r.text}".rstrip() for name, r in ordered)
