"""Whether a job gets slower as its history grows."""

import itertools
import time
from statistics import median

from benchmarks.lab import figure, in_turns
from mam_fsm import WAIT, AgentError, Edge, Limits, Registry, Report, Spec, State, Step, run, serve

LAPS = Spec(
    "laps",
    initial="working",
    deadline=86400,
    states=[
        State("working"),
        State("waiting", deadline=60),
        State("parked"),
        State("done", outcome="success"),
        State("failed", outcome="failure"),
    ],
    edges=[
        Edge("working", "again", "working"),
        Edge("working", "wait", "waiting"),
        Edge("working", "usage_limit", "waiting"),
        Edge("waiting", "timeout", "working"),
        Edge("working", "park", "parked"),
        Edge("parked", "wake", "working"),
        Edge("working", "finish", "done"),
        Edge("*", "fail", "failed"),
    ],
)


def _stores(lab):
    return {"SQLite": lab.path, "PostgreSQL": lab.database}.items()


def _open(lab, place):
    reg = lab.workers.enter_context(Registry(place))
    reg.set_limits(Limits(tree_turns=None))
    return reg


def flat(lab):
    """a step with `ask`, and a lap through a `WAIT`, late in a job against early"""
    for store, new_place in _stores(lab):
        for what, do in (("a step with `ask`", _ask_steps), ("a lap through a `WAIT`", _laps)):
            registries = {n: _open(lab, new_place()) for n in lab.size((100, 10_000), (2, 4))}
            for count, reg in registries.items():
                reg.create(LAPS, "job")
                do(reg, count)
            _compare(lab, f"{store}, {what}", registries, do)


def _compare(lab, what, registries, do):
    batch = lab.size(5, 2)
    samples = in_turns(registries, lab.size(15, 1), lambda reg, _: do(reg, batch))
    (early, first), (late, last) = (
        (count, median(itertools.chain(*found))) for count, found in samples.items()
    )
    lab.show(what, f"{figure(first * 1000)} ms from the {early}th, {figure(last * 1000)} ms later")
    lab.judge(f"{what}, from the {late:,}th", last / first, "at most", 1.5)


def _ask_steps(reg, count):
    return _timed_visits(reg, count, lambda visit: visit.ask(_agent, "Go on") and "again")


def _laps(reg, count):
    return _timed_visits(reg, count, lambda visit: Step("wait", within=1e-6))


def _timed_visits(reg, count, handler):
    """Serve the job for `count` more visits, and return the seconds from each to the next."""
    instants = []

    def working(visit):
        instants.append(time.perf_counter())
        return handler(visit) if len(instants) <= count else "park"

    if reg.get("job").state == "parked":
        reg.send("job", "wake")
    serve(reg, LAPS, {"working": working, "waiting": WAIT, "parked": WAIT}, until_idle=True)
    assert len(instants) == count + 1
    return [after - before for before, after in itertools.pairwise(instants)]


def _agent(turn):
    return Report("done")


def resuming(lab):
    """resuming a handler that had finished many turns"""
    few, many = lab.size((100, 1000), (2, 4))
    for store, new_place in _stores(lab):
        reg = _open(lab, new_place())
        found = {count: _resumptions(reg, count, lab.size(9, 1)) for count in (few, many)}
        times = {count: median(seconds) for count, (seconds, _) in found.items()}
        for count, seconds in times.items():
            lab.show(f"{store}, {count:,} turns", f"{figure(seconds * 1000)} ms")
        lab.judge(f"{store}, ten times the turns", times[many] / times[few], "at most", 15)
        lab.judge(f"{store}, turns asked again", found[many][1], "exactly", 0, "")


def _resumptions(reg, count, rounds):
    """Return the processor's seconds for each resumption, and how many turns were asked again."""
    asked, seconds = [], []

    def agent(turn):
        asked.append(turn.prompt)
        return Report("done")

    def working(visit):
        start = time.thread_time()
        for number in range(count):
            visit.ask(agent, f"Part {number}")
        seconds.append(time.thread_time() - start)
        if len(seconds) <= rounds:
            raise AgentError("usage_limit", "to be resumed", retry_in=0.001)
        return "finish"

    run(reg, LAPS, {"working": working, "waiting": WAIT, "parked": WAIT}).check()
    return seconds[1:], len(asked) - count
