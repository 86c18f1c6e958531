"""Reaching a server: URLs, passwords, and creating the tables."""

import logging
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from mam_fsm import BadInput, MamError, Registry, RegistryError
from mam_fsm.registry.postgres.connection import parse_url
from tests.postgres import PASSWORD, Cluster
from tests.support import python

#: If a call were retried for its lease, it would outlast the test.
FOR_EVER = 86400


@pytest.fixture(scope="module")
def guarded():
    with Cluster(listen="127.0.0.1") as cluster:
        yield cluster


def all_about(error):
    """Everything that a crash reporter could print, hidden contexts included."""
    text = "".join(traceback.format_exception(error))
    while error:
        text += repr(error) + repr(vars(error))
        assert not isinstance(error, psycopg.Error)  # these carry the password
        error = error.__cause__ or error.__context__
    return text


def test_tables_go_in_a_schema_of_their_own(cluster):
    cluster.sql("CREATE DATABASE own_schema")
    url = cluster.url.removesuffix("postgres") + "own_schema"
    with Registry(url) as usual, Registry(f"{url}?schema=select") as other:
        usual.create(id="a")
        assert other.jobs() == []
    with psycopg.connect(url) as db:
        found = db.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'jobs'").fetchall()
    assert sorted(found) == [("mam_fsm",), ("select",)]


def test_many_hosts_can_start_together(cluster):
    url, together = cluster.new_registry(), threading.Barrier(8)

    def start(number):
        together.wait()
        with Registry(url) as reg:
            reg.create(id=f"job-{number}")

    with ThreadPoolExecutor(8) as hosts:
        list(hosts.map(start, range(8)))
    assert len(Registry(url).jobs()) == 8


def test_a_role_needs_only_a_schema_that_was_made_for_it(cluster):
    cluster.sql("CREATE ROLE modest LOGIN; CREATE SCHEMA given AUTHORIZATION modest")
    url = cluster.url.replace("//mam@", "//modest@")
    with Registry(f"{url}?schema=given") as reg:
        assert reg.cancel(reg.create().id).state == "cancelled"
        assert len(list(reg.follow(timeout=0))) == reg.prune(0) == 1
    with pytest.raises(RegistryError, match="permission denied for database"):
        Registry(f"{url}?schema=not_given")


def test_a_newer_format_is_refused_by_name(cluster):
    url = cluster.new_registry()
    Registry(url).close()
    cluster.sql("UPDATE formats SET version = 99", registry=url)
    with pytest.raises(RegistryError, match=r"format version 99.*upgrade mam-fsm"):
        Registry(url)


def test_someone_elses_tables_are_left_alone(cluster):
    cluster.sql("CREATE SCHEMA theirs; CREATE TABLE theirs.jobs (title TEXT)")
    with pytest.raises(RegistryError, match='"jobs" already exists'):
        Registry(f"{cluster.url}?schema=theirs")
    assert cluster.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'theirs'") == [("jobs",)]


