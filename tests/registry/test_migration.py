"""A registry of an older format: migrated whole when it is opened, or else read through a copy."""

import hashlib
import os
import pwd
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import orjson
import psycopg
import pytest

from mam_fsm import (
    BadInput,
    Governor,
    InvalidTransition,
    Limits,
    Registry,
    RegistryError,
    RegistryReplaced,
    Report,
    WaitTimeout,
    delegate,
    locks,
    run,
)
from mam_fsm.agents.turn import BaseAgent
from mam_fsm.registry import stored_specs
from mam_fsm.testing import FakeClock
from tests.formats import night
from tests.formats.snapshot import FIXTURES, NOW, as_known_to, restore, snapshot
from tests.support import cli, python

V1, V2, V3 = FIXTURES[:3]
every_old_format = pytest.mark.parametrize("fixture", [V1, V2, V3], ids=lambda path: path.name)


@pytest.fixture(params=["sqlite", "postgres"])
def server(request):
    """The PostgreSQL cluster, or None for SQLite."""
    return request.getfixturevalue("cluster") if request.param == "postgres" else None


@contextmanager
def connected(location, server):
    """A plain connection, such as a process of an older release has."""
    if server:
        db = server.connect(location)
    else:
        db = sqlite3.connect(f"{location}/registry.db", isolation_level=None)
    with closing(db):
        yield db


def sql(location, server, *statements):
    with connected(location, server) as db:
        for statement in statements:
            cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


def is_migrated(location, server):
    if server:
        return ("registry", 3) in sql(location, server, "SELECT * FROM formats")
    return sql(location, server, "PRAGMA user_version") == [(4,)]


def opened(location):
    return Registry(location, clock=FakeClock(NOW))


def assert_whole(reg, fixture, server, without=()):
    expected = orjson.loads((fixture / ("postgres.json" if server else "sqlite.json")).read_bytes())
    expected["jobs"] = [job for job in expected["jobs"] if job["id"] not in without]
    found = snapshot(reg)
    found["jobs"] = found["jobs"][: len(expected["jobs"])]
    assert as_known_to(expected, found) == expected


def layout(location, server):
    """Every table, index, trigger and sequence, in the database's own words."""
    if server:
        schema = location.rpartition("=")[2]
        argv = ["pg_dump", "--schema-only", "--no-owner", f"--schema={schema}", server.url]
        lines = subprocess.check_output(argv, text=True).replace(schema, "").splitlines()
        found = [line for line in lines if not line.startswith(("--", "\\"))]
    else:
        definitions = "SELECT name, coalesce(sql, '') FROM sqlite_master ORDER BY name"
        found = [(name, "".join(text.split())) for name, text in sql(location, None, definitions)]
        found += sql(location, None, "PRAGMA user_version")
    return found + sql(location, server, "SELECT * FROM formats ORDER BY part")


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_fixture_that_has_been_opened_has_the_layout_of_a_new_registry(fixture, server, tmp_path):
    old = restore(fixture, tmp_path, server)
    opened(old).close()
    new = server.new_registry() if server else tmp_path / "new"
    with Registry(new) as reg:
        Governor(reg).evaluate({})
    advice = "raise the format's version, and add a fixture with tests/formats/make.py"
    assert layout(old, server) == layout(new, server), advice


@every_old_format
def test_no_seq_or_cursor_of_a_pruned_job_is_given_out_again(fixture, server, tmp_path):
    location = restore(fixture, tmp_path, server)
    last = "SELECT (SELECT max(seq) FROM jobs), (SELECT max(seq) FROM history)"
    [(job, cursor)] = sql(location, server, last)
    sql(location, server, "DELETE FROM history", "DELETE FROM jobs")
    with opened(location) as reg:
        reg.note(reg.cancel(reg.create().id).id, "Its entry has a new key too.")
    assert sql(location, server, last) == [(job + 1, cursor + 1)]


