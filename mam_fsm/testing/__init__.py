"""Test your own loops: a fake clock, a scripted agent, strategies and a fault harness."""

import importlib
from typing import TYPE_CHECKING

from mam_fsm.errors import MamError
from mam_fsm.testing.fakes import FakeClock, ScriptedAgent
from mam_fsm.testing.handler_check import check_handlers
from mam_fsm.testing.harness import LoopFailed

__all__ = [
    "FakeClock",
    "LoopFailed",
    "ScriptedAgent",
    "check_handlers",
    "check_loop",
    "safe_specs",
    "scripts",
]

_NEED_HYPOTHESIS = {"check_loop": "loop_check", "safe_specs": "strategies", "scripts": "strategies"}


class _MissingExtra(MamError, ImportError):
    pass


if TYPE_CHECKING:
    from mam_fsm.testing.loop_check import check_loop
    from mam_fsm.testing.strategies import safe_specs, scripts
else:

    def __getattr__(name):
        if name not in _NEED_HYPOTHESIS:
            raise AttributeError(f"module 'mam_fsm.testing' has no attribute {name!r}")
        try:
            importlib.import_module("hypothesis")
        except ImportError as error:
            raise _MissingExtra(
                f'{name} needs Hypothesis; install the "testing" extra: mam-fsm[testing]'
            ) from error
        return getattr(importlib.import_module(f"{__name__}.{_NEED_HYPOTHESIS[name]}"), name)
