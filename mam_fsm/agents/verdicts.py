"""The one reader of verdicts, for report files and printed answers, workers and reviewers.

A wrong yes ends a job as a success, while a missed one costs one more question. So a yes must be
in an expected form and place, and a no counts wherever the agent says it in its own words.
"""

import re
from contextlib import suppress

import attrs
import orjson

from mam_fsm.agents.turn import VERDICTS, Report, Role, Verdict
from mam_fsm.errors import AgentError, BadInput
from mam_fsm.registry.inputs import DETAIL_LIMIT
from mam_fsm.text import fit

#: The longest answer. A registry stores this much whole, so a resumed handler gets the same text.
TEXT_LIMIT = DETAIL_LIMIT

_NAMES = "verdict|decision|conclusion|recommendation|outcome|result|status"
_LABEL = rf"(?:(?:my |final |overall |review )*(?:{_NAMES})[\s*_`]*(?::|is\b:?|[-\u2013\u2014]))"
# No "~", "?", "[ ]" or cross: a yes that is struck out, asked or unticked is not given.
_YES_MARKS = r"[\s#*_`✅✔✓☑👍🎉🟢🚀\ufe0f]*+"
_ANY_MARKS = r"(?:[^\w\[~]|_)*+"
_NOT = r"(?:\bnot|\bcannot|\bnever|n['\u2019]t|\bunable to|\brefuse to)(?: yet| be| able to)*"
_CLAUSE_BREAK = r"(?:[:.,;!][*_`]* (?:and )?| [-\u2013\u2014] |[\u2013\u2014]| and )"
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

    @classmethod
    def of(cls, yes: str, clause: str, no: str, hedge: str) -> "_Wording":
        # "Failed: 0" is how a test runner says that all went well.
        reason = r"(?:[:.,;!(]|\s[-\u2013\u2014]|[\u2013\u2014])(?![\s*_`]*(?:0|none)\b).*"
        patterns = (
            rf"{_YES_MARKS}(?P<label>{_LABEL})?{_YES_MARKS}(?P<word>{yes})[.!]*{_YES_MARKS}[.!]*",
            # "PASS: ..." is how a test runner reports one test.
            rf"{_YES_MARKS}{_LABEL}?{_YES_MARKS}(?!pass)(?:{yes})"
            rf"(?>[*_`]*{_CLAUSE_BREAK}{_YES_MARKS}(?:{clause}|{_TESTS_PASS}))+[.!]*{_YES_MARKS}",
            rf"{_ANY_MARKS}{_LABEL}?{_ANY_MARKS}(?:{no})(?:[*_`]*\s?(?P<reason>{reason})|[^\w?]*|_*)",
            hedge,
        )
        return cls(*(re.compile(pattern, re.IGNORECASE) for pattern in patterns))


_WORDINGS = {
    "worker": _Wording.of(
        yes="done",
        clause=r"(?:i(?: have|['\u2019]ve)? )?(?:fixed|added|implemented|updated|removed|renamed"
        rf"|replaced|refactored|resolved|corrected|created|wrote|changed|moved) "
        rf"(?:(?!{_CLAUSE_BREAK}| \().)+",
        no="fail(?:ed|ure)?|not[ _]done|(?:task|i) failed",
        hedge=rf"{_NOT} (?:complete|finish|do) (?:it|this|(?:the|your) (?:task|work|request))\b"
        r"|^\W*(?:i )?failed (?:to|because|due)\b",
    ),
    "reviewer": _Wording.of(
        yes="approved?|pass|lgtm",
        clause=r"(?:(?:it|this|the (?:change|code|fix|patch|work)) )?(?:looks|is) "
        r"(?:good|great|fine|correct|right)(?: to me)?|(?:nice|good|great) (?:work|job)|lgtm"
        r"|ship it|thanks|ready to merge|no (?:issues|concerns|problems)(?: found)?",
        no=r"revise|reject(?:ed)?|disapproved?|fail(?:ed)?|not[ _](?:approved?|lgtm)"
        r"|request(?:ing)?[ _-]changes|changes[ _-](?:requested|required|needed)"
        r"|needs[ _-](?:changes|work|revision)",
        hedge=rf"{_NOT} (?:approved?|merged?|lgtm|ready to merge|sign off)\b"
        r"|\b(?:please|must|should) (?:be )?revised?\b|\bi (?:reject|disapprove)\b"
        r"|(?<!no )\b(?:request(?:ing)?[ _]changes|changes[ _]requested)\b"
        r"|\bverdict\W+(?:is\W+)?(?:revise|reject)",
    ),
}
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})(.*)")
_QUOTED = re.compile(r"\s*>| {2}| ?\t")
_TITLE = re.compile(r"#+ .*|[-=*_]{3,}")
_ANNOUNCES = re.compile(rf"(?:.*\bverdict|\W*(?:\w+ )?(?:{_NAMES}))(?: is)?[\s*_#:]*", re.I)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_JSON_FENCE = re.compile(r"\A```(?:json)?\n(.*)\n```\Z", re.DOTALL | re.IGNORECASE)
#: No verdict needs a longer line, and a pattern never has to search a huge one.
_LINE_LIMIT = 2000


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


def check_role(role: object) -> None:
    if not isinstance(role, str) or role not in VERDICTS:
        raise BadInput(f'role must be "worker" or "reviewer", not {role!r}')


