"""The worker and reviewer loop, with functions and commands as agents."""

import contextvars
import sys
import threading
from contextlib import contextmanager

import attrs
import pytest

from mam_fsm import (
    AgentError,
    BadInput,
    BaseAgent,
    CommandAgent,
    JobFailed,
    Report,
    SpecError,
    delegate,
    job_lifecycle,
)
from mam_fsm.specs import GATES

MIB = 1 << 20


class Says:
    """Gives its reports in turn, repeats the last, and remembers what it was asked."""

    def __init__(self, *reports):
        self.reports, self.turns = reports, []

    def __call__(self, turn):
        self.turns.append(turn)
        return Report(*self.reports[min(len(self.turns), len(self.reports)) - 1])


def events(reg, job):
    return " ".join(step.event for step in reg.history(job.id))


@pytest.fixture
def hang():
    """An agent that ignores its stop, until the test is over."""
    over = threading.Event()
    yield lambda turn: over.wait()
    over.set()


def test_work_without_review_completes(reg):
    worker = Says(("done", "fixed"))
    job = delegate(reg, "Fix it", worker=worker, data={"pr": 7})
    assert job.check().data == {"task": "Fix it", "pr": 7, "result": "fixed"}
    assert events(reg, job) == "inject delivered complete"
    assert [(t.prompt, t.role, t.round, t.job_id) for t in worker.turns] == [
        ("Fix it", "worker", 1, job.id)
    ]


def test_objections_go_back_to_the_worker_until_all_approve(reg):
    worker = Says(("done", "first try"), ("done", "second try"))
    strict, easy = Says(("revise", "add a test"), ("approve",)), Says(("approve", "lovely"))
    job = delegate(reg, "Fix it", worker=worker, reviewers=[strict, easy])
    assert job.check().data["result"] == "second try"
    assert events(reg, job) == "inject delivered review revise delivered review approve"
    again = worker.turns[1]
    assert again.round == 2 and "Fix it" in again.prompt and "add a test" in again.prompt
    assert "lovely" not in again.prompt
    assert [(t.role, t.round) for t in easy.turns] == [("reviewer", 1), ("reviewer", 2)]
    assert "Fix it" in easy.turns[1].prompt and "second try" in easy.turns[1].prompt


def test_reviewer_who_is_never_content_meets_the_limit_and_every_round_can_be_read(reg):
    job = delegate(
        reg,
        "Fix it",
        worker=lambda turn: Report("done", f"work {turn.round}"),
        reviewers=[lambda turn: Report("revise", f"objection {turn.round}")],
    )
    assert (job.state, job.reason) == ("error", "limit")
    story = "\n".join(step.detail or "" for step in reg.history(job.id))
    assert all(f"work {n}" in story and f"objection {n}" in story for n in (1, 2, 3))
    assert "work 4" not in story


def test_reviewers_run_in_parallel(reg):
    together = threading.Barrier(3, timeout=30)

    def reviewer(turn):
        together.wait()
        return Report("approve")

    delegate(reg, "x", worker=Says(("done",)), reviewers=[reviewer] * 3).check()


def test_validation_runs_first_in_the_workers_folder_and_its_output_is_the_objection(reg, tmp_path):
    worker = CommandAgent(["sh", "-c", "cat > prompt.$MAM_ROUND; echo done"], cwd=tmp_path)
    reviewer = Says(("approve",))
    validate = ["sh", "-c", "test -f prompt.2 || { echo 3 tests failed >&2; exit 1; }"]
    delegate(reg, "x", worker=worker, reviewers=[reviewer], validate=validate).check()
    assert "3 tests failed" in (tmp_path / "prompt.2").read_text().split("status 1")[1]
    assert [turn.round for turn in reviewer.turns] == [2]


def test_callers_can_word_both_prompts(reg):
    worker, reviewer = Says(("done", "r")), Says(("revise", "o"), ("approve",))
    delegate(
        reg,
        "t",
        worker=worker,
        reviewers=[reviewer],
        worker_prompt=lambda brief: f"{brief.task} {brief.round} {brief.objections}",
        reviewer_prompt=lambda brief: f"judge {brief.result}",
    )
    assert [turn.prompt for turn in worker.turns] == ["t 1 ()", "t 2 ('o',)"]
    assert reviewer.turns[0].prompt == "judge r"


