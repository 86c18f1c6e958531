"""Lifecycles a second from one thread, with every commit fsynced."""

from statistics import median

from benchmarks.lab import figure, in_turns


def on_sqlite(lab):
    """durable lifecycles of four commits, on SQLite"""
    contenders = {
        "mam-fsm": ["ours.Jobs", lab.path()],
        "raw sqlite3, bare": ["raw.Sqlite", lab.path(), False],
        "raw sqlite3, with history": ["raw.Sqlite", lab.path(), True],
    }
    if lab.peers:
        contenders["DBOS, default"] = ["dbos.Workflows", lab.path()]
        contenders["DBOS, WAL"] = ["dbos.Workflows", lab.path(), True]
    found = leads(lab, contenders)
    lab.judge(
        "against raw sqlite3 with history", found["raw sqlite3, with history"], "at least", 0.6
    )
    if lab.peers:
        lab.judge(
            "against the fastest peer", min(found["DBOS, default"], found["DBOS, WAL"]), "above", 1
        )


def on_postgres(lab):
    """durable lifecycles of four commits, on PostgreSQL"""
    contenders = {
        "mam-fsm": ["ours.Jobs", lab.database()],
        "raw psycopg, bare": ["raw.Postgres", lab.database(), False],
        "raw psycopg, with history": ["raw.Postgres", lab.database(), True],
    }
    peers = {}
    if lab.peers:
        peers["Procrastinate, default"] = ["queues.Procrastinate", lab.database(), False]
        peers["Procrastinate, async, 4 at once"] = ["queues.Procrastinate", lab.database(), True]
        peers["DBOS"] = ["dbos.Workflows", lab.database()]
    found = leads(lab, contenders | peers)
    lab.judge(
        "against raw psycopg with history", found["raw psycopg, with history"], "at least", 0.6
    )
    if lab.peers:
        lab.judge("against the fastest peer", min(found[name] for name in peers), "above", 1)


def leads(lab, contenders, rounds=31):
    """Show the rates, and return ours over each: the median of the rounds' ratios."""
    workers, seconds = lab.start_all(contenders), lab.size(0.4, 0.01)
    for worker in workers.values():
        # A new SQLite log is slower to sync until it has reached its full size.
        worker.call("rate", seconds * 2)
    rates = in_turns(workers, lab.size(rounds, 1), lambda worker, _: worker.call("rate", seconds))
    ratios = {}
    for name, found in rates.items():
        ratios[name] = median(a / b for a, b in zip(rates["mam-fsm"], found, strict=True))
        spread = f"({figure(min(found))} to {figure(max(found))})"
        lead = "" if name == "mam-fsm" else f"mam-fsm is {figure(ratios[name])}×"
        lab.show(name, f"{figure(median(found)):>7} a second {spread:18}{lead}")
    return ratios
