"""The agents that are a program, run for each turn with the prompt on its standard input.

`SubprocessAgent` starts the program, waits for it, and asks once more if its verdict is in doubt.
`CommandAgent` and `HeadlessAgent` differ in what they tell the program and how they judge its run.
Both read an agent CLI's JSON by the CLI's profile.
"""

import os
import re
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from mam_fsm import inside
from mam_fsm.agents import cli_events, faults, metering, modes, process, reports, typed, verdicts
from mam_fsm.agents.cli_events import USAGE_FIELDS, EventStream, RunSummary
from mam_fsm.agents.metering import Meter
from mam_fsm.agents.process import Finished, Process
from mam_fsm.agents.profile import BUILT_IN, Profile
from mam_fsm.agents.profile_fields import HeadlessProfile
from mam_fsm.agents.turn import VERDICTS, BaseAgent, Report, Turn, UsageFigure
from mam_fsm.errors import AgentError, BadInput, InvalidTransition
from mam_fsm.files import StrPath
from mam_fsm.text import MIB, fit, one_line
from mam_fsm.usage import Usage

#: Seconds for which a program that has given its answer may run on with no sign of life.
LINGER_LIMIT = 10.0

#: A command's output is read for a verdict up to this size, which holds the longest prompt's echo.
_READ_BYTES = 2 * MIB
_SHOWN_BYTES = 4096
#: Seconds that a CLI gets to print its records of usage.
_QUERY_LIMIT = 30.0
_OR_PRINT = "If you cannot write that file, give the same report as your final message instead."
_TOO_LONG = (
    f"the output is too long to read whole ({_READ_BYTES // MIB} MiB), and its middle may hold a "
    "no. Write the verdict to the file $MAM_REPORT, or print the log on standard error."
)
#: It opens the detail, since `JobFailed` and `work` give only the first line.
_HOW_TO_ANSWER = (
    'A worker command must print "done" or "failed" as its last line, or write that word to the '
    "file $MAM_REPORT. If exit status 0 means done, pass --trust-exit-status, or "
    "require_report=False to CommandAgent."
)


@attrs.define
class _Exchange:
    """One turn's runs of the program. There are more if it must start afresh, or be asked again."""

    turn: Turn
    #: The latest run, and its standard input.
    process: Process = attrs.field(init=False)
    prompt: str = ""
    #: Where a command is told to report, and the empty file that is made beside that place.
    report_file: Path | None = None
    marker_file: Path | None = None
    #: The conversation that a headless CLI can resume, and what has been counted of it.
    session: str | None = None
    meter: Meter = attrs.Factory(Meter)
    #: What the runs have used.
    usage: Usage | None = None


