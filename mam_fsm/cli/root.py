"""The table of subcommands, and how errors become one line and an exit status."""

import io
import logging
import os
import signal
import sys
from typing import Any

import click

from mam_fsm.cli.lazy_group import LazyGroup
from mam_fsm.cli.opening import registry_name
from mam_fsm.cli.output import REFUSED, LogPrinter, complain, discard
from mam_fsm.errors import InvalidTransition, JobNotFound, JobOwned, MamError, WaitTimeout
from mam_fsm.text import describe

#: The commands, as `--help` lists them. Each is a module of `mam_fsm.cli.commands`.
SECTIONS = {
    "Run jobs": ["delegate", "exec", "work"],
    "Drive a job": ["create", "send", "beat", "status", "wait", "cancel", "retry"],
    "Look": ["list", "show", "watch", "report", "doctor"],
    "Govern spawns": ["limits", "govern", "pickup"],
    "Machines": ["verify", "diagram"],
    "Upkeep": ["sweep", "prune"],
}

EXIT_STATUS = {WaitTimeout: 124, InvalidTransition: REFUSED, JobOwned: REFUSED}


class RootGroup(LazyGroup):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except JobNotFound as error:
            raise JobNotFound(f"{error} in {registry_name()}") from error
        except BrokenPipeError:
            # Left to click, this would be status 1, which says that a job failed.
            discard(sys.stdout)
            sys.exit(128 + signal.SIGPIPE)


@click.group(
    cls=RootGroup,
    package="mam_fsm.cli.commands",
    sections=SECTIONS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
    Exit status:
      0    success
      1    the job ended otherwise, or the spec is unsafe
      2    bad input, or an unknown job
      3    a transition or a spawn was refused
      124  wait ran out of time

    \b
    Completion (zsh_source and fish_source work too):
      eval "$(_MAM_FSM_COMPLETE=bash_source mam-fsm)"
    """,
)
@click.option(
    "--registry-dir",
    metavar="DIR|URL",
    help="A folder or a postgresql:// URL. Default: $MAM_REGISTRY_DIR, else the project's "
    ".mam-fsm if it has one, else .git/mam-fsm, or outside git a new .mam-fsm.",
)
@click.option(
    "--mirror", is_flag=True, help="From now on, also keep ID.json and events.log in the folder."
)
@click.version_option(package_name="mam-fsm")
def root(registry_dir: str | None, mirror: bool) -> None:
    """Run coding-agent jobs that always end, and say why.

    \b
    Examples:
      mam-fsm delegate "Fix the flaky test" --worker work:0.1 --reviewer-cmd "claude -p"
      mam-fsm exec -- ./my-loop.sh
      mam-fsm watch
    """


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # We flush what we print. PYTHONUNBUFFERED would make each line of a table a system call.
        sys.stdout.reconfigure(errors="backslashreplace", write_through=False)
    logging.getLogger("mam_fsm").addHandler(LogPrinter())
    try:
        sys.exit(root.main(prog_name="mam-fsm", standalone_mode=False))
    except click.Abort:
        raise KeyboardInterrupt from None
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except Exception as error:
        if os.environ.get("MAM_TRACEBACK"):
            raise
        complain(_explain(error))
        sys.exit(next((n for kind, n in EXIT_STATUS.items() if isinstance(error, kind)), 2))


def _explain(error: Exception) -> str:
    if isinstance(error, click.UsageError) and error.ctx:
        return f"{error.format_message()} (see {error.ctx.command_path} --help)"
    if isinstance(error, click.ClickException):
        return error.format_message()
    return str(error) if isinstance(error, MamError) else describe(error)
