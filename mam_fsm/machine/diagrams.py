"""A spec's picture written as Mermaid, DOT, SVG or Markdown. In each, any name stays text."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mam_fsm.errors import BadInput, MamError
from mam_fsm.machine.picture import Move, Picture, group_title, lay_out, state_title
from mam_fsm.machine.table import Table
from mam_fsm.text import bare, one_line, quoted, suggest

FORMATS = ("mermaid", "dot", "svg", "markdown")
_GRAPHVIZ = ("dot", "-Tsvg")
GRAPHVIZ_SECONDS = 60

#: The fill and the line of each kind of state.
_COLOURS = {
    "live": ("#eef2ff", "#6571b5"),
    "success": ("#dcfce7", "#15803d"),
    "failure": ("#fee2e2", "#b91c1c"),
    "cancelled": ("#f1f5f9", "#64748b"),
}
_INK, _FAINT, _MARKED = "#1f2937", "#6b7280", "#d97706"


def draw(table: Table, format: str, run: Sequence[Move] = ()) -> str:
    """Draw a spec in one of the `FORMATS`, and mark a run from its start."""
    if format not in FORMATS:
        raise BadInput(f"{quoted(format)} is not a diagram format; {suggest(format, FORMATS)}")
    write = {"mermaid": _mermaid, "dot": _dot, "svg": _svg, "markdown": _markdown}[format]
    return write(table, lay_out(table, run))


def for_notebook(table: Table) -> dict[str, str]:
    """Return SVG, which every notebook shows, or Mermaid if Graphviz cannot make it."""
    try:
        return {"image/svg+xml": draw(table, "svg")}
    except MamError:
        return {"text/markdown": f"```mermaid\n{draw(table, 'mermaid')}```\n"}


def _boxed(table: Table, names: list[str], lines: dict[str, str], depth: int = 0) -> Iterator[str]:
    """Yield the line of each named state, inside the boxes that its groups' lines open."""
    indent, contents = "    " * (depth + 1), defaultdict(list)
    for name in names:
        path = [*(group.name for group in table.enclosing[name]), name]
        contents[path[depth]].append(name)
    for name, inside in contents.items():
        yield indent + lines[name]
        if name in table.groups:
            yield from (*_boxed(table, inside, lines, depth + 1), indent + "}")


# Mermaid's lexer finds its keywords inside longer words, and keeps its nodes in plain objects.
_MERMAID_ID = re.compile(
    r"(?!state|note|class|scale|click|href|default|hide|root|as\b|end\b|constructor|edge|acc)"
    r"(?!.*(direction|style|classdef|_start|_end))[a-z][a-z0-9_]{0,40}"
)
_MERMAID_SPECIAL = re.compile(
    r"""
    [^\w\ ,.()▶×→↻-]                        # all but words, and marks that mean nothing to it
    | (?<![^\W_])[_.-] | [_.-](?![^\W_])    # Markdown's marks, unless inside a word
    | ^\d(?=\d*\)) | (?<=www)\.             # what Markdown reads as a list or a link
    | (?<=direction)\                       # "direction LR" is obeyed wherever it stands
    """,
    re.IGNORECASE | re.VERBOSE,
)
# With its usual curves, Mermaid moves labels off their arrows and onto each other.
_MERMAID_CURVE = '    %%{init: {"flowchart": {"curve": "monotoneY"}}}%%'
_MERMAID_STYLES = {
    **{kind: f"fill:{fill},stroke:{line},color:{_INK}" for kind, (fill, line) in _COLOURS.items()},
    "shared": f"fill:#ffffff,stroke:{_FAINT},color:{_INK},stroke-dasharray:4",
    "visited": f"stroke:{_MARKED},stroke-width:3px",
}


def _mermaid_text(text: str) -> str:
    return _MERMAID_SPECIAL.sub(lambda found: f"#{ord(found[0])};", text)


def _mermaid(table: Table, picture: Picture) -> str:
    ids = {name: f"GROUP{number}" for number, name in enumerate(table.groups)}
    nodes, texts = {}, [("CAPTION", text) for text in (bare(table.name), *picture.caption)]
    classes: dict[str, list[str]] = defaultdict(list)
    for number, (name, (title, *facts)) in enumerate(picture.states.items()):
        id_ = ids[name] = name if _MERMAID_ID.fullmatch(name) else f"S{number}"
        nodes[name] = f'state "{_mermaid_text(title)}" as {id_}'
        texts += [(id_, fact) for fact in facts]
        classes[table.state(name).outcome or "live"].append(id_)
    for name, group in table.groups.items():
        nodes[name] = f'state "{_mermaid_text(group_title(group))}" as {ids[name]} {{'
    # Mermaid lays out from the first node, and starts a box's arrow at the box's first node.
    first, *others = picture.states
    lines = ["stateDiagram-v2", _MERMAID_CURVE, *_boxed(table, [first, *others[::-1]], nodes)]
    lines.append(f"    [*] --> {ids[table.initial]}")
    # Mermaid leaves no room for a label on an arrow from a box, so those start at a node.
    for name in dict.fromkeys(arrow.src for arrow in picture.arrows if arrow.src in table.groups):
        lines.append(f"    {ids[name]} --> FROM_{ids[name]}")
        ids[name] = f"FROM_{ids[name]}"
        texts.append((ids[name], f"from any state in {bare(name)}"))
        classes["shared"].append(ids[name])
    for arrow in picture.arrows:
        lines.append(f"    {ids[arrow.src]} --> {ids[arrow.dst]}: {_mermaid_text(arrow.label)}")
    lines += [f"    {id_}: {_mermaid_text(text)}" for id_, text in texts]
    for name in picture.visited:
        classes["visited"].append(ids[name])
    for name, members in classes.items():
        lines.append(f"    classDef {name} {_MERMAID_STYLES[name]}")
        lines.append(f"    class {','.join(members)} {name}")
    return "\n".join([*lines, ""])


