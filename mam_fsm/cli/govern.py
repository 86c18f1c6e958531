"""`govern` and its subcommands: asking the governor, and looking at what it has decided."""

import signal
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

import click

from mam_fsm.cli import options
from mam_fsm.cli.opening import existing_registry, open_registry, registry_or_empty
from mam_fsm.cli.output import (
    REFUSED,
    complain,
    complain_of,
    say,
    say_json,
    say_json_list,
    say_result,
)
from mam_fsm.cli.root import SectionedGroup
from mam_fsm.errors import BadInput
from mam_fsm.files import parse_document, read_stream
from mam_fsm.governor import Decision, Governor, Policy, candidate_from
from mam_fsm.governor.candidates import FIELDS, parse
from mam_fsm.governor.decisions import read_log, stamp
from mam_fsm.governor.pickup import read_result
from mam_fsm.governor.replay import replay
from mam_fsm.governor.tables import QueueFull
from mam_fsm.registry import Job
from mam_fsm.signals import STOPS, handling
from mam_fsm.text import MIB, one_line

_SECTIONS = {
    "Ask for a spawn": ["evaluate", "check", "submit", "run"],
    "Look": ["status", "log", "replay"],
    "Upkeep": ["reset"],
}

_policy_option = partial(
    click.option, "--policy", "policy_path", metavar="FILE", envvar="MAM_POLICY", type=click.Path()
)
_POLICY_HELP = "A TOML or JSON file of limits. Default: $MAM_POLICY, else"
policy_option = _policy_option(help=f"{_POLICY_HELP} the built-in limits.")
_last_policy_option = _policy_option(help=f"{_POLICY_HELP} the policy last used here.")
_decisions_option = click.option(
    "--decisions", "log_path", type=click.Path(), help="Read this decision log, not the registry."
)


def load_policy(path: str | None) -> Policy | None:
    return None if path is None else Policy.load(path)


def _takes_candidate(command: Callable[..., None]) -> Callable[..., None]:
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


def _decision_line(decision: Decision) -> str:
    return one_line(str(decision), 2000)


def _say_decision(decision: Decision, as_json: bool) -> None:
    say_result(_decision_line(decision), decision.to_dict(), as_json)


def _exit_with_decision(decision: Decision, as_json: bool) -> None:
    _say_decision(decision, as_json)
    sys.exit(0 if decision.decision == "ALLOW" else REFUSED)


@click.group("govern", cls=SectionedGroup, sections=_SECTIONS)
def govern_command() -> None:
    """Decide what may spawn, and see the budgets.

    A candidate is a result that asks for a spawn: a task id, a commit and a terminal state.
    The exit status is 3 when a spawn is refused.

    \b
    Examples:
      mam-fsm govern evaluate result.json
      mam-fsm govern submit --task-id task-7 --head-sha cafe --state completed
      mam-fsm govern run -- ./follow-up.sh
      mam-fsm govern status
    """


@govern_command.command("evaluate")
@_takes_candidate
@policy_option
@options.spec_option
@options.deadline_option
@options.json_option
def evaluate_command(
    candidate: dict[str, Any],
    policy_path: str | None,
    spec: str | None,
    deadlines: options.Deadlines,
    as_json: bool,
) -> None:
    """Decide and record. An ALLOW creates a pending job.

    FILE is a JSON object with task_id, head_sha and terminal_state; - is standard input.

    \b
    Examples:
      mam-fsm govern evaluate --job 7f3a
      id=$(mam-fsm govern evaluate result.json --json | jq -er .job_id) &&
        mam-fsm delegate "Go on" --worker work:0.1 --id "$id"
    """
    policy, chosen = load_policy(policy_path), options.choose_spec(spec, deadlines)
    _exit_with_decision(Governor(open_registry(), policy, chosen).evaluate(candidate), as_json)


@govern_command.command("check")
@_takes_candidate
@policy_option
@options.json_option
def check_command(candidate: dict[str, Any], policy_path: str | None, as_json: bool) -> None:
    """Say what evaluate would decide, and record nothing.

    \b
    Examples:
      mam-fsm govern check result.json
      mam-fsm govern check --task-id task-7 --head-sha cafe --state completed
    """
    policy = load_policy(policy_path)
    _exit_with_decision(Governor(registry_or_empty(), policy).check(candidate), as_json)


@govern_command.command("submit")
@_takes_candidate
@policy_option
@options.json_option
def submit_command(candidate: dict[str, Any], policy_path: str | None, as_json: bool) -> None:
    """Add a candidate, once, to the queue that run drains.

    \b
    Examples:
      mam-fsm govern submit result.json
      mam-fsm govern submit --task-id task-7 --head-sha "$(git rev-parse HEAD)" --state completed
    """
    policy, task_id = load_policy(policy_path), candidate["task_id"]
    try:
        added = Governor(open_registry(), policy).submit(candidate)
    except QueueFull as error:
        complain(str(error))
        sys.exit(REFUSED)
    text = f"{'queued' if added else 'already queued'} {one_line(task_id)}"
    say_result(text, {"task_id": task_id, "added": added}, as_json)


