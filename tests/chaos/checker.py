"""Holding what the clients were told against what the registry has in the end.

Each check is a function of the `Evidence`, and yields a sentence for each violation. None relies on
the library's own counters, nor on how it finds an owner dead.
"""

import math
import re
from collections import Counter, defaultdict
from datetime import timedelta
from functools import cache, cached_property
from itertools import accumulate, combinations, pairwise

import attrs

from mam_fsm import Job, Limits, Policy, Spec, Transition, verify
from tests.invariant.checker import Broken, Checker
from tests.properties.families import broken_family_rules

#: Stored times are floats, and are read back to the microsecond.
ROUNDING = 1e-5
_AT_ONCE = timedelta(seconds=ROUNDING)
#: The detail of an event that an agent sends to its own job.
OWN_TURN = "sent inside its own turn"


@attrs.frozen
class Stored:
    job: Job
    spec: Spec
    history: list[Transition]


@attrs.frozen(kw_only=True, slots=False)
class Evidence:
    #: Every diary's entries, in order of time.
    entries: list[dict]
    #: Every job, read after all the deadlines have passed.
    stored: dict[str, Stored]
    policy: Policy
    limits: Limits = attrs.Factory(Limits)
    #: None where owners hold kernel locks.
    lease: float | None = None
    #: False if the registry's clock jumped, so that its times do not measure a rate.
    steady_clock: bool = True
    #: The texts of the agents' reports in the jobs' logs. A turn with such a report has finished.
    reports: frozenset[str] = frozenset()
    #: Watches the user's repository, if the jobs have worktrees.
    repository: Checker | None = None

    def all(self, what):
        return self._by_kind[what]

    @cached_property
    def _by_kind(self):
        return _grouped(self.entries, "what")

    @cached_property
    def owners(self):
        """For each job, the `owns` and `releases` entries about it, in order."""
        return _grouped([e for e in self.entries if e["what"] in ("owns", "releases")], "id")

    @cached_property
    def steps(self):
        return [step for stored in self.stored.values() for step in stored.history]

    @cached_property
    def marks(self):
        """How often each message is in the history."""
        return Counter(mark for step in self.steps for mark in _marks(step))

    @cached_property
    def turns_and_bounds(self):
        """For each counted job, the turns that it and its children began, and `worst_turns`."""
        began = Counter()
        for turn in self.all("turn"):
            id = turn["id"]
            while id in self.stored:
                began[id] += 1
                id = self.stored[id].job.parent
        bounds = {id: _proof(self.stored[id].spec).worst_turns for id in began}
        return {id: (began[id], bound) for id, bound in bounds.items() if bound is not None}


def live_past_its_bound(evidence):
    deaths = {entry["victim"]: entry["t"] for entry in evidence.all("killed")}
    for told in evidence.all("told"):
        if told["outcome"]:
            continue
        if told["now"] is not None and told["now"] > told["deadline"] + ROUNDING:
            yield f"{_said(told)}, {told['now'] - told['deadline']:.3f} s after its deadline"
        last = evidence.owners[told["id"]][-1:]
        if last and last[0]["what"] == "owns" and last[0]["who"] in deaths:
            # A renewal that was on its way at the death may still be applied.
            late = told["asked"] - deaths[last[0]["who"]] - 1.5 * (evidence.lease or 0)
            if late > 0:
                yield f"{_said(told)}, {late:.3f} s after its owner's death should have shown"

    for id, stored in evidence.stored.items():
        job, spec = stored.job, stored.spec
        if job.outcome is None:
            yield f"job {id} never ended: it is {job.state}"
        times = [job.created_at, *(step.at for step in stored.history)]
        before = [None, *stored.history]
        for last, step, (start, end) in zip(before, stored.history, pairwise(times), strict=False):
            # After a takeover the state's clock starts with the next owner, whenever that comes.
            deadline = None if last and _is_takeover(spec, last) else spec.state(step.src).deadline
            if deadline and (end - start).total_seconds() > deadline + ROUNDING:
                yield f"job {id} was {step.src} for {end - start}, past that state's deadline"


def outlasted_its_worst_case(evidence):
    for id, stored in evidence.stored.items():
        lived = stored.job.entered_at - stored.job.created_at
        worst_case = _proof(stored.spec).worst_case  # None for a spec that is not safe
        if worst_case is not None and lived.total_seconds() > worst_case + ROUNDING:
            yield f"job {id} lived for {lived}, past its worst case"


