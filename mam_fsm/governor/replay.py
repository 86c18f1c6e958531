"""Deciding a recorded history again, under another policy, on tables like a registry's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mam_fsm.governor.candidates import parse
from mam_fsm.governor.counting import CANCELLED_TREE, Question, Tally, restart_circuit
from mam_fsm.governor.decisions import Decision
from mam_fsm.governor.policy import Policy
from mam_fsm.governor.tables import Scratch, Tables


def replay(
    records: Iterable[Mapping[str, Any]], policy: Policy
) -> Iterator[tuple[Decision, Decision]]:
    """Pair each recorded decision with the one that `policy` would have made.

    A record is a decision or, in a registry, an `event`: a job has `ended`, or a `reset`.
    """
    # `tables` holds what would have been spawned, and the table `allowed` what really was.
    tables = Tables.load(Scratch())
    tables.policy = policy
    tables.tx.execute("CREATE TABLE allowed (result TEXT PRIMARY KEY, job_id TEXT UNIQUE)")
    for record in records:
        event = record.get("event")
        if event == "reset" or record.get("reset"):
            restart_circuit(tables, None)
        if event == "ended":
            # `outcome` is optional in version 1 of the log.
            outcome = record.get("outcome") or ("failure" if record["failed"] else "success")
            of_job = "result = (SELECT result FROM allowed WHERE job_id = ?)"
            for spawn in tables.find(of_job, record["job_id"]):
                tables.end(spawn, record["at"], outcome)
        elif event is None:
            was = Decision.from_dict(record)
            yield was, _decide_again(tables, was, record["at"])


def _decide_again(tables: Tables, was: Decision, now: float) -> Decision:
    if was.family is None:
        return was  # a fault, which no policy would have prevented
    candidate, query = parse(was.candidate), tables.tx.query
    # A refusal that the record does not explain came from a ledger, or from the caller's lock.
    is_in_ledger = was.reason == "DEDUP_HIT" and not query(
        "SELECT 1 FROM allowed WHERE result = ?", (candidate.identity,)
    )
    is_locked = (
        was.reason == "SINGLEFLIGHT_LIVE"
        and "(max_live=" in was.detail
        and not query("SELECT 1 FROM allowed WHERE job_id > '' LIMIT 1")
    )
    question = Question(
        candidate,
        was.family,
        seen="was in the ledger" if is_in_ledger else None,
        is_locked=is_locked,
        is_in_cancelled_tree=was.detail == CANCELLED_TREE,
    )
    tally = Tally(tables, tables.policy, now)
    tally.catch_up()
    would = tally.decide(question)
    # A spawn has a job here only if both policies started it: no other job's length is known.
    tally.apply(question, would, was.job_id)
    if was.decision == "ALLOW":
        tables.tx.execute("REPLACE INTO allowed VALUES (?, ?)", (candidate.identity, was.job_id))
    return would
