"""The one reader of verdicts, for report files and printed answers, workers and reviewers.

A wrong yes ends a job as a success, while a missed one costs one more question. So a yes must be
in an expected form, about the whole and not a part, and followed by nothing that may be a no. A no
counts wherever the agent says it in its own words.
"""

import re
from contextlib import suppress
from functools import cache, partial
from itertools import starmap

import attrs
import orjson

from mam_fsm.agents.answer_lines import (
    HEADING,
    LINE_LIMIT,
    NESTED_ITEM,
    TICKED,
    Line,
    own_lines,
    without_line,
)
from mam_fsm.agents.turn import VERDICTS, Report, Role, Verdict
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.registry.inputs import DETAIL_LIMIT
from mam_fsm.text import fit

#: The longest answer. A registry stores this much whole, so a resumed handler gets the same text.
TEXT_LIMIT = DETAIL_LIMIT

_NAMES = "verdict|decision|assessment|conclusion|recommendation|outcome|result|status"
_LABEL = rf"(?:(?:my |final |overall |review )*(?:{_NAMES})[\s*_`]*(?::|is\b:?|[-\u2013\u2014]))"
# No "~", "?", "[ ]" or cross: a yes that is struck out, asked or unticked is not given.
_YES_MARKS = r"[\s#*_`✅✔✓☑👍🎉🟢🚀\ufe0f]*+"
_ANY_MARKS = r"(?:[^\w\[~]|_)*+"
_NOT = r"(?:\b(?:not|cannot|never|unable to|refuse to)|n['\u2019]t)(?: yet| be| able to)*"
_CLAUSE_BREAK = r"(?:[:.,;!][*_`]* (?:and )?| [-\u2013\u2014] |[\u2013\u2014]| and )"
# A search tries each outer alternative at each character, so phrases are grouped by their start.
_ON_SECOND_THOUGHT = (
    r"^\W*(?:(?:wait|actually|correction|edit|oops|no)[,:!]|only (?:if|for|after|once|step|part|\d)"
    r"|(?:but|however|except|provided|conditional|subject to)\b"
    rf"|(?:{_LABEL}|overall:|final answer:)"
    r"\W*(?:no\W*$|no[,.!] |not|needs|block|hold|partial|incomplete|in progress))"
    r"|\b(?:i (?:retract|withdraw|meant\b|take \w+ back)|is (?:conditional|contingent) (?:up)?on"
    r"|chang(?:ed?|ing) my (?:mind|verdict|answer)|(?:tests|build|suite) (?:is|are) failing"
    r"|still (?:fail|broken|crash)|(?-i:FAIL|BLOCKED|INCOMPLETE|PARTIAL)\b)"
    r"|(?:^|\. )\W{0,9}(?:the |some |all |\d+ )?(?:tests fail|build fails)\b(?! without| before)"
    # More words after "failed" usually tell of a failure that has since been fixed.
    r"|(?:^|\. )\W{0,9}(?:(?:the |some |all )?(?:tests|build)|(?:[1-9]\d*|one|two)(?: tests?)?)"
    r" failed(?:\W*$|, \d+ passed|:(?! ?(?:0|none)\b))"
    r"|[:|][^\w:|]*(?:fail(?:ed)?|rejected|(?:issues|problems) found)\W*(?:$|\|)|[❌⛔🛑🚫🔴]"
    r"|on second thought|scratch that|with.conditions|^(?:approved?|done|success): false$"
)
_READY = r"ready (?:to|for) (?:merge|commit|ship|release|implementation)"
_TESTS_PASS = r"(?:all |the )*tests (?:now )?pass(?: now)?"
#: A yes with a remark may be about a part of the task. It is in doubt if any line of the answer has
#: one of these words, or if a later line has a label, as the items of a status list have.
_RESERVATION = re.compile(
    r"\b(?:not|cannot|no(?! (?:issues|concerns|problems))|none|nothing|never|neither|zero|without"
    r"|but|however|though|although|except|unless|until|if|once|after|before|provided|assuming"
    r"|only|just|some|most|mostly|half|almost|part|partly|partial\w*|first|step|phase|so far"
    r"|for now|yet|still|next|rest|left|remain\w*|pending|todo|wip|stub\w*|placeholder\w*|draft"
    r"|plan|need\w*|must|should|please|will|would|may|might|maybe|tried|unable|skip\w*|missing"
    r"|incomplete|unfinished|untested|block\w*|denied|stopped|gave up|broke\w*|wrong"
    r"|(?<!fixed the )(?:fail\w*|errors?)|0|out of|of \d+|(?:\d+|one|two|three|four|five|few) of)\b"
    r"|\d ?[/%]|n['\u2019]t|['\u2019]ll|\?|~~|\[ \]|[❌✗✘⚠]|\n[^\w\n]*\w[\w *`]{0,30}:",
    re.IGNORECASE,
)


