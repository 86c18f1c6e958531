"""What a turn saves about its pane, so that any process can find and read that pane later."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from mam_fsm.agents.profile import BUILT_IN, Profile
from mam_fsm.agents.reports import as_text
from mam_fsm.agents.tmux.pane import Frame, Pane
from mam_fsm.agents.tmux.processes import foreground_pid
from mam_fsm.text import one_line


def as_facts(pane: Pane, frame: Frame, profile: Profile) -> dict[str, Any]:
    is_built_in = profile.name in BUILT_IN and profile == Profile.named(profile.name)
    fields = attrs.asdict(profile, filter=lambda field, _: field.name != "headless")
    return {
        "host": os.uname().nodename,
        "address": [one_line(pane.name), as_text(Path(pane.socket)), pane.id, pane.identity],
        "program": foreground_pid(frame.pid),
        "profile": profile.name if is_built_in else fields,
    }


def pane_of(facts: Mapping[str, Any]) -> Pane:
    return Pane(*facts["address"])


def profile_of(facts: Mapping[str, Any]) -> Profile:
    saved = facts["profile"]
    return Profile.named(saved) if isinstance(saved, str) else Profile(**saved)


def other_host(facts: Mapping[str, Any]) -> str | None:
    """Return the pane's host, unless that is this host."""
    return None if facts["host"] == os.uname().nodename else str(facts["host"])


def has_same_program(facts: Mapping[str, Any], frame: Frame) -> bool:
    """Say whether the pane still runs the agent that got the prompt, and not a new one."""
    return bool(facts["program"] == foreground_pid(frame.pid))
