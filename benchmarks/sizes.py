"""Large specs, long chains, and the commands on a long history."""

import sqlite3
from contextlib import closing
from pathlib import Path

from benchmarks.filling import filled_governor
from benchmarks.lab import figure, timed
from benchmarks.worker import ROOT
from mam_fsm import Registry, job_lifecycle
from tests.formats.snapshot import restore

_VERIFY = """
import sys, mam_fsm, tests.machine.samples as samples
size, kind = int(sys.argv[1]), sys.argv[2]
is_safe = kind != "unsafe, with traces"
spec = samples.nested(size) if kind == "groups" else samples.audited(size, is_safe=is_safe)
proof = mam_fsm.verify(spec)
assert proof.ok == is_safe
assert all(found.trace is not None for found in (*proof.violations, *proof.warnings))
"""


def verifying(lab):
    """`verify` on three levels of groups, then with turns, takeovers and 5 requirements"""
    python = lab.start("programs.Python")
    for kind in ("groups", "three proofs", "unsafe, with traces"):
        for size, limit in ((1, 1), (lab.size(10, 1), 5)):
            _, seconds, peak = python.call("measure", "-c", _VERIFY, str(size), kind)
            what = f"{kind}: {200 * size:,} states, {20 * size} limited edges"
            lab.judge(what, seconds, "under", limit, " s")
        lab.judge(f"{kind}: the peak memory", peak, "under", 300, " MB")


def ties(lab):
    """the end of one job reaches a chain or a fan of 10,000, against 1,000"""
    spec, sizes = job_lifecycle(pending=86400), lab.size((1000, 10_000), (2, 4))

    def settle(location, shape, count):
        with Registry(location) as reg:
            first = last = reg.create(spec).id
            for _ in range(count):
                ties = {"needs": [last]} if shape == "chain" else {"parent": first}
                last = reg.create(spec, **ties).id
            taken = timed(reg.cancel, first)
            assert reg.jobs(live=True) == []
        return taken

    for store, new_place in (("SQLite", lab.path), ("PostgreSQL", lab.database)):
        for shape in ("chain", "fan"):
            few, many = (settle(new_place(), shape, count) for count in sizes)
            lab.show(f"{store}, {shape}", f"{figure(many):>7} s against {figure(few)} s")
            growth = many / few * sizes[0] / sizes[1]
            lab.judge(f"{store}, {shape}, the time for each job", growth, "at most", 1.5)


def migration(lab):
    """opening a registry of release 0.3 with 100,000 jobs, each with 7 steps and 9 entries"""
    columns = "spec, state, used, outcome, version, created_at, entered_at, claimable, reason, data"
    steps = "history.version, event, src, dst, history.outcome, at"
    copy = f"""
        WITH RECURSIVE numbers (n) AS (
            SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {lab.size(100_000, 5)}
        )
        INSERT INTO jobs (id, {columns})
        SELECT 'copy-' || n, {columns} FROM numbers, jobs WHERE id = 'reviewed';
        INSERT INTO history (job, version, event, src, dst, outcome, at)
        SELECT copy.seq, {steps}
        FROM jobs AS model JOIN history ON job = model.seq, jobs AS copy
        WHERE model.id = 'reviewed' AND substr(copy.id, 1, 5) = 'copy-';
        INSERT INTO notes (job, at, note, kind, version, facts)
        SELECT copy.seq, at, note, kind, notes.version, facts
        FROM jobs AS model JOIN notes ON job = model.seq, jobs AS copy
        WHERE model.id = 'reviewed' AND substr(copy.id, 1, 5) = 'copy-'
    """
    for store, cluster in (("SQLite", None), ("PostgreSQL", lab.cluster)):
        location = restore(ROOT / "tests/formats/v3", Path(lab.path()), cluster)
        if cluster:
            cluster.sql(f"SET search_path = {location.rpartition('=')[2]}; {copy}")
        else:
            with closing(sqlite3.connect(f"{location}/registry.db")) as db:
                db.executescript(copy)
            Path(location, ".mirror").unlink()
            # Without this, the registry would list its files in the project's .git/info/exclude.
            Path(location, ".gitignore").write_text("*\n")
        lab.judge(store, timed(lambda at: Registry(at).create(), location), "under", 10, " s")


def commands(lab):
    """the command on 100,000 ended jobs on SQLite, against 10,000"""
    python, policy = lab.start("programs.Python"), Path(lab.path() + ".toml")
    policy.write_text("rate_per_min = 2\n")
    places = [
        filled_governor(lab.path(), n).registry.location for n in lab.size((10**4, 10**5), (2, 20))
    ]

    def measure(*words):
        command = ["-m", "mam_fsm", "--registry-dir"]
        few, many = (python.call("measure", *command, at, *words) for at in places)
        figures = f"{figure(many[1]):>7} s, first output at {figure(many[0])} s"
        lab.show(" ".join(words[:2]), f"{figures}; {many[2]:.0f} MB against {few[2]:.0f} MB")
        return many[1], many[2], many[2] / few[2]

    for words in (["list"], ["list", "--json"]):
        seconds, peak, _ = measure(*words)
        lab.judge(" ".join(words), seconds, "under", 2, " s")
        lab.judge(" ".join(words), peak, "under", 60, " MB")
    lab.judge("report", measure("report")[0], "under", 1, " s")
    for words in (["watch", "--once"], ["govern", "log"], ["govern", "replay", str(policy)]):
        lab.judge(f"{' '.join(words[:2])}, memory", measure(*words)[2], "at most", 1.2)