@attrs.frozen
class _Wording:
    """How one role's answers are recognised."""

    #: A line that is a yes and nothing more.
    yes: re.Pattern[str]
    #: A line that is a yes, and then only clauses of a known form that say that all went well.
    yes_with_remark: re.Pattern[str]
    #: A line that is a no, perhaps with its reason.
    no: re.Pattern[str]
    #: Words in a sentence that may be a no. They settle nothing, but leave a yes in doubt.
    hedge: re.Pattern[str]
    #: Weaker words, which leave only an earlier yes in doubt, and not if they are denied.
    objection: re.Pattern[str]

    @classmethod
    def of(cls, yes: str, clause: str, no: str, hedge: str, objection: str) -> "_Wording":
        # "Failed: 0" is how a test runner says that all went well.
        reason = r"(?:[:.,;!(]|\s[-\u2013\u2014]|[\u2013\u2014])(?![\s*_`]*(?:0|none)\b).*"
        remark = rf"(?>[*_`]*{_CLAUSE_BREAK}{_YES_MARKS}(?:{clause}|{_TESTS_PASS}|{_READY}))"
        patterns = (
            rf"{_YES_MARKS}(?P<label>{_LABEL})?{_YES_MARKS}(?P<word>{yes})"
            rf"(?:[*_`]*{_CLAUSE_BREAK}{_READY})?[.!]*{_YES_MARKS}[.!]*",
            # "PASS: ..." is how a test runner reports one test.
            rf"{_YES_MARKS}{_LABEL}?{_YES_MARKS}(?!pass)(?:{yes}){remark}+[.!]*{_YES_MARKS}",
            rf"{_ANY_MARKS}{_LABEL}?{_ANY_MARKS}(?:{no})(?:[*_`]*\s?(?P<reason>{reason})|[^\w?]*|_*)",
            # An unticked yes, and a verdict in a word that we do not know, are hedges.
            rf"{hedge}|^\[ \]\W*(?:{yes})\b"
            rf"|^\W*(?:\w+ )?verdict ?:\W*+(?!$|(?:{yes}){remark}*\W*$)",
            rf"{_ON_SECOND_THOUGHT}|{objection}",
        )
        return cls(*(re.compile(pattern, re.IGNORECASE) for pattern in patterns))


