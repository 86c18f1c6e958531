"""Specs that several test modules use."""

from itertools import pairwise

import attrs

from mam_fsm import Edge, Group, Require, Spec, State

ENDS = [State("done", outcome="success"), State("failed", outcome="failure")]
EXITS = [Edge("*", "timeout", "failed"), Edge("*", "fail", "failed")]

DEPLOY = Spec(
    "deploy",
    initial="queued",
    states=[
        State("queued", deadline=60),
        State("rolling", deadline=600),
        State("live", outcome="success"),
        State("failed", outcome="failure"),
    ],
    edges=[
        Edge("queued", "start", "rolling"),
        Edge("rolling", "retry", "rolling", limit=2, otherwise="failed"),
        Edge("rolling", "healthy", "live"),
        *EXITS,
    ],
)

PIPELINE = Spec(
    "pipeline",
    initial="planning",
    deadline=7200,  # the whole job
    states=[
        State("planning", deadline=900),
        State("approval"),  # only the job's clock bounds it
        State("coding", deadline=1500, heartbeat=300),
        State("checking", deadline=900),
        State("backoff", deadline=300),
        State("merged", outcome="success"),
        State("failed", outcome="failure"),
    ],
    groups=[Group("attempt", ["coding", "checking"], deadline=1800, event="too_slow")],
    edges=[
        Edge("planning", "planned", "approval"),
        Edge("approval", "approve", "coding"),
        Edge("coding", "coded", "checking"),
        Edge("checking", "passed", "merged"),
        Edge("checking", "revise", "coding", limit=2, otherwise="failed", per="attempt"),
        *[
            Edge("attempt", why, "backoff", limit=3, otherwise="failed", budget="retries")
            for why in ("too_slow", "timeout", "exception", "owner_lost")
        ],
        Edge("backoff", "timeout", "coding"),
        Edge("*", "timeout", "failed"),
        Edge("*", "fail", "failed"),
    ],
)

FIX = Spec(
    "fix",
    initial="coding",
    deadline=7200,
    takeovers=2,
    states=[
        State("coding", deadline=1800, turns=1),
        State("checking", deadline=600, turns=2),
        State("resting", backoff=(10, 300)),
        *ENDS,
    ],
    edges=[
        Edge("coding", "coded", "checking"),
        Edge("checking", "approve", "done"),
        Edge("checking", "revise", "coding", limit=2, otherwise="failed"),
        Edge("coding", "fault", "resting", limit=3, otherwise="failed"),
        Edge("resting", "timeout", "coding"),
        *EXITS,
    ],
    requires=[Require("approve", since="coding")],
)

#: Names that mean something to transitions, a diagram language, HTML or a terminal.
AWKWARD_NAMES = [
    *("trigger", "state", "to_x", "a.b_c", "=", "is_done", "spent", ":", "[*]", "end", "note"),
    *("as", "class", "default", "root", "root_start", "constructor", "__proto__", "S1", "ANY"),
    *("any", "start", "direction LR", "a --> b", 'say "hi"', "a; b: c", "%% x", "#35;", "{x}"),
    *("<b>x</b>", "<script>x</script>", "&amp;", "a\\N\\", "a|b", "`x`", "**x**", "_x_", "- x"),
    *("1. x", "12) x", "$$x$$", "[x](y)", "fa:fa-car", "style:#f;", "<<fork>>", "완료 ✓", " x"),
    *("two\nlines", "\x1b[31mred", "\u202eback", "\uffff", "%%{init: {}}%%", "www.a.com"),
]


def machine(deadlines, *edges, exits=EXITS):
    """A spec with these live states, the first one initial, and `done` and `failed`."""
    live = [State(name, deadline) for name, deadline in deadlines.items()]
    return Spec("test", live[0].name, live + ENDS, [*(Edge(*edge) for edge in edges), *exits])


def chain(names):
    """A line of states to `done`, each left by the event of its own name."""
    edges = [(src, src, dst) for src, dst in pairwise([*names, "done"])]
    return machine(dict.fromkeys(names, 1), *edges)


def replay(spec, events, at=None):
    at = at or spec.start()
    for event in events:
        at = spec.step(at, event)
    return at


def nested(size):
    """200 states times `size`, in three levels of groups, with 20 times as many limited edges."""
    names = [f"s{n}" for n in range(200 * size)]
    groups, level = [], names
    for prefix, width, deadline in (("small", 5, 40), ("medium", 4, 140), ("large", 5, 600)):
        chunks = [level[n : n + width] for n in range(0, len(level), width)]
        level = [f"{prefix}{n}" for n in range(len(chunks))]
        groups += [Group(name, chunk, deadline) for name, chunk in zip(level, chunks, strict=True)]
    edges = [Edge(src, "next", dst) for src, dst in pairwise([*names, "done"])]
    edges += [Edge(names[n + 6], "again", names[n], 2, "failed") for n in range(0, len(names), 10)]
    return Spec(
        "nested", "s0", [*(State(n, 10) for n in names), *ENDS], edges + EXITS, groups=groups
    )


def audited(size, *, is_safe=True):
    """`nested`, with turns, takeovers and five requirements.

    The unsafe one has a way round each check, and a loop that pays in every 50 states.
    """
    spec = nested(size)
    last = [f"s{40 * size * n - 1}" for n in range(1, 6)]
    checks = {state: f"check{n}" for n, state in enumerate(last)}
    edges = [
        attrs.evolve(edge, event=checks.get(edge.src, "next")) if edge.event == "next" else edge
        for edge in spec.edges
    ]
    if not is_safe:
        # Only a run that uses up a limit goes round a check.
        gates = [edge for edge in edges if edge.event in checks.values()]
        edges += [Edge(edge.src, "flaky", edge.src, 3, edge.dst) for edge in gates]
        edges += [Edge(f"s{n + 1}", "nag", f"s{n}") for n in range(0, 200 * size, 50)]
    return attrs.evolve(
        spec,
        states=[s if s.outcome else attrs.evolve(s, turns=1) for s in spec.states],
        edges=edges,
        deadline=10**6,
        takeovers=3,
        requires=map(Require, checks.values(), [None, "s0", "small1", "large0", "s2"]),
    )


#: Groups three deep, with every kind of clock and count.
BOXED = Spec(
    "boxed",
    initial="queued",
    deadline=7200,
    states=[
        State("queued"),
        State("building", heartbeat=30),
        State("testing", deadline=600),
        State("signing"),
        *ENDS,
    ],
    groups=[
        Group("release", ["attempt", "signing"], deadline=3600),
        Group("attempt", ["work"], deadline=900, event="too_slow"),
        Group("work", ["building", "testing"]),
    ],
    edges=[
        Edge("queued", "start", "building"),
        Edge("building", "built", "testing"),
        Edge("testing", "passed", "signing"),
        Edge("testing", "flaky", "building", limit=2, otherwise="failed", per="attempt"),
        Edge("signing", "signed", "done"),
        Edge("attempt", "too_slow", "queued", limit=3, otherwise="failed", budget="tries"),
        Edge("work", "timeout", "failed"),
        Edge("*", "fail", "failed"),
    ],
)
