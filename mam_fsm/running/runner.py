"""Running one owned job: a visit for each state that it enters, until it ends or is handed on."""

from collections import Counter
from contextlib import nullcontext, suppress

import orjson

from mam_fsm import inside
from mam_fsm.errors import AgentError, BadInput, InvalidTransition, JobFinished, StaleVersion
from mam_fsm.numbers import MAX_DEADLINE
from mam_fsm.registry import Transition, log, rules
from mam_fsm.registry.core import Core
from mam_fsm.registry.ownership import Ownership, Phase, interrupted_by, is_interruption
from mam_fsm.registry.rows import Progress, Row
from mam_fsm.registry.rules import Message
from mam_fsm.running.handlers import Action, Program, event_of
from mam_fsm.running.runtime import Flag, Runtime, exiting_if_forked
from mam_fsm.running.turns import stop_all
from mam_fsm.running.visit import Step, VisitState
from mam_fsm.text import one_line, traced

#: How long a handler has to return after its visit, before the next one is started without it.
GRACE = 5.0
#: How much of that a coroutine has to notice `stop`, before it is cancelled. It is also all that a
#: handler is waited for once its job has ended.
_NOTICE = 0.25
#: A handler that returns within this time is not worth the start of a watcher's thread.
_BEFORE_WATCHING = 0.02


