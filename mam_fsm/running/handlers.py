"""A table's handlers: checking them against its spec, and giving them the runner's one shape."""

import inspect
import types
import typing
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import partial
from typing import Any, Literal

import attrs

from mam_fsm.errors import BadInput, MamError, SpecError
from mam_fsm.machine import Spec
from mam_fsm.registry import Registry
from mam_fsm.registry.core import Core
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Row
from mam_fsm.running.runtime import Runtime, is_coroutine_function, not_awaited
from mam_fsm.running.visit import WAIT, AsyncVisit, Visit, Waiting
from mam_fsm.running.visit_state import Step, VisitState, name_of
from mam_fsm.specs import PROVIDER_FAULTS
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
    #: The states that one call may step among. By default, only the one that it is called in.
    states: Collection[str] = ()


Actions = Mapping[str, Action | None]
#: `check_handlers` sets this to put its faults and scripted agents into every job that is run
#: under it, since a child's real agents would cost money.
stand_in: ContextVar[Callable[[Spec, Actions], Actions]] = ContextVar(
    "stand_in", default=lambda spec, actions: actions
)


class Program:
    """What runs one job of a spec. A live state that has no action is a `WAIT`."""

    def __init__(self, spec: Spec, actions: Actions) -> None:
        self.spec, actions = spec, stand_in.get()(spec, actions)
        self.actions = {s: a for s in spec.table.live if (a := actions.get(s)) is not None}
        self.waits = frozenset(spec.table.live) - self.actions.keys()

    @staticmethod
    def with_every_state(spec: Spec, actions: Actions) -> "Program":
        """Make a program, and refuse a live state that has neither a handler nor `WAIT`."""
        if missing := [state for state in spec.table.live if state not in actions]:
            raise SpecError(
                f"spec {quoted(spec.name)}: no handler for {abridged([*map(quoted, missing)])}; "
                "give each live state a function, or WAIT"
            )
        return Program(spec, actions)

    def check_stored(self, row: Row) -> None:
        """Raise if the stored job that has the caller's id is not the job that the caller means."""

    async def on_owned(self, runtime: Runtime, ownership: Ownership) -> None:
        """Called each time that the job has been taken, before any handler."""

    def obstacle(self, core: Core, row: Row) -> str | None:
        """Say why this program cannot take the unowned job now. The words follow the job's id."""
        return None


def misfit(written_for: Spec, stored: Spec) -> str | None:
    """Say why handlers that were written for one table cannot run a job that has another."""
    if not (found := _differences(written_for, stored)):
        return None
    differences = abridged(found, ", and it ")
    return (
        f"the stored spec {quoted(stored.name)} does not fit these handlers: it {differences}; "
        "finish its jobs with the program that made them, or cancel them"
    )


def _differences(written_for: Spec, stored: Spec) -> list[str]:
    ours, its = written_for.table, stored.table
    found = [f"has no state {quoted(state)}" for state in ours.live if state not in its.live]
    found += [f"also has the state {quoted(state)}" for state in its.live if state not in ours.live]
    found += [
        f"has no {quoted(event)} in {quoted(state)}"
        for state in ours.live
        for event in ours.edges[state]
        # No handler sends a provider's fault, which takes another edge where it has none.
        if state in its.live and event not in (*its.edges[state], *PROVIDER_FAULTS)
    ]
    for state in written_for.states:
        if state.each is None or state.name not in its.live:
            continue
        where = f"children in {quoted(state.name)}"
        if (child := stored.state(state.name).each) is None:
            found.append(f"has no {where}")
        else:
            found += [f"has {where} whose spec {what}" for what in _differences(state.each, child)]
    return found


def check_fit(written_for: Spec, stored: Spec) -> None:
    if stored is not written_for and (problem := misfit(written_for, stored)):
        raise SpecError(problem)


def as_actions(
    handlers: object, spec: Spec, reg: Registry, aio_reg: object = None
) -> dict[str, Action | None]:
    """Check handlers against a spec, and return each state's action, or None for a `WAIT`.

    `aio_reg` is the registry that `async def` handlers are given. Without it they are refused.
    """
    if not isinstance(handlers, Mapping):
        raise BadInput(f"handlers must be a dict keyed by state, not {handlers!r:.80}")
    actions: dict[str, Action | None] = {}
    for key, handler in handlers.items():
        states = [name_of(state) for state in (key if isinstance(key, tuple) else [key])]
        for state in states:
            if state not in spec.table.live:
                why = "has ended" if state in spec.table.states else "is no state of it"
                raise SpecError(
                    f"spec {quoted(spec.name)}: a handler is given for {quoted(state)}, which "
                    f"{why}; {suggest(state, spec.table.live)}"
                )
            if state in actions:
                raise SpecError(f"spec {quoted(spec.name)}: {quoted(state)} has two handlers")
        if handler is WAIT or not states:
            actions |= dict.fromkeys(states)
        else:
            actions |= dict.fromkeys(states, _action(states, handler, reg, aio_reg))
            _check_events(spec, states, handler)
    return actions


def _action(states: list[str], handler: Any, reg: Registry, aio_reg: object) -> Action:
    allow_async = aio_reg is not None

    async def call(runtime: Runtime, state: VisitState) -> object:
        visit = Visit(state, runtime, allow_async)
        visit.registry = reg
        if inspect.isawaitable(answer := handler(visit)):
            raise not_awaited(answer, "define the handler with `async def`, and use mam_fsm.aio")
        return answer

    async def call_async(runtime: Runtime, state: VisitState) -> object:
        visit = AsyncVisit(state, runtime, allow_async)
        visit.registry = aio_reg
        try:
            return await handler(visit)
        except ExceptionGroup as group:
            raise _fault_in(group)  # noqa: B904  (the fault keeps its own cause)

    if not callable(handler):
        raise SpecError(
            f"the handler of {quoted(states[0])} must be a function of a Visit, or WAIT, "
            f"not {handler!r:.80}"
        )
    if not is_coroutine_function(handler):
        return Action(call, blocks=True, states=states)
    if not allow_async:
        raise BadInput(
            f"the handler of {quoted(states[0])} is asynchronous; use mam_fsm.aio, "
            "and if it is a child's, make its parent's handler `async def` too"
        )
    return Action(call_async, states=states)


def _fault_in(error: Exception) -> Exception:
    """A `TaskGroup` wraps its tasks' errors. The library's own keep their meaning, as a pause."""
    if isinstance(error, ExceptionGroup):
        faults = [*map(_fault_in, error.exceptions)]
        if all(isinstance(fault, MamError) for fault in faults):
            return faults[0]
    return error


def _check_events(spec: Spec, states: list[str], handler: Callable[..., Any]) -> None:
    allowed = list(dict.fromkeys(event for state in states for event in spec.events(state)))
    for event in _events_in(_return_type(handler)):
        if event not in allowed and event != "cancel":
            raise SpecError(
                f"spec {quoted(spec.name)}: the handler of {quoted(states[0])} can return "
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
        yield from (name_of(value) for value in typing.get_args(hint) if value is not None)
    elif origin in (typing.Union, types.UnionType, typing.Annotated):
        for member in typing.get_args(hint):
            yield from _events_in(member)
    elif isinstance(hint, type) and issubclass(hint, Enum):
        yield from map(name_of, hint)
    elif hasattr(hint, "__value__"):  # a `type` statement's alias
        yield from _events_in(hint.__value__)
