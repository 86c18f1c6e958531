"""The real project that `make night` works on. Running this module fetches it, and its tools."""

import shutil
import subprocess
import sys
import tarfile

from tests.lab.releases import CACHE

NAME, VERSION = "itsdangerous", "2.2.0"
FOLDER = CACHE / f"{NAME}-{VERSION}"
#: What set-up installs in each of a job's folders.
WHEELS = FOLDER / "wheels"
#: The programs that the project's developer has on the PATH, outside the checkout.
TOOLS = FOLDER / "bin"

_PRE_COMMIT = """\
repos:
  - repo: local
    hooks:
      - {id: space, name: space, entry: trailing-whitespace-fixer, language: system, types: [text]}
      - {id: syntax, name: syntax, entry: check-ast, language: system, types: [python]}
"""
#: What a checkout has, and the sdist lacks.
_FILES = {
    ".gitignore": ".venv/\n__pycache__/\n*.log\n",
    ".pre-commit-config.yaml": _PRE_COMMIT,
    "check": "#!/bin/sh\nexec .venv/bin/pytest -q\n",
}


def fetch():
    if TOOLS.exists():
        return
    print(f"fetching {NAME} {VERSION} and its tools to {FOLDER}", file=sys.stderr)
    venv = FOLDER / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
    for args in (
        ["install", "uv==0.13.15", "pre-commit==4.7.0", "pre-commit-hooks==6.0.0"],
        ["download", "-d", WHEELS, "flit_core<4", "pytest==9.2.0", "freezegun==1.5.5"],
        ["download", "-d", FOLDER, "--no-deps", "--no-binary", NAME, f"{NAME}=={VERSION}"],
    ):
        subprocess.run([venv / "bin/pip", "-q", *args], check=True)
    # The venv's own Python stays off the PATH. The folder gets its name last, as a sign of success.
    (draft := venv / "tools").mkdir()
    for name in ("uv", "pre-commit", "trailing-whitespace-fixer", "check-ast"):
        (draft / name).symlink_to(venv / "bin" / name)
    draft.rename(TOOLS)


def unpack(work):
    """Put the project's files in the folder `work`."""
    with tarfile.open(FOLDER / f"{NAME}-{VERSION}.tar.gz") as sdist:
        sdist.extractall(work.parent, filter="data")
    shutil.copytree(work.parent / f"{NAME}-{VERSION}", work, dirs_exist_ok=True)
    for name, text in _FILES.items():
        (work / name).write_text(text)
    (work / "check").chmod(0o755)


def variables(scratch):
    """Return the variables with which the tools need no network, and write only in `scratch`."""
    return {
        "UV_OFFLINE": "1",
        "UV_NO_CONFIG": "1",
        "UV_FIND_LINKS": str(WHEELS),
        "UV_CACHE_DIR": str(scratch / "uv"),
        "PRE_COMMIT_HOME": str(scratch / "pre-commit"),
    }


if __name__ == "__main__":
    fetch()
