"""`mam-fsm govern run`: run the queue as it falls due."""

import signal
import sys
from functools import partial

import click

from mam_fsm.cli import options
from mam_fsm.cli.decision_lines import say_decision
from mam_fsm.cli.governor_options import load_policy, policy_option
from mam_fsm.cli.opening import open_registry
from mam_fsm.cli.options import json_option
from mam_fsm.cli.output import REFUSED, complain, say
from mam_fsm.governor import Governor, Policy
from mam_fsm.launch.queue import QueueRunner
from mam_fsm.launch.spawn import COMMAND_SPEC, SpawnCommand
from mam_fsm.registry import Job, JobFailed
from mam_fsm.signals import STOPS, handling


@click.command("run", context_settings={"allow_interspersed_args": False})
@policy_option
@click.option("--follow", is_flag=True, help="Wait for more when the queue is empty or tripped.")
@options.spec_option
@options.deadline_option
@json_option
@click.argument("argv", metavar="-- CMD...", nargs=-1, required=True)
def command(
    policy_path: str | None,
    follow: bool,
    spec: str | None,
    deadlines: options.Deadlines,
    as_json: bool,
    argv: tuple[str, ...],
) -> None:
    """Drain the queue as it falls due, and run each spawn as a job.

    CMD gets $MAM_TASK_ID, $MAM_HEAD_SHA and $MAM_TERMINAL_STATE. It may drive its job as under
    exec; if it sends no event, its exit status decides. Each decision is printed.

    It returns when the queue is empty and its jobs have ended: with 1 if one did not succeed, and
    with 3 if a trip or a fault still holds the queue.

    \b
    Examples:
      mam-fsm govern run -- ./follow-up.sh
      mam-fsm govern run --policy policy.toml --follow -- ./follow-up.sh
    """
    spawn = SpawnCommand(argv, policy_path)
    chosen = options.choose_spec(spec, deadlines, COMMAND_SPEC)
    policy = load_policy(policy_path) or Policy()
    runner = QueueRunner(
        Governor(open_registry(), policy, chosen, reserve=True),
        spawn,
        on_decision=partial(say_decision, as_json=as_json),
        on_end=_say_end,
        stdout=sys.stderr if as_json else None,
    )
    stops: list[int] = []
    with handling(STOPS, stops.append):
        runner.run(follow, stops)
    if signal.SIGINT in stops:
        raise KeyboardInterrupt
    sys.exit(REFUSED if runner.holding is not None and not stops else int(runner.failed))


def _say_end(job: Job) -> None:
    if job.outcome == "success":
        say(f"job {job.id} {job.state}", err=True)
    else:
        complain(str(JobFailed(job)))
