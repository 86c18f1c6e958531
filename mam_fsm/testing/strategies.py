"""Hypothesis strategies for specs and for what agents do."""

from collections.abc import Collection, Sequence

import attrs
from hypothesis import strategies as st

from mam_fsm.machine import Edge, Group, Spec, State
from mam_fsm.machine.verifier import is_safe
from mam_fsm.numbers import check_count
from mam_fsm.testing.fakes import FAULTS, faults_except

_DEADLINES = st.sampled_from([1, 2, 10, 60, 3600, 0.5])
_LIMITS = st.integers(0, 3)


def scripts(max_turns: int = 6, *, without: Collection[str] = ()) -> st.SearchStrategy[list[str]]:
    """Scripts for `ScriptedAgent(*script, registry=, clock=)`. They shrink towards `["yes"]`.

    Each has up to `max_turns` steps, and none of the faults named in `without`.
    """
    check_count("max_turns", max_turns, least=1, most=1000)
    faults = faults_except(FAULTS, without)
    # Most faults end the job, so later turns are reached only if most steps are answers.
    answers = st.sampled_from(["yes", "no"] if "no" in faults else ["yes"])
    steps = answers | st.sampled_from(["yes", *faults])
    return st.lists(steps, min_size=1, max_size=max_turns)


def safe_specs(max_states: int = 5, *, clocks: bool = False) -> st.SearchStrategy[Spec]:
    """Specs that `verify` passes and a registry runs, with up to `max_states` live states.

    They have limited loops, timeouts that lead on to live states, and states with no `cancel`.
    With `clocks` they also have groups, a job's clock, heartbeats, shared budgets and takeovers.
    """
    check_count("max_states", max_states, least=1, most=1000)
    plain = _safe_spec(max_states)
    return plain.flatmap(_with_clocks) if clocks else plain


@st.composite
def _safe_spec(draw: st.DrawFn, max_states: int) -> Spec:
    live = [f"s{n}" for n in range(draw(st.integers(1, max_states)))]
    ends = {"done": "success", "failed": "failure"}
    edges = [Edge("*", "fail", "failed")]
    if cancellable := draw(st.sampled_from([["*"], [], live[:1]])):
        ends["cancelled"] = "cancelled"
        edges.append(Edge(cancellable[0], "cancel", "cancelled"))
    bad_ends = list(ends)[1:]

    # Only a limited edge's `dst` points back, so every cycle is bounded.
    for n, src in enumerate(live, 1):
        ahead = live[n:]
        edges.append(Edge(src, "next", [*ahead, "done"][0]))
        edges.append(draw(_edge(src, "timeout", live, [*bad_ends, *ahead])))
        for event in draw(st.lists(st.sampled_from(["retry", "skip"]), unique=True)):
            edges.append(draw(_edge(src, event, live, [*ends, *ahead])))

    states = [State(name, deadline=draw(_DEADLINES)) for name in live]
    states += [State(name, outcome=outcome) for name, outcome in ends.items()]
    return Spec("generated", live[0], states, edges)


@st.composite
def _with_clocks(draw: st.DrawFn, spec: Spec) -> Spec:
    live, maybe = spec.table.live, st.none() | _DEADLINES
    # A group holds consecutive states, and its event leads to a later state. "inner" is in "outer".
    groups: list[Group] = []
    edges, members = list(spec.edges), live
    for name in ("outer", "inner")[: draw(st.integers(0, 2))]:
        start = draw(st.integers(0, len(members) - 1))
        members = members[start : draw(st.integers(start + 1, len(members)))]
        if groups:
            rest = [state for state in groups[0].states if state not in members]
            groups[0] = attrs.evolve(groups[0], states=[*rest, name])
        groups.append(Group(name, members, draw(maybe), f"{name}_over"))
        after = st.sampled_from(["failed", *live[live.index(members[-1]) + 1 :]])
        edges.append(Edge(name, f"{name}_over", draw(after)))
        if draw(st.booleans()):
            back = draw(st.sampled_from(members))
            edges.append(Edge(name, f"{name}_again", back, draw(_LIMITS), "failed", per=name))
    limit = draw(_LIMITS)
    for src in draw(st.lists(st.sampled_from(live), unique=True)):
        for why in draw(st.lists(st.sampled_from(["owner_lost", "exception"]), unique=True)):
            edges.append(Edge(src, why, draw(st.sampled_from(live)), limit, "failed", "faults"))
    states = [s if s.outcome else attrs.evolve(s, heartbeat=draw(maybe)) for s in spec.states]
    timed = Spec(spec.name, spec.initial, states, edges, draw(maybe), groups)
    # A loop that leaves a group clears its counts, and so may have no end but the job's clock.
    if not is_safe(timed.table):
        timed = attrs.evolve(timed, deadline=draw(_DEADLINES))
    return attrs.evolve(timed, takeovers=draw(_LIMITS)) if timed.deadline else timed


def _edge(
    src: str, event: str, anywhere: Sequence[str], ahead: Sequence[str]
) -> st.SearchStrategy[Edge]:
    names, onward = (st.just(src), st.just(event)), st.sampled_from(ahead)
    limited = st.builds(Edge, *names, st.sampled_from(anywhere), _LIMITS, onward)
    return st.builds(Edge, *names, onward) | limited
