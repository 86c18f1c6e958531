"""Waiting for the report of a turn that was delivered, and stopping a turn that is not wanted."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

from mam_fsm.agents import reports
from mam_fsm.agents.profile import Profile
from mam_fsm.agents.tmux import usage_limits
from mam_fsm.agents.tmux.injection import BLOCKED_AFTER, Injection, can_clear
from mam_fsm.agents.tmux.watching import POLL, STEADY, Watch
from mam_fsm.agents.turn import Report
from mam_fsm.agents.verdicts import Unclear
from mam_fsm.errors import AgentError, MamError
from mam_fsm.text import duration

log = logging.getLogger("mam_fsm")

#: How long a report must be left alone. One that is not valid yet gets three times as long.
QUIET = 1.0
REMIND_AFTER = 10.0
INTERRUPT_LIMIT = 4.0

_REMINDER = "Reminder: I have not had your report on my last request. Do not start the work again."


def collect(sent: Injection, idle_timeout: float) -> Report:
    """Return the agent's report, or raise for the reason that there will be none."""
    try:
        return _wait_for_report(sent, idle_timeout)
    except Unclear as doubt:
        assert sent.report
        # The unclear report stays where it is, for a person to read.
        path = sent.report.with_suffix(".again.md")
        words = reports.second_question(doubt.answer)
        question = Injection(sent.watch, sent.turn, words, sent.settle, report=path)
        try:
            question.run()
        except AgentError:
            interrupt(question)
            raise doubt from None
        sent.turn.job.note(f"Asked once more, because {doubt.detail}")
    try:
        return _wait_for_report(question, idle_timeout)
    except AgentError as error:
        if error.reason != "agent_idle":
            raise
        raise AgentError("bad_report", f"asked to clear up {sent.report}, {error.detail}") from None


def _wait_for_report(sent: Injection, idle_timeout: float) -> Report:
    assert sent.report
    watch, turn, file = sent.watch, sent.turn, reports.WatchedReport(sent.report)
    start, reminder = time.monotonic(), None
    while not turn.stop.is_set():
        try:
            sight = watch.look()
        except AgentError:
            if file.quiet_for() is None:
                raise
            return reports.take(file.path, turn.role)
        quiet, idle = file.quiet_for(), _idle_for(watch)
        if sight and sight.verdict == "busy":
            turn.job.beat()
        if quiet is None:
            usage_limits.raise_if_limited(watch, turn)
        if usage_limits.waits_by_itself(watch) and quiet is None:
            pass
        elif turn.can_block and watch.holds("dialog", BLOCKED_AFTER) and quiet is None:
            raise watch.error("agent_blocked", f"pane {watch.pane.name} shows a dialog")
        elif quiet is not None:
            # A screen that the profile cannot read may be work, so it must last much longer.
            unsure = sight is None or sight.verdict != "busy"
            finished = _is_at_rest(watch) or (unsure and quiet > max(sent.settle, 3 * QUIET))
            if finished and (report := _read(file.path, turn.role, quiet)):
                if reminder is not None and reminder.progress == "pasted":
                    interrupt(reminder)  # The report came first, so the reminder is not needed.
                return report
        elif idle > idle_timeout:
            raise _given_up(watch, idle_timeout, file.path)
        elif not reminder and watch.is_ready() and idle > min(REMIND_AFTER, idle_timeout / 2):
            reminder = _remind(sent, idle_timeout)
        turn.stop.wait(min(_pause(watch, quiet, time.monotonic() - start), idle_timeout / 8))
    raise watch.error("agent_failed", f"pane {watch.pane.name}: stopped before it reported")


def interrupt(sent: Injection) -> None:
    """Stop the turn's work, and take its prompt out of the box. A dialog is left as it is."""
    watch = sent.watch
    if sent.progress == "untouched":
        return
    with suppress(MamError):
        if watch.profile is None:
            watch.look()
        if watch.profile and (watch.profile.interrupt or watch.profile.clear):
            _press_until_it_stops(sent, watch.profile)
        if watch.sight and watch.sight.verdict == "busy":
            sent.turn.job.note(
                f"Pane {watch.pane.name} could not be interrupted, and is still at work"
            )


