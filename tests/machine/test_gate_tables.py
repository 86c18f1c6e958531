"""What the governor's gates share with any other table of gates."""

from bisect import bisect_right
from datetime import UTC, datetime
from itertools import accumulate

import pytest

from mam_fsm.machine.gates import Budget, Stop, Use, not_before, sliding_window, stop_if_spent, walk
from mam_fsm.specs import GATES


def test_the_first_stop_ends_a_walk():
    stop = Stop("seen before", not_before(70))
    path, found = walk(GATES, {"terminal": None, "dedup": stop}.__getitem__)
    assert (path, found) == (("terminal", "dedup", "dedup_hit"), stop)
    assert (stop.retry_in(40), stop.retry_in(80), Stop("never").retry_in(0)) == (30, 0, None)


@pytest.mark.parametrize(
    ("now", "limit", "use"),
    [(30, 13, Use(12)), (30, 12, Use(12, 60)), (30, 7, Use(12, 70)), (60, 8, Use(7))],
)
def test_a_window_of_amounts_has_room_when_enough_of_them_have_left_it(now, limit, use):
    times, totals = [0, 10, 20], list(accumulate([5, 1, 6]))
    assert use == sliding_window(
        now,
        60,
        limit,
        total=totals[-1],
        total_at=lambda moment: [0, *totals][bisect_right(times, moment)],
        time_past=lambda amount: times[bisect_right(totals, amount)],
    )


def test_a_stop_names_every_spent_budget_and_waits_for_the_last_of_them():
    roomy = Budget("hour", 1, 5, "1 in an hour", frees_at=not_before(900))
    minute = Budget("minute", 2, 2, "2 in a minute", frees_at=not_before(60))
    day = Budget("day", 9, 8, "9 in a day", frees_at=not_before(70))
    assert stop_if_spent([roomy]) is None
    assert stop_if_spent([roomy, minute, day], "; wait") == Stop(
        "2 in a minute (minute=2) and 9 in a day (day=8); wait", not_before(70)
    )
    assert stop_if_spent([Budget("ever", 1, 1, "1 in all")]) == Stop("1 in all (ever=1)")


@pytest.mark.parametrize(("seconds", "micro"), [(70, 0), (70.0000002, 1), (70.0000008, 1)])
def test_a_time_to_come_back_is_rounded_up(seconds, micro):
    assert not_before(seconds) == datetime(1970, 1, 1, 0, 1, 10, micro, UTC)
