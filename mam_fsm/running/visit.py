"""A visit: one call of a handler, and all that the handler may do during it."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, Final, TypeVar, Unpack, cast, overload

from mam_fsm.agents.turn import AgentLike, AnyAgent, Report, Role
from mam_fsm.errors import BadInput
from mam_fsm.registry import Entry, Job, Registry, Transition, log
from mam_fsm.running.runtime import Runtime, drive, is_coroutine_function
from mam_fsm.running.visit_state import AskOptions, Step, VisitState, as_message
from mam_fsm.usage import Usage

T = TypeVar("T")


class Waiting(Enum):
    WAIT = "WAIT"

    def __repr__(self) -> str:
        return "WAIT"


#: In place of a handler: a clock, or someone else, moves the job on.
WAIT: Final = Waiting.WAIT


class _BaseVisit:
    def __init__(self, state: VisitState, runtime: Runtime, allow_async: bool) -> None:
        self._state, self._runtime, self._allow_async = state, runtime, allow_async

    @property
    def job(self) -> Job:
        """The job, as it entered the state."""
        return self._state.job

    @property
    def state(self) -> str:
        """The state that the job is in."""
        return self._state.row.state

    @property
    def events(self) -> tuple[str, ...]:
        """The events that this state has an edge for."""
        return tuple(self._state.events)

    @property
    def number(self) -> int:
        """The visits to this state so far, from 1, whoever ran them. A takeover adds none."""
        return self._state.number

    @property
    def entered_by(self) -> Transition | None:
        """The step that brought the job to this state. None at the job's start."""
        return self._state.entered_by

    @property
    def stop(self) -> threading.Event:
        """Set once the visit is over, as when a clock or someone else has moved the job."""
        return self._state.stop

    @property
    def folder(self) -> Path | None:
        """Where this visit's agents run, once `Worktrees` has given it a folder."""
        return self._state.folder

    def __repr__(self) -> str:
        return f"<Visit {self.number} of job {self._state.row.id} to {self.state}>"

    async def _ask_all(
        self, agents: object, prompt: Any, role: Role, returns: object, options: AskOptions
    ) -> dict[str, Any]:
        if not isinstance(agents, Mapping):
            raise BadInput(f"agents must be a dict of agents by name, not {agents!r:.80}")
        state, runtime = self._state, self._runtime
        return await state.ask(runtime, agents, prompt, role, self._allow_async, returns, **options)

    def _log(self) -> list[Entry]:
        return self._state.ownership.core.read(log.entries, self._state.row)

    def _beat(self) -> None:
        if not self.stop.is_set():
            self._state.ownership.beat(self._state.version)

    def _spend(self, usage: Usage) -> None:
        self._state.ownership.core.spend(self._state.row.id, usage)


