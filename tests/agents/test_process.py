import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mam_fsm import BadInput, Turn, Validator
from mam_fsm.agents import process
from mam_fsm.text import MIB
from tests.support import python, until

# A shell and its child, both deaf to SIGTERM. The file `group` appears once both are running.
STUBBORN = ["sh", "-c", "trap '' TERM; sleep 600 & echo $$ >group.new; mv group.new group; wait"]


def run(argv, **options):
    return process.run_for(600, argv, **{"stop": threading.Event()} | options)


def group_in(folder):
    until((folder / "group").exists)
    return int((folder / "group").read_text())


def members(group):
    table = subprocess.check_output(["ps", "-A", "-o", "pgid=,pid=,stat="], text=True)
    rows = map(str.split, table.splitlines())
    return [pid for pgid, pid, state in rows if int(pgid) == group and state[0] != "Z"]


def test_status_and_both_outputs_come_back():
    finished = run(["sh", "-c", "cat; echo oops >&2; exit 3"], stdin="작업 🚀")
    assert finished == process.Finished(3, "작업 🚀", "oops\n")
    assert process.ending(finished.status) == "exited with status 3"


def test_a_signal_is_a_negative_status():
    finished = run(["sh", "-c", "kill -s TERM $$"])
    assert finished.status == -signal.SIGTERM
    assert "killed by signal 15" in process.ending(finished.status)


def test_arguments_stay_text():
    words = ["$(echo no)", "a b", "*", "", "-n", "'\"\n;"]
    assert run(["printf", "%s|", *words]).stdout == "".join(f"{word}|" for word in words)


def test_variables_are_added_to_the_environment_whatever_their_names(monkeypatch):
    monkeypatch.setenv("INHERITED", "1")
    lines = run(["env"], env={"ADDED": "a b", "odd-name.x": "2"}).stdout.splitlines()
    assert {"INHERITED=1", "ADDED=a b", "odd-name.x=2"} <= set(lines)


@pytest.mark.parametrize("name", ["./bin/tool", "tool"])
def test_a_program_is_found_from_its_own_folder_and_path(tmp_path, name):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tool").write_text("#!/bin/sh\necho found")
    (tmp_path / "bin/tool").chmod(0o755)
    assert run([name], cwd=tmp_path, env={"PATH": "bin"}).stdout == "found\n"


@pytest.mark.parametrize(
    ("argv", "options", "cause"),
    [
        (["no-such-program"], {}, "not on the PATH"),
        (["./no-such-program"], {}, "no such file"),
        ([__file__], {}, "not executable"),
        (["true"], {"cwd": "no-such-folder"}, "no folder no-such-folder"),
        (["true"], {"cwd": __file__}, "no folder"),
        ("pytest -q", {}, "a list of words"),
        ([], {}, "a list of words"),
        (["echo", 1], {}, "must be text"),
        (["echo", "\0"], {}, "without NUL"),
        (["echo", "x" * 8 * MIB], {}, "too long"),
        (["true"], {"env": {"A": 1}}, "A must be text"),
        (["true"], {"env": {"A=B": ""}}, "cannot be the name"),
        (["true"], {"env": ["A=B"]}, "env must map"),
    ],
)
def test_a_command_that_cannot_start_is_bad_input(argv, options, cause):
    with pytest.raises(BadInput, match=cause):
        run(argv, **options)


def test_long_output_keeps_its_start_and_its_end():
    code = "print('first'); print('x' * 20_000_000); print('last')"
    text = run([sys.executable, "-c", code]).stdout
    assert text.startswith("first\n") and text.endswith("\nlast\n")
    assert "cut from 20,000,012 bytes" in text
    assert len(text.encode()) <= process.OUTPUT_LIMIT


def test_output_that_is_not_text_can_be_stored():
    assert run(["printf", r"a\377\000b"]).stdout == "a\ufffd\ufffdb"


def test_endless_output_does_not_delay_a_stop(tmp_path):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run, ["sh", "-c", "echo $$ >group; exec yes"], cwd=tmp_path, stop=stop)
        until((tmp_path / "group").exists)
        stop.set()
        assert result.result(30).status == -signal.SIGTERM


def test_a_grandchild_that_keeps_the_pipes_open_is_ended():
    finished = run(["sh", "-c", "trap '' TERM; sleep 600 & echo $$"])
    assert finished.status == 0
    until(lambda: not members(int(finished.stdout)))


def test_a_daemon_that_keeps_the_pipes_open_does_not_hold_the_wait():
    code = "import subprocess as s; print(s.Popen(['sleep', '600'], start_new_session=True).pid)"
    finished = run([sys.executable, "-c", code])
    os.kill(int(finished.stdout), signal.SIGKILL)
    assert finished.status == 0


def test_a_command_that_closes_its_output_is_still_awaited():
    assert run(["sh", "-c", "exec >&- 2>&-; sleep 0.2; exit 7"]).status == 7


def test_a_command_that_waits_for_all_its_children_has_none_of_ours():
    assert "ChildProcessError" in run([sys.executable, "-c", "import os; os.wait()"]).stderr


def test_a_stop_kills_a_group_that_ignores_sigterm_and_nothing_else(tmp_path):
    stop = threading.Event()
    with python("input()") as bystander, ThreadPoolExecutor() as pool:
        result = pool.submit(run, STUBBORN, cwd=tmp_path, stop=stop)
        group = group_in(tmp_path)
        assert len(members(group)) >= 2
        stop.set()
        stopped = time.monotonic()
        assert result.result(30).status == -signal.SIGKILL
        assert time.monotonic() - stopped < 4 * process.STOP_LIMIT
        until(lambda: not members(group))
        assert bystander.poll() is None


OWNER = f"""
    import os, sys, threading
    from mam_fsm.agents.process import Process
    started = Process({STUBBORN!r}, cwd=sys.argv[1])
    if sys.argv[2] == "fork" and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print("started")
    started.wait(threading.Event())
"""


@pytest.mark.parametrize("forks", ["fork", "alone"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_group_dies_with_its_owner(tmp_path, number, forks):
    with python(OWNER, tmp_path, forks) as owner:
        assert owner.stdout.readline() == "started\n"
        group = group_in(tmp_path)
        assert members(group)
        owner.send_signal(number)
        until(lambda: not members(group))


def test_an_exception_in_the_wait_ends_the_group(tmp_path):
    class Interrupting(threading.Event):
        def is_set(self):
            if (tmp_path / "group").exists():
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(STUBBORN, cwd=tmp_path, stop=Interrupting())
    until(lambda: not members(group_in(tmp_path)))


def test_runs_leave_no_open_files():
    code = """
        import os
        from mam_fsm.agents.process import run_for
        for _ in range(5):
            run_for(600, ["true"])
            print(len(os.listdir("/dev/fd")))
    """
    with python(code) as owner:
        counts = owner.stdout.read().split()
    assert counts == counts[:1] * 5 != []


def test_an_owner_without_standard_input_can_run_commands():
    code = """
        import os
        from mam_fsm.agents.process import run_for
        os.close(0)
        print(run_for(600, ["sh", "-c", "sleep 0.2; cat"], stdin="ran").stdout)
    """
    with python(code) as owner:
        assert owner.stdout.read() == "ran\n"


def test_a_validator_objects_in_a_turn_that_has_no_job_and_so_no_deadline():
    report = Validator(["false"]).collect(Turn("", "reviewer"))
    assert (report.verdict, report.text) == ("revise", "`false` exited with status 1.")
