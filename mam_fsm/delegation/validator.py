"""Commands as a reviewer: status 0 approves, and any other objects with the output."""

import shlex
from collections.abc import Sequence
from typing import Any

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.agents.turn import BaseAgent, Report, Turn
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.files import StrPath
from mam_fsm.text import fit

_OUTPUT_LIMIT = 32 * 1024


#: One command, as its words, or a list of commands.
Commands = Sequence[StrPath] | Sequence[Sequence[StrPath]]


class Validator(BaseAgent):
    """It runs every command in order, in `cwd` or else where the work is. All must pass."""

    stop_limit = process.STOP_LIMIT

    def __init__(self, commands: Commands, cwd: StrPath | None) -> None:
        listed: Any = commands
        is_several = (
            isinstance(listed, list | tuple) and listed and isinstance(listed[0], list | tuple)
        )
        self._commands = [process.as_argv(argv) for argv in (listed if is_several else [listed])]
        self._cwd = process.as_folder(cwd)

    def check(self) -> None:
        for argv in self._commands:
            # A path may be one that the worker has yet to write.
            if "/" not in argv[0]:
                process.find_program(argv, self._cwd)

    def deliver(self, turn: Turn) -> None:
        """A command reads the work, not a prompt."""

    def collect(self, turn: Turn) -> Report:
        reports = []
        for argv in self._commands:
            if turn.stop.is_set():
                raise AgentError("agent_failed", "it was stopped")
            reports.append(self._run(argv, turn))
        told = [report for report in reports if report.verdict == "revise"] or reports
        return Report(told[0].verdict, "\n\n".join(report.text for report in told))

    def _run(self, argv: Sequence[str], turn: Turn) -> Report:
        command = shlex.join(argv)
        # It is no agent, so the jobs that it makes are not an agent's.
        env = turn.variables() | {inside.ROLE: None}
        try:
            started = process.Process(argv, cwd=self._cwd or turn.folder, env=env, turn=turn)
        except BadInput as error:
            return Report("revise", f"`{command}` did not start: {error}")
        ran = started.wait(turn.stop)
        if ran.status == 0:
            return Report("approve", f"`{command}` passed.")
        output = fit(ran.stdout + ran.stderr, _OUTPUT_LIMIT).strip()
        return Report("revise", f"`{command}` {process.ending(ran.status)}.\n{output}".strip())
