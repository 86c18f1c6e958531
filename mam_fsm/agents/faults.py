"""Telling whether an agent CLI's error is a usage limit, an outage or a rejected login.

A status decides first, then the kind of error that the CLI names, and the error's words last.
"""

import re
import time
from collections.abc import Iterable

from mam_fsm.agents.cli_events import RunSummary
from mam_fsm.agents.profile_fields import HeadlessProfile
from mam_fsm.errors import AgentError

_HTTP_STATUSES = {"usage_limit": "429", "needs_login": "40[123]", "provider_error": r"408|5\d\d"}


def reason_for(
    cli: HeadlessProfile, error: str, status: str = "", kind: str = "", exit_status: int = 0
) -> str:
    """Return the reason for a CLI's `error`. One that its profile does not know is `agent_failed`.

    `status` is the HTTP status, and `kind` the CLI's name for the error, where its events tell.
    """
    if not status and cli.status and (found := re.search(cli.status, error, re.MULTILINE)):
        status = next(filter(None, found.groups()), "")
    words = {"usage_limit": cli.limit, "needs_login": cli.login, "provider_error": cli.outage}
    reasons = [
        *(reason for reason, regex in _HTTP_STATUSES.items() if re.fullmatch(regex, status)),
        cli.exit_statuses.get(str(exit_status)),
        cli.error_kinds.get(kind),
        *(reason for reason, regex in words.items() if regex and re.search(regex, error)),
    ]
    return next(filter(None, reasons), "agent_failed")


def of_run(
    summary: RunSummary, error: str, detail: str, exit_status: int, stderr: str
) -> AgentError:
    """Return the fault, with this `detail`, of a run in JSON mode that ended in `error`."""
    cli = summary.profile
    reason = reason_for(cli, error, summary.status, summary.error_kind, exit_status)
    if reason != "usage_limit":
        return AgentError(reason, detail)
    from mam_fsm.agents.resets import SOON, retry_after

    found = cli.reset and re.search(cli.reset, f"{error}\n{stderr}")
    told = {name: float(n) for name, n in found.groupdict().items() if n} if found else {}
    if at := summary.resets_at or told.get("at"):
        return AgentError(reason, detail, at + 1 - time.time() if at > time.time() else SOON)
    seconds = told.get("seconds", told.get("ms", 0) / 1000)
    return AgentError(reason, detail, seconds + 1 if seconds else retry_after(error))


def of_plain_output(clis: Iterable[HeadlessProfile], output: str, detail: str) -> AgentError:
    """Return the fault, with this `detail`, of a failed command that may have run any CLI."""
    for cli in clis:
        if cli.own_limit and (limit := re.search(cli.own_limit, output, re.MULTILINE)):
            from mam_fsm.agents.resets import retry_after

            return AgentError("usage_limit", detail, retry_after(output[limit.start() :]))
        # A CLI may print errors that it then retries, so its last one is what stopped it.
        errors = re.findall(cli.own_error, output, re.MULTILINE) if cli.own_error else []
        if errors and reason_for(cli, errors[-1]) != "agent_failed":
            return of_run(RunSummary(cli), errors[-1], detail, 0, "")
    return AgentError("agent_failed", detail)
