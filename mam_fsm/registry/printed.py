"""What agents print in their turns, stored as it comes and within a bound.

Sizes are in characters. A *piece* knows its position in all that its turn printed, so a reader can
tell how much is left out before it.
"""

import logging
import threading
from collections.abc import Sequence
from io import StringIO
from typing import NamedTuple

from mam_fsm.registry import passwords, rows
from mam_fsm.registry.core import Core
from mam_fsm.registry.rows import Row
from mam_fsm.registry.store import Tx
from mam_fsm.text import storable

#: A turn or a job that prints more than its limit loses the middle.
TURN_LIMIT = 1_000_000
JOB_LIMIT = 16_000_000
_HALF = TURN_LIMIT // 2
_PIECE = 20_000
#: Seconds between writes, and the longest that the end of a turn waits for its last write.
_PERIOD = 0.5
_LAST_WRITE = 5.0


class Piece(NamedTuple):
    seq: int
    turn: str
    position: int
    text: str


class Recorder:
    """Takes one turn's output without blocking, and has a thread of its own store it."""

    def __init__(self, core: Core, id: str, turn: str) -> None:
        self._core, self._id, self._turn = core, id, turn
        self._lock, self._closed = threading.Lock(), threading.Event()
        self.writer: threading.Thread | None = None
        #: What is not yet stored, of the turn's first half million characters and of the rest.
        self._start, self._end = StringIO(), StringIO()
        self._size = 0
        self._secrets: Sequence[str] = ()
        #: The end of an unfinished line, which may be the start of a password.
        self._held = ""

    def add(self, text: str) -> None:
        with self._lock:
            if self.writer is None:
                self._secrets = passwords.spellings(self._core.where)
                self.writer = threading.Thread(target=self._write_until_closed, daemon=True)
                self.writer.start()
            text = passwords.masked(self._held + text, self._secrets)
            held = 0 if text.endswith("\n") else max(map(len, self._secrets), default=0)
            cut = max(len(text) - held, 0)
            self._keep(text[:cut])
            self._held = text[cut:]

    def close(self) -> None:
        with self._lock:
            self._keep(self._held)
        self._closed.set()
        if self.writer:
            self.writer.join(_LAST_WRITE)

    def _keep(self, text: str) -> None:
        room = max(_HALF - self._size, 0)
        self._size += len(text)
        self._start.write(text[:room])
        self._end.write(text[room:][-_HALF:])
        if self._end.tell() > TURN_LIMIT:
            end, self._end = self._end.getvalue(), StringIO()
            self._end.write(end[-_HALF:])

    def _write_until_closed(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_PERIOD)
            with self._lock:
                start, end = self._start.getvalue(), self._end.getvalue()[-_HALF:]
                self._start, self._end, size = StringIO(), StringIO(), self._size
            runs = ((min(size, _HALF) - len(start), start), (size - len(end), end))
            new = {
                position + n: storable(text[n : n + _PIECE])
                for position, text in runs
                for n in range(0, len(text), _PIECE)
            }
            try:
                if new:
                    self._core.write(_add, self._id, self._turn, new, size)
            except Exception as error:  # no turn is lost for want of its record
                log = logging.getLogger("mam_fsm")
                log.warning("job %s: some output was not recorded: %s", self._id, error)


def _add(tx: Tx, id: str, turn: str, new: dict[int, str], printed_so_far: int) -> None:
    """Store a turn's new pieces, given by position, and drop what is then over a limit."""
    job = rows.load(tx, id, tx.for_update).seq
    newest = tx.query("SELECT job_size FROM printed WHERE job = ? ORDER BY seq DESC LIMIT 1", [job])
    middle = "FROM printed WHERE job = ? AND turn = ? AND position >= ? AND position < ?"
    place = (job, turn, _HALF, printed_so_far - _HALF)
    size = sum(size for (size,) in newest) + sum(map(len, new.values()))
    size -= sum(length for (length,) in tx.query(f"SELECT length(text) {middle}", place))
    tx.execute(f"DELETE {middle}", place)
    if size > JOB_LIMIT:
        size -= _drop_middle_of_job(tx, job)
    for position, text in new.items():
        sql = "INSERT INTO printed (job, turn, position, text, job_size) VALUES (?, ?, ?, ?, ?)"
        tx.execute(sql, (job, turn, position, text, size))


def _drop_middle_of_job(tx: Tx, job: int) -> int:
    """Drop the second quarter of a full record, and return how much that was."""
    sql = "SELECT seq, length(text) FROM printed WHERE job = ? ORDER BY seq"
    before, dropped = 0, {}
    for seq, size in tx.query(sql, (job,)):
        if JOB_LIMIT // 4 <= before < JOB_LIMIT // 2:
            dropped[seq] = size
        before += size
    among, span = "job = ? AND seq BETWEEN ? AND ?", (job, min(dropped), max(dropped))
    # Each turn keeps one empty piece, whose position says how much the turn has lost.
    last_pieces = f"SELECT max(seq) FROM printed WHERE {among} GROUP BY turn"
    tx.execute(f"DELETE FROM printed WHERE {among} AND seq NOT IN ({last_pieces})", span * 2)
    emptied = "position = position + length(text), text = ''"
    tx.execute(f"UPDATE printed SET {emptied} WHERE {among}", span)
    return sum(dropped.values())


def pieces(tx: Tx, row: Row, after: int = 0) -> list[Piece]:
    sql = "SELECT seq, turn, position, text FROM printed WHERE job = ? AND seq > ? ORDER BY seq"
    return [Piece(*found) for found in tx.query(sql, (row.seq, after))]


def by_turn(found: Sequence[Piece], read_up_to: dict[str, int]) -> dict[str, str]:
    """Join each turn's pieces, and mark the gaps. `read_up_to` has each turn's next position."""
    texts: dict[str, list[str]] = {}
    for _, turn, position, text in found:
        gap = position - read_up_to.get(turn, 0)
        mark = f"\n[… {gap:,} characters left out …]\n" if gap else ""
        texts.setdefault(turn, []).append(mark + text)
        read_up_to[turn] = position + len(text)
    return {turn: "".join(parts) for turn, parts in texts.items()}
