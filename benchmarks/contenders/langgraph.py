"""LangGraph with its SQLite checkpointer, with every checkpoint on disk before the next node."""

import itertools
import queue
import sqlite3
import threading
import time
from typing import TypedDict

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

from benchmarks.contenders.roles import STEPS, Runner


class _State(TypedDict):
    status: str


def _graph(location, nodes):
    """Compile a chain of nodes, stored with the settings that mam-fsm has."""
    db = sqlite3.connect(location, check_same_thread=False)
    for setting in ("page_size = 2048", "journal_mode = WAL", "synchronous = FULL"):
        db.execute(f"PRAGMA {setting}")
    graph = StateGraph(_State)
    for name, node in nodes.items():
        graph.add_node(name, node)
    for before, after in itertools.pairwise([START, *nodes, END]):
        graph.add_edge(before, after)
    return graph.compile(checkpointer=SqliteSaver(db))


def _invoke(graph, state, thread):
    return graph.invoke(state, {"configurable": {"thread_id": str(thread)}}, durability="sync")


class Graphs(Runner):
    """A node for each of a lifecycle's three steps."""

    def __init__(self, location):
        nodes = {event: lambda state, dst=dst: {"status": dst} for event, _, dst in STEPS}
        self.graph, self.threads = _graph(location, nodes), itertools.count()

    def lifecycle(self):
        ended = _invoke(self.graph, {"status": "pending"}, next(self.threads))
        assert ended["status"] == "completed"


class Recovery:
    """Nothing looks for a killed run. The next process is told its thread, and invokes that."""

    def __init__(self, location):
        self.started = queue.Queue()
        self.graph = _graph(location, {"working": self._work})

    def _work(self, state):
        self.started.put(time.monotonic())
        time.sleep(600)

    def begin(self):
        self._start({"status": "pending"})
        self.started.get()

    def stand_by(self):
        self._start(None)

    def resumed(self):
        return self.started.get()

    def _start(self, state):
        threading.Thread(target=_invoke, args=(self.graph, state, "job"), daemon=True).start()
