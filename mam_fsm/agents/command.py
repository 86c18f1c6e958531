"""An agent that is a program, run once for each turn with the prompt on its standard input."""

import os
import re
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import attrs

from mam_fsm import inside
from mam_fsm.agents import json_output, process, reports, verdicts
from mam_fsm.agents.profile import BUILT_IN, Profile
from mam_fsm.agents.resets import retry_after
from mam_fsm.agents.turn import BaseAgent, Report, Turn, UsageFigure
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.files import StrPath
from mam_fsm.text import MIB, fit, one_line

#: Seconds for which a program with a finished report may neither print nor change the report.
LINGER_LIMIT = 10.0

#: Standard output is read for a verdict up to this size, which holds the longest prompt's echo.
_READ_BYTES = 2 * MIB
_SHOWN_BYTES = 4096
_HOW_TO_ANSWER = (
    'A worker command must print "done" or "failed" as its last line, or write that word to the '
    "file $MAM_REPORT. If exit status 0 means done, pass --trust-exit-status, or "
    "require_report=False to CommandAgent."
)


@attrs.frozen
class _Run:
    """One run of the program."""

    process: process.Process
    prompt: str
    report: Path
    #: An empty file beside the report. If it has gone, a report may have gone with it.
    witness: Path


class CommandAgent(BaseAgent):
    """Runs `argv` in `cwd`, or else where the job's work is, with `env` added to the environment.

    The program answers in the file `$MAM_REPORT`, or prints its answer. With
    `require_report=False`, a worker that exits with status 0 is `done` unless it says `failed`.
    """

    stop_limit = process.STOP_LIMIT

    def __init__(
        self,
        argv: Sequence[StrPath],
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        *,
        require_report: bool = True,
    ) -> None:
        if not isinstance(require_report, bool):
            raise BadInput(f"require_report must be True or False, not {require_report!r:.80}")
        self.argv = process.as_argv(argv)
        self.cwd = process.as_folder(cwd)
        self.env = process.as_env(env)
        self.require_report = require_report
        self._running: dict[Turn, _Run] = {}

    def __repr__(self) -> str:
        return f"CommandAgent({list(self.argv)!r})"

    def label(self) -> str:
        return one_line(shlex.join(self.argv))

    def reported_usage(self) -> Collection[UsageFigure]:
        return ()

    def check(self) -> None:
        process.find_program(self.argv, self.cwd, self.env)

    def obstacle(self) -> str | None:
        self.check()
        if not os.access(self.folder(), os.W_OK):
            return f"{one_line(self.argv[0])} cannot write in {self.folder()}"
        return None

    def folder(self) -> Path:
        return Path(self.cwd or ".").absolute()

    def deliver(self, turn: Turn) -> Path:
        self._running[turn] = self._start(turn, turn.prompt)
        return self._running[turn].report

    def collect(self, turn: Turn) -> Report:
        try:
            return self._finish(self._running.pop(turn), turn)
        except verdicts.Unclear as doubt:
            if turn.role == "worker":
                raise  # a second run could do the work a second time
            turn.job.note(f"Asked once more, because {doubt.detail}")
            # A new run remembers nothing, so it is shown the request as well as its answer.
            question = reports.second_question(doubt.answer, request=turn.prompt)
        return self._finish(self._start(turn, question), turn)

    def _start(self, turn: Turn, request: str) -> _Run:
        folder = turn.folder if turn.folder and not self.cwd else self.folder()
        try:
            # The program is named from its own folder or the caller's, wherever it is to run.
            argv = [process.find_program(self.argv, self.cwd, self.env), *self.argv[1:]]
            report = reports.new_path(folder, turn)
            prompt = f"{request}\n\n{reports.instructions(turn.role, report, may_print=True)}\n"
            env = {**self.env, **turn.variables(), inside.REPORT: str(report)}
            witness = reports.new_witness(report)
            try:
                started = process.Process(argv, stdin=prompt, cwd=folder, env=env, turn=turn)
            except BaseException:
                reports.remove(witness)
                raise
        except BadInput as error:
            raise AgentError("injection_failed", str(error)) from error
        return _Run(started, prompt, report, witness)

    def _finish(self, run: _Run, turn: Turn) -> Report:
        file = reports.WatchedReport(run.report)

        def lingers() -> bool:
            file.quiet_for()  # a change to the file is timed from the look that finds it
            is_silent = time.monotonic() > run.process.last_output + LINGER_LIMIT
            return is_silent and file.is_whole(turn.role, LINGER_LIMIT)

        try:
            finished = run.process.wait(turn.stop, lingers, limit=_READ_BYTES)
        finally:
            reports.keep_private(run.report)
            could_report = reports.remove(run.witness)
        name, events = one_line(self.argv[0]), json_output.events_in(finished.stdout)
        if turn.stop.is_set():
            raise AgentError("agent_failed", f"{name} was stopped")
        if finished.was_cut_short:
            turn.job.note(f"{name} wrote its report and did not exit, so it was stopped")
        elif finished.status != 0:
            detail = [f"{name} {process.ending(finished.status)}", *_output(finished)]
            if os.path.lexists(run.report):
                detail.append(f"its report is in {run.report}")
            _raise_if_limited(finished, run.prompt, detail)
            raise AgentError("agent_failed", "\n".join(detail))
        if error := json_output.error_in(events):
            raise AgentError("agent_failed", f"{name} printed an error: {error}")
        if turn.role == "worker" and (path := json_output.denied_edit_in(events, str(run.report))):
            raise AgentError("agent_failed", f"{name} was not allowed to edit {one_line(path)}")
        if os.path.lexists(run.report):
            return reports.take(run.report, turn.role)

        answer = json_output.final_message_in(events) or finished.stdout
        source = "the output" if could_report else f"{run.report.parent} was lost, so the output"
        if turn.role != "worker":
            return verdicts.read(answer, turn.role, source, prompt=run.prompt)
        # A lost report may have said "failed", so then the exit status is not enough.
        trusts_status = not self.require_report and could_report
        try:
            report = verdicts.read(answer, turn.role, source, prompt=run.prompt)
        except verdicts.Unclear as doubt:
            if doubt.says_no or not could_report:
                raise
            if not trusts_status:
                raise AgentError("bad_report", f"{doubt.detail}\n{_HOW_TO_ANSWER}") from doubt
            report = Report("done")
        # An ordinary program's output is its result, and keeps a line that happens to be "done".
        if report.verdict == "done" and trusts_status:
            return Report("done", fit(finished.stdout.strip(), verdicts.TEXT_LIMIT))
        return report


def _raise_if_limited(finished: process.Finished, prompt: str, detail: list[str]) -> None:
    """Raise `usage_limit` if a failed program's last words are an agent CLI's for a limit."""
    # Some agents echo their prompt, and a task may quote such words.
    outputs = (text.replace(prompt.strip(), "") for text in (finished.stdout, finished.stderr))
    last_words = "\n".join(text[-_SHOWN_BYTES:] for text in outputs)
    for name in BUILT_IN:
        headless = Profile.named(name).headless
        if headless and headless.own_limit and (found := re.search(headless.own_limit, last_words)):
            retry_in = retry_after(last_words[found.start() :])
            raise AgentError("usage_limit", "\n".join(detail), retry_in)


def _output(finished: process.Finished) -> list[str]:
    # Some agents print their errors on standard output.
    streams = {"stderr": finished.stderr.strip(), "stdout": finished.stdout.strip()}
    return [f"{name}: {fit(text, _SHOWN_BYTES)}" for name, text in streams.items() if text]