def test_notes_of_0_2_get_their_kind_and_their_place_in_the_log(server, tmp_path):
    location = restore(V2, tmp_path, server)
    sql(
        location,
        server,
        "UPDATE history SET at = at + version",
        f"INSERT INTO notes (job, at, note) VALUES (2, {NOW - 198}, 'Report file: /a \"b\"')",
    )
    with opened(location) as reg:
        found = [(e.kind, e.version, e.facts) for e in reg.log("reviewed") if e.kind != "step"]
    assert found == [("note", 0, {}), ("delivery", 2, {"report": '/a "b"'})]


def add_0_3_jobs(location, server, *jobs):
    """Store failed jobs, each given as the columns in which it differs from `failed-once`."""
    same = "spec, state, used, outcome, version, created_at, entered_at, claimable"
    for job in jobs:
        job = {"data": "{}"} | job
        sql(
            location,
            server,
            f"INSERT INTO jobs ({same}, {', '.join(job)}) "
            f"SELECT {same}, {', '.join(map(repr, job.values()))} FROM jobs WHERE seq = 15",
        )


def test_retries_of_0_3_join_their_jobs_tree_and_keep_their_data(server, tmp_path):
    location = restore(V3, tmp_path, server)
    data = '{"retry_of":"a",  "objections":["No."]}'
    add_0_3_jobs(
        location,
        server,
        # An agent made `a` under a root, 22, and the job that `a` was made from has been pruned.
        {"seq": 30, "id": "a", "retried_as": "a-r1", "root": 22, "depth": 2},
        {"seq": 31, "id": "a-r1", "retried_as": "a-r2", "data": data},
        {"seq": 32, "id": "made", "origin": "a-r1", "root": 31, "depth": 1},
        {"seq": 33, "id": "a-r2", "data": '{"retry_of":"a-r1"}'},
        {"seq": 34, "id": "pruned-r1", "data": '{"retry_of":"pruned","objections":["Why?"]}'},
        {"seq": 35, "id": "users-own", "data": '{"retry_of":"a","objections":[]}'},
        {"seq": 36, "id": "damaged-r1", "data": '{"retry_of":'},
    )
    sql(
        location,
        server,
        "INSERT INTO links VALUES (31, 'origin', 32)",
        "INSERT INTO trees VALUES (22, 1, 1), (31, 2, 0.5), (33, 0, 0.25)",
    )
    opened(location).close()
    columns = "id, retry_of, root, depth, memo"
    assert sql(location, server, f"SELECT {columns} FROM jobs WHERE seq > 30 ORDER BY seq") == [
        ("a-r1", "a", 22, 2, '{"objections":["No."]}'),
        ("made", None, 22, 3, None),
        ("a-r2", "a-r1", 22, 2, None),
        ("pruned-r1", "pruned", None, 0, '{"objections":["Why?"]}'),
        ("users-own", None, None, 0, None),
        ("damaged-r1", None, None, 0, None),
    ]
    assert sql(location, server, "SELECT data FROM jobs WHERE id = 'a-r1'") == [(data,)]
    links = "SELECT source, job FROM links WHERE kind = 'retry' ORDER BY job"
    assert sql(location, server, links) == [(15, 16), (30, 31), (31, 33)]
    assert sql(location, server, "SELECT * FROM trees WHERE root > 12") == [(22, 3, 3, 1.75)]


def test_only_a_job_with_a_worktree_of_its_own_must_be_checked(server, tmp_path):
    location = restore(V3, tmp_path, server)
    names = '"worktree":"/a.mam-worktrees/j","branch":"mam/j"'
    data = ["{" + names + "}", '{"other":{' + names + "}}", "{" + names]
    add_0_3_jobs(
        location, server, *({"seq": n, "id": f"j{n}", "data": d} for n, d in enumerate(data, 30))
    )
    opened(location).close()
    assert sql(location, server, "SELECT id FROM jobs WHERE condition IS NOT NULL") == [("j30",)]


