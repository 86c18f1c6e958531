"""The table of commands, and how an error becomes one line and an exit status."""

import copy
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections import Counter
from typing import Any

import click

from mam_fsm.cli import settings
from mam_fsm.cli.opening import registry_name
from mam_fsm.cli.output import REFUSED, LogPrinter, complain, discard
from mam_fsm.errors import InvalidTransition, JobNotFound, JobOwned, MamError, WaitTimeout
from mam_fsm.text import describe, suggest

#: The commands, as `--help` lists them.
SECTIONS = {
    "Run jobs": ["delegate", "exec", "work"],
    "Drive a job": ["create", "send", "beat", "status", "wait", "cancel", "retry"],
    "Look": ["list", "show", "logs", "watch", "report", "doctor"],
    "Govern spawns": ["limits", "govern", "pickup"],
    "Machines": ["verify", "diagram"],
    "Upkeep": ["sweep", "prune"],
}
#: The commands in each module of this package. The function for NAME is `NAME_command`.
MODULES = {
    "delegating": ["delegate", "work"],
    "doctor": ["doctor"],
    "driving": SECTIONS["Drive a job"],
    "govern": ["govern"],
    "logs": ["logs"],
    "looking": ["list", "watch"],
    "machines": ["verify", "diagram"],
    "report": ["report"],
    "scripts": ["exec", "pickup"],
    "show": ["show"],
    "upkeep": ["limits", "sweep", "prune"],
}
EXIT_STATUS = {WaitTimeout: 124, InvalidTransition: REFUSED, JobOwned: REFUSED}


class SectionedGroup(click.Group):
    """Commands that `--help` lists under titles. A mistyped name gets a suggestion."""

    def __init__(self, *, sections: dict[str, list[str]], **options: Any) -> None:
        super().__init__(**options)
        self._sections = sections

    def load(self, name: str) -> click.Command:
        return self.commands[name]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in self._sections.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.list_commands(ctx):
            return self.load(cmd_name)
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        hint = suggest(cmd_name, self.list_commands(ctx))
        raise click.UsageError(f'there is no command "{cmd_name}"; {hint}', ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _given_options(self, ctx, args)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, its_args = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            command = copy.copy(command)
            command.params = [*command.params, *settings.negations(command, its_args)]
            its_ctx = click.Context(command, ctx, name, **command.context_settings)
            given = _given_options(command, its_ctx, its_args)
            ctx.meta["given"] = [option.name for option in given]
            ctx.default_map = {str(name): settings.defaults(its_ctx, given)}
        return name, command, its_args

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in self._sections.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:8}", self.load(name).get_short_help_str(80)) for name in names]
                )


def _given_options(
    command: click.Command, ctx: click.Context, args: list[str]
) -> list[click.Parameter]:
    """Refuse an option that is given twice, since click would drop the first value in silence."""
    probe = click.Context(command, resilient_parsing=True, **command.context_settings)
    _, _, given = command.make_parser(probe).parse_args(list(args))
    for option, count in Counter(given).items():
        takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
        if takes_one and count > 1 and not ctx.resilient_parsing:
            raise click.UsageError(f"{option.opts[-1]} takes one value; give it once.", ctx)
    return given


class RootGroup(SectionedGroup):
    """`mam-fsm` itself. To start quickly, it imports only the module of the command that is run."""

    def load(self, name: str) -> click.Command:
        [home] = (module for module, names in MODULES.items() if name in names)
        module = importlib.import_module(f"mam_fsm.cli.{home}")
        command: click.Command = getattr(module, f"{name}_command")
        return command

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

    Defaults for a command's options go in mam-fsm.toml, at the top of your checkout, in a table
    such as [work]. A flag replaces the file's value, and --no-OPTION sets it aside.

    \b
    Examples:
      mam-fsm delegate "Fix the flaky test" --worker work:0.1 --reviewer-cmd "claude -p"
      mam-fsm exec -- ./my-loop.sh
      mam-fsm watch
    """
    if not gc.isenabled():
        gc.freeze()  # what has been imported stays to the end, so no collection need look at it
        gc.enable()


def run() -> None:
    """Run the command line in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # PYTHONUNBUFFERED would make each line of a table a system call. Each printer flushes.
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
        hint = f"see {error.ctx.command_path} --help{settings.note(error.ctx)}"
        return f"{error.format_message()} ({hint})"
    if isinstance(error, click.ClickException):
        return error.format_message()
    return str(error) if isinstance(error, MamError) else describe(error)
