"""What it costs to let the table run a job."""

import sys
import time
from pathlib import Path
from statistics import median
from subprocess import run

from benchmarks.durable import leads
from benchmarks.lab import figure, in_turns, timed
from benchmarks.worker import ROOT
from mam_fsm import HeadlessAgent, Registry, ask

BY_HAND = "the same steps in `with reg.job()`"


def throughput(lab):
    """lifecycles of four commits by `run`, with empty handlers"""
    for store, new_place in (("SQLite", lab.path), ("PostgreSQL", lab.database)):
        contenders = {
            "mam-fsm": ["runners.EmptyHandlers", new_place()],
            BY_HAND: ["ours.Jobs", new_place()],
        }
        if lab.peers:
            contenders["DBOS"] = ["dbos.Workflows", new_place(), store == "SQLite"]
        if has_langgraph := lab.peers and store == "SQLite":
            contenders["LangGraph"] = ["langgraph.Graphs", new_place()]
        found = leads(lab, contenders, rounds=15)
        lab.judge(f"{store}, against {BY_HAND}", found[BY_HAND], "at least", 0.7)
        if has_langgraph:
            lab.judge("SQLite, against LangGraph", found["LangGraph"], "above", 1)


def takeover(lab):
    """from SIGKILL of a job's owner until its handler starts again, on SQLite"""

    def kill(contender):
        owner = lab.start(*contender)
        owner.call("begin")
        return owner

    def since_killing(owner, successor):
        time.sleep(0.15)
        killed = time.monotonic()
        owner.kill()
        resumed = successor().call("resumed")
        return (resumed - killed) * 1000

    def to_a_waiting_server(contender, _):
        owner, server = kill(contender), lab.start(*contender)
        server.call("stand_by")
        with server:
            return since_killing(owner, lambda: server)

    def to_a_new_process(contender, _):
        started = []

        def restart():
            started.append(lab.start(*contender))
            started[0].call("stand_by")
            return started[0]

        taken = since_killing(kill(contender), restart)
        started[0].kill()
        return taken

    def anew(measure):
        return lambda kind, turn: measure([kind[0], lab.path(), *kind[1:]], turn)

    waiting = {
        "a waiting `serve`": ["runners.Takeover"],
        "a waiting `serve`, with no pidfd": ["runners.Takeover", False],
    }
    ours, peers = "a new process that calls `serve`", {}
    if lab.peers:
        peers["a new process that launches DBOS"] = ["dbos.Recovery", True]
        peers["a new process that invokes LangGraph"] = ["langgraph.Recovery"]
    restarted = {ours: ["runners.Takeover"], **peers}
    samples = in_turns(waiting, lab.size(11, 1), anew(to_a_waiting_server))
    samples |= in_turns(restarted, lab.size(5, 1), anew(to_a_new_process))
    for name, found in samples.items():
        lab.show(name, f"{figure(median(found)):>7} ms, at worst {figure(max(found))} ms")
    for name in waiting:
        lab.judge(f"{name}, at worst", max(samples[name]), "under", 100, " ms")
    for name in peers:
        lab.judge(f"sooner than {name}", median(samples[name]) / median(samples[ours]), "above", 1)


def rerun(lab):
    """from SIGKILL of a script until its next run is in the handler, on PostgreSQL"""
    lease = lab.size(15, 1)

    def seconds_lost(is_same_host):
        place = lab.database()
        owner = lab.start("runners.Script", place, lease, None if is_same_host else lab.path())
        owner.call("run")
        killed = time.monotonic()
        owner.kill()
        with lab.start("runners.Script", place, lease) as again:
            return again.call("run") - killed

    here = [seconds_lost(True) for _ in range(lab.size(5, 1))]
    lab.show("on the same host", f"{figure(median(here))} s")
    lab.judge("on the same host, at worst", max(here), "under", 1, " s")
    lab.judge(
        f"on another, with a lease of {lease} s", seconds_lost(False), "under", lease + 1, " s"
    )


def crowd(lab):
    """many jobs at once in one process"""
    running, waiting = lab.size((1000, 10_000), (3, 3))
    for store, new_place in (("SQLite", lab.path), ("PostgreSQL", lab.database)):
        threads = lab.start("runners.Crowd", new_place()).call("threads_at_once", running)
        lab.judge(f"{store}, threads for {running:,} jobs in aio", threads, "under", 20, "")
        with lab.start("runners.Crowd", new_place()) as server:
            share, threads, files = server.call("idle_with_waiting", waiting, lab.size(10, 0.1))
        lab.show(f"{store}, {waiting:,} jobs in a WAIT", f"{threads} threads, {files} descriptors")
        lab.judge(f"{store}, `serve` meanwhile", share, "under", 0.5, "% of a core")


def headless(lab):
    """a headless turn in a job, against its program alone"""
    folder = Path(lab.path())
    folder.mkdir()
    events = (ROOT / "tests/agents/outputs/claude-tool.jsonl").read_text("utf-8")
    (folder / "events").write_text(events.replace("Mock reply finished.", "done"), "utf-8")
    program = [sys.executable, "-c", "input(); print(open('events').read())"]
    agent = HeadlessAgent("claude", program=program, cwd=folder)
    with Registry(lab.path()) as reg:

        def in_a_job():
            with reg.job() as job:
                taken = timed(ask, job, agent, "Fix it")
                job.send("complete")
            return taken

        def alone():
            return timed(lambda: run(program, cwd=folder, input=b"\n", capture_output=True))

        found = in_turns({"turn": in_a_job, "alone": alone}, lab.size(31, 1), lambda f, _: f())
    added = (median(found["turn"]) - median(found["alone"])) * 1000
    lab.judge("added to a turn", added, "under", 50, " ms")
