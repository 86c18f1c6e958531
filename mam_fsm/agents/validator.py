"""Commands that the work must pass, asked as a reviewer is."""

import shlex
import time
from collections.abc import Iterator, Sequence
from typing import Any

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.agents.programs import run_by
from mam_fsm.agents.turn import BaseAgent, Report, Turn
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.files import StrPath
from mam_fsm.text import duration, fit, one_line

#: One command, as its words, or a list of commands.
Commands = Sequence[StrPath] | Sequence[Sequence[StrPath]]

_OUTPUT_LIMIT = 32 * 1024


def as_commands(commands: Commands) -> list[tuple[str, ...]]:
    listed: Any = commands
    is_several = isinstance(listed, list | tuple) and listed and isinstance(listed[0], list | tuple)
    return [process.as_argv(argv) for argv in (listed if is_several else [listed])]


class Validator(BaseAgent):
    """It runs all of `commands` in order, in `cwd` or else where the work is. All must pass."""

    stop_limit = process.STOP_LIMIT
    is_paid = False

    def __init__(self, commands: Commands, cwd: StrPath | None = None) -> None:
        self.commands = as_commands(commands)
        self.cwd = process.as_folder(cwd)

    def label(self) -> str:
        return one_line(" && ".join(map(shlex.join, self.commands)))

    def programs(self) -> Iterator[str]:
        """Yield the paths of the programs and scripts that the commands run."""
        for argv in self.commands:
            yield from run_by(argv)

    def check(self) -> None:
        for argv in self.commands:
            # A path may be one that the worker has yet to write.
            if "/" not in argv[0]:
                process.find_program(argv, self.cwd)

    def deliver(self, turn: Turn) -> None:
        """A command reads the work, not a prompt."""

    def collect(self, turn: Turn) -> Report:
        reports, end = [], time.monotonic() + turn.job.seconds_left()
        for argv in self.commands:
            if turn.stop.is_set():
                raise AgentError("agent_failed", "it was stopped")
            reports.append(self._run(argv, turn, end))
            if time.monotonic() > end and reports[-1].verdict == "revise":
                break
        told = [report for report in reports if report.verdict == "revise"] or reports
        return Report(told[0].verdict, "\n\n".join(report.text for report in told))

    def _run(self, argv: Sequence[str], turn: Turn, end: float) -> Report:
        command, start = shlex.join(argv), time.monotonic()
        # It is no agent, so the jobs that it makes are not an agent's.
        env = turn.variables() | {inside.ROLE: None}
        try:
            started = process.Process(argv, cwd=self.cwd or turn.folder, env=env, turn=turn)
        except BadInput as error:
            return Report("revise", f"`{command}` did not start: {error}")
        ran = started.wait(turn.stop, lambda: time.monotonic() > end)
        if ran.status == 0 and not ran.was_cut_short:
            return Report("approve", f"`{command}` passed.")
        how = process.ending(ran.status)
        if ran.was_cut_short:
            how = f"was still running after {duration(end - start)}, and was stopped"
        output = fit(ran.stdout + ran.stderr, _OUTPUT_LIMIT).strip()
        return Report("revise", f"`{command}` {how}.\n{output}".strip())
