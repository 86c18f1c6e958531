"""A spec drawn as Mermaid, DOT, SVG or a Markdown table. In each, any name stays text.

`_lay_out` chooses what to show, as a `_Picture`, and one function for each format writes that.
"""

import re
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise

import attrs

from mam_fsm.errors import BadInput, MamError
from mam_fsm.machine.parts import ANY, Edge, Group, State
from mam_fsm.machine.table import Table
from mam_fsm.text import bare, duration, one_line, quoted, suggestion

FORMATS = ("mermaid", "dot", "svg", "markdown")
GRAPHVIZ_SECONDS = 60

#: The fill and the line of each kind of state.
_COLOURS = {
    "live": ("#eef2ff", "#6571b5"),
    "success": ("#dcfce7", "#15803d"),
    "failure": ("#fee2e2", "#b91c1c"),
    "cancelled": ("#f1f5f9", "#64748b"),
}
_INK, _FAINT, _MARKED = "#1f2937", "#6b7280", "#d97706"


#: One step of a run: its state, its event, whether its limit was used up, and the next state.
Move = tuple[str, str, bool, str]


def draw(table: Table, format: str, run: Sequence[Move] = ()) -> str:
    """Draw a table in one of the `FORMATS`, and mark a run from its start."""
    if format not in FORMATS:
        raise BadInput(f"{quoted(format)} is not a diagram format; {suggestion(format, FORMATS)}")
    write = {"mermaid": _mermaid, "dot": _dot, "svg": _svg, "markdown": _markdown}[format]
    return write(table, _lay_out(table, run))


def for_notebook(table: Table) -> dict[str, str]:
    """Return SVG, which every notebook shows, or Mermaid if Graphviz cannot make it."""
    try:
        return {"image/svg+xml": draw(table, "svg")}
    except MamError:
        return {"text/markdown": f"```mermaid\n{draw(table, 'mermaid')}```\n"}


@attrs.frozen
class _Arrow:
    """The events that lead from one state, a group or `ANY`, to another."""

    src: str
    dst: str
    labels: tuple[str, ...]
    #: Whether it is on the happy path, and whether the marked run took it.
    happy: bool
    taken: bool


@attrs.frozen
class _Picture:
    """States and arrows, the happy path's first. `visited` is the states of a marked run."""

    states: tuple[State, ...]
    arrows: tuple[_Arrow, ...]
    visited: tuple[str, ...]
    #: What stands for all the states of a group, or of `ANY`, as the source of arrows.
    shared: Mapping[str, str]


def _lay_out(table: Table, run: Sequence[Move]) -> _Picture:
    visited = [table.initial, *(dst for *_, dst in run)]
    taken = Counter(move[:3] for move in run)

    labels: dict[tuple[str, str, bool], list[str]] = {}
    for edge, drawn_once in _edges(table):
        for spent, dst, label in _branches(edge):
            times = taken[edge.src, edge.event, spent]
            if times:
                label = f"▶ {label}" if times == 1 else f"▶ {label} ×{times}"
            # A run that leaves by a shared exit gets an arrow from the state that it really left.
            if times or not drawn_once:
                labels.setdefault((edge.src, dst, times > 0), []).append(label)

    happy = _happy_path(table)
    arrows = [
        _Arrow(src, dst, tuple(texts), happy=happy.get(src) == dst, taken=marked)
        for (src, dst, marked), texts in labels.items()
    ]
    first = dict.fromkeys([table.initial, *happy.values(), *table.edges])
    return _Picture(
        states=tuple(map(table.state, first)),
        arrows=tuple(sorted(arrows, key=lambda arrow: not arrow.happy)),
        visited=tuple(visited) if taken else (),
        shared={
            arrow.src: "any live state" if arrow.src == ANY else f"any state in {arrow.src}"
            for arrow in arrows
            if arrow.src not in table.states
        },
    )


