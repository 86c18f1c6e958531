"""The library's side of a visit: where the job is, its turns, and the answers that it can reuse.

`Visit`, `aio.Visit` and `ask` are all views of a `VisitState`, so there is one way to ask an agent.
"""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable, Collection, Coroutine, Mapping
from enum import Enum
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, TypedDict, Unpack

import attrs
import orjson

from mam_fsm.agents.turn import Report, Role
from mam_fsm.agents.typed import AnswerType
from mam_fsm.errors import AgentError, BadInput, InvalidTransition, StaleVersion
from mam_fsm.machine import Spec
from mam_fsm.numbers import check_count
from mam_fsm.registry import Entry, Job, Transition, changes, inputs, log, rows, rules
from mam_fsm.registry.ownership import Ownership
from mam_fsm.registry.rows import Progress, Row, as_job
from mam_fsm.registry.rules import Message
from mam_fsm.running.adapters import as_agent, as_base_agent, fingerprint
from mam_fsm.running.runtime import Flag, Runtime
from mam_fsm.running.turns import AgentTurn, Request, blame, check_request, stop_all
from mam_fsm.specs import PAUSES
from mam_fsm.text import fit
from mam_fsm.usage import Usage

_TIME_TO_TELL = 15


@attrs.frozen
class Step:
    """A handler's answer, where the event alone is not enough.

    `reason` is why, in a word, and `detail` the rest. `data` is merged into the job's data. With
    `within`, the state that is entered times out after that many seconds at the latest.
    """

    event: str
    reason: str | None = None
    detail: str | None = None
    data: Mapping[str, object] | None = None
    within: float | None = None


class AskOptions(TypedDict, total=False):
    """The keyword arguments of `Visit.ask`, which says what each is."""

    session: str | None
    key: str | None
    round: int | None
    folder: Path | None
    on_free: str | Step | None
    on_delivered: str | Step | None


def name_of(value: Any) -> Any:
    """Return the name of a state or an event that may be given as a member of an enum."""
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    return value


def as_message(answer: object) -> Message:
    step = answer if isinstance(answer, Step) else Step(answer)  # type: ignore[arg-type]
    return Message.of(name_of(step.event), step.reason, step.detail, step.data, None, step.within)


