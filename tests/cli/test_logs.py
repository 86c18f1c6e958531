"""Every turn is on record, within a bound, and `logs` prints it."""

import re
import sys
import tracemalloc
from pathlib import Path

import pytest

from mam_fsm import CommandAgent, HeadlessAgent, Registry, Report, ask, delegate
from mam_fsm.agents.tmux.watching import Transcript
from mam_fsm.registry import printed
from tests.cli.shell import started
from tests.support import until

CAPTURES = Path(__file__).parents[1] / "agents/outputs"


def shell(script, cwd):
    return CommandAgent(["sh", "-c", script], cwd)


def printing(*texts):
    def agent(turn):
        for text in texts:
            turn.job.record(text)
        return Report("done")

    return agent


def record_of(reg, agent):
    [text] = reg.printed(delegate(reg, "Work", worker=agent).check().id).values()
    return text


def length_with_gaps(text):
    parts = re.split(r"\n\[… ([\d,]+) characters left out …\]\n", text)
    return sum(map(len, parts[::2])) + sum(int(n.replace(",", "")) for n in parts[1::2])


def test_logs_has_each_prompt_and_both_streams_and_the_validator(mam, reg, location, here):
    worker = shell(r"printf 'caf\303'; echo warned >&2; printf '\251 \033[2J\0\ndone'", here)
    job = delegate(reg, "Fix \x1b[31mit", worker=worker, validate=["echo", '{"passed": 3}'])
    out = mam("--registry-dir", location, "logs", job.id).out
    for line in (r"> Fix \x1b[31mit", "warned", "café \\x1b[2J\ufffd", '{"passed": 3}'):
        assert line in out.splitlines()
    assert out.index("worker, round 1: sh -c") < out.index("=> done") < out.index("=> approve")
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("claude", "Bash echo hi"),
        ("codex", "/bin/bash -lc 'echo hi'"),
        ("gemini", "run_shell_command echo hi"),
        ("opencode", "bash echo hi"),
    ],
)
def test_a_clis_json_is_retold_and_raw_has_all_of_it(mam, jobs, here, name, command):
    events = (CAPTURES / f"{name}-tool.jsonl").read_text().replace("Mock reply finished.", "done")
    (here / "out").write_text(events)
    job = delegate(jobs, "Work", worker=HeadlessAgent(name, program=["sh", "-c", "cat out"]))
    assert mam("logs", job.id).out.endswith(f"> Work\n$ {command}\n  hi\ndone\n=> done\n")
    assert events in mam("logs", job.id, "--raw").out


def test_follow_prints_while_the_turn_runs_and_ends_with_the_job(reg, location, here, pool):
    worker = shell("echo first; until [ -e go ]; do sleep 0.05; done; echo done", here)
    running = pool.submit(delegate, reg, "Work", worker=worker, id="j")
    try:
        until(lambda: reg.jobs() and reg.printed("j"))
        with started("--registry-dir", location, "logs", "j", "-f") as logs:
            assert "first\n" in iter(logs.stdout.readline, "")
            (here / "go").touch()
            assert logs.stdout.read() == "done\n=> done: first\n"
            assert logs.wait() == 0
    finally:
        (here / "go").touch()
    running.result().check()


@pytest.mark.parametrize("block", ["'x' * 99_999", r"'xxx\n' * 24_999 + 'xxx'"])
@pytest.mark.slow
def test_200_mb_cost_little_memory_and_keep_their_start_and_end(reg, here, block):
    flood = f"print('first')\nfor _ in range(2000): print({block})\nprint('done')"
    tracemalloc.start()
    try:
        agent = CommandAgent([sys.executable, "-c", flood], here, require_report=False)
        text = record_of(reg, agent)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50e6
    assert text.startswith("first\nxxx") and text.endswith("xxx\ndone\n")
    assert 0.95 * printed.TURN_LIMIT < len(text) < printed.TURN_LIMIT + 50
    assert length_with_gaps(text) == 200_000_011


def test_a_job_keeps_its_first_and_last_turns_and_is_pruned_whole(reg):
    with reg.job() as job:
        for _ in range(22):
            ask(job, printing("é" * printed.TURN_LIMIT), "Work")
        job.send("complete")
    texts = list(reg.printed(job.id).values())
    assert printed.JOB_LIMIT / 2 < sum(text.count("é") for text in texts) <= printed.JOB_LIMIT
    assert texts[0] == texts[-1] == "é" * printed.TURN_LIMIT
    assert [length_with_gaps(text) for text in texts] == [printed.TURN_LIMIT] * 22
    reg.prune(0)
    assert reg.core.read(lambda tx: tx.query("SELECT seq FROM printed")) == []


def test_the_databases_password_is_not_recorded_however_it_is_split(cluster, here):
    url = cluster.new_registry()
    with Registry(f"{url}{'&' if '?' in url else '?'}password=op%3Aen%20sesame") as reg:
        assert record_of(reg, printing(*"it is op:en sesame, yes")) == "it is ***, yes"
        reads_file = 'cat "$(echo "${MAM_REGISTRY_DIR##*passfile=}" | sed s,%2F,/,g)"; echo done'
        text = record_of(reg, shell(reads_file, here))
    assert text == "#mam-fsm password=***\n*:*:*:*:***\ndone\n"


def test_a_failure_to_record_does_not_fail_the_turn(reg, caplog):
    reg.core.write(lambda tx: tx.execute("DROP TABLE printed"))
    assert delegate(reg, "Work", worker=printing("lost\n")).state == "completed"
    assert "some output was not recorded" in caplog.text


def test_a_panes_record_has_its_new_rows_but_no_spinner_and_no_earlier_job():
    texts = []
    transcript = Transcript(texts.append)
    for screen in ("old\n>", "old\na\nbusy 1s\n>", "old\na\nbusy 2s\n>", "old\na\nb\n>", "b\nc\n>"):
        transcript.see(screen)
    transcript.flush()
    assert "".join(texts) == "a\nb\nc\n"


def test_a_panes_turn_is_on_record(jobs, tmux):
    assert "Work" in record_of(jobs, tmux.scripted())
