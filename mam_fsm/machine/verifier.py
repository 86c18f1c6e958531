"""`verify`, and the three proofs that it gives.

Every run of a safe spec ends in a known time, starts a known number of turns if the spec is
counted, and succeeds only with its required events.
"""

from collections.abc import Hashable, Iterable
from functools import cached_property, lru_cache

import attrs

from mam_fsm.machine import bound, findings, graph
from mam_fsm.machine.findings import Finding
from mam_fsm.machine.parts import Require
from mam_fsm.machine.routes import Routes
from mam_fsm.machine.table import Table
from mam_fsm.text import abridged, bare, counted, duration, quoted


@attrs.frozen
class Violation:
    """One broken `rule`, or one warning, first met at `state`. `message` says what to change.

    `states` holds every state with this same cause. For a loop, `cycle` is the events of one lap.
    """

    rule: str
    state: str
    message: str
    cycle: tuple[str, ...] | None
    _table: Table = attrs.field(repr=False, eq=False)
    states: tuple[str, ...] = attrs.field(default=(), repr=False)
    _skipped: Require | None = attrs.field(default=None, repr=False)

    # Found when asked for: the traces of a large spec can add up to millions of events.
    @cached_property
    def trace(self) -> tuple[str, ...] | None:
        """The fewest events that `step` replays from the start to the state, if there are any.

        For a `skipped_check`, they succeed without the required event.
        """
        return _routes(self._table).to(self.state, self._skipped)

    def __str__(self) -> str:
        return self.message


@attrs.frozen
class Proof:
    """What `verify` found. It is true if the spec is safe, which is to have no `violations`.

    No run lasts longer than `worst_case` seconds. If that is `exact`, a run with the events in
    `worst_run` can take just that long. The laps of a `timed_cycle` are left out of those.
    No run starts more than `worst_turns` turns, which is None if the spec is not counted, and is
    reached by some run if the proof is `exact`. `warnings` are about what is safe, but may be a
    mistake. Printing a proof says all that is proved, or what to change.
    """

    violations: tuple[Violation, ...]
    worst_case: float | None
    exact: bool
    worst_run: tuple[str, ...] | None
    warnings: tuple[Violation, ...] = ()
    worst_turns: int | None = None
    #: What every run that succeeds has done.
    requires: tuple[Require, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the spec breaks no rule."""
        return not self.violations

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        proved = (f"Every run {phrase}." for phrase in proofs_in_words(self))
        return "\n".join(proved if self.ok else map(str, self.violations))


@lru_cache(maxsize=64)
def prove(table: Table) -> Proof:
    violations = _by_cause(table, findings.broken_rules(table))
    warnings = _by_cause(table, findings.warnings(table))
    if violations:
        return Proof(violations, None, False, None, warnings)
    positions = bound.explore(table)
    if table.takeovers:
        seconds = float(table.deadline or 0)
        run = _run_that_waits_for_an_owner(table) if positions else None
    elif positions:
        seconds, run = bound.longest_run(table, positions)
    else:
        seconds, run = bound.upper_bound(table), None
    if not table.is_counted:
        return Proof((), seconds, run is not None, run, warnings, None, table.requires)
    children = [(state, prove(state.each.table)) for state in table.states.values() if state.each]
    of_children = {s.name: (s.most or 0) * (proof.worst_turns or 0) for s, proof in children}
    is_exact = run is not None and all(proof.exact for _, proof in children)
    turns = bound.most_turns(table, positions, of_children)
    return Proof((), seconds, is_exact, run, warnings, turns, table.requires)


def _run_that_waits_for_an_owner(table: Table) -> tuple[str, ...] | None:
    """Return a run whose owner dies, and which no other owner takes before the job's deadline."""
    for name in graph.reachable(table):
        state = table.states[name]
        if not (state.outcome or state.backoff) and table.allows_takeover(name):
            route = _routes(table).to(name)
            return None if route is None else (*route, "fail")
    return None


def proofs_in_words(proof: Proof) -> list[str]:
    """Return what is proved of a safe spec, as phrases that follow "every run"."""
    phrases = [f"ends within {duration(proof.worst_case or 0)}"]
    if proof.worst_turns is not None:
        phrases.append(f"starts at most {counted(proof.worst_turns, 'turn')}")
    for require in proof.requires:
        since = "" if require.since is None else f" since it last entered {bare(require.since)}"
        phrases.append(f"succeeds only with {bare(require.event)}{since}")
    return phrases


def is_safe(table: Table) -> bool:
    """Say what `prove(table).ok` would, without the search for the longest run."""
    return next(findings.broken_rules(table), None) is None


@lru_cache(maxsize=1)
def _routes(table: Table) -> Routes:
    return Routes(table, table.start, avoid=())


def _by_cause(table: Table, all_found: Iterable[Finding]) -> tuple[Violation, ...]:
    """Make one violation of all the findings that have one cause."""
    alike: dict[Hashable, list[Finding]] = {}
    for found in all_found:
        alike.setdefault((found.rule, found.cause), []).append(found)
    reported = []
    for first, *others in alike.values():
        states = tuple(found.state for found in (first, *others))
        words = first.words.replace(findings.STATE, quoted(first.state))
        if others:
            words += f" The same goes for {abridged([quoted(state) for state in states[1:]])}."
        message = f"spec {quoted(table.name)} {words}"
        reported.append(
            Violation(first.rule, first.state, message, first.cycle, table, states, first.skipped)
        )
    return tuple(reported)
