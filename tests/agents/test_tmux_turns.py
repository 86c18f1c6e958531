"""What happens between the delivery and the report, and when a job ends meanwhile."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import pytest

from mam_fsm import AgentError, Profile, Report, TmuxAgent, Turn, delegate, inside, job_lifecycle
from mam_fsm.agents.tmux.pane import Pane
from tests.agents.panes import failure_of, take_turn, turn_in_background
from tests.support import python, until


def test_a_reviewer_objects_once_and_then_approves(tmux, reg):
    worker = tmux.scripted()
    reviewer = tmux.scripted("--verdicts", "revise:Add a test.,approve")
    job = delegate(
        reg, "Fix it.\napprove\nReport file: /nowhere", worker=worker, reviewers=[reviewer]
    )
    assert (job.state, job.data["result"]) == ("completed", "Scripted report.")
    assert ["Add a test." in prompt for prompt in tmux.prompts(worker)] == [False, True]
    assert len(tmux.prompts(reviewer)) == 2


def test_a_report_does_not_count_while_the_agent_works_or_its_prompt_only_flashes(tmux):
    agent = tmux.misbehaving("change-of-mind", flags=["--verdicts", "revise:On second thoughts."])
    assert take_turn(agent, role="reviewer") == Report("revise", "On second thoughts.")


def test_a_report_does_not_count_while_it_grows(tmux):
    report = take_turn(tmux.misbehaving("slow-writer"), role="reviewer")
    assert report == Report("approve", "0\n1\n2\n3\n4\n5\n6\n7")


def test_a_bad_report_is_kept(tmux):
    agent = tmux.scripted("--verdicts", "Hmm")
    error = failure_of(agent, role="reviewer")
    [kept] = (tmux.folder / ".mam-fsm-reports").glob("*.again.md")
    assert error.reason == "bad_report"
    assert str(kept) in error.detail
    assert len(tmux.prompts(agent)) == 2


def test_an_unclear_report_is_quoted_back_and_the_second_one_counts(tmux):
    agent = tmux.scripted("--verdicts", "Hmm:Fine I guess.,approve:Sure.")
    assert take_turn(agent, role="reviewer") == Report("approve", "Sure.")
    assert "> Fine I guess." in tmux.prompts(agent)[1]


def test_a_program_in_the_pane_finds_the_job_during_its_turn_only(tmux, monkeypatch):
    agent = tmux.scripted()
    monkeypatch.setenv("TMUX", f"{tmux.socket},{tmux('display-message', '-p', '#{pid}')},0")
    monkeypatch.setenv("TMUX_PANE", agent.pane.pane_id)
    turn = Turn("Fix it.", job_id="j1", env={"MAM_REGISTRY_DIR": "/jobs"})
    agent.deliver(turn)
    during = inside.variables()
    agent.collect(turn)
    assert (during["MAM_JOB_ID"], during["MAM_REGISTRY_DIR"]) == ("j1", "/jobs")
    assert "MAM_JOB_ID" not in inside.variables()


@pytest.mark.parametrize("style", ["codex", "simple"])
def test_an_agent_that_forgets_its_report_is_reminded(tmux, style):
    profile = Profile("^> ") if style == "simple" else None
    flags = ("--style", style, "--verdicts", "none,done")
    agent = tmux.scripted(*flags, profile=profile, idle_timeout=6)
    assert take_turn(agent).verdict == "done"
    assert [prompt[:5] for prompt in tmux.prompts(agent)] == ["Task:", "Remin"]


def test_a_reminder_that_the_report_overtakes_is_taken_back(tmux):
    agent = tmux.misbehaving("looks-idle", idle_timeout=6)
    assert take_turn(agent).verdict == "done"
    until(lambda: tmux.logged(agent, "key")[3:] == ["\x03"])
    assert len(tmux.prompts(agent)) == 1


def test_a_usage_limit_gets_one_reminder_and_ends_as_idle_with_the_screen(tmux):
    agent = tmux.misbehaving("usage-limit", flags=["--verdicts", "none"], idle_timeout=4)
    error = failure_of(agent)
    assert error.reason == "agent_idle"
    assert "usage limit" in error.detail
    assert len(tmux.prompts(agent)) == 2


@pytest.mark.parametrize("style", ["codex", "simple"])
def test_a_busy_agent_is_not_idle(tmux, style):
    profile = Profile("^> ") if style == "simple" else None
    agent = tmux.scripted("--style", style, "--work", 3, profile=profile, idle_timeout=1)
    assert take_turn(agent).verdict == "done"
    assert len(tmux.prompts(agent)) == 1


def test_a_dialog_that_nobody_answers_blocks_the_turn_and_gets_no_key(tmux):
    agent = tmux.misbehaving("dialog-in-turn", idle_timeout=1)
    error = failure_of(agent)
    assert error.reason == "agent_blocked"
    assert "Yes, proceed" in error.detail
    assert tmux.logged(agent, "dialog_key") == []


def test_an_agent_that_crashes_is_reported_with_its_last_screen(tmux):
    agent = tmux.misbehaving("exit")
    error = failure_of(agent)
    assert error.reason == "agent_exited"
    assert "out of memory" in error.detail
    # The pane is dead now, and a paste would crash a tmux 3.3 server.
    assert failure_of(agent).reason == "agent_exited"
    assert tmux("display", "-p", "-t", agent.target, "#{pane_dead}") == "1"


def test_last_words_are_reported_if_tmux_knew_of_the_exit_first(tmux, monkeypatch):
    lagged = []

    def frame(pane, real=Pane.frame):
        seen = real(pane)
        if (seen.dead or seen.command == "sh") and lagged == [False]:
            lagged.append(True)
            return attrs.evolve(seen, screen=seen.screen.replace("out of memory", ""))
        if not lagged and "OpenAI Codex" in seen.screen:
            lagged.append(False)
        return seen

    monkeypatch.setattr(Pane, "frame", frame)
    assert "out of memory" in failure_of(tmux.misbehaving("exit")).detail
    assert lagged == [False, True]


def test_an_agent_may_exit_once_it_has_reported(tmux):
    agent = tmux.misbehaving("exit-after-report", flags=["--work", 0])
    assert take_turn(agent).verdict == "done"


@pytest.mark.parametrize(
    "command", [["kill-pane"], ["respawn-pane", "-k"], ["kill-server"]], ids=lambda c: c[0]
)
def test_losing_the_pane_ends_the_turn(tmux, command):
    agent = tmux.scripted("--work", 600)
    turn = Turn("Fix it.")
    agent.deliver(turn)
    tmux(*command)
    with pytest.raises(AgentError, match="agent_exited"):
        agent.collect(turn)


@pytest.mark.parametrize(
    "faults",
    [[], ["restore-prompt"], ["restore-prompt", "restore-late", "shows-only-the-end"]],
    ids=["plain", "prompt-comes-back", "tall-prompt-comes-back-late"],
)
def test_a_cancelled_job_leaves_the_pane_ready_for_the_next(tmux, reg, faults):
    agent = tmux.misbehaving(*faults, flags=["--work", 600])
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(delegate, reg, "Fix it.", worker=agent, id="a")
        until(lambda: reg.jobs("running"))
        reg.cancel("a")
        assert running.result(60).state == "cancelled"
    until(lambda: tmux.logged(agent, "event") == ["interrupted"])
    tmux.wait_for(agent, "› Ask Codex")
    assert tmux.logged(agent, "key")[2:] == (["\x1b", "\x03"] if faults else ["\x1b"])


def test_a_stop_sends_nothing_to_a_dialog(tmux):
    agent = tmux.misbehaving("dialog-in-turn")
    with turn_in_background(agent):
        tmux.wait_for(agent, "Yes, proceed")
    assert tmux.logged(agent, "dialog_key") == []


def test_a_stop_before_enter_takes_the_paste_back(tmux):
    slow = attrs.evolve(Profile.named("codex"), enter_gap=10)
    agent = tmux.misbehaving(profile=slow)
    with turn_in_background(agent):
        tmux.wait_for(agent, "Task:")
    until(lambda: tmux.logged(agent, "key")[1:] == ["\x03"])


def test_a_hung_agent_cannot_hold_a_job_past_its_deadline(tmux, reg):
    agent = tmux.scripted("--style", "simple", "--work", 600, profile=Profile("^> "))
    job = delegate(reg, "Fix it.", worker=agent, spec=job_lifecycle(running=1))
    assert (job.state, job.reason) == ("error", "timeout")


def test_a_second_job_waits_for_the_pane_until_its_holder_dies(tmux, reg):
    agent = tmux.scripted()
    holder = """
        import sys
        from mam_fsm import TmuxAgent, Turn
        with TmuxAgent("%0", socket=sys.argv[1]).reserve(Turn("", job_id="other")):
            print("held")
            input()
    """
    with python(holder, tmux.socket) as process:
        assert process.stdout.readline() == "held\n"
        job = delegate(reg, "first", worker=agent, spec=job_lifecycle(pending=2))
        assert (reg.history(job.id)[-1].src, job.reason) == ("pending", "timeout")
    assert delegate(reg, "second", worker=agent).state == "completed"
    assert len(tmux.prompts(agent)) == 1


def test_two_jobs_on_one_pane_do_not_interleave(tmux, reg):
    agent = tmux.scripted()

    def run(task):
        verdicts = iter(["revise", "approve"])
        worker = TmuxAgent(agent.target, socket=tmux.socket)
        return delegate(reg, task, worker=worker, reviewers=[lambda _: Report(next(verdicts))])

    with ThreadPoolExecutor(2) as pool:
        assert [job.state for job in pool.map(run, ["apples", "pears"])] == ["completed"] * 2
    order = ["apples" in prompt for prompt in tmux.prompts(agent)]
    assert order in ([True, True, False, False], [False, False, True, True])
    assert [path.name for path in Path(tmux.socket).parent.iterdir()] == ["tmux"]


def test_one_pane_can_be_worker_and_both_reviewers_of_a_job(tmux, reg):
    agent = tmux.scripted()
    again = TmuxAgent("%0", socket=tmux.socket)
    assert delegate(reg, "Fix it.", worker=agent, reviewers=[agent, again]).state == "completed"
    assert [prompt.count("Task:") for prompt in tmux.prompts(agent)] == [1, 1, 1]


def test_an_owner_killed_after_the_paste_leaves_a_lost_job_and_a_usable_pane(tmux, reg, location):
    agent = tmux.misbehaving("slow-echo")
    owner = """
        import sys
        from mam_fsm import Registry, TmuxAgent, delegate
        worker = TmuxAgent("%0", socket=sys.argv[2])
        delegate(Registry(sys.argv[1]), "first", worker=worker, id="a")
    """
    with python(owner, location, tmux.socket):
        until(lambda: tmux.logged(agent, "event"))
    assert reg.wait("a", timeout=60).reason == "owner_lost"
    tmux.go()
    tmux.wait_for(agent, "first")
    assert delegate(reg, "second", worker=agent).state == "completed"
    assert [prompt.split("\n")[1] for prompt in tmux.prompts(agent)] == ["second"]
