"""What a user is told about groups, clocks and budgets, word for word."""

import attrs
import pytest

from mam_fsm import Edge, Group, Spec, State, verify
from mam_fsm.machine import table
from tests.machine.samples import ENDS, EXITS, PIPELINE
from tests.machine.test_checks import TEXT, refusal
from tests.machine.test_groups import spec_with

G, H = Group("g", ["a"]), Group("h", ["b"])
ABOVE_0 = "must be a number of seconds above 0 and at most 315,576,000, not 0"
HOLD_BOTH = "name a group that holds both src and dst"


def limited(src, dst, limit=1, **more):
    return Edge(src, "x", dst, limit, "failed", **more)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("g", 'a spec\'s groups must be a list, not "g"'),
        (["g"], 'each of its groups must be a Group(...), not "g"'),
        ([Group("", ["a"])], f'a group\'s name {TEXT} ""'),
        ([G, G], 'two groups are named "g"; rename or remove one'),
        ([Group("a", ["b"])], 'group "a": a state has the same name; rename one of them'),
        ([Group("g", ["a"], 0)], f'group "g": deadline {ABOVE_0}'),
        ([Group("g", ["a"], event="")], f'group "g": its event {TEXT} ""'),
        ([Group("g", ["g"])], 'group "g": it is inside itself ("g" in "g"); take it out'),
        ([Group("g", [])], 'group "g": it holds nothing; give it states, or remove it'),
        ([Group("g", ["a", "a"])], 'group "g": it lists "a" twice; remove one'),
        (
            [Group("g", ["dome"])],
            'group "g": its member "dome" is not a state; did you mean "done"?',
        ),
        (
            [Group("g", ["done"])],
            'group "g": "done" is terminal, and a group holds live states; take it out',
        ),
        (
            [G, Group("h", ["a"])],
            'group "h": "a" is also in "g", and groups cannot overlap; '
            "to nest them, list one group's name in the other",
        ),
        (
            [G, Group("f", ["g"]), Group("h", ["f", "j"]), Group("i", ["h"]), Group("j", ["i"])],
            'group "h": it is inside itself ("h" in "i" in "j" in "h"); take it out',
        ),
    ],
)
def test_a_bad_group(groups, message):
    assert refusal(spec_with, groups).removeprefix('spec "x": ') == message


@pytest.mark.parametrize(("states", "shown"), [("a", '"a"'), (7, "7")])
def test_a_groups_states_must_be_a_list(states, shown):
    told = refusal(spec_with, [Group("g", states)])
    assert told == f'spec "x": group "g": states must be a list of names, not {shown}'


def test_groups_may_reach_their_limits_and_not_pass_them(monkeypatch):
    def deep(count):
        return [Group(f"g{n}", [f"g{n - 1}" if n else "a"]) for n in range(count)]

    assert len(spec_with(deep(32)).groups_of("a")) == 32
    assert refusal(spec_with, deep(33)) == 'spec "x": group "g0": groups can nest 32 deep at most'
    monkeypatch.setattr(table, "MAX_STATES", 4)
    assert len(spec_with(deep(4)).groups) == 4
    assert refusal(spec_with, deep(5)) == 'spec "x": it can have 4 groups at most, not 5'


@pytest.mark.parametrize(
    ("groups", "edges", "message"),
    [
        ([G], [Edge("b", "x", "g")], 'dst "g" is a group; name one of the states in it'),
        (
            [G],
            [Edge("b", "x", "a", 1, "g")],
            'otherwise "g" is a group; name one of the states in it',
        ),
        ([G], [Edge("b", "x", "a", per="g")], "per needs limit: how many uses go to dst first"),
        (
            [],
            [Edge("b", "x", "a", budget="n")],
            "budget needs limit: how many uses go to dst first",
        ),
        ([], [limited("b", "a", per="g")], 'per "g" is not a group; the spec has none'),
        (
            [G, Group("attempt", ["b"])],
            [limited("b", "b", per="atempt")],
            'per "atempt" is not a group; did you mean "attempt"?',
        ),
        ([G], [limited("b", "a", per="g")], f'per "g" does not hold its src "b"; {HOLD_BOTH}'),
        ([H], [limited("b", "a", per="h")], f'per "h" does not hold its dst "a"; {HOLD_BOTH}'),
        ([], [limited("b", "a", budget="")], f'its budget {TEXT} ""'),
        (
            [],
            [limited("a", "a", 1, budget="n"), limited("b", "b", 2, budget="n")],
            'budget "n" has limit=2 here, but limit=1 on "x" from "a"; make them agree',
        ),
        (
            [G, H],
            [limited("a", "a", budget="n", per="g"), limited("b", "b", budget="n", per="h")],
            'budget "n" has per="h" here, but per="g" on "x" from "a"; make them agree',
        ),
    ],
)
def test_a_bad_edge(groups, edges, message):
    assert refusal(spec_with, groups, edges) == f'spec "x": edge "x" from "b": {message}'


