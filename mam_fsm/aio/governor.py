"""The governor, awaited."""

from mam_fsm import governor as sync
from mam_fsm.aio.registry import Registry
from mam_fsm.aio.runtime import Twin, awaited, iterated
from mam_fsm.errors import BadInput
from mam_fsm.governor import Policy
from mam_fsm.machine import Spec


class Governor(Twin[sync.Governor]):
    """`mam_fsm.Governor`, awaited.

    `registry` is an `aio.Registry`, `policy` sets the limits, and `spec` is for the new jobs.
    """

    def __init__(
        self, registry: Registry, policy: Policy | None = None, spec: Spec | None = None
    ) -> None:
        if not isinstance(registry, Registry):
            raise BadInput(f"aio.Governor needs an aio.Registry, not {registry!r:.80}")
        super().__init__(lambda: sync.Governor(registry.sync, policy, spec), registry.pool)
        self.registry = registry
        self.policy = policy or Policy()

    evaluate = awaited(sync.Governor.evaluate)
    check = awaited(sync.Governor.check)
    submit = awaited(sync.Governor.submit)
    drain = awaited(sync.Governor.drain)
    decisions = awaited(sync.Governor.decisions)
    reset = awaited(sync.Governor.reset)
    status = awaited(sync.Governor.status)
    replay = awaited(sync.Governor.replay)
    prune = awaited(sync.Governor.prune)
    iter_decisions = iterated(sync.Governor.iter_decisions)
    iter_replay = iterated(sync.Governor.iter_replay)
