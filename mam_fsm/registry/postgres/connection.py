"""Connecting to PostgreSQL: the URL, and a connection that runs batches under a time limit.

psycopg connects and decodes rows, but statements are sent through its `pq` layer. Its cursors have
no time limit, so they would wait for ever on a frozen server whose kernel still answers. Its
cursors and pipeline also double the client's CPU time for each step.
"""

import math
import os
import re
import select
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import attrs
import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.types.numeric import FloatLoader

from mam_fsm.errors import BadInput, RegistryError
from mam_fsm.registry.store import Statement, reset_after_fork
from mam_fsm.text import duration, one_line, printable

# As in libpq, the user and the password end at the first @, unless a / comes before it.
_URL = re.compile(r"postgresql://(?P<login>[^@/]*@)?(?P<place>[^?]*)\??(?P<query>.*)", re.DOTALL)
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")

_MOST_PREPARED = 200
_BACKEND_PID = "SELECT pg_backend_pid()"
_SYNC, _FATAL = ExecStatus.PIPELINE_SYNC, ExecStatus.FATAL_ERROR
_IDLE, _UNKNOWN = TransactionStatus.IDLE, TransactionStatus.UNKNOWN

_COMMIT_DURABLY = """
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'"""


class Fault(Exception):
    """A failure that `Retries` either tries again or turns into a `RegistryError`."""


class Unreachable(Fault):
    """No connection could be made."""


class Disconnected(Fault):
    """The connection broke or fell silent. What was sent may have run, or may yet."""


class Refused(Fault):
    """The server answered a statement with an error, after it had run `done` of the batch."""

    def __init__(self, cause: str, sqlstate: str, done: int = 0) -> None:
        super().__init__(cause)
        self.sqlstate = sqlstate
        self.done = done


@attrs.frozen
class Address:
    """Where a registry is."""

    #: The URL without its password, fit to print.
    name: str
    schema: str
    #: For libpq, with the password.
    params: dict[str, str] = attrs.field(repr=False)


def parse_url(url: str) -> Address:
    """Read a URL. An error never quotes it, since any part of a bad URL may be a password."""
    parts = _URL.fullmatch(url)
    if parts is None or "@" in parts["place"] + parts["query"]:
        raise _malformed("it has an @ or a / out of place")
    login = parts["login"] or ""
    if "?" in login.partition(":")[0] or re.search(r"[?&]\w*password=", login):
        raise _malformed("it has an @ among its parameters")

    schema, others = None, []
    for pair in filter(None, parts["query"].split("&")):
        if pair.startswith("schema="):
            schema = unquote(pair.removeprefix("schema="))
        else:
            others.append(pair)
    if schema is not None and not _SCHEMA.fullmatch(schema):
        raise BadInput(
            "the schema in a PostgreSQL URL must be 1 to 63 lower-case letters, digits and _, "
            "and not start with a digit or pg_"
        )

    params = _libpq_params(f"postgresql://{login}{parts['place']}?{'&'.join(others)}")
    if not re.fullmatch(r"[0-9,]*", params.get("port", "")):
        raise _malformed("its port is not a number")
    user = f"{params['user']}@" if "user" in params else ""
    query = f"?schema={schema}" if schema else ""
    name = printable(f"postgresql://{user}{parts['place']}{query}")
    return Address(name, schema or "mam_fsm", params)


def _libpq_params(url: str) -> dict[str, str]:
    # libpq's own error quotes the URL, so it must not become the context of ours.
    with suppress(psycopg.Error, UnicodeError):
        return {key: str(value) for key, value in conninfo_to_dict(url).items()}
    raise _malformed("it has an unknown parameter, a space, or a stray %, = or [")


def _malformed(cause: str) -> BadInput:
    return BadInput(
        f"cannot read the PostgreSQL URL: {cause}. Write postgresql://user:password@host:port/"
        "database?schema=name, and percent-encode @ / ? & = % and spaces inside a part (@ is %40)"
    )


