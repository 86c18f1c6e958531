import json

import pytest

from tests.governor.homes import only, result

OURS = json.dumps(result())
OTHER = json.dumps(result("task-70", "beef"))


@pytest.fixture
def ask(files, tmp_path):
    files.policy = only()

    def ask(content, candidate=None):
        path = tmp_path / "ledger.jsonl"
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        record = files.evaluate(candidate or result(), ledger_path=path)
        assert record["reason"] == "OK" or "ledger.jsonl" in record["detail"]
        return record["reason"]

    return ask


@pytest.mark.parametrize(
    "content",
    [
        f"{OTHER}\n{OURS}\n",
        OURS,
        f"\ufeff{OURS}\r\n\r\n  \r\n{OTHER}\r\n",
        f"{OTHER}\r{OURS}\r",
        f"{OTHER}\n\ufeff  {OURS}  \n",
        f"{{torn\n{OURS}\n",
        json.dumps(result(sha="CAFE", state=" Completed", more={"a": [1]}), sort_keys=True),
        OURS.replace("task-7", r"\u0074ask-\u0037").replace("cafe", r"c\u0061fe"),
    ],
)
def test_a_result_is_found_however_the_ledger_was_saved(ask, content):
    assert ask(content) == "DEDUP_HIT"


@pytest.mark.parametrize("escape", [True, False])
def test_names_without_ascii_are_found(ask, escape):
    candidate = result("작업", "é")
    assert ask(json.dumps(candidate, ensure_ascii=escape), candidate) == "DEDUP_HIT"


@pytest.mark.parametrize(
    "content",
    [
        None,
        "",
        "\ufeff\r\n\r\n",
        OTHER,
        json.dumps(result(state="failed")),
        json.dumps(result("other", note=OURS, previous=result())),
        '{"task_id": "task-70", "head_s',
    ],
)
def test_other_results_do_not_block(ask, content):
    assert ask(content) == "OK"


def test_a_torn_line_is_never_permission(ask):
    for cut in range(1, len(OURS)):
        for after in ("", f"\n{OTHER}\n", f"{OTHER}\n"):
            assert ask(f"{OTHER}\n{OURS[:cut]}{after}") == "GOVERNOR_ERROR"


@pytest.mark.parametrize(
    "content",
    [
        OURS.encode("utf-16"),
        b"\0" * 100,
        '{"task_id": "task-7", "head_sha": "cafe"}\n',
        '{"task_id": "task-7", "head_sha": null, "terminal_state": "completed"}\n',
        json.dumps([result()], indent=1),
        "<<<<<<< HEAD\n",
    ],
)
def test_damage_blocks_on_every_call_until_it_is_repaired(ask, content):
    assert [ask(content), ask(content), ask(OTHER)] == ["GOVERNOR_ERROR", "GOVERNOR_ERROR", "OK"]


def test_damage_to_a_line_that_was_checked_before_is_noticed(ask):
    assert ask(f"{OTHER}\n{OTHER}\n", result("first")) == "OK"
    assert ask(f"{'?' * len(OTHER)}\n{OTHER}\n") == "GOVERNOR_ERROR"


def test_a_ledger_that_is_a_folder_blocks(ask, tmp_path):
    (tmp_path / "ledger.jsonl").mkdir()
    assert ask(None) == "GOVERNOR_ERROR"


def test_a_result_is_found_among_many_and_in_lines_added_later(ask):
    lines = "".join(json.dumps(result(f"task-{n}", f"{n:040x}")) + "\n" for n in range(2000))
    assert ask(lines, result("first")) == "OK"
    assert ask(None, result("task-1500", f"{1500:040x}")) == "DEDUP_HIT"
    assert ask(f"{lines}{OURS}\n") == "DEDUP_HIT"
