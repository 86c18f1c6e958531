"""Random specs, as plain data. About half are safe, and the rest have a fault or two."""

from itertools import pairwise

ENDS = {"won": "success", "lost": "failure", "dropped": "cancelled"}


def random_spec(rng):
    """Build one from `rng`: a `random.Random`, or Hypothesis's, which shrinks."""
    live = [f"s{n}" for n in range(rng.randint(1, 5))]
    everywhere = [*live, *ENDS]
    states = [{"name": name, "deadline": rng.randint(0, 9)} for name in live]
    states += [{"name": name, "outcome": outcome} for name, outcome in ENDS.items()]
    edges = [
        {"src": "*", "event": "timeout", "dst": "lost"},
        {"src": "*", "event": "fail", "dst": "lost"},
        {"src": "*", "event": "cancel", "dst": "dropped"},
    ]
    for n, src in enumerate(live):
        onward = everywhere[n + 1 :]
        if rng.randint(0, 3):
            edges.append({"src": src, "event": "next", "dst": onward[0]})
        else:
            edges.append(limited(rng, src, "next", live[: n + 1], onward[:1]))
        for event in rng.sample(["a", "b", "timeout"], rng.randint(0, 2)):
            ahead = [name for name in onward if (event, name) != ("timeout", "won")]
            if rng.randint(0, 1):
                edges.append(limited(rng, src, event, live, ahead))
            else:
                edges.append({"src": src, "event": event, "dst": rng.choice(ahead)})
    if not rng.randint(0, 5):
        edges.append(limited(rng, "*", "again", live, list(ENDS)) | {"limit": 1})
    for _ in range(rng.choice([0, 0, 1, 2, 3])):
        damage(rng, states[: len(live)], edges, everywhere)
    keep_small(edges, len(live))
    return {"name": "random", "initial": "s0", "states": states, "edges": edges}


def limited(rng, src, event, dsts, otherwises):
    edge = {"src": src, "event": event, "dst": rng.choice(dsts)}
    return edge | {"limit": rng.randint(0, 3), "otherwise": rng.choice(otherwises)}


def keep_small(edges, live):
    """Zero the limits that would make too many positions for brute force."""
    room = 500
    for edge in edges:
        counts = (edge.get("limit", 0) + 1) ** (live if edge["src"] == "*" else 1)
        if counts > room:
            edge["limit"] = 0
        else:
            room //= counts


def damage(rng, live, edges, everywhere):
    edge = rng.choice(edges)
    match rng.randint(0, 5):
        case 0:
            rng.choice(live).pop("deadline", None)
        case 1:
            edges.remove(edge)
        case 2:
            edge |= {"limit": 1, "otherwise": rng.choice(everywhere)}
        case 3:
            edge.pop("limit", None)
            edge.pop("otherwise", None)
        case _:
            edge["dst"] = rng.choice(everywhere)


def timed_spec(rng):
    """Build one with groups, clocks and shared budgets. Its clocks are a few whole seconds."""
    live = [f"s{n}" for n in range(rng.randint(2, 5))]

    def maybe(key, chance):
        return {key: rng.randint(1, 6)} if rng.random() < chance else {}

    states = [{"name": name} | maybe("deadline", 0.85) | maybe("heartbeat", 0.2) for name in live]
    states += [{"name": name, "outcome": outcome} for name, outcome in ENDS.items()]
    edges = [
        {"src": "*", "event": event, "dst": dst}
        for event, dst in (("timeout", "lost"), ("fail", "lost"), ("cancel", "dropped"))
    ]
    edges += [{"src": a, "event": "next", "dst": b} for a, b in pairwise([*live, "won"])]
    groups, members = [], live
    for name in ("outer", "inner")[: rng.randint(1, 2)]:
        start = rng.randrange(len(members))
        members = members[start : rng.randint(start + 1, len(members))]
        if groups:
            groups[0]["states"] = [s for s in groups[0]["states"] if s not in members] + [name]
        groups.append({"name": name, "states": members} | maybe("deadline", 0.8))
        if rng.randint(0, 2):
            groups[-1]["event"] = event = f"{name}_over"
            outside = ["lost", *(s for s in live if s not in members or rng.random() < 0.1)]
            edge = limited(rng, name, event, outside, ["lost"]) | {"limit": rng.randint(0, 1)}
            edges += [edge | {"budget": event}] * (rng.random() < 0.95)
        if rng.randint(0, 1):
            again = limited(rng, rng.choice(members), f"{name}_again", members, [*live, "lost"])
            edges.append(again | {"limit": rng.randint(1, 2), "per": name})
    shared = {"limit": rng.randint(0, 2), "budget": "faults"}
    for src in rng.sample(live, rng.randint(0, 2)):
        edges.append(limited(rng, src, "owner_lost", live, ["lost"] * 9 + ["won"]) | shared)
    if not rng.randint(0, 2):
        edges.append({"src": rng.choice(live), "event": "jump", "dst": rng.choice(live)})
    job = {"deadline": rng.randint(4, 20)} if not rng.randint(0, 2) else {}
    return {
        "name": "timed",
        "initial": "s0",
        "states": states,
        "groups": groups,
        "edges": edges,
    } | job


def counted_spec(rng, base=timed_spec):
    """Add turns, takeovers and requirements to a spec from `base`."""
    data = base(rng)
    live = [state for state in data["states"] if "outcome" not in state]
    names = [state["name"] for state in live]
    for state in rng.sample(live, rng.randint(1, len(live))):
        state["turns"] = rng.choice([0, 1, 1, 2, 3])
    if rng.randint(0, 1):
        data |= {"takeovers": rng.randint(1, 2), "deadline": data.get("deadline", 30)}
    places = [None, *names, *(group["name"] for group in data.get("groups", ()))]
    onward = [edge for edge in data["edges"] if edge["event"] == "next"]
    data["requires"] = []
    for event in ("approve", "sign")[: min(rng.randint(0, 2), len(onward))]:
        # Most checks come last, where rework cannot go round them.
        onward.pop(-1 if rng.randint(0, 1) else rng.randrange(len(onward)))["event"] = event
        since = rng.choice(places)
        data["requires"].append({"event": event} | ({"since": since} if since else {}))
    if not rng.randint(0, 2):
        data["edges"].append(limited(rng, rng.choice(names), "rework", names, [*names, "lost"]))
    return data
