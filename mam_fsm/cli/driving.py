"""The commands that create one job, move it and wait for it.

Shell loops call these often, so whatever `status` does not need is imported where it is used.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import click

from mam_fsm.cli import options, orphans
from mam_fsm.cli.opening import edges_taken, existing_registry, open_registry
from mam_fsm.cli.output import (
    REFUSED,
    complain,
    exit_unless_success,
    say,
    say_json,
    say_result,
    say_state,
)
from mam_fsm.errors import InvalidTransition, JobExists, JobFinished, StaleVersion
from mam_fsm.files import read_stream
from mam_fsm.registry import Job, Registry, creating, ties
from mam_fsm.registry.creating import NewJob
from mam_fsm.registry.job import reason_in_words
from mam_fsm.registry.limits import DAY
from mam_fsm.registry.rows import as_job
from mam_fsm.text import MIB, counted, duration


@click.command("create")
@click.option("--id", metavar="ID", type=options.job_id, help="A name for the job.")
@click.option("--task", metavar="TEXT", help='What work should do; "-" reads standard input.')
@options.new_job_options
@options.json_option
def create_command(
    id: str | None,
    task: str | None,
    data: dict[str, Any] | None,
    spec: str | None,
    deadlines: options.Deadlines,
    parent: str | None,
    needs: list[str],
    priority: int,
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
    has_task = False
    if task is not None or data:
        from mam_fsm.delegation.briefs import task_in, with_task

        if task is not None:
            data = with_task(data, options.read_task(task))
        has_task = bool(task_in(data or {}))
    if spec is None and has_task:
        spec = "unattended"
    chosen = options.choose_spec(spec, deadlines)
    new = NewJob.of(chosen, id, data, parent, needs, priority)
    reg = open_registry()
    if has_task:
        from mam_fsm.delegation import terms
        from mam_fsm.worktrees.checkout import why_id_is_taken

        memo = terms.for_new_job()
        new = attrs.evolve(new, memo=memo)
        if id and (made_in := memo.get("made_in")):
            terms.refuse_new_id(reg.core, id, why_id_is_taken(Path(made_in["folder"]), id))
    job = as_job(reg.core.attempt(creating.create, new.made_here(reg.location)))
    say_result(job.id, job, as_json)


@click.command("send")
@options.job_option
@click.argument("event", shell_complete=options.complete_event)
@options.reason_option
@options.detail_option
@options.data_option
@click.option("--version", type=int, metavar="N", help="Only if the job is still at this version.")
@options.time_option("--within", help="Time the next state out by then.")
@click.option("--key", metavar="KEY", help="Name this send, so that a second one does nothing.")
@options.json_option
def send_command(
    id: str,
    event: str,
    reason: str | None,
    detail: str | None,
    data: dict[str, Any] | None,
    version: int | None,
    within: float | None,
    key: str | None,
    as_json: bool,
) -> None:
    """Send a job an event, and print its new state.

    The exit status is 3 if the event is refused, and 1 if it ends the job by using up a limit.

    \b
    Examples:
      mam-fsm send --job 7f3a inject
      mam-fsm send --job 7f3a complete --data '{"pr": 12}'
      mam-fsm send --job 7f3a back_off --within 5m
      mam-fsm send --job 7f3a approve --key "$DELIVERY_ID"
      mam-fsm send fail --reason no_disk --detail "$(df -h .)"
    """
    job = existing_registry().send(id, event, reason, detail, data, version, within=within, key=key)
    say_state(job, as_json)
    if job.outcome and job.reason == "limit":
        exit_unless_success(job)


@click.command("beat")
@options.takes_job
@options.json_option
def beat_command(id: str, as_json: bool) -> None:
    """Restart the heartbeat of a job's state, and print the state.

    It is not a step, and extends no other clock. The exit status is 3 if the job has ended.

    \b
    Examples:
      mam-fsm beat 7f3a
      while mam-fsm beat >/dev/null; do sleep 60; done &
    """
    say_state(existing_registry().beat(id), as_json)


@click.command("status")
@options.takes_job
@click.option(
    "--set",
    "goal",
    metavar="STATE",
    shell_complete=options.complete_state,
    help="First take the shortest legal way there, never by timeout.",
)
@options.reason_option
@options.detail_option
@options.json_option
def status_command(
    id: str, goal: str | None, reason: str | None, detail: str | None, as_json: bool
) -> None:
    """Print a job's state, or move it to one.

    The exit status is 0 whatever the state, and 3 if there is no way to the one asked for.

    \b
    Examples:
      mam-fsm status --job 7f3a
      mam-fsm status --job 7f3a --set running
      mam-fsm status --set error --reason no_disk
    """
    if goal is None and (reason or detail):
        raise click.UsageError("--reason and --detail go with --set.")
    reg = existing_registry()
    say_state(reg.get(id) if goal is None else move_to(reg, id, goal, reason, detail), as_json)


@click.command("wait")
@options.takes_job
@options.time_option("--timeout", help="Give up, with status 124.")
@options.json_option
def wait_command(id: str, timeout: float | None, as_json: bool) -> None:
    """Wait for a job to end, and print its final state.

    The exit status is 0 for a success and 1 for any other end. Giving up leaves the job untouched.

    \b
    Examples:
      mam-fsm wait --job 7f3a && git push
      mam-fsm wait --job 7f3a --timeout 10m --json
    """
    job = existing_registry().wait(id, timeout)
    say_state(job, as_json)
    exit_unless_success(job)


@click.command("cancel")
@options.takes_job
@options.reason_option
@options.detail_option
@click.option("--tree", is_flag=True, help="Also all that was made from it, now and later.")
@options.json_option
def cancel_command(
    id: str, reason: str | None, detail: str | None, tree: bool, as_json: bool
) -> None:
    """End a job now. Its owner stops its agent or script.

    A pane that works on with no owner is interrupted, even if the job has ended.

    \b
    Examples:
      mam-fsm cancel --job 7f3a --reason superseded
      mam-fsm cancel 7f3a --tree
    """
    reg = existing_registry()
    try:
        cancelled = reg.cancel(id, reason, detail, tree=tree)
    except JobFinished:
        if not orphans.at_work(reg, [id]):
            raise
        cancelled = reg.get(id)
    say_state(cancelled, as_json)
    row = reg.core.current(id)
    below = reg.core.read(ties.descendants, row)
    if live := sum(job.outcome is None for job in below):
        count = "1 descendant lives" if live == 1 else f"{live:,} descendants live"
        say(f"{count} on; to end them too: mam-fsm cancel --tree {id}", err=True)
    if not _interrupt_panes(reg, {id, *(job.id for job in below if tree)}):
        sys.exit(1)


def _interrupt_panes(reg: Registry, ids: set[str]) -> bool:
    """Interrupt the panes that no owner will. Say whether all have stopped."""
    have_stopped = True
    for orphan in orphans.find(reg, ids):
        if orphan.interrupt():
            reg.note(orphan.job_id, f"Pane {orphan.pane.name} had no owner, and was interrupted")
            say(f"interrupted pane {orphan.pane.name}", err=True)
        elif words := orphan.work():
            say(f"{words}, and could not be interrupted from here; stop it in tmux", err=True)
            have_stopped = False
    return have_stopped


@click.command("retry")
@click.argument(
    "ids", metavar="[ID]...", nargs=-1, type=options.job_id, shell_complete=options.complete_job
)
@click.option("--failed", is_flag=True, help="Each recent failure that has not been retried.")
@options.time_option("--since", help="How recent a failure is. Default: 1d.")
@click.option(
    "-m",
    "--message",
    metavar="TEXT",
    help='An answer, or what to change, for the agents; "-" reads standard input.',
)
@click.option("--forget-checks", is_flag=True, help="Allow fewer validators and reviewers.")
@options.json_option
def retry_command(
    ids: tuple[str, ...],
    failed: bool,
    since: float | None,
    message: str | None,
    forget_checks: bool,
    as_json: bool,
) -> None:
    """Queue new jobs in place of ended ones, and print their ids.

    Each has the old one's spec, task, work and last objections, and needs the retries of the jobs
    that it needed. A job that succeeded takes -m. The exit status is 3 if one was refused.

    \b
    Examples:
      mam-fsm retry parser use-parser
      mam-fsm retry parser -m "Keep the old flag as an alias"
      mam-fsm retry --failed --since 7d
    """
    if bool(ids) == failed or (since is not None and not failed):
        raise click.UsageError("Give the jobs' ids, or --failed with or without --since.")
    if message == "-":
        message = read_stream(sys.stdin.buffer, "the message", MIB).strip()
    reg = existing_registry()
    if failed:
        since = DAY if since is None else since
        start = reg.now() - since
        chosen = [
            job.id
            for job in reg.iter_jobs(live=False)
            if job.outcome == "failure" and not job.retried_as
            if job.entered_at.timestamp() > start
            if creating.parents_visit(reg.core.current(job.id)) is None
        ]
    else:
        # A job is younger than those that it needs, so their retries are there before its own.
        chosen = sorted(set(ids), key=lambda id: reg.core.current(id).seq)
    made = []
    for id in chosen:
        try:
            made.append(reg.retry(id, message, forget_checks=forget_checks))
        except (InvalidTransition, JobExists) as refusal:
            complain(str(refusal))
        else:
            if not as_json:
                say(made[-1].id)
            seq = reg.core.current(made[-1].id).seq
            if behind := len(reg.core.read(ties.waiting_for, [seq])) - 1:
                say(
                    f"retried behind it: {counted(behind, 'waiting job')} that needed {id}",
                    err=True,
                )
    if as_json:
        say_json(made)
    if made and sys.stderr.isatty():
        say("queued for `mam-fsm work`; start it if it is not running", err=True)
    if not chosen:
        say(f"no failure of the last {duration(since or 0)} awaits a retry; see --since", err=True)
    sys.exit(REFUSED if len(made) < len(chosen) else 0)


def move_to(reg: Registry, id: str, goal: str, reason: str | None, detail: str | None) -> Job:
    """Send the events that lead to `goal`. Only the last one gets `reason` and `detail`."""
    while (job := reg.get(id)).state != goal:
        *first, last = _route(reg, job, goal)
        # If someone else moves the job meanwhile, the way is worked out again.
        with suppress(StaleVersion, JobFinished):
            for event in first:
                job = reg.send(id, event, version=job.version)
            return reg.send(id, last, reason, detail, version=job.version)
    return job


def _route(reg: Registry, job: Job, goal: str) -> tuple[str, ...]:
    spec = reg.spec(job.id)
    spec.state(goal)
    if job.outcome:
        why = f" ({reason_in_words(job)})" if job.reason else ""
        raise JobFinished(f"job {job.id}: cannot become {goal}; it has ended as {job.state}{why}")
    at = spec.start()
    for event in edges_taken(reg, job.id, job.version):
        at = spec.step(at, event)
    # An edge whose limit is used up can be as short, and would record "limit" as the reason.
    if spec.step(at, "fail").state == goal:
        return ("fail",)
    required = spec.table.required_events
    if route := spec.route(at, goal, ("timeout", *required)):
        return route
    if checks := [event for event in spec.route(at, goal) or () if event in required]:
        raise InvalidTransition(
            f'job {job.id}: it cannot become {goal} without "{checks[0]}", which its spec '
            "requires; whoever has checked the work can `send` that"
        )
    raise InvalidTransition(f"job {job.id}: no events lead from {job.state} to {goal}")
