"""The checker must be able to fail, and must not cry wolf."""

import attrs
import pytest

from mam_fsm import Governor, Policy, Registry, unattended_lifecycle
from tests.chaos import checker, planted, scenarios
from tests.chaos.scenarios import Stage
from tests.properties.owners import die


@pytest.fixture
def stage():
    with Stage.open(seed=1) as opened:
        yield opened


def test_every_check_has_a_planted_bug():
    assert {check for check, *_ in planted.BUGS.values()} == {c.__name__ for c in checker.CHECKS}


def test_same_kills_without_a_bug_show_no_violation(stage):
    scenarios.kills(stage, 10)
    assert stage.findings.violations == []
    assert stage.findings.counts["answers"] > 0


@pytest.fixture
def evidence(tmp_path):
    """Two spawns that were seen live together, and then cancelled by the messages a.0 and a.1."""
    policy = Policy(max_live=2, rate_per_min=2)
    with Registry(tmp_path) as reg:
        stored, entries = {}, []
        for number in range(2):
            candidate = {"task_id": f"t{number}", "head_sha": "a", "terminal_state": "completed"}
            id = Governor(reg, policy).evaluate(candidate).job_id
            job = reg.cancel(id, detail=f"<a.{number}>")
            stored[id] = checker.Stored(job, reg.spec(id), reg.history(id))
            live = {"state": "pending", "version": 0, "outcome": None, "now": 0, "deadline": 9}
            entries += [
                {"who": "a", "what": "allowed", "t": 1, "id": id},
                {"who": "a", "what": "told", "t": 3, "asked": 2, "id": id, **live},
            ]
    return checker.Evidence(entries=entries, stored=stored, policy=policy)


@pytest.mark.parametrize(
    ("limit", "sentence"),
    [("max_live", "2 spawned jobs were live at once"), ("rate_per_min", "within 60 s")],
)
def test_budget_is_held_to_the_last_spawn(evidence, limit, sentence):
    assert checker.violations(evidence) == []
    stricter = attrs.evolve(evidence, policy=attrs.evolve(evidence.policy, **{limit: 1}))
    [(check, said)] = checker.violations(stricter)
    assert (check, sentence in said) == ("budget_overspent", True)


def test_message_that_was_stored_and_reported_as_refused_is_caught(evidence):
    refusal = {"who": "a", "what": "refused", "t": 4, "mark": "<a.1>"}
    assert checker.violations(attrs.evolve(evidence, entries=[refusal])) == [
        ("transition_lost", "message <a.1> was refused, and is in the history")
    ]


def test_a_takeover_is_a_step_only_as_often_as_the_spec_allows(timed, clock):
    timed.create(spec := unattended_lifecycle(takeovers=2), "j")
    timed.send("j", "inject")
    for _ in range(2):
        die(timed.own("j").__enter__())
        timed.sweep()
        clock.advance(10 * spec.state("injecting").deadline)
    job = timed.cancel("j")

    def violations(spec):
        stored = {"j": checker.Stored(job, spec, timed.history("j"))}
        return checker.violations(checker.Evidence(entries=[], stored=stored, policy=Policy()))

    assert violations(spec) == []
    assert violations(unattended_lifecycle(takeovers=1)) == [
        ("transition_lost", "the history of job j does not lead to its state")
    ]
