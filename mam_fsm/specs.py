"""The built-in machines. These tables drive the code, and docs/spec.md is generated from them."""

import math
from enum import StrEnum
from functools import lru_cache

import attrs

from mam_fsm.errors import SpecError
from mam_fsm.machine import Edge, Group, Require, Spec, State
from mam_fsm.machine.table import MAX_LIMIT
from mam_fsm.numbers import MAX_DEADLINE, check_count, check_seconds

#: How many tries a worker has by default.
ROUNDS = 3
#: The kinds of `agent_failed` that are the provider's doing. With no edge, they take that one's.
PROVIDER_FAULTS = ("provider_error", "needs_login")
#: The faults that pause a turn, and say nothing about the work. Its handler can be resumed.
PAUSES = ("usage_limit", "daily_limit", *PROVIDER_FAULTS)
#: The faults after which `work` holds the agent, each with what it says of that agent.
HOLDS = {
    "usage_limit": "is at its usage limit",
    "provider_error": "has a provider that is failing",
    "needs_login": "needs a login, a key or credit",
}
#: The first and the longest pause, in seconds.
BACKOFF = (5, 1800)


class JobState(StrEnum):
    """The states of the job lifecycle."""

    PENDING = "pending"
    INJECTING = "injecting"
    RUNNING = "running"
    REVIEWING = "reviewing"
    COMPLETED = "completed"
    ERROR = "error"
    CANCELLED = "cancelled"


class JobEvent(StrEnum):
    """The events of the job lifecycle."""

    INJECT = "inject"
    DELIVERED = "delivered"
    COMPLETE = "complete"
    REVIEW = "review"
    APPROVE = "approve"
    REVISE = "revise"
    TIMEOUT = "timeout"
    FAIL = "fail"
    CANCEL = "cancel"


#: The terminal states of both lifecycles.
_ENDS = (
    State("completed", outcome="success", doc="Done, and approved if it was reviewed."),
    State("error", outcome="failure", doc="Ended badly; `reason` says why."),
    State("cancelled", outcome="cancelled", doc="Stopped on request."),
)
#: A checked lifecycle lacks this edge, and has this requirement.
_COMPLETE = Edge("running", "complete", "completed")
_APPROVED = Require("approve", since="running")


def _check_arguments(max_rounds: object, reviewers: object, checked: object) -> None:
    check_count("max_rounds", max_rounds, least=1, most=MAX_LIMIT + 1, error=SpecError)
    if reviewers is not None:
        check_count("reviewers", reviewers, most=MAX_LIMIT, error=SpecError)
    if not isinstance(checked, bool):
        raise SpecError(f"checked must be True or False, not {checked!r:.80}")


def _work_and_review(max_rounds: int) -> list[Edge]:
    """The edges that both lifecycles have."""
    return [
        Edge("pending", "inject", "injecting"),
        Edge("injecting", "delivered", "running"),
        _COMPLETE,
        Edge("running", "review", "reviewing"),
        Edge("reviewing", "approve", "completed"),
        Edge("reviewing", "revise", "injecting", limit=max_rounds - 1, otherwise="error"),
    ]


@lru_cache(maxsize=64)
def narrowed(spec: Spec, reviewers: int | None, checked: bool) -> Spec:
    """Return a built-in lifecycle that is counted for so many `reviewers`, `checked`, or both."""
    if reviewers is not None:
        turns = {"injecting": 1, "reviewing": reviewers}
        # A turn that a takeover or a dialog has cut short is started again where the job is.
        if spec.takeovers or "blocked" in spec.table.states:
            turns["running"] = 1
        states = [attrs.evolve(state, turns=turns.get(state.name)) for state in spec.states]
        spec = attrs.evolve(spec, states=states)
    if checked:
        edges = [edge for edge in spec.edges if edge.event != "complete"]
        spec = attrs.evolve(spec, edges=edges, requires=[_APPROVED])
    return spec


def uncounted(spec: Spec) -> Spec:
    """Return the spec with no bound on any state's turns."""
    return attrs.evolve(spec, states=[attrs.evolve(state, turns=None) for state in spec.states])


