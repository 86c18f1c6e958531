"""Starting a program in a tmux session of its own, and ending both."""

import os
import re
import secrets
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mam_fsm import inside
from mam_fsm.agents import process, strays
from mam_fsm.agents.tmux.pane import ADDRESS, NoAnswer, Pane, Refused, Server
from mam_fsm.errors import BadInput
from mam_fsm.files import StrPath
from mam_fsm.registry import passwords

#: Seconds from the hang-up to the kill, when a session is closed.
_EXIT_LIMIT = 2.0


def start(
    server: Server,
    argv: Sequence[StrPath],
    cwd: StrPath | None,
    env: Mapping[str, str | None],
    name: str | None,
    size: tuple[int, int],
    tag: str,
) -> Pane:
    """Run `argv` in a new detached session, and return its pane."""
    words, env = process.as_argv(argv), passwords.pane_variables() | process.as_env(env)
    program = process.find_program(words, process.as_folder(cwd), env)
    folder = Path(cwd or ".").absolute()
    name = f"mam-{secrets.token_hex(3)}" if name is None else name
    if not re.fullmatch(r"\w[\w+-]*", name):
        raise BadInput(f'a session\'s name is letters, digits, "_", "+" and "-", not {name!r}')
    server.check_version()
    create = ["new-session", "-d", "-P", "-F", ADDRESS, "-s", name]
    create += ["-x", str(size[0]), "-y", str(size[1]), "-c", str(folder).replace("#", "##")]
    # tmux refuses a long command and replaces PATH, so a script carries the words and variables.
    script = _launch_script([program, *words[1:]], {**env, strays.TAG: tag})
    create += ["--", "/bin/sh", script]
    # A crashed agent's last screen says why it crashed.
    keep_pane = ["set-option", "-p", "-t", f"={name}:", "remain-on-exit", "on"]
    keep_session = ["set-option", "-t", f"={name}:", "destroy-unattached", "off"]
    # tmux 3.2 ignores a new session's size. Resizing would fix it for good, even for a viewer.
    resize = ["resize-window", "-t", f"={name}:", "-x", str(size[0]), "-y", str(size[1])]
    unfix = ["set-option", "-w", "-u", "-t", f"={name}:", "window-size"]
    try:
        return Pane.from_address(name, server.run(create, keep_session, keep_pane, resize, unfix))
    except (Refused, NoAnswer, ValueError, BadInput) as error:
        Path(script).unlink(missing_ok=True)
        raise BadInput(f'cannot start the tmux session "{name}": {error}') from None


def _launch_script(argv: Sequence[str], env: Mapping[str, str | None]) -> str:
    """Write a private script that deletes itself and runs a program, and return its path."""
    lines = [
        'command -p rm -f -- "$0"',
        # Someone else may have started the server from inside a job.
        f'[ -z "${inside.JOB_ID}" ] || unset {" ".join(inside.ALL)}',
        *(
            f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
            for name, value in env.items()
            if process.is_shell_name(name)
        ),
        f"exec {shlex.join([*process.env_command(env), *argv])}\n",
    ]
    with tempfile.NamedTemporaryFile(prefix="mam-fsm-", suffix=".sh", delete=False) as script:
        script.write(os.fsencode("\n".join(lines)))
    return script.name


def close(pane: Pane, tag: str) -> None:
    """Hang up on all that the pane's program started, kill what stays, and remove the pane."""
    # tmux runs this, because a pid may mean another process in our own pid namespace. A dead
    # pane's pid may be another process's by now, so its family is known by the tag alone.
    words = shlex.join(strays.command("LEADER", tag, "SIGHUP", _EXIT_LIMIT)).replace("#", "##")
    script = words.replace(" LEADER ", " '#{?pane_dead,,#{pane_pid}}' ")
    pane.if_still_there(["run-shell", "-t", pane.id, f"{script} >/dev/null 2>&1 || true"])
    pane.if_still_there(["kill-pane", "-t", pane.id])
