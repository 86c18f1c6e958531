"""The options that name agents, for `delegate` and `work`."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import click

from mam_fsm.agents.command import CommandAgent
from mam_fsm.agents.headless import HeadlessAgent
from mam_fsm.agents.turn import Agent
from mam_fsm.cli.options import seconds
from mam_fsm.delegation.team import Team

F = TypeVar("F", bound=Callable[..., Any])

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|\$\(|[`\r\n]")


def command(text: str) -> list[str]:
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


def agent_options(function: F) -> F:
    """Add the options whose values make an `Agents`."""
    pane: dict[str, Any] = {"metavar": "PANE", "multiple": True}
    cmd: dict[str, Any] = {"metavar": "CMD", "multiple": True, "type": command}
    cli: dict[str, Any] = cmd | {"metavar": '"NAME ARGS…"'}
    time: dict[str, Any] = {"metavar": "TIME", "type": seconds}
    added = [
        click.option("--worker", **pane, help="A worker in a tmux pane, such as work:0.1."),
        click.option(
            "--worker-agent", **cli, help="A headless worker: codex, claude, opencode or gemini."
        ),
        click.option(
            "--worker-cmd",
            **cmd,
            help="A worker that reads its prompt on stdin, and prints done or failed.",
        ),
        click.option(
            "--trust-exit-status",
            is_flag=True,
            help="A --worker-cmd that exits 0 with no verdict is done.",
        ),
        click.option("--reviewer", **pane, help="A reviewer in a pane. Repeatable."),
        click.option("--reviewer-agent", **cli, help="A headless reviewer. Repeatable."),
        click.option("--reviewer-cmd", **cmd, help="A reviewer that is a command. Repeatable."),
        click.option("--validate", **cmd, help="Must pass before reviewers are asked. Repeatable."),
        click.option("--worktree", is_flag=True, help="Give each job a git worktree and a branch."),
        click.option("--socket", metavar="PATH|NAME", help="The panes' tmux server."),
        click.option(
            "--profile", metavar="NAME|FILE", help="How to read the panes. Default: detect each."
        ),
        click.option("--settle", **time, help="For each of two tries at a pane. Default: 20s."),
        click.option(
            "--idle-timeout",
            **time,
            default="2m",
            help="How long a pane may sit idle with no report. Default: 2m.",
        ),
    ]
    for option in reversed(added):
        function = option(function)
    return function


@attrs.frozen
class Agents:
    worker: tuple[str, ...]
    worker_agent: tuple[list[str], ...]
    worker_cmd: tuple[list[str], ...]
    trust_exit_status: bool
    reviewer: tuple[str, ...]
    reviewer_agent: tuple[list[str], ...]
    reviewer_cmd: tuple[list[str], ...]
    validate: tuple[list[str], ...]
    worktree: bool
    socket: str | None
    profile: str | None
    settle: float | None
    idle_timeout: float

    def workers(self) -> list[Agent]:
        if not (found := self._agents(self.worker, self.worker_agent, self.worker_cmd)):
            raise click.UsageError("Give --worker PANE, --worker-agent NAME or --worker-cmd CMD.")
        return found

    def reviewers(self) -> list[Agent]:
        return self._agents(self.reviewer, self.reviewer_agent, self.reviewer_cmd)

    def _agents(
        self, panes: Sequence[str], headless: Sequence[list[str]], commands: Sequence[list[str]]
    ) -> list[Agent]:
        return [
            *map(self._in_pane, panes),
            *(HeadlessAgent(name, args) for name, *args in headless),
            *(CommandAgent(argv, require_report=not self.trust_exit_status) for argv in commands),
        ]

    def teams(self) -> list[Team]:
        """One for each worker. Raises `BadInput` if an agent cannot be reached."""
        reviewers = self.reviewers()
        return [Team.of(worker, reviewers, self.validate or None) for worker in self.workers()]

    def _in_pane(self, target: str) -> Agent:
        from mam_fsm.agents.tmux import TmuxAgent

        return TmuxAgent(
            target,
            self.profile,
            socket=self.socket,
            settle=self.settle,
            idle_timeout=self.idle_timeout,
        )
