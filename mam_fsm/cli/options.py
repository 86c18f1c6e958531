"""The options that several commands take: reading their values, and completing them in a shell."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial, reduce, wraps
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from mam_fsm import inside
from mam_fsm.cli.opening import find_registry
from mam_fsm.errors import BadInput, MamError, SpecError
from mam_fsm.files import read_document, read_stream, read_text
from mam_fsm.machine import Edge, Spec
from mam_fsm.specs import BUILT_IN
from mam_fsm.text import MIB, describe, duration, one_line, parse_duration, quoted, suggest

if TYPE_CHECKING:
    from mam_fsm.registry import Registry

Command = Callable[..., None]
Deadlines = Sequence[tuple[str, float]]
SPEC_HELP = f"SPEC is {', '.join(BUILT_IN)}, a JSON or TOML file, or module:name."
#: Completion offers every live job, and this many of the newest ended ones.
_ENDED_JOBS_OFFERED = 200


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Make one decorator of several options. `--help` lists them in this order."""
    return lambda command: reduce(lambda inner, add: add(inner), reversed(options), command)


def _deadline(text: str) -> tuple[str, float]:
    state, _, span = text.rpartition("=")
    if not state:
        raise ValueError(f'"{one_line(text, 40)}" is not STATE=TIME, such as running=10m')
    return state, parse_duration(span)


def _json_object(text: str) -> dict[str, Any]:
    """Read a JSON object, or the file that `@FILE` names."""
    # orjson would round an integer past 64 bits. json keeps it whole, so that it is refused below.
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
    source: str | None, deadlines: Deadlines, default: Spec | None = None
) -> Spec | None:
    """Return the spec that `--spec` and `--deadline` ask for, starting from `default`."""
    if source is None and not deadlines:
        return default
    spec = default if default and source is None else load_spec(source or "lifecycle")
    return _with_deadlines(spec, deadlines)


def load_spec(source: str) -> Spec:
    """Return the spec that a built-in name, a file or `module:name` stands for."""
    if source in BUILT_IN:
        return BUILT_IN[source]
    if not os.path.exists(source):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if re.fullmatch(r"\w[\w.]*:[\w.]+", source):
            return _imported(source)
        if re.fullmatch(r"[\w-]*", source):
            raise BadInput(
                f"{quoted(source)} is no file or built-in spec; {suggest(source, BUILT_IN)}"
            )
    if re.search(r"\.py(:[\w.]+)?$", source):
        raise BadInput(f"name a spec in {quoted(source)} as module:name, from its folder")
    document = read_document(source)
    try:
        return Spec.from_dict(document)
    except SpecError as error:
        raise SpecError(f"{source}: {error}") from None


def name_of_spec(source: str) -> str:
    """Return the name of the spec in a file or a module. Any other text is a name already."""
    return load_spec(source).name if re.search(r"[/:]|\.(toml|json)$", source) else source


def _with_deadlines(spec: Spec, deadlines: Deadlines) -> Spec:
    """Return the spec with other clocks for some of its states and groups, or for the `job`."""
    table, wanted = spec.table, dict(deadlines)
    if len(wanted) < len(deadlines):
        raise BadInput("--deadline sets one clock twice; give each once")
    whole = spec.deadline
    if "job" not in (*table.states, *table.groups):
        whole = wanted.pop("job", whole)
    edges = list(spec.edges)
    for name, span in wanted.items():
        if whole is not None and span > whole:
            raise BadInput(
                f"{name} cannot have {duration(span)}, since the whole job has {duration(whole)}; "
                "add --deadline job=TIME"
            )
        if name not in table.groups:
            # A state that had no clock has no `timeout` edge, so its new clock fails the job.
            its_edges = table.edges[spec.state(name).name]
            if "timeout" not in its_edges and "fail" in its_edges:
                edges.append(Edge(name, "timeout", its_edges["fail"].dst))
    states = [attrs.evolve(s, deadline=wanted.get(s.name, s.deadline)) for s in spec.states]
    groups = [attrs.evolve(g, deadline=wanted.get(g.name, g.deadline)) for g in spec.groups]
    return attrs.evolve(spec, states=states, groups=groups, edges=edges, deadline=whole)


