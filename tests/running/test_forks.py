"""A process that a handler or an agent forks moves nothing, however it leaves."""

import os
import sys

import pytest

from mam_fsm import WAIT, Report, delegate, job_lifecycle, run

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def fork_and_wait(leave):
    """Return what `leave` gives in the child, and the child's exit status in the parent."""
    if (child := os.fork()) == 0:
        return leave()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize(
    ("leave", "status"), [(lambda: "fail", 0), (lambda: sys.exit(3), 3), (lambda: 1 / 0, 1)]
)
def test_a_handlers_child_exits_with_its_own_status(reg, leave, status):
    def pending(visit):
        answer = fork_and_wait(leave)
        return "inject" if answer == status else answer

    handlers = {"pending": pending, "injecting": lambda visit: "delivered", "reviewing": WAIT}
    job = run(reg, job_lifecycle(), handlers | {"running": lambda visit: "complete"})
    assert [step.event for step in reg.history(job.id)] == ["inject", "delivered", "complete"]


def test_an_agents_child_gives_no_report(reg):
    def worker(turn):
        return fork_and_wait(lambda: Report("done")) or Report("failed")

    job = delegate(reg, "T", worker=worker)
    assert [e.facts["verdict"] for e in reg.log(job.id) if e.kind == "report"] == ["failed"]
