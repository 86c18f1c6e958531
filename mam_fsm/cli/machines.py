"""`verify` and `diagram`: the commands about a spec."""

import sys

import attrs
import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import edges_taken, existing_registry
from mam_fsm.cli.output import say, say_json
from mam_fsm.errors import BadInput
from mam_fsm.machine import Spec
from mam_fsm.machine.diagrams import FORMATS
from mam_fsm.machine.spec import diagram, verify
from mam_fsm.machine.verifier import Proof, Violation, proofs_in_words
from mam_fsm.text import abridged, bare, counted, quoted

_MOST_SHOWN = 50


@click.command(
    "verify",
    help=f"""Prove how long a run of a spec can take, its turns, and its checks.

    {options.SPEC_HELP} The exit status is 0 if it is safe, 1 if it is not,
    and 2 if it cannot be read.

    \b
    Examples:
      mam-fsm verify lifecycle
      mam-fsm verify deploy.toml --json
      mam-fsm verify myapp.machines:DEPLOY
    """,
)
@click.argument("source", metavar="SPEC")
@options.json_option
def verify_command(source: str, as_json: bool) -> None:
    spec = options.load_spec(source)
    proof = verify(spec)
    if as_json:
        say_json(_as_json(spec, proof))
    elif proof.worst_case is None:
        say(f"{bare(spec.name)} is not safe: {counted(len(proof.violations), 'violation')}.")
        _say_findings(proof.violations, "")
    else:
        ends, *others = proofs_in_words(proof)
        seconds = f" ({proof.worst_case:,.15g} s)" if proof.worst_case >= 60 else ""
        say(f"{bare(spec.name)} is safe: every run {ends}{seconds}.")
        for phrase in others:
            say(f"Every run {phrase}.")
        if proof.worst_turns is None:
            say("Its turns are not counted, since no state has `turns`.")
        if not spec.requires:
            say("It has no `requires`, so no check is proved.")
        if proof.worst_run is None:
            say("Each figure is an upper bound, and it may be that no run reaches it.")
        elif spec.takeovers:
            say("Longest run: its owner dies, and no other takes it before the deadline.")
        else:
            say(f"Longest run: {_events(proof.worst_run)}")
    if not as_json:
        _say_findings(proof.warnings, "warning, ")
    sys.exit(0 if proof.ok else 1)


def _as_json(spec: Spec, proof: Proof) -> dict[str, object]:
    return {
        "name": spec.name,
        "ok": proof.ok,
        "worst_case": proof.worst_case,
        "worst_turns": proof.worst_turns,
        "requires": [attrs.asdict(require) for require in spec.requires],
        "exact": proof.exact,
        "worst_run": proof.worst_run,
        "violations": [*map(_record, proof.violations)],
        "warnings": [*map(_record, proof.warnings)],
    }


def _record(found: Violation) -> dict[str, object]:
    keys = ("rule", "state", "states", "message", "trace", "cycle")
    return {key: getattr(found, key) for key in keys}


def _say_findings(findings: tuple[Violation, ...], kind: str) -> None:
    for found in findings[:_MOST_SHOWN]:
        say(f"\n{kind}{found.rule}: {found.message}")
        if found.trace:
            say(f"  To get there: {_events(found.trace)}")
    if len(findings) > _MOST_SHOWN:
        say(f"\n… and {len(findings) - _MOST_SHOWN:,} more; --json lists them all.")


def _events(events: tuple[str, ...]) -> str:
    return abridged([bare(event) for event in events]) or "(no events)"


@click.command(
    "diagram",
    help=f"""Draw a spec, or the path that a job took.

    {options.SPEC_HELP} A job is drawn on the spec stored with it, so --job needs no SPEC.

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
@options.option_naming_job("--job", help="Mark the path that this job took.")
def diagram_command(source: str | None, format: str, job: str | None) -> None:
    path = []
    if job is not None:
        reg = existing_registry()
        spec = reg.spec(job)
        path = edges_taken(reg, job)
        # Deadlines and limits may differ: `delegate` stretches the lifecycle's.
        if source is not None and options.load_spec(source).name != spec.name:
            raise BadInput(f"job {job} runs {quoted(spec.name)}, not {source}; leave SPEC out")
    elif source is not None:
        spec = options.load_spec(source)
    else:
        raise click.UsageError("Give a SPEC, or --job ID.")
    say(diagram(spec, format, path=path).removesuffix("\n"))
