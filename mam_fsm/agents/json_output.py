"""What an agent CLI prints in its JSON mode, where an error can come with exit status 0."""

from contextlib import suppress
from typing import Any

import orjson

from mam_fsm.text import fit

_EDITING_TOOLS = ("Edit", "MultiEdit", "NotebookEdit", "Write")


def events_in(output: str) -> list[dict[str, Any]]:
    """Return the JSON objects that the output is, or that stand on lines of their own in it."""
    with suppress(orjson.JSONDecodeError):
        whole = orjson.loads(output)
        return [e for e in (whole if isinstance(whole, list) else [whole]) if isinstance(e, dict)]
    events = []
    for line in output.split("\n"):
        if line.startswith("{"):
            with suppress(orjson.JSONDecodeError):
                events.append(orjson.loads(line))
    return events


def error_in(events: list[dict[str, Any]]) -> str | None:
    """Return the event that says that the run failed, as text."""
    for event in events:
        kind = event.get("type")
        failed = (
            kind == "turn.failed"
            or (kind == "result" and (event.get("is_error") or event.get("status") == "error"))
            # Codex also prints errors for retries, in runs that go on and succeed.
            or (event is events[-1] and (kind == "error" or isinstance(event.get("error"), dict)))
        )
        if failed:
            return fit(orjson.dumps(event).decode(), 4096)
    return None


def denied_edit_in(events: list[dict[str, Any]], report: str) -> str | None:
    """Return a file, other than its report, that Claude Code says it was not allowed to edit."""
    for event in events:
        denials = event.get("permission_denials")
        for denial in denials if isinstance(denials, list) else ():
            match denial:
                case {
                    "tool_name": tool,
                    "tool_input": {"file_path": str(path)} | {"notebook_path": str(path)},
                }:
                    if tool in _EDITING_TOOLS and path != report:
                        return path
    return None


def final_message_in(events: list[dict[str, Any]]) -> str | None:
    """Return the agent's last words, as Claude Code, Gemini CLI, Codex or opencode give them."""
    for event in reversed(events):
        match event:
            case (
                {"type": "result", "result": str(text)}
                | {"response": str(text), "stats": _}
                | {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}
                | {"type": "text", "part": {"text": str(text)}}
            ):
                return text
    return None
