"""Commands that the work must pass, asked as a reviewer is."""

import re
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, groupby, pairwise
from pathlib import PurePath
from typing import Any

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.agents.turn import BaseAgent, Report, Turn
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.files import StrPath
from mam_fsm.text import duration, fit, one_line

#: One command, as its words, or a list of commands.
Commands = Sequence[StrPath] | Sequence[Sequence[StrPath]]

_OUTPUT_LIMIT = 32 * 1024
_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|ruby|perl")
#: Programs whose arguments name another program to run.
_WRAPPER = re.compile(
    r"env|exec|command|timeout|time|nice|nohup|stdbuf|flock|xvfb-run|dotenv"
    r"|uv|poetry|pdm|pipenv|hatch|pixi|conda|npx|pnpm|yarn|bundle"
)
#: A shell's option that takes a script, such as `-ec`, and one that takes a name, such as `-eo`.
_SCRIPT_OPTION, _NAME_OPTION = re.compile(r"-[a-z]*c[a-z]*"), re.compile(r"[-+][a-z]*o|-[WX]")
#: What may come before the program in one of a script's commands.
_LEADS_IN = re.compile(r"\w+=.*|!|\{|if|then|else|elif|while|until|do", re.DOTALL)


def as_commands(commands: Commands) -> list[tuple[str, ...]]:
    listed: Any = commands
    is_several = isinstance(listed, list | tuple) and listed and isinstance(listed[0], list | tuple)
    return [process.as_argv(argv) for argv in (listed if is_several else [listed])]


def _programs(argv: Sequence[str]) -> Iterator[str]:
    if "/" in argv[0]:
        yield argv[0]
    if _WRAPPER.fullmatch(PurePath(argv[0]).name):
        # Each wrapper has options of its own, so its program is known by being one that can run.
        for place, (before, word) in enumerate(pairwise(argv), 1):
            may_be_a_value = before.startswith("-") and "/" not in word
            if before == "run" and word.endswith(".py"):
                yield word
            elif shutil.which(word) and not may_be_a_value:
                yield from _programs(argv[place:])
                break
    for place, name in enumerate(PurePath(word).name for word in argv):
        if not _INTERPRETER.fullmatch(name):
            continue
        for before, word in pairwise(argv[place:]):
            if word.startswith(("-", "+")) or _NAME_OPTION.fullmatch(before):
                continue
            if name.endswith("sh") and _SCRIPT_OPTION.fullmatch(before):
                yield from _programs_of_script(word)
            elif before != "-m":  # a module may be the very code that is to be changed
                yield word
            break


def _programs_of_script(script: str) -> Iterator[str]:
    one_line_script = re.sub(r"(^|\s)#.*", "", script).replace("\n", " ; ")
    lexer = shlex.shlex(one_line_script, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    # A `cd` may be undone, as by the end of a subshell, so a path may start from any of these.
    folders = [PurePath()]
    with suppress(ValueError):  # an unclosed quote, which the shell will report
        for is_operator, words in groupby(lexer, lambda word: not word.strip(";&|()")):
            argv = [] if is_operator else [*dropwhile(_LEADS_IN.fullmatch, words)]
            if argv[:1] == ["cd"]:
                folders += [folder / argv[-1] for folder in (folders[0], folders[-1])]
            elif argv:
                paths = argv[1:2] if argv[0] in (".", "source") else _programs(argv)
                yield from (str(folder / path) for path in paths for folder in folders)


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
            yield from _programs(argv)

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
