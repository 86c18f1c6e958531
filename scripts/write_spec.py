"""Write docs/spec.md from the tables in mam_fsm/specs.py. Run it as `make spec`."""

from pathlib import Path

from mam_fsm import Spec, diagram, verify
from mam_fsm.specs import BUILT_IN, LIFECYCLES, narrowed

PAGE = Path(__file__).parent.parent / "docs" / "spec.md"

INTRODUCTION = """\
<!-- Generated from mam_fsm/specs.py by `make spec`. Edit the tables, not this page. -->

# The built-in machines

These tables drive the code, and are drawn here with their default deadlines and limits.
`mam-fsm verify NAME` repeats each proof. [Machines](machines.md#diagrams) explains the notation.
Each live state is described where it first appears.
"""


def meanings(spec: Spec, told: set[tuple[str, str]]) -> str:
    """List the live states, without those that an earlier section has `told` in the same words."""
    live = [(state.name, state.doc) for state in spec.states if state.outcome is None]
    lines = [f"- `{name}`: {doc}\n" for name, doc in live if (name, doc) not in told]
    told.update(live)
    return "".join(lines)


def section(name: str, spec: Spec, told: set[tuple[str, str]]) -> str:
    if not verify(spec).exact:
        raise SystemExit(f"{name} has no exact proof; see `mam-fsm verify {name}`")
    text = f"## {name}\n\n```mermaid\n{diagram(spec)}```\n\n{meanings(spec, told)}"
    if name in LIFECYCLES:
        turns = verify(narrowed(spec, reviewers=1, checked=True)).worst_turns
        text += (
            "\n[Narrowed](delegating.md#delegate) to one reviewer, "
            f"it starts at most {turns} turns.\n"
        )
    return text


def page() -> str:
    told: set[tuple[str, str]] = set()
    sections = [section(name, spec, told) for name, spec in BUILT_IN.items()]
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
