"""A registry that shares its server, or its folder, with others."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from mam_fsm import Governor, Registry, RegistryError, Report, delegate, job_lifecycle
from tests.support import cli, until


@contextmanager
def pgbouncer(cluster, mode, size):
    folder = Path(tempfile.mkdtemp(dir=cluster.folder))
    folder.chmod(0o777)
    (folder / "users").write_text('"mam" ""\n')
    (folder / "ini").write_text(
        f"[databases]\npostgres = host={cluster.folder} port={cluster.port}\n[pgbouncer]\n"
        f"unix_socket_dir = {folder}\nauth_type = trust\nauth_file = {folder}/users\n"
        f"pool_mode = {mode}\ndefault_pool_size = {size}\n"
    )
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
    user = ["-u", "nobody"] * (os.geteuid() == 0)
    with subprocess.Popen(["pgbouncer", "-q", *user, folder / "ini"], env=env) as pooler:
        try:
            until((folder / ".s.PGSQL.6432").exists)
            yield f"postgresql://mam@/postgres?host={folder}&port=6432"
        finally:
            pooler.kill()


@pytest.mark.pgbouncer
@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_a_pooler_that_lends_sessions_is_refused_before_any_setting(cluster, mode, size):
    with pgbouncer(cluster, mode, size) as url:
        with pytest.raises(RegistryError, match="pooler in transaction mode"):
            Registry(f"{url}&schema=pooled")
        with psycopg.connect(url, autocommit=True) as other:
            changed = "SELECT name FROM pg_settings WHERE source = 'session' AND name <> ALL (%s)"
            assert (
                other.execute(changed, [["application_name", "client_encoding"]]).fetchall() == []
            )
            assert other.execute("SELECT * FROM pg_prepared_statements").fetchall() == []


@pytest.mark.pgbouncer
def test_a_pooler_in_session_mode_works(cluster):
    with pgbouncer(cluster, "session", 20) as url:
        one, other = Registry(f"{url}&schema=one"), Registry(f"{url}&schema=other")
        assert delegate(one, "Go", worker=lambda turn: Report("done")).state == "completed"
        assert (len(one.jobs()), other.jobs()) == (1, [])


@pytest.fixture
def role(cluster):
    """A new role with no rights, and how to give a registry's URL its name."""
    name = f"role_{os.urandom(4).hex()}"
    cluster.sql(f"CREATE ROLE {name} LOGIN")
    return name, lambda url: url.replace("//mam@", f"//{name}@")


def test_with_one_free_connection_no_job_starts_whose_lease_cannot_be_kept(cluster, role):
    name, as_role = role
    cluster.sql(
        f"GRANT CREATE ON DATABASE postgres TO {name}; ALTER ROLE {name} CONNECTION LIMIT 1"
    )
    with Registry(as_role(cluster.new_registry()), lease=1) as reg:
        with pytest.raises(RegistryError, match="too many connections"), reg.job():
            pass
        assert reg.jobs() == []


def test_looking_creates_nothing(cluster, role):
    name, as_role = role
    url = cluster.new_registry()
    schema, tables = url.rpartition("=")[2], "SELECT count(*) FROM pg_tables WHERE schemaname = %s"
    assert cli("--registry-dir", url, "watch", "--once").returncode == 0
    assert cluster.sql(tables, [schema]) == [(0,)]
    Registry(url).create(id="j")
    before = cluster.sql(tables, [schema])
    cluster.sql(
        f"GRANT USAGE ON SCHEMA {schema} TO {name}; "
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {name}"
    )
    for words in (["watch", "--once"], ["report"], ["govern", "status"], ["limits"]):
        looked = cli("--registry-dir", as_role(url), *words)
        assert (looked.returncode, looked.stderr) == (0, "")
    assert cluster.sql(tables, [schema]) == before


def test_watching_the_governor_takes_the_write_lock_only_when_something_is_due(
    timed, clock, monkeypatch
):
    gov, writes, write = Governor(timed), [], timed.core.store.write
    gov.evaluate({"task_id": "t", "head_sha": "1", "terminal_state": "completed"})
    monkeypatch.setattr(timed.core.store, "write", lambda work: writes.append(work) or write(work))
    assert (gov.status().budgets[0].used, len(timed.jobs()), writes) == (1, 1, [])
    clock.advance(301)
    assert [gov.status().budgets[0].used for _ in range(3)] == [0] * 3
    assert len(writes) == 1


def test_what_we_make_in_a_groups_folder_can_be_written_by_that_group(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    folder.chmod(0o2775)
    before = os.umask(0o022)
    try:
        with Registry(folder) as reg:
            reg.create()
            names = ("registry.db", "registry.db-wal", "registry.db-shm", "write.lock", "owners")
            assert [name for name in names if not (folder / name).stat().st_mode & 0o020] == []
    finally:
        os.umask(before)


@pytest.mark.root
def test_a_second_user_who_lists_does_not_lock_the_owner_out():
    def as_user(uid, work):
        if (child := os.fork()) == 0:
            try:
                os.setgroups([4000]), os.setgid(uid), os.setuid(uid), os.umask(0o022)
                work(Registry(folder))
                os._exit(0)  # with its files still open, as after a kill
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1]

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Registry(f"{folder}/imports").cancel(Registry(f"{folder}/imports").create().id)
        os.chown(folder, 4001, 4000)
        Path(folder).chmod(0o755)
        assert as_user(4001, lambda reg: reg.create() and reg.close()) == 0
        Path(folder).chmod(0o775)
        assert as_user(4002, lambda reg: reg.jobs()) != 0  # private, until its owner opens it again
        assert as_user(4001, lambda reg: reg.close()) == 0
        assert as_user(4002, lambda reg: reg.jobs()[0]) == 0
        assert as_user(4001, lambda reg: reg.create(job_lifecycle(pending=0.001))) == 0
        assert as_user(4002, lambda reg: until(lambda: reg.jobs("error"))) == 0


def test_pruning_gives_space_back_and_the_governor_still_remembers(tmp_path, clock):
    with Registry(tmp_path, clock=clock) as reg:
        gov = Governor(reg)
        for n in range(3):
            clock.advance(61)
            result = {"task_id": "t", "head_sha": str(n), "terminal_state": "completed"}
            reg.cancel(gov.evaluate(result | {"log": "x" * 900_000}).job_id)

        def size():
            return sum(path.stat().st_size for path in tmp_path.glob("registry.db*"))

        assert (reg.prune(0), "log" in gov.decisions()[0].candidate) == (3, True)
        assert 2_700_000 < size() < 3_200_000
        assert (gov.prune(0), gov.prune(0), gov.decisions()[-1].candidate) == (3, 0, result)
        assert size() < 300_000
        clock.advance(61)
        reasons = [gov.evaluate(result | {"head_sha": sha}).reason for sha in ("2", "new")]
        assert reasons == ["DEDUP_HIT", "LOOP_EXCEEDED"]
        assert all(was.reason == would.reason for was, would in gov.replay())
