"""Searches on a directed graph. None recurses, because a spec can be 10,000 states deep."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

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


def path(graph: Mapping[Node, Sequence[Node]], start: Node, end: Node) -> list[Node]:
    """Return the nodes of a shortest path, which must exist. From a node to itself: a cycle."""
    before = reached(graph, start)
    nodes = [end, before[end]]
    while nodes[-1] != start:
        nodes.append(before[nodes[-1]])
    return nodes[::-1]


def finished(graph: Mapping[Node, Sequence[Node]]) -> list[Node]:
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
    for root in reversed(finished(graph)):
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