def caption(table: Table, state: State) -> str:
    """Return what is written under a state's name: its outcome, or its clocks."""
    if state.outcome is not None:
        return state.outcome
    if state.deadline is not None:
        own = f"within {_span(state.deadline)}" if state.deadline else "at once"
    elif timed := table.timed_groups(state.name):
        own = f"on the clock of {timed[-1].name}"
    else:
        own = "no deadline" if table.deadline is None else "on the clock of the job"
    if state.backoff is not None:
        own = f"{own}, waits {' to '.join(map(_span, state.backoff))}"
    return own if state.heartbeat is None else f"{own}, a beat every {_span(state.heartbeat)}"


def _group_title(group: Group) -> str:
    if group.deadline is None:
        return group.name
    return f"{group.name} (within {_span(group.deadline)}, then {group.event})"


def _job_title(table: Table) -> str | None:
    if table.deadline is None:
        return None
    return f"the whole job (within {_span(table.deadline)}, then fail)"


def _span(seconds: float) -> str:
    return f"{seconds:g}s" if seconds < 60 else duration(seconds)


def _edges(table: Table) -> Iterator[tuple[Edge, bool]]:
    """Yield each state's edges and whether a shared exit stands for them, and then those exits."""
    live = {name: table.edges[name] for name in table.live}
    sharers = Counter(_shared(table, edge) for edges in live.values() for edge in edges.values())
    written = set(table.written_edges)
    shared = {
        edge: count == len(live if edge.src == ANY else table.members[edge.src])
        for edge, count in sharers.items()
        # An imported machine has a copy of each `*` edge in every state.
        if edge in written or count == len(live) > (2 if edge.dst in live else 1)
    }
    for state, edges in live.items():
        for edge in edges.values():
            yield attrs.evolve(edge, src=state), _shared(table, edge) in shared
    for edge, by_all in shared.items():
        yield edge if by_all else attrs.evolve(edge, event=f"{edge.event} (by default)"), False


def _shared(table: Table, edge: Edge) -> Edge:
    """The edge as it would be written for many states at once."""
    return edge if edge.src in table.groups else attrs.evolve(edge, src=ANY)


def _branches(edge: Edge) -> Iterator[tuple[bool, str, str]]:
    """Yield whether the limit is used up, the destination and the label."""
    if edge.otherwise is None:
        yield False, edge.dst, edge.event
    else:
        budget = "" if edge.budget is None else f" {edge.budget}"
        per = "" if edge.per is None else f" per {edge.per}"
        yield False, edge.dst, f"{edge.event} (limit {edge.limit}{budget}{per})"
        yield True, edge.otherwise, f"{edge.event} (past limit)"


def _happy_path(table: Table) -> Mapping[str, str]:
    """Map each state to the next on the way to success that keeps to the earliest edges."""
    trail, seen = [table.initial], {table.initial}
    while trail and table.state(trail[-1]).outcome != "success":
        onward = (edge.dst for edge in table.edges[trail[-1]].values() if edge.event != "timeout")
        if after := next((dst for dst in onward if dst not in seen), None):
            seen.add(after)
            trail.append(after)
        else:
            trail.pop()
    return dict(pairwise(trail))


def _kind(state: State) -> str:
    return state.outcome or "live"


def _boxed(
    table: Table, nodes: Mapping[str, str], open_box: Callable[[Group, int], Sequence[str]]
) -> Iterator[str]:
    """Yield each node's line inside its groups' boxes. A node under a group's name is in it."""
    contents: dict[str | None, dict[str, None]] = {}
    for name in nodes:
        holders = [group.name for group in table.enclosing.get(name, ())]
        for holder, item in zip([None, *holders], [*holders, name], strict=True):
            contents.setdefault(holder, {})[item] = None
    numbers = {name: number for number, name in enumerate(table.groups)}

    def lines_in(holder: str | None, indent: str) -> Iterator[str]:
        for name in contents[holder]:
            if name in table.groups:
                yield from (indent + line for line in open_box(table.groups[name], numbers[name]))
                yield from lines_in(name, indent + "    ")
                yield indent + "}"
            else:
                yield indent + nodes[name]
        if holder is not None and holder in nodes:
            yield indent + nodes[holder]

    return lines_in(None, "    ")


def _joined(lines: Sequence[str]) -> str:
    return "\n".join(lines) + "\n"