def test_a_total_that_lacks_a_turn_and_a_task_that_was_cut_are_marked(server, tmp_path):
    location = restore(V3, tmp_path, server)
    task = "x" * 8000 + "\\n[… cut from 27,000 bytes …]\\n" + "y" * 8000
    sql(
        location,
        server,
        "INSERT INTO notes (job, at, kind, version, note, facts) SELECT seq, 0, 'turn', 0, '', "
        """'{"seat":"reviewer 1"}' FROM jobs WHERE id = 'spawned'""",
        f"""UPDATE jobs SET data = '{{"task":"{task}"}}' WHERE id = 'cancelled'""",
    )
    with opened(location) as reg:
        assert [reg.get(id).usage.is_lower_bound for id in ("spawned", "root")] == [True, False]
        again = reg.retry("cancelled")
        with pytest.raises(BadInput, match="without its middle"):
            delegate(reg, again.data["task"], worker=lambda turn: Report("done"), id=again.id)


def test_a_retry_of_0_3_is_held_to_what_its_job_has_spent(server, tmp_path):
    location = restore(V3, tmp_path, server)
    sql(location, server, "INSERT INTO trees VALUES (15, 0, 2.5)")
    with opened(location) as reg:
        assert reg.get("failed-once-r1").retry_of == "failed-once"
        job = delegate(reg, "Go", worker=lambda turn: Report("done"), parent="failed-once-r1")
    assert (job.reason, "usd_per_job" in job.detail) == ("over_budget", True)


@every_old_format
def test_it_is_refused_while_a_process_of_an_older_release_owns_a_job(fixture, server, tmp_path):
    location = restore(fixture, tmp_path, server)
    sql(location, server, "UPDATE jobs SET owner = '77-ab', lease_until = 1e10 WHERE id = 'orphan'")
    with ExitStack() as life:
        if server:
            life.callback(sql, location, server, "UPDATE jobs SET lease_until = 0")
        else:
            Path(location, "owners").mkdir()
            life.enter_context(locks.lock(f"{location}/owners/77-ab"))
        with pytest.raises(RegistryError, match="process 77, of an older mam-fsm, owns job orphan"):
            opened(location)
        assert not is_migrated(location, server)
    assert opened(location).get("orphan").reason == "owner_lost"


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT seq, id, spec, state, used FROM jobs",  # each change to a job begins like this
        "UPDATE jobs SET claimable = 0",
        "INSERT INTO notes (job, at, note) VALUES (2, 0, '')",
        "INSERT INTO settings (name, value) VALUES ('x', '') ON CONFLICT DO NOTHING",
    ],
)
def test_an_older_release_that_is_still_connected_cannot_write(statement, server, tmp_path):
    location = restore(V3, tmp_path, server)
    with connected(location, server) as old:
        old.execute(statement).close()
        opened(location).close()
        with pytest.raises((sqlite3.OperationalError, psycopg.ProgrammingError)):
            old.execute(statement)


#: Reading these two would have to store their ends first.
UNSETTLED = ("overdue", "orphan")


def new_role(cluster, location, rights):
    """Return the location as a role that has these rights to the tables that exist now."""
    role, schema = f"role_{os.urandom(4).hex()}", location.rpartition("=")[2]
    cluster.sql(
        f"CREATE ROLE {role} LOGIN; GRANT USAGE ON SCHEMA {schema} TO {role};"
        f"GRANT {rights} ON ALL TABLES IN SCHEMA {schema} TO {role};"
        f"GRANT SELECT ON ALL SEQUENCES IN SCHEMA {schema} TO {role}"
    )
    return location.replace("//mam@", f"//{role}@")


