"""Show that the tests bite: mutate a copy of the code with mutmut, and account for every survivor.

The run fails if a mutant survives that survivors.toml does not explain, or if that file explains
one that no longer survives. mutmut changes the bodies of functions, except decorated ones.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import orjson

from tests.mutation.targets import TARGETS

MUTMUT = "mutmut==3.10.0"
HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CAUGHT = ("killed", "timeout")
# pytest starts once for each mutant, and that takes longer than most kills.
QUICK_START = (
    "--tb=no --assert=plain --disable-plugin-autoload -p timeout "
    "-p no:cacheprovider -p no:unraisableexception"
)


def copy_project(target, folder):
    for name in ("mam_fsm", "tests"):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    settings = {
        "source_paths": ["mam_fsm"],
        "only_mutate": target.sources,
        "pytest_add_cli_args_test_selection": target.tests,
        "pytest_add_cli_args": QUICK_START.split(),
        # A plain fork would inherit the caches that the unmutated code filled.
        "process_isolation": "forkserver",
        # Each string is already mutated once, by wrapping it.
        "disable_mutation_types": ["string.lower", "string.upper"],
        "use_git_change_detection": False,
        # A mutant that loops forever is stopped after this many times its tests' usual time.
        "timeout_multiplier": 3.0,
    }
    lines = [f"{key} = {orjson.dumps(value).decode()}" for key, value in settings.items()]
    project = (ROOT / "pyproject.toml").read_text()
    (folder / "pyproject.toml").write_text("\n".join([project, "[tool.mutmut]", *lines]))


def mutmut(folder, *args, **options):
    return subprocess.run(
        [sys.executable, "-m", "mutmut", *args], cwd=folder, check=True, **options
    )


def statuses(folder):
    listing = mutmut(folder, "results", "--all=true", capture_output=True, text=True).stdout
    return dict(line.strip().split(": ") for line in listing.splitlines())


def identify(folder, mutant):
    """Name a mutant by its function and its change. mutmut's own numbers shift with every edit."""
    with contextlib.chdir(folder):
        from mutmut.mutation.diff_apply import get_diff_for_mutant

        module, _, function = mutant.partition("__mutmut_")[0].rpartition(".")
        diff = get_diff_for_mutant(mutant, path=module.replace(".", "/") + ".py").splitlines()[2:]
    function = function[2:].replace("ǁ", ".")
    added = [line[1:].strip() for line in diff if line.startswith("+")]
    removed = [line[1:].strip() for line in diff if line.startswith("-")]
    change = " ".join(added) if any(added) else "without " + " ".join(removed)
    return f"{module.removeprefix('mam_fsm.')}.{function}: {change}"


def run(name, resume, workers):
    """Print a target's score, and return whether its survivors are just the explained ones."""
    folder = ROOT / ".cache" / "mutation" / name
    if not resume:
        shutil.rmtree(folder, ignore_errors=True)
    copy_project(TARGETS[name], folder)
    mutmut(folder, "run", f"--max-children={workers}")
    if resume and (doubtful := [m for m, status in statuses(folder).items() if status != "killed"]):
        # New tests may catch a survivor, and a busy machine may have caused a timeout.
        mutmut(folder, "run", f"--max-children={workers}", *doubtful)
    results = statuses(folder)

    survivors = Counter(identify(folder, m) for m in results if results[m] not in CAUGHT)
    groups = tomllib.loads((HERE / "survivors.toml").read_text()).get(name, [])
    explained = Counter(mutant for group in groups if group["why"] for mutant in group["mutants"])
    for mutant in (survivors - explained).elements():
        print(f"unexplained: {mutant}")
    for mutant in (explained - survivors).elements():
        print(f"explained, but not a survivor: {mutant}")
    caught = len(results) - survivors.total()
    print(f"{name}: {caught} of {len(results)} mutants caught ({caught / len(results):.1%})")
    print(", ".join(f"{count} {status}" for status, count in Counter(results.values()).items()))
    return survivors == explained


def main():
    parser = argparse.ArgumentParser("python -m tests.mutation", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--resume", action="store_true", help="keep the kills in unchanged code")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.targets) - set(TARGETS):
        parser.error(f"no target {', '.join(unknown)}; choose from {', '.join(TARGETS)}")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", MUTMUT], check=True)
    passed = [run(name, args.resume, args.workers) for name in args.targets or TARGETS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
