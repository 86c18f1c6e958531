"""What a diagram shows of a spec, in any format: its states, its arrows and its caption."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

import attrs

from mam_fsm.machine.parts import ANY, Edge, Group, State
from mam_fsm.machine.table import Table
from mam_fsm.machine.verifier import proofs_in_words, prove
from mam_fsm.text import bare, counted, duration

#: One step of a run: its state, its event, whether its limit was used up, and the next state.
Move = tuple[str, str, bool, str]


@attrs.frozen
class Arrow:
    """The events that lead from a state or a group to `dst`. A marked run's are `taken`."""

    src: str
    dst: str
    taken: bool
    label: str


@attrs.frozen
class Picture:
    """States and arrows, the `happy` path's first. `visited` is the states of a marked run."""

    #: The lines in each state. They include its `loops`, whose arrows would hide other labels.
    states: Mapping[str, list[str]]
    arrows: list[Arrow]
    loops: list[Arrow]
    happy: Mapping[str, str]
    visited: list[str]
    caption: list[str]


def lay_out(table: Table, run: Sequence[Move]) -> Picture:
    """Choose what to show. The caption has the `*` edges, and a group's that stay inside it."""
    happy = _happy_path(table)
    names = dict.fromkeys([table.initial, *happy.values(), *table.states])
    states = {name: [bare(name), *_details(table, table.state(name))] for name in names}
    arrows, loops, in_caption = [], [], []
    for arrow in sorted(_arrows(table, run), key=lambda arrow: happy.get(arrow.src) != arrow.dst):
        if arrow.src == ANY or arrow.dst in table.members.get(arrow.src, ()):
            in_caption.append(arrow)
        elif arrow.src == arrow.dst:
            loops.append(arrow)
            states[arrow.src].append(f"↻ {arrow.label}")
        else:
            arrows.append(arrow)
    # An end that only `*` edges lead to is named in the caption, and needs no box.
    needed = {*table.live, table.initial, *(arrow.dst for arrow in arrows)}
    for name in {arrow.dst for arrow in in_caption} - needed:
        del states[name]
    visited = [*dict.fromkeys([table.initial, *(dst for *_, dst in run)])] if run else []
    return Picture(states, arrows, loops, happy, visited, [*_caption(table, in_caption)])


def _details(table: Table, state: State) -> Iterator[str]:
    """Yield each fact that is written with a state's name, in every format."""
    if state.outcome is not None:
        yield from {state.outcome} - {state.name}
    elif state.deadline is not None:
        yield f"within {_span(state.deadline)}" if state.deadline else "at once"
    elif table.deadline is None and not table.timed_groups(state.name):
        yield "no deadline"
    if state.backoff is not None:
        yield f"backs off {' to '.join(map(_span, state.backoff))}"
    if state.heartbeat is not None:
        yield f"a beat every {_span(state.heartbeat)}"
    if state.turns:
        yield counted(state.turns, "turn")
    if state.each is not None:
        yield f"runs up to {state.most} × {bare(state.each.name)}"
    if state.defer:
        yield f"defers {', '.join(map(bare, state.defer))}"


def state_title(table: Table, name: str) -> str:
    """Return a state's name and its details, on one line."""
    facts = ", ".join(_details(table, table.state(name)))
    return f"{bare(name)} ({facts})" if facts else bare(name)


def group_title(group: Group) -> str:
    """Return a group's name and its clock, on one line."""
    if group.deadline is None:
        return bare(group.name)
    return f"{bare(group.name)} (within {_span(group.deadline)}, then {bare(group.event)})"


def _span(seconds: float) -> str:
    return f"{seconds:g}s" if seconds < 60 else duration(seconds)


def _caption(table: Table, in_caption: Iterable[Arrow]) -> Iterator[str]:
    for arrow in in_caption:
        where = "any live state" if arrow.src == ANY else f"any state in {bare(arrow.src)}"
        yield f"From {where}: {arrow.label} → {state_title(table, arrow.dst)}"
    if table.deadline is not None:
        yield f"The whole job: within {_span(table.deadline)}, then fail"
    if table.takeovers:
        yield f"Takeovers: the job survives {counted(table.takeovers, 'death')} of its owner"
    proof = prove(table)
    if broken := dict.fromkeys(violation.rule for violation in proof.violations):
        yield f"Not safe: verify finds {', '.join(broken)}"
    else:
        yield from (f"Proved: every run {phrase}" for phrase in proofs_in_words(proof))


def _arrows(table: Table, run: Sequence[Move]) -> Iterator[Arrow]:
    taken = Counter(move[:3] for move in run)
    # The usual failures, which a limit's label names in place of a second arrow.
    failures = {
        edge.dst
        for edge in table.written_edges
        if edge.event == "fail" or (edge.event == "timeout" and edge.src not in table.states)
    }
    # Events that draw on one budget share a label, which says their limit once.
    found: dict[tuple[str, str, bool], dict[tuple[str, str], list[str]]] = {}
    for edge, name, drawn_once in _edges(table):
        for spent, dst, note in _branches(edge, failures):
            times = taken[edge.src, edge.event, spent]
            # A marked run gets an arrow for every step, from the state that it really left.
            if times or not (drawn_once or (spent and dst in failures)):
                labels = found.setdefault((edge.src, dst, times > 0), {})
                text = {0: name, 1: f"▶ {name}"}.get(times, f"▶ {name} ×{times}")
                labels.setdefault((edge.budget or edge.event, note), []).append(text)
    for key, labels in found.items():
        yield Arrow(*key, ", ".join(" or ".join(ways) + note for (_, note), ways in labels.items()))


def _edges(table: Table) -> Iterator[tuple[Edge, str, bool]]:
    """Yield each state's edges, named, and whether a shared exit stands for them; then those."""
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
            yield attrs.evolve(edge, src=state), bare(edge.event), _shared(table, edge) in shared
    for edge, by_all in shared.items():
        yield edge, bare(edge.event) + ("" if by_all else " (by default)"), False


def _shared(table: Table, edge: Edge) -> Edge:
    """The edge as it would be written for many states at once."""
    return edge if edge.src in table.groups else attrs.evolve(edge, src=ANY)


def _branches(edge: Edge, failures: set[str]) -> Iterator[tuple[bool, str, str]]:
    """Yield whether the limit is used up, the destination, and what follows the event's name."""
    if edge.otherwise is None:
        yield False, edge.dst, ""
    else:
        budget = "" if edge.budget is None else f" {bare(edge.budget)}"
        per = "" if edge.per is None else f" per {bare(edge.per)}"
        then = f", then {bare(edge.otherwise)}" if edge.otherwise in failures else ""
        yield False, edge.dst, f" (limit {edge.limit}{budget}{per}{then})"
        yield True, edge.otherwise, " (past limit)"


def _happy_path(table: Table) -> Mapping[str, str]:
    """Map each state to the next on a way to success: by the earliest edges, with no shortcut."""
    trail, seen = [table.initial], {table.initial}
    while trail and table.state(trail[-1]).outcome != "success":
        onward = [edge.dst for edge in table.edges[trail[-1]].values() if edge.event != "timeout"]
        onward.sort(key=lambda dst: table.state(dst).outcome is not None)
        if after := next((dst for dst in onward if dst not in seen), None):
            seen.add(after)
            trail.append(after)
        else:
            trail.pop()
    return dict(pairwise(trail))
