"""What agents are told: a job's stored task, its round and objections, and the prompts' wording."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import orjson

from mam_fsm.errors import BadInput
from mam_fsm.registry import Entry, Job
from mam_fsm.registry.folders import has_worktree
from mam_fsm.registry.inputs import DATA_LIMIT
from mam_fsm.registry.rows import Row, read_data, read_memo
from mam_fsm.running.turns import PROMPT_LIMIT, check_request
from mam_fsm.text import fit
from mam_fsm.worktrees.job import DATA_KEYS

#: How many bytes of an earlier try's report are shown beside a person's reply.
_REPORT_KEPT = 16 * 1024
#: What a step's detail has before an objection that no agent made, such as a hook's refusal.
_HEADINGS = re.compile(r'\A("revise" has used up its limit in .*\n)?(validate: revise\n)?')


def task_in(data: Mapping[str, object]) -> str | None:
    task = data.get("task")
    return task if isinstance(task, str) and task.strip() else None


def with_task(data: Mapping[str, Any] | None, task: str, worktree: bool = False) -> dict[str, Any]:
    """Return a new job's data with its whole task, which is all that a later owner has to go by."""
    check_request(task, what="the task")
    if not isinstance(data, Mapping | None):
        raise BadInput(f"data must be a JSON object (a dict), not {type(data).__name__}")
    merged = {"task": task, **(data or {})}
    if merged["task"] != task:
        raise BadInput('the key "task" in the data is needed for the task; rename it')
    if problem := key_clash(merged, worktree):
        raise BadInput(problem)
    return merged


def key_clash(data: Mapping[str, object], worktree: bool) -> str | None:
    """Say which key of a user's data the standard handlers would overwrite."""
    for key in ("result", *(DATA_KEYS if worktree else ())):
        if key in data:
            return f'the key "{key}" in the data would be overwritten; rename it'
    return None


def why_not_to_start(row: Row, worktree: bool) -> str | None:
    """Say why a stored job must not be delegated, with or without a `worktree`."""
    data = read_data(row)
    if row.outcome is None and has_worktree(data) and not worktree:
        return "it has a worktree, so add --worktree"
    if row.version:
        return None
    if read_memo(row).get("is_task_cut"):
        return "its task was stored without its middle; create the job again with the whole task"
    if row.retry_of:
        data.pop("result", None)  # the earlier try's, and no key of the user's
    return key_clash(data, worktree and not has_worktree(data))


@attrs.frozen
class Brief:
    """What a prompt is written from: the `task`, the `round` from 1, and the fields below.

    A retry's `task` ends with each message that a person has sent it back with.
    """

    task: str
    round: int = 1
    #: The text of the worker's last report.
    result: str = ""
    #: What validation or the reviewers objected to in the round before.
    objections: tuple[str, ...] = ()
    #: Where the work is, if that is known.
    folder: Path | None = None
    #: For a reviewer in a worktree: the commit that the job started from, the change since then,
    #: and the files that this deletes.
    base: str | None = None
    diff: str = ""
    deleted: tuple[str, ...] = ()
    #: For a reviewer: what that reviewer itself last objected to.
    own_objection: str = ""


def with_reports(messages: Sequence[Mapping[str, str]], result: object) -> list[Mapping[str, str]]:
    """Give a retry's new messages the `report` that they reply to: its inherited `result`."""
    report = fit(result, _REPORT_KEPT) if isinstance(result, str) else ""
    found: list[Mapping[str, str]] = []
    for message in messages:
        is_told = any(earlier["report"] == report for earlier in found)
        found.append({"report": "" if is_told else report, **message})
    return found


def with_messages(task: str, messages: Sequence[Mapping[str, str]]) -> str:
    """Return a task, followed by what people said when they retried its job."""
    parts = [""]
    for message in messages:
        if message["report"]:
            parts.append(f"An earlier try at this task reported:\n{message['report']}")
        parts.append(
            "A person sent the task back with these words, which overrule anything above:\n"
            + message["text"]
        )
    return _filled(task, "\n\n".join(parts)) if messages else task


def for_worker(brief: Brief) -> str:
    if brief.round == 1 and not brief.objections:
        return brief.task
    objections = "\n\n".join(text or "(No reason was given.)" for text in brief.objections)
    whose = "An earlier try at" if brief.round == 1 else "Your work on"
    return _filled(
        f"{whose} this task was reviewed, and needs changes (round {brief.round}).\n\n"
        f"The task:\n{brief.task}\n\nWhat to change:\n",
        objections,
    )


