from hypothesis import given
from hypothesis import strategies as st

from mam_fsm.governor.candidates import Candidate
from mam_fsm.governor.on_files import Counters


@given(st.lists(st.text(";=%3Ba1+ é\n", max_size=3)))
def test_counters_read_back_as_they_were_written_whatever_the_names(tmp_path_factory, names):
    path, written = tmp_path_factory.getbasetemp() / "counters.json", Counters()
    candidates = [Candidate(name, "abc", "completed", None, {}) for name in names]
    for candidate in candidates:
        written.add(candidate, candidate.task_id, 0.0, None)
    written.write(path)
    read = Counters.read(path)
    assert read == written
    assert all(read.has(candidate.identity) for candidate in candidates)
    for name in names:
        assert read.count("task", name) == read.count("family", name) == names.count(name)
