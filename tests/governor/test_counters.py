from hypothesis import given
from hypothesis import strategies as st

from mam_fsm.governor.on_files import Counters

tables = st.dictionaries(st.text(";=%3Ba1+ é\n", max_size=3), st.integers(0, 1000))


@given(tables, tables)
def test_counters_read_back_as_they_were_written_whatever_the_names(
    tmp_path_factory, tasks, results
):
    path = tmp_path_factory.getbasetemp() / "counters.json"
    Counters(tasks=tasks, results=results).write(path)
    assert Counters.read(path) == Counters(tasks=tasks, results=results)
