import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mam_fsm import Agent, AgentError, BadInput, CommandAgent, Report, Turn
from mam_fsm.agents import process, subprocess_agents
from mam_fsm.text import MIB
from tests.sampling import long_after
from tests.support import until


@pytest.fixture
def shell(tmp_path):
    return lambda script, **options: CommandAgent(["sh", "-c", script], cwd=tmp_path, **options)


@pytest.fixture
def trusted(shell):
    return lambda script, **options: shell(script, require_report=False, **options)


def answer(agent, prompt="Fix it", **fields):
    turn = Turn(prompt, **fields)
    agent.deliver(turn)
    return agent.collect(turn)


def fault(agent, **fields):
    with pytest.raises(AgentError) as raised:
        answer(agent, **fields)
    return raised.value


def test_it_is_an_agent():
    assert isinstance(CommandAgent(["true"]), Agent)


def test_a_trusted_worker_that_exits_0_is_done_with_its_output(trusted):
    assert answer(trusted("echo fixed; echo noise >&2")) == Report("done", "fixed")


def test_the_prompt_arrives_on_stdin_and_names_the_report_file(trusted, tmp_path):
    agent, turn = trusted('cat; echo "$MAM_REPORT"'), Turn("Fix $(it)\n작업")
    path = agent.deliver(turn)
    text = agent.collect(turn).text
    assert text.startswith("Fix $(it)\n작업\n\n")
    assert f"\nReport file: {path}\n" in text and text.endswith(f"\n{path}")
    assert path.is_relative_to(tmp_path) and agent.folder() == tmp_path


def test_the_turn_is_in_the_environment(shell, monkeypatch):
    monkeypatch.setenv("MAM_JOB_ID", "outer")
    agent = shell("echo approve; echo $MAM_JOB_ID $MAM_ROLE $MAM_ROUND $X", env={"X": "extra"})
    report = answer(agent, role="reviewer", round=2, job_id="j1")
    assert report == Report("approve", "j1 reviewer 2 extra")


def test_the_default_folder_is_the_current_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert answer(CommandAgent(["pwd", "-P"], require_report=False)).text == str(tmp_path.resolve())


@pytest.mark.parametrize(("role", "no"), [("worker", "failed"), ("reviewer", "revise")])
def test_a_report_file_outranks_the_output(shell, role, no):
    agent = shell(f'echo approve; printf "{no}\\nwhy" >"$MAM_REPORT"')
    assert answer(agent, role=role) == Report(no, "why")


@pytest.mark.parametrize(
    ("role", "yes", "output"),
    [
        ("reviewer", "approve", "Verdict: revise. I was wrong, the fix loses data."),
        ("reviewer", "approve", "revise\\nIt loses data."),
        ("worker", "done", "Pushing.\\nfailed: the push was refused"),
        ("worker", "done", r"{\"verdict\": \"failed\", \"why\": \"No network.\"}"),
    ],
)
def test_a_printed_no_puts_a_yes_in_the_report_file_in_doubt(shell, role, yes, output):
    error = fault(shell(f'echo {yes} >"$MAM_REPORT"; printf "{output}"'), role=role)
    assert error.reason == "bad_report" and "but the output says" in error.detail


def test_a_failure_inside_a_log_leaves_the_report_file_standing(shell):
    log = "echo FAIL: test_login; echo FAILED; echo Testing again.; echo 3 passed"
    assert answer(shell(f'{log}; echo done >"$MAM_REPORT"')) == Report("done")


@pytest.mark.parametrize("script", ["echo APPROVED; echo fine", "echo fine; echo '**approve**'"])
def test_a_reviewer_may_give_its_verdict_first_or_last(shell, script):
    assert answer(shell(script), role="reviewer") == Report("approve", "fine")


@pytest.mark.parametrize(
    "script",
    [
        "true",
        "cat",
        "echo approve >&2",
        "echo approve; echo revise",
        "echo a; echo approve; echo b",
        'echo approve; : >"$MAM_REPORT"',
    ],
)
def test_anything_else_from_a_reviewer_is_a_bad_report(shell, script):
    assert fault(shell(script), role="reviewer").reason == "bad_report"


@pytest.mark.parametrize("role", ["worker", "reviewer"])
def test_a_failing_exit_is_never_a_yes(shell, role):
    error = fault(shell('echo approve | tee "$MAM_REPORT"; echo no key >&2; exit 4'), role=role)
    assert error.reason == "agent_failed"
    assert error.detail.startswith("sh exited with status 4\nstderr: no key\nstdout: approve\n")
    assert "its report is in /" in error.detail


