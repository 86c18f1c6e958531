"""`show`: each state of a job and how long it took, each round's reports, and why it ended."""

import os
from collections.abc import Iterator, Sequence
from datetime import datetime

import attrs
import click
import orjson
from rich.cells import cell_len
from rich.text import Text

from mam_fsm.cli import layout, options, orphans
from mam_fsm.cli.job_lines import headline, step_detail, task_of, usage_words
from mam_fsm.cli.layout import between, cell, clock, padded, quoted, state_cell
from mam_fsm.cli.opening import command_prefix, existing_registry
from mam_fsm.cli.output import record, say_json
from mam_fsm.cli.waiting import waiting_of
from mam_fsm.machine import Spec
from mam_fsm.machine.spec import verify
from mam_fsm.machine.verifier import proofs_in_words
from mam_fsm.registry import Clock, Entry, Job, Transition, ties
from mam_fsm.registry.job import reason_in_words
from mam_fsm.registry.rows import read_map
from mam_fsm.usage import Usage

_SHOWN_LINES = 24


@click.command("show")
@options.takes_job
@click.option("--full", is_flag=True, help="Do not shorten long texts on a terminal.")
@options.json_option
def show_command(id: str, full: bool, as_json: bool) -> None:
    """Tell a job's story: its states, its reports, and why it ended.

    \b
    Examples:
      mam-fsm show 7f3a
      mam-fsm show --job 7f3a --json | jq -r .data.result
    """
    reg = existing_registry()
    job = reg.get(id)
    history, log, clocks = reg.history(id)[: job.version], reg.log(id), reg.clocks(id)
    waiting = waiting_of(reg.core, id)
    waits_for = waiting.words if waiting else None
    panes = orphans.at_work(reg, [id]).get(id, [])
    row = reg.core.current(id)
    tree_usage = reg.core.read(ties.tree_usage, [row])[row.seq]
    kept = [] if job.outcome else list(read_map(row, row.deferred))
    if as_json:
        lists = {"history": history, "notes": reg.notes(id), "log": log, "clocks": clocks}
        left = {"reports_left": _reports_left(log), "panes_at_work": panes}
        more = {"waits_for": waits_for, "kept_events": kept, "tree_usage": tree_usage}
        say_json(record(job) | lists | more | left)
        return
    width = layout.terminal_width()
    most = None if full or width is None else _SHOWN_LINES
    spec, now = reg.spec(id), layout.now(reg)
    story = Story(
        job, spec, history, log, clocks, waits_for, kept, tree_usage, panes, now, width, most
    )
    layout.draw(story.lines())


def _reports_left(log: Sequence[Entry]) -> list[str]:
    """Return the report files that are still on disk. One that was read whole is deleted."""
    paths = (entry.facts.get("saved", entry.facts).get("report") for entry in log)
    return [
        path for path in dict.fromkeys(paths) if isinstance(path, str) and os.path.lexists(path)
    ]


def _usage(usage: Usage) -> str:
    parts = "{:,} in, {:,} cached, {:,} out".format(*attrs.astuple(usage))
    return (words := usage_words(usage)) and f"{words} ({parts})"