_WORDINGS = {
    "worker": partial(
        _Wording.of,
        yes="done",
        clause=r"(?:i(?: have|['\u2019]ve)? )?(?:fixed|added|implemented|updated|removed|renamed"
        rf"|replaced|refactored|resolved|corrected|created|wrote|changed|moved) "
        rf"(?:(?!{_CLAUSE_BREAK}| \().)+",
        no="fail(?:ed|ure)?|not[ _]done|(?:task|i) failed",
        hedge=rf"{_NOT} (?:complete|finish|do) (?:it|this|(?:the|your) (?:task|work|request))\b"
        r"|^\W*(?:i )?failed (?:to|because|due)\b",
        objection=r"^\W*(?:\[ \]|(?:blocked|remaining(?: work)?|todo)(?::|$))"
        rf"|{_NOT} (?:fix|finish|complete|implement)\b|(?<!did ){_NOT} (?:get|make|apply)\b"
        r"|\b(?:not (?:\w+ ){1,3}yet\b|gave up\b|i ran out of|remains? to be\b|still to do\b"
        r"|(?:is|are|am|remains?) (?:still |only )?(?:incomplete|unfinished|partly|partially)"
        r"|(?:made no changes|changed nothing|no changes were made)[^.]{0,80}"
        r"\b(?:denied|blocked|unable|could ?n.t)"
        rf"|i(?: am|['\u2019]m) (?:blocked|stuck))|{_NOT} (?:done|finished|implemented)\b",
    ),
    "reviewer": partial(
        _Wording.of,
        yes="approved?|pass|lgtm",
        clause=r"(?:(?:it|this|the (?:change|code|fix|patch|work)) )?(?:looks|is) "
        r"(?:good|great|fine|correct|right)(?: to me)?|(?:nice|good|great) (?:work|job)|lgtm"
        r"|ship it|thanks|no (?:issues|concerns|problems)(?: found)?",
        no=r"revise|reject(?:ed)?|disapproved?|fail(?:ed)?|not[ _](?:approved?|lgtm)"
        r"|request(?:ing)?[ _-]changes|changes[ _-](?:requested|required|needed)"
        r"|needs[ _-](?:changes|work|revisions?|fixes)"
        r"|(?:revisions?|fixes)[ _-](?:required|needed)",
        hedge=rf"{_NOT} (?:approved?|merged?|lgtm|ready to merge|sign off)\b"
        r"|\b(?:(?:please|must|should) (?:be )?revised?\b|i (?:reject|disapprove)\b"
        r"|(?<!no )(?:request(?:ing)?[ _]changes|changes[ _]requested)\b"
        r"|verdict\W+(?:is\W+)?(?:revise|reject))",
        objection=r"^\W*(?:(?:blocking|critical)(?::|$)|required (?:changes|fixes)|must\W*$)"
        r"|\b(?:(?:must|has to|have to|needs? to)[ -](?:be )?(?:fix|change|address|resolve)"
        r"|(?:before|until) (?:\w+ ){0,3}(?:merg|ship|land|approv)|block(?:ers?|s merg)"
        r"|(?:blocking|critical) (?:issue|bug|problem|finding)|high.priority|hold off"
        r"|(?:needs?|requires?) (?:\w+ )?(?:changes|(?:re)?work|revision|fixes|round)\b"
        r"|(?:changes|fixes|modifications) (?:are )?(?:required|needed)|send\w* (?:it |this )?back"
        r"|(?:^|approved? )with (?:changes|fixes|edits)|ready to merge\? (?:no|with)|conditionally"
        r"|(?:should be fixed|fix \w+) first|recommend (?:reject|revis)|(?-i:REVISE|REJECT|NO.GO)"
        r"|^nac?k\b|(?:and|then|please) re-?submit\b|recommend against"
        r"|(?:have not|haven't|did not|didn't) (?:yet )?(?:review|read|look)"
        r"|(?:could ?n.t|unable to) (?:review|read|see|open) the (?:diff|change|code|file)"
        r"|please (?:fix|restore|revert|address)\b|approval (?:is|only|covers|applies)|decision:)"
        rf"|{_NOT} (?:ready|mergeable|acceptable|accept|ship|recommend (?:this|it|merg\w+))\b"
        r"|:\W?(?:revise|reject)$"
        r"|\[(?:critical|high|major|p[01])\]|severity: (?:critical|high)",
    ),
}
_LOWEST_LEVEL = 7
#: An answer of more lines is a log, and the search for objections before its yes would be slow.
_LONGEST_REVIEW = 2000
_TITLE = re.compile(r"# .*|#.*\b(?:review|report)\b.*", re.IGNORECASE)
#: A few words with no full stop may name a part, as a heading does. "Date: today" does not.
_CAPTION = re.compile(r"(?!\w+: )(?:\d+\. )?[A-Z]\S*(?: \S+){0,3}(?<![.!])")
_OF_THE_WHOLE = r"[\W\d_]*+(?:(?:here is|here's|my|the|final|overall|code|review|executive) )*"
_ANNOUNCES = re.compile(rf"{_OF_THE_WHOLE}(?:{_NAMES})(?: is)?[\s*_#:]*", re.IGNORECASE)
#: The end of a line that the next line completes, as in "Fix it and I will say".
_LEADS_ON = re.compile(r"(?:[:,]|\b(?:say|be|answer|reply))[*_]*$")
_WHOLE_HEADING = re.compile(
    rf"{_OF_THE_WHOLE}(?:{_NAMES}|review|report|summary|overall)[\s*_#:]*", re.IGNORECASE
)
_DENIAL = re.compile(
    r"\b(?:no|non|not|none|neither|nothing|zero|0|without)\b(?:(?! and | but | so )[^.;:,])*$",
    re.IGNORECASE,
)
#: What may follow "blocker" or "Must fix" to say that there is none. "No test" is a finding.
_NONE = re.compile(
    r"(?:[\w ]{0,20}[:(|])?[\W_]{0,20}(?:(?:none|nothing|n/a|0)(?![^\W_])"
    r"|no(?:\W?$| (?:[\w-]+ )?(?:issues|blockers|findings|problems|concerns)))"
    r"|[\w ]{0,30} (?:is|are) (?:now )?(?:resolved|fixed)(?:[.,]|$)",
    re.IGNORECASE,
)
#: Some models print their reasoning first, and a yes in there is not the answer.
_END_OF_THOUGHTS = re.compile(r".*</think(?:ing)?>")
_MAY_FAIL = re.compile("fail|not[ _]done")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_JSON_FENCE = re.compile(r"\A```(?:json)?\n(.*)\n```\Z", re.DOTALL | re.IGNORECASE)


