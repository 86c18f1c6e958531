"""The standard handlers: a worker's turn, its review, and the wait for a dialog.

They are ordinary handlers, which use only public names of the runner and the registry. Their
prompts are in `briefs.py`. Each reads what it needs from the job's log, and so any owner can go on.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from mam_fsm.agents.turn import Report, Turn
from mam_fsm.delegation.briefs import (
    Brief,
    last_objections,
    last_result,
    last_worker_turn,
    objections_by_reviewer,
    result_data,
    round_of,
    with_messages,
)
from mam_fsm.delegation.team import Team
from mam_fsm.errors import AgentError
from mam_fsm.registry import Entry
from mam_fsm.running import AgentFailed, AsyncVisit, Step, Visit


@attrs.define
class StandardHandlers:
    """A team at work on one job."""

    team: Team
    task: str
    #: The event that a worker's good report leads to: "review" or "complete".
    finish: str
    #: What an earlier try at this task was last told to change.
    earlier_objections: tuple[str, ...] = ()
    #: What people said when they retried the job: each `text`, and the `report` that it replies to.
    messages: Sequence[Mapping[str, str]] = ()

    async def work(self, visit: AsyncVisit) -> Step:
        """One turn of the worker, which takes the job from `pending` to the end of `running`."""
        return await self._ask_worker(visit, self._brief(visit, await visit.log()), "inject")

    async def review(self, visit: AsyncVisit) -> Step:
        """The validators, then the reviewers, and then the worker again if any of them objects."""
        log = await visit.log()
        team, brief = self.team, self._brief(visit, log)
        folder = None if team.worktrees else await visit.call(lambda: self._folder_of_the_work(log))
        reports = await self._validate(visit, brief.round, folder)
        if team.reviewers and not _objections(reports):
            validated = await visit.call(lambda: team.state_of_work(folder))
            reports |= await self._ask_reviewers(visit, brief, folder or visit.folder, log)
            is_edited = await visit.call(lambda: team.state_of_work(folder)) != validated
            if is_edited and not _objections(reports):
                reports |= await self._validate(visit, brief.round, folder)
        if objections := _objections(reports):
            # The worker's pane may be reviewing another job, which takes longer than the next
            # state allows. So "revise" is sent only once the worker is free.
            again = attrs.evolve(brief, round=brief.round + 1, objections=objections)
            return await self._ask_worker(visit, again, Step("revise", detail=_transcript(reports)))
        return Step("approve", detail=_transcript(reports) or None)

    async def _validate(
        self, visit: AsyncVisit, round: int, folder: Path | None
    ) -> dict[str, Report]:
        if trees := self.team.worktrees:
            objection = await visit.call(lambda: trees.check(visit, round=round))
            passed = Report("approve", f"The commit {visit.job.data.get('commit')} passed.")
            return {"validate": Report("revise", objection) if objection else passed}
        panel = {"validate": self.team.validator} if self.team.validator else {}
        return await visit.ask_all(
            panel, "Validate", "reviewer", key=f"round {round}", round=round, folder=folder
        )

    async def _ask_reviewers(
        self, visit: AsyncVisit, brief: Brief, folder: Path | None, log: Sequence[Entry]
    ) -> dict[str, Report]:
        team, own = self.team, objections_by_reviewer(log)
        panel = {f"reviewer {n}": agent for n, agent in enumerate(team.reviewers, 1)}

        def prompts() -> dict[str, str]:
            change = attrs.asdict(team.worktrees.change(visit)) if team.worktrees else {}
            shared = attrs.evolve(brief, folder=folder, **change)
            briefs = {name: attrs.evolve(shared, own_objection=own.get(name, "")) for name in panel}
            return {name: team.reviewer_prompt(its) for name, its in briefs.items()}

        key, round = f"round {brief.round}", brief.round
        return await visit.ask_all(
            panel, await visit.call(prompts), "reviewer", key=key, round=round, folder=folder
        )

    def wait_for_person(self, visit: Visit) -> str | None:
        """Watch a dialog in the worker's pane, until a person has answered it."""
        self.team.worker_base.wait_until_unblocked(Turn("", job_id=visit.job.id, stop=visit.stop))
        return None if visit.stop.is_set() else "continue"

    async def _ask_worker(self, visit: AsyncVisit, brief: Brief, on_free: str | Step) -> Step:
        team, trees = self.team, self.team.worktrees
        folder = await visit.call(lambda: trees.open(visit) if trees else team.worker_base.folder())
        brief = attrs.evolve(brief, folder=folder)
        try:
            report = await visit.ask(
                team.worker,
                await visit.call(lambda: team.worker_prompt(brief)),
                session="worker",
                key=f"round {brief.round}",
                round=brief.round,
                folder=folder,
                on_free=on_free,
                on_delivered="delivered",
            )
        except AgentError as fault:
            with suppress(AgentError):  # work that has failed goes on the branch too, if it can
                await self._commit(visit)
            if not isinstance(fault, AgentFailed):
                raise
            result = result_data(visit.job.data, fault.report.text)
            raise AgentError(fault.reason, fault.detail, data=result) from fault
        await self._commit(visit)
        result = result_data(visit.job.data, report.text)
        return Step(self.finish, detail=report.text or None, data=result)

    async def _commit(self, visit: AsyncVisit) -> None:
        if trees := self.team.worktrees:
            await visit.call(lambda: trees.commit(visit))

    def _brief(self, visit: AsyncVisit, log: Sequence[Entry]) -> Brief:
        objections = last_objections(log) or self.earlier_objections
        task = with_messages(self.task, self.messages)
        return Brief(task, round_of(log), last_result(visit.job, log), objections)

    def _folder_of_the_work(self, log: Sequence[Entry]) -> Path | None:
        """The worker may have changed its folder during its turn, or be another host's pane."""
        worker, turn = self.team.worker_base, last_worker_turn(log)
        is_same_pane = turn.get("address") and turn["address"] == worker.address()
        if turn.get("folder") and not is_same_pane and Path(turn["folder"]).is_dir():
            return Path(turn["folder"])
        return worker.folder()


def _objections(reports: Mapping[str, Report]) -> tuple[str, ...]:
    return tuple(report.text for report in reports.values() if report.verdict != "approve")


def _transcript(reports: Mapping[str, Report]) -> str:
    """Reports as people read them in a step's detail. Objections come first."""
    ordered = sorted(reports.items(), key=lambda named: named[1].verdict != "revise")
    return "\n\n".join(f"{name}: {r.verdict}\n{r.text}".rstrip() for name, r in ordered)
