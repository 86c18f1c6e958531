"""A pull request's lifecycle under FastAPI, moved by webhooks and traced with OpenTelemetry.

pip install fastapi uvicorn opentelemetry-sdk
uvicorn --app-dir examples webhooks:app
curl -X PUT 'localhost:8000/pulls/7?task=Fix+the+login'
curl -X POST -H 'Delivery: a1' localhost:8000/pulls/7/approved  # before CI has finished: kept
curl -X POST -H 'Delivery: a2' localhost:8000/pulls/7/green

Stop or kill the service at any time: its next start goes on. Check your forge's signature on each
webhook before you open the service to a network.
"""

import asyncio
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Literal

import stand_in
from fastapi import FastAPI, Header
from fastapi.responses import PlainTextResponse
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from mam_fsm import (
    WAIT,
    BadInput,
    Edge,
    InvalidTransition,
    JobExists,
    JobNotFound,
    Require,
    Spec,
    State,
    aio,
    verify,
)

PULL = Spec(
    "pull",
    initial="coding",
    deadline=3 * 86400,
    takeovers=5,
    states=[
        # An approval that is kept here would be for an older commit, so "coding" defers none.
        State("coding", deadline=3600, turns=1),
        State("testing", deadline=3600, defer=["approved", "changes"]),
        State("review"),
        State("merging", deadline=60),
        State("forge_down", backoff=(1, 600)),
        State("merged", outcome="success"),
        State("failed", outcome="failure"),
        State("closed", outcome="cancelled"),
    ],
    edges=[
        Edge("coding", "pushed", "testing"),
        Edge("testing", "green", "review"),
        Edge("testing", "red", "coding", limit=3, otherwise="failed"),
        Edge("review", "approved", "merging"),
        Edge("review", "changes", "coding", limit=3, otherwise="failed"),
        Edge("merging", "landed", "merged"),
        Edge("merging", "fault", "forge_down", limit=10, otherwise="failed"),
        Edge("forge_down", "timeout", "merging"),
        Edge("*", "timeout", "failed"),
        Edge("*", "fail", "failed"),
        Edge("*", "cancel", "closed"),
    ],
    requires=[Require("green", since="coding")],
)


async def code(visit):
    feedback = visit.entered_by.detail if visit.entered_by else None
    await visit.ask(stand_in.agent, f"{visit.job.data['task']}\n{feedback or ''}")
    await visit.once("push", lambda: stand_in.forge("push", visit.job.id))
    return "pushed"


async def merge(visit):
    await visit.once("merge", lambda: stand_in.forge("merge", visit.job.id))
    return "landed"


HANDLERS = dict.fromkeys(["testing", "review", "forge_down"], WAIT)
HANDLERS |= {"coding": code, "merging": merge}
reg = aio.Registry()
spans = TracerProvider()
spans.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter()))
tracer = spans.get_tracer("pulls")


def nanoseconds(moment):
    return int(moment.timestamp() * 1e9)


async def trace_ended_jobs(cursor):
    """Make one trace for each job, from its history, so that a restart leaves no gap in it."""
    async for last in reg.follow(cursor):
        if last.outcome:
            job = await reg.get(last.job_id)
            start = nanoseconds(job.created_at)
            root = tracer.start_span(job.id, start_time=start, attributes={"end": job.state})
            for step in await reg.history(job.id):
                context, facts = trace.set_span_in_context(root), {"event": step.event}
                span = tracer.start_span(step.src, context, start_time=start, attributes=facts)
                span.end(start := nanoseconds(step.at))
            root.end(start)


@asynccontextmanager
async def lifespan(app):
    print(verify(PULL), flush=True)
    tracing = asyncio.create_task(trace_ended_jobs(await reg.cursor()))
    serving = asyncio.create_task(aio.serve(reg, PULL, HANDLERS))
    yield
    for task in (serving, tracing):
        task.cancel()  # which leaves each job for the next start
        with suppress(asyncio.CancelledError):
            await task


app = FastAPI(lifespan=lifespan)
app.add_exception_handler(BadInput, lambda _, error: PlainTextResponse(str(error), 400))
app.add_exception_handler(JobNotFound, lambda _, error: PlainTextResponse(str(error), 404))
app.add_exception_handler(InvalidTransition, lambda _, error: PlainTextResponse(str(error), 409))


@app.put("/pulls/{number}")
async def open_pull(number: int, task: str):
    with suppress(JobExists):
        await reg.create(PULL, f"pull-{number}", {"task": task})
    return (await reg.get(f"pull-{number}")).state


@app.post("/pulls/{number}/{event}")
async def webhook(
    number: int,
    event: Literal["green", "red", "approved", "changes", "cancel"],
    delivery: Annotated[str, Header()],
    comment: str | None = None,
):
    return (await reg.send(f"pull-{number}", event, detail=comment, key=delivery)).state
