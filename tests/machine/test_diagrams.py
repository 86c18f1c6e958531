import random
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import attrs
import pytest
from markdown_it import MarkdownIt

from mam_fsm import (
    BadInput,
    Edge,
    Group,
    InvalidTransition,
    MamError,
    Require,
    SpecError,
    State,
    diagram,
    job_lifecycle,
    unattended_lifecycle,
    verify,
)
from mam_fsm.machine import diagrams
from mam_fsm.machine.picture import lay_out
from mam_fsm.specs import BUILT_IN
from mam_fsm.text import bare
from tests.machine.samples import AWKWARD_NAMES, BOXED, DEPLOY, chain, machine

PICTURES = Path(__file__).parent / "pictures"
PATH = ["inject", "delivered", "review", "revise", "delivered", "timeout"]


def rows(spec, path=()):
    return re.findall(r"^\| .*", diagram(spec, "markdown", path=path), re.MULTILINE)[1:]


def caption(spec):
    return re.findall(r"^- (.*)", diagram(spec, "markdown"), re.MULTILINE)


@pytest.mark.parametrize("format", ["mermaid", "dot", "markdown"])
def test_a_job_s_path_is_drawn_as_in_the_checked_picture(format):
    expected = (PICTURES / f"timed-out.{format}").read_text(encoding="utf-8")
    assert diagram(job_lifecycle(), format, path=PATH) == expected


@pytest.mark.parametrize("format", ["mermaid", "dot", "markdown"])
def test_nested_groups_are_drawn_as_in_the_checked_picture(format):
    assert diagram(BOXED, format) == (PICTURES / f"boxed.{format}").read_text(encoding="utf-8")


def test_an_edge_to_a_live_state_is_said_once_if_three_states_spell_it_out():
    spec = machine(dict.fromkeys("abc", 1), *((s, "reset", "a") for s in "abc"), exits=[])
    assert rows(spec) == []
    assert caption(spec)[0] == "From any live state: reset → a (within 1s)"


@pytest.mark.parametrize("format", ["mermaid", "dot", "markdown"])
def test_what_every_state_shares_is_said_once(format):
    text = diagram(unattended_lifecycle(reviewers=1, checked=True), format)
    for words in ("cancel → cancelled", "within 12h, then fail", "survives 3 deaths", "at most"):
        assert text.count(words) == 1
    assert "on the clock" not in text


def test_the_caption_has_the_three_proofs():
    assert caption(job_lifecycle(reviewers=1, checked=True))[2:] == [
        "Proved: every run ends within 4h 38m",
        "Proved: every run starts at most 6 turns",
        "Proved: every run succeeds only with approve since it last entered running",
    ]


def test_an_unsafe_spec_is_drawn_and_claims_no_proof():
    spec = attrs.evolve(job_lifecycle(), requires=[Require("approve")])
    assert caption(spec)[2:] == ["Not safe: verify finds skipped_check"]
    assert rows(spec) == rows(job_lifecycle())
    assert "Not safe" in diagram(spec, "svg")


@pytest.mark.parametrize(("format", "arrow"), [("mermaid", " --> "), ("dot", " -> ")])
def test_the_unattended_lifecycle_has_at_most_20_arrows(format, arrow):
    assert 10 < diagram(unattended_lifecycle(), format).count(arrow) <= 20


def test_a_state_shows_its_children_and_what_it_defers():
    spec = chain(["a", "b", "c"])
    first = State("a", 1, each=chain(["x"]), most=2, defer=["b", "c"])
    spec = attrs.evolve(spec, states=[first, *spec.states[1:]])
    assert rows(spec)[0].startswith("| a (within 1s, runs up to 2 × test, defers b, c) |")


def test_the_caption_names_each_rule_that_is_broken():
    spec = machine({"a": None, "b": 1}, ("a", "go", "done"), ("b", "go", "done"))
    broken = [*dict.fromkeys(violation.rule for violation in verify(spec).violations)]
    assert len(broken) > 1 and f"Not safe: verify finds {', '.join(broken)}" in caption(spec)


@pytest.mark.parametrize(
    ("way_there", "is_usual"),
    [
        (("a", "fail", "stuck"), True),
        (("*", "timeout", "stuck"), True),
        (("a", "timeout", "stuck"), False),
        (("*", "other", "stuck"), False),
    ],
)
def test_only_a_usual_failure_is_named_in_a_limits_label(way_there, is_usual):
    spec = machine({"a": 1, "stuck": 1}, ("a", "go", "done"), way_there, exits=[])
    again = Edge("a", "again", "a", limit=1, otherwise="stuck")
    drawn = diagram(attrs.evolve(spec, edges=[*spec.edges, again]), "markdown")
    assert ("limit 1, then stuck" in drawn, "past limit" in drawn) == (is_usual, not is_usual)


def test_the_happy_path_takes_no_timeout():
    edges = [("a", "timeout", "b"), ("a", "go", "c"), ("b", "go", "done"), ("c", "go", "done")]
    spec = machine(dict.fromkeys("abc", 1), *edges)
    assert lay_out(spec.table, ()).happy == {"a": "c", "c": "done"}


