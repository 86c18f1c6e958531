"""A spec as a directed graph: paths, components, and the cycles that no limit ends.

No search recurses, because a spec can be 10,000 states deep.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

from mam_fsm.machine.parts import Edge, Group, last_target
from mam_fsm.machine.table import Table

Node = TypeVar("Node", bound=Hashable)


def reached(graph: Mapping[Node, Sequence[Node]], start: Node) -> dict[Node, Node]:
    """Map each node that is one or more arcs from `start` to the one before it, nearest first."""
    before: dict[Node, Node] = {}
    queue = [start]
    for node in queue:
        for after in graph[node]:
            if after not in before:
                before[after] = node
                queue.append(after)
    return before


def reachable(table: Table) -> dict[str, None]:
    """Return the states that a chain of edges leads to from the start, nearest first."""
    return dict.fromkeys([table.initial, *reached(table.successors, table.initial)])


def path(graph: Mapping[Node, Sequence[Node]], start: Node, end: Node) -> list[Node]:
    """Return the nodes of a shortest path, which must exist. From a node to itself: a cycle."""
    before = reached(graph, start)
    nodes = [end, before[end]]
    while nodes[-1] != start:
        nodes.append(before[nodes[-1]])
    return nodes[::-1]


def _postorder(graph: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """Return the nodes in depth-first postorder: without cycles, each after all it leads to."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(graph))]
    while stack:
        node, done = stack.pop()
        if done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((after, False) for after in graph[node])
    return order


def components(graph: Mapping[Node, Sequence[Node]]) -> list[list[Node]]:
    """Return the sets of nodes that all reach each other, each before any that it leads to."""
    # Kosaraju's algorithm.
    sources: dict[Node, list[Node]] = {node: [] for node in graph}
    for node, afters in graph.items():
        for after in afters:
            sources[after].append(node)
    found: list[list[Node]] = []
    placed: set[Node] = set()
    for root in reversed(_postorder(graph)):
        if root in placed:
            continue
        placed.add(root)
        component = [root]
        for node in component:
            for source in sources[node]:
                if source not in placed:
                    placed.add(source)
                    component.append(source)
        found.append(component)
    return found


class Branch(NamedTuple):
    """One way that an edge can go. It is `counted` if it uses up some of the edge's limit."""

    edge: Edge
    dst: str
    counted: bool


class Cycle(NamedTuple):
    """States that a run can go round without using a limit up, and one lap among them.

    It is `timed` if one clock runs all the while, and so ends it: `group`'s, or else the job's.
    """

    states: list[str]
    lap: list[Branch]
    timed: bool
    group: Group | None


def unlimited_cycles(table: Table) -> Iterator[Cycle]:
    """Yield one cycle for each set of states that reach each other without using a limit up."""
    every = branches_of(table)
    plain = {state: [b for b in every[state] if b.edge.limit is None] for state in every}
    reported: dict[bool, set[str]] = {True: set(), False: set()}
    # Cycles of plain edges come first, because those replay lap after lap from a trace.
    for branches in (plain, every):
        for cycle in _cycles(table, branches):
            if reported[cycle.timed].isdisjoint(cycle.states):
                reported[cycle.timed].update(cycle.states)
                yield cycle


@lru_cache(maxsize=128)
def has_timed_cycle(table: Table) -> bool:
    """Say whether a run can go round some cycle until a clock stops it."""
    return any(cycle.timed for cycle in unlimited_cycles(table))


def branches_of(table: Table) -> dict[str, list[Branch]]:
    """Return each way that the edges can go, by state."""
    found: dict[str, list[Branch]] = {state: [] for state in table.edges}
    for state, edges in table.edges.items():
        for edge in edges.values():
            found[state].append(Branch(edge, last_target(edge), counted=False))
            if edge.limit:
                found[state].append(Branch(edge, edge.dst, counted=True))
    return found


def cycles_through(table: Table, marked: Collection[str]) -> Iterator[Cycle]:
    """Yield the unlimited cycles that hold a marked state, each with a lap from such a state."""
    cycles = _cycles(table, branches_of(table), marked)
    return (cycle for cycle in cycles if cycle.states[0] in marked)


def _cycles(
    table: Table, usable: Mapping[str, list[Branch]], first: Collection[str] = ()
) -> Iterator[Cycle]:
    """Yield the cycles of the `usable` branches. Each starts at a state in `first`, if it can."""
    to_search = [without_spent_counts(table, usable)]
    for branches in to_search:
        for states in components(arcs_of(branches)):
            states.sort(key=lambda state: state not in first)
            members = set(states)
            inside = {s: [b for b in branches[s] if b.dst in members] for s in states}
            if not inside[states[0]]:
                continue
            # Without the branches whose counts run out, the set may split.
            if (lasting := without_spent_counts(table, inside)) != inside:
                to_search.append(lasting)
                continue
            around = table.groups_around(states)
            clock = next((group for group in reversed(around) if group.deadline), None)
            timed = clock is not None or table.deadline is not None
            lap = _lap(table, inside, len(around), keeps_start=states[0] in first)
            yield Cycle(states, lap, timed, clock)


def without_spent_counts(
    table: Table, branches: Mapping[str, list[Branch]]
) -> dict[str, list[Branch]]:
    """Return the branches that a run can take again and again while it stays in these states."""
    # Such a run never leaves the groups around the states, so it cannot clear their counts.
    never_cleared = {None, *(group.name for group in table.groups_around(branches))}
    return {
        state: [b for b in branches[state] if not (b.counted and b.edge.per in never_cleared)]
        for state in branches
    }


def arcs_of(branches: Mapping[str, list[Branch]]) -> dict[str, list[str]]:
    """Return the graph that these branches make."""
    return {s: list(dict.fromkeys(b.dst for b in reversed(branches[s]))) for s in branches}


def _lap(
    table: Table, branches: Mapping[str, list[Branch]], depth: int, *, keeps_start: bool
) -> list[Branch]:
    """Return a shortest lap that leaves every group but the `depth` that hold all these states.

    With `keeps_start`, it starts at the first of the states.
    """
    arcs = arcs_of(branches)
    start = next(iter(arcs))
    states = path(arcs, start, start)
    if len(table.groups_around(states)) > depth:
        # That lap stays in a smaller group, whose clock or counts could end it. Go out and back.
        smaller = table.members[table.enclosing[start][depth].name]
        outside = next(state for state in reached(arcs, start) if state not in smaller)
        states = path(arcs, outside, outside)
        if keeps_start or smaller.isdisjoint(states):
            states = path(arcs, start, outside) + path(arcs, outside, start)[1:]
    return [next(b for b in branches[src] if b.dst == dst) for src, dst in pairwise(states)]
