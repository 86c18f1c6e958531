"""One connection, which runs a batch of statements in one round trip and under a time limit.

It drives psycopg's `pq` layer itself. A cursor has no time limit, so it would wait for ever on a
server that is frozen while its kernel still answers.
"""

import math
import os
import re
import select
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from mam_fsm.errors import RegistryError
from mam_fsm.registry.postgres.address import Address
from mam_fsm.registry.postgres.faults import Disconnected, Fault, Refused, Unreachable
from mam_fsm.registry.store import Statement
from mam_fsm.text import duration, one_line

_MOST_PREPARED = 200
_BACKEND = "SELECT pg_backend_pid()"
_SYNC, _FATAL = ExecStatus.PIPELINE_SYNC, ExecStatus.FATAL_ERROR
_IDLE, _UNKNOWN = TransactionStatus.IDLE, TransactionStatus.UNKNOWN

#: By type oid: bool; int8, int2, int4 and oid; float4, float8 and numeric. The rest is text.
_LOADERS: dict[int, Callable[[bytes], object]] = {
    16: b"t".__eq__,
    **dict.fromkeys((20, 21, 23, 26), int),
    **dict.fromkeys((700, 701, 1700), float),
}

_COMMIT_DURABLY = """
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""


def _settings(schema: str, limit: float) -> dict[str, object]:
    """What the store relies on, whatever the defaults of the server, the database or the role."""
    return {
        "search_path": f'"{schema}"',
        "default_transaction_isolation": "read committed",
        "extra_float_digits": 3,
        # A wait for a lock is answered before we would take its silence for a lost connection.
        "lock_timeout": round(limit * 500),
        "idle_in_transaction_session_timeout": round(limit * 1000),
        "statement_timeout": 60_000,
        "tcp_keepalives_idle": 30,
        "tcp_keepalives_interval": 10,
        "tcp_keepalives_count": 3,
        # A plan that was prepared while a table was small is still in use when it is large.
        "enable_seqscan": "off",
        "jit": "off",
    }


def _defaults(limit: float) -> dict[str, object]:
    """Connection parameters that the URL may override."""
    return {
        "fallback_application_name": "mam-fsm",
        "connect_timeout": max(2, math.ceil(limit)),
        "keepalives_idle": math.ceil(limit),
        "keepalives_interval": math.ceil(limit / 3),
        "keepalives_count": 3,
    }


class _Driver(psycopg.Connection[Any]):
    def __del__(self, *_: object) -> None:
        """A registry need not be closed, so do not warn. The `PGconn` closes itself."""


class Connection:
    """For one thread at a time. Any fault or interruption closes it, which rolls back."""

    def __init__(self, address: Address, limit: float, *, is_probe: bool = False) -> None:
        #: Its row in `sessions`, and how many commits it has tried.
        self.session, self.commits = os.urandom(12).hex(), 0
        #: How long the server may be silent, in seconds.
        self.limit = limit
        self._driver = _connect(_defaults(limit) | address.params | {"client_encoding": "UTF8"})
        self._pg = self._driver.pgconn
        self._pid = os.getpid()
        self._prepared: dict[str, bytes] = {}
        self._running = False
        self.fd = self._pg.socket
        _connections.add(self)
        self._pg.enter_pipeline_mode()
        if is_probe:
            return
        if self._is_shared(address):
            self.close()
            raise RegistryError(
                f"cannot use registry {address.name}: it is behind a pooler in transaction mode, "
                "such as PgBouncer's, which would hand our settings to other programs; use session "
                "mode, or connect to the server itself"
            )
        settings = _settings(address.schema, limit).items()
        configure = [("SELECT set_config(?, ?, false)", setting) for setting in settings]
        self.run([*configure, (_COMMIT_DURABLY, ())])

    def backend(self) -> int:
        """The pid of the server's process that answers now. Asking leaves nothing in it."""
        return int(self.query(_BACKEND)[0][0])

    def _is_shared(self, address: Address) -> bool:
        """Say whether a pooler lends our session on the server to others between transactions."""
        ours = {self.backend()}
        if ours == {self._pg.backend_pid}:  # a pooler makes up the pid that it tells its clients
            return False
        # A second client that a full pool keeps waiting shows that ours is not lent.
        with suppress(Fault), closing(Connection(address, 0.5, is_probe=True)) as other:
            for _ in range(3):
                if other.backend() in ours or self.backend() not in ours:
                    return True
        return False

    @property
    def idle(self) -> bool:
        """Whether it is open, and outside any transaction."""
        return not self._running and self._pg.transaction_status == _IDLE

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        return rows(self.run([(sql, params)])[0])

    def run(self, statements: Sequence[Statement]) -> list[PGresult]:
        """Return a result for each statement. The first to fail stops the rest."""
        try:
            self._running = True
            for sql, params in statements:
                self._send(sql, params)
            self._pg.pipeline_sync()
            while self._pg.flush():
                self._wait(select.POLLIN | select.POLLOUT)
            results = self._receive()
            self._running = False
            return results
        except psycopg.Error as error:
            cause = one_line(str(error))
        finally:
            if self._running:
                self.close()
        raise Disconnected(cause)

    def _send(self, sql: str, params: Sequence[object]) -> None:
        values = [None if value is None else _dump(value) for value in params] if params else []
        name = self._prepared.get(sql)
        # Lists of ids come in every length, and would crowd out the statements that recur.
        if (
            name is None
            and sql != _BACKEND
            and len(values) <= 30
            and len(self._prepared) < _MOST_PREPARED
        ):
            name = self._prepared[sql] = b"s%d" % len(self._prepared)
            self._pg.send_prepare(name, _numbered(sql))
        if name is None:
            self._pg.send_query_params(_numbered(sql), values)
        else:
            self._pg.send_query_prepared(name, values)

    def _receive(self) -> list[PGresult]:
        pg = self._pg
        results: list[PGresult] = []
        while True:
            while pg.is_busy():
                self._wait(select.POLLIN)
            result = pg.get_result()
            if result is None:  # between two statements
                if pg.transaction_status == _UNKNOWN:
                    raise Disconnected("the server closed the connection")
            elif (status := result.status) == _SYNC:
                return results
            elif status == _FATAL:
                raise _fault(result, results)
            elif result.command_status:  # preparing has none
                results.append(result)

    def _wait(self, events: int) -> None:
        poll = select.poll()
        poll.register(self.fd, events)
        if not poll.poll(20):
            # Behind some TLS proxies, the end of an answer stays in OpenSSL, where poll is blind.
            self._pg.consume_input()
            if not self._pg.is_busy():
                return
            if not poll.poll(self.limit * 1000):
                raise Disconnected(f"the server did not answer for {duration(self.limit)}")
        self._pg.consume_input()

    def notified(self) -> bool:
        """Take the notifications that have come, and say whether there were any."""
        with suppress(psycopg.Error):
            self._pg.consume_input()
            return bool(list(iter(self._pg.notifies, None)))
        raise Disconnected("the server closed the connection")

    def close(self) -> None:
        if self._pid == os.getpid():
            self._pg.finish()

    def disown(self) -> None:
        """In a forked child, whose copy of the socket would outlive its parent's transaction."""
        # The descriptor's number stays taken, since libpq still believes that it is its own.
        if self._pg.transaction_status != _UNKNOWN:
            with suppress(OSError), open(os.devnull, "rb") as nothing:  # noqa: PTH123
                os.dup2(nothing.fileno(), self.fd, inheritable=False)


