"""The scripted agent, with the faults that real ones have. It logs every key that it reads."""

import os
import select
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

from scripted_agent import PASTE_START, CodexLike, arguments

DIALOG = [
    "  Would you like to run the following command?",
    "",
    "› 1. Yes, proceed (y)\x1b7",
    "  2. No, and tell Codex what to do differently (esc)",
    "",
    "  Press enter to confirm or esc to cancel",
]


class Misbehaving(CodexLike):
    """Each fault is a name given to --fault. Those that wait go on when --until's file exists."""

    pasted_at = 0

    def has(self, fault):
        return fault in self.options.fault

    def once(self, fault):
        found = self.has(fault)
        if found:
            self.options.fault.remove(fault)
        return found

    def held(self):
        return not self.options.until.exists()

    def hang(self):
        self.record(event="hung")
        while self.held():
            time.sleep(0.02)

    def dialog(self):
        self.paint([*self.transcript, *DIALOG], "demo", cursor=False)
        self.record(event="dialog")
        while self.held():
            if key := super().read_key(0.02):
                self.record(dialog_key=key)

    def read_key(self, timeout):
        if self.once("dialog-at-start"):
            self.dialog()
            self.draw()
        if self.once("frozen-at-start"):
            self.hang()
        if key := super().read_key(timeout):
            self.record(key=key)
        return key

    def on_key(self, key):
        is_paste = key.startswith(PASTE_START)
        if is_paste and self.once("drop-paste"):
            return
        if is_paste and self.has("paste-replaces"):
            self.draft = self.shown = ""
        if is_paste and self.has("keeps-last-paste"):
            time.sleep(0.1)
            if self.unread or select.select([0], [], [], 0)[0]:
                return
        if key == "\r" and self.once("drop-enter"):
            return
        if is_paste:
            self.pasted_at = time.monotonic()
        too_soon = time.monotonic() - self.pasted_at < 1
        if key == "\r" and too_soon and self.has("slow-paste-guard"):
            self.insert("\n", "\n")
            return
        if is_paste and self.once("slow-echo"):
            self.hang()
        if is_paste and self.once("someone-types-too"):
            self.insert("rm everything ", "rm everything ")
        if key == "\r" and self.once("hang-on-enter"):
            self.hang()
        super().on_key(key)
        if is_paste and self.once("dialog-after-paste"):
            self.draw()
            self.dialog()

    def insert(self, text, shown):
        super().insert(text, shown)
        if self.has("shows-only-the-end"):
            self.shown = "\n".join(self.shown.split("\n")[-3:])

    def answer(self, typed):
        if self.has("exit"):
            self.record(prompt=typed)
            print("out of memory\r", flush=True)
            os._exit(3)
        if self.once("dialog-in-turn"):
            self.work(0.5)
            self.dialog()
        if self.once("limit-in-turn"):
            self.record(prompt=typed)
            self.transcript += ["■ You’ve hit your usage limit. Try again in 3 seconds.", ""]
            if self.has("goes-on-by-itself"):
                self.draw()
                self.hang()
                self.options.log, log = None, self.options.log
                super().answer(typed)
                self.options.log = log
            return
        self.last_prompt = typed
        super().answer(typed)
        if self.has("usage-limit"):
            self.say("You have hit your usage limit. Try again at 9:00.")

    def tick(self, elapsed):
        going = super().tick(elapsed)
        if not going:
            self.record(event="interrupted")
            if self.once("restore-late"):
                self.draw()
                time.sleep(1.5)
            if self.has("restore-prompt"):
                self.insert(self.last_prompt, self.last_prompt)
        return going

    def report(self, path, yes):
        if self.options.run:
            with subprocess.Popen([self.options.run], stdin=subprocess.DEVNULL) as program:
                while program.poll() is None:
                    self.tick(0)
        while self.has("works-until-go") and self.held():
            if not self.tick(0):
                return
        if self.has("change-of-mind"):
            path.write_text(f"{yes}\n")
            for _ in range(4):
                self.work(0.4)
                self.draw()
                self.paint(["half a fra"], "demo")
                self.draw()
                time.sleep(0.1)
        if self.has("looks-idle"):
            self.draw()
            select.select([0], [], [])
        if self.has("slow-writer"):
            self.draw()
            with path.open("w") as file:
                for piece in ["", "appr", "ove\n", *(f"{n}\n" for n in range(8))]:
                    file.write(piece)
                    file.flush()
                    time.sleep(0.2)
            return
        super().report(path, yes)
        if self.has("exit-after-report"):
            os._exit(0)


if __name__ == "__main__":
    parser = arguments()
    parser.add_argument("--fault", action="append", default=[])
    parser.add_argument("--run", help="a program to run in each turn, before the report")
    parser.add_argument("--until", type=Path, default=Path("go"))
    Misbehaving(parser.parse_args()).run()
