"""Run the tests that matter on other releases of what we build on: `make test-matrix`.

It needs micromamba and, for the newest tmux, apt. Name rows as arguments to run only those.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
CACHE = ROOT / ".cache" / "matrix"
PANES = [
    *(
        f"tests/agents/test_{name}.py"
        for name in ("tmux_injection", "tmux_panes", "tmux_turns", "tmux_settings", "strays")
    ),
    *("tests/cli/test_unattended.py", "tests/cli/test_delegating.py"),
]
WITH_SLOW = ["-m", "not (agents or prove or long or pgbouncer or old_tmux or current_git or root)"]
ON_TMUX = [*WITH_SLOW, *PANES]
# The tests of panes mostly wait, and say little about Python or its packages.
ON_PYTHON = [*WITH_SLOW, "tests", *(f"--ignore={path}" for path in PANES[:2])]
ON_GIT = ["-m", "not long", "tests/invariant"]


def call(*argv, **options):
    return subprocess.run([*map(str, argv)], check=True, **options)


def from_conda(package, version, *others):
    folder = CACHE / f"{package}-{version}"
    if not folder.exists():
        options = ["-q", "-y", "--override-channels", "-c", "conda-forge"]
        call("micromamba", "create", *options, "-p", folder, f"{package}={version}", *others)
    return folder / "bin" / package


def from_debian_sid():
    """Unpack sid's tmux with its libraries, by way of this machine's own mirror."""
    folder = CACHE / "tmux-sid"
    if not (program := folder / "bin/tmux").exists():
        for part in ("lists/partial", "archives/partial", "none", "bin"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        targets = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
        mirror = subprocess.check_output(targets, text=True).split()[0]
        keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (folder / "sources.list").write_text(f"deb [signed-by={keys}] {mirror} sid main\n")
        (folder / "status").touch()
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "Cache": "."}
        places |= {"State::Lists": "lists", "State::status": "status"}
        apt = ["apt-get", "-qq", *(f"-oDir::{name}={folder / at}" for name, at in places.items())]
        call(*apt, "update")
        call(*apt, "install", "--download-only", "--no-install-recommends", "tmux")
        for package in folder.glob("archives/*.deb"):
            call("dpkg", "-x", package, folder / "root")
        loader = next(folder.glob("root/usr/lib/*/ld-linux*"))
        words = [
            loader,
            "--argv0",
            "tmux",
            "--library-path",
            loader.parent,
            folder / "root/usr/bin/tmux",
        ]
        program.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
        program.chmod(0o755)
    return program


def environment(name, python, *pins):
    folder = CACHE / f"venv-{name}"
    if not (folder / "ready").exists():
        call(python, "-m", "venv", "--clear", folder)
        call(folder / "bin/python", "-m", "pip", "install", "-q", "-e", f"{ROOT}[dev]", *pins)
        (folder / "ready").touch()
    return folder / "bin/python"


def lowest_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["postgres"], *extras["testing"]]
    return [re.sub(">=", "==", requirement) for requirement in wanted]


def pytest(python, *args, tmux=None, git=None):
    folders = [Path(python).parent]
    if git:
        folders.append(git.parent)
        call(git, "--version")
    if tmux:
        folders.append(links := CACHE / f"only-{tmux.parent.parent.name}")
        links.mkdir(exist_ok=True)
        (links / "tmux").unlink(missing_ok=True)
        (links / "tmux").symlink_to(tmux)
        call(tmux, "-V")
    call(python, "-V")
    env = os.environ | {"PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]])}
    argv = [python, "-m", "pytest", "-q", "-n", "6", "--dist", "worksteal", "--tb=short", *args]
    return subprocess.run(argv, cwd=ROOT, env=env).returncode == 0


def on_python(version):
    return lambda: pytest(environment(version, from_conda("python", version)), *ON_PYTHON)


ROWS = {
    "tmux-3.2": lambda: pytest(sys.executable, *ON_TMUX, tmux=from_conda("tmux", "3.2a")),
    "tmux-3.6": lambda: pytest(sys.executable, *ON_TMUX, tmux=from_conda("tmux", "3.6a")),
    "tmux-sid": lambda: pytest(sys.executable, *ON_TMUX, tmux=from_debian_sid()),
    "tmux-3.1": lambda: pytest(
        sys.executable, "-m", "old_tmux", "tests/agents", tmux=from_conda("tmux", "3.1")
    ),
    "git-2.56": lambda: pytest(sys.executable, *ON_GIT, git=from_conda("git", "2.56", "git-lfs")),
    **{f"python-{version}": on_python(version) for version in ("3.12", "3.13", "3.14")},
    "lowest": lambda: pytest(environment("lowest", sys.executable, *lowest_bounds()), *ON_PYTHON),
    "two-users": lambda: pytest(sys.executable, "-m", "root", "tests/registry"),
    "pgbouncer": lambda: pytest(sys.executable, "-m", "pgbouncer", "tests/registry"),
}

if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    passed = {}
    for row in sys.argv[1:] or ROWS:
        print(f"\n== {row}", flush=True)
        passed[row] = ROWS[row]()
    for row, ok in passed.items():
        print(f"{row:12} {'passed' if ok else 'FAILED'}")
    sys.exit(not all(passed.values()))
