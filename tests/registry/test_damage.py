"""Rows that were damaged in the database."""

import pytest

from mam_fsm import RegistryError, WaitTimeout, job_lifecycle
from mam_fsm.registry import changes
from tests.registry.support import damage, said, stored


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("data = '{'", r"its data is not JSON \(.+\)"),
        ("data = '[]'", "its data is not a JSON object"),
        ("created_at = 1e300", r"one of its times is not a time \(.+\)"),
        ("deadline_at = NULL", "it is live and has no deadline"),
        ("edges_used = '7'", ".*used.*"),
    ],
)
def test_sending_to_a_damaged_job_names_the_job_and_the_damage(timed, change, cause):
    timed.create(id="j")
    damage(timed, change)
    with pytest.raises(RegistryError, match=f"^job j is damaged in the registry: {cause}$"):
        timed.send("j", "inject")


def test_an_overdue_job_in_a_state_that_its_spec_lacks_is_named(timed):
    timed.create(id="j")
    damage(timed, "deadline_at = 0, state = 'x'")
    assert said(RegistryError, lambda: timed.get("j")).endswith("its spec has no state 'x'")


def test_claim_passes_over_a_damaged_job_and_logs_it(timed, caplog):
    timed.create(id="j")
    damage(timed, "data = '[]'")
    said(WaitTimeout, timed.claim(0).__enter__)
    assert [message[:16] for message in caplog.messages] == ["job j is damaged"]


def test_settling_inside_a_transaction_takes_every_due_job_and_passes_over_damage(
    timed, clock, caplog
):
    for id in ("j", "due"):
        timed.create(id=id)
    timed.create(job_lifecycle(pending=300.5), "later")
    damage(timed, "deadline_at = 0, state = 'x'")
    clock.advance(300)
    timed.core.write(changes.settle_all)
    assert [stored(timed, id).state for id in ("due", "later")] == ["error", "pending"]
    assert [message[:16] for message in caplog.messages] == ["job j is damaged"]