def _connect(params: dict[str, Any]) -> _Driver:
    try:
        return _Driver.connect(autocommit=True, **params)
    except (psycopg.Error, OSError, UnicodeError) as error:
        cause = one_line(str(error), 500)
    # Raised out here, since psycopg's error holds the password, and would be our context.
    raise Unreachable(cause.removeprefix("connection failed: ").removeprefix("connection is bad: "))


def _fault(result: PGresult, done: list[PGresult]) -> Fault:
    def field(name: DiagnosticField) -> str:
        return one_line((result.error_field(name) or b"").decode(errors="replace"), 500)

    cause = field(DiagnosticField.MESSAGE_PRIMARY) or "the connection was lost"
    if field(DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR":
        return Disconnected(cause)
    return Refused(cause, field(DiagnosticField.SQLSTATE), done)


@lru_cache(maxsize=_MOST_PREPARED)
def _numbered(sql: str) -> bytes:
    numbers = iter(range(1, len(sql)))
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


def _dump(value: object) -> bytes:
    if isinstance(value, str):
        if "\0" in value:  # libpq would silently cut the text there
            raise Refused("PostgreSQL cannot store a NUL character", "22021")
        return value.encode()
    return b"%d" % value if isinstance(value, int) else str(value).encode()


def rows(result: PGresult) -> list[Any]:
    loaders = [_LOADERS.get(result.ftype(column), bytes.decode) for column in range(result.nfields)]
    return [
        tuple(
            None if (value := result.get_value(row, column)) is None else load(value)
            for column, load in enumerate(loaders)
        )
        for row in range(result.ntuples)
    ]


_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _disown() -> None:
    for connection in _connections:
        connection.disown()
    _connections.clear()


os.register_at_fork(after_in_child=_disown)
