"""A registry, plain files and replay: against a model that shares no code, and each other."""

import itertools
import random
from types import SimpleNamespace

import attrs
import pytest

from mam_fsm import Edge, Governor, Policy, Spec, State
from mam_fsm.governor.decisions import read_log
from mam_fsm.governor.replay import replay
from tests.governor.homes import OnFiles, result
from tests.sampling import long_after

TASKS = {
    f"{family}{suffix}": family
    for family in ("a", "a0", "b-1", *(f"task-{n}" for n in range(12)))
    for suffix in ("", "+1", "+1-r2")
}
STATES = ["completed"] * 4 + ["failed", "failed", "crash", "blocked", "running"]
DEADLINE = 900
SPEC = Spec(
    "work",
    initial="live",
    states=[
        State("live", deadline=DEADLINE),
        State("success", outcome="success"),
        State("failure", outcome="failure"),
        State("cancelled", outcome="cancelled"),
    ],
    edges=[
        Edge("live", "done", "success"),
        Edge("*", "fail", "failure"),
        Edge("*", "timeout", "failure"),
        Edge("*", "cancel", "cancelled"),
    ],
)


class Model:
    """Keeps every spawn, and looks at all of them for each answer."""

    def __init__(self, policy):
        self.policy = policy
        self.spawns = []
        self.since_reset = []
        self.tripped_at = None
        self.on_trial = False

    def reset(self):
        self.tripped_at, self.since_reset, self.on_trial = None, [], False

    def live(self, now):
        for spawn in self.spawns:
            if spawn.ended is None and now >= spawn.at + DEADLINE:
                spawn.ended, spawn.failed = spawn.at + DEADLINE, True
        return [spawn for spawn in self.spawns if spawn.ended is None]

    def evaluate(self, task, sha, state, now, parent=None, locked=False):
        p, spawns, live = self.policy, self.spawns, self.live(now)
        cooldown = p.circuit_cooldown
        if self.tripped_at is not None and cooldown and now >= self.tripped_at + cooldown:
            self.reset()
            self.on_trial = True
        if any(s.succeeded for s in self.since_reset) or self.tripped_at is not None:
            self.on_trial = False
        probing = self.on_trial and any(s.ended is None for s in self.since_reset)
        family = parent.family if parent else TASKS[task]
        stops = {
            "NON_TERMINAL": state == "running",
            "DEDUP_HIT": any(s.result == (task, sha, state) for s in spawns),
            "SINGLEFLIGHT_LIVE": locked or probing or len(live) >= p.max_live,
            "RATE_EXCEEDED": sum(now < s.at + 60 for s in spawns) >= p.rate_per_min
            or sum(now < s.at + 3600 for s in spawns) >= p.rate_per_hour,
            "LOOP_EXCEEDED": sum(s.result[0] == task for s in spawns) >= p.loop_per_task
            or sum(s.family == family for s in spawns) >= p.loop_per_family,
            "CIRCUIT_TRIP": self.tripped_at is not None or self.unhealthy(now),
            "OK": True,
        }
        reason = next(reason for reason, stop in stops.items() if stop)
        if reason == "CIRCUIT_TRIP" and self.tripped_at is None:
            self.tripped_at = now
        if reason == "OK":
            spawn = SimpleNamespace(result=(task, sha, state), family=family, at=now, ended=None)
            spawn.failed, spawn.succeeded = state in ("failed", "crash"), False
            spawns.append(spawn)
            self.since_reset.append(spawn)
        return reason

    def unhealthy(self, now):
        p, spawns = self.policy, self.since_reset
        window = p.circuit_window_min * 60
        fresh = [s for s in spawns if now < s.at + window]
        late = [s for s in spawns if s.ended and s.at + window <= s.ended > now - window]
        failed = [s.failed for s in fresh + late]
        last = [s.failed for s in spawns[-p.circuit_max_streak :]]
        return (
            len(fresh) >= p.circuit_max_spawn
            or (
                len(failed) >= p.circuit_min_samples
                and sum(failed) / len(failed) >= p.circuit_fail_rate
            )
            or last == [True] * p.circuit_max_streak
        )


def any_policy(rng):
    return Policy(
        max_live=rng.randint(1, 5),
        rate_per_min=rng.randint(1, 3),
        rate_per_hour=rng.randint(3, 30),
        loop_per_task=rng.randint(1, 3),
        loop_per_family=rng.randint(2, 6),
        circuit_window_min=rng.choice([1, 5, 10, 90]),
        circuit_max_spawn=rng.randint(2, 8),
        circuit_min_samples=rng.randint(1, 4),
        circuit_fail_rate=rng.choice([0.3, 0.5, 1]),
        circuit_max_streak=rng.randint(1, 4),
        circuit_cooldown=rng.choice([None, 60, 600]),
    )


def steps(rng, clock):
    for _ in range(150):
        clock.advance(rng.choice([0, 0, 0.5, 1, 29.5, 30, 59, 60, 60, 240, 300, 600, 1800]))
        task = rng.choice(list(TASKS)[: rng.choice([3, len(TASKS)])])
        yield task, rng.choice("xy"), rng.choice(STATES)


