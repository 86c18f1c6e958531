"""`mam-fsm.toml`: a table for each command, with defaults for its long options."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from mam_fsm.errors import BadInput
from mam_fsm.files import check_keys, read_document

NAME = "mam-fsm.toml"
FORMAT = 1

_WORKERS = ("worker", "worker-agent", "worker-cmd")
_REVIEWERS = ("reviewer", "reviewer-agent", "reviewer-cmd")
#: The keys that a flag replaces besides its own.
_ALSO_REPLACES = {
    **dict.fromkeys(_WORKERS, _WORKERS),
    **dict.fromkeys(_REVIEWERS, _REVIEWERS),
    "no-worktree": (
        *("setup", "setup-timeout", "base", "protect", "commit-message", "allow-no-change"),
    ),
}


def long_options(command: click.Command) -> dict[str, click.Option]:
    """Return a command's options by their keys: `--max-rounds` is `max-rounds`."""
    options = (param for param in command.params if isinstance(param, click.Option))
    return {option.opts[-1].removeprefix("--"): option for option in options}


def negations(command: click.Command, args: Sequence[str]) -> list[click.Option]:
    """Return an option for each `--no-KEY` in `args`. It sets the file's value for KEY aside."""
    flags = (f"--no-{key}" for key in long_options(command))
    return [click.Option([f], is_flag=True, expose_value=False) for f in flags if f in args]


def defaults(ctx: click.Context, given: Collection[click.Parameter]) -> dict[str, Any]:
    """Return the file's values for a command, by parameter, less those that `given` replaces."""
    if (path := _find()) is None:
        return {}
    table, where = _table_for(ctx, path)
    options = long_options(ctx.command)
    check_keys(table, [*options, *getattr(ctx.command, "commands", ())], where)
    values = {
        key: _as_typed(ctx, options[key], value, f'{where}: "{key}"')
        for key, value in table.items()
        if key in options
    }
    for flag in (key for key, option in options.items() if option in given):
        for key in (flag.removeprefix("no-"), *_ALSO_REPLACES.get(flag, ())):
            values.pop(key, None)
    # A flag that is false is as good as left out.
    return {
        str(options[key].name): value
        for key, value in values.items()
        if value is not options[key].to_info_dict()["default"]
    }


def note(ctx: click.Context) -> str:
    """Say which of a command's options the file has set, for the end of an error."""
    options = long_options(ctx.command).items()
    keys = [key for key, option in options if option.name in (ctx.default_map or ())]
    return f"; {NAME} sets {', '.join(keys)}" if keys else ""


def _find() -> Path | None:
    """The file is at the top of the user's checkout, or outside git in the current folder."""
    from mam_fsm.registry.location import find_repository, in_users_checkout

    try:
        here = in_users_checkout(Path.cwd())
    except FileNotFoundError:
        return None
    # Most commands have no file to find, and need not wait for git.
    if not any(os.path.lexists(folder / NAME) for folder in (here, *here.parents)):
        return None
    top, _ = find_repository(here) or (here, None)
    return top / NAME if os.path.lexists(top / NAME) else None


def _table_for(ctx: click.Context, path: Path) -> tuple[Mapping[str, Any], str]:
    """Return a command's table, and its name for errors. `govern run` has `[govern.run]`."""
    table, root = read_document(path), ctx.find_root()
    version = table.pop("format", FORMAT)
    if type(version) is not int or version != FORMAT:
        raise BadInput(f"{path} has format {version!r:.40}; this mam-fsm reads `format = {FORMAT}`")
    if loose := [key for key, value in table.items() if not isinstance(value, dict)]:
        raise BadInput(f'{path}: "{loose[0]}" must be in a command\'s table, such as [work]')
    assert isinstance(root.command, click.Group)
    check_keys(table, root.command.list_commands(root), str(path))
    if "limits" in table:
        raise BadInput(
            f"{path}: [limits] would limit nothing, since limits are stored in the registry; "
            "remove it, and set them with `mam-fsm limits`"
        )
    names = [str(c.info_name) for c in (ctx.parent, ctx) if c and c is not root]
    where = f"{path}: [{'.'.join(names)}]"
    for name in names:
        if not isinstance(table := table.get(name, {}), dict):
            raise BadInput(f"{where} must be a table")
    return table, where


def _as_typed(ctx: click.Context, option: click.Option, value: object, where: str) -> object:
    """Check a value, and return it as it would be typed after its flag."""
    kinds: tuple[type, ...] = (str,)
    wanted = "a string, or a list of strings" if option.multiple else "a string"
    if option.is_flag:
        kinds, wanted = (bool,), "true or false"
    elif option.metavar in ("N", "TIME"):
        kinds, wanted = (str, int, float), "a number or a string"
    items = value if option.multiple and isinstance(value, list) else [value]
    if not all(type(item) in kinds for item in items):
        raise BadInput(f"{where} must be {wanted}, not {value!r:.80}")
    if option.is_flag:
        return value
    typed = [*map(str, items)] if option.multiple else str(value)
    try:
        option.type_cast_value(ctx, typed)
    except click.BadParameter as error:
        raise BadInput(f"{where}: {error.message}") from None
    return typed