def test_graphviz_gets_only_the_ways_back_to_the_happy_path_written_forwards():
    forward = [("z", "go", "y"), ("y", "go", "x"), ("x", "go", "done"), ("z", "skip", "x")]
    aside = [("x", "aside", "p"), ("p", "on", "q"), ("q", "back", "p"), ("y", "redo", "z")]
    spec = machine(dict.fromkeys("zyxpq", 1), *forward, *aside)
    edges = [*spec.edges, Edge("early", "jump", "x"), Edge("early", "stray", "q")]
    drawn = diagram(attrs.evolve(spec, groups=[Group("early", ["y", "z"])], edges=edges), "dot")
    assert re.findall(r'label=" (\w+) .*dir=back', drawn) == ["redo"]
    assert re.findall(r'(s\d) -> s\d \[label=" (\w+) .*tailport', drawn) == [("s1", "stray")]


def test_a_state_shows_its_turns_and_its_backoff():
    sources = {row.split(" | ")[0] for row in rows(unattended_lifecycle(reviewers=2))}
    assert sources >= {"| reviewing (within 30m, 2 turns)", "| paused (backs off 5s to 30m)"}


def test_only_a_limit_that_does_not_end_in_the_usual_failure_has_a_second_arrow():
    edges = [("a", "x", "b", 1, "failed"), ("a", "y", "b", 2, "done")]
    assert rows(machine({"a": 1, "b": 1}, *edges)) == [
        "| a (within 1s) | x (limit 1, then failed), y (limit 2) | b (within 1s) |",
        "| a (within 1s) | y (past limit) | done (success) |",
    ]


def test_events_share_a_label_only_if_they_share_their_count():
    edges = [("a", event, "done", 2, "failed", "tries") for event in "xy"]
    edges += [("a", event, "done", 2, "failed") for event in "vw"]
    [row] = rows(machine({"a": 1}, *edges))
    assert row.split(" | ")[1] == (
        "x or y (limit 2 tries, then failed), v (limit 2, then failed), w (limit 2, then failed)"
    )


def test_a_group_s_edge_that_stays_in_the_group_is_in_the_caption():
    spec = attrs.evolve(BOXED, edges=[*BOXED.edges, Edge("work", "restart", "building")])
    assert "From any state in work: restart → building (a beat every 30s)" in caption(spec)
    assert "restart" not in "".join(rows(spec))


@pytest.mark.parametrize("format", ["mermaid", "dot"])
def test_an_edge_to_its_own_state_is_a_line_in_that_state(format):
    text = diagram(DEPLOY, format, path=["start", "retry"])
    assert text.count("retry") == text.count("↻ ▶ retry (limit 2, then failed)") == 1


def test_the_default_is_mermaid_with_nothing_marked():
    assert diagram(DEPLOY).startswith("stateDiagram-v2\n")
    assert not re.search("▶|visited", diagram(DEPLOY))


def test_exits_that_every_live_state_spells_out_are_said_once():
    edges = [(s, e, dst) for s in "ab" for e, dst in [("fail", "failed"), ("again", "a")]]
    spec = machine({"a": None, "b": 0}, *edges, ("b", "go", "done"), exits=[])
    assert rows(spec) == [
        "| a (no deadline) | again | a |",
        "| b (at once) | again | a |",
        "| b (at once) | go | done (success) |",
    ]
    assert caption(spec)[0] == "From any live state: fail → failed (failure)"


def test_a_single_live_state_keeps_its_own_exits():
    spec = machine({"a": 0.001}, ("a", "go", "done"), exits=[])
    assert rows(spec) == ["| a (within 0.001s) | go | done (success) |"]
    assert "any" not in diagram(spec) + diagram(spec, "dot")


def test_a_shared_exit_that_a_state_overrides_says_so():
    spec = machine({"a": 60, "b": 1}, ("a", "timeout", "b"))
    assert rows(spec) == ["| a (within 1m) | timeout | b (within 1s) |"]
    assert caption(spec)[0] == "From any live state: fail, timeout (by default) → failed (failure)"


def test_a_path_marks_the_branch_of_a_limit_that_it_took():
    assert rows(DEPLOY, ["start", "retry", "retry", "retry"])[2:] == [
        "| rolling (within 10m) | ▶ retry (past limit) | failed (failure) |",
        "| rolling (within 10m) | ▶ retry ×2 (limit 2, then failed) | rolling |",
    ]


@pytest.mark.parametrize("format", ["mermaid", "dot", "markdown"])
@pytest.mark.parametrize("spec", [BOXED, *BUILT_IN.values()], ids=lambda spec: spec.name)
def test_a_marked_run_shows_every_step_that_it_took(spec, format):
    for seed in range(20):
        choose, at, path = random.Random(seed).choice, spec.start(), []
        while at.outcome is None:
            # Most runs would end at once if a `*` edge were as likely as a state's own.
            events = spec.events(at.state)
            path.append(choose(events[:-2] * 5 + events))
            at = spec.step(at, path[-1])
        marks = re.findall(r"▶ (\w+)(?: ×(\d+))?", diagram(spec, format, path=path))
        shown = [event for event, times in marks for _ in range(int(times or 1))]
        assert sorted(shown) == sorted(path)


