"""Those who will do a task and judge it, checked before there is a job to fail."""

from collections.abc import Callable, Iterable, Mapping

import attrs

from mam_fsm.agents.turn import Agent
from mam_fsm.delegation import prompts
from mam_fsm.delegation.prompts import Brief
from mam_fsm.delegation.validator import Commands, Validator
from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath
from mam_fsm.machine import Spec
from mam_fsm.registry import Limits
from mam_fsm.registry.limits import why_uncounted
from mam_fsm.running.adapters import as_agent, extras


@attrs.frozen
class Team:
    worker: Agent
    #: Each panel's agents, by seat. A panel is asked only if all of the one before approve.
    panels: tuple[Mapping[str, Agent], ...]
    worker_prompt: Callable[[Brief], str] = prompts.for_worker
    reviewer_prompt: Callable[[Brief], str] = prompts.for_reviewer

    @classmethod
    def of(
        cls,
        worker: object,
        reviewers: Iterable[object] = (),
        validate: Commands | None = None,
        validate_cwd: StrPath | None = None,
        worker_prompt: Callable[[Brief], str] = prompts.for_worker,
        reviewer_prompt: Callable[[Brief], str] = prompts.for_reviewer,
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
            extras(agent).check()
        return team

    @property
    def judges(self) -> list[Agent]:
        """The validator and the reviewers."""
        return [agent for panel in self.panels for agent in panel.values()]

    def why_uncounted(self, limits: Limits) -> str | None:
        """Say which of the agents a limit on money or tokens would count nothing for."""
        agents = (extras(a) for a in (self.worker, *self.judges) if not isinstance(a, Validator))
        problems = (why_uncounted(limits, a.label(), a.reported_usage()) for a in agents)
        return next(filter(None, problems), None)

    def check_limits(self, limits: Limits) -> None:
        if problem := self.why_uncounted(limits):
            raise BadInput(problem)

    def has_panes_of(self, open_turns: Mapping[str, str]) -> bool:
        """Say whether each of a job's uncollected turns is in the pane that has that seat here."""
        seats = {seat: agent for panel in self.panels for seat, agent in panel.items()}
        seats["worker"] = self.worker
        return all(
            seat in seats and extras(seats[seat]).address() == address
            for seat, address in open_turns.items()
        )

    def stretched(self, spec: Spec) -> Spec:
        """Give a built-in spec the time to tell of a failed delivery before that times out."""
        slowest = max((extras(agent).delivery_limit for agent in self.judges), default=0)
        injecting = spec.state("injecting").deadline or 0
        more = {
            "injecting": max(0, extras(self.worker).delivery_limit + 5 - injecting),
            "reviewing": max(0, slowest - 60),
        }
        states = [
            attrs.evolve(state, deadline=state.deadline + more[state.name])
            if state.deadline and more.get(state.name)
            else state
            for state in spec.states
        ]
        return attrs.evolve(spec, states=states) if any(more.values()) else spec