class SubprocessAgent(BaseAgent, ABC):
    """Runs `argv` in `cwd`, or else where the job's work is, with the variables `env` added."""

    stop_limit = process.STOP_LIMIT
    #: The roles that get a second run if their verdict is in doubt.
    _asked_again: Collection[str] = ("worker", "reviewer")

    def __init__(
        self, argv: Sequence[StrPath], cwd: StrPath | None, env: Mapping[str, str | None] | None
    ) -> None:
        self.argv = process.as_argv(argv)
        self.cwd = process.as_folder(cwd)
        self.env = process.as_env(env)
        self._exchanges: dict[Turn, _Exchange] = {}

    def check(self) -> None:
        process.find_program(self.argv, self.cwd, self.env)

    def obstacle(self) -> str | None:
        self.check()
        return None

    def folder(self) -> Path:
        return Path(self.cwd or ".").absolute()

    def deliver(self, turn: Turn) -> Path | None:
        exchange = self._new_exchange(turn)
        self._ask(exchange, turn.prompt)
        self._exchanges[turn] = exchange
        return exchange.report_file

    def collect(self, turn: Turn) -> Report:
        exchange = self._exchanges.pop(turn)
        try:
            report = self._clear_answer(exchange)
        except AgentError:
            if exchange.usage is not None:
                turn.job.spend(exchange.usage)
            raise
        return attrs.evolve(report, usage=exchange.usage)

    def _clear_answer(self, exchange: _Exchange) -> Report:
        turn = exchange.turn
        try:
            return self._answer(exchange)
        except verdicts.Unclear as doubt:
            if turn.role not in self._asked_again:
                raise
            turn.job.note(f"Asked once more, because {doubt.detail}")
            question = reports.second_question(turn, doubt, remembers=bool(exchange.session))
            self._ask(exchange, question)
        return self._answer(exchange)

    def _ask(self, exchange: _Exchange, request: str) -> None:
        """Start a run of the program."""
        turn = exchange.turn
        folder = turn.folder if turn.folder and not self.cwd else self.folder()
        try:
            # The program is named from its own folder or the caller's, wherever it is to run.
            program = [process.find_program(self.argv, self.cwd, self.env), *self.argv[1:]]
            argv, env = self._prepare(exchange, request, program, folder)
            exchange.process = Process(
                argv,
                stdin=exchange.prompt,
                cwd=folder,
                # Some programs go by $PWD, and not by the folder that they are started in.
                env={**env, "PWD": os.fspath(folder)},
                turn=turn,
            )
        except BaseException as error:
            if exchange.marker_file:
                reports.remove(exchange.marker_file)
            if isinstance(error, BadInput):
                raise AgentError("injection_failed", str(error)) from error
            raise

    def _new_exchange(self, turn: Turn) -> _Exchange:
        return _Exchange(turn)

    @abstractmethod
    def _prepare(
        self, exchange: _Exchange, request: str, program: list[str], folder: Path
    ) -> tuple[list[str], dict[str, str | None]]:
        """Set the exchange's prompt. Return the run's whole command, and its variables."""

    @abstractmethod
    def _answer(self, exchange: _Exchange) -> Report:
        """Wait for the run to end, and return its report or raise its fault."""


class CommandAgent(SubprocessAgent):
    """A program, run once for each turn. It writes its answer to `$MAM_REPORT`, or prints it.

    `argv` is the program and its arguments. It runs in `cwd`, or else where the job's work is.
    `env` is added to its environment, and a value of None unsets. With `require_report=False`, a
    worker that exits with status 0 is `done` unless it says `failed`.
    """

    _asked_again = ("reviewer",)  # a worker's second run could do the work a second time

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
        super().__init__(argv, cwd, env)
        self.require_report = require_report

    def __repr__(self) -> str:
        return f"CommandAgent({list(self.argv)!r})"

    def label(self) -> str:
        return one_line(shlex.join(self.argv))

    def reported_usage(self) -> Collection[UsageFigure]:
        return ()

    def obstacle(self) -> str | None:
        self.check()
        if not os.access(self.folder(), os.W_OK):
            return f"{one_line(self.argv[0])} cannot write in {self.folder()}"
        return None

    def _prepare(
        self, exchange: _Exchange, request: str, program: list[str], folder: Path
    ) -> tuple[list[str], dict[str, str | None]]:
        turn = exchange.turn
        path = exchange.report_file = reports.new_path(folder, turn)
        exchange.marker_file = reports.new_marker_file(path)
        exchange.prompt = f"{request}\n\n{reports.instructions(turn, path)}\n{_OR_PRINT}\n"
        return program, {**self.env, **turn.variables(), inside.REPORT: str(path)}

    def _answer(self, exchange: _Exchange) -> Report:
        assert exchange.report_file and exchange.marker_file
        turn, path, name = exchange.turn, exchange.report_file, one_line(self.argv[0])
        file, failure = reports.WatchedReport(path), verdicts.FailureWatch()

        def lingers() -> bool:
            is_idle = file.quiet_for() is not None and exchange.process.is_idle(LINGER_LIMIT)
            return is_idle and file.is_whole(turn, LINGER_LIMIT)

        try:
            finished = exchange.process.wait(turn.stop, lingers, failure.add, _READ_BYTES)
        finally:
            reports.keep_private(path)
            could_report = reports.remove(exchange.marker_file)
        if turn.stop.is_set():
            raise AgentError("agent_failed", f"{name} was stopped")
        if finished.was_cut_short:
            turn.job.note(f"{name} wrote its report and did not exit, so it was stopped")
        elif finished.status != 0:
            raise _failed_exit(name, finished, exchange.prompt, path)
        answer = _final_message(name, finished.stdout, turn) or finished.stdout
        if os.path.lexists(path):
            report, (yes, no) = reports.take(path, turn), VERDICTS[turn.role]
            is_yes = report.verdict in (yes, "done")  # a typed answer is `done` in either role
            if is_yes and verdicts.opens_or_ends_with_no(answer, turn.role, exchange.prompt):
                problem = f'the report file says "{report.verdict}", but the output says "{no}"'
                raise verdicts.Unclear(problem, answer, says_no=True)
            return report

        source = "the output" if could_report else f"{path.parent} was lost, so the output"
        is_plain_work = turn.role == "worker" and turn.schema is None
        # A lost report may have said "failed", so then the exit status is not enough.
        trusts_status = is_plain_work and not self.require_report and could_report
        failure.add(b"\n")  # the last line may lack its end
        is_long_log = finished.lacks_middle and answer == finished.stdout
        if trusts_status and is_long_log and not failure.has_seen_one:
            return Report("done", fit(answer.strip(), verdicts.TEXT_LIMIT))
        try:
            report = typed.read(answer, turn, source, prompt=exchange.prompt)
        except verdicts.Unclear as doubt:
            if doubt.says_no or not could_report or not is_plain_work:
                raise
            if not trusts_status:
                raise AgentError("bad_report", f"{_HOW_TO_ANSWER}\n{doubt.detail}") from doubt
            report = Report("done")
        # A yes in words depends on every line. A trusted exit status yields only to a no.
        may_hide_no = finished.lacks_middle and (failure.has_seen_one or not trusts_status)
        if may_hide_no and report.verdict in ("done", "approve"):
            raise AgentError("bad_report", _TOO_LONG)
        # An ordinary program's output is its result, and keeps a line that happens to be "done".
        if report.verdict == "done" and trusts_status:
            report = Report("done", finished.stdout.strip())
        # What a program prints around its verdict is a log, and a long log is no fault.
        return Report(report.verdict, fit(report.text, verdicts.TEXT_LIMIT))


