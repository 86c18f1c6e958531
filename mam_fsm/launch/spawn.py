"""Running a command for a spawn that the governor has allowed.

`python -m mam_fsm.launch.spawn JOB_ID CMD…` is the process that owns one spawn's job. The queue's
runner starts it, and reads from the registry how the job ended.
"""

import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from mam_fsm import inside
from mam_fsm.agents.process import ending, environment, find_program
from mam_fsm.errors import InvalidTransition, JobFinished, JobOwned, MamError
from mam_fsm.governor import Decision, Governor, Pickup, pickup_once
from mam_fsm.governor.candidates import FIELDS
from mam_fsm.launch.script import run_script
from mam_fsm.registry import JobFailed, Registry, Scope
from mam_fsm.specs import job_lifecycle
from mam_fsm.text import one_line

#: A command that sends no event does all its work in `pending`, so that state gets its hour.
COMMAND_SPEC = job_lifecycle(pending=3600)


class CommandFailed(MamError):
    """A command exited with a status other than 0."""


@attrs.frozen
class SpawnCommand:
    """A command that is run once for each spawn, with the candidate in its environment."""

    argv: Sequence[str]
    #: The policy's file. A spawn that asks for another must meet the same limits.
    policy_path: str | None = None

    def __attrs_post_init__(self) -> None:
        find_program(self.argv)

    def env(self, candidate: Mapping[str, Any]) -> dict[str, str]:
        """The variables that are added to the command's environment."""
        env = {f"MAM_{name.upper()}": candidate[name] for name in FIELDS}
        if self.policy_path:
            env["MAM_POLICY"] = str(Path(self.policy_path).absolute())
        return env

    def call(
        self, reg: Registry | None, candidate: Mapping[str, Any], detach: bool = False
    ) -> bool:
        """Run it without owning the spawn's job. Any status but 0 raises `CommandFailed`."""
        env: dict[str, str | None] = {**self.env(candidate)}
        if reg:
            env |= reg.core.child_variables(is_detached=detach)
            env[inside.JOB_ID] = candidate["job_id"]
        if status := subprocess.call(self.argv, env=environment(env)):
            raise CommandFailed(f"{self.argv[0]} {ending(status)}")
        return True


def pick_up(
    result_path: str,
    command: SpawnCommand,
    governor: Governor | Callable[[dict[str, Any]], Decision],
    *,
    owner_gate: str | None = None,
    detach: bool = False,
) -> Pickup:
    """Run a command for a result file, if the governor and the shell command `owner_gate` agree.

    With a `Governor` it runs as the spawn's job, unless `detach` leaves that to another owner.
    """
    reg = governor.registry if isinstance(governor, Governor) else None
    gate = attrs.evolve(command, argv=["sh", "-c", owner_gate]) if owner_gate else None

    def launch(candidate: dict[str, Any]) -> None:
        if reg is None or detach:
            command.call(reg, candidate, detach)
        else:
            run_spawn(reg, candidate["job_id"], command.argv, command.env(candidate))

    return pickup_once(
        result_path,
        spawn_governor_fn=governor,
        owner_gate_fn=partial(gate.call, reg) if gate else None,
        callback_launch_fn=launch,
    )


def run_spawn(reg: Registry, job_id: str, argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Own a spawn's job while a command runs, and raise `JobFailed` unless it succeeds."""
    ran = run_script(reg.own(job_id), argv, env, on_success=_complete_if_untouched)
    if ran.interrupt == signal.SIGINT and ran.job.outcome != "success":
        raise KeyboardInterrupt
    ran.job.check()


def _complete_if_untouched(scope: Scope) -> None:
    """A command that knows nothing of jobs reports by its exit status alone."""
    if scope.get().version:
        return
    spec = scope.registry.spec(scope.id)
    avoid = ("timeout", *spec.table.required_events)  # an exit status is no check
    routes = (
        spec.route(spec.start(), s.name, avoid) for s in spec.states if s.outcome == "success"
    )
    with suppress(InvalidTransition):
        for event in min(filter(None, routes), key=len, default=()):
            scope.send(event)


def _own_spawn(job_id: str, *argv: str) -> None:
    try:
        with Registry() as reg:
            run_spawn(reg, job_id, argv, {})
    except (JobFailed, JobFinished, JobOwned, KeyboardInterrupt):
        sys.exit(1)
    except MamError as error:
        sys.exit(f"mam-fsm: job {job_id}: {one_line(str(error), 2000)}")


if __name__ == "__main__":
    _own_spawn(*sys.argv[1:])
