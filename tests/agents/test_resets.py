"""Reset times, as agents word them."""

import time
from datetime import UTC, datetime

import pytest

from mam_fsm.agents.resets import seconds_until_reset

NOW = datetime(2026, 12, 27, 16, 30, 10, tzinfo=UTC).timestamp()
MINUTE, HOUR, DAY = 60, 3600, 86_400


@pytest.fixture(autouse=True)
def local_time_is_two_hours_ahead():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EET-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("purchase more credits or try again at 8:28 PM.", 2 * HOUR - 70),
        ("or try\n  again at Dec 29th, 2026 12:02\nAM.", DAY + 5 * HOUR + 33 * MINUTE - 10),
        ("You've hit your 5-hour limit · resets 6:29pm (UTC)", 2 * HOUR - 10),
        ("resets 4:30pm (UTC)", 50),
        ("resets 4:27pm (UTC)", 0),
        ("resets 3:29pm (UTC)", DAY - HOUR - 10),
        ("resets 11:58pm GMT+7:30", 0),
        ("resets Monday 9am (UTC)", 16 * HOUR + 31 * MINUTE - 10),
        ("resets on Sun at 9am (UTC)", 6 * DAY + 16 * HOUR + 31 * MINUTE - 10),
        ("resets Sunday 4pm (UTC)", 0),
        ("resets Tue, Jan 5 at 12pm (UTC)", 8 * DAY + 19 * HOUR + 31 * MINUTE - 10),
        ("resets tomorrow at 5pm (UTC)", DAY + 31 * MINUTE - 10),
        ("Please try again in 820ms.", pytest.approx(0.82)),
        ("Try again in 0.05s", 0.05),
        ("resets 3am (Asia/Seoul)", HOUR + 31 * MINUTE - 10),
        ("resets Jan 2 at 12pm (UTC)", 5 * DAY + 19 * HOUR + 31 * MINUTE - 10),
        ("resets Dec 26, 3pm (UTC)", 0),
        ("Access resets at 6:33\u202fPM UTC.", 2 * HOUR + 4 * MINUTE - 10),
        ("Access resets at 11:00 PM GMT+5:30.", HOUR + 50),
        ("Access resets at 9:30 AM GMT-8.", HOUR + 50),
        ("Access resets at 19:30 EET.", HOUR + 50),
        ("You will regain access on 2026-12-28 at 00:00 UTC.", 7 * HOUR + 31 * MINUTE - 10),
        ("[retrying in 1h 59m attempt #1]", HOUR + 59 * MINUTE),
        ("Try again in 4 days 2 hours and 1 minute.", 4 * DAY + 2 * HOUR + MINUTE),
        ("Your quota will reset after 2h3m4.5s.", 2 * HOUR + 3 * MINUTE + 4.5),
    ],
)
def test_a_reset_is_read_to_the_end_of_its_minute(text, seconds):
    assert seconds_until_reset(text, now=NOW) == seconds


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Quota exceeded. Try again later.",
        "The meeting is at 3pm.",
        "resets 5 counters",
        "try again in 3 steps",
        "resets 25:00",
        "resets Feb 30 at 3pm",
        "resets 3pm (Mars/Olympus)",
        "resets 3pm GMT+99",
    ],
)
def test_what_is_no_time_is_not_guessed(text):
    assert seconds_until_reset(text, now=NOW) is None


def test_a_message_from_last_night_does_not_mean_tomorrow():
    assert seconds_until_reset("resets 3am (UTC)", now=NOW, since=NOW - 17 * HOUR) == 0
