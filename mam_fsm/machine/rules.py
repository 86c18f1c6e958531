"""The rules that a safe spec keeps, and the warnings. Each finding says how to put it right."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from mam_fsm.machine import cycles, graph
from mam_fsm.machine.parts import Edge, targets
from mam_fsm.machine.table import Table
from mam_fsm.machine.wording import abridged, bare, quoted
from mam_fsm.text import duration

#: In a finding's words, the place for the names of its states. No name can hold it.
STATES = "\0"
_BAD_END = 'a state whose outcome is "failure" or "cancelled"'


class Finding(NamedTuple):
    """Something wrong in one state. Findings with one `cause` are put right by one change."""

    rule: str
    state: str
    cause: Hashable
    words: str
    cycle: tuple[str, ...] | None = None


def violations(table: Table) -> Iterator[Finding]:
    yield from _no_deadline(table)
    yield from _no_failure_exit(table)
    yield from _no_group_exit(table)
    yield from _silent_success(table)
    yield from _cycles(table, timed=False)
    yield from _out_of_reach(table)


def warnings(table: Table) -> Iterator[Finding]:
    yield from _cycles(table, timed=True)
    yield from _dead_ends(table)


def _no_deadline(table: Table) -> Iterator[Finding]:
    for name in table.live:
        state = table.states[name]
        covered = table.deadline is not None or table.timed_groups(name)
        lacks = []
        if state.deadline is None and not covered:
            lacks.append("a deadline")
        if "timeout" not in table.edges[name] and (
            not covered or state.deadline is not None or state.heartbeat is not None
        ):
            lacks.append('a "timeout" edge')
        if covered and lacks:
            words = f'has nowhere to go when {STATES} times out. Give it a "timeout" edge.'
            yield Finding("no_deadline", name, "timeout", words)
        elif lacks:
            words = f"can wait in {STATES} forever. Give it {' and '.join(lacks)}"
            if state.deadline is None and not table.is_simple:
                words += ", or give a deadline to the spec or to a group around it"
            yield Finding("no_deadline", name, words, f"{words}.")


def _no_failure_exit(table: Table) -> Iterator[Finding]:
    for state in table.live:
        edges = table.edges[state]
        if "fail" not in edges:
            words = f'cannot fail in {STATES}. Give it a "fail" edge to {_BAD_END}.'
            yield Finding("no_failure_exit", state, "fail", words)
        for event in ("fail", "cancel"):
            for dst in _leading_to(table, edges.get(event), (None, "success")):
                words = (
                    f"cannot be stopped in {STATES}: {quoted(event)} can lead to {quoted(dst)}. "
                    f"Send it straight to {_BAD_END}."
                )
                yield Finding("no_failure_exit", state, (edges[event], dst), words)


def _no_group_exit(table: Table) -> Iterator[Finding]:
    for state in table.live:
        # The rule for "fail" already has it leave every group.
        for group in (g for g in table.timed_groups(state) if g.event != "fail"):
            name, event = quoted(group.name), quoted(group.event)
            stuck = f"cannot leave {name} when its time is up in {STATES}"
            if (edge := table.edges[state].get(group.event)) is None:
                words = (
                    f"{stuck}: there is no {event} edge. Add one from {name} to a state outside."
                )
                yield Finding("no_group_exit", state, group, words)
            elif inside := [dst for dst in targets(edge) if dst in table.members[group.name]]:
                words = f"{stuck}: {event} can lead to {quoted(inside[0])}. Send it outside {name}."
                yield Finding("no_group_exit", state, (group, edge), words)


def _silent_success(table: Table) -> Iterator[Finding]:
    for state in table.live:
        of_groups = (group.event for group in table.timed_groups(state) if group.event != "fail")
        for event in dict.fromkeys(("timeout", "owner_lost", *of_groups)):
            edge = table.edges[state].get(event)
            for dst in _leading_to(table, edge, ("success",)):
                words = (
                    f"counts silence in {STATES} as success: {quoted(event)} can lead to "
                    f"{quoted(dst)}. Send it to a failure, or to a state that checks the work."
                )
                yield Finding("silent_success", state, (edge, dst), words)


def _leading_to(table: Table, edge: Edge | None, outcomes: tuple[str | None, ...]) -> list[str]:
    """Return the edge's destinations that have one of these outcomes."""
    if edge is None:
        return []
    return [dst for dst in dict.fromkeys(targets(edge)) if table.states[dst].outcome in outcomes]


