"""Which of the programs that we can use are on this machine."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mam_fsm.agents import process
from mam_fsm.agents.profile import BUILT_IN
from mam_fsm.text import one_line

_TIME_LIMIT = 20


class Program(NamedTuple):
    path: str
    version: str


def installed() -> dict[str, Program | None]:
    names = (*BUILT_IN, "tmux", "git")
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(_find, names), strict=True))


def _find(name: str) -> Program | None:
    if (path := shutil.which(name)) is None:
        return None
    ran = process.run_for(_TIME_LIMIT, [path, "-V" if name == "tmux" else "--version"])
    said = one_line(ran.stdout.strip().partition("\n")[0], 80)
    return Program(path, said if ran.status == 0 else f"it {process.ending(ran.status)}")
