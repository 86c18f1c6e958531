"""Three attempts at one task, and a judge's typed choice. Kill it, and run it again: it goes on."""

from typing import Literal

from stand_in import agent

from mam_fsm import Edge, Registry, Require, Spec, State, Step, run, verify

ends = [State("done", outcome="success"), State("failed", outcome="failure")]
states = [State("trying", turns=3), State("judging", turns=1), *ends]
edges = [
    Edge("trying", "tried", "judging"),
    Edge("judging", "chosen", "done"),
    Edge("*", "fail", "failed"),
]
gates = [Require("chosen", since="trying")]
BEST = Spec("best_of_three", "trying", states, edges, deadline=3600, takeovers=1, requires=gates)
STYLES = ("plain", "short", "bold")


def attempt(visit):
    prompts = {style: f"Be {style}: {visit.job.data['task']}" for style in STYLES}
    reports = visit.ask_all(dict.fromkeys(STYLES, agent), prompts)
    return Step("tried", data={"attempts": {style: reports[style].text for style in STYLES}})


def judge(visit):
    attempts = visit.job.data["attempts"]
    best = visit.ask(agent, f"Choose the best\n{attempts}", returns=Literal[STYLES])
    return Step("chosen", data={"best": attempts[best]})


HANDLERS = {"trying": attempt, "judging": judge}

if __name__ == "__main__":
    print(verify(BEST))
    job = run(Registry(), BEST, HANDLERS, id="best", data={"task": "name a library"})
    print(job.check().data["best"])
