"""The limits that every agent's turn must pass, and the count of what turns have used."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import attrs
import orjson

from mam_fsm import inside
from mam_fsm.errors import AgentError, BadInput, RegistryError
from mam_fsm.machine.gates import Budget, Use, not_before, sliding_window, stop_if_spent, walk
from mam_fsm.numbers import check_count, check_number
from mam_fsm.registry import log, rows, stored_specs
from mam_fsm.registry.rows import Row, as_job
from mam_fsm.registry.schema import ADD_TO_TREE
from mam_fsm.registry.store import Tx
from mam_fsm.specs import ADMISSION
from mam_fsm.text import counted, quoted
from mam_fsm.usage import MOST_USD, Usage

DAY = 86400


@attrs.frozen
class Limits:
    """What agents' turns may use, in one registry. None is no limit. A day is the last 24 hours."""

    turns_per_day: int | None = None
    #: Input and output. Cached tokens are not counted.
    tokens_per_day: int | None = None
    usd_per_day: float | None = None
    #: For a job together with all that was made from it.
    usd_per_job: float | None = None
    #: The turns, under one root, of the jobs that agents made, and of their descendants.
    spawned_turns: int | None = 100
    #: The generations of those jobs.
    max_depth: int | None = None
    #: All the turns under one root, whoever made the jobs. Retries share them.
    tree_turns: int | None = 1000

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if value is not None and name.startswith("usd"):
                check_number(name, value, most=MOST_USD)
            elif value is not None:
                check_count(name, value)


def load(tx: Tx) -> Limits:
    found = tx.query("SELECT body FROM settings WHERE name = 'limits'")
    try:
        return Limits(**orjson.loads(found[0][0])) if found else Limits()
    except (TypeError, ValueError) as error:
        raise RegistryError(f"the registry's limits are damaged: {error}") from error


def change(tx: Tx, changes: Mapping[str, Any]) -> None:
    """Store new values for some limits. Code inside a turn in this registry may only lower."""
    lock(tx)
    old = load(tx)
    limits = attrs.evolve(old, **changes)
    for name, new in changes.items():
        was = getattr(old, name)
        if was is not None and (new is None or new > was):
            refuse_inside_turn(tx, f"raise {name}")
    tx.execute(
        "INSERT INTO settings (name, body) VALUES ('limits', ?) "
        "ON CONFLICT (name) DO UPDATE SET body = excluded.body",
        (orjson.dumps(attrs.asdict(limits)).decode(),),
    )


def refuse_inside_turn(tx: Tx, action: str) -> None:
    """Raise if the calling code is inside a turn of one of this registry's jobs."""
    for id in inside.jobs_in_turn():
        if rows.select(tx, "id = ?", id):
            raise BadInput(f"cannot {action} from inside a turn of job {id}; a person must do that")


def why_uncounted(limits: Limits, agent: str, reported: Collection[str]) -> str | None:
    """Say which limit would count nothing for an agent that reports only some of its usage."""
    if limits.turns_per_day is not None:
        return None
    for name in ("tokens_per_day", "usd_per_day", "usd_per_job"):
        figure = name.partition("_")[0]
        if getattr(limits, name) is not None and figure not in reported:
            return (
                f"{agent} reports no {'cost' if figure == 'usd' else figure}, so {name} cannot "
                "bound it; limit its turns too, as with `mam-fsm limits --turns-per-day 200`"
            )
    return None


def lock(tx: Tx) -> None:
    """Call this before `admit` or `spend`, and before locking the job's row."""
    tx.lock("limits")


def admit(tx: Tx, row: Row, agent: str, reported: Collection[str]) -> None:
    """Count an agent's turn in this job, or log why not and raise that as an `AgentError`."""
    _correct_clock(tx)
    limits, totals = load(tx), _totals(tx)
    if problem := why_uncounted(limits, agent, reported):
        log.add(tx, row, "refusal", problem, {"reason": "over_budget", "gate": "turns_per_day"})
        raise AgentError("over_budget", f"its turn was refused: {problem}")
    budgets = {b.name: b for b in (*_of_the_tree(tx, limits, row), *_daily(tx, limits, totals))}
    budgets |= _of_the_visit(tx, row)
    path, stop = walk(ADMISSION, lambda gate: stop_if_spent(filter(None, [budgets.get(gate)])))
    if stop:
        log.add(tx, row, "refusal", stop.detail, {"reason": path[-1], "gate": path[-2]})
        raise AgentError(path[-1], f"its turn was refused: {stop.detail}", stop.retry_in(tx.now))
    _add_to_totals(tx, totals._replace(turns=totals.turns + 1))
    _add_to_job(tx, row, Usage(), unreported_turns=1, started_turns=1)
    _add_to_tree(tx, row, turns=1)


def spend(tx: Tx, row: Row, usage: Usage, reported_turns: int = 0) -> Row:
    """Count what was used, by `reported_turns` turns that had not yet reported. It may be late."""
    _correct_clock(tx)
    totals, usd = _totals(tx), usage.usd or 0
    tokens = totals.tokens + usage.input_tokens + usage.output_tokens
    _add_to_totals(tx, totals._replace(tokens=tokens, usd=totals.usd + usd))
    if usd:
        _add_to_tree(tx, row, usd=usd)
    log.add(tx, row, "usage", facts=attrs.asdict(usage))
    return _add_to_job(tx, row, usage, -reported_turns)


