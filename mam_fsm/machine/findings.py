"""The rules that a safe spec keeps, and the warnings. Each says what to change."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from mam_fsm.machine import graph
from mam_fsm.machine.parts import FAULTS, Edge, Require, targets
from mam_fsm.machine.table import Table
from mam_fsm.text import abridged, bare, duration, quoted

#: In a finding's words, the place for the name of its state. No name can hold a NUL.
STATE = "\0"
_BAD_END = 'a state whose outcome is "failure" or "cancelled"'


class Finding(NamedTuple):
    """Something wrong in one state, in `words` that say how to put it right."""

    rule: str
    state: str
    #: Equal for those findings of a rule that one change would put right.
    cause: Hashable
    words: str
    cycle: tuple[str, ...] | None = None
    skipped: Require | None = None


def broken_rules(table: Table) -> Iterator[Finding]:
    yield from _no_deadline(table)
    yield from _no_failure_exit(table)
    yield from _no_group_exit(table)
    yield from _silent_success(table)
    yield from _cycles(table, timed=False)
    yield from _out_of_reach(table)
    yield from _unbounded_turns(table)
    yield from _unfit_children(table)
    for require in table.requires:
        yield from _skipped_check(table, require)


def warnings(table: Table) -> Iterator[Finding]:
    yield from _cycles(table, timed=True)
    yield from _dead_ends(table)
    yield from _near_misses(table)
    yield from _timed_checks(table)


def _no_deadline(table: Table) -> Iterator[Finding]:
    for name in table.live:
        state = table.states[name]
        covered = table.deadline is not None or table.timed_groups(name)
        lacks = []
        if state.deadline is None and not covered:
            lacks.append("a deadline")
        if "timeout" not in table.edges[name] and (
            not covered or state.deadline is not None or state.heartbeat or state.backoff
        ):
            lacks.append('a "timeout" edge')
        if covered and lacks:
            words = f'has nowhere to go when {STATE} times out. Give it a "timeout" edge.'
            yield Finding("no_deadline", name, "timeout", words)
        elif lacks:
            words = f"can wait in {STATE} forever. Give it {' and '.join(lacks)}"
            if state.deadline is None:
                words += ", or give a deadline to the spec or to a group around it"
            yield Finding("no_deadline", name, words, f"{words}.")


def _no_failure_exit(table: Table) -> Iterator[Finding]:
    for state in table.live:
        edges = table.edges[state]
        if "fail" not in edges:
            words = f'cannot fail in {STATE}. Give it a "fail" edge to {_BAD_END}.'
            yield Finding("no_failure_exit", state, "fail", words)
        for event in ("fail", "cancel"):
            for dst in _leading_to(table, edges.get(event), (None, "success")):
                words = (
                    f"cannot be stopped in {STATE}: {quoted(event)} can lead to {quoted(dst)}. "
                    f"Send it straight to {_BAD_END}."
                )
                yield Finding("no_failure_exit", state, (edges[event], dst), words)


def _no_group_exit(table: Table) -> Iterator[Finding]:
    for state in table.live:
        # The rule for "fail" already has it leave every group.
        for group in (g for g in table.timed_groups(state) if g.event != "fail"):
            name, event = quoted(group.name), quoted(group.event)
            stuck = f"cannot leave {name} when its time is up in {STATE}"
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
        for event in dict.fromkeys(("timeout", "owner_lost", "fault", *of_groups)):
            edge = table.edges[state].get(event)
            what = "a fault" if event == "fault" else "silence"
            for dst in _leading_to(table, edge, ("success",)):
                words = (
                    f"counts {what} in {STATE} as success: {quoted(event)} can lead to "
                    f"{quoted(dst)}. Send it to a failure, or to a state that checks the work."
                )
                yield Finding("silent_success", state, (edge, dst), words)


def _leading_to(table: Table, edge: Edge | None, outcomes: tuple[str | None, ...]) -> list[str]:
    """Return the edge's destinations that have one of these outcomes."""
    if edge is None:
        return []
    return [dst for dst in dict.fromkeys(targets(edge)) if table.states[dst].outcome in outcomes]


def _cycles(table: Table, *, timed: bool) -> Iterator[Finding]:
    for cycle in graph.unlimited_cycles(table):
        # A timed cycle with turns is the violation "unbounded_turns".
        if cycle.timed != timed or (timed and any(table.states[s].turns for s in cycle.states)):
            continue
        state, events = cycle.lap[-1].dst, tuple(branch.edge.event for branch in cycle.lap)
        lap = _lap_and_remedy(cycle.lap)
        if timed:
            whose = f"the clock of {quoted(cycle.group.name)}" if cycle.group else "the job's clock"
            seconds = (cycle.group.deadline if cycle.group else table.deadline) or 0
            words = f"can loop until {whose} runs out, after {duration(seconds)}: {lap}"
            yield Finding("timed_cycle", state, state, words, events)
        else:
            yield Finding("unbounded_cycle", state, state, f"can loop forever: {lap}", events)


def _unbounded_turns(table: Table) -> Iterator[Finding]:
    if not table.is_counted:
        return
    with_turns = {name for name, state in table.states.items() if state.turns or state.each}
    # A cycle that not even a clock ends is the violation "unbounded_cycle".
    for cycle in graph.cycles_through(table, with_turns):
        if cycle.timed:
            state, events = cycle.states[0], tuple(branch.edge.event for branch in cycle.lap)
            words = f"has no bound on its turns, since only a clock ends a loop through {STATE}: "
            words += _lap_and_remedy(cycle.lap)
            yield Finding("unbounded_turns", state, state, words, events)


