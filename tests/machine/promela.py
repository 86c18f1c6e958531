"""A spec's plain data as a model for the SPIN model checker. It imports none of the library.

The model takes any allowed event at the last moment, and waits forever where nothing stops it.
With no time left on a clock it may still take steps, which is how a run leaves just in time. So
to stay under a spent clock for good counts as ending, and `groups_exit` shows that it would.
"""

import re
import subprocess

from tests.machine.explorer import Explorer, count_of

MODEL = """\
short state = {initial};
int clock;              /* time so far; it stops just past the bound, to keep the model finite */
byte sent;              /* the last event: 1 for timeout, 2 for fail or cancel */
short used[{counters}];
int remains[{clocks}];  /* on the job's clock and each group's; -1 while it does not run */
int stay;
bool stuck;             /* a group's time was up, and its event did not lead out of it */

#define ended ({ended})
#define succeeded ({succeeded})

active proctype job() {{
    d_step {{ {start} }};
    do
{moves}
    :: ended -> break
    od
}}

ltl ends {{ <> (ended{spent}) }}
ltl groups_exit {{ [] !stuck }}
ltl within_bound {{ [] (clock <= {bound}) }}
ltl under_bound {{ [] (clock < {bound}) }}
ltl no_silent_success {{ [] !(sent == 1 && succeeded) }}
ltl stoppable {{ [] (!({cannot_fail}) && (sent != 2 || (ended && !succeeded))) }}
ltl never_succeeds {{ [] !succeeded }}
ltl never_there {{ [] !({there}) }}
"""
SENT = {"timeout": 1, "owner_lost": 1, "fail": 2, "cancel": 2}


def model(data, bound, there):
    """`bound` is the seconds, and `there` the states, that the claims speak of."""
    spec, bound = Explorer(data), whole(bound)
    number = {name: n for n, name in enumerate(spec.states)}
    outcome = {name: state.get("outcome") for name, state in spec.states.items()}
    timed = list(dict.fromkeys(name for state in spec.live for name in spec.clocks_over(state)))
    left = {name: f"remains[{n}]" for n, name in enumerate(timed)}
    limited = [(s, e) for s in spec.live for e in spec.edges[s].values() if "limit" in e]
    used = {key: f"used[{n}]" for n, key in enumerate({count_of(*pair): 0 for pair in limited})}

    def in_any(names):
        return " || ".join(f"state == {number[name]}" for name in names) or "false"

    def enter(dst, running):
        clocks = spec.clocks_over(dst)
        steps = [f"{left[c]} = {whole(clocks[c])}" for c in clocks if c not in running]
        steps += [f"{left[c]} = -1" for c in timed if c not in clocks]
        steps += [
            f"{used[key]} = 0" for key in used if spec.pers[key] not in (None, *spec.around(dst))
        ]
        return "; ".join([f"state = {number[dst]}", *steps])

    moves = []
    for name in spec.live:
        here, edges, running = in_any([name]), spec.edges[name], spec.clocks_over(name)
        own = spec.states[name].get("deadline")
        if not running and (own is None or "timeout" not in edges):
            moves.append(f"{here} -> skip")
        wait = [f"stay = {whole(own if own is not None else 10**6 * bool(running))}"]
        wait += [f"stay = ({left[c]} < stay -> {left[c]} : stay)" for c in running]
        wait += [f"{left[c]} = {left[c]} - stay" for c in running]
        wait += [f"clock = (clock + stay > {bound} -> {bound} + 1 : clock + stay); stay = 0"]
        exits = {spec.groups[g].get("event", "fail"): g for g in running if g != "*"}
        exits.pop("fail", None)
        moves += [f"{here} -> stuck = true" for event in exits if event not in edges]
        for event, edge in edges.items():
            branches = [(here, "skip", edge["dst"])]
            if "limit" in edge:
                count, limit = used[count_of(name, edge)], edge["limit"]
                branches = [(f"{here} && {count} < {limit}", f"{count}++", edge["dst"])]
                branches += [(f"{here} && {count} == {limit}", "skip", edge["otherwise"])]
            for guard, counting, dst in branches:
                stays = f"stuck = {int(exits.get(event) in spec.around(dst))}"
                sent = f"sent = {SENT.get(event, int(event in exits))}"
                moves.append(
                    f"{guard} -> {'; '.join([*wait, sent, stays, counting, enter(dst, running)])}"
                )

    return MODEL.format(
        initial=number[data["initial"]],
        start=enter(data["initial"], {}),
        counters=len(used) + 1,
        clocks=len(left) + 1,
        spent="".join(f" || [] ({clock} == 0)" for clock in left.values()),
        ended=in_any(name for name in outcome if outcome[name]),
        succeeded=in_any(name for name in outcome if outcome[name] == "success"),
        cannot_fail=in_any(name for name in spec.live if "fail" not in spec.edges[name]),
        there=in_any(there),
        bound=bound,
        moves="\n".join(f"    :: d_step {{ {move} }}" for move in moves),
    )


