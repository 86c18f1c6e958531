"""The options that name the agents and checks of `delegate` and `work`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

from mam_fsm.agents.subprocess_agents import CommandAgent, HeadlessAgent
from mam_fsm.agents.turn import Agent
from mam_fsm.cli.options import time_option, together
from mam_fsm.delegation.team import Team
from mam_fsm.worktrees import WorktreeOptions

_WORKERS = ("worker", "worker_agent", "worker_cmd")
_REVIEWERS = ("reviewer", "reviewer_agent", "reviewer_cmd")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|\$\(|[`\r\n]")


def command_words(text: str) -> list[str]:
    """Split a command into words as a shell would. No shell runs it."""
    # A backslash at the end of a line joins it to the next.
    text = _QUOTED.sub(lambda quoted: "" if quoted[0] == "\\\n" else quoted[0], text.strip())
    words = shlex.split(text)
    if not words:
        raise ValueError("the command is empty")
    # Passed on as an argument, "&& make lint" would let work pass that was never linted.
    if operator := _OPERATOR.search(_QUOTED.sub("", text)):
        what = "a second line" if operator[0].isspace() else f'"{operator[0]}"'
        raise ValueError(f"{what} needs a shell; write sh -ec '…'")
    return words


_PANE: dict[str, Any] = {"metavar": "PANE", "multiple": True}
_CMD: dict[str, Any] = {"metavar": "CMD", "multiple": True, "type": command_words}
_CLI: dict[str, Any] = _CMD | {"metavar": '"NAME ARGS…"'}

#: The functions below take these options' values, by name, as `given`.
agent_options = together(
    click.option("--worker", **_PANE, help="A worker in a tmux pane, such as work:0.1."),
    click.option(
        "--worker-agent", **_CLI, help="A headless worker: codex, claude, opencode or gemini."
    ),
    click.option(
        "--worker-cmd",
        **_CMD,
        help="A worker that reads its prompt on stdin, and prints done or failed.",
    ),
    click.option(
        "--trust-exit-status",
        is_flag=True,
        help="A --worker-cmd that exits 0 with no verdict is done.",
    ),
    click.option("--reviewer", **_PANE, help="A reviewer in a pane. Repeatable."),
    click.option("--reviewer-agent", **_CLI, help="A headless reviewer. Repeatable."),
    click.option("--reviewer-cmd", **_CMD, help="A reviewer that is a command. Repeatable."),
    click.option("--validate", **_CMD, help="Must pass before reviewers are asked. Repeatable."),
    click.option("--worktree", is_flag=True, help="Give each job a git folder and a branch."),
    click.option("--setup", **_CMD, help="Prepares each job's folder. Repeatable."),
    time_option("--setup-timeout", help="For all of set-up. Default: 30m."),
    click.option("--base", metavar="REF", help="What jobs start from. Default: this branch."),
    click.option(
        "--protect",
        metavar="GLOB",
        multiple=True,
        help="Paths that no job may change. Default: the validators' programs. Repeatable.",
    ),
    click.option("--commit-message", metavar="TEXT", help="A template with {task} and {id}."),
    click.option("--allow-no-change", is_flag=True, help="A job may succeed with no change."),
    click.option("--socket", metavar="PATH|NAME", help="The panes' tmux server."),
    click.option(
        "--profile", metavar="NAME|FILE", help="How to read the panes. Default: detect each."
    ),
    time_option("--settle", help="For each of two tries at a pane. Default: 20s."),
    time_option(
        "--idle-timeout",
        default="2m",
        help="How long a pane may sit idle with no report. Default: 2m.",
    ),
)


def workers_in(given: Mapping[str, Any]) -> list[Agent]:
    """Return the workers in the order of their flags, or else of their keys in the file."""
    ctx = click.get_current_context()
    by_option = {name: [_agent(name, value, given) for value in given[name]] for name in _WORKERS}
    if not any(by_option.values()):
        raise click.UsageError("Give --worker PANE, --worker-agent NAME or --worker-cmd CMD.")
    # Click keeps the order within one option only. Any worker's flag replaces all the file's.
    if flags := [name for name in ctx.meta["given"] if name in by_option]:
        return [by_option[name].pop(0) for name in flags]
    return [agent for name in ctx.default_map or () for agent in by_option.get(name, ())]


def teams_for(workers: Sequence[Agent], given: Mapping[str, Any]) -> list[Team]:
    """Return a team for each worker. Raises `BadInput` if an agent cannot be reached."""
    source, worktree = click.get_current_context().get_parameter_source, given["worktree"]
    names = [n for n in WorktreeOptions.__annotations__ if source(n) != ParameterSource.DEFAULT]
    if names and not worktree:
        raise click.UsageError(f"--{names[0].replace('_', '-')} goes with --worktree.")
    reviewers = [_agent(name, value, given) for name in _REVIEWERS for value in given[name]]
    options = {name: given[name] for name in names}
    return Team.for_each(
        workers, reviewers, given["validate"] or None, worktree=worktree, **options
    )


def _agent(option: str, value: Any, given: Mapping[str, Any]) -> Agent:
    if option.endswith("_agent"):
        return HeadlessAgent(value[0], value[1:])
    if option.endswith("_cmd"):
        return CommandAgent(value, require_report=not given["trust_exit_status"])
    from mam_fsm.agents.tmux import TmuxAgent

    settings = {name: given[name] for name in ("profile", "socket", "settle", "idle_timeout")}
    return TmuxAgent(value, **settings)