def unchecked(spec: Spec) -> Spec:
    """Give a checked built-in lifecycle its `complete` back. Any other spec stays as it is."""
    if not (spec.requires and is_lifecycle(spec)):
        return spec
    kept = [edge for edge in spec.edges if edge.event != "complete"]
    return attrs.evolve(spec, edges=[*kept, _COMPLETE], requires=[])


@lru_cache(maxsize=64)
def is_lifecycle(spec: Spec) -> bool:
    """Say whether a spec is a built-in lifecycle, whatever its clocks, limits and narrowing."""

    def shape(spec: Spec) -> set[object]:
        # A checked table has no `complete`, and one stored by 0.3 has no provider's faults.
        edges = (e for e in spec.edges if e != _COMPLETE and e.event not in PROVIDER_FAULTS)
        return {(e.src, e.event, e.dst, e.otherwise) for e in edges}

    built_in = LIFECYCLES.get(spec.name)
    has_own_requires = set(spec.requires) - {_APPROVED}
    return built_in is not None and shape(spec) == shape(built_in) and not has_own_requires


def job_lifecycle(
    max_rounds: int = ROUNDS,
    pending: float = 300,
    injecting: float = 60,
    running: float = 3600,
    reviewing: float = 1800,
    *,
    reviewers: int | None = None,
    checked: bool = False,
) -> Spec:
    """The life of a delegated job, in which the worker has `max_rounds` tries.

    `pending`, `injecting`, `running` and `reviewing` are those states' deadlines, in seconds.
    With a number of `reviewers`, the table counts turns. A `checked` one has no `complete` edge,
    and requires `approve` since `running`.
    """
    _check_arguments(max_rounds, reviewers, checked)
    spec = Spec(
        "lifecycle",
        initial="pending",
        states=[
            State("pending", deadline=pending, doc="Waiting for an owner, or for its worker."),
            State("injecting", deadline=injecting, doc="The prompt is on its way to the worker."),
            State("running", deadline=running, doc="The worker has the prompt."),
            State("reviewing", deadline=reviewing, doc="The work is being validated and reviewed."),
            *_ENDS,
        ],
        edges=[
            *_work_and_review(max_rounds),
            Edge("*", "timeout", "error"),
            Edge("*", "fail", "error"),
            Edge("*", "cancel", "cancelled"),
        ],
    )
    return narrowed(spec, reviewers, checked)


def unattended_lifecycle(
    max_rounds: int = ROUNDS,
    deadline: float = 43200,
    running: float = 3600,
    reviewing: float = 1800,
    takeovers: int = 3,
    waits: int | None = None,
    *,
    reviewers: int | None = None,
    checked: bool = False,
) -> Spec:
    """The life of a job that nobody watches. It outlasts limits, outages, dialogs and restarts.

    The worker has `max_rounds` tries. `deadline` is the whole job's, and `running` and `reviewing`
    are those states' deadlines, all in seconds. The job survives the death of its owner `takeovers`
    times. It can pause, or wait for a dialog, `waits` times: by default enough for its deadline.
    `reviewers` and `checked` are as in `job_lifecycle`.
    """
    _check_arguments(max_rounds, reviewers, checked)
    check_seconds("deadline", deadline, above_zero=True, most=MAX_DEADLINE, error=SpecError)
    if waits is None:
        # Each of the two pauses takes this many stays to back off to its longest.
        short = 2 * math.ceil(math.log2(BACKOFF[1] / BACKOFF[0]))
        waits = min(short + math.ceil(deadline / BACKOFF[1]), MAX_LIMIT)

    def wait(src: str, why: str, dst: str) -> Edge:
        return Edge(src, why, dst, limit=waits, otherwise="error", budget="waits")

    spec = Spec(
        "unattended",
        initial="pending",
        deadline=deadline,
        takeovers=takeovers,
        states=[
            State("pending", doc="Waiting for an owner, or for its worker."),
            State("injecting", deadline=60, doc="The prompt is on its way to the worker."),
            State("running", deadline=running, doc="The worker has the prompt."),
            State("reviewing", deadline=reviewing, doc="The work is being validated and reviewed."),
            State("paused", backoff=BACKOFF, doc="Waiting until the worker can go on."),
            State("blocked", doc="Waiting for a person to answer a dialog in the worker's pane."),
            State("review_paused", backoff=BACKOFF, doc="Waiting until a reviewer can go on."),
            *_ENDS,
        ],
        groups=[Group("turn", ["injecting", "running"], doc="The worker's turn.")],
        edges=[
            *_work_and_review(max_rounds),
            *(wait("turn", why, "paused") for why in PAUSES),
            Edge("paused", "timeout", "pending"),
            *(wait("reviewing", why, "review_paused") for why in PAUSES),
            Edge("review_paused", "timeout", "reviewing"),
            wait("turn", "agent_blocked", "blocked"),
            Edge("blocked", "continue", "running"),
            # A turn or a review that times out gets one more try, since a laptop may have slept.
            Edge("turn", "timeout", "pending", limit=1, otherwise="error"),
            Edge("reviewing", "timeout", "reviewing", limit=1, otherwise="error"),
            Edge("*", "fail", "error"),
            Edge("*", "cancel", "cancelled"),
        ],
    )
    return narrowed(spec, reviewers, checked)


