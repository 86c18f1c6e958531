"""What set-up made stays out of the commit, and takes none of the work with it."""

from pathlib import Path

import pytest

from mam_fsm.worktrees.pruning import why_keep
from tests.worktrees.project import Shell, changed, commit

SETUP = """mkdir -p docs/api data/raw env node_modules
touch docs/api/index data/raw/rows env/pyvenv.cfg node_modules/a lock"""


@pytest.fixture
def options(repo):
    commit("echo data/ >.gitignore")
    return {"setup": ["sh", "-ec", SETUP]}


def test_a_new_file_beside_those_of_set_up_is_work_except_in_a_cache(go, jobs, options):
    script = "touch docs/guide docs/api/more env/tool node_modules/b"
    go(Shell(script, verdicts=["failed"]), **options)
    job = go("touch env/tool", jobs.retry("j").id, **options)
    assert changed(job) == ["docs/api/more", "docs/guide"]
    assert why_keep(Path(job.data["worktree"])) is None


@pytest.mark.parametrize(
    ("written", "left"), [("lock", "lock"), ("data/raw/rows", "data/"), ("data/raw/new", "data/")]
)
def test_what_a_worker_writes_over_set_up_or_in_its_ignored_folder_is_not_pruned(
    go, options, written, left
):
    job = go(f"touch a.txt; echo mine >{written}", **options)
    assert changed(job) == ["a.txt"]
    assert f"the last copy of {left};" in why_keep(Path(job.data["worktree"]))


def test_committed_files_stay_in_a_folder_that_set_up_adds_to(go, options):
    commit("mkdir -p data/raw node_modules; touch data/raw/ours node_modules/ours; git add -f data")
    assert changed(go("echo edit >node_modules/ours", **options)) == ["node_modules/ours"]