@contextmanager
def read_only_folder(location):
    """Yield a copy of a registry that is in use, which this process cannot write to."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, ExitStack() as undo:
        with connected(location, None) as db:
            db.execute("SELECT 1 FROM jobs").close()
            folder = shutil.copytree(location, Path(scratch, "registry"))
        for path in (*folder.iterdir(), folder, folder.parent):
            path.chmod(0o555)
        if os.geteuid() == 0:  # root may write anywhere
            nobody = pwd.getpwnam("nobody").pw_uid
            os.setresuid(nobody, nobody, 0)
            undo.callback(os.setresuid, 0, 0, 0)
        yield folder


@every_old_format
def test_a_read_only_registry_reads_whole_and_stays_as_it_is(fixture, server, tmp_path):
    snapshot(opened(restore(fixture, tmp_path / "imports")))  # while the source can be read
    location = restore(fixture, tmp_path, server)
    sql(location, server, f"DELETE FROM jobs WHERE id IN {UNSETTLED}")
    with ExitStack() as stack:
        if server:
            location = new_role(server, location, "SELECT")
            location += "&options=-cdefault_transaction_read_only%3Don"
        else:
            location = stack.enter_context(read_only_folder(location))
        with opened(location) as reg:
            assert_whole(reg, fixture, server, without=UNSETTLED)
            assert list(reg.follow(job="reviewed")) == reg.history("reviewed")
            with pytest.raises(RegistryError, match=r"as the role mam|Permission denied"):
                reg.cancel("waiting")
        assert not is_migrated(location, server)


def test_a_reader_that_cannot_migrate_sees_later_changes_and_anothers_migration(cluster):
    location = restore(V3, None, cluster)
    with opened(new_role(cluster, location, "SELECT")) as reader:
        assert reader.get("waiting").data == {}
        sql(location, cluster, """UPDATE jobs SET data = '{"a":1}' WHERE id = 'waiting'""")
        assert reader.get("waiting").data == {"a": 1}
        opened(location).create(id="new", parent="waiting")
        assert reader.get("new").parent == "waiting"


@every_old_format
def test_roles_can_do_with_the_new_tables_what_they_could_with_the_old(fixture, cluster):
    location = restore(fixture, None, cluster)
    reading = new_role(cluster, location, "SELECT")
    writing = new_role(cluster, location, "SELECT, INSERT, UPDATE, DELETE")
    with opened(writing) as writer:
        with pytest.raises(RegistryError, match=r"only the owner .* open it once as the role mam"):
            writer.create()
        opened(location).close()
        writer.sweep()
        assert delegate(writer, "Go", worker=lambda turn: Report("done")).state == "completed"
        assert_whole(opened(reading), fixture, cluster)
        with pytest.raises(RegistryError, match="permission denied"):
            opened(reading).create()
        writer.set_limits(Limits())
        assert writer.prune(0) > 0
    url, _, schema = reading.partition("?schema=")
    subprocess.run(["pg_dump", f"--schema={schema}", url], check=True, stdout=subprocess.DEVNULL)


def test_the_tables_keep_their_owner_when_a_superuser_migrates_them(cluster):
    location = restore(V3, None, cluster)
    schema = location.rpartition("=")[2]
    tables = f"FROM pg_tables WHERE schemaname = '{schema}'"
    cluster.sql(f"CREATE ROLE {schema}")
    for (table,) in cluster.sql(f"SELECT tablename {tables}"):
        cluster.sql(f"ALTER TABLE {schema}.{table} OWNER TO {schema}")
    opened(location).close()
    assert is_migrated(location, cluster)
    assert cluster.sql(f"SELECT DISTINCT tableowner {tables}") == [(schema,)]


#: Opens a registry in one forked child after another. The nth is killed at its nth statement.
KILLED = """
    import itertools, os, sys, mam_fsm
    from mam_fsm.registry import migrations

    class Doomed:
        def __init__(self, tx):
            self.tx, self.lost_at = tx, tx.lost_at

        def query(self, *statement):
            found = self.tx.query(*statement)
            if next(count) == last:
                os.kill(os.getpid(), 9)
            return found

        def execute(self, *statement):
            self.tx.execute(*statement)
            self.query("SELECT 1")  # so that the server has run it before the kill

    for name in ("migrate_sqlite", "migrate_postgres"):
        migrate = getattr(migrations, name)
        setattr(migrations, name, lambda tx, *rest, migrate=migrate: migrate(Doomed(tx), *rest))
    if "://" in sys.argv[1]:
        import mam_fsm.registry.postgres.store
    count, Registry = itertools.count(), mam_fsm.Registry
    for last in itertools.count():
        if not os.fork():
            Registry(sys.argv[1])
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        input()
"""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("fixture", [V1, V3], ids=lambda path: path.name)
@pytest.mark.slow
def test_a_kill_at_any_statement_leaves_it_as_it_was(fixture, server, tmp_path):
    location, kills = restore(fixture, tmp_path, server), 0
    with python(KILLED, location) as opener:
        while (status := int(opener.stdout.readline())) == -signal.SIGKILL:
            kills += 1
            assert not is_migrated(location, server)
            print(file=opener.stdin, flush=True)
    assert (status, is_migrated(location, server)) == (0, True)
    assert kills > 50
    assert_whole(opened(location), fixture, server)


@pytest.mark.slow
def test_eight_processes_race_to_migrate(server, tmp_path):
    code = """
        import sys
        from mam_fsm import Registry
        if "://" in sys.argv[1]:
            import mam_fsm.registry.postgres.store
        print("ready")
        input()
        Registry(sys.argv[1], clock=lambda: float(sys.argv[2])).create(parent="waiting")
    """
    location = restore(V3, tmp_path, server)
    with ExitStack() as stack:
        racers = [stack.enter_context(python(code, location, NOW)) for _ in range(8)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            print(file=racer.stdin, flush=True)
        assert [racer.wait(120) for racer in racers] == [0] * 8
    assert len(opened(location).jobs(parent="waiting")) == 8
    assert_whole(opened(location), V3, server)


@pytest.mark.parametrize("state", ["running", "reviewing"])
@pytest.mark.slow
def test_work_finishes_a_night_that_0_3_left_with_uncommitted_work(server, tmp_path, state):
    location, project = night.restore(tmp_path, server), tmp_path / "project"
    if state == "reviewing":
        with Registry(location) as reg, reg.own("parser") as job:
            for event in job.spec.route(job.spec.position(reg.get("parser").state, []), state):
                job.send(event)
            with pytest.raises(InvalidTransition, match="yet to be checked"):
                job.send("approve")
            job.release()
    worker = """sh -c 'cat > "$MAM_JOB_ID.prompt"; echo done'"""
    options = ["--worktree", "--worker-cmd", worker, "--until-idle"]
    ran = cli("--registry-dir", location, "work", *options, cwd=project)
    assert ran.returncode == 0, ran.stderr

    def committed(id, file):
        show = ["git", "show", f"{reg.get(id).data['commit']}:{file}"]
        return subprocess.check_output(show, cwd=project, text=True)

    with Registry(location) as reg:
        assert [job.id for job in reg.jobs("completed")] == ["parser", "docs", "lint-r1"]
        assert "owner_lost" in [step.event for step in reg.history("parser")]
        assert committed("parser", "draft.txt") == "half a parser\n"
        assert ("parser.prompt" in committed("parser", "")) == (state == "running")
        assert committed("docs", "draft.txt") == "half a parser\n"
        assert committed("lint-r1", "lint.txt") == "x\n"
        assert "Line 3 is too long" in committed("lint-r1", "lint-r1.prompt")


class Recorder(BaseAgent):
    def __init__(self, address):
        self._address, self.turns = address, []

    def address(self):
        return self._address

    def deliver(self, turn):
        self.turns.append(turn)

    def collect(self, turn):
        return Report("done" if turn.role == "worker" else "approve")


def restore_night_with(tmp_path, server, **facts):
    """Return the night's location. The turn that `parser` was left in has these facts."""
    location = night.restore(tmp_path, server)
    for seq, stored in sql(location, server, "SELECT seq, facts FROM notes WHERE seq IN (21, 22)"):
        new = orjson.loads(stored) | facts
        if "saved" in new:
            new["saved"] |= {"session": "s1", "report": "r.md"}
        sql(location, server, f"UPDATE notes SET facts = '{as_json(new)}' WHERE seq = {seq}")
    sql(location, server, "UPDATE jobs SET data = '{\"task\":\"Go\"}' WHERE id = 'parser'")
    return location


