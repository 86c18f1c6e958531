"""An agent that is a program, run once for each turn with the prompt on its standard input."""

import os
import re
import shlex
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
from mam_fsm.text import fit, one_line

#: Seconds for which a program may run on after the last change to its finished report.
LINGER_LIMIT = 10.0

_SHOWN_BYTES = 4096
_AGENT_CLI = re.compile(r"(claude(-code)?|codex|gemini(-cli)?|opencode(-ai)?)(@.*)?")
#: Programs that run another one, which is named among their arguments.
_LAUNCHER = re.compile(r"(ba|da|z)?sh|env|timeout|nice|nohup|stdbuf|sudo|npx|bunx|pnpm|docker|ssh")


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

    The program answers in the file `$MAM_REPORT`, or prints its answer. A worker that gives no
    verdict and exits with status 0 is `done`, unless `require_report` is true. By default it is
    true for Codex, Claude Code, opencode and Gemini CLI, which exit with 0 whatever they did.
    """

    stop_limit = process.STOP_LIMIT

    def __init__(
        self,
        argv: Sequence[StrPath],
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        *,
        require_report: bool | None = None,
    ) -> None:
        if not isinstance(require_report, bool | None):
            raise BadInput(f"require_report must be True or False, not {require_report!r:.80}")
        self.argv = process.as_argv(argv)
        self.cwd = process.as_folder(cwd)
        self.env = process.as_env(env)
        self.require_report = _is_agent_cli(self.argv) if require_report is None else require_report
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
        must_say = self.require_report or turn.role != "worker"
        try:
            return self._finish(self._running.pop(turn), turn, must_say)
        except verdicts.Unclear as doubt:
            turn.job.note(f"Asked once more, because {doubt.detail}")
            # A new run remembers nothing, so it is shown the request as well as its answer.
            question = reports.second_question(doubt.answer, request=turn.prompt)
        return self._finish(self._start(turn, question), turn, must_say=True)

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
                started = process.Process(
                    argv, stdin=prompt, cwd=folder, env=env, tag=process.tag_for(turn)
                )
            except BaseException:
                reports.remove(witness)
                raise
        except BadInput as error:
            raise AgentError("injection_failed", str(error)) from error
        return _Run(started, prompt, report, witness)

    def _finish(self, run: _Run, turn: Turn, must_say: bool) -> Report:
        file = reports.WatchedReport(run.report)
        try:
            finished = run.process.wait(turn.stop, lambda: file.is_whole(turn.role, LINGER_LIMIT))
        finally:
            could_report = reports.remove(run.witness)
        name, events = one_line(self.argv[0]), json_output.events_in(finished.stdout)
        if turn.stop.is_set():
            process.note_survivors(turn, finished)
            raise AgentError("agent_failed", f"{name} was stopped")
        if finished.was_cut_short:
            turn.job.note(f"{name} wrote its report and did not exit, so it was stopped")
        elif finished.status != 0:
            detail = [f"{name} {process.ending(finished.status)}", *_output(finished)]
            if os.path.lexists(run.report):
                detail.append(f"its report is in {run.report}")
            if _is_agent_cli(self.argv):
                _raise_if_limited(
                    f"{finished.stdout[-_SHOWN_BYTES:]}\n{finished.stderr[-_SHOWN_BYTES:]}", detail
                )
            raise AgentError("agent_failed", "\n".join(detail))
        if error := json_output.error_in(events):
            raise AgentError("agent_failed", f"{name} printed an error: {error}")
        if turn.role == "worker" and (path := json_output.denied_edit_in(events, str(run.report))):
            raise AgentError("agent_failed", f"{name} was not allowed to edit {one_line(path)}")
        if os.path.lexists(run.report):
            return reports.take(run.report, turn.role)

        answer = json_output.final_message_in(events) or finished.stdout
        source = "the output" if could_report else f"{run.report.parent} was lost, so the output"
        try:
            report = verdicts.read(answer, turn.role, source, prompt=run.prompt)
        except verdicts.Unclear as doubt:
            if must_say or not could_report or not doubt.is_silent:
                raise
            report = Report("done")
        # An ordinary program's output is its result, and keeps a line that happens to be "done".
        is_ordinary = report.verdict == "done" and not must_say
        return Report("done", finished.stdout.strip()) if is_ordinary else report


def _is_agent_cli(argv: Sequence[str]) -> bool:
    is_launched = _LAUNCHER.fullmatch(Path(argv[0]).name)
    words = re.split(r"""[\s;&|()"']+""", " ".join(argv[1:])) if is_launched else argv[:1]
    return any(_AGENT_CLI.fullmatch(word.rpartition("/")[2]) for word in words if "=" not in word)


def _raise_if_limited(last_words: str, detail: list[str]) -> None:
    """A known agent's CLI says in the same words as in its JSON mode that it is at a limit."""
    for name in BUILT_IN:
        headless = Profile.named(name).headless
        if headless and headless.limit and (found := re.search(headless.limit, last_words)):
            retry_in = retry_after(last_words[found.start() :])
            raise AgentError("usage_limit", "\n".join(detail), retry_in)


def _output(finished: process.Finished) -> list[str]:
    # Some agents print their errors on standard output.
    streams = {"stderr": finished.stderr.strip(), "stdout": finished.stdout.strip()}
    return [f"{name}: {fit(text, _SHOWN_BYTES)}" for name, text in streams.items() if text]
