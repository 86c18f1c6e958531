import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import attrs
import pytest
from markdown_it import MarkdownIt

from mam_fsm import BadInput, InvalidTransition, MamError, SpecError, diagram, job_lifecycle
from mam_fsm.machine import diagrams
from mam_fsm.specs import BUILT_IN
from mam_fsm.text import bare
from tests.machine.samples import AWKWARD_NAMES, BOXED, DEPLOY, chain, machine

PICTURES = Path(__file__).parent / "pictures"
PATH = ["inject", "delivered", "review", "revise", "delivered", "timeout"]


def rows(spec, path=()):
    return diagram(spec, "markdown", path=path).splitlines()[2:]


@pytest.mark.parametrize("format", ["mermaid", "dot", "markdown"])
def test_a_job_s_path_is_drawn_as_in_the_checked_picture(format):
    expected = (PICTURES / f"timed-out.{format}").read_text(encoding="utf-8")
    assert diagram(job_lifecycle(), format, path=PATH) == expected


@pytest.mark.parametrize("format", ["mermaid", "dot", "markdown"])
def test_nested_groups_are_drawn_as_in_the_checked_picture(format):
    assert diagram(BOXED, format) == (PICTURES / f"boxed.{format}").read_text(encoding="utf-8")


def test_an_edge_to_a_live_state_is_drawn_once_if_three_states_spell_it_out():
    spec = machine(dict.fromkeys("abc", 1), *((s, "reset", "a") for s in "abc"), exits=[])
    assert rows(spec) == ["| *any live state* | reset | a (within 1s) |"]


def test_the_jobs_clock_is_drawn_where_no_exit_is_shared():
    spec = attrs.evolve(machine({"a": 1}, ("a", "go", "done"), exits=[]), deadline=60)
    assert "class JOB shared" in diagram(spec)


def test_an_edge_to_its_own_state_is_drawn_forwards():
    assert "dir=back" not in diagram(DEPLOY, "dot")


def test_the_default_is_mermaid_with_nothing_marked():
    assert diagram(DEPLOY).startswith("stateDiagram-v2\n")
    assert not re.search("▶|visited", diagram(DEPLOY))


def test_exits_that_every_live_state_spells_out_are_drawn_once():
    edges = [(s, e, dst) for s in "ab" for e, dst in [("fail", "failed"), ("again", "a")]]
    assert rows(machine({"a": None, "b": 0}, *edges, ("b", "go", "done"), exits=[])) == [
        "| a (no deadline) | again | a |",
        "| b (at once) | again | a |",
        "| b (at once) | go | done (success) |",
        "| *any live state* | fail | failed (failure) |",
    ]


def test_a_single_live_state_keeps_its_own_exits():
    spec = machine({"a": 0.001}, ("a", "go", "done"), exits=[])
    assert rows(spec) == ["| a (within 0.001s) | go | done (success) |"]
    assert "any" not in diagram(spec) + diagram(spec, "dot")


def test_a_shared_exit_that_a_state_overrides_says_so():
    assert rows(machine({"a": 60, "b": 1}, ("a", "timeout", "b"))) == [
        "| a (within 1m) | timeout | b (within 1s) |",
        "| *any live state* | fail, timeout (by default) | failed (failure) |",
    ]


def test_a_path_marks_the_branch_of_a_limit_that_it_took():
    assert rows(DEPLOY, ["start", "retry", "retry", "retry"])[2:4] == [
        "| rolling (within 10m) | ▶ retry (limit 2) ×2 | rolling |",
        "| rolling (within 10m) | ▶ retry (past limit) | failed (failure) |",
    ]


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


def test_the_happy_path_keeps_to_the_earliest_edges_that_lead_to_success():
    edges = [("a", "stop", "failed"), ("a", "go", "b"), ("a", "skip", "done")]
    spec = machine({"a": 1, "b": 1}, *edges, ("b", "back", "a"), ("b", "end", "done"))
    assert re.findall(r'" (\w+) ", weight', diagram(spec, "dot")) == ["go", "end"]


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
    for name, [event] in zip(AWKWARD_NAMES, cells[4:-3:3], strict=True):
        assert (event.type, event.content) == ("text", bare(name).strip())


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