def _known_clis() -> list[HeadlessProfile]:
    """A command may run any agent CLI under any name, so it is read by every built-in profile."""
    return [cli for name in BUILT_IN if (cli := Profile.named(name).headless)]


def _note_denials(turn: Turn, tools: Sequence[str]) -> None:
    """A denial is no fault: the agent may have found another way, and the checks judge its work."""
    if tools:
        turn.job.note(f"The {turn.role} was denied: {', '.join(dict.fromkeys(tools))}")


def _failed_exit(name: str, finished: Finished, prompt: str, report_file: Path) -> AgentError:
    """The fault of a command that failed, which is the provider's if a CLI's own error says so."""
    # Some agents print their errors on standard output.
    streams = {"stderr": finished.stderr.strip(), "stdout": finished.stdout.strip()}
    lines = [f"{name} {process.ending(finished.status)}"]
    lines += [f"{stream}: {fit(text, _SHOWN_BYTES)}" for stream, text in streams.items() if text]
    if os.path.lexists(report_file):
        lines.append(f"its report is in {report_file}")
    detail, events = "\n".join(lines), cli_events.events_in(finished.stdout)
    for summary in (RunSummary(cli, events) for cli in _known_clis()):
        if summary.error:
            return faults.of_run(summary, summary.error, detail, finished.status, finished.stderr)
    # Some agents echo their prompt, and a task may quote an error's words.
    outputs = (text.replace(prompt.strip(), "") for text in (finished.stdout, finished.stderr))
    last_words = "\n".join(text[-_SHOWN_BYTES:] for text in outputs)
    return faults.of_plain_output(_known_clis(), last_words, detail)


