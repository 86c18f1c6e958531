"""Crowded queues, and a handler's many children."""

import itertools
import time
from contextlib import ExitStack
from statistics import median

from benchmarks.filling import add_waiting
from benchmarks.lab import figure, in_turns, timed
from mam_fsm import Registry, job_lifecycle


def _stores(lab):
    return ("SQLite", lab.path), ("PostgreSQL", lab.database)


def claims(lab):
    """one claim among 5,000 distinct specs, or 100,000 jobs of mixed priority, against 100"""
    rounds, deadlines = lab.size(50, 1), itertools.count(10**5, 10**5)

    def with_own_specs(location, count):
        # Made elsewhere, so that each claim here meets a spec that is new to this process.
        lab.start("runners.Crowd", location).call("create_with_own_specs", count, next(deadlines))
        return Registry(location)

    def with_priorities(location, count):
        reg = Registry(location)
        add_waiting(reg, job_lifecycle(pending=86400), count)
        return reg

    def claim(reg, _):
        with ExitStack() as stack:
            taken = timed(stack.enter_context, scope := reg.claim(timeout=0))
            scope.send("cancel")
        return taken

    for store, new_place in _stores(lab):
        for what, fill, count in (
            ("distinct specs", with_own_specs, lab.size(5000, 4)),
            ("jobs of mixed priority", with_priorities, lab.size(100_000, 4)),
        ):
            registries = {size: fill(new_place(), size) for size in (2 * rounds, count)}
            few, many = (median(t) * 1e6 for t in in_turns(registries, rounds, claim).values())
            lab.show(f"{store}, {what}", f"{figure(many):>7} µs against {figure(few)} µs")
            lab.judge(f"{store}, {count:,} {what}", many / few, "at most", 1.5)
            for reg in registries.values():
                reg.close()


def idle(lab):
    """`work` and `serve` beside 10,000 waiting jobs that they leave alone"""

    def share_of_a_core(crew):
        time.sleep(lab.size(1, 0))
        return crew.call("share_of_a_core", lab.size(10, 0.1))

    def run_a_task(reg):
        reg.wait(reg.create(data={"task": "t"}, priority=-1).id, 120).check()

    for store, new_place in _stores(lab):
        with Registry(new_place()) as reg:
            add_waiting(reg, job_lifecycle(pending=86400), lab.size(10_000, 3))
            with lab.start("runners.Crew", reg.location) as crew:
                crew.call("start_serve")
                lab.judge(f"{store}, `serve`", share_of_a_core(crew), "under", 0.5, "% of a core")
            with lab.start("runners.Crew", reg.location) as crew:
                crew.call("start_work")
                first = timed(run_a_task, reg)
                later = median(timed(run_a_task, reg) for _ in range(lab.size(5, 1)))
                times = f"the first in {figure(first)} s, later ones in {figure(later)} s"
                lab.show(f"{store}, a task behind them all", times)
                lab.judge(f"{store}, `work`", share_of_a_core(crew), "under", 0.5, "% of a core")


def children(lab):
    """a parent with 1,000 children of one empty step, 3 at a time, and with 100"""
    sizes = lab.size((100, 1000), (2, 4))
    for store, new_place in _stores(lab):
        contenders = {"mam-fsm": ["runners.FanOut", new_place()]}
        if lab.peers:
            contenders["DBOS, one by one"] = ["dbos.FanOut", new_place(), store == "SQLite", 1]
            contenders["DBOS, 3 at a time"] = ["dbos.FanOut", new_place(), store == "SQLite", 3]
        workers = lab.start_all(contenders)

        def seconds(worker, _):
            return [worker.call("seconds_for", count) for count in sizes]

        found = {
            name: [median(times) for times in zip(*samples, strict=True)]
            for name, samples in in_turns(workers, lab.size(3, 1), seconds).items()
        }
        for name, (few, many) in found.items():
            lab.show(f"{store}, {name}", f"{figure(many):>7} s against {figure(few)} s")
        few, many = found.pop("mam-fsm")
        growth = many / few * sizes[0] / sizes[1]
        lab.judge(f"{store}, the time for each child", growth, "at most", 1.5)
        for name, (_, theirs) in found.items():
            lab.judge(f"{store}, against {name}", theirs / many, "above", 1)
