"""Options of `govern` and `pickup`: a candidate, a policy, a decision log."""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import existing_registry
from mam_fsm.files import parse_document, read_stream
from mam_fsm.governor import Policy, candidate_from
from mam_fsm.governor.candidates import FIELDS, parse
from mam_fsm.governor.pickup import read_result
from mam_fsm.text import MIB

_policy_option = partial(
    click.option, "--policy", "policy_path", metavar="FILE", envvar="MAM_POLICY", type=click.Path()
)
_POLICY_HELP = "A TOML or JSON file of limits. Default: $MAM_POLICY, else"
policy_option = _policy_option(help=f"{_POLICY_HELP} the built-in limits.")
last_policy_option = _policy_option(help=f"{_POLICY_HELP} the policy last used here.")
decisions_option = click.option(
    "--decisions", "log_path", type=click.Path(), help="Read this decision log, not the registry."
)


def load_policy(path: str | None) -> Policy | None:
    return None if path is None else Policy.load(path)


def takes_candidate(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command its `candidate`, from a file, an ended job, or options over either."""

    @click.argument("file", type=click.Path(allow_dash=True), required=False)
    @click.option("--job", metavar="ID", type=options.job_id, help="An ended job, not a FILE.")
    @click.option("--task-id", metavar="ID", help="The task that has ended.")
    @click.option("--head-sha", metavar="SHA", help="The commit that it ended on.")
    @click.option("--state", "terminal_state", help="completed, failed, blocked or crash.")
    @click.option("--parent", metavar="ID", help="The job that asks. Default: $MAM_JOB_ID.")
    @wraps(command)
    def with_candidate(file: str | None, job: str | None, **given: Any) -> None:
        fields = {name: given.pop(name) for name in (*FIELDS, "parent")}
        fields = {name: value for name, value in fields.items() if value is not None}
        if file and job:
            raise click.UsageError("Give a FILE or --job, not both.")
        if file == "-":
            name = "standard input"
            fields = parse_document(read_stream(sys.stdin.buffer, name, MIB), name) | fields
        elif file:
            fields = read_result(file) | fields
        elif job:
            fields = candidate_from(existing_registry().get(job)) | fields
        elif not fields.keys() >= set(FIELDS):
            raise click.UsageError("Give a FILE, --job, or --task-id, --head-sha and --state.")
        command(candidate=parse(fields).fields, **given)

    return with_candidate