def _unfit_children(table: Table) -> Iterator[Finding]:
    for name, state in table.states.items():
        if (child := state.each) is None:
            continue
        words = f"has children in {STATE} whose spec {quoted(child.name)}"
        if found := next(broken_rules(child.table), None):
            why = found.words.replace(STATE, quoted(found.state))
            yield Finding("unsafe_child", name, child, f"{words} {why}")
        elif table.is_counted and not child.table.is_counted:
            words += " is not counted. Give that spec's states their turns."
            yield Finding("unbounded_turns", name, child, words)


def _chain(start: str, steps: Iterable[tuple[str, str]]) -> str:
    arrows = [f"-{bare(event)}-> {bare(dst)}" for event, dst in steps]
    return f"{bare(start)} {abridged(arrows, ' ')}".rstrip()


def _lap_and_remedy(lap: Sequence[graph.Branch]) -> str:
    chain = _chain(lap[-1].dst, ((branch.edge.event, branch.dst) for branch in lap))
    return f"{chain}. {_way_to_end(lap)}"


def _way_to_end(lap: Sequence[graph.Branch]) -> str:
    if cleared := [branch.edge for branch in lap if branch.counted]:
        return (
            f"Each lap leaves {quoted(cleared[-1].per)}, which clears the count of "
            f"{quoted(cleared[-1].event)}. Limit the edge that leaves it."
        )
    if unlimited := [branch.edge for branch in lap if branch.edge.limit is None]:
        return f'Give {quoted(unlimited[-1].event)} a limit, with an "otherwise" outside the loop.'
    return f'Point the "otherwise" of {quoted(lap[-1].edge.event)} outside the loop.'


def _skipped_check(table: Table, require: Require) -> Iterator[Finding]:
    """Search the pairs of a state and whether the requirement is met there, nearest first."""
    start = (table.initial, False)
    before: dict[tuple[str, bool], tuple[tuple[str, bool], str]] = {}
    queue = [start]
    for place in queue:
        state, is_met = place
        for event, edge in table.edges[state].items():
            for dst in targets(edge):
                after = (dst, table.is_met_after(require, is_met, state, event, dst))
                if after not in before and after != start:
                    before[after] = (place, event if dst == edge.dst else f"{event} (past limit)")
                    queue.append(after)
        if table.states[state].outcome == "success" and not is_met:
            steps = []
            while place != start:
                steps.append((before[place][1], place[0]))
                place = before[place][0]
            since = f" since it last entered {quoted(require.since)}" if require.since else ""
            words = (
                f"can succeed in {STATE} with no {quoted(require.event)}{since}: "
                f"{_chain(table.initial, reversed(steps))}. Remove an edge of that chain, or "
                f"point one at a state from which only {quoted(require.event)} leads on to success."
            )
            yield Finding("skipped_check", state, (require, state), words, skipped=require)


def _timed_checks(table: Table) -> Iterator[Finding]:
    for state in table.live:
        of_groups = (group.event for group in table.timed_groups(state))
        for event in ("timeout", "owner_lost", *of_groups):
            if event in table.required_events and event in table.edges[state]:
                words = (
                    f"requires {quoted(event)}, which silence in {STATE} sends with nothing "
                    "checked. Require an event that only a check sends."
                )
                yield Finding("timed_check", state, event, words)


def _near_misses(table: Table) -> Iterator[Finding]:
    meant = {event: _fault_meant(event) for event in {edge.event for edge in table.written_edges}}
    for state in table.live:
        for event in table.edges[state]:
            if fault := meant[event]:
                words = (
                    f"has the event {quoted(event)} in {STATE}, which the fault {quoted(fault)} "
                    f"will not take. If the edge is for that fault, rename it {quoted(fault)}."
                )
                yield Finding("near_miss", state, event, words)


def _fault_meant(event: str) -> str | None:
    """Return the fault whose name differs from an event's by its case, its marks or one slip."""
    if event in FAULTS:
        return None
    letters = "".join(filter(str.isalnum, event[:100].lower()))
    for fault in FAULTS:
        right = fault.replace("_", "")
        if not letters.startswith(right[0]):
            continue  # with another first letter it is another word, as "vault" is
        same = sum(takewhile(bool, map(eq, letters, right)))
        typed, meant = letters[same:], right[same:]
        is_added_or_swapped = meant in (typed[1:], typed[1::-1] + typed[2:])
        is_dropped_or_changed = meant[1:] in (typed, typed[1:])
        if is_added_or_swapped or is_dropped_or_changed:
            return fault
    return None


def _out_of_reach(table: Table) -> Iterator[Finding]:
    reached = graph.reachable(table)
    lost = [state for state in table.states if state not in reached]
    causes = _first_of_each_chain(table, lost)
    for state in lost:
        words = f"never reaches {STATE}. Add an edge that leads to it, or remove it."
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
    can_succeed = graph.reached(sources, None)
    if table.initial not in can_succeed:
        return  # that is the violation "no_success"
    live = (state for state in graph.reachable(table) if table.states[state].outcome is None)
    dead = [state for state in live if state not in can_succeed]
    causes = _first_of_each_chain(table, dead)
    for state in dead:
        words = (
            f"cannot succeed once it is in {STATE}. Unless it only tidies up there, add an edge "
            "back to the work, or end the job at once."
        )
        yield Finding("dead_end", state, causes[state], words)


def _first_of_each_chain(table: Table, states: Sequence[str]) -> dict[str, str]:
    """Map each of some states to the start of a chain of these states that leads to it."""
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
