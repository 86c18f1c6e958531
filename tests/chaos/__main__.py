"""The fault campaign: python -m tests.chaos [--quick] [--seed N] [--jobs N] [SCENARIO ...]

The seed fixes the faults and the clients' choices. How they interleave is up to the scheduler.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait

from tests.chaos import linux
from tests.chaos.campaign import FAULTS, SCENARIOS, play
from tests.chaos.rounds import Findings

COLUMNS = ("jobs", "answers", "acknowledged", "spawns")
ROW = "{:17} {:>8} {:>8} {:>12} {:>7} {:>10} {:>8}  {}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--quick", action="store_true", help="do a few faults of each kind")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=3, help="the scenarios that run at once")
    options = parser.parse_args()
    names = options.names or list(SCENARIOS)
    if unknown := [name for name in names if name not in SCENARIOS]:
        parser.error(f"no scenario {unknown[0]}; choose from {', '.join(SCENARIOS)}")

    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    privileged = [name for name in names if SCENARIOS[name].needs_root]
    if privileged and not linux.is_isolated():
        if sys.platform != "linux" or os.geteuid() != 0:
            parser.error(f"only root on Linux can run {', '.join(privileged)}; name the others")
        linux.isolate(["-m", "tests.chaos", *sys.argv[1:]])

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    print(ROW.format("scenario", *COLUMNS, "violations", "seconds", "faults"), flush=True)
    start, faults, failed = time.monotonic(), 0, []
    for name, found, seconds in play_side_by_side(names, options):
        report(name, found, seconds)
        faults += sum(found.counts[kind] for kind in FAULTS)
        failed += [name] if found.violations else []
    verdict = f"FAILED {', '.join(failed)}" if failed else "no violation"
    print(f"seed {options.seed}: {faults:,} faults in {time.monotonic() - start:.0f} s, {verdict}")
    return bool(failed)


def play_side_by_side(names, options):
    """Run each scenario in a new process, and yield its name, findings and seconds as it ends."""
    processes, waiting, running = multiprocessing.get_context("fork"), list(names), {}
    try:
        while waiting or running:
            while waiting and len(running) < options.jobs:
                name, (results, sender) = waiting.pop(0), processes.Pipe(duplex=False)
                process = processes.Process(target=play_and_send, args=(name, options, sender))
                with sender:
                    process.start()
                running[results] = name, process, time.monotonic()
            for results in wait(running):
                name, process, start = running.pop(results)
                with results:
                    found = results.recv()
                process.join()
                yield name, found, time.monotonic() - start
    finally:
        for _, process, _ in running.values():
            process.terminate()


def play_and_send(name, options, sender):
    """An error, such as a hang, is a finding, so that the other scenarios go on."""
    scenario = SCENARIOS[name]
    try:
        found = play(name, options.seed, scenario.quick if options.quick else scenario.full)
    except Exception:
        found = Findings(violations=[("scenario_stopped", traceback.format_exc())])
    sender.send(found)


def report(name, found, seconds):
    figures = [f"{found.counts[column]:,}" for column in COLUMNS]
    faults = "; ".join(f"{n:,} {what}" for what, n in found.counts.items() if what not in COLUMNS)
    print(ROW.format(name, *figures, len(found.violations), f"{seconds:.0f}", faults))
    for line in found.notes + [f"{check}: {what}" for check, what in found.violations[:10]]:
        print(f"    {line}")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
