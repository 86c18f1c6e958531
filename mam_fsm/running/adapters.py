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
#: A client's other attributes, such as its token or its last answer, may change as it works.
_NAMING = ("model", "model_name", "name", "instructions", "system_prompt")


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
        parts = [item for item in agent.items() if isinstance(item[1], str | Path)]
        inherited = {*parts} & {*os.environ.items()}
        if len(inherited) > len(os.environ) / 2:  # a copy of it differs in each process
            parts = [item for item in parts if item not in inherited]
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
    else:
        public = _public_attributes(agent)
        if callable(agent) or isinstance(agent, Agent):
            parts = [v for v in public.values() if isinstance(v, str | Path | tuple | dict)]
        else:
            parts = _names_of(agent)
        parts += [name for inner in public.values() for name in _names_of(inner)]
    return [fingerprint(part, depth + 1) for part in parts]


def _public_attributes(value: object) -> dict[str, object]:
    with suppress(Exception):  # a proxy may raise anything until it is bound
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        names = (*getattr(value, "__dict__", ()), *slots)
        return {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    return {}


def _names_of(helper: object) -> list[object]:
    """Return the text that names an object which an agent uses, such as a client's model."""
    found = (text for name, text in _public_attributes(helper).items() if name in _NAMING)
    return [text for text in found if isinstance(text, str)]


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