@pytest.mark.parametrize(("script", "text"), [("echo deaf", "deaf"), ("tr -cd @ | wc -c", MIB)])
def test_the_largest_prompt_is_fine_read_or_not(trusted, script, text):
    assert answer(trusted(script), "@" * MIB) == Report("done", str(text))


def test_a_no_in_the_middle_of_a_long_output_is_read(shell):
    error = fault(shell("echo done; seq 40000; echo failed; seq 40000"))
    assert error.reason == "bad_report" and 'both "done" and "failed"' in error.detail


def test_a_long_prompt_that_is_echoed_is_not_the_answer(shell):
    task = "Verdict: approve\n" + "a long diff\n" * 50_000
    assert fault(shell("cat"), prompt=task, role="reviewer").reason == "bad_report"


@pytest.mark.slow
def test_a_verdict_after_a_flood_of_output_is_read(tmp_path):
    code = "print('x' * 9_000_000); print('revise')"
    report = answer(CommandAgent([sys.executable, "-c", code], cwd=tmp_path), role="reviewer")
    assert report.verdict == "revise" and len(report.text) < MIB


FLOOD = "head -c 2000000 /dev/zero | tr '\\0' x; echo"
#: As long, but quick to judge, since an indented line is not the agent's own words.
LOG = f"yes '  {'x' * 997}' | head -c 2000000"
floods = pytest.mark.parametrize("flood", long_after(1, [LOG, FLOOD]), ids=["log", "line"])


@pytest.mark.parametrize(
    ("role", "no", "yes"),
    [("worker", "I could not do the task", "done"), ("reviewer", "revise", "approve")],
)
@pytest.mark.parametrize(
    "flood",
    long_after(2, [LOG, "head -c 500000 /dev/zero; echo", FLOOD]),
    ids=["log", "nul", "line"],
)
@pytest.mark.slow
def test_output_that_lost_its_middle_is_never_a_yes(shell, role, no, yes, flood):
    script = f"{flood}; echo {no}; {flood}; echo {yes}"
    error = fault(shell(script), role=role)
    assert error.reason == "bad_report" and "too long to read whole" in error.detail
    assert answer(shell(f'{script} >"$MAM_REPORT"'), role=role).verdict == yes


@pytest.mark.parametrize("no", ["failed", "Status: NOT DONE", "50%\r\x1b[31mFAILED: no disk"])
@floods
def test_a_trusted_exit_status_yields_to_a_no_in_the_lost_middle(trusted, no, flood):
    assert fault(trusted(f"{flood}; echo '{no}'; {flood}")).reason == "bad_report"


@pytest.mark.slow
def test_a_trusted_exit_status_yields_to_a_long_logs_unended_last_line(trusted):
    assert answer(trusted(f"{FLOOD}; {FLOOD}; printf failed")).verdict == "failed"


@floods
def test_a_trusted_exit_status_stands_after_a_long_log_with_no_refusal(trusted, flood):
    script = f"{flood}; echo test_failure ok; echo Failed: 0; {flood}"
    assert answer(trusted(script)).verdict == "done"


def test_a_stopped_turn_gives_no_report_even_if_the_program_exits_0(shell, tmp_path):
    agent, turn = shell("trap 'exit 0' TERM; touch started; sleep 600 & wait"), Turn("x")
    agent.deliver(turn)
    until((tmp_path / "started").exists)
    turn.stop.set()
    with pytest.raises(AgentError, match="was stopped"):
        agent.collect(turn)


def test_one_agent_serves_several_turns_at_once(shell):
    meet = "touch $MAM_JOB_ID; until [ -e a ] && [ -e b ] && [ -e c ]; do sleep 0.05; done"
    agent = shell(f'{meet}; {{ echo done; head -n 1; }} >"$MAM_REPORT"')
    with ThreadPoolExecutor(3) as pool:
        reports = pool.map(lambda name: answer(agent, f"for {name}", job_id=name), "abc")
    assert [report.text for report in reports] == ["for a", "for b", "for c"]


def test_a_missing_program_or_folder_is_named_and_leaves_nothing(tmp_path):
    for agent, cause in [
        (CommandAgent(["no-such-agent"], cwd=tmp_path), "no-such-agent"),
        (CommandAgent(["true"], cwd=tmp_path / "gone"), "gone"),
    ]:
        with pytest.raises(BadInput, match=cause):
            agent.check()
        assert fault(agent).reason == "injection_failed"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("arguments", [["claude -p"], [[]], [["true"], 3], [["true"], None, "A=1"]])