def test_an_edge_from_every_state_cannot_count_per_group():
    told = refusal(spec_with, [G], [limited("*", "a", per="g")])
    assert told.endswith(f'per "g" does not hold its src "*"; {HOLD_BOTH}')


def test_bad_clocks_and_a_start_in_a_group():
    assert refusal(lambda: spec_with(deadline=0)) == f'spec "x": deadline {ABOVE_0}'
    assert refusal(Spec, "x", "a", [State("a", heartbeat=0)], []) == (
        f'spec "x": state "a": heartbeat {ABOVE_0}'
    )
    assert refusal(Spec, "x", "a", [State("a", outcome="success", heartbeat=1)], []) == (
        'spec "x": state "a": a terminal state is never left; remove its heartbeat or its outcome'
    )
    assert refusal(lambda: attrs.evolve(spec_with([G]), initial="g")) == (
        'spec "x": initial "g" is a group; name one of the states in it'
    )


def test_a_stored_count_must_fit_its_edge_and_its_group():
    revised = [("checking", "revise", 1)]
    assert PIPELINE.position("coding", revised).used == (*revised,)
    assert "does not fit" in refusal(PIPELINE.position, "backoff", revised)
    never = spec_with(edges=[limited("a", "a", 0)])
    assert "does not fit" in refusal(never.position, "a", [("a", "x", 1)])


def test_a_group_is_plain_data():
    assert spec_with([G]).to_dict()["groups"] == [{"name": "g", "states": ["a"]}]
    data = spec_with().to_dict()
    assert refusal(Spec.from_dict, data | {"groups": "g"}) == 'groups must be a list, not "g"'


def said(states, edges, groups=(), exits=EXITS, **more):
    """Each finding's rule and message, for a spec whose states all lead on to `done`."""
    states = [State(each) if isinstance(each, str) else each for each in states]
    edges = [*(Edge(*edge) for edge in edges), *exits]
    proof = verify(Spec("x", states[0].name, [*states, *ENDS], edges, groups=groups, **more))
    found = (*proof.violations, *proof.warnings)
    return [f"{each.rule}: " + each.message.removeprefix('spec "x" ') for each in found]


LINE = [("a", "go", "b"), ("b", "go", "done")]
FAIL = [Edge("*", "fail", "failed")]
AB = [State("a", 1), State("b", 1)]


def test_states_with_no_clock_are_reported_together():
    assert said("ab", LINE, [G]) == [
        'no_deadline: can wait in "a" forever. Give it a deadline, or give a deadline to the spec '
        'or to a group around it. The same goes for "b".'
    ]
    assert said([State("a", 1), "b"], LINE, [G], exits=FAIL) == [
        'no_deadline: can wait in "a" forever. Give it a "timeout" edge.',
        'no_deadline: can wait in "b" forever. Give it a deadline and a "timeout" edge, or give a '
        "deadline to the spec or to a group around it.",
    ]


def test_a_state_under_another_clock_needs_a_timeout_edge_only_for_its_own():
    assert said("ab", LINE, exits=FAIL, deadline=9) == []
    assert said([State("a", 1), State("b", heartbeat=1)], LINE, exits=FAIL, deadline=9) == [
        'no_deadline: has nowhere to go when "a" times out. Give it a "timeout" edge. '
        'The same goes for "b".'
    ]


def test_a_missing_way_to_stop_is_reported_once_for_each_cause():
    found = said("ab", [*LINE, ("*", "cancel", "done")], exits=[], deadline=9)
    assert [line.partition(".")[0] for line in found[:2]] == [
        'no_failure_exit: cannot fail in "a"',
        'no_failure_exit: cannot be stopped in "a": "cancel" can lead to "done"',
    ]
    assert all(line.endswith('The same goes for "b".') for line in found[:2])
    apart = said("ab", [*LINE, ("a", "cancel", "done"), ("b", "cancel", "done")], deadline=9)
    assert len(apart) == 2


def test_a_group_must_be_left_when_its_time_is_up():
    both = [Group("g", ["a", "b"], 5, "late")]
    stuck = 'no_group_exit: cannot leave "g" when its time is up in "a"'
    assert said(AB, LINE, both) == [
        f'{stuck}: there is no "late" edge. Add one from "g" to a state outside. '
        'The same goes for "b".'
    ]
    assert said(AB, [*LINE, ("g", "late", "b", 1, "failed")], both) == [
        f'{stuck}: "late" can lead to "b". Send it outside "g". The same goes for "b".'
    ]
    each = [("a", "late", "b", 1, "failed"), ("b", "late", "b", 1, "failed")]
    assert len(said(AB, [*LINE, *each], both)) == 2
    assert len(said(AB, LINE, [Group("g", ["a"], 5, "late"), Group("h", ["b"], 5, "late")])) == 2