_DOT_MARKED = f'color="{_MARKED}", penwidth=2.5'
_DOT_FONT = f'fontname="Helvetica", fontcolor="{_INK}", fontsize=12'
_DOT_DEFAULTS = f"""\
    graph [compound=true, newrank=true, nodesep=0.4, ranksep=0.6, labeljust=l, {_DOT_FONT}]
    node [shape=box, style="rounded,filled", margin="0.2,0.08", {_DOT_FONT}]
    edge [color="{_FAINT}", arrowsize=0.8, {_DOT_FONT}]
    start [shape=point, width=0.15, color="{_INK}", group=happy]"""


def _dot_text(*lines: str, end: str = r"\l") -> str:
    # Graphviz reads HTML entities even in a plain label.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "".join(line.translate(escapes) + end for line in lines) + '"'


def _dot(table: Table, picture: Picture) -> str:
    order = {name: number for number, name in enumerate(picture.states)}
    boxes = {name: f"cluster{number}" for number, name in enumerate(table.groups)}
    nodes = {}
    for name, texts in picture.states.items():
        fill, line = _COLOURS[table.state(name).outcome or "live"]
        looks = ["label=" + _dot_text(*texts, end=r"\n"), f'fillcolor="{fill}"']
        looks.append(_DOT_MARKED if name in picture.visited else f'color="{line}"')
        if order[name] <= len(picture.happy):
            looks.append("group=happy")
        nodes[name] = f"s{order[name]} [{', '.join(looks)}]"
    for name, group in table.groups.items():
        title = f"label={_dot_text(group_title(group))}, labelloc=t"
        nodes[name] = f'subgraph {boxes[name]} {{ graph [{title}, style=rounded, color="{_FAINT}"]'
    lines = [f"digraph {_dot_text(bare(table.name), end='')} {{", _DOT_DEFAULTS]
    lines += [*_boxed(table, [*order], nodes), "    start -> s0 [weight=100]"]
    for arrow in reversed(picture.arrows):
        # A group's arrow starts at one of its states, and Graphviz cuts the arrow off at the box.
        starts = sorted(table.members.get(arrow.src, [arrow.src]), key=order.__getitem__)
        src, dst, cut = starts[-1], arrow.dst, "ltail"
        # The spaces keep a label off its own line, and further from the next one.
        texts = [f" {text}    " for text in re.split(r" (?=\(|or )|(?<=\),) ", arrow.label)]
        looks = [f"label={_dot_text(*texts)}", *([_DOT_MARKED] if arrow.taken else [])]
        if any(picture.happy.get(start) == dst for start in starts):
            looks.append("weight=100")
        elif dst in picture.happy and order[dst] < order[starts[0]]:
            # Graphviz breaks each cycle somewhere, and it must not be on the happy path. It can
            # lose the label of an edge with constraint=false, so the way back is written forwards.
            src, dst, cut = dst, starts[0], "lhead"
            looks.append("dir=back")
        if arrow.src in boxes:
            looks.append(f"{cut}={boxes[arrow.src]}")
            if dst not in picture.happy and cut == "ltail":
                looks.append("tailport=ne")  # or it can lie on an arrow of the state itself
        lines.append(f"    s{order[src]} -> s{order[dst]} [{', '.join(looks)}]")
    return "\n".join([*lines, f"    label={_dot_text(' ', *picture.caption)}", "}\n"])


def _svg(table: Table, picture: Picture) -> str:
    dot, instead = _dot(table, picture).encode(), "or choose the mermaid or dot format"
    try:
        done = subprocess.run(_GRAPHVIZ, input=dot, capture_output=True, timeout=GRAPHVIZ_SECONDS)
    except OSError as error:
        why = f"SVG needs Graphviz's dot ({error.strerror})"
        raise MamError(f"{why}; install it, {instead}") from error
    except subprocess.TimeoutExpired:
        why = f"Graphviz took over {GRAPHVIZ_SECONDS} s"
        raise MamError(f"{why}; draw fewer states, {instead}") from None
    if done.returncode:
        raise MamError(f"Graphviz failed: {one_line(done.stderr.decode(errors='replace'))}")
    return done.stdout.decode()


_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$!#@]|:(?! )|(?<![^\W_])_|_(?![^\W_])")


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)


def _markdown(table: Table, picture: Picture) -> str:
    cells = {name: state_title(table, name) for name in picture.states}
    cells |= {name: f"any state in {bare(name)}" for name in table.groups}
    order = {name: number for number, name in enumerate(cells)}
    arrows = sorted([*picture.arrows, *picture.loops], key=lambda arrow: order[arrow.src])
    sources = {arrow.src for arrow in arrows}
    lines = ["| From | Event | To |", "|---|---|---|"]
    for arrow in arrows:
        dst = bare(arrow.dst) if arrow.dst in sources else cells[arrow.dst]
        row = [cells[arrow.src], arrow.label, dst]
        lines.append(f"| {' | '.join(map(_markdown_text, row))} |")
    lines += ["", *(f"- {_markdown_text(line)}" for line in picture.caption)]
    for group in table.groups.values():
        members = ", ".join(map(bare, group.states))
        lines.append("- " + _markdown_text(f"The group {group_title(group)} holds {members}"))
    return "\n".join([*lines, ""])
