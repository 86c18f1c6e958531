import re
import subprocess
import sys

import pytest

from benchmarks.__main__ import BENCHMARKS
from benchmarks.filling import LOOSE, NOW, filled_governor, job_id, spawn
from benchmarks.lab import Lab
from benchmarks.worker import ROOT
from mam_fsm import Governor, Registry

QUICK = ["memory", "sqlite", "writers"]
OTHERS = [pytest.param([name], marks=pytest.mark.long) for name in BENCHMARKS if name not in QUICK]


@pytest.mark.parametrize("names", [QUICK, *OTHERS], ids="-".join)
@pytest.mark.slow
def test_the_harness_runs_benchmarks_to_their_targets(names):
    argv = [sys.executable, "-m", "benchmarks", "--tiny", "--no-peers", *names]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    sections = done.stdout.split("\n\n")[1:-1]
    assert [section.partition(":")[0] for section in sections] == names
    assert all("(target: " in section for section in sections)


def test_a_miss_is_reported_as_a_miss(capsys):
    with Lab(tiny=False, peers=False) as lab:
        lab.judge("quick", 0.6, "at least", 0.6)
        lab.judge("slow", 0.59, "at least", 0.6)
    assert lab.missed == ["slow: 0.59× (target: at least 0.6×)"]
    assert re.findall(r"(\w+) +(\w+):", capsys.readouterr().out) == [
        ("met", "quick"),
        ("MISSED", "slow"),
    ]


def every_row(gov, ids):
    """What a registry holds, with each job's id replaced by its number."""
    gov.status()
    tables = ["jobs", "history", "receipts", "specs", "governor"]
    tables += ["governor_spawns", "governor_counts", "governor_log"]
    text = gov.registry.core.read(
        lambda tx: "\n".join(f"{t} {row}" for t in tables for row in tx.query(f"SELECT * FROM {t}"))
    )
    for number, id in enumerate(ids):
        text = text.replace(id, f"job {number}")
    return sorted(text.splitlines())


def test_a_filled_registry_holds_what_the_library_would_have_written(location, tmp_path):
    real = Governor(Registry(tmp_path / "real", clock=lambda: NOW), LOOSE)
    filled = filled_governor(location, 12)
    with real.registry, filled.registry:
        real_ids = [spawn(real, n) for n in range(13)]
        ids = [filled.registry.jobs()[0].id, *map(job_id, range(1, 12)), spawn(filled, 12)]
        assert every_row(filled, ids) == every_row(real, real_ids)