class Visit(_BaseVisit):
    """What a handler is given. It can act on the job only until the job has moved on.

    A handler is *resumed* if its owner's death, or a pause for a limit, cut it short, and only
    clocks and takeovers have moved the job since. Then `ask` and `once` return what they stored.
    """

    #: The job's registry.
    registry: Registry

    @overload
    def ask(
        self,
        agent: AgentLike,
        prompt: str,
        role: Role = ...,
        *,
        returns: None = None,
        **options: Unpack[AskOptions],
    ) -> Report: ...
    @overload
    def ask(
        self,
        agent: AgentLike,
        prompt: str,
        role: Role = ...,
        *,
        returns: type[T],
        **options: Unpack[AskOptions],
    ) -> T: ...
    @overload
    def ask(
        self,
        agent: AgentLike,
        prompt: str,
        role: Role = ...,
        *,
        returns: object,
        **options: Unpack[AskOptions],
    ) -> Any: ...
    def ask(
        self,
        agent: AgentLike,
        prompt: str,
        role: Role = "worker",
        *,
        returns: object = None,
        **options: Unpack[AskOptions],
    ) -> Any:
        """Give an agent one turn, and return its report, or with `returns` its answer as that type.

        A fault, a worker's `failed` included, raises `AgentError`. Once the visit is over, the
        agent is interrupted and `InvalidTransition` is raised.

        Args:
            agent: Who is asked.
            prompt: What it is asked.
            role: "worker", who says done or failed, or "reviewer", who says approve or revise.
            returns: A type that pydantic's `TypeAdapter` takes. The agent answers with its JSON.
            session: Turns that name one session share a conversation, in any state.
            key: What a resumed handler knows this request by, if its prompt can differ by then.
            round: The turn's `round`; by default the visit's `number`.
            folder: Where the work is. An agent with no folder of its own runs there.
            on_free: An event or a `Step` to send once no other job has the agent.
            on_delivered: One to send once the agent has the prompt. Each of these two is sent only
                if the state has an edge for it.
        """
        return drive(self._ask_all({role: agent}, prompt, role, returns, options))[role]

    @overload
    def ask_all(
        self,
        agents: Mapping[str, AgentLike],
        prompt: str | Mapping[str, str],
        role: Role = ...,
        *,
        returns: None = None,
        **options: Unpack[AskOptions],
    ) -> dict[str, Report]: ...
    @overload
    def ask_all(
        self,
        agents: Mapping[str, AgentLike],
        prompt: str | Mapping[str, str],
        role: Role = ...,
        *,
        returns: type[T],
        **options: Unpack[AskOptions],
    ) -> dict[str, T]: ...
    @overload
    def ask_all(
        self,
        agents: Mapping[str, AgentLike],
        prompt: str | Mapping[str, str],
        role: Role = ...,
        *,
        returns: object,
        **options: Unpack[AskOptions],
    ) -> dict[str, Any]: ...
    def ask_all(
        self,
        agents: Mapping[str, AgentLike],
        prompt: str | Mapping[str, str],
        role: Role = "worker",
        *,
        returns: object = None,
        **options: Unpack[AskOptions],
    ) -> dict[str, Any]:
        """`ask` several `agents` at once, and return their answers by name. A fault stops all.

        `prompt` is for all of them, or is a dict with one for each name.
        """
        return drive(self._ask_all(agents, prompt, role, returns, options))

    def once(self, name: str, function: Callable[[], T]) -> T:
        """Call `function`, and store its result, which must be JSON, under `name`.

        A resumed handler gets the stored result. A death inside `function` calls it again.
        """

        async def call() -> T:
            return await self._runtime.resolve(function())

        return cast(T, drive(self._state.once(self._runtime, name, call)))

    def each(
        self,
        items: Iterable[Mapping[str, object]],
        handlers: Mapping[Any, Any],
        *,
        concurrency: int = 3,
        first: bool = False,
    ) -> list[Job]:
        """Run a child for each item, and return the ended children in the items' order.

        The children's spec is the state's `each`. A resumed handler finds the same children, and
        leaving the state cancels the live ones.

        Args:
            items: Each child's `data`. More than the state's `most` is the fault `over_budget`.
            handlers: The children's handlers, as for `run`.
            concurrency: The most children that are live at once.
            first: Let the first success cancel the live children, and start no more.
        """
        return drive(
            self._state.each(
                self._runtime,
                (self.registry, None),
                items,
                handlers,
                concurrency=concurrency,
                first=first,
            )
        )

    def send(self, event: str | Enum | Step) -> Job:
        """Take a step now. If it leads to another of this handler's states, the visit goes on."""
        self._state.send(as_message(event))
        return self.job

    def log(self) -> list[Entry]:
        """Return all that has happened to the job, as `Registry.log` does."""
        return self._log()

    def beat(self) -> None:
        """Show that work goes on. After the visit it does nothing."""
        self._beat()

    def spend(self, usage: Usage) -> None:
        """Count the tokens and money in `usage` against the job, even after the visit."""
        self._spend(usage)


