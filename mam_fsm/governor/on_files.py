"""`evaluate_spawn`: the gates on plain files, which are the counters, a marker and a ledger."""

import logging
import os
import re
import time
import zlib
from bisect import bisect_left, bisect_right
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import attrs
import orjson

from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath, open_private, read_document, replace_file, restrict, sync_folder
from mam_fsm.governor.candidates import FIELDS, Candidate, comparable, parse
from mam_fsm.governor.counting import Question, Spawn, Tally, restart_circuit
from mam_fsm.governor.decisions import Decision, append_to_log, fault, to_record
from mam_fsm.governor.policy import Policy
from mam_fsm.locks import lock
from mam_fsm.numbers import check_number
from mam_fsm.text import MIB

COUNTERS_VERSION = 1
LOCK_TIMEOUT = 30
YEAR_9000 = 221_845_392_000

_NAME_TABLES = ("results", "tasks", "families")
_WHOLE_FIELD = re.compile(rb'"(task_id|head_sha|terminal_state)"\s*:\s*("(?:[^"\\]|\\.)*")')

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
    """Decide on `candidate` with plain files, and return the record that was logged.

    Only `["decision"] == "ALLOW"` permits a spawn. A fault is a BLOCK, never an exception.

    `counters_path` holds the counts. `ledger_path` is a JSON Lines file of results that must not
    spawn. `now` is a datetime or epoch seconds. `live_lock_present` says that a spawn is live.
    `decisions_path` is the log. A TRIP creates `circuit_marker_path`, whose removal resets the
    circuit, and writes "blocked" to `p0b_flag_path` if that exists. `policy` sets the limits.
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
                return _log_fault(decisions, fault("BAD_CANDIDATE", candidate, error, at), at)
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
            return _log_fault(decisions, fault("GOVERNOR_ERROR", asked or candidate, error, at), at)


def _log_fault(decisions: Path | None, refusal: Decision, now: float) -> dict[str, Any]:
    record = to_record(refusal, now)
    try:
        if decisions:
            append_to_log(decisions, record)
    except ValueError as error:
        log.error("%s; not recorded: %s", error, refusal)
    return record


def _evaluate(
    files: "Files", policy: Policy, candidate: Candidate, now: float, is_locked: bool
) -> dict[str, Any]:
    counters, seen = files.load(), None
    if files.ledger and not counters.has(candidate.identity) and in_ledger(files.ledger, candidate):
        seen = f"is in the ledger {files.ledger.name!r}"
    tally = Tally(counters, policy, now)
    was_reset = _catch_up(files, counters, tally)

    question = Question(candidate, candidate.family, seen, is_locked)
    decision = tally.decide(question)
    record, was_tripped = to_record(decision, now, was_reset), tally.tripped_at() is not None
    tally.apply(question, decision)
    if decision.decision == "ALLOW":
        _save_spawn(files, counters, record)
        return record
    if decision.decision == "TRIP":
        # The marker goes first: counters that say "tripped" without one mean a reset.
        files.mark(str(decision))
        if not was_tripped:
            files.save(counters)
        files.raise_flag()
    append_to_log(files.decisions, record)
    return record


def _catch_up(files: "Files", counters: "Counters", tally: Tally) -> bool:
    """Make the counters agree with the marker and the clock. Say if someone reset the circuit."""
    before = (counters.times[-1:], counters.first_sample, counters.tripped_at)
    # The library keeps the marker from a trip until the first probe.
    expects_marker = counters.tripped_at is not None and tally.probe() is None
    is_marked = files.is_marked()
    if is_marked != expects_marker:
        restart_circuit(counters, tally.now if is_marked else None)
    tally.catch_up()
    if before != (counters.times[-1:], counters.first_sample, counters.tripped_at):
        files.save(counters)
    return expects_marker and not is_marked


def _save_spawn(files: "Files", counters: "Counters", record: dict[str, Any]) -> None:
    """Store an ALLOW. If a write fails, put the counters and the marker back as they were."""
    is_first_probe = counters.tripped_at is not None and counters.total == counters.first_sample + 1
    with files.counters.open("rb") if files.counters.exists() else nullcontext() as before:
        # The spawn is counted before it is logged or returned, so a crash can only waste it.
        files.save(counters)
        try:
            if is_first_probe:
                files.unmark()
            append_to_log(files.decisions, record)
        except BadInput:
            with suppress(OSError, BadInput):
                if is_first_probe:
                    files.mark("The circuit is tripped.")
                if before is None:
                    files.counters.unlink()
                else:
                    replace_file(files.counters, before.read())
            raise


@attrs.define
class Counters:
    """The `History` in a counters file. No spawn in it has a job, so none is live or late."""

    #: When each spawn was allowed. A spawn's number is its index.
    times: list[float] = attrs.Factory(list)
    #: The numbers of the spawns that failed, in order.
    failed: list[int] = attrs.Factory(list)
    #: The spawn's number, by the `_key` of the identity of each result that was allowed.
    results: dict[str, int] = attrs.Factory(dict)
    tasks: dict[str, int] = attrs.Factory(dict)
    families: dict[str, int] = attrs.Factory(dict)
    first_sample: int = 0
    tripped_at: float | None = None

    live = 0

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_document(path, 1024 * MIB)
        version = stored.get("version")
        if type(version) is int and version > COUNTERS_VERSION:
            raise BadInput(
                f"{path} has format version {version}, and this mam-fsm reads "
                f"version {COUNTERS_VERSION}; upgrade mam-fsm"
            )
        counts, names = stored.get("counts", {}), attrs.fields_dict(cls)
        if isinstance(counts, dict) and counts.keys() == names.keys():
            counts = {name: counts[name] for name in names}  # a formatter may have sorted them
        if version != COUNTERS_VERSION or stored.get("crc32") != zlib.crc32(orjson.dumps(counts)):
            raise BadInput(
                f"the counters {path} are damaged or were edited; restore the file, "
                "or remove it to start every budget again"
            )
        return cls(**counts | {name: _table_from(counts[name]) for name in _NAME_TABLES})

    def write(self, path: Path) -> None:
        counts = attrs.asdict(self, recurse=False)
        counts |= {name: _text_from(counts[name]) for name in _NAME_TABLES}
        crc32 = zlib.crc32(orjson.dumps(counts))
        stored = {"version": COUNTERS_VERSION, "crc32": crc32, "counts": counts}
        replace_file(path, orjson.dumps(stored, option=orjson.OPT_APPEND_NEWLINE))

    @property
    def total(self) -> int:
        return len(self.times)

    def spawn(self, number: int) -> Spawn:
        return Spawn(number, self.times[number], number in self.failed)

    def has(self, result: str) -> bool:
        return _key(result) in self.results

    def count(self, kind: str, name: str) -> int:
        return (self.tasks if kind == "task" else self.families).get(_key(name), 0)

    def total_at(self, moment: float) -> int:
        return bisect_right(self.times, moment)

    def failures_from(self, number: int) -> int:
        return len(self.failed) - bisect_left(self.failed, number)

    def last_good(self) -> int:
        failed = set(self.failed)
        return next((n for n in reversed(range(self.total)) if n not in failed), -1)

    def late_after(self, moment: float) -> list[Spawn]:
        return []

    def next_deadline(self, first: int) -> None:
        return None

    def add(self, candidate: Candidate, family: str, at: float, job_id: str | None) -> None:
        if candidate.failed:
            self.failed.append(self.total)
        self.results[_key(candidate.identity)] = self.total
        self.tasks[_key(candidate.task_id)] = self.count("task", candidate.task_id) + 1
        self.families[_key(family)] = self.count("family", family) + 1
        self.times.append(at)

    def cap_times(self, now: float) -> None:
        first = self.total_at(now)
        self.times[first:] = [now] * (self.total - first)


def _key(name: str) -> str:
    """A name as the file spells it. The tables keep this spelling, since converting all is slow."""
    return quote(name, safe="+,[]")


def _table_from(text: str) -> dict[str, int]:
    """Read numbers by name from one string, such as `;name=3;other=1;`."""
    pairs = (entry.partition("=") for entry in text.split(";") if entry)
    return {name: int(number) for name, _, number in pairs}


def _text_from(table: dict[str, int]) -> str:
    return ";" + "".join(f"{name}={n};" for name, n in table.items())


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

    def load(self) -> Counters:
        with _blame("read the counters", self.counters):
            if not _exists(self.counters):
                return Counters()
        return Counters.read(self.counters)

    def save(self, counters: Counters) -> None:
        with _blame("write the counters", self.counters):
            counters.write(self.counters)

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


def in_ledger(ledger: Path, candidate: Candidate) -> bool:
    """Say whether the ledger has this result. Raise if a damaged line might be it."""
    with _blame("read the ledger", ledger):
        try:
            lines = ledger.read_bytes().splitlines()
        except FileNotFoundError:
            return False
    wanted = {name: comparable(name, candidate.fields[name]) for name in FIELDS}

    suspects = []
    for number, raw in enumerate(lines, 1):
        if line := raw.removeprefix(BOM_UTF8).strip():
            fields = _result_in(line)
            if fields == wanted:
                return True
            if fields is None and _might_be(line, wanted):
                suspects.append(number)
    if suspects:
        raise BadInput(
            f"line {suspects[0]} of the ledger {ledger} is not a whole UTF-8 JSON object with "
            f"{', '.join(FIELDS)}, and might be this result; repair or remove it"
        )
    return False


def _result_in(line: bytes) -> dict[str, str] | None:
    try:
        row = orjson.loads(line)
        return {name: comparable(name, row[name]) for name in FIELDS}
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _might_be(line: bytes, wanted: dict[str, str]) -> bool:
    """A damaged line is harmless only if a whole field shows that it is about something else."""
    # After a torn record, a careless writer puts the next one on the same line.
    for record in line.split(b"{")[1:] or [line]:
        fields = {}
        for name, value in _WHOLE_FIELD.findall(record):
            with suppress(ValueError):
                fields[name.decode()] = comparable(name.decode(), orjson.loads(value))
        if fields.items() <= wanted.items():
            return True
    return False
