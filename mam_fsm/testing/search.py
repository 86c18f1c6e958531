"""The search for the smallest fault that a loop mishandles."""

import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cache

import attrs
import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from mam_fsm.errors import BadInput
from mam_fsm.numbers import check_count, check_seconds
from mam_fsm.testing.faults import KINDS, STORE_FAULT, Fault, Plan, Point, Run, allowed
from mam_fsm.testing.simulation import Loop, simulate
from mam_fsm.testing.verdict import judge

#: A loop that makes this many turns and writes with no fault is taken never to stop.
_MOST_CALLS = 2000


def check_loop(
    loop: Loop, *, without: Collection[str] = (), runs: int = 200, timeout: float = 30
) -> int:
    """Run `loop(reg, agent)` under faults, and raise `LoopFailed` with the smallest it mishandles.

    Each run has a new registry on a fake clock, and one agent for every role. Each single fault
    is tried at each turn and `send`; then up to `runs` combinations, the smallest first; then,
    if any are left, `runs` more from Hypothesis. Returns how many runs there were.

    `without` names faults to leave out. `timeout` bounds one run, in real seconds.
    """
    __tracebackhide__ = True  # for pytest: the story is the report
    if not callable(loop):
        raise BadInput(f"check_loop needs a function of a registry and an agent, not {loop!r:.80}")
    kinds = allowed(KINDS, without)
    check_count("runs", runs)
    check_seconds("timeout", timeout, above_zero=True, most=86400)

    healthy = simulate(loop, (), _MOST_CALLS, timeout)
    if failure := judge(healthy):
        raise failure from healthy.error
    if not healthy.jobs or all(met.point.where == "send" for met in healthy.reached):
        raise BadInput(
            "nothing was checked: the loop must create a job in the registry that it is given, "
            "and give a turn to the agent that it is given"
        )

    # Kept, so that shrinking sees one answer for a plan even if the loop has threads that race.
    @cache
    def play(plan: Plan) -> Run:
        return simulate(loop, plan, 300 + 30 * len(healthy.reached), timeout)

    if plan := _search(play, healthy, kinds, runs):
        failure = judge(play(plan))
        assert failure is not None
        raise failure from play(plan).error
    return 1 + play.cache_info().currsize


def _search(play: Callable[[Plan], Run], healthy: Run, kinds: list[str], runs: int) -> Plan | None:
    """Breadth first, so that the first plan to fail has the fewest faults."""
    waiting = deque(_one_more(healthy, kinds))
    points = {met.point for met in healthy.reached}
    for _ in range(2 * len(waiting) + runs):
        if not waiting:
            return None
        run = play(waiting.popleft())
        if judge(run):
            return run.plan
        points.update(met.point for met in run.reached)
        waiting.extendleft(_made_lasting(run))
        waiting.extend(_one_more(run, kinds))
    return _generate(play, sorted(points), kinds, runs) if waiting and runs else None


def _faults_at(point: Point, kinds: list[str]) -> list[Fault]:
    fitting = [kind for kind in kinds if (kind == STORE_FAULT) == (point.where == "send")]
    return [Fault(point, kind) for kind in fitting]


def _points_after(run: Run) -> list[Point]:
    """The points that a run reached after its last fault first struck."""
    points = [met.point for met in run.reached]
    if not run.plan:
        return points
    last = run.plan[-1]
    return points[points.index(last.point) + 1 :] if last.point in points else []


def _one_more(run: Run, kinds: list[str]) -> list[Plan]:
    free = [p for p in _points_after(run) if not any(fault.strikes(p) for fault in run.plan)]
    faults = [fault for point in free for fault in _faults_at(point, kinds)]
    faults.sort(key=lambda fault: kinds.index(fault.kind))
    return [(*run.plan, fault) for fault in faults]


def _made_lasting(run: Run) -> Iterator[Plan]:
    """If the loop tried again after its last fault, the plan in which that never helps."""
    *earlier, last = run.plan
    if not last.lasting and any(point.where == last.point.where for point in _points_after(run)):
        yield (*earlier, attrs.evolve(last, lasting=True))


def _generate(
    play: Callable[[Plan], Run], points: list[Point], kinds: list[str], runs: int
) -> Plan | None:
    once = [fault for point in points for fault in _faults_at(point, kinds)]
    faults = st.sampled_from(once + [attrs.evolve(fault, lasting=True) for fault in once])
    plans = st.lists(faults, min_size=1, max_size=8, unique_by=lambda fault: fault.point)
    settings = hypothesis.settings(
        max_examples=runs,
        database=None,
        deadline=None,
        verbosity=hypothesis.Verbosity.quiet,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )

    def fails(plan: Plan) -> bool:
        return judge(play(plan)) is not None

    try:
        return hypothesis.find(plans.map(tuple), fails, settings=settings, random=random.Random(0))
    except NoSuchExample:
        return None
