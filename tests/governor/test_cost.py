"""Constant work, counted in SQLite's own steps and not in time."""

from benchmarks import governor as benchmark


def steps_of_a_decision(gov, candidate):
    steps = []
    db = gov.registry.core.write(lambda tx: tx.db)
    db.set_progress_handler(lambda: steps.append(1), 1)
    reason = gov.evaluate(candidate).reason
    db.set_progress_handler(None, 1)
    return reason, len(steps)


def test_a_decision_takes_no_more_steps_after_more_spawns(tmp_path):
    counted = []
    for spawns in (10, 600):
        gov = benchmark.filled_governor(tmp_path / str(spawns), spawns)
        with gov.registry:
            asked = map(benchmark.candidate, (1000, 1001, 0))
            counted.append([steps_of_a_decision(gov, candidate) for candidate in asked])
    for reason, few, many in zip(["OK", "OK", "DEDUP_HIT"], *counted, strict=True):
        assert few[0] == many[0] == reason
        assert 0 < many[1] <= few[1] * 1.1


def test_the_benchmarks_run(tmp_path):
    assert benchmark.registry_growth([tmp_path / "a", tmp_path / "b"], (1, 2), rounds=1) > 0
    assert benchmark.files_growth(tmp_path, (1, 2), rounds=1) > 0