def verdict_of(word: str, role: str) -> Verdict | None:
    """Return the verdict that a program gave in a `Report`, if the role may give it."""
    yes, no = VERDICTS[role]
    if _WORDINGS[role].yes.fullmatch(word[:_LINE_LIMIT].lstrip(">+- ")):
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
    lines = (as_lines or answer).split("\n")
    own = _own_lines(lines, _plain(prompt))
    if is_file or len(lines) == 1:
        own[0] = _Line(lines[0].lstrip().lstrip(">+-"), may_be_yes=not _FENCE.match(lines[0]))
    wording, (yes, no) = _WORDINGS[role], VERDICTS[role]
    matches = {n: wording.no.fullmatch(own[n].text.strip()[:_LINE_LIMIT]) for n in own}
    reasons = {n: found["reason"] or "" for n, found in matches.items() if found}
    noes = list(reasons)
    yeses = [n for n in own if _is_firm_yes(lines, own, n, wording)]

    def report(verdict: Verdict, without: int | None) -> Report:
        """The details are a JSON answer whole, or else all but the line that is only a verdict."""
        kept = "\n".join(line for n, line in enumerate(lines) if n != without)
        return Report(verdict, json_text if as_lines else kept.lstrip("\n").rstrip())

    if noes and (not yeses or (noes[0] < yeses[0] and _opens(lines, noes[0]))):
        has_reason = re.search(r"\w", reasons[noes[0]])
        return report(no, without=None if has_reason else noes[0])
    if noes:
        raise Unclear(f'{source} says both "{yes}" and "{no}"', answer, says_no=True)
    if any(wording.hedge.search(re.sub("[*`]", "", line.text)) for line in own.values()):
        raise Unclear(f'{source} does not say "{no}", but may mean it', answer, hedges=True)
    if not yeses and _opens_with_remark(lines, own, wording):
        return report(yes, without=None)
    if not yeses:
        problem = f'{source} must start or end with a line that is "{yes}" or "{no}"'
        raise Unclear(problem, answer)
    return report(yes, without=yeses[0])


@attrs.frozen
class _Line:
    """A line that may be the agent's own words."""

    text: str
    may_be_yes: bool = True


def _own_lines(lines: list[str], prompt: str) -> dict[int, _Line]:
    """Return, by number, the lines that are not blank, quoted, indented or fenced."""
    if prompt:
        lines = "\n".join(lines).replace(prompt, "> " + prompt.replace("\n", "\n> ")).split("\n")
    fenced, are_paired = _fenced(lines)
    # Where fences do not pair up, inside looks like outside, so from there only a no counts.
    unsure = range(0) if are_paired else range(min(fenced), len(lines))
    return {
        n: _Line(line, may_be_yes=n not in unsure)
        for n, line in enumerate(lines)
        if line.strip() and not _QUOTED.match(line) and (n not in fenced or n in unsure)
    }


def _fenced(lines: list[str]) -> tuple[set[int], bool]:
    """Return the numbers of the lines in code fences, and whether the fences pair up plainly."""
    fenced, opener, are_paired = set(), "", True
    for n, line in enumerate(lines):
        fence = _FENCE.match(line[:_LINE_LIMIT])
        if opener or fence:
            fenced.add(n)
        if fence and not opener:
            opener = fence[1]
        elif fence and fence[1].startswith(opener):
            if fence[2].strip():
                are_paired = False  # a fence that opens inside another of its own kind
            else:
                opener = ""
    return fenced, are_paired and not opener


def _is_firm_yes(lines: list[str], own: dict[int, _Line], n: int, wording: _Wording) -> bool:
    """A yes counts if it opens or ends the answer, or is announced as the verdict."""
    found = wording.yes.fullmatch(own[n].text[:_LINE_LIMIT])
    if not found or not own[n].may_be_yes:
        return False
    before = next((lines[k].strip() for k in reversed(range(n)) if lines[k].strip()), "")
    if _opens(lines, n) or "verdict" in (found["label"] or "").lower():
        return not before.endswith(":") or bool(_ANNOUNCES.fullmatch(before[:_LINE_LIMIT]))
    # A test log ends in "PASS" or "Result: pass", so after words that introduce one, it is no yes.
    if found["word"].lower() == "pass":
        return n == len(lines) - 1 and not any(line.rstrip().endswith(":") for line in lines)
    if _ANNOUNCES.fullmatch(before[:_LINE_LIMIT]):
        return True
    return n == len(lines) - 1 and not before.endswith(":")


def _opens_with_remark(lines: list[str], own: dict[int, _Line], wording: _Wording) -> bool:
    """Say whether the answer opens as "Done: fixed it" does, and has no reservation anywhere."""
    if 0 not in own or not own[0].may_be_yes or len(own[0].text) > _LINE_LIMIT:
        return False
    is_yes = wording.yes_with_remark.fullmatch(own[0].text)
    return bool(is_yes) and not _RESERVATION.search("\n".join(filter(str.strip, lines)))


def _opens(lines: list[str], n: int) -> bool:
    """Say whether only titles come before a line."""
    return all(not lines[k].strip() or _TITLE.fullmatch(lines[k]) for k in range(n))


def _json_as_lines(answer: str) -> str | None:
    """Write an answer that is one JSON object with a "verdict" as the lines that it stands for."""
    with suppress(orjson.JSONDecodeError):
        fields = orjson.loads(answer)
        if isinstance(fields, dict) and isinstance(verdict := fields.pop("verdict", None), str):
            details = (
                v if isinstance(v, str) else orjson.dumps(v).decode() for v in fields.values()
            )
            return "\n".join([f"Verdict: {verdict}", *details])
    return None


def _plain(text: str) -> str:
    text = _COLOUR.sub("", text.removeprefix("\ufeff")).replace("\r\n", "\n").replace("\r", "\n")
    # The first line keeps its indent, which may show that it is quoted.
    return re.sub(r"\A\s*\n", "", text.rstrip())
