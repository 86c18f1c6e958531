"""The same names, awaited. The rules are the sync code's, and the store is used off the loop."""

from mam_fsm.agents.turn import AnyAgent, AsyncAgent
from mam_fsm.aio.governor import Governor
from mam_fsm.aio.registry import Registry, Scope
from mam_fsm.aio.running import Handlers, ask, delegate, run, serve, work
from mam_fsm.running import WAIT, Step
from mam_fsm.running import AsyncVisit as Visit

__all__ = [
    "WAIT",
    "AnyAgent",
    "AsyncAgent",
    "Governor",
    "Handlers",
    "Registry",
    "Scope",
    "Step",
    "Visit",
    "ask",
    "delegate",
    "run",
    "serve",
    "work",
]
