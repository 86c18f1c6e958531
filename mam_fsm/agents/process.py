"""Running a command whose process group outlives neither the wait for it nor this process."""

import codecs
import fcntl
import math
import os
import selectors
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from mam_fsm.agents import strays
from mam_fsm.agents.turn import JobLink, Turn
from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath
from mam_fsm.locks import UninheritedFile
from mam_fsm.text import MIB, fit, one_line, storable

#: Seconds that a wait may take to return after `stop` is set. It needs under two, but a caller that
#: gave up on a busy machine would return while the command's children were still at work.
STOP_LIMIT = 5.0
#: Bytes kept of each output. A longer one loses its middle.
OUTPUT_LIMIT = MIB // 4

_GRACE = 0.5
_LONG_PROMPT = 16 * 1024
_POLL = 0.05
#: A program that hangs still runs its timers, and uses up to this share of a processor for them.
_IDLE_SHARE = 0.05

# A SIGKILLed owner cannot tidy up, so a guard inside the group waits for the end of a pipe that
# only the owner writes to. It is there before the command starts, and while it lives, no other
# group can be given this one's number. It has `strays.py` end the whole family, itself included.
_GUARDED = """
(
    trap '' HUP INT QUIT TERM USR1 USR2
    { read _ <"$1"; eval "$2"; kill -s KILL 0; } &
) >/dev/null 2>&1
shift 2
exec "$@"
"""


@attrs.frozen
class Finished:
    """How a command ended. A negative `status` is the signal that killed it."""

    status: int
    stdout: str
    stderr: str
    #: Whether we ended it because it had given all that was needed. `status` then says nothing.
    was_cut_short: bool = False
    #: Whether standard output was too long to keep, so that `stdout` lacks its middle.
    lacks_middle: bool = False


def ending(status: int) -> str:
    """Return words that follow a command's name, such as `exited with status 1`."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def run_for(
    seconds: float,
    argv: Sequence[StrPath],
    *,
    stdin: str = "",
    cwd: StrPath | None = None,
    env: Mapping[str, str | None] | None = None,
    stop: threading.Event | None = None,
) -> Finished:
    """Run a command until it exits, `stop` is set, or it is cut short after so many seconds."""
    end = time.monotonic() + seconds
    started = Process(argv, stdin=stdin, cwd=cwd, env=env)
    return started.wait(stop or threading.Event(), lambda: time.monotonic() > end)


def as_argv(argv: Sequence[StrPath]) -> tuple[str, ...]:
    """Return a command's words, or raise `BadInput`."""
    if not isinstance(argv, list | tuple) or not argv:
        raise BadInput(f'a command is a list of words, such as ["pytest", "-q"], not {argv!r:.80}')
    for word in argv:
        if not isinstance(word, str | os.PathLike) or "\0" in os.fsdecode(word):
            raise BadInput(f"a command's words must be text without NUL, not {word!r:.80}")
    return tuple(map(os.fsdecode, argv))


def as_env(env: Mapping[str, str | None] | None) -> dict[str, str | None]:
    """Return changes to a command's environment, where None unsets, or raise `BadInput`."""
    if not isinstance(env, Mapping | None):
        raise BadInput(f"env must map names to text, and cannot be a {type(env).__name__}")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise BadInput(f"{name!r:.80} cannot be the name of an environment variable")
        if not isinstance(value, str | os.PathLike | None) or "\0" in os.fsdecode(value or ""):
            raise BadInput(f"the environment variable {name} must be text without NUL")
    return {name: value and os.fsdecode(value) for name, value in (env or {}).items()}


def environment(changes: Mapping[str, str | None] | None) -> dict[str, str]:
    """Return this process's environment, with the changes made."""
    return {name: v for name, v in {**os.environ, **as_env(changes)}.items() if v is not None}


def is_shell_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def env_command(variables: Mapping[str, str | None]) -> list[str]:
    """A shell drops variables whose names it cannot spell. Return the words that put them back."""
    dropped = [f"{n}={v}" for n, v in variables.items() if v is not None and not is_shell_name(n)]
    return ["/usr/bin/env", "--", *dropped] if dropped else []


def as_folder(cwd: StrPath | None) -> StrPath | None:
    """Return a command's working folder, or raise `BadInput`."""
    if not isinstance(cwd, str | os.PathLike | None):
        raise BadInput(f"a command's cwd must be the path of a folder, not {cwd!r:.80}")
    return cwd


