"""Fixtures for the whole suite. A test that takes `reg` or `location` runs on every store."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import mam_fsm
from mam_fsm.registry import passwords
from mam_fsm.testing import FakeClock
from tests.postgres import Cluster

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

# A run that is started in the background ignores SIGINT, and one under nohup ignores SIGHUP.
# Tests send both, and a child inherits an ignored signal but not a handled one.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    # Above the registry, the code is the same for both stores.
    for item in items:
        is_on_postgres = hasattr(item, "callspec") and "postgres" in item.callspec.id.split("-")
        if is_on_postgres and item.path.parent.name != "registry":
            item.add_marker("slow")
    yield  # `-m` selects here
    spread_panes(items)


def spread_panes(items):
    """Tests of panes mostly wait. Spread evenly among the others, they leave no core idle."""
    panes = [item for item in items if "tmux" in item.fixturenames]
    others = [item for item in items if "tmux" not in item.fixturenames]
    places = {item: n / len(kind) for kind in (panes, others) for n, item in enumerate(kind)}
    items.sort(key=places.get)


def pytest_collection_finish():
    """What was collected lives to the end, so the garbage collector need not look at it again."""
    gc.freeze()


@pytest.fixture(scope="session")
def no_tmux_servers(tmp_path_factory):
    return tmp_path_factory.mktemp("tmux")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, no_tmux_servers):
    """Keep the developer's own registry, tmux server and settings out of every test."""
    for name in list(os.environ):
        if name.startswith(("MAM_", "SKS_", "PG")) or name in ("TMUX", "TMUX_PANE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TMUX_TMPDIR", str(no_tmux_servers))


@pytest.fixture(autouse=True)
def no_earlier_passwords():
    """A process masks the password of every registry that it has opened."""
    passwords.opened.clear()


@pytest.fixture(autouse=True)
def no_registry_in_the_project():
    """A test that names no registry must leave the project's folder first."""
    default = Path(__file__).parents[1] / ".git/mam-fsm"
    was_there = default.exists()
    yield
    assert was_there or not default.exists(), f"this test, or one beside it, made {default}"


@pytest.fixture(scope="session")
def cluster():
    """A PostgreSQL server that tests share. One that stops it makes its own `Cluster`."""
    with Cluster() as shared:
        yield shared


@pytest.fixture(params=["sqlite", "postgres"])
def new_location(request, tmp_path_factory):
    """For a property test: a function that gives each example a location of its own."""
    if request.param == "postgres":
        return request.getfixturevalue("cluster").new_registry
    return lambda: tmp_path_factory.mktemp("registry")


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where a new, empty registry goes: a string for `Registry(...)` or `--registry-dir`."""
    if request.param == "postgres":
        return request.getfixturevalue("cluster").new_registry()
    return str(tmp_path / "registry")


@pytest.fixture
def reg(location):
    with mam_fsm.Registry(location) as registry:
        yield registry


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def timed(location, clock):
    """A registry on the fake clock."""
    with mam_fsm.Registry(location, clock=clock) as registry:
        yield registry


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads
