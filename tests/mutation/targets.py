"""What is mutated, and the tests that must notice."""

from typing import NamedTuple


class Target(NamedTuple):
    #: Globs of source files.
    sources: list[str]
    #: pytest's arguments. Leave out slow tests: a survivor runs every one that reaches it.
    tests: list[str]


#: These start processes, or need a server.
SLOW = "postgres or every_way_out or sixteen or eight or fork or orphans or outlives or stretch"
SLOW += " or its_process or others_would_not_find"

SLOW_STEPS = "each_get or anywhere or deeper_than or killed_parent or own_turn_cannot"

SLOW_PROOFS = "test_scale or generated_specs or spec_page or large_nested or planted or a_week"

PROVER = ("bound", "findings", "graph", "verifier")
MACHINE = ("conversion", "diagrams", "gates", "parts", "picture", "routes", "spec", "table")

TARGETS = {
    "prover": Target(
        sources=[f"mam_fsm/machine/{name}.py" for name in PROVER],
        tests=[
            *(f"tests/machine/test_{name}.py" for name in ("verifier", "bound", "checks")),
            *(f"tests/machine/test_{name}.py" for name in ("turns_and_requires", "group_messages")),
            *(f"tests/machine/test_{name}.py" for name in ("recovery", "groups")),
            "tests/machine/test_clocks.py::test_the_explorer_finds_the_same_positions_and_moves",
            *("-k", f"not ({SLOW_PROOFS} or postgres or large_spec or picture)"),
        ],
    ),
    "answers": Target(
        sources=["mam_fsm/running/visit_state.py", "mam_fsm/registry/reuse.py"],
        tests=[
            *("tests/running/test_requests.py", "tests/running/test_resuming.py"),
            "tests/running/test_run.py::test_a_fault_with_an_edge_is_retried_and_retry_in_shortens_the_wait",
            "tests/formats/test_live.py::test_a_resumed_handler_has_its_answers_its_session_and_its_usage",
            "tests/running/test_answers.py::test_a_resumed_handler_gets_its_type_back_and_another_type_is_asked_for",
            "tests/registry/test_early_events.py::test_a_handlers_own_answer_is_not_deferred",
            *("-k", "not (postgres or is_killed or doubles or still_runs or jobs_clock)"),
        ],
    ),
    "machine": Target(
        sources=[f"mam_fsm/machine/{name}.py" for name in MACHINE],
        tests=["tests/machine", "-k", f"not ({SLOW_PROOFS})"],
    ),
    "registry": Target(
        sources=[f"mam_fsm/registry/{name}.py" for name in ("rules", "changes")],
        tests=[
            *(f"tests/registry/test_{name}.py" for name in ("refusals", "damage", "claiming")),
            *(f"tests/registry/test_{name}.py" for name in ("ownership", "pruning", "takeovers")),
            *(f"tests/registry/test_{name}.py" for name in ("jobs", "scope", "settling")),
            *(f"tests/registry/test_{name}.py" for name in ("clocks", "families", "early_events")),
            *(f"tests/registry/test_owners_{name}.py" for name in ("steps", "changes")),
            "tests/delegation/test_provider_faults.py::test_it_takes_its_own_edge_then_agent_failed_then_fault_then_fail",
            *("-k", f"not ({SLOW} or {SLOW_STEPS})"),
        ],
    ),
    "scopes": Target(
        sources=[f"mam_fsm/registry/{name}.py" for name in ("scope", "ownership")],
        tests=[
            *(f"tests/registry/test_{name}.py" for name in ("ownership", "scope", "owners_steps")),
            *(f"tests/registry/test_{name}.py" for name in ("claiming", "sqlite_owners")),
            *(f"tests/registry/test_{name}.py" for name in ("refusals", "clocks", "early_events")),
            "tests/running/test_stopping.py",
            *("-k", f"not ({SLOW} or {SLOW_STEPS} or sigterm or a_cancelled or asyncio_run)"),
        ],
    ),
    "clocks": Target(
        sources=["mam_fsm/machine/clocks.py"],
        tests=["tests/registry/test_clocks.py", "-k", f"not ({SLOW})"],
    ),
    "runner": Target(
        sources=["mam_fsm/running/runner.py"],
        tests=[
            *("tests/running/test_run.py", "tests/running/test_runner.py"),
            "tests/running/test_serve.py::test_until_idle_sits_out_a_backoff_and_waits_for_no_person",
            "tests/running/test_stopping.py::test_a_cancelled_task_returns_once_its_handler_is_cancelled",
            "tests/running/test_stopping.py::test_a_stopped_service_hands_a_job_on_until_its_takeovers_are_used_up",
            "tests/running/test_stopping.py::test_it_does_not_wait_for_a_handler_that_ignores_its_stop",
            "tests/running/test_logging.py::test_a_handlers_fault_is_a_warning_with_its_traceback",
            "tests/running/test_resuming.py::test_one_handler_steps_among_its_states_until_it_leaves_them",
            "tests/running/test_resuming.py::test_a_wait_that_an_owner_dies_in_before_it_lets_go_keeps_its_clock",
            *("-k", f"not ({SLOW} or ctrl_c_cancels or a_killed_script)"),
            # Many of these mutants hang, and none of these tests takes a second.
            *("--timeout=4", "--timeout-method=thread"),
        ],
    ),
}
