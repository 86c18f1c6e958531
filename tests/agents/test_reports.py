import os
import subprocess

import pytest

from mam_fsm import AgentError, Report, Turn
from mam_fsm.agents import reports


def test_each_turn_has_a_new_path_that_git_ignores(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    turn = Turn("", job_id="../up")
    first, second = reports.new_path(tmp_path, turn), reports.new_path(tmp_path, turn)
    first.write_text("done")
    assert first != second
    assert first.parent == tmp_path / ".mam-fsm-reports"
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path) == b""


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("work_mode", "is_open"), [(0o755, False), (0o775, False), (0o2775, True)])
def test_reports_are_private_unless_a_group_shares_the_work(tmp_path, exists, work_mode, is_open):
    tmp_path.chmod(work_mode)
    if exists:
        (tmp_path / reports.FOLDER).mkdir()
        (tmp_path / reports.FOLDER).chmod(work_mode)
    mode = reports.new_path(tmp_path, Turn("")).parent.stat().st_mode
    assert mode & 0o070 == (0o070 if is_open else 0)
    assert is_open or mode & 0o777 == 0o700


@pytest.mark.parametrize("name", ["missing", "two\nlines"])
def test_a_folder_that_cannot_hold_a_report_is_named(tmp_path, name):
    (tmp_path / "two\nlines").mkdir()
    with pytest.raises(AgentError, match=name[:3]):
        reports.new_path(tmp_path / name, Turn(""))


def test_a_report_is_deleted_only_if_it_was_read_in_full(tmp_path):
    whole, long = tmp_path / "whole", tmp_path / "long"
    whole.write_bytes(b"\xef\xbb\xbfdone\r\ncaf\xc3\xa9")
    long.write_text("done\n" + "x" * 1_000_000 + "end")
    assert reports.take(whole, Turn("")) == Report("done", "café")
    with pytest.raises(AgentError, match="longer than the limit"):
        reports.take(long, Turn(""))
    assert list(tmp_path.iterdir()) == [long]


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("real")])
def test_only_a_plain_file_is_read(tmp_path, make):
    (tmp_path / "real").write_text("done")
    make(tmp_path / "report")
    with pytest.raises(AgentError, match="not a plain file"):
        reports.take(tmp_path / "report", Turn(""))
