"""The replies and refusals of four model APIs, as their clients expect them."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

Json = dict[str, Any]
Call = tuple[str, Json]  # tool name, arguments
Refusal = tuple[int, dict[str, str], Json]  # status, headers, body

#: The tokens of each request. Only Anthropic reports cache writes. OUTPUT includes REASONING.
FRESH, CACHED, WRITTEN, OUTPUT, REASONING = 1000, 200, 30, 50, 7


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:16]}"


def responses_events(text: Iterable[str], call: Call | None) -> Iterator[Json]:
    response, item_id = {"id": new_id("resp")}, new_id("item")
    yield {"type": "response.created", "response": response}
    item: Json
    if call:
        item = {"type": "function_call", "id": item_id, "call_id": new_id("call")}
        item |= {"name": call[0], "arguments": json.dumps(call[1])}
    else:
        item = {"type": "message", "id": item_id, "role": "assistant", "content": []}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item}
        said = ""
        for piece in text:
            said += piece
            yield {"type": "response.output_text.delta", "item_id": item_id, "delta": piece}
        item["content"] = [{"type": "output_text", "text": said}]
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    usage = {
        "input_tokens": FRESH + CACHED,
        "input_tokens_details": {"cached_tokens": CACHED},
        "output_tokens": OUTPUT,
        "output_tokens_details": {"reasoning_tokens": REASONING},
        "total_tokens": FRESH + CACHED + OUTPUT,
    }
    yield {"type": "response.completed", "response": response | {"usage": usage}}


def chat_events(text: Iterable[str], call: Call | None) -> Iterator[Json]:
    head = {"id": new_id("chat"), "object": "chat.completion.chunk", "model": "mock"}

    def chunk(delta: Json, finish: str | None = None) -> Json:
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        tool = {"index": 0, "id": new_id("call"), "type": "function", "function": function}
        yield chunk({"role": "assistant", "tool_calls": [tool]})
    else:
        yield from (chunk({"role": "assistant", "content": piece}) for piece in text)
    yield chunk({}, "tool_calls" if call else "stop")
    usage = {
        "prompt_tokens": FRESH + CACHED,
        "prompt_tokens_details": {"cached_tokens": CACHED},
        "completion_tokens": OUTPUT,
        "completion_tokens_details": {"reasoning_tokens": REASONING},
        "total_tokens": FRESH + CACHED + OUTPUT,
    }
    yield head | {"choices": [], "usage": usage}


def anthropic_events(text: Iterable[str], call: Call | None) -> Iterator[Json]:
    usage = {"input_tokens": FRESH, "output_tokens": OUTPUT}
    usage |= {"cache_read_input_tokens": CACHED, "cache_creation_input_tokens": WRITTEN}
    message = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": "mock"}
    yield {"type": "message_start", "message": message | {"content": [], "usage": usage}}
    block: Json = {"type": "text", "text": ""}
    deltas: Iterable[Json] = ({"type": "text_delta", "text": piece} for piece in text)
    if call:
        block = {"type": "tool_use", "id": new_id("toolu"), "name": call[0], "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(call[1])}]
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield from ({"type": "content_block_delta", "index": 0, "delta": d} for d in deltas)
    yield {"type": "content_block_stop", "index": 0}
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": usage}
    yield {"type": "message_stop"}


def gemini_events(text: Iterable[str], call: Call | None) -> Iterator[Json]:
    def chunk(part: Json, **extra: str) -> Json:
        return {"candidates": [{"content": {"role": "model", "parts": [part]}, **extra}]}

    last: Json = {"text": ""}
    if call:
        last = {"functionCall": {"name": call[0], "args": call[1]}}
    else:
        yield from (chunk({"text": piece}) for piece in text)
    usage = {
        "promptTokenCount": FRESH + CACHED,
        "cachedContentTokenCount": CACHED,
        "candidatesTokenCount": OUTPUT - REASONING,
        "thoughtsTokenCount": REASONING,
        "totalTokenCount": FRESH + CACHED + OUTPUT,
    }
    yield chunk(last, finishReason="STOP") | {"usageMetadata": usage}


def openai_refusal(kind: str, reset: int, wait: int) -> Refusal:
    headers: dict[str, str] = {}
    error: Json
    if kind == "limit":
        error = {"type": "usage_limit_reached", "plan_type": "plus"}
        error |= {"resets_at": reset, "resets_in_seconds": wait}
        window = {"used-percent": "100", "window-minutes": "300", "reset-at": str(reset)}
        headers = {f"x-codex-primary-{name}": value for name, value in window.items()}
    elif kind == "quota":
        error = {"type": "insufficient_quota", "code": "insufficient_quota"}
    else:
        error = {"type": "requests", "code": "rate_limit_exceeded"}
        headers = {"retry-after": str(wait)}
    return 429, headers, {"error": error | {"message": f"mock {kind} reached"}}


def anthropic_refusal(kind: str, reset: int, wait: int) -> Refusal:
    error = {"type": "rate_limit_error", "message": f"mock {kind} reached"}
    if kind == "quota":
        when = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(reset))
        # The vendor's wording, which is all that marks this case: its status is a plain 400.
        message = "You have reached your specified API usage limits. You will regain access on"
        error = {"type": "invalid_request_error", "message": f"{message} {when}."}
        return 400, {}, {"type": "error", "error": error}
    headers = {"retry-after": str(wait)}
    if kind == "limit":
        unified = {
            "status": "rejected",
            "reset": str(reset),
            "representative-claim": "five_hour",
            "5h-status": "rejected",
            "5h-reset": str(reset),
            "5h-utilization": "1.0",
        }
        headers |= {f"anthropic-ratelimit-unified-{k}": v for k, v in unified.items()}
    return 429, headers, {"type": "error", "error": error}


def gemini_refusal(kind: str, reset: int, wait: int) -> Refusal:
    details: dict[str, Json] = {"RetryInfo": {"retryDelay": f"{wait}s"}}
    if kind == "limit":
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(reset))
        details["ErrorInfo"] = {
            "reason": "QUOTA_EXHAUSTED",
            "domain": "cloudcode-pa.googleapis.com",
            "metadata": {"quotaResetTimeStamp": stamp, "quotaResetDelay": f"{wait}s"},
        }
    else:
        period = "Day" if kind == "quota" else "Minute"
        violation = {"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}
        details["QuotaFailure"] = {"violations": [violation]}
    typed = [{"@type": f"type.googleapis.com/google.rpc.{k}", **v} for k, v in details.items()]
    error = {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": f"mock {kind} reached"}
    return 429, {}, {"error": error | {"details": typed}}


PROTOCOLS = {
    "/responses": responses_events,
    "/chat/completions": chat_events,
    "/messages": anthropic_events,
    ":streamGenerateContent": gemini_events,
}
REFUSALS = {
    responses_events: openai_refusal,
    chat_events: openai_refusal,
    anthropic_events: anthropic_refusal,
    gemini_events: gemini_refusal,
}