class Runner:
    """Runs the job that an ownership holds. With `owns_waits`, the job stays owned in a `WAIT`."""

    def __init__(self, ownership: Ownership, program: Program, *, owns_waits: bool = False) -> None:
        self.ownership, self.program, self._owns_waits = ownership, program, owns_waits
        self._visits = Counter([program.spec.initial])
        self._last_step: Transition | None = None
        #: Whether the job has only just been written by us, and so need not be read again.
        self._is_current = not owns_waits
        #: What ended the job, and is to be raised to the caller.
        self._error: BaseException | None = None

    async def run_and_leave(self, runtime: Runtime) -> None:
        """Run the job, and then let it go, however that comes about."""
        ownership = self.ownership
        try:
            await self.run(runtime)
        except BaseException as error:
            cause, row = error, ownership.row
            # A fault outside the handlers, such as an unreachable store, is treated as this owner's
            # death: if the table survives that, another runner may go on.
            survives = not row.outcome and "owner_lost" in self.program.spec.events(row.state)
            if is_interruption(error) or not survives:
                await runtime.call(lambda: ownership.leave(cause))
            raise
        finally:
            await runtime.call(ownership.walk_away)

    async def run(self, runtime: Runtime) -> None:
        """Return once the job has ended, or is no longer ours."""
        ownership, program = self.ownership, self.program
        try:
            while True:
                row = await runtime.call(self._catch_up)
                if self._error is not None:
                    raise self._error
                if row.outcome or row.owner != ownership.token or ownership.phase is Phase.LOST:
                    return
                await program.moved(runtime, row, self._last_step)
                if row.unmet or (row.state in program.waits and self._owns_waits):
                    await until_moved(runtime, ownership.core, row, ownership)
                elif row.state in program.waits:
                    with suppress(StaleVersion, JobFinished):
                        await runtime.call(lambda: ownership.release(row.version))  # noqa: B023
                else:
                    await self._visit(runtime, row, program.actions[row.state])
        finally:
            await program.close(runtime)

    def _catch_up(self) -> Row:
        """Read the job, and the steps that it has taken since we last did."""
        row = self.ownership.row if self._is_current else self.ownership.refresh()
        self._is_current, seen = False, self._last_step.version if self._last_step else 0
        if row.outcome is None and row.version > seen:
            for step in self.ownership.core.read(log.steps, row, seen):
                if step.version <= row.version:
                    self._visits[step.dst] += 1
                    self._last_step = step
        return row

    async def _visit(self, runtime: Runtime, row: Row, action: Action) -> None:
        ownership = self.ownership
        visit = VisitState(
            ownership, self.program.spec, row, self._visits[row.state], self._last_step
        )
        task = runtime.start(
            lambda its: self._call_handler(its, visit, action), blocks=action.blocks
        )
        try:
            if not await runtime.wait([task.finished], _BEFORE_WATCHING):
                await until_moved(runtime, ownership.core, row, ownership, task.finished)
        finally:
            visit.stop.set()
            await stop_all(runtime, list(visit.turns))
            if not await runtime.wait([task.finished], _NOTICE):
                task.cancel()
                await runtime.wait([task.finished], 0 if action.blocks else _NOTICE)
        if not task.finished.is_set() and not ownership.row.outcome:
            await self._wait_for_late_handler(runtime, task.finished)
        if isinstance(task.error, Exception | KeyboardInterrupt):
            raise task.error

    async def _wait_for_late_handler(self, runtime: Runtime, finished: Flag) -> None:
        ended = Flag()
        with self.ownership.core.watcher.watch([self.ownership.row.id], ended.set):
            await runtime.wait([finished, ended], GRACE - _NOTICE)

    async def _call_handler(self, runtime: Runtime, visit: VisitState, action: Action) -> None:
        """Call a handler, and take the step that it comes to."""
        variables = {
            inside.JOB_ID: visit.row.id,
            inside.REGISTRY: self.ownership.core.location,
            inside.CHECKED_JOB: " ".join(inside.jobs_in_turn()),
        }
        try:
            with inside.entered(variables), exiting_if_forked():
                message = self._message_for(visit, await action.call(runtime, visit))
        except BaseException as error:
            if visit.stop.is_set() or await runtime.call(lambda: self._has_moved(visit)):
                return  # the end of its visit is the likely cause
            message = self._message_for_error(visit, error)
            if isinstance(error, KeyboardInterrupt) or (
                action.raises and (message.event, message.reason) == ("fail", "exception")
            ):
                self._error = error
        if message is not None:
            await runtime.call(lambda: self._send_answer(visit, message))

    def _has_moved(self, visit: VisitState) -> bool:
        return Progress.of(self.ownership.refresh()) != Progress.of(visit.row)

    def _message_for(self, visit: VisitState, answer: object) -> Message | None:
        if isinstance(answer, Message):
            return answer
        if answer is None:
            detail = f"the handler of {visit.row.state} returned None, and not an event"
            return None if visit.stop.is_set() else fault(visit, "abandoned", detail)
        step = answer if isinstance(answer, Step) else Step(answer)  # type: ignore[arg-type]
        return Message.of(
            event_of(step.event), step.reason, step.detail, step.data, None, step.within
        )

    def _message_for_error(self, visit: VisitState, error: BaseException) -> Message:
        if is_interruption(error):
            return interrupted_by(error)
        if not isinstance(error, AgentError):
            return fault(visit, "exception", traced(error))
        message = fault(visit, error.reason, error.detail)
        if error.retry_in is not None and visit.state_after(message.event) in self.program.waits:
            return message._replace(within=min(max(error.retry_in, 0.001), MAX_DEADLINE))
        return message

    def _send_answer(self, visit: VisitState, message: Message) -> None:
        unowned_in = () if self._owns_waits else self.program.waits
        try:
            if not visit.stop.is_set():
                self.ownership.send(
                    message._replace(version=visit.row.version, unowned_in=unowned_in)
                )
                self._is_current = not visit.turns  # stopping those takes time
                return
        except (StaleVersion, JobFinished):
            pass
        except (InvalidTransition, BadInput) as error:
            self._send_answer(visit, fault(visit, "exception", traced(error)))
            return
        text = f'The handler of {visit.row.state} answered "{one_line(message.event)}" too late.'
        data = message.data and orjson.dumps(message.data).decode()
        text = "\n".join(filter(None, (text, message.reason, message.detail, data or None)))
        self.ownership.core.change(visit.row.id, log.add, "note", text)


def fault(visit: VisitState, reason: object, detail: object, data: object = None) -> Message:
    """Return a fault's message: the event of that name if the state has it, and else `fail`."""
    message = Message.of("fail", reason, detail, data)
    event = rules.fault_event(visit.spec, visit.row.state, message.reason or "fail")
    return message._replace(event=event, own_reason=True)


async def until_moved(
    runtime: Runtime, core: Core, row: Row, ownership: Ownership | None = None, *others: Flag
) -> None:
    """Wait until the job differs from this row, the owner's lease is lost, or a flag is set."""
    woken, lost, since = Flag(), Flag(), Progress.of(row)
    refresh = ownership.refresh if ownership else lambda: core.current(row.id)
    with (
        ownership.on_lost(lost.set) if ownership else nullcontext(),
        core.watcher.watch([row.id], woken.set, since),
    ):
        while True:
            await runtime.wait([woken, lost, *others])
            woken.clear()
            if any(flag.is_set() for flag in (lost, *others)):
                return
            if Progress.of(await runtime.call(refresh)) != since:
                return
