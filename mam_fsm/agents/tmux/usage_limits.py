"""A pane's agent at a usage limit: seeing that, and getting it going again afterwards."""

import re
import time

from mam_fsm.agents import reports
from mam_fsm.agents.resets import retry_after, seconds_until_reset
from mam_fsm.agents.tmux.injection import Injection
from mam_fsm.agents.tmux.watching import POLL, STEADY, Watch
from mam_fsm.agents.turn import Turn

_GO_ON = "A usage limit stopped you, and it should be over now. Go on with my last request."
#: How long a pane is watched for signs of work, before it is told to go on.
_LOOK_FOR = 3.0


def _shows(watch: Watch, pattern: str) -> re.Match[str] | None:
    """Search the screen for one of its profile's patterns, by name."""
    regex = getattr(watch.profile or (watch.sight and watch.sight.profile), pattern, None)
    return re.search(regex, watch.sight.text, re.MULTILINE) if regex and watch.sight else None


def waits_by_itself(watch: Watch) -> bool:
    return _shows(watch, "limit_waiting") is not None


def raise_if_limited(watch: Watch, turn: Turn) -> None:
    """Raise `usage_limit` if that is what has stopped the agent."""
    found = _shows(watch, "limit")
    if found is None or watch.sight is None or watch.steady_for <= STEADY:
        return
    if watch.sight.verdict == "busy" and not waits_by_itself(watch):
        return
    # "Resets at 3 am" means the first such time after we first saw it, even once that is past.
    words, before = found.string[found.start() :], turn.saved.get("limit") or {}
    first_line = words.partition("\n")[0]
    since = before["since"] if before.get("line") == first_line and turn.resumes else time.time()
    if waits_by_itself(watch) and seconds_until_reset(words, since=since) == 0:
        return  # it is about to go on
    turn.job.save({"limit": {"line": first_line, "since": since}})
    error = watch.error("usage_limit", f"pane {watch.pane.name} is at a usage limit")
    error.retry_in = retry_after(words, since)
    raise error


def go_on(sent: Injection) -> None:
    """After a pause, tell the agent to go on, unless it has done so or will by itself."""
    watch, end, has_left_menu = sent.watch, time.monotonic() + _LOOK_FOR, False
    assert sent.report
    while time.monotonic() < end and not sent.turn.stop.is_set():
        sight = watch.look()
        if reports.has_text(sent.report) or waits_by_itself(watch) or watch.holds("busy", STEADY):
            return
        if sight and sight.profile and _shows(watch, "limit_menu") and not has_left_menu:
            has_left_menu = all(watch.pane.press(sight.frame, k) for k in sight.profile.limit_keys)
            watch.forget()
            end = time.monotonic() + _LOOK_FOR
        elif watch.is_ready(2 * STEADY):
            break
        time.sleep(POLL)
    # With no limit on the screen, it has been at work since. A missing report gets its reminder.
    if has_left_menu or _shows(watch, "limit"):
        Injection(watch, sent.turn, _GO_ON, sent.settle, report=sent.report).run()
