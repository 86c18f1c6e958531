"""What the kernel knows about a pane's terminal: its unread input, and who will read that."""

import fcntl
import os
import re
import struct
import subprocess
import termios
import time
from collections.abc import Iterable
from pathlib import Path

_SHELLS = frozenset(
    {"ash", "bash", "csh", "dash", "elvish", "fish", "ksh", "mksh", "nu", "sh", "tcsh", "zsh"}
)
_OPTIONS_WITH_A_VALUE = frozenset({"--init-file", "--rcfile", "-C", "-O", "+O", "-o", "+o"})
_INTERPRETERS = ("bun", "deno", "node", "python")
#: Gemini CLI runs short commands through a shell just as it becomes ready. A shell that is gone
#: within this time was such a helper, and is not behind the agent.
_HELPER_SECONDS = 1.5


def unread_input(tty: str) -> int:
    """Count the bytes sent to a terminal that its program has not read. 0 if we may not ask."""
    try:
        fd = os.open(tty, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            return int(struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0])
        finally:
            os.close(fd)
    except OSError:
        return 0


def foreground_pid(pid: int) -> int | None:
    """Return the process that leads the foreground of a process's terminal, if that is known."""
    try:
        if Path("/proc/self/stat").exists():
            return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[5])
        return int(_ps("-o", "tpgid=", "-p", str(pid)))
    except (OSError, ValueError, IndexError):
        return None


def _foreground_argv(pid: int) -> list[str]:
    """Return the command line in the foreground of a process's terminal; empty if unknown."""
    if (leader := foreground_pid(pid)) is None:
        return []
    try:
        if Path("/proc/self/stat").exists():
            line = Path(f"/proc/{leader}/cmdline").read_bytes()
            return [os.fsdecode(arg) for arg in line.split(b"\0") if arg]
        return _ps("-o", "args=", "-p", str(leader)).split()
    except OSError:
        return []


def is_shell(command: str, pid: int) -> bool:
    """Say whether a pane's input goes to a shell, rather than to a script or what it started."""
    if command not in _SHELLS:
        return False
    arguments = iter(_foreground_argv(pid)[1:])
    for argument in arguments:
        if argument in _OPTIONS_WITH_A_VALUE:
            next(arguments, None)
        elif argument == "-s":
            return True
        elif not argument.startswith(("-", "+")):
            return False
    return True


def may_have_shell(pid: int, agents: Iterable[str]) -> bool:
    """Say whether a shell may get what a pane's agent leaves unread when it dies.

    None can if the pane's own program is one of these agents or an interpreter, is in the
    foreground, and has no shell on a terminal below it. Any other program, such as `ssh` or
    `sudo`, may lead to one.
    """
    end = time.monotonic() + _HELPER_SECONDS
    while True:
        names = _programs_from(pid)
        if not names or names[0] not in {*_INTERPRETERS, *agents} or foreground_pid(pid) != pid:
            return True
        if _SHELLS.isdisjoint(names):
            return False
        if time.monotonic() > end:
            return True
        time.sleep(0.1)


def _programs_from(pid: int) -> list[str]:
    """Return the name of a process's program, and then of its descendants' that have a terminal."""
    listing = _ps("-A", "-ww", "-o", "pid=", "-o", "ppid=", "-o", "tty=", "-o", "args=")
    rows = re.findall(r"^ *(\d+) +(\d+) +(\S+) +(\S+)", listing, re.MULTILINE)
    names = {id: _program_name(program) for id, _, tty, program in rows if "?" not in tty}
    family = [str(pid)]
    for member in family:
        family += [id for id, parent, _, _ in rows if parent == member]
    return [names[id] for id in family if id in names] if family[0] in names else []


def _program_name(path: str) -> str:
    """Return a program's name without marks or a version: `-bash` is bash, `python3` python."""
    return re.split("[^a-z]", Path(path).name.lower().lstrip("-."))[0]


def _ps(*options: str) -> str:
    """Return what `ps` prints, or nothing if it fails."""
    try:
        return os.fsdecode(subprocess.run(["ps", *options], capture_output=True, timeout=2).stdout)
    except (OSError, subprocess.SubprocessError):
        return ""
