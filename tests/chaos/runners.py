"""Clients that let the table run their jobs: with takeovers, waits, families, limits and panes."""

import time
from contextlib import suppress

from mam_fsm import (
    WAIT,
    AgentError,
    Edge,
    Group,
    InvalidTransition,
    JobOwned,
    Report,
    Spec,
    State,
    Step,
    TmuxAgent,
    delegate,
    run,
    serve,
    unattended_lifecycle,
)
from tests.chaos.clients import Client, Planned


def relay(deadline):
    """Work that is taken over when its owner dies, and that backs off after an exception."""
    return Spec(
        "relay",
        initial="working",
        deadline=deadline,
        takeovers=2,
        states=[
            State("working"),
            State("checking"),
            State("backoff", deadline=0.02),
            State("done", outcome="success"),
            State("failed", outcome="failure"),
            State("cancelled", outcome="cancelled"),
        ],
        groups=[Group("attempt", ["working", "checking"])],
        edges=[
            Edge("working", "worked", "checking"),
            Edge("checking", "passed", "done"),
            # Sent from outside. It begins a new visit in which the old answer would still fit.
            Edge("working", "restart", "working", limit=5, otherwise="failed"),
            # A death in `working` has no edge, and so is one of the spec's takeovers.
            Edge("checking", "owner_lost", "working", limit=3, otherwise="failed"),
            Edge("attempt", "exception", "backoff", limit=2, otherwise="failed", budget="raised"),
            Edge("backoff", "timeout", "working"),
            Edge("*", "fail", "failed"),
            Edge("*", "cancel", "cancelled"),
        ],
    )


#: The first outlasts a round, and the second's clock races the clients.
LASTING, BRIEF = relay(3600), relay(0.08)


class RunnerClient(Client):
    def actions(self):
        return {
            self.run_a_job: 3,
            self.serve_a_while: 4,
            self.add_to_a_family: 4,
            self.interfere: 5,
            self.look_around: 1,
        }

    @property
    def handlers(self):
        return {"working": self._work, "checking": self._check, "backoff": WAIT}

    def run_a_job(self):
        # It waits for the end, so its job must not be one that waits for another client.
        self.ask("run", lambda: run(self.reg, BRIEF, self.handlers))

    def serve_a_while(self):
        self.diary.write("calls", call="serve")
        serve(self.reg, LASTING, self.handlers, concurrency=2, stop=After(0.02))

    def add_to_a_family(self):
        ties = self.dice.choice([{}, {"parent": self._some_job()}, {"needs": [self._some_job()]}])
        spec = self.dice.choice([LASTING, LASTING, BRIEF])
        with suppress(InvalidTransition):
            self.ask("create", lambda: self.reg.create(spec, **ties))

    def interfere(self):
        id, event = self._some_job(), self.dice.choice(["restart"] * 6 + ["cancel"])
        with suppress(InvalidTransition):
            self.send(lambda *a, **k: self.reg.send(id, *a, **k), event)

    def _work(self, visit):
        self._begin(visit)
        with suppress(AgentError, InvalidTransition):
            visit.ask(self._agent, "Work")
        return Step("worked", detail=f"decided at version {visit.job.version}")

    def _check(self, visit):
        self._begin(visit)
        return Step("passed", detail=f"decided at version {visit.job.version}")

    def _begin(self, visit):
        self.diary.write("handles", id=visit.job.id, version=visit.job.version)
        time.sleep(self.dice.uniform(0, 0.01))
        if self.dice.random() < 0.15:
            raise Planned

    def _agent(self, turn):
        self.diary.write("turn", id=turn.job_id)
        return Report("done")


class After:
    """A `stop` that sets itself."""

    def __init__(self, seconds):
        self._at = time.monotonic() + seconds

    def is_set(self):
        return time.monotonic() > self._at


class PaneClient(Client):
    """Delegates to one pane. It first goes on with the job that the last such client left."""

    def __init__(self, setup, diary, seed, socket, target):
        super().__init__(setup, diary, seed)
        self._agent, self._prefix = TmuxAgent(target, socket=socket), f"pane{target[1:]}-"

    def actions(self):
        return {self.delegate_to_the_pane: 1}

    def delegate_to_the_pane(self):
        ours = [job for job in self.reg.jobs() if job.id.startswith(self._prefix)]
        id = ours[-1].id if ours and not ours[-1].outcome else f"{self._prefix}{len(ours)}"
        options = {"id": id, "worker": self._agent, "spec": unattended_lifecycle()}
        try:
            self.ask("delegate", lambda: delegate(self.reg, f"[task {id}]", **options))
        except JobOwned:  # until the last client's lease has run out
            time.sleep(0.1)
