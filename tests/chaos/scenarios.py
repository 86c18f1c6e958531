"""The faults on one host. Each scenario does its fault `count` times, to clients at work."""

import errno
import mmap
import random
import signal
import struct
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import attrs

from tests.chaos import linux
from tests.chaos.clients import Setup
from tests.chaos.rounds import CLIENTS, Findings, Round, some_policy, warm_up
from tests.postgres import Cluster

#: Short, so that leases run out within a round.
LEASE = 2


@attrs.define
class Stage:
    """Where one scenario runs: on SQLite, or in a `cluster`."""

    dice: random.Random
    folder: Path
    cluster: Cluster | None = None
    findings: Findings = attrs.Factory(Findings)

    @classmethod
    @contextmanager
    def open(cls, seed, cluster=None):
        with tempfile.TemporaryDirectory(prefix="mam-chaos-") as folder:
            stage = cls(random.Random(seed), Path(folder), cluster)
            warm_up(stage.location())
            yield stage

    @property
    def kills_in_a_round(self):
        """On PostgreSQL a round must outlast several leases, or no job would be taken over."""
        return 125 if self.cluster else 50

    def new_folder(self, within=None):
        return Path(tempfile.mkdtemp(dir=within or self.folder))

    def location(self, within=None):
        if self.cluster:
            return self.cluster.new_registry()
        return str(self.new_folder(within) / "registry")

    def round(self, within=None, clock=None, location=None, **options):
        """A round, by default on a new registry. One in four on SQLite keeps a mirror."""
        location = location or self.location(within)
        setup = Setup(
            location=location,
            policy=some_policy(self.dice),
            files=None if self.cluster else Path(location).with_name("governor"),
            mirror=not self.cluster and self.dice.random() < 0.25,
            lease=LEASE if self.cluster else None,
            clock=clock,
        )
        return Round(setup, self.new_folder(), self.dice, self.findings, **options)

    def turns(self, count, each_round, **options):
        """Share `count` faults among rounds: yield each round, and how many it is to suffer."""
        for done in range(0, count, each_round):
            yield self.round(**options), min(each_round, count - done)

    def count(self, what):
        self.findings.counts[what] += 1


def kills(stage, count, most=2000, **options):
    """SIGKILL at random points, which are at `most` so many bytes of a diary apart."""
    for round, share in stage.turns(count, stage.kills_in_a_round, **options):
        with round:
            for _ in range(share):
                round.kill_one(most)


def pid_namespaces(stage, count):
    """SIGKILL, with every client as process 1 of a pid namespace of its own.

    So no client can see another's process, and each has the pid of every owner that has died.
    """
    kills(stage, count, place=lambda slot: linux.new_pid_namespace())


def shared_folder(stage, count):
    """SIGKILL, with the registry on a FUSE mount."""
    behind, point = stage.new_folder(), stage.new_folder()
    with linux.mounted(point, "bindfs", behind):
        kills(stage, count, within=point)
    for database in behind.glob("*/registry/registry.db"):
        if database.read_bytes()[18] != 1:  # the header's write version, which is 2 with WAL
            stage.findings.violations.append(("folder_damaged", f"{database} uses WAL"))


def stops(stage, count, **options):
    """SIGSTOP at random points, and SIGCONT. On PostgreSQL, some stops outlast the lease."""
    pauses = [0.1, 0.5, 1.5 * LEASE] if stage.cluster else [0.02, 0.1, 0.7]
    for round, share in stage.turns(count, 25, faults=bool(stage.cluster), **options):
        with round:
            for _ in range(share):
                slot = stage.dice.randrange(CLIENTS)
                round.let_work(slot)
                round.signal(slot, signal.SIGSTOP)
                time.sleep(stage.dice.choice(pauses))
                round.signal(slot, signal.SIGCONT)
                round.let_work(slot)
                stage.count("stops")


def outage(round, fault):
    """Keep a fault up until a client has been refused, and then see every client carry on."""
    slot = round.dice.randrange(CLIENTS)
    round.let_work(slot, most=20_000)
    with fault:
        round.wait_for(slot, "fault", time.monotonic())
        round.kill_one()  # so that a new process meets it too
    recover(round)


def recover(round):
    since = time.monotonic()
    for slot in range(CLIENTS):
        round.wait_for(slot, "owns", since)


def full_disk(stage, count):
    """The disk fills, to a few pages short of its end or to the last byte, and is freed."""
    disk = stage.new_folder()

    @contextmanager
    def filled():
        ballast = disk / "ballast"
        with ballast.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            file.truncate(file.tell() - 4096 * stage.dice.choice([0, 0, 1, 3, 10]))
        yield
        ballast.unlink()

    for done in range(0, count, 5):
        with ExitStack() as stack:
            stack.enter_context(linux.mounted(disk, "mount", "-t", "tmpfs", "-o", "size=64m", "-"))
            round = stack.enter_context(stage.round(within=disk, faults=True))
            for _ in range(min(5, count - done)):
                outage(round, filled())
                stage.count("full disks")


def read_only_folder(stage, count):
    """The registry's folder is mounted read-only for a while."""
    for round, share in stage.turns(count, 5, faults=True):
        folder = Path(round.setup.location).parent
        # A mount turns read-only in a second step, which fails if a client is writing there.
        view = stage.new_folder()
        with linux.mounted(view, "mount", "--bind", "-o", "ro", folder), round:
            for _ in range(share):
                outage(round, linux.mounted(folder, "mount", "--bind", view))
                stage.count("read-only spells")


class JumpingClock:
    """The real time plus an offset, which forked processes share."""

    def __init__(self):
        self._offsets = mmap.mmap(-1, 8)
        self._jumps = mmap.mmap(-1, 8)

    def __call__(self):
        return time.time() + memoryview(self._offsets).cast("d")[0]

    @property
    def jumps(self):
        """Differs between two readings if a jump may have come between them."""
        count = struct.unpack("q", self._jumps)[0]
        return object() if count % 2 else count

    def jump(self, seconds):
        jumps = memoryview(self._jumps).cast("q")
        jumps[0] += 1
        memoryview(self._offsets).cast("d")[0] += seconds
        jumps[0] += 1


def clock_jumps(stage, count):
    """The registry's clock jumps by a second, a minute or five hours, forwards and back in turn."""
    clock = JumpingClock()
    for round, share in stage.turns(count, 50, clock=clock):
        with round:
            for number in range(share):
                round.let_work(stage.dice.randrange(CLIENTS))
                clock.jump((-1) ** number * stage.dice.choice([1, 61, 5 * 3600]))
                stage.count("clock jumps")
                if number % 5 == 0:
                    round.kill_one()


def database_crashes(stage, count):
    """Every process of the server is killed, or it is shut down, and it is started again."""
    cluster = stage.cluster
    for round, share in stage.turns(count, 5, faults=True):
        with round:
            for number in range(share):
                round.let_work(stage.dice.randrange(CLIENTS), most=20_000)
                (cluster.stop if number % 5 == 4 else cluster.kill)()
                time.sleep(stage.dice.choice([0, 0, 1.5 * LEASE]))
                cluster.start()
                recover(round)
                stage.count("restarts")
