"""A table's handlers: checking them against its spec, and giving them the runner's one shape."""

import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, Literal

import attrs

from mam_fsm.errors import BadInput, SpecError
from mam_fsm.machine import Spec
from mam_fsm.registry import Transition
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import Row
from mam_fsm.running.runtime import Runtime, is_coroutine_function, not_awaited
from mam_fsm.running.visit import WAIT, AsyncVisit, Step, Visit, VisitState, Waiting
from mam_fsm.text import abridged, quoted, suggest

Answer = str | Enum | Step | None
Handler = Callable[[Visit], Answer]
AsyncHandler = Callable[[AsyncVisit], Awaitable[Answer]]
Handlers = Mapping[Any, Handler | Waiting]


@attrs.frozen
class Action:
    """A handler as the runner calls it. It returns an `Answer`, or a finished `Message`."""

    call: Callable[[Runtime, VisitState], Awaitable[object]]
    #: Whether it needs a thread.
    blocks: bool = False
    #: Whether its exception is raised to the caller too, after it has ended the job.
    raises: bool = False


class Program:
    """What runs one job of a spec. A live state that has no action is a `WAIT`."""

    def __init__(self, spec: Spec, actions: Mapping[str, Action | None]) -> None:
        self.spec = spec
        self.actions = {s: a for s in spec.table.live if (a := actions.get(s)) is not None}
        self.waits = frozenset(spec.table.live) - self.actions.keys()

    @staticmethod
    def with_every_state(spec: Spec, actions: Mapping[str, Action | None]) -> "Program":
        """Make a program, and refuse a live state that has neither a handler nor `WAIT`."""
        if missing := [state for state in spec.table.live if state not in actions]:
            raise SpecError(
                f"spec {quoted(spec.name)}: no handler for {abridged([*map(quoted, missing)])}; "
                "give each live state a function, or WAIT"
            )
        return Program(spec, actions)

    def check_stored(self, row: Row) -> None:
        """Raise if the stored job that has the caller's id is not the job that the caller means."""

    def obstacle(self, core: Core, row: Row) -> str | None:
        """Say why this program cannot take the unowned job now. The words follow the job's id."""
        return None

    async def moved(self, runtime: Runtime, row: Row, step: Transition | None) -> None:
        """Called between visits. Stop whatever the last one left running that is not wanted."""

    async def close(self, runtime: Runtime) -> None:
        """Called before the job is let go, for whatever reason."""


def as_actions(
    handlers: object, spec: Spec | None, *, allow_async: bool
) -> dict[str, Action | None]:
    """Return each state's action, or None for a `WAIT`. With `spec`, refuse keys that it lacks."""
    if not isinstance(handlers, Mapping):
        raise BadInput(f"handlers must be a dict keyed by state, not {handlers!r:.80}")
    actions: dict[str, Action | None] = {}
    for key, handler in handlers.items():
        state = _name_of(key)
        if spec is not None and state not in spec.table.live:
            why = "has ended" if state in spec.table.states else "is no state of it"
            raise SpecError(
                f"spec {quoted(spec.name)}: a handler is given for {quoted(state)}, which {why}; "
                f"{suggest(state, spec.table.live)}"
            )
        if handler is not WAIT and not callable(handler):
            raise SpecError(
                f"the handler of {quoted(state)} must be a function of a Visit, or WAIT, "
                f"not {handler!r:.80}"
            )
        actions[state] = _action(state, handler, allow_async)
        if spec is not None and handler is not WAIT:
            _check_events(spec, state, handler)
    return actions


def event_of(answer: object) -> object:
    return _name_of(answer) if isinstance(answer, Enum) else answer


def _name_of(value: Any) -> str:
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    return typing.cast(str, value)


def _action(state: str, handler: Callable[..., Any] | Waiting, allow_async: bool) -> Action | None:
    if handler is WAIT:
        return None
    if not is_coroutine_function(handler):
        return Action(partial(_call, handler, allow_async), blocks=True)
    if not allow_async:
        raise BadInput(f"the handler of {quoted(state)} is asynchronous; use mam_fsm.aio")
    return Action(lambda runtime, visit: handler(AsyncVisit(visit, runtime, allow_async)))


async def _call(handler: Handler, allow_async: bool, runtime: Runtime, visit: VisitState) -> object:
    answer = handler(Visit(visit, runtime, allow_async))
    if inspect.isawaitable(answer):
        raise not_awaited(answer, "define the handler with `async def`, and use mam_fsm.aio")
    return answer


def _check_events(spec: Spec, state: str, handler: Callable[..., Any]) -> None:
    allowed = spec.events(state)
    for event in _events_in(_return_type(handler)):
        if event not in allowed and event != "cancel":
            raise SpecError(
                f"spec {quoted(spec.name)}: the handler of {quoted(state)} can return "
                f"{quoted(event)}, which that state has no edge for; {suggest(event, allowed)}"
            )


def _return_type(handler: Callable[..., Any]) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    function = inspect.unwrap(handler if inspect.isroutine(handler) else type(handler).__call__)
    hint = getattr(function, "__annotations__", {}).get("return")
    if isinstance(hint, str):
        # Only this one hint is evaluated: the others may name what is imported for type checkers.
        with suppress(NameError, SyntaxError, AttributeError, TypeError):
            alone = types.SimpleNamespace(__annotations__={"return": hint})
            names = {"Step": Step, "Literal": Literal} | getattr(function, "__globals__", {})
            return typing.get_type_hints(alone, names)["return"]
    return hint


def _events_in(hint: object) -> Iterator[str]:
    origin = typing.get_origin(hint)
    if origin is Literal:
        yield from (_name_of(value) for value in typing.get_args(hint) if value is not None)
    elif origin in (typing.Union, types.UnionType, typing.Annotated):
        for member in typing.get_args(hint):
            yield from _events_in(member)
    elif isinstance(hint, type) and issubclass(hint, Enum):
        yield from map(_name_of, hint)
    elif hasattr(hint, "__value__"):  # a `type` statement's alias
        yield from _events_in(hint.__value__)
