"""Each job's log: its steps, and the typed entries between them."""

from collections.abc import Mapping
from typing import Any

import orjson

from mam_fsm.registry import inputs, passwords, rows
from mam_fsm.registry.job import Entry, EntryKind, Transition
from mam_fsm.registry.rows import Row, damaged, moment
from mam_fsm.registry.store import Tx

_ADD_STEP = """INSERT INTO history (job, version, event, src, dst, outcome, at, reason, detail)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"""
_ADD_ENTRY = """INSERT INTO entries (job, at, kind, version, text, facts, key)
    VALUES (?, ?, ?, ?, ?, ?, ?)"""


def add_step(tx: Tx, event: str, src: str, row: Row) -> None:
    """Log the step that has led to this row."""
    step = (row.seq, row.version, event, src, row.state, row.outcome, row.entered_at)
    tx.execute(_ADD_STEP, (*step, row.reason, row.detail))
    tx.steps.append((row.id, src, event, row.state, row.reason or ""))


def add(
    tx: Tx,
    row: Row,
    kind: EntryKind,
    text: str = "",
    facts: Mapping[str, Any] | None = None,
    key: str | None = None,
) -> None:
    """Log an entry. With a `key`, a resumed handler of the job's state can find it again."""
    text = inputs.as_text(text, inputs.DETAIL_LIMIT) or ""
    if kind != "report":  # a report may be a typed answer, which must come back as it was
        text = passwords.hidden(text)
    encoded = inputs.encode_data(facts) if facts else None
    key = key and _key_prefix(row) + key
    tx.execute(_ADD_ENTRY, (row.seq, tx.now, kind, row.version, text, encoded, key))


def stored_since(tx: Tx, row: Row, version: int) -> dict[str, Entry]:
    """Return, by key, the keyed entries that were logged in the job's state since a version."""
    found = _entries(tx, row, "key IS NOT NULL AND version >= ?", version)
    start = _key_prefix(row)
    return {key.removeprefix(start): entry for key, entry in found if key.startswith(start)}


def _key_prefix(row: Row) -> str:
    return f"{row.state}\n"


def step_to(tx: Tx, row: Row) -> Transition:
    """Return the step that brought a job to its state, before any takeover."""
    return _steps(tx, "job = ? AND history.version = ?", (row.seq, row.visit_version))[0]


def steps(tx: Tx, row: Row, after_version: int = 0) -> list[Transition]:
    where = "job = ? AND history.version > ? ORDER BY history.version"
    return _steps(tx, where, (row.seq, after_version))


def count_steps(tx: Tx, row: Row) -> tuple[float | None, dict[str, int]]:
    """Return the time of a job's first step, and how often each event has left it live."""
    found = tx.query(
        "SELECT event, min(at), count(*) - count(outcome) FROM history WHERE job = ? GROUP BY 1",
        (row.seq,),
    )
    return min((at for _, at, _ in found), default=None), {event: n for event, _, n in found}


def workers(tx: Tx, row: Row) -> list[str]:
    """Return the labels of the agents that have had a worker's turn in a job."""
    sql = "SELECT facts FROM entries WHERE job = ? AND kind = 'turn' ORDER BY seq"
    try:
        turns = [orjson.loads(facts) for (facts,) in tx.query(sql, (row.seq,))]
        return [*dict.fromkeys(str(turn["agent"]) for turn in turns if turn["role"] == "worker")]
    except (TypeError, ValueError, KeyError) as error:
        raise damaged(row.id, f"a turn in its log cannot be read ({error})") from error


def reason_for_state(tx: Tx, row: Row) -> str | None:
    """Return the reason of the last step that brought a job from another state."""
    sql = "SELECT reason FROM history WHERE job = ? AND src <> dst ORDER BY version DESC LIMIT 1"
    return next((reason for (reason,) in tx.query(sql, (row.seq,))), None)


def steps_between(tx: Tx, after: int, upto: int, id: str | None = None) -> list[Transition]:
    """The next batch of any job's steps, or of one's, with cursors after one and up to another."""
    where, params = ("1 = 1", ()) if id is None else ("jobs.id = ?", (id,))
    where += f" AND history.seq > ? AND history.seq <= ? ORDER BY history.seq LIMIT {rows.BATCH}"
    return _steps(tx, where, (*params, after, upto))


def _steps(tx: Tx, where: str, params: tuple[object, ...]) -> list[Transition]:
    sql = (
        "SELECT jobs.id, history.version, event, src, dst, history.outcome, history.reason, "
        "history.detail, at, history.seq FROM history JOIN jobs ON jobs.seq = history.job "
        f"WHERE {where}"
    )
    found = []
    for id, version, event, src, dst, outcome, reason, detail, at, seq in tx.query(sql, params):
        try:
            when = moment(at)
        except (TypeError, ValueError, OverflowError, OSError) as error:
            raise damaged(id, f"transition {version} has no time") from error
        found.append(Transition(id, version, event, src, dst, outcome, reason, detail, when, seq))
    return found


def entries(tx: Tx, row: Row) -> list[Entry]:
    """Return a job's whole log, in the order in which it happened."""
    found = [_as_entry(step) for step in steps(tx, row)]
    found += [entry for _, entry in _entries(tx, row, "1 = 1")]
    return sorted(found, key=lambda entry: entry.version)


def _entries(tx: Tx, row: Row, where: str, *params: object) -> list[tuple[str, Entry]]:
    sql = f"SELECT key, kind, at, version, text, facts FROM entries WHERE job = ? AND {where}"
    found = []
    for key, kind, at, version, text, facts in tx.query(f"{sql} ORDER BY seq", (row.seq, *params)):
        try:
            found.append((key, Entry(kind, moment(at), version, text, orjson.loads(facts or "{}"))))
        except (TypeError, ValueError, OverflowError, OSError) as error:
            raise damaged(row.id, f"an entry of its log cannot be read ({error})") from error
    return found


def _as_entry(step: Transition) -> Entry:
    facts = {name: getattr(step, name) for name in ("event", "src", "dst", "outcome", "reason")}
    return Entry("step", step.at, step.version, step.detail or "", facts)
