"""A table that adds planning and a person's approval, and the handlers that `run` calls.

python examples/plan_and_approve.py
"""

import tempfile
from typing import Literal

from mam_fsm import Edge, Registry, Report, Spec, State, Step, Turn, Visit, run, verify

PLANNED = Spec(
    "planned",
    initial="planning",
    states=[
        State("planning", deadline=600),
        State("awaiting_approval", deadline=8 * 3600),  # a person may be asleep, but not for ever
        State("running", deadline=3600),
        State("completed", outcome="success"),
        State("error", outcome="failure"),
        State("cancelled", outcome="cancelled"),
    ],
    edges=[
        Edge("planning", "planned", "awaiting_approval"),
        Edge("awaiting_approval", "approve", "running"),
        Edge("awaiting_approval", "replan", "planning", limit=2, otherwise="error"),
        Edge("running", "complete", "completed"),
        Edge("*", "timeout", "error"),
        Edge("*", "fail", "error"),
        Edge("*", "cancel", "cancelled"),
    ],
)


def agent(turn: Turn) -> Report:
    """Stands in for a HeadlessAgent or a TmuxAgent."""
    if turn.prompt.startswith("Plan"):
        return Report("done", f"Draft {turn.round}: add the column, then backfill it.")
    return Report("done", "Migrated 1,204 rows.")


def plan(visit: Visit) -> Step:
    feedback = visit.entered_by.detail if visit.entered_by else ""
    report = visit.ask(agent, f"Plan this: {visit.job.data['task']}\n{feedback}")
    return Step("planned", data={"plan": report.text})


def ask_the_person(visit: Visit) -> Literal["approve"] | Step:
    answer = input(f"{visit.job.data['plan']}\nType yes, or what to change: ")
    return "approve" if answer == "yes" else Step("replan", detail=answer)


def carry_out(visit: Visit) -> Step:
    report = visit.ask(agent, f"Carry out this plan: {visit.job.data['plan']}")
    return Step("complete", data={"result": report.text})


HANDLERS = {"planning": plan, "awaiting_approval": ask_the_person, "running": carry_out}

if __name__ == "__main__":
    print(f"Every such job ends within {verify(PLANNED).worst_case} s.")
    with tempfile.TemporaryDirectory() as folder, Registry(folder) as reg:
        done = run(reg, PLANNED, HANDLERS, data={"task": "Add an email column"}).check()
        print(f"{done.state}: {done.data['result']}")
