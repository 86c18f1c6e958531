"""A night that release 0.3.0 left in mid-turn: its registry, its repository and its worktrees.

`python -m tests.formats.night SOURCE` wrote the archives in night-0.3/, where SOURCE is a folder
with that release's package. Like every fixture, they are never written again.

- `lint` ran out of rounds, with a validator's objection. Its retry, `lint-r1`, is waiting.
- `parser` lost its owner in the worker's turn. `draft.txt` is in its worktree, uncommitted.
- `docs` needs `parser`.
"""

import os
import re
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.formats.snapshot import dump_postgres, load_postgres
from tests.postgres import Cluster
from tests.support import until

ARCHIVES = Path(__file__).with_name("night-0.3")
#: Stands for the folder that a night is in, wherever git or the registry holds a path.
HERE = "@HERE@"
NEW_REPOSITORY = [
    ["git", "init", "-q", "--template=", "-b", "main"],
    ["git", "config", "user.name", "mam-fsm"],
    ["git", "config", "user.email", "mam-fsm@localhost"],
    ["git", "commit", "-q", "--allow-empty", "-m", "Start"],
]
WORKER = """sh -c 'case $MAM_JOB_ID in
    parser) echo half a parser > draft.txt; exec sleep 600;;
    *) echo x > lint.txt; echo done;;
esac'"""


def restore(folder, cluster=None):
    """Unpack the night as if it had just been left, and return its registry's location."""
    dump = unpack(ARCHIVES, folder, cluster)
    since = time.time() - float((folder / "left-at").read_text())
    dump = re.sub(
        r"\b1\d{9}\.\d+|\b1\.\d+e\+09", lambda moment: str(float(moment[0]) + since), dump
    )
    return load(dump, folder, cluster)


def archive_in(archives, cluster):
    return archives / f"{'postgres' if cluster else 'sqlite'}.tar.gz"


def unpack(archives, folder, cluster):
    """Put a store's archive in the folder, and return the dump of its registry."""
    with tarfile.open(archive_in(archives, cluster)) as archive:
        archive.extractall(folder, filter="data")
    replace_in_files(folder, HERE, str(folder))
    return (folder / "registry.sql").read_text("utf-8")


def load(dump, folder, cluster):
    if cluster:
        return load_postgres(dump, cluster)
    location = folder / "project" / ".mam-fsm"
    with closing(sqlite3.connect(location / "registry.db")) as db:
        db.executescript(dump)
    return str(location)


def pack(archives, folder, cluster):
    def anonymous(member):
        return (
            None
            if member.isfifo()
            else member.replace(uid=0, gid=0, uname="", gname="", deep=False)
        )

    replace_in_files(folder, str(folder), HERE)
    with tarfile.open(archive_in(archives, cluster), "x:gz") as archive:
        archive.add(folder, ".", filter=anonymous)


def replace_in_files(folder, old, new):
    for path in folder.rglob("*"):
        if path.is_file() and old.encode() in (content := path.read_bytes()):
            path.write_bytes(content.replace(old.encode(), new.encode()))


def leave_a_night(source, project, location):
    environment = os.environ | {"PYTHONPATH": source, "MAM_REGISTRY_DIR": location}
    options = {"cwd": project, "env": environment}
    mam = [sys.executable, "-m", "mam_fsm"]
    work = [*mam, "work", "--worktree", "--worker-cmd", WORKER, "--until-idle"]
    create = [*mam, "create", "--spec", "unattended"]
    for argv in (
        *NEW_REPOSITORY,
        [*create, "--id", "lint", "--task", "Fix the lint"],
        [*work, "--validate", "sh -c 'echo Line 3 is too long; exit 1'"],
        [*create, "--id", "parser", "--task", "Write the parser"],
        [*create, "--id", "docs", "--task", "Describe the parser", "--needs", "parser"],
        [*mam, "retry", "lint"],
    ):
        subprocess.run(argv, check=True, **options)
    with subprocess.Popen(work, **options) as owner:
        until(lambda: list(project.parent.rglob("draft.txt")))
        time.sleep(1)  # for the step to `running`
        owner.kill()


def dump_sqlite(folder):
    with closing(sqlite3.connect(folder / "registry.db")) as db:
        names = ("application_id", "user_version", "journal_mode")
        pragmas = [f"PRAGMA {n} = {db.execute(f'PRAGMA {n}').fetchone()[0]};" for n in names]
        return "\n".join([*pragmas, *db.iterdump()])


def write(source, cluster):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        (project := folder / "project").mkdir()
        leave_a_night(source, project, cluster.url if cluster else str(project / ".mam-fsm"))
        if cluster:
            cluster.sql("UPDATE jobs SET lease_until = entered_at WHERE owner IS NOT NULL")
        dump = dump_postgres(cluster) if cluster else dump_sqlite(project / ".mam-fsm")
        (folder / "registry.sql").write_text(re.sub(r"(process \d+ on )[^']+", r"\1host", dump))
        (project / ".mam-fsm" / "registry.db").unlink(missing_ok=True)
        (folder / "left-at").write_text(str(time.time()))
        pack(ARCHIVES, folder, cluster)


if __name__ == "__main__":
    ARCHIVES.mkdir()
    write(sys.argv[1], None)
    with Cluster() as server:
        write(sys.argv[1], server)
