"""What every benchmark gets: sizes, places, contenders in processes, and a way to report."""

import compileall
import itertools
import operator
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from benchmarks.worker import ROOT, Worker
from tests.postgres import Cluster

CACHE = ROOT / ".cache"

_RELATIONS = {
    "above": operator.gt,
    "at least": operator.ge,
    "exactly": operator.eq,
    "at most": operator.le,
    "under": operator.lt,
}


class Lab(ExitStack):
    """Leaving its `with` block ends every process and removes every file that it made."""

    def __init__(self, *, tiny, peers):
        super().__init__()
        self.tiny, self.peers = tiny, peers
        self.met, self.missed = [], []
        #: The processes of the benchmark that is running.
        self.workers = ExitStack()
        # An installed package has its bytecode, even where PYTHONDONTWRITEBYTECODE is set.
        compileall.compile_dir(ROOT / "mam_fsm", quiet=1)
        CACHE.mkdir(exist_ok=True)
        # The system's temporary folder may be in memory, where an fsync costs nothing.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(None, "bench-", CACHE)))
        self._numbers = itertools.count()

    def size(self, full, tiny):
        return tiny if self.tiny else full

    def path(self):
        """A name on disk that nothing has yet."""
        return str(self._folder / f"{next(self._numbers)}")

    @cached_property
    def cluster(self):
        # The larger log only spares the million-job load its checkpoints.
        return self.enter_context(Cluster(fsync=True, max_wal_size="4GB"))

    def database(self):
        """The URL of a new PostgreSQL database."""
        name = f"bench_{next(self._numbers)}"
        self.cluster.sql(f"CREATE DATABASE {name}")
        return f"postgresql://mam@/{name}?host={self.cluster.folder}"

    def start(self, contender, *args):
        """Start a class of `benchmarks.contenders`, such as "ours.Jobs", in its own process."""
        is_ours = contender.startswith(("ours.", "runners.", "raw.", "programs."))
        python = sys.executable if is_ours else self._peer_python
        worker = self.workers.enter_context(Worker(python, contender, args))
        worker.answer()
        return worker

    def start_all(self, contenders):
        return {name: self.start(*contender) for name, contender in contenders.items()}

    @cached_property
    def _peer_python(self):
        folder, wanted = CACHE / "peers", Path(__file__).with_name("peers.txt")
        python, installed = folder / "bin" / "python", folder / "installed.txt"
        stamp = f"{sys.version}\n{wanted.read_text()}"
        if not installed.exists() or installed.read_text() != stamp:
            print(f"Installing the peers in {folder}", file=sys.stderr)
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            subprocess.run([python, "-m", "pip", "install", "-q", "-r", wanted], check=True)
            installed.write_text(stamp)
        return python

    def show(self, name, figures):
        print(f"  {name:48}{figures}", flush=True)

    def judge(self, what, value, relation, target, unit="×"):
        line = f"{what}: {figure(value)}{unit} (target: {relation} {target:g}{unit})"
        met, verdict = _RELATIONS[relation](value, target), "-"
        if not self.tiny:
            verdict = "met" if met else "MISSED"
            (self.met if met else self.missed).append(line)
        print(f"  {verdict:8}{line}", flush=True)


def figure(value):
    """Three digits, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def timed(call, *args):
    """Return the seconds that a call takes."""
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def in_turns(contenders, rounds, measure):
    """Return each contender's list of `measure(contender, round)`.

    They take turns, and each round starts with another, so that drift slows them all alike.
    """
    names = list(contenders)
    samples = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(measure(contenders[name], turn))
    return samples
