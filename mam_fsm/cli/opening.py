"""Opening the registry that the command line names."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mam_fsm.cli.output import complain, without_passwords
from mam_fsm.errors import BadInput

if TYPE_CHECKING:
    from mam_fsm.registry import Registry


def open_registry() -> "Registry":
    """Open or create the registry that the command line names, until the command ends."""
    from mam_fsm.registry import Registry

    context = click.get_current_context()
    return context.with_resource(Registry(location(), mirror=context.find_root().params["mirror"]))


def find_registry() -> "Registry | None":
    """Open the registry if there is one, so that only `--mirror` creates a mistyped folder."""
    from mam_fsm.registry.location import exists

    has_mirror = click.get_current_context().find_root().params["mirror"]
    return open_registry() if has_mirror or exists(location()) else None


def existing_registry() -> "Registry":
    """Open the registry for a command that needs a job to be there already."""
    if (reg := find_registry()) is None:
        raise BadInput(f"there is no such job, and no registry, in {registry_name()}")
    return reg


def registry_or_empty() -> "Registry":
    """Open the registry. If there is none, say so, and return an empty temporary one."""
    import tempfile

    from mam_fsm.registry import Registry

    if reg := find_registry():
        return reg
    complain(f"there is no registry in {registry_name()} yet")
    keep = click.get_current_context().with_resource
    return keep(Registry(keep(tempfile.TemporaryDirectory())))


def registry_name() -> str:
    """The registry's folder, or its URL with no password."""
    return without_passwords(str(location()))


def command_prefix() -> str:
    """How to start a command that reaches the same registry."""
    named = click.get_current_context().find_root().params["registry_dir"]
    return f"mam-fsm --registry-dir {shlex.quote(registry_name())}" if named else "mam-fsm"


def location() -> Path | str:
    """The registry's folder or URL. Finding the default runs git, so the answer is kept."""
    from mam_fsm.registry.location import resolve

    root = click.get_current_context().find_root()
    if "location" not in root.meta:
        root.meta["location"] = resolve(root.params["registry_dir"])
    where: Path | str = root.meta["location"]
    return where


def edges_taken(reg: "Registry", id: str, steps: int | None = None) -> list[str]:
    """Return the events of a job's first so many steps. A takeover took no edge: skip it."""
    spec = reg.spec(id)
    return [step.event for step in reg.history(id)[:steps] if step.event in spec.events(step.src)]