def find_program(
    argv: Sequence[StrPath], cwd: StrPath | None = None, env: Mapping[str, str | None] | None = None
) -> str:
    """Return the absolute path of the program that a command runs, or raise `BadInput`."""
    name = as_argv(argv)[0]
    cannot = f'cannot run "{one_line(name)}"'
    try:
        folder = Path(cwd or ".").resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        folder = None
    if folder is None or not folder.is_dir():
        raise BadInput(f"{cannot}: there is no folder {one_line(str(cwd or '.'))} to run it in")
    if "/" in name:
        if found := shutil.which(folder / name):
            return str(found)
        exists = os.path.lexists(folder / name)
        raise BadInput(f"{cannot}: {'it is not executable' if exists else 'no such file'}")
    entries = os.get_exec_path(environment(env))
    if found := shutil.which(name, path=os.pathsep.join(str(folder / e) for e in entries)):
        return str(found)
    raise BadInput(f"{cannot}: it is not on the PATH")


def new_tag() -> str:
    return os.urandom(8).hex()


def _tag_for(turn: Turn) -> str:
    """Store the tag of a turn's program. First end what a killed owner's may have left running."""
    if turn.resumes == "takeover" and (old := turn.saved.get("process")):
        strays.end([], old, signal.SIGTERM, _GRACE)
    turn.job.save({"process": (tag := new_tag())})
    return tag


def _note_strays(turn: Turn, what: str, found: Sequence[strays.Found]) -> None:
    if found:
        pids = ", ".join(str(member.pid) for member in found)
        turn.job.note(f"These processes of the {turn.role} {what}: {pids}")


class Process:
    """A command that has started, in a session of its own. Call `wait` once.

    No process that the command of a `turn` starts outlives the wait. Any other command, such as
    git, may leave a daemon running, unless the command is stopped.
    """

    def __init__(
        self,
        argv: Sequence[StrPath],
        *,
        stdin: str = "",
        cwd: StrPath | None = None,
        env: Mapping[str, str | None] | None = None,
        turn: Turn | None = None,
    ) -> None:
        words = [find_program(argv, cwd, env), *as_argv(argv)[1:]]
        self._turn = turn
        #: When it last printed or worked, and when we next look at its work, by `time.monotonic`.
        self._last_active = self._next_look = time.monotonic()
        self._processor_seconds = 0.0
        self._tag = _tag_for(turn) if turn else new_tag()
        # If this process is itself part of a turn, the end of that turn must find the command too.
        variables = environment(env)
        variables[strays.TAG] = f"{variables.get(strays.TAG, '')}:{self._tag}".lstrip(":")
        words = [*env_command(variables), *words]
        try:
            self._start(words, stdin, cwd, variables)
        except (OSError, ValueError) as error:
            raise BadInput(f'cannot run "{one_line(str(argv[0]))}": {error}') from error

    def _start(
        self, words: list[str], stdin: str, cwd: StrPath | None, variables: dict[str, str]
    ) -> None:
        self._lifeline, guard_end = _lifeline()
        # In the guard, `$$` is the pid of the group's leader.
        tidy_up = shlex.join(strays.command("$$", self._tag, "SIGTERM", _GRACE))
        tidy_up = tidy_up.replace("'$$'", "$$")
        try:
            # A file, unlike a pipe, takes any prompt from us whether or not it is ever read.
            with tempfile.TemporaryFile() as prompt:
                prompt.write(stdin.encode(errors="replace"))
                prompt.seek(0)
                self._child = subprocess.Popen(
                    ["/bin/sh", "-c", _GUARDED, "mam-fsm", f"/dev/fd/{guard_end}", tidy_up, *words],
                    stdin=prompt,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd=cwd or None,
                    env=variables,
                    pass_fds=[guard_end],
                    start_new_session=True,
                )
        finally:
            os.close(guard_end)
        # Gemini CLI echoes its prompt, and at its exit drops what a full pipe has not yet taken.
        # Only long prompts get a large pipe, since a user's pipes share one allowance.
        if len(stdin) > _LONG_PROMPT and self._child.stdout and sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._child.stdout, fcntl.F_SETPIPE_SZ, MIB)

    def wait(
        self,
        stop: threading.Event,
        has_answered: Callable[[], bool] = lambda: False,
        on_output: Callable[[bytes], object] | None = None,
        limit: int = OUTPUT_LIMIT,
    ) -> Finished:
        """Wait until the command exits, `stop` is set or it has answered. End its group.

        `on_output` gets standard output as it comes, and `limit` bytes of it are kept.
        """
        child, job = self._child, self._turn.job if self._turn else JobLink()
        stdout, stderr = _Output(job, limit, on_output), _Output(job, OUTPUT_LIMIT)
        may_leave_daemons, outside, survivors = False, [], []
        assert child.stdout and child.stderr
        with self._lifeline, child.stdout, child.stderr, selectors.PollSelector() as pipes:
            pipes.register(child.stdout, selectors.EVENT_READ, stdout)
            pipes.register(child.stderr, selectors.EVENT_READ, stderr)

            def read_until(done: Callable[[], bool], seconds: float) -> None:
                end = time.monotonic() + seconds
                while not done() and time.monotonic() < end:
                    if pipes.get_map():
                        self._read_ready(pipes)
                    else:
                        with suppress(subprocess.TimeoutExpired):
                            child.wait(_POLL)

            def is_over() -> bool:
                return child.poll() is not None and not pipes.get_map()

            try:
                read_until(
                    lambda: child.poll() is not None or stop.is_set() or has_answered(), math.inf
                )
                # A filter such as `tee` may still be passing on the last of the output.
                read_until(lambda: is_over() or stop.is_set(), _GRACE)
                was_cut_short = child.poll() is None and not stop.is_set()
                may_leave_daemons = self._turn is None and not stop.is_set()
            finally:
                try:
                    # Some are known only by their parents, so look before those are ended.
                    if not may_leave_daemons:
                        family = strays.family(child.pid, self._tag)
                        outside = [member for member in family if member.group != child.pid]
                    strays.send(outside, signal.SIGTERM)
                    self._signal(signal.SIGTERM)
                    read_until(is_over, _GRACE)
                finally:
                    self._signal(signal.SIGKILL)
                    if not may_leave_daemons:
                        survivors = strays.end(outside, self._tag, signal.SIGTERM, _GRACE / 2)
            read_until(is_over, _GRACE)
        stdout.end_line()
        stderr.end_line()
        if self._turn:
            ended = [] if stop.is_set() or survivors else outside
            _note_strays(self._turn, "were ended with its turn", ended)
            _note_strays(self._turn, "could not be stopped", survivors)
        status = -signal.SIGKILL if child.returncode is None else child.returncode
        return Finished(int(status), stdout.text(), stderr.text(), was_cut_short, stdout.is_cut())

    def is_idle(self, seconds: float) -> bool:
        """Say whether the command and its children have neither printed nor worked for so long."""
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + seconds / 10
            used = sum(p.processor_seconds for p in strays.family(self._child.pid, self._tag))
            if abs(used - self._processor_seconds) > seconds * _IDLE_SHARE:
                self._last_active, self._processor_seconds = now, used
        return now > self._last_active + seconds

    def _read_ready(self, pipes: selectors.BaseSelector) -> None:
        for key, _ in pipes.select(_POLL):
            if chunk := os.read(key.fd, 1 << 16):
                self._last_active = time.monotonic()
                key.data.add(chunk)
            else:
                pipes.unregister(key.fileobj)

    def _signal(self, number: int) -> None:
        # macOS refuses to signal a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)


