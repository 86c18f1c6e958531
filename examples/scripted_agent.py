#!/usr/bin/env python3
"""A terminal program that stands in for a coding agent. It needs no model, key or network.

It takes a prompt, works for a moment, and writes the next of its verdicts to the report file
that the prompt names. Run it in a tmux pane:

    scripted_agent.py                                     looks like Codex, and always says yes
    scripted_agent.py --verdicts "revise:Add a test.,approve"
    scripted_agent.py --style simple                      reads lines at a "> " prompt
"""

import argparse
import codecs
import itertools
import json
import math
import os
import re
import select
import sys
import termios
import textwrap
import time
import tty
from pathlib import Path
from urllib.parse import unquote

PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--style", choices=["codex", "simple"], default="codex")
    add(
        "--verdicts",
        default="yes",
        metavar="VERDICT[:TEXT],...",
        help='one for each prompt; the last repeats. "yes" fits the role; "none" writes no report',
    )
    add("--work", type=float, default=0.3, metavar="SECONDS", help="time spent on each prompt")
    add("--draw", type=float, default=0, metavar="SECONDS", help="keep drawing at the start")
    add("--draw-after", type=float, default=0, metavar="SECONDS", help="and after each report")
    add("--never-stop", dest="draw", action="store_const", const=math.inf, help="draw for ever")
    add("--freeze", action="store_true", help="look ready, and never read a key")
    add("--log", type=Path, help="append each prompt to this file, as a line of JSON")
    return parser


def read_file(name):
    """Read a file that is named by its path or by a `file:` URL."""
    path = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    return Path(path).read_text(encoding="utf-8")


class ScriptedAgent:
    """What both styles do with a prompt."""

    def __init__(self, options):
        self.options = options
        verdicts = re.split(r",(?=\w+(?:[:,]|$))", options.verdicts)
        self.verdicts = itertools.chain(verdicts, itertools.repeat(verdicts[-1]))

    def answer(self, typed):
        pointer = re.fullmatch(r".*Prompt file: (.+)", typed.strip())
        prompt = read_file(pointer[1]) if pointer else typed
        self.record(prompt=prompt, typed=typed)
        if self.work(self.options.work):
            if paths := re.findall(r"^Report file: (/.+)$", prompt, re.MULTILINE):
                yes = "approve" if '"approve"' in prompt.rpartition(paths[-1])[2] else "done"
                self.report(Path(paths[-1]), yes)
            self.work(self.options.draw_after)

    def report(self, path, yes):
        verdict, _, text = next(self.verdicts).partition(":")
        if verdict != "none":
            verdict = yes if verdict == "yes" else verdict
            path.write_text(f"{verdict}\n{text or 'Scripted report.'}\n", encoding="utf-8")
            self.say(f"Reported: {verdict}")

    def record(self, **entry):
        if self.options.log:
            with self.options.log.open("a", encoding="utf-8") as log:
                log.write(json.dumps({"time": time.time(), **entry}) + "\n")

    def work(self, seconds):
        """Keep drawing for a while. Return False if interrupted."""
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < seconds:
            if not self.tick(elapsed):
                return False
        return True


class Simple(ScriptedAgent):
    """A plain loop around `input`."""

    def run(self):
        self.work(self.options.draw)
        if self.options.freeze:
            print("> ", end="", flush=True)
            time.sleep(1e6)
        while True:
            self.answer(input("> "))

    def tick(self, elapsed):
        print(f"working {elapsed:.1f}s")
        time.sleep(0.1)
        return True

    def say(self, text):
        print(text)


