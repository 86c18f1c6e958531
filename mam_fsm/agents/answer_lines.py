"""Find the lines of an answer that are the agent's own words, and where each stands in it.

The lines are yielded one at a time, so a long log costs no memory for each of its lines.
"""

import re
from collections.abc import Iterator
from itertools import islice

import attrs

#: No verdict needs a longer line, and a pattern never has to search a huge one.
LINE_LIMIT = 2000

_LINE = re.compile(r"^.*", re.MULTILINE)
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})(.*)")
_QUOTED = re.compile(r"\s*>| {2}| ?\t")
NESTED_ITEM = re.compile(r"\s+(?:[-*]|\d+\.) ")
TICKED = re.compile(r"(?:[-*+] )?(?:\[[xX✓✔]\]|\([xX]\)|[☑☒])")
_UNTICKED = re.compile(r"(?:[-*+] )?(?:\[ ?\]|\( \)|[☐⬜])")
#: A test runner's "# pass 3" is no heading, and a line in bold is one of the lowest level.
HEADING = re.compile(r"(?P<level>#{2,6}(?= )|#(?= [^a-z])).*|(?:\d+\. )?\*\*[^*]*[^*.!]\*\*:?\s*")
_RULE_OR_FIELD = re.compile(r"[-=*_]{3,}|(?P<field>(?:- )?\*\*[\w /]+(?::\*\*|\*\*:) .+)")


@attrs.frozen
class Line:
    """A line that may be the agent's own words, without the box that it may start with."""

    number: int
    text: str
    #: The nearest earlier line that is not blank or an unticked box, whoever wrote it.
    before: str
    #: Whether only headings come before it; and whether only those and fields such as a date do.
    opens: bool
    is_in_header: bool
    follows_blank: bool
    is_ticked: bool
    may_be_yes: bool


def own_lines(answer: str, prompt: str, *, trusts_first: bool) -> Iterator[Line]:
    """Yield the lines that are not blank, quoted, indented or fenced, and nested list items."""
    first = answer.partition("\n")[0]
    if prompt:
        answer = answer.replace(prompt, "> " + prompt.replace("\n", "\n> "))
    # Where fences do not pair up, inside looks like outside, so from there only a no counts.
    are_paired = all(is_sound for _, _, is_sound in _with_fences(answer))
    before, opens, is_in_header, follows_blank, is_unsure = "", True, True, False, False
    for number, (text, is_fenced, _) in enumerate(_with_fences(answer)):
        is_unsure |= is_fenced and not are_paired
        if number == 0 and trusts_first:
            text = first.lstrip().lstrip(">+-").lstrip()
        if not text.strip():
            follows_blank = True
            continue
        ticked, unticked = TICKED.match(text), _UNTICKED.match(text)
        if (is_unsure or not is_fenced) and (NESTED_ITEM.match(text) or not _QUOTED.match(text)):
            own = text[ticked.end() :].lstrip() if ticked else text
            own = f"[ ]{text[unticked.end() :]}" if unticked else own
            place = (before, opens, is_in_header, follows_blank)
            yield Line(number, own, *place, is_ticked=bool(ticked), may_be_yes=not is_unsure)
        if not unticked:
            before, follows_blank = text[:LINE_LIMIT].rstrip(), False
            plain = _RULE_OR_FIELD.fullmatch(before)
            is_in_header &= bool(plain or HEADING.fullmatch(before))
            opens &= is_in_header and not (plain and plain["field"])


def _with_fences(answer: str) -> Iterator[tuple[str, bool, bool]]:
    """Yield each line, whether it is in a code fence, and whether the fences are sound there."""
    opener = ""
    for line in _LINE.finditer(answer):
        fence = _FENCE.match(line[0][:LINE_LIMIT])
        is_fenced, is_sound = bool(opener or fence), True
        if fence and not opener:
            opener = fence[1]
        elif fence and fence[1].startswith(opener):
            is_sound = not fence[2].strip()  # or else it opens inside another of its own kind
            opener = "" if is_sound else opener
        yield line[0], is_fenced, is_sound and not (opener and line.end() == len(answer))


def without_line(answer: str, number: int | None) -> str:
    if number is not None:
        line = next(islice(_LINE.finditer(answer), number, None))
        answer = answer[: line.start()] + answer[line.end() + 1 :]
    return answer.lstrip("\n").rstrip()
