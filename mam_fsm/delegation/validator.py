"""A command as a reviewer: status 0 approves, and any other objects with the output."""

import shlex
from collections.abc import Sequence

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.agents.turn import BaseAgent, Report, Turn
from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath
from mam_fsm.text import fit

_OUTPUT_LIMIT = 32 * 1024


class Validator(BaseAgent):
    """It runs in `cwd`, or else where the work is."""

    stop_limit = process.STOP_LIMIT

    def __init__(self, argv: Sequence[StrPath], cwd: StrPath | None) -> None:
        self._argv = process.as_argv(argv)
        self._cwd = process.as_folder(cwd)

    def check(self) -> None:
        # A path may be one that the worker has yet to write.
        if "/" not in self._argv[0]:
            process.find_program(self._argv, self._cwd)

    def deliver(self, turn: Turn) -> None:
        """The command reads the work, not a prompt."""

    def collect(self, turn: Turn) -> Report:
        command = shlex.join(self._argv)
        # It is no agent, so the jobs that it makes are not an agent's.
        env = turn.variables() | {inside.ROLE: None}
        try:
            started = process.Process(self._argv, cwd=self._cwd or turn.folder, env=env, turn=turn)
        except BadInput as error:
            return Report("revise", f"`{command}` did not start: {error}")
        ran = started.wait(turn.stop)
        if ran.status == 0:
            return Report("approve", f"`{command}` passed.")
        output = fit(ran.stdout + ran.stderr, _OUTPUT_LIMIT).strip()
        return Report("revise", f"`{command}` {process.ending(ran.status)}.\n{output}".strip())
