"""Faults placed at points in a run, and the record of what a run did with them."""

from collections.abc import Collection
from typing import NamedTuple

import attrs

from mam_fsm.agents.turn import VERDICTS
from mam_fsm.errors import BadInput
from mam_fsm.registry import Job, Transition
from mam_fsm.testing.agent import FAULTS

STORE_FAULT = "store_failed"
KINDS = {**FAULTS, STORE_FAULT: "the registry cannot be written"}


class Point(NamedTuple):
    """A place where a fault can strike: the nth worker's turn, reviewer's turn or `send`."""

    where: str
    nth: int

    def __str__(self) -> str:
        return f"send {self.nth}" if self.where == "send" else f"{self.where} turn {self.nth}"


def tell(kind: str, where: str) -> str:
    if kind in ("yes", "no"):
        return f'the agent says "{VERDICTS[where][kind == "no"]}"'
    return KINDS[kind]


@attrs.frozen
class Fault:
    point: Point
    kind: str
    #: Whether it strikes again at every later point of its sort.
    lasting: bool = False

    def strikes(self, point: Point) -> bool:
        if self.lasting and point.where == self.point.where:
            return point.nth >= self.point.nth
        return point == self.point

    def __str__(self) -> str:
        when = f"from {self.point} on" if self.lasting else f"at {self.point}"
        return f"{when}, {tell(self.kind, self.point.where)}"


Plan = tuple[Fault, ...]


@attrs.frozen
class Reached:
    """A point that a run reached, and what it met there: a fault's kind, or "yes"."""

    point: Point
    kind: str
    job_id: str
    #: The registry's cursor just before, which places it among the transitions.
    cursor: int


@attrs.define
class Run:
    """One run of a loop, as it stood when the loop returned."""

    plan: Plan
    reached: list[Reached] = attrs.Factory(list)
    jobs: list[Job] = attrs.Factory(list)
    transitions: list[Transition] = attrs.Factory(list)
    #: The jobs that were handed on by `release`.
    released: set[str] = attrs.Factory(set)
    error: BaseException | None = None
    #: Why the loop had to be stopped, if it did.
    stopped: str | None = None
    #: A job that the loop waited for while nothing could move it.
    awaited: Job | None = None
    #: Whether it asked for the report of a turn that was never delivered.
    collected_undelivered: bool = False


def allowed(faults: Collection[str], without: Collection[str]) -> list[str]:
    """Return the faults that are not left out, and refuse a name that is none of them."""
    left_out = [without] if isinstance(without, str) else list(without)
    for name in left_out:
        if name not in faults:
            raise BadInput(f"{name!r} is not a fault; the faults are: {', '.join(faults)}")
    return [name for name in faults if name not in left_out]
