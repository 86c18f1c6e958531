"""Generated tables that outlast their owners and their agents' faults, or keep early events."""

from itertools import pairwise

import attrs
from hypothesis import strategies as st

from mam_fsm import Edge, State

EARLY_EVENTS = ("approve", "comment")


@st.composite
def surviving(draw, specs):
    """Give a spec takeovers, and give each live state a rest that backs off after a fault."""
    spec = draw(specs)
    states, edges = list(spec.states), list(spec.edges)
    for name in spec.table.live:
        rest, backoff = f"{name}_rest", draw(st.sampled_from([(0.5, 3), (2, 2), (1, 60)]))
        states.append(State(rest, draw(st.sampled_from([None, 2.5])), backoff=backoff))
        edges += [
            Edge(name, "fault", rest, limit=4, otherwise="failed"),
            Edge(name, "again", name, limit=2, otherwise="failed"),
            Edge(rest, "timeout", name),
        ]
    deadline, takeovers = draw(st.sampled_from([7200, 7200, 20])), draw(st.sampled_from([3, 1, 5]))
    return attrs.evolve(spec, states=states, edges=edges, deadline=deadline, takeovers=takeovers)


@st.composite
def deferring(draw, specs):
    """Begin a spec with three states, each of which defers, takes or drops each early event.

    The spec's own first state takes them all, so an event that outlives its drop would fire there.
    """
    spec = draw(specs)
    names = ["first", "second", "third", spec.initial]
    states = list(spec.states)
    edges = [*spec.edges, *(Edge(spec.initial, event, "done") for event in EARLY_EVENTS)]
    for name, following in pairwise(names):
        choices = st.sampled_from(["defer"] if name == "first" else ["defer", "drop", "take"])
        chosen = {event: draw(choices) for event in EARLY_EVENTS}
        states.append(State(name, 20, defer=[e for e in chosen if chosen[e] == "defer"]))
        onward = ["next", "timeout", *(e for e in chosen if chosen[e] == "take")]
        edges += [Edge(name, event, following) for event in onward]
    return attrs.evolve(spec, initial="first", states=states, edges=edges)
