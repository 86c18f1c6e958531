"""State machines for coding-agent jobs. Every job ends, and says why."""

import importlib
import logging
from typing import TYPE_CHECKING

# Names load on first use, so that a program pays only for the layers that it needs.
_HOMES = {
    "errors": (
        "AgentError BadInput InvalidTransition JobExists JobFinished JobNotFound JobOwned "
        "MamError RegistryBusy RegistryError RegistryReplaced SpecError StaleVersion WaitTimeout"
    ),
    "machine": "Edge Group Position Spec State",
    "machine.verifier": "Proof Violation verify",
    "machine.diagrams": "diagram",
    "usage": "Usage",
    "specs": "JobEvent JobState job_lifecycle unattended_lifecycle",
    "registry": "Clock Entry Job JobAbandoned JobFailed Limits Note Registry Scope Transition",
    "agents.turn": "Agent AgentLike BaseAgent Report Turn",
    "agents.command": "CommandAgent",
    "agents.headless": "HeadlessAgent",
    "agents.profile": "Profile",
    "agents.screen": "Reading",
    "agents.tmux": "TmuxAgent",
    "running.visit": "WAIT Step Visit",
    "running.run": "Handlers run",
    "running.serve": "serve",
    "delegation": "Brief ask delegate",
    "governor": (
        "Budget Decision Governor Pickup Policy Status candidate_from evaluate_spawn pickup_once"
    ),
}

__all__ = [
    "WAIT",
    "Agent",
    "AgentError",
    "AgentLike",
    "BadInput",
    "BaseAgent",
    "Brief",
    "Budget",
    "Clock",
    "CommandAgent",
    "Decision",
    "Edge",
    "Entry",
    "Governor",
    "Group",
    "Handlers",
    "HeadlessAgent",
    "InvalidTransition",
    "Job",
    "JobAbandoned",
    "JobEvent",
    "JobExists",
    "JobFailed",
    "JobFinished",
    "JobNotFound",
    "JobOwned",
    "JobState",
    "Limits",
    "MamError",
    "Note",
    "Pickup",
    "Policy",
    "Position",
    "Profile",
    "Proof",
    "Reading",
    "Registry",
    "RegistryBusy",
    "RegistryError",
    "RegistryReplaced",
    "Report",
    "Scope",
    "Spec",
    "SpecError",
    "StaleVersion",
    "State",
    "Status",
    "Step",
    "TmuxAgent",
    "Transition",
    "Turn",
    "Usage",
    "Violation",
    "Visit",
    "WaitTimeout",
    "ask",
    "candidate_from",
    "delegate",
    "diagram",
    "evaluate_spawn",
    "job_lifecycle",
    "pickup_once",
    "run",
    "serve",
    "unattended_lifecycle",
    "verify",
]

if TYPE_CHECKING:
    from mam_fsm.agents.command import CommandAgent
    from mam_fsm.agents.headless import HeadlessAgent
    from mam_fsm.agents.profile import Profile
    from mam_fsm.agents.screen import Reading
    from mam_fsm.agents.tmux import TmuxAgent
    from mam_fsm.agents.turn import Agent, AgentLike, BaseAgent, Report, Turn
    from mam_fsm.delegation import Brief, ask, delegate
    from mam_fsm.errors import (
        AgentError,
        BadInput,
        InvalidTransition,
        JobExists,
        JobFinished,
        JobNotFound,
        JobOwned,
        MamError,
        RegistryBusy,
        RegistryError,
        RegistryReplaced,
        SpecError,
        StaleVersion,
        WaitTimeout,
    )
    from mam_fsm.governor import (
        Budget,
        Decision,
        Governor,
        Pickup,
        Policy,
        Status,
        candidate_from,
        evaluate_spawn,
        pickup_once,
    )
    from mam_fsm.machine import Edge, Group, Position, Spec, State
    from mam_fsm.machine.diagrams import diagram
    from mam_fsm.machine.verifier import Proof, Violation, verify
    from mam_fsm.registry import (
        Clock,
        Entry,
        Job,
        JobAbandoned,
        JobFailed,
        Limits,
        Note,
        Registry,
        Scope,
        Transition,
    )
    from mam_fsm.running.run import Handlers, run
    from mam_fsm.running.serve import serve
    from mam_fsm.running.visit import WAIT, Step, Visit
    from mam_fsm.specs import JobEvent, JobState, job_lifecycle, unattended_lifecycle
    from mam_fsm.usage import Usage
else:

    def __getattr__(name):
        if name in ("aio", "testing"):
            return importlib.import_module(f"mam_fsm.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"mam_fsm.{home}"), name)
                return value
        raise AttributeError(f"module 'mam_fsm' has no attribute {name!r}")

    def __dir__():
        return __all__


logging.getLogger("mam_fsm").addHandler(logging.NullHandler())
