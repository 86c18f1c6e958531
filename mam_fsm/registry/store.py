"""The small interface that SQLite and PostgreSQL sit behind. Stores only store."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from mam_fsm.errors import RegistryBusy, RegistryReplaced
from mam_fsm.registry.schema import check_format

T = TypeVar("T")

#: How long a writer waits for one that was stopped in the middle of a commit.
BUSY_TIMEOUT = 30.0
Statement = tuple[str, Sequence[object]]


class Tx(Protocol):
    """One transaction. Its SQL is the same for every store, with `?` for parameters."""

    #: What follows a SELECT to lock its rows. If someone else has locked one, the first waits,
    #: the second passes over it, and the third has the whole transaction start again.
    for_update: str
    skip_locked: str
    no_wait: str
    #: The steps that it has stored, for the logger once they are committed.
    steps: list[tuple[str, ...]]

    @property
    def now(self) -> float:
        """The registry's time, in epoch seconds, read once for the transaction."""

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        """Run a statement, and return its rows."""

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        """Run a statement, at the latest before the next query or the commit."""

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

    def new_owner(self, on_lost: Callable[[], None]) -> Owner:
        """Start showing life. `on_lost` is called if others may take the owner for dead."""

    def listen(self) -> Bell: ...

    def horizon(self) -> int:
        """The history's `seq` up to which every row has been committed, or never will be."""

    def tidy(self) -> None:
        """Remove what killed processes left beside the tables."""

    def shrink(self) -> None:
        """Give the space of deleted rows back, if there is much of it."""

    def close(self) -> None:
        """Let go of connections. The next use opens them again."""


def reset_after_fork(reset: Callable[[T], None]) -> WeakSet[T]:
    """Return an empty set. A forked child calls `reset` on each object that has been added."""
    members: WeakSet[T] = WeakSet()

    def reset_all() -> None:
        for member in list(members):
            reset(member)

    os.register_at_fork(after_in_child=reset_all)
    return members


def replaced(name: str) -> RegistryReplaced:
    return RegistryReplaced(
        f"registry {name} was deleted or replaced while this process used it, and its jobs and "
        "budgets went with it; keep it where no clean-up reaches it, and start again"
    )


def is_installed(tx: Tx, part: str, version: int) -> bool:
    """Say whether the tables of a layer above the registry are there, and refuse newer ones."""
    found = tx.query("SELECT version FROM formats WHERE part = ?", (part,))
    if found:
        check_format(f"the registry's {part}", found[0][0], version)
    return bool(found)


def install(tx: Tx, part: str, version: int, schema: Sequence[str]) -> None:
    """Create such tables, once."""
    tx.lock("install")
    if not is_installed(tx, part, version):
        for statement in schema:
            tx.execute(statement)
        tx.execute("INSERT INTO formats VALUES (?, ?)", (part, version))


def used_inside_itself() -> RegistryBusy:
    return RegistryBusy(
        "the registry was used in the middle of its own transaction, as a signal handler can; "
        "let the handler raise or set a flag instead"
    )