def as_json(value):
    return orjson.dumps(value).decode()


@pytest.mark.parametrize("address", [None, "pane"])
def test_a_workers_open_turn_and_its_conversation_go_on(server, tmp_path, address):
    worker, verdicts = Recorder(address), ["approve", "revise"]
    with Registry(restore_night_with(tmp_path, server, address=address)) as reg:
        team = {"worker": worker, "reviewers": [lambda turn: Report(verdicts.pop())]}
        assert delegate(reg, "Go", id="parser", **team).state == "completed"
    seen = [(t.round, t.resumes, t.saved["session"], t.saved.get("report")) for t in worker.turns]
    assert seen[0] == (1, "takeover", "s1", "r.md")
    assert seen[1:] == [(2, None, "s1", None)]


@pytest.mark.parametrize(("address", "role"), [(None, "worker"), ("pane", "reviewer")])
def test_a_handlers_open_turn_conversation_and_count_of_visits_go_on(
    server, tmp_path, address, role
):
    agent, key = Recorder(address), hashlib.sha256(b"Go").hexdigest()[:16]
    facts = {"seat": f"running {role} {agent.label()}", "role": role, "key": key}
    location = restore_night_with(tmp_path, server, address=address, **facts)
    # A table of the user's leads back to `running` after a death, and 0.3 has recorded one.
    sql(
        location,
        server,
        "UPDATE notes SET version = 2 WHERE seq = 21",
        "UPDATE jobs SET version = 3, owner = NULL, lease_until = NULL WHERE id = 'parser'",
        "INSERT INTO history (seq, job, version, event, src, dst, at, reason) "
        "SELECT 1000, job, 3, 'owner_lost', dst, dst, at, 'owner_lost' FROM history "
        "WHERE job = 2 AND version = 2",
    )
    if server:
        sql(location, server, "SELECT setval('history_seq_seq', 1000)")

    def handler(visit):
        visit.ask(agent, "Go", role), visit.ask(agent, "Go on", role)
        return "complete"

    with Registry(location) as reg:
        spec, left = reg.spec("parser"), "SELECT seat FROM open_turns"
        job = run(reg, spec, dict.fromkeys(spec.table.live, handler), id="parser")
        assert (job.state, reg.core.read(lambda tx: tx.query(left))) == ("completed", [])
    seen = [(turn.round, turn.resumes, turn.saved["session"]) for turn in agent.turns]
    assert seen == [(2, "takeover", "s1"), (2, None, "s1")]


