"""A turn after its delivery: waiting for the report, meeting a usage limit, and being stopped."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

from mam_fsm.agents import faults, reports
from mam_fsm.agents.profile import Profile
from mam_fsm.agents.resets import retry_after, seconds_until_reset
from mam_fsm.agents.tmux.injection import Injection, can_clear
from mam_fsm.agents.tmux.watching import POLL, STEADY, Watch
from mam_fsm.agents.turn import Report, Turn
from mam_fsm.agents.verdicts import Unclear
from mam_fsm.errors import AgentError, MamError
from mam_fsm.text import duration

log = logging.getLogger("mam_fsm")

#: How long a report must be left alone. One that is not valid yet gets three times as long.
QUIET = 1.0
REMIND_AFTER = 10.0
INTERRUPT_LIMIT = 4.0
#: How long a pane is watched for signs of work after a usage limit, before it is told to go on.
_LOOK_FOR = 3.0

#: How the name of a follow-up's report ends.
_AGAIN = ".again.md"
_REMINDER = "Reminder: I have not had your report on my last request. Do not start the work again."
_GO_ON = "A limit or an error stopped you, and it should be over now. Go on with my last request."


def collect(sent: Injection, idle_timeout: float) -> Report:
    """Return the agent's report, or raise for the reason that there will be none."""
    try:
        return _wait_for_report(sent, idle_timeout)
    except Unclear as doubt:
        assert sent.report
        if sent.report.name.endswith(_AGAIN):
            raise  # the turn was picked up after its one follow-up
        # The unclear report stays where it is, for a person to read.
        path = sent.report.with_suffix(_AGAIN)
        words = reports.second_question(sent.turn, doubt, remembers=True)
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
            return reports.take(file.path, turn)
        quiet, idle = file.quiet_for(), _idle_for(watch)
        if sight and sight.verdict == "busy":
            turn.job.beat()
        if quiet is not None:
            # A screen that the profile cannot read may be work, so it must last much longer.
            unsure = sight is None or sight.verdict != "busy"
            finished = _is_at_rest(watch) or (unsure and quiet > max(sent.settle, 3 * QUIET))
            if finished and (report := _read(file.path, turn, quiet)):
                if reminder is not None and reminder.progress == "pasted":
                    interrupt(reminder)  # The report came first, so the reminder is not needed.
                return report
        else:
            _raise_if_limited(watch, turn)
            _raise_if_refused(watch, turn)
            # An agent that waits for a limit's reset by itself is neither blocked nor idle.
            if not watch.shows("limit_waiting"):
                sent.raise_if_blocked()
                if idle > idle_timeout:
                    raise _given_up(watch, idle_timeout, file.path)
                if not reminder and watch.is_ready() and idle > min(REMIND_AFTER, idle_timeout / 2):
                    reminder = _remind(sent, idle_timeout)
        turn.stop.wait(min(_pause(watch, quiet, time.monotonic() - start), idle_timeout / 8))
    raise watch.error("agent_failed", f"pane {watch.pane.name}: stopped before it reported")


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
    is_surely_ready = sight.verdict == "ready" and not sight.reading.needs_stillness
    if is_surely_ready or sight.verdict == "dialog":
        return watch.steady_for
    if sight.verdict == "unknown" and not shows_busy:
        return 0  # Away from its prompt is how such a program looks while it works.
    return min(watch.steady_for, watch.still_for)


def _read(path: Path, turn: Turn, quiet: float) -> Report | None:
    if quiet > QUIET:
        try:
            return reports.take(path, turn)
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


# Usage limits, outages and rejected logins


def _raise_if_limited(watch: Watch, turn: Turn) -> None:
    """Raise `usage_limit` if that is what has stopped the agent."""
    found = watch.shows("limit")
    if found is None or watch.sight is None or watch.steady_for <= STEADY:
        return
    if watch.sight.verdict == "busy" and not watch.shows("limit_waiting"):
        return
    # "Resets at 3 am" means the first such time after we first saw it, even once that is past.
    words, before = found.string[found.start() :], turn.saved.get("limit") or {}
    first_line = words.partition("\n")[0]
    since = before["since"] if before.get("line") == first_line and turn.resumes else time.time()
    if watch.shows("limit_waiting") and seconds_until_reset(words, since=since) == 0:
        return  # it is about to go on
    turn.job.save({"limit": {"line": first_line, "since": since}})
    error = watch.error("usage_limit", f"pane {watch.pane.name} is at a usage limit")
    error.retry_in = retry_after(words, since)
    raise error


