"""An AWS Step Functions task with `Retry`, `Catch` and a heartbeat.

python -m mam_fsm verify step_functions_task:WORKFLOW

`TimeoutSeconds` bounds each try, and a missed heartbeat is a timeout too. Each retrier has its own
`MaxAttempts`, which counts the retries and not the first try. What is not retried is caught.
"""

from mam_fsm import Edge, Spec, State


def workflow(timeout=86400, task_timeout=300, heartbeat=60, on_timeout=2, on_error=3, max_delay=30):
    return Spec(
        "order",
        initial="Charge",
        deadline=timeout,
        states=[
            State("Charge", deadline=task_timeout, heartbeat=heartbeat),
            # `MaxDelaySeconds`. Each retry gives its own interval as `within`.
            State("retry_wait", deadline=max_delay),
            State("Refund", deadline=120),
            State("Succeeded", outcome="success"),
            State("Failed", outcome="failure"),
            State("Aborted", outcome="cancelled"),
        ],
        edges=[
            Edge("Charge", "succeed", "Succeeded"),
            Edge("Charge", "timeout", "retry_wait", limit=on_timeout, otherwise="Refund"),
            Edge("Charge", "task_failed", "retry_wait", limit=on_error, otherwise="Refund"),
            Edge("retry_wait", "timeout", "Charge"),
            Edge("Refund", "succeed", "Failed"),
            Edge("Refund", "timeout", "Failed"),
            Edge("*", "cancel", "Aborted"),
            Edge("*", "fail", "Failed"),
        ],
    )


WORKFLOW = workflow()
