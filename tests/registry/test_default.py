"""Where the registry is when nobody names one."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from mam_fsm import Registry, RegistryError
from mam_fsm.registry.location import resolve
from tests.support import cli


def git(*args):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    subprocess.run(["git", *settings, *args], check=True, capture_output=True)


@pytest.fixture
def top(tmp_path, monkeypatch):
    """A checkout with `src/deep` in it, and a linked worktree beside it."""
    top = tmp_path.resolve() / "my shop"
    (top / "src/deep").mkdir(parents=True)
    monkeypatch.chdir(top)
    git("init", "-q")
    git("commit", "--allow-empty", "-m", "Start")
    git("worktree", "add", "../linked")
    return top


def default_in(folder):
    os.chdir(folder)
    return resolve(None)


PLACES = [".", "src/deep", ".git", ".git/refs", "../linked"]


def test_every_folder_of_a_repository_has_the_same_registry(top):
    assert {default_in(top / place) for place in PLACES} == {top / ".git/mam-fsm"}


def test_a_registry_of_release_0_3_goes_on_being_used_from_every_folder(top):
    Registry(".mam-fsm").close()
    assert {default_in(top / place) for place in PLACES} == {top / ".mam-fsm"}
    Registry(top / "src/.mam-fsm").close()
    assert default_in(top / "src/deep") == top / "src/.mam-fsm"


def test_a_registry_above_the_checkout_is_another_projects(top):
    Registry("../.mam-fsm").close()
    assert default_in(top / "src") == top / ".git/mam-fsm"


def test_a_bare_repository_a_submodule_and_git_dir_are_as_git_sees_them(top, monkeypatch):
    git("clone", "--bare", ".", "../bare.git")
    git("-c", "protocol.file.allow=always", "submodule", "add", top.parent / "bare.git", "lib")
    assert default_in(top.parent / "bare.git/refs") == top.parent / "bare.git/mam-fsm"
    for place in ("lib", ".git/modules/lib"):
        assert default_in(top / place) == top / ".git/modules/lib/mam-fsm"
    monkeypatch.setenv("GIT_DIR", ".git")  # as in a hook
    assert default_in(top) == top / ".git/mam-fsm"


def test_git_clean_loses_no_job(top):
    with Registry() as reg:
        id = reg.create().id
        git("clean", "-xffd")
        assert reg.cancel(id).state == "cancelled"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1", "dubious ownership"),
        ("GIT_DIR", "nowhere", "not a git repository: 'nowhere'"),
        ("PATH", "/nonexistent", "git cannot run"),
    ],
)
def test_no_second_registry_is_made_when_git_cannot_answer(top, monkeypatch, name, value, cause):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv(name, value)
    with pytest.raises(RegistryError, match=f"{cause}.*--registry-dir"):
        Registry()
    assert list(top.rglob("*mam-fsm")) == []


@pytest.mark.parametrize("has_git", [True, False])
def test_outside_git_a_subfolder_finds_its_projects_registry_but_not_the_homes(
    tmp_path, monkeypatch, has_git
):
    home = tmp_path.resolve()
    (deep := home / "project/deep").mkdir(parents=True)
    (home / ".git").mkdir()  # an empty one, as Codex's sandbox leaves, is no repository
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    if not has_git:
        monkeypatch.setenv("PATH", "/nonexistent")
    Registry().close()
    assert default_in(deep) == deep / ".mam-fsm"
    Registry(deep.parent / ".mam-fsm").close()
    assert default_in(deep) == deep.parent / ".mam-fsm"
    deep.parent.chmod(0o1777)
    assert default_in(deep) == deep / ".mam-fsm"


def test_doctor_gives_a_command_that_moves_an_old_registry(top):
    with Registry(".mam-fsm") as reg:
        id = reg.create().id
    said = cli("doctor", cwd="src").stdout
    assert f"registry  {top}/.mam-fsm\n" in said
    subprocess.run(re.search(r"mv .*", said)[0], shell=True, check=True)
    assert cli("doctor").stdout.endswith(f"registry  {top}/.git/mam-fsm\n")
    assert Registry().get(id).state == "pending"

    Path("src/.mam-fsm").mkdir()
    assert "hides the repository's" in cli("doctor", cwd="src").stdout
