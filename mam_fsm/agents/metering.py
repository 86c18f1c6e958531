"""Working out what a headless CLI's runs have used, from its events and from its own records.

A CLI's events may leave out its sub-agents, or a run that failed or was stopped. Its records,
which are its session files or the answer to a query, cover the whole conversation.
"""

import glob
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any

import attrs

from mam_fsm.agents.cli_events import EVENT_LIMIT, Event, RunSummary, amounts_in, event_of, text_at
from mam_fsm.agents.profile_fields import UsageRecords
from mam_fsm.usage import Usage

#: How much of a session file's first line is searched for the conversation's id.
_HEAD_BYTES = 4096
#: Seconds by which a file system's clock may be behind ours.
_CLOCK_SLACK = 300


@attrs.define
class Meter:
    """What has been counted of one conversation, which began no earlier than the time `since`."""

    totals: dict[str, Any] = attrs.Factory(dict)
    since: float = attrs.Factory(time.time)

    def count(self, summary: RunSummary, recorded: Mapping[str, Any]) -> Usage:
        """Return what a run has added to the conversation, whose records add up to `recorded`."""
        added: Counter[str] = Counter()
        for field in {*summary.used, *recorded}:
            before, told = self.totals.get(field, 0), summary.used[field]
            if field not in summary.profile.running_totals:
                told += before
            # Either source may lack something, and neither counts anything twice.
            total = max(told, recorded.get(field, 0))
            if 0 < told <= total < before:
                before = 0  # a running total that has fallen has been started again
            added[field] = max(total - before, 0)
            self.totals[field] = before + added[field]
        has_finished = bool(summary.is_over or summary.error)
        has_all_parts = recorded or (summary.used and not summary.omits_usage)
        return Usage(
            int(added["input_tokens"]),
            int(added["cached_tokens"]),
            int(added["output_tokens"]),
            # A program says 0 for a model that it has no price for.
            round(added["usd"], 10) or None,
            is_lower_bound=not (has_finished and has_all_parts),
        )


def sum_of(lines: Iterable[Event], records: UsageRecords) -> Counter[str]:
    """Add up a conversation's records. Of those that share an id, the last one counts."""
    latest = {}
    for line in lines:
        if amounts := amounts_in(line, records):
            latest[text_at(line, records.id)] = amounts
    total: Counter[str] = Counter()
    for amounts in latest.values():
        total.update(amounts)
    return total


def session_lines(
    records: UsageRecords, session: str, since: float, env: Mapping[str, str]
) -> Iterator[Event]:
    """Yield the JSON lines of the files that name `session` in their path or their first line."""
    for path in _files(records.files, session, env):
        with suppress(OSError):
            # A user may have years of sessions, so old files are not opened.
            if path.is_file() and path.stat().st_mtime > since - _CLOCK_SLACK:
                yield from _lines_if_about(session, path)


def _files(patterns: Iterable[str], session: str, env: Mapping[str, str]) -> list[Path]:
    """Return what matches the first pattern whose variables are all set."""
    variables = {name: glob.escape(value) for name, value in env.items() if value}
    for pattern in patterns:
        with suppress(KeyError, ValueError):
            filled = Template(pattern.replace("{session}", session)).substitute(variables)
            return [Path(name) for name in sorted(glob.glob(filled, recursive=True))]  # noqa: PTH207
    return []


def _lines_if_about(session: str, path: Path) -> Iterator[Event]:
    with path.open("rb") as file:
        if session.encode() in os.fsencode(path) + file.readline(_HEAD_BYTES):
            file.seek(0)
            yield from filter(None, map(event_of, iter(lambda: file.readline(EVENT_LIMIT), b"")))
