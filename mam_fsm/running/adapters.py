"""Whatever can stand as an agent, given the one shape that a turn needs."""

import dis
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType

from mam_fsm.agents.turn import Agent, BaseAgent, Report, Turn
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.running.runtime import is_coroutine_function

_DEFAULTS = BaseAgent()


class FunctionAgent(BaseAgent):
    def __init__(self, function: Callable[[Turn], Report]) -> None:
        self.function = function

    def label(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    def deliver(self, turn: Turn) -> None:
        """A function gets its prompt when it is called."""

    def collect(self, turn: Turn) -> Report:
        if turn.stop.is_set():
            raise AgentError("agent_failed", "it was stopped before it began")
        return self.function(turn)


def as_agent(agent: object, *, allow_async: bool) -> Agent:
    if isinstance(agent, type) or not (isinstance(agent, Agent) or callable(agent)):
        raise BadInput(
            f"{agent!r} is not an agent; give a HeadlessAgent, a TmuxAgent, a CommandAgent, "
            "a function of a Turn, or an object with deliver and collect"
        )
    shaped = agent if isinstance(agent, Agent) else FunctionAgent(agent)
    if not allow_async and any(map(is_coroutine_function, _own_code(shaped))):
        raise BadInput(f"{agent!r} is asynchronous; use it through mam_fsm.aio")
    return shaped


def fingerprint(agent: object, depth: int = 0) -> object:
    """Return what tells an agent from others with its label, and is the same in every process.

    That is a function's code and the values that it closes over, and an object's public text.
    Values that change as an agent works are left out: lists, and the numbers in objects and dicts.
    """
    parts: list[object] = []
    if isinstance(agent, str | bytes | Path | int | float):
        return agent
    if depth > 4:
        return None
    if isinstance(agent, tuple):
        parts = [*agent]
    elif isinstance(agent, dict):
        # A copy of the environment has values that differ in each process.
        inherited = os.environ.items() if agent.keys() >= os.environ.keys() else ()
        texts = (item for item in agent.items() if isinstance(item[1], str | Path))
        parts = [item for item in texts if item not in inherited]
    elif isinstance(agent, partial):
        parts = [agent.func, agent.args, *agent.keywords.items()]
    elif isinstance(agent, MethodType):
        parts = [agent.__func__, agent.__self__]
    elif isinstance(agent, FunctionAgent):
        parts = [agent.function]
    elif isinstance(agent, FunctionType):
        code = agent.__code__
        assigned = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF"}
        parts = [code.co_code, code.co_names, code.co_consts, agent.__defaults__]
        for name, cell in zip(code.co_freevars, agent.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                parts += [] if name in assigned else [cell.cell_contents]
    elif isinstance(agent, Agent) or not type(agent).__module__.startswith("mam_fsm."):
        # Our other objects, such as a `Job`, change with each owner.
        slots = [name for kind in type(agent).__mro__ for name in vars(kind).get("__slots__", ())]
        names = [name for name in (*getattr(agent, "__dict__", ()), *slots) if name[:1] != "_"]
        public = (getattr(agent, name, None) for name in names)
        parts = [value for value in public if isinstance(value, str | Path | tuple | dict)]
    return [fingerprint(part, depth + 1) for part in parts]


def _own_code(agent: Agent) -> tuple[object, ...]:
    return (agent.function,) if isinstance(agent, FunctionAgent) else (agent.deliver, agent.collect)


def is_async(agent: Agent) -> bool:
    return any(map(is_coroutine_function, _own_code(agent)))


def blocks(agent: Agent) -> bool:
    """Say whether any part of the agent's turn could block, so that it needs a thread."""
    kind = type(as_base_agent(agent))
    may_wait = (kind.reserve, kind.reserve_turn) != (BaseAgent.reserve, BaseAgent.reserve_turn)
    return may_wait or not all(map(is_coroutine_function, _own_code(agent)))


def as_base_agent(agent: Agent) -> BaseAgent:
    """The optional side of an agent, or the defaults if it has none."""
    return agent if isinstance(agent, BaseAgent) else _DEFAULTS
