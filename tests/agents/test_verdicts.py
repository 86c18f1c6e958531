import tomllib
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mam_fsm import AgentError, Report
from mam_fsm.agents import verdicts

CORPUS = tomllib.loads(Path(__file__).with_name("answers.toml").read_text(encoding="utf-8"))
CASES = [
    (role, label, text)
    for role, labels in CORPUS.items()
    for label, texts in labels.items()
    for text in texts
]


def in_file(text, role="reviewer"):
    return verdicts.read(text, role, "the report", is_file=True)


def printed(text, role="reviewer"):
    return verdicts.read(text, role, "the output")


def label_of(read, text, role="reviewer"):
    try:
        return read(text, role).verdict
    except AgentError as error:
        assert error.reason == "bad_report"
        return "doubt"


@pytest.mark.parametrize(("role", "label", "text"), CASES, ids=lambda text: ascii(text[:30]))
def test_answers_are_read_as_the_corpus_labels_them(role, label, text):
    assert label_of(printed, text, role) == label
    saved_on_windows = "\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n\r\n"
    assert label_of(printed, saved_on_windows, role) == label


@pytest.mark.parametrize(
    "line",
    [
        *["approve", "APPROVED", "Pass", "approve.", "# Approve", "**APPROVE**", "`approve`"],
        *["> approve", "- approve", "Verdict: approve", "**Verdict:** _Approved_"],
        *["## VERDICT : pass ##", "\ufeff\r\n \r\n  approve\xa0"],
    ],
)
def test_a_verdict_may_be_dressed_as_models_and_editors_dress_it(line):
    assert in_file(f"{line}\r\n\r\n  a\r\nb\r\n") == Report("approve", "  a\nb")
    assert printed(line) == Report("approve")