def _add_to_job(
    tx: Tx, row: Row, usage: Usage, unreported_turns: int, started_turns: int = 0
) -> Row:
    as_job(row)  # raises for a damaged job
    stored = orjson.loads(row.usage or "{}")
    unreported_turns += stored.pop("unreported_turns", 0)
    total = attrs.asdict(Usage(**stored) + usage) | {"unreported_turns": unreported_turns}
    turns = row.visit_turns + started_turns
    return rows.update(tx, row, row._replace(usage=orjson.dumps(total).decode(), visit_turns=turns))


def limits_money(tx: Tx) -> bool:
    limits = load(tx)
    return limits.usd_per_day is not None or limits.usd_per_job is not None


def daily_budgets(tx: Tx) -> list[Budget]:
    """Return the use of each daily limit that is set."""
    return _daily(tx, load(tx), _totals(tx))


class _Totals(NamedTuple):
    """All that the registry's turns have ever used, as of one row of `spending`."""

    seq: int = 0
    turns: int = 0
    tokens: float = 0
    usd: float = 0


def _totals(tx: Tx, where: str = "1 = 1 ORDER BY seq DESC", *params: float) -> _Totals:
    found = tx.query(f"SELECT seq, turns, tokens, usd FROM spending WHERE {where} LIMIT 1", params)
    return _Totals(*found[0]) if found else _Totals()


def _add_to_totals(tx: Tx, totals: _Totals) -> None:
    sql = "INSERT INTO spending (seq, at, turns, tokens, usd) VALUES (?, ?, ?, ?, ?)"
    tx.execute(sql, (totals.seq + 1, tx.now, *totals[1:]))


def _correct_clock(tx: Tx) -> None:
    # What was stamped by a clock that ran ahead counts from now, and so for one day.
    tx.execute("UPDATE spending SET at = ? WHERE at > ?", (tx.now, tx.now))


def _add_to_tree(tx: Tx, row: Row, turns: int = 0, usd: float = 0) -> None:
    tx.execute(ADD_TO_TREE, (row.root or row.seq, turns, turns if row.depth else 0, usd))


def _of_the_visit(tx: Tx, row: Row) -> dict[str, Budget]:
    spec = stored_specs.load(tx, row)
    turns, name = spec.state(row.state).turns, quoted(row.state)
    what = f"this visit has had all the turns that its spec gives the state {name}"
    if turns is None:
        what = f"its spec counts turns, and gives none to the state {name}; give that state some"
    budget = Budget("turns", row.visit_turns, turns or 0, what)
    return {"state_turns": budget} if spec.table.is_counted else {}


def _of_the_tree(tx: Tx, limits: Limits, row: Row) -> list[Budget]:
    sql = "SELECT turns, spawned_turns, usd FROM trees WHERE root = ?"
    [(turns, spawned_turns, usd)] = tx.query(sql, (row.root or row.seq,)) or [(0, 0, 0)]
    budgets = []
    if row.depth and limits.max_depth is not None:
        what = f"it is generation {row.depth} of the jobs that agents have made"
        too_deep = row.depth > limits.max_depth
        budgets.append(Budget("max_depth", row.depth, limits.max_depth, what, spent=too_deep))
    if row.depth and limits.spawned_turns is not None:
        what = f"the jobs that agents made in its tree have had {spawned_turns:,} turns"
        budgets.append(Budget("spawned_turns", spawned_turns, limits.spawned_turns, what))
    if limits.tree_turns is not None:
        what = f"its tree of jobs has had {turns:,} turns"
        budgets.append(Budget("tree_turns", turns, limits.tree_turns, what))
    # The same limit holds for each job above this one, and the root's total is the highest.
    if limits.usd_per_job is not None:
        what = f"its tree of jobs has cost ${usd:,.2f}"
        budgets.append(Budget("usd_per_job", _rounded(usd), limits.usd_per_job, what))
    return budgets


_WORDING: dict[str, Callable[[Any], str]] = {
    "turns": lambda amount: counted(round(amount), "turn"),
    "tokens": "{:,.0f} tokens".format,
    "usd": "${:,.2f}".format,
}


def _daily(tx: Tx, limits: Limits, totals: _Totals) -> list[Budget]:
    budgets = []
    for column, wording in _WORDING.items():
        if (limit := getattr(limits, f"{column}_per_day")) is not None:
            use = _last_day(tx, column, getattr(totals, column), limit)
            what = f"{wording(use.amount)} in the last 24 hours"
            frees_at = not_before(use.frees_at)
            budgets.append(Budget(f"{column}_per_day", use.amount, limit, what, frees_at=frees_at))
    return budgets


def _last_day(tx: Tx, column: str, total: float, limit: float) -> Use:
    def total_at(moment: float) -> Any:
        return getattr(_totals(tx, "at <= ? ORDER BY at DESC, seq DESC", moment), column)

    def time_past(amount: float) -> float:
        sql = f"SELECT at FROM spending WHERE at > ? AND {column} > ? ORDER BY at, seq LIMIT 1"
        found = tx.query(sql, (tx.now - DAY, amount))
        # Nothing frees a limit of 0, but it may be raised, so it is worth asking again tomorrow.
        return min(found[0][0], tx.now) if found else tx.now

    # A sum of many costs has rounding errors, and must not let a turn through at exactly the limit.
    slack = _EPSILON if column == "usd" else 0
    use = sliding_window(
        tx.now, DAY, limit - slack, total=total, total_at=total_at, time_past=time_past
    )
    return Use(_rounded(use.amount), use.frees_at)


_EPSILON = 4e-10


def _rounded(amount: float) -> float:
    return round(amount, 9)