def injection(settle: float = 20) -> Spec:
    """How a prompt gets into a pane. The pane has `settle` seconds to be ready, at each attempt.

    A call to tmux that is under way when a clock runs out is still waited for, up to 5 s.
    """
    # A prompt that is pasted at the very end of the wait still gets a moment to show.
    attempt = settle + min(settle, 3)
    states = [
        State("waiting", deadline=settle, doc="Waiting for an idle, empty input box."),
        State("clearing", doc="Removing a draft that an earlier turn provably left."),
        State("pasting", doc="Paste, unless the pane has changed since the last look."),
        State("echoing", doc="Waiting for the program to read the paste and show it."),
        State("submitting", doc="Press Enter, unless the pane has changed."),
        State("confirming", doc="Waiting for the prompt to leave the input box."),
        State("probing", doc="Paste a space, to learn whether keys are being read."),
        State("resuming", deadline=0, doc="Go on from the last thing sent, and never repeat it."),
    ]
    return Spec(
        "injection",
        initial="waiting",
        deadline=2 * attempt,
        states=[
            *states,
            State("retrying", deadline=0, doc="The attempt is over. There is exactly one more."),
            State("delivered", outcome="success", doc="The agent has the prompt, once."),
            State("failed", outcome="failure", doc="The job fails, with the screen in `detail`."),
            State("cancelled", outcome="cancelled", doc="The job ended elsewhere."),
        ],
        groups=[Group("attempt", [state.name for state in states], attempt, event="timeout")],
        edges=[
            Edge("waiting", "ready", "pasting"),
            Edge("waiting", "leftover", "clearing", limit=1, otherwise="retrying"),
            Edge("clearing", "cleared", "waiting"),
            Edge("pasting", "sent", "echoing"),
            Edge("pasting", "changed", "waiting", limit=5, otherwise="retrying"),
            Edge("echoing", "echoed", "submitting"),
            Edge("echoing", "accepted", "delivered"),
            Edge("submitting", "sent", "confirming"),
            Edge("submitting", "changed", "echoing", limit=5, otherwise="retrying"),
            Edge("confirming", "accepted", "delivered"),
            Edge("confirming", "stuck", "probing", limit=2, otherwise="retrying"),
            Edge("probing", "sent", "echoing"),
            Edge("probing", "changed", "confirming"),
            Edge("retrying", "retry", "resuming", limit=1, otherwise="failed"),
            Edge("retrying", "timeout", "failed"),
            Edge("resuming", "untouched", "waiting"),
            Edge("resuming", "pasted", "echoing"),
            Edge("resuming", "entered", "confirming"),
            Edge("attempt", "timeout", "retrying"),
            Edge("*", "fail", "failed"),
            Edge("*", "cancel", "cancelled"),
        ],
    )


INJECTION = injection()