def test_a_spec_that_cannot_be_read_is_that_jobs_problem_alone(timed, clock, caplog):
    timed.create(id="future"), timed.create(id="ordinary")
    body = orjson.dumps(timed.spec("future").to_dict() | {"colour": "red"}).decode()

    def from_a_newer_release(tx):
        tx.execute("INSERT INTO specs VALUES (?, ?)", (digest := stored_specs._hash(body), body))
        tx.execute("UPDATE jobs SET spec = ? WHERE id = 'future'", (digest,))

    timed.core.write(from_a_newer_release)
    with timed.claim(0) as job:
        assert job.release().id == "ordinary"
    clock.advance(1000)
    assert [job.id for job in timed.sweep()] == [job.id for job in timed.jobs()] == ["ordinary"]
    with pytest.raises(WaitTimeout):
        timed.claim(0).__enter__()
    with pytest.raises(RegistryError, match=r"job future has a spec .* cannot read.*colour"):
        timed.get("future")
    assert "job future" in caplog.text


def test_a_schema_that_was_made_again_is_not_adopted(cluster):
    url = cluster.new_registry()
    with Registry(url) as reg:
        reg.create()
        cluster.sql(f"DROP SCHEMA {url.rpartition('=')[2]} CASCADE")
        with Registry(url) as anew:
            with pytest.raises(RegistryReplaced):
                reg.create()
            assert anew.jobs() == []