# Mermaid's lexer finds its keywords inside longer words, and keeps its nodes in plain objects.
_MERMAID_ID = re.compile(
    r"(?!state|note|class|scale|click|href|default|hide|root|as\b|end\b|constructor|edge|acc)"
    r"(?!.*(direction|style|classdef|_start|_end))[a-z][a-z0-9_]{0,40}"
)
_MERMAID_SPECIAL = re.compile(
    r"""
    [^\w\ ,.()▶×-]                          # all but words, and marks that mean nothing to it
    | (?<![^\W_])[_.-] | [_.-](?![^\W_])    # Markdown's marks, unless inside a word
    | (?<=direction)\                       # "direction LR" is obeyed wherever it stands
    """,
    re.IGNORECASE | re.VERBOSE,
)


def _mermaid_text(text: str) -> str:
    return _MERMAID_SPECIAL.sub(lambda found: f"#{ord(found[0])};", bare(text))


def _mermaid(table: Table, picture: _Picture) -> str:
    ids = {name: "ANY" if name == ANY else f"ANY{n}" for n, name in enumerate(picture.shared)}
    nodes = {}
    classes: dict[str, list[str]] = {}
    for number, state in enumerate(picture.states):
        id_ = ids[state.name] = state.name if _MERMAID_ID.fullmatch(state.name) else f"S{number}"
        # One line: after any tag, such as <br>, Mermaid 11 undoes the escapes and reads Markdown.
        label = f"{_mermaid_text(state.name)} ({_mermaid_text(caption(table, state))})"
        nodes[state.name] = f'state "{label}" as {id_}'
        classes.setdefault(_kind(state), []).append(id_)
    for name, label in picture.shared.items():
        nodes[name] = f'state "{_mermaid_text(label)}" as {ids[name]}'
        classes.setdefault("shared", []).append(ids[name])

    def open_box(group: Group, number: int) -> list[str]:
        return [f'state "{_mermaid_text(_group_title(group))}" as GROUP{number} {{']

    lines = ["stateDiagram-v2", *_boxed(table, nodes, open_box)]
    if title := _job_title(table):
        lines.append(f'    state "{_mermaid_text(title)}" as JOB')
        classes.setdefault("shared", []).append("JOB")
    styles = {
        kind: f"fill:{fill},stroke:{line},color:{_INK}" for kind, (fill, line) in _COLOURS.items()
    }
    styles["shared"] = f"fill:#ffffff,stroke:{_FAINT},color:{_FAINT},stroke-dasharray:4"
    if picture.visited:
        classes["visited"] = [ids[name] for name in dict.fromkeys(picture.visited)]
        styles["visited"] = f"stroke:{_MARKED},stroke-width:3px"

    lines.append(f"    [*] --> {ids[table.initial]}")
    for arrow in picture.arrows:
        label = ", ".join(map(_mermaid_text, arrow.labels))
        lines.append(f"    {ids[arrow.src]} --> {ids[arrow.dst]}: {label}")
    for name, members in classes.items():
        lines.append(f"    classDef {name} {styles[name]}")
        lines.append(f"    class {','.join(members)} {name}")
    return _joined(lines)


_DOT_MARKED = f'color="{_MARKED}", penwidth=2.5'


def _dot_text(*lines: str) -> str:
    # Graphviz reads HTML entities even in a plain label.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(bare(line).translate(escapes) for line in lines) + '"'


