"""A group of commands that imports only the one that is run, so that start-up stays quick."""

import importlib
from collections import Counter
from typing import Any

import click

from mam_fsm.text import suggest


class LazyGroup(click.Group):
    """Each name in `sections` is a module of `package` that defines `command`."""

    def __init__(self, *, package: str, sections: dict[str, list[str]], **options: Any) -> None:
        super().__init__(**options)
        self._package = package
        self._sections = sections

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in self._sections.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.list_commands(ctx):
            return self._load(cmd_name)
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        hint = suggest(cmd_name, self.list_commands(ctx))
        raise click.UsageError(f'there is no command "{cmd_name}"; {hint}', ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _refuse_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, its_args = super().resolve_command(ctx, args)
        if command is not None and not ctx.resilient_parsing:
            its_ctx = click.Context(command, ctx, name, **command.context_settings)
            _refuse_repeats(command, its_ctx, its_args)
        return name, command, its_args

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in self._sections.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:8}", self._load(name).get_short_help_str(80)) for name in names]
                )

    def _load(self, name: str) -> click.Command:
        command: click.Command = importlib.import_module(f"{self._package}.{name}").command
        return command


def _refuse_repeats(command: click.Command, ctx: click.Context, args: list[str]) -> None:
    """Given an option twice, click would keep the last value and drop the first in silence."""
    probe = click.Context(command, resilient_parsing=True, **command.context_settings)
    _, _, given = command.make_parser(probe).parse_args(list(args))
    for option, count in Counter(given).items():
        takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
        if takes_one and count > 1 and not ctx.resilient_parsing:
            raise click.UsageError(f"{option.opts[-1]} takes one value; give it once.", ctx)
