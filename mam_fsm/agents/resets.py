"""Reading when a usage limit ends from an agent's own words, such as "resets 3am (UTC)"."""

import re
import time
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_UNIT_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}

#: The seconds until the next try, for a limit that still holds after its reset.
SOON = 60
#: A time of day that is past by less than this many seconds is today's, and not tomorrow's.
_JUST_PAST = 3600

_LEAD = r"\b(?:resets?|try\ again|retry(?:ing)?|regain\ access|continuing\ automatically)"
_AMOUNT = (
    r"(\d{1,7}(?:\.\d+)?)\ ?(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?"
    r"|s(?:ec(?:ond)?s?)?|ms|milliseconds?)(?![a-z])"
)
_DELAY = re.compile(rf"{_LEAD}\ (?:in|after)\ ~?((?:{_AMOUNT},?\ ?(?:and\ )?)+)", re.I | re.X)
_MOMENT = re.compile(
    rf"""{_LEAD} (?:\ at|\ on)? \ (?:
        (?P<weekday>{"|".join(_WEEKDAYS)}|today|tomorrow)[a-z]*,?\ (?:at\ )?
    )? (?:
        (?: (?P<iso>\d{{4}}-\d\d-\d\d)
          | (?P<month>{"|".join(_MONTHS)})[a-z]*\ (?P<day>\d\d?)(?:st|nd|rd|th)?
            (?:,?\ (?P<year>\d{{4}}))?
        ) ,?\ (?:at\ )?
    )?
    (?P<hour>\d\d?) (?=:\d\d|\ ?[ap]m\b) (?::(?P<minute>\d\d))? (?:\ ?(?P<half>[ap]m)\b)?
    (?: \ \(?(?:UTC|GMT)(?P<offset>[+-]\d\d?(?::\d\d)?|\b) | \ \((?P<zone>\w+(?:/[\w+-]+)+)\) )?
    """,
    re.I | re.X,
)


def retry_after(text: str, since: float | None = None) -> float | None:
    """The same as `seconds_until_reset`, but a limit that should be over gets another minute."""
    seconds = seconds_until_reset(text, since=since)
    return SOON if seconds == 0 else seconds


def seconds_until_reset(
    text: str, *, now: float | None = None, since: float | None = None
) -> float | None:
    """Return the seconds until the reset that `text` tells of: 0 if it is past, None if untold.

    A time with no date is the first such time from an hour before `since`, the earliest that the
    text can have been written, which is by default `now`. Both are Unix times. A time with no zone
    is local.
    """
    now = time.time() if now is None else now
    words = " ".join(text.split())
    if delay := _DELAY.search(words):
        amounts = re.findall(_AMOUNT, delay[1], re.I)
        return sum(float(count) * _seconds_in(unit.lower()) for count, unit in amounts)
    if moment := _MOMENT.search(words):
        try:
            return max(_end_of_minute(moment, now if since is None else since) - now, 0)
        except (ValueError, OverflowError, OSError, ZoneInfoNotFoundError):
            return None
    return None


def _seconds_in(unit: str) -> float:
    return 0.001 if unit.startswith(("ms", "milli")) else _UNIT_SECONDS[unit[0]]


def _end_of_minute(moment: re.Match[str], since: float) -> float:
    """Agents leave out the seconds, so a limit may last until its minute is over."""
    hour, minute = int(moment["hour"]), int(moment["minute"] or 0)
    if moment["half"]:
        hour = hour % 12 + (12 if moment["half"].lower() == "pm" else 0)
    zone = _zone(moment)
    ends = [
        datetime(day.year, day.month, day.day, hour, minute, tzinfo=zone).timestamp() + 60
        for day in _days(moment, datetime.fromtimestamp(since, zone).date())
    ]
    return next((end for end in ends if end > since - _JUST_PAST), ends[-1])


def _days(moment: re.Match[str], today: date) -> list[date]:
    """Return the days that may be meant, earliest first."""
    if moment["iso"]:
        return [date.fromisoformat(moment["iso"])]
    if not moment["month"]:
        days = [today + timedelta(days=n) for n in range(-1, 8)]
        named = (moment["weekday"] or "").lower()
        if named in _WEEKDAYS:
            return [day for day in days if _WEEKDAYS[day.weekday()] == named]
        return {"today": [today], "tomorrow": [today + timedelta(days=1)]}.get(named, days)
    month = _MONTHS.index(moment["month"].lower()) + 1
    # With no year, the month is the one within half a year of today.
    year = int(moment["year"] or today.year + round((today.month - month) / 12))
    return [date(year, month, int(moment["day"]))]


def _zone(moment: re.Match[str]) -> tzinfo | None:
    """None is local time. That is also what a short name means, since "CST" is several zones."""
    if moment["zone"]:
        return ZoneInfo(moment["zone"])
    if not (offset := moment["offset"]):
        return None if offset is None else UTC
    hours, _, minutes = offset[1:].partition(":")
    ahead = timedelta(hours=int(hours), minutes=int(minutes or 0))
    return timezone(-ahead if offset[0] == "-" else ahead)