class Unclear(AgentError):
    """An answer that is in doubt. With `says_no` a line of it is a no; with `hedges`, may be."""

    def __init__(
        self, problem: str, answer: str, *, says_no: bool = False, hedges: bool = False
    ) -> None:
        said = f"it says:\n{fit(answer, 4096)}" if answer else "it is empty"
        super().__init__("bad_report", f"{problem}; {said}")
        self.problem, self.answer = problem, answer
        self.says_no, self.hedges = says_no, hedges


def whole(text: str, source: str) -> str:
    """Return an answer as a registry will store it, or raise if a part would be lost."""
    storable = fit(text, 2 * TEXT_LIMIT)
    if len(storable.encode()) > TEXT_LIMIT:
        raise AgentError("bad_report", f"{source} is longer than the limit, {TEXT_LIMIT >> 10} KiB")
    return storable


def read_verdict(text: str, role: Role) -> Report:
    """Return the report in the `text` of a "worker" or a "reviewer", as the built-in agents do.

    If its verdict is missing or in doubt, raise `AgentError` with the reason `bad_report`.
    """
    if not isinstance(text, str):
        raise BadInput(f"an answer must be text, not {text!r:.80}")
    check_role(role)
    return read(text, role, "the answer")


@cache
def _wording(role: str) -> _Wording:
    """The patterns take long to compile, and most processes read no answer."""
    return _WORDINGS[role]()


def check_role(role: object) -> None:
    if not isinstance(role, str) or role not in VERDICTS:
        raise BadInput(f'role must be "worker" or "reviewer", not {role!r}')


def verdict_of(word: str, role: str) -> Verdict | None:
    """Return the verdict that a program gave in a `Report`, if the role may give it."""
    yes, no = VERDICTS[role]
    if _wording(role).yes.fullmatch(word[:LINE_LIMIT].lstrip(">+- ")):
        return yes
    return no if re.fullmatch(rf"[\W_]*(verdict[\W_]+)?{no}[\W_]*", word.lower()) else None


def read(text: str, role: str, source: str, *, is_file: bool = False, prompt: str = "") -> Report:
    """Return the report that an answer is, or raise `Unclear`.

    A report file is asked to open with its verdict, so there the first line counts even with a
    quote or list mark before it. If the answer repeats `prompt`, those lines are not its own.
    """
    answer = _plain(text)
    json_text = _JSON_FENCE.sub(r"\1", answer)
    as_lines = _json_as_lines(json_text)
    body = as_lines or answer
    yes, no = VERDICTS[role]
    tally = _Tally(_wording(role), last_number=body.count("\n"))
    for line in own_lines(body, _plain(prompt), trusts_first=is_file or "\n" not in body):
        tally.add(line)

    def report(verdict: Verdict, without: int | None) -> Report:
        """The details are a JSON answer whole, or else all but the line that is only a verdict."""
        return Report(verdict, json_text if as_lines else without_line(body, without))

    if tally.no and (not tally.yes or tally.opens_with_no):
        return report(no, without=None if tally.no_has_reason else tally.no.number)
    if tally.no:
        raise Unclear(f'{source} says both "{yes}" and "{no}"', answer, says_no=True)
    if tally.hedges:
        raise Unclear(f'{source} does not say "{no}", but may mean it', answer, hedges=True)
    if tally.yes:
        return report(yes, without=tally.yes.number)
    if tally.opens_with_remark and not _RESERVATION.search(body):
        return report(yes, without=None)
    raise Unclear(f'{source} must start or end with a line that is "{yes}" or "{no}"', answer)


