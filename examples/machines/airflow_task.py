"""An Airflow task instance: retries, under the timeout of its DAG run.

python -m mam_fsm verify airflow_task:TASK

`execution_timeout` bounds each try, and `retry_delay` is the pause before the next. A task can be
queued for the scheduler's `task_queued_timeout`. Only `dagrun_timeout` bounds the wait for upstream
tasks and for a slot.
"""

from mam_fsm import Edge, Group, Spec, State


def task(dagrun_timeout=14400, execution_timeout=1800, retries=2, retry_delay=300, queued=600):
    return Spec(
        "task_instance",
        initial="none",
        deadline=dagrun_timeout,
        states=[
            State("none"),
            State("scheduled"),
            State("queued", deadline=queued),
            State("running", deadline=execution_timeout),
            State("up_for_retry", deadline=retry_delay),
            State("success", outcome="success"),
            State("failed", outcome="failure"),
            State("upstream_failed", outcome="failure"),
            State("skipped", outcome="cancelled"),
        ],
        groups=[Group("try", ["queued", "running"])],
        edges=[
            Edge("none", "schedule", "scheduled"),
            Edge("none", "upstream_fails", "upstream_failed"),
            Edge("scheduled", "queue", "queued"),
            Edge("queued", "start", "running"),
            Edge("running", "succeed", "success"),
            *(
                Edge("try", why, "up_for_retry", retries, "failed", budget="retries")
                for why in ("error", "timeout")
            ),
            Edge("up_for_retry", "timeout", "scheduled"),
            Edge("*", "skip", "skipped"),
            Edge("*", "fail", "failed"),
        ],
    )


TASK = task()
