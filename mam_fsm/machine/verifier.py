"""The proof that every run of a spec ends: the rules that a safe spec keeps, and the warnings."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import attrs

from mam_fsm.errors import SpecError
from mam_fsm.machine import bound, graph
from mam_fsm.machine.parts import Edge, targets
from mam_fsm.machine.routes import Routes
from mam_fsm.machine.spec import Spec
from mam_fsm.machine.table import Table
from mam_fsm.text import abridged, bare, duration, quoted

#: In a finding's words, the place for the name of its state. No name can hold a NUL.
_STATE = "\0"
_BAD_END = 'a state whose outcome is "failure" or "cancelled"'


@attrs.frozen
class Violation:
    """One broken `rule`, or one warning, first met at `state`. `message` says what to change.

    `states` holds every state with this same cause. For a loop, `cycle` is the events of one lap.
    """

    rule: str
    state: str
    message: str
    cycle: tuple[str, ...] | None
    _spec: Spec = attrs.field(repr=False)
    states: tuple[str, ...] = attrs.field(default=(), repr=False)

    # Found when asked for: the traces of a large spec can add up to millions of events.
    @cached_property
    def trace(self) -> tuple[str, ...] | None:
        """The fewest events that `step` replays from the start to the state, if there are any."""
        return _routes(self._spec).to(self.state)

    def __str__(self) -> str:
        return self.message


@attrs.frozen
class Proof:
    """What `verify` found. It is true if the spec is safe, which is to have no `violations`.

    No run lasts longer than `worst_case` seconds. If that is `exact`, a run with the events in
    `worst_run` can take just that long. The laps of a `timed_cycle` are left out of those.
    `warnings` are about what is safe, but may be a mistake.
    """

    violations: tuple[Violation, ...]
    worst_case: float | None
    exact: bool
    worst_run: tuple[str, ...] | None
    warnings: tuple[Violation, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the spec breaks no rule."""
        return not self.violations

    def __bool__(self) -> bool:
        return self.ok


def verify(spec: Spec) -> Proof:
    """Prove that every run of `spec` ends, or say what to change so that it does."""
    if not isinstance(spec, Spec):
        raise SpecError(
            f"verify needs a Spec, not {quoted(spec)}; see Spec.from_dict and Spec.from_transitions"
        )
    return _prove(spec)


@lru_cache(maxsize=64)
def _prove(spec: Spec) -> Proof:
    violations = _by_cause(spec, _broken_rules(spec.table))
    warnings = _by_cause(spec, _warnings(spec.table))
    if violations:
        return Proof(violations, None, False, None, warnings)
    if spec.takeovers:
        run = _run_that_waits_for_an_owner(spec)
        return Proof((), float(spec.deadline or 0), run is not None, run, warnings)
    if (longest := bound.longest_run(spec.table)) is None:
        return Proof((), bound.upper_bound(spec.table), False, None, warnings)
    return Proof((), longest[0], True, longest[1], warnings)


def _run_that_waits_for_an_owner(spec: Spec) -> tuple[str, ...] | None:
    """Return a run whose owner dies, and which no other owner takes before the job's deadline."""
    table = spec.table
    for name in _reached(table):
        state = table.states[name]
        if not (state.outcome or state.backoff) and table.allows_takeover(name):
            route = _routes(spec).to(name)
            return None if route is None else (*route, "fail")
    return None


def is_safe(spec: Spec) -> bool:
    """Say what `verify(spec).ok` would, without the search for the longest run."""
    return next(_broken_rules(spec.table), None) is None


@lru_cache(maxsize=1)
def _routes(spec: Spec) -> Routes:
    return Routes(spec.table, spec.start(), avoid=())


class _Finding(NamedTuple):
    """Something wrong in one state, in `words` that say how to put it right."""

    rule: str
    state: str
    #: Equal for those findings of a rule that one change would put right.
    cause: Hashable
    words: str
    cycle: tuple[str, ...] | None = None


def _by_cause(spec: Spec, findings: Iterable[_Finding]) -> tuple[Violation, ...]:
    """Make one violation of all the findings that have one cause."""
    alike: dict[Hashable, list[_Finding]] = {}
    for found in findings:
        alike.setdefault((found.rule, found.cause), []).append(found)
    reported = []
    for first, *others in alike.values():
        states = tuple(found.state for found in (first, *others))
        words = first.words.replace(_STATE, quoted(first.state))
        if others:
            words += f" The same goes for {abridged([quoted(state) for state in states[1:]])}."
        message = f"spec {quoted(spec.name)} {words}"
        reported.append(Violation(first.rule, first.state, message, first.cycle, spec, states))
    return tuple(reported)


def _broken_rules(table: Table) -> Iterator[_Finding]:
    yield from _no_deadline(table)
    yield from _no_failure_exit(table)
    yield from _no_group_exit(table)
    yield from _silent_success(table)
    yield from _cycles(table, timed=False)
    yield from _out_of_reach(table)


def _warnings(table: Table) -> Iterator[_Finding]:
    yield from _cycles(table, timed=True)
    yield from _dead_ends(table)


