"""A typed plan, a person's approval, a child for each section, and a join. It survives a kill.

Run it, and then in another terminal: mam-fsm send approve --job research
"""

from stand_in import agent

from mam_fsm import WAIT, Edge, Registry, Require, Spec, State, Step, run, verify

ENDS = [State("done", outcome="success"), State("failed", outcome="failure")]
FAULTS = [Edge("*", "timeout", "failed"), Edge("*", "fail", "failed")]

states = [State("writing", turns=1), *ENDS]
edges = [Edge("writing", "written", "done"), *FAULTS]
SECTION = Spec("section", "writing", states, edges, deadline=1800, takeovers=1)

states = [
    State("planning", deadline=600, turns=1),
    State("approval"),
    State("researching", each=SECTION, most=5, turns=1),
    *ENDS,
]
edges = [
    Edge("planning", "planned", "approval"),
    Edge("approval", "approve", "researching"),
    Edge("approval", "replan", "planning", limit=2, otherwise="failed"),
    Edge("researching", "joined", "done"),
    *FAULTS,
]
gates = [Require("approve", since="planning")]
RESEARCH = Spec("research", "planning", states, edges, deadline=86400, takeovers=2, requires=gates)


def plan(visit):
    wish = visit.entered_by.detail if visit.entered_by else None
    prompt = f"Plan up to 5 sections on {visit.job.data['topic']}\n{wish or ''}"
    return Step("planned", data={"plan": visit.ask(agent, prompt, returns=list[str])})


def write(visit):
    report = visit.ask(agent, f"Write {visit.job.data['heading']}")
    return Step("written", data={"text": report.text})


def research(visit):
    sections = visit.each([{"heading": h} for h in visit.job.data["plan"]], {"writing": write})
    texts = " ".join(section.check().data["text"] for section in sections)
    return Step("joined", data={"report": visit.ask(agent, f"Join {texts}").text})


HANDLERS = {"planning": plan, "approval": WAIT, "researching": research}

if __name__ == "__main__":
    print(verify(RESEARCH), flush=True)
    job = run(Registry(), RESEARCH, HANDLERS, id="research", data={"topic": "state machines"})
    print(job.check().data["report"])