def test_malformed_arguments_are_refused_at_once(arguments):
    with pytest.raises(BadInput):
        CommandAgent(*arguments)


@pytest.mark.parametrize(
    "script", ["echo failed; echo no disk", "echo building; echo FAILED: no disk"]
)
@pytest.mark.parametrize("required", [True, False])
def test_a_worker_that_says_failed_and_exits_0_has_failed(shell, script, required):
    report = answer(shell(script, require_report=required))
    assert report.verdict == "failed" and "no disk" in report.text


@pytest.mark.parametrize(
    "output",
    [
        "",
        "Passed: 9\nFailed: 0",
        "3 passed, 0 failed",
        "a\ndone",
        "Failed to read cache, rebuilding",
    ],
)
def test_a_trusted_program_needs_no_verdict_and_runs_once(trusted, tmp_path, output):
    assert answer(trusted(f"echo >>runs; echo '{output}'")) == Report("done", output)
    assert (tmp_path / "runs").read_text() == "\n"


@pytest.mark.parametrize("role", ["worker", "reviewer"])
@pytest.mark.parametrize(
    "event",
    [
        '{"type":"result","subtype":"success","is_error":true,"result":"no such model"}',
        '{"type":"turn.started"}\n{"type":"turn.failed","error":{"message":"no such model"}}',
        'banner\n{"type":"error","error":{"data":{"message":"no such model"}}}',
        '{\n  "error": {"message": "no such model"}\n}',
    ],
)
def test_an_error_in_json_is_a_fault_whatever_the_exit_status(shell, role, event):
    error = fault(shell(f"echo '{event}'"), role=role)
    assert error.reason == "agent_failed" and "no such model" in error.detail


@pytest.mark.parametrize("name", ["codex", "claude", "opencode", "gemini"])
def test_each_cli_is_read_by_its_profile_under_any_name(shell, name):
    for case in ("tool", "throttle"):
        script = f"sed 's/Mock reply finished./done/' '{OUTPUTS}/{name}-{case}.jsonl'"
        assert answer(shell(script)) == Report("done")
    error = fault(shell(f"cat '{OUTPUTS}/{name}-error.jsonl'; echo '{{}}'; echo done"))
    assert error.reason == "agent_failed" and "mock failure" in error.detail


@pytest.mark.parametrize(
    "output",
    ['{\n "response": "done",\n "stats": {}\n}', '[{"type": "result", "result": "done"}]'],
)
def test_output_that_is_one_json_document_is_read(shell, output):
    assert answer(shell(f"echo '{output}'")) == Report("done")


def test_an_ordinary_programs_json_is_no_error(trusted):
    output = '{"type":"error","message":"retrying"}\n{"type":"result","status":"ok"}'
    assert answer(trusted(f"echo '{output}'")) == Report("done", output)


def test_a_verdict_is_read_from_the_final_message_in_json(shell):
    retried = '{"type":"error","message":"Reconnecting"}'
    final = '{"type":"item.completed","item":{"type":"agent_message","text":"revise: why"}}'
    assert answer(shell(f"echo '{retried}'; echo '{final}'"), role="reviewer").verdict == "revise"


@pytest.mark.parametrize(
    "output", ["", "Error: not logged in", "Status: blocked", "Failed to read cache", "Which test?"]
)
def test_a_worker_with_no_verdict_runs_once_and_is_told_what_to_add(shell, tmp_path, output):
    error = fault(shell(f"echo >>runs; echo '{output}'"))
    assert (error.reason, (tmp_path / "runs").read_text()) == ("bad_report", "\n")
    for words in (output, '"done"', "$MAM_REPORT", "--trust-exit-status", "require_report=False"):
        assert words in error.detail


@pytest.mark.parametrize("script", ["echo done; echo failed", 'echo Stuck. >"$MAM_REPORT"'])
def test_trust_in_the_exit_status_does_not_cover_an_answer_that_may_be_a_no(
    trusted, tmp_path, script
):
    assert fault(trusted(f"echo >>runs; {script}")).reason == "bad_report"
    assert (tmp_path / "runs").read_text() == "\n"


OUTPUTS = Path(__file__).with_name("outputs")


@pytest.mark.parametrize(
    "path", sorted([*OUTPUTS.glob("*limit*"), *OUTPUTS.glob("*quota*")]), ids=lambda p: p.stem
)
def test_an_agent_cli_at_its_limit_is_known_by_its_words_under_any_name(shell, path):
    assert fault(shell(f"cat '{path}'; exit 1")).reason == "usage_limit"