def transition_lost(evidence):
    """Also its opposites: one that was stored twice, or stored and reported as refused."""
    for told in evidence.all("told"):
        stored = evidence.stored.get(told["id"])
        if stored is None or told["version"] > len(stored.history):
            yield f"{_said(told)}, and the registry has no such version"
        elif told["version"]:
            step = stored.history[told["version"] - 1]
            if step.dst != told["state"] or ("mark" in told and told["mark"] not in _marks(step)):
                yield f"{_said(told)}, and the registry has another transition there: {step}"
    for entry in evidence.all("owns") + evidence.all("allowed"):
        if entry["id"] not in evidence.stored:
            yield f"{entry['who']} was given job {entry['id']}, which the registry does not have"
    for entry in evidence.all("inherited"):
        stored = evidence.stored.get(entry["id"])
        if stored is None or len(stored.history) < entry["steps"]:
            yield f"job {entry['id']} of an older release has lost steps, or is gone"
    for entry in evidence.all("refused"):
        if evidence.marks[entry["mark"]]:
            yield f"message {entry['mark']} was refused, and is in the history"
    for mark, count in evidence.marks.items():
        if count > 1:
            yield f"message {mark} is in the history {count} times"
    for id, stored in evidence.stored.items():
        if not _replays(stored):
            yield f"the history of job {id} does not lead to its state"


def terminal_state_changed(evidence):
    for told in evidence.all("told"):
        if told["outcome"] and (stored := evidence.stored.get(told["id"])):
            job = stored.job
            if any(told[name] != getattr(job, name) for name in ("state", "reason", "version")):
                yield f"{_said(told)}, and now it is {job.state} ({job.reason}) at {job.version}"
    for id, stored in evidence.stored.items():
        if any(step.outcome for step in stored.history[:-1]):
            yield f"the history of job {id} goes on after its end"


def two_owners(evidence):
    """A lost scope takes its job with it, and a takeover is a step, so it makes a new version."""
    for id, entries in evidence.owners.items():
        holder = None
        for entry in entries:
            if entry["what"] == "owns" and holder:
                yield f"{entry['who']} got job {id}, which {holder} had not released"
            holder = entry["who"] if entry["what"] == "owns" else None
    for (id, version), count in Counter(
        (entry["id"], entry["version"]) for entry in evidence.all("handles")
    ).items():
        if count > 1:
            yield f"{count} handlers were started for job {id} at version {version}"


def step_outside_its_visit(evidence):
    for step in evidence.steps:
        decided = re.fullmatch(r"decided at version (\d+)", step.detail or "")
        if decided and int(decided[1]) != step.version - 1:
            yield f"a step that was {step.detail} made version {step.version} of {step.job_id}"


def wait_had_an_owner(evidence):
    """A job in a `WAIT` is nobody's, so a death cannot harm it."""
    for step in evidence.steps:
        if (step.src, step.reason) == ("backoff", "owner_lost"):
            yield f"job {step.job_id} lost an owner while it was waiting"


def prompt_sent_twice(evidence):
    """These jobs have one round, so their task reaches a pane once."""
    for id, count in Counter(entry["id"] for entry in evidence.all("prompted")).items():
        if count > 1:
            yield f"the prompt of job {id} reached its pane {count} times"


def family_broken(evidence):
    jobs = {id: stored.job for id, stored in evidence.stored.items()}
    yield from broken_family_rules(jobs, {id: s.history for id, s in evidence.stored.items()})
    ended = {told["id"]: told["t"] for told in reversed(evidence.all("told")) if told["outcome"]}
    for told in evidence.all("told"):
        parent = getattr(jobs.get(told["id"]), "parent", None)
        if not told["outcome"] and told["asked"] > ended.get(parent, math.inf):
            yield f"{_said(told)}, after its parent had been seen to end"
    # On PostgreSQL a child can take a step while its parent's end is still being committed.
    for job in jobs.values() if evidence.lease is None else ():
        if (parent := jobs.get(job.parent)) and job.entered_at - parent.entered_at > _AT_ONCE:
            yield f"job {job.id} ended {job.entered_at - parent.entered_at} after its parent"


def limit_overspent(evidence):
    limit, turns = evidence.limits.turns_per_day, len(evidence.all("turn"))
    if limit is not None and turns > limit:
        yield f"agents had {turns} turns, and turns_per_day is {limit}"


def turn_paid_twice(evidence):
    """No handler here asks for one piece of work twice, except by being resumed."""
    named = [turn for turn in evidence.all("turn") if "work" in turn]
    for work, turns in _grouped(named, "work").items():
        for finished, later in combinations(turns, 2):
            # An owner that has lost its lease can be slow to start a turn that was admitted before.
            was_admitted_before = later["id"] == finished["id"] and (
                later["version"] < finished["version"]
            )
            if finished["answer"] in evidence.reports and not was_admitted_before:
                yield f"{later['who']} paid for {work!r}, which {finished['who']} had finished"


def too_many_turns(evidence):
    for id, (turns, bound) in evidence.turns_and_bounds.items():
        if turns > bound:
            yield f"job {id} and its children began {turns} turns, and worst_turns is {bound}"


def required_event_skipped(evidence):
    """An event does not count if the job's own turn sent it, or a fault, which has a reason."""
    for id, stored in evidence.stored.items():
        for require in stored.spec.requires if stored.job.outcome == "success" else ():
            is_met = False
            for step in stored.history:
                if step.dst == require.since and not _is_takeover(stored.spec, step):
                    is_met = False
                elif step.event == require.event and not step.reason and step.detail != OWN_TURN:
                    is_met = True
            if not is_met:
                yield f"job {id} succeeded without {require}"


