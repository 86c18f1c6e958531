"""A child process reaches a PostgreSQL registry, and never sees its password."""

import json
import os
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

import psycopg
import pytest

from mam_fsm import (
    AgentError,
    MamError,
    Registry,
    Report,
    TmuxAgent,
    delegate,
    unattended_lifecycle,
    work,
)
from mam_fsm.registry import log, passwords
from mam_fsm.registry.location import is_same
from mam_fsm.testing import ScriptedAgent
from tests.agents.panes import private_tmux
from tests.postgres import Cluster
from tests.support import cli, python, until

PASSWORD = "marker: \\@/&=%41+é"
ENCODED = quote(PASSWORD, safe="")
MAM = f"{sys.executable} -m mam_fsm"


@pytest.fixture(scope="module")
def place():
    with Cluster(listen="127.0.0.1") as cluster:
        cluster.sql(f"CREATE ROLE orch LOGIN SUPERUSER PASSWORD '{PASSWORD}'")
        yield f"127.0.0.1:{cluster.port}/postgres"


@pytest.fixture
def url(place):
    return f"postgresql://orch:{ENCODED}@{place}?schema=s{os.urandom(4).hex()}"


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(passwords, "_files", {})
    monkeypatch.chdir(tmp_path)
    return folder


@pytest.mark.parametrize(
    "form",
    ["postgres://orch:{1}@{0}", "postgresql://orch@{0}?password={1}&sslpassword=marker-of-key"],
)
def test_the_childs_url_connects_with_plain_libpq_and_names_the_same_registry(place, form):
    url = form.format(place, ENCODED)
    with Registry(url) as reg:
        theirs = reg.core.child_variables()["MAM_REGISTRY_DIR"]
    assert "marker" not in theirs
    psycopg.connect(theirs).close()
    assert Path(unquote(theirs.partition("passfile=")[2])).stat().st_mode & 0o777 == 0o600
    assert passwords.split(passwords.restored(theirs)) == passwords.split(reg.location)
    assert is_same(theirs, url)
    assert not is_same(f"{theirs}&schema=other", url)


def test_a_script_has_the_password_in_no_variable_and_the_file_goes_with_its_owner(url, temp):
    env = os.environ | {"DATABASE_URL": url, "PGPASSWORD": PASSWORD, "DSN": f"pwd={ENCODED};"}
    script = f'env > seen; {MAM} --registry-dir "$DATABASE_URL" status && {MAM} cancel'
    ran = cli("--registry-dir", url, "exec", "--", "sh", "-c", script, env=env)
    assert ran.stdout.split() == ["pending", "cancelled"], ran.stderr
    assert Path("seen").read_text().count("marker") == 0
    assert list(temp.iterdir()) == []


def test_a_password_from_pgpassword_becomes_a_file_that_other_clients_find_too(url, place):
    env = os.environ | {"PGPASSWORD": PASSWORD}
    connect = f"import psycopg; psycopg.connect('postgresql://orch@{place}')"
    script = f'env > seen; {sys.executable} -c "{connect}" && {MAM} status && {MAM} cancel'
    bare = url.replace(f":{ENCODED}", "")
    ran = cli("--registry-dir", bare, "exec", "--", "sh", "-c", script, env=env)
    assert ran.stdout.split() == ["pending", "cancelled"], ran.stderr
    assert Path("seen").read_text().count("marker") == 0


def test_agents_validators_and_notify_commands_never_see_the_password(url):
    Path("spy").write_text(f"#!/bin/sh\nenv >> seen; {MAM} status >> states && echo done\n")
    Path("spy").chmod(0o755)
    options = ["--worker-cmd", "./spy", "--validate", "./spy"]
    env = os.environ | {"MAM_REGISTRY_DIR": url}
    assert cli("create", "--task", "Fix it", env=env).returncode == 0
    ran = cli("work", "--until-idle", "--notify", "./spy", *options, env=env)
    assert len(Path("states").read_text().split()) == 3, ran.stderr
    assert Path("seen").read_text().count("marker") == 0


@pytest.mark.parametrize("variable", ["MAM_REGISTRY_DIR", "DATABASE_URL"])
def test_a_pane_that_we_start_connects_without_the_password(url, variable, monkeypatch, tmp_path):
    monkeypatch.setenv(variable, url)
    if variable == "DATABASE_URL":
        Registry(url).close()
    script = f'env > seen; {MAM} --registry-dir "${variable}" create --id j; touch ended; cat'
    with (
        private_tmux(tmp_path) as tmux,
        TmuxAgent.start(["sh", "-c", script], socket=tmux.socket),
    ):
        until(Path("ended").exists)
    assert Path("seen").read_text().count("marker") == 0
    assert Registry(url).get("j").state == "pending"


def test_a_short_password_takes_only_the_variables_that_reveal_it(monkeypatch):
    harmless = {"DB_USER": "shop", "PROJECT": "/srv/shop", "OTHER": "postgres://shop:x@db/shop"}
    revealing = {"DB_PASSWORD": "shop", "DSN": "host=db password=shop", "CACHE": "redis://:shop@c"}
    for name, value in (harmless | revealing).items():
        monkeypatch.setenv(name, value)
    changes = passwords.child_variables("postgresql://shop:shop@db/shop", is_detached=False)
    del changes["MAM_REGISTRY_DIR"]
    assert changes == dict.fromkeys(revealing)