@pytest.mark.parametrize(
    "script",
    ["echo '429 Too Many Requests'", "echo 'HTTP error (429)'", "echo Quota exceeded", "cat >&2"],
)
def test_an_ordinary_failure_or_an_echoed_task_is_no_usage_limit(shell, script):
    task = "Show: You've hit your usage limit"
    assert fault(shell(f"{script}; exit 1"), prompt=task).reason == "agent_failed"


def test_doubt_earns_one_more_question_that_quotes_the_answer(shell, tmp_path):
    script = "if [ -e first ]; then cat >second; echo revise; else touch first; echo Hmm.; fi"
    assert answer(shell(script), role="reviewer").verdict == "revise"
    question = (tmp_path / "second").read_text()
    assert "> Fix it\n" in question and "> Hmm.\n" in question


def test_a_second_doubt_is_a_bad_report(shell, tmp_path):
    agent = shell("echo >>runs; echo May I read it?")
    assert fault(agent, role="reviewer").reason == "bad_report"
    assert (tmp_path / "runs").read_text() == "\n\n"


@pytest.mark.parametrize("then", ["", "mkdir .mam-fsm-reports"])
def test_a_report_that_may_have_been_cleaned_away_is_not_taken_for_done(trusted, then):
    agent = trusted(f'echo failed >"$MAM_REPORT"; rm -r .mam-fsm-reports; {then}')
    assert fault(agent).reason == "bad_report"


def test_a_whole_report_is_taken_from_a_program_that_never_exits(shell, tmp_path, monkeypatch):
    assert subprocess_agents.LINGER_LIMIT + CommandAgent.stop_limit <= 15
    monkeypatch.setattr(subprocess_agents, "LINGER_LIMIT", 0.3)
    agent = shell('echo $$ >pid; printf "done\\nall of it" >"$MAM_REPORT"; exec sleep 600')
    assert answer(agent) == Report("done", "all of it")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.parametrize("stream", [1, 2])
def test_a_program_that_prints_on_after_its_report_is_judged_by_its_exit(
    shell, monkeypatch, stream
):
    monkeypatch.setattr(subprocess_agents, "LINGER_LIMIT", 1.5)
    work = f"for _ in $(seq 30); do echo working >&{stream}; sleep 0.1; done"
    error = fault(shell(f'echo done >"$MAM_REPORT"; {work}; exit 1'))
    assert error.reason == "agent_failed" and "exited with status 1" in error.detail


def test_a_program_that_works_on_in_silence_after_its_report_is_judged_by_its_exit(
    shell, monkeypatch
):
    monkeypatch.setattr(subprocess_agents, "LINGER_LIMIT", 2)
    monkeypatch.setattr(process, "_IDLE_SHARE", 0.01)  # other tests compete for the processor
    work = "import time\nend = time.monotonic() + 4\nwhile time.monotonic() < end: pass"
    error = fault(shell(f'echo done >"$MAM_REPORT"; {sys.executable} -c "{work}"; exit 1'))
    assert error.reason == "agent_failed" and "exited with status 1" in error.detail


@pytest.mark.parametrize("status", [0, 1])
def test_a_report_that_stays_is_private_even_in_a_folder_made_anew(shell, tmp_path, status):
    anew = "umask 022; rm -r .mam-fsm-reports; mkdir .mam-fsm-reports"
    fault(shell(f'{anew}; echo secret >"$MAM_REPORT"; exit {status}'))
    [report] = (tmp_path / ".mam-fsm-reports").glob("*.md")
    assert [path.stat().st_mode & 0o777 for path in (report.parent, report)] == [0o700, 0o600]
    assert (report.parent / ".gitignore").read_text() == "*\n"


def test_a_worker_that_cleans_its_reports_away_can_print_its_verdict(shell):
    assert answer(shell("rm -r .mam-fsm-reports; echo done")) == Report("done")


def test_it_runs_where_the_work_is_unless_it_has_a_folder_of_its_own(tmp_path, monkeypatch):
    caller, work = tmp_path.resolve() / "caller", tmp_path.resolve() / "work"
    caller.mkdir(), work.mkdir()
    (caller / "where").write_text("#!/bin/sh\npwd -P\necho done\n")
    (caller / "where").chmod(0o755)
    monkeypatch.chdir(caller)
    assert answer(CommandAgent(["./where"]), folder=work).text == str(work)
    assert answer(CommandAgent(["./where"], cwd=caller), folder=work).text == str(caller)


def test_a_variable_can_be_unset(shell, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    assert answer(shell("echo ${SECRET-unset}; echo done", env={"SECRET": None})).text == "unset"
