"""Run the benchmarks. The exit status is 1 if a target is missed."""

import argparse
import os
import platform
import signal
import sqlite3
import sys
import time

from benchmarks import (
    contention,
    durable,
    governor,
    long_jobs,
    memory,
    queues,
    running,
    scale,
    sizes,
    startup,
    waiting,
    worktrees,
)
from benchmarks.lab import Lab

BENCHMARKS = {
    "memory": memory.run,
    "sqlite": durable.on_sqlite,
    "postgres": durable.on_postgres,
    "run": running.throughput,
    "takeover": running.takeover,
    "rerun": running.rerun,
    "flat": long_jobs.flat,
    "resume": long_jobs.resuming,
    "crowd": running.crowd,
    "claims": queues.claims,
    "idle": queues.idle,
    "each": queues.children,
    "headless": running.headless,
    "worktrees": worktrees.run,
    "wake": waiting.after_a_commit,
    "kill": waiting.after_a_kill,
    "writers": contention.slowest_commit,
    "race": contention.rate_limit,
    "status": startup.run,
    "governor": governor.run,
    "scale": scale.run,
    "verify": sizes.verifying,
    "ties": sizes.ties,
    "migration": sizes.migration,
    "commands": sizes.commands,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--tiny", action="store_true", help="only try them out, and judge nothing")
    parser.add_argument("--no-peers", action="store_true", help="install and run no other library")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, ", end="")
    print(f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}")
    with Lab(tiny=args.tiny, peers=not args.no_peers) as lab:
        for name in args.names or BENCHMARKS:
            start, benchmark = time.monotonic(), BENCHMARKS[name]
            print(f"\n{name}: {benchmark.__doc__}", flush=True)
            with lab.workers:
                benchmark(lab)
            print(f"  ({time.monotonic() - start:.0f} s; load average {os.getloadavg()[0]:.1f})")
    print(f"\n{len(lab.met)} targets met, {len(lab.missed)} missed")
    for target in lab.missed:
        print(f"  MISSED  {target}")
    return 1 if lab.missed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