def assert_invariants(policy, answers, records, pairs):
    """What must hold whatever the model says."""
    assert records == [answer for _, answer in answers]
    allowed = [(at, answer) for at, answer in answers if answer["decision"] == "ALLOW"]
    for span, limit in [(60, policy.rate_per_min), (3600, policy.rate_per_hour)]:
        for (first, _), (last, _) in zip(allowed, allowed[limit:], strict=False):
            assert last - first >= span
    for fields, limit in [
        (["task_id"], policy.loop_per_task),
        (["family"], policy.loop_per_family),
        (["task_id", "key"], 1),
    ]:
        names = sorted([answer[field] for field in fields] for _, answer in allowed)
        assert all(len(list(same)) <= limit for _, same in itertools.groupby(names))
    assert [would.reason for _, would in pairs] == [record["reason"] for record in records]


@pytest.mark.parametrize("seed", long_after(4, range(12)))
def test_files_agree_with_the_model(tmp_path, clock, seed):
    rng, home, answers = random.Random(seed), OnFiles(tmp_path, clock), []
    home.policy = any_policy(rng)
    model = Model(home.policy)
    for task, sha, state in steps(rng, clock):
        for probe in model.spawns:
            if probe.ended is None and clock() >= probe.at + home.policy.circuit_cooldown:
                probe.ended, probe.succeeded = probe.at, not probe.failed
        if home.marker.exists() and rng.random() < 0.3:
            home.reset()
            model.reset()
        locked = rng.random() < 0.1
        answer = home.evaluate(result(task, sha, state), live_lock_present=locked)
        assert answer["reason"] == model.evaluate(task, sha, state, clock(), locked=locked)
        awaits_probe = model.on_trial and not model.since_reset
        assert home.marker.exists() == (model.tripped_at is not None or awaits_probe)
        if answer["reason"] == "OK" and not model.on_trial:
            model.spawns[-1].ended = clock()
        answers.append((clock(), answer))
    pairs = replay(read_log(home.log), home.policy)
    assert_invariants(home.policy, answers, home.records(), pairs)


@pytest.mark.parametrize("seed", long_after(4, range(12)))
def test_the_registry_agrees_with_the_model(timed, clock, seed):
    rng, answers = random.Random(seed), []
    gov = Governor(timed, any_policy(rng), spec=SPEC)
    model = Model(gov.policy)
    for task, sha, state in steps(rng, clock):
        for spawn in model.live(clock()):
            if rng.random() < 0.25:
                event = rng.choice(["done", "done", "done", "fail", "cancel"])
                timed.send(spawn.job_id, event)
                spawn.ended, spawn.failed = clock(), spawn.failed or event == "fail"
                spawn.succeeded = event == "done"
        if rng.random() < (0.02 if model.tripped_at is None else 0.3):
            gov.reset()
            model.reset()
        if rng.random() < 0.05:
            timed.prune(older_than=0)
        parent = rng.choice(model.spawns) if model.spawns and rng.random() < 0.2 else None
        candidate = result(task, sha, state, parent=parent and parent.job_id)
        foreseen = gov.check(candidate) if rng.random() < 0.2 else None
        decision = gov.evaluate(candidate)
        assert decision.reason == model.evaluate(task, sha, state, clock(), parent)
        assert foreseen is None or foreseen.path == decision.path
        if decision.reason == "OK":
            model.spawns[-1].job_id = decision.job_id
            assert len(timed.jobs(live=True)) <= gov.policy.max_live
        answers.append((clock(), decision.to_dict()))
    records = [decision.to_dict() for decision in gov.decisions()]
    assert_invariants(gov.policy, answers, records, gov.replay())


def run_side_by_side(gov, files, clock, rng):
    """Ask both the same, and end each job as files assume: at once, or a probe in a cool-down."""
    probe, probe_ends = None, None
    for task, sha, state in steps(rng, clock):
        if probe and clock() >= probe_ends:
            now, clock.now = clock(), probe_ends
            failed = probe.candidate["terminal_state"] in ("failed", "crash")
            gov.registry.send(probe.job_id, "fail" if failed else "done")
            probe, clock.now = None, now
        if files.marker.exists() and rng.random() < 0.1:
            files.reset()
            gov.reset()
        is_on_trial = any(budget.name == "circuit_probe" for budget in gov.status().budgets)
        decision = gov.evaluate(result(task, sha, state))
        files.evaluate(result(task, sha, state))
        if decision and is_on_trial:
            probe, probe_ends = decision, clock() + gov.policy.circuit_cooldown
        elif decision:
            gov.registry.send(decision.job_id, "done")


def wording(decision):
    """All of a decision but what only a job can give: its id, and its deadline as `retry_at`."""
    retry_at = None if decision.gate == "single_flight" else decision.retry_at
    return attrs.evolve(decision, job_id=None, retry_at=retry_at)


@pytest.mark.parametrize("seed", long_after(2, range(8)))
def test_a_registry_files_and_their_replays_decide_alike(timed, files, clock, seed):
    rng = random.Random(seed)
    # A probe's job counts towards `max_live`, and is a sample again if it outlasts the window.
    # Files have no job, so these limits keep both out of the comparison.
    limits = {"max_live": 2, "circuit_window_min": 15, "circuit_cooldown": rng.choice([300, 600])}
    files.policy = attrs.evolve(any_policy(rng), loop_per_family=50, **limits)
    gov = Governor(timed, files.policy, spec=SPEC)
    run_side_by_side(gov, files, clock, rng)

    in_registry = [wording(decision) for decision in gov.decisions()]
    assert any("circuit_probe" in decision.detail for decision in in_registry)
    on_files = list(replay(read_log(files.log), files.policy))
    assert [wording(was) for was, _ in on_files] == in_registry
    assert [wording(would) for _, would in on_files] == in_registry
    assert [wording(would) for _, would in gov.replay()] == in_registry
