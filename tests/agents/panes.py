"""A private tmux server, and scripted agents in it."""

import json
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from mam_fsm import AgentError, TmuxAgent, Turn
from tests.support import until

SCRIPTED = Path(__file__).parents[2] / "examples" / "scripted_agent.py"
MISBEHAVING = Path(__file__).with_name("misbehaving_agent.py")


class PrivateTmux:
    def __init__(self, folder, socket, stack):
        self.folder, self.socket, self._stack = folder, socket, stack
        self._logs = {}

    def __call__(self, *args):
        """Run a tmux command, and return what it prints."""
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket, *map(str, args)]
        return subprocess.check_output(argv, encoding="utf-8", timeout=60).rstrip("\n")

    def boot(self):
        """Start the server without the developer's own configuration."""
        self("start-server", ";", "set-option", "-s", "exit-empty", "off")
        self("set-option", "-g", "default-shell", "/bin/sh")  # a service account has none

    def start(self, argv, **options):
        options = {"cwd": self.folder, "socket": self.socket} | options
        return self._stack.enter_context(TmuxAgent.start(argv, **options))

    def scripted(self, *flags, program=SCRIPTED, **options):
        """Start the scripted agent with these flags. The options are `TmuxAgent.start`'s."""
        log = self.folder / f"prompts-{len(self._logs)}.jsonl"
        log.touch()
        agent = self.start([sys.executable, program, "--log", log, *map(str, flags)], **options)
        self._logs[agent.target] = log
        return agent

    def misbehaving(self, *faults, flags=(), **options):
        """Start an agent that has these faults, and wait for its first screen."""
        faults = [f"--fault={fault}" for fault in faults]
        agent = self.scripted(*faults, *flags, program=MISBEHAVING, **options)
        self.wait_for(agent, "›")
        return agent

    def go(self):
        """End the faults that wait."""
        (self.folder / "go").touch()

    def wait_for(self, agent, text):
        until(lambda: text in self.screen(agent))

    def logged(self, agent, key):
        lines = self._logs[agent.target].read_text().split("\n")[:-1]
        return [entry[key] for entry in map(json.loads, lines) if key in entry]

    def prompts(self, agent):
        return self.logged(agent, "prompt")

    def screen(self, agent):
        return self("capture-pane", "-p", "-t", agent.target)


@contextmanager
def private_tmux(folder):
    # A socket's path is limited to about 100 bytes, which pytest's folders and macOS's can pass.
    with tempfile.TemporaryDirectory(prefix="mam-", dir="/tmp") as sockets, ExitStack() as stack:
        server = PrivateTmux(folder, f"{sockets}/tmux", stack)
        server.boot()
        stack.callback(
            subprocess.run, ["tmux", "-S", server.socket, "kill-server"], capture_output=True
        )
        yield server


def take_turn(agent, prompt="Fix the test.", **options):
    turn = Turn(prompt, **options)
    with agent.reserve(turn):
        agent.deliver(turn)
        return agent.collect(turn)


def failure_of(agent, prompt="Fix the test.", **options):
    with pytest.raises(AgentError) as raised:
        take_turn(agent, prompt, **options)
    return raised.value


@contextmanager
def turn_in_background(agent, prompt="Fix the test.", **options):
    """Yield a turn's future and its `stop`. The turn is stopped when the block ends."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(take_turn, agent, prompt, stop=stop, **options), stop
        finally:
            stop.set()
