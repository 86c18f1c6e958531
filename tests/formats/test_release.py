"""Release 0.2.0 itself, taken from git: beside this code, and its programs on top of it."""

import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from mam_fsm import Registry, unattended_lifecycle
from tests import test_docs
from tests.support import python

pytestmark = [pytest.mark.release, pytest.mark.timeout(900)]

ROOT, RELEASE = Path(__file__).parents[2], "3ee51c6"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def old_python(release, code, *args):
    return python(code, *args, cwd=release, stderr=subprocess.STDOUT)


def test_a_process_in_the_middle_of_a_job_finishes_it_and_a_later_one_is_refused(release, location):
    code = """
        import sys, mam_fsm
        assert not hasattr(mam_fsm, "run")
        reg = mam_fsm.Registry(sys.argv[1])

        def worker(turn):
            print("working") if turn.round == 1 else None
            input() if turn.round == 1 else None
            reg.note("old", "From 0.2")
            return mam_fsm.Report("done")

        reviewer = lambda turn: mam_fsm.Report("revise" if turn.round == 1 else "approve")
        print(mam_fsm.delegate(reg, "x", worker=worker, reviewers=[reviewer], id="old").state)
        with reg.claim(timeout=0) as job:
            print(job.send("cancel").id)
    """
    with old_python(release, code, location) as old:
        assert old.stdout.readline() == "working\n"
        with Registry(location) as reg:
            reg.create(id="child", parent="old")
            reg.create(id="later", needs=["old"])
            reg.create(unattended_lifecycle(), "night")
            reg.create(id="plain")
            assert old.communicate("\n", timeout=60)[0].split() == ["completed", "plain"]
            assert reg.get("child").reason == "parent_ended"
            assert [note.text for note in reg.notes("old")] == ["From 0.2"] * 2
            with reg.claim(0) as job:
                assert job.send("cancel").id == "later"
    with old_python(release, "import sys, mam_fsm; mam_fsm.Registry(sys.argv[1])", location) as old:
        assert re.search("format version [23], .* upgrade mam-fsm", old.stdout.read())


def test_its_manuals_snippets_run(release, tmp_path_factory, request):
    for page in filter(test_docs.snippets, [release / "README.md", *release.glob("docs/*.md")]):
        test_docs.test_snippets_run(page, tmp_path_factory.mktemp("page"), request)


def test_its_examples_pass_their_own_tests(release, tmp_path):
    for part in ("examples", "tests", "pyproject.toml"):
        subprocess.run(["cp", "-R", release / part, tmp_path], check=True)
    # That release's helper imports a private module of the command. The examples do not.
    subprocess.run(["cp", ROOT / "tests/cli/shell.py", tmp_path / "tests/cli"], check=True)
    argv = [sys.executable, "-m", "pytest", "-q", "tests/examples"]
    subprocess.run(argv, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
