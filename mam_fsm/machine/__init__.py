"""Machines as data: what a spec is, and where a run stands in one. No I/O and no clock."""

from mam_fsm.machine.parts import Edge, Group, Position, Require, State
from mam_fsm.machine.spec import Spec

__all__ = ["Edge", "Group", "Position", "Require", "Spec", "State"]
