"""Strangers cannot read what the library stores, and git does not take it."""

import os
import subprocess

import pytest

from mam_fsm import Registry
from mam_fsm.files import is_shared, private_folder
from mam_fsm.governor import evaluate_spawn

RESULT = {"task_id": "t", "head_sha": "1", "terminal_state": "completed"}


@pytest.fixture(autouse=True, params=[0o022, 0o002])
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def mode(path):
    return path.stat().st_mode & 0o777


def open_to_others(folder):
    return [path.name for path in folder.iterdir() if mode(path) & 0o077]


def test_a_registry_in_the_users_folder_is_private_and_leaves_the_folder_alone(tmp_path):
    (folder := tmp_path / "a [b]*").mkdir()
    (folder / "mine.json").touch()
    before = mode(folder)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    with Registry(folder, mirror=True) as reg, reg.job() as job:
        job.send("cancel")
        assert (open_to_others(folder), mode(folder)) == (["mine.json"], before)
        status = ["git", "status", "--porcelain", "-uall", "-z"]
        assert subprocess.check_output(status, cwd=tmp_path) == b"?? a [b]*/mine.json\0"
    rules = (tmp_path / ".git/info/exclude").read_text()
    Registry(folder).close()
    assert (tmp_path / ".git/info/exclude").read_text() == rules


def test_the_files_of_release_0_3_become_private_when_they_are_opened(tmp_path):
    with Registry(tmp_path, mirror=True) as reg:
        reg.cancel(reg.create().id)
        for path in tmp_path.iterdir():
            path.chmod(mode(path) | 0o044)
        Registry(tmp_path).close()
        assert open_to_others(tmp_path) == []


def test_the_governors_files_are_private_unless_their_folder_is_shared(tmp_path):
    evaluate_spawn(RESULT, counters_path=tmp_path / "counters.json")
    assert [mode(path) for path in tmp_path.iterdir()] == [0o600] * 3
    tmp_path.chmod(0o2770)
    evaluate_spawn(RESULT, counters_path=tmp_path / "counters.json")
    assert [mode(path) for path in tmp_path.iterdir()] == [0o660] * 3


@pytest.mark.parametrize(
    ("bits", "shared"), [(0o775, False), (0o1777, False), (0o2755, False), (0o2775, True)]
)
def test_a_umask_does_not_share_a_folder(tmp_path, bits, shared):
    tmp_path.chmod(bits)
    assert is_shared(tmp_path) == shared


def test_a_folder_with_our_name_is_made_private_but_not_through_a_link(tmp_path):
    (ours := tmp_path / ".mam-fsm-reports").mkdir()
    (theirs := tmp_path / "theirs").mkdir()
    (link := tmp_path / ".mam-fsm").symlink_to(theirs)
    for folder in (ours, theirs, link):
        private_folder(folder)
    assert (mode(ours), (ours / ".gitignore").read_text()) == (0o700, "*\n")
    assert (mode(theirs) & 0o055, list(theirs.iterdir())) == (0o055, [])


def test_a_folder_with_our_name_is_shared_in_a_shared_project(tmp_path):
    tmp_path.chmod(0o2775)
    private_folder(tmp_path / ".mam-fsm-reports")
    assert mode(tmp_path / ".mam-fsm-reports") == 0o770
