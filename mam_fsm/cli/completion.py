"""Shell completion of job ids, events and states."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from mam_fsm.cli.opening import find_registry
from mam_fsm.errors import MamError

if TYPE_CHECKING:
    from mam_fsm.registry import Registry

_COMPLETED_FROM = 200


def completing(
    words: "Callable[[Registry, str], Iterable[str]]",
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Make a completer from a function of the registry and of `--job`."""

    def complete(ctx: click.Context, _: click.Parameter, start: str) -> list[str]:
        with suppress(MamError), ctx.scope():
            if reg := find_registry():
                found = words(reg, ctx.params.get("id") or "")
                return [word for word in found if word.startswith(start)]
        return []

    return complete


@completing
def complete_job(reg: "Registry", _: str) -> Iterable[str]:
    jobs = reg.jobs(live=True) + reg.jobs(live=False, limit=_COMPLETED_FROM, newest_first=True)
    return (job.id for job in jobs)


@completing
def complete_event(reg: "Registry", id: str) -> Iterable[str]:
    return reg.spec(id).events(reg.get(id).state)


@completing
def complete_state(reg: "Registry", id: str) -> Iterable[str]:
    return (state.name for state in reg.spec(id).states)
