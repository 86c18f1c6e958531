"""`mam-fsm create`: a job with no owner."""

from typing import Any

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import open_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json
from mam_fsm.delegation.tasks import task_in, with_task


@click.command("create")
@click.option("--id", metavar="ID", type=options.job_id, help="A name for the job.")
@click.option("--task", metavar="TEXT", help='What work should do; "-" reads standard input.')
@options.data_option
@options.spec_option
@options.deadline_option
@options.parent_option
@options.needs_option
@json_option
def command(
    id: str | None,
    task: str | None,
    data: dict[str, Any] | None,
    spec: str | None,
    deadlines: options.Deadlines,
    parent: str | None,
    needs: list[str],
    as_json: bool,
) -> None:
    """Create a job with no owner, and print its id.

    Only its deadlines bound it. A job with a task is by default unattended, and has 12 hours. Any
    other is on the lifecycle, and fails if nobody starts it within 5 minutes.

    \b
    Examples:
      job=$(mam-fsm create --data '{"pr": 12}')
      mam-fsm create --task "Fix the flaky login test" --deadline job=2d
      mam-fsm create --task "Use the parser" --needs parser
      mam-fsm create --id release-7 --spec deploy.toml
    """
    if task is not None:
        data = with_task(data, options.read_task(task))
    if spec is None and task_in(data or {}):
        spec = "unattended"
    chosen = options.choose_spec(spec, deadlines)
    job = open_registry().create(chosen, id, data, parent=parent, needs=needs)
    if as_json:
        say_json(record(job))
    else:
        say(job.id)
