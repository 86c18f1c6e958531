"""The command gives the three proofs, and cannot be used to go round a required event."""

import sys

import orjson
import pytest

from mam_fsm import JobFailed, job_lifecycle
from mam_fsm.launch.spawn import run_spawn
from tests.machine.test_turns_and_requires import FIX_AS_TOML

HOTFIX = 'edges = [{ src = "coding", event = "hotfix", dst = "done" },'


def test_verify_gives_the_three_proofs(mam, here):
    (here / "fix.toml").write_text(FIX_AS_TOML)
    assert mam("verify", "fix.toml") == (
        0,
        "fix is safe: every run ends within 2h (7,200 s).\n"
        "Every run starts at most 16 turns.\n"
        "Every run succeeds only with approve since it last entered coding.\n"
        "Longest run: its owner dies, and no other takes it before the deadline.\n",
        "",
    )
    proof = orjson.loads(mam("verify", "fix.toml", "--json").out)
    assert (proof["worst_turns"], proof["exact"]) == (16, True)
    assert proof["requires"] == [{"event": "approve", "since": "coding"}]


def test_verify_gives_the_way_round_a_check(mam, here):
    (here / "fix.toml").write_text(FIX_AS_TOML.replace("edges = [", HOTFIX))
    status, out, _ = mam("verify", "fix.toml")
    assert (status, "skipped_check: " in out, "To get there: hotfix" in out) == (1, True, True)
    proof = orjson.loads(mam("verify", "fix.toml", "--json").out)
    assert (proof["worst_turns"], proof["violations"][0]["trace"]) == (None, ["hotfix"])


def test_verify_names_a_misspelt_requirement(mam, here):
    (here / "fix.toml").write_text(FIX_AS_TOML.replace('"approve", since', '"aprove", since'))
    status, _, err = mam("verify", "fix.toml")
    assert (status, 'did you mean "approve"' in err) == (2, True)


def test_status_set_sends_no_required_event_and_send_does(mam, jobs):
    jobs.create(job_lifecycle(checked=True), id="j")
    refused = mam("status", "j", "--set", "completed")
    assert refused.status != 0
    assert 'without "approve", which its spec requires' in refused.err
    assert jobs.get("j").version == 0
    assert mam("status", "j", "--set", "reviewing").status == 0
    assert mam("status", "j", "--set", "completed").status != 0
    assert mam("send", "approve", "-j", "j").status == 0
    assert jobs.get("j").state == "completed"


def test_a_spawn_that_only_exits_0_has_passed_no_check(jobs):
    run_spawn(jobs, jobs.create(job_lifecycle(), id="plain").id, [sys.executable, "-c", ""], {})
    assert jobs.get("plain").state == "completed"
    jobs.create(job_lifecycle(checked=True), id="checked")
    with pytest.raises(JobFailed):
        run_spawn(jobs, "checked", [sys.executable, "-c", ""], {})
    assert "approve" not in [step.event for step in jobs.history("checked")]
