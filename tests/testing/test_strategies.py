from operator import attrgetter

import pytest
from hypothesis import Phase, find, given, settings

from mam_fsm import BadInput, verify
from mam_fsm.testing import safe_specs, scripts


@given(safe_specs())
def test_every_generated_spec_is_safe_and_has_no_zero_deadline(spec):
    assert verify(spec).violations == ()
    assert all(state.outcome or state.deadline > 0 for state in spec.states)


@pytest.mark.parametrize(
    "wanted",
    [
        lambda spec: any(edge.limit and edge.dst < edge.src for edge in spec.edges),
        lambda spec: spec.step(spec.start(), "timeout").outcome is None,
        lambda spec: "cancel" not in spec.events(spec.initial),
        lambda spec: any(edge.limit == 0 for edge in spec.edges),
    ],
    ids=["a loop back", "a timeout that leads on", "no cancel", "a limit of 0"],
)
def test_generated_specs_include(wanted):
    assert wanted(find(safe_specs(), wanted, settings=settings(phases=[Phase.generate])))


@settings(max_examples=30)
@given(safe_specs(clocks=True))
def test_every_generated_spec_with_clocks_is_safe(spec):
    assert verify(spec).violations == ()


@pytest.mark.parametrize("field", ["takeovers", "groups", "deadline"])
def test_generated_specs_with_clocks_include(field):
    quick = settings(phases=[Phase.generate])
    assert getattr(find(safe_specs(clocks=True), attrgetter(field), settings=quick), field)


def test_a_script_shrinks_to_its_one_fault():
    assert find(scripts(), lambda script: "hang" in script) == ["hang"]


@given(scripts(3, without=["no", "ctrl_c"]))
def test_scripts_keep_to_their_length_and_leave_out_what_they_are_told_to(script):
    assert 1 <= len(script) <= 3
    assert not {"no", "ctrl_c"} & set(script)


@pytest.mark.parametrize(
    "call", [lambda: scripts(0), lambda: scripts(without=["hung"]), lambda: safe_specs("3")]
)
def test_bad_arguments_are_refused_before_anything_is_drawn(call):
    with pytest.raises(BadInput):
        call()
