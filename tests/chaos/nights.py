"""Kills of runners, of the owners of panes and worktrees, and of processes that are migrating."""

import re
import time
from pathlib import Path

import attrs
import orjson

from mam_fsm import Limits
from tests.agents.panes import private_tmux
from tests.chaos import scenarios
from tests.chaos.pipelines import PipelineClient
from tests.chaos.rounds import CLIENTS
from tests.chaos.runners import PaneClient, RunnerClient
from tests.chaos.worktrees import WorktreeClient, new_checkout
from tests.formats.snapshot import restore

OLD = Path(__file__).parents[1] / "formats" / "v2"


def _in_every_slot(client, *more):
    return lambda slot, *args: client(*args, *more)


def runner_kills(stage, count):
    """SIGKILL at random points of `run` and `serve`, under a daily limit that may be reached."""
    for round, share in stage.turns(
        count, stage.kills_in_a_round, client=_in_every_slot(RunnerClient)
    ):
        limits = Limits(turns_per_day=stage.dice.choice([3, 30, 1000]))
        round.setup = attrs.evolve(round.setup, limits=limits)
        with round.setup.open() as reg:
            reg.set_limits(limits)
        with round:
            for _ in range(share):
                round.kill_one()


def pipeline_kills(stage, count):
    """SIGKILL at random points of tables that count turns, have children and require a review."""
    scenarios.kills(stage, count, most=500, client=_in_every_slot(PipelineClient))


def pipeline_stops(stage, count):
    """SIGSTOP of the same clients. On PostgreSQL, a job is taken over while its owner lives."""
    scenarios.stops(stage, count, client=_in_every_slot(PipelineClient))


def worktree_kills(stage, count):
    """SIGKILL of `work` at random points, most of them in git. All clients share a repository."""
    for done in range(0, count, 50):
        repository = new_checkout(stage.new_folder())
        client = _in_every_slot(WorktreeClient, repository.checkout)
        with stage.round(client=client, repository=repository) as round:
            for _ in range(min(50, count - done)):
                round.kill_one(most=3000)
            round.wait_for_a_success_with_needs()


def pane_kills(stage, count):
    """SIGKILL of `delegate` at random moments of its turns in real tmux panes."""
    with private_tmux(stage.new_folder()) as tmux:
        panes = [tmux.scripted("--work", 0.6) for _ in range(CLIENTS)]

        def client(slot, *args):
            return PaneClient(*args, tmux.socket, panes[slot].pane.pane_id)

        with stage.round(client=client) as round:
            for _ in range(count):
                slot = stage.dice.randrange(CLIENTS)
                # On a busy machine, kills that went by time alone would all come before a prompt.
                before, patience = len(tmux.prompts(panes[slot])), stage.dice.choice([0, 0, 50])
                for _ in range(patience):
                    time.sleep(0.1 * (len(tmux.prompts(panes[slot])) == before))
                time.sleep(stage.dice.uniform(0, 0.6 + (round.setup.lease or 0) / 2))
                round.replace(slot)
            for prompt in (prompt for pane in panes for prompt in tmux.prompts(pane)):
                for id in re.findall(r"\[task (\S+)\]", prompt):
                    round.diary.write("prompted", id=id)


def migrations(stage, count):
    """Clients race to migrate a registry of release 0.2, and are killed as they start."""
    for done in range(0, count, 10):
        location = restore(OLD, stage.new_folder(), stage.cluster)
        old = orjson.loads(
            (OLD / ("postgres.json" if stage.cluster else "sqlite.json")).read_bytes()
        )
        with stage.round(location=location) as round:
            for job in old["jobs"]:
                round.diary.write("inherited", id=job["id"], steps=len(job["history"]))
            for _ in range(min(10, count - done)):
                time.sleep(stage.dice.uniform(0, 0.005))
                round.replace(stage.dice.randrange(CLIENTS))
            round.let_work(0)
        stage.count("migrations")
