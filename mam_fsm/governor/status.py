"""Each budget's use, at one instant."""

from datetime import datetime
from typing import Any

import attrs
import orjson

from mam_fsm.governor import gates
from mam_fsm.governor.decisions import Decision
from mam_fsm.governor.gates import Counts
from mam_fsm.governor.policy import Policy
from mam_fsm.machine.gates import Budget, not_before


@attrs.frozen(kw_only=True)
class Status:
    """What `Governor.status` returns."""

    policy: Policy
    #: How many spawns have ever been allowed.
    spawns: int
    queued: int
    tripped_at: datetime | None
    #: The end of the cool-down. None if there is no trip, or only a reset ends it.
    tripped_until: datetime | None
    budgets: tuple[Budget, ...]
    #: What the head of the queue would be told now.
    next: Decision | None

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data, keyed as the fields."""
        plain: dict[str, Any] = orjson.loads(
            orjson.dumps(attrs.asdict(self), option=orjson.OPT_UTC_Z)
        )
        return plain


def status_of(
    policy: Policy, usage: Counts, spawns: int, queued: int, next: Decision | None
) -> Status:
    budgets = (
        *gates.live_budgets(policy, usage),
        *gates.rate_budgets(policy, usage),
        *(gates.loop_budgets(policy, usage) if usage.task_id else ()),
        *gates.circuit_budgets(policy, usage),
        Budget("max_queued", queued, policy.max_queued, f"{queued} in the queue"),
    )
    return Status(
        policy=policy,
        spawns=spawns,
        queued=queued,
        tripped_at=not_before(usage.tripped_at),
        tripped_until=not_before(gates.cooled_at(policy, usage.tripped_at)),
        budgets=budgets,
        next=next,
    )