def opens_or_ends_with_no(text: str, role: str, prompt: str) -> bool:
    """Say whether the first or the last word on the matter is a no, whatever lies between."""
    answer = _plain(text)
    body = _json_as_lines(answer) or answer
    last = body.count("\n")
    for line in own_lines(body, _plain(prompt), trusts_first=False):
        if no := _wording(role).no.fullmatch(line.text[:LINE_LIMIT].strip()):
            # A log may open with one test's failure, as in "FAIL: test_login".
            is_plain = not no["reason"] or "verdict" in no[0].lower()
            if line.number == last or (line.number == 0 and is_plain):
                return True
    return False


@attrs.define
class FailureWatch:
    """Looks for a worker's no in a stream of any length, at the speed of a search for a word."""

    has_seen_one: bool = False
    _open_line: str = ""

    def add(self, chunk: bytes) -> None:
        text = self._open_line + chunk.decode(errors="ignore").lower().replace("\r", "\n")
        lines, _, rest = text.rpartition("\n")
        self._open_line = rest[:LINE_LIMIT]
        if self.has_seen_one or not _MAY_FAIL.search(lines):
            return
        with suppress(Unclear):
            # Without the other lines none is known to be fenced, which errs on the side of a no.
            suspects = "\n".join(filter(_MAY_FAIL.search, lines.split("\n")))
            self.has_seen_one = read(f"log\n{suspects}", "worker", "").verdict == "failed"