@attrs.define(slots=False, eq=False)
class VisitState:
    """One call of a handler. It is over when the job is moved by anything but its own steps."""

    ownership: Ownership
    spec: Spec
    #: The job as of the visit's start, or of its last own step.
    row: Row
    #: The states of its handler. An own step to any other state ends the visit.
    states: Collection[str]
    #: The states in which the job loses its owner.
    unowned_in: Collection[str] = ()
    #: False for a scope's `ask`, which lasts while the scope owns the job, whoever moves the job.
    is_pinned: bool = True
    stop: Flag = attrs.Factory(Flag)
    #: Where its agents run unless they are told, and the changes to their environment there.
    folder: Path | None = None
    env: Mapping[str, str | None] = attrs.Factory(dict)
    #: As in `Turn`, for `folder`.
    checkout: Path | None = None
    #: The turns that end with this visit.
    turns: list[AgentTurn] = attrs.Factory(list)
    #: `Visit.each`. The runner sets it, since each child needs a runner of its own.
    each: Callable[..., Coroutine[Any, Any, list[Job]]] = attrs.field(init=False, repr=False)
    #: How many children `each` has been asked for since the handler's start, or its last step.
    children_asked: int = 0
    #: How often each request has been made, so that the nth is given the nth stored answer.
    _asked: Counter[str] = attrs.Factory(Counter)
    #: The results of `once` and the ends of turns, by key. None until they have been read.
    _stored: dict[str, Entry] | None = None
    #: What cut one of its own steps short. That step may be stored, so the visit cannot go on.
    _step_error: BaseException | None = None
    _lock: threading.RLock = attrs.Factory(threading.RLock)

    @cached_property
    def job(self) -> Job:
        return as_job(self.row)

    @cached_property
    def entered_by(self) -> Transition | None:
        row = self.row
        return self.ownership.core.read(log.step_to, row) if row.visit_version else None

    @property
    def number(self) -> int:
        return rows.visits_to(self.row, self.row.state) + (self.row.state == self.spec.initial)

    @property
    def version(self) -> int | None:
        return self.row.version if self.is_pinned else None

    @property
    def events(self) -> Mapping[str, object]:
        return self.spec.table.edges[self.row.state]

    @property
    def can_block(self) -> bool:
        """Whether the table lets the job wait for a person who answers a dialog."""
        edges = self.spec.table.edges
        return self.is_pinned and any("agent_blocked" in edges[state] for state in self.states)

    def state_after(self, event: str) -> str:
        at = self.spec.position(self.row.state, orjson.loads(self.row.edges_used))
        return self.spec.step(at, event).state

    def seconds_left(self) -> float:
        """Return how long work may take, and still leave time to say that it has taken too long."""
        due = min(clock.due for clock in rows.read_clocks(self.row) if clock.kind != "heartbeat")
        left = due - self.ownership.core.read(lambda tx: tx.now)
        return left - min(left / 3, _TIME_TO_TELL)

    def has_moved(self) -> bool:
        """Say whether someone else has moved the job, or has become its owner.

        After an own step that was cut short, nobody can tell: that step's error is raised.
        """
        with self._lock:
            if self._step_error:
                raise self._step_error
            return Progress.of(self.ownership.refresh()) != Progress.of(self.row)

    def send(self, message: Message, *, is_a_turns: bool = False) -> None:
        """Take a step, unless the visit is over. No earlier answer is reused after a step."""
        with self._lock:
            if self.stop.is_set():
                self.refuse(f'"{message.event}"')
            message = message._replace(
                version=self.version, unowned_in=self.unowned_in, may_be_deferred=False
            )
            try:
                self._move_to(self.ownership.send(message))
            except (InvalidTransition, BadInput):
                raise
            except BaseException as error:
                self._step_error = error
                raise
            self._stored, self.children_asked = {}, 0
            if not is_a_turns:  # a turn that is in flight keeps its number
                self._asked.clear()
            if self.row.state not in self.states:
                self.stop.set()

    def change(self, operation: Callable[..., Row], *args: object) -> None:
        """Run a named operation that takes the job's owner and version, and returns its row."""
        held = (self.ownership.token, self.row.version)
        with self._lock:
            self._move_to(self.ownership.core.change(self.row.id, operation, *held, *args))

    def _move_to(self, row: Row) -> None:
        self.row = row
        for cached in ("job", "entered_by"):
            self.__dict__.pop(cached, None)

    def refuse(self, action: str) -> NoReturn:
        rules.check_live(self.ownership.refresh(), action)
        raise StaleVersion(f"job {self.row.id}: cannot {action}; its handler's visit is over")

    def _stored_entries(self) -> dict[str, Entry]:
        with self._lock:
            if self._stored is None:
                since = rows.reusable_since(self.row)
                is_resumed = self.is_pinned and since < self.row.version
                read = self.ownership.core.read
                self._stored = read(log.stored_since, self.row, since) if is_resumed else {}
            return self._stored

    def _suffix_for(self, key: str) -> str:
        """Count a request, and return what tells it from the earlier ones with its key."""
        with self._lock:
            self._asked[key] += 1
            return f" #{self._asked[key]}" if self._asked[key] > 1 else ""

    def next_key(self, *request: object) -> str:
        """Return a short name for the nth request that is made of these parts."""
        key = _digest(*request)
        return _digest(key, self._suffix_for(key))[:12]

    async def once(self, runtime: Runtime, name: object, function: Callable[[], Any]) -> Any:
        """`function` gives something to await, whose result is kept."""
        if not isinstance(name, str) or not name:
            raise BadInput(f"once needs a name, which is text, not {name!r:.80}")
        key = self.next_key("once", name)
        if (entry := (await runtime.call(self._stored_entries)).get(key)) is None:
            if self.stop.is_set():
                await runtime.call(partial(self.refuse, "call once"))
            result = await function()
            try:
                facts = orjson.loads(inputs.encode_data({"result": result}))
            except BadInput as error:
                raise BadInput(f'the result of once("{name}") cannot be stored: {error}') from None
            entry = await runtime.call(partial(self._store_result, name, facts, key))
        return orjson.loads(orjson.dumps(entry.facts["result"]))

    def _store_result(self, name: str, facts: dict[str, Any], key: str) -> Entry:
        with self._lock:
            if self.stop.is_set():  # the function may have given up because of that
                self.refuse("store a result")
            held = (self.ownership.token, self.row.version)
            core, stored = self.ownership.core, self._stored_entries()
            stored[key] = core.change(self.row.id, changes.add_result, *held, name, facts, key)
            return stored[key]

    async def ask(
        self,
        runtime: Runtime,
        agents: Mapping[str, object],
        prompt: str | Mapping[str, str],
        role: Role,
        allow_async: bool,
        returns: object = None,
        **options: Unpack[AskOptions],
    ) -> dict[str, Any]:
        """Ask these agents at once, and return their answers by name. A fault stops them all."""
        prompts: Mapping[str, Any] = (
            prompt if isinstance(prompt, Mapping) else dict.fromkeys(agents, prompt)
        )
        for name in agents:
            check_request(prompts.get(name), role)
        if unknown := options.keys() - AskOptions.__annotations__.keys():
            raise TypeError(f"ask() got an unexpected keyword argument {min(unknown)!r}")
        answer_type = None if returns is None else await runtime.call(partial(AnswerType, returns))
        planned = await runtime.call(
            partial(self._plan, agents, prompts, role, allow_async, answer_type, options)
        )
        reports = {r.name: _replayed(r.name, entry) for r, entry in planned if entry}
        started = [AgentTurn(runtime, self, request) for request, entry in planned if not entry]
        self.turns += started
        try:
            waiting, pause = list(started), None
            while waiting:
                await runtime.wait([self.stop, *(turn.task.finished for turn in waiting)])
                if self.stop.is_set():
                    await runtime.call(partial(self.refuse, "ask"))
                for turn in [turn for turn in waiting if turn.task.finished.is_set()]:
                    waiting.remove(turn)
                    name, error = turn.request.name, turn.task.error
                    if turn.task.value is not None:
                        reports[name] = _unless_failed(name, turn.task.value)
                    elif self._is_a_pause(error):
                        pause = pause or error  # the others' answers will be reused, so wait
                    else:
                        raise error or InvalidTransition("its turn was cancelled")
            if pause:
                raise pause
        finally:
            await stop_all(runtime, started)
            for turn in started:
                self.turns.remove(turn)
        if answer_type:
            return {name: answer_type.parse(reports[name].text) for name in agents}
        return {name: reports[name] for name in agents}

    def _is_a_pause(self, error: BaseException | None) -> bool:
        if not isinstance(error, AgentError) or error.reason not in PAUSES:
            return False
        return rules.fault_event(self.spec, self.row.state, error.reason) != "fail"

    def _plan(
        self,
        agents: Mapping[str, object],
        prompts: Mapping[str, str],
        role: Role,
        allow_async: bool,
        answer_type: AnswerType | None,
        options: AskOptions,
    ) -> list[tuple[Request, Entry | None]]:
        """Return each agent's request, with its stored answer if it has one."""
        if self.stop.is_set():
            self.refuse("ask")
        session, key = options.get("session"), options.get("key")
        folder = options.get("folder") or self.folder
        for what, value in (("session", session), ("key", key)):
            if not isinstance(value, str | None) or value == "":
                raise BadInput(f"{what} must be a name, which is text, not {value!r:.80}")
        if not isinstance(folder, Path | None):
            raise BadInput(f"folder must be a pathlib.Path, not {folder!r:.80}")
        if options.get("round") is not None:
            check_count("round", options["round"], least=1)
        if session and len(agents) > 1:
            raise BadInput(
                f"a session is one conversation, so {len(agents)} agents cannot share it at once"
            )
        if answer_type:
            # A request is known by its key or else its prompt, so both depend on the schema.
            key = key and _digest(key, answer_type.request)
        # A review that began before another's step is a review of other work. A worker's turn is
        # still wanted if it has the same prompt, or if it takes steps of its own.
        outlasts_steps = role == "worker" and (not key or options.get("on_delivered"))
        planned = []
        for name, given in agents.items():
            prompt = prompts[name]
            if answer_type:
                prompt += answer_type.request
                check_request(prompt, role, "the prompt, with its JSON Schema,")
            agent = as_agent(given, allow_async=allow_async)
            base = as_base_agent(agent)
            with blame("injection_failed", name):
                address = base.address()
                who = address or f"{base.label()} {_digest(fingerprint(agent), folder)}"
            answer_key = _digest(who, role, session, key or prompt)
            suffix = self._suffix_for(answer_key)
            # A pane has one conversation, whatever it is asked.
            seat = f"{role} {address}" if address else session or f"{self.row.state} {role} {who}"
            request = Request(
                agent,
                prompt,
                role,
                options.get("round") or self.number,
                name,
                session,
                folder,
                answer_type,
                fit(seat, 1024),
                fit(key or _digest(prompt), 1024) + suffix,
                answer_key + suffix if base.is_paid and self.is_pinned else None,
                0 if outlasts_steps else rows.reusable_since(self.row),
                partial(self._send_for_turn, options.get("on_free")),
                partial(self._send_for_turn, options.get("on_delivered")),
            )
            planned.append((request, self._stored_entries().get(request.answer_key or "")))
        return planned

    def _send_for_turn(self, step: str | Step | None) -> None:
        if step is not None:
            message = as_message(step)
            if not self.is_pinned:
                self._move_to(self.ownership.refresh())
            if self.row.outcome or message.event in self.events:
                self.send(message, is_a_turns=True)
            if self.stop.is_set():
                self.refuse("ask")


def _digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:16]


def _replayed(name: str, entry: Entry) -> Report:
    """Return a stored report, or raise a stored fault."""
    if entry.kind == "fault":
        raise AgentError(entry.facts["reason"], entry.text, entry.facts["retry_in"])
    usage = entry.facts["usage"] and Usage(**entry.facts["usage"])
    return _unless_failed(name, Report(entry.facts["verdict"], entry.text, usage))


def _unless_failed(name: str, report: Report) -> Report:
    if report.verdict != "failed":
        return report
    detail = f"the {name} reported failure: {report.text or '(no details)'}"
    raise AgentFailed(detail, report)


class AgentFailed(AgentError):
    """A worker said `failed`. `report` has its words."""

    def __init__(self, detail: str, report: Report) -> None:
        super().__init__("agent_failed", detail)
        self.report = report
