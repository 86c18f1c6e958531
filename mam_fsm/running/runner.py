"""Running one owned job: a visit for each state that it enters, until it ends or is handed on."""

from contextlib import suppress
from functools import partial

import orjson

from mam_fsm import inside
from mam_fsm.errors import AgentError, BadInput, InvalidTransition, JobFinished, StaleVersion
from mam_fsm.numbers import MAX_DEADLINE
from mam_fsm.registry import changes, log, rules
from mam_fsm.registry.core import jobs_log
from mam_fsm.registry.ownership import Ownership, Phase, interrupted_by, is_interruption
from mam_fsm.registry.rows import Row, read_memo
from mam_fsm.registry.rules import Message
from mam_fsm.running.children import run_each
from mam_fsm.running.handlers import Action, Program
from mam_fsm.running.runtime import Flag, Runtime, Task, exiting_if_forked
from mam_fsm.running.turns import stop_all
from mam_fsm.running.visit_state import VisitState, as_message
from mam_fsm.running.waiting import GRACE, until_moved
from mam_fsm.text import one_line, traced

#: How much of `GRACE` a coroutine has to notice `stop`, before it is cancelled. It is also all that
#: a handler is waited for once its job has ended.
_NOTICE = 0.25
#: A handler that returns within this time is not worth the start of a watcher's thread.
_BEFORE_WATCHING = 0.02


