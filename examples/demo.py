"""Scripted agents in real tmux panes, driven by the `mam-fsm` command. No key or network is needed.

Everything happens in a temporary folder and on a private tmux server, and both go at the end.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import runaway

from mam_fsm import Registry, TmuxAgent

EXAMPLES = Path(__file__).absolute().parent
AGENTS = {
    "coder": ["--verdicts", "done:Waited for the session cookie.,done:Added the test."],
    "critic": ["--verdicts", "revise:Add a test for an expired session.,approve:Looks right."],
    "frozen": ["--freeze"],
    "slow": ["--work", "600"],
}


def scene(title):
    click.secho(f"\n{title}", bold=True)


@contextmanager
def started(line):
    """Show a command line as a user would type it, and start it."""
    click.secho(f"$ mam-fsm {line}", fg="blue")
    argv = [sys.executable, "-m", "mam_fsm", *shlex.split(line)]
    with subprocess.Popen(argv, stderr=subprocess.STDOUT) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(line, expect):
    with started(line) as process:
        if process.wait() != expect:
            sys.exit(f"That should have exited with status {expect}, not {process.returncode}.")


def approved_in_round_two():
    scene("1. A reviewer objects once, and approves the second round.")
    run('delegate "Fix the flaky login test" --id login --worker coder --reviewer critic', expect=0)


def frozen_agent():
    scene("2. A frozen agent looks ready and reads nothing. Its job fails in seconds.")
    run('delegate "Update the changelog" --id changelog --worker frozen --settle 2', expect=1)


def killed_owner(reg):
    scene("3. The orchestrator is killed. There is no daemon, and a waiter still hears at once.")
    reg.create(id="deps", data={"task": "Upgrade the dependencies"})
    with started('delegate "Upgrade the dependencies" --id deps --worker slow') as owner:
        next(step for step in reg.follow(job="deps") if step.dst == "running" or step.outcome)
        time.sleep(0.5)  # for the audience
        owner.kill()
        killed_at = time.monotonic()
        job = reg.wait("deps", timeout=3900)
        took = time.monotonic() - killed_at
    click.secho(f"\n$ kill -9 {owner.pid}", fg="blue")
    click.echo(f"A wait of up to 65 minutes returned in {took:.2f}s: {job.state} ({job.reason})")


def runaway_spawns():
    scene("4. Each result spawns a session, whose commit is a new result. The governor stops it.")
    click.secho("$ python examples/runaway.py", fg="blue")
    runaway.main()


def small_night():
    scene("5. A night's work. `work` is killed on the way, and one task can never pass.")
    Path("shop").mkdir()
    os.chdir("shop")
    for words in ("init -q", "commit -q --allow-empty -m Start"):
        subprocess.run(["git", *words.split()], check=True)
    Path("../coder").write_text('sleep 1; echo "round $MAM_ROUND" >> "$MAM_JOB_ID.txt"; echo done')
    run('create --task "Add the parser" --id parser', expect=0)
    run('create --task "Use the parser" --id use-parser --needs parser', expect=0)
    run('create --task "Square the circle" --id circle', expect=0)
    work = "work --worktree --worker-cmd 'sh ../../coder' --validate 'test ! -e circle.txt'"
    with Registry() as reg, started(work) as first:
        next(step for step in reg.follow(job="parser") if step.dst == "running" or step.outcome)
        first.kill()
    click.secho(f"$ kill -9 {first.pid}", fg="blue")
    run(f"{work} -c 2 --until-idle", expect=1)
    run("report", expect=0)


@contextmanager
def stage():
    """A folder to work in, which is also home to the registry and to tmux's default socket."""
    with (
        tempfile.TemporaryDirectory(prefix="mam-demo-", dir="/tmp") as folder,
        ExitStack() as tidying,
    ):
        for name in list(os.environ):
            if name.startswith(("MAM_", "SKS_", "TMUX", "GIT_")):
                del os.environ[name]
        os.environ["TMUX_TMPDIR"] = folder
        # The user's own git settings could ask for a signature, or name no author.
        os.environ["GIT_CONFIG_GLOBAL"] = f"{folder}/gitconfig"
        Path(folder, "gitconfig").write_text("[user]\nname = demo\nemail = demo@example.invalid\n")
        os.chdir(folder)
        # The user's own tmux.conf could restore sessions, or close ours.
        boot = ["tmux", "-f", os.devnull, "start-server", ";", "set", "-s", "exit-empty", "off"]
        subprocess.run(boot, check=True)
        socket = Path(folder, f"tmux-{os.getuid()}", "default")
        tidying.callback(subprocess.run, ["tmux", "-S", socket, "kill-server"])
        for name, flags in AGENTS.items():
            argv = [sys.executable, EXAMPLES / "scripted_agent.py", *flags]
            TmuxAgent.start(argv, name=name, size=(72, 10), socket=socket)
        yield


def main():
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with stage(), Registry() as reg:
        click.echo("Every job ends, and says why. The agents are scripts in real tmux panes.")
        approved_in_round_two()
        frozen_agent()
        killed_owner(reg)
        scene("None of the three is left live, and each has its story.")
        run("list", expect=0)
        run("show --job login", expect=0)
        runaway_spawns()
        small_night()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
