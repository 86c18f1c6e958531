"""`diagram`: a spec drawn for people."""

from collections.abc import Iterable

from mam_fsm.errors import BadInput, SpecError
from mam_fsm.machine.data import listed
from mam_fsm.machine.drawing import draw
from mam_fsm.machine.spec import Spec
from mam_fsm.machine.wording import quoted, suggestion

FORMATS = ("mermaid", "dot", "svg", "markdown")


def diagram(spec: Spec, format: str = "mermaid", *, path: Iterable[str] = ()) -> str:
    """Draw a spec. `path` is the events of a run from the start, which the drawing marks."""
    if not isinstance(spec, Spec):
        raise SpecError(f"diagram needs a Spec, not {quoted(spec)}")
    if format not in FORMATS:
        raise BadInput(f"{quoted(format)} is not a diagram format; {suggestion(format, FORMATS)}")
    return draw(spec.table, format, listed(path, "path"))
