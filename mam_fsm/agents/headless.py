"""An agent CLI in its JSON mode: no pane, no report file, and a known cost."""

import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from mam_fsm.agents import process, reports, verdicts
from mam_fsm.agents.headless_events import USAGE_FIELDS, Events
from mam_fsm.agents.profile import Profile
from mam_fsm.agents.resets import retry_after
from mam_fsm.agents.turn import BaseAgent, Report, Turn, UsageFigure
from mam_fsm.errors import AgentError, BadInput, InvalidTransition
from mam_fsm.files import StrPath
from mam_fsm.text import fit, one_line
from mam_fsm.usage import Usage

#: Seconds for which a program may run on after the end of its turn.
LINGER_LIMIT = 10.0


@attrs.define
class _Conversation:
    """One turn's runs of the program. There are more if it must start afresh, or be asked again."""

    turn: Turn
    session: str | None
    #: The conversation's usage so far, where the program gives running totals.
    totals: dict[str, Any]
    usage: Usage | None = None
    running: process.Process | None = None
    prompt: str = ""
    #: An editing tool that the agent was not allowed to use, in any of the runs.
    denied_edit: str | None = None


class HeadlessAgent(BaseAgent):
    """Codex, Claude Code, opencode or Gemini CLI, run once for each turn.

    `name` is a built-in profile's, a profile's file, or a `Profile`. `args` go to the program,
    which is started by the words `program`, by default its name. A worker may edit its folder, and
    keeps its conversation for the whole job. A reviewer may only read.
    """

    stop_limit = process.STOP_LIMIT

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
        self.program = process.as_argv([self.name] if program is None else program)
        self.cwd = process.as_folder(cwd)
        self.env = process.as_env(env)
        self._conversations: dict[Turn, _Conversation] = {}

    def __repr__(self) -> str:
        return f"HeadlessAgent({self.name!r}, {list(self.args)!r})"

    def label(self) -> str:
        return one_line(" ".join([self.name, *self.args]))

    def reported_usage(self) -> Collection[UsageFigure]:
        rules = self._profile.events
        fields = [field for field in USAGE_FIELDS if any(getattr(rule, field) for rule in rules)]
        return {"usd" if field == "usd" else "tokens" for field in fields}

    def check(self) -> None:
        process.find_program(self.program, self.cwd, self.env)

    def obstacle(self) -> str | None:
        self.check()
        return None

    def folder(self) -> Path:
        return Path(self.cwd or ".").absolute()

    def deliver(self, turn: Turn) -> None:
        # A reviewer looks afresh each time. Another program's conversation is of no use to us.
        saved = turn.saved if turn.role == "worker" and turn.saved.get("agent") == self.name else {}
        conversation = _Conversation(turn, saved.get("session"), dict(saved.get("totals") or {}))
        self._start(conversation, turn.prompt)
        self._conversations[turn] = conversation

    def collect(self, turn: Turn) -> Report:
        conversation = self._conversations.pop(turn)
        try:
            try:
                report = self._finish(conversation)
            except verdicts.Unclear as doubt:
                turn.job.note(f"Asked once more, because {doubt.detail}")
                forgotten = None if self._can_resume(conversation) else turn.prompt
                self._start(conversation, reports.second_question(doubt.answer, forgotten))
                report = self._finish(conversation)
        except AgentError:
            if conversation.usage is not None:
                turn.job.spend(conversation.usage)
            raise
        return attrs.evolve(report, usage=conversation.usage)

    def _can_resume(self, conversation: _Conversation) -> bool:
        return bool(conversation.session and self._profile.resume)

    def _start(self, conversation: _Conversation, request: str) -> None:
        turn, profile = conversation.turn, self._profile
        is_own = profile.own_permissions and any(
            re.match(profile.own_permissions, a) for a in self.args
        )
        resume = [word.replace("{session}", conversation.session or "") for word in profile.resume]
        lists = {
            "{role}": () if is_own else getattr(profile, turn.role),
            "{args}": self.args,
            "{resume}": resume if self._can_resume(conversation) else (),
        }
        args = [word for slot in profile.args for word in lists.get(slot, [slot])]
        folder = turn.folder if turn.folder and not self.cwd else self.folder()
        # Some programs go by $PWD, and not by the folder that they are started in.
        env = {**getattr(profile, f"{turn.role}_env"), **self.env, **turn.variables()}
        env["PWD"] = os.fspath(folder)
        # Plain words come first, so that a "/", "!" or "@" never starts the input.
        conversation.prompt = (
            f"Task:\n{request}\n\n{reports.final_message_instructions(turn.role)}\n"
        )
        try:
            argv = [
                process.find_program(self.program, self.cwd, self.env),
                *self.program[1:],
                *args,
            ]
            conversation.running = process.Process(
                argv, stdin=conversation.prompt, cwd=folder, env=env, turn=turn
            )
        except BadInput as error:
            raise AgentError("injection_failed", str(error)) from error

    def _finish(self, conversation: _Conversation) -> Report:
        turn, was_resumed = conversation.turn, self._can_resume(conversation)
        events, finished = self._read(conversation)
        if turn.stop.is_set():
            raise AgentError("agent_failed", f"{self.name} was stopped")
        problem = self._problem(events, finished)
        if problem and was_resumed and self._has_lost_session(events, problem):
            turn.job.note(f"The conversation could not be resumed, so it starts afresh: {problem}")
            conversation.session, conversation.totals = None, {}
            self._start(conversation, turn.prompt)
            return self._finish(conversation)
        if problem:
            raise self._fault(problem, events, finished)
        report = verdicts.read(
            events.text, turn.role, "the final message", prompt=conversation.prompt
        )
        if report.verdict == "done" and (tool := conversation.denied_edit):
            detail = f"{self.name} says that it is done, but was not allowed to use {tool}"
            raise AgentError("agent_failed", f"{detail}\n{report.text}".rstrip())
        return report

    def _read(self, conversation: _Conversation) -> tuple[Events, process.Finished]:
        """Wait for the run to end, and store what a later turn or a reader will need of it."""
        turn, last_event = conversation.turn, time.monotonic()

        def on_event(events: Events) -> None:
            nonlocal last_event
            last_event = time.monotonic()
            turn.job.beat()
            if events.session and events.session != conversation.session and not events.error:
                conversation.session = events.session
                self._save(conversation)

        def lingers() -> bool:
            return events.has_ended and time.monotonic() > last_event + LINGER_LIMIT

        events = Events(self._profile, on_event)
        assert conversation.running is not None
        finished = conversation.running.wait(turn.stop, lingers, events.feed)
        events.end_line()
        conversation.denied_edit = conversation.denied_edit or events.denied_edit
        if events.denied:
            turn.job.note(f"The {turn.role} was denied: {', '.join(dict.fromkeys(events.denied))}")
        if events.used:
            self._count(conversation, events.used)
        return events, finished

    def _count(self, conversation: _Conversation, used: Mapping[str, Any]) -> None:
        amounts = dict(used)
        for field in amounts.keys() & set(self._profile.running_totals):
            # A total that has fallen has been started again.
            before = conversation.totals.get(field, 0)
            amounts[field] -= before if used[field] >= before else 0
            conversation.totals[field] = used[field] or before
        tokens = [int(amounts.get(field, 0)) for field in USAGE_FIELDS[:3]]
        # A program says 0 for a model that it has no price for.
        usd = round(amounts.get("usd", 0), 10) or None
        usage = Usage(tokens[0], tokens[1], tokens[2], usd)
        conversation.usage = usage if conversation.usage is None else conversation.usage + usage
        if self._profile.running_totals:
            with suppress(InvalidTransition):  # no later turn of ours will need them
                self._save(conversation)

    def _save(self, conversation: _Conversation) -> None:
        if conversation.turn.role == "worker":
            facts = {"session": conversation.session, "totals": conversation.totals}
            conversation.turn.job.save({"agent": self.name, **facts})

    def _problem(self, events: Events, finished: process.Finished) -> str | None:
        """Say what went wrong with a run. An error counts whatever the exit status."""
        if events.error:
            return events.error
        if finished.status != 0 and not finished.was_cut_short:
            what = process.ending(finished.status)
        elif not events.has_ended:
            what = "exited before the end of its turn"
        else:
            return None
        output = finished.stderr.strip() or finished.stdout.strip()
        return f"it {what}\n{fit(output, 4096)}".rstrip()

    def _has_lost_session(self, events: Events, problem: str) -> bool:
        pattern = self._profile.lost_session
        return bool(pattern and re.search(pattern, problem)) and not any(events.used.values())

    def _fault(self, problem: str, events: Events, finished: process.Finished) -> AgentError:
        detail, profile = f"{self.name}: {problem}", self._profile
        if not (profile.limit and re.search(profile.limit, problem)):
            return AgentError("agent_failed", detail)
        found = profile.reset and re.search(profile.reset, f"{problem}\n{finished.stderr}")
        told = {name: float(n) for name, n in found.groupdict().items() if n} if found else {}
        at = events.resets_at or told.get("at")
        seconds = at - time.time() if at else told.get("seconds", told.get("ms", 0) / 1000)
        return AgentError(
            "usage_limit", detail, seconds + 1 if seconds > 0 else retry_after(problem)
        )
