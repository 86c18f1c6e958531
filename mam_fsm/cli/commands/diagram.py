"""`mam-fsm diagram`: draw a spec, or the path that a job took."""

import click

from mam_fsm.cli.completion import complete_job
from mam_fsm.cli.opening import existing_registry
from mam_fsm.cli.output import say
from mam_fsm.cli.spec_loading import SPEC_HELP, load_spec
from mam_fsm.errors import BadInput
from mam_fsm.machine.diagrams import FORMATS, diagram
from mam_fsm.machine.wording import quoted


@click.command(
    "diagram",
    help=f"""Draw a spec, or the path that a job took.

    {SPEC_HELP} A job is drawn on the spec stored with it, so --job needs no SPEC.

    \b
    Examples:
      mam-fsm diagram lifecycle
      mam-fsm diagram deploy.toml --format svg > deploy.svg
      mam-fsm diagram --job 7f3a --format markdown
    """,
)
@click.argument("source", metavar="[SPEC]", required=False)
@click.option(
    "-f",
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="mermaid",
    show_default=True,
    help="svg needs Graphviz; markdown is a table.",
)
@click.option(
    "--job", metavar="ID", shell_complete=complete_job, help="Mark the path that this job took."
)
def command(source: str | None, format: str, job: str | None) -> None:
    path = []
    if job is not None:
        reg = existing_registry()
        spec = reg.spec(job)
        path = [row.event for row in reg.history(job)]
        # Deadlines and limits may differ: `delegate` stretches the lifecycle's.
        if source is not None and load_spec(source).name != spec.name:
            raise BadInput(f"job {job} runs {quoted(spec.name)}, not {source}; leave SPEC out")
    elif source is not None:
        spec = load_spec(source)
    else:
        raise click.UsageError("Give a SPEC, or --job ID.")
    say(diagram(spec, format, path=path).removesuffix("\n"))
