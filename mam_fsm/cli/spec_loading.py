"""How a command line names a spec: a built-in name, a file, or `module:name`."""

import importlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from operator import attrgetter
from pathlib import Path

import attrs

from mam_fsm.errors import BadInput, SpecError
from mam_fsm.files import read_document
from mam_fsm.machine import Edge, Spec
from mam_fsm.machine.wording import quoted
from mam_fsm.specs import BUILT_IN
from mam_fsm.text import describe, duration, suggest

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


def name_of_spec(source: str) -> str:
    """Return the name of the spec in a file or a module. Any other text is a name already."""
    return load_spec(source).name if re.search(r"[/:]|\.(toml|json)$", source) else source


def with_deadlines(spec: Spec, deadlines: Sequence[tuple[str, float]]) -> Spec:
    """Return the spec with other clocks for some of its states and groups, or for the `job`."""
    table, wanted = spec.table, dict(deadlines)
    if len(wanted) < len(deadlines):
        raise BadInput("--deadline sets one clock twice; give each once")
    whole = spec.deadline
    if "job" not in (*table.states, *table.groups):
        whole = wanted.pop("job", whole)
    edges = list(spec.edges)
    for name, span in wanted.items():
        if whole is not None and span > whole:
            raise BadInput(
                f"{name} cannot have {duration(span)}, since the whole job has {duration(whole)}; "
                "add --deadline job=TIME"
            )
        if name not in table.groups:
            # A state that had no clock has no `timeout` edge, so its new clock fails the job.
            its_edges = table.edges[spec.state(name).name]
            if "timeout" not in its_edges and "fail" in its_edges:
                edges.append(Edge(name, "timeout", its_edges["fail"].dst))
    states = [attrs.evolve(s, deadline=wanted.get(s.name, s.deadline)) for s in spec.states]
    groups = [attrs.evolve(g, deadline=wanted.get(g.name, g.deadline)) for g in spec.groups]
    return attrs.evolve(spec, states=states, groups=groups, edges=edges, deadline=whole)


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
