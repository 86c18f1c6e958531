"""The default wording of a worker's and a reviewer's prompts."""

from pathlib import Path

import attrs

from mam_fsm.running.turns import PROMPT_LIMIT
from mam_fsm.text import fit


@attrs.frozen
class Brief:
    """What a prompt is written from."""

    task: str
    round: int = 1
    #: The text of the worker's last report.
    result: str = ""
    #: What validation or the reviewers objected to in the round before.
    objections: tuple[str, ...] = ()
    #: Where the work is, if that is known.
    folder: Path | None = None
    #: In a worktree, the commit that the job started from.
    base: str | None = None


def for_worker(brief: Brief) -> str:
    if brief.round == 1 and not brief.objections:
        return brief.task
    objections = "\n\n".join(text or "(No reason was given.)" for text in brief.objections)
    whose = "An earlier try at" if brief.round == 1 else "Your work on"
    return _filled(
        f"{whose} this task was reviewed, and needs changes (round {brief.round}).\n\n"
        f"The task:\n{brief.task}\n\nWhat to change:\n",
        objections,
    )


def for_reviewer(brief: Brief) -> str:
    where = f"The work is in the folder {brief.folder}\n" if brief.folder else ""
    if brief.base:
        where += f"The whole change is `git diff {brief.base}`, and any untracked files.\n"
    return _filled(
        f"Review another agent's work on this task (round {brief.round}). "
        "Check the work itself, and do not change it.\n"
        f"{where}\nThe task:\n{brief.task}\n\nIts report:\n",
        brief.result or "(It gave no details.)",
    )


def _filled(start: str, rest: str) -> str:
    """Cut the rest to the room that a prompt has left. The start, with the task, stays whole."""
    return start + fit(rest, PROMPT_LIMIT - len(start.encode(errors="replace")))