class Runner:
    """Runs the job that an ownership holds. With `owns_waits`, the job stays owned in a `WAIT`."""

    def __init__(self, ownership: Ownership, program: Program, *, owns_waits: bool = False) -> None:
        self.ownership, self.program, self._owns_waits = ownership, program, owns_waits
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
            survives = not row.outcome and rules.owner_lost(row, self.program.spec).event != "fail"
            if is_interruption(error) or not survives:
                await runtime.call(lambda: ownership.leave(cause))
            raise
        finally:
            await runtime.call(ownership.walk_away)

    async def run(self, runtime: Runtime) -> None:
        """Return once the job has ended, or is no longer ours."""
        ownership, program = self.ownership, self.program
        await program.on_owned(runtime, ownership)
        # Someone else may move the job into a wait, and this owner then die before it has let go.
        waits, row = sorted(program.waits), ownership.row
        if program.spec.takeovers and waits != read_memo(row).get("waits", []):
            change = ownership.core.change
            await runtime.call(lambda: change(row.id, changes.set_waits, ownership.token, waits))
            self._is_current = False
        while True:
            row = ownership.row if self._is_current else await runtime.call(ownership.refresh)
            self._is_current = False
            if self._error is not None:
                raise self._error
            if row.outcome or row.owner != ownership.token or ownership.phase is Phase.LOST:
                return
            if ownership.is_stopping():
                await runtime.wait([Flag()], _BEFORE_WATCHING)  # `serve` is about to stop this job
            elif row.unmet or (row.state in program.waits and self._owns_waits):
                await until_moved(runtime, ownership.core, row, ownership)
            elif row.state in program.waits:
                with suppress(StaleVersion, JobFinished):
                    await runtime.call(partial(ownership.release, row.version))
            else:
                await self._visit(runtime, row, program.actions[row.state])

    async def _visit(self, runtime: Runtime, row: Row, action: Action) -> None:
        ownership, program = self.ownership, self.program
        unowned_in = () if self._owns_waits else program.waits
        visit = VisitState(ownership, program.spec, row, action.states or [row.state], unowned_in)
        visit.each = partial(run_each, visit, _run_child)
        if not action.blocks:  # a coroutine must not read the store when it reads this property
            await runtime.call(lambda: visit.entered_by)
        task = runtime.start(partial(self._call_handler, visit, action), blocks=action.blocks)
        try:
            is_over = await runtime.wait([task.finished], _BEFORE_WATCHING)
            while not is_over:
                ends = (task.finished, visit.stop)
                await until_moved(runtime, ownership.core, visit.row, ownership, *ends)
                is_over = any(end.is_set() for end in ends) or ownership.phase is Phase.LOST
                # The visit's own steps wake this loop too, and do not end the visit.
                is_over = is_over or await runtime.call(visit.has_moved)
        finally:
            visit.stop.set()
            if visit.turns or not task.finished.is_set():
                await runtime.shield(_stop_handler(runtime, visit, task, action))
        if not (task.finished.is_set() or ownership.row.outcome or ownership.is_stopping()):
            await self._wait_for_late_handler(runtime, task.finished)
        if isinstance(task.error, Exception | KeyboardInterrupt):
            raise task.error

    async def _wait_for_late_handler(self, runtime: Runtime, finished: Flag) -> None:
        ended = Flag()
        with self.ownership.core.watcher.watch([self.ownership.row.id], ended.set):
            await runtime.wait([finished, ended], GRACE - _NOTICE)

    async def _call_handler(self, visit: VisitState, action: Action, runtime: Runtime) -> None:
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
            is_over = visit.stop.is_set() or self.ownership.is_stopping()
            if is_over or await runtime.call(visit.has_moved):
                return  # the end of its visit is the likely cause
            message = self._message_for_error(visit, error)
            if isinstance(error, KeyboardInterrupt) or (
                action.raises and (message.event, message.reason) == ("fail", "exception")
            ):
                self._error = error
        if message is not None:
            await runtime.call(lambda: self._send_answer(visit, message))

    def _message_for(self, visit: VisitState, answer: object) -> Message | None:
        if isinstance(answer, Message):
            return answer
        if answer is None:
            detail = f"the handler of {visit.row.state} returned None, and not an event"
            return None if visit.stop.is_set() else fault(visit, AgentError("abandoned", detail))
        return as_message(answer)

    def _message_for_error(self, visit: VisitState, error: BaseException) -> Message:
        if is_interruption(error):
            return interrupted_by(error)
        message = fault(visit, error)
        if not isinstance(error, AgentError):
            return message
        if error.reason == "owner_lost":
            # A prompt may be in a pane. Another visit could only send it twice, or fail again.
            return message._replace(event="fail")
        if error.retry_in is not None and visit.state_after(message.event) in self.program.waits:
            return message._replace(within=min(max(error.retry_in, 0.001), MAX_DEADLINE))
        return message

    def _send_answer(self, visit: VisitState, message: Message) -> None:
        try:
            if not visit.stop.is_set():
                visit.send(message)
                self._is_current = not visit.turns  # stopping those takes time
                return
        except (StaleVersion, JobFinished):
            pass
        except (InvalidTransition, BadInput) as error:
            self._send_answer(visit, fault(visit, error))
            return
        text = f'The handler of {visit.row.state} answered "{one_line(message.event)}" too late.'
        data = message.data and orjson.dumps(message.data).decode()
        text = "\n".join(filter(None, (text, message.reason, message.detail, data or None)))
        self.ownership.core.change(visit.row.id, log.add, "note", text)


async def _run_child(runtime: Runtime, ownership: Ownership, program: Program) -> None:
    await Runner(ownership, program).run_and_leave(runtime)


async def _stop_handler(
    runtime: Runtime, visit: VisitState, task: Task[None], action: Action
) -> None:
    await stop_all(runtime, list(visit.turns))
    if not await runtime.wait([task.finished], _NOTICE):
        task.cancel()
        await runtime.wait([task.finished], 0 if action.blocks else _NOTICE)


def fault(visit: VisitState, error: BaseException) -> Message:
    """Log a fault, and return its message: the event of its reason, else `fault`, else `fail`."""
    if isinstance(error, AgentError):
        message = Message.of("fail", error.reason, error.detail, error.data)
    else:
        message = Message.of("fail", "exception", traced(error))
    words = "job %s: the handler of %s had a fault (%s)"
    jobs_log.warning(words, visit.row.id, visit.row.state, message.reason, exc_info=error)
    event = rules.fault_event(visit.spec, visit.row.state, message.reason or "fail")
    return message._replace(event=event, own_reason=True)
