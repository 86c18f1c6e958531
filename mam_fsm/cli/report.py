"""`report`: how recent jobs went, and what a person should do next."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import attrs
import click
from rich.text import Text

from mam_fsm.cli import layout, options, orphans, report_lines
from mam_fsm.cli.job_lines import task_of, usage_words
from mam_fsm.cli.layout import cell
from mam_fsm.cli.opening import command_prefix, registry_or_empty
from mam_fsm.cli.output import record, say_json
from mam_fsm.cli.report_lines import Line
from mam_fsm.cli.waiting import day_and_time
from mam_fsm.registry import Limits
from mam_fsm.registry.held import HeldTurn, stopped_agents
from mam_fsm.registry.job import reason_in_words
from mam_fsm.registry.rows import moment
from mam_fsm.specs import HOLDS
from mam_fsm.text import abridged, counted, duration, one_line
from mam_fsm.usage import Usage

#: How many lines of a long text are shown, and how many names of files.
_LINES = 9
_NAMES = 10
#: In an objection, what comes between one validator's output and the next one's.
_NEXT_VALIDATOR = re.compile(r"\n\n(?=`.+` (?:exited|was|did not start))")
#: What a worker or a reviewer did, by the reason that it ended a job with.
_AGENT_FAULTS = {
    "injection_failed": "never got the prompt",
    "agent_failed": "gave up or crashed",
    "agent_exited": "went away with no answer",
    "agent_idle": "never answered",
    "agent_blocked": "was stuck in a dialog",
    "bad_report": "gave no usable answer",
}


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
    lines = report_lines.read(reg.core, since)
    panes = orphans.at_work(reg, {line.job.id for line in lines})
    lines = [attrs.evolve(line, panes_at_work=panes.get(line.job.id, [])) for line in lines]
    stopped = reg.core.read(stopped_agents, since)
    if as_json:
        agents = [*map(_held_record, stopped)]
        say_json({"jobs": [*map(_record, lines)], "totals": _totals(lines), "held_agents": agents})
        return
    width = layout.terminal_width()
    needy = [line for line in lines if line.needs_a_person]
    rest = [line for line in lines if not line.needs_a_person]
    top = [_headline(lines, since), *_needing_a_person(needy, stopped, width)]
    end = []
    if any(line.job.outcome == "success" and line.files for line in rest):
        end = [
            Text("To take a job's work: git merge BRANCH", "dim"),
            Text(f'To send it back: {command_prefix()} retry JOB -m "WHAT TO CHANGE"', "dim"),
        ]
    # A `work` that owns no job leaves no sign of life, so its death cannot be told from here.
    is_paused = any(line.is_for_work and line.job.reason in HOLDS for line in lines)
    if is_paused and not any(line.job.owned for line in lines):
        end.append(
            Text(f"A paused job goes on only if `{command_prefix()} work` is running.", "dim")
        )
    room = None
    if width and not full:
        # Four lines are the shell's prompt, the heading, a blank and the count of what is left out.
        room = max(shutil.get_terminal_size().lines - len(top + end) - 4, 5)
    layout.draw([*top, *_others(rest, room, width), *end])


def _record(line: Line) -> dict[str, Any]:
    return record(line.job) | {
        "rounds": line.rounds,
        "takeovers": line.takeovers,
        "seconds": line.seconds,
        "branch": line.job.data.get("branch"),
        "changed": line.job.data.get("changed"),
        "files": line.files,
        "ignored": line.ignored,
        "tree_usage": line.tree_usage,
        "agents": line.agents,
        "question": line.question,
        "waits_for": line.waiting and line.waiting.words,
        "panes_at_work": line.panes_at_work,
        "needs_a_person": line.needs_a_person,
    }


def _held_record(turn: HeldTurn) -> dict[str, Any]:
    resets = moment(turn.resets_at) if turn.resets_at else None
    return {"agent": turn.agent, "reason": turn.reason, "detail": turn.detail, "resets_at": resets}


def _totals(lines: list[Line]) -> dict[str, Any]:
    outcomes = Counter(line.job.outcome or "live" for line in lines)
    return {
        "jobs": len(lines),
        **{name: outcomes[name] for name in ("success", "failure", "cancelled", "live")},
        "rounds": sum(line.rounds for line in lines),
        "seconds": sum(line.seconds for line in lines),
        "usage": sum((line.job.usage for line in lines), Usage()),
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


def _needing_a_person(
    lines: Sequence[Line], stopped: Sequence[HeldTurn], width: int | None
) -> Iterator[Text]:
    if not (lines or stopped):
        return
    yield from (Text(), Text("Needs you", "bold"))
    for turn in stopped:
        until = f" until {day_and_time(turn.resets_at)}" if turn.resets_at else ""
        yield _marked(f"{turn.agent} {HOLDS[turn.reason]}{until}")
        yield from layout.quoted(one_line(turn.detail, 400), "  │ ", width)
    for line in lines:
        if line.panes_at_work:
            what = f"has no owner, and {'; '.join(line.panes_at_work)}"
            yield from (_problem(line, what), _steps(f"cancel {line.job.id}"))
    if ids := [line.job.id for line in lines if line.is_unattended and line.is_for_work]:
        what = f"{counted(len(ids), 'job')} with no owner: {abridged(ids)}"
        yield from (_marked(what), _steps("work"))
    held = {n.job.id: n.waiting for n in lines if n.is_stuck and n.waiting and n.waiting.limit}
    if first := next(iter(held.values()), None):
        what = f"{abridged([*held])}: waiting for {first.words}"
        yield from (_marked(what), _raising(str(first.limit)))
    for line in lines:
        id, waiting = line.job.id, line.waiting
        is_stranded = line.is_unattended and not line.is_for_work
        if waiting and id not in held and (line.is_stuck or is_stranded):
            step = f"send -j {id} {waiting.events[0]}" if waiting.events else f"show {id}"
            yield from (_problem(line, f"waits for {waiting.words}"), _steps(step))
    failed = [line for line in lines if line.is_stuck and line.job.outcome]
    for line in sorted(failed, key=lambda line: line.question is None):
        if line.job.reason != "dependency_failed":
            yield from _failure(line, width)
    if ids := [line.job.id for line in failed if line.job.reason == "dependency_failed"]:
        needs = {id for line in failed if line.job.id in ids for id in line.job.needs}
        causes = [line.job.id for line in failed if line.job.id in needs and line.job.id not in ids]
        what = f"{abridged(ids)} never started."
        what += f" Retry {abridged(causes)} first, and then:" if causes else " To try again:"
        step = f"retry {' '.join(ids) if len(ids) <= _NAMES else '--failed'}"
        yield from (_marked(what, "failure"), _steps(step))


def _marked(what: str, outcome: str | None = None) -> Text:
    return Text(" ").join([layout.mark(outcome), cell(what)])


def _problem(line: Line, what: str) -> Text:
    return Text(" ").join([layout.mark(line.job.outcome), cell(line.job.id, "bold"), cell(what)])


def _steps(*commands: str) -> Text:
    """The line below a problem. It is never cut, so that it can be copied."""
    return Text("    " + "; ".join(f"{command_prefix()} {words}" for words in commands), "dim")


def _raising(limit: str) -> Text:
    return _steps(f"limits --{limit.replace('_', '-')} N")


def _failure(line: Line, width: int | None) -> Iterator[Text]:
    rounds = counted(line.rounds, "round") if line.rounds else ""
    facts = (rounds, _took(line), _used(line), _agents(line), _branch(line))
    what = "stopped, and its worker says" if line.question else f"failed: {_cause(line)}"
    yield _problem(line, f"{what} ({', '.join(filter(None, facts))})".removesuffix(" ()"))
    for text in _explanations(line):
        yield from layout.quoted(text, "  │ ", width)
    yield from (layout.cut(text, width) for text in _files(line))
    yield _step_after_failure(line)


def _cause(line: Line) -> str:
    if line.last_role and (fault := _AGENT_FAULTS.get(line.job.reason or "")):
        return f"its {line.last_role} {fault}"
    return reason_in_words(line.job)


def _explanations(line: Line) -> list[str]:
    job = line.job
    if line.question:
        return [line.question]
    if line.last_role == "reviewer" and line.objections:
        return [_excerpt(f"A reviewer says: {text}", head=_LINES) for text in line.objections]
    texts = [part for text in line.objections for part in _NEXT_VALIDATOR.split(text)]
    # The first line says what failed, and a command's output has the failure at its end.
    excerpts = [_excerpt(text, head=1) for text in texts or [job.detail or ""]]
    if job.reason == "no_change" and (result := job.data.get("result")):
        excerpts.append(_excerpt(f"It says: {result}", head=_LINES))
    return excerpts


def _excerpt(text: str, head: int) -> str:
    """Shorten a text to its first `head` lines, and as many of its last as there is room for."""
    lines = [line[:400] for line in text.split("\n") if line.strip()]
    if (more := len(lines) - _LINES) > 1:
        lines[head : head + more] = [f"… {more:,} more lines"]
    return "\n".join(lines)


def _step_after_failure(line: Line) -> Text:
    job, show = line.job, f"show {line.job.id}"
    # A retry shares the job's budget, and only a job with a task has anyone to run its retry.
    if line.gate in attrs.fields_dict(Limits):
        return _raising(line.gate)
    if job.reason == "over_budget" or "task" not in job.data:
        return _steps(show)
    if line.question:
        return _steps(f'retry {job.id} -m "YOUR ANSWER"')
    needs_advice = line.objections or job.reason == "no_change"
    return _steps(show, f"retry {job.id}" + (' -m "WHAT TO DO"' if needs_advice else ""))


def _files(line: Line) -> Iterator[Text]:
    for what, names in (("changed", line.files), ("left, ignored by git", line.ignored)):
        if names and not line.job.retried_as:
            more = ", …" if len(names) > _NAMES else ""
            yield Text.assemble((f"    {what}: ", "dim"), ", ".join(names[:_NAMES]), more)


def _others(lines: Sequence[Line], room: int | None, width: int | None) -> Iterator[Text]:
    """Yield a table of jobs, each with its files below it, in `room` lines or else whole."""
    if not lines:
        return
    ordered = sorted(
        lines, key=lambda line: (line.job.outcome is not None, line.job.outcome == "success")
    )
    heights = accumulate(1 + len([*_files(line)]) for line in ordered)
    shown = ordered[: room and sum(height <= room for height in heights)]
    rows = [
        [
            (f"{layout.MARKS[line.job.outcome]} {line.job.id}", layout.COLOURS[line.job.outcome]),
            (str(line.rounds or ""), ""),
            (_took(line), "dim"),
            (_used(line), "dim"),
            (_agents(line), ""),
            (_branch(line), ""),
            (_result(line), ""),
        ]
        for line in shown
    ]
    yield Text()
    names = ("JOB", "ROUNDS", "TOOK", "USED", "AGENT", "BRANCH", "RESULT")
    files = map(_files, shown)
    for row in layout.as_texts(layout.table(names, rows, width, ["USED", "TOOK", "ROUNDS"])):
        yield row
        if not row.plain.startswith(names[0]):
            yield from (layout.cut(text, room and width) for text in next(files))
    if left_out := len(lines) - len(shown):
        yield Text(f"… and {left_out:,} more: {command_prefix()} report --full", "dim")


def _result(line: Line) -> str:
    job = line.job
    if job.outcome is None:
        return f"{job.state}, waits for {line.waiting.words}" if line.waiting else job.state
    if job.outcome != "success":
        retry = f", retried as {job.retried_as}" if job.retried_as else ""
        return f"{job.state} ({reason_in_words(job)}){retry}"
    if job.retried_as:
        return f"sent back as {job.retried_as}"
    changed = job.data.get("changed") if "worktree" in job.data else None
    return "changed nothing" if changed == "nothing" else str(changed or task_of(job) or job.state)


def _took(line: Line) -> str:
    return duration(line.seconds) if line.seconds else ""


def _used(line: Line) -> str:
    words = usage_words(line.tree_usage)
    return f"{words} in all" if words and line.tree_usage != line.job.usage else words


def _agents(line: Line) -> str:
    return one_line(", ".join(line.agents), 20)


def _branch(line: Line) -> str:
    """Until a retry starts, it has the data of the try before it."""
    branch = line.job.data.get("branch")
    return branch if isinstance(branch, str) and line.job.version else ""
