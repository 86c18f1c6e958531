import graphlib
import importlib
import inspect
import re
from pathlib import Path

import grimp
import pytest

import mam_fsm
from tests.support import python


def test_every_public_name_imports_and_every_error_is_ours():
    for name in mam_fsm.__all__:
        value = getattr(mam_fsm, name)
        if isinstance(value, type) and issubclass(value, BaseException):
            assert issubclass(value, mam_fsm.MamError)
    with pytest.raises(AttributeError, match="Registree"):
        _ = mam_fsm.Registree


def test_type_checkers_see_the_names_that_a_program_gets():
    imports = re.findall(r"from (\S+) import (\w+) as \2\n", inspect.getsource(mam_fsm))
    assert sorted(name for _, name in imports) == sorted(mam_fsm.__all__)
    for module, name in imports:
        assert getattr(mam_fsm, name) is getattr(importlib.import_module(module), name)


def test_library_prints_nothing_installs_no_handler_and_leaves_heavy_imports_for_later(tmp_path):
    code = """
        import signal, sys
        handlers = list(map(signal.getsignal, signal.valid_signals()))
        from mam_fsm import *
        heavy = {"transitions", "libtmux", "psycopg", "rich", "click", "hypothesis", "asyncio"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        delegate(Registry(sys.argv[1]), "x", worker=lambda turn: 1 / 0)
        assert handlers == list(map(signal.getsignal, signal.valid_signals()))
    """
    with python(code, tmp_path, stderr=-1) as process:
        assert process.communicate(timeout=60) == ("", "")


def test_no_modules_import_each_other_in_a_circle_even_for_types_or_in_a_function():
    graph = grimp.build_graph("mam_fsm", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "mam_fsm.cli.root" in list(graphlib.TopologicalSorter(imports).static_order())


def test_only_the_registry_has_sql_about_jobs_and_it_names_no_event_of_the_lifecycles():
    sql = re.compile(r"\b(FROM|JOIN|INTO|UPDATE) (jobs|history|entries|links|open_turns|trees)\b")
    own = {"fail", "cancel", "timeout"}
    events = re.compile(f"[\"']({'|'.join(set(mam_fsm.JobEvent) - own)})[\"']")
    package = Path(mam_fsm.__file__).parent
    for path in package.rglob("*.py"):
        banned = events if package / "registry" in path.parents else sql
        assert not banned.search(path.read_text()), path