@pytest.mark.parametrize("name", BUILT_IN)
def test_graphviz_draws_the_happy_path_as_a_straight_line(name):
    dot = diagram(BUILT_IN[name], "dot")
    layout = subprocess.check_output(["dot", "-Tplain"], input=dot, text=True)
    across = dict(re.findall(r"^node (\w+) (\S+)", layout, re.MULTILINE))
    happy = re.findall(r"-> (\w+) .*weight=100", dot)
    assert len(happy) > 3
    heights = dict(re.findall(r"^node (\w+) \S+ (\S+)", layout, re.MULTILINE))
    assert len({heights[node] for node in happy}) == len(happy)
    # A box that holds nearly every state pushes the path's end to one side.
    assert name == "injection" or {across[node] for node in happy} == {across["start"]}


def test_the_happy_path_is_never_a_timeout():
    spec = machine(
        {"a": 1, "b": 1}, ("a", "timeout", "done"), ("a", "go", "b"), ("b", "go", "done")
    )
    assert diagram(spec, "dot").count("weight=100") == 3


def test_the_happy_path_leads_to_success_and_takes_no_shortcut():
    edges = [("a", "stop", "failed"), ("a", "skip", "done"), ("a", "go", "b")]
    spec = machine({"a": 1, "b": 1}, *edges, ("b", "back", "a"), ("b", "end", "done"))
    assert re.findall(r'" (\w+) +\\l", weight', diagram(spec, "dot")) == ["end", "go"]


def test_a_spec_that_cannot_succeed_is_still_drawn_from_its_start():
    assert diagram(machine({"a": 1}), "dot").count("group=happy") == 2


def test_graphviz_shows_any_name_as_text():
    svg = ElementTree.fromstring(diagram(chain(AWKWARD_NAMES), "svg"))
    texts = [(text.text or "").strip() for text in svg.iterfind(".//{*}text")]
    for name in AWKWARD_NAMES:
        assert texts.count(bare(name).strip()) == 2, name


def test_markdown_shows_any_name_as_text():
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(diagram(chain(AWKWARD_NAMES), "markdown"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    for name, [event] in zip(AWKWARD_NAMES, cells[4:-2:3], strict=True):
        assert (event.type, event.content) == ("text", bare(name).strip())


def test_a_caption_shows_any_name_as_text():
    spec = machine({"a": 1}, *(("*", name, "done") for name in AWKWARD_NAMES))
    names = ", ".join(map(bare, AWKWARD_NAMES))
    svg = ElementTree.fromstring(diagram(spec, "svg"))
    # Graphviz writes a second space as one that cannot break.
    assert names in "".join(svg.itertext()).replace("\xa0", " ")
    tokens = MarkdownIt().parse(diagram(spec, "markdown"))
    assert any(names in part.content for token in tokens for part in token.children or ())


def test_mermaid_gets_any_name_as_in_the_checked_picture():
    expected = (PICTURES / "awkward.mermaid").read_text(encoding="utf-8")
    assert diagram(chain(AWKWARD_NAMES)) == expected


def test_a_spec_draws_itself_in_a_notebook_with_or_without_graphviz(monkeypatch, tmp_path):
    assert "<svg" in DEPLOY._repr_mimebundle_(include=None, exclude=None)["image/svg+xml"]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert DEPLOY._repr_mimebundle_() == {"text/markdown": f"```mermaid\n{diagram(DEPLOY)}```\n"}


@pytest.mark.parametrize(
    ("script", "seconds", "message"),
    [
        (None, 60, r"^SVG needs Graphviz's dot \(No such .*; install it, or choose .* format$"),
        (r"printf 'no \377 fonts' >&2; exit 1", 60, "^Graphviz failed: no . fonts$"),
        ("exec /bin/sleep 5", 0.01, "^Graphviz took over 0.01 s; draw fewer states, or choose"),
    ],
)
def test_trouble_with_graphviz_is_named(monkeypatch, tmp_path, script, seconds, message):
    if script:
        (tmp_path / "dot").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(diagrams, "GRAPHVIZ_SECONDS", seconds)
    with pytest.raises(MamError, match=message):
        diagram(DEPLOY, "svg")


def test_bad_arguments_are_refused():
    with pytest.raises(BadInput, match='"mermiad" is not a diagram format; did you mean "mermaid"'):
        diagram(DEPLOY, "mermiad")
    with pytest.raises(SpecError, match='needs a Spec, not "deploy"'):
        diagram("deploy")
    with pytest.raises(BadInput, match=r"^path must be a list"):
        diagram(DEPLOY, path="start")
    with pytest.raises(InvalidTransition, match='cannot "healthy" while queued'):
        diagram(DEPLOY, path=["healthy"])
