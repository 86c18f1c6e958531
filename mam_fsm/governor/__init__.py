"""The spawn governor: six gates that decide which results may spawn, in a registry or on files."""

from mam_fsm.governor.candidates import candidate_from
from mam_fsm.governor.decisions import Decision
from mam_fsm.governor.in_registry import Governor, Status
from mam_fsm.governor.on_files import evaluate_spawn
from mam_fsm.governor.pickup import Pickup, pickup_once
from mam_fsm.governor.policy import Policy
from mam_fsm.machine.gates import Budget

__all__ = [
    "Budget",
    "Decision",
    "Governor",
    "Pickup",
    "Policy",
    "Status",
    "candidate_from",
    "evaluate_spawn",
    "pickup_once",
]