def _dot(table: Table, picture: _Picture) -> str:
    ids = {name: "any" if name == ANY else f"any{n}" for n, name in enumerate(picture.shared)}
    ids |= {state.name: f"s{n}" for n, state in enumerate(picture.states)}
    happy = {table.initial, *(arrow.dst for arrow in picture.arrows if arrow.happy)}
    font = f'fontname="Helvetica", fontcolor="{_INK}"'
    lines = [
        f"digraph {_dot_text(table.name)} {{",
        f'    node [shape=box, style="rounded,filled", margin="0.2,0.08", fontsize=12, {font}]',
        f'    edge [color="{_FAINT}", arrowsize=0.8, fontsize=11, {font}]',
        f'    start [shape=point, width=0.15, color="{_INK}", group=happy]',
    ]
    if title := _job_title(table):
        lines.append(f"    graph [label={_dot_text(title)}, labelloc=t, {font}]")
    nodes = {}
    for state in picture.states:
        fill, line = _COLOURS[_kind(state)]
        label = _dot_text(state.name, f"({caption(table, state)})")
        looks = [f"label={label}", f'fillcolor="{fill}"']
        looks.append(_DOT_MARKED if state.name in picture.visited else f'color="{line}"')
        if state.name in happy:
            looks.append("group=happy")
        nodes[state.name] = f"{ids[state.name]} [{', '.join(looks)}]"
    for name, label in picture.shared.items():
        dashed = f'style="rounded,dashed", color="{_FAINT}"'
        nodes[name] = f"{ids[name]} [label={_dot_text(label)}, {dashed}]"

    def open_box(group: Group, number: int) -> list[str]:
        looks = f'labeljust=l, style=rounded, color="{_FAINT}", fontsize=12, {font}'
        title = _dot_text(_group_title(group))
        return [f"subgraph cluster{number} {{", f"    graph [label={title}, {looks}]"]

    lines += _boxed(table, nodes, open_box)
    lines.append(f"    start -> {ids[table.initial]} [weight=100]")
    order = {state.name: n for n, state in enumerate(picture.states)}
    for arrow in picture.arrows:
        src, dst = arrow.src, arrow.dst
        # The spaces keep a label off its line.
        looks = [f"label={_dot_text(*(f' {label} ' for label in arrow.labels))}"]
        if arrow.happy:
            looks.append("weight=100")
        elif dst in happy and table.states[dst].outcome is None and order[dst] < order.get(src, -1):
            # Graphviz breaks each cycle somewhere, and it must not be on the happy path. It can
            # lose the label of an edge with constraint=false, so the way back is written forwards.
            src, dst = dst, src
            looks.append("dir=back")
        if arrow.taken:
            looks.append(_DOT_MARKED)
        lines.append(f"    {ids[src]} -> {ids[dst]} [{', '.join(looks)}]")
    return _joined([*lines, "}"])


def _svg(table: Table, picture: _Picture) -> str:
    dot = _dot(table, picture).encode()
    instead = "or choose the mermaid or dot format"
    try:
        done = subprocess.run(
            ["dot", "-Tsvg"], input=dot, capture_output=True, timeout=GRAPHVIZ_SECONDS
        )
    except OSError as error:
        raise MamError(
            f"SVG needs Graphviz's dot ({error.strerror}); install it, {instead}"
        ) from error
    except subprocess.TimeoutExpired:
        raise MamError(
            f"Graphviz took over {GRAPHVIZ_SECONDS} s; draw fewer states, {instead}"
        ) from None
    if done.returncode:
        raise MamError(f"Graphviz failed: {one_line(done.stderr.decode(errors='replace'))}")
    return done.stdout.decode()


_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$!#@:]|(?<![^\W_])_|_(?![^\W_])")


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", bare(text))


def _markdown(table: Table, picture: _Picture) -> str:
    cells = {
        state.name: f"{_markdown_text(state.name)} ({_markdown_text(caption(table, state))})"
        for state in picture.states
    }
    cells |= {name: f"*{_markdown_text(label)}*" for name, label in picture.shared.items()}
    order = {name: number for number, name in enumerate([*table.states, *table.groups, ANY])}
    sources = {arrow.src for arrow in picture.arrows}
    lines = ["| From | Event | To |", "|---|---|---|"]
    for arrow in sorted(picture.arrows, key=lambda arrow: order[arrow.src]):
        events = ", ".join(map(_markdown_text, arrow.labels))
        dst = _markdown_text(arrow.dst) if arrow.dst in sources else cells[arrow.dst]
        lines.append(f"| {cells[arrow.src]} | {events} | {dst} |")
    clocks = [(title, "every live state")] if (title := _job_title(table)) else []
    clocks += [(_group_title(group), ", ".join(group.states)) for group in table.groups.values()]
    if clocks:
        lines += ["", "| Group | Holds |", "|---|---|"]
        lines += [f"| {_markdown_text(a)} | {_markdown_text(b)} |" for a, b in clocks]
    return _joined(lines)