class CodexLike(ScriptedAgent):
    """A full-screen program with an input box, bracketed paste, and a spinner in its title."""

    def __init__(self, options):
        super().__init__(options)
        self.transcript = ["  >_ OpenAI Codex (a scripted stand-in)", ""]
        self.draft = self.shown = self.unread = ""
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def run(self):
        saved = termios.tcgetattr(0)
        tty.setraw(0)
        print("\x1b[?1049h\x1b[?2004h", end="")
        try:
            self.work(self.options.draw)
            self.draw()
            if self.options.freeze:
                time.sleep(1e6)
            while True:
                if key := self.read_key(1):
                    self.on_key(key)
                    self.draw()
        finally:
            print("\x1b[?2004l\x1b[?1049l", end="", flush=True)
            termios.tcsetattr(0, termios.TCSADRAIN, saved)

    def read_key(self, timeout):
        """Return one key, or one paste with its brackets, or nothing."""
        if not self.unread and select.select([0], [], [], timeout)[0]:
            self.read_more()
        length = 1
        if self.unread.startswith(PASTE_START):
            while PASTE_END not in self.unread:
                self.read_more()
            length = self.unread.index(PASTE_END) + len(PASTE_END)
        key, self.unread = self.unread[:length], self.unread[length:]
        return key

    def read_more(self):
        self.unread += self.decoder.decode(os.read(0, 65536) or sys.exit())

    def on_key(self, key):
        if key.startswith(PASTE_START):
            text = key[len(PASTE_START) : -len(PASTE_END)].replace("\r", "\n")
            self.insert(text, f"[Pasted Content {len(text)} chars]" if len(text) > 1000 else text)
        elif key == "\r" and self.draft:
            self.submit()
        elif key == "\x03" and not self.draft:
            sys.exit()
        elif key == "\x03":
            self.draft = self.shown = ""
        elif key == "\x7f":
            self.draft = self.shown = self.draft[:-1]
        elif key.isprintable():
            self.insert(key, key)

    def insert(self, text, shown):
        self.draft += text
        self.shown += shown

    def submit(self):
        self.transcript += [*self.box(), ""]
        prompt, self.draft, self.shown = self.draft, "", ""
        self.answer(prompt)

    def tick(self, elapsed):
        self.draw(busy=elapsed)
        key = self.read_key(0.1)
        if key == "\x1b":
            self.say("Conversation interrupted")
            return False
        if key and key != "\r":
            self.on_key(key)
        return True

    def say(self, text):
        self.transcript += [f"• {text}", ""]

    def box(self):
        width = os.get_terminal_size().columns - 4
        rows = []
        for line in self.shown.expandtabs(4).split("\n"):
            # Characters outside ASCII can take two columns each.
            room = width if line.isascii() else width // 2
            rows += textwrap.wrap(line, room, drop_whitespace=False) or [""]
        rows = rows[-(os.get_terminal_size().lines - 6) :]
        return [f"› {rows[0]}", *(f"  {row}" for row in rows[1:])]

    def draw(self, busy=None):
        title, status = Path.cwd().name, []
        if busy is not None:
            title = f"{SPINNER[int(busy * 10) % 10]} {title}"
            status = [f"◦ Working ({int(busy)}s • esc to interrupt)", ""]
        box = self.box() if self.draft else ["› \x1b7\x1b[2mAsk Codex to do anything\x1b[0m"]
        if self.draft:
            box[-1] += "\x1b7"
        footer = f"  scripted default · {Path.cwd()}"[: os.get_terminal_size().columns - 1]
        self.paint([*self.transcript, *status, *box, "", footer, "  ? for shortcuts"], title)

    def paint(self, rows, title, cursor=True):
        """Draw a whole frame in one write. The cursor goes where a row saved it, with ESC 7."""
        screen = "\x1b[K\r\n".join(rows[-os.get_terminal_size().lines :])
        show = "\x1b[?25h" if cursor else ""
        frame = f"\x1b]0;{title}\x07\x1b[?25l\x1b[H{screen}\x1b[J\x1b8{show}"
        sys.stdout.flush()
        sys.stdout.buffer.write(frame.encode())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    options = arguments().parse_args()
    try:
        {"codex": CodexLike, "simple": Simple}[options.style](options).run()
    except (EOFError, KeyboardInterrupt):
        sys.exit()