@pytest.mark.parametrize("read", [in_file, printed])
@pytest.mark.parametrize(
    "text",
    [
        *["", " \n", "approve?", "~~approve~~", "- [ ] approve", "approve or revise"],
        *["approve\n\nrevise", "approve, but", "done", "a\0p\0p\0r\0o\0v\0e\0", "*" * 100_000],
        *["approve\nhm\nrevise", "hm\napprove\nhm", "approve\nLast time I said:\nrevise"],
        "approve" + " " * 3000 + "nothing",
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_anything_else_is_in_doubt(read, text):
    assert label_of(read, text) == "doubt"


@pytest.mark.parametrize(
    "text",
    ["NOT APPROVED", "DISAPPROVE", "Verdict: not approved", "revise\napprove", "revise\nhm\npass"],
)
def test_an_answer_that_opens_with_a_refusal_is_one(text):
    assert in_file(text).verdict == printed(text).verdict == "revise"


def test_the_text_is_all_but_the_line_that_is_only_the_verdict():
    assert printed("Fine.\n\napprove\n") == Report("approve", "Fine.")
    assert in_file("Done: fixed it", "worker") == Report("done", "Done: fixed it")
    assert printed("revise\nNo.") == Report("revise", "No.")
    assert printed("revise: add a test") == Report("revise", "revise: add a test")


def test_a_prompt_that_is_echoed_is_not_the_agents_answer():
    prompt = "Review this.\nIts report:\nVerdict: approve\n"
    with pytest.raises(AgentError, match="bad_report"):
        verdicts.read(prompt, "reviewer", "the output", prompt=prompt)
    assert verdicts.read(f"{prompt}\nrevise", "reviewer", "", prompt=prompt).verdict == "revise"


YESES = [
    "Done: fixed it",
    "LGTM, thanks",
    "approve",
    "Approved.",
    "pass",
    "PASS",
    "LGTM",
    "Verdict: approve",
    "done",
    "**Done**",
]
REFUSALS = {
    "reviewer": ["revise", "NOT APPROVED", "Verdict: revise", "REQUEST_CHANGES", "revise: why"],
    "worker": ["failed", "FAILED: why", "**Status:** failed", "Not done."],
}
plain_lines = st.sampled_from(YESES) | st.text(st.characters(exclude_characters="`~"), max_size=20)
any_lines = plain_lines | st.sampled_from(["```", "```python", "~~~", '{"verdict": "approve"}'])


@st.composite
def surroundings(draw):
    mark = draw(st.sampled_from(["> ", "    ", "\t", "+ ", "- ", "", "[info] ", "fence"]))
    if mark == "fence":
        fence = draw(st.sampled_from(["```", "~~~", "`````"]))
        inner = any_lines if len(fence) > 3 else plain_lines | st.just("```sh\nx\n```")
        return [fence + draw(st.sampled_from(["", "json"])), *draw(st.lists(inner)), fence]
    return [mark + line for line in draw(st.lists(any_lines if mark == "> " else plain_lines))]


@given(st.data(), st.sampled_from(list(REFUSALS)), st.lists(surroundings(), max_size=4))
def test_whatever_is_quoted_fenced_indented_or_logged_around_a_refusal_is_never_a_yes(
    data, role, blocks
):
    refusal = [data.draw(st.sampled_from(REFUSALS[role]))]
    blocks.insert(data.draw(st.integers(0, len(blocks))), refusal)
    text = "\n".join(line for block in blocks for line in block)
    assert {label_of(in_file, text, role), label_of(printed, text, role)} <= {
        *("revise", "failed", "doubt")
    }


HEADINGS = ["## {}", "### 2. {}", "**{}**", "## {} review", "## {}\n### Verdict", "{}\n-----"]
PART_YESES = {
    "reviewer": ["**Verdict:** PASS", "Verdict: approve", "LGTM", "approve", "[x] **APPROVED**"],
    "worker": ["**Status:** DONE", "Verdict: done", "done", "- [x] Done"],
}
SECOND_THOUGHTS = {
    "reviewer": [
        *["[ ] **APPROVED**\n[x] **REVISE** - fix these first", "☐ Approve\n☒ Reject"],
        *["- [ ] Approved\n- [x] Discuss", "Overall verdict: CONDITIONAL", "## Must fix\n- a leak"],
        *["**Ready to merge?** With fixes", "Fix the leak before merging.", "| Tests | ❌ |"],
        *["However, the flag is ignored.", "Blocker: no test", "- **[critical]** a leak"],
    ],
    "worker": [
        *["[ ] done\n[x] failed", "**Status:** PARTIAL", "- [ ] the lexer", "Build: failed"],
        *["One test still fails.", "The lexer is not implemented.", "Except for the lexer."],
        *["## Remaining work\n- the lexer", "The tests are failing."],
    ],
}
remarks = st.sampled_from(["The names are clear.", "It loses data.", "- one\n- two"])
gaps = st.sampled_from(["\n", "\n\n"])


@given(st.data(), st.sampled_from(list(PART_YESES)), st.sampled_from(HEADINGS), gaps)
def test_a_yes_about_a_part_is_never_a_yes_about_the_whole(data, role, heading, gap):
    yes = data.draw(st.sampled_from(PART_YESES[role]))
    approved = [heading.format("Style"), *data.draw(st.lists(remarks, max_size=1)), yes]
    other = [heading.format("Logic"), data.draw(remarks)]
    title = data.draw(st.sampled_from([[], ["# Review of the retry"]]))
    text = gap.join([*title, *data.draw(st.sampled_from([[], other])), *approved, *other])
    assert label_of(in_file, text, role) == label_of(printed, text, role) == "doubt"


@given(st.data(), st.sampled_from(list(PART_YESES)), st.lists(remarks, max_size=2), gaps)
def test_a_yes_stands_until_something_after_it_may_be_a_no(data, role, details, gap):
    text = gap.join([data.draw(st.sampled_from(PART_YESES[role])), *details])
    assert label_of(printed, text, role) in ("approve", "done")
    text += gap + data.draw(st.sampled_from(SECOND_THOUGHTS[role]))
    assert label_of(in_file, text, role) == label_of(printed, text, role) == "doubt"


@pytest.mark.parametrize("text", CORPUS["worker"]["failed"])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_workers_no_is_seen_in_a_stream_however_it_is_split(text, size):
    watch, stream = verdicts.FailureWatch(), f"building\n{text}\n".encode()
    for start in range(0, len(stream), size):
        watch.add(stream[start : start + size])
    assert watch.has_seen_one


def test_a_log_costs_memory_for_its_bytes_and_not_for_its_lines():
    log = "compiled\n" * 5000 + "done"
    tracemalloc.start()
    try:
        assert printed(log, "worker").verdict == "done"
        assert tracemalloc.get_traced_memory()[1] < 5 * len(log)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("mark", [":", "| ", "❌"])
def test_a_huge_line_of_marks_after_a_yes_is_read_to_its_end(mark):
    # A search that starts again at each mark would need many minutes here.
    assert label_of(printed, f"approve\n{mark * 100_000} this must be fixed") == "doubt"
