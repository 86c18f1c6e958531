"""Generated tables that outlast their owners and their agents' faults."""

import attrs
from hypothesis import strategies as st

from mam_fsm import Edge, State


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