def _press_until_it_stops(sent: Injection, profile: Profile) -> None:
    watch = sent.watch
    keys = list(profile.interrupt) if sent.progress == "entered" else []
    # In Claude Code's vim mode the first Escape only leaves insert mode, so there is a second try.
    second_try = list(keys)
    working = "busy" if profile.shows_busy else "unknown"
    watch.forget()
    end = time.monotonic() + INTERRUPT_LIMIT
    while time.monotonic() < end and (sight := watch.look()):
        if sight.frame.turn not in ("", sent.turn_name) and sent.progress == "entered":
            return  # another job's turn has begun
        if not keys and profile.shows_busy and watch.holds("busy", 2 * STEADY):
            keys, second_try = second_try, []
        if keys and watch.holds(working, 2 * POLL) and watch.pane.press(sight.frame, keys[0]):
            del keys[0]
            watch.forget()
        elif watch.holds("draft", STEADY) and profile.clear and _is_ours(sent):
            # Only once: on an empty box, the same key ends most agents.
            for key in profile.clear:
                watch.pane.press(sight.frame, key)
            return
        elif watch.steady_for > (3 * STEADY if sight.verdict == "busy" else STEADY):
            return
        time.sleep(POLL)


def _is_ours(sent: Injection) -> bool:
    sight = sent.watch.sight
    assert sight and sight.profile
    if can_clear(sight) or sent.message is None:
        return can_clear(sight)
    # A chip that counts lines, or the end of a tall draft, proves nothing to a later turn. This
    # one has watched the box since it was empty.
    chip, draft = sight.profile.chip, sight.reading.draft or ""
    if chip and re.fullmatch(chip, draft):
        return sent.progress == "pasted"
    return sent.message.has_ending(draft)


def _pause(watch: Watch, quiet: float | None, age: float) -> float:
    """Return the seconds until the next look. Each starts a tmux client, and that is its cost."""
    is_busy = watch.sight is not None and watch.sight.verdict == "busy"
    if quiet is not None and not is_busy and min(quiet, watch.steady_for) < 3 * QUIET:
        return 0.1
    return 0.5 if age < 10 else 1.0


def _is_at_rest(watch: Watch) -> bool:
    # A draft can hide the only sign of work, so with one the screen must be still as well.
    return watch.is_ready() or (watch.holds("draft", STEADY) and watch.still_for > QUIET)


def _idle_for(watch: Watch) -> float:
    """Return how long the agent has clearly not been working."""
    sight, shows_busy = watch.sight, watch.profile is not None and watch.profile.shows_busy
    if sight is None or sight.verdict == "busy":
        return 0
    if sight.verdict == "dialog" or (
        sight.verdict == "ready" and not sight.reading.needs_stillness
    ):
        return watch.steady_for
    if sight.verdict == "unknown" and not shows_busy:
        return 0  # Away from its prompt is how such a program looks while it works.
    return min(watch.steady_for, watch.still_for)


def _read(path: Path, role: str, quiet: float) -> Report | None:
    if quiet > QUIET:
        try:
            return reports.take(path, role)
        except AgentError:
            if quiet > 3 * QUIET:
                raise
    return None


def _remind(sent: Injection, idle_timeout: float) -> Injection:
    log.info("pane %s is idle with no report; reminding it once", sent.watch.pane.name)
    settle = min(sent.settle, max(idle_timeout / 2, 1))
    reminder = Injection(sent.watch, sent.turn, _REMINDER, settle, report=sent.report)
    try:
        reminder.run()
    except AgentError as error:
        # The next look finds out whether the agent has reported, exited or stayed idle.
        log.info("the reminder was not delivered: %s", error.detail.partition("\n")[0])
    return reminder


def _given_up(watch: Watch, idle_timeout: float, path: Path) -> AgentError:
    name, long = watch.pane.name, duration(idle_timeout)
    if watch.sight and watch.sight.verdict == "dialog":
        return watch.error("agent_blocked", f"pane {name} has shown a dialog for {long}")
    return watch.error("agent_idle", f"pane {name} has been idle for {long}, and {path} is missing")