def raises(error):
    def agent(turn):
        raise error

    return agent


@pytest.mark.parametrize(
    ("agent", "reason", "detail"),
    [
        (Says(("failed", "no access")), "agent_failed", "no access"),
        (raises(OSError("boom")), "agent_failed", "OSError: boom"),
        (lambda turn: sys.exit(0), "agent_failed", "SystemExit"),
        (raises(AgentError("agent_blocked", "a dialog")), "agent_blocked", "a dialog"),
        (lambda turn: None, "bad_report", "not None"),
        (lambda turn: "done", "bad_report", "not 'done'"),
        (Says(("approve",)), "bad_report", 'Report("done")'),
    ],
)
def test_workers_fault_ends_the_job_and_says_why(reg, agent, reason, detail):
    job = delegate(reg, "x", worker=agent)
    assert (job.state, job.reason) == ("error", reason)
    assert detail in job.detail


@pytest.mark.parametrize("verdict", ["NOT APPROVED", "DISAPPROVE", "approve revise", "", "done", 1])
def test_anything_but_a_yes_never_approves(reg, verdict):
    job = delegate(reg, "x", worker=Says(("done",)), reviewers=[Says((verdict,))])
    assert (job.state, job.reason) == ("error", "bad_report")


@pytest.mark.parametrize("state", ["running", "reviewing"])
def test_hung_agent_cannot_hold_delegate_past_the_deadline(timed, clock, hang, state):
    turns = []

    def hung(turn):
        turns.append(turn)
        clock.advance(3600)
        hang(turn)

    worker = hung if state == "running" else Says(("done",))
    job = delegate(timed, "x", worker=worker, reviewers=[hung])
    assert (job.reason, timed.history(job.id)[-1].src) == ("timeout", state)
    assert turns[0].stop.is_set()


def test_hung_delivery_and_hung_validation_end_at_their_deadlines(reg, hang):
    class Stuck:
        deliver = collect = staticmethod(hang)

    job = delegate(reg, "x", worker=Stuck(), spec=job_lifecycle(injecting=0.2))
    assert (job.reason, events(reg, job)) == ("timeout", "inject timeout")
    spec = job_lifecycle(reviewing=0.2)
    job = delegate(reg, "x", worker=Says(("done",)), validate=["sleep", "600"], spec=spec)
    assert job.reason == "timeout"


def test_one_reviewers_fault_stops_the_others(reg):
    started, stopped = threading.Event(), threading.Event()

    def patient(turn):
        started.set()
        if turn.stop.wait(60):
            stopped.set()

    def faulty(turn):
        started.wait(60)
        raise OSError("boom")

    job = delegate(reg, "x", worker=Says(("done",)), reviewers=[patient, faulty])
    assert job.detail.startswith("the reviewer 2 raised OSError: boom\n")
    assert "in faulty" in job.detail
    assert stopped.wait(30)


def test_report_that_comes_as_the_job_ends_changes_nothing_and_is_kept(reg):
    class Late(BaseAgent):
        stop_limit = 30

        def deliver(self, turn):
            return None

        def collect(self, turn):
            reg.cancel(turn.job_id)
            assert turn.stop.wait(30)
            return Report("done", "just too late")

    job = delegate(reg, "x", worker=Late())
    assert (job.state, "result" in job.data) == ("cancelled", False)
    assert "just too late" in reg.notes(job.id)[0].text


def test_ctrl_c_cancels_the_job_and_surfaces(reg):
    with pytest.raises(KeyboardInterrupt):
        delegate(reg, "x", worker=raises(KeyboardInterrupt()), id="j")
    assert reg.get("j").reason == "interrupted"


def test_fault_in_the_callers_wording_surfaces_and_ends_the_job(reg):
    with pytest.raises(KeyError):
        delegate(reg, "x", worker=Says(("done",)), id="j", worker_prompt=lambda brief: {}["k"])
    assert reg.get("j").reason == "exception"


def test_waiting_job_is_run_by_its_id_or_its_scope(reg):
    reg.create(id="waits", data={"mine": 1})
    job = delegate(reg, "x", worker=Says(("done", "r")), id="waits")
    assert job.check().data == {"mine": 1, "task": "x", "result": "r"}
    assert delegate(reg, "x", worker=Says(("failed",)), id="waits") == job
    reg.create()
    with pytest.raises(JobFailed), reg.claim() as scope:
        job = delegate(scope, "x", worker=Says(("failed", "why")))
    assert (job.reason, job.data) == ("agent_failed", {"task": "x", "result": "why"})


