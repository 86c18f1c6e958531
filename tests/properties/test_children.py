"""`each`, while the parent and its children die, pause and are moved at generated points."""

import threading
from collections import Counter
from contextlib import suppress

import attrs
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mam_fsm import WAIT, AgentError, Edge, InvalidTransition, Registry, State, Step, run
from mam_fsm.running import runner
from tests.properties.owners import die
from tests.running.test_children import ENDS, PART, USUAL, items, whole

CHILD = attrs.evolve(PART, takeovers=9)
PAUSES = [Edge("fan", why, "rest", limit=9, otherwise="failed") for why in ("usage_limit", "pause")]
PARENT = attrs.evolve(
    whole(),
    states=[State("fan", deadline=600, each=CHILD, most=4), State("rest", deadline=0.01), *ENDS],
    edges=[Edge("fan", "ok", "done"), *PAUSES, Edge("rest", "timeout", "fan"), *USUAL],
    takeovers=9,
)
MISHAPS = ["ok", "ok", "fail", "dies", "both die", "parent dies", "parent is moved", "prune"]


class Family:
    """Handlers that follow two scripts, and the record of the children that finished."""

    def __init__(self, reg, count, options, of_children, of_parent):
        self.reg, self.count, self.options = reg, count, options
        self.of_children, self.of_parent = list(of_children), list(of_parent)
        self.lock, self.results, self.outliving = threading.Lock(), [], []
        self.visits = 0

    def fan(self, visit):
        if visit.number > self.visits:  # not a takeover, so any live child is an earlier visit's
            self.outliving += self.reg.jobs(parent="p", live=True)
        self.parent, self.visits = visit, visit.number
        children = visit.each(items(self.count), {"work": self.work}, **self.options)
        assert [child.data["n"] for child in children] == sorted(c.data["n"] for c in children)
        assert all(child.outcome for child in children)
        self.results.append((self.new_work(visit.job.version), children))
        then = self.of_parent.pop() if self.of_parent else "ok"
        if then == "usage_limit":
            raise AgentError("usage_limit", "spent")
        if then == "dies":
            die(visit._state)
        return "ok" if then == "dies" else then

    def work(self, visit):
        with self.lock:
            mishap = self.of_children.pop() if self.of_children else "ok"
        if mishap in ("dies", "both die"):
            die(visit._state)
        if mishap in ("parent dies", "both die"):
            die(self.parent._state)
        if mishap == "parent is moved":
            with suppress(InvalidTransition):
                self.reg.send("p", "pause")
        if mishap == "prune":
            self.reg.prune(older_than=0)
        return Step("fail" if mishap == "fail" else "ok")

    def new_work(self, version):
        """Count the steps so far after which nothing may be reused."""
        return sum(step.event == "pause" for step in self.reg.history("p")[:version])


@pytest.mark.parametrize("examples", [20, pytest.param(400, marks=pytest.mark.long)])
def test_no_child_outlives_its_visit_and_none_that_finished_is_repeated(
    new_location, monkeypatch, examples
):
    monkeypatch.setattr(runner, "GRACE", 0.02)
    monkeypatch.setattr(runner, "_NOTICE", 0.01)
    seen = Counter()

    # Threads race, so a failure need not come again, and is not shrunk.
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(
        st.integers(1, 4),
        st.fixed_dictionaries({"concurrency": st.integers(1, 3), "first": st.booleans()}),
        st.lists(st.sampled_from(MISHAPS), max_size=6),
        st.lists(st.sampled_from(["usage_limit", "dies", "pause"]), min_size=1, max_size=3),
    )
    def check(count, options, of_children, of_parent):
        with Registry(new_location()) as reg:
            family = Family(reg, count, options, of_children, of_parent)
            job = run(reg, PARENT, {"fan": family.fan, "rest": WAIT}, id="p")
            assert (job.state, job.detail) == ("done", None)
            assert family.outliving + reg.jobs(live=True) == []
            # Each lot of work has one finished child for an item, and shares none with another.
            finished = {}
            for lot, children in family.results:
                for child in children:
                    seen["reused"] += (lot, child.data["n"]) in finished
                    assert finished.setdefault((lot, child.data["n"]), child.id) == child.id
            assert len(set(finished.values())) == len(finished)
            succeeded = Counter(child.data["n"] for child in reg.jobs("done", parent="p"))
            assert max(succeeded.values(), default=0) <= 1 + family.new_work(job.version)
            seen.update(child.reason for child in reg.jobs(parent="p"))

    check()
    assert seen["reused"] and seen["parent_moved"] and seen["fail"]
