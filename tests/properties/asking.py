"""A handler that asks several agents and meets trouble, and the check of what its turns cost.

Every visit follows one script. Each answer's text is unique, so it shows which turn gave it.
"""

import itertools
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from hypothesis import strategies as st

from mam_fsm import AgentError, InvalidTransition, Report
from mam_fsm.agents.turn import VERDICTS, BaseAgent
from mam_fsm.testing.fakes import pass_deadline
from tests.properties.owners import die

#: Each strikes in the turn with its number, or after the last. "die early" is during a delivery.
_KINDS = st.sampled_from(["die", "die", "pause", "die early", "move", "clock", "fault"])
TROUBLES = st.lists(st.tuples(_KINDS, st.sampled_from([1, 0, 2, 3, 5, 8])), min_size=4, max_size=7)
#: The reasons with which the library cuts a handler short.
CUTS = ("owner_lost", "usage_limit")


def scripts():
    """Stages, each of agents that are asked at once, by `ask_all` or from threads."""
    stage = st.tuples(
        st.lists(st.sampled_from(["pane", "a", "b"]), min_size=1, unique=True),
        st.sampled_from(["Plan", "Code"]),
        st.sampled_from(["worker", "reviewer"]),
        st.booleans(),
    )
    return st.lists(stage, min_size=2, max_size=4)


class Call:
    """One call of the handler, and what happened in it. A request is an agent, prompt and role."""

    def __init__(self, visit, trouble, turn_number):
        self.visit, self.job = visit, visit.job
        self.trouble, self.turn_number, self.turns_begun = trouble, turn_number, 0
        self.is_dead = self.has_returned = False
        #: How often each request reached its agent.
        self.asked = Counter()
        #: The requests that were pasted into the pane, and those that a death left there.
        self.pasted, self.in_pane = [], set()
        #: The text of each answer that the handler got, by stage and agent.
        self.got = {}


class Actor(BaseAgent):
    """The agents "a" and "b" have one label. The agent "pane" has an address, and outlives us."""

    def __init__(self, name, prompt, witness, call):
        self.name, self._prompt, self._witness, self._call = name, prompt, witness, call

    def address(self):
        return f"pane of {self._call.job.id}" if self.name == "pane" else None

    def deliver(self, turn):
        call, request = self._call, (self.name, self._prompt, turn.role)
        is_picked_up = self.address() and turn.resumes == "takeover" and "report" in turn.saved
        turn.job.save({"report": "report.md"})
        with self._witness.lock:
            call.asked[request] += 1
            self._is_struck = call.turns_begun == call.turn_number
            call.turns_begun += 1
            if self.address():
                call.in_pane.add(request)
                if not is_picked_up:
                    call.pasted.append(request)
        if self._is_struck and call.trouble == "die early":
            self._witness.strike(call)
        return Path("report.md")

    def collect(self, turn):
        call, request = self._call, (self.name, self._prompt, turn.role)
        try:
            if self._is_struck:
                self._witness.strike(call)
        finally:
            with self._witness.lock:
                if not call.is_dead:
                    call.in_pane.discard(request)
        text = f"answer {next(self._witness.numbers)}"
        self._witness.answers[text] = (call, request)
        return Report(VERDICTS[turn.role][0], text)


class Witness:
    def __init__(self, reg, clock, script):
        self.reg, self.clock, self.script = reg, clock, script
        self.requests = Counter((a, prompt, role) for at, prompt, role, _ in script for a in at)
        self.calls, self.answers = [], {}
        self.numbers, self.lock = itertools.count(), threading.Lock()

    def handle(self, visit, trouble, n):
        self.calls.append(call := Call(visit, trouble, n % (self.requests.total() + 1)))
        try:
            for number, stage in enumerate(self.script):
                reports = self.ask(call, *stage)
                if call.is_dead:  # a dead process would have got no answer
                    return None
                call.got |= {(number, name): report.text for name, report in reports.items()}
            self.strike(call)
            return "again"
        finally:
            call.has_returned = True

    def has_returned(self, visit):
        return any(call.visit is visit and call.has_returned for call in self.calls)

    def ask(self, call, names, prompt, role, in_threads):
        agents = {name: Actor(name, prompt, self, call) for name in names}
        if not in_threads:
            return call.visit.ask_all(agents, prompt, role)
        with ThreadPoolExecutor() as pool:
            reports = pool.map(lambda agent: call.visit.ask(agent, prompt, role), agents.values())
            return dict(zip(agents, reports, strict=True))

    def strike(self, call):
        trouble, call.trouble = call.trouble, None
        if trouble in ("pause", "fault"):
            raise AgentError("usage_limit" if trouble == "pause" else "agent_exited", "Planned.")
        with self.lock, suppress(InvalidTransition):
            if trouble == "move":
                self.reg.send(call.job.id, "again")
            elif trouble == "clock":
                pass_deadline(self.clock, call.job)
            elif trouble:
                call.is_dead = True
                die(call.visit._state)
            self.reg.get(call.job.id)

    def resumes(self, later, earlier):
        """Say, from the history alone, whether one call of the handler resumes another."""
        old, new = earlier.job, later.job
        steps = self.reg.history(new.id)[old.version : new.version]
        if (old.id, old.state) != (new.id, new.state) or not steps:
            return False
        return all(
            s.reason in CUTS or (s.reason == "timeout" and s.src != new.state) for s in steps
        )

    def check(self):
        """Assert the three rules, and return how often each had something to hold."""
        seen, finished = Counter(), defaultdict(Counter)
        for job in self.reg.jobs():
            for entry in self.reg.log(job.id):
                if entry.kind == "report":
                    call, request = self.answers[entry.text]
                    finished[call][request] += 1

        for number, call in enumerate(self.calls):
            before = [old for old in self.calls[:number] if old.job.id == call.job.id]
            resumed = [old for old in before if self.resumes(call, old)]

            assert len(set(call.got.values())) == len(call.got), "one answer was given twice"
            for (stage, name), text in call.got.items():
                source, request = self.answers[text]
                assert request == (name, *self.script[stage][1:3]), "another request's answer"
                assert source in (call, *resumed), "an answer from before another's step"
                seen["reused"] += source is not call
                seen["asked anew"] += (
                    any((stage, name) in old.got for old in before) and not resumed
                )

            unpaid = self.requests - sum((finished[old] for old in resumed), Counter())
            assert call.asked <= unpaid, "a finished turn was asked again"
            for old in resumed:
                for place in old.got.keys() & call.got.keys():
                    assert call.got[place] == old.got[place], "a finished turn was asked again"

            waiting = set()
            for old in resumed:
                waiting = (waiting - old.asked.keys()) | old.in_pane
            for request in waiting & call.asked.keys():
                assert call.pasted.count(request) < call.asked[request], "a prompt was sent twice"
                seen["picked up"] += 1
        return seen