def test_the_longest_reports_are_cut_to_fit_prompts_and_data(reg):
    worker, reviewer = (
        Says(("done", "\1" * (MIB // 2))),
        Says(("revise", "\udcff" * (MIB // 6)), ("approve",)),
    )
    task = "t" * (MIB - 20_000)
    job = delegate(reg, task, worker=worker, reviewers=[reviewer] * 5)
    assert all(task in turn.prompt for turn in worker.turns + reviewer.turns)
    assert "cut from" in job.check().data["result"]
    assert max(len(turn.prompt.encode()) for turn in worker.turns + reviewer.turns) <= MIB


async def coroutine(turn):
    return Report("done")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"task": " "}, "blank"),
        ({"task": "x" * (MIB + 1)}, "1 MiB"),
        ({"worker": "work:0.1"}, "not an agent"),
        ({"worker": coroutine}, "mam_fsm.aio"),
        ({"worker": CommandAgent(["no-such-agent"])}, "no-such-agent"),
        ({"reviewers": Says()}, "list of agents"),
        ({"validate": "pytest -q"}, "list"),
        ({"validate": ["no-such-check"]}, "no-such-check"),
        ({"id": "a b"}, "bad job id"),
        ({"data": {"a": object()}}, "not JSON"),
        ({"max_rounds": 0}, "max_rounds"),
        ({"max_rounds": 2, "spec": job_lifecycle()}, "not both"),
        ({"worker_prompt": "Do {task}"}, "worker_prompt must be a function"),
        ({"reviewer_prompt": None}, "reviewer_prompt must be a function"),
        ({"validate": ["true"], "validate_cwd": 5}, "path of a folder"),
    ],
)
def test_bad_input_is_refused_before_there_is_a_job(reg, wrong, message):
    with pytest.raises(BadInput, match=message):
        delegate(reg, **{"task": "x", "worker": Says(("done",))} | wrong)
    assert reg.jobs() == []


def test_spec_without_delegates_events_is_refused(reg):
    with pytest.raises(SpecError, match='no "complete"'):
        delegate(reg, "x", worker=Says(("done",)), spec=GATES)


def test_waiting_jobs_own_spec_is_tried_before_anyone_works(reg):
    edges = [edge for edge in job_lifecycle().edges if edge.event != "complete"]
    spec, worker = attrs.evolve(job_lifecycle(), edges=edges), Says(("done",))
    with pytest.raises(SpecError, match='no "complete" in running'):
        delegate(reg, "x", worker=worker, id=reg.create(spec, "j").id)
    assert (worker.turns, reg.get("j").state, reg.get("j").owned) == ([], "pending", False)


class Reserved(BaseAgent):
    delivery_limit = 200

    def __init__(self, reg, log, verdicts):
        self.reg, self.log, self.verdicts = reg, log, iter(verdicts)

    @contextmanager
    def reserve(self, turn):
        self.log.append(f"{turn.role} taken while {self.reg.get(turn.job_id).state}")
        yield
        self.log.append(f"{turn.role} freed while {self.reg.get(turn.job_id).state}")

    def deliver(self, turn):
        return None

    def collect(self, turn):
        return Report(next(self.verdicts))


def test_worker_is_reserved_for_the_job_and_a_reviewer_for_its_turn(reg):
    log = []
    worker, reviewer = Reserved(reg, log, ["done"]), Reserved(reg, log, ["approve"])
    job = delegate(reg, "x", worker=worker, reviewers=[reviewer])
    assert log == [
        "worker taken while pending",
        "reviewer taken while reviewing",
        "reviewer freed while reviewing",
        "worker freed while completed",
    ]
    assert reg.spec(job.id).state("injecting").deadline > worker.delivery_limit


def test_agents_see_the_callers_context_variables(reg):
    trace = contextvars.ContextVar("trace")
    trace.set("span-1")
    job = delegate(reg, "x", worker=lambda turn: Report("done", trace.get()))
    assert job.data["result"] == "span-1"
