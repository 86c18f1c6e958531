"""An owner is killed inside git, in a large repository. A second `work` finishes the job, whole."""

import itertools

import pytest

from tests.invariant.checker import Broken, git
from tests.invariant.stage import Stage

FILES = 3000
#: The sweep is cut into so many tests, each of which takes every nth command.
PARTS = 12
left_or_killed = pytest.mark.parametrize("git_too", [False, True], ids=["git_left", "git_killed"])


def require_whole(stage, id):
    stage.require_completed(id)
    changes = git(stage.app, "diff", "--name-status", "main", f"mam/{id}").splitlines()
    assert all(change.startswith("A\twork/") for change in changes), changes[:5]
    assert git(stage.folders / id, "status", "--porcelain") == ""
    git(stage.app, "fsck", "--connectivity-only")


@pytest.mark.parametrize(
    ("command", "path", "git_too"),
    [
        (" checkout -q", "files/10", False),
        pytest.param(" checkout -q", "files/10", True, marks=pytest.mark.long),
        pytest.param(" add --all", ".git/index.lock", True, marks=pytest.mark.long),
    ],
)
@pytest.mark.slow
def test_a_job_is_whole_after_a_kill_while_git_writes(
    command, path, git_too, tmp_path, monkeypatch
):
    with Stage(tmp_path, monkeypatch, FILES) as stage:
        stage.set_trap(1, git_too, command, path=stage.folders / "a" / path)
        stage.create("a")
        stage.run()
        assert stage.deaths == 1
        require_whole(stage, "a")


@pytest.mark.long
def test_a_kill_shows_a_planted_bug(tmp_path, monkeypatch):
    with Stage(tmp_path, monkeypatch, FILES, bug="keep_stale_locks") as stage:
        stage.set_trap(1, True, " add --all", path=stage.folders / "a/.git/index.lock")
        stage.create("a")
        stage.run()
        with pytest.raises(Broken, match=r"(?s)^honest:.*index\.lock"):
            require_whole(stage, "a")


@pytest.mark.long
@pytest.mark.timeout(1800)
@left_or_killed
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("kind", ["first", "retry"])
def test_a_job_is_whole_after_a_kill_in_any_git_command(kind, part, git_too, tmp_path, monkeypatch):
    """A retry merges a needed job, an earlier try's commit, and a person's uncommitted file."""
    with Stage(tmp_path, monkeypatch, FILES) as stage:
        if kind == "retry":
            stage.create("needed")
        for number in itertools.count(part + 1, PARTS):
            if kind == "retry":
                stage.create(old := f"old-{number}", ["needed"], worker=["fails"])
                stage.run()
                stage.write_by_hand(stage.folders / old, by_hand := f"work/by-hand-{number}")
            for calls in tmp_path.glob("calls.*"):
                calls.unlink()
            # A git that is left has all its work still to do. A killed one has got further, and
            # a short command may then have ended.
            stage.set_trap(number, git_too, events=4 + number % 9 if git_too else 2)
            if kind == "retry":
                id = stage.reg.retry(old).id
            else:
                stage.create(id := f"job-{number}")
            stage.run()
            require_whole(stage, id)
            if kind == "retry":
                assert git(stage.app, "show", f"mam/{id}:{by_hand}") == f"made as {by_hand}"
            if (tmp_path / "trap").exists():
                break
            print("killed", *stage.lines("killed"), "command", number)
            assert git_too or stage.lines("killed") == ["inside"]
        assert stage.deaths == number // PARTS - (part == PARTS - 1) > 0
