"""`mam-fsm create`: a job with no owner."""

from typing import Any

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import open_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import record, say, say_json
from mam_fsm.errors import BadInput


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

    Only its deadlines bound it: by default it fails if nobody starts it within 5 minutes.

    \b
    Examples:
      job=$(mam-fsm create --data '{"pr": 12}')
      mam-fsm create --task "Fix the flaky login test" --deadline pending=8h
      mam-fsm create --task "Use the parser" --spec unattended --needs parser
      mam-fsm create --id release-7 --spec deploy.toml
    """
    if task is not None:
        data = (data or {}) | {"task": options.read_task(task)}
        if not data["task"].strip():
            raise BadInput("the task is blank")
    chosen = options.choose_spec(spec, deadlines)
    job = open_registry().create(chosen, id, data, parent=parent, needs=needs)
    if as_json:
        say_json(record(job))
    else:
        say(job.id)
