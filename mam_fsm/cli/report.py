"""`report`: how recent jobs went, and what a person should do next."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import click
from rich.text import Text

from mam_fsm.cli import layout, options, orphans, summary
from mam_fsm.cli.job_lines import task_of, usage_words
from mam_fsm.cli.layout import cell
from mam_fsm.cli.opening import command_prefix, registry_or_empty
from mam_fsm.cli.output import record, say_json
from mam_fsm.cli.summary import Line
from mam_fsm.text import abridged, counted, duration


@click.command("report")
@options.time_option(
    "--since",
    default="1d",
    show_default=True,
    help="How far back to look for jobs that ended.",
)
@click.option("--full", is_flag=True, help="Do not shorten it to fit a terminal.")
@options.json_option
def report_command(since: float, full: bool, as_json: bool) -> None:
    """Sum up recent work, with what needs a person first.

    \b
    Examples:
      mam-fsm report
      mam-fsm report --since 12h --json | jq .totals
    """
    reg = registry_or_empty()
    lines = summary.report(reg.core, since)
    panes = orphans.at_work(reg, {line.job.id for line in lines})
    lines = [attrs.evolve(line, panes_at_work=panes.get(line.job.id, [])) for line in lines]
    if as_json:
        say_json({"jobs": [*map(_record, lines)], "totals": _totals(lines)})
        return
    width = layout.terminal_width()
    top = [_headline(lines, since), *_needing_a_person([n for n in lines if n.needs_a_person])]
    rest = [line for line in lines if not line.needs_a_person]
    has_work = any(n.job.data.get("changed", "nothing") != "nothing" and _branch(n) for n in rest)
    end = [Text("To take a job's work: git merge BRANCH", "dim")] if has_work else []
    room = len(rest)
    if width and not full:
        # Four lines are the shell's prompt, the heading, a blank and the count of what is left out.
        room = max(shutil.get_terminal_size().lines - len(top + end) - 4, 5)
    layout.draw(layout.cut(text, width) for text in (*top, *_others(rest, room, width), *end))


def _record(line: Line) -> dict[str, Any]:
    return record(line.job) | {
        "rounds": line.rounds,
        "takeovers": line.takeovers,
        "seconds": line.seconds,
        "branch": line.job.data.get("branch"),
        "changed": line.job.data.get("changed"),
        "waits_for": line.waiting and line.waiting.words,
        "panes_at_work": line.panes_at_work,
        "needs_a_person": line.needs_a_person,
    }


def _totals(lines: list[Line]) -> dict[str, Any]:
    outcomes = Counter(line.job.outcome or "live" for line in lines)
    return {
        "jobs": len(lines),
        **{name: outcomes[name] for name in ("success", "failure", "cancelled", "live")},
        "rounds": sum(line.rounds for line in lines),
        "seconds": sum(line.seconds for line in lines),
        "usage": summary.total_usage(lines),
    }


def _headline(lines: list[Line], since: float) -> Text:
    totals = _totals(lines)
    words = {"success": "completed", "failure": "failed", "cancelled": "cancelled", "live": "live"}
    counts = ", ".join(f"{totals[key]:,} {word}" for key, word in words.items() if totals[key])
    text = Text(f"Last {duration(since)}: {counts or 'no jobs'}", "bold")
    if retried := sum(line.job.retried_as is not None for line in lines):
        text.append(f" ({retried:,} retried)", "not bold")
    if totals["rounds"]:
        text.append(f" · {counted(totals['rounds'], 'round')}", "not bold")
    if takeovers := sum(line.takeovers for line in lines):
        text.append(f" · {counted(takeovers, 'takeover')}", "not bold")
    if used := usage_words(totals["usage"]):
        text.append(f" · {used}", "not bold")
    return text


def _needing_a_person(lines: Sequence[Line]) -> Iterator[Text]:
    if not lines:
        return
    yield from (Text(), Text("Needs you", "bold"))
    mam = command_prefix()
    for line in lines:
        if line.panes_at_work:
            what = f"has no owner, and {'; '.join(line.panes_at_work)}"
            yield from _to_do(line.job.outcome, line.job.id, what, f"{mam} cancel {line.job.id}")
    stuck = [line for line in lines if line.is_stuck]
    never_started = [line.job.id for line in stuck if line.job.reason == "dependency_failed"]
    held = {line.job.id: line.waiting for line in stuck if line.waiting and line.waiting.limit}
    if first := next(iter(held.values()), None):
        what = f"{abridged([*held])}: waiting for {first.words}"
        option = str(first.limit).replace("_", "-")
        yield from _to_do(None, None, what, f"{mam} limits --{option} N")
    for line in sorted(stuck, key=lambda line: line.waiting is None):
        job, waiting = line.job, line.waiting
        if job.id in never_started or job.id in held:
            continue
        if waiting is None:
            what, step = _failure(line), f"show {job.id}; {mam} retry {job.id}"
        else:
            what = f"waits for {waiting.words}"
            step = f"send -j {job.id} {waiting.events[0]}" if waiting.events else f"show {job.id}"
        yield from _to_do(job.outcome, job.id, what, f"{mam} {step}")
    if ids := never_started:
        what = f"{len(ids):,} never started, for a failed dependency: {abridged(ids)}"
        yield from _to_do("failure", None, what, f"{mam} retry --failed")


def _to_do(outcome: str | None, id: str | None, what: str, command: str) -> Iterator[Text]:
    """Yield a problem, of one job or of several, and below it the command for the next step."""
    whose = [cell(id, "bold")] if id else []
    yield Text(" ").join([layout.mark(outcome), *whose, cell(what)])
    yield Text.assemble("    ", cell(command, "dim"))


def _failure(line: Line) -> str:
    job = line.job
    rounds = counted(line.rounds, "round") if line.rounds else ""
    facts = filter(None, (rounds, _took(line), usage_words(job.usage), _branch(line)))
    why, detail = job.reason, job.detail or ""
    if job.reason == "limit" and line.rounds and (objection := detail.partition("\n")[2]):
        why, detail = "ran out of tries", objection
    return f"{why} ({', '.join(facts)}): {detail}".replace(" ()", "")


def _others(lines: Sequence[Line], room: int, width: int | None) -> Iterator[Text]:
    if not lines:
        return
    ordered = sorted(
        lines, key=lambda line: (line.job.outcome is not None, line.job.outcome == "success")
    )
    rows = [
        [
            (f"{layout.MARKS[line.job.outcome]} {line.job.id}", layout.COLOURS[line.job.outcome]),
            (str(line.rounds or ""), ""),
            (_took(line), "dim"),
            (usage_words(line.job.usage), "dim"),
            (_branch(line), ""),
            (_result(line), ""),
        ]
        for line in ordered[:room]
    ]
    yield Text()
    names = ("JOB", "ROUNDS", "TOOK", "USED", "BRANCH", "RESULT")
    yield from layout.as_texts(layout.table(names, rows, width, ["TOOK", "USED", "ROUNDS"]))
    if len(lines) > room:
        yield Text(f"… and {len(lines) - room:,} more: {command_prefix()} report --full", "dim")


def _result(line: Line) -> str:
    job = line.job
    if job.outcome is None:
        return f"{job.state}, waits for {line.waiting.words}" if line.waiting else job.state
    if job.outcome != "success":
        retry = f", retried as {job.retried_as}" if job.retried_as else ""
        return f"{job.state} ({job.reason}){retry}"
    changed = job.data.get("changed") if "worktree" in job.data else None
    return "changed nothing" if changed == "nothing" else str(changed or task_of(job) or job.state)


def _took(line: Line) -> str:
    return duration(line.seconds, units=2) if line.seconds else ""


def _branch(line: Line) -> str:
    branch = line.job.data.get("branch")
    return branch if isinstance(branch, str) else ""