COUNTING_MODEL = """\
short state = {initial};
short turns;            /* started so far; it stops just past the bound */
byte spare = {spare};   /* the turns that this visit has left */
byte deaths;
short used[{counters}];
bool checked[{requires}];

#define succeeded ({succeeded})

active proctype job() {{
end: do
    :: d_step {{ spare > 0 -> spare--; turns = (turns > {bound} -> turns : turns + 1) }}
{moves}
    od
}}

ltl within_turns {{ [] (turns <= {bound}) }}
ltl under_turns {{ [] (turns < {bound}) }}
{claims}
"""


def counting_model(data, bound):
    """A model of turns and requirements, in which any event, turn or death comes at any time."""
    spec = Explorer(data)
    number = {name: n for n, name in enumerate(spec.states)}
    used = {key: f"used[{n}]" for n, key in enumerate(spec.pers)}
    moves = []
    for src in spec.live:
        here = f"state == {number[src]}"
        if "owner_lost" not in spec.edges[src]:
            moves.append(
                f"{here} && deaths < {spec.takeovers} -> deaths++; spare = {spec.turns(src)}"
            )
        for event, edge in spec.edges[src].items():
            branches = [(f"{here} -> skip", edge["dst"])]
            if "limit" in edge:
                count, limit = used[count_of(src, edge)], edge["limit"]
                branches = [(f"{here} && {count} < {limit} -> {count}++", edge["dst"])]
                branches += [(f"{here} && {count} == {limit} -> skip", edge["otherwise"])]
            for start, dst in branches:
                steps = [start, f"state = {number[dst]}", f"spare = {spec.turns(dst)}"]
                kept = (None, *spec.around(dst))
                steps += [f"{used[key]} = 0" for key in used if spec.pers[key] not in kept]
                for n, require in enumerate(spec.requires):
                    if event == require["event"]:
                        steps.append(f"checked[{n}] = true")
                    if spec.enters(require.get("since"), src, dst):
                        steps.append(f"checked[{n}] = false")
                moves.append("; ".join(steps))
    successes = [n for name, n in number.items() if spec.states[name].get("outcome") == "success"]
    return COUNTING_MODEL.format(
        initial=number[data["initial"]],
        spare=spec.turns(data["initial"]),
        counters=len(used) + 1,
        requires=len(spec.requires) + 1,
        succeeded=" || ".join(f"state == {n}" for n in successes),
        bound=bound,
        moves="\n".join(f"    :: d_step {{ {move} }}" for move in moves),
        claims="\n".join(
            f"ltl checked_{n} {{ [] (!succeeded || checked[{n}]) }}"
            for n in range(len(spec.requires))
        ),
    )


def whole(seconds):
    """Promela has only integers, so the model counts milliseconds."""
    return round(seconds * 1000)


def claims_that_hold(text, folder):
    """Have SPIN search the whole model once for each claim."""

    def run(*argv):
        done = subprocess.run(argv, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (folder / "spec.pml").write_text(text)
    run("spin", "-a", "spec.pml")
    run("gcc", "-w", "-O0", "-DNOREDUCE", "-DNOFAIR", "-o", "pan", "pan.c")
    holding = set()
    for claim in re.findall(r"^ltl (\w+)", text, re.MULTILINE):
        report = run("./pan", "-a", "-n", "-w18", "-N", claim)
        assert "depth too small" not in report
        if re.search(r"errors: (\d+)", report)[1] == "0":
            assert "Search not completed" not in report
            holding.add(claim)
        else:
            assert re.search("assertion violated|acceptance cycle", report), report
    return holding