@attrs.frozen
class Story:
    """All that `show` prints about a job, and the room that it has."""

    job: Job
    spec: Spec
    history: Sequence[Transition]
    log: Sequence[Entry]
    clocks: Sequence[Clock]
    waits_for: str | None
    kept_events: Sequence[str]
    tree_usage: Usage
    panes_at_work: Sequence[str]
    now: datetime
    width: int | None
    #: The most lines shown of any one text.
    most: int | None

    def lines(self) -> Iterator[Text]:
        yield headline(self.job, self.now)
        yield from self._fields()
        yield Text()
        yield from self._timeline()
        if self.panes_at_work:
            yield Text()
            yield cell(f"With no owner, {'; '.join(self.panes_at_work)}. To stop it:", "yellow")
            yield Text.assemble("  ", cell(f"{command_prefix()} cancel {self.job.id}"))
        if left := _reports_left(self.log):
            yield Text()
            why = "late, bad or cut" if self.job.outcome else "not yet read, or cut"
            yield Text(f"Reports still on disk ({why}):", "yellow")
            for path in left:
                yield from quoted(path, "  ", None)

    def _fields(self) -> Iterator[Text]:
        job, is_counted = self.job, self.spec.table.is_counted
        data = {
            key: value
            for key, value in job.data.items()
            if not self._is_shown_elsewhere(key, value)
        }
        fields = [
            ("task", task_of(job)),
            ("created", f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"),
            ("data", orjson.dumps(data).decode() if data else None),
            ("parent", job.parent),
            ("origin", job.origin if job.origin != job.parent else None),
            ("needs", ", ".join(job.needs)),
            ("priority", str(job.priority) if job.priority else None),
            ("retry", job.retried_as),
            ("bounds", "; ".join(proofs_in_words(verify(self.spec))) if is_counted else None),
            ("used", _usage(job.usage)),
            ("in all", _usage(self.tree_usage) if self.tree_usage != job.usage else None),
            ("kept", ", ".join(self.kept_events)),
            ("waits", self.waits_for and f"for {self.waits_for}, until {self._until()}"),
            *(("clock", self._clock(clock)) for clock in self.clocks if self._has_many_clocks()),
            *((e.kind, e.text) for e in self.log if e.kind in ("note", "refusal")),
        ]
        for name, text in fields:
            for number, line in enumerate(self._quoted(text, " " * 9)):
                yield line if number else Text.assemble((f"{name:9}", "dim"), line[9:])

    def _until(self) -> str:
        return f"{(self.job.deadline_at or self.now).astimezone():%a %H:%M:%S}"

    def _has_many_clocks(self) -> bool:
        """Say whether a clock runs besides the state's own, which the timeline shows."""
        return any(clock.kind != "state" for clock in self.clocks)

    def _clock(self, clock: Clock) -> str:
        whose = {"job": "the job", "heartbeat": "its heartbeat"}.get(clock.kind, clock.name)
        return f"{whose}: {clock.event} in {layout.roughly(self.now, clock.due_at)}"

    def _is_shown_elsewhere(self, key: str, value: object) -> bool:
        if key == "result" and isinstance(value, str):
            return any(value in (row.detail or "") for row in self.history)
        return key == "task" and isinstance(value, str)

    def _timeline(self) -> Iterator[Text]:
        job, history = self.job, self.history
        entered = [job.created_at, *(row.at for row in history)]
        spans = [between(start, row.at) for start, row in zip(entered, history, strict=False)]
        state_width = max((cell_len(row.src) for row in history), default=0)
        span_width = max(map(len, spans), default=0)
        margin = "  │ " if self.width and self.width < 70 else " " * 10 + "│ "
        rounds = 1
        for start, span, row in zip(entered, spans, history, strict=False):
            line = Text.assemble(clock(start), "  ", padded(cell(row.src), state_width))
            line.append(f"  {span:>{span_width}}  ", "dim").append(cell(row.event, "bold"))
            if row.outcome is None and row.reason and row.reason != row.event:
                line.append(f" ({cell(reason_in_words(row)).plain})")
            yield line
            if row.outcome in (None, "success"):
                yield from self._quoted(step_detail(row), margin)
            if row.event == "revise" and row.outcome is None:
                rounds += 1
                yield Text(f"round {rounds}", "bold")
        yield self._last_line()
        if job.outcome not in (None, "success"):
            yield from self._quoted(job.detail, margin)

    def _last_line(self) -> Text:
        job = self.job
        line = Text.assemble(clock(job.entered_at), "  ", state_cell(job.state, job.outcome))
        if job.deadline_at is not None:
            owner = "no owner yet, " if job.reason == "owner_lost" and not job.owned else ""
            return line.append(f"  {owner}times out in {layout.roughly(self.now, job.deadline_at)}")
        return line.append(f": {cell(reason_in_words(job)).plain}" if job.reason else "")

    def _quoted(self, text: str | None, margin: str) -> Iterator[Text]:
        return quoted(text or "", margin, self.width, self.most)
