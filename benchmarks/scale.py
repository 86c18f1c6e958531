"""Whether a call slows down as a registry fills."""

import random
import re
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.filling import NOW, candidate, filled_governor, job_id
from benchmarks.lab import figure, in_turns, timed
from mam_fsm import Limits
from mam_fsm.registry import changes, limits


def run(lab):
    """one call with 1,000,000 stored jobs, and 10,000 that wait on a dependency, against 10,000"""
    sizes = lab.size((10_000, 1_000_000), (2, 20))
    for store, new_place in (("SQLite", lab.path), ("PostgreSQL", lab.cluster.new_registry)):
        governors = {size: (filled_governor(new_place(), size), size) for size in sizes}
        for gov, size in governors.values():
            _add_turns(gov.registry, size)
        _add_dependents(governors[sizes[1]][0].registry, sizes[0])
        few, many = _from_the_cache(lab, governors)
        ratios = []
        for call in few[0]:
            small, large = (median(times[call] for times in found) * 1e6 for found in (few, many))
            ratios.append(large / small)
            both = f"{figure(large):>7} µs against {figure(small):>5} µs"
            lab.show(f"{store}, {call}", f"{both}: {large / small:.2f}×")
        lab.judge(f"{store}, the call that slows most", max(ratios), "at most", 1.5)
        for gov, _ in governors.values():
            gov.registry.close()


def _add_turns(registry, count):
    """Daily limits, and this many earlier turns within the day."""
    registry.set_limits(Limits(turns_per_day=10**9, tokens_per_day=10**12, usd_per_day=10**6))
    sql = f"""WITH RECURSIVE numbers (n) AS (
        SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}
    ) INSERT INTO spending (seq, at, turns, tokens, usd) SELECT n, {NOW}, n, n, 0 FROM numbers"""
    registry.core.write(lambda tx: tx.execute(sql))
    registry.core.write(lambda tx: "://" in registry.location and tx.execute("ANALYZE spending"))


def _add_dependents(registry, count):
    needed = registry.create().id
    registry.send(needed, "inject")  # so that it cannot be claimed itself
    for _ in range(count):
        registry.create(needs=[needed])


def _admit(registry, id):
    def admit(tx):
        limits.lock(tx)
        limits.admit(tx, changes.settled(tx, id), "an agent", ("tokens", "usd"))

    registry.core.write(admit)


def _from_the_cache(lab, governors):
    """Time the calls, and again if the disk had to be read: some kernels drop idle pages."""
    rounds = lab.size(500, 1)
    places = {gov.registry.location for gov, _ in governors.values()}
    folders = {lab.cluster.folder / "data/base" if "://" in at else Path(at) for at in places}
    for attempt in range(3):
        for folder in folders:
            _read_all(folder)
        before = _kib_from_disk()
        found = in_turns(governors, rounds, partial(_time_calls, first=attempt * rounds))
        if (kib := _kib_from_disk() - before) < rounds:  # far less than a page a call
            break
        lab.show("not all cached", f"{kib:,} KiB were read from the disk")
    return found.values()


def _read_all(folder):
    for path in folder.rglob("*"):
        with suppress(OSError), path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _kib_from_disk():
    """By any process, where the kernel tells."""
    with suppress(OSError):
        return int(re.search(r"pgpgin (\d+)", Path("/proc/vmstat").read_text())[1])
    return 0


def _time_calls(filled, turn, first):
    """Read an old job at random. Then allow a new one, claim it, and end it."""
    gov, size = filled
    registry, times = gov.registry, {}
    times["get"] = timed(registry.get, job_id(random.randrange(1, size)))
    times["a governor decision"] = timed(gov.evaluate, candidate(size + first + turn))
    with ExitStack() as stack:
        scope = registry.claim(timeout=0)
        times["claim"] = timed(stack.enter_context, scope)
        times["send"] = timed(scope.send, "inject")
        times["admission"] = timed(_admit, registry, scope.id)
        scope.send("delivered")
        scope.send("complete")
    return times
