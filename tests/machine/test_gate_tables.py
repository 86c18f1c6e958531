"""What the governor's gates share with any other table of gates."""

from bisect import bisect_right
from itertools import accumulate

import pytest

from mam_fsm.machine.gates import Stop, Use, not_before, sliding_window, walk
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
