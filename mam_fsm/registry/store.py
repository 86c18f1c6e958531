"""The small interface that SQLite and PostgreSQL sit behind, and the tables that both hold."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from mam_fsm.errors import RegistryError
from mam_fsm.registry.rules import Message, Row

if TYPE_CHECKING:
    from mam_fsm.registry.table import NewJob

T = TypeVar("T")
Statement = tuple[str, Sequence[object]]

#: Each store fills in its keys, which count up and are never used twice, and adds `jobs_live`: an
#: index of deadlines that holds at least the unowned jobs.
SCHEMA = (
    "CREATE TABLE formats (part TEXT PRIMARY KEY, version BIGINT NOT NULL)",
    "CREATE TABLE specs (digest TEXT PRIMARY KEY, body TEXT NOT NULL)",
    """CREATE TABLE jobs (
        seq {serial},
        id TEXT NOT NULL UNIQUE,
        spec TEXT NOT NULL,
        state TEXT NOT NULL,
        used TEXT NOT NULL,
        outcome TEXT,
        version BIGINT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        entered_at DOUBLE PRECISION NOT NULL,
        deadline_at DOUBLE PRECISION,
        owner TEXT,
        lease_until DOUBLE PRECISION,
        claimable BIGINT NOT NULL,
        reason TEXT,
        detail TEXT,
        data TEXT NOT NULL
    )""",
    "CREATE INDEX jobs_owned ON jobs (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX jobs_claimable ON jobs (seq) WHERE claimable = 1",
    """CREATE TABLE history (
        seq {history_key},
        job BIGINT NOT NULL,
        version BIGINT NOT NULL,
        event TEXT NOT NULL,
        src TEXT NOT NULL,
        dst TEXT NOT NULL,
        outcome TEXT,
        at DOUBLE PRECISION NOT NULL,
        reason TEXT,
        detail TEXT,
        UNIQUE (job, version)
    )""",
    """CREATE TABLE notes (
        seq {serial}, job BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL, note TEXT NOT NULL
    )""",
    "CREATE INDEX notes_job ON notes (job)",
    "CREATE TABLE receipts (job_id TEXT PRIMARY KEY, outcome TEXT, ended_at DOUBLE PRECISION)",
    "CREATE INDEX receipts_ended ON receipts (ended_at) WHERE ended_at IS NOT NULL",
)


def check_format(where: str, found: int, known: int) -> None:
    if found > known:
        raise RegistryError(
            f"{where} has format version {found}, and this mam-fsm reads up to {known}; "
            "upgrade mam-fsm"
        )


class Tx(Protocol):
    """One transaction. Its SQL is the same for every store, with `?` for parameters."""

    #: What follows a SELECT to lock its rows, and to pass over rows that others have locked.
    for_update: str
    skip_locked: str

    @property
    def now(self) -> float:
        """The registry's time, in epoch seconds, read once for the transaction."""

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        """Run a statement, and return its rows."""

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        """Run a statement, at the latest before the next query or the commit."""

    def insert(self, sql: str, params: Sequence[object]) -> int | None:
        """Run an INSERT of one row at most, and return its `seq`."""

    def lock(self, name: str) -> None:
        """Run one at a time with other transactions that lock this name. Call it first.

        `now` is read after it.
        """

    def lease_until(self) -> float | None:
        """The end of a new owner's lease, where owners have one."""

    def lost_at(self, owner: str, lease_until: float | None) -> float | None:
        """When an owner is known to have been gone, in the registry's time; None if alive."""


class Owner(Protocol):
    """A sign of life. It ends with its process, or when it is dropped."""

    token: str

    def drop(self) -> None:
        """Stop showing life. Never raises."""

    def recycle(self) -> None:
        """The same, if its job has ended or it never had one: its sign may serve another."""


class Bell(Protocol):
    """Tells a watcher when to look again. It may ring for nothing, or miss a ring."""

    def wait(self, seconds: float, owners: Collection[str], fd: int) -> None:
        """Return at a commit since the last call, an owner's death, or a readable `fd`."""

    def close(self) -> None: ...


class Store(Protocol):
    """A database. Its faults are `RegistryError`s. Safe across threads and `fork`."""

    #: Where it is, fit to print: never a password.
    name: str

    def read(self, work: Callable[[Tx], T]) -> T:
        """Run work that changes nothing. Commits may fall between its statements."""

    def write(self, work: Callable[[Tx], T]) -> T:
        """Run work and commit it durably, or roll it back if it raises. It may be run again."""

    def create_by_shortcut(
        self, new: "NewJob", owner: str, before: Callable[[], None]
    ) -> Row | None:
        """Commit an owned job without a read, or else None. `before` is called at each try."""

    def send_by_shortcut(self, row: Row, message: Message) -> Row | None:
        """Commit a step without reading the job, if it is still this row and is not overdue.

        None means that nothing was stored. Only the usual way settles a job or refuses a message.
        """

    def new_owner(self, on_lost: Callable[[], None]) -> Owner:
        """Start showing life. `on_lost` is called if others may take the owner for dead."""

    def listen(self) -> Bell: ...

    def horizon(self) -> int:
        """The history's `seq` up to which every row has been committed, or never will be."""

    def tidy(self) -> None:
        """Remove what killed processes left beside the tables."""

    def close(self) -> None:
        """Let go of connections. The next use opens them again."""


def install(tx: Tx, part: str, version: int, schema: Sequence[str]) -> None:
    """Create the tables of a layer above the registry, once, and refuse newer ones."""
    tx.lock("install")
    if found := tx.query("SELECT version FROM formats WHERE part = ?", (part,)):
        check_format(f"the registry's {part}", found[0][0], version)
        return
    for statement in schema:
        tx.execute(statement)
    tx.execute("INSERT INTO formats VALUES (?, ?)", (part, version))
