"""The gates' home on plain files."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import attrs

from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath, open_private, replace_file, restrict, sync_folder
from mam_fsm.governor import counters, journal
from mam_fsm.governor.candidates import Candidate, parse
from mam_fsm.governor.decisions import Decision, bad_candidate, governor_error
from mam_fsm.governor.gates import decide
from mam_fsm.governor.ledger import in_ledger
from mam_fsm.governor.policy import MINUTE, Policy
from mam_fsm.governor.tally import Tally
from mam_fsm.locks import lock
from mam_fsm.machine.gates import Use
from mam_fsm.numbers import check_number

LOCK_TIMEOUT = 30
YEAR_9000 = 221_845_392_000

log = logging.getLogger("mam_fsm")


def evaluate_spawn(
    candidate: Mapping[str, Any],
    *,
    counters_path: StrPath,
    ledger_path: StrPath | None = None,
    now: datetime | float | None = None,
    live_lock_present: bool = False,
    decisions_path: StrPath | None = None,
    circuit_marker_path: StrPath | None = None,
    p0b_flag_path: StrPath | None = None,
    policy: Policy | None = None,
) -> dict[str, Any]:
    """Decide on a candidate with plain files, and return the record that was logged.

    Only `["decision"] == "ALLOW"` permits a spawn. A fault is a BLOCK, never an exception.
    """
    at, asked, decisions = time.time(), None, None
    with ExitStack() as stack:
        try:
            decisions = Path(
                decisions_path or Path(counters_path).with_name("spawn_decisions.jsonl")
            )
            at = _epoch(now)
            try:
                asked = parse(candidate)
            except BadInput as error:
                return _log_fault(decisions, bad_candidate(candidate, error, at), at)
            # Every name for one counters file must lead to one lock.
            real = Path(os.path.realpath(counters_path))
            files = Files(
                counters=real,
                decisions=decisions,
                marker=Path(circuit_marker_path or f"{real}.tripped"),
                ledger=Path(ledger_path) if ledger_path else None,
                flag=Path(p0b_flag_path) if p0b_flag_path else None,
            )
            stack.enter_context(files.locked())
            # The clock is read again under the lock, so that spawns are counted in order.
            at = _epoch(now)
            return _evaluate(files, policy or Policy(), asked, at, live_lock_present)
        except Exception as error:
            return _log_fault(decisions, governor_error(asked or candidate, error, at), at)


def _log_fault(decisions: Path | None, refusal: Decision, now: float) -> dict[str, Any]:
    record = journal.to_record(refusal, now)
    try:
        if decisions:
            journal.append(decisions, record)
    except ValueError as error:
        log.error("%s; not recorded: %s", error, refusal)
    return record


def _evaluate(
    files: "Files", policy: Policy, candidate: Candidate, now: float, live: bool
) -> dict[str, Any]:
    tally = files.load()
    reset = _follow_marker(files, tally, policy, now)
    usage = tally.usage(policy, candidate, candidate.family, now)
    if live:
        # The caller says only that there is no room, so a minute is a guess.
        usage = attrs.evolve(usage, live=Use(policy.max_live, now + MINUTE))
    if not usage.seen and files.ledger and in_ledger(files.ledger, candidate):
        usage = attrs.evolve(usage, seen=f"is in the ledger {files.ledger.name!r}")

    decision = decide(policy, candidate, usage)
    record = journal.to_record(decision, now, reset)
    if decision.decision == "ALLOW":
        _spend(files, tally, candidate, now, record)
        return record
    if decision.decision == "TRIP":
        # The marker goes first: counters that say "tripped" without one mean a reset.
        files.mark(str(decision))
        if tally.tripped_at is None:
            tally.clear_samples(now)
            files.save(tally)
        files.raise_flag()
    journal.append(files.decisions, record)
    return record


def _follow_marker(files: "Files", tally: Tally, policy: Policy, now: float) -> bool:
    """Make the counters, the marker and the clock agree. Say if someone has reset the circuit."""
    marked, was_tripped = files.is_marked(), tally.tripped_at is not None
    if marked != was_tripped:
        tally.clear_samples(now if marked else None)
    if tally.catch_up(policy, now) or marked != was_tripped:
        if marked and tally.tripped_at is None:
            files.unmark()
        files.save(tally)
    return was_tripped and not marked


def _spend(
    files: "Files", tally: Tally, candidate: Candidate, now: float, record: dict[str, Any]
) -> None:
    # Counted before it is logged or returned, so a crash can only waste a spawn.
    with files.counters.open("rb") if files.counters.exists() else nullcontext() as before:
        tally.spend(candidate, candidate.family, now)
        files.save(tally)
        try:
            journal.append(files.decisions, record)
        except BadInput:
            with suppress(OSError):
                if before is None:
                    files.counters.unlink()
                else:
                    replace_file(files.counters, before.read())
            raise


@attrs.frozen(kw_only=True)
class Files:
    """The files of one governor. Every error names the file at fault."""

    counters: Path
    decisions: Path
    marker: Path
    ledger: Path | None
    flag: Path | None

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock_file = self.counters.with_name(f".{self.counters.name}.lock")
        with _blame("lock the counters", self.counters):
            self.counters.parent.mkdir(parents=True, exist_ok=True)
            held = lock(lock_file, LOCK_TIMEOUT)
        if held is None:
            raise BadInput(f"another process has held {self.counters} for {LOCK_TIMEOUT} s")
        with held:
            for path in (lock_file, self.counters):
                restrict(path)
            yield

    def load(self) -> Tally:
        with _blame("read the counters", self.counters):
            if not _exists(self.counters):
                return Tally()
        return counters.read(self.counters)

    def save(self, tally: Tally) -> None:
        with _blame("write the counters", self.counters):
            counters.write(self.counters, tally)

    def is_marked(self) -> bool:
        with _blame("read the circuit marker", self.marker):
            return _exists(self.marker)

    def mark(self, cause: str) -> None:
        if self.is_marked():
            return
        with _blame("create the circuit marker", self.marker):
            self.marker.parent.mkdir(parents=True, exist_ok=True)
            with open(self.marker, "wb", opener=open_private) as file:
                file.write(f"{cause}\nRemove this file to reset the circuit.\n".encode())
            sync_folder(self.marker.parent)

    def unmark(self) -> None:
        with _blame("remove the circuit marker", self.marker):
            self.marker.unlink(missing_ok=True)

    def raise_flag(self) -> None:
        if self.flag is None:
            return
        with (
            _blame("write the flag", self.flag),
            suppress(FileNotFoundError),
            self.flag.open("r+b") as file,
        ):
            file.write(b"blocked")
            file.truncate()


def _exists(path: Path) -> bool:
    # Path.exists would take some faults for absence.
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True


@contextmanager
def _blame(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot {action} {path}: {error.strerror}") from error


def _epoch(now: object) -> float:
    if now is None:
        return time.time()
    seconds = now.timestamp() if isinstance(now, datetime) else now
    return float(check_number("now", seconds, "a datetime or epoch seconds", most=YEAR_9000))
