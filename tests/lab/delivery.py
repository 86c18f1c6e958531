"""A real agent in a pane, the prompts that trouble it, and the mock's word on what arrived."""

import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from mam_fsm import Profile, Turn
from mam_fsm.agents.tmux.injection import Injection
from mam_fsm.agents.tmux.pane import Pane, Server
from mam_fsm.agents.tmux.watching import Watch
from tests.agents.panes import private_tmux
from tests.lab.lab import Lab
from tests.support import until

#: Each has a place for a tag, by which the prompt is found in the mock's log.
PROMPTS = {
    "one line": "Tidy up {tag} now;",
    "five lines": "First {tag}\n\n  second\nthird\nfourth",
    "forty lines": "Steps for {tag}\n" + "\n".join(f"{n}. do step number {n}" for n in range(39)),
    "20 kB": "Read {tag}\n" + "\n".join(["lorem ipsum " * 8 + "end"] * 200),
    "Korean": "작업을 시작하세요 {tag} 끝",
    "emoji": "Ship {tag} 🚀 ✅ 👩‍💻",
    "starts with /": "/tidy up {tag}",
    "starts with !": "!echo {tag}",
    "ends in @file": "For {tag} see @README.md",
    "ends in \\": "For {tag} look in C:\\dir\\",
}
_ASKING = {"claude": ["--permission-mode", "manual"]}


class RealPane:
    def __init__(self, name, lab, tmux, agent):
        self.name, self.lab, self.tmux, self.agent = name, lab, tmux, agent
        self.pane = Pane.find(Server.at(tmux.socket), agent.target)

    def watch(self):
        return Watch(self.pane, Profile.named(self.name))

    def wait_until(self, verdict, timeout=120):
        watch = self.watch()
        until(lambda: time.sleep(0.05) or (watch.look() and watch.holds(verdict, 0.5)), timeout)

    def set_going(self, words):
        """Start a turn that nobody collects, and return once the model has it."""
        before = len(self.lab.prompts())
        Injection(self.watch(), Turn(words), words, settle=60).run()
        until(lambda: len(self.lab.prompts()) > before, 120)

    def open_dialog(self):
        """Have the agent ask for permission. Return the file that a yes would create."""
        # It is outside the working folder, so that every agent asks.
        approved = self.lab.folder / "approved"
        self.set_going(f"Please [[ask touch {approved}]]")
        self.wait_until("dialog")
        return approved


@contextmanager
def real_pane(name, *, asking=False, **options):
    """Start an agent, unattended unless `asking`, and wait until it is ready."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Lab(Path(folder)) as lab,
        private_tmux(lab.work) as tmux,
    ):
        argv = lab.argv(name, *_ASKING.get(name, [])) if asking else lab.tui(name)
        real = RealPane(name, lab, tmux, tmux.start(argv, **options))
        real.wait_until("ready")
        yield real


def arrivals(prompts, tag):
    """Return the log's prompts that hold a tag. One queued behind another counts too."""
    found = [entry for entry in prompts if tag in entry["full"]]
    queued = [entry for entry in prompts if any(tag in text for text in entry["earlier"])]
    return found or [{**entry, "full": "\n".join(entry["earlier"])} for entry in queued]


def is_exactly_once(prompts, tag, text):
    found = arrivals(prompts, tag)
    return len(found) == 1 and found[0]["full"].count(tag) == 1 and text in found[0]["full"]
