"""What holds for every command: errors, help, completion, pipes and Ctrl-C."""

import os
import shlex
import signal
import socket

import pytest

from mam_fsm.cli.root import MODULES
from tests.cli.shell import started

COMMANDS = [name for names in MODULES.values() for name in names]

BAD_INPUT = {
    "stats": 'did you mean "status"',
    "status": "--job",
    "status --job nope": "no job has the id nope in ",
    "status --job ../a": "bad job id",
    "status --job over --set complete": "completed",
    "status --job over --reason x": "--set",
    "wait --job over --timeout soon": "not a time",
    "wait --job over --timeout -1": "not a time",
    "create --id 'a b'": "bad job id",
    "create --id over": "exists already",
    "create --data {pr:1}": "not JSON",
    """create --data '{"n": 123456789012345678901234567890}'""": "64-bit",
    """create --data '{"n": NaN}'""": "NaN",
    "create --data [1]": "JSON object",
    "create --data @none.json": "cannot read none.json",
    "create --data @large.json": "too large",
    "create --task ' '": "blank",
    "create --spec gates": "deadline=0",
    "create --deadline 5m": "STATE=TIME",
    "create --deadline runing=5m": "running",
    "sweep --every 0": "above 0",
    "exec -- no-such-program": "not on the PATH",
    "exec --id over -- true": "exists already",
    "delegate x": "--worker",
    "delegate '' --worker-cmd true": "blank",
    "delegate x --worker-cmd true --worker-cmd true": "one worker",
    "delegate x --worker-cmd no-such-agent": "no-such-agent",
    "delegate x --worker-cmd ''": "empty",
    'delegate x --worker-cmd "a \'b"': "quotation",
    "delegate x --worker-cmd true --validate 'true && false'": "needs a shell",
    "delegate x --worker-cmd true --validate no-such-test": "no-such-test",
    "delegate x --worker-cmd true --max-rounds 0": "--max-rounds",
    "delegate x --worker-cmd true --max-rounds 2 --spec lifecycle": "not both",
    "delegate x --worker a --socket ./none --profile codecs": "codex",
    "work --worker-cmd no-such-agent": "no-such-agent",
}


def assert_refused(result, cause):
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result
    assert cause in result.err


@pytest.mark.parametrize(("line", "cause"), BAD_INPUT.items())
def test_bad_input_gets_one_line_and_leaves_no_live_job(mam, jobs, here, line, cause):
    jobs.cancel(jobs.create(id="over").id)
    (here / "large.json").write_text(f'{{"a": "{"x" * 2**20}"}}')
    assert_refused(mam(*shlex.split(line)), cause)
    assert jobs.jobs(live=True) == []


def test_an_unknown_pane_or_no_tmux_is_told_before_there_is_a_job(mam, tmux, here, monkeypatch):
    tmux.start(["cat"], name="worker")
    assert_refused(mam("delegate", "x", "--worker", "work", "--socket", tmux.socket), "work")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(here))
        assert_refused(mam("delegate", "x", "--worker", "worker", "--socket", tmux.socket), "tmux")
    assert not (here / "jobs").exists()


@pytest.mark.parametrize("line", ["create", "list", "delegate x --worker-cmd true", "exec true"])
def test_a_damaged_or_unwritable_registry_is_named(mam, here, line):
    (here / "jobs").mkdir()
    (here / "jobs/registry.db").write_text("not a database" * 100)
    assert_refused(mam(*line.split()), str(here / "jobs"))
    # File modes do not stop root, and a file in the way stops everyone.
    assert_refused(mam("--registry-dir", "jobs/registry.db/sub", *line.split()), "registry.db/sub")


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name} --job a" for name in ("status", "wait", "show", "cancel", "send inject")),
        *("list", "watch --once", "sweep", "prune"),
    ],
)
def test_a_mistyped_registry_is_named_and_not_created(mam, here, line):
    status, out, err = mam("--registry-dir", "tpyo", *line.split())
    assert status == (2 if "--job" in line else 0)
    assert str(here / "tpyo") in out + err
    assert list(here.iterdir()) == []


@pytest.mark.parametrize(
    "line",
    [
        "--registry-dir postgresql://me:hunter2@{address}/db list",
        "--registry-dir mysql://me:hunter2@{address}/db list",
        "postgresql://me:hunter2@{address}/db list",
        "list postgresql://me:hunter2@{address}/db",
        "list postgresql://{address}/db?password=hunter2",
    ],
)
def test_a_password_is_never_printed(mam, line):
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*nobody_listens.getsockname())
        status, out, err = mam(*line.format(address=address).split())
    assert status == 2
    assert "hunter2" not in out + err


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_listed_and_has_an_example(mam, name):
    listed = next(line for line in mam("--help").out.splitlines() if line.startswith(f"  {name} "))
    assert not listed.endswith("...")
    status, out, _ = mam(name, "--help")
    assert status == 0
    assert any(line.strip().startswith(f"mam-fsm {name}") for line in out.splitlines())


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sw", ["sweep"]),
        ("show --job lo", ["login", "logout"]),
        ("send --job login in", ["inject"]),
        ("status --job login --set r", ["running", "reviewing"]),
        ("send --job nope in", []),
        ("--registry-dir tpyo show --job lo", []),
    ],
)
def test_completion_offers_commands_jobs_events_and_states(mam, jobs, monkeypatch, typed, offered):
    for id in ("login", "logout", "other"):
        jobs.create(id=id)
    jobs.cancel("logout")
    monkeypatch.setenv("_MAM_FSM_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"mam-fsm {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    status, out, err = mam()
    assert (status, out.split(), err) == (0, [f"plain,{word}" for word in offered], "")


@pytest.mark.parametrize(
    ("text", "span"), [("90", 90), (".5s", 0.5), ("5M", 300), ("1h 30m", 5400), ("7d", 604800)]
)
def test_a_time_is_read_as_people_write_it(mam, jobs, text, span):
    mam("create", "--id", "a", "--deadline", f"running={text}")
    assert jobs.spec("a").state("running").deadline == span


@pytest.mark.parametrize("text", ["", "5ms", "1,5", "nan", "1e3", "1 2", "1h30", "1.2.3", "m"])
def test_what_is_not_plainly_a_time_is_refused(mam, text):
    assert_refused(mam("prune", "--older-than", text), "not a time")


def test_a_closed_pipe_ends_a_command_quietly(jobs):
    jobs.create()
    read_end, write_end = os.pipe()
    os.close(read_end)
    with started("list", stdout=write_end) as process:
        os.close(write_end)
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_ctrl_c_ends_a_command_quietly_and_by_the_signal(jobs):
    with started("watch") as process:
        process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == ("", -signal.SIGINT)
