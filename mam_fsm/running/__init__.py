"""Running a table: a handler for each state, and agents' turns inside their visits."""

from mam_fsm.running.visit import WAIT, AsyncVisit, Visit
from mam_fsm.running.visit_state import AgentFailed, Step

__all__ = ["WAIT", "AgentFailed", "AsyncVisit", "Step", "Visit"]
