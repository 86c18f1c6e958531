import pytest

from mam_fsm import SpecError, job_lifecycle
from mam_fsm.machine import routes
from tests.machine.samples import machine, replay

DETOUR = [("a", "walk", "c"), ("c", "walk", "d"), ("d", "walk", "e"), ("e", "walk", "f")]


def route(spec, state, **options):
    return spec.route(spec.start(), state, **options)


def test_a_route_is_the_fewest_events_and_never_a_timeout():
    spec = job_lifecycle()
    assert route(spec, "completed") == ("inject", "delivered", "complete")
    assert route(spec, "pending") == ()
    assert route(spec, "error") == ("fail",)
    assert route(spec, "error", avoid=()) == ("timeout",)
    assert route(spec, "error", avoid="timeout") == ("fail",)
    assert spec.route(replay(spec, ["inject"]), "pending") is None


def test_a_route_can_use_up_a_limit_and_counts_what_is_already_used():
    spec = job_lifecycle(max_rounds=2)
    lap = ("delivered", "review", "revise")
    avoid = ["timeout", "fail"]
    assert route(spec, "error", avoid=avoid) == ("inject", *lap, *lap)
    assert spec.route(replay(spec, ["inject", *lap]), "error", avoid) == lap
    assert spec.route(replay(spec, ["inject", *lap, "delivered"]), "injecting") is None


def test_ties_go_to_the_earliest_edge_in_the_table():
    spec = machine({"a": 1}, ("*", "z", "done"), ("a", "b", "done"))
    assert route(spec, "done") == ("z",)


def test_an_otherwise_that_no_run_can_take_is_no_route():
    assert route(machine({"a": 1}, ("a", "go", "failed", 1, "done")), "done") is None


def test_a_route_to_an_unknown_state_is_refused():
    with pytest.raises(SpecError, match='did you mean "completed"'):
        route(job_lifecycle(), "complete")


def test_a_search_that_grows_too_large_settles_for_a_route_that_uses_up_no_limit(monkeypatch):
    edges = [("a", "go", "b", 1, "done"), ("b", "back", "a"), *DETOUR, ("f", "walk", "done")]
    spec = machine(dict.fromkeys("abcdef", 1), *edges)
    assert route(spec, "done") == ("go", "back", "go")
    monkeypatch.setattr(routes, "MAX_SEARCHED", 2)
    assert route(spec, "done") == ("walk",) * 5
    assert route(spec, "done", avoid=["walk"]) is None


def test_limits_that_a_run_has_left_behind_do_not_widen_the_search(monkeypatch):
    monkeypatch.setattr(routes, "MAX_SEARCHED", 100)
    edges = []
    for here, after in zip("abcdef", [*"bcdef", "done"], strict=True):
        edges += [(here, "x", here, 1, after), (here, "y", here, 1, after)]
    assert route(machine(dict.fromkeys("abcdef", 1), *edges), "done") == ("x",) * 12


def test_a_shortcut_behind_a_large_limit_is_not_searched(monkeypatch):
    search, searches = routes.Routes._search, []
    monkeypatch.setattr(
        routes.Routes, "_search", lambda *given: searches.append(1) or search(*given)
    )
    edges = [("a", "go", "a", 5, "done"), *DETOUR, ("f", "walk", "done")]
    assert route(machine(dict.fromkeys("acdef", 1), *edges), "done") == ("walk",) * 5
    assert len(searches) == 1
