"""Recognises dates and times. They are not parsed, so the order of day and month is never guessed."""

import pyarrow as pa
import pyarrow.compute as pc

_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])", r"[12]\d{3}"
_NAME = (
    r"(jan(uary?)?|feb(ruary?)?|mar(ch)?|apr(il)?|may|jun[ei]?|jul[yi]?|aug(ust)?|sept?|september|oct(ober)?"
    r"|(nov|dec)(ember)?)\.?"
)
_NTH = rf"{_DAY}(st|nd|rd|th|\.)?"
_DATES = (
    rf"{_YEAR}[-/._: ] ?{_MONTH}[-/._: ] ?{_DAY}\.?",
    rf"{_DAY}[-/._ ] ?{_DAY}[-/._ ] ?{_YEAR}\.?",
    rf"{_DAY}[-/]{_DAY}[-/]\d\d|[0-3]\d\.[0-3]\d\.\d\d",  # but not a version, such as 1.2.10
    rf"{_YEAR}[-/]{_MONTH}|{_MONTH}/{_YEAR}|{_YEAR}[- ]?(q[1-4]|w\d\d)|q[1-4][- ]{_YEAR}",
    rf"{_YEAR}年{_MONTH}月({_DAY}日)?|{_YEAR}\d{{4}}t\d{{4,6}}z?",
    rf"{_NTH}[- /](de |of )?\pL{{3,10}}[.,]?[- /](de )?{_YEAR}",  # a month in any language
    rf"{_NTH}[- /]?{_NAME}([- /]?(\d\d|{_YEAR}))?|{_YEAR}[- /]{_NAME}([- /]{_DAY})?",
    rf"{_NAME}[- /]+({_NTH}(,?[- /]{_YEAR})?|\d\d|{_YEAR})",
)
_TIME = (
    r"[0-2]?\d:[0-5]\d(:\d\d([.,]\d+)?)?\s?([ap]\.?m\.?)?( ?(z|utc|gmt|[a-z]{1,3}t))?( ?[+-]\d\d(:?\d\d)?)?"
)
_WEEKDAY = r"(\pL{2,10}\.?,|(mon|tue|wed|thu|fri|sat|sun)[a-z]*) "
_ITS_TIME = rf"([t:_-]|,? +(at )?)({_TIME}|[0-2]\d([-._][0-5]\d){{1,2}})( {_YEAR})?"
_DATED = rf"({_WEEKDAY})?({'|'.join(_DATES)})({_ITS_TIME})?"
_SAMPLE = 256
_MOST_SLOTS = 48


def are_dates(texts: pa.Array) -> bool:
    """Whether most of the first texts are dates or times. The rest may be words such as "unknown"."""
    # A few times of day that repeat, such as shifts or departures, are treated as categories.
    are_slots = pc.count_distinct(texts).as_py() <= min(_MOST_SLOTS, len(texts) // 2)
    pattern = _DATED if are_slots else f"{_DATED}|{_TIME}"
    matches = pc.match_substring_regex(texts[:_SAMPLE], rf"(?i)^\s*({pattern})\s*$")
    return bool(2 * matches.true_count > len(matches))