def test_a_database_that_cannot_hold_every_text_is_refused(cluster):
    cluster.sql("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(RegistryError, match=r"LATIN1.*UTF8"):
        Registry(cluster.url.removesuffix("postgres") + "latin")


def test_the_database_itself_refuses_to_change_an_ended_job(cluster):
    url = cluster.new_registry()
    with Registry(url) as reg:
        reg.cancel(reg.create().id)
    with pytest.raises(psycopg.errors.RaiseException, match="an ended job never changes"):
        cluster.sql("UPDATE jobs SET state = 'completed'", registry=url)


@pytest.mark.parametrize(("given", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_durable_whatever_the_default(cluster, given, used):
    with Registry(f"{cluster.new_registry()}&options=-csynchronous_commit%3D{given}") as reg:
        assert reg.core.write(lambda tx: tx.query("SHOW synchronous_commit")) == [(used,)]


def test_other_defaults_do_not_change_what_is_stored(cluster):
    options = "-cextra_float_digits%3D-9%20-cdefault_transaction_isolation%3Dserializable"
    with Registry(f"{cluster.new_registry()}&client_encoding=LATIN1&options={options}") as reg:
        job = reg.create(data={"text": "π 🙂"})
        assert reg.get(job.id) == job
        assert reg.core.write(lambda tx: tx.query("SHOW transaction_isolation")) == [
            ("read committed",)
        ]


def test_a_missing_extra_says_what_to_install(cluster):
    code = """
        import sys, mam_fsm
        sys.modules["psycopg"] = None
        try:
            mam_fsm.Registry(sys.argv[1])
        except mam_fsm.RegistryError as error:
            print(error)
    """
    with python(code, cluster.url) as process:
        assert "pip install 'mam-fsm[postgres]'" in process.stdout.read()


def test_a_password_is_in_no_repr_or_log(guarded, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    with Registry(guarded.new_registry()) as reg, reg.job() as job:
        guarded.restart()
        job.send("fail")
    assert f"postgresql://mam@127.0.0.1:{guarded.port}/postgres?schema=" in repr(reg)
    assert "a statement failed" in caplog.text
    assert PASSWORD not in repr(reg) + repr(vars(reg.core.store)) + caplog.text


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        (PASSWORD, f"{PASSWORD}-not", "password authentication failed"),
        (f":{PASSWORD}", "", "no password supplied"),
        ("/postgres", "/missing", 'database "missing" does not exist'),
        ("/postgres", "/postgres?sslmode=maybe", "invalid sslmode"),
        ("/postgres", "/postgres?connect_timeout=soon", "connect_timeout"),
    ],
)
def test_a_wrong_login_fails_at_once(guarded, right, wrong, cause):
    with pytest.raises(RegistryError, match=cause) as caught:
        Registry(wrong.join(guarded.url.rsplit(right, 1)), lease=FOR_EVER)
    assert PASSWORD not in all_about(caught.value)


def test_a_password_that_was_changed_fails_at_once(guarded):
    guarded.sql(f"CREATE ROLE changing SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
    reg = Registry(guarded.new_registry().replace("//mam:", "//changing:"), lease=FOR_EVER)
    reg.close()
    guarded.sql("ALTER ROLE changing PASSWORD 'another'")
    with pytest.raises(RegistryError, match="password authentication failed"):
        reg.jobs()


def test_a_server_that_was_never_reached_fails_at_once(tmp_path):
    with pytest.raises(RegistryError, match="Is the server running") as caught:
        Registry(f"postgresql://mam:{PASSWORD}@/postgres?host={tmp_path}", lease=FOR_EVER)
    assert PASSWORD not in all_about(caught.value)


def test_the_first_server_that_answers_is_used(guarded, tmp_path):
    nobody = str(tmp_path).replace("/", "%2F")
    with Registry(guarded.new_registry().replace("@", f"@{nobody}:1,")) as reg:
        assert reg.jobs() == []


MALFORMED = [
    "postgresql://me:hunter/sesame@{place}/db",
    "postgresql://me:12/sesame@{place}/db",
    "postgresql://me:hunter@sesame@{place}/db",
    "postgresql://me:hunter/x?sesame@{place}/db",
    "postgresql://me:hunter%sesame@{place}/db",
    "postgresql://me:hunter%00sesame@{place}/db",
    "postgresql://me:hunter%ffsesame@{place}/db",
    "postgresql://me:hunter\udcffsesame@{place}/db",
    "postgresql://me:hunter\0sesame@{place}/db",
    "postgresql://me:hunter@[{place}/db",
    "postgresql://me:hunter@{place}/db?shema=x",
    "postgresql://me:hunter@{place}/db?schema=a;b",
    "postgresql://me:hunter@{place}/db?schema=",
    "postgresql://{place}:hunter/db",
    "postgresql://{place}?password=hunter@sesame",
    "postgresql://{place}:1?password=hunter@sesame",
    "postgresql://{place}/db?password=hunter&sesame",
    "postgresql://{place}/db?password=hunter=sesame",
    "postgresql:/me:hunter@{place}/db",
    "postgresql+psycopg://me:hunter@{place}/db",
    "jdbc:postgresql://{place}/db?password=hunter",
    "'postgresql://me:hunter@{place}/db'",
    "host={place} password=hunter",
    b"postgresql://me:hunter@/db",
]


@pytest.mark.parametrize("url", MALFORMED, ids=ascii)
def test_a_malformed_url_is_refused_and_not_quoted(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    place = str(tmp_path).replace("/", "%2F")
    with pytest.raises(MamError) as caught:
        Registry(url.format(place=place) if isinstance(url, str) else url)
    assert isinstance(caught.value, BadInput)
    assert "hunter" not in all_about(caught.value)
    assert "sesame" not in all_about(caught.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "password", "name"),
    [
        ("postgresql://me:a%40b%2F@db:1/x", "a@b/", "postgresql://me@db:1/x"),
        (
            "postgresql://me:a?schema=b#@db/x?schema=s",
            "a?schema=b#",
            "postgresql://me@db/x?schema=s",
        ),
        ("postgresql://db/x?password=a&sslpassword=b&user=me", "a", "postgresql://me@db/x"),
        ("postgresql://me:a@[::1]:1/x", "a", "postgresql://me@[::1]:1/x"),
        ("postgresql://me:a@one:1,two:2/x", "a", "postgresql://me@one:1,two:2/x"),
    ],
)
def test_a_url_is_read_as_libpq_reads_it(url, password, name):
    parsed = parse_url(url)
    assert (parsed.params["password"], parsed.name) == (password, name)