@govern_command.command("run", context_settings={"allow_interspersed_args": False})
@policy_option
@click.option("--follow", is_flag=True, help="Wait for more when the queue is empty or tripped.")
@options.spec_option
@options.deadline_option
@options.json_option
@click.argument("argv", metavar="-- CMD...", nargs=-1, required=True)
def run_command(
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
    from mam_fsm.launch.queue import QueueRunner
    from mam_fsm.launch.spawn import COMMAND_SPEC, SpawnCommand

    spawn = SpawnCommand(argv, policy_path)
    chosen = options.choose_spec(spec, deadlines, COMMAND_SPEC)
    policy = load_policy(policy_path) or Policy()
    runner = QueueRunner(
        Governor(open_registry(), policy, chosen, reserve=True),
        spawn,
        on_decision=partial(_say_decision, as_json=as_json),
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
        complain_of(job)


@govern_command.command("status")
@click.option("--task-id", metavar="ID", help="Whose loop budgets. Default: the latest spawn's.")
@_last_policy_option
@options.json_option
def status_command(task_id: str | None, policy_path: str | None, as_json: bool) -> None:
    """Show each budget's use, and what the policy allows at most.

    \b
    Examples:
      mam-fsm govern status
      mam-fsm govern status --task-id task-7 --policy proposed.toml
    """
    from mam_fsm.cli import layout

    given = load_policy(policy_path)
    found = Governor(registry_or_empty(), given).status(task_id)
    policy = found.policy
    if as_json:
        most = {"most_per_hour": policy.most_per_hour, "most_per_day": policy.most_per_day}
        say_json(found.to_dict() | most | {"warnings": policy.warnings()})
        return

    rows = [
        [
            (budget.name, ""),
            (f"{round(budget.used, 2) or 0}/{budget.limit}", "bold red" if budget.spent else ""),
            (budget.what + (": spent" if budget.spent else ""), ""),
        ]
        for budget in found.budgets
    ]
    layout.print_lines(layout.table(("LIMIT", "USED", "NOW"), rows, layout.terminal_width()))
    say("")
    if found.tripped_at:
        until = stamp(found.tripped_until.timestamp()) if found.tripped_until else "govern reset"
        say(f"The circuit tripped at {stamp(found.tripped_at.timestamp())}, until {until}.")
    if found.next is not None:
        say(f"Next in the queue: {_decision_line(found.next)}")
    source = "This policy" if given or policy == Policy() else "The policy last used here"
    say(
        f"{found.spawns:,} spawned so far. {source} allows at most "
        f"{policy.most_per_hour:,} an hour and {policy.most_per_day:,} a day."
    )
    for warning in policy.warnings():
        say(f"Note: {warning}.")


@govern_command.command("log")
@click.option("-n", "--limit", type=click.IntRange(0), help="Only the last so many.")
@_decisions_option
@options.json_option
def log_command(limit: int | None, log_path: str | None, as_json: bool) -> None:
    """Print the recorded decisions, oldest first.

    \b
    Examples:
      mam-fsm govern log -n 20
      mam-fsm govern log --json | jq '.[] | select(.decision != "ALLOW")'
    """
    decisions: Iterable[Decision]
    if log_path:
        records = read_log(log_path)
        decisions = map(Decision.from_dict, records if limit is None else deque(records, limit))
    else:
        decisions = Governor(registry_or_empty()).iter_decisions(limit)
    if as_json:
        say_json_list(decision.to_dict() for decision in decisions)
        return
    for decision in decisions:
        say(f"{one_line(decision.ts)}  {_decision_line(decision)}")


@govern_command.command("replay")
@click.argument("file", metavar="[POLICY]", type=click.Path(), required=False)
@policy_option
@_decisions_option
@options.json_option
def replay_command(
    file: str | None, policy_path: str | None, log_path: str | None, as_json: bool
) -> None:
    """Show which recorded decisions another policy would have changed.

    \b
    Examples:
      mam-fsm govern replay proposed.toml
      mam-fsm govern replay proposed.toml --decisions state/spawn_decisions.jsonl
    """
    if not (path := file or policy_path):
        raise BadInput("name the policy to try, as in: mam-fsm govern replay proposed.toml")
    policy = Policy.load(path)
    if log_path:
        pairs = replay(read_log(log_path), policy)
    else:
        pairs = Governor(registry_or_empty()).iter_replay(policy)
    counts: Counter[str] = Counter()

    def is_changed(was: Decision, would: Decision) -> bool:
        differs = was.reason != would.reason
        counts.update(all=1, changed=differs, before=bool(was), after=bool(would))
        return differs

    changed = (pair for pair in pairs if is_changed(*pair))
    if as_json:
        say_json_list({"was": was.to_dict(), "would": would.to_dict()} for was, would in changed)
        return

    for was, would in changed:
        change = f"{was.decision} {was.reason} -> {would.decision} {would.reason}"
        cause = f": {would.detail}" if would.detail else ""
        say(one_line(f"{was.ts} {was.task_id} {was.key}: {change}{cause}", 2000))
    say(f"{counts['changed']:,} of {counts['all']:,} decisions would change.")
    say(f"There would have been {counts['after']:,} spawned, against {counts['before']:,}.")
    for warning in policy.warnings():
        say(f"Note: {warning}.")


@govern_command.command("reset")
@options.json_option
def reset_command(as_json: bool) -> None:
    """Close a tripped circuit. No budget is refilled.

    \b
    Example:
      mam-fsm govern reset
    """
    was_tripped = Governor(registry_or_empty()).reset()
    text = "The circuit is closed again." if was_tripped else "The circuit was not tripped."
    say_result(text, {"was_tripped": was_tripped}, as_json)
