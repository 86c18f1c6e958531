"""Everything that a registry holds, read through the public API, as plain data."""

import re
import shutil
import subprocess
from pathlib import Path

import attrs
import orjson

from mam_fsm import Governor, Policy

FIXTURES = sorted(Path(__file__).parent.glob("v*/"), key=lambda folder: int(folder.name[1:]))
#: The time at which every fixture was left, and is opened.
NOW = 1_700_000_000.0
POLICY = Policy(max_live=2, rate_per_min=3, circuit_max_spawn=3, circuit_min_samples=10)


def candidate(task_id, state="completed"):
    return {"task_id": task_id, "head_sha": "cafe", "terminal_state": state}


def restore(fixture, folder, cluster=None):
    """Return the location of a copy of a fixture's registry: in the cluster, or else the folder."""
    if cluster is None:
        return str(shutil.copytree(fixture / "sqlite", folder / "registry"))
    return load_postgres((fixture / "postgres.sql").read_text("utf-8"), cluster)


def dump_postgres(cluster):
    options = ["--schema=mam_fsm", "--inserts", "--no-owner"]
    dump = subprocess.check_output(["pg_dump", *options, cluster.url], text=True)
    return re.sub(r"(?m)^(--( .*)?|\\(un)?restrict .*)\n", "", dump).strip() + "\n"


def load_postgres(dump, cluster):
    location = cluster.new_registry()
    cluster.sql(dump.replace("mam_fsm", location.rpartition("=")[2]))
    return location


def snapshot(reg):
    jobs = [
        {
            **attrs.asdict(job),
            "spec": reg.spec(job.id).to_dict(),
            "history": [attrs.asdict(step) for step in reg.history(job.id)],
            "notes": [attrs.asdict(note) for note in reg.notes(job.id)],
            "log": [attrs.asdict(entry) for entry in reg.log(job.id)],
            "clocks": [attrs.asdict(clock) for clock in reg.clocks(job.id)],
            "printed": reg.printed(job.id),
        }
        for job in reg.jobs()
    ]
    decisions = [decision.to_dict() for decision in Governor(reg).decisions()]
    limits = attrs.asdict(reg.limits())
    return orjson.loads(orjson.dumps({"jobs": jobs, "decisions": decisions, "limits": limits}))


def as_known_to(old, new):
    """Leave out of `new` the fields that `old` lacks, since later releases may add some."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_known_to(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [as_known_to(*pair) for pair in zip(old, new, strict=True)]
    return new
