"""Real processes that race for a budget, or are killed while they spend it."""

import itertools
import json
import signal

import pytest

from mam_fsm import Governor
from mam_fsm.governor.decisions import read_log
from tests.governor.homes import OnFiles, only, result
from tests.support import python

# One interpreter forks them all, which costs far less than starting each.
PRELUDE = """
import json, os, signal, sys
from mam_fsm import Governor, Policy, Registry, evaluate_spawn
from mam_fsm.registry.stored_specs import admit
from mam_fsm.specs import GATES

admit(None), GATES.step(GATES.start(), "pass")  # slow the first time, so before any fork
kind, where, policy = sys.argv[1], sys.argv[2], Policy(**json.loads(sys.argv[3]))

if where.startswith("postgres"):
    import mam_fsm.registry.postgres.store  # slow too

def connect(where):
    if kind == "files":
        return lambda c: evaluate_spawn(c, counters_path=where, policy=policy, now=1.8e9)["reason"]
    gov = Governor(Registry(where, clock=lambda: 1.8e9), policy)
    return lambda c: gov.evaluate(c).reason

def result(task):
    return {"task_id": task, "head_sha": "cafe", "terminal_state": "completed"}
"""

RACE = """
gate, opener = os.pipe()
for n in range(16):
    if not os.fork():
        os.close(opener)
        ask = connect(where)
        os.read(gate, 1)
        os.write(1, f"{ask(result(sys.argv[4].format(n)))}\\n".encode())
        os._exit(0)
os.close(opener)
assert not any(os.wait()[1] for _ in range(16))
"""

# The nth child is killed at the nth call that leaves Python for a file or the database.
KILLS = """
EFFECTS = "open write flush fsync replace close flock execute commit wait".split()

def kill_at(nth):
    def profile(frame, event, function):
        nonlocal nth
        name = function.__name__ if event == "c_return" else frame.f_code.co_name
        if event in ("c_return", "return") and name in EFFECTS:
            nth -= 1
            if nth == 0:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(profile)

assert connect(where)(result("warm")) == "OK"
for nth in range(1, 1000):
    if not os.fork():
        ask = connect(where)
        ask(result("warm"))
        kill_at(nth)
        reason = ask(result(f"t{nth}"))
        sys.setprofile(None)
        os._exit(reason != "OK")
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print(f"t{nth}", status)
    if status >= 0:
        break
"""


def run(code, home, location, *args):
    kind, where = ("files", home.counters) if isinstance(home, OnFiles) else ("registry", location)
    with python(PRELUDE + code, kind, where, json.dumps(home.policy.to_dict()), *args) as process:
        lines = process.stdout.read().splitlines()
        assert process.wait() == 0
    return lines


@pytest.mark.parametrize(
    ("limit", "task", "reason", "admitted"),
    [
        ("rate_per_hour", "t{}", "RATE_EXCEEDED", 5),
        ("loop_per_family", "t+{}", "LOOP_EXCEEDED", 5),
        ("rate_per_hour", "same", "DEDUP_HIT", 1),
    ],
)
def test_16_racing_processes_admit_exactly_the_limit(home, location, limit, task, reason, admitted):
    home.policy = only(**{limit: 5})
    expected = ["OK"] * admitted + [reason] * (16 - admitted)
    assert sorted(run(RACE, home, location, task)) == sorted(expected)
    assert [record["reason"] for record in home.records()] == expected


def test_a_kill_at_any_point_may_waste_a_spawn_but_grants_none_uncounted(home, location):
    home.policy = only()
    ends = dict(line.split() for line in run(KILLS, home, location))
    *killed, survivor = ends
    assert {ends[task] for task in killed} == {str(-signal.SIGKILL)}
    assert ends[survivor] == "0"

    if isinstance(home, OnFiles):
        logged = {r["task_id"] for r in read_log(home.log) if r["decision"] == "ALLOW"}
    else:
        logged = {d.task_id for d in Governor(home.reg).decisions() if d.decision == "ALLOW"}
        assert logged == {job.data["task_id"] for job in home.reg.jobs()}
    again = {task: home.evaluate(result(task))["reason"] for task in ends}
    counted = {task for task in ends if again[task] == "DEDUP_HIT"}
    # Early kills leave nothing and late ones a whole count, so the kills crossed the commit.
    assert [reason for reason, _ in itertools.groupby(again.values())] == ["OK", "DEDUP_HIT"]
    assert survivor in logged
    assert counted >= logged - {"warm"}
    assert isinstance(home, OnFiles) or counted == logged - {"warm"}
