"""The process that owns one spawn's job: `python -m mam_fsm.launch.owner JOB_ID CMD…`.

The queue's runner starts it, and reads from the registry how the job ended.
"""

import sys

from mam_fsm.errors import JobFinished, JobOwned, MamError
from mam_fsm.launch.spawn import run_spawn
from mam_fsm.registry import JobFailed, Registry
from mam_fsm.text import one_line


def main(job_id: str, *argv: str) -> None:
    try:
        with Registry() as reg:
            run_spawn(reg, job_id, argv, {})
    except (JobFailed, JobFinished, JobOwned, KeyboardInterrupt):
        sys.exit(1)
    except MamError as error:
        sys.exit(f"mam-fsm: job {job_id}: {one_line(str(error), 2000)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
