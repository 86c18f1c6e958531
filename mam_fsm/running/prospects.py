"""Whether a server that has nothing to run could get something, with no person's help."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

from mam_fsm.machine import Spec
from mam_fsm.registry import claiming, families, queries, rules, stored_specs
from mam_fsm.registry.rows import DamagedJob, Row, read_data
from mam_fsm.registry.store import Tx
from mam_fsm.running.handlers import Program

#: A job that its clocks have moved this often is taken to go round its waits until it fails.
_MOST_STEPS = 1000


class Prospects:
    def __init__(
        self, program_for: Callable[[Spec], Program | None], would_take: Callable[[Tx, Row], bool]
    ) -> None:
        self._program_for, self._would_take = program_for, would_take
        #: The job that last gave hope. It is tried first, so that a long queue is not read again.
        self._last_hope = 0

    def any(self, tx: Tx) -> bool:
        """Say whether an unowned job can reach a handler by clocks or live dependencies alone."""
        last = queries.rows(tx, "seq = ? AND owner IS NULL AND outcome IS NULL", self._last_hope)
        for row in chain(last, self._unowned(tx)):
            with suppress(DamagedJob):
                if not row.reserved and self._gives_hope(tx, row):
                    self._last_hope = row.seq
                    return True
        return False

    def _unowned(self, tx: Tx) -> Iterator[Row]:
        yield from claiming.waiting(tx, lambda spec, _: self._program_for(spec) is not None)
        yield from queries.rows(tx, "owner IS NULL AND deadline_at IS NOT NULL AND unmet > 0")

    def _gives_hope(self, tx: Tx, row: Row) -> bool:
        if (program := self._program_for(stored_specs.load(tx, row))) is None:
            return False
        read_data(row)
        # A dependency that is ours and unowned gives hope by itself, or else waits for a person.
        for needed in families.unmet_needs(tx, row) if row.unmet else ():
            if needed.owner is None and self._program_for(stored_specs.load(tx, needed)):
                return False
        if row.state in program.actions:
            return self._would_take(tx, row)
        for _ in range(_MOST_STEPS):
            _, row = rules.receive(row, program.spec, *rules.overdue_step(row, program.spec, None))
            if row.state not in program.waits:
                break
        return row.state in program.actions
