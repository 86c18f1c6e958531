"""`exec` and `pickup`: the commands that run a program of the user's as a job."""

import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from mam_fsm.agents.process import ending, find_program
from mam_fsm.cli import options
from mam_fsm.cli.govern import load_policy, policy_option
from mam_fsm.cli.opening import open_registry
from mam_fsm.cli.output import (
    REFUSED,
    complain,
    complain_of,
    exit_unless_success,
    say_result,
)
from mam_fsm.governor import Decision, Governor, Policy, evaluate_spawn
from mam_fsm.launch.script import GRACE, run_script
from mam_fsm.launch.spawn import COMMAND_SPEC, SpawnCommand, pick_up

_PICKUP_STATUS = {
    "CLOSEOUT_DONE": 0,
    "LAUNCH_FAILED": 1,
    "BAD_RESULT": 2,
    "SPAWN_GOVERNOR_BLOCKED": REFUSED,
    "OWNER_PROOF_FAILED": REFUSED,
}


@click.command("exec", context_settings={"allow_interspersed_args": False})
@options.id_option
@options.new_job_options
@options.time_option(
    "--grace",
    default=f"{GRACE:g}s",
    show_default=True,
    help="How long CMD may go on once its job has succeeded.",
)
@click.argument("argv", metavar="-- CMD...", nargs=-1, required=True)
def exec_command(
    spec: str | None, deadlines: options.Deadlines, grace: float, argv: tuple[str, ...], **new: Any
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
    ran = run_script(open_registry().job(chosen, adopt=True, **new), argv, grace=grace)
    if ran.interrupt == signal.SIGINT and (ran.status or ran.job.outcome != "success"):
        if ran.job.outcome != "success":
            complain_of(ran.job)
        raise KeyboardInterrupt
    exit_unless_success(ran.job)
    if ran.status is None:
        complain(f"job {ran.job.id} is {ran.job.state}, so {argv[0]} was stopped; see --grace")
    elif ran.status:
        complain(f"job {ran.job.id} is {ran.job.state}, but {argv[0]} then {ending(ran.status)}")
        sys.exit(1)


@click.command("pickup")
@click.argument("file", type=click.Path())
@click.argument("argv", metavar="-- CMD...", nargs=-1, required=True)
@policy_option
@click.option(
    "--owner-gate", metavar="SHELL", help="A shell command that must succeed before CMD runs."
)
@click.option("--detach", is_flag=True, help="CMD only launches: leave the job for another owner.")
@options.spec_option
@options.deadline_option
@click.option("--counters", type=click.Path(), help="Count in this file, and use no registry.")
@click.option("--ledger", type=click.Path(), help="With --counters: results already handled.")
@click.option("--decisions", type=click.Path(), help="With --counters: the decision log.")
@click.option("--marker", type=click.Path(), help="With --counters: the circuit's marker.")
@click.option("--flag", type=click.Path(), help="With --counters: gets `blocked` at a trip.")
@click.option("--live", is_flag=True, help="With --counters: a spawn is still live.")
@options.json_option
def pickup_command(
    file: str,
    argv: tuple[str, ...],
    policy_path: str | None,
    owner_gate: str | None,
    detach: bool,
    spec: str | None,
    deadlines: options.Deadlines,
    counters: str | None,
    as_json: bool,
    **on_files: Any,
) -> None:
    """Run a command for a result file, if the governor allows it.

    FILE is a JSON object with task_id, head_sha and terminal_state, which CMD gets as
    $MAM_TASK_ID, $MAM_HEAD_SHA and $MAM_TERMINAL_STATE. CMD runs as the spawn's job, as under
    exec; if it sends no event, its exit status decides. The verdict is printed last.

    \b
    Examples:
      mam-fsm pickup result.json -- ./follow-up.sh
      mam-fsm pickup result.json --detach -- ./start-in-background.sh
      mam-fsm pickup result.json --counters state/counters.json -- ./follow-up.sh
    """
    spawn, policy = SpawnCommand(argv, policy_path), load_policy(policy_path)
    governor: Governor | Callable[[dict[str, Any]], Decision]
    if counters is None:
        if given := [name for name, value in on_files.items() if value]:
            raise click.UsageError(f"--{given[0]} goes with --counters.")
        chosen = options.choose_spec(spec, deadlines, None if detach else COMMAND_SPEC)
        governor = Governor(open_registry(), policy, chosen, reserve=True)
    elif spec or deadlines or detach:
        raise click.UsageError("--counters makes no job for --spec, --deadline or --detach.")
    else:
        governor = partial(_ask_files, counters, policy, **on_files)
    picked = pick_up(file, spawn, governor, owner_gate=owner_gate, detach=detach)
    if picked.detail and not as_json:
        complain(picked.detail)
    decision = None if picked.decision is None else picked.decision.to_dict()
    result = {"verdict": picked.verdict, "detail": picked.detail, "decision": decision}
    say_result(picked.verdict, result, as_json)
    sys.exit(_PICKUP_STATUS[picked.verdict])


def _ask_files(
    counters: Any, policy: Policy | None, candidate: dict[str, Any], **given: Any
) -> Decision:
    record = evaluate_spawn(
        candidate,
        counters_path=counters,
        ledger_path=given["ledger"],
        live_lock_present=given["live"],
        decisions_path=given["decisions"],
        circuit_marker_path=given["marker"],
        p0b_flag_path=given["flag"],
        policy=policy,
    )
    return Decision.from_dict(record)