def _final_message(name: str, output: str, turn: Turn) -> str | None:
    """Return the agent's last words, if a command's output is a CLI's JSON.

    Raise if the JSON tells of an error, which can come with exit status 0.
    """
    if not (events := cli_events.events_in(output)):
        return None
    summaries = [RunSummary(cli, events) for cli in _known_clis()]
    for summary in summaries:
        if summary.error:
            detail = f"{name} printed an error: {summary.error}"
            raise faults.of_run(summary, summary.error, detail, 0, "")
    # An error that other events follow may have been retried. The last event was not.
    if events[-1].get("type") == "error" or isinstance(events[-1].get("error"), dict):
        error = cli_events.as_text(events[-1])
        raise AgentError("agent_failed", f"{name} printed an error: {error}")
    _note_denials(turn, [name for summary in summaries for name in summary.denied])
    return next((summary.text for summary in summaries if summary.text), None)


class HeadlessAgent(SubprocessAgent):
    """Codex, Claude Code, opencode or Gemini CLI in its JSON mode, run once for each turn.

    `name` is a built-in profile's, a profile's file, or a `Profile`. `args` go to the program,
    which is started by the words `program`, by default its name. It runs in `cwd`, or else where
    the job's work is. `env` is added to its environment, and a value of None unsets.

    A worker may edit its folder, and keeps its conversation. A reviewer may only read, and starts
    afresh unless its turn names a session.
    """

    def __init__(
        self,
        name: Profile | StrPath,
        args: Sequence[StrPath] = (),
        *,
        program: Sequence[StrPath] | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
    ) -> None:
        profile = Profile.of(name)
        if profile.headless is None:
            raise BadInput(f'the profile "{profile.name}" has no [headless] table to run it by')
        self.name, self._profile = profile.name, profile.headless
        self.args = () if args in ((), []) else process.as_argv(args)
        super().__init__([self.name] if program is None else program, cwd, env)
        #: Set once a run has shown the program to be too old, so that no other job is spent on it.
        self._refusal: str | None = None

    def __repr__(self) -> str:
        return f"HeadlessAgent({self.name!r}, {list(self.args)!r})"

    def label(self) -> str:
        return one_line(" ".join([self.name, *self.args]))

    def check(self) -> None:
        super().check()
        if self._refusal:
            raise BadInput(self._refusal)

    def reported_usage(self) -> Collection[UsageFigure]:
        rules = self._profile.events
        fields = [field for field in USAGE_FIELDS if any(getattr(rule, field) for rule in rules)]
        return {"usd" if field == "usd" else "tokens" for field in fields}

    def _new_exchange(self, turn: Turn) -> _Exchange:
        # Another program's conversation cannot be resumed.
        if not _keeps_conversation(turn) or turn.saved.get("agent") != self.name:
            return _Exchange(turn)
        session = turn.saved.get("session") if self._profile.resume else None
        meter = Meter(dict(turn.saved.get("totals") or {}), turn.saved.get("since", 0))
        return _Exchange(turn, session=session, meter=meter)

    def _prepare(
        self, exchange: _Exchange, request: str, program: list[str], folder: Path
    ) -> tuple[list[str], dict[str, str | None]]:
        turn, profile, session = exchange.turn, self._profile, exchange.session
        if not session:
            exchange.meter = Meter()
        # Plain words come first, so that a "/", "!" or "@" never starts the input.
        exchange.prompt = f"Task:\n{request}\n\n{reports.instructions(turn, None)}\n"
        env = modes.role_env(profile, turn, self.env)
        # An agent with a folder of its own is not in the job's.
        trust = None if self.cwd else profile.trust
        lists = {
            "{role}": modes.role_args(profile, turn, self.args, folder, env),
            "{trust}": modes.trust_args(trust, turn, program, env),
            "{args}": self.args,
            "{resume}": [w.replace("{session}", session) for w in profile.resume if session],
        }
        return program + modes.all_args(profile, lists), env

    def _answer(self, exchange: _Exchange) -> Report:
        turn, was_resumed = exchange.turn, bool(exchange.session)
        summary, finished = self._read(exchange)
        if turn.stop.is_set():
            raise AgentError("agent_failed", f"{self.name} was stopped")
        if summary.is_too_old:
            self._refusal = (
                f"{self.name} {one_line(summary.release)} is too old, and its events would be "
                f"misread. Install {self._profile.oldest_release} or later, and start again."
            )
            raise AgentError("agent_failed", self._refusal)
        if problem := _problem(summary, finished):
            detail = f"{self.name}: {problem}"
            # Standard output holds the task and the agent's messages, which may quote any error.
            error = summary.error or finished.stderr[-_SHOWN_BYTES:]
            fault = faults.of_run(summary, error, detail, finished.status, finished.stderr)
            is_lost = was_resumed and self._has_lost_session(summary, problem)
            if fault.reason != "agent_failed" or not is_lost:
                raise fault
            turn.job.note(f"The conversation could not be resumed, so it starts afresh: {problem}")
            exchange.session = None
            self._ask(exchange, turn.prompt)
            return self._answer(exchange)
        source = "the final message"
        answer = verdicts.whole(summary.text, source)
        return typed.read(answer, turn, source, prompt=exchange.prompt)

    def _read(self, exchange: _Exchange) -> tuple[RunSummary, Finished]:
        """Wait for the run to end, and store what a later turn or a reader will need of it."""
        turn, summary, last_event = exchange.turn, RunSummary(self._profile), time.monotonic()

        def after_event() -> None:
            nonlocal last_event
            last_event = time.monotonic()
            turn.job.beat()
            is_new = summary.session not in (None, exchange.session)
            if is_new and self._profile.resume and not summary.error:
                exchange.session = summary.session
                self._save(exchange)

        def lingers() -> bool:
            is_silent = time.monotonic() > last_event + LINGER_LIMIT
            return summary.is_too_old or (summary.is_over and is_silent)

        stream = EventStream(summary, after_event)
        finished = exchange.process.wait(turn.stop, lingers, stream.feed)
        stream.end_line()
        _note_denials(turn, summary.denied)
        if not summary.is_too_old:
            self._count(exchange, summary)
        return summary, finished

    def _count(self, exchange: _Exchange, summary: RunSummary) -> None:
        recorded = metering.sum_of(self._records(exchange, summary), self._profile.records)
        usage = exchange.meter.count(summary, recorded)
        exchange.usage = usage if exchange.usage is None else exchange.usage + usage
        if usage != Usage():
            with suppress(InvalidTransition):  # no later turn of ours will need the totals
                self._save(exchange)

    def _records(self, exchange: _Exchange, summary: RunSummary) -> Iterable[cli_events.Event]:
        """Return the CLI's own records of what the conversation has used."""
        records, session, turn = self._profile.records, summary.session, exchange.turn
        if not session:
            return ()
        if records.query and summary.omits_usage and not turn.stop.is_set():
            query = [word.replace("{session}", session) for word in records.query]
            with suppress(BadInput):  # the agent may have removed its own program or folder
                answer = process.run_for(
                    _QUERY_LIMIT, [*self.argv, *query], cwd=self.cwd, env=self.env, stop=turn.stop
                )
                return cli_events.events_in(answer.stdout) if answer.status == 0 else ()
        env = process.environment(self.env)
        return metering.session_lines(records, session, exchange.meter.since, env)

    def _save(self, exchange: _Exchange) -> None:
        if _keeps_conversation(exchange.turn):
            facts = {"agent": self.name, "session": exchange.session}
            exchange.turn.job.save(facts | attrs.asdict(exchange.meter))

    def _has_lost_session(self, summary: RunSummary, problem: str) -> bool:
        """A run that has called a tool did resume, unless its error says that it cannot go on."""
        pattern = self._profile.lost_session
        return not summary.has_called_a_tool or bool(pattern and re.search(pattern, problem))


def _keeps_conversation(turn: Turn) -> bool:
    return turn.role == "worker" or turn.session is not None


def _problem(summary: RunSummary, finished: Finished) -> str | None:
    """Say what went wrong with a headless run. An error counts whatever the exit status."""
    if summary.error:
        return summary.error
    # A CLI may exit with status 1 for an error that it has recovered from.
    is_excused = finished.was_cut_short or (summary.has_recovered and finished.status == 1)
    if finished.status != 0 and not is_excused:
        what = process.ending(finished.status)
    elif not summary.has_ended:
        what = "exited before the end of its turn"
    else:
        return None
    output = finished.stderr.strip() or finished.stdout.strip()
    return f"it {what}\n{fit(output, _SHOWN_BYTES)}".rstrip()
