from tests.machine.samples import machine


def test_the_shared_machine_holds_the_spec_and_nothing_else():
    shared = machine({"a": 1}, ("a", "go", "done")).table._machine
    assert (shared.models, shared.initial) == ([], ":a")
    assert list(shared.states) == [":a", ":done", ":failed"]
    assert list(shared.events) == [":go", ":timeout", ":fail"]
