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
    "machine": "Edge Group Position Require Spec State",
    "machine.verifier": "Proof Violation",
    "machine.spec": "diagram verify",
    "usage": "Usage",
    "specs": "JobEvent JobState job_lifecycle unattended_lifecycle",
    "registry": "Clock Entry Job JobAbandoned JobFailed Limits Note Registry Scope Transition",
    "agents.turn": "Agent AgentLike BaseAgent Report Turn",
    "agents.subprocess_agents": "CommandAgent HeadlessAgent",
    "agents.verdicts": "read_verdict",
    "agents.profile": "Profile",
    "agents.screen": "Reading",
    "agents.tmux": "TmuxAgent",
    "running": "WAIT AgentFailed Step Visit",
    "running.handlers": "Handlers",
    "running.run": "run",
    "running.serve": "serve",
    "agents.validator": "Validator",
    "worktrees": "Worktrees",
    "delegation": "Brief ask delegate work",
    "governor": (
        "Budget Decision Governor Pickup Policy Status candidate_from evaluate_spawn pickup_once"
    ),
}

if TYPE_CHECKING:
    # For type checkers and editors, which take `X as X` to mean that X is public.
    from mam_fsm.agents.profile import Profile as Profile
    from mam_fsm.agents.screen import Reading as Reading
    from mam_fsm.agents.subprocess_agents import CommandAgent as CommandAgent
    from mam_fsm.agents.subprocess_agents import HeadlessAgent as HeadlessAgent
    from mam_fsm.agents.tmux import TmuxAgent as TmuxAgent
    from mam_fsm.agents.turn import Agent as Agent
    from mam_fsm.agents.turn import AgentLike as AgentLike
    from mam_fsm.agents.turn import BaseAgent as BaseAgent
    from mam_fsm.agents.turn import Report as Report
    from mam_fsm.agents.turn import Turn as Turn
    from mam_fsm.agents.validator import Validator as Validator
    from mam_fsm.agents.verdicts import read_verdict as read_verdict
    from mam_fsm.delegation import Brief as Brief
    from mam_fsm.delegation import ask as ask
    from mam_fsm.delegation import delegate as delegate
    from mam_fsm.delegation import work as work
    from mam_fsm.errors import AgentError as AgentError
    from mam_fsm.errors import BadInput as BadInput
    from mam_fsm.errors import InvalidTransition as InvalidTransition
    from mam_fsm.errors import JobExists as JobExists
    from mam_fsm.errors import JobFinished as JobFinished
    from mam_fsm.errors import JobNotFound as JobNotFound
    from mam_fsm.errors import JobOwned as JobOwned
    from mam_fsm.errors import MamError as MamError
    from mam_fsm.errors import RegistryBusy as RegistryBusy
    from mam_fsm.errors import RegistryError as RegistryError
    from mam_fsm.errors import RegistryReplaced as RegistryReplaced
    from mam_fsm.errors import SpecError as SpecError
    from mam_fsm.errors import StaleVersion as StaleVersion
    from mam_fsm.errors import WaitTimeout as WaitTimeout
    from mam_fsm.governor import Budget as Budget
    from mam_fsm.governor import Decision as Decision
    from mam_fsm.governor import Governor as Governor
    from mam_fsm.governor import Pickup as Pickup
    from mam_fsm.governor import Policy as Policy
    from mam_fsm.governor import Status as Status
    from mam_fsm.governor import candidate_from as candidate_from
    from mam_fsm.governor import evaluate_spawn as evaluate_spawn
    from mam_fsm.governor import pickup_once as pickup_once
    from mam_fsm.machine import Edge as Edge
    from mam_fsm.machine import Group as Group
    from mam_fsm.machine import Position as Position
    from mam_fsm.machine import Require as Require
    from mam_fsm.machine import Spec as Spec
    from mam_fsm.machine import State as State
    from mam_fsm.machine.spec import diagram as diagram
    from mam_fsm.machine.spec import verify as verify
    from mam_fsm.machine.verifier import Proof as Proof
    from mam_fsm.machine.verifier import Violation as Violation
    from mam_fsm.registry import Clock as Clock
    from mam_fsm.registry import Entry as Entry
    from mam_fsm.registry import Job as Job
    from mam_fsm.registry import JobAbandoned as JobAbandoned
    from mam_fsm.registry import JobFailed as JobFailed
    from mam_fsm.registry import Limits as Limits
    from mam_fsm.registry import Note as Note
    from mam_fsm.registry import Registry as Registry
    from mam_fsm.registry import Scope as Scope
    from mam_fsm.registry import Transition as Transition
    from mam_fsm.running import WAIT as WAIT
    from mam_fsm.running import AgentFailed as AgentFailed
    from mam_fsm.running import Step as Step
    from mam_fsm.running import Visit as Visit
    from mam_fsm.running.handlers import Handlers as Handlers
    from mam_fsm.running.run import run as run
    from mam_fsm.running.serve import serve as serve
    from mam_fsm.specs import JobEvent as JobEvent
    from mam_fsm.specs import JobState as JobState
    from mam_fsm.specs import job_lifecycle as job_lifecycle
    from mam_fsm.specs import unattended_lifecycle as unattended_lifecycle
    from mam_fsm.usage import Usage as Usage
    from mam_fsm.worktrees import Worktrees as Worktrees
else:
    __all__ = [name for names in _HOMES.values() for name in names.split()]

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
