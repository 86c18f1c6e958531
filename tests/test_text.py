import pytest
from hypothesis import given
from hypothesis import strategies as st

from mam_fsm.text import duration, fit, one_line, parse_duration, printable

any_text = st.text(st.characters(exclude_categories=()))


@given(any_text, st.integers(0, 80))
def test_fitted_text_is_storable_and_within_its_limit(text, limit):
    fitted = fit(text * 5, limit)
    assert len(fitted.encode()) <= limit
    assert "\0" not in fitted


def test_cut_keeps_both_ends_and_says_so():
    assert fit("head " + "x" * 999 + " tail", 42) == "head \n[… cut from 1,009 bytes …]\n tail"


def test_what_a_terminal_would_obey_is_spelled_out():
    assert printable("a\x1b[2J\x9b\r\n\tb\r\u202e") == "a\\x1b[2J\\x9b\n\tb\\r\\u202e"
    assert one_line("one\ntwo  three", 9) == "one two …"


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0s"), (0.254, "0.25s"), (12.34, "12.3s"), (59.97, "1m"), (3900, "1h 5m")],
)
def test_durations_read_as_people_write_them(seconds, text):
    assert duration(seconds) == text


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("1.5s", 1.5), (" 15M ", 900), ("1h 30m", 5400), ("1d", 86400)],
)
def test_a_time_is_read_as_people_write_it(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "1h30", "-5m", "5ms", "1,5h", "1.2.3", "nan", "1mo"])
def test_a_time_that_is_in_doubt_is_refused(text):
    with pytest.raises(ValueError, match="is not a time such as"):
        parse_duration(text)