@attrs.define
class _Tally:
    """What an answer's lines have said so far. No line is kept but the first yes and no."""

    wording: _Wording
    last_number: int
    yes: Line | None = None
    no: Line | None = None
    no_has_reason: bool = False
    opens_with_no: bool = False
    opens_with_remark: bool = False
    hedges: bool = False
    #: The heading levels of the answer's title, and of the part that is open. 0 is none.
    _title_level: int = 0
    _part_level: int = 0
    _has_any_yes: bool = False
    #: A line ended in a colon, so what follows may be a log.
    _has_colon: bool = False
    _has_caption: bool = False
    #: The last line was a caption that opens a paragraph, as "Style" may.
    _is_under_caption: bool = False
    #: A line before any yes was an objection. It may be of another part, or have been met.
    _has_objected: bool = False
    #: The last line was a heading such as "Must fix".
    _objects_unless_none: bool = False

    def add(self, line: Line) -> None:
        text = line.text[:LINE_LIMIT]
        words = line.text.replace("*", "").replace("`", "").strip()
        may_be_yes = line.may_be_yes and text == line.text
        yes = self.wording.yes.fullmatch(text) if may_be_yes else None
        if text.startswith("[ ]") and self.wording.no.fullmatch(text[3:]):
            return
        if (self.yes or self.opens_with_remark) and not yes:
            self.hedges = self.hedges or (not self.no and self._objects(line, words))
        elif not yes and self.last_number < _LONGEST_REVIEW:
            self._has_objected |= self._objects(line, words)
        if NESTED_ITEM.match(text):
            return
        self._follow_headings(line, is_yes=bool(yes))
        if yes:
            if not self.yes and self._is_about_the_whole(line, yes):
                self.yes, self._objects_unless_none = line, False
            self._has_any_yes = True
        elif not self.no and (no := self.wording.no.fullmatch(text.strip())):
            self.no, self.opens_with_no = line, line.opens
            self.no_has_reason = bool(re.search(r"\w", no["reason"] or ""))
        elif _END_OF_THOUGHTS.fullmatch(words):
            self.yes, self._has_any_yes = None, False
        elif self.hedges or self.wording.hedge.search(words):
            self.hedges = True
        elif line.number == 0 and may_be_yes:
            self.opens_with_remark = bool(self.wording.yes_with_remark.fullmatch(text))
        self._has_colon |= words.endswith(":")
        is_caption = bool(_CAPTION.fullmatch(text))
        self._has_caption |= is_caption
        self._is_under_caption = is_caption and line.follows_blank

    def _follow_headings(self, line: Line, *, is_yes: bool) -> None:
        heading = HEADING.fullmatch(line.text[:LINE_LIMIT])
        if not heading or line.is_ticked or (is_yes and not heading["level"]):
            return
        level = len(heading["level"] or "") or _LOWEST_LEVEL
        if level <= self._part_level:
            self._part_level = 0
        if is_yes or _WHOLE_HEADING.fullmatch(heading[0]):
            return
        if not line.before and _TITLE.fullmatch(heading[0]):
            self._title_level = level
            return
        if level <= self._title_level:  # what looked like the title was the first of the parts
            self.yes, self._title_level = None, 0
        self._part_level = self._part_level or level

    def _is_about_the_whole(self, line: Line, yes: re.Match[str]) -> bool:
        """Say whether a yes opens or ends the answer, or is announced outside all of its parts."""
        label, word = (yes["label"] or "").lower(), yes["word"].lower()
        is_last = line.number == self.last_number and not line.is_ticked
        is_announced = bool(_ANNOUNCES.fullmatch(line.before))
        if _LEADS_ON.search(line.before) and not is_announced:
            return False
        if is_last and re.search("final|overall", label):
            return True
        if self._has_objected and (self._part_level or self._is_under_caption) and not is_announced:
            return False
        if self._part_level:
            is_set_apart = (line.follows_blank or not label) and not HEADING.fullmatch(line.before)
            is_only_yes = not self._has_any_yes and word not in ("pass", "lgtm")
            return is_last and is_only_yes and (is_set_apart or is_announced)
        if line.opens or ("verdict" in label and line.is_in_header):
            return True
        if word == "pass":  # as a test log ends, or a check of one thing
            if "verdict" in f"{label} {line.before.lower()}":
                return is_last or is_announced
            return is_last and not self._has_colon
        is_labelled = bool(re.search("verdict|overall", label))
        return is_last or is_announced or (is_labelled and not self._has_caption)

    def _objects(self, line: Line, words: str) -> bool:
        """Say whether a line after a yes may be a no, which "Blockers: none" is not."""
        is_answer = self._objects_unless_none and not _NONE.match(words)
        is_other_choice = line.is_ticked and TICKED.match(line.before)
        if is_answer or (is_other_choice and self.yes and self.yes.is_ticked):
            return True
        objects = "verdict" in line.before.lower() and bool(_ANNOUNCES.fullmatch(line.before))
        for found in self.wording.objection.finditer(words):
            is_denied = _DENIAL.search(words[max(0, found.start() - 40) : found.start()])
            objects |= not is_denied and not _NONE.match(words, found.end())
        is_heading = objects and (words.endswith(":") or HEADING.fullmatch(line.text[:LINE_LIMIT]))
        self._objects_unless_none = bool(is_heading) and line.number < self.last_number
        return objects and not self._objects_unless_none


def _json_as_lines(answer: str) -> str | None:
    """Write an answer that is one JSON object with a "verdict" as the lines that it stands for."""
    if not answer.lstrip().startswith("{"):  # orjson sets aside 12 times the size of its input
        return None
    with suppress(orjson.JSONDecodeError):
        fields = orjson.loads(answer)
        if isinstance(verdict := fields.pop("verdict", None), str):
            return "\n".join([f"Verdict: {verdict}", *starmap(_field_as_text, fields.items())])
    return None


def _field_as_text(key: str, value: object) -> str:
    if isinstance(value, str):
        return value
    # A list is an objection only by its key, as "blocking_issues" is.
    is_empty = not value and not (value is False and key in ("approved", "done", "success"))
    return f"{key.replace('_', ' ')}: {'none' if is_empty else orjson.dumps(value).decode()}"


def _plain(text: str) -> str:
    text = _COLOUR.sub("", text.removeprefix("\ufeff")).replace("\r\n", "\n").replace("\r", "\n")
    # The first line keeps its indent, which may show that it is quoted.
    return re.sub(r"\A\s*\n", "", text.rstrip())