#: The governor's gates, in order. Each terminal state is a decision's reason, in lower case.
GATES = Spec(
    "gates",
    initial="terminal",
    states=[
        State("terminal", deadline=0, doc="Has the task that asks for a spawn really ended?"),
        State("dedup", deadline=0, doc="Is this result new?"),
        State("single_flight", deadline=0, doc="Is there room among the live spawned jobs?"),
        State("rate", deadline=0, doc="Is there room in the last minute and the last hour?"),
        State("loop", deadline=0, doc="Do the task and its family have spawns left?"),
        State("circuit", deadline=0, doc="Is the circuit closed, and are recent spawns healthy?"),
        State("ok", outcome="success", doc="ALLOW: the spawn is counted, and may start."),
        State("non_terminal", outcome="failure", doc="BLOCK: the task has not ended."),
        State("dedup_hit", outcome="failure", doc="BLOCK: this result has had its spawn."),
        State("singleflight_live", outcome="cancelled", doc="QUEUE: until a live job ends."),
        State("rate_exceeded", outcome="cancelled", doc="QUEUE: until the window has room."),
        State("loop_exceeded", outcome="failure", doc="BLOCK: the budget is spent."),
        State("circuit_trip", outcome="failure", doc="TRIP: nothing spawns until a reset."),
        State("governor_error", outcome="failure", doc="BLOCK: a fault, so it fails closed."),
    ],
    edges=[
        Edge("terminal", "pass", "dedup"),
        Edge("dedup", "pass", "single_flight"),
        Edge("single_flight", "pass", "rate"),
        Edge("rate", "pass", "loop"),
        Edge("loop", "pass", "circuit"),
        Edge("circuit", "pass", "ok"),
        Edge("terminal", "stop", "non_terminal"),
        Edge("dedup", "stop", "dedup_hit"),
        Edge("single_flight", "stop", "singleflight_live"),
        Edge("rate", "stop", "rate_exceeded"),
        Edge("loop", "stop", "loop_exceeded"),
        Edge("circuit", "stop", "circuit_trip"),
        Edge("*", "timeout", "governor_error"),
        Edge("*", "fail", "governor_error"),
    ],
)

#: What every agent's turn must pass. Each gate but the first is named after a field of `Limits`.
ADMISSION = Spec(
    "admission",
    initial="state_turns",
    states=[
        State("state_turns", deadline=0, doc="Does this visit to the job's state have turns left?"),
        State("max_depth", deadline=0, doc="If agents made this job, is it nested too deep?"),
        State("spawned_turns", deadline=0, doc="Do the jobs that agents made have turns left?"),
        State("tree_turns", deadline=0, doc="Does the job's tree have turns left?"),
        State("usd_per_job", deadline=0, doc="Does the job's tree have money left?"),
        State("turns_per_day", deadline=0, doc="Is there room for a turn in the last 24 hours?"),
        State("tokens_per_day", deadline=0, doc="Are there tokens left in the last 24 hours?"),
        State("usd_per_day", deadline=0, doc="Is there money left in the last 24 hours?"),
        State("admitted", outcome="success", doc="The turn is counted, and may start."),
        State("over_budget", outcome="failure", doc="Refused, and waiting will not help."),
        State("daily_limit", outcome="cancelled", doc="Refused until the day has room."),
    ],
    edges=[
        Edge("state_turns", "pass", "max_depth"),
        Edge("max_depth", "pass", "spawned_turns"),
        Edge("spawned_turns", "pass", "tree_turns"),
        Edge("tree_turns", "pass", "usd_per_job"),
        Edge("usd_per_job", "pass", "turns_per_day"),
        Edge("turns_per_day", "pass", "tokens_per_day"),
        Edge("tokens_per_day", "pass", "usd_per_day"),
        Edge("usd_per_day", "pass", "admitted"),
        *(
            Edge(gate, "stop", "over_budget")
            for gate in ("state_turns", "max_depth", "spawned_turns", "tree_turns", "usd_per_job")
        ),
        *(Edge(f"{what}_per_day", "stop", "daily_limit") for what in ("turns", "tokens", "usd")),
        Edge("*", "timeout", "over_budget"),
        Edge("*", "fail", "over_budget"),
    ],
)

#: The events that judge a job's work, which the job's own turn may therefore never send.
APPROVALS = (JobEvent.APPROVE,)
#: The event whose limit is a job's number of rounds.
NEXT_ROUND = JobEvent.REVISE
#: The built-in tables that a delegated job can have, by name.
LIFECYCLES = {"lifecycle": job_lifecycle(), "unattended": unattended_lifecycle()}
#: The machines that the command knows by name.
BUILT_IN = {**LIFECYCLES, "injection": INJECTION, "gates": GATES, "admission": ADMISSION}