def _no_deadline(table: Table) -> Iterator[_Finding]:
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
            words = f'has nowhere to go when {_STATE} times out. Give it a "timeout" edge.'
            yield _Finding("no_deadline", name, "timeout", words)
        elif lacks:
            words = f"can wait in {_STATE} forever. Give it {' and '.join(lacks)}"
            if state.deadline is None:
                words += ", or give a deadline to the spec or to a group around it"
            yield _Finding("no_deadline", name, words, f"{words}.")


def _no_failure_exit(table: Table) -> Iterator[_Finding]:
    for state in table.live:
        edges = table.edges[state]
        if "fail" not in edges:
            words = f'cannot fail in {_STATE}. Give it a "fail" edge to {_BAD_END}.'
            yield _Finding("no_failure_exit", state, "fail", words)
        for event in ("fail", "cancel"):
            for dst in _leading_to(table, edges.get(event), (None, "success")):
                words = (
                    f"cannot be stopped in {_STATE}: {quoted(event)} can lead to {quoted(dst)}. "
                    f"Send it straight to {_BAD_END}."
                )
                yield _Finding("no_failure_exit", state, (edges[event], dst), words)


def _no_group_exit(table: Table) -> Iterator[_Finding]:
    for state in table.live:
        # The rule for "fail" already has it leave every group.
        for group in (g for g in table.timed_groups(state) if g.event != "fail"):
            name, event = quoted(group.name), quoted(group.event)
            stuck = f"cannot leave {name} when its time is up in {_STATE}"
            if (edge := table.edges[state].get(group.event)) is None:
                words = (
                    f"{stuck}: there is no {event} edge. Add one from {name} to a state outside."
                )
                yield _Finding("no_group_exit", state, group, words)
            elif inside := [dst for dst in targets(edge) if dst in table.members[group.name]]:
                words = f"{stuck}: {event} can lead to {quoted(inside[0])}. Send it outside {name}."
                yield _Finding("no_group_exit", state, (group, edge), words)


def _silent_success(table: Table) -> Iterator[_Finding]:
    for state in table.live:
        of_groups = (group.event for group in table.timed_groups(state) if group.event != "fail")
        for event in dict.fromkeys(("timeout", "owner_lost", "fault", *of_groups)):
            edge = table.edges[state].get(event)
            what = "a fault" if event == "fault" else "silence"
            for dst in _leading_to(table, edge, ("success",)):
                words = (
                    f"counts {what} in {_STATE} as success: {quoted(event)} can lead to "
                    f"{quoted(dst)}. Send it to a failure, or to a state that checks the work."
                )
                yield _Finding("silent_success", state, (edge, dst), words)


def _leading_to(table: Table, edge: Edge | None, outcomes: tuple[str | None, ...]) -> list[str]:
    """Return the edge's destinations that have one of these outcomes."""
    if edge is None:
        return []
    return [dst for dst in dict.fromkeys(targets(edge)) if table.states[dst].outcome in outcomes]


def _cycles(table: Table, *, timed: bool) -> Iterator[_Finding]:
    for cycle in graph.unlimited_cycles(table):
        if cycle.timed != timed:
            continue
        state, events = cycle.lap[-1].dst, tuple(branch.edge.event for branch in cycle.lap)
        arrows = [f"-{bare(branch.edge.event)}-> {bare(branch.dst)}" for branch in cycle.lap]
        lap = f"{bare(state)} {abridged(arrows, ' ')}. {_way_to_end(cycle.lap)}"
        if timed:
            whose = f"the clock of {quoted(cycle.group.name)}" if cycle.group else "the job's clock"
            seconds = (cycle.group.deadline if cycle.group else table.deadline) or 0
            words = f"can loop until {whose} runs out, after {duration(seconds)}: {lap}"
            yield _Finding("timed_cycle", state, state, words, events)
        else:
            yield _Finding("unbounded_cycle", state, state, f"can loop forever: {lap}", events)


def _way_to_end(lap: Sequence[graph.Branch]) -> str:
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


def _out_of_reach(table: Table) -> Iterator[_Finding]:
    reached = _reached(table)
    lost = [state for state in table.states if state not in reached]
    causes = _first_of_each_chain(table, lost)
    for state in lost:
        words = f"never reaches {_STATE}. Add an edge that leads to it, or remove it."
        yield _Finding("unreachable", state, causes[state], words)
    if not any(table.states[state].outcome == "success" for state in reached):
        words = 'can never succeed. Add an edge to a state whose outcome is "success".'
        yield _Finding("no_success", table.initial, None, words)


def _dead_ends(table: Table) -> Iterator[_Finding]:
    sources: dict[str | None, list[str | None]] = {state: [] for state in table.states}
    sources[None] = [name for name, state in table.states.items() if state.outcome == "success"]
    for state, successors in table.successors.items():
        for dst in successors:
            sources[dst].append(state)
    can_succeed = graph.reached(sources, None)
    if table.initial not in can_succeed:
        return  # that is the violation "no_success"
    dead = [s for s in _reached(table) if s not in can_succeed and table.states[s].outcome is None]
    causes = _first_of_each_chain(table, dead)
    for state in dead:
        words = (
            f"cannot succeed once it is in {_STATE}. Unless it only tidies up there, add an edge "
            "back to the work, or end the job at once."
        )
        yield _Finding("dead_end", state, causes[state], words)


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
