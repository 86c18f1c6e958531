"""What a job's log says about its rounds of review."""

from collections.abc import Sequence

from mam_fsm.registry.job import Entry


def _revisions(entries: Sequence[Entry]) -> list[Entry]:
    return [e for e in entries if e.kind == "step" and e.facts["event"] == "revise"]


def round_of(entries: Sequence[Entry]) -> int:
    """The round that the job is in, or ended in. Each `revise` that left it live began one."""
    return 1 + sum(step.facts["outcome"] is None for step in _revisions(entries))


def last_objections(entries: Sequence[Entry]) -> tuple[str, ...]:
    """Return why the work was last sent back: the reviewers' words, or else the step's detail."""
    for step in _revisions(entries)[-1:]:
        reports = [
            entry
            for entry in entries
            if entry.kind == "report"
            and entry.version == step.version - 1
            and entry.facts["verdict"] == "revise"
        ]
        # Reviewers answer in any order, and the same review should give the same prompt.
        reports.sort(key=lambda entry: (len(entry.facts["seat"]), entry.facts["seat"]))
        return tuple(entry.text for entry in reports) or (step.text,)
    return ()