def _imported(source: str) -> Spec:
    module, name = source.split(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        # What the module prints is no result, and its sys.exit(0) must not pass for a proof.
        with redirect_stdout(sys.stderr):
            found = attrgetter(name)(importlib.import_module(module.removesuffix(".py")))
            spec = found() if callable(found) else found
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot load {source}: {describe(error)}") from error
    if not isinstance(spec, Spec):
        raise BadInput(
            f"{source} is a {type(spec).__name__}; name a Spec, or a function that returns one "
            "(Spec.from_transitions reads a transitions.Machine)"
        )
    return spec


def _completer(
    words: "Callable[[Registry, str], Iterable[str]]",
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Make a completer from a function of the registry and of `--job`."""

    def complete(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
        with suppress(MamError), ctx.scope():
            if reg := find_registry():
                found = words(reg, ctx.params.get("id") or "")
                return [word for word in found if word.startswith(start)]
        return []

    return complete


@_completer
def complete_job(reg: "Registry", _: str) -> Iterable[str]:
    jobs = reg.jobs(live=True) + reg.jobs(live=False, limit=_ENDED_JOBS_OFFERED, newest_first=True)
    return (job.id for job in jobs)


@_completer
def complete_event(reg: "Registry", id: str) -> Iterable[str]:
    return reg.spec(id).events(reg.get(id).state)


@_completer
def complete_state(reg: "Registry", id: str) -> Iterable[str]:
    return (state.name for state in reg.spec(id).states)


def takes_job(command: Command) -> Command:
    """Give a command its job's `id`: an argument, `--job`, or the job that it runs inside of."""

    @click.argument(
        "given", metavar="[ID]", type=job_id, required=False, shell_complete=complete_job
    )
    @_job_option()
    @wraps(command)
    def with_job(given: str | None, id: str | None, **others: Any) -> None:
        source = click.get_current_context().get_parameter_source("id")
        if given and id not in (None, given) and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError("Give the job's id once: as an argument, or with --job.")
        if not (chosen := given or id):
            raise click.UsageError("Missing option '-j' / '--job', or a job's id as an argument.")
        command(id=chosen, **others)

    return with_job


def _enclosing_job() -> str | None:
    return inside.variables().get(inside.JOB_ID) or None


def _required(ctx: click.Context, param: click.Parameter, id: str | None) -> str | None:
    if id is None and not ctx.resilient_parsing:
        raise click.MissingParameter(ctx=ctx, param=param)
    return id


#: Each makes an option as `click.option` does: one that takes a TIME, and one that names a job.
time_option = partial(click.option, metavar="TIME", type=parse_duration)
option_naming_job = partial(click.option, metavar="ID", type=job_id, shell_complete=complete_job)

_job_option = partial(
    option_naming_job,
    "-j",
    "--job",
    "id",
    default=_enclosing_job,
    help="The job. Default: $MAM_JOB_ID, which exec sets.",
)
job_option = _job_option(callback=_required)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reason_option = click.option("--reason", metavar="WORD", help="Why, in a word.")
detail_option = click.option("--detail", metavar="TEXT", help="The longer story, for show.")
id_option = option_naming_job(
    "--id", help="A name for the new job, or a job that waits for an owner."
)
data_option = click.option(
    "--data", metavar="JSON|@FILE", type=_json_object, help="Keys to store with the job."
)
spec_option = click.option(
    "--spec", metavar="SPEC", help="lifecycle, unattended, a JSON or TOML file, or module:name."
)
deadline_option = click.option(
    "--deadline",
    "deadlines",
    metavar="STATE=TIME",
    type=_deadline,
    multiple=True,
    help="Change the clock of a state, a group or the job: running=10m, job=8h. Repeatable.",
)
new_job_options = together(
    data_option,
    spec_option,
    deadline_option,
    option_naming_job("--parent", help="A job whose end cancels this one."),
    click.option(
        "--needs",
        metavar="ID[,ID]",
        type=lambda text: [job_id(id.strip()) for id in text.split(",")],
        multiple=True,
        callback=lambda _context, _option, lists: [id for ids in lists for id in ids],
        shell_complete=complete_job,
        help="A job that must succeed first. Repeatable.",
    ),
    click.option(
        "--priority",
        metavar="N",
        type=int,
        default=0,
        help="Among waiting jobs, the higher is taken first. Default: 0.",
    ),
)
