"""From a finished task's result file to its follow-up: governor, owner gate, launcher."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

import attrs

from mam_fsm.errors import BadInput, JobFinished, MamError
from mam_fsm.files import StrPath, read_document
from mam_fsm.governor.candidates import parse
from mam_fsm.governor.decisions import Decision, cause
from mam_fsm.governor.in_registry import Governor
from mam_fsm.text import MIB, describe

Callback = Callable[[dict[str, Any]], object]
PickupVerdict = Literal[
    "CLOSEOUT_DONE", "BAD_RESULT", "SPAWN_GOVERNOR_BLOCKED", "OWNER_PROOF_FAILED", "LAUNCH_FAILED"
]

log = logging.getLogger("mam_fsm")


@attrs.frozen
class Pickup:
    """What became of a result file. It is true if its follow-up was launched."""

    verdict: PickupVerdict
    detail: str = ""
    candidate: dict[str, Any] | None = None
    #: The governor's answer, as it gave it.
    decision: Any = None

    def __bool__(self) -> bool:
        return self.verdict == "CLOSEOUT_DONE"


def pickup_once(
    result_path: StrPath,
    *,
    callback_launch_fn: Callback,
    spawn_governor_fn: Governor | Callback | None = None,
    owner_gate_fn: Callback | None = None,
) -> Pickup:
    """Read a candidate from a file, and launch it if the governor and the owner gate agree.

    `result_path` is the file. Each function is called with the candidate, in this order:
    `spawn_governor_fn` must answer ALLOW, `owner_gate_fn` must return something true, and
    `callback_launch_fn` starts the work. The launch has failed if that raises or returns False.
    """
    try:
        candidate = read_result(result_path)
    except BadInput as error:
        return Pickup("BAD_RESULT", str(error))

    ask = spawn_governor_fn
    if isinstance(ask, Governor):
        ask = ask.evaluate
    answer = None
    if ask is not None:
        try:
            answer = _call(ask, candidate)
            refusal = _refusal(answer)
        except Exception as error:
            refusal = f"the governor failed: {cause(error)}"
        if refusal:
            return Pickup("SPAWN_GOVERNOR_BLOCKED", refusal, candidate, answer)

    job_id = answer.job_id if isinstance(answer, Decision) else None
    if job_id:
        candidate["job_id"] = job_id
    governor = getattr(ask, "__self__", None)

    def end_job(event: str, reason: str, detail: str) -> None:
        if not job_id or not isinstance(governor, Governor):
            return
        try:
            governor.registry.send(job_id, event, reason, detail)
        except JobFinished:
            pass
        except MamError as error:
            log.warning("job %s is left to its deadline: %s", job_id, error)

    try:
        verdict, detail = _launch(candidate, owner_gate_fn, callback_launch_fn)
    except BaseException as error:
        end_job("cancel", "interrupted", describe(error))
        raise
    if verdict != "CLOSEOUT_DONE":
        end_job("fail", verdict.lower(), detail)
    return Pickup(verdict, detail, candidate, answer)


def read_result(path: StrPath) -> dict[str, Any]:
    """Return the candidate in a file, or raise an error that names the file."""
    document = read_document(path, MIB)
    try:
        return parse(document).fields
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def _refusal(answer: object) -> str | None:
    if isinstance(answer, Decision):
        return None if answer.decision == "ALLOW" else str(answer)
    if isinstance(answer, Mapping) and "decision" in answer:
        parts = (answer.get(name) for name in ("decision", "reason", "detail"))
        words = ": ".join(str(part) for part in parts if part)
        return None if answer["decision"] == "ALLOW" else f"the governor answered {words}"
    return None if answer == "ALLOW" else f"the governor answered {answer!r}"


def _launch(
    candidate: dict[str, Any], owner_gate: Callback | None, launch: Callback
) -> tuple[PickupVerdict, str]:
    try:
        if owner_gate is not None and not _call(owner_gate, candidate):
            return "OWNER_PROOF_FAILED", "the owner gate refused"
    except Exception as error:
        return "OWNER_PROOF_FAILED", f"the owner gate failed: {cause(error)}"
    try:
        if _call(launch, candidate) is False:
            return "LAUNCH_FAILED", "the launcher returned False"
    except Exception as error:
        return "LAUNCH_FAILED", f"the launcher failed: {cause(error)}"
    return "CLOSEOUT_DONE", ""


def _call(callback: Callback, candidate: dict[str, Any]) -> object:
    answer = callback(candidate)
    # A coroutine is truthy, so it would pass for a yes without ever running.
    if isinstance(answer, Awaitable):
        getattr(answer, "close", lambda: None)()
        raise BadInput("pickup_once cannot await; give it plain functions")
    return answer
