"""The command as users get it: installed outside the checkout. This needs the package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sampling import long_after

CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*argv, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env.pop("PYTHONPATH", None)
    done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The files as they are now, committed or not, in a repository of their own."""
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "mam_fsm", source / "mam_fsm")
    for file in CHECKOUT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, source)
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for words in ("init -q", "add -A", "commit -q --no-verify -m Everything"):
        run(*git, *words.split(), cwd=source)
    return source


@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", long_after(1, ["wheel", "git"]))
@pytest.mark.slow
def test_the_installed_command_delegates_a_job(tmp_path, source, origin):
    package = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(*PIP, "wheel", "--no-deps", source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(*PIP, "--python", "venv/bin/python", "install", "--no-compile", package, cwd=tmp_path)
    shutil.rmtree(source)

    team = ["--worker-cmd", "echo done", "--reviewer-cmd", "echo approve"]
    out = run("venv/bin/mam-fsm", "delegate", "Fix it", "--id", "a", *team, cwd=tmp_path)
    assert out.startswith("job a completed")
    code = "import mam_fsm; print(mam_fsm.__file__, mam_fsm.Profile.named('codex').name)"
    module, profile = run("venv/bin/python", "-c", code, cwd=tmp_path).rsplit(maxsplit=1)
    assert Path(module).resolve().is_relative_to(tmp_path.resolve())
    assert profile == "codex"
    policies = Path(module).parent.glob("agents/profiles/gemini/*")
    assert sorted(path.name for path in policies) == ["no-plan.toml", "read-only.toml"]