def _provider_fault(watch: Watch) -> tuple[str, str] | None:
    """Return the reason and the words of the screen's last error, if that is the provider's."""
    profile, found = watch.profile or (watch.sight and watch.sight.profile), watch.shows("error")
    if not (found and profile and profile.headless):
        return None
    words = " ".join(found[found.lastindex or 0].split())
    reason = faults.reason_for(profile.headless, words)
    return None if reason == "agent_failed" else (reason, words)


def _raise_if_refused(watch: Watch, turn: Turn) -> None:
    """Raise the provider's fault if one has left the agent at its prompt."""
    if watch.is_ready() and not watch.shows("limit") and (fault := _provider_fault(watch)):
        reason, words = fault
        turn.job.save({"limit": {"line": words, "since": time.time()}})
        error = watch.error(reason, f"pane {watch.pane.name}: {words}")
        error.retry_in = retry_after(words) if reason == "usage_limit" else None
        raise error


def go_on_after_limit(sent: Injection) -> None:
    """After a pause, tell the agent to go on, unless it has done so or will by itself."""
    watch, end, has_left_menu = sent.watch, time.monotonic() + _LOOK_FOR, False
    assert sent.report
    while time.monotonic() < end and not sent.turn.stop.is_set():
        sight = watch.look()
        goes_on = watch.shows("limit_waiting") or watch.holds("busy", STEADY)
        if goes_on or reports.has_text(sent.report):
            return
        if sight and sight.profile and watch.shows("limit_menu") and not has_left_menu:
            has_left_menu = all(watch.pane.press(sight.frame, k) for k in sight.profile.limit_keys)
            watch.restart_counts()
            end = time.monotonic() + _LOOK_FOR
        elif watch.is_ready(2 * STEADY):
            break
        time.sleep(POLL)
    # With no limit on the screen, it has been at work since. A missing report gets its reminder.
    if has_left_menu or watch.shows("limit") or _provider_fault(watch):
        Injection(watch, sent.turn, _GO_ON, sent.settle, report=sent.report).run()


# Stopping a turn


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
    # Some agents put an interrupted prompt back in the box, and under load they do so late. If a
    # later turn could not tell that draft from a person's, this turn waits until its limit.
    only_we_can_clear = bool(profile.clear and sent.echo and not can_clear(sent.echo))
    awaits_prompt = False
    watch.restart_counts()
    end = time.monotonic() + INTERRUPT_LIMIT
    while time.monotonic() < end and (sight := watch.look()):
        if sight.frame.turn not in ("", sent.turn_name) and sent.progress == "entered":
            return  # another job's turn has begun
        if not keys and profile.shows_busy and watch.holds("busy", 2 * STEADY):
            keys, second_try = second_try, []
        settled_after = 3 * STEADY if sight.verdict == "busy" else STEADY
        if keys and watch.holds(working, 2 * POLL) and watch.pane.press(sight.frame, keys[0]):
            del keys[0]
            awaits_prompt = only_we_can_clear
            watch.restart_counts()
        elif watch.holds("draft", STEADY) and profile.clear and _holds_our_prompt(sent):
            were_sent = [watch.pane.press(sight.frame, key) for key in profile.clear]
            if any(were_sent):
                return  # Only once: on an empty box, the same key ends most agents.
        elif not awaits_prompt and watch.holds(sight.verdict, settled_after):
            return
        time.sleep(POLL)


def _holds_our_prompt(sent: Injection) -> bool:
    sight = sent.watch.sight
    assert sight and sight.profile
    if can_clear(sight):
        return True
    # A chip that counts lines, or the end of a tall draft, proves nothing to a later turn. This
    # one has watched the box since it was empty.
    chip, draft = sight.profile.chip, sight.reading.draft or ""
    if chip and re.fullmatch(chip, draft):
        return sent.progress == "pasted"
    return sent.message.has_ending(draft)
