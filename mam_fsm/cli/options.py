"""Options that several subcommands take."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from mam_fsm.cli.completion import complete_job
from mam_fsm.files import read_stream, read_text
from mam_fsm.text import MIB, one_line, parse_duration

if TYPE_CHECKING:
    from mam_fsm.machine import Spec

Deadlines = Sequence[tuple[str, float]]


def seconds(text: str) -> float:
    return parse_duration(text)


def deadline(text: str) -> tuple[str, float]:
    state, _, span = text.rpartition("=")
    if not state:
        raise ValueError(f'"{one_line(text, 40)}" is not STATE=TIME, such as running=10m')
    return state, seconds(span)


def json_object(text: str) -> dict[str, Any]:
    """Read a JSON object, or the file that `@FILE` names."""
    # orjson would round an integer past 64 bits, where this lets it be refused.
    import json

    from mam_fsm.registry.inputs import encode_data

    try:
        data: dict[str, Any] = json.loads(read_text(text[1:]) if text.startswith("@") else text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from error
    encode_data(data)
    return data


def job_id(text: str) -> str:
    from mam_fsm.registry.inputs import check_id

    return check_id(text)


def read_task(task: str) -> str:
    """Return the task, which `-` takes from standard input."""
    return read_stream(sys.stdin.buffer, "the task", MIB).strip() if task == "-" else task


def choose_spec(
    source: str | None, deadlines: Deadlines, default: "Spec | None" = None
) -> "Spec | None":
    """Return the spec that `--spec` and `--deadline` ask for."""
    if source is None and not deadlines:
        return default

    from mam_fsm.cli.spec_loading import load_spec, with_deadlines

    spec = default if default and source is None else load_spec(source or "lifecycle")
    return with_deadlines(spec, deadlines)


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command its job's `id`: an argument, `--job`, or the job that it runs inside of."""

    @click.argument(
        "given", metavar="[ID]", type=job_id, required=False, shell_complete=complete_job
    )
    @_job_option(required=False)
    @wraps(command)
    def with_job(given: str | None, id: str | None, **others: Any) -> None:
        source = click.get_current_context().get_parameter_source("id")
        if given and id not in (None, given) and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError("Give the job's id once: as an argument, or with --job.")
        if not (chosen := given or id):
            raise click.UsageError("Missing option '-j' / '--job', or a job's id as an argument.")
        command(id=chosen, **others)

    return with_job


def _ambient_job() -> str | None:
    from mam_fsm import inside

    return inside.variables().get(inside.JOB_ID) or None


def _required(ctx: click.Context, param: click.Parameter, id: str | None) -> str | None:
    if id is None and not ctx.resilient_parsing:
        raise click.MissingParameter(ctx=ctx, param=param)
    return id


def _job_option(required: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "-j",
        "--job",
        "id",
        metavar="ID",
        type=job_id,
        default=_ambient_job,
        callback=_required if required else None,
        shell_complete=complete_job,
        help="The job. Default: $MAM_JOB_ID, which exec sets.",
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reason_option = click.option("--reason", metavar="WORD", help="Why, in a word.")
detail_option = click.option("--detail", metavar="TEXT", help="The longer story, for show.")
job_option = _job_option(required=True)
id_option = click.option(
    "--id",
    metavar="ID",
    type=job_id,
    shell_complete=complete_job,
    help="A name for the new job, or a job that waits for an owner.",
)
data_option = click.option(
    "--data", metavar="JSON|@FILE", type=json_object, help="Keys to store with the job."
)
spec_option = click.option(
    "--spec",
    metavar="SPEC",
    help="lifecycle, unattended, a JSON or TOML file, or module:name.",
)
deadline_option = click.option(
    "--deadline",
    "deadlines",
    metavar="STATE=TIME",
    type=deadline,
    multiple=True,
    help="Change the clock of a state, a group or the job: running=10m, job=8h. Repeatable.",
)
parent_option = click.option(
    "--parent",
    metavar="ID",
    type=job_id,
    shell_complete=complete_job,
    help="A job whose end cancels this one.",
)
needs_option = click.option(
    "--needs",
    metavar="ID[,ID]",
    type=lambda text: [job_id(id.strip()) for id in text.split(",")],
    multiple=True,
    callback=lambda _context, _option, lists: [id for ids in lists for id in ids],
    shell_complete=complete_job,
    help="A job that must succeed first. Repeatable.",
)