class AsyncVisit(_BaseVisit):
    """`mam_fsm.Visit`, awaited: what an `async def` handler is given."""

    #: The job's `aio.Registry`.
    registry: Any

    @overload
    async def ask(
        self,
        agent: AnyAgent,
        prompt: str,
        role: Role = ...,
        *,
        returns: None = None,
        **options: Unpack[AskOptions],
    ) -> Report: ...
    @overload
    async def ask(
        self,
        agent: AnyAgent,
        prompt: str,
        role: Role = ...,
        *,
        returns: type[T],
        **options: Unpack[AskOptions],
    ) -> T: ...
    @overload
    async def ask(
        self,
        agent: AnyAgent,
        prompt: str,
        role: Role = ...,
        *,
        returns: object,
        **options: Unpack[AskOptions],
    ) -> Any: ...
    async def ask(
        self,
        agent: AnyAgent,
        prompt: str,
        role: Role = "worker",
        *,
        returns: object = None,
        **options: Unpack[AskOptions],
    ) -> Any:
        """`mam_fsm.Visit.ask`, awaited. The agent may be a coroutine function."""
        return (await self._ask_all({role: agent}, prompt, role, returns, options))[role]

    @overload
    async def ask_all(
        self,
        agents: Mapping[str, AnyAgent],
        prompt: str | Mapping[str, str],
        role: Role = ...,
        *,
        returns: None = None,
        **options: Unpack[AskOptions],
    ) -> dict[str, Report]: ...
    @overload
    async def ask_all(
        self,
        agents: Mapping[str, AnyAgent],
        prompt: str | Mapping[str, str],
        role: Role = ...,
        *,
        returns: type[T],
        **options: Unpack[AskOptions],
    ) -> dict[str, T]: ...
    @overload
    async def ask_all(
        self,
        agents: Mapping[str, AnyAgent],
        prompt: str | Mapping[str, str],
        role: Role = ...,
        *,
        returns: object,
        **options: Unpack[AskOptions],
    ) -> dict[str, Any]: ...
    async def ask_all(
        self,
        agents: Mapping[str, AnyAgent],
        prompt: str | Mapping[str, str],
        role: Role = "worker",
        *,
        returns: object = None,
        **options: Unpack[AskOptions],
    ) -> dict[str, Any]:
        """`mam_fsm.Visit.ask_all`, awaited."""
        return await self._ask_all(agents, prompt, role, returns, options)

    async def once(self, name: str, function: Callable[[], Awaitable[T] | T]) -> T:
        """`mam_fsm.Visit.once`, awaited. A `function` that is not `async def` runs in a thread."""

        return cast(T, await self._state.once(self._runtime, name, lambda: self.call(function)))

    async def call(self, function: Callable[[], Awaitable[T] | T]) -> T:
        """Call `function`, in a thread of its own if it is not `async def`. Nothing is stored."""

        async def call(runtime: Runtime) -> T:
            return await runtime.resolve(function())

        task = self._runtime.start(call, blocks=not is_coroutine_function(function))
        try:
            await self._runtime.wait([task.finished])
        finally:
            task.cancel()
        if task.error is not None:
            raise task.error
        return cast(T, task.value)

    async def each(
        self,
        items: Iterable[Mapping[str, object]],
        handlers: Mapping[Any, Any],
        *,
        concurrency: int = 3,
        first: bool = False,
    ) -> list[Job]:
        """`mam_fsm.Visit.each`, awaited. The children's handlers may be `async def`."""
        registries = (self.registry.sync, self.registry)
        return await self._state.each(
            self._runtime, registries, items, handlers, concurrency=concurrency, first=first
        )

    async def send(self, event: str | Enum | Step) -> Job:
        """`mam_fsm.Visit.send`, awaited."""
        await self._runtime.call(partial(self._state.send, as_message(event)))
        # A coroutine must not read the store when it reads this property, so it is read now.
        await self._runtime.call(lambda: self._state.entered_by)
        return self.job

    async def log(self) -> list[Entry]:
        """`mam_fsm.Visit.log`, awaited."""
        return await self._runtime.call(self._log)

    async def beat(self) -> None:
        """`mam_fsm.Visit.beat`, awaited."""
        await self._runtime.call(self._beat)

    async def spend(self, usage: Usage) -> None:
        """`mam_fsm.Visit.spend`, awaited."""
        await self._runtime.call(partial(self._spend, usage))


def state_of(visit: Visit | AsyncVisit) -> VisitState:
    """Return the library's side of a visit."""
    if not isinstance(visit, _BaseVisit):
        raise BadInput(f"expected the Visit that a handler was given, not {visit!r:.80}")
    return visit._state  # noqa: SLF001
