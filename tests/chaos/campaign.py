"""The campaign's scenarios, with the size of each in the full run and in the quick one."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tests.chaos import endurance, hosts, nights, planted, scenarios
from tests.chaos.scenarios import Stage
from tests.postgres import Cluster


class Scenario(NamedTuple):
    store: str
    play: Callable[..., None]
    full: int
    quick: int
    #: Whether it makes mounts or namespaces.
    needs_root: bool = False


def planted_bugs(stage, count):
    """Each planted bug is caught by its own check."""
    for bug in planted.BUGS:
        with Stage.open(stage.dice.random()) as trial:
            if planted.is_caught(trial, bug):
                stage.count("bugs caught")
            else:
                stage.findings.violations.append(("planted_bug_missed", bug))


def many_jobs(stage, count):
    early, late = endurance.footprints(stage.location(), count)
    stage.findings.counts["jobs"] += count
    stage.findings.notes += [f"after {count // 10:,} jobs: {early}", f"after {count:,}: {late}"]
    stage.findings.violations += [("grew", what) for what in endurance.growth(early, late)]


def many_owners(stage, count):
    owned, reasons = endurance.own_at_once(stage.location(), count)
    stage.findings.counts.update({"jobs": reasons.total(), "owned at once": owned})
    if owned != count or reasons != {"finished": count}:
        stage.findings.violations.append(("owner_dropped", f"{owned} were owned; {reasons}"))


#: The counts that add up to the campaign's faults.
FAULTS = (
    "SIGKILLs",
    "stops",
    "clock jumps",
    "full disks",
    "read-only spells",
    "restarts",
    "partitions",
)
SCENARIOS = {
    "planted": Scenario("SQLite", planted_bugs, 1, 1),
    "kills": Scenario("SQLite", scenarios.kills, 4500, 100),
    "runners": Scenario("SQLite", nights.runner_kills, 3000, 100),
    "pipelines": Scenario("SQLite", nights.pipeline_kills, 4500, 100),
    "worktrees": Scenario("SQLite", nights.worktree_kills, 300, 15),
    "panes": Scenario("SQLite", nights.pane_kills, 200, 20),
    "migrations": Scenario("SQLite", nights.migrations, 4000, 50),
    "stops": Scenario("SQLite", scenarios.stops, 100, 10),
    "clock": Scenario("SQLite", scenarios.clock_jumps, 100, 30),
    "full-disk": Scenario("SQLite", scenarios.full_disk, 20, 5, needs_root=True),
    "read-only": Scenario("SQLite", scenarios.read_only_folder, 20, 5, needs_root=True),
    "pid-namespaces": Scenario("SQLite", scenarios.pid_namespaces, 100, 30, needs_root=True),
    "fuse": Scenario("SQLite", scenarios.shared_folder, 50, 15, needs_root=True),
    "many-owners": Scenario("SQLite", many_owners, 2000, 2000),
    "many-jobs": Scenario("SQLite", many_jobs, 100_000, 3000),
    "pg-kills": Scenario("PostgreSQL", scenarios.kills, 750, 30),
    "pg-runners": Scenario("PostgreSQL", nights.runner_kills, 750, 30),
    "pg-pipelines": Scenario("PostgreSQL", nights.pipeline_kills, 1250, 80),
    "pg-pipeline-stops": Scenario("PostgreSQL", nights.pipeline_stops, 25, 4),
    "pg-worktrees": Scenario("PostgreSQL", nights.worktree_kills, 150, 10),
    "pg-panes": Scenario("PostgreSQL", nights.pane_kills, 50, 8),
    "pg-migrations": Scenario("PostgreSQL", nights.migrations, 100, 10),
    "pg-stops": Scenario("PostgreSQL", scenarios.stops, 25, 4),
    "pg-clock": Scenario("PostgreSQL", scenarios.clock_jumps, 50, 10),
    "pg-crashes": Scenario("PostgreSQL", scenarios.database_crashes, 10, 2),
    "pg-hosts": Scenario("PostgreSQL", hosts.partitions, 12, 2, needs_root=True),
    "pg-many-owners": Scenario("PostgreSQL", many_owners, 2000, 200),
    "pg-many-jobs": Scenario("PostgreSQL", many_jobs, 20_000, 1000),
}


def play(name, seed, count):
    """Run one scenario, and return its findings."""
    scenario = SCENARIOS[name]
    with ExitStack() as stack:
        cluster, act = None, scenario.play
        if scenario.store == "PostgreSQL":
            listen = None
            if act is hosts.partitions:
                act, listen = (
                    partial(act, hosts=stack.enter_context(hosts.network())),
                    hosts.DATABASE,
                )
            # With this default a crash loses acknowledged commits, unless the library overrides it.
            server = Cluster(listen=listen, port=5432, synchronous_commit="off")
            cluster = stack.enter_context(server)
        stage = stack.enter_context(Stage.open(f"{seed} {name}", cluster))
        act(stage, count)
        return stage.findings
