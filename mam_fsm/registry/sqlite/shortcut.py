"""An owner's step with no read before it, from the row as the owner last wrote it."""

from typing import TYPE_CHECKING

from mam_fsm.errors import MamError
from mam_fsm.registry import rules, stored_specs, table
from mam_fsm.registry.rules import Message, Row

if TYPE_CHECKING:
    from mam_fsm.registry.sqlite.store import SqliteTx


def send(old: Row, message: Message, tx: "SqliteTx") -> Row | None:
    if table.overdue(tx, old):
        return None
    spec = stored_specs.load(tx, old)
    try:
        event, new = rules.receive(old, spec, message, tx.now)
    except MamError:
        return None
    update, *rest = table.writes(old, event, new, spec)
    if not tx.run(*update).rowcount:
        return None
    for statement in rest:
        tx.run(*statement)
    return new
