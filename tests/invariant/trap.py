"""Run a git command, and kill its owner in the middle of it. `bin/git` starts this script.

The middle is when a path exists, or else when git has traced so many events. The trace's pipe holds
one event, so git waits for this script, whatever the machine's load. That needs Linux.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

stage = Path(os.environ["STAGE"])
kill = json.loads((stage / "kill").read_text())
read_end, write_end = os.pipe2(os.O_DIRECT)
fcntl.fcntl(read_end, fcntl.F_SETPIPE_SZ, 1)
os.dup2(write_end, 9)
traced = os.environ | ({} if kill["path"] else {"GIT_TRACE2_PERF": "9"})
# Its own session keeps git alive below. We hand it the read end too, to spare it a SIGPIPE.
git = subprocess.Popen(sys.argv[1:], env=traced, pass_fds=[9, read_end], start_new_session=True)
os.close(9)
os.close(write_end)
os.setpriority(os.PRIO_PGRP, git.pid, 19)
if kill["path"]:
    while git.poll() is None and not Path(kill["path"]).exists():
        pass
else:
    for _ in range(kill["events"]):
        os.read(read_end, 4096)
with suppress(ProcessLookupError):
    os.killpg(git.pid, signal.SIGKILL if kill["git_too"] else signal.SIGSTOP)
    if not kill["git_too"]:
        (stage / "left").write_text(str(git.pid))
was_inside = git.returncode is None and (
    os.waitid(os.P_PID, git.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT).si_code != os.CLD_EXITED
)
fcntl.fcntl(read_end, fcntl.F_SETPIPE_SZ, 1 << 20)  # a git that is left goes on with no reader
(stage / "killed").write_text("inside" if was_inside else "after")
# The owner's guard is in our process group, and would end git. So the guard dies with the owner.
os.kill(int(os.environ["OWNER_PID"]), signal.SIGKILL)
os.killpg(0, signal.SIGKILL)
