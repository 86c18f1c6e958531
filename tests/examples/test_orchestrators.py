"""The three orchestrators: each is run, killed halfway, and run again."""

import http.client
import json
import re
import runpy
import signal
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from mam_fsm import Registry
from mam_fsm.testing import check_handlers
from tests.support import cli, python, until

EXAMPLES = Path(__file__).parents[2] / "examples"
#: Runs an example with an agent that prints each request. The process dies at the one named.
WATCHED = """
    import os, re, runpy, socket, sys, time
    examples, name, fatal, *listener = sys.argv[1:]
    sys.path.insert(0, examples)
    import stand_in
    from mam_fsm import Registry

    def agent(turn, answer=stand_in.agent):
        request = re.search("(?m)^(Plan|Write|Join|Be|Choose|Fix).*", turn.prompt)[0]
        if request == fatal:
            while len(Registry().jobs("done")) < 2 * (name == "research"):
                time.sleep(0.01)
            os.kill(os.getpid(), 9)
        os.write(1, f"asked {request}\\n".encode())
        return answer(turn)

    def forge(action, pull, call=stand_in.forge, down=["merge"]):
        if action == fatal:
            os.kill(os.getpid(), 9)
        if action in down:
            raise ConnectionError(down.pop())
        call(action, pull)

    stand_in.agent, stand_in.forge = agent, forge
    example = runpy.run_path(f"{examples}/{name}.py", run_name="__main__")
    if listener:
        import uvicorn
        server = uvicorn.Server(uvicorn.Config(example["app"], log_level="warning"))
        server.run([socket.socket(fileno=int(listener[0]))])
"""


@pytest.fixture
def reg(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Registry() as reg:
        yield reg


def asked(printed):
    return sorted(re.findall(r"^asked (.*)", printed, re.MULTILINE))


def printed_by(name, fatal=""):
    with python(WATCHED, EXAMPLES, name, fatal) as process:
        printed = process.stdout.read()
        assert process.wait() == (-signal.SIGKILL if fatal else 0)
    return printed


def test_research_pays_for_no_section_twice(reg, pool):
    killed = pool.submit(printed_by, "research", "Write Future")
    until(lambda: reg.jobs("approval"))
    assert cli("send", "approve", "--job", "research").returncode == 0
    before, after = killed.result(60), printed_by("research")
    assert asked(before) == [
        "Plan up to 5 sections on state machines",
        "Write Past",
        "Write Present",
    ]
    assert asked(after) == ["Join <Write Past> <Write Present> <Write Future>", "Write Future"]
    assert after.endswith("\n<Join <Write Past> <Write Present> <Write Future>>\n")
    for proof in ("within 1d", "at most 16 turns", "approve"):
        assert proof in after


def test_best_of_three_pays_for_no_attempt_twice(reg):
    before, after = printed_by("best_of_three", "Choose the best"), printed_by("best_of_three")
    assert (len(asked(before)), asked(after)) == (3, ["Choose the best"])
    assert after.endswith("\n<Be bold: name a library>\n")
    for proof in ("within 1h", "at most 7 turns", "chosen"):
        assert proof in after


def test_webhooks_may_come_early_and_twice_and_each_job_is_one_trace(reg):
    @contextmanager
    def service(fatal=""):
        fd = listener.fileno()
        with python(WATCHED, EXAMPLES, "webhooks", fatal, fd, pass_fds=[fd]) as process:
            yield process

    def call(method, path, delivery=""):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
        connection.request(method, f"/pulls/{path}", headers={"Delivery": delivery})
        with connection.getresponse() as response:
            answer = json.load(response) if response.status == 200 else response.status
        connection.close()
        return answer

    def reaches(state):
        until(lambda: reg.get("pull-7").state == state)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        with service("push") as killed:
            with suppress(ConnectionError):  # the service may die before it has answered
                call("PUT", "7?task=Fix")
            assert asked(killed.stdout.read()) == ["Fix"]
        with service() as restarted:
            reaches("testing")
            assert call("PUT", "7?task=Fix") == "testing"
            assert call("POST", "7/red", "a") == "coding"
            reaches("testing")
            assert call("POST", "7/red", "a") == "testing"
            assert call("POST", "7/approved", "b") == "testing"
            assert (call("POST", "7/landed", "c"), call("POST", "8/green", "d")) == (422, 404)
            assert call("POST", "7/green", "e" * 300) == 400
            assert call("POST", "7/green", "e") == "merging"
            reaches("merged")
            assert (call("POST", "7/green", "e"), call("POST", "7/green", "f")) == ("merged", 409)
            printed = ""
            while printed.count("\n}\n") < 10:
                printed += restarted.stdout.readline() or pytest.fail(printed)
    assert asked(printed) == ["Fix"]  # for the red build alone
    assert re.findall(r"^(\w+) pull-7", printed, re.MULTILINE) == ["push", "push", "merge"]
    *steps, root = map(json.loads, re.findall(r"^{.*?^}", printed, re.MULTILINE | re.DOTALL))
    events = [
        "owner_lost",
        "pushed",
        "red",
        "pushed",
        "green",
        "approved",
        "fault",
        "timeout",
        "landed",
    ]
    assert [span["attributes"]["event"] for span in steps] == events
    assert {span["parent_id"] for span in steps} == {root["context"]["span_id"]}
    for proof in ("within 3d", "at most 12 turns", "green"):
        assert proof in printed


@pytest.mark.parametrize(
    ("name", "spec", "answers"),
    [
        ("research", "RESEARCH", {"planning": ["Past", "Future"]}),
        ("best_of_three", "BEST", {"judging": '"bold"'}),
        ("webhooks", "PULL", None),
    ],
)
def test_handlers_survive_every_fault(reg, monkeypatch, name, spec, answers):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    data = {"task": "Fix", "topic": "Clocks"}
    assert check_handlers(example[spec], example["HANDLERS"], data=data, answers=answers) > 10


@pytest.mark.parametrize(("name", "lines"), [("research", 60), ("best_of_three", 40)])
def test_they_are_short(name, lines):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < lines