OWNER = """
    import sys, mam_fsm
    core = mam_fsm.Registry(sys.argv[1]).core
    print(core.child_variables(is_detached=len(sys.argv) > 2)["MAM_REGISTRY_DIR"])
    sys.stdin.read()
"""


def test_a_child_outlives_its_killed_parents_file_which_the_next_process_removes(url, temp):
    with python(OWNER, url) as parent:
        child = Registry(parent.stdout.readline().strip())
        [parents_file] = temp.iterdir()
    grandchilds = child.core.child_variables()["MAM_REGISTRY_DIR"]
    assert not parents_file.exists()
    child.close()
    assert Registry(grandchilds).get(child.create().id).state == "pending"


def test_a_detached_command_connects_after_its_parent_has_gone(url, temp):
    for _ in range(2):
        with python(OWNER, url, "detached") as parent:
            theirs = parent.communicate()[0].strip()
    assert len(list(temp.iterdir())) == 1
    assert Registry(theirs).jobs() == []


def test_a_url_that_could_not_be_opened_does_not_stop_a_pane_from_starting(tmp_path):
    with pytest.raises(MamError):
        Registry(f"postgresql://orch:marker\udcff@/db?host={tmp_path}")
    with private_tmux(tmp_path) as tmux:
        assert tmux.start(["cat"]).target


def stored(reg, id):
    return repr([reg.get(id), reg.core.read(log.entries, reg.core.current(id))])


def test_a_password_in_an_answer_reaches_no_store_no_other_agent_and_no_retry(url):
    worker = ScriptedAgent(Report("done", f"It is {PASSWORD}."))
    reviewer = ScriptedAgent(Report("revise", f"Do not commit {url}"))
    with Registry(url) as reg:
        reg.create(unattended_lifecycle(max_rounds=2), "j", {"task": "Fix it"})
        work(reg, workers=[worker], reviewers=[reviewer], until_idle=True)
        reg.retry("j")
        work(reg, workers=[worker], reviewers=[reviewer], until_idle=True)
        kept = stored(reg, "j") + stored(reg, "j-r1")
    prompts = "".join(turn.prompt for turn in [*worker.turns, *reviewer.turns])
    for text in (kept, prompts):
        assert "It is ***." in text and "orch:***@" in text and "marker" not in text


@pytest.mark.parametrize("kind", [ValueError, lambda text: AgentError("agent_failed", text)])
def test_a_password_in_a_fault_or_a_note_is_not_stored(url, kind):
    def worker(turn):
        turn.job.note(f"tried {PASSWORD}")
        raise kind(f"refused {PASSWORD}")

    with Registry(url) as reg:
        kept = stored(reg, delegate(reg, "Fix it", worker=worker).id)
    assert "tried ***" in kept and "refused ***" in kept and "marker" not in kept


def test_a_typed_answer_is_data_and_stays_as_it_is(url):
    agent, got = ScriptedAgent(Report("done", json.dumps([url]))), []

    def pending(visit):
        got.extend(visit.ask(agent, "List them", returns=list[str]))
        return "cancel"

    with Registry(url) as reg:
        job = delegate(reg, "Fix it", worker=agent, handlers={"pending": pending})
        entries = reg.core.read(log.entries, reg.core.current(job.id))
    assert got == [url]
    assert [json.loads(entry.text) for entry in entries if entry.kind == "report"] == [[url]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the test passes: test", "the test passes: test"),
        ("password=testing", "password=testing"),
        ("postgresql://test:test@h/test", "postgresql://test:***@h/test"),
        ('PGPASSWORD="test" password = test', 'PGPASSWORD="***" password = ***'),
        ("Config(password=test) {'password': 'test'}", "Config(password=***) {'password': '***'}"),
        ("*:*:*:*:test\n", "*:*:*:*:***\n"),
    ],
)
def test_a_short_password_is_hidden_only_where_it_stands_as_one(text, expected):
    passwords.opened.add("postgresql://test:test@h/test")
    assert passwords.hidden(text) == expected


@pytest.mark.parametrize("form", ["postgres://u:{}@h/db", "postgres://h/db?password={}"])
def test_a_password_is_hidden_as_the_url_spells_it(form):
    passwords.opened.add(url := form.format("marker!%40marker"))
    assert passwords.hidden(url) == form.format("***")


def test_a_password_in_a_prompt_or_a_steps_detail_is_not_stored(url):
    def pending(visit):
        visit.ask(ScriptedAgent("done"), f"the diff adds {PASSWORD}")
        raise ValueError(f"refused {PASSWORD}")

    with Registry(url) as reg:
        job = delegate(reg, "Fix it", worker=ScriptedAgent(), handlers={"pending": pending})
        kept = stored(reg, job.id)
        kept += repr(reg.send(reg.create().id, "fail", detail=f"sent {PASSWORD}"))
    assert all(f"{word} ***" in kept for word in ("adds", "refused", "sent"))
    assert "marker" not in kept
