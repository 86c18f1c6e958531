"""Other releases of tmux, and other settings."""

import os
import pty
import subprocess

import pytest

from mam_fsm import BadInput, TmuxAgent
from mam_fsm.agents.tmux.pane import SEPARATOR, Server
from tests.agents.panes import take_turn
from tests.support import python, until


@pytest.mark.old_tmux
def test_a_tmux_that_is_too_old_is_refused_by_name(tmp_path):
    socket = tmp_path / "tmux"
    for use in (
        TmuxAgent("work", socket=socket).check,
        lambda: TmuxAgent.start(["cat"], socket=socket),
    ):
        with pytest.raises(BadInput, match=r"tmux 3\.1\w? is too old"):
            use()


def test_a_client_that_is_attached_read_only_does_not_stop_a_delivery(tmux):
    agent, other = tmux.scripted(), tmux.start(["cat"])
    ours, theirs = pty.openpty()
    argv = ["tmux", "-S", tmux.socket, "attach", "-r", "-t", other.target]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(argv, env=os.environ | {"TERM": "vt100"}, **streams) as client:
        try:
            until(lambda: tmux("list-clients"))
            assert (take_turn(agent).verdict, len(tmux.prompts(agent))) == ("done", 1)
        finally:
            client.kill()
            os.close(ours), os.close(theirs)


def test_an_answer_that_tmux_cuts_short_is_asked_for_again(tmux, monkeypatch):
    agent, run, cuts = tmux.scripted(), Server.run, iter(range(1, 19))

    def stalled(self, *commands, **options):
        said = run(self, *commands, **options)
        fields = said.split(SEPARATOR)
        return (
            SEPARATOR.join(fields[: next(cuts, 99)]) if commands[0][0] == "capture-pane" else said
        )

    monkeypatch.setattr(Server, "run", stalled)
    assert (take_turn(agent).verdict, len(tmux.prompts(agent))) == ("done", 1)


def test_a_caller_whose_locale_is_not_utf_8_delivers(tmux):
    code = """
        import sys
        from mam_fsm import TmuxAgent
        from tests.agents.panes import take_turn
        assert sys.getfilesystemencoding() != "utf-8"
        print(take_turn(TmuxAgent(sys.argv[1], socket=sys.argv[2]), "Fix \\u00e9 \\u65e5").verdict)
    """
    (folder := tmux.folder / "café").mkdir()
    agent = tmux.scripted(cwd=folder)
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with python(code, agent.target, tmux.socket, env=env) as caller:
        assert caller.stdout.read() == "done\n"
    assert "Fix é 日" in tmux.prompts(agent)[0]


def test_a_pane_reports_no_usage():
    assert not TmuxAgent("work").reported_usage()
