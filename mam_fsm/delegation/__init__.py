"""The standard handlers: a worker, a validator and reviewers, on any table with their events."""

from mam_fsm.delegation.asking import ask
from mam_fsm.delegation.briefs import Brief
from mam_fsm.delegation.delegating import delegate
from mam_fsm.delegation.working import work

__all__ = ["Brief", "ask", "delegate", "work"]
