"""Clients whose tables count turns, have children, and require a review."""

import time
from contextlib import suppress

import attrs

from mam_fsm import (
    WAIT,
    AgentError,
    Edge,
    InvalidTransition,
    Report,
    Require,
    Spec,
    SpecError,
    State,
    Step,
    run,
    serve,
)
from tests.chaos.checker import OWN_TURN
from tests.chaos.clients import Client
from tests.chaos.runners import After


def table(name, states, edges, **options):
    ends = [State("done", outcome="success"), State("failed", outcome="failure")]
    edges = [*edges, Edge("*", "fail", "failed")]
    return Spec(name, states[0].name, [*states, *ends], edges, deadline=3600, **options)


PART = table(
    "part",
    [State("working", turns=2)],
    [Edge("working", "worked", "done")],
    takeovers=2,
)
PIPELINE = table(
    "pipeline",
    [
        State("planning", turns=2),
        State("building", each=PART, most=2),
        State("reviewing", turns=2),
        State("paused", deadline=0.02),
        State("shipping"),
    ],
    [
        Edge("planning", "planned", "building"),
        Edge("building", "built", "reviewing"),
        Edge("reviewing", "accept", "shipping"),
        Edge("reviewing", "usage_limit", "paused", limit=2, otherwise="failed"),
        Edge("paused", "timeout", "reviewing"),
        Edge("shipping", "shipped", "done"),
        *(
            Edge(state, "rework", "planning", limit=2, otherwise="failed", budget="reworks")
            for state in ("building", "reviewing", "shipping")
        ),
    ],
    takeovers=5,
    requires=[Require("accept", since="planning")],
)
#: Reworked plans can be shipped with no new review, so the registry must refuse this table.
UNSOUND = attrs.evolve(
    PIPELINE, name="unsound", edges=[*PIPELINE.edges, Edge("planning", "skip", "shipping")]
)


def greedy(takeovers):
    """Its handlers ask until they are refused. With no takeover, a run reaches `worst_turns`."""
    edges = [Edge("asking", "sated", "done")]
    child = table("glutton", [State("asking", turns=1)], edges, takeovers=takeovers)
    states = [State("asking", turns=1, each=child, most=2)]
    return table(f"greedy-{takeovers}", states, edges, takeovers=takeovers)


GREEDY = (greedy(0), greedy(1))
#: More than any state here allows, of turns or of children.
APPETITE = 4


class PipelineClient(Client):
    """Each prompt names one piece of work: the job, its latest rework, and the step."""

    def actions(self):
        return {
            self.serve_pipelines: 8,
            self.serve_greedy_jobs: 4,
            self.send_back: 1,
            self.run_the_unsound_table: 1,
        }

    @property
    def handlers(self):
        return {
            "planning": self._plan,
            "building": self._build,
            "reviewing": self._review,
            "paused": WAIT,
            "shipping": lambda visit: "shipped",
        }

    def serve_pipelines(self):
        self._serve(PIPELINE, self.handlers)

    def serve_greedy_jobs(self):
        self._serve(self.dice.choice(GREEDY), {"asking": self._ask_for_too_many_children})

    def _serve(self, spec, handlers):
        live = self.ask("list", lambda: self.reg.jobs(live=True))
        if not any(job.data.get("table") == spec.name and not job.owned for job in live):
            self.ask("create", lambda: self.reg.create(spec, data={"table": spec.name}))
        serve(self.reg, spec, handlers, concurrency=1, stop=After(0.02))

    def send_back(self):
        self.look_around()
        if not self._known:
            return
        id = self.dice.choice(self._known)
        with suppress(InvalidTransition):
            self.send(lambda *a, **k: self.reg.send(id, *a, **k), "rework", data=self._new_work())

    def run_the_unsound_table(self):
        handlers = self.handlers | {"planning": lambda visit: "skip"}
        with suppress(SpecError):
            self.ask("run", lambda: run(self.reg, UNSOUND, handlers))

    def _new_work(self):
        return {"work": next(self._marks)}

    def _plan(self, visit):
        for step in ("outline", "plan"):
            visit.ask(self._agent(visit), f"{_work_of(visit)}: {step}")
        return "planned"

    def _build(self, visit):
        parts = [{"part": f"{_work_of(visit)}: part {number}"} for number in range(2)]
        visit.each(parts, {"working": self._build_a_part}, concurrency=self.dice.choice([1, 2]))
        return "built"

    def _build_a_part(self, visit):
        for step in ("code", "tests"):
            visit.ask(self._agent(visit), f"{visit.job.data['part']}: {step}")
        return "worked"

    def _review(self, visit):
        prompts = {name: f"{_work_of(visit)}: review {name}" for name in ("style", "logic")}
        reports = visit.ask_all(dict.fromkeys(prompts, self._agent(visit)), prompts, "reviewer")
        if all(report.verdict == "approve" for report in reports.values()):
            return "accept"
        return Step("rework", data=self._new_work())

    def _ask_for_too_many_children(self, visit):
        with suppress(AgentError):
            for number in range(APPETITE):
                visit.each([{"number": number}], {"asking": self._ask_too_often})
        return self._ask_too_often(visit)

    def _ask_too_often(self, visit):
        with suppress(AgentError):
            for _ in range(APPETITE):
                visit.ask(self._agent(visit), next(self._marks))
        return "sated"

    def _agent(self, visit):
        def agent(turn):
            # After a death, a paragraph about the interruption comes before the prompt.
            answer = self.note_turn(turn, turn.prompt.splitlines()[-1], visit.job.version)
            time.sleep(self.dice.uniform(0, 0.005))
            return Report(self._verdict(turn), answer)

        return agent

    def _verdict(self, turn):
        if turn.role == "worker":
            return "done"
        match self.dice.randrange(8):
            case 0:
                raise AgentError("usage_limit", "Planned.")
            case 1:
                return "revise"
            case 2 | 3:
                with suppress(InvalidTransition):
                    self.reg.send(turn.job_id, "accept", detail=OWN_TURN)
        return "approve"


def _work_of(visit):
    return f"{visit.job.id} {visit.job.data.get('work', 'as first asked')}"
