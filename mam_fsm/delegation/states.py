"""Which states of a spec the standard handlers know. It goes by events, never by names."""

from collections.abc import Collection
from typing import NamedTuple

from mam_fsm.errors import SpecError
from mam_fsm.machine import Spec


class KnownStates(NamedTuple):
    #: The event that a worker's good report leads to: "review" or "complete".
    finish: str
    #: Where the worker is reserved, prompted or waited for.
    working: frozenset[str]
    reviewing: frozenset[str]
    #: Where a dialog is watched.
    blocked: frozenset[str]
    #: Where a job whose owner has died waits for the next.
    taken_over: frozenset[str]


def known_states(
    spec: Spec, has_checks: bool, handled: Collection[str] = (), start: str | None = None
) -> KnownStates:
    """`handled` are the states that have the caller's own handlers. Raises if no job could be run.

    A state is not known merely for having `complete` or `approve`: it may be there for a person.
    """
    edges = spec.table.edges

    def entered_by(*events: str, sources: Collection[str] = edges) -> set[str]:
        return {
            e.dst for s in sources for e in edges[s].values() if e.event in events or not events
        }

    def having(*events: str) -> frozenset[str]:
        return frozenset(state for state in edges if all(event in edges[state] for event in events))

    handled = [state for state in handled if state in edges]
    is_reviewed = has_checks or not entered_by("review").isdisjoint(handled)
    finish = "review" if is_reviewed else "complete"
    first = start or spec.initial
    before_work = {
        first,
        *entered_by("inject", "delivered", "revise"),
        *entered_by(sources=handled),
    }
    known = KnownStates(
        finish,
        working=having("inject") | having("delivered") | (having(finish) & before_work),
        reviewing=having("approve", "revise") & entered_by("review") if has_checks else frozenset(),
        blocked=having("continue") & entered_by("agent_blocked"),
        taken_over=having("continue") & entered_by("owner_lost") - entered_by("agent_blocked"),
    )

    state = first
    for event in ("inject", "delivered"):
        state = edges[state][event].dst if event in edges[state] else state
    if state in handled or (state == first and state not in known.working and known.working):
        return known
    needed = [(state, finish)]
    if (
        finish in edges[state]
        and has_checks
        and (review := edges[state][finish].dst) not in handled
    ):
        needed += [(review, "approve"), (review, "revise")]
    for state, event in needed:
        if event not in edges[state]:
            raise SpecError(
                f'spec "{spec.name}" has no "{event}" in {state}, so delegate cannot run it; '
                "give that state a handler, or use run"
            )
    return known
