"""How a command line names a spec: a built-in name, a file, or `module:name`."""

import importlib
import os
import re
import sys
from contextlib import redirect_stdout
from operator import attrgetter
from pathlib import Path

from mam_fsm.errors import BadInput, SpecError
from mam_fsm.files import read_document
from mam_fsm.machine import Spec
from mam_fsm.machine.wording import quoted
from mam_fsm.specs import BUILT_IN
from mam_fsm.text import describe, suggest

SPEC_HELP = f"SPEC is {', '.join(BUILT_IN)}, a JSON or TOML file, or module:name."


def load_spec(source: str) -> Spec:
    """Return the spec that a built-in name, a file or `module:name` stands for."""
    if source in BUILT_IN:
        return BUILT_IN[source]
    if not os.path.exists(source):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        if re.fullmatch(r"\w[\w.]*:[\w.]+", source):
            return _imported(source)
        if re.fullmatch(r"[\w-]*", source):
            raise BadInput(
                f"{quoted(source)} is no file or built-in spec; {suggest(source, BUILT_IN)}"
            )
    if re.search(r"\.py(:[\w.]+)?$", source):
        raise BadInput(f"name a spec in {quoted(source)} as module:name, from its folder")
    document = read_document(source)
    try:
        return Spec.from_dict(document)
    except SpecError as error:
        raise SpecError(f"{source}: {error}") from None


def _imported(source: str) -> Spec:
    module, name = source.split(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        # What the module prints is no result, and its sys.exit(0) must not pass for a proof.
        with redirect_stdout(sys.stderr):
            found = attrgetter(name)(importlib.import_module(module.removesuffix(".py")))
            spec = found() if callable(found) else found
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot load {source}: {describe(error)}") from error
    if not isinstance(spec, Spec):
        raise BadInput(
            f"{source} is a {type(spec).__name__}; name a Spec, or a function that returns one "
            "(Spec.from_transitions reads a transitions.Machine)"
        )
    return spec