def _cycles(table: Table, *, timed: bool) -> Iterator[Finding]:
    for cycle in cycles.unlimited_cycles(table):
        if cycle.timed != timed:
            continue
        state, events = cycle.lap[-1].dst, tuple(branch.edge.event for branch in cycle.lap)
        arrows = [f"-{bare(branch.edge.event)}-> {bare(branch.dst)}" for branch in cycle.lap]
        lap = f"{bare(state)} {abridged(arrows, ' ')}. {_way_to_end(cycle.lap)}"
        if timed:
            whose = f"the clock of {quoted(cycle.group.name)}" if cycle.group else "the job's clock"
            seconds = (cycle.group.deadline if cycle.group else table.deadline) or 0
            words = f"can loop until {whose} runs out, after {duration(seconds)}: {lap}"
            yield Finding("timed_cycle", state, state, words, events)
        else:
            yield Finding("unbounded_cycle", state, state, f"can loop forever: {lap}", events)


def _way_to_end(lap: Sequence[cycles.Branch]) -> str:
    if cleared := [branch.edge for branch in lap if branch.counted]:
        return (
            f"Each lap leaves {quoted(cleared[-1].per)}, which clears the count of "
            f"{quoted(cleared[-1].event)}. Limit the edge that leaves it."
        )
    if unlimited := [branch.edge for branch in lap if branch.edge.limit is None]:
        return f'Give {quoted(unlimited[-1].event)} a limit, with an "otherwise" outside the loop.'
    return f'Point the "otherwise" of {quoted(lap[-1].edge.event)} outside the loop.'


def _reached(table: Table) -> dict[str, None]:
    """The states that a chain of edges leads to from the start, nearest first."""
    return dict.fromkeys([table.initial, *graph.reached(table.successors, table.initial)])


def _out_of_reach(table: Table) -> Iterator[Finding]:
    reached = _reached(table)
    lost = [state for state in table.states if state not in reached]
    causes = _first_of_each_chain(table, lost)
    for state in lost:
        words = f"never reaches {STATES}. Add an edge that leads to it, or remove it."
        yield Finding("unreachable", state, causes[state], words)
    if not any(table.states[state].outcome == "success" for state in reached):
        words = 'can never succeed. Add an edge to a state whose outcome is "success".'
        yield Finding("no_success", table.initial, None, words)


def _dead_ends(table: Table) -> Iterator[Finding]:
    sources: dict[str | None, list[str | None]] = {state: [] for state in table.states}
    sources[None] = [name for name, state in table.states.items() if state.outcome == "success"]
    for state, successors in table.successors.items():
        for dst in successors:
            sources[dst].append(state)
    hopeful = graph.reached(sources, None)
    if table.initial not in hopeful:
        return  # that is the violation "no_success"
    dead = [s for s in _reached(table) if s not in hopeful and table.states[s].outcome is None]
    causes = _first_of_each_chain(table, dead)
    for state in dead:
        words = (
            f"cannot succeed once it is in {STATES}. Unless it only tidies up there, add an edge "
            "back to the work, or end the job at once."
        )
        yield Finding("dead_end", state, causes[state], words)


def _first_of_each_chain(table: Table, states: Sequence[str]) -> dict[str, str]:
    """Map each of some states to one of them that leads to it, and that no other leads to."""
    among = set(states)
    arcs = {state: [dst for dst in table.successors[state] if dst in among] for state in states}
    first: dict[str, str] = {}
    for members in graph.components(arcs):
        cause = next((first[state] for state in members if state in first), members[0])
        for state in members:
            first[state] = cause
            for dst in arcs[state]:
                first.setdefault(dst, cause)
    return first
