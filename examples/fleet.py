"""A small fleet: three `mam-fsm work` processes share a queue, and one is killed in mid-job.

    python examples/fleet.py
    MAM_REGISTRY_DIR=postgresql://… python examples/fleet.py

On PostgreSQL, each of these processes could as well be on a host of its own.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

from mam_fsm import Registry, unattended_lifecycle

TASKS = [f"Upgrade the {name} service" for name in ("auth", "billing", "mail", "search", "web")]


@contextmanager
def host(reg, folder, agent, concurrency):
    """Run a worker whose agent is a shell command. SIGTERM lets it finish the jobs that it has."""
    work = [sys.executable, "-m", "mam_fsm", "work", "--concurrency", str(concurrency)]
    work += ["--shared-folder", "--trust-exit-status"]  # these agents only sleep, and edit nothing
    with subprocess.Popen(
        [*work, "--worker-cmd", f"sh -c '{agent}'", "--reviewer-cmd", "echo approve"],
        env=os.environ | {"MAM_REGISTRY_DIR": reg.location, "TMPDIR": folder},
        cwd=folder,
        stdout=subprocess.DEVNULL,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def main(reg, folder):
    queued = [reg.create(unattended_lifecycle(), data={"task": task}).id for task in TASKS]
    with host(reg, folder, "sleep 600", concurrency=1) as doomed:
        next(step for step in reg.follow(job=queued[0]) if step.dst == "running" or step.outcome)
        doomed.kill()
    print(f"{TASKS[0]}: its host was killed, so another takes it over", flush=True)

    with ExitStack() as fleet:
        for name in ("host-a", "host-b"):
            fleet.enter_context(host(reg, folder, f"sleep 1; echo done on {name}", concurrency=2))
        for job in reg.wait_all(queued):
            print(f"{job.data['task']}: {job.check().state}, {job.data['result']}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Registry(os.environ.get("MAM_REGISTRY_DIR") or f"{folder}/registry") as reg,
    ):
        main(reg, folder)
