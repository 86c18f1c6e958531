"""What a governor's decision costs as its history grows."""

import json
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.filling import LOOSE, NOW, candidate, filled_governor
from benchmarks.lab import in_turns, timed
from mam_fsm import evaluate_spawn
from mam_fsm.governor.candidates import parse
from mam_fsm.governor.on_files import Counters


def run(lab):
    """one ALLOW after a long history, against a short one"""
    folder, rounds = Path(lab.path()), lab.size(15, 1)
    folder.mkdir()
    few, many = lab.size((10_000, 100_000), (1, 2))
    growth = files_growth(folder, (few, many), rounds)
    lab.judge(f"files, {many:,} spawns and ledger lines against {few:,}", growth, "at most", 10)
    few, rounds = lab.size(1000, 1), lab.size(200, 1)
    for store, new_place in (("SQLite", lab.path), ("PostgreSQL", lab.cluster.new_registry)):
        growth = registry_growth([new_place(), new_place()], (few, many), rounds)
        lab.judge(f"{store}, {many:,} spawns against {few:,}", growth, "at most", 1.5)


def medians(calls, rounds):
    def measure(call, turn):
        return timed(call, candidate(10**9 + turn))

    return [median(times) for times in in_turns(dict(enumerate(calls)), rounds, measure).values()]


def registry_growth(locations, sizes, rounds):
    """An ALLOW's time with many earlier spawns, over its time with few."""
    governors = [filled_governor(*pair) for pair in zip(locations, sizes, strict=True)]

    def allow(gov, asked):
        assert gov.evaluate(asked).decision == "ALLOW"

    few, many = medians([partial(allow, gov) for gov in governors], rounds)
    for gov in governors:
        gov.registry.close()
    return many / few


def on_files_with(folder, spawns=0, ledger_lines=0):
    """Return a function that gets an ALLOW from files with this much history."""
    folder.mkdir()
    counters, ledger, history = folder / "counters.json", folder / "ledger.jsonl", Counters()
    for n in range(spawns):
        history.add(parse(candidate(n)), f"task-{n}", NOW, None)
    history.write(counters)
    ledger.write_text("".join(json.dumps(candidate(n)) + "\n" for n in range(ledger_lines)))

    def allow(asked):
        options = {"counters_path": counters, "ledger_path": ledger, "now": NOW, "policy": LOOSE}
        assert evaluate_spawn(asked, **options)["decision"] == "ALLOW"

    return allow


def files_growth(folder, sizes, rounds):
    """An ALLOW's time with ten times the spawns and ledger lines. Linear growth is 10."""
    few, many = medians([on_files_with(folder / f"files-{n}", n, n) for n in sizes], rounds)
    return many / few