def invariant_broken(evidence):
    """Each success passes in a fresh clone, no work is lost, and the checkout is untouched."""
    if evidence.repository:
        keys = ("id", "state", "outcome", "needs", "data")
        jobs = [{key: getattr(each.job, key) for key in keys} for each in evidence.stored.values()]
        try:
            evidence.repository.check(jobs, [entry["text"] for entry in evidence.all("made")])
        except Broken as broken:
            yield str(broken)


def budget_overspent(evidence):
    spawned = [stored.job for stored in evidence.stored.values() if "head_sha" in stored.job.data]
    spawns = [(job.created_at.timestamp(), job.data) for job in spawned]
    yield from _overspent(evidence.policy, spawns, evidence.steady_clock, "in the registry")
    spawns = [(entry["at"], entry["candidate"]) for entry in evidence.all("allowed on files")]
    yield from _overspent(evidence.policy, spawns, True, "on files")

    # A job was surely live from the first answer that showed it to the last question that did.
    ids, sightings = {job.id for job in spawned}, defaultdict(list)
    for entry in evidence.all("allowed") + evidence.all("told"):
        if entry["id"] in ids and not entry.get("outcome"):
            sightings[entry["id"]].append(entry)
    changes = []
    for seen in sightings.values():
        start, end = min(e["t"] for e in seen), max(e.get("asked", 0) for e in seen)
        if start < end:
            changes += [(start, 1), (end, -1)]
    most = max(accumulate(change for _, change in sorted(changes)), default=0)
    if most > evidence.policy.max_live:
        yield f"{most} spawned jobs were live at once, and max_live is {evidence.policy.max_live}"


def living_owner_lost(evidence):
    """With kernel locks, no stop, clock or namespace may make a living owner look dead."""
    if evidence.lease is not None:
        return
    inside = {}
    for entry in evidence.entries:
        if entry["what"] in ("owns", "leaves"):
            inside[entry["who"]] = entry["id"] if entry["what"] == "owns" else None
        elif entry.get("reason") == "owner_lost":
            for who, id in inside.items():
                if id == entry["id"] and _lived_past(evidence, who, entry["t"]):
                    yield f"{_said(entry)}, while {who} was alive and owned it"


CHECKS = (
    live_past_its_bound,
    transition_lost,
    terminal_state_changed,
    two_owners,
    budget_overspent,
    living_owner_lost,
    outlasted_its_worst_case,
    step_outside_its_visit,
    wait_had_an_owner,
    prompt_sent_twice,
    family_broken,
    limit_overspent,
    turn_paid_twice,
    too_many_turns,
    required_event_skipped,
    invariant_broken,
)


def violations(evidence):
    """Return the name of the check and its sentence, for each violation."""
    return [(check.__name__, sentence) for check in CHECKS for sentence in check(evidence)]


def _overspent(policy, spawns, steady_clock, where):
    tasks = [candidate["task_id"] for _, candidate in spawns]
    budgets = {
        "result": (1, [f"{c['task_id']} at {c['head_sha']}" for _, c in spawns]),
        "task": (policy.loop_per_task, tasks),
        "family": (policy.loop_per_family, [task.partition("+")[0] for task in tasks]),
    }
    for kind, (limit, names) in budgets.items():
        for name, count in Counter(names).items():
            if count > limit:
                yield f"the {kind} {name} had {count} spawns {where}, and may have {limit}"

    times = sorted(at for at, _ in spawns) if steady_clock else []
    for window, limit in ((60, policy.rate_per_min), (3600, policy.rate_per_hour)):
        spans = (last - first for first, last in zip(times, times[limit:], strict=False))
        if min(spans, default=window) < window - ROUNDING:
            yield f"more than {limit} spawns {where} fell within {window} s"


def _is_takeover(spec, step):
    return step.event == "owner_lost" and "owner_lost" not in spec.events(step.src)


def _replays(stored):
    at, takeovers_left = stored.spec.start(), stored.spec.takeovers
    for version, step in enumerate(stored.history, 1):
        if (step.version, step.src) != (version, at.state):
            return False
        if takeovers_left and _is_takeover(stored.spec, step):
            takeovers_left -= 1
        elif step.event in stored.spec.events(at.state):
            at = stored.spec.step(at, step.event)
        else:
            return False
        if step.dst != at.state:
            return False
    return (at.state, len(stored.history)) == (stored.job.state, stored.job.version)


def _lived_past(evidence, who, moment):
    return any(entry["who"] == who and entry["t"] >= moment for entry in evidence.entries)


@cache
def _proof(spec):
    return verify(spec)


def _marks(step):
    return re.findall(r"<[\w-]+\.\d+>", step.detail or "")


def _said(told):
    return "a {call} told {who} that job {id} was {state} at version {version}".format_map(told)


def _grouped(entries, key):
    groups = defaultdict(list)
    for entry in entries:
        groups[entry[key]].append(entry)
    return groups
