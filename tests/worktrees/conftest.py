import pytest

import mam_fsm
from tests.worktrees.project import Shell, new_repository


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """The user's checkout, which is the current folder. Its `./check` wants no file `bad`."""
    monkeypatch.setenv("GIT_CONFIG_SYSTEM", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    files = r"printf '#!/bin/sh\n! ls bad\n' >check; chmod +x check; echo base >base.txt"
    monkeypatch.chdir(folder := new_repository(tmp_path / "my project", files))
    return folder


@pytest.fixture
def jobs(tmp_path):
    """A registry on SQLite alone, for what does not depend on the store."""
    with mam_fsm.Registry(tmp_path / "registry") as registry:
        yield registry


@pytest.fixture
def go(repo, jobs):
    """Delegate a task in a worktree. A worker that is text is a shell script."""

    def delegate(worker="echo a >a.txt", id="j", **options):
        worker = Shell(worker) if isinstance(worker, str) else worker
        return mam_fsm.delegate(jobs, "Do it", worker=worker, id=id, worktree=True, **options)

    return delegate
