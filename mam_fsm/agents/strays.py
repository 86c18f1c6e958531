"""Ending all that a program started, even what has left its process group.

It is also a script, `strays.py LEADER TAG SIGNAL SECONDS`, for a guard whose owner has been killed
and for a tmux server. So it imports only the standard library.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

#: Set for each program that we start. Its descendants inherit it, wherever they end up. It holds
#: the tags of the programs that this one runs inside of, and then its own, with ":" between them.
TAG = "MAM_PROCESS_TAG"


class Found(NamedTuple):
    pid: int
    parent: int
    group: int
    #: When it started, which tells it from a later process with its pid.
    started: str
    is_tagged: bool
    #: What it has used so far; on Linux, with what its ended children used.
    processor_seconds: float


def family(leader: int, tag: str) -> list[Found]:
    """Return the processes that are in a leader's group or have the tag, and their descendants."""
    everyone = list(_processes(tag))
    children: dict[int, list[Found]] = {}
    for process in everyone:
        children.setdefault(process.parent, []).append(process)
    members = [p for p in everyone if p.is_tagged or (leader and p.group == leader)]
    for member in members:
        members += [child for child in children.pop(member.pid, ()) if child not in members]
    return [member for member in members if member.pid != os.getpid()]


def send(members: Collection[Found], number: int) -> None:
    for process in still_running(members):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)


def still_running(members: Collection[Found]) -> list[Found]:
    known = {(member.pid, member.started) for member in members}
    pids = {member.pid for member in members}
    return [p for p in _processes("", pids) if (p.pid, p.started) in known] if members else []


def end(members: Collection[Found], tag: str, first: int, seconds: float) -> list[Found]:
    """Signal processes, and kill those that stay for so long. Return any that we may not kill."""
    for number, wait in ((first, seconds), (signal.SIGKILL, 0.25), (signal.SIGKILL, 0.1)):
        # A process that is told to end may first start another, which inherits the tag.
        if not (members := [*members, *family(0, tag)]):
            break
        send(members, number)
        deadline = time.monotonic() + wait
        while (members := still_running(members)) and time.monotonic() < deadline:
            time.sleep(0.02)
    return list(members)


def _has_tag(variables: list[str], tag: str) -> bool:
    values = (word.removeprefix(f"{TAG}=") for word in variables if word.startswith(f"{TAG}="))
    return bool(tag) and any(tag in value.split(":") for value in values)


def _processes(tag: str, pids: Collection[int] = ()) -> Iterator[Found]:
    """List the live processes. Given `pids`, the list may leave out all others."""
    if sys.platform != "linux":
        columns = "pid=,ppid=,pgid=,state=,time=,lstart=,command="
        listing = subprocess.run(["/bin/ps", "-axEww", "-o", columns], capture_output=True).stdout
        for words in map(str.split, os.fsdecode(listing).splitlines()):
            if len(words) > 10 and not words[3].startswith("Z"):
                pid, parent, group = map(int, words[:3])
                minutes, seconds = words[4].split(":")[-2:]
                used = 60 * int(minutes) + float(seconds.replace(",", "."))
                yield Found(pid, parent, group, " ".join(words[5:10]), _has_tag(words, tag), used)
        return
    for pid in pids or [int(name) for name in os.listdir("/proc") if name.isdecimal()]:  # noqa: PTH208
        with suppress(OSError, IndexError):
            stat = _read(pid, "stat").rpartition(")")[2].split()
            is_tagged = False
            with suppress(OSError):  # another user's
                variables = _read(pid, "environ") if tag else ""
                is_tagged = tag in variables and _has_tag(variables.split("\0"), tag)
            if stat[0] != "Z":
                used = sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")
                yield Found(pid, int(stat[1]), int(stat[2]), stat[19], is_tagged, used)


def _read(pid: int, name: str) -> str:
    # Every turn reads these for every process, and a `Path` would double the time.
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return os.fsdecode(file.read())


def command(leader: str, tag: str, first: str, seconds: float) -> list[str]:
    """The words that run this file as a script."""
    return [sys.executable, "-I", "-S", __file__, leader, tag, first, str(seconds)]


if __name__ == "__main__":
    leader, tag, first, seconds = sys.argv[1:]
    end(family(int(leader or 0), tag), tag, signal.Signals[first], float(seconds))
