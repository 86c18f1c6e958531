"""A private PostgreSQL server from the system's programs, for tests, benchmarks and campaigns."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from tests.support import until

PASSWORD = "s3cret-of-the-cluster"


def _programs():
    """The folder with initdb. Debian keeps it off the PATH."""
    if found := shutil.which("initdb"):
        return Path(found).resolve().parent
    versions = list(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not versions:
        raise RuntimeError("PostgreSQL is not installed: run scripts/need postgres")
    return max(versions, key=lambda path: float(path.parts[-3])).parent


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    """`with Cluster() as cluster:` creates and starts one, and removes it afterwards.

    It has a socket in its own folder. With `listen`, such as "127.0.0.1", it also takes TCP there,
    with a password. `settings` go to the server, as in postgresql.conf.
    """

    def __init__(self, *, listen=None, port=None, fsync=False, **settings):
        self.listen = listen
        self.port = port or (_free_port() if listen else 5432)
        # Not under pytest's folder, which is closed to other users and too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="mam-pg-", dir="/tmp"))
        self.socket = self.folder / f".s.PGSQL.{self.port}"
        self._data, self._log = self.folder / "data", self.folder / "log"
        self._server = None
        self._settings = {
            "listen_addresses": listen or "",
            "port": self.port,
            "unix_socket_directories": self.folder,
            "fsync": "on" if fsync else "off",
            "max_connections": 600,  # a hundred nested commands hold four each
            # These live in the folder, so a killed server leaves nothing in /dev/shm.
            "dynamic_shared_memory_type": "mmap",
        } | settings
        environment = {name: value for name, value in os.environ.items() if name[:2] != "PG"}
        self._options = {"cwd": self.folder, "env": environment | {"LC_ALL": "C"}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    @property
    def url(self):
        """By TCP if it listens, and otherwise by its socket."""
        if not self.listen:
            return self.socket_url
        return f"postgresql://mam:{PASSWORD}@{self.listen.split(',')[0]}:{self.port}/postgres"

    @property
    def socket_url(self):
        return f"postgresql://mam@{quote(str(self.folder), safe='')}:{self.port}/postgres"

    def new_registry(self):
        """The URL of a schema that nobody has used."""
        return f"{self.url}?schema=test_{os.urandom(6).hex()}"

    def connect(self, registry="", **options):
        """A plain psycopg connection, in the schema of a registry's URL."""
        import psycopg

        schema = registry.partition("schema=")[2].partition("&")[0] or "mam_fsm"
        options = {"autocommit": True, "options": f"-c search_path={schema},public"} | options
        return psycopg.connect(self.socket_url, **options)

    def sql(self, statement, params=None, registry=""):
        """Run one statement, and return its rows."""
        with self.connect(registry) as connection:
            cursor = connection.execute(statement, params)
            return cursor.fetchall() if cursor.description else []

    def start(self):
        """Return once it takes connections."""
        if not self._data.exists():
            self._create()
        argv = [_programs() / "postgres", "-D", self._data]
        argv += [f"--{name}={value}" for name, value in self._settings.items()]
        with self._log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._server = subprocess.Popen(argv, process_group=0, **streams, **self._options)
        until(self._is_ready, timeout=120)

    def _create(self):
        password = self.folder / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        argv = [_programs() / "initdb", "-D", self._data, "-U", "mam", f"--pwfile={password}"]
        argv += ["--no-sync", "--encoding=UTF8", "--locale=C", "--auth=scram-sha-256"]
        done = subprocess.run(argv, capture_output=True, text=True, **self._options)
        assert done.returncode == 0, done.stderr
        rules = "local all all trust\nhost all all all scram-sha-256\n"
        (self._data / "pg_hba.conf").write_text(rules)

    def _is_ready(self):
        assert self._server.poll() is None, self._log.read_text()[-2000:]
        with suppress(FileNotFoundError):
            lines = (self._data / "postmaster.pid").read_text().split("\n")
            return lines[0] == str(self._server.pid) and "ready" in map(str.strip, lines)
        return False

    def stop(self, how=signal.SIGINT):
        """Shut down cleanly, ending every session. SIGQUIT skips the checkpoint."""
        if self._server:
            self._server.send_signal(how)
            self._server.wait(timeout=120)
            self._server = None

    def kill(self):
        """SIGKILL all its processes. The next start recovers from the log."""
        self._server.send_signal(signal.SIGSTOP)  # so that it forks no more
        children = _processes(lambda pid, parent: parent == self._server.pid)
        for pid in children:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.stop(signal.SIGKILL)
        until(lambda: not _processes(lambda pid, parent: pid in children))

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        # If we are killed, this removes the folder, and the server quits within a minute of that.
        self._janitor = subprocess.Popen(
            ["sh", "-c", 'read -r _; rm -rf "$0"', self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        self._janitor.communicate(b"\n")


def _processes(wanted):
    """The ids of the living processes for which `wanted(pid, parent)` holds."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = [line.split() for line in table.splitlines()]
    return [int(pid) for pid, up, state in rows if state[0] != "Z" and wanted(int(pid), int(up))]
