"""The worker, the validator and the reviewers of a job, checked before there is a job to fail."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Unpack

import attrs

from mam_fsm.agents.turn import Agent, BaseAgent
from mam_fsm.agents.validator import Commands, Validator
from mam_fsm.delegation import briefs
from mam_fsm.delegation.briefs import Brief
from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Limits
from mam_fsm.registry.limits import why_uncounted
from mam_fsm.running.adapters import as_agent, as_base_agent
from mam_fsm.worktrees import WorktreeOptions, Worktrees, checkout


@attrs.frozen
class Team:
    worker: Agent
    reviewers: tuple[Agent, ...] = ()
    validator: Validator | None = None
    #: If jobs have folders of their own, this runs the validator.
    worktrees: Worktrees | None = None
    worker_prompt: Callable[[Brief], str] = briefs.for_worker
    reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer

    @classmethod
    def for_each(
        cls,
        workers: Iterable[object],
        reviewers: Iterable[object] = (),
        validate: Commands | None = None,
        worker_prompt: Callable[[Brief], str] = briefs.for_worker,
        reviewer_prompt: Callable[[Brief], str] = briefs.for_reviewer,
        worktree: bool = False,
        validate_cwd: StrPath | None = None,
        *,
        allow_async: bool = False,
        **options: Unpack[WorktreeOptions],
    ) -> list["Team"]:
        """Return a team for each worker, all with the same checks.

        Raises `BadInput` if an agent cannot be reached, or no job could have a worktree.
        """
        listed = [] if isinstance(workers, str) or not isinstance(workers, Iterable) else [*workers]
        if not listed:
            raise BadInput(f"workers must be a list of one agent or more, not {workers!r:.80}")
        if not isinstance(reviewers, Iterable) or isinstance(reviewers, str):
            raise BadInput(f"reviewers must be a list of agents, not {reviewers!r}")
        for role, wording in (("worker", worker_prompt), ("reviewer", reviewer_prompt)):
            if not callable(wording):
                raise BadInput(f"{role}_prompt must be a function of a Brief, not {wording!r:.80}")
        agents = [_reachable(worker, worktree, allow_async) for worker in listed]
        panel = tuple(_reachable(reviewer, worktree, allow_async) for reviewer in reviewers)
        validator = None if validate is None else Validator(validate, validate_cwd)
        if worktree and validate_cwd is not None:
            raise BadInput("with a worktree, validators run at the job's commit; drop validate_cwd")
        if not worktree and options:
            raise BadInput(f"{min(options)} is no argument, unless it is one for worktree=True")
        if not worktree and validator:
            validator.check()
        worktrees = Worktrees(validate, **options) if worktree else None
        return [cls(a, panel, validator, worktrees, worker_prompt, reviewer_prompt) for a in agents]

    @property
    def worker_base(self) -> BaseAgent:
        """The worker's optional methods, or their defaults."""
        return as_base_agent(self.worker)

    @property
    def judges(self) -> list[Agent]:
        """The validator, if it runs where the worker does, and the reviewers."""
        return [
            *([self.validator] if self.validator and not self.worktrees else []),
            *self.reviewers,
        ]

    def state_of_work(self, folder: Path | None) -> object:
        """Return a value that changes if reviewers edit files that the validator has passed."""
        if self.worktrees or not self.validator:
            return None
        return checkout.state_of_files(Path(self.validator.cwd or folder or "."))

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
        return lengthened(spec, more) if any(more.values()) else spec


def lengthened(spec: Spec, more: Mapping[str, float]) -> Spec:
    """Add seconds to the deadlines that some states have."""
    states = [
        attrs.evolve(state, deadline=state.deadline and state.deadline + more.get(state.name, 0))
        for state in spec.states
    ]
    return attrs.evolve(spec, states=states)


def _reachable(given: object, in_worktree: bool, allow_async: bool) -> Agent:
    agent = as_agent(given, allow_async=allow_async)
    as_base_agent(agent).check()
    if in_worktree and as_base_agent(agent).address():
        raise BadInput(
            "a pane cannot move into a job's worktree; use a headless agent or a command"
        )
    if in_worktree and getattr(agent, "cwd", None):
        raise BadInput("an agent with a cwd of its own cannot move into a job's worktree")
    return agent
