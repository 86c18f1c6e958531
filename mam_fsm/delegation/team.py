"""The worker, the validator and the reviewers of a job, checked before there is a job to fail."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from mam_fsm import inside
from mam_fsm.agents import process
from mam_fsm.agents.turn import Agent, BaseAgent, Report, Turn
from mam_fsm.delegation import briefs
from mam_fsm.delegation.briefs import Brief
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Limits
from mam_fsm.registry.limits import why_uncounted
from mam_fsm.running.adapters import as_agent, as_base_agent
from mam_fsm.text import fit, one_line

_OUTPUT_LIMIT = 32 * 1024


#: One command, as its words, or a list of commands.
Commands = Sequence[StrPath] | Sequence[Sequence[StrPath]]


class Validator(BaseAgent):
    """It runs every command in order, in `cwd` or else where the work is. All must pass."""

    stop_limit = process.STOP_LIMIT
    is_paid = False

    def __init__(self, commands: Commands, cwd: StrPath | None) -> None:
        listed: Any = commands
        is_several = (
            isinstance(listed, list | tuple) and listed and isinstance(listed[0], list | tuple)
        )
        self._commands = [process.as_argv(argv) for argv in (listed if is_several else [listed])]
        self._cwd = process.as_folder(cwd)

    def label(self) -> str:
        return one_line(" && ".join(map(shlex.join, self._commands)))

    def check(self) -> None:
        for argv in self._commands:
            # A path may be one that the worker has yet to write.
            if "/" not in argv[0]:
                process.find_program(argv, self._cwd)

    def deliver(self, turn: Turn) -> None:
        """A command reads the work, not a prompt."""

    def collect(self, turn: Turn) -> Report:
        reports = []
        for argv in self._commands:
            if turn.stop.is_set():
                raise AgentError("agent_failed", "it was stopped")
            reports.append(self._run(argv, turn))
        told = [report for report in reports if report.verdict == "revise"] or reports
        return Report(told[0].verdict, "\n\n".join(report.text for report in told))

    def _run(self, argv: Sequence[str], turn: Turn) -> Report:
        command = shlex.join(argv)
        # It is no agent, so the jobs that it makes are not an agent's.
        env = turn.variables() | {inside.ROLE: None}
        try:
            started = process.Process(argv, cwd=self._cwd or turn.folder, env=env, turn=turn)
        except BadInput as error:
            return Report("revise", f"`{command}` did not start: {error}")
        ran = started.wait(turn.stop)
        if ran.status == 0:
            return Report("approve", f"`{command}` passed.")
        output = fit(ran.stdout + ran.stderr, _OUTPUT_LIMIT).strip()
        return Report("revise", f"`{command}` {process.ending(ran.status)}.\n{output}".strip())


@attrs.frozen
class Team:
    worker: Agent
    #: Each panel's agents, by name. A panel is asked only if all of the one before approve.
    panels: tuple[Mapping[str, Agent], ...]
    worker_prompt: Callable[[Brief], str] = briefs.for_worker
    reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer

    @classmethod
    def of(
        cls,
        worker: object,
        reviewers: Iterable[object] = (),
        validate: Commands | None = None,
        validate_cwd: StrPath | None = None,
        worker_prompt: Callable[[Brief], str] = briefs.for_worker,
        reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer,
        *,
        allow_async: bool = False,
    ) -> "Team":
        """Raises `BadInput` if an agent cannot be reached."""
        if not isinstance(reviewers, Iterable) or isinstance(reviewers, str):
            raise BadInput(f"reviewers must be a list of agents, not {reviewers!r}")
        for role, wording in (("worker", worker_prompt), ("reviewer", reviewer_prompt)):
            if not callable(wording):
                raise BadInput(f"{role}_prompt must be a function of a Brief, not {wording!r:.80}")
        first, *others = (as_agent(a, allow_async=allow_async) for a in (worker, *reviewers))
        panels: list[Mapping[str, Agent]] = [{f"reviewer {n}": a for n, a in enumerate(others, 1)}]
        if validate is not None:
            panels.insert(0, {"validate": Validator(validate, validate_cwd)})
        team = cls(first, tuple(filter(None, panels)), worker_prompt, reviewer_prompt)
        for agent in (team.worker, *team.judges):
            as_base_agent(agent).check()
        return team

    @classmethod
    def for_each(
        cls,
        workers: Iterable[object],
        reviewers: Iterable[object] = (),
        validate: Commands | None = None,
        *prompts: Callable[[Brief], str],
        allow_async: bool = False,
    ) -> list["Team"]:
        """Return a team for each worker, all with the same checks."""
        listed = [] if isinstance(workers, str) or not isinstance(workers, Iterable) else [*workers]
        if not listed:
            raise BadInput(f"workers must be a list of one agent or more, not {workers!r:.80}")
        first = cls.of(listed[0], reviewers, validate, None, *prompts, allow_async=allow_async)
        others = (cls.of(worker, allow_async=allow_async).worker for worker in listed[1:])
        return [first, *(attrs.evolve(first, worker=worker) for worker in others)]

    @property
    def worker_base(self) -> BaseAgent:
        """The worker's optional methods, or their defaults."""
        return as_base_agent(self.worker)

    @property
    def reviewers(self) -> list[Agent]:
        return [agent for agent in self.judges if not isinstance(agent, Validator)]

    @property
    def judges(self) -> list[Agent]:
        """The validator and the reviewers."""
        return [agent for panel in self.panels for agent in panel.values()]

    def why_uncounted(self, limits: Limits) -> str | None:
        """Say which of the agents a limit on money or tokens would count nothing for."""
        agents = map(as_base_agent, (self.worker, *self.reviewers))
        problems = (why_uncounted(limits, a.label(), a.reported_usage()) for a in agents)
        return next(filter(None, problems), None)

    def check_limits(self, limits: Limits) -> None:
        if problem := self.why_uncounted(limits):
            raise BadInput(problem)

    def has_panes(self, addresses: Iterable[str]) -> bool:
        """Say whether each of these panes is one of the team's agents."""
        agents = (self.worker, *self.reviewers)
        return all(any(as_base_agent(a).address() == pane for a in agents) for pane in addresses)

    def stretched(self, spec: Spec) -> Spec:
        """Give a built-in spec the time to tell of a failed delivery before that times out."""
        slowest = max((as_base_agent(agent).delivery_limit for agent in self.judges), default=0)
        injecting = spec.state("injecting").deadline or 0
        more = {
            "injecting": max(0, as_base_agent(self.worker).delivery_limit + 5 - injecting),
            "reviewing": max(0, slowest - 60),
        }
        states = [
            attrs.evolve(state, deadline=state.deadline + more[state.name])
            if state.deadline and more.get(state.name)
            else state
            for state in spec.states
        ]
        return attrs.evolve(spec, states=states) if any(more.values()) else spec
