"""The examples' stand-ins for a model and a forge. A real agent is `HeadlessAgent("claude")`."""

import json

from mam_fsm import Report, Turn


def agent(turn: Turn) -> Report:
    if turn.schema is None:
        return Report("done", f"<{turn.prompt.splitlines()[-1]}>")
    # The examples ask for two types: one of some choices, or a list of headings.
    answer = turn.schema["enum"][-1] if "enum" in turn.schema else ["Past", "Present", "Future"]
    return Report("done", json.dumps(answer))


def forge(action: str, pull: str) -> None:
    """Stands in for a call to GitHub or GitLab."""
    print(action, pull, flush=True)