def _settings(schema: str, limit: float) -> dict[str, object]:
    """What the store relies on, whatever the defaults of the server, the database or the role."""
    return {
        "search_path": f'"{schema}"',
        "default_transaction_isolation": "read committed",
        "extra_float_digits": 3,
        # Half the limit, so that a wait for a lock is never mistaken for a lost connection.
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
    """A connection for one thread at a time. A fault or Ctrl-C closes it, which rolls back.

    `limit` is how long the server may be silent, in seconds. A probe changes no settings: it only
    helps another connection to detect a pooler.
    """

    def __init__(self, address: Address, limit: float, *, is_probe: bool = False) -> None:
        #: Its row in `sessions`, and how many commits it has tried.
        self.session, self.commits = os.urandom(12).hex(), 0
        self.limit = limit
        self._driver = _connect(_defaults(limit) | address.params | {"client_encoding": "UTF8"})
        self._pg = self._driver.pgconn
        # The sum of a BIGINT column is a `numeric`, which would otherwise become a Decimal.
        self._driver.adapters.register_loader("numeric", FloatLoader)
        self._decoder = Transformer(self._driver)
        self._pid = os.getpid()
        self._prepared: dict[str, bytes] = {}
        self._running = False
        self.fd = self._pg.socket
        _connections.add(self)
        self._pg.enter_pipeline_mode()
        if is_probe:
            return
        if self._is_behind_transaction_pooler(address):
            self.close()
            raise RegistryError(
                f"cannot use registry {address.name}: it is behind a pooler in transaction mode, "
                "such as PgBouncer's, which would hand our settings to other programs; use session "
                "mode, or connect to the server itself"
            )
        settings = _settings(address.schema, limit).items()
        configure = [("SELECT set_config(?, ?, false)", setting) for setting in settings]
        self.run([*configure, (_COMMIT_DURABLY, ())])

    def backend_pid(self) -> int:
        """The pid of the server process that answers. The query is never prepared there."""
        return int(self.query(_BACKEND_PID)[0][0])

    def _is_behind_transaction_pooler(self, address: Address) -> bool:
        """Say whether a pooler lends our session on the server to others between transactions."""
        ours = {self.backend_pid()}
        if ours == {self._pg.backend_pid}:  # a pooler makes up the pid that it tells its clients
            return False
        # If the probe times out, the pooler is full and keeps our session for us alone.
        with suppress(Fault), closing(Connection(address, 0.5, is_probe=True)) as other:
            for _ in range(3):
                if other.backend_pid() in ours or self.backend_pid() not in ours:
                    return True
        return False

    @property
    def idle(self) -> bool:
        """Whether it is open, and outside any transaction."""
        return not self._running and self._pg.transaction_status == _IDLE

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        return self.rows(self.run([(sql, params)])[0])

    def rows(self, result: PGresult) -> list[Any]:
        self._decoder.set_pgresult(result)
        return self._decoder.load_rows(0, result.ntuples, tuple)

    def run(self, statements: Sequence[Statement]) -> list[PGresult]:
        """Return a result for each statement, in one round trip. A failure stops the rest."""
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
        values = [None if value is None else _dump(value) for value in params]
        name = self._prepared.get(sql)
        # Lists of ids come in every length, and would crowd out the statements that recur.
        is_worth_preparing = len(values) <= 30 and sql != _BACKEND_PID
        if name is None and is_worth_preparing and len(self._prepared) < _MOST_PREPARED:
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
                raise _fault(result, len(results))
            elif result.command_status:  # the result of preparing a statement has none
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

    def drop_inherited_socket(self) -> None:
        """Drop a forked child's copy of the socket, which would keep a dead parent's locks."""
        _connections.discard(self)
        # libpq will close this descriptor one day, so its number must not be given out again.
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


def _fault(result: PGresult, done: int) -> Fault:
    def field(name: DiagnosticField) -> str:
        return one_line((result.error_field(name) or b"").decode(errors="replace"), 500)

    cause = field(DiagnosticField.MESSAGE_PRIMARY) or "the connection was lost"
    if field(DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR":
        return Disconnected(cause)
    return Refused(cause, field(DiagnosticField.SQLSTATE), done)


@lru_cache(maxsize=_MOST_PREPARED)
def _numbered(sql: str) -> bytes:
    """Turn each `?` into `$1`, `$2` and so on."""
    numbers = iter(range(1, len(sql)))
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


def _dump(value: object) -> bytes:
    if isinstance(value, str):
        if "\0" in value:  # libpq would silently cut the text there
            raise Refused("PostgreSQL cannot store a NUL character", "22021")
        return value.encode()
    return b"%d" % value if isinstance(value, int) else str(value).encode()


_connections = reset_after_fork(Connection.drop_inherited_socket)
