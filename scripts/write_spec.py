"""Write docs/spec.md from the tables in mam_fsm/specs.py. Run it as `make spec`."""

from pathlib import Path

from mam_fsm import Spec, diagram, verify
from mam_fsm.machine.picture import details
from mam_fsm.specs import BUILT_IN, LIFECYCLES, narrowed
from mam_fsm.text import duration

PAGE = Path(__file__).parent.parent / "docs" / "spec.md"

INTRODUCTION = """\
<!-- Generated from mam_fsm/specs.py by `make spec`. Edit the tables, not this page. -->

# The built-in machines

These tables drive the code, and this page is generated from them, with the default deadlines and
limits. `mam-fsm verify NAME` repeats each proof. [Your own machines](machines.md) explains the
notation and the rules.
"""


def bound(spec: Spec) -> str:
    proof = verify(spec)
    if proof.worst_case is None or proof.worst_run is None:
        raise SystemExit(f"{spec.name} has no exact proof; see `mam-fsm verify {spec.name}`")
    if proof.worst_case == 0:
        return "**Proved:** every run ends, and no state waits."
    return (
        f"**Proved:** every run ends within {duration(proof.worst_case)} "
        f"({proof.worst_case:,g} s). The longest run, with each event at its deadline: "
        f"{', '.join(proof.worst_run)}."
    )


def meanings(spec: Spec) -> str:
    rows = [f"| `{s.name}` | {', '.join(details(spec.table, s))} | {s.doc} |" for s in spec.states]
    return "\n".join(["| State | Clocks or outcome | Meaning |", "|---|---|---|", *rows])


def section(name: str, spec: Spec) -> str:
    text = (
        f"## {name}\n\n{bound(spec)}\n\n```mermaid\n{diagram(spec)}```\n\n"
        f"{diagram(spec, 'markdown')}\n{meanings(spec)}\n"
    )
    if name in LIFECYCLES:
        counted = diagram(narrowed(spec, reviewers=1, checked=True))
        text += f"\nWith `reviewers=1, checked=True`:\n\n```mermaid\n{counted}```\n"
    return text


def page() -> str:
    return "\n".join([INTRODUCTION, *(section(name, spec) for name, spec in BUILT_IN.items())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
