"""Which route wins when a limited edge competes with a plain way."""

import attrs
import pytest

from mam_fsm import Edge, Group
from mam_fsm.machine import routes
from tests.machine.samples import machine, replay

WALK = [("a", "walk", "c"), ("c", "walk", "d"), ("d", "walk", "done")]


@pytest.mark.parametrize("first", [("done", 1, "failed"), ("failed", 0, "done")])
def test_a_limited_edge_wins_a_tie_by_coming_first(first):
    spec = machine({"a": 1}, ("a", "x", *first), ("a", "y", "done"))
    assert spec.route(spec.start(), "done") == ("x",)


def test_a_lap_that_uses_up_a_limit_wins_a_tie_by_coming_first():
    spec = machine(dict.fromkeys("abcd", 1), ("a", "x", "b", 1, "done"), ("b", "back", "a"), *WALK)
    assert spec.route(spec.start(), "done") == ("x", "back", "x")


def test_a_limit_that_is_nearly_used_up_is_a_shortcut():
    spec = machine(dict.fromkeys("acd", 1), ("a", "x", "a", 3, "done"), *WALK)
    assert spec.route(spec.start(), "done") == ("walk",) * 3
    assert spec.route(replay(spec, ["x", "x"]), "done") == ("x", "x")


def test_a_limit_that_is_used_up_is_no_longer_a_way_than_a_plain_edge():
    spec = machine({"a": 1}, ("a", "x", "a", 1, "done"), ("a", "y", "done"))
    assert spec.route(replay(spec, ["x"]), "done") == ("x",)


def test_a_route_uses_up_a_budget_by_way_of_another_edge():
    shared = [("a", "x", "b", 1, "failed", "n"), ("b", "y", "failed", 1, "done", "n")]
    spec = machine({"a": 1, "b": 1}, *shared)
    assert spec.route(spec.start(), "done") == ("x", "y")


def test_a_route_leaves_a_group_to_clear_its_count():
    base = machine(dict.fromkeys("abc", 1), ("b", "back", "a"), ("a", "out", "c"), ("c", "in", "a"))
    edges = [*base.edges, Edge("a", "x", "b", 1, "failed", per="g")]
    spec = attrs.evolve(base, edges=edges, groups=[Group("g", ["a", "b"])])
    assert spec.route(replay(spec, ["x", "back"]), "b") == ("out", "in", "x")


def test_an_otherwise_that_clears_its_own_count_wins_a_tie_by_coming_first():
    base = machine(dict.fromkeys("abc", 1), ("b", "back", "a"), ("a", "out", "c"), ("c", "in", "a"))
    edges = [Edge("a", "x", "b", 1, "c", per="g"), *base.edges]
    spec = attrs.evolve(base, edges=edges, groups=[Group("g", ["a", "b"])])
    assert spec.route(replay(spec, ["x", "back"]), "b") == ("x", "in", "x")


def test_a_search_that_is_cut_short_offers_no_route_that_overspends_a_budget(monkeypatch):
    monkeypatch.setattr(routes, "MAX_SEARCHED", 0)
    shared = [("a", "x", "b", 1, "failed", "n"), ("b", "y", "done", 1, "failed", "n")]
    spec = machine({"a": 1, "b": 1}, *shared)
    assert spec.route(spec.start(), "done") is None
