import io
import json
import sys
import time

import pytest

from mam_fsm import Registry, job_lifecycle
from tests.cli.shell import started
from tests.support import python, until


def events(reg, id):
    return [row.event for row in reg.history(id)]


def test_a_job_is_driven_from_create_to_wait_on_every_store(mam, location, monkeypatch):
    monkeypatch.setenv("MAM_REGISTRY_DIR", location)
    id = mam("create", "--data", '{"pr": 1}').out.strip()
    assert mam("send", "--job", id, "inject") == (0, "injecting\n", "")
    assert mam("status", "--job", id, "--set", "running") == (0, "running\n", "")
    mam("send", "--job", id, "complete", "--data", '{"sha": "cafe"}')
    assert mam("wait", "--job", id) == (0, "completed\n", "")
    job = json.loads(mam("status", "--job", id, "--json").out)
    assert (job["outcome"], job["data"]) == ("success", {"pr": 1, "sha": "cafe"})
    assert job["created_at"].endswith("Z")
    assert id in mam("list").out
    assert "delivered" in mam("show", "--job", id).out
    assert mam("prune", "--older-than", "0").out == "pruned 1 job\n"


def test_create_takes_a_task_a_spec_and_deadlines(mam, jobs, here, monkeypatch):
    (here / "spec.json").write_text(json.dumps(job_lifecycle(max_rounds=5).to_dict()))
    (here / "data.json").write_bytes(b'\xef\xbb\xbf{"pr": 12}\r\n')
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfFix\r\nit\r\n")))
    words = "create --id a --task - --data @data.json --spec spec.json --deadline pending=1h30m"
    assert mam(*words.split()) == (0, "a\n", "")
    assert jobs.get("a").data == {"pr": 12, "task": "Fix\nit"}
    assert jobs.spec("a") == job_lifecycle(max_rounds=5, pending=5400)


def test_job_defaults_to_the_variable_that_exec_sets(mam, jobs, monkeypatch):
    monkeypatch.setenv("MAM_JOB_ID", jobs.create().id)
    assert mam("cancel", "--reason", "superseded") == (0, "cancelled\n", "")
    assert jobs.jobs()[0].reason == "superseded"


@pytest.mark.parametrize(
    ("goal", "way"),
    [
        ("pending", []),
        ("running", ["inject", "delivered"]),
        ("completed", ["inject", "delivered", "complete"]),
        ("error", ["fail"]),
        ("cancelled", ["cancel"]),
    ],
)
def test_set_takes_the_shortest_way_once(mam, jobs, goal, way):
    jobs.create(id="a")
    for _ in range(2):
        assert mam("status", "--job", "a", "--set", goal) == (0, f"{goal}\n", "")
    assert events(jobs, "a") == way


def test_set_changes_nothing_when_a_used_up_limit_bars_the_way(mam, jobs):
    jobs.create(job_lifecycle(max_rounds=2), "a")
    for goal in ("reviewing", "running", "reviewing"):
        assert mam("status", "--job", "a", "--set", goal).status == 0
    before = jobs.get("a")
    refused = mam("status", "--job", "a", "--set", "running")
    assert refused == (3, "", "mam-fsm: job a: no events lead from reviewing to running\n")
    assert jobs.get("a") == before
    mam("status", "--job", "a", "--set", "error", "--reason", "gave_up")
    assert jobs.get("a").reason == "gave_up"


def test_set_finds_its_way_again_when_someone_else_moves_the_job(mam, jobs, monkeypatch):
    jobs.create(id="a")
    history = Registry.history

    def raced(self, id):
        if jobs.get(id).state == "pending":
            jobs.send(id, "inject")
        return history(self, id)

    monkeypatch.setattr(Registry, "history", raced)
    assert mam("status", "--job", "a", "--set", "running") == (0, "running\n", "")
    assert events(jobs, "a") == ["inject", "delivered"]


@pytest.mark.parametrize(
    "words",
    [
        "send --job live approve",
        "send --job live inject --version 4",
        "send --job over fail",
        "cancel --job over",
        "status --job over --set completed",
    ],
)
def test_a_refused_transition_has_status_3(mam, jobs, words):
    before = [jobs.create(id="live"), jobs.cancel(jobs.create(id="over").id)]
    status, out, err = mam(*words.split())
    assert (status, out, err.count("\n")) == (3, "", 1)
    assert jobs.jobs() == before


def test_an_event_that_ends_the_job_at_its_limit_has_status_1(mam, jobs):
    jobs.create(job_lifecycle(max_rounds=1), "a")
    mam("status", "--job", "a", "--set", "reviewing")
    assert mam("send", "--job", "a", "revise")[:2] == (1, "error\n")


def test_wait_tells_a_failure_from_running_out_of_time(mam, jobs):
    jobs.create(id="a")
    assert mam("wait", "--job", "a", "--timeout", "0.05")[:2] == (124, "")
    jobs.send("a", "fail", "no_disk", "it is full")
    cause = "mam-fsm: job a ended as error (no_disk): it is full\n"
    assert mam("wait", "--job", "a") == (1, "error\n", cause)
    assert mam("status", "--job", "a") == (0, "error\n", "")


def test_status_imports_only_what_it_needs(jobs):
    jobs.create(id="a")
    code = """
        import atexit, sys
        atexit.register(lambda: print(*sys.modules))
        from mam_fsm.cli import main
        main()
    """
    with python(code, "status", "--job", "a") as process:
        state, *modules = process.stdout.read().split()
    assert state == "pending"
    heavy = "rich transitions libtmux psycopg asyncio subprocess socket hypothesis"
    ours = "mam_fsm.agents mam_fsm.delegation mam_fsm.governor mam_fsm.machine.verifier"
    assert not set(modules) & {*heavy.split(), *ours.split()}


def test_sweep_prints_what_it_settled_and_prune_keeps_live_and_recent_jobs(mam, jobs):
    with Registry(clock=lambda: time.time() - 8 * 86400) as last_week:
        last_week.create(id="old")
    jobs.cancel(jobs.create(id="recent").id)
    jobs.create(id="live")
    assert mam("sweep") == (0, "old error (timeout)\n", "")
    assert mam("sweep", "--json").out == "[]\n"
    assert mam("prune", "--json").out == '{"pruned":1}\n'
    assert [job.id for job in jobs.jobs()] == ["recent", "live"]


def test_a_running_sweep_keeps_the_mirror_true(mam, here):
    with started("--mirror", "sweep", "--every", "0.1") as sweeper:
        mam("--mirror", "create", "--id", "a", "--deadline", "pending=0.3")
        until(lambda: json.loads((here / "jobs/a.json").read_text())["status"] == "error", 60)
        assert sweeper.poll() is None