def test_a_fail_that_stays_in_a_timed_group_is_one_finding():
    found = said(AB, [*LINE, ("a", "fail", "b", 1, "done")], [Group("g", ["a", "b"], 5)])
    assert {line.partition(":")[0] for line in found} == {"no_failure_exit"}


@pytest.mark.parametrize("event", ["late", "owner_lost"])
def test_silence_in_a_group_is_no_success(event):
    edges = {"late": ("g", "late", "failed")} | {event: ("g", event, "done")}
    assert said(AB, [*LINE, *edges.values()], [Group("g", ["a", "b"], 5, "late")]) == [
        f'silent_success: counts silence in "a" as success: "{event}" can lead to "done". '
        'Send it to a failure, or to a state that checks the work. The same goes for "b".'
    ]


def test_two_silent_edges_are_two_findings():
    edges = [*LINE, ("a", "timeout", "done"), ("b", "timeout", "done")]
    assert len(said(AB, edges, deadline=9)) == 2


LIMIT_IT = 'Give "back" a limit, with an "otherwise" outside the loop.'


@pytest.mark.parametrize(
    ("groups", "whose"),
    [
        ([], "the job's clock runs out, after 9m"),
        (
            [Group("g", ["h"], 120), Group("h", ["i"], 60), Group("i", ["a", "b"])],
            'the clock of "h" runs out, after 1m',
        ),
    ],
)
def test_a_cycle_that_a_clock_ends_names_the_nearest_one(groups, whose):
    assert said(AB, [*LINE, ("b", "back", "a")], groups, deadline=540) == [
        f"timed_cycle: can loop until {whose}: a -go-> b -back-> a. {LIMIT_IT}"
    ]


def test_two_timed_cycles_are_two_warnings():
    loops = [("a", "back", "a"), ("b", "back", "b")]
    proof = verify(spec_with(edges=[Edge(*edge) for edge in loops], deadline=9))
    assert [(found.state, found.cycle) for found in proof.warnings] == [
        ("a", ("back",)),
        ("b", ("back",)),
    ]


def test_a_count_that_every_lap_clears_ends_nothing():
    states = [*AB, State("c", 1)]
    edges = [("a", "x", "b", 1, "failed", None, "g"), ("b", "out", "c"), ("c", "in", "a")]
    assert said(states, [*edges, ("b", "go", "done")], [Group("g", ["a", "b"])]) == [
        'unbounded_cycle: can loop forever: a -x-> b -out-> c -in-> a. Each lap leaves "g", '
        'which clears the count of "x". Limit the edge that leaves it.'
    ]


@pytest.mark.parametrize(
    ("outside", "lap"),
    [
        ([], "c -in-> a -go-> b -out-> c"),
        ([("c", "spin", "c")], "a -go-> b -out-> c -in-> a"),
    ],
)
def test_the_lap_that_is_shown_leaves_a_group_whose_clock_would_end_it(outside, lap):
    edges = [*LINE, ("a", "spin", "a"), ("b", "out", "c"), ("c", "in", "a"), *outside]
    [found] = said([*AB, State("c", 1)], edges, [Group("g", ["a", "b"], 5)])
    assert found.startswith(f"unbounded_cycle: can loop forever: {lap}. ")


def test_a_chain_of_dead_ends_or_of_lost_states_is_one_finding():
    states = [State(name, 1) for name in "abcde"]
    chains = [("a", "go", "done"), ("b", "on", "c"), ("c", "on", "d")]
    assert said(states, [*chains, ("a", "undo", "b"), ("a", "drop", "e")]) == [
        'dead_end: cannot succeed once it is in "b". Unless it only tidies up there, add an edge '
        'back to the work, or end the job at once. The same goes for "c", "d".',
        'dead_end: cannot succeed once it is in "e". Unless it only tidies up there, add an edge '
        "back to the work, or end the job at once.",
    ]
    never = 'unreachable: never reaches "{}". Add an edge that leads to it, or remove it.'
    assert said(states, chains, deadline=9) == [
        never.format("b") + ' The same goes for "c", "d".',
        never.format("e"),
    ]


def test_two_endless_cycles_are_two_findings():
    assert len(said(AB, [*LINE, ("a", "back", "a"), ("b", "back", "b")], [G])) == 2


def test_an_endless_cycle_is_found_behind_one_that_a_count_ends():
    edges = [("a", "x", "a", 1, "b", None, "g"), ("b", "y", "done", 1, "b")]
    [found] = said(AB, edges, [G])
    assert found.startswith("unbounded_cycle: can loop forever: b -y-> b.")


def test_a_limit_of_zero_closes_no_cycle_even_if_it_is_cleared():
    edges = [("a", "x", "b", 0, "done", None, "g"), ("b", "out", "c"), ("c", "in", "a")]
    assert said([*AB, State("c", 1)], edges, [Group("g", ["a", "b"])]) == []