def for_reviewer(brief: Brief) -> str:
    where = f"The work is in the folder {brief.folder}\n" if brief.folder else ""
    parts = [brief.result or "(It gave no details.)"]
    if brief.own_objection:
        parts.insert(0, f"{brief.own_objection}\n\nIts report:")
    if brief.deleted:
        parts.append(f"It deletes these files: {', '.join(brief.deleted)}")
    if brief.base:
        parts.append(f"The whole change since the commit {brief.base}:\n{brief.diff}")
    first = "What you objected to last time" if brief.own_objection else "Its report"
    return _filled(
        f"Review another agent's work on this task (round {brief.round}). "
        "Check the work itself, and do not change it.\n"
        f"{where}\nThe task:\n{brief.task}\n\n{first}:\n",
        "\n\n".join(parts),
    )


def _filled(start: str, rest: str) -> str:
    """Cut the rest to the room that a prompt has left. The start, with the task, stays whole."""
    return start + fit(rest, PROMPT_LIMIT - len(start.encode(errors="replace")))


def _revisions(entries: Sequence[Entry]) -> list[Entry]:
    return [e for e in entries if e.kind == "step" and e.facts["event"] == "revise"]


def round_of(entries: Sequence[Entry]) -> int:
    """The round that the job is in, or ended in. Each `revise` that left it live began one."""
    return 1 + sum(step.facts["outcome"] is None for step in _revisions(entries))


def last_objections(entries: Sequence[Entry]) -> tuple[str, ...]:
    """Return why the work was last sent back: the reviewers' words, or else the step's detail."""
    objections: tuple[str, ...] = ()
    #: The latest report of each reviewer in this review, which may have been resumed.
    reports: dict[str, Entry] = {}
    for entry in entries:
        if entry.kind == "report":
            reports[entry.facts.get("name") or entry.facts["seat"]] = entry
        elif entry.kind == "step" and entry.facts["event"] in ("review", "revise"):
            if entry.facts["event"] == "revise":
                # Reviewers answer in any order, and the same review should give the same prompt.
                in_order = (reports[name] for name in sorted(reports, key=lambda n: (len(n), n)))
                texts = tuple(r.text for r in in_order if r.facts["verdict"] == "revise")
                objections = texts or (_HEADINGS.sub("", entry.text),)
            reports.clear()
    return objections


def objections_by_reviewer(entries: Sequence[Entry]) -> dict[str, str]:
    """Return the words of each reviewer whose last answer in an earlier round was `revise`."""
    latest: dict[str, Entry] = {}
    earlier: dict[str, Entry] = {}
    for entry in entries:
        if entry.kind == "report":
            latest[entry.facts.get("name", "")] = entry
        elif entry.kind == "step" and entry.facts["event"] == "revise":
            earlier = dict(latest)
    return {name: e.text for name, e in earlier.items() if e.facts["verdict"] == "revise"}


def last_worker_turn(entries: Sequence[Entry]) -> Mapping[str, Any]:
    """Return the facts of the worker's last turn, or nothing."""
    turns = [e.facts for e in entries if e.kind == "turn" and e.facts["role"] == "worker"]
    return turns[-1] if turns else {}


def last_result(job: Job, entries: Sequence[Entry]) -> str:
    """Return the worker's last report: from the log if it is there, since the data's may be cut."""
    turn, result = last_worker_turn(entries).get("turn"), job.data.get("result")
    for entry in entries:
        if entry.kind == "report" and entry.facts["turn"] == turn:
            result = entry.text
        elif entry.kind == "step" and entry.facts["event"] == "delivered":
            result = job.data.get("result")  # later work may have been done with no turn
    # Before its first step, a retry has the result of the try before.
    return result if isinstance(result, str) and job.version else ""


def result_data(data: Mapping[str, Any], text: str) -> dict[str, object]:
    """A worker's report as the job's `result`, cut to the room that the job's data has left."""
    room = DATA_LIMIT - len(orjson.dumps({**data, "result": ""}))
    while text and (size := len(orjson.dumps(text)) - len('""')) > room:
        text = fit(text, len(text.encode()) * room // size - 1)
    return {"result": text} if room >= 0 else {}