def _lifeline() -> tuple[UninheritedFile, int]:
    """Return our end of a new pipe, which no forked child keeps, and the guard's."""
    read_end, write_end = os.pipe()
    try:
        ours = UninheritedFile(f"/dev/fd/{write_end}", os.O_WRONLY)
        # A daemon may have closed its standard streams, whose numbers the command needs.
        return ours, fcntl.fcntl(read_end, fcntl.F_DUPFD_CLOEXEC, 10)
    finally:
        os.close(read_end)
        os.close(write_end)


class _Output:
    """The start and the end of a stream, in bounded memory. All of it goes to the job's record."""

    def __init__(
        self, job: JobLink, limit: int, listener: Callable[[bytes], object] | None = None
    ) -> None:
        self._job, self._line = job, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._limit, self._half, self._listener = limit, limit // 2 - 64, listener
        self._start, self._end = bytearray(), bytearray()
        self._size = 0

    def add(self, chunk: bytes) -> None:
        if self._listener:
            self._listener(chunk)
        self._record(self._decoder.decode(chunk))
        self._size += len(chunk)
        room = self._half - len(self._start)
        self._start += chunk[:room]
        self._end += chunk[room:]
        del self._end[: -self._half]

    def _record(self, text: str) -> None:
        # Two streams share the record, so each gives it whole lines, unless a line is very long.
        text = self._line + text
        end = len(text) if len(text) > OUTPUT_LIMIT else text.rfind("\n") + 1
        self._line = text[end:]
        if end:
            self._job.record(text[:end])

    def end_line(self) -> None:
        if self._line:
            self._record("\n")

    def text(self) -> str:
        return fit(self._decoded(), self._limit)

    def is_cut(self) -> bool:
        # A byte that is not text grows to three, so a shorter stream may not fit either.
        return self._size > 2 * self._half or self.text() != storable(self._decoded())

    def _decoded(self) -> str:
        mark = f"\n[… cut from {self._size:,} bytes …]\n" if self._size > 2 * self._half else ""
        return (self._start + mark.encode() + self._end).decode(errors="replace")
