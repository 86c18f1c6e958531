"""A Temporal activity: four timeouts, and retries with a backoff.

python -m mam_fsm verify temporal_activity:ACTIVITY

Temporal's manual says that Schedule-To-Close covers every attempt, and Start-To-Close and the
heartbeat timeout one attempt each. A Schedule-To-Start timeout is never retried.
"""

from mam_fsm import Edge, Group, Spec, State


def activity(
    schedule_to_close=3600, schedule_to_start=60, start_to_close=300, heartbeat=30, attempts=3
):
    return Spec(
        "activity",
        initial="scheduled",
        deadline=schedule_to_close,
        states=[
            State("scheduled", deadline=schedule_to_start),
            State("started", heartbeat=heartbeat),
            State("cancel_requested", heartbeat=heartbeat),
            # The retry policy's longest interval. Each retry gives its own as `within`.
            State("backing_off", deadline=100),
            State("completed", outcome="success"),
            State("failed", outcome="failure"),
            State("timed_out", outcome="failure"),
            State("canceled", outcome="cancelled"),
        ],
        groups=[Group("attempt", ["started", "cancel_requested"], start_to_close, event="timeout")],
        edges=[
            Edge("scheduled", "start", "started"),
            Edge("scheduled", "timeout", "timed_out"),
            Edge("attempt", "complete", "completed"),
            Edge("started", "error", "backing_off", attempts - 1, "failed", budget="retries"),
            Edge("started", "timeout", "backing_off", attempts - 1, "timed_out", budget="retries"),
            Edge("backing_off", "timeout", "scheduled"),
            Edge("started", "request_cancel", "cancel_requested"),
            Edge("cancel_requested", "timeout", "timed_out"),
            Edge("*", "cancel", "canceled"),
            Edge("*", "fail", "failed"),
        ],
    )


ACTIVITY = activity()
