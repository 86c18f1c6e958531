"""`mam-fsm exec`: the `with` block for scripts."""

import signal
import sys
from contextlib import suppress
from typing import Any

import click

from mam_fsm.agents.process import ending, find_program
from mam_fsm.cli import options
from mam_fsm.cli.opening import open_registry
from mam_fsm.cli.output import complain, exit_with
from mam_fsm.launch.script import GRACE, run_script
from mam_fsm.launch.spawn import COMMAND_SPEC


@click.command("exec", context_settings={"allow_interspersed_args": False})
@options.id_option
@options.data_option
@options.spec_option
@options.deadline_option
@options.parent_option
@options.needs_option
@click.option(
    "--grace",
    metavar="TIME",
    type=options.seconds,
    default=f"{GRACE:g}s",
    show_default=True,
    help="How long CMD may go on once its job has succeeded.",
)
@click.argument("argv", metavar="-- CMD...", nargs=-1, required=True)
def command(
    id: str | None,
    data: dict[str, Any] | None,
    spec: str | None,
    deadlines: options.Deadlines,
    parent: str | None,
    needs: list[str],
    grace: float,
    argv: tuple[str, ...],
) -> None:
    """Run a script that drives a job, and end the job however it exits.

    CMD finds its job in $MAM_JOB_ID and $MAM_REGISTRY_DIR, so its own mam-fsm calls need no
    options. It keeps the terminal and is passed any signal. If the job ends first, CMD and its
    children are stopped. By default the job has an hour in pending, and an hour in running.

    \b
    Examples:
      mam-fsm exec -- ./my-loop.sh
      mam-fsm exec --id nightly --deadline running=2h -- ./my-loop.sh --all
      mam-fsm exec -- sh -c 'make test && mam-fsm status --set completed'
    """
    find_program(argv)
    chosen = options.choose_spec(spec, deadlines, COMMAND_SPEC)
    scope = open_registry().job(chosen, id, data, adopt=True, parent=parent, needs=needs)
    ran = run_script(scope, argv, grace=grace)
    if ran.interrupt == signal.SIGINT and (ran.status or ran.job.outcome != "success"):
        with suppress(SystemExit):
            exit_with(ran.job)
        raise KeyboardInterrupt
    exit_with(ran.job)
    if ran.status is None:
        complain(f"job {ran.job.id} is {ran.job.state}, so {argv[0]} was stopped; see --grace")
    elif ran.status:
        complain(f"job {ran.job.id} is {ran.job.state}, but {argv[0]} then {ending(ran.status)}")
        sys.exit(1)
